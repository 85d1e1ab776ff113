"""Messages at chunk boundaries, which are (rows, states, lanes) arrays at raw addresses."""

import math

from kakure.kernels.compiler import inline_kernel, internal_kernel
from kakure.kernels.runtime.primitives import view_floats
from kakure.kernels.runtime.worker import Record
from kakure.kernels.simd.vector import LANE_COUNT

_MAX_ERROR = 1e12


@internal_kernel
def _compute_match_fractions(
    new: int, old: int, size: int, relative: float, absolute: float
) -> tuple[float, float]:
    """Return the mean and the minimum over the lanes of the fraction of 12 digits that match.

    Both are 1 if the messages match within the tolerance, and otherwise at most 0.999.
    """
    total, minimum = 0.0, 1.0
    for lane in range(LANE_COUNT):
        max_error = 1.0  # The largest difference, divided by the tolerance.
        for i in range(size // (8 * LANE_COUNT)):
            a, b = view_floats(new)[i * LANE_COUNT + lane], view_floats(old)[i * LANE_COUNT + lane]
            allowed_error = absolute + relative * (abs(a) if abs(a) < abs(b) else abs(b))
            if a != b and not abs(a - b) < max_error * allowed_error:
                error = abs(a - b) / allowed_error
                max_error = error if error < _MAX_ERROR else _MAX_ERROR
        fraction = 1.0 - math.log(max_error) / math.log(_MAX_ERROR)
        total, minimum = total + fraction, fraction if fraction < minimum else minimum
    factor = 0.999 if minimum < 1.0 else 1.0
    return factor * total / LANE_COUNT, factor * minimum


@inline_kernel
def compare_forward_message(worker: Record, other: int) -> float:
    """Return the mean match fraction of the worker's forward message and `other`."""
    return _compute_match_fractions(
        worker.forward_message, other, worker.forward_size,
        worker.forward_relative, worker.forward_absolute,
    )[0]  # fmt: skip


@inline_kernel
def compare_backward_message(worker: Record, other: int) -> float:
    """Return the minimum match fraction of the worker's backward message and `other`."""
    return _compute_match_fractions(
        worker.backward_message, other, worker.backward_size,
        worker.backward_relative, worker.backward_absolute,
    )[1]  # fmt: skip


@internal_kernel
def shift_lanes(out: int, message: int, neighbor: int, size: int, direction: int) -> None:
    """Write `message` to `out`, moved to the next lane (`direction` 1) or the previous one (-1).

    The vacated lane comes from the far lane of `neighbor`. If that is 0, it keeps its value.
    """
    vacated = 0 if direction > 0 else LANE_COUNT - 1
    for i in range(size // 8):
        if i % LANE_COUNT != vacated:
            view_floats(out)[i] = view_floats(message)[i - direction]
        elif neighbor:
            view_floats(out)[i] = view_floats(neighbor)[i + direction * (LANE_COUNT - 1)]
