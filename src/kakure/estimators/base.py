"""The methods that are common to all estimators."""

import copy
import math
from collections.abc import Callable, Container
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import Tags

from kakure.core import validation
from kakure.core.errors import InputError, ObservationError
from kakure.core.types import Array, Floats, Observations
from kakure.data.sequences import Sequences
from kakure.emissions import EmissionConstraints
from kakure.estimators.arguments import (
    RandomStateLike,
    attach_time_index,
    create_generator,
    get_feature_names,
    replace_hint,
    select_features,
)
from kakure.estimators.attributes import build_uniform, validate_shape
from kakure.estimators.settings import EstimatorSettings
from kakure.estimators.training import Trainer
from kakure.inference.model_parts import get_parts
from kakure.inference.smoothing import compute_likelihood_and_posteriors
from kakure.model.hmm import HMM, Lengths, replace_parameters
from kakure.transitions.construction import build_chain
from kakure.transitions.stationary import compute_limiting_distribution

_DECODERS = frozendict(viterbi=HMM.viterbi, map=HMM.posterior_decode)


class Estimator(EstimatorSettings):
    """The base class of the hmmlearn-compatible estimators.

    In every method, `X` has shape (n_samples, n_features). It is one sequence, or several
    concatenated sequences whose `lengths`, of shape (n_sequences,), sum to n_samples.
    """

    startprob_: Floats
    """The initial distribution, of shape (n_components,)."""
    transmat_: Floats
    """The transition matrix, of shape (n_components, n_components). Rows sum to 1."""

    def _store_arguments(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's `locals()` unchanged, as scikit-learn requires."""
        for name in arguments.keys() - {"self"}:
            setattr(self, name, arguments[name])

    def _to_sample_array(self, X: Observations) -> Array:
        if type(X) is np.ndarray:
            return X
        return select_features(X, vars(self).get("feature_names_in_"))

    def _run_query[Result](
        self, query: Callable[[Observations, Lengths], Result], X: Observations, lengths: Lengths
    ) -> Result:
        x = attach_time_index(self._to_sample_array(X), X, vars(self).get("feature_names_in_"))
        try:
            return query(x, lengths)
        except ObservationError as error:
            raise replace_hint(error) from None

    def _resolve_lengths(self, X: Any, y: Lengths, lengths: Lengths) -> Lengths:
        if lengths is not None or y is None:
            return lengths
        array = np.asarray(y)
        if array.ndim and len(array) == len(X) > 1 and not np.array_equal(array, np.ones(len(X))):
            raise InputError(
                "the second argument is the lengths of the sequences, but it has an entry for "
                "each row, as labels do.",
                argument="y",
                hint="To learn from labels, call kk.fit(X, labels=y). "
                "To ignore it, also pass lengths=[len(X)].",
            )
        return y

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_clone__(self) -> Self:
        """Return a clone that keeps the initial values that `fit` would use, such as a topology."""
        clone: Self = super().__sklearn_clone__()
        initialized = self.init_params if isinstance(self.init_params, Container) else ""
        initial_values = {
            letter: value
            for letter, value in self._get_assigned().items()
            if letter not in initialized
            and not np.array_equal(value, self._unassigned.get(letter, ()))
        }
        clone._assign_parameters(copy.deepcopy(initial_values))
        if learned := {
            letter: value for letter, value in self._learned.items() if letter in initial_values
        }:
            clone._learned = frozendict(learned)
        if self._location_letter in initial_values and "feature_names_in_" in vars(self):
            clone.feature_names_in_ = self.feature_names_in_
        return clone

    def fit(self, X: Observations, y: Lengths = None, *, lengths: Lengths = None) -> Self:
        """Initialize `init_params` and any unassigned parameters, then estimate `params`.

        Parameters
        ----------
        X : array_like of shape (n_samples, n_features)
            The observations.
        y : array_like of shape (n_sequences,), optional
            The sequence lengths. Ignored if `lengths` is given: a `Pipeline` always passes `y`.
        lengths : array_like of shape (n_sequences,), optional
            The sequence lengths.

        Returns
        -------
        Estimator
            This estimator.
        """
        validation.validate_choice("algorithm", self.algorithm, _DECODERS)
        validation.validate_choice("implementation", self.implementation, ("log", "scaling"))
        lengths, names = self._resolve_lengths(X, y, lengths), get_feature_names(X)
        previous_names = vars(self).get("feature_names_in_")
        # Initial means or rates are in the column order of the previous fit.
        if (
            previous_names is None
            or self._location_letter in self.init_params
            or set(names or previous_names) != set(previous_names)
        ):
            self.__dict__.pop("feature_names_in_", None)
            if names is not None:
                self.feature_names_in_ = np.array(names, object)
        self._run_query(
            lambda x, sequence_lengths: Trainer(self, x, sequence_lengths).fit_estimator(),
            X,
            lengths,
        )
        return self

    def score(self, X: Observations, y: Lengths = None, *, lengths: Lengths = None) -> float:
        """Return the total log-likelihood of the sequences. The arguments are those of `fit`."""
        lengths = self._resolve_lengths(X, y, lengths)
        return self._run_query(self.model_.log_likelihood, X, lengths)

    def score_samples(self, X: Observations, lengths: Lengths = None) -> tuple[float, Floats]:
        """Compute the log-likelihood and the posteriors.

        Returns
        -------
        log_likelihood : float
            The sum over the sequences.
        posteriors : ndarray of shape (n_samples, n_components)
            P(state at t | the complete sequence).
        """
        problem = self._run_query(get_parts(self.model_).build_problem, X, lengths)
        score, posteriors = compute_likelihood_and_posteriors(problem)
        return score, problem.data.to_row_order(posteriors)

    def decode(
        self, X: Observations, lengths: Lengths = None, algorithm: str | None = None
    ) -> tuple[float, NDArray[np.int64]]:
        """Find a state path.

        Parameters
        ----------
        algorithm : {"viterbi", "map"}, optional
            The most probable path, or each step's most probable state. By default `self.algorithm`.

        Returns
        -------
        log_probability : float
            log P(path, X).
        states : ndarray of shape (n_samples,)
            The path.
        """
        decoder = _DECODERS[
            validation.validate_choice("algorithm", algorithm or self.algorithm, _DECODERS)
        ]
        path = self._run_query(partial(decoder, self.model_), X, lengths)
        return path.log_probability, path.states

    def predict(self, X: Observations, lengths: Lengths = None) -> NDArray[np.int64]:
        """Return the path that `decode` finds, of shape (n_samples,)."""
        return self.decode(X, lengths)[1]

    def predict_proba(self, X: Observations, lengths: Lengths = None) -> Floats:
        """Return P(state at t | the complete sequence), of shape (n_samples, n_components)."""
        return self._run_query(self.model_.posteriors, X, lengths)

    def sample(
        self, n_samples: int = 1, random_state: RandomStateLike = None, currstate: int | None = None
    ) -> tuple[Array, NDArray[np.int64]]:
        """Draw one sequence.

        Parameters
        ----------
        n_samples : int
            The number of steps.
        random_state : int, numpy.random.RandomState or numpy.random.Generator, optional
            The seed, by default `self.random_state`.
        currstate : int, optional
            The first state. By default it is drawn from `startprob_`.

        Returns
        -------
        X : ndarray of shape (n_samples, n_features)
            The observations.
        states : ndarray of shape (n_samples,)
            The states.
        """
        model = self._get_sampling_model()
        n_steps = validation.validate_integer("n_samples", n_samples, 1)
        if currstate is not None:
            initial_state = validation.validate_integer(
                "currstate", currstate, 0, model.n_states - 1
            )
            start = np.eye(1, model.n_states, initial_state)[0]
            model = replace_parameters(
                model, get_parts(model).chain.with_start(start), model.emissions
            )
        rng = create_generator(self.random_state if random_state is None else random_state)
        x, states = model.sample(n_steps, rng)
        return x.reshape(n_steps, -1), states

    def _get_sampling_model(self) -> HMM:
        return self.model_

    def aic(self, X: Observations, lengths: Lengths = None) -> float:
        """Return Akaike's information criterion. Fixed and zero parameters count too."""
        return -2 * self.score(X, lengths) + 2 * self._count_parameters()

    def bic(self, X: Observations, lengths: Lengths = None) -> float:
        """Return the Bayesian information criterion, with parameters counted as in `aic`."""
        n_steps = len(self._to_sample_array(X))
        return -2 * self.score(X, lengths=lengths) + math.log(n_steps) * self._count_parameters()

    def _count_parameters(self) -> int:
        unconstrained = self._build_model({}, self.n_features).emissions
        empty_data = Sequences(np.empty((0, 1)), np.zeros(1, np.int64))
        return (
            self.n_components**2
            - 1
            + unconstrained.count_parameters(EmissionConstraints(empty_data))
        )

    def get_stationary_distribution(self) -> Floats:
        """Return the stationary distribution of `transmat_`, of shape (n_components,).

        If there are several, return the limit from a uniform initial distribution.
        """
        self._check_assigned("t")
        transitions = validate_shape("transmat_", self.transmat_, (self.n_components,) * 2)
        transitions = validation.validate_distributions("transmat_", transitions)
        start = build_uniform(len(transitions))
        return compute_limiting_distribution(build_chain(start, transitions, None, None)[0])
