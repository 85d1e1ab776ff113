"""Backward sampling and k-best backtracking from the results of the forward pass.

Incoming edges are in CSR form: `edge_offsets` and `sources` list the edges into each state,
followed by those into the boundary state that ends a sequence. Their weights have shape
(steps, entries), or (1, entries) if they are constant.
"""

import math

import numpy as np
from numpy.typing import NDArray

from kakure.core.types import Floats, Integers, Mask
from kakure.kernels.compiler import inline_kernel, kernel
from kakure.kernels.simd.blocks import IS_ESTIMATE, N_ROWS, ONLY_STEP
from kakure.kernels.simd.transpose import look_up_rows
from kakure.kernels.simd.vector import to_vector, view_vectors, where

_PATH_GROUP_SIZE = 8  # Paths are interleaved to hide the latency of each path's previous step.

CompactIndices = NDArray[np.uint32]


@inline_kernel
def _compute_max_score(
    sources: CompactIndices,
    log_weights: Floats,
    delta: Floats,
    first_entry: np.uint32,
    stop_entry: np.uint32,
) -> float:
    max_score = -math.inf
    for entry in range(first_entry, stop_entry):
        total = delta[sources[entry]] + log_weights[entry]
        max_score = total if total > max_score else max_score
    return max_score


@inline_kernel
def _compute_cumulative_weights(
    sources: CompactIndices, weights: Floats, is_log_space: bool, alpha: Floats,
    first_entry: np.uint32, stop_entry: np.uint32, cumulative_sums: Floats,
) -> None:  # fmt: skip
    total = 0.0
    if is_log_space:
        max_score = _compute_max_score(sources, weights, alpha, first_entry, stop_entry)
        for entry in range(first_entry, stop_entry):
            total = cumulative_sums[entry] = total + math.exp(
                alpha[sources[entry]] + weights[entry] - max_score
            )
    else:
        for entry in range(first_entry, stop_entry):
            total = cumulative_sums[entry] = total + alpha[sources[entry]] * weights[entry]


@kernel
def sample_backward(
    edge_offsets: CompactIndices, sources: CompactIndices, weights: Floats, is_log_space: bool,
    is_last_step: Mask, alphas: Floats, first_step: int, uniforms: Floats, cumulative_sums: Floats,
    paths: Integers,
) -> None:  # fmt: skip
    """Sample paths[p, t] = i with probability proportional to alpha[t, i] A[i, paths[p, t + 1]].

    `uniforms` has shape (steps, paths) and starts at `first_step`. `cumulative_sums` is scratch
    with one value per entry.
    """
    boundary_state = np.uint64(len(edge_offsets) - 2)
    for first_path in range(0, len(paths), _PATH_GROUP_SIZE):
        for row in range(len(uniforms) - 1, -1, -1):
            t = np.uint64(first_step + row)
            step_weights = weights[np.uint64(min(row, len(weights) - 1))]
            for p in range(
                np.uint64(first_path), np.uint64(min(first_path + _PATH_GROUP_SIZE, len(paths)))
            ):
                target = (
                    boundary_state if is_last_step[t] else np.uint64(paths[p, t + np.uint64(1)])
                )
                first_entry, stop_entry = edge_offsets[target], edge_offsets[target + np.uint64(1)]
                _compute_cumulative_weights(
                    sources,
                    step_weights,
                    is_log_space,
                    alphas[t],
                    first_entry,
                    stop_entry,
                    cumulative_sums,
                )
                last_entry = np.uint32(stop_entry - 1)
                threshold = uniforms[np.uint64(row), p] * cumulative_sums[last_entry]
                sampled_entry = np.uint64(first_entry)
                for entry in range(first_entry, last_entry):
                    sampled_entry += np.uint64(cumulative_sums[entry] <= threshold)
                paths[p, t] = sources[sampled_entry]


@kernel
def sample_backward_time_parallel(
    transitions_transposed: Floats,
    cursor: Integers,
    position_flags: Floats,
    alphas: Floats,
    index: int,
    message: Floats,
    path: Floats,
    scratch: Floats,
) -> None:
    """Sample path `index` through a time-parallel block. On input, `path` holds uniform variates.

    `transitions_transposed` and `message` are as in `backtrack_dense`, but the matrix holds
    probabilities instead of their logarithms.
    """
    alpha = view_vectors(alphas)
    cumulative_sums = view_vectors(scratch)
    n_states = transitions_transposed.shape[1]
    state = to_vector(n_states) if cursor[IS_ESTIMATE] else view_vectors(message)[index, 0]
    for t in range(cursor[N_ROWS] - 1, -1, -1):
        look_up_rows(
            transitions_transposed,
            where(view_vectors(position_flags)[t, 0] >= ONLY_STEP, n_states, state),
            cumulative_sums,
            0,
        )
        total = to_vector(0.0)
        for i in range(n_states):
            total = cumulative_sums[0, i] = total + cumulative_sums[0, i] * alpha[t, i]
        threshold, state = view_vectors(path)[t, 0] * total, to_vector(0.0)
        for i in range(n_states - 1):
            state = where(cumulative_sums[0, i] <= threshold, i + 1, state)
        view_vectors(path)[t, 0] = state
    view_vectors(message)[index, 0] = state


@kernel
def backtrack_with_deviations(
    edge_offsets: CompactIndices, sources: CompactIndices, log_weights: Floats,
    tie_tolerance: float, is_last_step: Mask, deltas: Floats, first_step: int, stop: int,
    max_loss: float, path: Integers, deviations: Floats,
) -> int:  # fmt: skip
    """Backtrack `path` from `stop` to `first_step`, and return the number of deviations found.

    A row of `deviations` is (loss, step, state): an alternative state for that step, which lowers
    the path's log probability by a loss below `max_loss`.
    """
    boundary_state, n_deviations = len(edge_offsets) - 2, 0
    for t in range(stop - 1, first_step - 1, -1):
        target = boundary_state if is_last_step[t] else path[t + 1]
        step_weights = log_weights[min(t - first_step, len(log_weights) - 1)]
        first_entry, stop_entry = edge_offsets[target], edge_offsets[target + 1]
        max_score = _compute_max_score(sources, step_weights, deltas[t], first_entry, stop_entry)
        is_unassigned = True
        for entry in range(first_entry, stop_entry):
            loss = max_score - (deltas[t, sources[entry]] + step_weights[entry])
            if is_unassigned and loss <= tie_tolerance:
                path[t], is_unassigned = sources[entry], False
            elif loss < max_loss:
                deviations[n_deviations, 0] = loss
                deviations[n_deviations, 1] = t
                deviations[n_deviations, 2] = sources[entry]
                n_deviations += 1
    return n_deviations
