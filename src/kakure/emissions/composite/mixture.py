"""Emissions in which each state is a finite mixture."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kakure.core import validation
from kakure.core.errors import InputError, format_value
from kakure.core.types import Array, Floats, Integers, Mask
from kakure.data.sequences import MixedTypeTable, Sequences
from kakure.emissions.base import Emissions
from kakure.emissions.blocks import smooth_posteriors
from kakure.emissions.clustering_features import cluster_points, standardize_columns
from kakure.emissions.composite.wrapper import LatentWrapper, WrapperStatistics
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.estimates import compute_gamma_log_prior, estimate_probabilities
from kakure.kernels.emissions import mixtures
from kakure.kernels.recursions import tables
from kakure.kernels.runtime.program import CallBuilder
from kakure.kernels.simd.blocks import convert_to_block, convert_to_steps
from kakure.kernels.simd.vector import LANE_COUNT
from kakure.parameters.domains import SIMPLEX

# The fraction of each step's weight that initialization divides evenly among the components.
_LABEL_SMOOTHING = 0.01


class Mixture(LatentWrapper):
    """A mixture of M component distributions in each state.

    The components' parameters keep their names, and have shape (states, M, ...) in `parameters`,
    `fixed=` and `priors=`.

    Parameters
    ----------
    weights : array_like
        Mixture weights, of shape (states, M). Each row sums to 1.
    components : Emissions
        Emissions with states * M states. State k's components are k M to k M + M - 1.
    """

    family = "mixture"
    _parameter_name, _parameter_domain = "weights", SIMPLEX

    def __init__(self, weights: ArrayLike, components: Emissions) -> None:
        array = validation.validate_array("weights", weights, {2: "(states, components)"})
        if not (isinstance(components, Emissions) and components.parameters):
            raise InputError(
                f"expected emissions, got {format_value(components)}.", argument="components"
            )
        if components.n_states != array.size:
            raise InputError(
                f"it has {components.n_states} states, but weights has {array.size} entries.",
                argument="components",
            )
        self._initialize_wrapper(array, components)

    def _set_values_and_inner(self, values: Floats, inner: Emissions) -> None:
        super()._set_values_and_inner(values, inner)
        self._log_weights = tables.compute_logs(values)

    def _reshape_inner_arrays(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {name: a.reshape(*self.weights.shape, *a.shape[1:]) for name, a in arrays.items()}

    def reorder_states(self, order: NDArray[np.intp]) -> Self:
        components = np.arange(self.weights.size).reshape(self.weights.shape)[order]
        return self._with_values_and_inner(
            self.weights[order], self._inner.reorder_states(components.ravel())
        )

    @property
    def weights(self) -> Floats:
        return self._parameter_values

    @property
    def components(self) -> Emissions:
        return self._inner

    @property
    def display_name(self) -> str:
        return f"{self._inner.display_name}-mixture"

    @property
    def arguments(self) -> dict[str, Any]:
        return {"weights": self.weights, "components": self._inner}

    @property
    def step_cost_ns(self) -> float:
        return self._inner.step_cost_ns + 0.3 * (self.weights.size + self.n_states)

    @property
    def state_sort_keys(self) -> Floats:
        component_keys = self._inner.state_sort_keys.reshape(self.weights.shape)
        return np.asarray((self.weights * component_keys).sum(axis=1))

    @property
    def expected(self) -> Floats:
        return self.expected_under(np.eye(self.n_states))

    def expected_under(self, weights: Floats) -> Floats:
        joint = weights[..., None] * self.weights
        return self._inner.expected_under(joint.reshape(*weights.shape[:-1], -1))

    def compute_predictive_means(self, weights: Floats, inputs: Floats) -> Floats:
        joint = weights[..., None] * self.weights
        return self._inner.compute_predictive_means(joint.reshape(len(weights), -1), inputs)

    @property
    def is_continuous(self) -> bool:
        return self._inner.is_continuous

    def cdf(self, encoded: Array, strict: bool = False) -> Floats:
        component_cdfs = self._inner.cdf(encoded, strict).reshape(
            len(encoded), *self.weights.shape, -1
        )
        return np.asarray(np.minimum(np.einsum("tkmd,km->tkd", component_cdfs, self.weights), 1))

    @classmethod
    def create_placeholder(cls, data: Sequences, n_states: int) -> Self:
        raise InputError(
            'name the component family too, as in "gaussian-mixture".', argument="family"
        )

    def encode(self, values: Array) -> Array:
        return self._inner.encode(values)

    def bind_observations(
        self, values: Array | MixedTypeTable, skip_unseen: bool
    ) -> tuple[Self, Array]:
        inner, encoded = self._inner.bind_observations(values, skip_unseen)
        if inner is self._inner:
            return self, encoded
        return self._with_values_and_inner(self.weights, inner), encoded

    def compute_clustering_features(self, encoded: Array, rng: np.random.Generator) -> Floats:
        return self._inner.compute_clustering_features(encoded, rng)

    def add_density_calls(self, builder: CallBuilder, x: Floats, out: Floats) -> None:
        components = builder.allocate_block(x, self.weights.size)
        self._inner.add_density_calls(builder, x, components)
        builder.add_call(mixtures.compute_mixture_densities, components, self._log_weights, out)

    def add_statistics_calls(
        self, builder: CallBuilder, x: Floats, gamma: Floats
    ) -> WrapperStatistics:
        posteriors = builder.allocate_block(x, self.weights.size)
        counts = builder.allocate_sum(self.weights.size, LANE_COUNT)
        self._inner.add_density_calls(builder, x, posteriors)
        kernel = mixtures.compute_component_posteriors
        builder.add_call(kernel, posteriors, self._log_weights, gamma, counts)
        return WrapperStatistics(counts, self._inner.add_statistics_calls(builder, x, posteriors))

    def _estimate_weights(self, counts: Floats, constraints: EmissionConstraints) -> Floats:
        return estimate_probabilities(
            counts.reshape(self.weights.shape).T, self.weights, constraints, "weights"
        )

    def update_parameters(
        self,
        statistics: WrapperStatistics,
        constraints: EmissionConstraints,
        step_size: float = 1.0,
    ) -> Self:
        inner_constraints = self._get_inner_constraints(constraints)
        inner = self._inner.update_parameters(statistics.inner, inner_constraints, step_size)
        weights = self._estimate_weights(statistics.counts.sum(axis=1), constraints)
        return self._with_values_and_inner(weights, inner)

    def initialize_parameters(
        self, x: Floats, gamma: Floats, constraints: EmissionConstraints, rng: np.random.Generator
    ) -> Self:
        n_states, n_components = self.weights.shape
        points = self._inner.compute_clustering_features(convert_to_steps(x), rng)
        state_posteriors = convert_to_steps(smooth_posteriors(x, gamma, n_states)).T[:n_states]
        posteriors = np.hstack(
            [
                _split_state_weights(points, weights, n_components, rng)
                for weights in state_posteriors
            ]
        )
        inner = self._inner.initialize_parameters(
            x, convert_to_block(posteriors, 0.0), self._get_inner_constraints(constraints), rng
        )
        return self._with_values_and_inner(
            self._estimate_weights(posteriors.sum(axis=0), constraints), inner
        )

    def compute_log_prior(self, constraints: EmissionConstraints) -> float:
        inner_log_prior = super().compute_log_prior(constraints)
        return inner_log_prior + compute_gamma_log_prior("weights", self.weights, constraints)

    def _reduce_component_mask(self, mask: Mask) -> Mask:
        """Return the states that have a component in `mask` with a positive weight."""
        return np.asarray((mask.reshape(self.weights.shape) & (self.weights > 0)).any(axis=1))

    def find_degenerate_states(self, constraints: EmissionConstraints, occupancy: Floats) -> Mask:
        inner_constraints = self._get_inner_constraints(constraints)
        inner_occupancy = (occupancy[:, None] * self.weights).ravel()
        return self._reduce_component_mask(
            self._inner.find_degenerate_states(inner_constraints, inner_occupancy)
        )

    def find_separated_states(
        self, statistics: WrapperStatistics, constraints: EmissionConstraints
    ) -> Mask:
        inner_constraints = self._get_inner_constraints(constraints)
        return self._reduce_component_mask(
            self._inner.find_separated_states(statistics.inner, inner_constraints)
        )

    def _sample_components(self, states: Integers, rng: np.random.Generator) -> Integers:
        """Sample a component of each state, as a state index of `components`."""
        indices = rng.multinomial(1, self.weights[states]).argmax(axis=1)
        return np.asarray(states * self.weights.shape[1] + indices)

    def sample(self, states: Integers, rng: np.random.Generator) -> Array:
        return self._inner.sample(self._sample_components(states, rng), rng)

    def sample_given_terms(
        self,
        states: Integers,
        terms: Floats,
        rng: np.random.Generator,
        history: Floats | None = None,
    ) -> Array:
        components = self._sample_components(states, rng)
        return self._inner.sample_given_terms(components, terms, rng, history)

    def _resample_observations(
        self,
        encoded: Array,
        states: Integers,
        rng: np.random.Generator,
        history: Floats | None = None,
    ) -> Array:
        components = self._sample_components(states, rng)
        return self._inner._resample_observations(encoded, components, rng, history)


def _split_state_weights(
    points: Floats, weights: Floats, n_components: int, rng: np.random.Generator
) -> Floats:
    """Divide one state's (steps,) `weights` among its components, as (steps, n_components).

    Steps with a high weight are assigned by k-means, and the others evenly.
    """
    fractions = np.full((len(weights), n_components), 1 / n_components)
    has_high_weight = weights * weights.sum() > 0.5 * (weights * weights).sum()
    if has_high_weight.any():
        labels = cluster_points(standardize_columns(points[has_high_weight]), n_components, rng)
        one_hot, offset = np.eye(n_components)[labels], _LABEL_SMOOTHING / n_components
        fractions[has_high_weight] = (1 - _LABEL_SMOOTHING) * one_hot + offset
    return np.asarray(fractions * weights[:, None])
