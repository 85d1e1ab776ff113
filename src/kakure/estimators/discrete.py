"""Estimators for categorical and count data."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kakure.core import validation
from kakure.core.errors import InputError, format_value
from kakure.core.types import Array, Floats, Observations
from kakure.data.sequences import Sequences
from kakure.emissions import Categorical, Emissions, Multinomial, Poisson, Support
from kakure.emissions.constraints import PriorStatistics
from kakure.emissions.numeric import validate_numeric_observations
from kakure.estimators.arguments import (
    RandomStateLike,
    broadcast_argument,
    broadcast_nonnegative,
    build_dirichlet_prior,
)
from kakure.estimators.attributes import ParametersByLetter, build_uniform
from kakure.estimators.base import Estimator
from kakure.inference.model_parts import get_parts
from kakure.model.hmm import HMM, replace_parameters

_SYMBOL_SUPPORT = Support(0.0, 1e8, True, "{} is not a symbol, which is an integer from 0 to 1e8.")


class CategoricalHMM(Estimator):
    """An HMM with categorical emissions.

    `X` is one column of symbols from 0 to `n_features` - 1. By default, `n_features` is the
    largest symbol plus 1. `emissionprob_` has shape (n_components, n_features).
    """

    _parameter_letters, _location_letter = "ste", "e"
    emissionprob_prior: ArrayLike
    emissionprob_: Floats

    def __init__(
        self,
        n_components: int = 1,
        startprob_prior: ArrayLike = 1.0,
        transmat_prior: ArrayLike = 1.0,
        *,
        emissionprob_prior: ArrayLike = 1.0,
        n_features: int | None = None,
        algorithm: str = "viterbi",
        random_state: RandomStateLike = None,
        n_iter: int | None = None,
        tol: float | None = None,
        verbose: bool = False,
        params: str = "ste",
        init_params: str = "ste",
        implementation: str = "log",
    ) -> None:
        self._store_arguments(locals())

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments, without an `n_features` inferred from data."""
        return {**super().get_params(deep), "n_features": self._n_features}

    def _to_sample_array(self, X: Observations) -> Array:
        """Transpose a single row, which hmmlearn also treats as a sequence."""
        x = super()._to_sample_array(X)
        return x.T if x.ndim == 2 and len(x) == 1 else x

    def _infer_n_features(self, sequences: Sequences) -> int:
        return (
            int(
                np.nanmax(
                    validate_numeric_observations(sequences.feature_table, 1, _SYMBOL_SUPPORT)
                )
            )
            + 1
        )

    def _build_placeholders(self, n_features: int) -> ParametersByLetter:
        return {"e": build_uniform(self.n_components, n_features)}

    def _build_emissions(self, values: ParametersByLetter) -> Emissions:
        return Categorical(values["e"])

    def _build_priors(self, emissions: Emissions) -> dict[str, PriorStatistics]:
        shape = emissions.parameters["probabilities"].shape
        return {
            "probabilities": build_dirichlet_prior(
                "emissionprob_prior", self.emissionprob_prior, shape
            )
        }


class MultinomialHMM(Estimator):
    """An HMM with multinomial emissions.

    `X` has one column of counts per outcome. `emissionprob_` has shape (n_components, n_features).

    `n_trials` is the row total, as one number or one per row, and `fit` checks it. `sample` needs
    one number, by default the common total of the training rows.
    """

    _parameter_letters, _location_letter = "ste", "e"
    _common_total: int | None = None
    n_trials: ArrayLike | None
    emissionprob_: Floats

    def __init__(
        self,
        n_components: int = 1,
        n_trials: ArrayLike | None = None,
        startprob_prior: ArrayLike = 1.0,
        transmat_prior: ArrayLike = 1.0,
        algorithm: str = "viterbi",
        random_state: RandomStateLike = None,
        n_iter: int | None = None,
        tol: float | None = None,
        verbose: bool = False,
        params: str = "ste",
        init_params: str = "ste",
        implementation: str = "log",
    ) -> None:
        self._store_arguments(locals())

    def _build_placeholders(self, n_features: int) -> ParametersByLetter:
        if n_features == 1:
            raise InputError(
                "MultinomialHMM takes a column of counts for each outcome.",
                hint="For one column of symbols, use CategoricalHMM.",
            )
        return {"e": build_uniform(self.n_components, n_features)}

    def _build_emissions(self, values: ParametersByLetter) -> Emissions:
        return Multinomial(values["e"])

    def _check_training_data(self, data: Sequences) -> None:
        totals = np.einsum("td->t", data.to_row_order(data.values))
        self._common_total = int(totals[0]) if totals.min() == totals.max() else None
        if self.n_trials is None or np.array_equal(self.n_trials, self._common_total or -1):
            return
        trials = broadcast_argument("n_trials", self.n_trials, totals.shape)
        if (is_mismatch := abs(totals - trials) > 0).any():  # False for a NaN total.
            row = is_mismatch.argmax()
            raise InputError(
                f"row {row} sums to {totals[row]:g}, but n_trials is {trials[row]:g}.", argument="X"
            )

    def _get_sampling_model(self) -> HMM:
        model = self.model_
        n_trials = self._common_total if self.n_trials is None else self.n_trials
        if n_trials is None or len(unique_totals := np.unique(n_trials)) != 1:
            raise InputError(
                f"sampling needs one number, got {format_value(n_trials)}.", argument="n_trials"
            )
        trials = validation.validate_integer("n_trials", unique_totals[0], 1)
        return replace_parameters(
            model, get_parts(model).chain, Multinomial(self.emissionprob_, trials)
        )


class PoissonHMM(Estimator):
    """An HMM with Poisson emissions.

    `X` holds counts. The rates `lambdas_` have shape (n_components, n_features). A state's rate
    is estimated as (weighted sum + `lambdas_prior`) / (occupancy + `lambdas_weight`).
    """

    _parameter_letters, _location_letter = "stl", "l"
    lambdas_prior: ArrayLike
    lambdas_weight: ArrayLike
    lambdas_: Floats

    def __init__(
        self,
        n_components: int = 1,
        startprob_prior: ArrayLike = 1.0,
        transmat_prior: ArrayLike = 1.0,
        lambdas_prior: ArrayLike = 0.0,
        lambdas_weight: ArrayLike = 0.0,
        algorithm: str = "viterbi",
        random_state: RandomStateLike = None,
        n_iter: int | None = None,
        tol: float | None = None,
        verbose: bool = False,
        params: str = "stl",
        init_params: str = "stl",
        implementation: str = "log",
    ) -> None:
        self._store_arguments(locals())

    def _build_placeholders(self, n_features: int) -> ParametersByLetter:
        return {"l": np.ones((self.n_components, n_features))}

    def _build_emissions(self, values: ParametersByLetter) -> Emissions:
        return Poisson(values["l"])

    def _build_priors(self, emissions: Emissions) -> dict[str, PriorStatistics]:
        shape = emissions.parameters["rates"].shape
        total = broadcast_nonnegative("lambdas_prior", self.lambdas_prior, shape)
        return {
            "rates": PriorStatistics(
                total, broadcast_nonnegative("lambdas_weight", self.lambdas_weight, shape)
            )
        }
