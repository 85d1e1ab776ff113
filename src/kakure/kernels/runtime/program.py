"""Builders of kernel calls. `IMMEDIATE` runs each call at once, and a `Program` records it.

Code that adds calls to a builder is written once for both. In a `Program`, the arrays that the
builder returns are placeholders, of which only the shape after the first axis can be read.
"""

import ctypes
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, cast

import numpy as np

from kakure.core.types import Array, Floats
from kakure.kernels.compiler import PythonFunction
from kakure.kernels.memory import allocate_aligned
from kakure.kernels.runtime import worker
from kakure.kernels.runtime.calls import FRAME_WIDTH, Call, Field, Handle, bind_call, run_call
from kakure.kernels.simd.blocks import CURSOR_FIELDS, add_values
from kakure.kernels.simd.vector import LANE_COUNT

_FLOAT, _INTEGER = np.dtype(np.float64), np.dtype(np.int64)
_TRUE = np.ones(1)


class BoundarySettings(NamedTuple):
    """How a sweep treats the messages at chunk boundaries."""

    corrects_boundaries: bool = False  # Also whether the program stores scores.
    initial_value: float = 0.0  # Of every entry of a sequence's first forward message.
    forward_relative: float = 0.0
    forward_absolute: float = 0.0
    backward_relative: float = 0.0
    backward_absolute: float = 0.0


class CallBuilder:
    """Runs kernels immediately, on real arrays."""

    def add_call(self, kernel: PythonFunction, *arguments: object) -> None:
        """Call a `@kernel`. See `bind_call` for the arguments that it may have."""
        run_call(bind_call(kernel, *arguments))

    def add_callback(
        self, function: PythonFunction, *arguments: object, condition: Floats = _TRUE
    ) -> None:
        """Call a Python function, which takes the GIL, unless condition[0] is 0."""
        if condition[0]:
            function(*arguments)

    def allocate_block(self, like: Floats, n_columns: int) -> Floats:
        """Return an uninitialized (rows, n_columns, lanes) block with the rows of `like`."""
        return allocate_aligned((len(like), n_columns, LANE_COUNT))

    def allocate_scratch(self, *shape: int) -> Floats:
        """Return an uninitialized array of up to three dimensions, private to a thread."""
        return allocate_aligned(shape)

    def allocate_table(self, *shape: int) -> Floats:
        """Return an uninitialized array, for values that are computed once from the parameters."""
        return allocate_aligned(shape)

    def allocate_sum(self, *shape: int) -> Floats:
        """Return an array of zeros, to which every block adds."""
        return np.zeros(shape)

    def add_reduction(self, merge: PythonFunction, *arrays: Floats) -> tuple[Floats, ...]:
        """Return the totals of every block's `arrays`, under the kernel merge(*totals, *arrays)."""
        return arrays

    def add_python_reduction[Total](
        self, function: Callable[..., Total], *arguments: object
    ) -> Total:
        """Return the total of every block under total = function(total or None, *arguments)."""
        return function(None, *arguments)


IMMEDIATE = CallBuilder()


class CallRecorder(CallBuilder):
    """Records calls on real arrays, to run them repeatedly."""

    def __init__(self) -> None:
        self._calls: list[Callable[[], object]] = []

    def add_call(self, kernel: PythonFunction, *arguments: object) -> None:
        self._calls.append(partial(run_call, bind_call(kernel, *arguments)))

    def add_callback(
        self, function: PythonFunction, *arguments: object, condition: Floats = _TRUE
    ) -> None:
        self._calls.append(partial(super().add_callback, function, *arguments, condition=condition))

    def replay_calls(self) -> None:
        for call in self._calls:
            call()


class PythonTotal:
    """A placeholder for the sum of a Python object for each shard."""

    def __init__(self, function: PythonFunction) -> None:
        self._function, self._totals = function, dict[int, Any]()

    def add_block(self, cursor: Array, is_started: Floats, *arguments: object) -> None:
        shard = int(cursor[CURSOR_FIELDS.index("shard_index")])
        total = self._totals[shard] if is_started[0] else None
        self._totals[shard], is_started[0] = self._function(total, *arguments), 1

    def pop_sum(self) -> Any:
        """Return the sum in the order of the shards, so that the thread count cannot change it."""
        total, *others = (self._totals.pop(shard) for shard in sorted(self._totals))
        for other in others if total is not None else ():
            total += other
        return total


@lru_cache(1024)
def _view_memory(address: int, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    buffer = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, buffer)


def _resolve_field(field: Field, frame: int) -> Array:
    row = (ctypes.c_int64 * FRAME_WIDTH).from_address(frame + 8 * FRAME_WIDTH * int(field.index))
    return _view_memory(row[0], tuple(row[1 : 1 + len(field.shape)]), field.dtype)


def _ignore_frame(frame: int) -> None:
    """Do nothing. Python runs pending signal handlers when it enters any function."""


@cache
def _get_sleep_call() -> tuple[int, int]:
    """Return the address of the C function that sleeps, and an argument for a short time."""
    if sys.platform == "win32":
        return int(ctypes.cast(ctypes.windll.kernel32.Sleep, ctypes.c_void_p).value or 0), 1
    return int(ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p).value or 0), 50


class Program(CallBuilder):
    """Records calls in stages, which `run_sweep` runs on every block. Set `stage` to choose one."""

    def __init__(
        self,
        forward_shape: tuple[int, int],
        backward_shape: tuple[int, int],
        boundary_settings: BoundarySettings,
    ) -> None:
        """Take the (rows, vectors) shapes of the forward and the backward message."""
        self.stage, self.total_size = worker.LOAD, 0
        self.has_callbacks = self.has_python_totals = False
        self._stages: list[list[Call]] = [[] for _ in worker.STAGES]
        self._fields: list[tuple[int, ...]] = []
        self._merges: list[tuple[Any, ...]] = []
        self._n_inputs, self._boundary_settings = worker.FIRST_USER_INPUT, boundary_settings
        self._packed: dict[tuple[bool, bool], tuple[object, ...]] = {}
        self.cursor = self.allocate_field(worker.SCRATCH, (len(CURSOR_FIELDS),), dtype=_INTEGER)
        self.forward_message = self.allocate_scratch(*forward_shape, LANE_COUNT)
        self.backward_message = self.allocate_scratch(*backward_shape, LANE_COUNT)
        self.allocate_field(worker.CHECKPOINT, (*forward_shape, LANE_COUNT))
        self.carries = self.allocate_field(worker.CHECKPOINT, (2, LANE_COUNT))

    def allocate_field(
        self,
        region: int,
        shape: tuple[int, ...],
        *,
        row_factor: int = 0,
        length_factor: int = 0,
        offset: int = -1,
        dtype: np.dtype = _FLOAT,
    ) -> Floats:
        """Return a placeholder. `worker.FIELD` describes the arguments."""
        self._fields.append((region, offset, row_factor, length_factor, *(*shape, 1, 1)[:3]))
        return cast(Floats, Field(len(self._fields) - 1, shape, dtype))

    @contextmanager
    def use_stage(self, stage: int) -> Iterator[None]:
        previous, self.stage = self.stage, stage
        yield
        self.stage = previous

    def add_input(self, example: Array) -> Array:
        """Return a placeholder for the next input of a run, with the dtype of `example`."""
        self._n_inputs += 1
        region = worker.INPUT + self._n_inputs - 1
        return self.allocate_field(region, (0, *example.shape[1:]), dtype=example.dtype)

    def view_input(self, placeholder: Any, offset: int, *shape: int) -> Floats:
        """Return a placeholder for the floats of an input from `offset` on."""
        return self.allocate_field(self._fields[placeholder.index][0], shape, offset=8 * offset)

    def add_call(self, kernel: PythonFunction, *arguments: object) -> None:
        self._stages[self.stage].append(bind_call(kernel, *arguments))

    def add_callback(
        self, function: PythonFunction, *arguments: object, condition: Floats = _TRUE
    ) -> None:
        def call_on_frame(frame: int) -> None:
            function(*[_resolve_field(a, frame) if type(a) is Field else a for a in arguments])

        self.has_callbacks |= condition is _TRUE
        self.add_call(worker.run_callback, self.cursor, Handle(call_on_frame), condition)

    def allocate_block(self, like: Floats, n_columns: int) -> Floats:
        return self.allocate_field(worker.SCRATCH, (0, n_columns, LANE_COUNT), row_factor=1)

    def allocate_scratch(self, *shape: int) -> Floats:
        return self.allocate_field(worker.SCRATCH, shape)

    def allocate_table(self, *shape: int) -> Floats:
        return self.allocate_field(worker.SHARED, shape)

    def _allocate_total(self, shape: tuple[int, ...]) -> tuple[Floats, Floats]:
        """Return the totals of the current shard, and of the shard that is merged into it."""
        offset, self.total_size = 8 * self.total_size, self.total_size + math.prod(shape)
        total = self.allocate_field(worker.TOTAL, shape, offset=offset)
        return total, self.allocate_field(worker.OTHER_TOTAL, shape, offset=offset)

    def allocate_sum(self, *shape: int) -> Floats:
        total, other = self._allocate_total(shape)
        self._merges.append((add_values, total, other))
        return total

    def add_reduction(self, merge: PythonFunction, *arrays: Floats) -> tuple[Floats, ...]:
        totals, others = zip(*(self._allocate_total(array.shape) for array in arrays), strict=True)
        self.add_call(merge, *totals, *arrays)
        self._merges.append((merge, *totals, *others))
        return totals

    def add_python_reduction[Total](
        self, function: Callable[..., Total], *arguments: object
    ) -> Total:
        total, self.has_python_totals = PythonTotal(function), True
        self.add_callback(total.add_block, self.cursor, self._allocate_total((1,))[0], *arguments)
        return cast(Total, total)

    def read_total(self, placeholder: Any, totals: Floats) -> Any:
        """Return the value of a placeholder for a total, given the `totals` of a run."""
        if type(placeholder) is PythonTotal:
            return placeholder.pop_sum()
        offset, shape = self._fields[placeholder.index][1] // 8, placeholder.shape
        return totals[offset : offset + math.prod(shape)].reshape(shape)

    @property
    def has_backward(self) -> bool:
        return bool(self._stages[worker.REDUCE])

    def pack_stages(self, is_sharded: bool, is_long: bool) -> tuple[object, ...]:
        """Return the finished program as `run_sweep` reads it.

        A short sweep of one shard needs neither merges nor polls, so they are not compiled for it.
        """
        if packed := self._packed.get((is_sharded, is_long)):
            return packed
        stages = list(map(tuple, self._stages))
        if is_sharded:
            stages[worker.MERGE] = tuple(bind_call(*merge) for merge in self._merges)
        if is_long:
            poll = bind_call(worker.run_callback, self.cursor, Handle(_ignore_frame), _TRUE)
            stages[worker.POLL] = (poll,)
        self.header_size = worker.compute_header_size(len(self._fields))
        tables = _pack_tables(tuple(self._fields), self.total_size, self._boundary_settings)
        return self._packed.setdefault((is_sharded, is_long), (*stages, *tables))


@lru_cache(256)
def _pack_tables(
    fields: tuple[tuple[int, ...], ...], total_size: int, boundary_settings: BoundarySettings
) -> tuple[Array, Array]:
    settings = len(fields), 8 * total_size, *_get_sleep_call(), *boundary_settings
    return np.array(settings, worker.SETTINGS), np.array(fields, np.int64)
