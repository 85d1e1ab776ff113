"""The thread pool. Kernels release the GIL, so plain threads run them in parallel."""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from threading import Lock, Semaphore, Thread, active_count

from kakure.core.validation import validate_integer

_WORKER_LIMIT_VARIABLES = "NUMBA_NUM_THREADS", "OMP_NUM_THREADS"
_CGROUP_ROOT, _CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_CGROUP_V1_FILES = "cpu.cfs_quota_us", "cpu.cfs_period_us"

_MAX_THREADS = 512

_configured_count: int | None = None
_context_limit: ContextVar[int | None] = ContextVar("limit", default=None)


def set_threads(count: int | None) -> None:
    """Set the number of threads for later calls. No result depends on it.

    Parameters
    ----------
    count : int or None
        The number of threads, or None to restore the default.
    """
    global _configured_count
    _configured_count = None if count is None else validate_integer("count", count, 1)


def get_threads() -> int:
    """Return the number of threads that a call may use.

    The default is limited by the CPU affinity, PYTHON_CPU_COUNT, a container's CPU quota, and the
    NUMBA_NUM_THREADS or OMP_NUM_THREADS that a pool such as joblib's sets in its workers.

    Returns
    -------
    int
        The count from `set_threads`, else KAKURE_THREADS, else the number of usable cores.
    """
    if (limit := _context_limit.get()) is not None:
        return limit
    if (count := _get_configured_count()) is not None:
        return count
    texts = (os.environ.get(name, "").partition(",")[0] for name in _WORKER_LIMIT_VARIABLES)
    return min([_count_cores(), *(int(t) for t in texts if t.isdecimal() and int(t) > 0)])


def _get_configured_count() -> int | None:
    if _configured_count is None and (text := os.environ.get("KAKURE_THREADS")):
        return validate_integer("KAKURE_THREADS", int(text) if text.isdecimal() else text, 1)
    return _configured_count


def _count_cores() -> int:
    return int(min(os.process_cpu_count() or 1, _read_cpu_quota(_CGROUP_ROOT, _CGROUP_MEMBERSHIP)))


@cache
def _read_cpu_quota(root: Path, membership: Path) -> float:
    """Return the minimum quota of this process's control group and its ancestors, in cores."""
    groups = [Path()]
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group_path = Path(name.lstrip("/"))
                groups += [group_path, *group_path.parents]
    quota = math.inf
    for group in groups:
        v1_directory = root / "cpu" / group
        for files in [root / group / "cpu.max"], [v1_directory / name for name in _CGROUP_V1_FILES]:
            with suppress(OSError, ValueError):  # With no limit, the first word is "max" or -1.
                limit, period = map(int, " ".join(map(Path.read_text, files)).split())
                quota = min(quota, math.ceil(limit / period) if limit > 0 else math.inf)
    return quota


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """Limit this thread's calls to `count` threads, overriding the worker pool's limit."""
    token = _context_limit.set(min(count, _get_configured_count() or _count_cores()))
    try:
        yield
    finally:
        _context_limit.reset(token)


class _ThreadPool:
    """Threads that start as needed. A submission costs a tenth of `ThreadPoolExecutor`'s."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._idle_tokens: list[None] = []  # Appending and popping are atomic.

    def submit_task(self, task: Callable[[], object]) -> None:
        self._tasks.put(task)
        try:
            self._idle_tokens.pop()
        except IndexError:
            if active_count() < _MAX_THREADS:
                with suppress(RuntimeError):  # Without a new thread, the caller does the work.
                    Thread(target=self._run_tasks, name="kakure", daemon=True).start()

    def _run_tasks(self) -> None:
        while True:
            self._tasks.get()()
            self._idle_tokens.append(None)


_get_pool = cache(_ThreadPool)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)  # Threads do not survive a fork.


def start_helpers(task: Callable[[], object], count: int) -> None:
    """Run `task` on `count` threads of the pool, without waiting. It must not raise exceptions.

    Each thread starts two others, because waking one takes a system call.
    """

    def run_task() -> None:
        start_helpers(task, (count - 1) // 2)
        start_helpers(task, count // 2)
        task()

    if count > 0:
        _get_pool().submit_task(run_task if count > 1 else task)


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Return [function(item) for item in items], computed by this thread and the pool."""
    if len(items) < 2 or (n_threads := min(get_threads(), len(items))) < 2:
        return [function(item) for item in items]
    results: dict[int, Result] = {}
    errors: dict[int, BaseException] = {}
    pending_indices = list(reversed(range(len(items))))
    running_locks: list[Lock] = []

    def process_items() -> None:
        running_locks.append(lock := Lock())
        with lock, suppress(IndexError):
            while not errors:  # After an error or Ctrl-C, start no further item.
                i = pending_indices.pop()
                try:
                    results[i] = function(items[i])
                except BaseException as error:
                    errors[i] = error

    try:
        start_helpers(process_items, n_threads - 1)
        process_items()
    finally:
        pending_indices.clear()
    for error in list(errors.values()):
        if isinstance(error, KeyboardInterrupt):
            raise error
    for lock in running_locks:
        with lock:
            pass
    if errors:
        raise errors[min(errors)]
    return [results[i] for i in range(len(items))]


def map_ahead[Item, Result](
    function: Callable[[Item], Result], items: Iterator[Item], n_threads: int
) -> Generator[Result]:
    """Yield function(item) in order, while other threads compute the next results.

    Each call runs on one thread. `items` advances on one thread at a time, and never after the
    generator is closed. Calls that are then running finish in the background.
    """
    if n_threads < 2:
        yield from map(function, items)
        return
    futures: deque[Future[Result]] = deque()
    item_lock, capacity, is_closed = Lock(), Semaphore(2 * n_threads - 1), False

    def process_item() -> None:
        future: Future[Result] = Future()
        try:
            with item_lock:
                if is_closed:
                    return
                futures.append(future)
                item = next(items)
            with limit_threads(1):
                future.set_result(function(item))
        except Exception as error:
            future.set_exception(error)

    def process_items() -> None:
        while capacity.acquire() and not is_closed:
            process_item()

    try:
        for _ in range(n_threads - 1):
            start_helpers(partial(copy_context().run, process_items), 1)
        while True:
            while not (futures and futures[0].done()) and capacity.acquire(blocking=False):
                process_item()
            with item_lock:
                future = futures.popleft() if futures else None
            if future is None:
                continue
            if isinstance(future.exception(), StopIteration):
                return
            yield future.result()
            capacity.release()
    finally:
        is_closed = True
        capacity.release(n_threads)
        with item_lock:
            pass
