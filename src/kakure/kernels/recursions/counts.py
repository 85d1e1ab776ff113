"""Expected counts of the initial, transition and final edges in one block."""

import math

import numpy as np
from numpy.typing import NDArray

from kakure.core.types import Floats, Integers
from kakure.kernels.compiler import inline_kernel, kernel
from kakure.kernels.recursions.transition_operator import (
    TILE_SIZE,
)
from kakure.kernels.simd.blocks import INNER_STEP, PADDING_STEP, is_first_step, is_last_step
from kakure.kernels.simd.elementary import to_probability
from kakure.kernels.simd.vector import (
    Vector,
    VectorView,
    any_lane,
    maximum,
    reduce_sum,
    select_constant,
    to_vector,
    view_vectors,
    where,
)

_ROW_BATCH_SIZE = 64  # These rows stay in cache for all entries.


@inline_kernel
def _add_count(
    total: Vector, weights: Floats, edge_indices: Integers, i: int, counts: Floats
) -> None:
    # Absent edges have weight zero, so they add nothing.
    counts[np.uint64(edge_indices.flat[i])] += reduce_sum(to_probability(total * weights.flat[i]))


@inline_kernel
def _count_transitions(
    tile_offsets: NDArray[np.uint32], sources: NDArray[np.uint32], weights: Floats,
    edge_indices: Integers, n_states: int, n_rows: int, alpha: VectorView, ratio: VectorView,
    counts: Floats,
) -> None:  # fmt: skip
    """Add sum_t alpha[t, i] * A[i, j] * ratio[t, j] to the count of each edge from i to j."""
    for first_row in range(0, n_rows, _ROW_BATCH_SIZE):
        stop_row = first_row + _ROW_BATCH_SIZE if first_row + _ROW_BATCH_SIZE < n_rows else n_rows
        for tile in range(len(tile_offsets) - 1):
            j = tile * TILE_SIZE
            j1 = j + (j + 1 < n_states)
            j2 = j1 + (j1 + 1 < n_states)
            j3 = j2 + (j2 + 1 < n_states)
            for entry in range(tile_offsets[tile], tile_offsets[tile + 1]):
                i = sources[entry]
                sum0 = sum1 = sum2 = sum3 = select_constant(alpha, 0.0, -math.inf)
                for t in range(first_row, stop_row):
                    source = alpha[t, i]
                    sum0 += source * ratio[t, j]
                    sum1 += source * ratio[t, j1]
                    sum2 += source * ratio[t, j2]
                    sum3 += source * ratio[t, j3]
                _add_count(sum0, weights, edge_indices, entry * TILE_SIZE, counts)
                _add_count(sum1, weights, edge_indices, entry * TILE_SIZE + 1, counts)
                _add_count(sum2, weights, edge_indices, entry * TILE_SIZE + 2, counts)
                _add_count(sum3, weights, edge_indices, entry * TILE_SIZE + 3, counts)


@inline_kernel
def _count_boundary_edges(
    row_offsets: Integers, gammas: Floats, position_flags: Floats, counts: Floats
) -> None:
    """Count the states of first and last steps, and set `gammas` to 0 at padding steps."""
    gamma, n_states = view_vectors(gammas), len(row_offsets) - 2
    for first_row in range(0, len(gammas), 32):
        stop_row = first_row + 32 if first_row + 32 < len(gammas) else len(gammas)
        rows, max_flag = range(first_row, stop_row), to_vector(INNER_STEP)
        for t in rows:
            max_flag = maximum(max_flag, view_vectors(position_flags)[t, 0])
        for j in range(n_states if any_lane(max_flag > INNER_STEP) else 0):
            initial_count = final_count = to_vector(0.0)
            for t in rows:
                position_flag = view_vectors(position_flags)[t, 0]
                posterior = gamma[t, j] = where(position_flag == PADDING_STEP, 0.0, gamma[t, j])
                initial_count += where(is_first_step(position_flag), posterior, 0.0)
                final_count += where(is_last_step(position_flag), posterior, 0.0)
            counts[row_offsets[n_states] + j] += reduce_sum(initial_count)
            counts[row_offsets[j + 1] - 1] += reduce_sum(final_count)


@kernel
def accumulate_edge_counts(
    semiring: np.integer, tile_offsets: NDArray[np.uint32], sources: NDArray[np.uint32],
    weights: Floats, edge_indices: Integers, row_offsets: Integers, position_flags: Floats,
    alphas: Floats, ratios: Floats, gammas: Floats, counts: Floats,
) -> None:  # fmt: skip
    """Add each edge's expected count to `counts`.

    The first arguments are fields of a time-parallel `TransitionOperator`. `edge_indices` maps its
    weights to edges, and `row_offsets` holds the CSR offsets of the transition graph.
    """
    _count_transitions(
        tile_offsets, sources, weights, edge_indices, len(row_offsets) - 2, len(alphas),
        view_vectors(alphas, semiring), view_vectors(ratios, semiring), counts,
    )  # fmt: skip
    _count_boundary_edges(row_offsets, gammas, position_flags, counts)
