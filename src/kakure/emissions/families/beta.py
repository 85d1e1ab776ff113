"""Beta emissions, for proportions."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy import stats

from kakure.core.types import Array, Floats, Integers, Mask
from kakure.emissions import variance_floors
from kakure.emissions.blocks import add_transform
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.numeric import Moments, Support
from kakure.emissions.parametric import (
    FrozenDistribution,
    Parametric,
    create_parameter_property,
    stack_by_feature,
)
from kakure.kernels.emissions import densities, transforms
from kakure.kernels.emissions.shapes import compute_gamma_terms, update_beta_shapes
from kakure.kernels.recursions.tables import MIN_EXPECTED_COUNT
from kakure.kernels.runtime.program import CallBuilder
from kakure.parameters.domains import POSITIVE


class Beta(Parametric[Moments]):
    """Beta emissions on the open interval (0, 1), with mean alpha / (alpha + beta).

    Parameters
    ----------
    alphas, betas : array_like of shape (states,) or (states, features)
        The positive shape parameters.
    """

    family = "beta"
    domains = frozendict({"alphas": POSITIVE, "betas": POSITIVE})
    support = Support.above_zero(family, 1 - 2**-53, "strictly between 0 and 1")
    alphas, betas = map(create_parameter_property, domains)

    def __init__(self, alphas: ArrayLike, betas: ArrayLike) -> None:
        self._validate_and_set_parameters(alphas=alphas, betas=betas)

    def _precompute_kernel_inputs(self) -> None:
        a, b = self._parameter_tables
        alpha_terms, beta_terms, sum_terms = compute_gamma_terms(np.array([a, b, a + b]))[0]
        log_normalizers = alpha_terms + beta_terms - sum_terms
        self._table = stack_by_feature(
            a, b, log_normalizers, log_normalizers + a * np.log1p(b / a) + b * np.log1p(a / b)
        )

    @property
    def expected(self) -> Floats:
        a, b = self._parameter_tables
        return a / (a + b)

    def _create_scipy_distribution(self) -> FrozenDistribution:
        distribution: FrozenDistribution = stats.beta(*self._parameter_tables)
        return distribution

    def compute_clustering_features(self, encoded: Array, rng: np.random.Generator) -> Floats:
        return _compute_logit(encoded)

    def add_density_calls(self, builder: CallBuilder, x: Floats, out: Floats) -> None:
        builder.add_call(densities.compute_beta_densities, x, self._table, out)

    def add_statistics_calls(self, builder: CallBuilder, x: Floats, gamma: Floats) -> Moments:
        logs = add_transform(builder, transforms.compute_log_and_log_complement, x, 2)
        return Moments.add_calls(builder, logs, gamma, self.n_states, includes_scatter=False)

    def update_parameters(
        self, statistics: Moments, constraints: EmissionConstraints, step_size: float = 1.0
    ) -> Self:
        current_shapes, weights = (
            np.array(self._parameter_tables),
            statistics.weights[:, : self.n_features],
        )
        mean_logs = (
            statistics.means.reshape(self.n_states, 2, -1).swapaxes(0, 1).reshape(2, -1).copy()
        )
        free_mask = np.array([weights > MIN_EXPECTED_COUNT] * 2, dtype=float).reshape(2, -1)
        for row, name in zip(free_mask, self.domains, strict=True):
            row *= ~np.ravel(constraints.fixed.get(name, False))

        def estimate_shapes(max_concentrations: Floats) -> Floats:
            new_shapes = current_shapes.copy()
            update_beta_shapes(
                mean_logs, free_mask, max_concentrations.ravel(), new_shapes.reshape(2, -1)
            )
            return new_shapes

        current_concentrations = _compute_concentrations(current_shapes)
        new_shapes = estimate_shapes(
            np.maximum(current_concentrations, variance_floors.MAX_CONCENTRATION)
        )
        # The data-dependent bound is expensive, so compute it only if an estimate may exceed it.
        estimated_concentrations = _compute_concentrations(new_shapes)
        max_concentrations = variance_floors.clip_concentrations(
            estimated_concentrations,
            current_concentrations,
            constraints.with_data_transform(_compute_logit).resolution,
        )
        return self._with_constrained_estimates(
            estimate_shapes(max_concentrations)
            if (max_concentrations < estimated_concentrations).any()
            else new_shapes,
            weights,
            constraints,
        )

    def find_degenerate_states(self, constraints: EmissionConstraints, occupancy: Floats) -> Mask:
        concentrations = _compute_concentrations(np.array(self._parameter_tables))
        is_narrow = variance_floors.find_states_at_max_concentration(
            concentrations, constraints.with_data_transform(_compute_logit).resolution
        )
        alpha_mask, beta_mask = (
            self._build_degenerate_mask(is_narrow, name, constraints, occupancy)
            for name in self.domains
        )
        return alpha_mask & beta_mask

    def sample(self, states: Integers, rng: np.random.Generator) -> Floats:
        samples = rng.beta(self.alphas[states], self.betas[states])
        return np.asarray(np.clip(samples, self.support.low, self.support.high))


def _compute_logit(x: Floats) -> Floats:
    return np.log(x / (1 - x))


def _compute_concentrations(shapes: Floats) -> Floats:
    """Return approximately 1 / Var(logit(x)), for `shapes` of shape (2, states, features)."""
    return np.asarray(1 / (1 / shapes).sum(axis=0))
