"""Resolve aliases of parameter names in `fixed`, `priors` and `pseudocounts`.

"intercepts" are a regression's parameters at an origin of 0, on the scale of its link. A part of
`Independent` emissions may be given by its index, which is its name until columns are known.
"""

from collections.abc import Mapping
from itertools import chain
from typing import cast, overload

import numpy as np
from numpy.typing import ArrayLike

from kakure.core.errors import InputError, format_values
from kakure.core.types import Floats, Name
from kakure.data.naming import align_labelled
from kakure.emissions import Emissions
from kakure.emissions.inputs import DerivedParameter
from kakure.fitting.entries import broadcast_argument
from kakure.fitting.priors import Prior

_INTERCEPTS = "intercepts"
_PER_PARAMETER_OPTIONS = frozenset({"priors", "pseudocounts"})


def _list_names(option: object) -> list[object]:
    if isinstance(option, str):
        return [option]
    return list(option) if isinstance(option, Mapping | list | tuple | set | frozenset) else []


def _build_aliases(emissions: Emissions) -> dict[str, str]:
    """Return the name of each parameter or derived parameter, keyed by each of its aliases."""
    by_index = emissions.name_parts(None)
    names = [*emissions.domains, *emissions.derived_parameters]
    aliases = dict(zip([*by_index.domains, *by_index.derived_parameters], names, strict=True))
    return aliases | {name: name for name in names}


def shift_origin(emissions: Emissions, fixed: object, priors: object) -> Emissions:
    """Set to 0 the origin of each regression whose intercepts `fixed` or `priors` names."""
    given = {"fixed": _list_names(fixed), "priors": _list_names(priors)}
    if not any(given.values()):
        return emissions
    aliases, derived_parameters = _build_aliases(emissions), emissions.derived_parameters
    for argument, argument_names in given.items():
        if _INTERCEPTS in argument_names and _INTERCEPTS not in aliases:
            raise InputError(
                f'"{_INTERCEPTS}" needs the prefix of a part: {format_values(derived_parameters)}.'
                if derived_parameters
                else f'"{_INTERCEPTS}" belong to emissions with covariates or lags, and these '
                "have none.",
                argument=argument,
            )
    names = {aliases.get(name) for name in chain(*given.values()) if isinstance(name, str)}
    shifted = [name for name in derived_parameters if name in names]
    for name in shifted:
        if (base_name := derived_parameters[name].base_name) in names:
            raise InputError(
                f'"{base_name}" and "{name}" are one parameter.',
                argument="fixed",
                hint="Use one name.",
            )
    return emissions.with_zero_origin(shifted) if shifted else emissions


@overload
def resolve_names(
    option: Mapping[str, ArrayLike], emissions: Emissions, as_values: bool
) -> dict[str, ArrayLike]: ...
@overload
def resolve_names(option: object, emissions: Emissions, as_values: bool) -> object: ...
def resolve_names(option: object, emissions: Emissions, as_values: bool) -> object:
    """Replace the aliases in a name, a list or a dict by keys of `emissions.parameters`.

    A `Prior` on intercepts is converted too, and with `as_values` so is any other value of them.
    """
    if not (option_names := _list_names(option)):
        return option
    aliases, derived_parameters = _build_aliases(emissions), emissions.derived_parameters
    values = option.values() if isinstance(option, Mapping) else [None] * len(option_names)
    resolved: list[tuple[object, object]] = []
    for name, value in zip(option_names, values, strict=True):
        name = aliases.get(name, name) if isinstance(name, str) else name
        if isinstance(name, str) and (derived := derived_parameters.get(name)):
            if isinstance(value, Prior):
                value = Prior(
                    _convert_intercepts(f"priors: {name}", value.value, derived), value.weight
                )
            elif as_values and isinstance(option, Mapping):
                value = _convert_intercepts(f"fixed: {name}", value, derived)
            name = derived.base_name
        resolved.append((name, value))
    return dict(resolved) if isinstance(option, Mapping) else [name for name, _ in resolved]


def resolve_priors(priors: object, emissions: Emissions) -> object:
    return resolve_names(priors, emissions, as_values=False)


def _convert_intercepts(argument: str, values: object, derived: DerivedParameter) -> Floats:
    """Apply the inverse link to intercepts. NaN, which marks a free entry, is preserved."""
    with np.errstate(over="ignore", invalid="ignore"):
        return derived.invert_link(broadcast_argument(argument, values, derived.values.shape))


def align_options[Fixed, Options: Mapping[str, object]](
    fixed: Fixed,
    options: Options,
    states: tuple[Name, ...],
    emissions: Emissions,
    columns: tuple[str, ...] | None,
) -> tuple[Fixed, Options]:
    """Return `fixed` and the options, with each labelled Series or frame in the model's order."""

    def align_values(name: str, values: object) -> object:
        column_names = states if name == "transitions" else getattr(emissions, "symbols", columns)
        if isinstance(values, Prior):
            value, weight = (
                align_labelled(v, states, column_names) for v in (values.value, values.weight)
            )
            return Prior(value, weight)
        return align_labelled(values, states, column_names)

    def align_option(option: object) -> object:
        return (
            {k: align_values(k, v) for k, v in option.items()}
            if isinstance(option, Mapping)
            else option
        )

    aligned = {
        name: align_option(options[name]) for name in options.keys() & _PER_PARAMETER_OPTIONS
    }
    if "min_duration" in options:
        aligned["min_duration"] = align_labelled(options["min_duration"], states)
    return cast(Fixed, align_option(fixed)), cast(Options, {**options, **aligned})
