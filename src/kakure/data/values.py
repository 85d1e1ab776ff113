"""Missing values, dictionary encoding and factorization of a column of any dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kakure.core.types import Array


def has_mask(values: Array) -> bool:
    return type(values) is not np.ndarray and bool(np.ma.is_masked(values))


def is_missing(item: object) -> bool:
    if type(item) in (str, int):
        return False
    if type(item).__name__ in ("NAType", "NaTType"):  # From pandas. They are not comparable.
        return True
    return item is None or (isinstance(item, float | np.floating) and bool(np.isnan(item)))


def attach_symbols(codes: Array, symbols: Sequence[object]) -> Array:
    """Return a dictionary-encoded view of symbols[codes], which needs no object per step."""
    return codes.view(np.dtype(codes.dtype.str, metadata={"symbols": list(symbols)}))


def get_symbols(values: Array) -> list[Any] | None:
    """Return the dictionary that `attach_symbols` stored, or None."""
    metadata = values.dtype.metadata
    return metadata.get("symbols") if metadata else None


def decode_column(values: Array) -> Array:
    """Return the values as Python objects."""
    if symbols := get_symbols(values):
        return np.asarray(np.fromiter(symbols, object, len(symbols))[values])
    # As objects, times in nanoseconds would become integers.
    return values.astype("M8[us]" if values.dtype.kind == "M" else values.dtype).astype(object)


def concatenate_arrays(arrays: Sequence[Array]) -> Array:
    """Concatenate along the first axis, keeping masks, symbols, and numbers that are among text."""
    if symbols := get_symbols(arrays[0]) or get_symbols(arrays[-1]):
        if all(get_symbols(array) == symbols for array in arrays):
            return attach_symbols(np.concatenate(arrays), symbols)
        arrays = list(map(decode_column, arrays))
    if len({array.dtype.kind in "US" for array in arrays}) > 1:
        arrays = [array.astype(object) for array in arrays]
    is_masked = np.ma.MaskedArray in map(type, arrays)
    return np.ma.concatenate(arrays) if is_masked else np.concatenate(arrays)


def factorize_column(column: Array) -> tuple[list[Any], NDArray[np.intp]]:
    """Return the distinct values in order of appearance, and each step's index into them."""
    if column.dtype.kind in "biuf" and not has_mask(column):
        first_indices, codes = rank_unique_values(column)
        order = first_indices.argsort()
        return decode_column(column[first_indices[order]]).tolist(), order.argsort()[codes]
    items = (decode_column(column) if get_symbols(column) else column).tolist()
    index_by_item = {item: i for i, item in enumerate(dict.fromkeys(items))}
    return list(index_by_item), np.fromiter(
        map(index_by_item.__getitem__, items), np.intp, len(items)
    )


def rank_unique_values(column: Array) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the first index of each distinct number in ascending order, and each step's rank."""
    n = len(column)
    if column.dtype.kind not in "iu" or n < 1000 or column.min() < 0 or column.max() >= n:
        return np.unique(column, return_index=True, return_inverse=True)[1:]
    first_indices = np.full(int(column.max()) + 1, n)  # Small integers need no sort.
    np.minimum.at(first_indices, column, np.arange(n))
    return first_indices[first_indices < n], (np.cumsum(first_indices < n) - 1)[column]
