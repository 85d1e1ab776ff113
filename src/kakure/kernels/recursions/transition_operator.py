"""The transition matrix as a linear operator, in the time-parallel or state-parallel layout.

Both layouts partition the target states into tiles, and list for each tile only the source states
with an edge into it. The cost is therefore proportional to the number of edges.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numba import types
from numpy.typing import NDArray

from kakure.core.types import Floats
from kakure.kernels.compiler import define_generic, inline_kernel
from kakure.kernels.simd.elementary import reduce_semiring_sum
from kakure.kernels.simd.vector import (
    LANE_COUNT,
    Vector,
    VectorView,
    allocate_on_stack,
    any_lane,
    cast_like,
    get_element,
    get_lane,
    get_marker_class,
    select_constant,
    to_vector,
    view_vectors,
)

TILE_SIZE = 4
MAX_REMAINDER_STATES = 4096  # The size of the stack array that lists a remainder's sources.


# Marker types for the layout. As with the semiring markers, kernels use only the type.
TimeParallel: TypeAlias = np.uint8
"""Each lane processes its own chunk of steps. Arrays have shape (steps, states, chunks)."""
StateParallel: TypeAlias = np.uint16
"""One chunk, with the states across the lanes. Arrays have shape (steps, vectors, lanes)."""


class TransitionOperator(NamedTuple):
    """Entries tile_offsets[i] to tile_offsets[i + 1] are the edges from `sources` into tile i."""

    semiring: np.integer
    layout: np.integer
    tile_offsets: NDArray[np.uint32]  # (tiles + 1,)
    sources: NDArray[np.uint32]  # (entries,), ascending within a tile
    weights: Floats
    """Shape (entries, TILE_SIZE) if time-parallel, otherwise (entries, LANE_COUNT).

    Time-varying weights have a leading axis of steps.
    """
    remainder: Any  # A `Remainder`, or an empty tuple.
    size: int
    """A `Constant`: the states of a small complete graph, whose loops are unrolled, or else 0."""


type Remainder = tuple[Floats, Floats, float]
"""Small weights of a complete graph, which are applied only where they exceed rounding errors.

It has the weights of every (tile, source), which are zero for the operator's own entries; for each
tile, the fraction of the total mass above which a result needs none of them; and the fraction
below which a source is negligible. All are in the operator's semiring.
"""

type PackedOperator = tuple[Any, ...]
"""The fields of a `TransitionOperator` as a plain tuple, which a kernel call can take."""


@inline_kernel
def _load_weight(weights: Floats, prototype: VectorView, step: int, entry: int, k: int) -> Vector:
    """Return, in each lane, the weight from an entry's source state into state `k` of its tile."""
    if weights.ndim == 2:
        return cast_like(prototype, weights.flat[entry * TILE_SIZE + k])
    return cast_like(prototype, view_vectors(weights)[step, entry * TILE_SIZE + k])


@inline_kernel
def _load_tile_weights(
    weights: Floats, prototype: VectorView, step: int, entry: int | np.int64
) -> Vector:
    """Return the weights from an entry's source state into all states of its tile."""
    if weights.ndim == 2:
        return cast_like(prototype, view_vectors(weights)[entry])
    return cast_like(prototype, view_vectors(weights)[step, entry])


def _dispatch_on_layout(
    time_parallel: Callable[..., object], state_parallel: Callable[..., object]
) -> Callable[..., Vector]:
    """Return a kernel function that dispatches on the layout of its first argument."""

    def dispatch_call(*arguments: object) -> Vector:
        raise NotImplementedError("This function can be called only from a Numba kernel.")

    def select_implementation(operator: types.Type, *_: types.Type) -> Callable[..., object]:
        return time_parallel if get_marker_class(operator[1]) is TimeParallel else state_parallel

    return define_generic(dispatch_call, select_implementation)


def _apply_time_parallel(
    operator: TransitionOperator,
    step: int,
    x: VectorView,
    t: int,
    out: VectorView,
    row: int,
    n_vectors: int,
) -> None:
    tile_offsets, sources, weights = operator.tile_offsets, operator.sources, operator.weights
    for tile in range(1 if operator.size else len(tile_offsets) - 1):
        sum0 = sum1 = sum2 = sum3 = select_constant(x, 0.0, -math.inf)
        first, stop = np.int64(tile_offsets[tile]), np.int64(tile_offsets[tile + 1])
        for entry in range(0 if operator.size else first, operator.size or stop):
            source = x[t, entry if operator.size else np.int64(sources[np.uint64(entry)])]
            sum0 += source * _load_weight(weights, x, step, entry, 0)
            sum1 += source * _load_weight(weights, x, step, entry, 1)
            sum2 += source * _load_weight(weights, x, step, entry, 2)
            sum3 += source * _load_weight(weights, x, step, entry, 3)
        j = tile * TILE_SIZE
        out[row, j] = sum0
        if j + 1 < n_vectors:
            out[row, j + 1] = sum1
        if j + 2 < n_vectors:
            out[row, j + 2] = sum2
        if j + 3 < n_vectors:
            out[row, j + 3] = sum3


def _apply_state_parallel(
    operator: TransitionOperator,
    step: int,
    x: VectorView,
    t: int,
    out: VectorView,
    row: int,
    n_vectors: int,
) -> None:
    tile_offsets, sources, weights = operator.tile_offsets, operator.sources, operator.weights
    for tile in range(n_vectors):
        sum0 = sum1 = select_constant(x, 0.0, -math.inf)
        # Alternating between two accumulators shortens the dependency chain.
        for entry in range(tile_offsets[tile], tile_offsets[tile + 1]):
            term = _load_tile_weights(weights, x, step, entry) * get_element(x, t, sources[entry])
            sum0, sum1 = sum1, sum0 + term
        out[row, tile] = sum0 + sum1


def _apply_remainder(
    operator: TransitionOperator, x: VectorView, t: int, out: VectorView, row: int, n_vectors: int
) -> None:
    weights, tile_bounds, source_bound = operator.remainder
    zero = total = select_constant(x, 0.0, -math.inf)
    for j in range(n_vectors):
        total += x[t, j]
    total = sum_over_states(operator, total)
    n_sources, vectors_per_tile = len(weights) // len(tile_bounds), _count_tile_vectors(operator)
    active_sources, n_active = allocate_on_stack(MAX_REMAINDER_STATES), -1
    for j in range(n_vectors):
        tile = j // vectors_per_tile
        if not any_lane(out[row, j] < total * cast_like(x, tile_bounds[tile])):
            continue
        if n_active < 0:
            n_active, min_mass = 0, total * cast_like(x, source_bound)
            for source in range(n_sources):
                active_sources[n_active] = source
                n_active += any_lane(_load_source(operator, x, t, source) > min_mass)
        sum0 = sum1 = zero
        for i in range(n_active):
            source = active_sources[i]
            weight = _load_remainder(operator, x, tile * n_sources + source, j % vectors_per_tile)
            sum0, sum1 = sum1, sum0 + weight * _load_source(operator, x, t, source)
        out[row, j] += sum0 + sum1


_count_tile_vectors = _dispatch_on_layout(lambda operator: TILE_SIZE, lambda operator: 1)
_load_source = _dispatch_on_layout(
    lambda operator, x, t, source: x[t, source],
    lambda operator, x, t, source: cast_like(x, get_element(x, t, source)),
)
_load_remainder = _dispatch_on_layout(
    lambda operator, x, entry, k: _load_weight(operator.remainder[0], x, 0, entry, k),
    lambda operator, x, entry, k: _load_tile_weights(operator.remainder[0], x, 0, entry),
)
_apply_entries = _dispatch_on_layout(_apply_time_parallel, _apply_state_parallel)
_apply_any_remainder = define_generic(
    lambda *arguments: None,
    lambda operator, *_: _apply_remainder if len(operator[5]) else _apply_no_remainder,
)


def _apply_no_remainder(
    operator: TransitionOperator, x: VectorView, t: int, out: VectorView, row: int, n_vectors: int
) -> None:
    pass


@inline_kernel
def apply_operator(
    operator: TransitionOperator,
    step: int,
    x: VectorView,
    t: int,
    out: VectorView,
    row: int,
    n_vectors: int,
) -> None:
    """Compute out[row, j] = sum_i x[t, i] * A[i, j], for rows of `n_vectors` vectors.

    `step` selects A if it is time-varying.
    """
    _apply_entries(operator, step, x, t, out, row, n_vectors)
    _apply_any_remainder(operator, x, t, out, row, n_vectors)


def _write_time_parallel(
    operator: TransitionOperator, array: Floats, t: int, value: Vector
) -> None:
    view_vectors(array)[t, 0] = value


def _write_state_parallel(
    operator: TransitionOperator, array: Floats, t: int, value: Vector
) -> None:
    array[t // LANE_COUNT, 0, t % LANE_COUNT] = get_lane(value, 0)


sum_over_states = _dispatch_on_layout(
    lambda operator, x: x, lambda operator, x: reduce_semiring_sum(x)
)
"""Reduce the sum of a row's vectors to the sum over its states."""

read_step = _dispatch_on_layout(
    lambda operator, array, t: view_vectors(array)[t, 0],
    lambda operator, array, t: to_vector(array[t // LANE_COUNT, 0, t % LANE_COUNT]),
)
"""Return step `t` of a block of one column, as a vector aligned with that step's states."""

write_step = _dispatch_on_layout(_write_time_parallel, _write_state_parallel)
