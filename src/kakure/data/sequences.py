"""Validated observations, concatenated into one array with an offset for each sequence."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, Self, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from kakure.core.errors import InputError, Location, ObservationError, format_value
from kakure.core.types import Array, Floats, Integers, Mask, Name
from kakure.data.axes import concatenate_field, declare_axis, take_field
from kakure.data.missing_lags import MissingLags
from kakure.data.time_step import TimeStep
from kakure.data.values import (
    concatenate_arrays,
    decode_column,
    get_symbols,
    has_mask,
)
lazy from kakure.kernels.recursions.paths import accumulate_lengths

_SCALAR_TYPES = (str, bytes, int, float, np.generic, type(None))
_CONTAINER_TYPES = {list, tuple, np.ndarray}
_PER_STEP, _PER_SEQUENCE, _PER_INPUT = map(declare_axis, ("step", "sequence", None))


class StateMask(NamedTuple):
    """The states that are allowed at each step."""

    set_indices: Integers  # (steps, 1), kernel array: each step's row of `log_table`.
    log_table: Floats  # (sets, states): 0 if allowed, else -inf. Row 0 allows all.

    def take_steps(self, steps: NDArray[np.intp]) -> Self:
        return self._replace(set_indices=to_kernel_array(self.set_indices[steps], np.int64))

    @classmethod
    def concatenate(cls, parts: Sequence[Self | None], sizes: Sequence[int]) -> Self:
        """Join the masks of consecutive data sets that have `sizes` steps. None allows all."""
        indices, tables, n_sets = [], [], 0
        for part, size in zip(parts, sizes, strict=True):
            if part is None:
                indices.append(np.zeros((size, 1), np.int64))
            else:
                indices.append(np.where(part.set_indices > 0, part.set_indices + n_sets, 0))
                tables.append(part.log_table)
                n_sets += len(part.log_table)
        return cls(to_kernel_array(np.concatenate(indices), np.int64), np.concatenate(tables))


class ColumnSchema(NamedTuple):
    """The columns and rows of a frame that the sequences were read from."""

    columns: tuple[str, ...] | None = None
    by: str | None = None
    time: str | None = None
    label_column: str | None = None
    covariates: tuple[str, ...] = ()
    transition_covariates: tuple[str, ...] = ()
    sequence_names: list[Any] | None = None  # Each sequence's value of `by`.
    row_indices: NDArray[np.intp] | None = None  # Each step's row, unless they are in order.
    time_step: TimeStep | None = None
    missing_values: tuple[Name, ...] | None = None
    requires_transitions: bool = False
    state_columns: tuple[Name, ...] | None = None  # The states, if each feature scores one state.
    times: Array | None = None  # Of the steps that have a row.
    is_present: Mask | None = None  # An absent step has the next step's row index.

    def drop_data(self) -> ColumnSchema:
        """Return the fields that a model stores."""
        return self._replace(sequence_names=None, row_indices=None, times=None, is_present=None)


class MixedTypeTable:
    """A (steps, features) table whose columns may differ in dtype. Its slices are arrays."""

    def __init__(self, arrays: list[Array]) -> None:
        self._arrays, self.shape = arrays, (len(arrays[0]), len(arrays))

    def __len__(self) -> int:
        return self.shape[0]

    def map_columns(self, function: Callable[[Array], Array]) -> Any:
        return MixedTypeTable(list(map(function, self._arrays)))

    def __getitem__(self, index: tuple[slice, slice]) -> Array:
        arrays = [array[index[0], None] for array in self._arrays[index[1]]]
        if len(arrays) == 1:
            return arrays[0]
        if not all(array.dtype.kind in "biuf" and not get_symbols(array) for array in arrays):
            arrays = [decode_column(array) for array in arrays]
        return np.ma.hstack(arrays) if any(map(has_mask, arrays)) else np.hstack(arrays)


class PartitionedSequences(Protocol):
    """Sequences whose steps may be in several partitions, and are reached through `map_reduce`."""

    offsets: Integers
    weights: Floats | None
    schema: ColumnSchema | None

    @property
    def n_steps(self) -> int: ...

    @property
    def sample_values(self) -> Array:
        """Some or all of the encoded steps, which show the data's dtype, width and resolution."""
        ...

    def map_reduce[*Arguments, Result](
        self, function: Callable[[Sequences, *Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Return the sum of function(partition, *arguments) over all partitions."""
        ...

    @property
    def n_sequences(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Integers:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def n_weighted_steps(self) -> float:
        """The number of steps, each counted by its sequence's weight."""
        return self.n_steps if self.weights is None else float(self.weights @ self.lengths)


@dataclass
class Sequences(PartitionedSequences):
    """One partition in memory, in which sequence s is values[offsets[s] : offsets[s + 1]].

    Every field declares its axis, so that `take_subsequences` and `concatenate` copy it.
    """

    values: Array = field(metadata=_PER_STEP)
    """After encoding, a (steps, features) kernel array."""
    offsets: Integers = field(metadata=_PER_INPUT)
    weights: Floats | None = field(default=None, metadata=_PER_SEQUENCE)
    """Each sequence's weight in a fit."""
    state_mask: StateMask | None = field(default=None, metadata=_PER_STEP)
    schema: ColumnSchema | None = field(default=None, metadata=_PER_INPUT)
    covariates: dict[str, dict[str, Array]] = field(default_factory=dict, metadata=_PER_STEP)
    """The named columns of the "covariates" and "transition_covariates" arguments."""
    transition_inputs: Floats | None = field(default=None, metadata=_PER_STEP)
    """A (steps, inputs) kernel array, for a time-varying chain."""
    step_offset: int = field(default=0, metadata=_PER_INPUT)
    """The number of steps in earlier partitions."""
    transition_powers: Integers | None = field(default=None, metadata=declare_axis("step", 1))
    """The number of transitions into each step, if a long time gap makes any of them over 1."""
    start_weights: StateMask | None = field(default=None, metadata=_PER_STEP)
    """Log weights of the first steps, if each sequence has its own start probabilities."""
    missing_lags: MissingLags | None = field(default=None, metadata=_PER_STEP)
    is_unobserved: Mask | None = field(default=None, metadata=declare_axis("step", False))
    """The steps whose covariates may be missing, because all their features are."""
    previous_terms: Mapping[str, Floats] | None = field(default=None, metadata=_PER_INPUT)
    """By kind of covariate, the terms of the step before the first, if these steps follow one."""
    n_conditioned: int = field(default=0, metadata=_PER_INPUT)
    """The number of observed values replaced by NaN because the lags condition on them."""
    unchecked_support: tuple[float, float, bool] | None = field(default=None, metadata=_PER_INPUT)
    """The bounds of the values and whether they are integers, if the back end must check that."""

    @classmethod
    def from_observations(
        cls, x: Any, lengths: ArrayLike | None, n_features: int | None
    ) -> Sequences:
        """Split `x` into sequences. `n_features` resolves the ambiguity of a nested list."""
        if not isinstance(x, np.ndarray) and hasattr(x, "__array__"):
            x = _convert_array(x)
        if lengths is None and _contains_sequences(x, n_features):
            lengths = list(map(len, x))
            values = _concatenate_sequences(x, lengths)
        else:
            values = as_array(x)
        if values.ndim == 0:
            raise InputError(
                f"expected a sequence of observations, got {format_value(x)}.", argument="x"
            )
        if values.size == 0:
            raise InputError("there are no observations.", argument="x")
        if values.ndim > 2:
            raise InputError(
                f"expected shape (steps,) or (steps, features), got {values.shape}.", argument="x"
            )
        return cls(values, compute_offsets(lengths, len(values)))

    @property
    def feature_table(self) -> Any:
        """The values as (steps, features): an array, or a `MixedTypeTable` before encoding."""
        values = self.values
        return values if isinstance(values, MixedTypeTable) else values.reshape(len(values), -1)

    def with_values(self, values: Array) -> Sequences:
        """Return a copy with other `values`. This is faster than `dataclasses.replace`."""
        return Sequences(values, *_get_fields_after_values(self))

    def constrain_to_path(self, path: Integers, n_states: int) -> Sequences:
        """Return a copy whose state mask allows only `path`."""
        table = np.vstack([np.zeros(n_states), np.where(np.eye(n_states), 0, -np.inf)])
        return replace(
            self, state_mask=StateMask(to_kernel_array(path[:, None] + 1, np.int64), table)
        )

    def select_features(self, features: slice) -> Sequences:
        """Return a copy with these `features` as one array, which is 1-D for a single feature."""
        values = self.feature_table[:, features]
        return self.with_values(values[:, 0] if values.shape[1] == 1 else values)

    @property
    def n_steps(self) -> int:
        return len(self.values)

    @property
    def sample_values(self) -> Array:
        return self.values

    @cached_property
    def backend_cache(self) -> dict[object, Any]:
        """A back end's forms of the values, for repeated passes."""
        return {}

    @cached_property
    def step_weights(self) -> Floats | None:
        if self.weights is None:
            return None
        return to_kernel_array(self.weights.repeat(self.lengths)[:, None], np.float64)

    @cached_property
    def missing_lag_index(self) -> Integers | None:
        """(steps, 1): the row of `missing_lags` that scores each step, or -1."""
        missing_lags = self.missing_lags
        return (
            None
            if missing_lags is None
            else to_kernel_array(missing_lags.build_row_index(self.n_steps), np.int64)
        )

    @property
    def has_long_gaps_or_missing_lags(self) -> bool:
        """Whether some steps need a modified transition matrix."""
        return self.transition_powers is not None or self.missing_lags is not None

    @property
    def is_present(self) -> Mask | None:
        """The mask of steps that have a row in the input, or None if all do."""
        return None if self.schema is None else self.schema.is_present

    @property
    def row_lengths(self) -> Integers:
        """The number of the input's rows in each sequence."""
        if (is_present := self.is_present) is None:
            return np.array((len(self.values),)) if len(self.offsets) == 2 else self.lengths
        return np.asarray(np.add.reduceat(is_present, self.offsets[:-1], dtype=np.int64))

    def drop_absent_steps[T: Array](self, results: T) -> T:
        """Return the entries of the steps that have a row in the input."""
        is_present = self.is_present
        return results if is_present is None else cast(T, results[is_present])

    @cached_property
    def max_abs_inputs(self) -> Floats:
        """The maximum magnitude of each column of `transition_inputs`."""
        return np.array([abs(column).max() for column in np.asarray(self.transition_inputs).T])

    @property
    def has_label_for_every_state(self) -> bool:
        """Whether each state is the unique label of some step."""
        if self.state_mask is None:
            return False
        is_possible = self.state_mask.log_table[np.unique(self.state_mask.set_indices)] == 0
        return bool(is_possible[is_possible.sum(axis=1) == 1].any(axis=0).all())

    def map_reduce[*Arguments, Result](
        self, function: Callable[[Sequences, *Arguments], Result], *arguments: *Arguments
    ) -> Result:
        return function(self, *arguments)

    def compute_weighted_sum(self, scores: Floats) -> float:
        """Return the sum of (sequences,) `scores`, weighted by `weights`."""
        return sum_scores(scores if self.weights is None else scores * self.weights)

    def get_location(self, step: int) -> Location:
        """Return the row of `step` in a frame, or else its sequence and position."""
        sequence = int(np.searchsorted(self.offsets, step, side="right")) - 1
        schema = self.schema
        if schema is None or not (schema.columns and (schema.by or self.n_sequences == 1)):
            return Location(sequence=sequence, position=int(step - self.offsets[sequence]))
        names = schema.sequence_names
        group = (str(schema.by), names[sequence]) if names else None
        return Location(row=self.get_row_index(step), group=group)

    def get_row_index(self, step: int) -> int:
        rows = self.schema and self.schema.row_indices
        return int(step if rows is None else rows[step])

    def locate_error[Error: ObservationError](self, error: Error) -> Error:
        """Set the location of `error` in terms of the user's input, and return the error."""
        location, feature = self.get_location(error.step), error.feature
        if self.schema and self.schema.columns:
            if feature is not None or len(self.schema.columns) == 1:
                location = replace(location, column=self.schema.columns[feature or 0])
        elif feature is not None:
            location = replace(location, feature=int(feature))
        return error.with_step(self.get_row_index(error.step), location)

    def validate_row_order(self, argument: str) -> None:
        """Raise if values that are nested by sequence cannot be matched to the frame's rows."""
        if self.schema and self.schema.by and self.schema.row_indices is not None:
            raise InputError(
                "the frame's rows are not in the order of its sequences.",
                argument=argument,
                hint="Name a column, or give one value for each row.",
            )

    def to_row_order(self, results: Array) -> Array:
        """Return per-step `results` in the order of the input's rows, without absent steps."""
        if self.schema is None or self.schema.row_indices is None:
            return results
        rows = np.empty_like(results := self.drop_absent_steps(results))
        rows[self.drop_absent_steps(self.schema.row_indices)] = results
        return rows

    def select_sequences(self, is_selected: Mask) -> tuple[Sequences, Mask]:
        """Return the sequences where `is_selected` is true, and the mask of their steps."""
        steps = np.repeat(is_selected, self.lengths)
        return self.take_subsequences(steps.nonzero()[0], self.lengths[is_selected]), steps

    def take_subsequences(self, steps: NDArray[np.intp], lengths: Integers) -> Sequences:
        """Return `steps` as sequences of these `lengths`, each from one original sequence."""
        offsets = compute_offsets(lengths, len(steps))
        taken = {}
        for name, axis in _INDEXED_FIELDS.items():
            if (value := getattr(self, name)) is not None:
                indices = steps
                if axis.name == "sequence":
                    indices = self.offsets.searchsorted(steps[offsets[:-1]], "right") - 1
                taken[name] = take_field(value, indices, axis.fill_value)
        taken["values"].setflags(write=False)
        return Sequences(offsets=offsets, **taken)

    @staticmethod
    def concatenate(parts: Sequence[Sequences]) -> Sequences:
        """Return the sequences of all the `parts`, which must be encoded for the same model."""
        sizes = {
            "step": [part.n_steps for part in parts],
            "sequence": [part.n_sequences for part in parts],
        }
        concatenated = {
            name: concatenate_field(
                [getattr(part, name) for part in parts], sizes[str(axis.name)], axis.fill_value
            )
            for name, axis in _INDEXED_FIELDS.items()
        }
        lengths = np.concatenate([part.lengths for part in parts])
        return Sequences(offsets=compute_offsets(lengths, sum(sizes["step"])), **concatenated)


# A field that declares no axis raises a KeyError here, at import.
_INDEXED_FIELDS = frozendict(
    {item.name: axis for item in fields(Sequences) if (axis := item.metadata["axis"]).name}
)
_get_fields_after_values = attrgetter(*[item.name for item in fields(Sequences)[1:]])


def sum_scores(scores: Floats) -> float:
    return scores.item() if len(scores) == 1 else float(scores.sum())  # sum() takes a microsecond.


def to_kernel_array(values: Array, dtype: DTypeLike) -> Array:
    """Return a contiguous, read-only view or copy, as kernels compile once per array type."""
    values = np.ascontiguousarray(values, dtype).view()
    values.flags.writeable = False
    return values


def _contains_sequences(x: Any, n_features: int | None) -> bool:
    """Return whether the items of `x` are sequences rather than observations."""
    if isinstance(x, np.ndarray) and x.dtype != object:
        return x.ndim == 3 and len(x) > 0
    if not (isinstance(x, list | tuple) or (isinstance(x, np.ndarray) and x.ndim == 1)):
        return False
    if len(x) == 0 or isinstance(x[0], _SCALAR_TYPES) or not hasattr(x[0], "__len__"):
        return False
    for i, item in enumerate(() if set(map(type, x)) <= _CONTAINER_TYPES else x):
        if isinstance(item, _SCALAR_TYPES) or not hasattr(item, "__len__"):
            raise InputError(
                f"item 0 is a sequence, but item {i} is the value {format_value(item)}.",
                argument="x",
            )
    width, first_item = len(x[0]), next(iter(x[0]), None)
    if not isinstance(first_item, _SCALAR_TYPES) or any(len(item) != width for item in x):
        return True
    # The remaining case is rectangular: rows of one sequence, or sequences of equal length.
    if n_features is not None and n_features > 1:
        return False
    if (
        isinstance(first_item, str)
        or not isinstance(x[0], list | tuple)
        or (n_features and width > 1)
    ):
        return True
    raise InputError(
        f"this nested list could be one sequence of shape ({len(x)}, {width}), or {len(x)} "
        f"sequences of length {width}.",
        argument="x",
        hint="Pass np.array(x) for one, or a list of arrays for many.",
    )


def _convert_array(x: object) -> Array:
    # Arrow converts the nulls of a chunked dictionary array to symbols.
    if hasattr(x, "type") and hasattr(x.type, "index_type") and hasattr(x, "cast"):
        x = x.cast(x.type.value_type)
    return np.asarray(x)


def as_array(x: object) -> Array:
    """Convert `x` to an array that keeps masks, and numbers that are mixed with strings."""
    if isinstance(x, np.ndarray):
        return x if has_mask(x) else np.asarray(x)
    if isinstance(x, str):
        return np.array([x]).view("U1")[: len(x)]
    if isinstance(x, list | tuple) and x and isinstance(x[0], str):
        return np.fromiter(x, dtype=object, count=len(x))
    try:
        array = _convert_array(x)
    except ValueError:
        raise InputError(
            "the rows differ in length.",
            argument="x",
            hint="A list of sequences takes no lengths=.",
        ) from None
    # NumPy converts numbers to strings if the array also has strings.
    return np.array(x, dtype=object) if array.dtype.kind in "US" else array


def _concatenate_sequences(sequences: Any, lengths: list[int]) -> Array:
    if isinstance(sequences, np.ndarray) and sequences.ndim == 3:
        return as_array(sequences.reshape(-1, sequences.shape[2]))
    if 0 in lengths:
        raise InputError(f"sequence {lengths.index(0)} is empty.", argument="x")
    item_types = set(map(type, sequences))
    if item_types <= {list, tuple} and isinstance(sequences[0][0], str):
        return np.fromiter(chain.from_iterable(sequences), object, sum(lengths))
    if item_types <= {list, tuple}:
        return as_array(list(chain.from_iterable(sequences)))
    arrays = sequences if item_types == {np.ndarray} else [as_array(item) for item in sequences]
    try:
        return as_array(concatenate_arrays(arrays))
    except ValueError, TypeError:
        first = arrays[0]
        i = next((i for i, a in enumerate(arrays) if a.shape[1:] != first.shape[1:]), 0)
        if not i:
            raise InputError("the sequences hold different kinds of value.", argument="x") from None
        raise InputError(
            f"sequence 0 has shape {first.shape}, but sequence {i} has {arrays[i].shape}.",
            argument="x",
        ) from None


def compute_offsets(lengths: ArrayLike | None, n_steps: int) -> Integers:
    """Validate `lengths`, and return the (sequences + 1,) offsets. None means one sequence."""
    if lengths is None:
        return np.array((0, n_steps))
    if type(lengths) is np.ndarray and lengths.dtype == np.int64 and lengths.ndim == 1:
        offsets = np.empty(len(lengths) + 1, np.int64)
        if accumulate_lengths(to_kernel_array(lengths, np.int64), n_steps, offsets):
            return offsets
    try:
        sizes = np.asarray(lengths, dtype=np.float64)
    except TypeError, ValueError:
        sizes = np.empty(())
    if sizes.ndim != 1:
        raise InputError(
            f"expected a list of integers, got {format_value(lengths)}.", argument="lengths"
        )
    is_valid = (sizes >= 1) & (sizes == np.floor(sizes))
    if not is_valid.all():
        i = is_valid.argmin()
        raise InputError(
            f"entry {i} is {sizes[i]:g}, not an integer of 1 or more.", argument="lengths"
        )
    if sizes.sum() != n_steps:
        raise InputError(
            f"they add up to {sizes.sum():.0f}, but x has {n_steps} steps.", argument="lengths"
        )
    offsets = np.zeros(len(sizes) + 1, dtype=np.int64)
    offsets[1:] = sizes.cumsum()
    return offsets
