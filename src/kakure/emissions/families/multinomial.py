"""Multinomial emissions, for counts of several outcomes."""

from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.stats import binom

from kakure.core import validation
from kakure.core.errors import InputError
from kakure.core.types import Array, Floats, Integers
from kakure.data.sequences import Sequences
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.estimates import compute_gamma_log_prior, estimate_probabilities
from kakure.emissions.numeric import COUNT_SUPPORT, Moments
from kakure.emissions.parametric import Parametric, create_parameter_property
from kakure.kernels.emissions import count_densities
from kakure.kernels.emissions.statistics import accumulate_missing_counts, accumulate_products
from kakure.kernels.recursions import tables
from kakure.kernels.runtime.program import CallBuilder
from kakure.kernels.simd.vector import LANE_COUNT
from kakure.parameters.domains import SIMPLEX
from kakure.parameters.statistics import WeightedSums


class Multinomial(Parametric[WeightedSums]):
    """Multinomial emissions. An observation has one column of counts per outcome.

    Parameters
    ----------
    probabilities : array_like of shape (states, outcomes)
        P(outcome | state). Each row sums to 1.
    trials : int
        The number of trials in samples and expected values. In observed data, each row's sum is
        its number of trials.
    """

    family = "multinomial"
    domains = frozendict({"probabilities": SIMPLEX})
    prior_parameter_names = ("probabilities",)
    support = COUNT_SUPPORT
    shape_names: ClassVar = {2: "(states, outcomes)"}
    probabilities = create_parameter_property("probabilities")

    def __init__(self, probabilities: ArrayLike, trials: int = 1) -> None:
        self._validate_and_set_parameters(probabilities=probabilities)
        self._trials = validation.validate_integer("trials", trials, 1, 2**53)
        _require_multiple_columns("probabilities", self.n_features)

    def _precompute_kernel_inputs(self) -> None:
        self._log_probabilities = tables.compute_logs(self._parameter_tables[0])

    @property
    def trials(self) -> int:
        return self._trials

    @property
    def settings(self) -> dict[str, Any]:
        return {"trials": self.trials}

    @property
    def is_separable(self) -> bool:
        return False

    @property
    def expected(self) -> Floats:
        return self.trials * self._parameter_tables[0]

    def cdf(self, encoded: Array, strict: bool = False) -> Floats:
        """Return each count's marginal CDF, given the sum of the row's observed counts."""
        observed_mass = ~np.isnan(encoded) @ self._parameter_tables[0].T
        probabilities = np.minimum(
            self._parameter_tables[0] / np.maximum(observed_mass, 1e-300)[:, :, None], 1
        )
        row_sums = np.nansum(encoded, axis=1)[:, None, None]
        return np.asarray(binom.cdf(encoded[:, None] - float(strict), row_sums, probabilities))

    @classmethod
    def create_placeholder(cls, data: Sequences, n_states: int, trials: int = 1) -> Self:
        _require_multiple_columns("x", data.feature_table.shape[1])
        return cls(**cls._create_placeholder_parameters(data, n_states), trials=trials)

    def encode(self, values: Array) -> Array:
        _require_multiple_columns("x", values.shape[1])
        return super().encode(values)

    def compute_clustering_features(self, encoded: Array, rng: np.random.Generator) -> Floats:
        row_sums = np.nansum(encoded, axis=1, keepdims=True)
        return np.asarray(np.sqrt(encoded / np.where(row_sums > 0, row_sums, np.nan)))

    def add_density_calls(self, builder: CallBuilder, x: Floats, out: Floats) -> None:
        tables = self._parameter_tables[0], self._log_probabilities
        builder.add_call(count_densities.compute_multinomial_densities, x, *tables, out)

    def add_statistics_calls(self, builder: CallBuilder, x: Floats, gamma: Floats) -> WeightedSums:
        moments, has_missing = Moments.add_block_calls(builder, x, gamma, self.n_states, 0)
        counts = builder.allocate_sum(*self._parameter_tables[0].shape)
        builder.add_call(accumulate_products, moments.means, moments.weights, counts)
        builder.add_callback(self._impute_counts, x, gamma, counts, condition=has_missing)
        return WeightedSums(counts)

    def _impute_counts(self, x: Floats, gamma: Floats, counts: Floats) -> None:
        imputed_counts = np.zeros((*counts.shape, LANE_COUNT))
        accumulate_missing_counts(x, gamma, self._parameter_tables[0], imputed_counts)
        counts += imputed_counts.sum(axis=2)

    def update_parameters(
        self, statistics: WeightedSums, constraints: EmissionConstraints, step_size: float = 1.0
    ) -> Self:
        return self.with_parameters(
            probabilities=estimate_probabilities(
                statistics.sums.T, self._parameter_tables[0], constraints
            )
        )

    def initialize_parameters(
        self, x: Floats, gamma: Floats, constraints: EmissionConstraints, rng: np.random.Generator
    ) -> Self:
        return self._fit_smoothed_block(x, gamma, constraints, 4 if np.isnan(x).any() else 1)

    def compute_log_prior(self, constraints: EmissionConstraints) -> float:
        return compute_gamma_log_prior("probabilities", self.probabilities, constraints)

    def sample(self, states: Integers, rng: np.random.Generator) -> Array:
        return rng.multinomial(self.trials, self.probabilities[states])

    def _resample_observations(
        self,
        encoded: Array,
        states: Integers,
        rng: np.random.Generator,
        history: Floats | None = None,
    ) -> Array:
        """Resample each row, keeping the sum of its observed counts."""
        missing_mask = self.get_missing_mask(encoded)
        probabilities = np.where(missing_mask, 0, self.probabilities[states])
        probabilities /= np.maximum(probabilities.sum(axis=1, keepdims=True), 1e-300)
        row_sums = np.nansum(encoded, axis=1).astype(np.int64)
        return np.where(missing_mask, encoded, rng.multinomial(row_sums, probabilities))


def _require_multiple_columns(argument: str, n_columns: int) -> None:
    if n_columns == 1:
        raise InputError(
            "a multinomial model takes a column of counts for each outcome.",
            argument=argument,
            hint='For one column of symbols, choose "categorical" (kk.Categorical).',
        )
