"""Read sequences from a frame: pandas, Polars, Arrow, a dict of columns or a record array."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy import narwhals
lazy import pandas as pd
lazy import pyarrow as pa
lazy from pyarrow.compute import run_end_decode

from kakure.core.errors import InputError, Location, RowError, format_value, format_values
from kakure.core.types import Array
from kakure.data.grouping import KeyRuns, combine_keys, find_run_starts, split_column_names
from kakure.data.parsing.cells import CellError
from kakure.data.parsing.identifiers import find_identifiers, select_sample_rows
from kakure.data.parsing.times import TimeParser, normalize_numeric_times
from kakure.data.sequences import ColumnSchema, MixedTypeTable, Sequences, as_array, compute_offsets
from kakure.data.time_order import get_missing_time_mask
from kakure.data.values import (
    attach_symbols,
    decode_column,
    factorize_column,
    get_symbols,
    is_missing,
)

_MIN_ROWS_TO_ENCODE = 5000
_MAX_ROWS_TO_LIST = 1000  # Up to here, a list of keys is faster than a library's operations.
_MIN_ROWS_TO_REJECT_IDENTIFIERS = 10
_DUPLICATE_NAME_REASON = "two columns have the same name."
_COLUMN_CHOICE_HINT = "Choose the columns to model with columns=."
_TIME_FORMAT_HINT = "The column must hold numbers, or dates written as 2001-12-31 23:59."


def _encode_with_missing(codes: Array, symbols: Sequence[object]) -> Array:
    """Return a dictionary-encoded column in which the code -1 is a missing value."""
    return attach_symbols(np.where(codes < 0, len(symbols), codes), [*symbols, None])


def _get_direct_library(native: object) -> str | None:
    """Return "pandas" or "polars" for their eager frames, which can be read without Narwhals."""
    library = type(native).__module__.partition(".")[0]
    is_direct = type(native).__name__ == "DataFrame" and library in ("pandas", "polars")
    return library if is_direct else None


def _wrap_frame(native: Any) -> narwhals.DataFrame[Any]:
    """Return an eager Narwhals frame."""
    if type(native).__name__ == "RecordBatch":
        native = pa.table(native)
    try:
        frame = narwhals.from_native(native)
    except narwhals.exceptions.DuplicateError:
        raise InputError(_DUPLICATE_NAME_REASON, argument="x") from None
    except TypeError:
        raise InputError(
            f"a {type(native).__name__} is not a supported frame.", argument="x"
        ) from None
    return frame.collect() if isinstance(frame, narwhals.LazyFrame) else frame


def _get_arrow_array(series: narwhals.Series[Any]) -> pa.ChunkedArray | None:
    """Return the Arrow data of an Arrow column, or of a pandas column with an `ArrowDtype`."""
    native = series.to_native()
    if series.implementation.is_pyarrow():
        return native
    return native.array.__arrow_array__() if hasattr(native.dtype, "pyarrow_dtype") else None


def _decode_arrow(array: pa.ChunkedArray) -> pa.ChunkedArray:
    """Undo the encodings that Arrow's kernels reject, or whose nulls NumPy reads as values."""
    if pa.types.is_run_end_encoded(array.type):
        array = run_end_decode(array)
    value_type = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
    plain_type = pa.large_string() if pa.types.is_string_view(value_type) else value_type
    if pa.types.is_dictionary(array.type):
        array = array.cast(pa.dictionary(array.type.index_type, plain_type))
    return array.cast(plain_type)


class FrameAdapter:
    """Access to the columns of a frame by name, for every supported library."""

    def __init__(self, native: Any) -> None:
        self.native = native
        self._is_library_frame = not isinstance(native, Mapping | np.ndarray)
        self._direct_library = _get_direct_library(native)
        self._native_columns: dict[str, Any] = {}
        self._frame_lengths: list[int] | None = None  # Row counts of the concatenated frames.
        self._times: dict[str, Array] = {}
        if self._direct_library:
            names = native.columns.tolist() if self._direct_library == "pandas" else native.columns
            if len(set(names)) < len(names):
                raise InputError(_DUPLICATE_NAME_REASON, argument="x")
        elif self._is_library_frame:
            names = self._frame.columns
        else:
            names = native if isinstance(native, Mapping) else native.dtype.names or ()
        self._keys = {str(name): name for name in names}
        self.column_names = list(self._keys)

    @classmethod
    def from_frame(cls, x: object) -> FrameAdapter | None:
        """Return an adapter for `x`, or None if `x` is not a frame."""
        if isinstance(x, np.ndarray):
            return cls(x) if x.dtype.names else None
        is_frame = isinstance(x, Mapping) or hasattr(type(x), "columns")
        return cls(x) if is_frame else None

    @classmethod
    def from_frames(cls, frames: Sequence[object], lengths: ArrayLike | None) -> FrameAdapter:
        """Concatenate `frames`, matching columns by name. No sequence spans two frames."""
        adapters = [adapter for adapter in map(cls.from_frame, frames) if adapter]
        if len(adapters) < len(frames) or lengths is not None:
            raise InputError(
                "a list of frames must hold nothing else, and takes no lengths=.", argument="x"
            )
        columns: dict[str, Array] = {}
        for name in adapters[0].column_names:
            parts = []
            for i, adapter in enumerate(adapters):
                try:
                    parts.append(adapter.get_column("x", name))
                except InputError as error:
                    raise error.with_location(Location(position=i, position_unit="frame")) from None
            parts = [decode_column(part) if get_symbols(part) else part for part in parts]
            is_mixed = len({part.dtype.kind in "biuf" for part in parts}) > 1
            columns[name] = np.concatenate(parts, dtype=object if is_mixed else None)
        combined = cls(columns)
        combined._frame_lengths = list(map(len, parts)) if columns else []
        return combined

    @cached_property
    def _frame(self) -> Any:
        """The Narwhals frame. It is lazy because wrapping takes longer than a short query."""
        return _wrap_frame(self.native)

    def _get_native_column(self, name: object) -> Any:
        """Return a column of a pandas or Polars frame as that library's series, or else None."""
        name = str(name)
        if not self._direct_library or name not in self._keys:
            return None
        if name not in self._native_columns:
            key, is_pandas = self._keys[name], self._direct_library == "pandas"
            self._native_columns[name] = (
                self.native[key] if is_pandas else self.native.get_column(key)
            )
        return self._native_columns[name]

    def _get_plain_column(self, name: object) -> Array | None:
        """Return a column of numbers or times that needs no conversion by Narwhals, or None."""
        if (series := self._get_native_column(name)) is None:
            return None
        dtype = series.dtype
        if self._direct_library == "pandas":
            is_plain = isinstance(dtype, np.dtype) and dtype.kind in "biufmM"
            return np.asarray(series.values) if is_plain else None
        is_plain = dtype.is_float() or dtype.is_integer() or dtype.is_temporal()
        return np.asarray(series.to_numpy()) if is_plain else None

    def _get_index_level(self, name: object) -> pd.Index | None:
        """Return the pandas index level called `name`, or None if it is absent or also a column."""
        if str(name) in self._keys:
            return None
        levels = getattr(getattr(self.native, "index", None), "names", ())
        return self.native.index.get_level_values(name) if name in levels else None

    def _get_series(self, name: object) -> narwhals.Series[Any]:
        """Return a column of a library's frame, in a type that Narwhals handles."""
        series: narwhals.Series[Any] = self._frame.get_column(self._keys[str(name)])
        if (array := _get_arrow_array(series)) is not None:
            series = narwhals.from_native(_decode_arrow(array), series_only=True)
        return series

    def get_feature(self, argument: str, name: object) -> Array:
        """Return a column as `get_column` does, but dictionary-encoded if it is categorical."""
        if (values := self._get_plain_column(name)) is not None:
            return values
        if not self._is_column(name):
            return self.get_column(argument, name)
        series = self._frame.get_column(self._keys[str(name)])
        if getattr(getattr(native := series.to_native(), "dtype", None), "name", "") == "category":
            return _encode_with_missing(native.cat.codes.to_numpy(), native.cat.categories.tolist())
        if hasattr(getattr(_get_arrow_array(series), "type", None), "index_type"):
            encoded = self._get_series(name).to_native().combine_chunks().dictionary_encode()
            codes = encoded.indices.fill_null(-1).to_numpy()
            return _encode_with_missing(codes, encoded.dictionary.to_pylist())
        return self.get_column(argument, name)

    def _get_observation_column(self, name: str) -> Array:
        """Return `get_feature`, with long text columns encoded to avoid a string per row."""
        if (values := self._get_plain_column(name)) is not None:
            return values
        if not self._is_column(name) or len(self._frame) < _MIN_ROWS_TO_ENCODE:
            return self.get_feature("x", name)
        series = self._get_series(name)
        if series.implementation.is_pandas():
            if series.dtype != narwhals.String or series.to_native().dtype == object:
                return self.get_feature("x", name)
            codes, symbols = series.to_native().factorize()
            return _encode_with_missing(codes, symbols.tolist())
        if series.dtype not in (narwhals.String, narwhals.Categorical, narwhals.Enum):
            return self.get_feature("x", name)
        words = (series := series.cast(narwhals.String)).drop_nulls().unique().to_list()
        codes = series.replace_strict(words, list(range(len(words))), return_dtype=narwhals.Int64)
        return _encode_with_missing(codes.fill_null(-1).to_numpy(), words)

    def _get_native_key(self, argument: str, name: object) -> object:
        """Return the frame's own key for the column `name`, which need not be a string."""
        if str(name) not in self._keys:
            close_matches = get_close_matches(str(name), self.column_names, 1)
            hint = (
                f"Did you mean {format_value(close_matches[0])}?"
                if close_matches
                else f"It has {format_values(self.column_names)}."
            )
            raise InputError(
                f"the frame has no column {format_value(name)}.", argument=argument, hint=hint
            )
        return self._keys[str(name)]

    def get_column(self, argument: str, name: object) -> Array:
        """Return the (rows,) column or index level `name`. An error reports `argument`."""
        if (values := self._get_plain_column(name)) is not None:
            return values
        if (level := self._get_index_level(name)) is not None:
            return np.asarray(level)
        key = self._get_native_key(argument, name)
        if self._is_library_frame:
            return np.asarray(self._get_series(name).to_numpy())
        values = as_array(self.native[key])
        if values.ndim != 1:
            raise InputError(
                f"column {format_value(name)} has shape {values.shape}, not (rows,).", argument="x"
            )
        return values

    def _find_key_runs(self, name: str) -> KeyRuns:
        """Return the run-length encoding of a key column."""
        if (column := self._get_native_column(name)) is not None and len(
            column
        ) <= _MAX_ROWS_TO_LIST:
            items = column.to_list()
            if set(map(type, items)) <= {str, int}:  # Libraries differ on the other types.
                return KeyRuns.from_items(items)
        series = self._get_series(name) if self._is_column(name) else None
        native: pd.Series = self._get_index_level(name) if series is None else series.to_native()
        if hasattr(native, "factorize"):  # From pandas.
            codes, names = native.factorize(use_na_sentinel=False)
            return KeyRuns(start_rows := find_run_starts(codes), names.tolist(), codes[start_rows])
        if series is None or series.dtype.is_numeric():
            values = self.get_column("by", name)
            return KeyRuns(
                start_rows := find_run_starts(values), *factorize_column(values[start_rows])
            )
        # Creating a Python string for every row would take longer than a fit.
        is_run_start = (series != series.shift(1)).fill_null(True) | series.is_null()
        values = np.asarray(series.filter(is_run_start).to_numpy())
        return KeyRuns(np.flatnonzero(is_run_start.to_numpy()), *factorize_column(values))

    def _is_column(self, name: object) -> bool:
        """Return whether `name` is a column of a library's frame, and not only an index level."""
        return self._is_library_frame and str(name) in self._keys

    def get_key_columns(self, by: str | None) -> list[str]:
        """Return the columns that a name from `join_column_names` refers to."""
        if by is None:
            return []
        return (
            [by]
            if by in self._keys or self._get_index_level(by) is not None
            else split_column_names(by)
        )

    def with_columns(self, columns: Mapping[str, Array]) -> Any:
        """Return a frame of the same type and index with `columns` added, which may be encoded."""
        if not self._is_library_frame:
            existing = {name: self.native[key] for name, key in self._keys.items()}
            return existing | {
                name: as_array(symbols)[values] if (symbols := get_symbols(values)) else values
                for name, values in columns.items()
            }

        def build_series(name: str, values: Array) -> narwhals.Series[Any]:
            backend, symbols = self._frame.implementation, get_symbols(values)
            series = narwhals.new_series(name, symbols or values, backend=backend)
            return narwhals.maybe_reset_index(series[values]) if symbols else series

        return self._frame.with_columns(
            *map(build_series, columns, columns.values(), strict=True)
        ).to_native()

    def to_sequences(
        self, columns: Sequence[str], by: str | None, time: str | None, lengths: ArrayLike | None
    ) -> Sequences:
        """Return one sequence per group, in order of appearance. `time` is only recorded."""
        arrays = list(map(self._get_observation_column, columns))
        if not arrays:
            raise InputError("there are no observations.", argument="x")
        n_rows = self._count_rows([*columns, *self.get_key_columns(by), time])
        names, rows = None, None
        if by is not None:
            if lengths is not None:
                raise InputError("give either lengths= or by=, not both.", argument="lengths")
            names, lengths, rows = self.group_rows(by, n_rows)
        offsets = compute_offsets(self._frame_lengths if lengths is None else lengths, n_rows)
        values: Any = MixedTypeTable(arrays if rows is None else [array[rows] for array in arrays])
        return Sequences(
            values,
            offsets,
            schema=ColumnSchema(tuple(columns), by, time, sequence_names=names, row_indices=rows),
        )

    def group_rows(self, by: str, n_rows: int) -> tuple[list[Any], Array, Array | None]:
        """Return the sequences' names and lengths, and each step's row, or None if in order."""
        keys = list(map(self._validate_key_runs, self.get_key_columns(by)))
        if self._frame_lengths:
            frame_indices = np.arange(len(self._frame_lengths))
            start_rows = compute_offsets(self._frame_lengths, n_rows)[:-1]
            keys.insert(0, KeyRuns(start_rows, frame_indices.tolist(), frame_indices))
        start_rows, names, group_of_run = combine_keys(keys) if keys[1:] else keys[0]
        sizes = np.concatenate([start_rows[1:], [n_rows]]) - start_rows
        if len(names) == len(start_rows):
            return names, sizes, None
        groups = group_of_run.astype(np.min_scalar_type(len(names))).repeat(sizes)
        return names, np.bincount(groups), groups.argsort(kind="stable")

    def _validate_key_runs(self, column: str) -> KeyRuns:
        """Return the runs of a key column, or raise if a key is missing."""
        start_rows, names, groups = self._find_key_runs(column)
        for group, name in enumerate(() if set(map(type, names)) <= {str, int} else names):
            if is_missing(name):
                row = int(start_rows[(groups == group).argmax()])
                reason = f"{format_value(column)} is missing, so the row is in no sequence."
                raise RowError(reason, row, argument="by", location=Location(row=row))
        return KeyRuns(start_rows, names, groups)

    def get_times(self, time: str) -> Array:
        """Return a column as int64, float64, timedelta64 or datetime64, in UTC if it is zoned."""
        if time not in self._times:
            try:
                self._times[time] = self._parse_times(time)
            except CellError as error:
                raise RowError(
                    f"in column {format_value(time)}, {error.reason}",
                    error.index,
                    argument="time",
                    location=Location(row=error.index),
                    hint=error.hint,
                ) from None
        return self._times[time]

    def _parse_times(self, name: str) -> Array:
        values = self._get_time_column(name)
        if values.dtype.kind in "OUST" or get_symbols(values):
            items = decode_column(values).tolist()
            missing_mask = np.fromiter(map(is_missing, items), bool, len(items))
        else:
            items, missing_mask = None, get_missing_time_mask(values)
        if missing_mask.any():
            row = int(missing_mask.argmax())
            reason = f"{format_value(name)} is missing."
            raise RowError(reason, row, argument="time", location=Location(row=row))
        if not items:
            values = np.asarray(values)
            return normalize_numeric_times(values) if values.dtype.kind in "biuf" else values
        if all(isinstance(item, timedelta | np.timedelta64) for item in items):
            return np.array(items, "timedelta64[ns]")
        return TimeParser(hint=_TIME_FORMAT_HINT).parse_cells(list(map(str, items)))

    def _get_time_column(self, name: str) -> Array:
        """Return `get_column`, with zoned times and periods as datetime64 instead of objects."""
        if (values := self._get_plain_column(name)) is not None:
            return values
        series = self._get_series(name) if self._is_column(name) else None
        native: pd.Series = self._get_index_level(name) if series is None else series.to_native()
        dates = getattr(native, "array", None)  # From pandas.
        if hasattr(dates, "to_timestamp"):
            return np.asarray(native.array.to_timestamp())
        if getattr(dates, "tz", None):
            return np.asarray(native.array.tz_convert(None))
        return self.get_column("time", name)

    def drop_identifier_columns(
        self, names: list[str], by: str | None, time: str | None, lengths: ArrayLike | None
    ) -> list[str]:
        """Return `names` without the columns of dates, row labels, remarks and counters."""
        if len(names) < 2:
            return names
        row_count, group_rows = self._count_rows([*names, *self.get_key_columns(by), time]), None
        if by is None:
            lengths = np.diff(
                compute_offsets(self._frame_lengths if lengths is None else lengths, row_count)
            )
        else:
            _, lengths, group_rows = self.group_rows(by, row_count)
        times = None if time is None else self.get_times(time)
        rows, sequences = select_sample_rows(np.asarray(lengths), group_rows, times)
        columns = {name: (name, self._sample_column(name, rows)) for name in names}
        identifiers = set(find_identifiers("x", columns, sequences, _COLUMN_CHOICE_HINT))
        if kept := [name for name in names if name not in identifiers]:
            return kept
        if row_count < _MIN_ROWS_TO_REJECT_IDENTIFIERS:
            return names
        reason = f"{format_values(names)} all look like dates, identifiers or counters."
        raise InputError(reason, argument="x", hint=_COLUMN_CHOICE_HINT)

    def _sample_column(self, name: str, rows: NDArray[np.intp]) -> list[object]:
        if self._is_column(name):
            return list(self._get_series(name)[rows].to_list())
        values = self.get_column("x", name)[rows]
        is_duration = values.dtype.kind == "m"
        return list((values.astype("m8[us]") if is_duration else decode_column(values)).tolist())

    def _count_rows(self, names: Sequence[str | None]) -> int:
        """Return the number of rows, after checking that these columns agree on it."""
        if self._is_library_frame:
            sizes = {"": len(self.native if self._direct_library else self._frame)}
        else:
            sizes = {name: len(self.get_column("x", name)) for name in names if name in self._keys}
        first, row_count = next(iter(sizes.items()), ("", 0))
        if not row_count:
            raise InputError("there are no observations.", argument="x")
        for name, size in sizes.items():
            if size != row_count:
                raise InputError(
                    f"column {format_value(name)} has {size:,} rows, but {format_value(first)} "
                    f"has {row_count:,}.",
                    argument="x",
                )
        return row_count
