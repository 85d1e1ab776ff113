"""Encoding of symbols as the integer codes 0, 1, ... that the kernels read."""

from collections.abc import Callable
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from kakure.core import validation
from kakure.core.errors import InputError, ObservationError, format_value, format_values
from kakure.core.threads import map_parallel
from kakure.core.types import Array, Integers, Name
from kakure.data.sequences import to_kernel_array
from kakure.data.values import decode_column, get_symbols, has_mask, is_missing
from kakure.emissions.numeric import (
    MIN_COMPACT_DTYPE_SIZE,
    get_compact_dtype,
    is_within_bounds,
    require_columns,
)
from kakure.kernels.text import hashing

_UNKNOWN_CODE = -1
_CHUNK_SIZE = 2**18
_MIXED_NESTING_REASON = "it mixes single symbols with lists."
_MIN_FACTORIZATION_LENGTH = (
    1000  # Longer columns are factorized before their symbols are looked up.
)


class Alphabet:
    """A mapping from symbols to codes. The code of a missing value is `len(symbols)`."""

    def __init__(self, symbols: tuple[Name, ...]) -> None:
        self.symbols, self.missing_code = symbols, len(symbols)
        self.is_range = symbols == tuple(range(len(symbols)))

    @cached_property
    def code_by_symbol(self) -> dict[object, int]:
        return {symbol: code for code, symbol in enumerate([*self.symbols, None])}

    @cached_property
    def characters(self) -> frozenset[str]:
        """The symbols if each is one character, otherwise the empty set."""
        texts = frozenset(s for s in self.symbols if isinstance(s, str) and len(s) == 1)
        return texts if len(texts) == len(self.symbols) else frozenset()

    def encode(
        self, values: Array, encode_unknown: Callable[[object], int] = lambda _: _UNKNOWN_CODE
    ) -> Array:
        """Return the codes of (steps, 1) `values`.

        `encode_unknown` gives the code of a value that is not a symbol. The default is an error.
        """
        require_columns(values, 1)
        uses_compact_dtype = len(values) >= MIN_COMPACT_DTYPE_SIZE
        if self.is_range and values.dtype.kind in "iu" and type(values) is np.ndarray:
            codes = to_kernel_array(values, get_compact_dtype(values) or np.int64)
            if not values.dtype.metadata and is_within_bounds(codes, 0.0, self.missing_code - 1.0):
                return codes
        items, index = _split_items_and_index(np.asarray(values)[:, 0])
        table = self._look_up_codes(items, encode_unknown)
        codes = table.astype(
            np.int8 if uses_compact_dtype and table.max() < 127 > self.missing_code else np.int64
        )
        codes = _take_in_chunks(codes, index)[:, None]
        if has_mask(values):
            codes[np.ma.getmaskarray(values)] = self.missing_code
        if table.min() == _UNKNOWN_CODE and codes.min() == _UNKNOWN_CODE:
            raise self._build_unknown_error(values, codes[:, 0])
        return to_kernel_array(codes, codes.dtype)

    def _build_unknown_error(self, values: Array, codes: Array) -> ObservationError:
        step = int(codes.argmin())
        value = decode_column(values[step])[0]
        symbol_list = (
            f"0 to {self.missing_code - 1}" if self.is_range else format_values(self.symbols)
        )
        error = ObservationError(
            f"{format_value(value)} is not one of the model's symbols ({symbol_list}).", step
        )
        normalized_text = str(value).strip().casefold()
        close_match = next((s for s in self.symbols if str(s).casefold() == normalized_text), None)
        n_unknown, n_present = np.sum(codes == _UNKNOWN_CODE), np.sum(codes != self.missing_code)
        # Treating a misspelling, or most of the data, as missing would hide the error.
        if close_match is not None:
            error.reason += f" Did you mean {format_value(close_match)}?"
        elif 2 * n_unknown > n_present > 1:
            error.reason += f" {n_unknown:,} of the {n_present:,} values are unknown."
        else:
            error.hint = 'To treat such values as missing, set unseen to "missing".'
        return error

    def _look_up_known_codes(self, items: list[Any]) -> Integers:
        try:
            return np.fromiter(
                map(self.code_by_symbol.get, items, repeat(_UNKNOWN_CODE)), np.int64, len(items)
            )
        except TypeError:
            raise InputError(_MIXED_NESTING_REASON, argument="x") from None

    def _look_up_codes(self, items: list[Any], encode_unknown: Callable[[object], int]) -> Integers:
        codes = self._look_up_known_codes(items)
        unknown_indices = (codes == _UNKNOWN_CODE).nonzero()[0]
        if len(unknown_indices):
            codes[unknown_indices] = [
                self.missing_code
                if type(item) is not str and is_missing(item)
                else encode_unknown(item)
                for item in map(items.__getitem__, unknown_indices.tolist())
            ]
        return codes


def _take_in_chunks(table: Array, index: Array | slice) -> Array:
    """Return table[index], in chunks because NumPy first copies an index to 64-bit integers."""
    if isinstance(index, slice) or len(index) <= _CHUNK_SIZE:
        return np.asarray(table[index])
    result = np.empty(len(index), table.dtype)
    chunks = [slice(start, start + _CHUNK_SIZE) for start in range(0, len(index), _CHUNK_SIZE)]
    map_parallel(lambda chunk: table.take(index[chunk], out=result[chunk], mode="clip"), chunks)
    return result


def find_distinct_symbols(values: Array) -> tuple[Name, ...]:
    """Return the distinct symbols in a (steps, 1) array, without missing values."""
    require_columns(values, 1)
    items, index = _split_items_and_index(
        np.asarray(values)[~np.ma.getmaskarray(values)] if has_mask(values) else values[:, 0]
    )
    if not isinstance(index, slice):
        is_used = np.zeros(len(items), bool)
        is_used[index] = True
        items = [items[i] for i in is_used.nonzero()[0]]
    try:
        symbols = [item for item in set(items) if isinstance(item, str) or not is_missing(item)]
    except TypeError:
        raise InputError(_MIXED_NESTING_REASON, argument="x") from None
    if not symbols:
        raise InputError("every value is missing.", argument="x")
    return validation.normalize_names("x", symbols)


def _split_items_and_index(column: Array) -> tuple[list[Any], Array | slice]:
    """Return Python `items` and an `index` such that items[index] is `column`, without sorting."""
    if symbols := get_symbols(column):
        return symbols, column
    keys = column.view(np.uint32) if column.dtype == "U1" else column
    if len(keys) > _MIN_FACTORIZATION_LENGTH and keys.dtype.kind in "iu" and keys.min() >= 0:
        n_codes = int(keys.max()) + 1
        if n_codes < min(len(keys), 0xD800):  # Code points from 0xD800 are surrogates.
            return np.arange(n_codes, dtype=keys.dtype).view(column.dtype).tolist(), keys
    if len(column) > _MIN_FACTORIZATION_LENGTH and column.dtype.kind == "U":
        rows = to_kernel_array(column, column.dtype).view(np.uint32).reshape(len(column), -1)
        table = np.zeros(2 << len(rows).bit_length(), np.int64)
        first_indices, indices = np.empty((2, len(rows)), np.int64)
        n_distinct = hashing.factorize_rows(rows, table, first_indices, indices)
        return column[first_indices[:n_distinct]].tolist(), indices
    return column.tolist(), slice(None)
