"""Kernel calls as data, which compiled code can run without knowing the kernel's signature.

A call is a tuple: the address of an entry point, and then the arguments. The entry point has the C
signature int64(call, frame), and returns the kernel's status. A frame is a table with a row of
`FRAME_WIDTH` integers for each `Field`: its address and its shape.
"""

import ctypes
import re
import zlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import event
from numba.core.base import BaseContext
from numba.core.caching import make_library_cache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from kakure.kernels.compiler import (
    FailSafeCache,
    OptimizedLibrary,
    PythonFunction,
    compile_to_ir,
    compute_source_checksum,
    open_cache,
)
from kakure.kernels.runtime.objects import (
    HEADER_SIZE,
    WORD,
    load_item,
    load_payload,
    load_shape_address,
    load_type,
    load_value,
)

type Call = tuple[Any, ...]

FRAME_WIDTH = 4
SUCCESS, KERNEL_ERROR = 0, -1
"""A kernel that returns None succeeds. It raises an exception only if bounds are checked."""

_HANDLE = "handle"
_ENTRY_POINT = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.py_object)  # It releases the GIL.


class Field:
    """A placeholder for an array whose address and shape a frame supplies."""

    __slots__ = "dtype", "index", "kind", "shape"

    def __init__(self, index: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.index, self.shape, self.dtype = np.int64(index), shape, dtype
        self.kind = dtype, len(shape)


class Handle:
    """An argument that the kernel receives as the address of `value`."""

    def __init__(self, value: object) -> None:
        self.value = value


class Constant(NamedTuple):
    """An integer argument that is known at compile time. Each value compiles again."""

    value: int


def _pack_arguments(arguments: tuple[Any, ...]) -> tuple[list[object], tuple[Hashable, ...]]:
    """Return the arguments as an entry point reads them, and a description of their types."""
    values: list[object] = []
    kinds: list[Hashable] = []
    for value in arguments:
        kind: Any = type(value)
        if kind is Field:
            value, kind = value.index, value.kind
        elif isinstance(value, np.ndarray):
            assert value.flags.c_contiguous
            kind = value.dtype, value.ndim
        elif kind is int or kind is bool:
            kind = type(value := np.int64(value) if kind is int else np.bool_(value))
        elif kind is tuple:
            items, item_kinds = _pack_arguments(value)
            value, kind = tuple(items), (tuple, item_kinds)
        elif kind is Constant:
            kind = value
        elif kind is Handle:
            value, kind = value.value, _HANDLE
        values.append(value)
        kinds.append(kind)
    return values, tuple(kinds)


def _to_numba_type(kind: Any) -> types.Type:
    if kind is _HANDLE or type(kind) is Constant:
        return types.int64
    if isinstance(kind, type):
        return numba.from_dtype(np.dtype(kind))
    if kind[0] is tuple:
        return types.Tuple(tuple(map(_to_numba_type, kind[1])))
    return types.Array(numba.from_dtype(kind[0]), kind[1], "C")


def _emit_unpacking(
    context: BaseContext, builder: ir.IRBuilder, kind: Any, handle: ir.Value
) -> ir.Value:
    """Convert an argument's `handle` to the value that Numba passes."""
    numba_type, (call, frame) = _to_numba_type(kind), builder.function.args
    if kind is _HANDLE:
        return handle
    if type(kind) is Constant:
        return WORD(kind.value)
    if isinstance(kind, type):
        value = load_payload(builder, handle, context.get_data_type(numba_type))
        return context.data_model_manager[numba_type].from_data(builder, value)
    if kind[0] is tuple:
        items = [
            _emit_unpacking(context, builder, item_kind, load_item(builder, handle, WORD(i)))
            for i, item_kind in enumerate(kind[1])
        ]
        return context.make_tuple(builder, numba_type, items)
    # The index of a field has the same type as the entry point's address.
    index_type = load_type(builder, load_item(builder, call, WORD(0)))
    is_field = builder.icmp_signed("==", load_type(builder, handle), index_type)
    row = builder.add(frame, builder.mul(load_payload(builder, handle), WORD(8 * FRAME_WIDTH)))
    source = builder.select(is_field, builder.sub(row, WORD(HEADER_SIZE)), handle)
    data, shape_address = load_payload(builder, source), load_shape_address(builder, source)
    shape_address = builder.select(is_field, builder.add(row, WORD(8)), shape_address)
    shape = [load_value(builder, shape_address, 8 * axis) for axis in range(kind[1])]
    strides = [WORD(kind[0].itemsize)]
    for size in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], size))
    array = context.make_array(numba_type)(context, builder)
    pointer = builder.inttoptr(data, array.data.type)
    context.populate_array(
        array, data=pointer, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None
    )
    return array._getvalue()


def _compile_entry_point(
    function: PythonFunction, kinds: tuple[Hashable, ...], name: str
) -> OptimizedLibrary:
    result = compile_to_ir(function, tuple(map(_to_numba_type, kinds)), True)
    context, signature = result.target_context, result.signature
    module = context.create_module(name)
    entry_point = ir.Function(module, ir.FunctionType(WORD, [WORD, WORD]), name)
    builder, call = ir.IRBuilder(entry_point.append_basic_block()), entry_point.args[0]
    arguments = [
        _emit_unpacking(context, builder, kind, load_item(builder, call, WORD(i)))
        for i, kind in enumerate(kinds, 1)
    ]
    status, value = context.call_internal_no_propagate(builder, result.fndesc, signature, arguments)
    if isinstance(signature.return_type, types.Integer):
        value = context.cast(builder, value, signature.return_type, types.int64)
    else:
        value = WORD(SUCCESS)
    builder.ret(builder.select(status.is_error, WORD(KERNEL_ERROR), value))
    library = OptimizedLibrary(context.codegen(), name)
    library.unrolls_loops = bool(re.search(r"Constant\(value=[1-9]", repr(kinds)))
    library.enable_object_caching()
    library.add_ir_module(module)
    library.add_linking_library(result.library)
    library.finalize()
    return library


class _EntryPointCache(FailSafeCache, make_library_cache("entry")):  # type: ignore[misc]
    pass


_entry_points: dict[Hashable, np.int64] = {}
_libraries: list[OptimizedLibrary] = []  # They own the machine code.
_foreign_functions: dict[np.int64, PythonFunction] = {}


@global_compiler_lock  # type: ignore[untyped-decorator]
def _load_entry_point(kernel: Any, kinds: tuple[Hashable, ...]) -> np.int64:
    function, context = kernel.py_func, cpu_target.target_context
    name = f"{function.__qualname__}_{zlib.crc32(repr(kinds).encode()):08x}"
    disk_cache = open_cache(_EntryPointCache, function)
    library = disk_cache.load_overload((name, _CHECKSUM), context)
    # Concurrent compilations can store one entry point's code under another's file name.
    if library is None or library.name != name:
        with event.trigger_event("numba:compile", {"dispatcher": kernel, "args": kinds}):
            library = _compile_entry_point(function, kinds, name)
        disk_cache.save_overload((name, _CHECKSUM), library)
    _libraries.append(library)
    address = np.int64(library.get_pointer_to_function(name))
    _foreign_functions[address] = _ENTRY_POINT(int(address))
    return _entry_points.setdefault((kernel, kinds), address)


_CHECKSUM = compute_source_checksum(__name__)


def bind_call(kernel: PythonFunction, *arguments: object) -> Call:
    """Return the call of a `@kernel`, which is compiled or loaded on first use.

    The arguments are contiguous arrays, fields, numbers, handles, and tuples of those.
    """
    values, kinds = _pack_arguments(arguments)
    return _entry_points.get((kernel, kinds)) or _load_entry_point(kernel, kinds), *values


def run_call(call: Call) -> int:
    """Run a call that has no fields, without the GIL, and return its status."""
    status: int = _foreign_functions[call[0]](call)
    if status == KERNEL_ERROR:
        raise IndexError("a kernel read or wrote out of bounds")
    return status
