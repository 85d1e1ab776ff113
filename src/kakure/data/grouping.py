"""Assign the rows of a frame to sequences, by one or more key columns."""

from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kakure.core.errors import InputError, format_value, format_values
from kakure.core.types import Array
from kakure.data.values import factorize_column

_KEY_SEPARATOR = " & "


def join_column_names(argument: str, value: object) -> str | None:
    """Return the single name that a model stores for the columns, such as "ID & day"."""
    names = value if isinstance(value, list | tuple) else [value]
    if len(names) == 1:
        return None if names[0] is None else str(names[0])
    if argument != "by" or not names:
        raise InputError(f"expected one column, got {format_value(value)}.", argument=argument)
    if len(set(texts := list(map(str, names)))) < len(texts):
        raise InputError(f"{format_values(texts)} names a column twice.", argument="by")
    for name in texts:
        if _KEY_SEPARATOR in name:
            raise InputError(
                f"{format_value(_KEY_SEPARATOR)} joins several names, so rename "
                f"{format_value(name)}.",
                argument="by",
            )
    return _KEY_SEPARATOR.join(texts)


def split_column_names(by: str) -> list[str]:
    """Invert `join_column_names`."""
    return by.split(_KEY_SEPARATOR)


class KeyRuns(NamedTuple):
    """A run-length encoded key column: run i begins at start_rows[i], with key keys[codes[i]]."""

    start_rows: NDArray[np.intp]
    keys: list[Any]
    codes: NDArray[np.intp]

    @classmethod
    def from_items(cls, items: list[Any]) -> Self:
        """Encode a short list of keys, for which NumPy's cost per call would dominate."""
        code_by_key: dict[Any, int] = {}
        start_rows, codes = [0], []
        for key, run in groupby(items):
            codes.append(code_by_key.setdefault(key, len(code_by_key)))
            start_rows.append(start_rows[-1] + len(list(run)))
        return cls(np.array(start_rows[:-1], np.intp), list(code_by_key), np.array(codes, np.intp))


def find_run_starts(values: Array) -> NDArray[np.intp]:
    """Return the index at which each run of equal values begins."""
    return np.flatnonzero(np.concatenate([[True], np.asarray(values[1:] != values[:-1])]))


def combine_keys(columns: list[KeyRuns]) -> KeyRuns:
    """Return the runs of the composite key, whose values are tuples with one item per column."""
    start_rows = np.unique(np.concatenate([column.start_rows for column in columns]))
    codes = [c.codes[c.start_rows.searchsorted(start_rows, "right") - 1] for c in columns]
    combined_codes = codes[0]
    for column, column_codes in zip(columns[1:], codes[1:], strict=True):
        combined_codes = factorize_column(combined_codes * len(column.keys) + column_codes)[1]
    first_runs = np.unique(combined_codes, return_index=True)[1]
    values = [
        [c.keys[i] for i in column_codes[first_runs]]
        for c, column_codes in zip(columns, codes, strict=True)
    ]
    return KeyRuns(start_rows, list(zip(*values, strict=True)), combined_codes)
