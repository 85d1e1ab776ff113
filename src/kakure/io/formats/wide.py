"""A wide table, with one sequence per row, unpivoted to one step per row."""

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

import numpy as np

from kakure.core.errors import InputError, Location, format_values
from kakure.core.types import Array
from kakure.data.parsing.cells import CellError, normalize_text
from kakure.data.parsing.times import TimeParser
from kakure.data.values import get_symbols
from kakure.io.database import Database, Relation, format_sql_list
from kakure.io.formats.header import is_number_or_date
from kakure.io.formats.table import SqlTable

_NUMBERED_NAME_PATTERN = re.compile(r"(.*?)[\s_.-]*(\d+)", re.ASCII)
_PREFIXED_NAME_PATTERN = re.compile(r"(\D*?)[\s_.-]*(\d.*)", re.ASCII)
_YEAR_PATTERN = re.compile(r"[12]\d{3}\D")
_DEFAULT_VARIABLE_NAME = "value"

type Variables = dict[str, dict[str, int]]  # The column of each variable, by step label.


class WideTable(SqlTable):
    """An unpivoted table: the per-sequence constants, then "step", then the variables."""

    def __init__(self, table: SqlTable, database: Database, role_names: Collection[str]) -> None:
        self._wide_table, self.default_marks = table, table.default_marks
        role_columns = {index for name in role_names for index in table.find_matching_columns(name)}
        self._variables = _find_variables(table, role_columns)
        self._step_labels = _sort_labels([label for v in self._variables.values() for label in v])
        step_columns = {
            index for variable in self._variables.values() for index in variable.values()
        }
        self._constant_columns = [i for i in range(len(table.header)) if i not in step_columns]
        value_lists = [
            ", ".join(
                f"c{v[label]}::VARCHAR" if label in v else "NULL" for label in self._step_labels
            )
            for v in self._variables.values()
        ]
        # A sequence ends at its last value that is not missing.
        missing = format_sql_list(table.options.missing_symbols - set(table.options.symbols))
        position = f"lambda cell, i: if(trim(cell) NOT IN {missing}, i, 1)"
        last_positions = ", ".join(
            f"list_max(list_transform([{expressions}], {position}))" for expressions in value_lists
        )
        source = f"(SELECT *, greatest({last_positions}) AS n FROM {table.source})"
        expressions = [f"c{i}" for i in self._constant_columns]
        expressions += [
            f"unnest({format_sql_list(self._step_labels)}[:n])",
            *(f"unnest([{c}][:n])" for c in value_lists),
        ]
        header = [*(table.header[i] for i in self._constant_columns), "step", *self._variables]
        super().__init__(
            table.name,
            database,
            Relation.from_expressions(header, expressions, source),
            table.options,
        )
        self.lengths = database.fetch_array(f"SELECT n FROM {source}").astype(np.int64)
        self.sequence_names = list(range(1, len(self.lengths) + 1))
        self.observable_columns = range(len(self._constant_columns) + 1, len(header))
        column_names = format_values([table.header[i] for i in sorted(step_columns)], 3)
        self.notes = [*table.notes, f"took columns {column_names} for the steps."]

    def get_default_roles(self, model_roles: dict[str, str]) -> dict[str, str]:
        return {
            role: name for role, name in model_roles.items() if self.find_matching_columns(name)
        }

    def read_keys(self, columns: Sequence[int]) -> Array:
        keys = super().read_keys(columns)
        if len(get_symbols(keys) or ()) != len(self.lengths):
            raise InputError(
                "two rows have the same key.",
                location=Location(file=self.name),
                hint="With --wide, each row needs its own value of --by.",
            )
        return keys

    def get_location(self, row: int, column: int | None = None) -> Location:
        sequence, position = self.locate_row(row)
        label = self._step_labels[position - 1]
        columns = [*self._constant_columns, None, *(v.get(label) for v in self._variables.values())]
        return self._wide_table.get_location(
            int(sequence) - 1, None if column is None else columns[column]
        )


def _find_variables(table: SqlTable, role_columns: set[int]) -> Variables:
    """Group columns such as x1, x2, y1, y2 or 2020, 2021. Otherwise, all form one variable."""
    column_names = {
        i: normalize_text(column_name)
        for i, column_name in enumerate(table.header)
        if i not in role_columns
    }
    variables: Variables = {}
    compound_matches = _match_compound_labels(column_names.values())
    for index, column_name in column_names.items() if table.has_header else ():
        match = compound_matches.get(column_name) or _NUMBERED_NAME_PATTERN.fullmatch(column_name)
        name, label = (
            ("", column_name) if is_number_or_date(column_name) or not match else match.groups()
        )
        if match or is_number_or_date(column_name):
            if label in (variable := variables.setdefault(name or _DEFAULT_VARIABLE_NAME, {})):
                raise InputError(
                    f"two columns are step {label} of one variable.",
                    location=Location(file=table.name),
                )
            variable[label] = index
    if variables := {name: steps for name, steps in variables.items() if len(steps) > 1}:
        for name, steps in variables.items():
            step_names = [column_names[index] for index in steps.values()]
            is_signed = step_names == [f"{name}-{label}" for label in steps]
            if is_signed and _sort_labels(list(steps)) == list(steps)[::-1]:
                raise InputError(
                    f"the steps of {format_values(step_names)} may be negative or positive.",
                    location=Location(file=table.name),
                    hint="Number the columns in order of time, from 1.",
                )
        return variables
    if 0 in column_names:
        cells = [row[0] for row in table.fetch_rows(None)]
        hint = "If it names the rows, give --by."
        for index in table.find_identifier_columns({0: cells}, np.zeros(len(cells)), hint):
            del column_names[index]
    if len(set(column_names.values())) < max(len(column_names), 1):
        raise InputError(
            "the step columns are absent, or have duplicate names.",
            location=Location(file=table.name),
            hint="With --wide, each step needs a column with its own name.",
        )
    return {
        _DEFAULT_VARIABLE_NAME: {column_name: index for index, column_name in column_names.items()}
    }


def _match_compound_labels(column_names: Iterable[str]) -> dict[str, re.Match[str]]:
    """Match names such as gdp2023Q4 and t0.5, whose label has several numbers.

    In x1.1, x1.2, x2.1, x2.2, the first number belongs to the variable instead.
    """
    matches_by_prefix: dict[str, list[re.Match[str]]] = {}
    for match in filter(None, map(_PREFIXED_NAME_PATTERN.fullmatch, column_names)):
        matches_by_prefix.setdefault(match[1], []).append(match)
    compound_matches: dict[str, re.Match[str]] = {}
    for matches in matches_by_prefix.values():
        parts = [
            part.groups() for m in matches if (part := _NUMBERED_NAME_PATTERN.fullmatch(m.string))
        ]
        is_grid = len(parts) == len({p[0] for p in parts}) * len({p[1] for p in parts})
        if not is_grid or all(_YEAR_PATTERN.match(match[2]) for match in matches):
            with suppress(CellError):
                TimeParser().parse_cells([match[2] for match in matches])
                compound_matches |= {match.string: match for match in matches}
    return compound_matches


def _sort_labels(labels: list[str]) -> list[str]:
    """Return the distinct labels, sorted if they are times, or else in order of appearance."""
    labels = list(dict.fromkeys(labels))
    with suppress(CellError):
        return [labels[i] for i in TimeParser().parse_cells(labels).argsort(kind="stable")]
    return labels
