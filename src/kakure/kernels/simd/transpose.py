"""Transposed copies between row-major arrays and SIMD lanes, one register's width at a time."""

from collections.abc import Callable

from llvmlite import ir
from numba import types

from kakure.core.types import Floats
from kakure.kernels.compiler import inline_kernel
from kakure.kernels.memory import allocate_aligned
from kakure.kernels.simd.vector import (
    DOUBLE,
    DOUBLE_VECTOR,
    INT32,
    INT64,
    LANE_COUNT,
    CallSite,
    Vector,
    VectorView,
    primitive,
    to_vector,
    where,
)

TRANSPOSE_SIZE = LANE_COUNT // 2
MAX_LINEAR_SCAN_SIZE = LANE_COUNT
"""Up to this table size, comparing all lanes with every row index is faster than a gather."""


def _emit_transpose(call_site: CallSite, rows: list[ir.Value]) -> list[ir.Value]:
    """Transpose a square tile by swapping off-diagonal submatrices of size 1, 2 and so on."""
    for size in (1 << i for i in range(TRANSPOSE_SIZE.bit_length() - 1)):
        upper = [c if not c & size else TRANSPOSE_SIZE + c - size for c in range(TRANSPOSE_SIZE)]
        lower = [c + size if not c & size else TRANSPOSE_SIZE + c for c in range(TRANSPOSE_SIZE)]
        rows = [
            call_site.shuffle(rows[r & ~size], rows[r | size], lower if r & size else upper)
            for r in range(TRANSPOSE_SIZE)
        ]
    return rows


class _TileEmitter:
    """Emits IR to copy `count` columns between a block and one array row per lane.

    In the block, the tile starts at (row, column) of `view`. In `array`, each lane's values start
    `column` after its entry of `flat_indices`.
    """

    def __init__(
        self,
        call_site: CallSite,
        view: ir.Value,
        row: ir.Value,
        column: ir.Value,
        count: ir.Value,
        array: ir.Value,
        flat_indices: ir.Value,
    ):
        builder = call_site.builder
        self.call_site = call_site
        self.dtype = call_site.argument_types[4].dtype
        self.count = call_site.cast_to_integer(3, count)
        # `column` may exceed the row length, so it is added after the bounds check.
        row_index = call_site.cast_to_integer(1, row)
        first_pointer = call_site.get_vector_address(view, [row_index, INT64(0)])
        first_pointer = builder.gep(
            builder.bitcast(first_pointer, DOUBLE_VECTOR.as_pointer()),
            [call_site.cast_to_integer(2, column)],
        )
        self.vector_pointers = [
            builder.gep(first_pointer, [INT64(c)]) for c in range(TRANSPOSE_SIZE)
        ]
        data = call_site.context.make_array(call_site.argument_types[4])(
            call_site.context, builder, array
        ).data
        self.row_type = ir.VectorType(data.type.pointee, TRANSPOSE_SIZE)
        flat_indices = call_site.convert_to_indices(flat_indices)
        data = builder.gep(data, [call_site.cast_to_integer(2, column)])
        row_pointers = (
            builder.gep(data, [builder.extract_element(flat_indices, INT32(i))])
            for i in range(LANE_COUNT)
        )
        self.row_pointers = [
            builder.bitcast(pointer, self.row_type.as_pointer()) for pointer in row_pointers
        ]
        counts = call_site.shuffle(
            call_site.splat(self.count), call_site.splat(self.count), [0] * TRANSPOSE_SIZE
        )
        self.mask = builder.icmp_signed("<", counts.type(list(range(TRANSPOSE_SIZE))), counts)
        self.intrinsic_suffix = f"v{TRANSPOSE_SIZE}{data.type.pointee.intrinsic_name}.p0"
        self.is_float = self.dtype == types.float64

    def has_column(self, column: int) -> ir.Value:
        return self.call_site.builder.icmp_signed("<", INT64(column), self.count)

    def emit_copy(self, emit: Callable[[], None]) -> ir.Value:
        """Emit the copy once for a full tile, and once with masks, which are slow on AVX2."""
        mask, count = self.mask, self.count
        with self.call_site.builder.if_else(self.has_column(TRANSPOSE_SIZE - 1)) as (full, partial):
            with full:
                self.mask, self.count = mask.type([1] * TRANSPOSE_SIZE), INT64(TRANSPOSE_SIZE)
                emit()
            with partial:
                self.mask, self.count = mask, count
                emit()
        return self.call_site.context.get_dummy_value()

    def load_row(self, row_pointer: ir.Value) -> ir.Value:
        arguments = row_pointer, INT32(1), self.mask, self.row_type(None)
        values = self.call_site.call_intrinsic(
            f"masked.load.{self.intrinsic_suffix}", self.row_type, *arguments
        )
        if self.is_float:
            return values
        builder, float_type = self.call_site.builder, ir.VectorType(DOUBLE, TRANSPOSE_SIZE)
        if self.dtype == types.float32:
            return builder.fpext(values, float_type)
        if self.dtype != types.int64:
            return (builder.sitofp if self.dtype.signed else builder.uitofp)(values, float_type)
        # AVX2 converts only 32-bit integers, so convert the halves.
        half_type = ir.VectorType(INT32, TRANSPOSE_SIZE)
        high = builder.trunc(builder.lshr(values, values.type([32] * TRANSPOSE_SIZE)), half_type)
        low = builder.uitofp(builder.trunc(values, half_type), float_type)
        high = builder.fmul(
            builder.sitofp(high, float_type), float_type([2.0**32] * TRANSPOSE_SIZE)
        )
        return builder.fadd(high, low)

    def store_row(self, row_pointer: ir.Value, values: ir.Value) -> None:
        """Store floats, or integers that are below 2^31."""
        builder = self.call_site.builder
        if not self.is_float:
            values = builder.fptosi(values, ir.VectorType(INT32, TRANSPOSE_SIZE))
            resize = builder.sext if self.dtype.bitwidth > 32 else builder.trunc
            values = resize(values, self.row_type)
        name = f"masked.store.{self.intrinsic_suffix}"
        self.call_site.call_intrinsic(name, ir.VoidType(), values, row_pointer, INT32(1), self.mask)

    def load_transposed(self) -> list[ir.Value]:
        """Load the block's vectors, and return them transposed, as one row per lane."""
        call_site = self.call_site
        pointers = [
            call_site.builder.select(self.has_column(c), p, self.vector_pointers[0])
            for c, p in enumerate(self.vector_pointers)
        ]
        columns = [call_site.builder.load(pointer, align=8) for pointer in pointers]
        submatrices = (
            [
                call_site.shuffle(column, column, list(range(first, first + TRANSPOSE_SIZE)))
                for column in columns
            ]
            for first in range(0, LANE_COUNT, TRANSPOSE_SIZE)
        )
        return [row for submatrix in submatrices for row in _emit_transpose(call_site, submatrix)]


def _emit_read(tile: _TileEmitter) -> None:
    call_site, builder = tile.call_site, tile.call_site.builder
    rows = [tile.load_row(row_pointer) for row_pointer in tile.row_pointers]
    low, high = (
        _emit_transpose(call_site, rows[first : first + TRANSPOSE_SIZE])
        for first in (0, TRANSPOSE_SIZE)
    )
    for c, pointer in enumerate(tile.vector_pointers):
        with builder.if_then(tile.has_column(c)):
            builder.store(call_site.shuffle(low[c], high[c], [*range(LANE_COUNT)]), pointer, 8)


@primitive(lambda view, row, column, count, array, flat_indices: types.none)
def read_rows(call_site: CallSite, *arguments: ir.Value) -> ir.Value:
    """Set view[row, column + c] = array.flat[flat_indices + column + c] in each lane.

    `flat_indices` is a vector, and c ranges up to min(count, TRANSPOSE_SIZE).
    """
    tile = _TileEmitter(call_site, *arguments)
    return tile.emit_copy(lambda: _emit_read(tile))


@primitive(lambda view, row, column, count, array, flat_indices: types.none)
def _read_padded_rows(call_site: CallSite, *arguments: ir.Value) -> ir.Value:
    """Run `read_rows` on an array that has `TRANSPOSE_SIZE` entries from every flat index on."""
    tile = _TileEmitter(call_site, *arguments)
    tile.mask = tile.mask.type([1] * TRANSPOSE_SIZE)
    _emit_read(tile)
    return call_site.context.get_dummy_value()


@primitive(lambda view, row, column, count, array, flat_indices: types.none)
def write_rows(call_site: CallSite, *arguments: ir.Value) -> ir.Value:
    """Copy in the opposite direction to `read_rows`."""
    tile = _TileEmitter(call_site, *arguments)

    def emit_write() -> None:
        for row_pointer, values in zip(tile.row_pointers, tile.load_transposed(), strict=True):
            tile.store_row(row_pointer, values)

    return tile.emit_copy(emit_write)


@primitive(lambda view, row, column, count, array, flat_indices: types.none)
def add_rows(call_site: CallSite, *arguments: ir.Value) -> ir.Value:
    """Add to `array` where `write_rows` would assign. Lanes may have equal `flat_indices`."""
    tile = _TileEmitter(call_site, *arguments)

    def emit_addition() -> None:
        for row_pointer, values in zip(tile.row_pointers, tile.load_transposed(), strict=True):
            tile.store_row(row_pointer, call_site.builder.fadd(tile.load_row(row_pointer), values))

    return tile.emit_copy(emit_addition)


@inline_kernel
def look_up_rows(table: Floats, row_indices: Vector, out: VectorView, t: int) -> None:
    """Set out[t, k] = table[row_indices, k], with a separate row index in each lane."""
    n_rows, n_columns = table.shape
    if table.size > MAX_LINEAR_SCAN_SIZE:
        for k in range(0, n_columns, TRANSPOSE_SIZE):
            read_rows(out, t, k, n_columns - k, table, row_indices * n_columns)
        return
    for k in range(n_columns):
        value = to_vector(0.0)
        for candidate in range(n_rows):
            value = where(row_indices == candidate, table[candidate, k], value)
        out[t, k] = value


def count_padded_columns(n_columns: int) -> int:
    return -(-n_columns // TRANSPOSE_SIZE) * TRANSPOSE_SIZE


def pad_rows(table: Floats) -> Floats:
    """Return a copy of `table` for `look_up_padded_rows`."""
    padded = allocate_aligned((len(table), count_padded_columns(table.shape[1])))
    padded[:, : table.shape[1]], padded[:, table.shape[1] :] = table, 0
    return padded


@inline_kernel
def look_up_padded_rows(
    table: Floats, row_indices: Vector, n_columns: int, out: VectorView, t: int
) -> None:
    """Run `look_up_rows` on the first `n_columns` of a table from `pad_rows`."""
    flat_indices = row_indices * table.shape[1]
    for k in range(0, n_columns, TRANSPOSE_SIZE):
        _read_padded_rows(out, t, k, n_columns - k, table, flat_indices)
