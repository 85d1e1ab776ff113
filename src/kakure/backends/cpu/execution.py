"""Runs a program on this thread and on helper threads."""

from contextlib import suppress
from functools import cache

import numpy as np

from kakure.backends.cpu.plan import Plan
from kakure.core.threads import get_threads, start_helpers
from kakure.core.types import Array, Floats
from kakure.kernels.memory import acquire_workspace
from kakure.kernels.runtime.calls import Handle, bind_call, run_call
from kakure.kernels.runtime.program import Program
from kakure.kernels.runtime.sweep import FINISHED, run_sweep
from kakure.kernels.runtime.worker import CALLBACK_ERROR, CONTROL

NO_ARRAY = np.empty(0)
_CONTROL_SIZE, _IS_LEADER, _IS_HELPER = CONTROL.itemsize // 8, np.True_, np.False_


@cache
def _get_entry_point() -> np.int64:
    address: np.int64 = bind_call(run_sweep, *[Handle(None)] * 4, NO_ARRAY, True)[0]
    return address


def _join_sweep(arguments: tuple[object, ...], min_size: int, is_leader: np.bool_) -> int:
    workspace, status = acquire_workspace(), min_size
    while status > 0:
        if status > len(workspace.buffer):
            workspace.reserve_floats(status)
        status = run_call((*arguments, workspace.buffer, is_leader))
    workspace.release()
    return status


def run_program(
    program: Program,
    plan: Plan,
    scores: Floats,
    totals: Floats,
    inputs: tuple[Array, ...],
    estimates: Floats = NO_ARRAY,
) -> int:
    """Run a sweep, and return its status. `inputs` match the calls of `program.add_input`.

    `estimates` may have each shard's forward and backward input message.
    """
    errors: list[BaseException] = []
    control, stages = np.zeros(_CONTROL_SIZE, np.int64), program.pack_stages(*plan.stage_options)
    all_inputs = errors, scores, totals, estimates, *inputs
    arguments = _get_entry_point(), plan.arrays, stages, all_inputs, control
    if plan.n_shards == 1:
        status = _join_sweep(arguments, program.header_size, _IS_LEADER)
    else:
        try:
            start_helpers(
                lambda: _help_with_sweep(arguments, program.header_size),
                min(get_threads(), plan.n_shards) - 1,
            )
            status = _join_sweep(arguments, program.header_size, _IS_LEADER)
        finally:
            control[0] = FINISHED
    if status == CALLBACK_ERROR:
        raise errors.pop(0)
    return status


def _help_with_sweep(arguments: tuple[object, ...], min_size: int) -> None:
    with suppress(MemoryError):  # The other threads then run all the shards.
        _join_sweep(arguments, min_size, _IS_HELPER)
