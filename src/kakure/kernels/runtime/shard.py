"""The forward and backward pass over one shard's blocks, which one thread runs.

The backward pass needs each block's forward results. A small shard caches them, and a large one
could recompute them from checkpoints. Preferably, it runs the backward pass speculatively over a
window of blocks that are still in the CPU cache, from a message that is estimated over a lookahead
of later rows. The next window validates that message.
"""

import numpy as np

from kakure.kernels.compiler import inline_kernel, internal_kernel
from kakure.kernels.runtime.messages import compare_backward_message, compare_forward_message
from kakure.kernels.runtime.primitives import clear_bytes, copy_bytes, view_integers
from kakure.kernels.runtime.worker import (
    BACKWARD,
    EMIT,
    FORWARD,
    LOAD,
    POLL,
    REDUCE,
    TOTAL,
    Record,
    get_checkpoint,
    has_failed,
    is_cached,
    run_stage,
    select_block,
    view_shard,
)

_FIRST_PROBE_ROWS = 12
_MIN_PROBE_MATCH = 0.6  # From this match fraction on, the convergence rate is extrapolated.
_LOOKAHEAD_MARGIN = 1.25  # Beyond the factor of 2 between probes.
_LOOKAHEADS_PER_WINDOW = 6


@internal_kernel
def _run_block_forward(worker: Record, index: int) -> None:
    select_block(worker, index)
    worker.n_unpolled += worker.is_leader
    if worker.n_unpolled > worker.poll_interval:  # Let Python handle Ctrl-C.
        worker.n_unpolled = 0
        run_stage(worker, POLL)
    if not worker.is_loaded:
        run_stage(worker, LOAD)
    worker.is_loaded = worker.is_single_block
    run_stage(worker, FORWARD)


@internal_kernel
def reduce_block(worker: Record) -> None:
    shard = view_shard(worker.shard)
    if not shard.has_total:
        clear_bytes(view_integers(worker.bases)[TOTAL], worker.total_size)
    shard.has_total = 1
    run_stage(worker, REDUCE)


@internal_kernel
def _run_backward_range(worker: Record, first: int, stop: int, n_rows: int, reduces: bool) -> None:
    """Run the blocks from `stop` - 1 down to `first`, or only the first `n_rows` if that is not 0.

    In that case, the input message is an estimate.
    """
    if n_rows:
        last = first + (n_rows - 1) // worker.block_length
        stop, n_rows = last + 1 if last < stop else stop, n_rows + first * worker.block_length
    index = stop
    while (index > first) & (not has_failed(worker)):
        index -= 1
        if is_cached(worker, index) | (worker.is_loaded + worker.ring_mask > 0):
            select_block(worker, index)
        else:
            checkpoint = get_checkpoint(worker, worker.shard_index, index)
            copy_bytes(worker.forward_message, checkpoint, worker.forward_size)
            _run_block_forward(worker, index)
        worker.is_estimate = (n_rows > 0) & (index == stop - 1)
        if worker.is_estimate and n_rows - index * worker.block_length < worker.n_rows:
            worker.n_rows = n_rows - index * worker.block_length
        run_stage(worker, BACKWARD)
        if reduces:
            reduce_block(worker)


@inline_kernel
def _count_covering_blocks(worker: Record, n_rows: int) -> int:
    return (n_rows + worker.block_length - 1) // worker.block_length


@inline_kernel
def _probe_lookahead(worker: Record, n_done: int) -> None:
    """Compare estimates from ever more of the `n_done` blocks, until they show the mixing time."""
    shard = view_shard(worker.shard)
    while not shard.lookahead and shard.probe_rows <= n_done * worker.block_length:
        _run_backward_range(worker, 0, n_done, shard.probe_rows, False)
        match = compare_backward_message(worker, shard.assumed)
        if shard.probe_rows > _FIRST_PROBE_ROWS and match >= _MIN_PROBE_MATCH:
            shard.lookahead = np.int64(_LOOKAHEAD_MARGIN * shard.probe_rows / match)
        copy_bytes(shard.assumed, worker.backward_message, worker.backward_size)
        shard.probe_rows *= 2


@inline_kernel
def _start_speculation(worker: Record, n_done: int) -> bool:
    """Cache only the blocks so far and the last ones, unless speculation would gain nothing."""
    shard = view_shard(worker.shard)
    n_lookahead = _count_covering_blocks(worker, shard.lookahead)
    n_remaining = worker.n_blocks - n_done
    if 2 * n_lookahead > worker.n_ring_blocks or n_remaining < 2 * n_lookahead:
        return False
    shard.n_head = shard.first_pending = n_done
    if n_done + n_lookahead <= worker.n_cached_blocks:
        shard.first_tail = worker.n_blocks - n_lookahead
    n_window = _count_covering_blocks(worker, _LOOKAHEADS_PER_WINDOW * shard.lookahead)
    worker.ring_mask = 1  # A small ring stays in a faster cache.
    while worker.ring_mask < n_window and worker.ring_mask + 1 < worker.n_ring_blocks:
        worker.ring_mask = 2 * worker.ring_mask + 1
    return True


@inline_kernel
def _reduce_window(worker: Record, n_done: int) -> bool:
    """Reduce the pending blocks before the lookahead. Return whether speculation can continue."""
    shard, message, size = view_shard(worker.shard), worker.backward_message, worker.backward_size
    first, stop = shard.first_pending, n_done - _count_covering_blocks(worker, shard.lookahead)
    if stop <= first:
        return False
    _run_backward_range(worker, stop, n_done, shard.lookahead, False)
    copy_bytes(shard.backward_output, message, size)
    shard.has_total *= shard.first_speculated > 0
    _run_backward_range(worker, first, stop, 0, True)
    if not shard.first_speculated:
        shard.first_speculated = first
        copy_bytes(shard.speculated, message, size)
    elif compare_backward_message(worker, shard.assumed) < 1:
        shard.first_speculated, shard.lookahead = 0, 2 * shard.lookahead
    copy_bytes(shard.assumed, shard.backward_output, size)
    shard.first_pending = stop
    return True


@inline_kernel
def _speculate(worker: Record, n_done: int) -> bool:
    """Take the next action after `n_done` blocks, and return whether any other can follow."""
    shard = view_shard(worker.shard)
    if worker.ring_mask:
        is_due = (n_done - shard.first_pending > worker.ring_mask) | (n_done == worker.n_blocks)
        return _reduce_window(worker, n_done) if is_due else True
    _probe_lookahead(worker, n_done)
    # A chunk's first rows are recomputed once its true input message is known.
    is_past_head = (n_done - 1) * worker.block_length >= shard.lookahead
    if shard.lookahead and (is_past_head or n_done == worker.n_cached_blocks):
        return _start_speculation(worker, n_done)
    return (n_done < worker.n_cached_blocks) & (2 * n_done < worker.n_blocks)


@inline_kernel
def run_shard_forward(worker: Record, is_correction: bool) -> None:
    """Run the blocks. A correction stops where a message matches its checkpoint."""
    shard, message, size = view_shard(worker.shard), worker.forward_message, worker.forward_size
    is_speculative = (worker.n_ring_blocks > 1) & (worker.n_cached_blocks > 0) & (not is_correction)
    shard.probe_rows = _FIRST_PROBE_ROWS
    copy_bytes(message, shard.forward_input, size)
    for index in range(worker.n_blocks + 1):
        checkpoint, shard.n_computed = get_checkpoint(worker, worker.shard_index, index), index
        shard.match = compare_forward_message(worker, checkpoint) if is_correction else 0.0
        if (shard.match == 1.0) | has_failed(worker):
            break
        copy_bytes(checkpoint, message, size)
        if index < worker.n_blocks:
            if is_correction & (index >= shard.first_speculated):
                shard.first_speculated = 0  # It was based on an incorrect prediction.
            _run_block_forward(worker, index)
            run_stage(worker, EMIT)
            is_speculative = is_speculative and _speculate(worker, index + 1)
    worker.ring_mask = 0


@inline_kernel
def estimate_shard_backward(worker: Record, n_rows: int) -> None:
    """Estimate the shard's backward output from its first `n_rows`, or from its input if 0."""
    shard = view_shard(worker.shard)
    copy_bytes(worker.backward_message, shard.backward_input, worker.backward_size)
    _run_backward_range(worker, 0, worker.n_blocks, n_rows, False)
    copy_bytes(shard.backward_output, worker.backward_message, worker.backward_size)


@inline_kernel
def run_shard_backward(worker: Record) -> None:
    """Run the backward pass from the shard's input. Reduce the blocks, unless there is only one."""
    shard, message, size = view_shard(worker.shard), worker.backward_message, worker.backward_size
    stop, first_speculated = worker.n_blocks, shard.first_speculated
    shard.first_speculated = 0
    copy_bytes(message, shard.backward_input, size)
    if first_speculated:
        _run_backward_range(worker, shard.first_pending, stop, 0, True)
    if first_speculated and compare_backward_message(worker, shard.assumed) == 1:
        stop = first_speculated
        copy_bytes(message, shard.speculated, size)
    else:
        shard.has_total = 0
        copy_bytes(message, shard.backward_input, size)
    _run_backward_range(worker, 0, stop, 0, not worker.is_single_block)
    copy_bytes(shard.backward_output, message, size)
