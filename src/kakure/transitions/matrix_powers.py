"""A chain that crosses a long time gap in one step, by a power of its transition matrix.

Powers are taken by squaring in log space, so a gap of g steps costs O(log g) and loses no state.
"""

from dataclasses import replace
from functools import reduce

import numpy as np

from kakure.core.logarithms import compute_log, logsumexp
from kakure.core.types import Floats, Integers
from kakure.data.sequences import Sequences
from kakure.parameters.statistics import Statistics, WeightedSample
from kakure.transitions.chain import Chain
from kakure.transitions.edges import EdgeProbabilities
from kakure.transitions.model import ReducedStatistics
from kakure.transitions.modified import (
    ModifiedCounts,
    ReplacedModel,
    build_modified_inputs,
    get_base_inputs,
)

_MAX_PRODUCT_FLOATS = 2**20


def bind_matrix_powers(
    base: Chain, data: Sequences, uses_max_plus: bool
) -> tuple[Chain, Sequences]:
    """Return the chain for `data.transition_powers`, and the data with its inputs instead."""
    assert data.transition_powers is not None
    steps, indices = np.flatnonzero(data.transition_powers > 1), np.full(data.n_steps, -1)
    keys = np.column_stack([data.transition_powers[steps], get_base_inputs(base, data)[steps]])
    keys, indices[steps] = np.unique(keys, axis=0, return_inverse=True)
    model = _MatrixPowerModel(base, keys[:, 0].astype(np.int64), keys[:, 1:], uses_max_plus)
    inputs = build_modified_inputs(base, data, indices)
    return model.build_chain(), replace(data, transition_inputs=inputs, transition_powers=None)


class _MatrixPowerModel(ReplacedModel):
    """Its last input is the 1-based index of a distinct time gap, or 0."""

    def __init__(
        self, base: Chain, lengths: Integers, base_inputs: Floats, uses_max_plus: bool = False
    ) -> None:
        """Take each gap's number of transitions, and its transition inputs for `base`."""
        self._lengths, self._base_inputs = lengths, base_inputs
        self._log_base_matrices = base.compute_matrices(base_inputs, is_log_space=True)
        self._add = np.maximum if uses_max_plus else np.logaddexp
        self._is_stochastic = not (uses_max_plus or base.probabilities[base.graph.end_edges].any())
        super().__init__(base, self._compute_powers(lengths, None)[0])

    def compute_statistics(
        self, edges: EdgeProbabilities, inputs: Floats, weights: Floats, xi: Floats
    ) -> ModifiedCounts:
        """Return the counts across time gaps apart from those of the other steps."""
        steps, gap_indices = self._find_modified_steps(inputs)
        sample, xi = WeightedSample(gap_indices.astype(np.float64), xi[steps]), xi.copy()
        xi[steps] = 0
        base_statistics = None
        if self.base.is_time_varying:
            base_statistics = self._compute_base_statistics(inputs, self._to_base_rows(xi))
        return ModifiedCounts([sample], base_statistics, np.einsum("tij->ij", xi))

    def reduce_statistics(
        self, counts: Floats, statistics: Statistics | None, is_for_update: bool
    ) -> ReducedStatistics:
        """Return the expected counts of the base chain's edges, and its other statistics.

        The transitions inside a long gap mostly reproduce the current matrix, which would stall EM.
        `is_for_update` removes that component as far as the counts remain positive. The gradient
        within each row's simplex is unchanged, but an update may then decrease the likelihood.
        """
        assert isinstance(statistics, ModifiedCounts)
        assert statistics.other_counts is not None
        lengths = self._lengths
        if is_for_update:
            lengths = np.minimum(lengths, self._find_mixing_length())
        endpoint_counts = statistics.sum_by_index(len(lengths))
        inner_counts = self._count_inner_transitions(endpoint_counts, lengths)
        matrices = np.exp(self._log_base_matrices)
        if is_for_update:
            occupancy = inner_counts.sum(axis=2, keepdims=True)
            ratios = np.divide(
                inner_counts, matrices, np.full(inner_counts.shape, np.inf), where=matrices > 0
            )
            deficit = occupancy - ratios.min(axis=2, keepdims=True) * self._is_stochastic
            inner_counts = (
                inner_counts - (occupancy - 2 * deficit.clip(0)).clip(0) * matrices
            ).clip(0)
        base, n = self.base, self.base.n_states
        table = counts.reshape(n + 1, n + 1).copy()  # The edges of a complete graph.
        table[:-1, :-1] = statistics.other_counts + inner_counts.sum(axis=0)
        base_statistics = statistics.base
        if base_statistics is not None:
            weights, xi = map(self._to_base_rows, (matrices, inner_counts))
            inner = base.model.compute_statistics(base, self._base_inputs, weights, xi)
            assert inner is not None
            base_statistics += inner
        base_counts = table[base.graph.sources, base.graph.targets]
        return ReducedStatistics(base_counts, base_statistics, are_counts_approximate=True)

    def _count_inner_transitions(self, endpoint_counts: Floats, lengths: Integers) -> Floats:
        """Return A * (sum_s A^s G' A^(g-1-s))' for each gap, with G = endpoint_counts / A^g."""
        has_counts = endpoint_counts > 0
        weights = compute_log(endpoint_counts) - np.where(has_counts, self._log_matrices, 0)
        derivatives = self._compute_powers(lengths, weights.mT)[1]
        return np.asarray(np.exp(self._log_base_matrices + derivatives.mT))

    def _compute_powers(self, lengths: Integers, direction: Floats | None) -> tuple[Floats, Floats]:
        """Return the logs of each A^g, and of its derivative in `direction` if there is one."""
        square, square_derivative = self._log_base_matrices, direction
        power = np.broadcast_to(compute_log(np.eye(square.shape[1])), square.shape)
        derivative = np.full(square.shape, -np.inf)
        for bit in range(int(lengths.max()).bit_length()):
            is_set = (lengths >> bit & 1).astype(bool)[:, None, None]
            if square_derivative is not None:
                terms = (
                    self._multiply_matrices(derivative, square),
                    self._multiply_matrices(power, square_derivative),
                )
                derivative = np.where(is_set, np.logaddexp(*terms), derivative)
                square_derivative = np.logaddexp(
                    self._multiply_matrices(square_derivative, square),
                    self._multiply_matrices(square, square_derivative),
                )
            power = np.where(is_set, self._multiply_matrices(power, square), power)
            square = self._square_matrices(square)
        return power, derivative

    def _find_mixing_length(self) -> int:
        """Return an exponent beyond which the powers differ only by rounding."""
        square, max_length, length = self._log_base_matrices, int(self._lengths.max()), 1
        while length < max_length:
            previous, square, length = square, self._square_matrices(square), 2 * length
            if np.allclose(previous, square, rtol=0, atol=1e-13):
                return 2 * length
        return max_length

    def _square_matrices(self, log_matrices: Floats) -> Floats:
        """Square and renormalize, as the rounding error in the row sums would otherwise double."""
        square = self._multiply_matrices(log_matrices, log_matrices)
        return square - logsumexp(square, axis=2, keepdims=True) if self._is_stochastic else square

    def _multiply_matrices(self, left: Floats, right: Floats) -> Floats:
        return multiply_log_matrices(left, right, self._add)


def multiply_log_matrices(left: Floats, right: Floats, add: np.ufunc) -> Floats:
    """Return the products of two stacks of log matrices, with `add` as the sum."""
    batch_size = max(1, _MAX_PRODUCT_FLOATS // left.size)
    products = (
        add.reduce(left[:, :, k : k + batch_size, None] + right[:, None, k : k + batch_size], 2)
        for k in range(0, left.shape[2], batch_size)
    )
    return np.asarray(reduce(add, products))
