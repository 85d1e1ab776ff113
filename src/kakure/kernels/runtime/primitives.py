"""Raw memory, atomics and foreign calls for the kernels that run programs. Addresses are int64."""

from collections.abc import Callable

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from kakure.kernels.runtime.objects import (
    WORD,
    load_dimension_count,
    load_item,
    load_payload,
    load_shape_address,
)
from kakure.kernels.simd.vector import INT32, CallSite, primitive

_POINTER = ir.IntType(8).as_pointer()


def _to_pointer(call_site: CallSite, address: ir.Value, value_type: ir.Type = WORD) -> ir.Value:
    return call_site.builder.inttoptr(address, value_type.as_pointer())


def _call_c_function(
    call_site: CallSite, name: str, result_type: ir.Type, *arguments: ir.Value
) -> ir.Value:
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(call_site.builder.module, function_type, name)
    return call_site.builder.call(function, arguments)


def define_view(dtype: np.dtype) -> Callable[..., ir.Value]:
    """Return a primitive that views an address as a record, or as a pointer to numbers."""
    item_type = numba.from_dtype(dtype)
    view_type = item_type if dtype.names else types.CPointer(item_type)
    return primitive(lambda address: view_type)(
        lambda call_site, address: call_site.builder.inttoptr(
            address, call_site.context.get_value_type(view_type)
        )
    )


view_integers, view_floats = define_view(np.dtype(np.int64)), define_view(np.dtype(np.float64))


@primitive(lambda value: types.int64)
def get_address(call_site: CallSite, value: ir.Value) -> ir.Value:
    """Return the address of an array's data, or of a record."""
    if isinstance(numba_type := call_site.argument_types[0], types.Array):
        value = call_site.context.make_array(numba_type)(
            call_site.context, call_site.builder, value
        ).data
    return call_site.builder.ptrtoint(value, WORD)


@primitive(lambda destination, source, size: types.none)
def copy_bytes(
    call_site: CallSite, destination: ir.Value, source: ir.Value, size: ir.Value
) -> ir.Value:
    pointers = (call_site.builder.inttoptr(a, _POINTER) for a in (destination, source))
    cgutils.raw_memcpy(call_site.builder, *pointers, call_site.cast_to_integer(2, size), 1)
    return call_site.context.get_dummy_value()


@primitive(lambda destination, size: types.none)
def clear_bytes(call_site: CallSite, destination: ir.Value, size: ir.Value) -> ir.Value:
    pointer = call_site.builder.inttoptr(destination, _POINTER)
    cgutils.memset(call_site.builder, pointer, call_site.cast_to_integer(1, size), 0)
    return call_site.context.get_dummy_value()


@primitive(lambda address: types.int64)
def load_atomic(call_site: CallSite, address: ir.Value) -> ir.Value:
    return call_site.builder.load_atomic(_to_pointer(call_site, address), "seq_cst", 8)


@primitive(lambda address, increment: types.int64)
def add_atomic(call_site: CallSite, address: ir.Value, increment: ir.Value) -> ir.Value:
    pointer, value = _to_pointer(call_site, address), call_site.cast_to_integer(1, increment)
    return call_site.builder.atomic_rmw("add", pointer, value, "seq_cst")


@primitive(lambda address, expected, value: types.boolean)
def compare_and_swap(
    call_site: CallSite, address: ir.Value, expected: ir.Value, value: ir.Value
) -> ir.Value:
    """Store `value` if the integer at `address` equals `expected`, and return whether it did."""
    values = call_site.cast_to_integer(1, expected), call_site.cast_to_integer(2, value)
    pair = call_site.builder.cmpxchg(_to_pointer(call_site, address), *values, "seq_cst")
    return call_site.builder.extract_value(pair, 1)


@primitive(lambda address, argument: types.none)
def call_address(call_site: CallSite, address: ir.Value, argument: ir.Value) -> ir.Value:
    """Call a C function of one 32-bit integer."""
    function = _to_pointer(call_site, address, ir.FunctionType(ir.VoidType(), [INT32]))
    value = call_site.builder.trunc(call_site.cast_to_integer(1, argument), INT32)
    call_site.builder.call(function, [value])
    return call_site.context.get_dummy_value()


@primitive(lambda handle: types.int64)
def get_payload(call_site: CallSite, handle: ir.Value) -> ir.Value:
    """Return a tuple's length, or an array's data address."""
    return load_payload(call_site.builder, handle)


@primitive(lambda handle, index: types.int64)
def get_item(call_site: CallSite, handle: ir.Value, index: ir.Value) -> ir.Value:
    return load_item(call_site.builder, handle, call_site.cast_to_integer(1, index))


@primitive(lambda handle: types.UniTuple(types.int64, 2))
def get_shape(call_site: CallSite, handle: ir.Value) -> ir.Value:
    """Return the address of an array's shape, and its number of dimensions."""
    builder = call_site.builder
    fields = load_shape_address, load_dimension_count
    return cgutils.pack_array(builder, [load_field(builder, handle) for load_field in fields])


@primitive(lambda call, frame: types.int64)
def run_entry_point(call_site: CallSite, call: ir.Value, frame: ir.Value) -> ir.Value:
    """Run a call from `bind_call`, and return its status."""
    builder = call_site.builder
    address = load_payload(builder, load_item(builder, call, WORD(0)))
    function = _to_pointer(call_site, address, ir.FunctionType(WORD, [WORD, WORD]))
    return builder.call(function, [call, frame])


@primitive(lambda function, argument, errors: types.boolean)
def call_python(
    call_site: CallSite, function: ir.Value, argument: ir.Value, errors: ir.Value
) -> ir.Value:
    """Take the GIL, call `function` on an integer, and return whether it succeeded.

    Its exception is appended to the list `errors`. A ctypes callback would lose a Ctrl-C.
    """
    builder = call_site.builder
    gil_state = _call_c_function(call_site, "PyGILState_Ensure", INT32)
    integer = _call_c_function(call_site, "PyLong_FromLongLong", WORD, argument)
    result = _call_c_function(call_site, "PyObject_CallOneArg", WORD, function, integer)
    has_failed = builder.icmp_signed("==", result, WORD(0))
    with builder.if_then(has_failed):
        error = _call_c_function(call_site, "PyErr_GetRaisedException", WORD)
        _call_c_function(call_site, "PyList_Append", INT32, errors, error)
        _call_c_function(call_site, "Py_DecRef", ir.VoidType(), error)
    for handle in integer, result:
        _call_c_function(call_site, "Py_DecRef", ir.VoidType(), handle)
    _call_c_function(call_site, "PyGILState_Release", ir.VoidType(), gil_state)
    return builder.not_(has_failed)
