"""A table that is read one row at a time, by the same rules as a file."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple, TextIO

import numpy as np

from kakure.core.errors import InputError, Location, format_value
from kakure.core.types import Array, Name
from kakure.data.parsing import cells
from kakure.data.parsing.numbers import NUMBER_LIKE_PATTERN, NumberParser
from kakure.data.parsing.times import TimeParser
from kakure.io.columns import ColumnRequest, get_covariate_schemas
from kakure.io.formats import dialect
from kakure.io.formats.fasta import is_fasta
from kakure.io.formats.parse_options import ParseOptions
from kakure.io.formats.records import NamedColumns

_MAX_HEAD_ROWS = 20  # The number of rows to buffer while none is clearly a data row.


class ParsedRow(NamedTuple):
    row_number: int
    cells: list[str]
    sequence_key: tuple[str, ...]
    time: np.generic | None  # None if there is no time column.
    values: list[Name | None]  # The model's features, and then its covariates.


class StreamingCsvReader(NamedColumns):
    """An iterable of the rows of standard input, parsed for the model of `request`."""

    name = "standard input"

    def __init__(self, text: TextIO, request: ColumnRequest, options: ParseOptions) -> None:
        self._request, self._options = request, options
        lines, head, n_rows = self._iterate_lines(text), list[str](), 0
        while n_rows < _MAX_HEAD_ROWS and (line := next(lines, "")):
            head.append(line)
            if line.strip() and not dialect.is_comment(line):
                n_rows += 1
                if self._ends_with_data_row(head):
                    break
        else:
            self._detect_dialect(head)
        self._lines = chain(head, lines)

    def _iterate_lines(self, text: TextIO) -> Iterator[str]:
        error = InputError(
            "line-by-line filtering reads only a table in UTF-8.",
            location=Location(file=self.name),
            hint="Name the file.",
        )
        try:
            if is_fasta(first := text.readline()):
                raise error
            yield from chain([first], text)
        except UnicodeError:
            raise error from None

    def _detect_dialect(self, lines: list[str]) -> None:
        csv_dialect = self._dialect = dialect.detect_dialect(self.name, lines, self._options)
        self.header, self.has_header = csv_dialect.header, csv_dialect.has_header
        self.notes = csv_dialect.notes
        vars(self).pop("_indices_by_name", None)
        selection = self._request.validate_selection(self, self._request.select_by_name(self))
        self._selection = selection
        self._parsers = [
            NumberParser(self._options.decimal, csv_dialect.default_marks) for _ in self.header
        ]
        columns = chain(selection.observed, *selection.covariates.values())
        schemas = get_covariate_schemas(self._request.model).values()
        alphabets = chain(
            self._request.model_symbols or (), *(schema.categories for schema in schemas)
        )
        self._columns = list(zip(columns, alphabets, strict=True))

    def _ends_with_data_row(self, head: list[str]) -> bool:
        """Return whether the last line is valid for the model, if later lines have its form."""
        with suppress(InputError):
            self._detect_dialect(head + head[-1:] * _MAX_HEAD_ROWS)
            for row_number, row in list(self._dialect.iterate_rows(self.name, head))[-1:]:
                pairs = zip(self._parse_values(row_number, row), self._columns, strict=True)
                present_cells = {cell.strip() for cell in row} - self._options.missing_symbols
                return (
                    not present_cells
                    or any(NUMBER_LIKE_PATTERN.fullmatch(str(cell)) for cell in present_cells)
                    or any(value in (symbols or (0, 1)) for value, (_, symbols) in pairs)
                )
        return False

    def __iter__(self) -> Iterator[ParsedRow]:
        by, time = self._selection.by, self._selection.roles.get("time")
        latest_times: dict[tuple[str, ...], Any] = {}
        time_parser = TimeParser(
            self._options.time_format, None if time is None else self._parsers[time]
        )
        previous_row: list[str] = []
        categorical_columns = {*by, *(column for column, symbols in self._columns if symbols)}
        are_all_numbers = (
            len(self._selection.observed) == len(self.header) and not categorical_columns
        )
        for row_number, row in self._dialect.iterate_rows(
            self.name, self._lines, True, are_all_numbers
        ):
            for column, previous_cell in enumerate(previous_row):
                is_total = column not in categorical_columns and dialect.TOTALS_PATTERN.fullmatch(
                    row[column].strip()
                )
                if is_total and NUMBER_LIKE_PATTERN.fullmatch(previous_cell):
                    raise self._build_cell_error(
                        row_number, row, column, dialect.TOTALS_ROW_REASON, dialect.TOTALS_ROW_HINT
                    )
            previous_row = row
            if "" in (sequence := tuple(cells.normalize_text(row[column]) for column in by)):
                empty_column = by[sequence.index("")]
                raise self._build_cell_error(
                    row_number, row, empty_column, "is empty, so the row is in no sequence."
                )
            row_time = (
                None
                if time is None
                else self._parse_cell(time_parser.parse_cells, row_number, row, time)
            )
            if (
                time is not None
                and sequence in latest_times
                and not row_time > latest_times[sequence]
            ):
                raise self._build_cell_error(
                    row_number, row, time, "is not later than the time before."
                )
            latest_times[sequence] = row_time
            yield ParsedRow(
                row_number, row, sequence, row_time, self._parse_values(row_number, row)
            )

    def _get_location(self, row_number: int, column: int) -> Location:
        return Location(file=self.name, row=row_number, column=self.header[column])

    def _build_cell_error(
        self, row_number: int, row: list[str], column: int, reason: str, hint: str | None = None
    ) -> InputError:
        location = self._get_location(row_number, column)
        return InputError(
            f"{format_value(row[column].strip())} {reason}", location=location, hint=hint
        )

    def _parse_cell(
        self,
        parse: Callable[[list[str]], Array | Sequence[float]],
        row_number: int,
        row: list[str],
        column: int,
    ) -> Any:
        try:
            return parse([row[column]])[0]
        except cells.CellError as error:
            location = self._get_location(row_number, column)
            raise InputError(error.reason, location=location, hint=error.hint) from None

    def _parse_values(self, row_number: int, row: list[str]) -> list[Name | None]:
        def parse_value(column: int, known_symbols: Sequence[Name] | None) -> Name | None:
            if known_symbols is not None:
                return cells.parse_symbols(
                    [row[column]], known_symbols, self._options.missing_symbols
                )[0]
            if row[column].strip().lower() in self._options.missing_number_literals:
                return math.nan
            value: float = self._parse_cell(
                self._parsers[column].parse_cells, row_number, row, column
            )
            return math.nan if value in self._options.missing_symbols else value

        return [parse_value(column, symbols) for column, symbols in self._columns]
