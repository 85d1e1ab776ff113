"""Emission weights: the densities of a block in a semiring, scaled to a maximum of about 1."""

import math

from kakure.core.types import Floats
from kakure.kernels.compiler import inline_kernel, kernel
from kakure.kernels.simd.blocks import INNER_STEP, PADDING_STEP, is_first_step, is_last_step
from kakure.kernels.simd.elementary import MIN_EXP_ARGUMENT, exp
from kakure.kernels.simd.transpose import look_up_padded_rows, look_up_rows
from kakure.kernels.simd.vector import (
    LANE_COUNT,
    any_lane,
    maximum,
    minimum,
    take,
    to_vector,
    view_flat_vectors,
    view_vectors,
    where,
)

_MIN_WEIGHT = math.exp(MIN_EXP_ARGUMENT)
_MAX_UNSHIFTED_LOG = 20.0
_MIN_MAX_WEIGHT = 2.0**-50  # The weights of a step with a smaller maximum must be scaled again.


@inline_kernel
def _shift_row(
    densities: Floats, t: int, position_flags: Floats, log_boundary_weights: Floats,
    weights: Floats, shifts: Floats,
) -> None:  # fmt: skip
    b, n_expanded_states, n_states = view_vectors(weights), weights.shape[1], densities.shape[1]
    position_flag = view_vectors(position_flags)[t, 0]
    shift = to_vector(-1e308)  # Finite, because -inf - -inf is NaN.
    if n_expanded_states > n_states or any_lane(position_flag > INNER_STEP):
        k = 0
        for j in range(n_expanded_states):
            log_initial = where(is_first_step(position_flag), log_boundary_weights[0, j], 0.0)
            log_final = where(is_last_step(position_flag), log_boundary_weights[1, j], 0.0)
            value = view_vectors(densities)[t, k] + log_initial + log_final
            value = where(position_flag == PADDING_STEP, -math.inf, value)
            b[t, j], shift = value, maximum(shift, value)
            k = k + 1 if k + 1 < n_states else 0
    else:
        for j in range(n_expanded_states):
            shift = maximum(shift, b[t, j])
    view_vectors(shifts)[t, 0] = shift
    for j in range(n_expanded_states):
        b[t, j] -= shift


@inline_kernel
def _exponentiate_vectors(array: Floats, first: int, stop: int) -> None:
    """Exponentiate vectors `first` to `stop` of the flattened `array`."""
    vectors = view_flat_vectors(array)
    for i in range(first, stop):
        vectors[i] = exp(vectors[i])


@kernel
def compute_weights(
    densities: Floats, position_flags: Floats, log_boundary_weights: Floats, exponentiate: bool,
    weights: Floats, shifts: Floats,
) -> None:  # fmt: skip
    """Convert log `densities` (rows, states, lanes) to `weights` b with a maximum of 1 per step.

    `shifts` receives the subtracted log maxima. `densities` and `weights` must be the same array
    unless the states are expanded, in which case expanded state j has the density of j % n_states.
    `log_boundary_weights` (2, expanded states) holds the log start and end probabilities. They are
    added before the shift, so that an impossible state does not determine the scale.
    """
    for t in range(len(densities)):
        _shift_row(densities, t, position_flags, log_boundary_weights, weights, shifts)
    _exponentiate_vectors(weights, 0, len(weights) * weights.shape[1] * exponentiate)


@kernel
def compute_weight_table(
    log_table: Floats, may_shift: bool, exponentiate: bool, table: Floats, shifts: Floats
) -> None:
    """Convert each row of `log_table` as `compute_weights` converts a step, if it is far from 1.

    `table` is padded to whole vectors. The last of `shifts` tells whether any other is nonzero.
    """
    n_rows, n_states = log_table.shape
    shifts[n_rows] = 0.0
    for i in range(len(table)):
        shift = -1e308
        for k in range(n_states * (i < n_rows)):
            shift = log_table[i, k] if log_table[i, k] > shift else shift
        if not (may_shift and i < n_rows and abs(shift) > _MAX_UNSHIFTED_LOG):
            shift = 0.0
        for k in range(table.shape[1]):
            table[i, k] = log_table[i, k] - shift if i < n_rows and k < n_states else 0.0
        if i < n_rows:
            shifts[i], shifts[n_rows] = shift, shifts[n_rows] + (shift != 0.0)
    _exponentiate_vectors(table, 0, table.size // LANE_COUNT * exponentiate)


@kernel
def look_up_weights(
    x: Floats, log_table: Floats, table: Floats, table_shifts: Floats, position_flags: Floats,
    log_boundary_weights: Floats, boundary_weights: Floats, exponentiate: bool, weights: Floats,
    shifts: Floats,
) -> None:  # fmt: skip
    """Run `compute_weights` on rows x[t, 0] of `log_table`, with few exponentials.

    `table`, `table_shifts` and `boundary_weights` come from `compute_weight_table`.
    """
    b, n_states, has_shifts = (
        view_vectors(weights),
        weights.shape[1],
        table_shifts[len(log_table)] > 0,
    )
    for t in range(len(x)):
        codes, position_flag = view_vectors(x)[t, 0], view_vectors(position_flags)[t, 0]
        look_up_padded_rows(table, codes, n_states, b, t)
        view_vectors(shifts)[t, 0] = take(table_shifts, codes) if has_shifts else to_vector(0.0)
        if not any_lane(position_flag > INNER_STEP):
            continue
        if exponentiate and not any_lane(position_flag == PADDING_STEP):
            largest, is_first = to_vector(0.0), is_first_step(position_flag)
            for j in range(n_states):
                initial = where(is_first, boundary_weights[0, j], 1.0)
                final = where(is_last_step(position_flag), boundary_weights[1, j], 1.0)
                is_possible = minimum(minimum(initial, final), b[t, j]) > 0.0
                value = where(is_possible, maximum(b[t, j] * initial * final, _MIN_WEIGHT), 0.0)
                b[t, j], largest = value, maximum(largest, value)
            if not any_lane(largest < _MIN_MAX_WEIGHT):
                continue
        if exponentiate:
            look_up_rows(log_table, codes, b, t)
        shift = to_vector(0.0) if exponentiate else view_vectors(shifts)[t, 0]
        _shift_row(weights, t, position_flags, log_boundary_weights, weights, shifts)
        view_vectors(shifts)[t, 0] += shift
        _exponentiate_vectors(weights, t * n_states, (t + exponentiate) * n_states)
