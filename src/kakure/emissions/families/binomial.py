"""Binomial and Bernoulli emissions."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import stats

from kakure.core import validation
from kakure.core.errors import InputError
from kakure.core.types import Array, Floats, Integers
from kakure.data.sequences import Sequences
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.estimates import compute_beta_log_prior, estimate_means
from kakure.emissions.numeric import Moments, Support, raise_if_invalid
from kakure.emissions.parametric import (
    FrozenDistribution,
    MeanFamily,
    create_parameter_property,
    pad_count,
)
from kakure.kernels.emissions import count_densities
from kakure.kernels.emissions.densities import SADDLE_POINT_THRESHOLD
from kakure.kernels.runtime.program import CallBuilder
from kakure.parameters.domains import PROBABILITY


class Binomial(MeanFamily):
    """Binomial emissions: the number of successes in a known number of trials.

    Parameters
    ----------
    probabilities : array_like of shape (states,) or (states, features)
        The success probabilities.
    trials : int or array_like of shape (features,)
        The number of trials, for all features or for each.
    """

    family = "binomial"
    domains = frozendict({"probabilities": PROBABILITY})
    prior_parameter_names = ("probabilities",)
    probabilities = create_parameter_property("probabilities")

    def __init__(self, probabilities: ArrayLike, trials: ArrayLike) -> None:
        self._validate_and_set_parameters(probabilities=probabilities)
        self._trials = validate_trials(trials, self.n_features)
        self._feature_trials = np.full(self.n_features, self._trials)
        max_trials = float(self._feature_trials.max())
        error_template = f"{{}} is not an integer from 0 to {max_trials:.0f}, the number of trials."
        self.support = Support(0.0, max_trials, True, error_template)

    def _add_tables(self, builder: CallBuilder) -> None:
        n_states, n_features = (table := self._parameter_tables[0]).shape
        self._coefficients = builder.allocate_table(2 * n_features + 1, pad_count(n_states))
        builder.add_call(count_densities.compute_binomial_coefficients, table, self._coefficients)

    def _get_divisors(self) -> Floats:
        return self._feature_trials

    @property
    def trials(self) -> int | list[int]:
        trials: int | list[int] = self._trials.astype(np.int64).tolist()
        return trials

    @property
    def settings(self) -> dict[str, Any]:
        return {"trials": self.trials}

    @property
    def expected(self) -> Floats:
        return np.asarray(self._parameter_tables[0] * self._feature_trials)

    def _create_scipy_distribution(self) -> FrozenDistribution:
        distribution: FrozenDistribution = stats.binom(
            self._feature_trials, *self._parameter_tables
        )
        return distribution

    @classmethod
    def create_placeholder(
        cls, data: Sequences, n_states: int, trials: ArrayLike | None = None
    ) -> Self:
        if trials is None:
            raise InputError(
                "a binomial model needs the number of trials, as in trials=10.", argument="trials"
            )
        return cls(**cls._create_placeholder_parameters(data, n_states), trials=trials)

    def validate_observations(self, values: Array, support: Support) -> Array:
        numbers = super().validate_observations(values, support)
        if self._trials.ndim:
            raise_if_invalid(
                numbers,
                numbers > self._feature_trials,
                "{} exceeds this feature's number of trials.",
            )
        return numbers

    def add_density_calls(self, builder: CallBuilder, x: Floats, out: Floats) -> None:
        trials = self._feature_trials
        if trials.max() >= SADDLE_POINT_THRESHOLD:
            kernel = count_densities.compute_large_binomial_densities
            builder.add_call(kernel, x, trials, self._parameter_tables[0], out)
            return
        scratch = builder.allocate_scratch(1, 2 * len(trials), x.shape[2])
        builder.add_call(
            count_densities.compute_binomial_densities, x, trials, self._coefficients, scratch, out
        )

    def update_parameters(
        self, statistics: Moments, constraints: EmissionConstraints, step_size: float = 1.0
    ) -> Self:
        success_fractions = statistics.means / self._feature_trials
        probabilities = estimate_means(
            "probabilities", success_fractions, statistics.weights, self.probabilities, constraints
        )
        return self.with_parameters(probabilities=np.minimum(probabilities, 1))

    def compute_log_prior(self, constraints: EmissionConstraints) -> float:
        return compute_beta_log_prior(
            "probabilities", self.probabilities, constraints, self._feature_trials
        )

    def sample(self, states: Integers, rng: np.random.Generator) -> Array:
        return np.asarray(rng.binomial(self.trials, self.probabilities[states]))


class Bernoulli(Binomial):
    """Bernoulli emissions, for values 0 and 1.

    Parameters
    ----------
    probabilities : array_like of shape (states,) or (states, features)
        The probabilities of the value 1.
    """

    family = "bernoulli"

    def __init__(self, probabilities: ArrayLike) -> None:
        super().__init__(probabilities, 1)
        error_template = (
            '{} is neither 0 nor 1. For successes in several trials, choose "binomial".'
        )
        self.support = self.support._replace(error_template=error_template)

    @property
    def settings(self) -> dict[str, Any]:
        return {}

    @classmethod
    def create_placeholder(cls, data: Sequences, n_states: int) -> Self:  # type: ignore[override]
        return cls(**cls._create_placeholder_parameters(data, n_states))


def validate_trials(trials: ArrayLike, n_features: int) -> Floats:
    array = validation.validate_array("trials", trials, {0: "()", 1: "(features,)"})
    if array.size not in (1, n_features):
        raise InputError(f"got {array.size} for {n_features} features.", argument="trials")
    flat = array.ravel()
    is_valid = (flat >= 1) & (flat <= 2**53) & (flat == np.floor(flat))
    validation.validate_entries("trials", flat, is_valid, "it must be an integer from 1 to 2^53")
    return array
