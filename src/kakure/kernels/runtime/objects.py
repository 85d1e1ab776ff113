"""Reading Python objects from compiled code, without the GIL.

A handle is an object's address. Whoever passes one keeps the object alive and unchanged. The fields
that are read are those that the C APIs of Python and NumPy expose to inline macros.
"""

from llvmlite import ir

WORD = ir.IntType(64)
HEADER_SIZE = object.__basicsize__


def load_value(
    builder: ir.IRBuilder, address: ir.Value, offset: int = 0, value_type: ir.Type = WORD
) -> ir.Value:
    """Load the value that is `offset` bytes after the integer `address`."""
    pointer = builder.inttoptr(builder.add(address, WORD(offset)), value_type.as_pointer())
    return builder.load(pointer)


def load_type(builder: ir.IRBuilder, handle: ir.Value) -> ir.Value:
    return load_value(builder, handle, HEADER_SIZE - 8)


def load_payload(builder: ir.IRBuilder, handle: ir.Value, value_type: ir.Type = WORD) -> ir.Value:
    """Load the value of a float or NumPy scalar, a tuple's length, or an array's data address."""
    return load_value(builder, handle, HEADER_SIZE, value_type)


def load_item(builder: ir.IRBuilder, tuple_handle: ir.Value, index: ir.Value) -> ir.Value:
    address = builder.add(tuple_handle, builder.mul(index, WORD(8)))
    return load_value(builder, address, tuple.__basicsize__)


def load_shape_address(builder: ir.IRBuilder, array_handle: ir.Value) -> ir.Value:
    return load_value(builder, array_handle, HEADER_SIZE + 16)


def load_dimension_count(builder: ir.IRBuilder, array_handle: ir.Value) -> ir.Value:
    return builder.sext(load_value(builder, array_handle, HEADER_SIZE + 8, ir.IntType(32)), WORD)
