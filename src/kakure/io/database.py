"""A DuckDB connection that can open only the input files. It parses, casts and writes tables."""

import errno
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy import duckdb
lazy import pyarrow as pa

from kakure.core.errors import InputError
from kakure.core.threads import get_threads
from kakure.core.types import Array
from kakure.data.values import get_symbols
from kakure.io.files import TemporaryStorage

type NamedArrays = list[tuple[str, Array]]
type _Definition = Callable[[duckdb.DuckDBPyConnection], object]

_MAX_LIST_SYMBOLS = 1000  # DuckDB copies a constant list for every 2,048 rows that index it.


class QueryError(InputError):
    """DuckDB failed to parse a file."""


class Relation(NamedTuple):
    """An ordered query. Its columns are c0, c1, ..., so no column name is ever parsed as SQL."""

    header: list[str]
    query: str

    @classmethod
    def from_expressions(
        cls, header: Sequence[str], expressions: Iterable[str], source: str
    ) -> Relation:
        select_list = ", ".join(f"{expression} AS c{i}" for i, expression in enumerate(expressions))
        return cls(list(header), f"SELECT {select_list} FROM {source}")

    def join_by_position(self, other: Relation) -> Relation:
        """Return the columns of both relations, with their rows paired in order."""
        expressions = [f"a.c{i}" for i in range(len(self.header))]
        expressions += [f"b.c{i}" for i in range(len(other.header))]
        source = f"({self.query}) a POSITIONAL JOIN ({other.query}) b"
        return Relation.from_expressions(self.header + other.header, expressions, source)


def format_sql_literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def format_sql_list(texts: Iterable[object]) -> str:
    return f"[{', '.join(map(format_sql_literal, texts))}]"


def _convert_symbols(symbols: Sequence[object]) -> tuple[str, list[str | None]]:
    """Return the SQL type of a column of these symbols, and the text of each."""
    are_integers = all(type(symbol) is int and abs(symbol) < 2**63 for symbol in symbols)
    texts = [None if symbol is None else str(symbol) for symbol in symbols]
    return "BIGINT" if are_integers else "VARCHAR", texts


class Database:
    """An in-memory database, which connects at the first query and again after `close`.

    Many commands run no query, and so never import DuckDB.
    """

    def __init__(self, storage: TemporaryStorage, readable_paths: Sequence[Path] = ()) -> None:
        self.storage, self._readable_paths, self._name_counter = storage, readable_paths, count()
        self._definitions: list[_Definition] = []  # Applied to every new connection.
        self._tables: dict[str, str] = {}  # The name of each materialized query's table.

    def close(self) -> None:
        """Release the connection's threads, which do not survive a fork, and its memory."""
        self._tables.clear()
        if connection := vars(self).pop("_connection", None):
            connection.close()

    @cached_property
    def _connection(self) -> duckdb.DuckDBPyConnection:
        connection = duckdb.connect(
            config={
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "threads": get_threads(),
                "async_threads": 0,
            }
        )
        connection.execute(f"""
            SET enable_progress_bar = false;
            SET python_enable_replacements = false;
            -- The first adds a join for each column, and the second is quadratic in their number.
            SET disabled_optimizers = 'in_clause,common_subexpressions';
            SET TimeZone = 'UTC';
            SET temp_directory = {format_sql_literal(self.storage.generate_path())};
            SET allowed_directories = {format_sql_list([self.storage.directory])};
            SET allowed_paths = {format_sql_list(self._readable_paths)};
            SET enable_external_access = false;
            SET lock_configuration = true;
        """)
        for define in self._definitions:
            define(connection)
        return connection

    @contextmanager
    def _translate_errors(self) -> Iterator[duckdb.DuckDBPyConnection]:
        """Yield the connection, and convert DuckDB's errors to built-in ones or `QueryError`."""
        try:
            yield self._connection
        except duckdb.OutOfMemoryException as error:
            raise MemoryError(str(error).splitlines()[0]) from None
        except duckdb.Error as error:
            for code in errno.ENOSPC, errno.EDQUOT, errno.EFBIG:
                if isinstance(error, duckdb.IOException) and os.strerror(code) in str(error):
                    raise OSError(code, os.strerror(code), self.storage.directory.parent) from None
            raise QueryError(str(error).splitlines()[0]) from None
        except RuntimeError as error:
            if str(error) == "Query interrupted":  # DuckDB's error for Ctrl-C.
                raise KeyboardInterrupt from None
            raise

    def execute_query(self, query: str, *parameters: object) -> list[tuple[Any, ...]]:
        with self._translate_errors() as connection:
            return list(connection.execute(query, parameters).fetchall())

    def fetch_value(self, query: str) -> Any:
        """Return the first cell of the result, or None if there is no row."""
        return next((row[0] for row in self.execute_query(f"{query} LIMIT 1")), None)

    def fetch_array(self, query: str) -> Array:
        return self.fetch_arrays(query)[0]

    def fetch_arrays(self, query: str) -> list[Array]:
        with self._translate_errors() as connection:
            return list(connection.execute(query).fetchnumpy().values())

    def fetch_arrow(self, relation: Relation) -> pa.Table:
        with self._translate_errors() as connection:
            return connection.sql(relation.query).to_arrow_table().rename_columns(relation.header)

    def materialize(self, query: str) -> str:
        """Return the name of a table that holds the result of `query`."""
        if query not in self._tables:
            self.execute_query(f"CREATE TABLE {(name := self.generate_name())} AS {query}")
            self._tables[query] = name
        return self._tables[query]

    def _add_definition(self, definition: _Definition) -> None:
        with self._translate_errors() as connection:
            definition(connection)
        self._definitions.append(definition)

    def get_column_types(self, query: str) -> list[str]:
        return [row[1] for row in self.execute_query(f"DESCRIBE {query}")]

    def generate_name(self) -> str:
        return f"t{next(self._name_counter)}"

    def register_arrays(self, columns: NamedArrays) -> Relation:
        """Return a relation over the arrays, in which dictionary-encoded ones are decoded."""
        name, expressions = self.generate_name(), [f"c{i}" for i in range(len(columns))]
        arrays = {}
        for i, (_, values) in enumerate(columns):
            arrays[expressions[i]] = np.ascontiguousarray(values)
            if values.dtype == "datetime64[D]":  # DuckDB takes no coarser unit than seconds.
                arrays[expressions[i]], expressions[i] = (
                    values.astype("datetime64[s]"),
                    f"{expressions[i]}::DATE",
                )
            elif len(symbols := get_symbols(values) or []) > _MAX_LIST_SYMBOLS:
                sql_type, texts = _convert_symbols(symbols)
                dictionary = np.array(texts, object) if sql_type == "VARCHAR" else np.array(symbols)
                arrays[expressions[i]] = dictionary[values]
                expressions[i] += f"::{sql_type}"
            elif symbols:
                expressions[i] = (
                    f"{self._define_symbol_list(symbols)}[{expressions[i]}::BIGINT + 1]"
                )
        self._add_definition(lambda connection: connection.register(name, arrays))
        return Relation.from_expressions(
            [column_name for column_name, _ in columns], expressions, name
        )

    def _define_symbol_list(self, symbols: Sequence[object]) -> str:
        """Store `symbols` in a SQL variable, and return the expression that reads it."""
        name = self.generate_name()
        sql_type, texts = _convert_symbols(symbols)
        arguments = map(format_sql_literal, [json.dumps(texts), json.dumps([sql_type])])
        statement = f"SET VARIABLE {name} = from_json({', '.join(arguments)})"
        self._add_definition(lambda connection: connection.execute(statement))
        return f"getvariable('{name}')"
