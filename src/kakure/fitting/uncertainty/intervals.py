"""Result classes for standard errors and confidence intervals."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kakure.core import validation
from kakure.core.display import DisplayTable, FormattedValue, render_html, render_text
from kakure.core.errors import InputError, format_value, format_values
from kakure.core.pickling import Picklable
from kakure.core.types import Floats, Integers
from kakure.core.validation import freeze_array
from kakure.fitting.uncertainty.information import compute_norms
from kakure.fitting.uncertainty.parameter_space import EstimateStatus
from kakure.inference.model_parts import get_parts
from kakure.model import description
from kakure.model.hmm import HMM

_STATUS_NAMES = np.array([status.name.lower().replace("_", " ") for status in EstimateStatus])
_STATUS_NOTES = frozendict(
    {
        "boundary": "the estimate is at a bound. The other intervals treat it as fixed.",
        "not smooth": "the likelihood has a kink at the estimate. The bootstrap gives an interval.",
        "undetermined": "other values explain these data as well.",
        "collapsed": "the state has tied or too few values, so its variance is at the floor.",
    }
)
_NUMBER_KEYS = "value", "error", "low", "high"
_MAX_ROWS = 200


def validate_level(level: float) -> float:
    if not 0 < validation.validate_float("level", level, 0) < 1:
        raise InputError(
            f"expected a probability between 0 and 1, such as 0.95, got {level}.", argument="level"
        )
    return float(level)


@dataclass(frozen=True, eq=False)
class Estimate(Picklable):
    """Arrays in the shape of one parameter. Errors and bounds are NaN unless "estimated"."""

    value: Floats
    """The fitted values."""
    error: Floats
    """The standard errors."""
    low: Floats
    """The lower bounds of the intervals."""
    high: Floats
    """The upper bounds of the intervals."""
    status: NDArray[np.str_]
    """Each is "estimated", "fixed", "boundary", "not smooth", "undetermined" or "collapsed"."""
    root: Floats = field(repr=False)
    """A covariance factor with one more axis: two entries' covariance is their dot product."""

    @classmethod
    def from_covariance_factor(
        cls, value: Floats, factor: Floats, bounds: Floats, status: Integers
    ) -> Self:
        is_estimated = status == EstimateStatus.ESTIMATED
        factor = freeze_array(np.where(is_estimated[..., None], factor, 0))
        error, low, high = (
            freeze_array(np.where(is_estimated, a, np.nan))
            for a in (compute_norms(factor), *bounds)
        )
        return cls(value, error, low, high, _STATUS_NAMES[status], factor)


@dataclass(frozen=True, eq=False, repr=False)
class Intervals(Mapping[str, Estimate], Picklable):
    """An `Estimate` for each parameter, by name. Print it for the table."""

    model: HMM
    """The fitted model."""
    _estimates: dict[str, Estimate]
    level: float
    """The confidence level, such as 0.95."""
    method: str
    """A description of how the intervals were computed."""

    def __getitem__(self, name: str) -> Estimate:
        if name not in self._estimates:
            raise KeyError(
                f"{format_value(name)} is not one of {format_values(self._estimates, 30)}"
            )
        return self._estimates[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._estimates)

    def __len__(self) -> int:
        return len(self._estimates)

    def records(self) -> list[dict[str, Any]]:
        """Return a row for each entry that is not fixed, as data frame constructors accept.

        Returns
        -------
        list of dict
            The keys are "parameter", "state", "of", "value", "error", "low", "high" and "status".
        """
        return [
            dict(zip(("parameter", "state", "of"), labels, strict=True))
            | {
                column: getattr(estimate, column)[index].item()
                for column in (*_NUMBER_KEYS, "status")
            }
            for name, estimate in self.items()
            for index in map(tuple, np.argwhere(estimate.status != "fixed"))
            for labels in [description.describe_entry(get_parts(self.model), name, index)]
        ]

    def build_sections(self) -> list[DisplayTable | str]:
        records = self.records()
        rows = [
            [
                row["parameter"],
                row["state"],
                row["of"],
                *map(
                    FormattedValue,
                    (row[key] for key in _NUMBER_KEYS),
                    _format_numbers(row),
                    strict=True,
                ),
                _format_status(row["status"]),
            ]
            for row in records[:_MAX_ROWS]
        ]
        header = ["parameter", "state", "of", "estimate", "std. error", "low", "high", ""]
        statuses = {row["status"] for row in records}
        notes = [
            f"{status}: {note}" for status, note in _STATUS_NOTES.items() if status in statuses
        ]
        if len(records) > _MAX_ROWS:
            notes.insert(0, f"And {len(records) - _MAX_ROWS:,} more, which records() lists.")
        table = DisplayTable(f"{100 * self.level:g}% intervals, from {self.method}", header, rows)
        return [table, "\n".join(notes)] if notes else [table]

    def __repr__(self) -> str:
        return render_text(self.build_sections())

    def _repr_html_(self) -> str:
        return render_html(self.build_sections())


def _format_status(status: str) -> str:
    return "" if status == "estimated" else status


def _format_numbers(row: dict[str, Any]) -> list[str]:
    """Format the value, error and bounds to the third significant digit of the error."""
    value, error = row["value"], row["error"]
    if not error > 0:
        # EM only approaches a boundary.
        value = round(value, 8) if row["status"] == "boundary" else value
        return [f"{value:.4g}", "", "", ""]
    last_digit = math.floor(math.log10(error)) - 2

    def format_number(number: float) -> str:
        if -9 <= last_digit <= 6 and abs(number) < 1e15:
            return f"{number:.{max(-last_digit, 0)}f}"
        exponent = math.floor(math.log10(abs(number))) if 0 < abs(number) < math.inf else last_digit
        return f"{number:.{min(max(exponent - last_digit, 0), 15)}e}"

    return [format_number(number) for number in (value, error, row["low"], row["high"])]
