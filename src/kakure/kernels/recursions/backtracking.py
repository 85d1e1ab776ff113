"""Viterbi backtracking. Backpointers are not stored: each is recomputed from the deltas."""

import math

import numpy as np
from numpy.typing import NDArray

from kakure.core.types import Floats, Integers
from kakure.kernels.compiler import inline_kernel, kernel
from kakure.kernels.simd.blocks import IS_ESTIMATE, N_ROWS, ONLY_STEP, read_block
from kakure.kernels.simd.transpose import look_up_padded_rows
from kakure.kernels.simd.vector import (
    LANE_COUNT,
    Vector,
    VectorView,
    allocate_on_stack,
    any_lane,
    get_lane,
    maximum,
    to_vector,
    view_vectors,
    where,
)


@inline_kernel
def _find_first_at_least(scores: VectorView, t: int, n_states: int, threshold: Vector) -> Vector:
    """Return the lowest state whose score in row `t` is at least `threshold`."""
    state = to_vector(0.0)
    for i in range(n_states - 1, -1, -1):
        state = where(scores[t, i] >= threshold, i, state)
    return state


@inline_kernel
def _find_first_maximum(scores: VectorView, t: int, n_states: int, tie_tolerance: float) -> Vector:
    """Return the lowest state whose score in row `t` is within `tie_tolerance` of the maximum."""
    max_score = to_vector(-math.inf)
    for i in range(n_states):
        max_score = maximum(max_score, scores[t, i])
    return _find_first_at_least(scores, t, n_states, max_score - tie_tolerance)


@kernel
def find_posterior_argmax(gammas: Floats, n_states: int, path: Floats) -> None:
    """Write each step's most probable state to `path`. Ties go to the lowest state."""
    for t in range(len(gammas)):
        view_vectors(path)[t, 0] = _find_first_maximum(view_vectors(gammas), t, n_states, 0.0)


@kernel
def backtrack_dense(
    log_transitions_transposed: Floats, tie_tolerance: float, cursor: Integers,
    position_flags: Floats, deltas: Floats, message: Floats, path: Floats, scratch: Floats,
    size: int,
) -> None:  # fmt: skip
    """Set path[t] = argmax_i delta[t, i] + log A[i, path[t + 1]] in a time-parallel block.

    Of the states within `tie_tolerance` of the maximum, the lowest is chosen.
    `log_transitions_transposed` has an extra row of zeros for steps without a successor, and
    is padded for `look_up_padded_rows`. `size` is as in `TransitionOperator`.
    `message[0, 0]` is the state after the block on input, and the block's first state on output.
    """
    delta = view_vectors(deltas)
    score = view_vectors(scratch)
    n_states = size or scratch.shape[1]
    state = to_vector(n_states) if cursor[IS_ESTIMATE] else view_vectors(message)[0, 0]
    for t in range(cursor[N_ROWS] - 1, -1, -1):
        target = where(view_vectors(position_flags)[t, 0] >= ONLY_STEP, n_states, state)
        look_up_padded_rows(log_transitions_transposed, target, n_states, score, 0)
        max_score = to_vector(-math.inf)
        for i in range(n_states):
            total = score[0, i] = score[0, i] + delta[t, i]
            max_score = maximum(max_score, total)
        view_vectors(path)[t, 0] = state = _find_first_at_least(
            score, 0, n_states, max_score - tie_tolerance
        )
    view_vectors(message)[0, 0] = state


@inline_kernel
def _load_log_weight(log_weights: Floats, row: np.uint64, entry: int, lane: np.uint64) -> float:
    """Return an entry's log weight. `log_weights` is one-dimensional if it is constant."""
    if log_weights.ndim == 1:
        return np.float64(log_weights[entry])
    return np.float64(log_weights[row, entry, lane])


@kernel
def backtrack_sparse(
    edge_offsets: NDArray[np.uint32], sources: NDArray[np.uint32], log_weights: Floats,
    tie_tolerance: float, cursor: Integers, position_flags: Floats, deltas: Floats, message: Floats,
    path: Floats,
) -> None:  # fmt: skip
    """Backtrack as `backtrack_dense` does, but lane by lane and over incoming edges only.

    Within a step of `deltas`, the states have stride `chunk_count`. State index `n_states` means
    that there is no successor, so any state may precede it.
    """
    n_states, chunk_count = len(edge_offsets) - 2, read_block(cursor).chunk_count
    states, delta = allocate_on_stack(LANE_COUNT), deltas.flat
    if cursor[IS_ESTIMATE]:
        view_vectors(message)[0, 0] = n_states
    for chunk in range(chunk_count):
        states[chunk] = np.int64(message[0, 0, chunk])
    for t in range(cursor[N_ROWS] - 1, -1, -1):
        first = t * deltas.shape[1] * LANE_COUNT
        # Any state can end a sequence, so this search is vectorized across lanes.
        final_states = to_vector(0.0)
        if chunk_count > 1 and any_lane(
            (view_vectors(position_flags)[t, 0] >= ONLY_STEP)
            | (view_vectors(message)[0, 0] == n_states)
        ):
            final_states = _find_first_maximum(view_vectors(deltas), t, n_states, tie_tolerance)
        for chunk in range(chunk_count):
            flat_index = np.uint64(t * chunk_count + chunk)
            row, lane = flat_index // np.uint64(LANE_COUNT), flat_index % np.uint64(LANE_COUNT)
            target = np.uint64(
                n_states if position_flags[row, 0, lane] >= ONLY_STEP else states[chunk]
            )
            if chunk_count > 1 and target == n_states:
                path[row, 0, lane] = message[0, 0, chunk] = states[chunk] = np.int64(
                    get_lane(final_states, chunk)
                )
                continue
            entries = range(edge_offsets[target], edge_offsets[target + np.uint64(1)])
            max_score = -math.inf
            for entry in entries:
                total = delta[np.uint64(first + sources[entry] * chunk_count + chunk)]
                total += _load_log_weight(log_weights, row, entry, lane)
                max_score = total if total > max_score else max_score
            # With an early exit, branch prediction lets the CPU start on the next step.
            for entry in entries:
                total = delta[np.uint64(first + sources[entry] * chunk_count + chunk)]
                if (
                    total + _load_log_weight(log_weights, row, entry, lane)
                    >= max_score - tie_tolerance
                ):
                    states[chunk] = sources[entry]
                    break
            path[row, 0, lane] = message[0, 0, chunk] = states[chunk]
