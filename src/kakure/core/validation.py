"""Validate parameters and options. `argument` is the name that an error reports."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kakure.core.errors import InputError, format_value, format_values
from kakure.core.types import Array, Floats, Mask, Name

MAX_MAGNITUDE = 1e150
"""The limit on observations and means, so that their squares are finite."""
SUM_TOLERANCE = 1e-13
"""A sum this close to 1 is not renormalized, so that a saved model loads bit for bit."""


def freeze_array[T: Array](array: T) -> T:
    """Make `array` read-only, and return it."""
    array.flags.writeable = False
    return array


def validate_integer(argument: str, value: object, minimum: int, maximum: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(
            f"expected an integer of {minimum} or more, got {format_value(value)}.",
            argument=argument,
        )
    if int(value) > maximum:
        raise InputError(
            f"{int(value):,} is more than the limit of {maximum:,}.", argument=argument
        )
    return int(value)


def validate_float(argument: str, value: object, minimum: float) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not minimum <= float(value) < math.inf
    ):
        raise InputError(
            f"expected a number of {minimum:g} or more, got {format_value(value)}.",
            argument=argument,
        )
    return float(value)


def validate_bool(argument: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"expected True or False, got {format_value(value)}.", argument=argument)
    return bool(value)


def validate_choice(argument: str, value: object, choices: Collection[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise InputError(
            f"{format_value(value)} is not one of {format_values(choices, 30)}.", argument=argument
        )
    return str(value)


def create_generator(seed: object, purpose: str = "") -> np.random.Generator:
    """Return a random generator whose stream depends on `seed` and `purpose`.

    With one stream for all purposes, a diagnostic would repeat the draws that generated its data.
    """
    if isinstance(seed, np.random.Generator):
        return seed
    return np.random.default_rng([validate_integer("seed", seed, 0), *purpose.encode()])


def validate_entries(argument: str, array: Floats, is_valid: Mask, requirement: str) -> None:
    """Raise for the first entry where `is_valid` is false, citing `requirement`."""
    if not is_valid.all():
        index = np.argwhere(~is_valid)[0]
        raise InputError(
            f"entry {index.tolist()} is {format_value(array[tuple(index)])}, but {requirement}.",
            argument=argument,
        )


def validate_array(
    argument: str, values: ArrayLike, shapes: Mapping[int, str], *, copy: bool = True
) -> Floats:
    """Return an array of finite floats. `shapes` maps each valid ndim to its description.

    Unless `copy`, the result may share its memory with `values`.
    """
    try:
        array = np.array(values, order="C", copy=copy or None)
        array = array.astype(np.float64, casting="same_kind", copy=False)
    except TypeError, ValueError:
        array = _convert_objects(argument, values)
    if array.ndim not in shapes or array.size == 0:
        raise InputError(
            f"expected shape {' or '.join(shapes.values())}, got {array.shape}.", argument=argument
        )
    validate_entries(argument, array, np.isfinite(array), "it must be a finite number")
    return array


def _convert_objects(argument: str, values: ArrayLike) -> Floats:
    """Convert values that NumPy stores as objects, such as fractions and decimals."""
    try:
        return np.array(np.array(values, dtype=object), dtype=np.float64, order="C")
    except TypeError, ValueError, OverflowError:
        reason = f"expected numbers, in rows of equal length, got {format_value(values)}."
        raise InputError(reason, argument=argument) from None


@np.errstate(over="ignore")
def validate_distributions(
    argument: str, rows: Floats, states: Sequence[Name] | None = None
) -> Floats:
    """Check that the last axis sums to 1, and renormalize rounded rows in place."""
    validate_entries(argument, rows, rows >= 0, "a probability cannot be negative")
    table = rows.reshape(-1, rows.shape[-1])
    sums = table.sum(axis=1)
    for i in (abs(sums - 1) > SUM_TOLERANCE).nonzero()[0]:
        try:
            normalize_row(
                argument, table[i], format_row_name(int(i), states) if rows.ndim > 1 else None
            )
        except InputError as error:
            if rows.ndim == 2 and np.allclose(rows.sum(axis=0), 1, atol=0.01):
                error.with_hint("Its columns sum to 1: is the matrix transposed?")
            raise
    return rows


def format_row_name(i: int, states: Sequence[Name] | None) -> str:
    return f"row {i} ({format_value(states[i])})" if states else f"row {i}"


def normalize_row(argument: str, row: Floats, row_name: str | None) -> None:
    """Scale `row` in place to sum to 1, or raise if rounding cannot explain its sum."""
    total = row.sum()
    if abs(total - 1) >= _get_rounding_tolerance(row):
        subject = f"{row_name} sums" if row_name else "the probabilities sum"
        raise InputError(f"{subject} to {total:.10g}, not 1.", argument=argument)
    row /= total


def _get_rounding_tolerance(row: Floats) -> float:
    """Return the maximum |sum - 1| of a row that was rounded to two or more decimals."""
    for decimals in range(2, 7):
        if np.allclose(row, row.round(decimals), rtol=1e-7, atol=0):
            return min(0.499 * 10.0**-decimals * len(row), 0.025)
    return 1e-6


def _convert_names(argument: str, values: Iterable[Any]) -> tuple[Name, ...]:
    """Return `values` as Python strings and finite numbers."""
    result = tuple(values)
    if set(map(type, result)) <= {str, int}:
        return result
    result = tuple(value.item() if isinstance(value, np.generic) else value for value in result)
    for i, value in enumerate(result):
        if not (
            isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
        ):
            raise InputError(
                f"entry {i} is {format_value(value)}, not a string or a number.", argument=argument
            )
    return result


def normalize_names(argument: str, values: Iterable[object]) -> tuple[Name, ...]:
    """Return names from data, with 1.0 as 1: a missing value makes an integer column float."""
    names = _convert_names(argument, values)
    return tuple(int(v) if isinstance(v, float) and v.is_integer() else v for v in names)


def sort_names(names: Iterable[Name]) -> list[Name]:
    """Return the sorted numbers, followed by the sorted strings."""
    return sorted(names, key=lambda item: (isinstance(item, str), item))


def validate_keywords(keywords: Iterable[str], *option_types: type) -> None:
    """Raise `TypeError`, as Python does, for a keyword that is in none of the TypedDicts."""
    for keyword in keywords:
        if not any(
            keyword in vars(option_type)["__optional_keys__"] for option_type in option_types
        ):
            raise TypeError(f"got an unexpected keyword argument {keyword!r}")


def validate_names(
    argument: str, values: Iterable[object], count: int, noun: str
) -> tuple[Name, ...]:
    """Return `count` distinct strings or numbers. `noun` says what they name, for an error."""
    if not isinstance(values, Iterable) or isinstance(values, set | frozenset):
        raise InputError(
            f"expected a list of names in order, got {format_value(values)}.", argument=argument
        )
    result = _convert_names(argument, values)
    if len(result) != count:
        raise InputError(f"got {len(result)} names for {count} {noun}.", argument=argument)
    if len(set(result)) != count:
        raise InputError(
            f"{format_value(Counter(result).most_common(1)[0][0])} appears twice.",
            argument=argument,
        )
    return result
