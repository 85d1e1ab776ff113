"""Distinguish a single observation from a chunk of observations, for a stream."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd

from kakure.core.types import Array
from kakure.data.frames import FrameAdapter
from kakure.data.inputs import InputOptions
from kakure.data.sequences import ColumnSchema, as_array
from kakure.emissions import Emissions

_SCALAR_TYPES = float, int, np.number, type(None)
_INDEX_TIME_COLUMN = "time in the index"

type Record = dict[object, Sequence[object] | Array]
"""A frame of one row, as a dict of columns."""


def wrap_single_observation(
    x: Any, emissions: Emissions, columns: tuple[str, ...] | None
) -> Array | Record | None:
    """Return a single observation as a chunk of one row, or None if `x` is already a chunk."""
    if isinstance(x, _SCALAR_TYPES):
        return np.array(x, ndmin=2)
    if type(x) is np.ndarray and x.ndim and x.dtype.kind in "biuf":
        return x[None] if x.ndim == 1 and len(x) == emissions.n_features > 1 else None
    if isinstance(x, str):
        return None if len(x) > 1 and emissions.characters else np.array(x, object, ndmin=2)
    if columns and set(columns) <= set(getattr(x, "_fields", ())):  # From `itertuples`.
        return _to_record(cast(NamedTuple, x)._asdict())
    if isinstance(x, Mapping) or (columns and _is_series_row(columns, x)):
        return _to_record(x)
    if FrameAdapter.from_frame(x) is not None:
        return None
    if not hasattr(x, "__len__") or getattr(x, "ndim", 1) == 0:
        return _to_row(x)
    n = emissions.n_features
    return _to_row(x) if len(x) == n > 1 and _is_scalar(next(iter(x))) else None


def get_single_row(chunk: object) -> Array | None:
    """Return a plain one-step chunk as (1, features) for the fast path, or else None."""
    if type(chunk) is list and len(chunk) == 1 and isinstance(chunk[0], (str, *_SCALAR_TYPES)):
        return _to_row(chunk)
    if type(chunk) is np.ndarray and chunk.dtype.kind in "biuf":
        return chunk.reshape(1, -1) if len(chunk) == 1 and chunk.ndim < 3 else None
    return None


def wrap_single_observation_options(
    options: InputOptions, chunk: Array | Record, schema: ColumnSchema
) -> InputOptions:
    """Return the options of a single observation, converted to those of its one-row `chunk`."""
    wrapped: dict[str, object] = dict(options)
    for name, value in options.items():
        items = value if isinstance(value, list | tuple) else [value]
        is_column_name = isinstance(chunk, dict) and all(
            isinstance(item, str) and item in chunk for item in items
        )
        if value is None or is_column_name:
            continue
        if name == "labels":
            wrapped[name] = [set(value) if isinstance(value, list | tuple) else value]
        elif name == "transitions" and np.ndim(cast(ArrayLike, value)) == 2:
            wrapped[name] = [value]
        elif name.endswith("covariates") and _is_record(value, getattr(schema, name)):
            wrapped[name] = _to_record(value) or value
        elif name.endswith("covariates") and FrameAdapter.from_frame(value) is None:
            wrapped[name] = _to_row(value)
    return cast(InputOptions, wrapped)


def add_row_time(row: object, record: Record, options: InputOptions) -> tuple[Record, InputOptions]:
    """Return the record of a pandas row with its index as a time column, if that is a time."""
    label: pd.Timestamp = getattr(row, "Index" if isinstance(row, tuple) else "name", None)
    if not hasattr(label, "to_datetime64"):
        return record, options
    record = {name: value for name, value in record.items() if name != "Index"}
    return record | {_INDEX_TIME_COLUMN: np.array([label.to_datetime64()])}, options | {
        "time": _INDEX_TIME_COLUMN
    }


def _is_record(value: object, names: tuple[str, ...]) -> bool:
    return isinstance(value, Mapping) or (bool(names) and _is_series_row(names, value))


def _is_series_row(columns: tuple[str, ...], x: pd.Series) -> bool:
    """Return whether `x` is a row of a pandas frame, which is a Series."""
    return getattr(x, "ndim", 0) == 1 and hasattr(x, "keys") and columns[0] in x


def _is_scalar(item: object) -> bool:
    return isinstance(item, str) or not hasattr(item, "__len__") or getattr(item, "ndim", 1) == 0


def _to_row(values: object) -> Array:
    return as_array([values] if isinstance(values, str) else values).reshape(1, -1)


def _to_record(row: pd.Series | Mapping[object, object]) -> Record | None:
    """Return `row` as a frame of one row, or None if its values are columns."""
    is_row = all(_is_scalar(value) for _, value in row.items())
    return {name: [value] for name, value in row.items()} if is_row else None
