"""The back end that every inference query runs on."""

from collections.abc import Iterator
from contextlib import contextmanager

from kakure.backends.cpu.backend import CpuBackend
from kakure.backends.protocol import Backend

_backend: Backend = CpuBackend()


def get_backend() -> Backend:
    return _backend


@contextmanager
def use_backend[B: Backend](backend: B) -> Iterator[B]:
    """Run the queries of every thread in this process on `backend`, but not those of workers."""
    global _backend
    previous, _backend = _backend, backend
    try:
        yield backend
    finally:
        _backend = previous
