"""The observations read from files, and the mapping from a step back to its file location."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from kakure.core.display import escape_unprintable
from kakure.core.errors import (
    InputError,
    Location,
    ObservationError,
    RowError,
    format_value,
    format_values,
)
from kakure.core.types import Array, Integers
from kakure.data import inputs
from kakure.data.grouping import join_column_names
from kakure.data.parsing.cells import casefold_name
from kakure.data.sequences import ColumnSchema, Sequences
from kakure.data.values import attach_symbols, decode_column, get_symbols
from kakure.io.columns import ColumnRequest, ColumnSelection
from kakure.io.database import Database, Relation, format_sql_literal
from kakure.io.formats import bed
from kakure.io.formats.records import Records
from kakure.io.formats.table import SqlTable


class Dataset:
    """The observations in one or more files. Pass `x` and `**options` to any fit or method.

    No sequence spans two files.

    Attributes
    ----------
    x : dict of str to ndarray
        Columns of shape (n_steps,), with an entry for each row of the files. Text is
        dictionary-encoded as small integers: `data[name]` returns a column's decoded values.
    options : dict
        The `lengths`, `by`, `time`, `labels` and other options that describe `x`.
    columns : list of str
        The keys in `x` of the observations.
    notes : list of str
        Assumptions made about the files. `read` also logs them, as warnings of the "kakure" logger.
    """

    def __init__(self, files: list[Records], request: ColumnRequest, database: Database) -> None:
        self.files, self.database, first_file = files, database, files[0]
        for file in files:
            if file.format_name != first_file.format_name:
                reason = f"the file is not in the same format as {first_file.name}."
                raise InputError(reason, location=Location(file=file.name))
        # Only tables have keys, times and covariates. Either all files are tables, or none is.
        self._tables = [file for file in files if isinstance(file, SqlTable)]
        selection = request.select_columns(first_file)
        names = [_get_column_name(first_file, column) for column in selection.observed]
        self.columns = list(request.model_columns or names)
        self._selections = [
            selection,
            *(_select_same_columns(names, request, f) for f in files[1:]),
        ]
        self.x: dict[str, Array] = {}
        self.options: dict[str, Any] = {"by": None, "time": None}
        self._add_features(request)
        if selection.by:
            key_names = [_get_column_name(first_file, column) for column in selection.by]
            by = self.options["by"] = join_column_names("by", key_names)
            keys = list(map(self._read_keys, self._tables, self._selections, strict=True))
            self._add_column(str(by), keys)
        for role, column in selection.roles.items():
            self.options[role] = _get_column_name(first_file, column)
            self._add_column(self.options[role], self._read_role(role, request))
        for argument in selection.covariates:
            self._add_covariates(argument, request)
        self.notes = [f"{file.name}: {note}" for file in files for note in file.notes]
        if excluded := [first_file.header[column] for column in selection.excluded]:
            self.notes += [
                f"Left out, as dates, identifiers or remarks: {format_values(excluded)}."
            ]
        self._file_offsets = np.cumsum([0, *(file.lengths.sum() for file in files)])
        self.n_steps = int(self._file_offsets[-1])
        if not selection.by:
            self.options["lengths"] = np.concatenate([file.lengths for file in files])

    def _add_features(self, request: ColumnRequest) -> None:
        pairs = list(zip(self.files, self._selections, strict=True))
        categorical_mask = [
            request.is_categorical(feature, self.files[0], column)
            for feature, column in enumerate(self._selections[0].observed)
        ]
        for file, selection in pairs:
            numeric_columns = [
                c for i, c in enumerate(selection.observed) if not categorical_mask[i]
            ]
            if numeric_columns and isinstance(file, SqlTable):
                file.cast_numbers(numeric_columns)
        for feature, is_categorical in enumerate(categorical_mask):
            parts = [
                request.read_feature(feature, file, selection.observed[feature], is_categorical)
                for file, selection in pairs
            ]
            self._add_column(self.columns[feature], parts)
        if not any(map(get_symbols, self.x.values())):
            for table in self._tables:
                if len(table.header) == len(self.columns):
                    table.require_no_empty_rows()

    def _read_role(self, role: str, request: ColumnRequest) -> list[Array]:
        """Return each file's "time" or "labels" column."""
        columns = [selection.roles[role] for selection in self._selections]
        if role == "time":
            return [np.asarray(t.read_times(c)) for t, c in zip(self._tables, columns, strict=True)]
        states = request.model.states if request.model else None
        return [f.read_symbols(c, states) for f, c in zip(self.files, columns, strict=True)]

    def _read_keys(self, file: SqlTable, selection: ColumnSelection) -> Array:
        codes = file.read_keys(selection.by)
        if len(self.files) == 1:
            return codes
        return attach_symbols(
            codes, [self._qualify_name(file, name) for name in get_symbols(codes) or ()]
        )

    def _add_covariates(self, argument: str, request: ColumnRequest) -> None:
        """Add the columns under their requested names, which may be the model's."""
        self.options[argument] = request.covariates[argument]
        for index, name in enumerate(self.options[argument]):
            columns = [selection.covariates[argument][index] for selection in self._selections]
            categories = request.get_covariate_categories(
                argument, index, self._tables[0], columns[0]
            )
            if list(self._selections[0].by) == columns[:1]:  # One array is both key and covariate.
                if len(self.files) > 1:
                    raise InputError(
                        f"column {format_value(name)} cannot also identify the sequences of "
                        "several files.",
                        argument=argument,
                        hint="Copy the column.",
                    )
                self.x.pop(name, None)
            if name not in self.x:
                parts = [
                    table.read_numbers(column)
                    if categories is None
                    else table.read_symbols(column, categories)
                    for table, column in zip(self._tables, columns, strict=True)
                ]
                self._add_column(name, parts)

    def _qualify_name(self, file: Records, sequence: object) -> object:
        return f"{file.name}: {sequence}"

    def _add_column(self, name: str, parts: list[Array]) -> None:
        if name in self.x:
            raise InputError(
                f"two columns would be named {format_value(name)}.",
                location=Location(file=self.files[0].name),
            )
        self.x[name] = parts[0] if len(parts) == 1 else _concatenate_columns(parts)

    def __getitem__(self, name: str) -> Array:
        values = self.x[name]
        return decode_column(values) if get_symbols(values) else values

    @cached_property
    def order(self) -> Sequences:
        """The grouping and order of the rows as sequences, without observations."""
        placeholder = "".join(self.x) + " "  # No column has this name.
        x = self.x | {placeholder: np.zeros(self.n_steps, np.uint8)}
        schema = ColumnSchema((placeholder,), self.options["by"], self.options["time"])
        return inputs.read_sequences(x, self.options.get("lengths"), None, schema, {})[0]

    @cached_property
    def sequences(self) -> tuple[Sequence[object], Integers]:
        """The name and the length of each sequence, in order of first row."""
        if self.options["by"]:
            schema = self.order.schema
            return (schema and schema.sequence_names) or [], self.order.lengths
        names = [
            self._get_sequence_name(file, name)
            for file in self.files
            for name in file.sequence_names
        ]
        return names, self.options["lengths"]

    def _get_sequence_name(self, file: Records, name: object) -> object:
        if len(self.files) == 1 or not isinstance(file, SqlTable):
            return name
        return file.name if len(file.sequence_names) == 1 else self._qualify_name(file, name)

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Replace the position in `x` of an error by its location in the files."""
        try:
            yield
        except ObservationError as error:
            index = int(np.searchsorted(self._file_offsets, error.step, side="right")) - 1
            observed, column = self._selections[index].observed, None
            if not isinstance(error, RowError) and (
                error.feature is not None or len(observed) == 1
            ):
                column = observed[error.feature or 0]
            row = error.step - int(self._file_offsets[index])
            location = self.files[index].get_location(row, column)
            raise InputError(error.reason, location=location, hint=error.hint) from None
        except InputError as error:
            if error.argument == "x":
                location = replace(error.location or Location(), file=self.files[0].name)
                error.with_argument(None).with_location(location)
            raise

    def to_relation(self) -> Relation:
        """Return the input columns. Several files are aligned by name, after a "file" column."""
        relations = [file.to_relation(self.database, False) for file in self.files]
        if len(relations) == 1:
            return relations[0]
        names, indices = align_headers([relation.header for relation in relations])
        queries = []
        for file, columns, relation in zip(self.files, indices, relations, strict=True):
            expressions = ["NULL" if index is None else f"c{index}" for index in columns]
            name = format_sql_literal(escape_unprintable(file.name))
            queries.append(
                Relation.from_expressions([], [name, *expressions], f"({relation.query})").query
            )
        return Relation(["file", *names], " UNION ALL ".join(queries))

    def read_intervals(self) -> list[Array] | None:
        """Read the genomic interval of each row.

        Returns
        -------
        list of ndarray or None
            The dictionary-encoded chromosomes, the starts and the ends, each of shape (n_steps,).
            None if the files are not tables.
        """
        pairs = zip(self.files, self._selections, strict=True)
        intervals = [
            bed.read_intervals(file, selection.by)
            for file, selection in pairs
            if isinstance(file, SqlTable)
        ]
        return [_concatenate_columns(list(parts)) for parts in zip(*intervals, strict=True)] or None

    def build_time_relation(self) -> Relation | None:
        """Return the time column as written in the files, or None if there is none."""
        if not self.options["time"]:
            return None
        relations = (file.to_relation(self.database, False) for file in self.files)
        queries = (
            f"SELECT c{selection.roles['time']} AS c0 FROM ({relation.query})"
            for relation, selection in zip(relations, self._selections, strict=True)
        )
        return Relation([self.options["time"]], " UNION ALL ".join(queries))


def _select_same_columns(
    names: list[str], request: ColumnRequest, file: Records
) -> ColumnSelection:
    """Select from a later file the columns `names`, which were selected from the first."""
    if isinstance(file, SqlTable) and not (request.columns or request.model_columns):
        request = replace(request, columns=names)
    return request.select_columns(file)


def _get_column_name(file: Records, column: int) -> str:
    return file.header[column] or f"column {column + 1}"


def align_headers(headers: list[list[str]]) -> tuple[list[str], list[list[int | None]]]:
    """Return the union of the names, and the index of each in each header.

    Matching ignores case, except for names that differ only in case within one header.
    """
    counts = [Counter(map(casefold_name, set(header))) for header in headers]
    case_sensitive = {key for count in counts for key, n in count.items() if n > 1}
    names, indices = {}, []
    for header in headers:
        occurrences, index_by_key = Counter[str](), {}
        for index, name in enumerate(header):
            key = name if casefold_name(name) in case_sensitive else casefold_name(name)
            occurrences[key] += 1
            names[key, occurrences[key]], index_by_key[key, occurrences[key]] = name, index
        indices.append(index_by_key)
    return list(names.values()), [list(map(index_by_key.get, names)) for index_by_key in indices]


def _concatenate_columns(parts: list[Array]) -> Array:
    """Concatenate columns, and merge their dictionaries if they are dictionary-encoded."""
    if get_symbols(parts[0]) is None:
        return np.concatenate(parts)
    code_by_symbol: dict[object, int] = {}
    code_maps = [
        [code_by_symbol.setdefault(s, len(code_by_symbol)) for s in get_symbols(part) or ()]
        for part in parts
    ]
    dtype = np.min_scalar_type(len(code_by_symbol))
    codes = [
        np.array(code_map, dtype)[part] for code_map, part in zip(code_maps, parts, strict=True)
    ]
    return attach_symbols(np.concatenate(codes), list(code_by_symbol))
