"""Explicit SIMD vectors for Numba.

A `Vector` holds `LANE_COUNT` floats. `view_vectors(array)` views an array whose last axis has
length `LANE_COUNT` as an array of vectors. A scalar operand is broadcast to every lane.

A vector's type includes its semiring, so one recursion implements the scaled, log-space and Viterbi
algorithms:

    semiring      a + b           a * b    a / b
    SumProduct    a + b           a * b    a / b
    LogSumExp     log(e^a + e^b)  a + b    a - b    (`elementary` defines the sum)
    MaxPlus       max(a, b)       a + b    a - b
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.codegen import get_host_cpu_features
from numba.extending import lower_builtin, models, register_model, type_callable

# A vector spans two registers, so four accumulators fill the pipelines without spilling.
_CPU_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANE_COUNT = 16 if "+avx512f" in _CPU_FEATURES else 8
# AMD processors run add and max on the same execution units. Emitting the MaxPlus product as a
# fused multiply-add uses units that would otherwise be idle.
_MAX_PLUS_MULTIPLY = "fma" if "+fma" in _CPU_FEATURES.split(",") else "fadd"

# Annotations for values that exist only in compiled code.
Vector: TypeAlias = Any
VectorView: TypeAlias = Any
LaneMask: TypeAlias = Any

type Typer = Callable[..., types.Type]
"""Maps a primitive's argument types to its result type, or to None if they are unsupported."""
type Emitter = Callable[..., ir.Value]
"""Generates a primitive's LLVM IR from a `CallSite` and the argument values."""


# Kernels receive the semiring as a marker value, such as SumProduct(0), and use only its type.
# Numba infers the type of a NumPy scalar much faster than that of a custom class.
SumProduct: TypeAlias = np.int8
LogSumExp: TypeAlias = np.int16
MaxPlus: TypeAlias = np.int32
type Semiring = type[SumProduct] | type[LogSumExp] | type[MaxPlus]


def get_marker_class(numba_type: types.Type) -> type:
    """Return the NumPy scalar class, such as `SumProduct`, for a marker's Numba type."""
    marker_class: type = np.dtype(numba_type.name).type
    return marker_class


DOUBLE, INT32, INT64 = ir.DoubleType(), ir.IntType(32), ir.IntType(64)
DOUBLE_VECTOR, INT64_VECTOR = ir.VectorType(DOUBLE, LANE_COUNT), ir.VectorType(INT64, LANE_COUNT)
MASK_VECTOR = ir.VectorType(ir.IntType(1), LANE_COUNT)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, semiring: type) -> None:
        self.semiring = semiring
        super().__init__(f"Vector[{semiring.__name__}]")


class VectorViewType(types.Type):  # type: ignore[misc]
    def __init__(self, array: types.Array, semiring: type) -> None:
        self.array, self.semiring = array, semiring
        super().__init__(f"VectorView[{array}, {semiring.__name__}]")


class MaskType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("LaneMask")


SUM_PRODUCT_VECTOR, MASK = VectorType(SumProduct), MaskType()
register_model(VectorType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, DOUBLE_VECTOR)
)
register_model(MaskType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, MASK_VECTOR)
)
register_model(VectorViewType)(
    lambda manager, numba_type: models.StructModel(
        manager, numba_type, [("array", numba_type.array)]
    )
)


class CallSite(NamedTuple):
    """The code generation context and argument types of one call to a primitive."""

    context: BaseContext
    builder: ir.IRBuilder
    argument_types: tuple[types.Type, ...]

    def splat(self, value: ir.Value) -> ir.Value:
        """Broadcast a scalar to every lane."""
        empty = ir.VectorType(value.type, LANE_COUNT)(ir.Undefined)
        first = self.builder.insert_element(empty, value, INT32(0))
        return self.shuffle(first, first, [0] * LANE_COUNT)

    def shuffle(self, a: ir.Value, b: ir.Value, lanes: list[int]) -> ir.Value:
        return self.builder.shuffle_vector(a, b, ir.VectorType(INT32, len(lanes))(lanes))

    def cast_to_vector(self, position: int, value: ir.Value) -> ir.Value:
        """Return the argument at `position` as a vector, broadcasting it if it is a scalar."""
        numba_type = self.argument_types[position]
        if isinstance(numba_type, VectorType):
            return value
        return self.splat(self.context.cast(self.builder, value, numba_type, types.float64))

    def cast_to_integer(self, position: int, value: ir.Value) -> ir.Value:
        return self.context.cast(self.builder, value, self.argument_types[position], types.int64)

    def convert_to_indices(self, value: ir.Value) -> ir.Value:
        """Round numbers from 0 to 2^52 to int64, for which AVX2 has no instruction."""
        biased = self.builder.fadd(value, value.type([2.0**52] * value.type.count))
        integers = ir.VectorType(INT64, value.type.count)
        mask = integers([2**52 - 1] * value.type.count)
        return self.builder.and_(self.builder.bitcast(biased, integers), mask)

    def call_intrinsic(
        self, name: str, result_type: ir.Type, *arguments: ir.Value, **flags: object
    ) -> ir.Value:
        function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(
            self.builder.module, function_type, f"llvm.{name}"
        )
        return self.builder.call(function, arguments, **flags)

    def emit_maximum(self, a: ir.Value, b: ir.Value) -> ir.Value:
        # Unlike llvm.maxnum, this is one instruction, because it has no special case for NaN.
        return self.builder.select(self.builder.fcmp_ordered(">", a, b), a, b)

    def get_vector_address(self, view: ir.Value, indices: list[ir.Value]) -> ir.Value:
        """Return a pointer to view[indices]. `view` must be the first argument of the call."""
        array_type = self.argument_types[0].array
        array = self.context.make_array(array_type)(
            self.context, self.builder, self.builder.extract_value(view, 0)
        )
        shape = [*cgutils.unpack_tuple(self.builder, array.shape)[:-1], INT64(LANE_COUNT)]
        return cgutils.get_item_pointer2(
            self.context, self.builder, array.data, shape, None, "C", [*indices, INT64(0)],
            boundscheck=self.context.enable_boundscheck,
        )  # fmt: skip


def _define_builtin(
    function: Callable[..., object], typer: Typer, emit: Emitter, *accepted_types: object
) -> None:
    """Register `function` with Numba: `typer` infers the result type and `emit` generates IR."""
    type_callable(function)(lambda context: typer)
    lower_builtin(function, *accepted_types)(
        lambda context, builder, signature, arguments: emit(
            CallSite(context, builder, signature.args), *arguments
        )
    )


def primitive(typer: Typer) -> Callable[[Emitter], Emitter]:
    """Return a decorator that makes an IR emitter callable from kernels.

    Kernels omit the emitter's first argument, the `CallSite`. `typer` maps the types of the other
    arguments to the result type.
    """

    def register_primitive(emit: Emitter) -> Emitter:
        _define_builtin(emit, typer, emit, types.VarArg(types.Any))
        return emit

    return register_primitive


def _infer_result_type(a: types.Type, b: types.Type) -> types.Type:
    """Return the result type for two vectors of one semiring or a vector and a scalar, or None."""
    numba_types = {numba_type for numba_type in (a, b) if not isinstance(numba_type, types.Number)}
    if len(numba_types) == 1 and isinstance(next(iter(numba_types)), VectorType):
        return numba_types.pop()
    return None


def _define_operator(function: Callable[..., object], typer: Typer, emit: Emitter) -> None:
    def emit_on_vectors(call_site: CallSite, a: ir.Value, b: ir.Value) -> ir.Value:
        return emit(call_site, call_site.cast_to_vector(0, a), call_site.cast_to_vector(1, b))

    type_callable(function)(lambda context: typer)
    number, vector = types.Number, VectorType
    for accepted_types in (vector, vector), (vector, number), (number, vector):
        lower_builtin(function, *accepted_types)(
            lambda context, builder, signature, arguments: emit_on_vectors(
                CallSite(context, builder, signature.args), *arguments
            )
        )


def _define_arithmetic(
    functions: tuple[Callable[..., object], ...], instructions: dict[type, str]
) -> None:
    def infer_type(a: types.Type, b: types.Type) -> types.Type:
        numba_type = _infer_result_type(a, b)
        return numba_type if numba_type and numba_type.semiring in instructions else None

    def emit_instruction(call_site: CallSite, a: ir.Value, b: ir.Value) -> ir.Value:
        instruction = instructions[_infer_result_type(*call_site.argument_types).semiring]
        if instruction == "max":
            return call_site.emit_maximum(a, b)
        if instruction == "fma":  # a * 1 + b. The fence stops LLVM from folding the 1.
            one = call_site.call_intrinsic(
                f"arithmetic.fence.v{LANE_COUNT}f64", DOUBLE_VECTOR, call_site.splat(DOUBLE(1.0))
            )
            return call_site.call_intrinsic(f"fma.v{LANE_COUNT}f64", DOUBLE_VECTOR, a, one, b)
        # "contract" allows only fused multiply-add, so infinities stay exact.
        return getattr(call_site.builder, instruction)(a, b, flags=("contract",))

    for function in functions:
        _define_operator(function, infer_type, emit_instruction)


def _define_comparison(function: Callable[..., object], symbol: str) -> None:
    _define_operator(
        function,
        lambda a, b: _infer_result_type(a, b) and MASK,
        lambda call_site, a, b: call_site.builder.fcmp_ordered(symbol, a, b),
    )


def _define_mask_operator(function: Callable[..., object], instruction: str) -> None:
    _define_builtin(
        function,
        lambda a, b: MASK if a == b == MASK else None,
        lambda call_site, a, b: getattr(call_site.builder, instruction)(a, b),
        MaskType,
        MaskType,
    )


_define_arithmetic((operator.add, operator.iadd), {SumProduct: "fadd", MaxPlus: "max"})
_define_arithmetic((operator.sub, operator.isub), {SumProduct: "fsub"})
_define_arithmetic(
    (operator.mul, operator.imul),
    {SumProduct: "fmul", LogSumExp: "fadd", MaxPlus: _MAX_PLUS_MULTIPLY},
)
_define_arithmetic((operator.truediv,), {SumProduct: "fdiv", LogSumExp: "fsub", MaxPlus: "fsub"})
_define_comparison(operator.lt, "<")
_define_comparison(operator.le, "<=")
_define_comparison(operator.eq, "==")
_define_comparison(operator.ge, ">=")
_define_comparison(operator.gt, ">")
_define_mask_operator(operator.and_, "and_")
_define_mask_operator(operator.or_, "or_")


def _emit_pointer(call_site: CallSite, view: ir.Value, index: ir.Value) -> ir.Value:
    index_type = call_site.argument_types[1]
    if isinstance(index_type, types.BaseTuple):
        typed_indices = list(
            zip(index_type, cgutils.unpack_tuple(call_site.builder, index), strict=True)
        )
    else:
        typed_indices = [(index_type, index)]
    indices = [
        call_site.context.cast(call_site.builder, i, numba_type, types.int64)
        for numba_type, i in typed_indices
    ]
    return call_site.builder.bitcast(
        call_site.get_vector_address(view, indices), DOUBLE_VECTOR.as_pointer()
    )


def _emit_store(call_site: CallSite, view: ir.Value, index: ir.Value, value: ir.Value) -> ir.Value:
    call_site.builder.store(
        call_site.cast_to_vector(2, value), _emit_pointer(call_site, view, index), align=8
    )
    return call_site.context.get_dummy_value()


_define_builtin(
    operator.getitem,
    lambda view, index: VectorType(view.semiring) if isinstance(view, VectorViewType) else None,
    lambda call_site, view, index: call_site.builder.load(
        _emit_pointer(call_site, view, index), align=8
    ),
    VectorViewType,
    types.Any,
)
_define_builtin(
    operator.setitem,
    lambda view, index, value: types.none if isinstance(view, VectorViewType) else None,
    _emit_store,
    VectorViewType,
    types.Any,
    types.Any,
)


def _infer_view_type(array: types.Array, semiring: types.Type | None = None) -> types.Type:
    if array.layout != "C" or array.dtype != types.float64:
        return None
    return VectorViewType(array, SumProduct if semiring is None else get_marker_class(semiring))


@primitive(_infer_view_type)
def view_vectors(call_site: CallSite, array: ir.Value, *semiring: ir.Value) -> VectorView:
    """View a C-contiguous (..., LANE_COUNT) array as vectors, by default of `SumProduct`."""
    if call_site.context.enable_nrt:  # The view owns a reference to the array.
        call_site.context.nrt.incref(call_site.builder, call_site.argument_types[0], array)
    view = ir.LiteralStructType([array.type])(ir.Undefined)
    return call_site.builder.insert_value(view, array, 0)


@primitive(lambda array: VectorViewType(array.copy(ndim=2), SumProduct))
def view_flat_vectors(call_site: CallSite, array: ir.Value) -> VectorView:
    """View the entries of a C-contiguous array as a sequence of whole vectors."""
    context, builder, array_type = call_site.context, call_site.builder, call_site.argument_types[0]
    source = context.make_array(array_type)(context, builder, array)
    flat = context.make_array(array_type.copy(ndim=2))(context, builder)
    context.populate_array(
        flat, data=source.data, itemsize=INT64(8), strides=[INT64(8 * LANE_COUNT), INT64(8)],
        shape=[builder.udiv(source.nitems, INT64(LANE_COUNT)), INT64(LANE_COUNT)], meminfo=None,
    )  # fmt: skip
    value = flat._getvalue()
    return builder.insert_value(ir.LiteralStructType([value.type])(ir.Undefined), value, 0)


@primitive(lambda view, row, index: types.float64)
def get_element(call_site: CallSite, view: ir.Value, row: ir.Value, index: ir.Value) -> ir.Value:
    """Return view[row, index // LANE_COUNT] at lane index % LANE_COUNT."""
    index = call_site.cast_to_integer(2, index)
    vector = call_site.builder.udiv(index, INT64(LANE_COUNT))
    lane = call_site.builder.urem(index, INT64(LANE_COUNT))
    start = call_site.get_vector_address(view, [call_site.cast_to_integer(1, row), vector])
    return call_site.builder.load(call_site.builder.gep(start, [lane]))


@primitive(lambda view, index: types.none)
def prefetch(call_site: CallSite, view: ir.Value, index: ir.Value) -> ir.Value:
    """Start to load view[index] into the cache."""
    builder = call_site.builder
    address = builder.bitcast(_emit_pointer(call_site, view, index), DOUBLE.as_pointer())
    for lane in range(0, LANE_COUNT, 8):
        arguments = builder.gep(address, [INT64(lane)]), INT32(0), INT32(3), INT32(1)
        call_site.call_intrinsic("prefetch.p0", ir.VoidType(), *arguments)
    return call_site.context.get_dummy_value()


@primitive(lambda value: SUM_PRODUCT_VECTOR)
def to_vector(call_site: CallSite, value: ir.Value) -> Vector:
    """Broadcast a scalar, or reinterpret a vector's stored values, as a `SumProduct` vector."""
    return call_site.cast_to_vector(0, value)


@primitive(lambda prototype, value: VectorType(prototype.semiring))
def cast_like(call_site: CallSite, prototype: ir.Value, value: ir.Value) -> Vector:
    """Reinterpret `value`, without conversion, as a vector in the semiring of `prototype`."""
    return call_site.cast_to_vector(1, value)


@primitive(lambda prototype, value, log_value: VectorType(prototype.semiring))
def select_constant(
    call_site: CallSite, prototype: ir.Value, value: ir.Value, log_value: ir.Value
) -> Vector:
    """Broadcast `value` if the semiring of `prototype` is `SumProduct`, otherwise `log_value`."""
    return (
        call_site.cast_to_vector(1, value)
        if call_site.argument_types[0].semiring is SumProduct
        else call_site.cast_to_vector(2, log_value)
    )


@primitive(lambda mask, a, b: _infer_result_type(a, b) or SUM_PRODUCT_VECTOR)
def where(call_site: CallSite, mask: ir.Value, a: ir.Value, b: ir.Value) -> Vector:
    return call_site.builder.select(
        mask, call_site.cast_to_vector(1, a), call_site.cast_to_vector(2, b)
    )


@primitive(_infer_result_type)
def maximum(call_site: CallSite, a: ir.Value, b: ir.Value) -> Vector:
    return call_site.emit_maximum(call_site.cast_to_vector(0, a), call_site.cast_to_vector(1, b))


@primitive(_infer_result_type)
def minimum(call_site: CallSite, a: ir.Value, b: ir.Value) -> Vector:
    a, b = call_site.cast_to_vector(0, a), call_site.cast_to_vector(1, b)
    return call_site.builder.select(call_site.builder.fcmp_ordered("<", a, b), a, b)


@primitive(
    lambda size: types.CPointer(types.int32) if isinstance(size, types.IntegerLiteral) else None
)
def allocate_on_stack(call_site: CallSite, size: ir.Value) -> ir.Value:
    """Allocate `size` int32 values on the kernel's stack. `size` must be a constant."""
    return cgutils.alloca_once(call_site.builder, INT32, call_site.argument_types[0].literal_value)


@primitive(lambda: SUM_PRODUCT_VECTOR)
def get_lane_indices(call_site: CallSite) -> Vector:
    return DOUBLE_VECTOR([float(lane) for lane in range(LANE_COUNT)])


@primitive(lambda prototype, semiring: types.boolean)
def uses_semiring(call_site: CallSite, prototype: ir.Value, semiring: ir.Value) -> ir.Value:
    """Return whether `prototype` is in `semiring`. The result is a compile-time constant."""
    return ir.IntType(1)(
        call_site.argument_types[0].semiring is get_marker_class(call_site.argument_types[1])
    )


@primitive(lambda mask: types.boolean)
def any_lane(call_site: CallSite, mask: ir.Value) -> ir.Value:
    return call_site.call_intrinsic(f"vector.reduce.or.v{LANE_COUNT}i1", ir.IntType(1), mask)


@primitive(lambda vector: MASK)
def is_observed(call_site: CallSite, vector: ir.Value) -> LaneMask:
    """Return the mask of lanes that are not NaN, which marks a missing value."""
    return call_site.builder.fcmp_ordered("ord", vector, vector)


@primitive(lambda vector: MASK)
def is_missing(call_site: CallSite, vector: ir.Value) -> LaneMask:
    return call_site.builder.fcmp_unordered("uno", vector, vector)


@primitive(lambda table, index: SUM_PRODUCT_VECTOR)
def take(call_site: CallSite, table: ir.Value, index: ir.Value) -> Vector:
    """Gather table[index] in each lane from a flat, contiguous array, without bounds checks."""
    builder, result = call_site.builder, DOUBLE_VECTOR(ir.Undefined)
    data = call_site.context.make_array(call_site.argument_types[0])(
        call_site.context, builder, table
    ).data
    index = call_site.convert_to_indices(index)
    for lane in map(INT32, range(LANE_COUNT)):
        value = builder.load(builder.gep(data, [builder.extract_element(index, lane)]))
        result = builder.insert_element(result, value, lane)
    return result


@primitive(lambda vector, lane: types.float64)
def get_lane(call_site: CallSite, vector: ir.Value, lane: ir.Value) -> ir.Value:
    return call_site.builder.extract_element(vector, lane)


def _emit_reduction(
    call_site: CallSite, vector: ir.Value, combine: Callable[[ir.Value, ir.Value], ir.Value]
) -> ir.Value:
    while (half := vector.type.count // 2) > 0:
        low = call_site.shuffle(vector, vector, list(range(half)))
        vector = combine(low, call_site.shuffle(vector, vector, list(range(half, 2 * half))))
    return call_site.builder.extract_element(vector, INT32(0))


@primitive(lambda vector: types.float64)
def reduce_sum(call_site: CallSite, vector: ir.Value) -> ir.Value:
    return _emit_reduction(call_site, vector, call_site.builder.fadd)


@primitive(lambda vector: types.float64)
def reduce_max(call_site: CallSite, vector: ir.Value) -> ir.Value:
    return _emit_reduction(call_site, vector, call_site.emit_maximum)
