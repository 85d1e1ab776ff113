"""Selection of the columns that a model reads from a file, and of their types."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from kakure.core.errors import InputError, Location, format_value, format_values
from kakure.core.types import Array, Name
from kakure.data.grouping import join_column_names, split_column_names
from kakure.data.naming import match_names
from kakure.data.parsing import cells
from kakure.data.parsing.cells import casefold_name
from kakure.data.parsing.identifiers import select_sample_rows
from kakure.data.parsing.numbers import find_common_decimal_mark, is_number, parse_number_unchecked
from kakure.io.formats.parse_options import ParseOptions
from kakure.io.formats.records import NamedColumns, Records, TokenRecords
from kakure.io.formats.table import SqlTable
from kakure.io.model_protocol import ModelLike
lazy from kakure.emissions import Emissions
lazy from kakure.emissions.composite.nesting import get_nested_families
lazy from kakure.emissions.registry import normalize_family_name
lazy from kakure.inference.model_parts import get_parts

type FamilySpec = str | Emissions | type[Emissions]
_CATEGORICAL_FAMILIES = "categorical", "words"


class ColumnSelection(NamedTuple):
    """Column indices in one file's header."""

    observed: list[int]
    roles: dict[str, int]  # Keyed by "time" or "labels".
    covariates: dict[str, list[int]]  # Keyed by "covariates" or "transition_covariates".
    by: Sequence[int] = ()
    excluded: Sequence[int] = ()

    @property
    def used_columns(self) -> list[int]:
        """The columns that have an exclusive use. A covariate may also have another use."""
        return [*self.observed, *self.by, *self.roles.values()]


@dataclass
class ColumnRequest:
    """The columns to read from each file: those that the caller names, or else the model's."""

    columns: list[str]
    families: list[FamilySpec | None]
    default_family: FamilySpec | None
    roles: dict[str, str]
    covariates: dict[str, list[str]]
    model: ModelLike | None

    @classmethod
    def from_arguments(
        cls,
        columns: str | Sequence[str] | Mapping[str, FamilySpec | None] | None,
        family: FamilySpec | None,
        model: ModelLike | None,
        roles: Mapping[str, str | Sequence[str] | None],
        covariates: Mapping[str, str | Sequence[str] | None],
    ) -> ColumnRequest:
        """Validate the arguments of `io.read`. `roles` and `covariates` are keyed by argument."""
        names = _to_list(columns)
        families = list(columns.values() if isinstance(columns, Mapping) else [None] * len(names))
        if model and names and len(names) != (n_features := model.emissions.n_features):
            reason = f"the model needs {n_features}, one for each of its features."
            raise InputError(reason, argument="columns")
        if model and names and model.default_columns:
            names = _reorder_names(names, model.default_columns)
        joined_names = {role: join_column_names(role, name) for role, name in roles.items()}
        role_names = {role: name for role, name in joined_names.items() if name is not None}
        schemas, covariate_names = get_covariate_schemas(model), {}
        for argument, value in covariates.items():
            expected = list(schemas[argument].names) if argument in schemas else []
            actual = _to_list(value) if value else expected
            if model and len(actual) != len(expected):
                reason = f"the model has {len(expected)}, but got {format_values(actual)}."
                raise InputError(reason, argument=argument)
            if actual:
                covariate_names[argument] = _reorder_names(actual, expected) if value else expected
        return cls(names, families, family, role_names, covariate_names, model)

    @property
    def model_columns(self) -> Sequence[str]:
        return (self.model and self.model.columns) or ()

    @property
    def role_names(self) -> list[str]:
        """The names of the key, time, label and covariate columns."""
        names = [*(self._model_roles | self.roles).values(), *chain(*self.covariates.values())]
        return [part for name in names for part in {name, *split_column_names(name)} if part]

    @property
    def _state_columns(self) -> Sequence[str]:
        """The names of the states, if the model reads a log-likelihood for each."""
        return (self.model and not self.model.columns and self.model.default_columns) or ()

    def build_parse_options(
        self,
        header: bool | None,
        decimal: str | None,
        *,
        units: bool = False,
        wide: bool = False,
        time_format: str | None = None,
        missing_values: Sequence[Name] | None = None,
    ) -> ParseOptions:
        """Return the options, with the expected column names and the model's symbols."""
        names = [*(self.columns or self.model_columns), *self.role_names]
        names += [name for name in self._state_columns if not is_number(name)]
        symbols = {str(s) for alphabet in self.model_symbols or () for s in alphabet or ()}
        return ParseOptions(
            names, symbols, header, decimal, units, wide, time_format, missing_values
        )

    @property
    def text_columns(self) -> Sequence[str]:
        """The model's columns or, for a tagger without any, the token column of plain text."""
        if self.model is None or self.model.columns or self.model.emissions.family != "words":
            return self.model_columns
        symbols = self.model.emissions.settings["symbols"]
        return ["character" if all(len(str(symbol)) == 1 for symbol in symbols) else "word"]

    @cached_property
    def model_symbols(self) -> list[Sequence[Name] | None] | None:
        """The model's symbols for each feature, or None for a numeric feature."""
        return get_feature_symbols(self.model.emissions) if self.model else None

    @property
    def _model_roles(self) -> dict[str, str]:
        model_roles = {"by": self.model.by, "time": self.model.time} if self.model else {}
        return {role: name for role, name in model_roles.items() if name}

    def select_columns(self, records: Records) -> ColumnSelection:
        """Return the columns of `records` to read. Without names, identifiers are excluded."""
        if isinstance(records, TokenRecords):
            return self.validate_selection(records, self._select_token_columns(records))
        assert isinstance(records, SqlTable)
        selection = self.select_by_name(records)
        if not (self.columns or self.model_columns or self._has_state_columns(records)):
            count = self.model.emissions.n_features if self.model else 1
            selection = self._order_by_states(
                records, _drop_identifier_columns(records, selection, count)
            )
        records.retain_columns([*selection.used_columns, *chain(*selection.covariates.values())])
        return self.validate_selection(records, selection)

    def _has_state_columns(self, table: NamedColumns) -> bool:
        names = self._state_columns
        return table.has_header and bool(names) and all(map(table.find_matching_columns, names))

    def _order_by_states(self, table: NamedColumns, selection: ColumnSelection) -> ColumnSelection:
        """Reorder log-likelihood columns that are named after states to match those states."""
        names = [table.header[i] for i in selection.observed]
        if not (table.has_header and any(not is_number(name) for name in self._state_columns)):
            return selection
        if (ordered := _reorder_names(names, self._state_columns)) == names:
            return selection
        return selection._replace(observed=list(map(table.find_column, ordered)))

    def validate_selection(
        self, records: NamedColumns, selection: ColumnSelection
    ) -> ColumnSelection:
        if self.model and (n_features := self.model.emissions.n_features) != len(
            selection.observed
        ):
            raise InputError(
                f"the model needs {n_features} columns.",
                location=Location(file=records.name),
                hint="Give each with --column.",
            )
        for column, count in Counter(selection.used_columns).items():
            if count > 1:
                name = format_value(records.header[column])
                raise InputError(
                    f"column {name} is given two uses.", location=Location(file=records.name)
                )
        return selection

    def _select_token_columns(self, records: TokenRecords) -> ColumnSelection:
        role_names = {role: name for role, name in self.roles.items() if name}
        is_selectable = records.has_selectable_columns
        unsupported = [role for role in role_names if role != "labels" or not is_selectable]
        unsupported += [*self.covariates] + ["columns"] * bool(self.columns and not is_selectable)
        if unsupported:
            raise records.build_unsupported_error(unsupported[0])
        names = self.columns or [
            name
            for name in self.model_columns
            if is_selectable and records.find_matching_columns(name)
        ]
        observed = list(map(records.find_column, names)) or [records.observed_column]
        roles = {role: records.find_column(name) for role, name in role_names.items()}
        return ColumnSelection(observed, roles, {})

    def select_by_name(self, table: NamedColumns) -> ColumnSelection:
        """Resolve names to indices. Without names, every column with no role is observed."""
        role_names = table.get_default_roles(self._model_roles) | self.roles
        role_names = {role: name for role, name in role_names.items() if name}
        by = []
        if (key := role_names.pop("by", None)) is not None:
            key_names = [key] if table.find_matching_columns(key) else split_column_names(key)
            by = list(map(table.find_column, key_names))
        roles = {role: table.find_column(name) for role, name in role_names.items()}
        covariates = {
            argument: list(map(table.find_column, names))
            for argument, names in self.covariates.items()
        }
        used = {*by, *roles.values(), *chain.from_iterable(covariates.values())}
        if (candidates := table.observable_columns) is None:
            candidates = range(len(table.header))
        unused = [index for index in candidates if index not in used]
        names = self.columns or self.model_columns
        names = names or (self._state_columns if self._has_state_columns(table) else ())
        has_explicit_names = self.columns or (table.has_header and table.observable_columns is None)
        is_positional = not (has_explicit_names or all(map(table.find_matching_columns, names)))
        is_positional = is_positional and len(unused) == len(names)
        observed = unused if is_positional or not names else list(map(table.find_column, names))
        selection = ColumnSelection(observed, roles, covariates, by)
        return selection if names else self._order_by_states(table, selection)

    def get_family(self, feature: int) -> FamilySpec | None:
        return (self.families[feature] if self.families else None) or self.default_family

    def is_categorical(self, feature: int, records: Records, column: int) -> bool:
        """Return whether a feature has symbols, by the model, else its family, else the cells."""
        if self.model_symbols:
            return self.model_symbols[feature] is not None
        if family := self.get_family(feature):
            name = normalize_family_name(family) if isinstance(family, str) else family.family
            return name in _CATEGORICAL_FAMILIES
        return not (isinstance(records, SqlTable) and records.is_numeric_column(column))

    def read_feature(
        self, feature: int, records: Records, column: int, is_categorical: bool
    ) -> Array:
        if is_categorical:
            return records.read_symbols(
                column, self.model_symbols[feature] if self.model_symbols else None
            )
        if isinstance(records, TokenRecords):
            raise InputError(
                f"{records.format_name} holds symbols, not numbers.",
                location=Location(file=records.name),
            )
        assert isinstance(records, SqlTable)
        may_be_codes = not (
            self.model or self.get_family(feature) or _has_fractions(records.sample_cells(column))
        )
        hint = 'For codes, choose the family "categorical".' if may_be_codes else None
        return records.read_numbers(column, hint)

    def get_covariate_categories(
        self, argument: str, index: int, table: SqlTable, column: int
    ) -> Sequence[Name] | None:
        """Return a covariate's categories, which are empty before a fit, or None if numeric."""
        schema = get_covariate_schemas(self.model).get(argument)
        if schema and index < len(schema.categories):
            return schema.categories[index]
        if table.is_numeric_column(column) or cells.are_booleans(table.sample_cells(column)):
            return None
        return ()


def _to_list(names: str | Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _reorder_names(names: list[str], expected: Sequence[str]) -> list[str]:
    """Put each name that is in `expected` at its index there. The others keep their order."""
    if len(names) != len(expected) or len(set(names)) < len(names):
        return names
    actual_names, expected_names = set(names), set(expected)
    expected_by_casefold = {casefold_name(n): n for n in expected if n not in actual_names}
    normalized = [
        expected_by_casefold.pop(casefold_name(n), n) if n not in expected_names else n
        for n in names
    ]
    return [normalized[index] for index in match_names(normalized, expected)]


class CovariateSchema(NamedTuple):
    """The covariates that one argument supplies to a model."""

    names: tuple[str, ...]
    categories: tuple[tuple[Name, ...] | None, ...]  # None for a numeric covariate.


def get_covariate_schemas(model: ModelLike | None) -> dict[str, CovariateSchema]:
    """Return the model's covariates, keyed by the argument that supplies them."""
    schemas = {}
    if model and model.emissions.n_inputs:
        categories = model.emissions.inputs.merge_categories()
        schemas["covariates"] = CovariateSchema(tuple(categories), tuple(categories.values()))
    if model and (design := get_parts(model).chain.model.design):
        schemas["transition_covariates"] = CovariateSchema(design.names, design.categories)
    return schemas


def get_feature_symbols(emissions: Emissions) -> list[Sequence[Name] | None]:
    """Return the symbols of each feature, or None for a numeric feature."""
    families = (get_nested_families(emissions, i)[-1] for i in range(emissions.n_features))
    return [getattr(family, "symbols", None) for family in families]


def _drop_identifier_columns(
    table: SqlTable, selection: ColumnSelection, feature_count: int
) -> ColumnSelection:
    """Exclude dates, identifiers and remarks. Raise if the remaining columns are ambiguous."""
    if table.is_ambiguous:
        raise InputError(
            "this is either one column with decimal commas, or two with no header.",
            location=Location(file=table.name),
            hint='Give --decimal "," for the first, or add a header row.',
        )
    if len(candidates := selection.observed) == 1:
        return selection
    samples = {i: sample for i in candidates if (sample := table.sample_cells(i))}
    rows, sequences = _sample_steps(table, selection)
    columns = {i: [row[i] for row in rows] for i in samples}
    hint = "Choose what to model with --column."
    excluded = table.find_identifier_columns(columns, sequences, hint)
    remaining = [i for i in samples if i not in excluded]
    if len(remaining) == feature_count or (
        remaining and all(_has_fractions(samples[i]) for i in remaining)
    ):
        return selection._replace(observed=remaining, excluded=excluded)
    choices = format_values([table.header[i] for i in remaining or candidates] or table.header, 30)
    raise InputError(
        "the columns to model are ambiguous.",
        location=Location(file=table.name),
        hint=f"Choose what to model with --column, from {choices}.",
    )


def _sample_steps(
    table: SqlTable, selection: ColumnSelection
) -> tuple[list[list[str | None]], Array]:
    """Return the cells of the first steps in order of `by` and `time`, and their sequences."""
    if not (selection.by or "time" in selection.roles or len(table.sequence_names) > 1):
        rows = table.fetch_rows(None)
        return rows, np.zeros(len(rows))
    table.retain_columns(range(len(table.header)))
    lengths, order = table.lengths, None
    if selection.by:
        keys = table.read_keys(selection.by)
        lengths, order = np.bincount(keys), keys.argsort(kind="stable")
    times = table.read_times(selection.roles["time"]) if "time" in selection.roles else None
    indices, sequences = select_sample_rows(lengths, order, times)
    return table.fetch_rows(indices), sequences


def _has_fractions(sample: list[str]) -> bool:
    decimal = find_common_decimal_mark(sample[:50])
    return any(parse_number_unchecked(cell, decimal) % 1 for cell in sample if is_number(cell))
