"""Convert hmmlearn-style arguments to their native forms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd

from kakure.core import validation
from kakure.core.errors import InputError, ObservationError, format_values
from kakure.core.types import Array, Floats, Observations
from kakure.data.frames import FrameAdapter
from kakure.data.time_order import get_index_times
from kakure.emissions.constraints import PriorStatistics
from kakure.fitting import entries
from kakure.transitions.edges import is_sparse

type RandomStateLike = int | np.random.RandomState | np.random.Generator | None
type FeatureNames = Sequence[str] | Array | None
type Shape = tuple[int, ...]


def to_sample_array(x: object) -> Array:
    """Return `x` as one array. In hmmlearn, a nested list is always rows of features."""
    if isinstance(x, np.ndarray):
        return x
    if is_sparse(x):
        raise InputError("expected a dense array.", argument="X", hint="Pass X.toarray().")
    try:
        return np.asarray(x)
    except ValueError:
        raise InputError(
            "its rows differ in length.",
            argument="X",
            hint="Concatenate the sequences, and pass their lengths.",
        ) from None


def get_feature_names(x: object) -> list[str] | None:
    """Return a frame's column names if they are all strings, as scikit-learn requires."""
    names = list(getattr(x, "column_names", None) or getattr(x, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def select_features(x: Any, expected: FeatureNames) -> Array:
    """Return `x` as an array, with a frame's columns in the order of the `expected` names."""
    if expected is None or (names := get_feature_names(x)) is None or names == list(expected):
        return to_sample_array(x)
    if missing_names := [name for name in expected if name not in names]:
        raise InputError(
            f"the frame lacks the column {format_values(missing_names)}, which was used in fit.",
            argument="X",
        )
    frame = FrameAdapter(x)
    return np.column_stack([frame.get_column("X", name) for name in expected])


def attach_time_index(values: Array, x: Any, names: FeatureNames) -> Observations:
    """Return `values` as a frame with the index of `x`, if that index holds times."""
    if isinstance(x, np.ndarray | list | tuple) or get_index_times(x) is None:
        return values
    frame: Observations = pd.DataFrame(values.reshape(len(x), -1), x.index, names)
    return frame


def replace_hint(error: ObservationError) -> ObservationError:
    """Replace the hint of `error`, which names options that estimators do not have."""
    time_hint = "To take the rows as consecutive steps, pass X.to_numpy()."
    return error.with_hint(time_hint if error.argument == "time" else None)


def create_generator(seed: RandomStateLike) -> np.random.Generator:
    """Return a generator. None uses NumPy's global state, so that `np.random.seed` applies."""
    if isinstance(seed, np.random.Generator):
        return seed
    if seed is None or isinstance(seed, np.random.RandomState):
        seed = int((seed or np.random).randint(2**63, dtype=np.int64))
    return np.random.default_rng(validation.validate_integer("random_state", seed, 0))


def broadcast_argument(name: str, value: ArrayLike, shape: Shape) -> Floats:
    """Broadcast `value` to `shape` by NumPy's rules, or else as one value per state."""
    if isinstance(value, int | float) and math.isfinite(value):
        return np.full(shape, float(value))  # Fast path: ten times faster.
    try:
        array = np.broadcast_to(np.asarray(value, dtype=np.float64), shape)
    except TypeError, ValueError:
        array = entries.broadcast_argument(name, value, shape)
    validation.validate_entries(name, array, np.isfinite(array), "it must be a finite number")
    return array


def broadcast_nonnegative(name: str, value: ArrayLike, shape: Shape) -> Floats:
    return entries.validate_nonnegative(name, broadcast_argument(name, value, shape))


def compute_pseudocounts(name: str, value: ArrayLike, shape: Shape) -> Floats:
    """Return Dirichlet concentrations minus 1. The M-step clips negative counts to 0."""
    return broadcast_nonnegative(name, value, shape) - 1


def build_dirichlet_prior(name: str, value: ArrayLike, shape: Shape) -> PriorStatistics:
    return PriorStatistics(compute_pseudocounts(name, value, shape), np.zeros(shape))
