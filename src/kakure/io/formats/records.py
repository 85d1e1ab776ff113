"""The interface of every input format: rows of named columns, and each row's file location."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cached_property

import numpy as np
lazy import pyarrow as pa

from kakure.core.errors import InputError, Location, format_value, format_values
from kakure.core.types import Array, Integers, Name
from kakure.data.parsing.cells import casefold_name, normalize_text
from kakure.data.values import attach_symbols
from kakure.io.database import Database, NamedArrays, Relation


class NamedColumns:
    """The columns of an input, with lookup by name."""

    name: str
    header: list[str]
    has_header = True
    """Whether the names come from the file, as opposed to being generated."""
    observable_columns: Sequence[int] | None = None
    """The columns that can be observations, if the format restricts them."""

    @cached_property
    def _indices_by_name(self) -> dict[tuple[bool, str], list[int]]:
        """The column indices, keyed by (is_case_sensitive, name)."""
        indices: dict[tuple[bool, str], list[int]] = {}
        for index, name in enumerate(self.header):
            for key in (True, normalize_text(name)), (False, casefold_name(name)):
                indices.setdefault(key, []).append(index)
        return indices

    def find_matching_columns(self, column: str) -> list[int]:
        """Return the indices of the columns with this name, ignoring case if none is exact."""
        exact = self._indices_by_name.get((True, normalize_text(column)))
        return exact or self._indices_by_name.get((False, casefold_name(column)), [])

    def get_default_roles(self, model_roles: dict[str, str]) -> dict[str, str]:
        """Return the default column names for `by` and `time`, given those of the model."""
        return model_roles

    def find_column(self, column: str) -> int:
        """Return the index of the only column with this name, or raise `InputError`."""
        indices = self.find_matching_columns(column)
        if len(indices) > 1:
            raise InputError(
                f"{len(indices)} columns are named {format_value(column)}.",
                location=Location(file=self.name),
            )
        if not indices:
            names = {casefold_name(name): name for name in self.header}
            similar = [names[name] for name in get_close_matches(casefold_name(column), names, 1)]
            hint = (
                f"Did you mean {format_value(similar[0])}?"
                if similar
                else f"It has {format_values(self.header)}."
            )
            raise InputError(
                f"there is no column {format_value(column)}.",
                location=Location(file=self.name),
                hint=hint,
            )
        return indices[0]


class Records(NamedColumns, ABC):
    """One file, with a row for each step."""

    format_name: str
    """The format's name, for messages."""
    sequence_names: list[str | int]
    """The name of each sequence that the format itself delimits."""
    lengths: Integers
    notes: Sequence[str] = ()
    """Assumptions about the file, to report to the user."""

    @abstractmethod
    def read_symbols(self, column: int, known_symbols: Sequence[Name] | None) -> Array:
        """Return a dictionary-encoded column, mapping cells to `known_symbols` where they match."""

    @abstractmethod
    def get_location(self, row: int, column: int | None = None) -> Location:
        """Return the location in the file of a zero-based row, and optionally of a column."""

    @abstractmethod
    def to_relation(self, database: Database, infer_types: bool) -> Relation:
        """Return the input columns. With `infer_types`, text that is numeric is cast to numbers."""

    def to_arrow(self, database: Database) -> pa.Table:
        """Return the input columns as an Arrow table."""
        return database.fetch_arrow(self.to_relation(database, True))

    def build_unsupported_error(self, argument: str) -> InputError:
        """Return the error for an argument that does not apply to this format."""
        reason = f"{self.name} is {self.format_name}, which does not support this option."
        return InputError(reason, argument=argument)

    def locate_row(self, row: int) -> tuple[str | int, int]:
        """Return the name of a row's sequence, and the row's one-based position in it."""
        ends = self.lengths.cumsum()
        i = int(np.searchsorted(ends, row, side="right"))
        return self.sequence_names[i], int(row - ends[i] + self.lengths[i] + 1)


class TokenRecords(Records):
    """A format that itself defines the sequences and the column of observations."""

    observed_column: int
    """The column of observations."""
    has_selectable_columns = False
    """Whether the other columns can be selected as observations or labels."""

    def build_position_columns(self) -> NamedArrays:
        """Return the first two columns: each row's sequence name and one-based position."""
        sequences = np.arange(len(self.lengths), dtype=np.int32).repeat(self.lengths)
        positions = np.arange(1, len(sequences) + 1)
        positions -= (self.lengths.cumsum() - self.lengths).repeat(self.lengths)
        return [
            (self.header[0], attach_symbols(sequences, self.sequence_names)),
            (self.header[1], positions),
        ]
