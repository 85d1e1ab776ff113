"""Blocks: the cache-sized ranges of steps on which every kernel operates.

A block's arrays have shape (rows, columns, LANE_COUNT). A block consists of `LANE_COUNT` chunks of
consecutive steps, or of one. In (row, lane) order, the lanes hold step 0 of every chunk, then step
1 of every chunk, and so on.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kakure.core.types import Array, Floats, Integers
from kakure.kernels.compiler import inline_kernel, kernel
from kakure.kernels.simd.transpose import TRANSPOSE_SIZE, read_rows, write_rows
from kakure.kernels.simd.vector import (
    LANE_COUNT,
    LaneMask,
    Vector,
    any_lane,
    get_lane,
    get_lane_indices,
    minimum,
    to_vector,
    view_vectors,
    where,
)

# Position flags of a step in its sequence. A step with a flag >= ONLY_STEP has no successor.
INNER_STEP, FIRST_STEP, ONLY_STEP, LAST_STEP, PADDING_STEP = 0.0, 1.0, 2.0, 3.0, 4.0


@inline_kernel
def is_first_step(position_flag: Vector) -> LaneMask:
    return (position_flag == FIRST_STEP) | (position_flag == ONLY_STEP)


@inline_kernel
def is_last_step(position_flag: Vector) -> LaneMask:
    return (position_flag == LAST_STEP) | (position_flag == ONLY_STEP)


class Block(NamedTuple):
    """Chunk i holds `chunk_length` steps from start + i * stride. Steps >= `stop` are padding."""

    start: int
    stride: int
    chunk_count: int
    chunk_length: int
    stop: int


CURSOR_FIELDS = (
    "start", "block_stride", "block_chunk_count", "chunk_length", "stop",
    "first_row", "n_rows", "is_estimate", "shard_index",
)  # fmt: skip
"""A cursor is an array of a `Block`'s fields, and of the part of it that a pass must cover.

The forward recursion begins at `first_row`. The backward recursion covers the first `n_rows`, and
derives its input message from the forward pass if `is_estimate`.
"""
FIRST_ROW, N_ROWS, IS_ESTIMATE, SHARD_INDEX = range(5, 9)


@inline_kernel
def read_block(cursor: Integers) -> Block:
    return Block(cursor[0], cursor[1], cursor[2], cursor[3], cursor[4])


@inline_kernel
def compute_step_indices(block: Block, row: int) -> Vector:
    """Return the step index of each lane in `row`."""
    if block.chunk_count == 1:
        return get_lane_indices() + (block.start + row * LANE_COUNT)
    return get_lane_indices() * block.stride + (block.start + row)


@inline_kernel
def _count_contiguous_rows(block: Block, array: Floats, n_columns: int) -> int:
    """Return the number of leading rows that can be copied as one contiguous range per lane."""
    if block.chunk_count == 1 or array.shape[1] != n_columns:
        return 0
    n_rows = block.stop - block.start - (LANE_COUNT - 1) * block.stride
    return n_rows if n_rows < block.chunk_length else block.chunk_length


@kernel
def gather_block(values: Array, cursor: Integers, step_offset: int, out: Floats) -> None:
    """Copy a block from `values` (steps, columns) to `out`. Padding repeats the last step.

    Each step takes the row that is `step_offset` later.
    """
    n_columns, stop = values.shape[1], len(values) if step_offset else cursor[4]
    block = Block(cursor[0] + step_offset, cursor[1], cursor[2], cursor[3], stop)
    row, n_contiguous_rows = 0, _count_contiguous_rows(block, out, n_columns)
    while row < len(out):
        flat_indices = minimum(compute_step_indices(block, row), block.stop - 1) * n_columns
        n_rows = n_contiguous_rows if row < n_contiguous_rows else 1
        for column in range(0, n_rows * n_columns, TRANSPOSE_SIZE):
            count = n_rows * n_columns - column
            read_rows(view_vectors(out), row, column, count, values, flat_indices)
        row += n_rows


@kernel
def convert_to_lanes(array: Floats, out: Floats) -> None:
    """Convert a (steps, vectors, lanes) array of one chunk to (rows, columns, lanes)."""
    n_columns = array.shape[1] * LANE_COUNT
    n_copied = n_columns if n_columns < out.shape[1] else out.shape[1]
    for row in range(len(out)):
        flat_indices = minimum(get_lane_indices() + row * LANE_COUNT, len(array) - 1) * n_columns
        for column in range(0, n_copied, TRANSPOSE_SIZE):
            count = n_copied - column
            read_rows(view_vectors(out), row, column, count, array, flat_indices)


@kernel
def convert_to_state_parallel(array: Floats, padding: float, out: Floats) -> None:
    """Invert `convert_to_lanes`. The lanes after the last column receive `padding`."""
    for t in range(len(out)):
        view_vectors(out)[t, out.shape[1] - 1] = padding
        for k in range(array.shape[1]):
            out[t, k // LANE_COUNT, k % LANE_COUNT] = array[t // LANE_COUNT, k, t % LANE_COUNT]


@kernel
def scatter_block(array: Floats, cursor: Integers, out: Array) -> None:
    """Copy the first columns of the block `array` to `out` (steps, columns), skipping padding."""
    block, n_columns = read_block(cursor), out.shape[1]
    row, n_contiguous_rows = 0, _count_contiguous_rows(block, array, n_columns)
    while row < len(array):
        steps = compute_step_indices(block, row)
        n_rows = n_contiguous_rows if row < n_contiguous_rows else 1
        if any_lane(steps >= block.stop):
            for lane in range(LANE_COUNT):
                step = np.int64(get_lane(steps, lane))
                for column in range(n_columns if step < block.stop else 0):
                    out[step, column] = array[row, column, lane]
        else:
            for column in range(0, n_rows * n_columns, TRANSPOSE_SIZE):
                count = n_rows * n_columns - column
                write_rows(view_vectors(array), row, column, count, out, steps * n_columns)
        row += n_rows


@kernel
def take_columns(array: Floats, columns: Integers, is_block: bool, out: Floats) -> None:
    """Copy `columns` of a block to a block that is 0 after them, or to one row for each step."""
    for t in range(len(out)):
        if is_block:
            for i in range(out.shape[1]):
                is_taken = i < len(columns)
                view_vectors(out)[t, i] = (
                    view_vectors(array)[t, columns[i]] if is_taken else to_vector(0.0)
                )
        else:
            for i in range(len(columns)):
                out.flat[t * len(columns) + i] = array[t // LANE_COUNT, columns[i], t % LANE_COUNT]


@kernel
def add_values(out: Floats, array: Floats) -> None:
    """Add `array` to `out`, which has the same shape."""
    for i in range(out.size):
        out.flat[i] += array.flat[i]


@inline_kernel
def _find_sequence(offsets: Integers, step: int) -> int:
    """Return the index of the sequence that contains `step`, by binary search."""
    low, high = 0, len(offsets) - 1
    while high - low > 1:
        middle = (low + high) >> 1
        if offsets[middle] <= step:
            low = middle
        else:
            high = middle
    return low


@kernel
def mark_positions(
    offsets: Integers, cursor: Integers, position_flags: Floats, segments: Integers
) -> None:
    """Fill the block `position_flags` and `segments`, which a sequence index of -1 ends.

    A segment is the part of a sequence within one chunk. Its row has the sequence index, the flat
    index of its last step, and its chunk if the sequence began before the block, or else -1.
    """
    block, flags, n_segments = read_block(cursor), position_flags.flat, 0
    for row in range(len(position_flags)):
        is_padding = compute_step_indices(block, row) >= block.stop
        view_vectors(position_flags)[row, 0] = where(is_padding, PADDING_STEP, INNER_STEP)
    for chunk in range(block.chunk_count):
        step = chunk_start = block.start + chunk * block.stride
        chunk_stop, sequence = chunk_start + block.chunk_length, _find_sequence(offsets, step)
        while step < chunk_stop and step < block.stop:
            is_first, sequence_stop = step == offsets[sequence], offsets[sequence + 1]
            if is_first:
                flags[(step - chunk_start) * block.chunk_count + chunk] = FIRST_STEP
            step = sequence_stop if sequence_stop < chunk_stop else chunk_stop
            last = (step - 1 - chunk_start) * block.chunk_count + chunk
            if step == sequence_stop:
                flags[last] = ONLY_STEP if flags[last] == FIRST_STEP else LAST_STEP
            segments[n_segments, 0], segments[n_segments, 1] = sequence, last
            segments[n_segments, 2] = -1 if is_first else chunk
            sequence, n_segments = sequence + 1, n_segments + 1
    segments[n_segments, 0] = -1


def convert_to_steps(block: Floats) -> Floats:
    """Return a (steps, columns) copy of a single-chunk block, including its padding."""
    return block.swapaxes(1, 2).copy().reshape(-1, block.shape[1])


def convert_to_block(steps: Array, padding: ArrayLike) -> Floats:
    """Return `steps` (steps, columns) as a single-chunk block, filled up with `padding`."""
    rows = np.full(
        (-(-len(steps) // LANE_COUNT), LANE_COUNT, steps.shape[1]), padding, dtype=np.float64
    )
    rows.reshape(-1, steps.shape[1])[: len(steps)] = steps
    return np.ascontiguousarray(rows.swapaxes(1, 2))
