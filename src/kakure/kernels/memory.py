"""Cache-line-aligned arrays, and a pool that reuses them between calls to avoid page faults."""

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from itertools import accumulate

import numpy as np

from kakure.core.types import Floats

_CACHE_LINE_SIZE = 8  # In floats. A vector load that spans two cache lines is half as fast.
_SMALL_WORKSPACE_SIZE = 2**14  # In floats. Releasing a workspace up to this size evicts no other.
_MAX_IDLE_SIZE = 2**25  # In floats, summed over the idle workspaces of one thread.

Shapes = Sequence[tuple[int, ...]]


def allocate_aligned(shape: tuple[int, ...]) -> Floats:
    """Return an uninitialized array that starts on a cache line, if it has 256 entries or more."""
    size = math.prod(shape)
    if size < 256:  # Reading the address would cost more than alignment saves.
        return np.empty(shape)
    buffer = np.empty(size + _CACHE_LINE_SIZE)
    offset = -(buffer.ctypes.data // 8) % _CACHE_LINE_SIZE
    return buffer[offset : offset + size].reshape(shape)


class Workspace:
    """A reusable scratch buffer from `acquire_workspace`.

    `release` returns it to the pool. A workspace that is never released is garbage collected.
    """

    def __init__(self, idle_workspaces: list[Workspace]) -> None:
        self._idle_workspaces = idle_workspaces
        self.buffer = np.empty(0)
        self._checked_size = _SMALL_WORKSPACE_SIZE
        self._views: dict[Hashable, list[Floats]] = {}

    def get_arrays(self, compute_shapes: Callable[..., Shapes], *sizes: int) -> list[Floats]:
        """Return uninitialized arrays of `compute_shapes(*sizes)`, valid until the next call."""
        views = self._views.get((compute_shapes, sizes))
        if views is None:
            if len(self._views) > 1000:
                self._views = {}
            views = self._partition_buffer(compute_shapes(*sizes))
            self._views[compute_shapes, sizes] = views
        return views

    def reserve_floats(self, size: int) -> None:
        """Enlarge `buffer` to at least `size`, which discards its contents."""
        if size > len(self.buffer):
            self.buffer, self._views = allocate_aligned((size,)), {}

    def _partition_buffer(self, shapes: Shapes) -> list[Floats]:
        sizes = [math.prod(shape) for shape in shapes]
        # Arrays start an odd number of cache lines apart, to avoid cache set conflicts.
        starts = [
            0,
            *accumulate((-(-size // _CACHE_LINE_SIZE) | 1) * _CACHE_LINE_SIZE for size in sizes),
        ]
        self.reserve_floats(starts[-1])
        return [
            self.buffer[start : start + size].reshape(shape)
            for start, size, shape in zip(starts, sizes, shapes, strict=False)
        ]

    def release(self) -> None:
        """Return the workspace to the pool of the thread that created it."""
        idle_workspaces = self._idle_workspaces
        idle_workspaces.append(self)
        if len(self.buffer) > self._checked_size:  # Evict the least recently used workspaces.
            self._checked_size = len(self.buffer)
            excess_size = sum(len(other.buffer) for other in idle_workspaces[:]) - _MAX_IDLE_SIZE
            with suppress(IndexError):  # The owning thread may pop from the list concurrently.
                while excess_size > 0:
                    excess_size -= len(idle_workspaces.pop(0).buffer)


class _WorkspacePool(threading.local):
    """Idle workspaces, per thread, because memory last written by another core is slow to read."""

    def __init__(self) -> None:
        self.idle_workspaces: list[Workspace] = []


_pool = _WorkspacePool()


def acquire_workspace() -> Workspace:
    """Return this thread's most recently released workspace, or a new one."""
    try:
        return _pool.idle_workspaces.pop()
    except IndexError:
        return Workspace(_pool.idle_workspaces)
