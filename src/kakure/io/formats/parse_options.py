"""Options for parsing a table, from the caller and the model."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from kakure.core.types import Name
from kakure.data.parsing.cells import MISSING_NUMBER_LITERALS, MISSING_SYMBOL_LITERALS


@dataclass(frozen=True)
class ParseOptions:
    """The expected names and symbols, followed by the arguments of `io.read`."""

    column_names: Collection[str]  # The columns that the table is expected to have.
    symbols: Collection[str]  # The model's symbols, which are data in any row.
    header: bool | None = None
    decimal: str | None = None
    units: bool = False
    wide: bool = False
    time_format: str | None = None
    missing_values: Sequence[Name] | None = None

    @cached_property
    def missing_symbols(self) -> frozenset[Name]:
        """The cells that are missing values in a categorical column."""
        if self.missing_values is None:
            return MISSING_SYMBOL_LITERALS
        return frozenset({"", *self.missing_values, *map(str, self.missing_values)})

    @cached_property
    def missing_number_literals(self) -> frozenset[str]:
        """The lower-case cells that are missing in a numeric column, except numeric codes."""
        literals = (value.lower() for value in self.missing_values or () if isinstance(value, str))
        return MISSING_NUMBER_LITERALS.union(literals)
