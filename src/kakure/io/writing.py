"""Writers of results as CSV, TSV, Parquet, BED, bedGraph or CoNLL-U."""

import re
from collections import deque
from collections.abc import Buffer, Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from kakure.core.display import escape_unprintable
from kakure.core.types import Array, Integers, PathName
from kakure.data.parsing.cells import FORMULA_PREFIXES, SIGNED_NUMBER_PATTERN, escape_formula
from kakure.data.values import attach_symbols, get_symbols
from kakure.io.database import Database, NamedArrays, Relation, format_sql_literal
from kakure.io.dataset import Dataset, align_headers
from kakure.io.files import is_replaceable, iterate_line_blocks, open_output
from kakure.io.formats.conllu import ConlluRecords
from kakure.io.formats.delimited import DelimitedTable
from kakure.io.segments import merge_intervals
lazy from kakure.io.formats import csv_append

TABLE_FORMATS = "csv", "tsv", "parquet"
_SEPARATORS = frozendict(csv=",", tsv="\t")


def write_table(path: PathName | None, format: str, database: Database, relation: Relation) -> None:
    """Write `relation` in one of `TABLE_FORMATS`, to standard output if `path` is None."""
    if format == "parquet":
        _write_parquet(path, database.fetch_arrow(relation))
        return
    types = enumerate(database.get_column_types(relation.query))
    select_list = ", ".join(
        _build_formula_escape(f"c{i}") if sql_type == "VARCHAR" else f"c{i}"
        for i, sql_type in types
    )
    body = _export_query(
        database, f"SELECT {select_list} FROM ({relation.query})", _build_copy_options(format)
    )
    _write_blocks(path, chain(_export_header(database, relation.header, format), body))


def write_rows(path: PathName | None, format: str, data: Dataset, results: NamedArrays) -> None:
    """Write the input columns and then `results`, whose first is the dictionary-encoded state."""
    if format == "parquet":
        table = _concatenate_arrow_tables(data)
        result_table = data.database.fetch_arrow(data.database.register_arrays(results))
        for field, column in zip(result_table.schema, result_table.columns, strict=True):
            table = table.append_column(field, column)
        _write_parquet(path, table)
    elif not (len(results) == 2 and _try_append_to_lines(path, format, data, results)):
        relation = data.to_relation().join_by_position(data.database.register_arrays(results))
        write_table(path, format, data.database, relation)


def _concatenate_arrow_tables(data: Dataset) -> pa.Table:
    """Return the input columns as `Dataset.to_relation` does, but in their original types."""
    tables = [file.to_arrow(data.database) for file in data.files]
    if len(tables) == 1:
        return tables[0]
    column_names, indices = align_headers([table.column_names for table in tables])
    file_names = (
        pa.repeat(escape_unprintable(f.name), len(t))
        for f, t in zip(data.files, tables, strict=True)
    )
    columns = [pa.chunked_array(file_names)]
    for column_indices in zip(*indices, strict=True):
        pairs = zip(tables, column_indices, strict=True)
        parts = [pa.table({"": pa.nulls(len(t)) if i is None else t.column(i)}) for t, i in pairs]
        try:
            columns += pa.concat_tables(parts, promote_options="permissive").columns
        except pa.ArrowException:  # Such as numbers in one file and text in another.
            text_schema = pa.schema({"": pa.large_string()})
            columns += pa.concat_tables(part.cast(text_schema) for part in parts).columns
    return pa.table(columns, ["file", *column_names])


def _write_parquet(path: PathName | None, table: pa.Table) -> None:
    names = [
        n or f"column {i + 1}" for i, n in enumerate(deduplicate_column_names(table.column_names))
    ]
    with open_output(path) as file:
        # Renaming also drops the metadata of pandas, which describes columns by name.
        pq.write_table(table if names == table.column_names else table.rename_columns(names), file)


def _try_append_to_lines(
    path: PathName | None, format: str, data: Dataset, results: NamedArrays
) -> bool:
    """Write the output by the `csv_append` fast path, and return whether that was possible."""
    result_names, (states, probabilities) = zip(*results, strict=True)
    (table, *other_files), separator = data.files, _SEPARATORS.get(format, "")
    if other_files or not isinstance(table, DelimitedTable) or not table.can_copy_lines(separator):
        return False

    def iterate_blocks() -> Iterator[Array]:
        state_names = list(map(str, get_symbols(states) or ()))
        return csv_append.append_columns(
            table.iterate_data_blocks(),
            separator,
            len(table.header),
            states,
            state_names,
            probabilities,
        )

    try:
        if not is_replaceable(path):  # Output to a pipe cannot be undone, so do a dry run first.
            deque(iterate_blocks(), 0)
        _write_blocks(
            path,
            chain(
                _export_header(data.database, [*table.header, *result_names], format),
                iterate_blocks(),
            ),
        )
    except csv_append.FastPathUnsupportedError:
        return False
    return True


def deduplicate_column_names(header: list[str]) -> list[str]:
    """Return the names, with "input_" prefixed to the earlier of two equal ones."""
    names, used_names = [], set[str]()
    for name in reversed(header):
        while name and (
            name in used_names or name.lower() in used_names & {"state", "probability"}
        ):
            name = f"input_{name}"
        names.append(name)
        used_names.add(name)
    return names[::-1]


def _build_copy_options(format: str) -> str:
    return f"FORMAT csv, HEADER false, NEW_LINE '\\n', DELIMITER '{_SEPARATORS[format]}'"


def _export_header(database: Database, header: list[str], format: str) -> Iterator[bytes]:
    select_list = ", ".join(
        format_sql_literal(escape_formula(name)) if name else "NULL"
        for name in deduplicate_column_names(header)
    )
    return _export_query(database, f"SELECT {select_list}", _build_copy_options(format))


def _build_formula_escape(cell: str) -> str:
    """Return SQL that escapes a spreadsheet formula. Numbers and single signs are unchanged."""
    has_formula_prefix = f"ascii({cell}) IN {tuple(map(ord, FORMULA_PREFIXES))}"
    number_pattern = format_sql_literal(SIGNED_NUMBER_PATTERN)
    is_text = f"length({cell}) > 1 AND NOT regexp_full_match({cell}, {number_pattern})"
    return f"if({has_formula_prefix}, if({is_text}, '''' || {cell}, {cell}), {cell})"


def _export_query(database: Database, query: str, options: str) -> Iterator[bytes]:
    """Yield the result as CSV, through the only directory in which DuckDB may write."""
    path = database.storage.generate_path()
    database.execute_query(f"COPY ({query}) TO {format_sql_literal(path)} ({options})")
    return iterate_line_blocks(path)


def _write_blocks(path: PathName | None, blocks: Iterable[Buffer]) -> None:
    with open_output(path) as file:
        file.writelines(blocks)


def write_bed(
    path: PathName | None, data: Dataset, row_states: Integers, labels: Sequence[object]
) -> None:
    """Write a line for each segment, with the label of its state in the fourth column."""
    names, starts, ends, states = merge_intervals(data, row_states)
    chromosomes = [re.sub(r"[\t\r\n]", "_", str(name)) for name in get_symbols(names) or ()]
    columns = (
        attach_symbols(names, chromosomes),
        starts,
        ends,
        attach_symbols(states, _replace_whitespace(labels)),
    )
    relation = data.database.register_arrays([("", column) for column in columns])
    _write_blocks(
        path,
        _export_query(data.database, relation.query, f"{_build_copy_options('tsv')}, QUOTE ''"),
    )


def write_conllu(
    path: PathName | None,
    data: Dataset,
    row_states: Integers,
    state_names: Sequence[object],
    field: str | None,
) -> None:
    """Write the input with each word's state in `field`, or else in the `misc` field."""
    tags: Array = np.array(_replace_whitespace(state_names), dtype=object)[row_states]
    with open_output(path) as output:
        for file in data.files:
            assert isinstance(file, ConlluRecords)
            file_tags, tags = np.split(tags, [file.lengths.sum()])
            output.write(file.format_with_tags(field, file_tags).encode())


def _replace_whitespace(names: Sequence[object]) -> list[str]:
    return [re.sub(r"\s+", "_", str(name)) or "_" for name in names]
