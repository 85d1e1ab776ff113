"""Errors for invalid input. Their parts are fields, so that each interface can adapt them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

lazy import numpy as np

from kakure.core.pickling import Fields, Picklable


@dataclass(frozen=True, kw_only=True)
class Location(Picklable):
    """Where an invalid value is, in the terms of the input. Unused fields are None."""

    file: str | None = None
    record: object = None
    line: int | None = None
    row: int | None = None
    group: tuple[str, object] | None = None  # The `by` column, and its value in that row.
    sequence: int | None = None
    position: int | None = None
    position_unit: str = "position"  # Or what a text file counts, such as "word".
    column: str | None = None
    feature: int | None = None

    def __str__(self) -> str:
        parts = []
        for name in "record", "line", "row", "sequence", "position", "column", "feature":
            if (value := getattr(self, name)) is not None:
                part = f"{self.position_unit if name == 'position' else name} {format_value(value)}"
                if name == "row" and self.group:
                    part += f" ({self.group[0]} {format_value(self.group[1])})"
                parts.append(part)
        return ": ".join(filter(None, [self.file, ", ".join(parts)]))


class InputError(Picklable, ValueError):
    """An argument or a file is invalid.

    The message is "argument: location: reason hint", without the parts that are None.

    Attributes
    ----------
    argument : str or None
        The parameter or command-line option that has the invalid value.
    location : Location or None
        The `file`, `row`, `sequence`, `position` or `column` of that value.
    reason : str
        Why the value is invalid.
    hint : str or None
        A remedy.
    """

    def __init__(
        self,
        reason: str,
        *,
        argument: str | None = None,
        location: Location | None = None,
        hint: str | None = None,
    ) -> None:
        super().__init__(reason)
        self.reason, self.argument, self.location, self.hint = reason, argument, location, hint

    def __str__(self) -> str:
        text = f"{self.reason} {self.hint}" if self.hint else self.reason
        return ": ".join(map(str, filter(None, [self.argument, self.location, text])))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def _to_fields(self) -> Fields:
        return vars(self)

    @classmethod
    def _from_fields(cls, fields: Fields) -> Self:
        error = cls.__new__(cls, fields["reason"])
        vars(error).update(fields)
        return error

    @classmethod
    def _get_pickled_type(cls) -> str | type:
        """Return the name of the nearest class of this module, unless `cls` is a user's."""
        if not cls.__module__.startswith("kakure."):
            return cls
        return next(base.__name__ for base in cls.__mro__ if base.__module__ == __name__)

    def with_hint(self, hint: str | None) -> Self:
        """Set `hint`, and return this error."""
        self.hint = hint
        return self

    def with_argument(self, argument: str | None) -> Self:
        """Set `argument`, and return this error."""
        self.argument = argument
        return self

    def with_location(self, location: Location | None) -> Self:
        """Set `location`, and return this error."""
        self.location = location
        return self


class ObservationError(InputError):
    """One observation is invalid. `step` is its row in `x`, counting through all the sequences."""

    def __init__(
        self,
        reason: str,
        step: int,
        feature: int | None = None,
        *,
        argument: str = "x",
        location: Location | None = None,
        hint: str | None = None,
    ) -> None:
        location = location or Location(position=step)
        super().__init__(reason, argument=argument, location=location, hint=hint)
        self.step, self.feature = step, feature

    def with_step(self, step: int, location: Location) -> Self:
        """Set `step` and `location`, and return this error."""
        self.step = step
        return self.with_location(location)


class RowError(ObservationError):
    """A row's time, key or covariate is invalid. `reason` names the column."""


class ImpossibleSequenceError(ObservationError):
    """The model gives a sequence probability 0, so it has no path and no posteriors."""


def format_value(value: object) -> str:
    """Return a user's value as it appears in a message, in at most 60 characters."""
    if isinstance(value, np.generic | np.ndarray) and value.size == 1:
        value = value.item()
    text = f'"{repr(value)[1:-1]}"' if isinstance(value, str) else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def format_values(values: Iterable[object], max_count: int = 10) -> str:
    """Return the first `max_count` values, separated by commas."""
    values = list(values)
    suffix = f" and {len(values) - max_count:,} more" if len(values) > max_count else ""
    return ", ".join(map(format_value, values[:max_count])) + suffix
