"""The interval between two steps: parse it from an argument, or infer it from the times."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from numbers import Real
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kakure.core.errors import InputError, format_value
from kakure.core.types import Array, Floats, Integers

type TimeStep = float | str
"""A number in the units of a numeric time, a duration such as "15 minutes", or `ROWS`."""

ROWS = "rows"
_DAY = 86_400.0
_MONTH = 365.2425 * _DAY / 12  # Differences are rounded to steps, so the mean length suffices.
_SECONDS_PER_UNIT = frozendict({
    "year": 12 * _MONTH, "month": _MONTH, "week": 7 * _DAY, "day": _DAY, "hour": 3600.0,
    "minute": 60.0, "second": 1.0, "millisecond": 1e-3, "microsecond": 1e-6, "nanosecond": 1e-9,
})  # fmt: skip
_NUMPY_UNITS = frozendict(zip("Y M W D h m s ms us ns".split(), _SECONDS_PER_UNIT, strict=True))  # noqa: SIM905
_ABBREVIATIONS = frozendict(
    {code: unit for code, unit in _NUMPY_UNITS.items() if code not in "Mm"}
    | {"d": "day", "min": "minute"}
)
_DURATION_PATTERN = re.compile(r"\s*(\d[\d.]*(?:e[-+]?\d+)?)?\s*([a-zA-Z]*)\s*")
_GRID_TOLERANCE = 0.2  # How far a difference may be from a multiple of the step, in steps.
_MAX_OFF_GRID_FRACTION = 0.01  # Tolerates a late GPS fix or a restarted logger.
# By the base of the last digits: quarters; months, hours, weeks and minutes; days of the year.
_PERIOD_COUNTS = frozendict({10: (4,), 100: (12, 24, 52, 53, 60), 1000: (365, 366)})


def validate_time_step(value: object) -> TimeStep | None:
    """Return the canonical form of a `time_step` argument."""
    if value is None or (isinstance(value, str) and value == ROWS):
        return value
    count, unit = np.nan, None
    if isinstance(value, timedelta):
        value = np.timedelta64(value) if type(value) is timedelta else np.array(value, "m8[ns]")[()]
    if isinstance(value, np.timedelta64):
        if seconds := _SECONDS_PER_UNIT.get(
            _NUMPY_UNITS.get(np.datetime_data(value.dtype)[0], ""), 0
        ):
            count, unit = _choose_unit(float(value.astype(np.int64)) * seconds, 0.0)
    elif isinstance(value, Real) and not isinstance(value, bool):
        count = float(value)
    elif (
        isinstance(value, str)
        and (match := _DURATION_PATTERN.fullmatch(value))
        and any(match.groups())
    ):
        unit = _ABBREVIATIONS.get(match[2], match[2].lower().removesuffix("s")) or None
        with suppress(ValueError):
            count = float(match[1] or 1) if unit is None or unit in _SECONDS_PER_UNIT else np.nan
    if not 0 < count < np.inf:
        raise InputError(
            f'expected a positive number, a duration such as "1 day" or "15 minutes", or "{ROWS}'
            f'", got {format_value(value)}.',
            argument="time_step",
        )
    return _format_step(count, unit)


def _format_step(count: float, unit: str | None) -> TimeStep:
    number = int(count) if count.is_integer() else count
    return number if unit is None else f"{number} {unit}{'s' * (count != 1)}"


def get_step_length(step: TimeStep) -> float:
    """Return the length of a step that is not `ROWS`, in seconds if it is a duration."""
    if not isinstance(step, str):
        return step
    count, unit = step.split()
    return float(count) * _SECONDS_PER_UNIT[unit.removesuffix("s")]


def decode_calendar_numbers(times: Array) -> Array:
    """Return dates if every time is a number such as 202012 or 20201231, else `times`.

    As numbers, the end of each year or month would look like a gap.
    """
    if times.dtype.kind not in "iuf" or not 1800e2 <= times[0] < 2200e4 or (times % 1).any():
        return times
    codes = times.astype(np.int64)
    codes = codes if codes[0] >= 1800e4 else 100 * codes + 1
    year, month, day = codes // 10_000, codes // 100 % 100, codes % 100
    if not ((year >= 1800) & (year < 2200) & (month >= 1) & (month <= 12)).all():
        return times
    months = (12 * (year - 1970) + month - 1).astype("M8[M]")
    dates: Array = months.astype("M8[D]") + (day - 1).astype("m8[D]")
    return dates if (dates.astype("M8[M]") == months).all() else times


def compute_differences(times: Array) -> Floats:
    """Return the differences of consecutive times, in seconds for dates and durations."""
    if times.dtype.kind not in "mM":
        times = times.astype(np.int64) if times.dtype.kind in "bu" else times
        differences = np.empty(times[1:].shape)
        np.subtract(times[1:], times[:-1], out=differences)
        return differences
    if times.dtype.kind == "M" and np.datetime_data(times.dtype)[0] in "YM":
        times = times.astype("M8[D]")
    unit, multiple = np.datetime_data(times.dtype)
    differences = compute_differences(times.view(np.int64))
    differences *= multiple * _SECONDS_PER_UNIT[_NUMPY_UNITS[unit]]
    return differences


class TimeSpacing(NamedTuple):
    """The sufficient statistics for inferring a time step, which combine across partitions."""

    differences: Floats  # Within sequences.
    counts: NDArray[np.intp]
    is_duration: bool
    weekday_counts: NDArray[np.intp]  # (3, 7) counts, if local dates are before, on or after UTC's.
    is_calendar_code: bool  # The rollovers of such codes would look like gaps.

    @classmethod
    def from_times(cls, times: Array, offsets: Integers) -> Self:
        """Summarize times that are sorted within each sequence."""
        times = decode_calendar_numbers(times)
        all_differences = np.delete(compute_differences(times), offsets[1:-1] - 1)
        if len(all_differences) and all_differences.min() == all_differences.max():
            differences, counts = all_differences[:1], np.array([len(all_differences)])
        else:
            differences, counts = np.unique(all_differences, return_counts=True)
        weekdays = np.zeros((3, 7), np.intp)
        if times.dtype.kind == "M" and differences.min(initial=_DAY) > _DAY / 2:
            weekdays = _count_weekdays(times)
        is_duration = times.dtype.kind in "mM"
        may_be_code = not is_duration and len(differences) > 1 and differences[0] > 0
        is_code = may_be_code and _is_calendar_code(times, differences[0])
        return cls(differences, counts, is_duration, weekdays, is_code)

    @classmethod
    def from_partitions(cls, parts: Sequence[Self]) -> Self:
        differences, counts, is_duration, weekdays, is_code = zip(*parts, strict=True)
        values = np.concatenate(differences)
        order = values.argsort()
        return cls(
            values[order],
            np.concatenate(counts)[order],
            any(is_duration),
            np.sum(weekdays, 0),
            any(is_code),
        )

    def infer_step(self) -> TimeStep:
        """Return the most common difference if the times lie on its grid, and else `ROWS`."""
        differences, counts = self.differences, self.counts
        if not len(differences) or differences[0] <= 0 or self.is_calendar_code:
            return ROWS
        # If the smallest difference accounts for half of all, it is the lower median.
        median = differences[counts.cumsum().searchsorted(counts.sum() / 2)]
        is_one_step = abs(differences / median - 1) <= 1.25 * _GRID_TOLERANCE
        one_step_differences, n_one_step = differences[is_one_step], int(counts[is_one_step].sum())
        length = float(one_step_differences @ counts[is_one_step] / n_one_step)
        error = float(np.ptp(one_step_differences) / np.sqrt(n_one_step))
        step = self._round_step(length, error, n_one_step)
        length = get_step_length(step)
        multiples = differences / length
        nearest = np.rint(multiples)
        is_off_grid = abs(multiples - nearest) > _GRID_TOLERANCE + (nearest - 1) * (
            error / length + 1e-12
        )
        if nearest[0] < 1 or counts[is_off_grid].sum() > _MAX_OFF_GRID_FRACTION * counts.sum():
            return ROWS
        return ROWS if step == "1 day" and nearest[-1] >= 3 and self._skips_weekends() else step

    def _skips_weekends(self) -> bool:
        """Return whether almost no date falls on a weekend.

        Some markets close on Friday and Saturday, and some open on an occasional Saturday.
        """
        n_days = int(self.weekday_counts[1].sum())
        weekends = [self.weekday_counts[:, 5:], *[self.weekday_counts[:, 4:6]] * (n_days >= 15)]
        return any(days.sum(axis=1).min() <= 0.02 * n_days for days in weekends) and n_days > 0

    def _round_step(self, length: float, error: float, n_one_step: int) -> TimeStep:
        if not self.is_duration:
            return _format_step(_round_within(length, error), None)
        # A few months can all have the same length, which is not the mean one.
        month_error = 2.5 * _DAY if n_one_step < 4 else 2 * error
        if (months := round(length / _MONTH)) and abs(length - months * _MONTH) <= month_error:
            length, error = months * _MONTH, 0.0
        return _format_step(*_choose_unit(length, error))


def _is_calendar_code(times: Array, step: float) -> bool:
    """Return whether the last digits count periods and roll over, as in 1980.12, 19804 or 1259."""
    exponent = int(np.floor(np.log10(step) + 1e-6))
    for unit in 10.0**exponent, 10.0 ** (exponent - 1):
        scaled = times / unit
        if abs(scaled).max() > 1e13 or abs(scaled - (codes := np.rint(scaled))).max() > 1e-3:
            continue
        for base, lengths in _PERIOD_COUNTS.items():
            periods, positions = np.divmod(codes, base)
            starts = np.flatnonzero(np.diff(periods) == 1) + 1
            has_rollovers = len(starts) > 1 or (len(starts) == 1 and periods[0] >= 1800)
            if has_rollovers and np.ptp(positions) + round(step / unit) in lengths:
                return bool(positions.min() <= 1)
    return False


def _count_weekdays(times: Array) -> NDArray[np.intp]:
    """Return `weekday_counts`. Zoned times are in UTC, so their local date is uncertain."""
    first_day = times[0].astype("M8[D]")
    # Counting from the first time keeps a change of daylight saving from crossing midnight.
    elapsed = (times - times[0]).astype("m8[s]").astype(np.int64) / _DAY
    weekdays = (np.rint(elapsed).astype(np.int64) + first_day.astype(np.int64) + 3) % 7
    shifts = np.array([-1, 0, 1]) * (not (times == times.astype("M8[D]")).all())
    return np.array([np.roll(np.bincount(weekdays, minlength=7), shift) for shift in shifts])


def _choose_unit(seconds: float, error: float) -> tuple[float, str]:
    """Return the count of the largest unit that `seconds` is a multiple of, within `error`."""
    for unit, size in _SECONDS_PER_UNIT.items():
        count = np.rint(seconds / size)
        is_calendar = size >= _MONTH
        if (
            count >= 1
            and abs(seconds - count * size) <= error * (not is_calendar) + 1e-12 * seconds
        ):
            return float(count), unit
        if size <= 1 and seconds >= size:
            break
    return _round_within(seconds / size, error / size), unit


def _round_within(value: float, error: float) -> float:
    """Return the number with the fewest digits that is within `error` of `value`."""
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 14))
    return next(
        (candidate for candidate in candidates if abs(candidate - value) <= error + 1e-12 * value),
        value,
    )
