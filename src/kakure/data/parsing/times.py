"""A column of times in text: numbers, or dates with an optional time of day and zone."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

import numpy as np

from kakure.core.errors import format_value
from kakure.core.types import Array
from kakure.data.parsing.cells import MISSING_NUMBER_LITERALS, CellError
from kakure.data.parsing.dates import DATE_ORDERS, parse_date
from kakure.data.parsing.numbers import NumberParser, is_number

ISO_TIME_OF_DAY_PATTERN = r"[T ](?:[01]\d|2[0-3]):\d\d(?::[0-5]\d(?:\.\d{1,6})?)?"
"""The times of day that NumPy and DuckDB parse as `TimeParser` does, and much faster."""

_ISO_TIME = re.compile(rf"\d{{4}}-\d\d-\d\d(?:{ISO_TIME_OF_DAY_PATTERN})?", re.ASCII)
_WEEKDAY = re.compile(r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]? +", re.IGNORECASE)
_TIME_OF_DAY_START = re.compile(
    r"(?<=\d)T(?=\d)|,?\s++(?:at )?(?=\d\d?(?::\d\d|\s?[AaPp][.]?[Mm]))"
)
_TIME_OF_DAY = re.compile(
    r"(\d\d?)(?::?([0-5]\d)(?::?([0-5]\d)(?:[.,](\d{1,9})0*)?)?)?\s*(?:([ap])[.]?m\b[.]?)?\s*(.*)",
    re.IGNORECASE,
)
_OFFSET = re.compile(r"(?:UTC|GMT)?([-+])([01]?\d)(?::?([0-5]\d))?(?: \(?[A-Z]{3,5}\)?)?")
_MONTH_AND_YEAR = re.compile(r"(?:0[1-9]|1[0-2])\.(?:19|20)\d\d")
_ZONE_HOURS = frozendict({
    "": 0, "Z": 0, "UT": 0, "UTC": 0, "GMT": 0, "BST": 1, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2,
    "EET": 2, "EEST": 3, "MSK": 3, "SAST": 2, "IST": 5.5, "HKT": 8, "SGT": 8, "JST": 9, "KST": 9,
    "AWST": 8, "ACST": 9.5, "ACDT": 10.5, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13,
    "HST": -10, "AKST": -9, "AKDT": -8, "PST": -8, "PDT": -7, "MST": -7, "MDT": -6,
    "CST": -6, "CDT": -5, "EST": -5, "EDT": -4,
})  # fmt: skip
# Each of these abbreviations names several zones. That cannot change the order of the rows if it
# is the only zone in its column, or appears with the zones that identify it.
_COMPATIBLE_ZONES = {
    "BST": {"GMT", "UTC"},
    "IST": set(),
    "CST": {"CDT", "EST", "EDT", "MST", "MDT", "PST", "PDT"},
}
_EPOCH = datetime(1970, 1, 1)
_SECONDS_PER_DAY = 86_400
_MAX_SHORT_YEAR_SPAN = 60 * 365  # Days. A wider span suggests that the century is wrong.
_TIME_FORMAT_HINT = 'Give its format, as in --time-format "%d/%m/%Y %H:%M".'


def _split_time(cell: str) -> tuple[str, str]:
    """Return the date and the time of day, which may be empty."""
    cell = cell.strip()
    if cell[:1].isalpha() and (weekday := _WEEKDAY.match(cell)):
        cell = cell[weekday.end() :]
    match = _TIME_OF_DAY_START.search(cell)
    return (cell[: match.start()], cell[match.end() :]) if match else (cell, "")


@lru_cache(2**12)
def _parse_time_of_day(text: str) -> tuple[int, int, str] | None:
    """Return the seconds since midnight, the nanoseconds and the zone."""
    if not (match := _TIME_OF_DAY.fullmatch(text or "0")):
        return None
    hour, minute, second = (int(field or 0) for field in match.group(1, 2, 3))
    if match[5] and hour <= 12:
        hour = hour % 12 + 12 * (match[5] in "pP")
    seconds = 3600 * hour + 60 * minute + second
    nanoseconds = int((match[4] or "").ljust(9, "0"))
    return (seconds, nanoseconds, match[6]) if seconds <= _SECONDS_PER_DAY else None


def is_date(cell: str) -> bool:
    """Return whether a cell that is not a number is a date under some order of its fields."""
    day, time_of_day = _split_time(cell) if len(cell) < 80 else ("", "")
    return bool(parse_date(day) and _parse_time_of_day(time_of_day)) and not is_number(cell)


def are_numeric_times(cells: Sequence[str]) -> bool:
    """Return whether a column that begins with `cells` is numeric. 01.2024 is a month."""
    is_monthly = all(map(_MONTH_AND_YEAR.fullmatch, cells))
    return is_number(cells[0]) and not is_monthly


def normalize_numeric_times(values: Array) -> Array:
    """Return int64 if every value is an integer, and else float64."""
    is_float = values.dtype.kind == "f"
    is_integer = not is_float or ((abs(values) < 2**53) & (values == values.round())).all()
    return values.astype(np.int64 if is_integer else np.float64, copy=False)


class TimeParser:
    """A parser for one column of times, whose cells may arrive in several batches.

    Parameters
    ----------
    time_format : str or None
        A `strptime` format, or None to infer it.
    numbers : NumberParser or None
        The parser for a column of numbers.
    hint : str
        The hint of an error about a date.
    """

    def __init__(
        self,
        time_format: str | None = None,
        numbers: NumberParser | None = None,
        hint: str = _TIME_FORMAT_HINT,
    ) -> None:
        self._format, self._numbers, self._hint = time_format, numbers or NumberParser(), hint
        self._is_numeric: bool | None = None
        self._orders: Sequence[str] = DATE_ORDERS  # Those that fit every date so far.
        self._zones: set[str] = set()

    def parse_cells(self, cells: Sequence[str]) -> Array:
        """Return int64, float64 or datetime64 values, in UTC if zoned, or raise `CellError`."""
        if self._format:
            return np.array([self._parse_formatted(*pair) for pair in enumerate(cells)], "M8[us]")
        if self._is_numeric is None:
            self._is_numeric = are_numeric_times(cells)
        if self._is_numeric:
            return self._parse_numbers(cells)
        if all(map(_ISO_TIME.fullmatch, cells)):
            with suppress(ValueError):
                return np.array(cells, "datetime64[us]")
        return self._parse_dates(cells)

    def _build_error(self, index: int, cell: str) -> CellError:
        is_missing = cell.strip().lower() in MISSING_NUMBER_LITERALS
        return CellError(index, cell, "is not a time.", None if is_missing else self._hint)

    def _parse_formatted(self, index: int, cell: str) -> datetime:
        try:
            time = datetime.strptime(cell.strip(), str(self._format))
            return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time
        except ValueError, OverflowError, re.PatternError:
            reason = f"does not match --time-format {format_value(self._format)}."
            raise CellError(index, cell, reason) from None

    def _parse_numbers(self, cells: Sequence[str]) -> Array:
        if all(cell.isascii() and cell.isdigit() and len(cell) < 20 for cell in cells):
            with suppress(OverflowError):  # Nanoseconds need more digits than a float has.
                return normalize_numeric_times(np.array(list(map(int, cells)), np.int64))
        self._numbers.validate_cells(cells, self._hint)
        values = np.array(list(map(self._numbers.convert_cell, cells)))
        if not (is_finite := np.isfinite(values)).all():
            raise self._build_error(index := int(is_finite.argmin()), cells[index])
        return normalize_numeric_times(values)

    def _parse_dates(self, cells: Sequence[str]) -> Array:
        parts = list(map(_split_time, cells))
        days = self._resolve_days(cells, [day for day, _ in parts])
        seconds, nanoseconds = np.empty((2, len(cells)), np.int64)
        for index, (day, text) in enumerate(parts):
            if not (time_of_day := _parse_time_of_day(text)):
                raise self._build_error(index, cells[index])
            local = days[day] * _SECONDS_PER_DAY + time_of_day[0]
            seconds[index] = local - self._get_offset(time_of_day[2], local, index, cells[index])
            nanoseconds[index] = time_of_day[1]
        if (nanoseconds % 1000).any() and abs(seconds).max() < 2**63 // 10**9:
            return (seconds * 10**9 + nanoseconds).view("datetime64[ns]")
        return (seconds * 10**6 + nanoseconds // 1000).view("datetime64[us]")

    def _resolve_days(self, cells: Sequence[str], texts: list[str]) -> dict[str, int]:
        """Return the day of each text, under the one order of fields that fits them all."""
        candidates = {text: parse_date(text) for text in dict.fromkeys(texts)}
        for text, by_order in candidates.items():
            self._orders = [order for order in self._orders if order in by_order]
            if not self._orders:
                index = texts.index(text)
                reason = "has day and month in another order than the rows before."
                if not by_order:
                    raise self._build_error(index, text)
                raise CellError(index, text, reason, self._hint)
        for text, by_order in candidates.items():
            if len({by_order[order] for order in self._orders}) > 1:
                reason = f"could begin with the {' or the '.join(self._orders)}."
                raise CellError(index := texts.index(text), cells[index], reason, self._hint)
        days = {text: by_order[self._orders[0]] for text, by_order in candidates.items()}
        short_year_dates = {
            day: text for text, day in days.items() if not re.search(r"\d{4}", text)
        }
        if (
            short_year_dates
            and max(short_year_dates) - min(short_year_dates) > _MAX_SHORT_YEAR_SPAN
        ):
            index = texts.index(short_year_dates[max(short_year_dates)])
            raise CellError(index, cells[index], "has no century.", "Write years with four digits.")
        return days

    def _get_offset(self, zone: str, local_seconds: int, index: int, cell: str) -> int:
        """Return the seconds by which `zone` is ahead of UTC."""
        if zone not in self._zones:
            self._zones.add(zone)
            for name in self._zones & _COMPATIBLE_ZONES.keys():
                if self._zones - {name} - _COMPATIBLE_ZONES[name]:
                    reason = f"is in a column with {name}, which names several time zones."
                    raise CellError(index, cell, reason, "Write offsets, such as +01:00.")
        if zone in _ZONE_HOURS:
            return int(3600 * _ZONE_HOURS[zone])
        if match := _OFFSET.fullmatch(zone):
            return int(f"{match[1]}1") * (3600 * int(match[2]) + 60 * int(match[3] or 0))
        with suppress(LookupError, ValueError, OSError, OverflowError):
            offset = ZoneInfo(zone).utcoffset(_EPOCH + timedelta(seconds=local_seconds))
            return int(offset.total_seconds()) if offset else 0
        raise CellError(index, cell, f"has the unknown time zone {format_value(zone)}.", self._hint)
