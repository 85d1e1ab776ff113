"""A program's passes over all the data, on any number of threads, exact at chunk boundaries.

A chunk that begins inside a sequence starts from an estimated input message. That estimate is
compared with the neighboring chunk's output message, and the chunk is recomputed until the two
match within a tolerance. The number of recomputed steps depends on the chain's mixing time, and is
usually small.

The calling thread is the leader. For each phase it publishes one ticket for each shard, and all
threads claim them. A result depends on the shards, but not on the thread that ran one.
"""

import math

import numpy as np

from kakure.core.types import Floats
from kakure.kernels.compiler import inline_kernel, internal_kernel, kernel
from kakure.kernels.runtime.calls import SUCCESS
from kakure.kernels.runtime.messages import compare_backward_message, shift_lanes
from kakure.kernels.runtime.primitives import (
    add_atomic,
    call_address,
    clear_bytes,
    compare_and_swap,
    copy_bytes,
    get_address,
    get_item,
    get_payload,
    get_shape,
    load_atomic,
    view_floats,
    view_integers,
)
from kakure.kernels.runtime.shard import (
    estimate_shard_backward,
    reduce_block,
    run_shard_backward,
    run_shard_forward,
)
from kakure.kernels.runtime.worker import (
    CARRIES,
    CONTROL,
    ESTIMATES,
    FINISH,
    MERGE,
    OTHER_TOTAL,
    POLL,
    SCORES,
    SETUP,
    SHARED,
    Record,
    attach_shared_memory,
    count_blocks,
    get_checkpoint,
    get_shard,
    get_total,
    has_failed,
    initialize_shard,
    initialize_worker,
    run_stage,
    select_block,
    select_shard,
    view_control,
    view_shard,
    view_worker,
)
from kakure.kernels.simd.vector import LANE_COUNT

NOT_CONVERGED = -3
"""Correcting the chunk boundaries would take longer than another method."""
NOT_FINITE = -4
"""A score is NaN or -inf, so the backward pass did not run."""
FINISHED = -5

_RUN_FORWARD, _CORRECT_FORWARD, _ESTIMATE_BACKWARD, _RUN_BACKWARD = range(4)
_N_PUBLISHED, _N_CLAIMED, _N_DONE = (
    8 * (CONTROL.names or ()).index(name) for name in ("n_published", "n_claimed", "n_done")
)
_MAX_SPINS = 200_000  # About as long as it takes to wake a sleeping thread.
_SLEEPS_PER_POLL = 128
_MIN_WARMUP_ROWS = 64


@inline_kernel
def _get_warmup_rows(worker: Record) -> int:
    """Return the rows of a block from which a first estimate is computed."""
    length = worker.block_length
    if not worker.is_single_block or length < _MIN_WARMUP_ROWS:
        return length
    return length // 5 if length > 5 * _MIN_WARMUP_ROWS else _MIN_WARMUP_ROWS


@internal_kernel
def _run_tickets(worker: Record) -> None:
    """Run tickets. The leader returns when all are done, and the others when the sweep is."""
    control, n_idle = view_control(worker.control), 0
    while worker.is_leader or not has_failed(worker):
        ticket = load_atomic(worker.control + _N_CLAIMED)
        if ticket < load_atomic(worker.control + _N_PUBLISHED):
            if compare_and_swap(worker.control + _N_CLAIMED, ticket, ticket + 1):
                attach_shared_memory(worker, control.shared)
                select_shard(worker, ticket - control.first_ticket)
                if control.task <= _CORRECT_FORWARD:
                    run_shard_forward(worker, control.task == _CORRECT_FORWARD)
                elif control.task == _ESTIMATE_BACKWARD:
                    estimate_shard_backward(worker, control.argument)
                elif view_shard(worker.shard).is_stale:
                    run_shard_backward(worker)
                add_atomic(worker.control + _N_DONE, 1)
                n_idle = 0
        elif worker.is_leader and load_atomic(worker.control + _N_DONE) == ticket:
            return
        else:
            n_idle += 1
            if n_idle > _MAX_SPINS:
                call_address(worker.sleep_function, worker.sleep_duration)
                if worker.is_leader and n_idle % _SLEEPS_PER_POLL == 0:
                    select_shard(worker, 0)
                    select_block(worker, 0)
                    run_stage(worker, POLL)


@internal_kernel
def _run_phase(worker: Record, task: int, argument: int) -> None:
    control = view_control(worker.control)
    control.task, control.argument, control.first_ticket = task, argument, control.n_published
    add_atomic(worker.control + _N_PUBLISHED, worker.n_shards)
    _run_tickets(worker)


@inline_kernel
def _initialize_inputs(worker: Record) -> bool:
    """Set each shard's input messages, and return whether the caller gave estimates of them."""
    estimates = get_item(worker.inputs, ESTIMATES)
    has_estimates, source = view_integers(get_shape(estimates)[0])[0] > 0, get_payload(estimates)
    for index in range(worker.n_shards):
        shard = get_shard(worker, index)
        initialize_shard(worker, shard)
        for i in range(worker.forward_size // 8):
            view_floats(shard.forward_input)[i] = worker.initial_value
        clear_bytes(shard.backward_input, worker.backward_size)
        if has_estimates:
            copy_bytes(shard.forward_input, source, worker.forward_size)
            copy_bytes(shard.backward_input, source + worker.forward_size, worker.backward_size)
            source += worker.forward_size + worker.backward_size
    return has_estimates


@internal_kernel
def _propagate_forward_messages(worker: Record) -> None:
    neighbor = 0
    for index in range(worker.n_shards):
        output = get_checkpoint(worker, index, count_blocks(worker, index))
        shard = get_shard(worker, index)
        shift_lanes(shard.forward_input, output, neighbor, worker.forward_size, 1)
        neighbor = output


@internal_kernel
def _propagate_backward_messages(worker: Record, updates_all: bool) -> bool:
    """Update the inputs that their neighbors' outputs do not match. Return whether any is stale."""
    message, size, has_stale = worker.backward_message, worker.backward_size, False
    for index in range(worker.n_shards):
        shard, has_neighbor = get_shard(worker, index), index + 1 < worker.n_shards
        neighbor = get_shard(worker, index + 1).backward_output if has_neighbor else 0
        copy_bytes(message, shard.backward_input, size)
        shift_lanes(message, shard.backward_output, neighbor, size, -1)
        shard.is_stale = updates_all or compare_backward_message(worker, shard.backward_input) < 1
        if shard.is_stale:
            copy_bytes(shard.backward_input, message, size)
            has_stale = True
    return has_stale


@inline_kernel
def _converges_too_slowly(worker: Record, n_rounds: int, match: float) -> bool:
    # The mismatch shrinks geometrically. At worst, each round makes one more chunk exact.
    n_chunks = LANE_COUNT * worker.n_shards
    n_needed = n_rounds * math.log(2.0 * n_chunks) / -math.log(1.0 - 1e-9 - match)
    n_remaining = (n_needed if n_needed < n_chunks else n_chunks) - n_rounds
    return n_remaining > worker.max_rounds or n_rounds > 2 * worker.max_rounds + 1


@inline_kernel
def _run_forward(worker: Record, corrects: bool) -> tuple[int, int]:
    """Return the number of extra correction rounds, and the most blocks that one recomputed."""
    if corrects and worker.is_single_block:
        # A warm-up on the last rows usually makes the first full pass exact.
        worker.first_row = worker.block_length - _get_warmup_rows(worker)
        _run_phase(worker, _RUN_FORWARD, 0)
        _propagate_forward_messages(worker)
        worker.first_row = 0
    _run_phase(worker, _RUN_FORWARD, 0)
    n_rounds = n_corrected = 0
    while corrects and not has_failed(worker):
        _propagate_forward_messages(worker)
        _run_phase(worker, _CORRECT_FORWARD, 0)
        match = 0.0
        for index in range(worker.n_shards):
            shard = get_shard(worker, index)
            match += shard.match
            n_corrected = shard.n_computed if shard.n_computed > n_corrected else n_corrected
        if match == worker.n_shards:
            break
        n_rounds += 1
        if _converges_too_slowly(worker, n_rounds, match / worker.n_shards):
            compare_and_swap(worker.control, SUCCESS, NOT_CONVERGED)
    return n_rounds, n_corrected


@inline_kernel
def _add_carries(worker: Record) -> None:
    """Add the scores of the segments that continue a sequence, and check that all are finite."""
    handle, offset = get_item(worker.inputs, SCORES), view_integers(worker.offsets)[CARRIES]
    scores = view_floats(get_payload(handle))
    for index in range(worker.n_shards):
        for block_index in range(count_blocks(worker, index)):
            address = get_checkpoint(worker, index, block_index) + offset
            for chunk in range(worker.chunk_count):
                carries = view_floats(address)
                scores[np.int64(carries[chunk])] += carries[LANE_COUNT + chunk]
    for sequence in range(view_integers(get_shape(handle)[0])[0]):
        if not scores[sequence] > -math.inf:
            compare_and_swap(worker.control, SUCCESS, NOT_FINITE)


@inline_kernel
def _run_backward(worker: Record, corrects: bool, n_estimates: int, n_rows: int) -> None:
    # Totals cannot be corrected afterwards, so first estimate the boundaries, over as many blocks
    # as the forward pass needed to converge.
    for i in range(n_estimates):
        _run_phase(worker, _ESTIMATE_BACKWARD, 0 if i else n_rows)
        _propagate_backward_messages(worker, True)
    _run_phase(worker, _RUN_BACKWARD, 0)
    n_rounds = 0
    while corrects and not has_failed(worker) and _propagate_backward_messages(worker, False):
        n_rounds += 1
        if n_rounds > worker.max_rounds + worker.is_single_block:
            compare_and_swap(worker.control, SUCCESS, NOT_CONVERGED)
        _run_phase(worker, _RUN_BACKWARD, 0)
    if worker.is_single_block:
        reduce_block(worker)


@inline_kernel
def _lead_sweep(worker: Record) -> None:
    has_estimates = _initialize_inputs(worker)
    corrects = (worker.corrects_boundaries > 0) & (worker.chunk_count > 1)
    select_shard(worker, 0)
    select_block(worker, 0)
    run_stage(worker, SETUP)
    n_rounds = n_corrected = 0
    if worker.has_forward:
        n_rounds, n_corrected = _run_forward(worker, corrects)
        if worker.corrects_boundaries and not has_failed(worker):
            _add_carries(worker)
    if worker.has_backward:
        n_estimates = n_rounds + 1 if corrects and not has_estimates else 0
        n_corrected *= not worker.is_single_block
        _run_backward(worker, corrects, n_estimates, (n_corrected + 1) * _get_warmup_rows(worker))
    select_shard(worker, 0)
    for index in range(1, worker.n_shards * worker.has_backward):
        view_integers(worker.bases)[OTHER_TOTAL] = get_total(worker, index)
        select_block(worker, 0)
        run_stage(worker, MERGE)
    select_block(worker, 0)
    run_stage(worker, FINISH)


@kernel
def run_sweep(
    plan: int, program: int, inputs: int, control: int, workspace: Floats, is_leader: bool
) -> int:
    """Take part in a sweep. Return its status, or the size of a `workspace` that suffices.

    The first four arguments are handles. Every thread needs a workspace of its own.
    """
    address, control = get_address(workspace), get_payload(control)
    worker = view_worker(address)
    size = (initialize_worker(worker, plan, program, inputs, control, is_leader) - address) // 8
    if size > len(workspace):
        return size
    if not is_leader:
        _run_tickets(worker)
        return SUCCESS
    view_control(control).shared = view_integers(worker.bases)[SHARED]
    _lead_sweep(worker)
    return SUCCESS if compare_and_swap(control, SUCCESS, FINISHED) else load_atomic(control)
