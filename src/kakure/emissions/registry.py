"""Lookup of families by name, and inference of the family from the data."""

import inspect
from collections.abc import Mapping
from numbers import Real

import numpy as np

from kakure.core import validation
from kakure.core.errors import InputError, ObservationError, format_value, format_values
from kakure.core.types import Array
from kakure.data.sequences import Sequences
from kakure.data.values import get_symbols
from kakure.emissions.base import FAMILIES, Emissions
from kakure.emissions.composite.independent import Independent
from kakure.emissions.composite.mixture import Mixture
from kakure.emissions.composite.zero_inflated import ZeroInflated
from kakure.emissions.families import Categorical
from kakure.emissions.numeric import require_observed
from kakure.emissions.parametric import Parametric

_MIXTURE_SUFFIX, _ZERO_INFLATED_PREFIX = "-mixture", "zero-inflated-"
_SYNONYMS = frozendict(
    {
        "normal": "gaussian",
        "t": "student-t",
        "student": "student-t",
        "studentst": "student-t",
        "negbin": "negative-binomial",
        "nbinom": "negative-binomial",
    }
)


def family_names(combined: bool = False) -> list[str]:
    """Return the family names that `kk.fit` accepts.

    Parameters
    ----------
    combined : bool
        Whether to include the mixture and zero-inflated families.

    Returns
    -------
    list of str
        The names, including those of user-defined families.
    """
    names = sorted(n for n, k in FAMILIES.items() if issubclass(k, Parametric) or k is Categorical)
    if not combined:
        return names
    numeric = [name for name in names if issubclass(FAMILIES[name], Parametric)]
    inflated = [_ZERO_INFLATED_PREFIX + name for name in numeric if name != "multinomial"]
    return names + inflated + [name + _MIXTURE_SUFFIX for name in numeric + inflated]


def normalize_family_name(name: object) -> str:
    """Return `name` as `family_names` spells it, ignoring case, dashes and underscores."""

    def build_key(text: str) -> str:
        return "".join(filter(str.isalnum, text.lower()))

    if isinstance(name, str) and name in FAMILIES:
        return name
    name_by_key = _SYNONYMS | {build_key(family_name): family_name for family_name in FAMILIES}
    key = build_key(name) if isinstance(name, str) else ""
    if key in name_by_key:
        return name_by_key[key]
    prefix, suffix = build_key(_ZERO_INFLATED_PREFIX), build_key(_MIXTURE_SUFFIX)
    base_key = key.removeprefix(prefix).removesuffix(suffix)
    is_inflated, is_mixture = key.startswith(prefix), key.endswith(suffix)
    if base_key not in name_by_key:
        raise InputError(
            f"{format_value(name)} is not one of {format_values(family_names(), 30)}, "
            f'or such a name with "{_ZERO_INFLATED_PREFIX}" before it '
            f'or "{_MIXTURE_SUFFIX}" after it.',
            argument="family",
        )
    return (
        _ZERO_INFLATED_PREFIX * is_inflated + name_by_key[base_key] + _MIXTURE_SUFFIX * is_mixture
    )


def create_placeholder_emissions(
    family: object, data: Sequences, n_states: int, **settings: object
) -> Emissions:
    """Return arbitrary valid emissions with the shape of `data`, which are not yet encoded.

    `family` is a name, a class, None to infer it, or a dict of those with an entry for each column.
    Each of the `settings` that is not None is passed to every `create_placeholder` that accepts it.
    """
    n_columns = data.feature_table.shape[1]
    if isinstance(family, Mapping):
        if len(family) != n_columns:
            raise InputError(
                f"it names {len(family)} columns, but x has {n_columns}.", argument="family"
            )
        requested_families = list(family.values())
    else:
        requested_families = [family] * n_columns
    require_observed(data)
    families = [
        _infer_family(data, i) if choice is None else _resolve_family(choice)
        for i, choice in enumerate(requested_families)
    ]
    is_joint = all(choice == families[0] for choice in families) and families[0] != "categorical"
    slices = [slice(0, n_columns)] if is_joint else [slice(i, i + 1) for i in range(n_columns)]
    settings = {name: value for name, value in settings.items() if value is not None}
    parts, used_settings = [], set[str]()
    for columns in slices:
        try:
            part, part_settings = _create_placeholder(
                families[columns.start], data.select_features(columns), n_states, settings
            )
        except ObservationError as error:
            error.feature = columns.start + (error.feature or 0) if n_columns > 1 else None
            raise
        if requested_families[columns.start] is None:
            _reject_identifier_column(part, data, columns.start)
        parts.append(part)
        used_settings |= part_settings
    for name in sorted(settings.keys() - used_settings):
        raise InputError(f"a {parts[0].display_name} model has no use for it.", argument=name)
    return parts[0] if len(parts) == 1 else Independent(parts)


def _resolve_family(family: object) -> str | type[Emissions]:
    if isinstance(family, type) and issubclass(family, Emissions):
        return family
    return normalize_family_name(family)


def _create_placeholder(
    family: str | type[Emissions], data: Sequences, n_states: int, settings: dict[str, object]
) -> tuple[Emissions, set[str]]:
    """Return placeholder emissions, and the names of the `settings` that they used."""
    if isinstance(family, str) and family not in FAMILIES:
        if family.endswith(_MIXTURE_SUFFIX):
            n_components = validation.validate_integer(
                "components", settings.get("components", 2), 1, 10_000
            )
            inner, used_settings = _create_placeholder(
                family.removesuffix(_MIXTURE_SUFFIX), data, n_states * n_components, settings
            )
            mixture = Mixture(
                np.full((n_states, n_components), 1 / n_components),
                inner.tie_within_groups(n_components),
            )
            return mixture, used_settings | (settings.keys() & {"components"})
        inner, used_settings = _create_placeholder(
            family.removeprefix(_ZERO_INFLATED_PREFIX), data, n_states, settings
        )
        return ZeroInflated(np.full((n_states, *data.values.shape[1:]), 0.5), inner), used_settings
    family_class = FAMILIES[family] if isinstance(family, str) else family
    used_settings = settings.keys() & inspect.signature(family_class.create_placeholder).parameters
    options = {name: settings[name] for name in used_settings}
    return family_class.create_placeholder(data, n_states, **options), used_settings


def _describe_column(data: Sequences, column: int) -> str:
    names = data.schema and data.schema.columns
    return f"the values of {format_value(names[column])}" if names else "the values"


def _reject_identifier_column(emissions: Emissions, data: Sequences, column: int) -> None:
    """Raise `InputError` if a column that was inferred to be categorical looks like identifiers."""
    # A small corpus repeats few words, but labels show that the text is the observation.
    is_text = isinstance(emissions, Categorical) and data.state_mask is None
    if is_text and len(symbols := emissions.settings["symbols"]) > max(20, 0.9 * data.n_steps):
        raise InputError(
            f"{_describe_column(data, column)} are nearly all different texts, such as "
            f"{format_value(symbols[0])}.",
            argument="family",
            hint='If they really are symbols, choose "categorical".',
        )


def _infer_family(data: Sequences, column: int) -> str:
    values = data.feature_table[:, column : column + 1]
    if get_symbols(values) or values.dtype.kind in "USTb":
        return "categorical"
    if values.dtype.kind in "mM":
        raise InputError(
            f"{_describe_column(data, column)} are times.",
            argument="x",
            hint="Leave them out with columns=, or order the rows by them with time=.",
        )
    values = np.ma.compressed(values)
    if values.dtype == object:
        if not any(issubclass(item_type, Real) for item_type in set(map(type, values)) - {bool}):
            return "categorical"
        # NaN among text is a missing value, but text among numbers is an error.
        values = np.array([value for value in values if isinstance(value, Real)], dtype=float)
        if np.isnan(values).all():
            return "categorical"
    if values.dtype.kind in "iu" or (values.dtype.kind == "f" and _is_integer_valued(values)):
        table = data.feature_table
        if data.schema is None and table.shape[1] > 1 and _has_fractions(table):
            return "gaussian"  # All the columns of an array get one family.
        raise InputError(
            f'{_describe_column(data, column)} are integers, so choose "poisson" for counts, '
            '"categorical" for codes or "gaussian" for measurements.',
            argument="family",
        )
    return "gaussian"


def _has_fractions(values: Array) -> bool:
    return values.dtype.kind == "f" and not _is_integer_valued(np.ma.compressed(values))


def _is_integer_valued(values: Array) -> bool:
    for part in values[:1000], values:
        finite = part[np.isfinite(part)]
        if (np.floor(finite) != finite).any():
            return False
    return len(finite) > 0
