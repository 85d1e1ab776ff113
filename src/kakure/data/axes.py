"""The axis of each field of `Sequences`, from which every copy of some of its steps derives."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kakure.data.values import concatenate_arrays


class FieldAxis(NamedTuple):
    """How a field is indexed.

    A field along "step" or "sequence" is None, an array, a dict of such fields, or an object
    with `take_steps` and `concatenate`, as `StateMask` has.

    Attributes
    ----------
    name : {"step", "sequence", None}
        What the first axis counts. None marks a field that describes the complete input, and
        which is reset to its default in a copy of some steps.
    fill_value : int or None
        If given, a field of None is short for an array of this value.
    """

    name: Literal["step", "sequence"] | None
    fill_value: int | None = None


def declare_axis(
    name: Literal["step", "sequence"] | None, fill_value: int | None = None
) -> Mapping[str, FieldAxis]:
    """Return the `metadata` of a dataclass field."""
    return frozendict(axis=FieldAxis(name, fill_value))


def take_field(value: Any, indices: NDArray[np.intp], fill_value: int | None = None) -> Any:
    """Return the entries of a field at `indices`. An array is read-only if the original is."""
    if isinstance(value, np.ndarray):
        result = value.take(indices, axis=0)
        if fill_value is not None and (result == fill_value).all():
            return None
        result.setflags(write=value.flags.writeable)
        return result
    if isinstance(value, dict):
        return {key: take_field(item, indices) for key, item in value.items()}
    return None if value is None else value.take_steps(indices)


def concatenate_field(
    values: Sequence[Any], sizes: Sequence[int], fill_value: int | None = None
) -> Any:
    """Concatenate one field of several parts, whose lengths along its axis are `sizes`."""
    first = next((value for value in values if value is not None), None)
    if isinstance(first, np.ndarray):
        if fill_value is not None:
            values = [
                np.full(size, fill_value, first.dtype) if value is None else value
                for value, size in zip(values, sizes, strict=True)
            ]
        result = concatenate_arrays(values)
        result.setflags(write=first.flags.writeable)
        return result
    if isinstance(first, dict):
        return {key: concatenate_field([value[key] for value in values], sizes) for key in first}
    return None if first is None else type(first).concatenate(values, sizes)
