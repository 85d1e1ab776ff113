"""Conversion of user-supplied values to the shape of a parameter."""

import numpy as np

from kakure.core import validation
from kakure.core.errors import InputError, format_value
from kakure.core.types import Array, Floats
from kakure.transitions.edges import ParameterLayout, is_sparse


def gather_edge_values(name: str, value: object, layout: ParameterLayout) -> Array:
    """Return one value per edge of `layout`, from a dense or sparse array in its shape."""
    if is_sparse(value) and value.shape == layout.shape:
        return np.asarray(
            value.tocsr()[layout.cells] if value.ndim == 2 else value.toarray()[layout.cells]
        ).ravel()
    return np.asarray(broadcast_argument(name, value, layout.shape)[layout.cells]).ravel()


def broadcast_argument(name: str, value: object, shape: tuple[int, ...]) -> Floats:
    """Broadcast `value` to `shape`. A (states,) array applies to all entries of each state."""
    try:
        array = np.array(value, dtype=np.float64)
        if array.shape == shape[:1]:
            array = array.reshape(-1, *(1,) * (len(shape) - 1))
        return np.broadcast_to(array, shape)
    except TypeError, ValueError:
        raise InputError(
            f"expected numbers of shape {shape}, got {format_value(value)}.", argument=name
        ) from None


def validate_nonnegative(name: str, values: Floats) -> Floats:
    validation.validate_entries(name, values, values >= 0, "it must be 0 or more")
    validation.validate_entries(
        name,
        values,
        values <= validation.MAX_MAGNITUDE,
        f"the limit is {validation.MAX_MAGNITUDE:g}",
    )
    return values
