"""Sort the rows of each sequence by a time column, or by a pandas time index."""

from dataclasses import replace

import numpy as np
lazy import pandas as pd

from kakure.core.errors import Location, RowError
from kakure.core.types import Array, Mask
from kakure.data.sequences import ColumnSchema, MixedTypeTable, Sequences


def get_index_times(x: object) -> Array | None:
    """Return the one time level of a pandas index, in UTC, for `x` or for each item of it."""
    if isinstance(x, list | tuple):
        if not (x and hasattr(getattr(x[0], "index", None), "nlevels")):
            return None
        parts = [times for item in x if (times := get_index_times(item)) is not None]
        return np.concatenate(parts) if len(parts) == len(x) else None
    if not hasattr(index := getattr(x, "index", None), "nlevels"):
        return None
    assert index is not None
    time_levels = [
        i for i, level in enumerate(getattr(index, "levels", [index])) if _is_time_level(level)
    ]
    if len(time_levels) != 1:
        return None
    level = index.get_level_values(time_levels[0])
    if level.dtype.kind == "m":
        return np.asarray(pd.TimedeltaIndex(level))
    level = level.to_timestamp() if hasattr(level, "to_timestamp") else pd.DatetimeIndex(level)
    return np.asarray(level.tz_convert(None) if level.tz else level)


def _is_time_level(level: pd.Index) -> bool:
    kind = level.dtype.kind
    return kind in "mM" or (kind == "O" and level.inferred_type in ("date", "period"))


def align_by_time(values: pd.Series, x: pd.Series) -> object:
    """Return pandas `values` in the order of `x`, if both have the same time index up to order.

    For lists, each item of `values` is aligned to the corresponding item of `x`.
    """
    if isinstance(x, list | tuple):
        is_paired = isinstance(values, list | tuple) and len(values) == len(x)
        return list(map(align_by_time, values, x, strict=True)) if is_paired else values
    if isinstance(values, list | tuple) or get_index_times(values) is None:
        return values
    if (
        len(values) != len(x)
        or values.index.nlevels != x.index.nlevels
        or not values.index.is_unique
    ):
        return values
    rows = values.index.get_indexer(x.index)
    return values.iloc[rows] if rows.min() >= 0 else values


def get_missing_time_mask(times: Array) -> Mask:
    """Return whether each time is NaN, NaT or masked."""
    is_missing: Mask = np.isnan(np.asarray(times))
    return is_missing if type(times) is np.ndarray else is_missing | np.ma.getmaskarray(times)


def sort_by_time(data: Sequences, times: Array, time_name: str, is_index: bool) -> Sequences:
    """Return the data in time order, given a time for each row of the input.

    An index may repeat a time, if its rows are in ascending or descending order already.
    """
    schema = data.schema or ColumnSchema()
    hint = "To keep the order of the rows, pass time=None." * is_index
    if (is_missing := get_missing_time_mask(times)).any():
        row = int(is_missing.argmax())
        reason = f"{time_name} is missing."
        raise RowError(reason, row, argument="time", location=Location(row=row), hint=hint or None)
    times = np.asarray(times if schema.row_indices is None else times[schema.row_indices])
    ticks = times.view(np.int64) if times.dtype.kind in "mM" else times  # Integers compare faster.
    is_ascending = ticks[1:] >= ticks[:-1] if is_index else ticks[1:] > ticks[:-1]
    is_ascending[last_steps := data.offsets[1:-1] - 1] = True
    if is_ascending.all():
        data = data.with_values(data.values)
        data.schema = schema._replace(times=times)
        return data
    is_same_sequence = np.ones(len(times) - 1, bool)
    is_same_sequence[last_steps] = False
    is_descending = (times[1:] <= times[:-1] if is_index else times[1:] < times[:-1])[
        is_same_sequence
    ].all()
    steps = np.arange(len(times))
    if is_descending:
        order = (data.offsets[:-1] + data.offsets[1:] - 1).repeat(data.lengths) - steps
    else:
        order = np.lexsort((times, np.arange(data.n_sequences).repeat(data.lengths)))
    times, rows = times[order], order if schema.row_indices is None else schema.row_indices[order]
    is_repeat = (times[1:] == times[:-1]) & is_same_sequence
    if is_repeat.any() and not is_descending:
        row = int(rows[is_repeat.argmax() + 1])
        reason = (
            f"an earlier row of its sequence has the same {time_name}, so their order is unknown."
        )
        hint = f"If they belong to different sequences, name the column that says so. {hint}"
        raise RowError(reason, row, argument="time", location=Location(row=row), hint=hint.rstrip())
    values = data.values
    return replace(
        data,
        values=values.map_columns(lambda column: column[order])
        if isinstance(values, MixedTypeTable)
        else values[order],
        schema=schema._replace(row_indices=rows, times=times),
    )
