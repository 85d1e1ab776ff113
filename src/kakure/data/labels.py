"""Known states: for each step a label, a set of possible labels, or None."""

from collections.abc import Sequence, Set
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kakure.core import validation
from kakure.core.errors import InputError, format_value, format_values
from kakure.core.types import Array, Integers, Name
from kakure.data.sequences import Sequences, StateMask, as_array, to_kernel_array
from kakure.data.values import factorize_column, is_missing


class StateLabels(NamedTuple):
    """Step t is in one of the states label_sets[codes[t]], or in any state if that is None."""

    label_sets: list[tuple[Name, ...] | None]
    codes: NDArray[np.intp]

    @classmethod
    def from_argument(cls, labels: object, data: Sequences) -> StateLabels:
        """Read `labels`, which are nested by sequence or concatenated."""
        flat, is_nested = _flatten_labels(labels, data)
        if is_nested:
            data.validate_row_order("labels")
        if len(flat) != data.n_steps:
            raise InputError(f"got {len(flat):,} for {data.n_steps:,} steps.", argument="labels")
        try:
            items, codes = factorize_column(flat)
        except TypeError:  # Sets and lists are not hashable.
            hashable = (frozenset(i) if isinstance(i, Set | list) else i for i in flat)
            items, codes = factorize_column(np.fromiter(hashable, object, len(flat)))
        rows = data.schema and data.schema.row_indices
        return cls(list(map(_to_label_set, items)), codes if rows is None else codes[rows])

    @property
    def names(self) -> list[Name]:
        """The distinct labels, sorted."""
        return validation.sort_names({name for names in self.label_sets for name in names or ()})

    def to_path(self, states: Sequence[Name]) -> Integers:
        """Return each step's state index, or -1 if the step has no unique label."""
        index = {name: i for i, name in enumerate(states)}
        state_indices = [
            index[names[0]] if names and len(names) == 1 else -1 for names in self.label_sets
        ]
        return np.array(state_indices, np.int64)[self.codes]

    def to_state_mask(self, states: Sequence[Name], data: Sequences) -> StateMask:
        """Return the mask of allowed states, or raise for a label that is not in `states`."""
        index = {name: i for i, name in enumerate(states)}
        table = np.full((len(self.label_sets) + 1, len(states)), -np.inf)
        table[0] = 0
        for code, names in enumerate(self.label_sets):
            for name in names or ():
                if name not in index:
                    raise InputError(
                        f"{format_value(name)} is not one of the states ({format_values(states)}).",
                        argument="labels",
                        location=data.get_location(int((self.codes == code).argmax())),
                    )
                table[code + 1, index[name]] = 0
        rows = np.array([code + 1 if names else 0 for code, names in enumerate(self.label_sets)])
        return StateMask(to_kernel_array(rows[self.codes][:, None], np.int64), table)


def _flatten_labels(labels: object, data: Sequences) -> tuple[Array, bool]:
    """Return the concatenated labels, and whether they were nested by sequence."""
    if isinstance(labels, str) or hasattr(labels, "__array__"):
        array = as_array(labels)
        if array.dtype != object or array.ndim > 1:
            return array.ravel(), array.ndim > 1 and array.shape[1] > 1
        labels = array
    if not isinstance(labels, Sequence | np.ndarray):
        raise InputError(
            f"expected a label for each step, got {format_value(labels)}.", argument="labels"
        )
    if len(labels) == data.n_sequences < data.n_steps:  # None marks an unlabelled sequence.
        labels = [
            [None] * n if item is None else item
            for item, n in zip(labels, data.lengths, strict=True)
        ]
    is_nested = len(labels) == data.n_sequences and all(
        not isinstance(item, Set) and hasattr(item, "__len__") for item in labels
    )
    # With one step in each sequence, a string is one label, not one per character.
    if is_nested and (len(labels) < data.n_steps or not any(isinstance(i, str) for i in labels)):
        for i, (item, length) in enumerate(zip(labels, data.lengths.tolist(), strict=True)):
            if len(item) != length:
                raise InputError(
                    f"sequence {i} has {length:,} steps, but {len(item):,} labels.",
                    argument="labels",
                )
        return np.fromiter(chain.from_iterable(labels), object, data.n_steps), True
    if len(labels) != data.n_steps and len(labels) and isinstance(labels[0], list | np.ndarray):
        raise InputError(
            f"got {len(labels):,} lists for {data.n_sequences:,} sequences.", argument="labels"
        )
    return np.fromiter(labels, object, len(labels)), False


def _to_label_set(item: object) -> tuple[Name, ...] | None:
    if is_missing(item):
        return None
    members = list(item if isinstance(item, Set | tuple) else [item])
    if not members:
        raise InputError(
            "a set of possible states is empty.", argument="labels", hint="Use None for any state."
        )
    return validation.normalize_names("labels", members)
