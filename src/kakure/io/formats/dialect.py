"""Detection of a CSV file's separator, header and first data row, from its first lines."""

import csv
import importlib.util
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import islice
from types import ModuleType
from typing import NamedTuple
lazy import _csv

from kakure.core.errors import InputError, Location, format_values
from kakure.data.parsing.cells import PLAIN_NUMBER_PATTERN, casefold_name
from kakure.data.parsing.numbers import choose_default_marks
from kakure.io.formats.header import CellRows, detect_header, detect_units, resembles_column
from kakure.io.formats.parse_options import ParseOptions
from kakure.io.limits import MAX_COLUMNS, MAX_LINE_LENGTH, require_at_most

SEPARATORS = "\t;|, "
TOTALS_PATTERN = re.compile(r"(grand )?(totals?|sum|average|mean):?", re.IGNORECASE)
TOTALS_ROW_REASON = "marks a row of totals, not an observation."
TOTALS_ROW_HINT = "Remove it."
_SEPARATOR_DECLARATION_PATTERN = re.compile(r'"?sep=(.)"?\s*')  # Excel's optional first line.
_SEPARATING_COMMA_PATTERN = re.compile(r"(?<!\d),|,(?!\d)")
_MAX_DECIMAL_SAMPLE_CELLS = 5000


class CsvDialect(NamedTuple):
    separator: str
    quote: str
    first_row: list[str]
    has_header: bool  # Whether `first_row` is a header.
    skipped_row_count: int  # The number of rows above the data.
    default_marks: Mapping[str, str]  # The `defaults` of `NumberParser`.
    is_header_certain: bool = True  # False if `first_row` and the rows below are all text.
    notes: tuple[str, ...] = ()
    is_ambiguous: bool = False  # One column with decimal commas, or two under a title.
    has_short_rows: bool = False

    @property
    def header(self) -> list[str]:
        return self.first_row if self.has_header else generate_column_names(len(self.first_row))

    def iterate_rows(
        self,
        file_name: str,
        lines: Iterable[str],
        strict: bool = False,
        rejects_empty_rows: bool = False,
    ) -> Iterator[tuple[int, list[str]]]:
        """Yield each data row of `lines`, with its row number as in a spreadsheet.

        An empty row between data rows is skipped or, with `rejects_empty_rows`, an error.
        """
        width = len(self.first_row)
        reader = create_csv_reader(lines, self.separator, self.quote, strict)
        has_data, empty_row_number = False, None
        try:
            for row_number, row in islice(enumerate(reader, 1), self.skipped_row_count, None):
                is_blank = not any(map(str.strip, row)) and not len(row) == width == 1
                if is_blank and has_data and rejects_empty_rows and max(len(row), 1) == width:
                    empty_row_number = empty_row_number or row_number
                if is_blank or (len(row) != width and is_comment(row[0])):
                    continue
                if empty_row_number:
                    raise InputError(
                        "the row is empty.",
                        location=Location(file=file_name, row=empty_row_number),
                        hint="For a missing step, write NA in it. Otherwise, remove it.",
                    )
                has_data = True
                if any(map(str.strip, row[width:])) or len(row) == 1 < width:
                    count = f"{len(row)} cells" if len(row) > 1 else "one cell"
                    raise InputError(
                        f"the row has {count}, but the table has {width} columns.",
                        location=Location(file=file_name, row=row_number),
                    )
                yield row_number, (row + [""] * width)[:width]
        except _load_csv_module().Error as error:
            raise InputError(
                f"the line is not valid CSV: {error}.",
                location=Location(file=file_name, line=reader.line_num),
            ) from None


def generate_column_names(width: int) -> list[str]:
    """Return "1", "2", ..., the column names of a table without a header."""
    return [str(i + 1) for i in range(width)]


@cache
def _load_csv_module() -> ModuleType:
    """Return a private instance of the `_csv` module, whose field size limit is global state."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None
    assert spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.field_size_limit(MAX_LINE_LENGTH)
    return module


def create_csv_reader(
    lines: Iterable[str], separator: str, quote: str, strict: bool = False
) -> _csv.Reader:
    reader: _csv.Reader = _load_csv_module().reader(
        ("\n" if line.isspace() else line for line in lines),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )
    return reader


def is_comment(line: str) -> bool:
    return line.startswith(("# ", "##"))


def detect_dialect(
    file_name: str,
    lines: list[str],
    options: ParseOptions,
    quote: str = '"',
    separators: str = SEPARATORS,
) -> CsvDialect:
    """Detect the separator, the first row, whether it is a header, and a row of units below it."""
    lines = ["\n" if is_comment(line) else line for line in lines]
    if (
        lines
        and (declaration := _SEPARATOR_DECLARATION_PATTERN.fullmatch(lines[0]))
        and declaration[1] in separators
    ):
        lines[0], separators = "\n", declaration[1]
    if options.decimal == "," and not any(map(_SEPARATING_COMMA_PATTERN.search, lines)):
        separators = separators.replace(",", "") or separators
    try:
        rows_by_separator = {
            s: [list(map(str.strip, r)) for r in create_csv_reader(lines, s, quote)]
            for s in separators
        }
    except _load_csv_module().Error as error:
        raise InputError(
            f"the file is not valid CSV: {error}.", location=Location(file=file_name)
        ) from None
    separator = _detect_separator(rows_by_separator, lines)
    rows = rows_by_separator[separator]
    names = {
        casefold_name(n) for n in options.column_names if not PLAIN_NUMBER_PATTERN.fullmatch(n)
    }
    if not (modal_width := _find_modal_width(rows)):
        raise InputError("there are no rows of data.", location=Location(file=file_name))
    first_index = _find_first_row(rows, min(modal_width, 2) if options.wide else modal_width, names)
    is_ambiguous = False
    width = (
        max(map(_get_filled_width, rows))
        if options.wide
        else max(_get_filled_width(rows[first_index]), modal_width)
    )
    require_at_most(width, MAX_COLUMNS, "columns", location=Location(file=file_name))
    first_row = (rows[first_index] + [""] * width)[:width]
    if (
        not options.wide
        and (header_index := _find_short_header(rows, first_index, modal_width, names)) is not None
    ):
        # R omits the name of its row-name column. But a cell may also contain a comma or a space.
        is_one_column = modal_width == 2 and (
            options.decimal == "," or not _has_row_numbers(rows[first_index:])
        )
        if separator not in ", " or lines[first_index].startswith('"'):
            first_index, first_row = header_index, ["", *rows[header_index]]
        elif is_one_column and (separator == " " or _are_numbers(rows[first_index])):
            is_ambiguous = separator == "," and options.decimal != ","
            separator, first_index, first_row, rows = "\t", header_index, rows[header_index], []
        elif (
            modal_width > 2
            or _has_row_numbers(rows[first_index:])
            or _has_names(rows[header_index], names)
        ):
            raise InputError(
                f"the row has {modal_width} cells, but the header has {modal_width - 1}.",
                location=Location(file=file_name, row=first_index + 1),
                hint="If the first holds row names, name that column too. "
                f'If cells contain "{separator}", put them in quotes.',
            )
    rows_by_number = {
        i: row for i, row in enumerate(rows[first_index + 1 :], first_index + 2) if any(row)
    }
    data_rows = list(rows_by_number.values())
    location = Location(file=file_name, row=first_index + 1)
    is_header = detect_header(location, first_row, data_rows, options)
    skipped_row_count, notes = first_index + 1, tuple[str, ...]()
    if is_header is False:
        skipped_row_count = _find_first_data_row(file_name, rows, first_index, options)
    elif rows_by_number and detect_units(
        replace(location, row=min(rows_by_number)), first_row, data_rows, options
    ):
        skipped_row_count = min(rows_by_number)
        notes = (f"took row {skipped_row_count} for units. If it is data, give --header.",)
    cells = islice(
        (cell for row in rows[skipped_row_count:] for cell in row), _MAX_DECIMAL_SAMPLE_CELLS
    )
    return CsvDialect(
        separator,
        quote,
        first_row,
        has_header=is_header is not False,
        skipped_row_count=skipped_row_count,
        default_marks=choose_default_marks(cells, separator),
        is_header_certain=is_header is not None,
        notes=() if options.units else notes,
        is_ambiguous=is_ambiguous,
        # The last row may be truncated, as `lines` is only the head of the file.
        has_short_rows=any(len(row) < width for row in data_rows[:-1]),
    )


def _find_first_data_row(
    file_name: str, rows: CellRows, first_index: int, options: ParseOptions
) -> int:
    """Return the index of the first data row of a table without a header.

    A row above `first_index` that has all its separators may be data with empty cells.
    """
    for index, row in enumerate(rows[:first_index]):
        if any(row) and len(row) == len(rows[first_index]) > 1:
            column = [other[0] for other in rows[first_index:] if other]
            if options.header is False or resembles_column(row[0], column, options):
                return index
            raise InputError(
                f"{format_values(row)} could be a title or data.",
                location=Location(file=file_name, row=index + 1),
                hint="If it is data, give --no-header. If it is a title, remove it.",
            )
    return first_index


def _detect_separator(rows_by_separator: dict[str, CellRows], lines: list[str]) -> str:
    """Return the separator that splits the most rows into the same number of cells."""

    def count_consistent_rows(separator: str) -> float:
        rows = [row for row in rows_by_separator[separator] if any(row)]
        if separator == " ":  # Cells may contain spaces, so require numbers or quotes as evidence.
            if any(
                _find_modal_width(rows_by_separator[other]) > 1
                for other in rows_by_separator
                if other != " "
            ):
                return 0
            if not any('" "' in line for line in lines):
                numeric = [row for row in rows if any(map(PLAIN_NUMBER_PATTERN.fullmatch, row))]
                rows = numeric if 2 * _find_mode(map(len, numeric))[1] >= len(rows) else []
        width, count = _find_mode(map(len, rows))
        return count if width > 1 else 0.5 * (separator == ",")

    return max(rows_by_separator, key=count_consistent_rows)


def _find_first_row(rows: CellRows, modal_width: int, names: set[str]) -> int:
    """Return the index of the table's first row, below any title.

    That row fills the last column or most columns, or is numeric. One of the next rows takes
    precedence if it has the expected `names`, except in a single text column, where it may be data.
    """

    def is_table_row(row: list[str]) -> bool:
        is_mostly_filled = len(row) >= modal_width and 2 * sum(map(bool, row)) > modal_width
        return _get_filled_width(row) >= modal_width or is_mostly_filled or _are_numbers(row)

    first_index = next(i for i, row in enumerate(rows) if is_table_row(row))
    for i in range(first_index, min(first_index + 5, len(rows))):
        if _has_names(rows[i], names) and (
            modal_width > 1 or any(map(_are_numbers, rows[i + 1 :][:1]))
        ):
            return i
    # In a single numeric column, a blank line separates a title from the header.
    start = next((i for i, row in enumerate(rows) if _are_numbers(row)), 0)
    has_title = (
        modal_width == 1
        and first_index < start - 2
        and any(rows[start - 1])
        and not any(rows[start - 2])
    )
    return start - 1 if has_title else first_index


def _find_short_header(
    rows: CellRows, first_index: int, modal_width: int, names: set[str]
) -> int | None:
    """Return the index of a header above `first_index` that is one cell short, or None."""
    header_index = max((i for i in range(first_index) if any(rows[i])), default=None)
    if (
        header_index is None
        or len(rows[header_index]) != modal_width - 1
        or _has_names(rows[first_index], names)
    ):
        return None
    is_header = any(map(PLAIN_NUMBER_PATTERN.fullmatch, rows[first_index])) or _has_names(
        rows[header_index], names
    )
    return header_index if is_header else None


def _are_numbers(row: list[str]) -> bool:
    return any(row) and all(map(PLAIN_NUMBER_PATTERN.fullmatch, filter(None, row)))


def _has_row_numbers(rows: CellRows) -> bool:
    """Return whether the rows begin with 1, 2, 3, ..., which are R's default row names."""
    first_cells = [row[0] for row in rows if any(row)]
    return len(first_cells) > 2 and first_cells == generate_column_names(len(first_cells))


def _has_names(row: list[str], names: set[str]) -> bool:
    return bool(names) and names <= set(map(casefold_name, row))


def _get_filled_width(row: list[str]) -> int:
    """Return the number of cells up to the last non-empty one."""
    return max((i + 1 for i, cell in enumerate(row) if cell), default=0)


def _find_modal_width(rows: CellRows) -> int:
    return _find_mode(filter(None, map(_get_filled_width, rows)))[0]


def _find_mode(widths: Iterable[int]) -> tuple[int, int]:
    """Return the most frequent width and its count. Ties go to the largest width."""
    return max(Counter(widths).items(), key=lambda item: item[::-1], default=(0, 0))
