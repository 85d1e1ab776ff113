"""Exponential emissions, for waiting times."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import stats

from kakure.core.types import Array, Floats, Integers, Mask
from kakure.emissions import variance_floors
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.estimates import estimate_means
from kakure.emissions.numeric import Moments, Support
from kakure.emissions.parametric import (
    FirstMomentFamily,
    FrozenDistribution,
    create_parameter_property,
)
from kakure.kernels.emissions import densities
from kakure.kernels.runtime.program import CallBuilder
from kakure.parameters.domains import POSITIVE


class Exponential(FirstMomentFamily):
    """Exponential emissions, for nonnegative values.

    Parameters
    ----------
    means : array_like of shape (states,) or (states, features)
        The means, each equal to 1 / rate.
    """

    family = "exponential"
    domains = frozendict({"means": POSITIVE})
    prior_parameter_names = ("means",)
    support = Support(0.0, error_template="{} is negative, which an exponential value cannot be.")
    means = create_parameter_property("means")

    def __init__(self, means: ArrayLike) -> None:
        self._validate_and_set_parameters(means=means)

    def _precompute_kernel_inputs(self) -> None:
        self._rates = 1 / self._parameter_tables[0]
        self._log_rates = np.log(self._rates)

    @property
    def expected(self) -> Floats:
        return self._parameter_tables[0]

    def _create_scipy_distribution(self) -> FrozenDistribution:
        distribution: FrozenDistribution = stats.expon(0, *self._parameter_tables)
        return distribution

    def compute_clustering_features(self, encoded: Array, rng: np.random.Generator) -> Floats:
        return np.asarray(encoded**0.25)  # Approximately normal, and finite at 0.

    def add_density_calls(self, builder: CallBuilder, x: Floats, out: Floats) -> None:
        kernel = densities.compute_exponential_densities
        builder.add_call(kernel, x, self._rates, self._log_rates, out)

    def update_parameters(
        self, statistics: Moments, constraints: EmissionConstraints, step_size: float = 1.0
    ) -> Self:
        current_means = self._parameter_tables[0]
        means = estimate_means(
            "means", statistics.means, statistics.weights, self.means, constraints
        )
        means = means.reshape(current_means.shape)
        # The mean equals the standard deviation, and would tend to 0 in a state with only zeros.
        floor = np.minimum(
            np.sqrt(variance_floors.apply_variance_floor(means * means, constraints.resolution)),
            current_means,
        )
        return self._with_tables(np.maximum(means, floor))

    def compute_log_prior(self, constraints: EmissionConstraints) -> float:
        """Return the log density of a gamma prior on the rates."""
        prior_sums, prior_weights = constraints.priors["means"]
        return -float((prior_weights * np.log(self.means) + prior_sums / self.means).sum())

    def find_degenerate_states(self, constraints: EmissionConstraints, occupancy: Floats) -> Mask:
        is_narrow = variance_floors.find_states_at_variance_floor(
            self._parameter_tables[0] ** 2, constraints.resolution
        )
        return self._build_degenerate_mask(is_narrow, "means", constraints, occupancy)

    def sample(self, states: Integers, rng: np.random.Generator) -> Floats:
        return np.asarray(rng.exponential(self.means[states]))
