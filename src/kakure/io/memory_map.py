"""Columns of Parquet files of any size, as a memory map."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from os import PathLike

import numpy as np

from kakure.core.errors import InputError, Location, format_value, format_values
from kakure.core.types import Array, Integers, PathName
from kakure.data.values import attach_symbols
from kakure.io.database import Database
from kakure.io.files import InputFile, TemporaryStorage
from kakure.io.formats.parquet import describe_parquet
from kakure.io.limits import MAX_SYMBOLS, require_at_most

_CHUNK_ROW_COUNT = 2**20  # The number of rows in memory at a time.


def mapped(
    paths: PathName | Sequence[PathName],
    columns: str | Sequence[str],
    by: str | Sequence[str] = (),
    folder: PathName | None = None,
) -> tuple[Array, Integers]:
    """Copy columns of Parquet files into a memory-mapped temporary file.

    Parameters
    ----------
    paths : path or sequence of paths
        The files. No sequence spans two files.
    columns : str or sequence of str
        Numeric columns, which keep their dtype, or one text column.
    by : str or sequence of str, optional
        The columns that identify a sequence. The rows of each sequence must be contiguous.
    folder : path, optional
        The directory of the temporary file, which is deleted with `x`.

    Returns
    -------
    x : ndarray of shape (n_steps,) or (n_steps, n_features)
        The read-only memory map.
    lengths : ndarray of shape (n_sequences,)
        The number of steps in each sequence.
    """
    storage, names = TemporaryStorage(), [columns] if isinstance(columns, str) else list(columns)
    keys = [by] if isinstance(by, str) else list(by or ())
    files = [
        InputFile(p, storage) for p in ([paths] if isinstance(paths, str | PathLike) else paths)
    ]
    if not (files and names):
        raise InputError("at least one file and one column are needed.", argument="paths")
    database = Database(storage, [file.path for file in files])
    with closing(database):
        sources = [_ParquetSource(file, database, [*names, *keys]) for file in files]
        x = _copy_columns(sources, database, names, folder)
        lengths = [n for source in sources for n in source.compute_lengths(keys)]
    return x, np.array(lengths, np.int64)


def _copy_columns(
    sources: list[_ParquetSource],
    database: Database,
    names: list[str],
    temporary_directory: PathName | None,
) -> Array:
    expressions, dtype, symbols = _build_expressions(sources, database, names)
    n_rows = sum(source.n_rows for source in sources)
    if not n_rows:
        raise InputError("there are no rows of data.", location=Location(file=sources[0].name))
    with tempfile.TemporaryFile(dir=temporary_directory) as file:
        for source in sources:
            for chunk_source in source.iterate_chunks():
                chunk = [
                    database.fetch_array(f"SELECT {expression} FROM {chunk_source}").astype(dtype)
                    for expression in expressions
                ]
                file.write(
                    np.column_stack(
                        [np.ma.filled(c, np.nan) if np.ma.is_masked(c) else c for c in chunk]
                    ).data
                )
        file.flush()
        x = np.memmap(file, dtype, "r", shape=(n_rows, len(names)) if len(names) > 1 else n_rows)
    return x if symbols is None else attach_symbols(x, symbols)


class _ParquetSource:
    """A Parquet file. In `query`, the columns `names` are c0, c1, ..."""

    def __init__(self, file: InputFile, database: Database, names: list[str]) -> None:
        self.name, self._database, self._names = file.name, database, names
        header, source = describe_parquet(file, database, ", file_row_number = true")
        for name in names:
            if name not in header:
                raise InputError(
                    f"there is no column {format_value(name)}.",
                    location=Location(file=file.name),
                    hint=f"It has {format_values(header)}.",
                )
        expressions = ", ".join(
            f"#{header.index(name) + 1} AS c{i}" for i, name in enumerate(names)
        )
        self.query = f"(SELECT {expressions}, file_row_number FROM {source})"
        self.types = database.get_column_types(self.query)
        self.n_rows = int(database.fetch_value(f"SELECT count(*) FROM {self.query}"))

    def iterate_chunks(self) -> Iterator[str]:
        for first in range(0, self.n_rows, _CHUNK_ROW_COUNT):
            last = first + _CHUNK_ROW_COUNT - 1
            yield f"{self.query} WHERE file_row_number BETWEEN {first} AND {last}"

    def compute_lengths(self, by: list[str]) -> list[int]:
        if not by:
            return [self.n_rows] if self.n_rows else []
        row_range = "min(file_row_number), max(file_row_number), count(*)"
        keys = ", ".join(f"c{self._names.index(name)}" for name in by)
        groups = self._database.execute_query(
            f"SELECT {row_range}, {keys} FROM {self.query} GROUP BY ALL ORDER BY 1"
        )
        for first, last, count, *key in groups:
            if None in key:
                raise InputError(
                    f"row {first + 1} has no {format_value(by[key.index(None)])}.",
                    location=Location(file=self.name),
                )
            if last - first >= count:
                raise InputError(
                    f"the rows of {format_values(key)} are not contiguous.",
                    location=Location(file=self.name),
                    hint="Sort them.",
                )
        return [group[2] for group in groups]


def _build_expressions(
    sources: list[_ParquetSource], database: Database, names: list[str]
) -> tuple[list[str], np.dtype, list[str | None] | None]:
    """Return a SQL expression for each column, their common dtype, and the symbols of text."""
    expressions = [f"c{i}" for i in range(len(names))]
    union = " UNION ALL ".join(f"SELECT {', '.join(expressions)} FROM {s.query}" for s in sources)
    if len(names) == 1 and any(source.types[0] == "VARCHAR" for source in sources):
        distinct_query = (
            f"SELECT DISTINCT {expressions[0]} FROM ({union}) WHERE {expressions[0]} NOT NULL"
        )
        count = database.fetch_value(f"SELECT count(*) FROM ({distinct_query})")
        require_at_most(count, MAX_SYMBOLS, "different values", location=Location(column=names[0]))
        database.execute_query(f"CREATE TYPE symbols AS ENUM ({distinct_query} ORDER BY 1)")
        symbols = [*database.fetch_value("SELECT enum_range(NULL::symbols)"), None]
        return (
            [f"coalesce(enum_code({expressions[0]}::symbols), {count})"],
            np.min_scalar_type(count),
            symbols,
        )
    expressions = [
        c + "::DOUBLE" * ("DECIMAL" in sources[0].types[i]) for i, c in enumerate(expressions)
    ]
    dtypes = [
        database.fetch_array(f"SELECT {expression} FROM ({union}) LIMIT 0").dtype
        for expression in expressions
    ]
    for name, dtype in zip(names, dtypes, strict=True):
        if dtype.kind not in "biuf":
            raise InputError(f"{format_value(name)} does not hold numbers.", argument="columns")
    has_missing = database.fetch_value(
        f"SELECT true FROM ({union}) WHERE {' OR '.join(f'{c} IS NULL' for c in expressions)}"
    )
    return expressions, np.result_type(*dtypes, *[np.float32] * bool(has_missing)), None
