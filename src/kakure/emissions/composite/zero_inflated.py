"""Zero-inflated emissions: a point mass at 0 mixed with a base family."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kakure.core import validation
from kakure.core.errors import InputError, format_value
from kakure.core.types import Array, Floats, Integers, Mask
from kakure.data.sequences import Sequences
from kakure.emissions.base import Emissions, NumericEmissions
from kakure.emissions.blocks import smooth_posteriors
from kakure.emissions.composite.wrapper import LatentWrapper, WrapperStatistics
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.estimates import compute_beta_log_prior, estimate_means
from kakure.emissions.parametric import Parametric
from kakure.kernels.emissions import mixtures, transforms
from kakure.kernels.emissions.statistics import accumulate_zero_weights
from kakure.kernels.recursions import tables
from kakure.kernels.recursions.tables import MIN_EXPECTED_COUNT
from kakure.kernels.runtime.program import IMMEDIATE, CallBuilder
from kakure.kernels.simd.blocks import convert_to_block, convert_to_steps, take_columns
from kakure.kernels.simd.vector import LANE_COUNT
from kakure.parameters.domains import PROBABILITY


class ZeroInflated(LatentWrapper):
    """Emissions in which each feature is 0 with probability `zeros`, and otherwise from `base`.

    A count family as `base` also produces zeros.

    Parameters
    ----------
    zeros : array_like
        Probabilities of an excess zero, of shape (states,) or (states, features).
    base : Emissions
        A numeric family, or a regression of one, in which each feature can be missing
        independently of the others.
    """

    family = "zero-inflated"
    _parameter_name, _parameter_domain = "zeros", PROBABILITY
    _inner: NumericEmissions

    def __init__(self, zeros: ArrayLike, base: Emissions) -> None:
        array = validation.validate_array("zeros", zeros, Parametric.shape_names)
        if not (isinstance(base, NumericEmissions) and base.is_separable):
            raise InputError(
                f"expected a numeric family with separable features, got {format_value(base)}.",
                argument="base",
            )
        if len(array) != base.n_states or array.size != base.n_states * base.n_features:
            shape = base.n_states, base.n_features
            raise InputError(
                f"its shape is {array.shape}, but base requires {shape}.", argument="zeros"
            )
        self._support = base.support._replace(includes_zero=True)
        self._base_has_zeros = base.support.is_integer and base.support.low <= 0
        # Step d of this block is 0 in feature d, and missing in the others.
        self._zero_block = convert_to_block(np.where(np.eye(base.n_features), 0, np.nan), np.nan)
        self._initialize_wrapper(array, base)

    def _set_values_and_inner(self, values: Floats, inner: Emissions) -> None:
        super()._set_values_and_inner(values, inner)
        self._zero_probabilities = values.reshape(len(values), -1)
        self._log_weights = tables.compute_logs(
            np.array([self._zero_probabilities, 1 - self._zero_probabilities])
        )
        # Whether the base produces zeros with a probability that depends on the inputs.
        self._has_varying_zeros = self._base_has_zeros and self.n_inputs > 0
        # The probability that an observed zero is an excess zero, unless that varies by step.
        self._excess_fractions = np.ones(self._zero_probabilities.shape)
        if self._base_has_zeros and not self.n_inputs:
            out = np.empty((len(self._zero_block), len(values), LANE_COUNT))
            inner.compute_log_densities(self._zero_block, out)
            log_zero_probabilities = np.logaddexp(
                self._log_weights[0],
                self._log_weights[1] + convert_to_steps(out)[: inner.n_features].T,
            )
            self._excess_fractions = np.exp(
                self._log_weights[0] - np.maximum(log_zero_probabilities, -1e308)
            )
            self._log_weights[0] = log_zero_probabilities

    def reorder_states(self, order: NDArray[np.intp]) -> Self:
        return self._with_values_and_inner(self.zeros[order], self._inner.reorder_states(order))

    def tie_within_groups(self, size: int) -> Self:
        return self._with_values_and_inner(self.zeros, self._inner.tie_within_groups(size))

    @property
    def zeros(self) -> Floats:
        return self._parameter_values

    @property
    def base(self) -> Emissions:
        return self._inner

    @property
    def display_name(self) -> str:
        return f"zero-inflated-{self._inner.display_name}"

    @property
    def arguments(self) -> dict[str, Any]:
        return {"zeros": self.zeros, "base": self._inner}

    @property
    def step_cost_ns(self) -> float:
        return self._inner.step_cost_ns + 0.1 * self.zeros.size

    @property
    def state_sort_keys(self) -> Floats:
        return (1 - self._zero_probabilities[:, 0]) * self._inner.state_sort_keys

    @property
    def expected(self) -> Floats:
        return (1 - self._zero_probabilities) * self._inner.expected

    def compute_predictive_means(self, weights: Floats, inputs: Floats) -> Floats:
        if not self.n_inputs:
            return self.expected_under(weights)
        means = (1 - self._zero_probabilities) * self._inner.compute_conditional_means(inputs)
        return np.asarray(np.einsum("tk,tkd->td", weights, means))

    def cdf(self, encoded: Array, strict: bool = False) -> Floats:
        values = encoded[:, self.n_inputs :]
        includes_zero = (values > 0 if strict else values >= 0)[:, None]
        base_cdf = self._inner.cdf(encoded, strict)
        return self._zero_probabilities * includes_zero + (1 - self._zero_probabilities) * base_cdf

    @classmethod
    def create_placeholder(cls, data: Sequences, n_states: int) -> Self:
        raise InputError(
            'name the base family too, as in "zero-inflated-gamma".', argument="family"
        )

    def encode(self, values: Array) -> Array:
        return self._inner.validate_observations(values, self._support)

    def compute_clustering_features(self, encoded: Array, rng: np.random.Generator) -> Floats:
        if self._inner.support.low <= 0:
            return self._inner.compute_clustering_features(encoded, rng)
        # Cluster a zero with the smallest positive value, which is in the support of the base.
        min_positive = np.min(np.where(encoded > 0, encoded, np.inf), axis=0)
        min_positive = np.where(min_positive < np.inf, min_positive, np.nan)
        return self._inner.compute_clustering_features(
            np.where(encoded == 0, min_positive, encoded), rng
        )

    def _select_features(self, x: Floats) -> Floats:
        return x[:, self.n_inputs :].copy() if self.n_inputs else x

    def _add_nonzero_block(self, builder: CallBuilder, x: Floats) -> tuple[Floats, Floats]:
        """Return block `x` with its zero features as missing values, and the features to count.

        Those include the zeros, unless their probability varies by step.
        """
        nonzero_block = builder.allocate_block(x, x.shape[1])
        builder.add_call(transforms.replace_zeros_with_nan, x, self.n_inputs, nonzero_block)
        features = nonzero_block if self._has_varying_zeros else x
        if self.n_inputs:
            source, columns = features, np.arange(self.n_inputs, x.shape[1])
            features = builder.allocate_block(x, len(columns))
            builder.add_call(take_columns, source, columns, True, features)
        return nonzero_block, features

    def _iterate_zero_blocks(self, x: Floats) -> Iterator[tuple[int, Floats, Floats, Floats]]:
        """Yield each feature, a block of only its zeros, and two (rows, states, lanes) blocks.

        Those are the log probabilities of an excess zero, and of a zero from the base.
        """
        for feature, column in enumerate(range(self.n_inputs, x.shape[1])):
            zero_block = x.copy()
            zero_block[:, self.n_inputs :] = np.nan
            zero_block[:, column] = np.where(x[:, column] == 0, 0, np.nan)
            log_base = np.empty((len(x), self.n_states, LANE_COUNT))
            self._inner.compute_log_densities(zero_block, log_base)
            log_excess, log_complement = self._log_weights[:, :, feature, None]
            yield feature, zero_block, log_excess, log_complement + log_base

    def add_density_calls(self, builder: CallBuilder, x: Floats, out: Floats) -> None:
        """Evaluate the base with zeros as missing values, and then add the terms of the zeros."""
        nonzero_block, features = self._add_nonzero_block(builder, x)
        self._inner.add_density_calls(builder, nonzero_block, out)
        builder.add_call(mixtures.add_zero_inflation_terms, features, self._log_weights, out)
        if self._has_varying_zeros:
            builder.add_callback(self._add_varying_zero_terms, x, out)

    def _add_varying_zero_terms(self, x: Floats, out: Floats) -> None:
        for feature, _, log_excess, log_base in self._iterate_zero_blocks(x):
            is_zero = x[:, self.n_inputs + feature, None] == 0
            out += np.where(is_zero, np.logaddexp(log_excess, log_base), 0)

    def add_statistics_calls(
        self, builder: CallBuilder, x: Floats, gamma: Floats
    ) -> WrapperStatistics:
        """Count zeros and other values, as (2, states, features), and pass the latter to the base.

        The zeros from the base are moved to it here if their fraction varies by step, and
        otherwise once, in `update_parameters`.
        """
        if self._has_varying_zeros:
            return builder.add_python_reduction(self._accumulate_with_varying_zeros, x, gamma)
        return self._add_count_calls(builder, x, gamma)

    def _add_count_calls(self, builder: CallBuilder, x: Floats, gamma: Floats) -> WrapperStatistics:
        nonzero_block, features = self._add_nonzero_block(builder, x)
        counts = builder.allocate_sum(*self._log_weights.shape)
        builder.add_call(accumulate_zero_weights, features, gamma, counts)
        return WrapperStatistics(
            counts, self._inner.add_statistics_calls(builder, nonzero_block, gamma)
        )

    def _accumulate_with_varying_zeros(
        self, statistics: WrapperStatistics | None, x: Floats, gamma: Floats
    ) -> WrapperStatistics:
        block = self._add_count_calls(IMMEDIATE, x, gamma)
        for feature, zero_block, log_excess, log_base in self._iterate_zero_blocks(x):
            is_zero = x[:, self.n_inputs + feature, None] == 0
            weights = np.where(is_zero, gamma[:, : self.n_states], 0)
            log_zero = np.maximum(np.logaddexp(log_excess, log_base), -1e308)
            base_weights = weights * np.exp(log_base - log_zero)
            block.counts[0, :, feature] += (weights * np.exp(log_excess - log_zero)).sum((0, 2))
            block.counts[1, :, feature] += base_weights.sum(axis=(0, 2))
            block.inner = self._inner.accumulate_statistics(block.inner, zero_block, base_weights)
        return block.add_to(statistics)

    def _estimate_zeros(
        self, excess_weights: Floats, weights: Floats, constraints: EmissionConstraints
    ) -> Floats:
        fractions = excess_weights / np.maximum(weights, MIN_EXPECTED_COUNT)
        return np.minimum(estimate_means("zeros", fractions, weights, self.zeros, constraints), 1)

    def update_parameters(
        self,
        statistics: WrapperStatistics,
        constraints: EmissionConstraints,
        step_size: float = 1.0,
    ) -> Self:
        (zero_weights, other_weights), base_statistics = statistics.counts, statistics.inner
        if self._base_has_zeros and not self.n_inputs:
            gamma = convert_to_block((zero_weights * (1 - self._excess_fractions)).T, 0.0)
            base_statistics = self._inner.accumulate_statistics(None, self._zero_block, gamma)
            base_statistics += statistics.inner
        base_constraints = self._get_inner_constraints(constraints)
        base = self._inner.update_parameters(base_statistics, base_constraints, step_size)
        excess_weights = zero_weights * self._excess_fractions
        zeros = self._estimate_zeros(excess_weights, zero_weights + other_weights, constraints)
        return self._with_values_and_inner(zeros, base)

    def initialize_parameters(
        self, x: Floats, gamma: Floats, constraints: EmissionConstraints, rng: np.random.Generator
    ) -> Self:
        """Treat every zero as an excess zero. For counts, updates then assign some to the base."""
        gamma, counts = (
            smooth_posteriors(x, gamma, self.n_states),
            np.zeros(self._log_weights.shape),
        )
        accumulate_zero_weights(self._select_features(x), gamma, counts)
        nonzero_block, _ = self._add_nonzero_block(IMMEDIATE, x)
        base_constraints = self._get_inner_constraints(constraints)
        base = self._inner.initialize_parameters(nonzero_block, gamma, base_constraints, rng)
        zeros = self._estimate_zeros(counts[0], counts.sum(axis=0), constraints)
        initial = self._with_values_and_inner(zeros, base)
        return initial.fit_block(x, gamma, constraints, 3 * self._base_has_zeros)

    def compute_log_prior(self, constraints: EmissionConstraints) -> float:
        inner_log_prior = super().compute_log_prior(constraints)
        return inner_log_prior + compute_beta_log_prior("zeros", self.zeros, constraints)

    def find_degenerate_states(self, constraints: EmissionConstraints, occupancy: Floats) -> Mask:
        return self._inner.find_degenerate_states(
            self._get_inner_constraints(constraints),
            occupancy * (1 - self._zero_probabilities).min(axis=1),
        )

    def find_separated_states(
        self, statistics: WrapperStatistics, constraints: EmissionConstraints
    ) -> Mask:
        base_constraints = self._get_inner_constraints(constraints)
        return self._inner.find_separated_states(statistics.inner, base_constraints)

    def sample(self, states: Integers, rng: np.random.Generator) -> Array:
        return self.sample_given_terms(states, np.zeros((len(states), self.inputs.n_terms)), rng)

    def sample_given_terms(
        self,
        states: Integers,
        terms: Floats,
        rng: np.random.Generator,
        history: Floats | None = None,
    ) -> Array:
        probabilities = self._zero_probabilities[states]
        if autoregression := self._inner.autoregression:
            is_zero = rng.random(probabilities.shape) < probabilities
            return autoregression.sample_with_zeros(states, terms, rng, history, is_zero)
        samples = self._inner.sample_given_terms(states, terms, rng)
        is_zero = rng.random(samples.shape) < probabilities.reshape(samples.shape)
        return np.where(is_zero, 0, samples)
