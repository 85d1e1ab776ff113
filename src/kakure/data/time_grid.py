"""Insert a missing step for each row that is absent from a regular grid of times."""

from dataclasses import replace

import numpy as np

from kakure.core.errors import InputError, RowError, format_value
from kakure.core.types import Array, Integers, Mask
from kakure.data.labels import StateLabels
from kakure.data.sequences import MixedTypeTable, Sequences, compute_offsets
from kakure.data.time_step import (
    ROWS,
    TimeSpacing,
    TimeStep,
    compute_differences,
    decode_calendar_numbers,
    get_step_length,
)
from kakure.data.values import attach_symbols, get_symbols

MAX_MATRIX_POWER_STATES = 256
"""The maximum number of states for which a matrix power replaces the steps of a gap."""
_MIN_INSERTED, _INSERTED_PER_ROW = 512, 4  # Up to this many steps are cheaper than powers.
_MAX_INSERTED, _MAX_GAP_STEPS = 2**24, 2**53


def resolve_time_step(
    times: Array, offsets: Integers, step: TimeStep | None, is_explicit: bool
) -> TimeStep:
    """Return `step` if it is compatible with the dtype of `times`, or else infer one."""
    if step == ROWS:
        return ROWS
    if step is not None:
        is_duration = isinstance(step, str)
        if (_convert_times(times, step).dtype.kind in "mM") == is_duration:
            return step
        if is_explicit:
            kind = "numbers" if is_duration else 'dates, which need a duration such as "1 day"'
            raise InputError(
                f"got {format_value(step)}, but the times are {kind}.", argument="time_step"
            )
    return TimeSpacing.from_times(times, offsets).infer_step()


def _convert_times(times: Array, step: TimeStep) -> Array:
    return decode_calendar_numbers(times) if isinstance(step, str) else times


def count_absent_steps(data: Sequences, times: Array, step: TimeStep) -> Integers | None:
    """Return the number of absent steps before each row, or None if there are none.

    `times` has an entry for each row. A stream puts the time of its previous row before those.
    """
    if step == ROWS:
        return None
    differences, length = compute_differences(_convert_times(times, step)), get_step_length(step)
    first_step = data.n_steps - len(differences)  # The first that has a previous time.
    differences[data.offsets[1:-1] - first_step] = length
    # Rounding is monotonic, so the extremes decide whether every difference is one step.
    if not len(differences) or (
        np.rint(differences.min() / length) == 1 == np.rint(differences.max() / length)
    ):
        return None
    counts = np.ones(data.n_steps)
    np.rint(differences / length, out=counts[first_step:])
    if (is_invalid := (counts < 1) | ~(counts <= _MAX_GAP_STEPS)).any():
        index = int(is_invalid.argmax())
        distance = (
            "less than half a step" if counts[index] < 1 else f"over {_MAX_GAP_STEPS:.0e} steps"
        )
        reason = (
            f"the time is {distance} after the previous row's, with time_step {format_value(step)}."
        )
        raise RowError(
            reason,
            data.get_row_index(index),
            argument="time",
            location=data.get_location(index),
            hint=f'For consecutive steps, set time_step to "{ROWS}".',
        )
    return counts.astype(np.int64) - 1


def insert_absent_steps(
    data: Sequences,
    labels: StateLabels | None,
    n_absent: Integers,
    n_states: int,
    min_inserted: int = 1,
) -> tuple[Sequences, StateLabels | None]:
    """Return data that are not yet encoded, with n_absent[t] missing steps before row t.

    A long gap gets only its last `min_inserted` steps. `transition_powers` covers the others.
    """
    is_long = n_absent > max(_find_max_inserted_gap(n_absent, n_states), min_inserted)
    sizes = np.where(is_long, min_inserted, n_absent) + 1
    next_row, stops = np.arange(data.n_steps).repeat(sizes), sizes.cumsum()
    is_present = np.zeros(len(next_row), bool)
    is_present[stops - 1] = True
    powers = None
    if is_long.any():
        powers = np.ones(len(next_row), np.int64)
        powers[(stops - sizes)[is_long]] += n_absent[is_long] - min_inserted

    def expand_column(column: Array) -> Array:
        return mask_steps(column[next_row], ~is_present)

    assert data.schema is not None
    rows, values = data.schema.row_indices, data.values
    expanded = replace(
        data,
        values=values.map_columns(expand_column)
        if isinstance(values, MixedTypeTable)
        else expand_column(values),
        offsets=compute_offsets(np.add.reduceat(sizes, data.offsets[:-1]), len(next_row)),
        schema=data.schema._replace(
            row_indices=next_row if rows is None else rows[next_row], is_present=is_present
        ),
        covariates={
            argument: {name: expand_column(column) for name, column in columns.items()}
            for argument, columns in data.covariates.items()
        },
        transition_powers=powers,
    )
    if labels is not None:
        codes = np.where(is_present, labels.codes[next_row], len(labels.label_sets))
        labels = StateLabels([*labels.label_sets, None], codes)
    return expanded, labels


def _find_max_inserted_gap(n_absent: Integers, n_states: int) -> int:
    """Return the length of the longest gap that is inserted in full."""
    lengths = np.sort(n_absent[n_absent > 0])
    totals = lengths.cumsum(dtype=float)
    if n_states <= MAX_MATRIX_POWER_STATES:
        excess = lengths[totals > _MIN_INSERTED + _INSERTED_PER_ROW * len(n_absent)]
        return int(excess[0] - 1 if len(excess) else lengths[-1])
    if totals[-1] > _MAX_INSERTED + _INSERTED_PER_ROW * len(n_absent):
        raise InputError(
            f"{totals[-1]:,.0f} steps are absent, and with over {MAX_MATRIX_POWER_STATES} "
            f"states the limit is {_MAX_INSERTED:,}.",
            argument="time",
            hint=f'Split the sequences, or set time_step to "{ROWS}".',
        )
    return int(lengths[-1])


def mask_steps(values: Array, is_missing: Mask) -> Array:
    """Return `values` with missing entries where the mask, of their shape or steps, is true."""
    mask = is_missing.reshape(is_missing.shape + (1,) * (values.ndim - is_missing.ndim))
    if symbols := get_symbols(values):
        return attach_symbols(np.where(mask, np.int64(len(symbols)), values), [*symbols, None])
    if type(values) is np.ndarray and values.dtype.kind in "fO":
        return np.where(mask, np.nan, values)
    return np.ma.masked_array(values, np.broadcast_to(mask, values.shape).copy())


def build_sample_times(step: TimeStep | None, n_steps: int) -> Array:
    """Return times for consecutive steps: multiples of a number, or dates from the year 2000."""
    if not isinstance(step, str) or step == ROWS:
        return np.arange(1, n_steps + 1) * (step if isinstance(step, int | float) else 1)
    count, unit = step.split()
    if unit.startswith(("month", "year")) and count.isdecimal():
        months = int(count) * (12 if unit.startswith("year") else 1)
        elapsed = months * np.arange(n_steps)
        return np.asarray(np.datetime64("2000-01") + elapsed.astype("m8[M]"), "M8[D]")
    seconds = get_step_length(step)
    code, size = next(
        (pair for pair in (("D", 86_400), ("s", 1), ("us", 1e-6)) if seconds / pair[1] % 1 == 0),
        ("ns", 1e-9),
    )
    elapsed = np.rint(np.arange(n_steps) * (seconds / size)).astype(np.int64)
    return np.asarray(np.datetime64("2000-01-01") + elapsed.astype(f"m8[{code}]"))
