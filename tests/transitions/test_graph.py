"""Graphs compared with an enumeration of their edges."""

import pickle
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kakure as kk
from kakure.transitions.graph import Graph


@pytest.mark.parametrize("n", [1, 3, 8, 21])
@pytest.mark.parametrize("density", [0, 0.05, 0.3, 0.9, 1])
def test_graph_constructors_match_enumerated_edges_and_tiles(n, density, monkeypatch):
    monkeypatch.setattr("kakure.transitions.graph._MAX_CACHED_STATES", 0)
    rng = np.random.default_rng(n)
    table = 1 + rng.random((n + 1, n + 1))
    table[:n, :n] *= rng.random((n, n)) < density
    edges = {pair: i for i, pair in enumerate(map(tuple, np.argwhere(table).tolist()))}
    transitions = {pair: i for pair, i in edges.items() if max(pair) < n}
    repeated_pairs = rng.permutation(np.argwhere(table[:n, :n]).repeat(2, axis=0))
    dense, absent = Graph.from_dense(table[:n, :n]), len(edges) - 1
    for graph in dense, Graph(n, *repeated_pairs.T), pickle.loads(pickle.dumps(dense)):
        assert_array_equal(graph.gather_edges(table), table[table > 0])
        assert list(zip(graph.sources, graph.targets, strict=True)) == list(edges)
        assert_array_equal(np.diff(graph.row_offsets), (table > 0).sum(axis=1))
        assert graph.transition_edges.tolist() == list(transitions.values())
        for width, direction in product([1, 4, 16], [1, -1]):
            starts, sources, rows = [0], [], []
            for first in range(0, n, width):
                for source in range(n):
                    pairs = [(source, first + lane)[::direction] for lane in range(width)]
                    if any(pair in transitions for pair in pairs):
                        sources.append(source)
                        rows.append([transitions.get(pair, absent) for pair in pairs])
                starts.append(len(sources))
            tiles = graph.get_tiles(width, reverse=direction < 0)
            assert [array.tolist() for array in tiles] == [starts, sources, rows]
            assert [array.dtype for array in tiles] == [np.uint32, np.uint32, np.int64]


@pytest.mark.parametrize("shape", [(3, 3), (4, 3, 3)])
def test_hmm_normalizes_a_copy_of_rounded_transitions(shape):
    transitions = np.full(shape, 0.33)
    model = kk.HMM([1, 0, 0], transitions, kk.Poisson([1, 2, 3]))
    assert (transitions == 0.33).all()
    transitions[:] = 0
    assert model.transitions == pytest.approx(np.full(shape, 1 / 3))
