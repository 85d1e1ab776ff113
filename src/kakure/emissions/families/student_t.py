"""Student's t emissions, for data with outliers."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import stats

from kakure.core.types import Floats, Integers, Mask
from kakure.emissions import variance_floors
from kakure.emissions.blocks import smooth_posteriors
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.numeric import Moments
from kakure.emissions.parametric import (
    FrozenDistribution,
    Parametric,
    create_parameter_property,
    stack_by_feature,
)
from kakure.kernels.emissions import densities
from kakure.kernels.emissions.shapes import compute_gamma_terms, estimate_gamma_shapes
from kakure.kernels.emissions.statistics import accumulate_student_t_sums
from kakure.kernels.recursions.tables import MIN_EXPECTED_COUNT
from kakure.kernels.runtime.program import CallBuilder
from kakure.kernels.simd.vector import LANE_COUNT
from kakure.parameters.domains import POSITIVE, REAL
from kakure.parameters.statistics import WeightedSums


@dataclass
class StudentTStatistics(WeightedSums):
    """(5, states, features) sums of functions of the residuals under the current parameters."""

    @property
    def is_sufficient(self) -> bool:
        return False


class StudentT(Parametric[StudentTStatistics]):
    """Student's t emissions: x = location + scale * t. Features are independent given the state.

    Parameters
    ----------
    locations : array_like of shape (states,) or (states, features)
        The medians.
    scales : array_like
        The positive scales, with the shape of `locations`.
    degrees : array_like
        The positive degrees of freedom, with the shape of `locations`.
    """

    family = "student-t"
    domains = frozendict({"locations": REAL, "scales": POSITIVE, "degrees": POSITIVE})
    locations, scales, degrees = map(create_parameter_property, domains)

    def __init__(self, locations: ArrayLike, scales: ArrayLike, degrees: ArrayLike) -> None:
        self._validate_and_set_parameters(locations=locations, scales=scales, degrees=degrees)

    def _precompute_kernel_inputs(self) -> None:
        locations, scales, degrees = self._parameter_tables
        half_degrees, exponents, inverse_units = (
            degrees / 2,
            (degrees + 1) / 2,
            1 / (scales * np.sqrt(degrees)),
        )
        (half_degree_terms, exponent_terms), (_, self._gamma_term_derivatives) = (
            compute_gamma_terms(np.array([half_degrees, exponents]))
        )
        # log Gamma(degrees / 2 + 1/2) - log Gamma(degrees / 2), without cancellation.
        log_gamma_ratios = (
            half_degree_terms
            - exponent_terms
            + half_degrees * np.log1p(1 / degrees)
            + 0.5 * (np.log(exponents) - 1)
        )
        log_normalizers = log_gamma_ratios + np.log(inverse_units / math.sqrt(math.pi))
        self._table = stack_by_feature(locations, inverse_units, exponents, log_normalizers)

    @property
    def parameter_scales(self) -> dict[str, Floats]:
        return {"locations": self.scales}

    @property
    def step_cost_ns(self) -> float:
        return 0.4 * self._parameter_tables[0].size

    @property
    def state_sort_keys(self) -> Floats:
        return self._parameter_tables[0][:, 0]

    @property
    def expected(self) -> Floats:
        return np.where(self._parameter_tables[2] > 1, self._parameter_tables[0], np.nan)

    def _create_scipy_distribution(self) -> FrozenDistribution:
        locations, scales, degrees = self._parameter_tables
        distribution: FrozenDistribution = stats.t(degrees, locations, scales)
        return distribution

    def add_density_calls(self, builder: CallBuilder, x: Floats, out: Floats) -> None:
        scratch = builder.allocate_scratch(max(self.n_states, 8), 2, LANE_COUNT)
        builder.add_call(densities.compute_student_t_densities, x, self._table, scratch, out)

    def add_statistics_calls(
        self, builder: CallBuilder, x: Floats, gamma: Floats
    ) -> StudentTStatistics:
        sums = builder.allocate_sum(5, *self._parameter_tables[0].shape)
        scratch = builder.allocate_scratch(48, 3, LANE_COUNT)
        builder.add_call(accumulate_student_t_sums, x, gamma, self._table, scratch, sums)
        return StudentTStatistics(sums)

    def update_parameters(
        self,
        statistics: StudentTStatistics,
        constraints: EmissionConstraints,
        step_size: float = 1.0,
    ) -> Self:
        """Take one EM step for a Gaussian mixture over latent gamma-distributed precisions."""
        (locations, scales, degrees), weights = self._parameter_tables, statistics.sums[0]
        # With z = (x - location) / unit and q = 1 / (1 + z²): means of q, q z, q z², log(1 + z²).
        q, qz, qzz, mean_logs = statistics.sums[1:] / np.maximum(weights, MIN_EXPECTED_COUNT)
        unit = scales * np.sqrt(degrees)
        weighted_means = locations + unit * qz / np.maximum(q, 1e-300)
        new_locations = self._constrain_estimate("locations", weighted_means, weights, constraints)
        shift = (new_locations - locations) / unit
        # A large location shift causes cancellation, so limit the scale's decrease per update.
        squares = np.maximum(qzz - shift * (2 * qz - shift * q), 1e-12 * qzz)
        variances = (degrees + 1) * squares * scales * scales
        floor = np.minimum(
            variance_floors.apply_variance_floor(variances, constraints.resolution), scales * scales
        )
        deviances = (
            q / degrees - qzz + mean_logs - np.log1p(1 / degrees) + self._gamma_term_derivatives
        )
        estimates = (
            new_locations,
            np.sqrt(np.maximum(variances, floor)),
            2 * estimate_gamma_shapes(deviances),
        )
        return self._with_constrained_estimates(estimates, weights, constraints)

    def initialize_parameters(
        self, x: Floats, gamma: Floats, constraints: EmissionConstraints, rng: np.random.Generator
    ) -> Self:
        moments = Moments.from_block(
            x, smooth_posteriors(x, gamma, self.n_states), self.n_states, includes_scatter=True
        )
        scales = np.sqrt(
            variance_floors.apply_variance_floor(moments.variances, constraints.resolution)
        )
        initial = self._with_constrained_estimates(
            [moments.means, scales, np.full_like(scales, 5)], moments.weights, constraints
        )
        # Outliers inflate the moments, so refine them with 5 updates.
        return initial._fit_smoothed_block(x, gamma, constraints, 5)

    def find_degenerate_states(self, constraints: EmissionConstraints, occupancy: Floats) -> Mask:
        is_narrow = variance_floors.find_states_at_variance_floor(
            self._parameter_tables[1] ** 2, constraints.resolution
        )
        return self._build_degenerate_mask(is_narrow, "scales", constraints, occupancy)

    def sample(self, states: Integers, rng: np.random.Generator) -> Floats:
        noise = rng.standard_t(self.degrees[states])
        return np.asarray(self.locations[states] + self.scales[states] * noise)
