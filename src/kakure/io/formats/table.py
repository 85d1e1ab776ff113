"""A table in the database, and its columns as numbers, times, symbols or sequence keys."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kakure.core.errors import InputError, Location, format_value, format_values
from kakure.core.types import Array, Floats, Integers, Name
from kakure.data.parsing import cells
from kakure.data.parsing.cells import CellError
from kakure.data.parsing.identifiers import SAMPLE_SIZE, find_identifiers
from kakure.data.parsing.numbers import DEFAULT_DECIMAL_MARKS, NUMBER_LIKE_PATTERN, NumberParser
from kakure.data.parsing.times import (
    ISO_TIME_OF_DAY_PATTERN,
    TimeParser,
    are_numeric_times,
    normalize_numeric_times,
)
from kakure.data.values import attach_symbols, factorize_column, get_symbols
from kakure.io.database import Database, QueryError, Relation, format_sql_list, format_sql_literal
from kakure.io.formats.parse_options import ParseOptions
from kakure.io.formats.records import Records
from kakure.io.limits import MAX_SYMBOLS, require_at_most

_NUMERIC_TYPE_PATTERN = re.compile(
    r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL[(\d,)]*|BOOLEAN"
)
_ISO_OFFSET = r"Z|[-+](?:0\d|1[0-4])(?::[0-5]\d)?"
_ISO_TIME = rf"\d{{4}}[-/]\d\d?[-/]\d\d?(?:{ISO_TIME_OF_DAY_PATTERN}(?:{_ISO_OFFSET})?)?"
_COLUMNS_PER_QUERY = 100
_MAX_UNNESTED_ROWS = 5000  # With more rows, unnesting costs more than planning each cast.
_MAX_ENUM_SIZE = 10_000  # For more values, a join is faster than creating an ENUM type.
_MAX_NUMBER_FORMATS = 10_000
_MAX_CASE_CHECK_SYMBOLS = 100  # A larger alphabet, such as words, has legitimate case variants.


class SqlTable(Records):
    """A table whose columns are c0, c1, ... in the SQL subquery `source`."""

    format_name = "a table"
    is_ambiguous = False
    """See `CsvDialect.is_ambiguous`."""
    default_marks = DEFAULT_DECIMAL_MARKS
    """See `NumberParser`."""

    def __init__(
        self, name: str, database: Database, relation: Relation, options: ParseOptions
    ) -> None:
        self.name, self.header, self.sequence_names = name, relation.header, ["1"]
        self.notes: list[str] = []
        self._database, self.source, self.options = database, f"({relation.query})", options
        self._retained_columns, self._sql_types = (
            set[int](),
            database.get_column_types(relation.query),
        )
        self._time_cache: dict[int, Array] = {}
        self._cast_cache: dict[int, Array] = {}
        self._key_cache: dict[int, Array] = {}
        self._sample_cache: dict[int, list[str]] = {}
        query = f"SELECT COLUMNS(*)::VARCHAR FROM {self.source} LIMIT {SAMPLE_SIZE}"
        self._head_rows = self._execute_query(query)
        if not self._head_rows:
            raise InputError("there are no rows of data.", location=Location(file=name))

    @contextmanager
    def _locate_query_errors(self) -> Iterator[None]:
        try:
            yield
        except QueryError as error:
            raise QueryError(
                f"the file cannot be read: {error}", location=Location(file=self.name)
            ) from None

    def _execute_query(self, query: str) -> list[tuple[Any, ...]]:
        with self._locate_query_errors():
            return self._database.execute_query(query)

    def require_no_empty_rows(self) -> None:
        """Raise for an empty row, which may be a missing step if every column is observed."""

    def retain_columns(self, columns: Collection[int]) -> None:
        """Declare columns that the other methods will read. Only those are materialized."""
        self._retained_columns.update(columns)
        self._retained_select_list = ", ".join(f"c{i}" for i in sorted(self._retained_columns))

    @property
    def _materialized_table(self) -> str:
        with self._locate_query_errors():
            return self._database.materialize(
                f"SELECT {self._retained_select_list} FROM {self.source}"
            )

    @cached_property
    def row_count(self) -> int:
        return int(self._database.fetch_value(self._build_select("count(*)")))

    @cached_property
    def lengths(self) -> Integers:  # type: ignore[override]
        return np.array([self.row_count])

    def get_row_number(self, row: int) -> int:
        """Return the one-based number in the file of the zero-based data row `row`."""
        return row + 1

    def get_location(self, row: int, column: int | None = None) -> Location:
        column_name = None if column is None else self.header[column]
        return Location(file=self.name, row=self.get_row_number(row), column=column_name)

    def _build_select(self, select_list: str, where: str = "true") -> str:
        return f"SELECT {select_list} FROM {self._materialized_table} WHERE {where}"

    def _build_presence_condition(self, column: int) -> str:
        missing = format_sql_list(self.options.missing_number_literals)
        return f"lower(trim(c{column}::VARCHAR)) NOT IN {missing}"

    def raise_if_invalid(
        self, column: int, where: str, reason: str, hint: str | None = None
    ) -> None:
        """Raise `InputError` for the first row that satisfies the SQL condition `where`, if any."""
        query = self._build_select(f"rowid, c{column}::VARCHAR", where) + " LIMIT 1"
        for row, cell in self._database.execute_query(query):
            raise InputError(
                f"{format_value((cell or '').strip())} {reason}",
                location=self.get_location(row, column),
                hint=hint,
            )

    def has_matching_row(self, where: str) -> bool:
        return bool(self._database.fetch_value(self._build_select("true", where)))

    def sample_cells(self, column: int) -> list[str]:
        """Return the first cells of a column that are not missing."""
        if column not in self._sample_cache:
            self._sample_cache[column] = self._fetch_sample_cells(column)
        return self._sample_cache[column]

    def _fetch_sample_cells(self, column: int) -> list[str]:
        head = ((row[column] or "").strip() for row in self._head_rows)
        sample = [cell for cell in head if cell.lower() not in self.options.missing_number_literals]
        if sample or len(self._head_rows) < SAMPLE_SIZE:
            return sample
        query = f"SELECT trim(c{column}::VARCHAR) FROM {self.source}"
        rows = self._execute_query(
            f"{query} WHERE {self._build_presence_condition(column)} LIMIT {SAMPLE_SIZE}"
        )
        return [cell for (cell,) in rows]

    def fetch_rows(self, rows: NDArray[np.intp] | None) -> list[list[str | None]]:
        """Return the cells of these rows, or of the first ones, with None for a missing cell."""
        cell_rows = self._head_rows
        if rows is not None:
            self.retain_columns(range(len(self.header)))
            query = self._build_select("rowid, COLUMNS(*)::VARCHAR", f"rowid IN {rows.tolist()}")
            row_by_index = {row[0]: row[1:] for row in self._execute_query(query)}
            cell_rows = [row_by_index[index] for index in rows.tolist()]
        missing = self.options.missing_symbols
        return [[None if (c or "").strip() in missing else c for c in row] for row in cell_rows]

    def find_identifier_columns(
        self, cells_by_column: Mapping[int, Sequence[str | None]], sequences: Array, hint: str
    ) -> list[int]:
        """Return the columns whose sampled cells are identifiers, as `find_identifiers` does."""
        columns = {i: (self.header[i], sample) for i, sample in cells_by_column.items()}
        try:
            return find_identifiers(self.name, columns, sequences, hint)
        except InputError as error:
            raise error.with_argument(None).with_location(Location(file=self.name)) from None

    def is_numeric_column(self, column: int) -> bool:
        """Return whether most cells are numbers: one text cell must not make it categorical."""
        sample = self.sample_cells(column)
        return 2 * sum(map(bool, map(NUMBER_LIKE_PATTERN.fullmatch, sample))) >= len(sample)

    def read_numbers(self, column: int, hint: str | None = None) -> Floats:
        """Return a column as floats, with NaN for missing values. An error includes `hint`."""
        values = self.parse_numbers(column, hint)
        if codes := [
            value for value in self.options.missing_values or () if not isinstance(value, str)
        ]:
            return np.where(np.isin(values, codes), np.nan, values)
        return values

    def parse_numbers(self, column: int, hint: str | None = None) -> Floats:
        """Return a column as `read_numbers` does, but keep numeric missing-value codes."""
        if column not in self._cast_cache:
            self.cast_numbers([column])
        if not np.ma.is_masked(values := self._cast_cache.pop(column)):
            return np.asarray(values)
        cell, is_present = f"c{column}::VARCHAR", self._build_presence_condition(column)
        parser, examples = self._validate_numbers(column, hint)
        if cells.are_booleans(examples):
            cell = f"(contains(lower({cell}), 't'))::INTEGER"
        for old, new in parser.get_replacements("".join(examples)):
            cell = f"replace({cell}, {format_sql_literal(old)}, {format_sql_literal(new)})"
        number = f"if({is_present}, try_cast({cell} AS DOUBLE), 'nan'::DOUBLE)"
        values = self._database.fetch_array(self._build_select(number))
        if np.ma.is_masked(values):
            self.raise_if_invalid(column, f"{number} IS NULL", "is not a number.", hint)
        if any("%" in example for example in examples):
            self.notes += [
                f"read the percentages in {format_value(self.header[column])} as fractions."
            ]
        return np.asarray(values)

    def cast_numbers(self, columns: Sequence[int]) -> None:
        """Cast and cache many columns for `read_numbers`, masking cells that need a parser."""
        # Planning time is quadratic in the column count. A single query needs no materialization.
        is_single_query = len(columns) <= _COLUMNS_PER_QUERY and self._retained_columns.issubset(
            columns
        )
        source = self.source if is_single_query else self._materialized_table
        is_wide_and_short = (
            len(columns) > _COLUMNS_PER_QUERY and self.row_count <= _MAX_UNNESTED_ROWS
        )
        for batch in batched(columns, _COLUMNS_PER_QUERY, strict=False):
            is_one_type = len({self._sql_types[column] for column in batch}) == 1
            with self._locate_query_errors():
                if is_wide_and_short and is_one_type:
                    arrays = self._cast_unnested_columns(batch)
                else:
                    casts = ", ".join(f"{self._build_cast(c)} AS n{c}" for c in batch)
                    arrays = self._database.fetch_arrays(f"SELECT {casts} FROM {source}")
            self._cast_cache |= zip(batch, arrays, strict=True)
            self.row_count = len(arrays[0])

    def _cast_unnested_columns(self, columns: Sequence[int]) -> list[Array]:
        """Cast columns of one SQL type with a single expression, as each takes 1 ms to plan."""
        first, names = columns[0], ", ".join(f"c{column}" for column in columns)
        source = self._build_select(f"unnest([{names}]) AS c{first}")
        values = self._database.fetch_array(f"SELECT {self._build_cast(first)} FROM ({source})")
        return list(values.reshape(-1, len(columns)).T.copy())

    def _build_cast(self, column: int) -> str:
        cell, marks = f"c{column}::VARCHAR", self.default_marks
        if _NUMERIC_TYPE_PATTERN.fullmatch(self._sql_types[column]):
            return f"coalesce(c{column}::DOUBLE, 'nan'::DOUBLE)"
        if (self.options.decimal or marks.get(".")) == ".":
            # DuckDB would accept 1_0 and +-1.
            text = f"if(contains({cell}, '_') OR contains({cell}, '+-'), NULL, {cell})"
        else:
            fraction = r"(,\d+)?" * ((self.options.decimal or marks.get(",")) == ",")
            is_plain = rf"regexp_full_match({cell}, '-?\d+{fraction}([eE][-+]?\d+)?')"
            text = f"if({is_plain}, replace({cell}, ',', '.'), NULL)"
        fallback = f"if({self._build_presence_condition(column)}, NULL, 'nan'::DOUBLE)"
        return f"coalesce(try_cast({text} AS DOUBLE), {fallback})"

    def _validate_numbers(self, column: int, hint: str | None) -> tuple[NumberParser, list[str]]:
        """Return a parser that has accepted the first cell of each format, and those cells."""
        cell = f"c{column}::VARCHAR"
        number_format = (
            rf"translate({cell}, '023456789', '111111111'), regexp_matches({cell}, '^\D*0')"
        )
        query = self._build_select(
            f"min(rowid), arg_min({cell}, rowid)", self._build_presence_condition(column)
        )
        rows = self._execute_query(
            f"{query} GROUP BY {number_format} ORDER BY 1 LIMIT {_MAX_NUMBER_FORMATS}"
        )
        examples = [example for _, example in rows]
        parser = NumberParser(self.options.decimal, self.default_marks)
        try:
            parser.validate_cells(examples, hint or "")
        except CellError as error:
            raise InputError(
                error.reason,
                location=self.get_location(rows[error.index][0], column),
                hint=error.hint,
            ) from None
        return parser, list(map(str.strip, examples))

    def read_times(self, column: int) -> Array:
        """Return a column of times, in the dtypes that `TimeParser` returns."""
        if column not in self._time_cache:
            self._time_cache[column] = self._parse_times(column)
        return self._time_cache[column]

    def _parse_times(self, column: int) -> Array:
        cell, time_format = f"c{column}::VARCHAR", self.options.time_format
        self.raise_if_invalid(
            column,
            f"{cell} IS NULL OR NOT {self._build_presence_condition(column)}",
            "is not a time.",
        )
        sample = self.sample_cells(column) or [""]
        if not time_format and are_numeric_times(sample):
            values = self.parse_numbers(column)
            if not (abs(values) < 2**53).all():  # Nanoseconds need more digits than a float has.
                self.raise_if_invalid(
                    column, f"isinf(try_cast({cell} AS DOUBLE))", "is not a time."
                )
                integers = self._database.fetch_array(
                    self._build_select(f"try_cast({cell} AS BIGINT)")
                )
                values = values if np.ma.is_masked(integers) else integers
            return normalize_numeric_times(values)
        if not time_format and re.fullmatch(_ISO_TIME, sample[0]):
            instant = f"if(regexp_full_match({cell}, '{_ISO_TIME}'), {cell}, NULL)"
            query = self._build_select(f"epoch_us(try_cast({instant} AS TIMESTAMPTZ))")
            if not np.ma.is_masked(values := self._database.fetch_array(query)):
                return np.asarray(values).view("datetime64[us]")
        try:
            return TimeParser(time_format).parse_cells(
                self._database.fetch_array(self._build_select(cell)).tolist()
            )
        except CellError as error:
            raise InputError(
                error.reason, location=self.get_location(error.index, column), hint=error.hint
            ) from None

    def factorize_column(self, column: int) -> tuple[list[str], Array]:
        """Return the sorted distinct texts of a column, and each row's index into them."""
        cell, database = f"coalesce(c{column}::VARCHAR, '')", self._database
        distinct = database.materialize(
            self._build_select(f"DISTINCT {cell} AS text") + " ORDER BY 1"
        )
        count = database.fetch_value(f"SELECT count(*) FROM {distinct}")
        location = Location(file=self.name, column=self.header[column])
        require_at_most(count, MAX_SYMBOLS, "different values", location=location)
        texts = database.fetch_array(f"FROM {distinct}").tolist()
        if count <= _MAX_ENUM_SIZE:
            enum_type = database.generate_name()
            database.execute_query(f"CREATE TYPE {enum_type} AS ENUM (SELECT text FROM {distinct})")
            return texts, database.fetch_array(
                self._build_select(f"enum_code({cell}::{enum_type})")
            )
        rows, unordered_codes = database.fetch_arrays(
            f"SELECT a.rowid AS row, b.rowid AS code "
            f"FROM {self._materialized_table} a JOIN {distinct} b ON {cell} = text"
        )
        codes = np.empty(len(rows), np.min_scalar_type(count))
        codes[rows] = unordered_codes
        return texts, codes

    def read_symbols(self, column: int, known_symbols: Sequence[Name] | None) -> Array:
        (texts, codes), missing = self.factorize_column(column), self.options.missing_symbols
        distinct_texts = set(map(cells.normalize_text, texts)) - missing
        if known_symbols is None and len(distinct_texts) <= _MAX_CASE_CHECK_SYMBOLS:
            counts = Counter(map(str.casefold, distinct_texts))
            if case_variants := sorted(
                text for text in distinct_texts if counts[text.casefold()] > 1
            ):
                self.notes += [
                    f"{format_values(case_variants)} differ only in case, and are kept apart."
                ]
        known_symbols = known_symbols or cells.infer_symbols(texts, missing)
        return attach_symbols(codes, cells.parse_symbols(texts, known_symbols, missing))

    def read_keys(self, columns: Sequence[int]) -> Array:
        """Return each row's sequence name, dictionary-encoded. Key columns are joined by "&"."""
        keys, *others = map(self._read_key, columns)
        for other in others:
            left, right = get_symbols(keys) or [], get_symbols(other) or []
            pairs, codes = factorize_column(keys.astype(np.int64) * len(right) + other)
            names = [f"{left[pair // len(right)]} & {right[pair % len(right)]}" for pair in pairs]
            if len(set(names)) < len(names):
                raise InputError(
                    "an & in a key gives two sequences one name.",
                    location=Location(file=self.name),
                    hint="Remove it from the columns of --by.",
                )
            keys = attach_symbols(codes, names)
        return keys

    def _read_key(self, column: int) -> Array:
        if column not in self._key_cache:
            texts, codes = self.factorize_column(column)
            if (names := list(map(cells.normalize_text, texts))) != texts:
                names, merged_codes = factorize_column(np.array(names, object))
                codes = merged_codes.astype(codes.dtype)[codes]
            self._validate_key_names(column, names, codes)
            self._key_cache[column] = attach_symbols(codes, names)
        return self._key_cache[column]

    def _validate_key_names(self, column: int, names: list[str], codes: Array) -> None:
        """Raise if a name is empty, or differs from another only in case."""
        if len(set(map(str.casefold, filter(None, names)))) == len(names):
            return
        name_by_casefold: dict[str, str] = {}
        for index, name in enumerate(names):
            if (other := name_by_casefold.setdefault(name.casefold(), name)) != name or not name:
                location = self.get_location(int((codes == index).argmax()), column)
                if not name:
                    raise InputError(
                        "the cell is empty, so the row is in no sequence.", location=location
                    )
                reason = f"{format_value(name)} and {format_value(other)} differ only in case."
                raise InputError(
                    reason,
                    location=location,
                    hint="Use one spelling, or names that differ in more than case.",
                )

    def to_relation(self, database: Database, infer_types: bool) -> Relation:
        columns = range(len(self.header))
        self.retain_columns(columns)
        expressions = (
            map(self._build_typed_expression, columns)
            if infer_types
            else (f"c{i}" for i in columns)
        )
        return Relation.from_expressions(self.header, expressions, self._materialized_table)

    def _build_typed_expression(self, column: int) -> str:
        """Return SQL for a column, cast to a numeric type if that loses no information."""
        return f"c{column}"
