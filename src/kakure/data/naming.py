"""Renaming and reordering states, and matching labelled values to names."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from kakure.core import validation
from kakure.core.errors import InputError, format_value, format_values
from kakure.core.types import Name

type Names = tuple[Name, ...]


def rename_states(states: Names, names: Iterable[Name] | Mapping[Name, Name]) -> Names:
    """Return the validated new names, given all of them or an {old: new} mapping."""
    if isinstance(names, Mapping):
        _find_state_indices("names", names, states)
        names = [names.get(state, state) for state in states]
    return validation.validate_names("names", names, len(states), "states")


def reorder_states(states: Names, order: Iterable[Name]) -> tuple[NDArray[np.intp], Names]:
    """Return the old index of each new state, and the new names."""
    keys = validation.validate_names("order", order, len(states), "states")
    positions = tuple(range(len(states)))
    is_by_position = set(keys) == set(positions) != set(states)
    indices = _find_state_indices("order", keys, positions if is_by_position else states)
    return np.array(indices), states if states == positions else tuple(states[i] for i in indices)


def _find_state_indices(argument: str, names: Iterable[Name], states: Names) -> list[int]:
    index = {name: i for i, name in enumerate(states)}
    try:
        return [index[name] for name in names]
    except KeyError as error:
        name = format_value(error.args[0])
        reason = f"{name} is not one of the states ({format_values(states)})."
        raise InputError(reason, argument=argument) from None


def match_names(actual: Sequence[str], expected: Sequence[str]) -> list[int]:
    """Return the index in `actual` of each expected name. The others are paired in order."""
    expected_names = set(expected)
    index = {name: i for i, name in enumerate(actual) if name in expected_names}
    unmatched = (i for i, name in enumerate(actual) if name not in index)
    return [index[name] if name in index else next(unmatched) for name in expected]


def is_labelled(values: object) -> TypeGuard[pd.Series | pd.DataFrame]:
    """Return whether `values` is a pandas object, without importing pandas."""
    return hasattr(values, "reindex")


def align_labelled(values: object, rows: Names | None, columns: Names | None = None) -> Any:
    """Reorder a dict, Series or frame by `rows` and `columns`, where its labels match them.

    Any other value, and an axis with other labels, is returned unchanged.
    """
    if isinstance(values, Mapping):
        return [values[name] for name in rows] if rows and set(values) == set(rows) else values
    if not is_labelled(values):
        return values
    labelled = values
    for axis, (labels, names) in enumerate(zip(values.axes, (rows, columns), strict=False)):
        if names and len(labels) == len(names) and set(labels) == set(names):
            labelled = labelled.reindex(list(names), axis=axis)
    return labelled
