"""The order of labelled states in a left-to-right or banded topology."""

import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse import csgraph, csr_array

from kakure.core.types import Floats, Integers, Mask, Name
from kakure.data.labels import StateLabels
from kakure.data.sequences import Sequences


def order_states(
    states: tuple[Name, ...], labels: StateLabels, data: Sequences, allowed: Mask
) -> tuple[Name, ...]:
    """Return the states in an order in which the labelled transitions are `allowed`.

    `allowed` has the start as its last row. Numbers stay sorted if that order is possible.
    """

    def find_reachable(edges: Mask) -> Mask:
        return np.asarray(csgraph.shortest_path(csr_array(edges.astype(float))) < np.inf)

    if allowed[:, :-1].all():
        return states
    n, path = len(states), labels.to_path(states)
    is_observed, precedes = _find_transitions(path, data, n)
    reachable, mean_positions = (
        find_reachable(allowed[:n, :n]),
        _compute_mean_positions(path, data, n),
    )
    has_text = any(isinstance(name, str) for name in states)

    def count_violations(order: NDArray[np.intp]) -> tuple[bool, int]:
        """Return whether `order` is impossible, and how many label pairs need a state between."""
        with_start, ordered = np.append(order, n), precedes[np.ix_(order, order)]
        is_forbidden = is_observed[np.ix_(with_start, with_start)] > allowed
        is_impossible = bool(is_forbidden.any() or (ordered > reachable).any())
        return is_impossible, int((ordered > allowed[:n, :n]).sum()) * (has_text > is_impossible)

    graphs = (
        csr_array((edges | edges.T).astype(float)) for edges in (precedes, is_observed[:n, :n])
    )
    candidates = [
        np.arange(n),
        mean_positions.argsort(kind="stable"),
        np.lexsort((mean_positions, find_reachable(precedes).sum(axis=0))),
        *(csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True) for graph in graphs),
    ]
    return tuple(states[i] for i in min(candidates, key=count_violations))


def _find_transitions(path: Integers, data: Sequences, n: int) -> tuple[Mask, Mask]:
    """Return masks of the labelled starts and transitions, and of successive labels."""
    steps, is_observed, precedes = np.flatnonzero(path >= 0), *np.zeros((2, n + 1, n + 1), bool)
    is_same_sequence = np.diff(data.offsets.searchsorted(steps, side="right")) == 0
    sources, targets, first_states = path[steps[:-1]], path[steps[1:]], path[data.offsets[:-1]]
    precedes[sources[is_same_sequence], targets[is_same_sequence]] = True
    is_adjacent = is_same_sequence & (np.diff(steps) == 1)
    is_observed[sources[is_adjacent], targets[is_adjacent]] = True
    is_observed[n, first_states[first_states >= 0]] = True
    return is_observed, precedes[:n, :n]


def _compute_mean_positions(path: Integers, data: Sequences, n: int) -> Floats:
    """Return each state's mean relative position. By default it is that of unlabelled steps."""
    positions = np.arange(len(path)) - data.offsets[:-1].repeat(data.lengths)
    relative_positions = (positions + 0.5) / data.lengths.repeat(data.lengths)
    totals, counts = (
        np.bincount(path + 1, weights, n + 1) for weights in (relative_positions, None)
    )
    default = totals[0] / counts[0] if counts[0] else 1.0
    return np.where(counts > 0, totals / np.maximum(counts, 1), default)[1:]
