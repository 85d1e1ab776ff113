"""Detect columns that identify or annotate rows, which a fit excludes by default."""

import re
from collections.abc import Mapping, Sequence
from datetime import date, time, timedelta

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kakure.core.errors import InputError, format_value
from kakure.core.types import Array, Floats
from kakure.data.parsing.cells import MISSING_NUMBER_LITERALS, are_booleans
from kakure.data.parsing.numbers import find_common_decimal_mark, is_number, parse_number_unchecked
from kakure.data.parsing.times import is_date
from kakure.data.values import is_missing

SAMPLE_SIZE = 1000
_MIN_TREND_STEPS = 9  # Ten independent values are in order once in 1.8 million columns.
_MIN_EVEN_STEPS = 4
_MIN_SPARSE_SYMBOLS = 20
_SPACING_TOLERANCE = 0.02  # Relative. Twelfths of a year are rounded.
_MIN_EPOCH_TIME = 1e8
_YEAR_PATTERN = re.compile(r"[12]\d{3}(\.0)?")
_FLOAT_LITERAL_PATTERN = re.compile(r"-?\d++(?:\.\d++)?(?:[eE][-+]?\d++)?", re.ASCII)
_TIME_OF_DAY_PATTERN = re.compile(r"\d\d?:\d\d.*")
# A number with a unit or a qualifier, such as 3 kg, <5 or CHF 1.50.
_MEASUREMENT_PATTERN = re.compile(r"\W*\d[\d.,]*\s*(?:\D+[23]?)?|\D*\d[\d,]*[.,]\d+\D*")


class _AmbiguousColumnError(InputError):
    """A column may be an identifier or a measurement. `reason` describes its pattern."""


def select_sample_rows(
    lengths: Array, rows: Array | None, times: Array | None
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the rows of the first `SAMPLE_SIZE` steps in time order, and the sequence of each.

    `rows` concatenates the rows of the sequences, or is None if they are consecutive.
    """
    lengths = lengths[: np.searchsorted(lengths.cumsum(), SAMPLE_SIZE) + 1]
    lengths = np.minimum(lengths, SAMPLE_SIZE) if times is None else lengths
    sequences = np.arange(len(lengths)).repeat(lengths)
    rows = np.arange(len(sequences)) if rows is None else rows[: len(sequences)]
    if times is not None:
        rows = rows[np.lexsort((times[rows], sequences))]
    return rows[:SAMPLE_SIZE], sequences[:SAMPLE_SIZE]


def find_identifiers[Key](
    argument: str,
    columns: Mapping[Key, tuple[str, Sequence[object]]],
    sequences: ArrayLike,
    hint: str,
) -> list[Key]:
    """Return the keys of the columns of dates, names, remarks or counters.

    `columns` has the name of each column and its values in the rows of `select_sample_rows`, and
    `sequences` the sequence index of each of those rows. An ambiguous column raises an error with
    `argument` and `hint`.
    """
    keys = []
    for key, (name, values) in columns.items():
        try:
            keys += [key] * (_is_key(name, values) or _is_identifier(values, np.asarray(sequences)))
        except _AmbiguousColumnError as error:
            reason = f"column {format_value(name)} {error.reason}, so it may not be a measurement."
            raise InputError(reason, argument=argument, hint=hint) from None
    return keys


def _is_key(name: str, values: Sequence[object]) -> bool:
    """Detect a year or an ID by name, as its sample may be constant or unordered."""
    if (name := name.strip().casefold()) in ("year", "yr"):
        return all(_YEAR_PATTERN.fullmatch(str(value).strip()) for value in values[:50])
    return name == "id" and not any("." in str(value) for value in values[:50])


def _is_identifier(values: Sequence[object], sequences: Array) -> bool:
    is_present = [
        not (
            value.strip().lower() in MISSING_NUMBER_LITERALS
            if type(value) is str
            else is_missing(value)
        )
        for value in values
    ]
    present = [value for value, has_value in zip(values, is_present, strict=True) if has_value]
    if not present or isinstance(present[0], bool):
        return False
    if isinstance(present[0], date | time | timedelta):
        return True
    if all(isinstance(value, int | float) for value in present):
        return _is_counter(np.array(present, float), sequences[is_present])
    cells = [str(value).strip() for value in present]
    if all(map(_FLOAT_LITERAL_PATTERN.fullmatch, cells)):  # Skip the slow general parser.
        return _is_counter(np.array(list(map(float, cells))), sequences[is_present])
    is_numeric = list(map(is_number, cells))
    if 2 * sum(is_numeric) > len(cells):
        decimal = find_common_decimal_mark(cells)
        numbers = [
            parse_number_unchecked(cell, decimal)
            for cell, is_valid in zip(cells, is_numeric, strict=True)
            if is_valid
        ]
        return _is_counter(np.array(numbers), sequences[is_present][is_numeric])
    return _is_label(cells, len(values))


def _is_label(cells: list[str], row_count: int) -> bool:
    """Return whether text is dates, names that never repeat, or remarks on a few rows."""
    head = cells[:50]
    if all(is_date(cell) or _TIME_OF_DAY_PATTERN.fullmatch(cell) for cell in head):
        return True
    if are_booleans(cells) or 2 * sum(map(bool, map(_MEASUREMENT_PATTERN.fullmatch, head))) > len(
        head
    ):
        return False
    distinct_count = len(set(cells))
    if 2 * len(cells) >= row_count:
        return distinct_count == len(cells)
    if len(cells) >= max(_MIN_SPARSE_SYMBOLS, 5 * distinct_count) and distinct_count > 1:
        raise _AmbiguousColumnError("is text that is mostly empty")
    return True


def _is_counter(numbers: Floats, sequences: Array) -> bool:
    if not np.isfinite(numbers).all() or abs(numbers).max() > 1e300:
        return False
    differences = np.diff(numbers)[sequences[1:] == sequences[:-1]]
    if len(differences) < 2 or not differences.any():
        return False
    differences = (
        differences if (differences > 0).sum() >= (differences < 0).sum() else -differences
    )
    is_integer, is_long = bool((numbers % 1 == 0).all()), len(differences) >= _MIN_TREND_STEPS
    if differences.min() > 0:
        is_evenly_spaced = np.ptp(differences) <= _SPACING_TOLERANCE * differences.min()
        # Three or four rows count only as 0, 1, 2 or 1, 2, 3, or as years.
        is_index = is_integer and (differences == 1).all() and not 1 < numbers.min() < 1000
        if is_index or (is_evenly_spaced and len(differences) >= _MIN_EVEN_STEPS):
            return True
        # Other increasing integers may be a cumulative measurement.
        is_grid = (differences == differences.min()).mean() > 0.7
        is_time = numbers.min() >= _MIN_EPOCH_TIME or 1500 <= numbers.min() <= numbers.max() <= 2200
        if is_integer and is_long and (is_grid or is_time):
            return True
        if is_long:
            raise _AmbiguousColumnError("only rises or only falls")
    elif is_integer and is_long and numbers.max() > 1:
        changes = differences[differences != 0]
        if changes.min() > 0 and (changes.max() == 1 or len(changes) >= _MIN_TREND_STEPS):
            raise _AmbiguousColumnError("counts up or down in runs of equal values")
        is_mostly_counting = (differences == 1).mean() > 0.7 and not np.isin(
            differences, (0, -1)
        ).any()
        if is_mostly_counting and differences.max() == 1:
            raise _AmbiguousColumnError("counts up or down and then restarts")
    return False
