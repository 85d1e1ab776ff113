"""The single entry point for observations and their options, in any input format."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, Literal, TypedDict, cast

import numpy as np
from numpy.typing import ArrayLike

from kakure.core import validation
from kakure.core.errors import InputError, format_value, format_values
from kakure.core.types import Array, Name, Observations
from kakure.data import time_grid
from kakure.data.covariates import build_default_covariate_names
from kakure.data.frames import FrameAdapter
from kakure.data.grouping import join_column_names
from kakure.data.labels import StateLabels
from kakure.data.naming import match_names
from kakure.data.sequences import (
    ColumnSchema,
    MixedTypeTable,
    PartitionedSequences,
    Sequences,
    as_array,
)
from kakure.data.time_order import align_by_time, get_index_times, sort_by_time
from kakure.data.time_step import ROWS, TimeStep, validate_time_step
from kakure.data.values import attach_symbols, get_symbols

_COVARIATE_ARGUMENTS = "covariates", "transition_covariates"
_NO_TIME = ""  # As a model's `time`, it disables ordering by a time index too.


class InputOptions(TypedDict, total=False):
    """The options of every method that takes observations. `HMM` documents them."""

    by: str | Sequence[str] | None
    time: str | None
    time_step: float | str | timedelta | np.timedelta64 | None
    labels: Observations | None
    unseen: Literal["error", "missing"]
    missing_values: Iterable[Name] | None
    covariates: Observations | None
    transition_covariates: Observations | None
    transitions: ArrayLike | None
    start: str | ArrayLike | None


def read_sequences(
    x: Observations,
    lengths: ArrayLike | None,
    n_features: int | None,
    model_schema: ColumnSchema,
    options: InputOptions,
) -> tuple[Sequences, StateLabels | None]:
    """Return unencoded sequences and their labels. `model_schema` has the default columns.

    The sequences have one step for each row. `fill_time_gaps` adds the rows that are absent.
    """
    is_plain_array = type(x) is np.ndarray and not (options or x.dtype.names)
    if is_plain_array and not (
        model_schema.covariates or model_schema.transition_covariates or model_schema.missing_values
    ):
        # Fast path: the checks below would dominate the time of a short call.
        return Sequences.from_observations(x, lengths, n_features), None
    if hasattr(type(x), "map_partitions"):
        raise InputError(
            "this method does not run on Dask.", argument="x", hint="Pass x.compute()."
        )
    frame, index_times = FrameAdapter.from_frame(x), get_index_times(x)
    if index_times is not None:
        aligned = {
            name: align_by_time(options.get(name), x)
            for name in ("labels", *_COVARIATE_ARGUMENTS)
            if name in options
        }
        options = cast(InputOptions, options | aligned)
    if frame is None and isinstance(x, list | tuple) and x and FrameAdapter.from_frame(x[0]):
        frame, lengths = FrameAdapter.from_frames(x, lengths), None
        if not set(frame.get_key_columns(model_schema.by)) <= set(frame.column_names):
            model_schema = model_schema._replace(by=None)
    labels: object = options.get("labels")
    if frame is None:
        data = _read_array(x, lengths, n_features, options, index_times is not None)
    else:
        data = _read_frame(frame, lengths, n_features, model_schema, options)
        labels = frame.get_column("labels", labels) if isinstance(labels, str) else labels
    if frame and data.schema and (time := data.schema.time):
        data = sort_by_time(data, frame.get_times(time), format_value(time), is_index=False)
    elif index_times is not None and options.get("time", model_schema.time != _NO_TIME):
        data = sort_by_time(data, index_times, "time in the index", is_index=True)
    elif index_times is not None:
        data.schema = (data.schema or ColumnSchema())._replace(time=_NO_TIME)
    if options or model_schema.covariates or model_schema.transition_covariates:
        covariates = {
            argument: _read_covariates(argument, options.get(argument), model_schema, frame, data)
            for argument in _COVARIATE_ARGUMENTS
        }
        data.covariates = {argument: columns for argument, columns in covariates.items() if columns}
    if missing_values := get_missing_values(model_schema, options):
        _mask_missing_values(data, missing_values)
    return data, None if labels is None else StateLabels.from_argument(labels, data)


def split_strings[T](x: T, characters: frozenset[str]) -> T | list[Array]:
    """Return a list of strings as sequences, if they are spelled with the model's `characters`.

    A list in which most items are single characters is one sequence, with some unknown symbols.
    """
    if not (characters and isinstance(x, list | tuple) and x and isinstance(x[0], str)):
        return x
    sample = x[:: 1 + len(x) // 1000]
    if set(map(type, sample)) != {str} or 2 * list(map(len, sample)).count(1) > len(sample):
        return x
    text = "".join(item[:1000] for item in sample)
    uses_characters = 2 * sum(map(characters.__contains__, text)) > len(text)
    return list(map(as_array, x)) if uses_characters else x


def _read_array(
    x: Observations,
    lengths: ArrayLike | None,
    n_features: int | None,
    options: InputOptions,
    has_times: bool,
) -> Sequences:
    index_names = getattr(getattr(x, "index", None), "names", ())
    for name, value in ("by", options.get("by")), ("time", options.get("time")):
        is_index = name == "time" and has_times and value in index_names
        if value not in (None, _NO_TIME) and not is_index:
            raise InputError(
                f"{format_value(value)} names a column, but x is not a frame.", argument=name
            )
    data = Sequences.from_observations(x, lengths, n_features)
    if isinstance(series_name := getattr(x, "name", None), str) and series_name:
        data.schema = ColumnSchema((series_name,))
    return data


def _read_frame(
    frame: FrameAdapter,
    lengths: ArrayLike | None,
    n_features: int | None,
    model_schema: ColumnSchema,
    options: InputOptions,
) -> Sequences:
    by, time = options.get("by", model_schema.by), options.get("time", model_schema.time)
    by, time = join_column_names("by", by), join_column_names("time", time) or None
    label_column = labels if isinstance(labels := options.get("labels"), str) else None
    columns: Sequence[str] | None = model_schema.columns
    if not columns:
        reserved_names = [*frame.get_key_columns(by), time, label_column, model_schema.label_column]
        reserved_names += [
            name
            for argument in _COVARIATE_ARGUMENTS
            for name in _get_covariate_names(options.get(argument), model_schema, argument)
        ]
        feature_names = [name for name in frame.column_names if name not in reserved_names]
        states = list(map(str, model_schema.state_columns or ()))
        if states and set(states) <= set(feature_names):
            feature_names = states
        if len(feature_names) > (n_features or 1):
            feature_names = frame.drop_identifier_columns(feature_names, by, time, lengths)
        if len(feature_names) == len(states) and any(
            isinstance(s, str) for s in model_schema.state_columns or ()
        ):
            feature_names = [feature_names[i] for i in match_names(feature_names, states)]
        columns = feature_names
    data = frame.to_sequences(columns, by, None, lengths)
    data.schema = data.schema and data.schema._replace(time=time, label_column=label_column)
    return data


def validate_missing_values(values: object) -> tuple[Name, ...] | None:
    if values is None:
        return None
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [values]
    return validation.normalize_names("missing_values", values)


def get_missing_values(
    model_schema: ColumnSchema, options: InputOptions
) -> tuple[Name, ...] | None:
    explicit_values = validate_missing_values(options.get("missing_values"))
    return model_schema.missing_values if explicit_values is None else explicit_values


def _mask_missing_values(data: Sequences, missing_values: tuple[Name, ...]) -> None:
    """Mask each code both as a number and as text, as a file does not distinguish the two."""
    codes: set[Name] = {*missing_values, *map(str, missing_values)}
    for value in missing_values:
        with suppress(ValueError):
            codes.add(float(value))

    def mask_column(values: Array) -> Array:
        if symbols := get_symbols(values):
            return attach_symbols(
                values, [None if symbol in codes else symbol for symbol in symbols]
            )
        if values.dtype.kind in "iuf":
            numbers = np.array([code for code in codes if isinstance(code, float | int)], float)
            is_code = np.isin(
                values, numbers.astype(values.dtype) if values.dtype.kind == "f" else numbers
            )
        else:
            items = np.asarray(values).ravel().tolist()
            is_code = np.array([isinstance(i, str | int | float) and i in codes for i in items])
        is_code = is_code.reshape(values.shape) & (values.dtype.kind != "b")
        return time_grid.mask_steps(values, is_code) if is_code.any() else values

    values = data.values
    data.values = (
        values.map_columns(mask_column)
        if isinstance(values, MixedTypeTable)
        else mask_column(values)
    )
    data.covariates = {
        argument: {name: mask_column(column) for name, column in columns.items()}
        for argument, columns in data.covariates.items()
    }


def get_time_step(
    model_schema: ColumnSchema, options: InputOptions
) -> tuple[TimeStep | None, bool]:
    """Return the step that the options or the model give, and whether it is from the options."""
    explicit_step = validate_time_step(options.get("time_step"))
    if options.get("transitions") is None:
        return explicit_step or model_schema.time_step, explicit_step is not None
    if explicit_step not in (None, ROWS):
        raise InputError(
            "transitions= gives the matrix from each row to the next.", argument="time_step"
        )
    return ROWS, False


def fill_time_gaps(
    data: Sequences,
    labels: StateLabels | None,
    model_schema: ColumnSchema,
    options: InputOptions,
    n_states: int,
) -> tuple[Sequences, StateLabels | None]:
    """Insert a missing step into `data` for each row that is absent from its time grid.

    The result's schema records the time step. `n_states` counts the states of the expanded chain.
    """
    schema = data.schema
    if schema is None or schema.times is None:
        if options and validate_time_step(options.get("time_step")) not in (None, ROWS):
            raise InputError(
                "x has no times.", argument="time_step", hint="Name the time column with time=."
            )
        return data, labels
    step = time_grid.resolve_time_step(
        schema.times, data.offsets, *get_time_step(model_schema, options)
    )
    data.schema = schema._replace(time_step=step)
    if (n_absent := time_grid.count_absent_steps(data, schema.times, step)) is None:
        return data, labels
    return time_grid.insert_absent_steps(data, labels, n_absent, n_states)


def update_schema(
    model_schema: ColumnSchema, data: PartitionedSequences, options: InputOptions
) -> ColumnSchema:
    """Return what a model must store in order to read its training data the same way again."""
    schema = data.schema or ColumnSchema()
    names: list[str] = [name for name in ("by", "time") if name in options and schema.columns]
    names += ["time"] * (schema.time == _NO_TIME)
    names += [name for name in ("label_column", "time_step") if getattr(schema, name)]
    return model_schema._replace(
        **{name: getattr(schema, name) for name in names},
        missing_values=get_missing_values(model_schema, options),
        requires_transitions=options.get("transitions") is not None,
    )


def _get_covariate_names(value: object, model_schema: ColumnSchema, argument: str) -> list[str]:
    """Return the names of the covariate columns of `x`, or [] if `value` holds the data."""
    if value is None:
        return list(getattr(model_schema, argument))
    names = [value] if isinstance(value, str) else value
    return (
        list(names)
        if isinstance(names, list | tuple) and all(isinstance(n, str) for n in names)
        else []
    )


def _read_covariates(
    argument: str,
    value: object,
    model_schema: ColumnSchema,
    frame: FrameAdapter | None,
    data: Sequences,
) -> dict[str, Array]:
    """Return each covariate's values in step order, keyed by the model's name for it."""
    expected, names = (
        getattr(model_schema, argument),
        _get_covariate_names(value, model_schema, argument),
    )
    if frame and (names or value is None):
        arrays = [frame.get_feature(argument, name) for name in names]
    elif value is None or (isinstance(value, list | tuple) and not value):
        return {}
    elif names and len(names) != data.n_steps:
        raise InputError(
            f"{format_value(value)} names columns, but x is not a frame.", argument=argument
        )
    elif covariate_frame := _adapt_covariate_frame(argument, value, data):
        names = list(expected) or covariate_frame.column_names
        arrays = [covariate_frame.get_feature(argument, name) for name in names]
    else:
        arrays = list(_read_covariate_array(argument, value, data).T)
        series_name = getattr(value, "name", None)
        names = (
            [series_name]
            if isinstance(series_name, str) and series_name
            else build_default_covariate_names(len(arrays))
        )
        names = list(expected) or names
    if expected and len(arrays) != len(expected):
        raise InputError(
            f"got {len(arrays)}, but the model has {format_values(expected)}.", argument=argument
        )
    for array in arrays:
        if len(array) != data.n_steps:
            raise InputError(
                f"got {len(array):,} rows for {data.n_steps:,} steps.", argument=argument
            )
    if len(set(names)) < len(names):
        raise InputError(f"{format_values(names)} names a column twice.", argument=argument)
    if expected:
        names, arrays = expected, [arrays[i] for i in match_names(names, expected)]
    rows = (
        slice(None)
        if data.schema is None or data.schema.row_indices is None
        else data.schema.row_indices
    )
    return {key: array[rows] for key, array in zip(names, arrays, strict=True)}


def _adapt_covariate_frame(argument: str, value: object, data: Sequences) -> FrameAdapter | None:
    """Return an adapter if `value` is a frame or a list of frames, or else None."""
    if not (isinstance(value, list | tuple) and FrameAdapter.from_frame(value[0])):
        return FrameAdapter.from_frame(value)
    data.validate_row_order(argument)
    return FrameAdapter.from_frames(value, None)


def _read_covariate_array(argument: str, value: Any, data: Sequences) -> Array:
    """Return (steps, covariates) values from one array, or from one array per sequence."""
    is_concatenated = (
        not isinstance(value, list | tuple) or len(value) == data.n_steps != data.n_sequences
    )
    if not is_concatenated or np.ndim(value) > 2:
        data.validate_row_order(argument)
    try:
        values = Sequences.from_observations(
            as_array(value) if is_concatenated and np.ndim(value) < 3 else value, None, 1
        ).feature_table
    except InputError as error:
        raise error.with_argument(argument) from None
    except ValueError as error:
        raise InputError(str(error), argument=argument) from None
    return cast(Array, values)
