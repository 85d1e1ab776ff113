"""Copies of `Sequences` keep every field that has an axis."""

import pickle
from dataclasses import fields

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kakure.data.missing_lags import MissingLags
from kakure.data.sequences import ColumnSchema, Sequences, StateMask, to_kernel_array
from kakure.data.values import attach_symbols, decode_column

OFFSETS = np.array([0, 2, 6])
LOG_TABLE = np.array([[0, 0], [0, -np.inf], [-np.inf, 0]])


def build_sequences():
    """Return two sequences in which no field has its default."""
    values = to_kernel_array(np.array([[0.0], [1], [2], [np.nan], [4], [5]]), np.float64)
    is_missing = np.isnan(values)
    return Sequences(
        values,
        OFFSETS,
        weights=np.array([0.5, 3.0]),
        state_mask=StateMask(np.array([[0], [1], [2], [0], [1], [2]]), LOG_TABLE),
        schema=ColumnSchema(("x",)),
        covariates={
            "covariates": {
                "site": attach_symbols(np.array([0, 1, 1, 0, 0, 1]), "ab"),
                "wind": np.ma.masked_equal([10, 11, 12, 13, 14, 15], 13),
            }
        },
        transition_inputs=to_kernel_array(np.arange(12.0).reshape(6, 2), np.float64),
        step_offset=100,
        transition_powers=np.array([1, 1, 1, 1, 7, 1]),
        start_weights=StateMask(np.array([[1], [0], [2], [0], [0], [0]]), LOG_TABLE),
        missing_lags=MissingLags.from_steps(
            values, is_missing, np.zeros(6, bool), OFFSETS, None, 1, 0
        ),
        is_unobserved=is_missing[:, 0],
        previous_terms={"covariates": np.zeros(2)},
        n_conditioned=2,
        unchecked_support=(0.0, 9.0, False),
    )


def to_comparable(value):
    if isinstance(value, StateMask):
        return value.log_table[value.set_indices[:, 0]]
    if isinstance(value, MissingLags):
        return value.arrays
    if isinstance(value, dict):
        return {key: to_comparable(item) for key, item in value.items()}
    return decode_column(value).tolist() if isinstance(value, np.ndarray) else value


def test_example_sets_every_field():
    data, defaults = build_sequences(), Sequences(np.empty(0), np.empty(0))
    for item in fields(Sequences):
        assert repr(getattr(data, item.name)) != repr(getattr(defaults, item.name)), item.name


def test_with_values_keeps_every_other_field():
    data = build_sequences()
    copy = data.with_values(np.zeros((6, 1)))
    for item in fields(Sequences)[1:]:
        assert getattr(copy, item.name) is getattr(data, item.name)


def test_take_subsequences_indexes_each_field_along_its_axis():
    taken = build_sequences().take_subsequences(np.array([3, 4, 1]), np.array([2, 1]))
    assert_array_equal(taken.values[:, 0], [np.nan, 4, 1])
    assert (taken.offsets.tolist(), taken.weights.tolist()) == ([0, 2, 3], [3, 0.5])
    assert taken.state_mask.set_indices[:, 0].tolist() == [0, 1, 1]
    assert to_comparable(taken.covariates) == {
        "covariates": {"site": ["a", "a", "b"], "wind": [None, 14, 11]}
    }
    assert taken.transition_inputs[:, 0].tolist() == [6, 8, 2]
    assert taken.transition_powers.tolist() == [1, 7, 1]
    assert taken.missing_lags.steps.tolist() == [0, 1]
    assert not taken.values.flags.writeable
    assert not taken.transition_inputs.flags.writeable
    assert (taken.schema, taken.step_offset, taken.previous_terms) == (None, 0, None)


def test_take_subsequences_without_a_long_gap_has_no_transition_powers():
    taken, _ = build_sequences().select_sequences(np.array([True, False]))
    assert taken.transition_powers is None


@pytest.mark.parametrize(
    "name", [item.name for item in fields(Sequences) if item.metadata["axis"].name] + ["offsets"]
)
def test_concatenate_inverts_select_sequences(name):
    data = build_sequences()
    parts = [data.select_sequences(mask)[0] for mask in np.eye(2, dtype=bool)]
    actual = Sequences.concatenate(parts)
    np.testing.assert_equal(*(to_comparable(getattr(each, name)) for each in (actual, data)))


def test_concatenate_allows_every_state_in_an_unlabelled_part():
    unlabelled = Sequences(np.zeros((2, 1)), np.array([0, 2]))
    labelled = unlabelled.constrain_to_path(np.array([1, 0]), 2)
    mask = Sequences.concatenate([unlabelled, labelled]).state_mask
    assert_array_equal(np.exp(to_comparable(mask)), [[1, 1], [1, 1], [0, 1], [1, 0]])


@pytest.mark.parametrize(
    "operation",
    [
        np.asarray,
        np.ascontiguousarray,
        lambda column: column.copy(),
        lambda column: column[np.arange(3)],
        lambda column: column[np.ones(3, bool)],
        lambda column: column.take(np.arange(3), axis=0),
        lambda column: column.reshape(3, -1)[:, 0],
        lambda column: pickle.loads(pickle.dumps(column)),
    ],
)
def test_numpy_operation_keeps_attached_symbols(operation):
    """Symbols are stored in `dtype.metadata`, which NumPy does not promise to preserve."""
    column = attach_symbols(np.array([1, 0, 1]), "ab")
    assert decode_column(operation(column)).tolist() == ["b", "a", "b"]
