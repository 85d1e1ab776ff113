"""Tables in CSV and its dialects."""

import csv
import mmap
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from kakure.core.errors import InputError, Location, format_values
from kakure.core.types import Array, Floats, Name
from kakure.data.parsing.cells import MISSING_SYMBOL_LITERALS, normalize_text
from kakure.data.values import get_symbols
from kakure.io.database import Database, Relation, format_sql_list, format_sql_literal
from kakure.io.files import InputFile, iterate_line_blocks
from kakure.io.formats import dialect
from kakure.io.formats.dialect import TOTALS_PATTERN, TOTALS_ROW_HINT, TOTALS_ROW_REASON, CsvDialect
from kakure.io.formats.parse_options import ParseOptions
from kakure.io.formats.table import SqlTable
from kakure.io.limits import MAX_LINE_LENGTH, require_bounded_expansion

_DEFAULT_LINE_SIZE = 2_000_000  # Bytes. DuckDB's buffers grow with it.
_HEAD_LINE_COUNT = 200
_MAX_FOOTNOTE_LINES = 20
_QUOTE_CELL_PATTERN = re.compile(rb'"(?:(?<=\t")(?![^\t\r\n])|(?<![^\n]")\t)')
_UNCLOSED_QUOTE_PATTERN = re.compile(
    rb'"(?<![^\t\n]")[^"\t\n]*\t[^"\n]*\n|"(?<=\t")[^"\t\n]*\n[^"\n]*\t'
)
# Only numbers that round-trip: 007, or a number of twenty digits, is an identifier.
_NUMBER_PATTERN_BY_TYPE = frozendict(
    {"BIGINT": r"0|-?[1-9]\d{0,17}", "DOUBLE": r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d{1,2})?"}
)


class DelimitedTable(SqlTable):
    """A table whose cells keep their original text. Rows are numbered as in a spreadsheet."""

    def __init__(
        self, file: InputFile, database: Database, options: ParseOptions, is_irregular: bool
    ) -> None:
        """Detect the dialect. If `is_irregular`, read a normalized copy of the file.

        Without that copy, DuckDB raises `QueryError` for ragged rows, long rows or mixed line ends.
        """
        self.name, self._file, lines = file.name, file, _read_head(file)
        # With mixed line ends, DuckDB may silently skip too many rows.
        line_ends = {line[len(line.rstrip("\r\n")) :] for line in lines} - {""}
        self._line_end = max(line_ends, default="\n")
        csv_dialect = self._detect_dialect(lines, options)
        is_irregular = is_irregular or csv_dialect.has_short_rows
        self._is_irregular = is_irregular or csv_dialect.separator == " " or len(line_ends) > 1
        self._create_relation(database, csv_dialect, options)
        if not csv_dialect.is_header_certain:
            first_row = list(map(normalize_text, csv_dialect.first_row))
            if len(first_row) == 1 and self._count_matching_rows(0, first_row[0]):
                self._create_relation(
                    database, self._detect_dialect(lines, replace(options, header=False)), options
                )
            if not any(map(self.is_numeric_column, range(len(first_row)))):
                interpretation = "the header" if self.has_header else "data"
                option = "--no-header" if self.has_header else "--header"
                self.notes += [
                    f"took {format_values(first_row)} for {interpretation}. "
                    f"If that is wrong, give {option}."
                ]

    def _detect_dialect(self, lines: list[str], options: ParseOptions) -> CsvDialect:
        csv_dialect = dialect.detect_dialect(self.name, lines, options, _detect_quote(self._file))
        if csv_dialect.separator == "\t" and csv_dialect.quote:
            _require_no_quoted_rows(self._file, len(csv_dialect.first_row))
        return csv_dialect

    def _create_relation(
        self, database: Database, csv_dialect: CsvDialect, options: ParseOptions
    ) -> None:
        self.is_ambiguous, self.default_marks = csv_dialect.is_ambiguous, csv_dialect.default_marks
        self._dialect, self.has_header, width = (
            csv_dialect,
            csv_dialect.has_header,
            len(csv_dialect.first_row),
        )
        separator, quote, skipped_row_count = (
            csv_dialect.separator,
            csv_dialect.quote,
            csv_dialect.skipped_row_count,
        )
        path, line_end, line_size = self._file.utf8_path, self._line_end, _DEFAULT_LINE_SIZE
        if self._is_irregular:
            path, line_size = self._write_normalized_copy()
            separator, quote, line_end, skipped_row_count = ",", '"', "\r\n", 0
        columns = {f"c{i}": "VARCHAR" for i in range(width)}
        # Select non-empty rows. The comparison is faster than trim, and decides nearly all.
        conditions = ["c0 >= '!'", f"trim(concat({', '.join(columns)})) <> ''"]
        # In a table of one column, a blank line is not a row, but "" is a missing value.
        conditions += ["c0 = ''"] * (width == 1)
        query = f"""
            FROM read_csv({format_sql_literal(path)}, columns = {columns}, header = false,
                skip = {skipped_row_count}, delim = '{separator}', quote = '{quote}',
                escape = '{quote}', auto_detect = false, allow_quoted_nulls = false,
                compression = 'none', hive_partitioning = false, new_line = {line_end!r},
                max_line_size = {line_size})
            WHERE {" OR ".join(conditions)}"""
        super().__init__(self.name, database, Relation(csv_dialect.header, query), options)
        self.notes += csv_dialect.notes

    def require_no_empty_rows(self) -> None:
        separator = self._dialect.separator
        empty_row = "\n" + separator * (len(self.header) - 1) + self._line_end
        with _memory_map_file(self._file) as content:  # A byte search avoids parsing most files.
            tail = content[-(2**16) :]
            end = len(content) - len(tail) + len(tail.rstrip(f"\r\n{separator}".encode()))
            may_have_empty_row = self._is_irregular or content.find(empty_row.encode(), 0, end) >= 0
        if may_have_empty_row:
            deque(self._iterate_rows(rejects_empty_rows=True), maxlen=0)

    def _count_matching_rows(self, column: int, cell: str) -> int:
        where = f"trim(c{column}) = {format_sql_literal(cell)}"
        return int(self._execute_query(f"SELECT count(*) FROM {self.source} WHERE {where}")[0][0])

    def read_numbers(self, column: int, hint: str | None = None) -> Floats:
        self._require_no_totals_row()
        return super().read_numbers(column, hint)

    def read_symbols(self, column: int, known_symbols: Sequence[Name] | None) -> Array:
        # If the last row has a symbol in this column, "total" may be an ordinary word.
        if not any(self._last_rows[0][column : column + 1]):
            self._require_no_totals_row()
        values = super().read_symbols(column, known_symbols)
        if (
            self.has_header
            and len(self.header) > 1
            and self.header[column] in (get_symbols(values) or ())
        ):
            conditions = (
                f"trim(c{i}) = {format_sql_literal(name)}" for i, name in enumerate(self.header)
            )
            if self._execute_query(
                f"SELECT 1 FROM {self.source} WHERE {' AND '.join(conditions)} LIMIT 1"
            ):
                raise InputError(
                    "the header is repeated among the rows.",
                    location=Location(file=self.name),
                    hint="Remove it.",
                )
        return values

    @cached_property
    def _last_rows(self) -> list[list[str]]:
        """The last rows in reverse order, up to the first that cannot be a footnote."""
        with self._file.utf8_path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2**16))
            tail = file.read().decode(errors="ignore").rstrip("\r\n\t ,;|").splitlines()
        rows: list[list[str]] = []
        for line in reversed(tail[-_MAX_FOOTNOTE_LINES:] or [""]):
            row: list[str] = next(
                dialect.create_csv_reader([line], self._dialect.separator, self._dialect.quote), []
            )
            rows.append(list(map(str.strip, row[: len(self.header)])))
            if len(self.header) == 1 or any(rows[-1][1:]):
                break
        return rows

    @cached_property
    def _total_labels(self) -> list[tuple[int, str]]:
        cells = (pair for row in self._last_rows for pair in enumerate(row))
        return [pair for pair in cells if TOTALS_PATTERN.fullmatch(pair[1])]

    def _require_no_totals_row(self) -> None:
        for column, cell in self._total_labels:
            if self._count_matching_rows(column, cell) == 1:
                self.retain_columns([column])
                self.raise_if_invalid(
                    column,
                    f"trim(c{column}) = {format_sql_literal(cell)}",
                    TOTALS_ROW_REASON,
                    TOTALS_ROW_HINT,
                )

    def can_copy_lines(self, separator: str) -> bool:
        """Return whether the lines are valid as they are in an output that uses `separator`."""
        return separator == self._dialect.separator and not self._is_irregular

    def iterate_data_blocks(self) -> Iterator[bytes]:
        """Yield blocks of the lines below the header."""
        return iterate_line_blocks(self._file.utf8_path, self._dialect.skipped_row_count)

    def _write_normalized_copy(self) -> tuple[Path, int]:
        """Return the path of a CSV copy with padded rows, and an upper bound on a line's bytes."""
        size, line_size = 0, _DEFAULT_LINE_SIZE
        with self._file.storage.create_file("w") as file:
            writer = csv.writer(file)
            for _, row in self._iterate_rows(strict=True):
                size += (length := writer.writerow(row))
                line_size = max(line_size, 4 * length)
                require_bounded_expansion(self.name, self._file.size, size, "Fill its short rows.")
        return Path(file.name), line_size

    def _iterate_rows(self, **options: bool) -> Iterator[tuple[int, list[str]]]:
        with self._file.open_text("") as text:
            yield from self._dialect.iterate_rows(self.name, text, **options)

    def get_row_number(self, row: int) -> int:
        return max(number for number, _ in islice(self._iterate_rows(), row + 1))

    def _build_typed_expression(self, column: int) -> str:
        cell = f"trim(c{column})"
        missing = format_sql_list(MISSING_SYMBOL_LITERALS & self.options.missing_symbols)
        for sql_type, pattern in _NUMBER_PATTERN_BY_TYPE.items():
            is_mismatch = f"NOT regexp_full_match({cell}, '{pattern}') AND {cell} NOT IN {missing}"
            if not self.has_matching_row(is_mismatch):
                return f"try_cast({cell} AS {sql_type})"
        return f"c{column}"


def _read_head(file: InputFile) -> list[str]:
    lines, size = list[str](), 0
    with file.open_text("") as text:
        while len(lines) < _HEAD_LINE_COUNT and size < MAX_LINE_LENGTH:
            if not (line := text.readline(MAX_LINE_LENGTH + 1)):
                break
            if len(line) > MAX_LINE_LENGTH:
                raise InputError(
                    f"the line has more than the limit of {MAX_LINE_LENGTH:,} characters.",
                    location=Location(file=file.name, line=len(lines) + 1),
                )
            lines.append(line)
            size += len(line)
    return lines


def _detect_quote(file: InputFile) -> str:
    """Return the quote character, or "" if a TSV cell is just a quote, as in tagged text."""
    if not file.size or "\t" not in file.read_text(2**16):
        return '"'
    with _memory_map_file(file) as content:
        return "" if _QUOTE_CELL_PATTERN.search(content) else '"'


def _require_no_quoted_rows(file: InputFile, width: int) -> None:
    """Raise if a quoted cell starts in a complete TSV row, contains a tab and spans lines."""
    with _memory_map_file(file) as content:
        for match in _UNCLOSED_QUOTE_PATTERN.finditer(content):
            start, end = content.rfind(b"\n", 0, match.start()), content.find(b"\n", match.start())
            if content[start + 1 : end].count(b"\t") == width - 1:
                line_number = content[:end].count(b"\n") + 1
                raise InputError(
                    "the line has a quote that is either text or joins it to the next line.",
                    location=Location(file=file.name, line=line_number),
                    hint='If it is text, put the cell in quotes, and write the quote as "".',
                )


def _memory_map_file(file: InputFile) -> mmap.mmap:
    with file.utf8_path.open("rb") as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
