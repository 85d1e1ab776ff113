"""Validate a user's arrays and build a chain from them."""

import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.sparse import sparray

from kakure.core import validation
from kakure.core.errors import InputError, format_value
from kakure.core.types import Floats, Name
from kakure.data.naming import align_labelled, is_labelled
from kakure.transitions.chain import Chain
from kakure.transitions.edges import is_sparse
from kakure.transitions.expansions import (
    MAX_SECOND_ORDER_STATES,
    SecondOrderExpansion,
    StateExpansion,
)
from kakure.transitions.graph import Graph
from kakure.transitions.model import MATRIX_SHAPES, TransitionModel


def has_sparse_transitions(transitions: object) -> bool:
    is_model = isinstance(transitions, TransitionModel)
    return is_sparse(getattr(transitions, "at_origin", None) if is_model else transitions)


def build_chain(
    start: ArrayLike, transitions: Any, end: ArrayLike | None, states: Iterable[Name] | None
) -> tuple[Chain, tuple[Name, ...]]:
    """Return the chain and the names of its states."""
    if isinstance(transitions, TransitionModel):
        chain, state_names = build_chain(start, transitions.at_origin, end, states)
        return chain.with_model(transitions), state_names
    states = tuple(states) if isinstance(states, Iterator) else states
    labels = _get_labels(states, transitions)
    if not is_sparse(transitions):
        transitions = align_labelled(transitions, labels, labels)
        transitions = validation.validate_array(
            "transitions", transitions, MATRIX_SHAPES, copy=False
        )
    expansion = _choose_expansion(transitions.shape)
    n = expansion.n_model_states
    names = None if states is None else validation.validate_names("states", states, n, "states")
    start = _validate_state_vector("start", align_labelled(start, labels), n)
    start = validation.validate_distributions("start", start)
    end = None if end is None else _validate_end(align_labelled(end, labels), expansion)
    build = _build_sparse_chain if is_sparse(transitions) else _build_dense_chain
    row_names = names if expansion.order == 1 else None
    return build(expansion, start, transitions, end, row_names), names or tuple(range(n))


def _choose_expansion(shape: tuple[int, ...]) -> StateExpansion:
    if len(shape) != 3:
        if len(shape) != 2 or not shape[0] == shape[1] > 0:
            reason = f"expected a square matrix, got shape {shape}."
            raise InputError(reason, argument="transitions")
        return StateExpansion(shape[0])
    n = validation.validate_integer("transitions: states", shape[1], 1, MAX_SECOND_ORDER_STATES)
    if shape != (n + 1, n, n):
        raise InputError(
            f"a second-order chain needs shape {(n + 1, n, n)}, for the previous, current and next "
            f"state, got {shape}.",
            argument="transitions",
            hint="The last matrix applies to the first transition.",
        )
    return SecondOrderExpansion(n)


def _validate_end(end: ArrayLike, expansion: StateExpansion) -> Floats:
    if expansion.order == 1:
        return _validate_state_vector("end", end, expansion.n_model_states)
    array = validation.validate_array("end", end, {2: "(states + 1, states)"})
    if array.shape != expansion.state_shape:
        reason = f"expected shape {expansion.state_shape}, got {array.shape}."
        raise InputError(reason, argument="end")
    validation.validate_entries("end", array, array >= 0, "a probability cannot be negative")
    return array


def _get_argument_name_for_errors(end: Floats | None) -> str:
    return "transitions" if end is None else "transitions plus end"


def _build_dense_chain(
    expansion: StateExpansion,
    start: Floats,
    transitions: Floats,
    end: Floats | None,
    row_names: tuple[Name, ...] | None,
) -> Chain:
    n, argument = len(start), _get_argument_name_for_errors(end)
    if expansion.order > 1:
        rows = transitions.copy() if end is None else np.dstack([transitions, end])
        validation.validate_distributions(argument, rows)
        end = None if end is None else rows[..., n]
        return Chain.from_arrays(expansion, start, rows[..., :n], end)
    table = np.zeros((n + 1, n + 1))  # The only copy of `transitions`, normalized in place.
    table[:n, :n], table[n, :n] = transitions, start
    if end is not None:
        table[:n, n] = end
    validation.validate_distributions(argument, table[:n, : n + (end is not None)], row_names)
    graph = Graph.from_dense(table[:n, :n])
    return Chain(graph, graph.gather_edges(table), end is not None)


def _build_sparse_chain(
    expansion: StateExpansion,
    start: Floats,
    transitions: sparray,
    end: Floats | None,
    row_names: tuple[Name, ...] | None,
) -> Chain:
    cells = transitions.tocoo(copy=True)
    cells.sum_duplicates()
    cells.eliminate_zeros()
    is_valid = np.isreal(cells.data) & (cells.data.real > 0) & np.isfinite(cells.data)
    if not is_valid.all():
        i = is_valid.argmin()
        entry = f"entry {[int(axis[i]) for axis in cells.coords]} is {format_value(cells.data[i])}"
        raise InputError(f"{entry}, which is not a probability.", argument="transitions")
    pairs = expansion.from_cells(*(axis.astype(np.int64) for axis in cells.coords))
    graph = Graph(math.prod(expansion.state_shape), *pairs)
    probabilities = np.zeros(graph.n_edges)
    probabilities[graph.find_edges(*pairs)] = cells.data.real
    probabilities[-len(start) - 1 : -1] = start
    probabilities[graph.end_edges] = 0 if end is None else end.ravel()
    sums = np.add.reduceat(probabilities, graph.row_offsets[:-1])
    for i in np.flatnonzero(abs(sums - 1) > validation.SUM_TOLERANCE).tolist():
        row = probabilities[graph.row_offsets[i] : graph.row_offsets[i + 1]]
        name = validation.format_row_name(i, row_names)
        if expansion.order > 1:
            name = f"row {list(divmod(i, len(start)))}"
        validation.normalize_row(_get_argument_name_for_errors(end), row, name)
    return Chain(graph, probabilities, end is not None, expansion)


def _get_labels(states: Iterable[Name] | None, transitions: object) -> tuple[Name, ...] | None:
    """Return the label order for labelled arguments: `states`, or else the matrix's index."""
    if states is None:
        return tuple(transitions.index) if is_labelled(transitions) else None
    is_valid = isinstance(states, Iterable) and all(isinstance(s, Hashable) for s in states)
    return tuple(states) if is_valid else None


def _validate_state_vector(name: str, values: ArrayLike, n_states: int) -> Floats:
    array = validation.validate_array(name, values, {1: "(states,)"})
    if len(array) != n_states:
        reason = f"has {len(array)} entries, but transitions has {n_states} states."
        raise InputError(reason, argument=name)
    validation.validate_entries(name, array, array >= 0, "a probability cannot be negative")
    return array
