"""One thread's state in a sweep: its memory, its current block, and the frame of that block.

Sizes and offsets are in bytes, unless they are part of a shape.
"""

from typing import Any

import numpy as np

from kakure.core.types import Floats, Integers
from kakure.kernels.compiler import inline_kernel, internal_kernel, kernel
from kakure.kernels.runtime.calls import FRAME_WIDTH, SUCCESS
from kakure.kernels.runtime.primitives import (
    call_python,
    compare_and_swap,
    copy_bytes,
    define_view,
    get_address,
    get_item,
    get_payload,
    get_shape,
    load_atomic,
    run_entry_point,
    view_integers,
)
from kakure.kernels.simd.blocks import CURSOR_FIELDS
from kakure.kernels.simd.vector import LANE_COUNT

type Record = Any  # A view of a structured dtype at an address.

# The stages of a program, which are also their indices in its tuple.
SETUP, LOAD, FORWARD, EMIT, BACKWARD, REDUCE, MERGE, FINISH, POLL = STAGES = range(9)

# The regions of a field. Region INPUT + i is the array inputs[i].
SCRATCH, SLOT, CHECKPOINT, SHARED, TOTAL, OTHER_TOTAL, INPUT = range(7)

# The first fields of every program, and the first inputs of every sweep.
CURSOR, FORWARD_MESSAGE, BACKWARD_MESSAGE, SAVED_MESSAGE, CARRIES = range(5)
ERRORS, SCORES, TOTALS, ESTIMATES, FIRST_USER_INPUT = range(5)

CALLBACK_ERROR = -2


def _build_dtype(integers: str, floats: str = "") -> np.dtype:
    return np.dtype([(n, "i8") for n in integers.split()] + [(n, "f8") for n in floats.split()])


FIELD = _build_dtype("region offset row_factor length_factor size0 size1 size2")
"""A field's first axis has size0 + row_factor * rows + length_factor * chunk_length entries.

An offset of -1 lets the worker choose it, or stands for all of an input, in that input's shape.
"""
REUSED_OFFSET = -2
"""The field shares the previous one's memory, unless a single block's loaded values are reused."""

PLAN = _build_dtype(
    "n_shards chunk_count stride n_steps block_length n_cached_blocks n_ring_blocks poll_interval",
    "max_rounds",
)
SETTINGS = _build_dtype(
    "n_fields total_size sleep_function sleep_duration corrects_boundaries",
    "initial_value forward_relative forward_absolute backward_relative backward_absolute",
)
CONTROL = _build_dtype("status n_published n_claimed n_done first_ticket task argument shared")
"""The only state that threads write concurrently. It starts as zeros."""

_MESSAGE_NAMES = "forward_input", "backward_input", "backward_output", "assumed", "speculated"
SHARD = _build_dtype(
    "n_head first_tail n_computed first_speculated first_pending probe_rows lookahead has_total "
    "is_stale " + " ".join(_MESSAGE_NAMES),
    "match",
)
"""The header of a shard's shared memory. Its messages and its cached slots follow.

The slots hold the `n_head` first blocks, and then those from `first_tail` on.
"""

WORKER = np.dtype(
    _build_dtype(" ".join(CURSOR_FIELDS)).descr
    + PLAN.descr
    + SETTINGS.descr
    + _build_dtype(
        "control program inputs fields frame offsets bases shard_offsets checkpoint_offsets "
        "ring ring_mask shards checkpoints other_totals slot_size checkpoint_size shard_size "
        "forward_size backward_size message_size shard n_blocks forward_message backward_message "
        "has_forward has_backward is_single_block is_loaded is_leader n_unpolled tables_size"
    ).descr
)
_PLAN_OFFSET = 8 * len(CURSOR_FIELDS)
_PLAN_SIZE, _SETTINGS_SIZE, _FIELD_SIZE = PLAN.itemsize, SETTINGS.itemsize, FIELD.itemsize
_HEADER_SIZE, _WORKER_SIZE = 128, WORKER.itemsize
_NO_TAIL = 2**62
_N_MESSAGES = len(_MESSAGE_NAMES)

view_worker, view_field = define_view(WORKER), define_view(FIELD)
view_shard, view_control = define_view(SHARD), define_view(CONTROL)


@inline_kernel
def _pad_size(size: int) -> int:
    """Round up to an odd number of cache lines, which avoids cache set conflicts."""
    return ((size + 63) >> 6 | 1) << 6


@inline_kernel
def get_stage_size(worker: Record, stage: int) -> int:
    return get_payload(get_item(worker.program, stage))


@inline_kernel
def _lay_out_fields(worker: Record) -> None:
    """Choose each field's offset, and leave the size of each region in `bases`."""
    frame, offsets = view_integers(worker.frame), view_integers(worker.offsets)
    bases, length = view_integers(worker.bases), worker.block_length
    n_rows = (length * worker.chunk_count + LANE_COUNT - 1) // LANE_COUNT
    bases[SCRATCH] = bases[SLOT] = bases[CHECKPOINT] = bases[SHARED] = 0
    for i in range(worker.n_fields):
        field, row = view_field(worker.fields + i * _FIELD_SIZE), i * FRAME_WIDTH
        size0 = field.size0 + field.row_factor * n_rows + field.length_factor * length
        frame[row + 1], frame[row + 2], frame[row + 3] = size0, field.size1, field.size2
        offsets[i] = field.offset
        if field.offset == REUSED_OFFSET and not worker.is_single_block:
            offsets[i] = offsets[i - 1]
        elif field.region < TOTAL:
            offsets[i] = bases[field.region]
            bases[field.region] += _pad_size(8 * size0 * field.size1 * field.size2)
        elif field.region >= INPUT:
            array = get_item(worker.inputs, field.region - INPUT)
            frame[row] = get_payload(array) + field.offset
            if field.offset < 0:
                shape, n_dimensions = get_shape(array)
                frame[row] = get_payload(array)
                copy_bytes(worker.frame + 8 * row + 8, shape, 8 * n_dimensions)


@inline_kernel
def attach_shared_memory(worker: Record, address: int) -> None:
    n_checkpoints = view_integers(worker.checkpoint_offsets)[worker.n_shards]
    view_integers(worker.bases)[SHARED], worker.shards = address, address + worker.tables_size
    worker.checkpoints = worker.shards + worker.n_shards * worker.shard_size
    worker.other_totals = worker.checkpoints + n_checkpoints * worker.checkpoint_size


@inline_kernel
def initialize_worker(
    worker: Record, plan: int, program: int, inputs: int, control: int, is_leader: bool
) -> int:
    """Lay out the worker's memory, and return the address of its end.

    The leader's memory includes that which the threads share. Only the worker's record and its
    tables are written.
    """
    address = get_address(worker)
    copy_bytes(address + _PLAN_OFFSET, get_payload(get_item(plan, 0)), _PLAN_SIZE)
    settings = get_payload(get_item(program, POLL + 1))
    copy_bytes(address + _PLAN_OFFSET + _PLAN_SIZE, settings, _SETTINGS_SIZE)
    worker.shard_offsets = get_payload(get_item(plan, 1))
    worker.checkpoint_offsets = get_payload(get_item(plan, 2))
    worker.control, worker.program, worker.inputs = control, program, inputs
    worker.fields, worker.is_leader = get_payload(get_item(program, POLL + 2)), is_leader
    worker.bases = address + _WORKER_SIZE
    worker.offsets = worker.bases + 8 * INPUT
    worker.frame = worker.offsets + 8 * worker.n_fields
    worker.is_loaded = worker.ring_mask = worker.n_unpolled = worker.first_row = (
        worker.is_estimate
    ) = 0
    worker.block_stride, worker.block_chunk_count = worker.stride, worker.chunk_count
    worker.has_forward = get_stage_size(worker, FORWARD) > 0
    worker.has_backward = get_stage_size(worker, REDUCE) > 0
    worker.is_single_block = view_integers(worker.checkpoint_offsets)[worker.n_shards] == 2
    worker.n_cached_blocks *= worker.has_forward & worker.has_backward
    _lay_out_fields(worker)
    frame, bases = view_integers(worker.frame), view_integers(worker.bases)
    row = FORWARD_MESSAGE * FRAME_WIDTH
    worker.forward_size = 8 * frame[row + 1] * frame[row + 2] * frame[row + 3]
    row = BACKWARD_MESSAGE * FRAME_WIDTH
    worker.backward_size = 8 * frame[row + 1] * frame[row + 2] * frame[row + 3]
    worker.message_size = _pad_size(worker.forward_size | worker.backward_size)
    worker.slot_size, worker.checkpoint_size = bases[SLOT], bases[CHECKPOINT]
    slots_size = worker.n_cached_blocks * worker.slot_size
    worker.shard_size = _HEADER_SIZE + _N_MESSAGES * worker.message_size + slots_size
    scratch = address + _pad_size(worker.frame + 8 * FRAME_WIDTH * worker.n_fields - address)
    worker.ring = scratch + bases[SCRATCH]
    end = worker.ring + worker.n_ring_blocks * worker.slot_size
    worker.tables_size, bases[SCRATCH] = bases[SHARED], scratch
    attach_shared_memory(worker, end)
    worker.forward_message = scratch + view_integers(worker.offsets)[FORWARD_MESSAGE]
    worker.backward_message = scratch + view_integers(worker.offsets)[BACKWARD_MESSAGE]
    if is_leader:
        return worker.other_totals + (worker.n_shards - 1) * _pad_size(worker.total_size)
    return end


def compute_header_size(n_fields: int) -> int:
    """Return the number of floats that `initialize_worker` may write."""
    return _WORKER_SIZE // 8 + INPUT + (FRAME_WIDTH + 1) * n_fields


@inline_kernel
def get_shard(worker: Record, index: int) -> Record:
    return view_shard(worker.shards + index * worker.shard_size)


@inline_kernel
def initialize_shard(worker: Record, shard: Record) -> None:
    size = worker.message_size
    shard.forward_input = address = get_address(shard) + _HEADER_SIZE
    shard.backward_input, shard.backward_output = address + size, address + 2 * size
    shard.assumed, shard.speculated = address + 3 * size, address + 4 * size
    shard.first_speculated = shard.lookahead = shard.has_total = 0
    shard.n_head, shard.first_tail, shard.is_stale = worker.n_cached_blocks, _NO_TAIL, 1


@inline_kernel
def get_total(worker: Record, shard_index: int) -> int:
    """Return the address of a shard's totals. The first shard's are the sweep's result."""
    if shard_index == 0:
        return get_payload(get_item(worker.inputs, TOTALS))
    return worker.other_totals + (shard_index - 1) * _pad_size(worker.total_size)


@inline_kernel
def get_checkpoint(worker: Record, shard_index: int, block_index: int) -> int:
    """Return the address of a block's forward input message, which its `CARRIES` follow."""
    index = view_integers(worker.checkpoint_offsets)[shard_index] + block_index
    return worker.checkpoints + index * worker.checkpoint_size


@inline_kernel
def count_blocks(worker: Record, shard_index: int) -> int:
    offsets = view_integers(worker.checkpoint_offsets)
    return offsets[shard_index + 1] - offsets[shard_index] - 1


@inline_kernel
def select_shard(worker: Record, index: int) -> None:
    worker.shard_index, worker.n_blocks = index, count_blocks(worker, index)
    worker.shard = get_address(get_shard(worker, index))
    view_integers(worker.bases)[TOTAL] = get_total(worker, index)


@inline_kernel
def is_cached(worker: Record, block_index: int) -> bool:
    """Return whether the block's slot still holds its forward pass during the backward pass."""
    shard = view_shard(worker.shard)
    return (block_index < shard.n_head) | (block_index >= shard.first_tail)


@internal_kernel
def select_block(worker: Record, index: int) -> None:
    """Point the cursor and the frame at a block of the current shard."""
    shard_offsets, shard = view_integers(worker.shard_offsets), view_shard(worker.shard)
    first_step, first_row = shard_offsets[worker.shard_index], index * worker.block_length
    shard_length = shard_offsets[worker.shard_index + 1] - first_step
    length = (worker.stride if worker.stride else shard_length) - first_row
    length = length if length < worker.block_length else worker.block_length
    worker.start, worker.chunk_length, worker.n_rows = first_step + first_row, length, length
    worker.stop = worker.n_steps if worker.stride else worker.start + length
    n_rows = (length * worker.chunk_count + LANE_COUNT - 1) // LANE_COUNT
    frame, bases = view_integers(worker.frame), view_integers(worker.bases)
    bases[SLOT] = worker.ring + (index & worker.ring_mask) * worker.slot_size
    if is_cached(worker, index):
        slot = index if index < shard.n_head else shard.n_head + index - shard.first_tail
        messages_end = worker.shard + _HEADER_SIZE + _N_MESSAGES * worker.message_size
        bases[SLOT] = messages_end + slot * worker.slot_size
    bases[CHECKPOINT] = get_checkpoint(worker, worker.shard_index, index)
    for i in range(worker.n_fields):
        field, row = view_field(worker.fields + i * _FIELD_SIZE), i * FRAME_WIDTH
        if field.region < INPUT:
            frame[row] = bases[field.region] + view_integers(worker.offsets)[i]
            frame[row + 1] = field.size0 + field.row_factor * n_rows + field.length_factor * length
    frame[CURSOR * FRAME_WIDTH] = get_address(worker)


@inline_kernel
def has_failed(worker: Record) -> bool:
    return load_atomic(worker.control) != SUCCESS


@internal_kernel
def run_stage(worker: Record, stage: int) -> None:
    """Run the calls of a stage. After any thread's first failure, no further call runs."""
    calls = get_item(worker.program, stage)
    for i in range(get_payload(calls)):
        if has_failed(worker):
            return
        status = run_entry_point(get_item(calls, i), worker.frame)
        if status != SUCCESS:
            compare_and_swap(worker.control, SUCCESS, status)


@kernel
def run_callback(cursor: Integers, function: int, condition: Floats) -> int:
    """Call a Python `function` on the address of the frame, unless condition[0] is 0."""
    worker = view_worker(get_address(cursor))
    if condition[0] == 0 or call_python(function, worker.frame, get_item(worker.inputs, ERRORS)):
        return SUCCESS
    return CALLBACK_ERROR
