"""Gamma emissions, for positive, right-skewed values."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import stats

from kakure.core.types import Array, Floats, Integers, Mask
from kakure.emissions import variance_floors
from kakure.emissions.blocks import add_transform
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.estimates import estimate_means
from kakure.emissions.numeric import Moments, Support
from kakure.emissions.parametric import (
    FrozenDistribution,
    Parametric,
    create_parameter_property,
    stack_by_feature,
)
from kakure.kernels.emissions import densities, transforms
from kakure.kernels.emissions.shapes import compute_gamma_terms, estimate_gamma_shapes
from kakure.kernels.recursions.tables import MIN_EXPECTED_COUNT
from kakure.kernels.runtime.program import CallBuilder
from kakure.parameters.domains import POSITIVE
from kakure.parameters.statistics import Statistics


@dataclass
class GammaStatistics(Statistics):
    """The weighted means of the values and of their logarithms."""

    moments: Moments
    log_moments: Moments


class Gamma(Parametric[GammaStatistics]):
    """Gamma emissions, for positive values. The variance is mean² / shape.

    Parameters
    ----------
    means : array_like of shape (states,) or (states, features)
        The positive means.
    shapes : array_like
        The positive shape parameters, with the array shape of `means`.
    """

    family = "gamma"
    domains = frozendict({"means": POSITIVE, "shapes": POSITIVE})
    prior_parameter_names = ("means",)
    support = Support.above_zero(family)
    means, shapes = create_parameter_property("means"), create_parameter_property("shapes")

    def __init__(self, means: ArrayLike, shapes: ArrayLike) -> None:
        self._validate_and_set_parameters(means=means, shapes=shapes)

    def _precompute_kernel_inputs(self) -> None:
        means, shapes = self._parameter_tables
        log_normalizers = compute_gamma_terms(shapes)[0]
        self._table = stack_by_feature(
            shapes, 1 / means, log_normalizers, log_normalizers + shapes * (1 - np.log(means))
        )

    @property
    def expected(self) -> Floats:
        return self._parameter_tables[0]

    def _create_scipy_distribution(self) -> FrozenDistribution:
        means, shapes = self._parameter_tables
        distribution: FrozenDistribution = stats.gamma(shapes, 0, means / shapes)
        return distribution

    def compute_clustering_features(self, encoded: Array, rng: np.random.Generator) -> Floats:
        return np.asarray(np.log(encoded))

    def add_density_calls(self, builder: CallBuilder, x: Floats, out: Floats) -> None:
        builder.add_call(densities.compute_gamma_densities, x, self._table, out)

    def add_statistics_calls(
        self, builder: CallBuilder, x: Floats, gamma: Floats
    ) -> GammaStatistics:
        blocks = x, add_transform(builder, transforms.compute_block_logs, x)
        return GammaStatistics(
            *(Moments.add_calls(builder, b, gamma, self.n_states, False) for b in blocks)
        )

    def update_parameters(
        self, statistics: GammaStatistics, constraints: EmissionConstraints, step_size: float = 1.0
    ) -> Self:
        moments, log_moments = statistics.moments, statistics.log_moments
        current_shapes = self._parameter_tables[1]
        means = estimate_means("means", moments.means, moments.weights, self.means, constraints)
        means = self._constrain_estimate(
            "means", means.reshape(current_shapes.shape), np.ones(current_shapes.shape), constraints
        )
        deviances = (moments.means / means - 1) + (np.log(means) - log_moments.means)
        if "means" in constraints.priors:
            deviances += _compute_prior_deviances(means, constraints) / np.maximum(
                moments.weights, MIN_EXPECTED_COUNT
            )
        shapes = variance_floors.clip_concentrations(
            estimate_gamma_shapes(deviances),
            current_shapes,
            constraints.with_data_transform(np.log).resolution,
        )
        return self._with_tables(
            means, self._constrain_estimate("shapes", shapes, moments.weights, constraints)
        )

    def compute_log_prior(self, constraints: EmissionConstraints) -> float:
        """Return the log density of a gamma prior on 1 / mean.

        Like the likelihood, the prior is more concentrated at a larger shape.
        """
        means, shapes = self._parameter_tables
        return -float((shapes * _compute_prior_deviances(means, constraints)).sum())

    def find_degenerate_states(self, constraints: EmissionConstraints, occupancy: Floats) -> Mask:
        is_at_max_shape = variance_floors.find_states_at_max_concentration(
            self._parameter_tables[1], constraints.with_data_transform(np.log).resolution
        )
        return self._build_degenerate_mask(is_at_max_shape, "shapes", constraints, occupancy)

    def sample(self, states: Integers, rng: np.random.Generator) -> Floats:
        samples = rng.gamma(self.shapes[states], (self.means / self.shapes)[states])
        return np.asarray(np.maximum(samples, self.support.low))  # Small shapes underflow to 0.


def _compute_prior_deviances(means: Floats, constraints: EmissionConstraints) -> Floats:
    prior_sums, prior_weights = (
        array.reshape(means.shape) for array in constraints.priors["means"]
    )
    ratios = np.maximum(prior_sums / np.maximum(prior_weights, MIN_EXPECTED_COUNT) / means, 1e-300)
    return np.asarray(prior_weights * (ratios - 1 - np.log(ratios)))
