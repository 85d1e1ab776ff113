"""The sparsity structure of a chain, without its probabilities."""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse import coo_array, csgraph

from kakure.core.types import Array, Integers, Mask

_MAX_CACHED_STATES = 512  # Complete graphs up to this size are cached across models.
_MIN_TABLE_DENSITY = 1 / 8  # Above it, a pass over the (from, to) table is faster than a sort.


class Tiles(NamedTuple):
    """Entries starts[n] to starts[n + 1] lead into tile n of the states, from `sources`."""

    starts: NDArray[np.uint32]
    sources: NDArray[np.uint32]
    edge_indices: Integers  # (entries, states per tile). The last edge stands for an absent one.


class Graph:
    """The edges of a (from, to) table, in compressed sparse row order.

    An extra last state is the boundary state. The last edge of each row leads to it and holds that
    state's end probability, and its own row holds the start probabilities. The very last edge, the
    boundary state's self-transition, always has probability 0.
    """

    def __init__(self, n_states: int, sources: Integers, targets: Integers) -> None:
        """Build the graph from transitions between real states, in any order and with repeats."""
        n, size = n_states, n_states + 1
        keys = np.asarray(sources, np.int64) * size + targets
        keys = np.sort(np.r_[keys, np.arange(n) * size + n, n * size + np.arange(size)])
        self._keys = keys[
            np.r_[True, keys[1:] != keys[:-1]]
        ]  # `np.unique` hashes, which is slower.
        self._set_row_offsets(np.searchsorted(self._keys, size * np.arange(size + 1)))

    def _set_row_offsets(self, row_offsets: Integers) -> None:
        n = len(row_offsets) - 2
        self.n_states, self.n_edges = n, int(row_offsets[-1])
        self.n_transitions = self.n_edges - 2 * n - 1
        self.row_offsets = row_offsets
        """Row i has edges row_offsets[i] to row_offsets[i + 1]."""
        self.start_edges = slice(int(self.row_offsets[n]), -1)
        self.end_edges = self.row_offsets[1:-1] - 1
        self._tiles: dict[tuple[int, bool], Tiles] = {}

    @classmethod
    def from_dense(cls, matrix: Array) -> Graph:
        """Return the graph of the nonzero entries of a square matrix."""
        if len(matrix) <= _MAX_CACHED_STATES and matrix.all():
            return _get_complete_graph(len(matrix))
        edge_mask = np.ones((len(matrix) + 1,) * 2, bool)
        np.not_equal(matrix, 0, out=edge_mask[:-1, :-1])
        graph = cls.__new__(cls)
        graph._edge_mask = edge_mask
        graph._set_row_offsets(np.cumsum([0, *map(np.count_nonzero, edge_mask)]))
        return graph

    def __reduce__(self) -> tuple[object, ...]:
        return Graph, (self.n_states, *self.transition_pairs)

    # Each constructor sets one of the next two properties, from which the other is derived.

    @cached_property
    def _keys(self) -> Integers:
        """Each edge's flat index in the (from, to) table."""
        return np.flatnonzero(self._edge_mask)

    @cached_property
    def _edge_mask(self) -> Mask:
        """Whether each cell of the (from, to) table is an edge."""
        mask = np.zeros((self.n_states + 1,) * 2, bool)
        mask.ravel()[self._keys] = True
        return mask

    @cached_property
    def sources(self) -> Integers:
        return np.arange(self.n_states + 1).repeat(np.diff(self.row_offsets))

    @cached_property
    def targets(self) -> Integers:
        return self._keys - self.sources * (self.n_states + 1)

    def gather_edges(self, table: Array) -> Array:
        """Return each edge's entry of a (from, to) table. A complete graph returns a view."""
        return table.ravel() if self.is_complete else table[self._edge_mask]

    @cached_property
    def transition_edges(self) -> Integers:
        """The edges between real states."""
        is_transition = np.ones(self.start_edges.start, bool)
        is_transition[self.end_edges] = False
        return np.flatnonzero(is_transition)

    @cached_property
    def transition_pairs(self) -> tuple[Integers, Integers]:
        """The source and the target of each transition."""
        return self.sources[self.transition_edges], self.targets[self.transition_edges]

    @cached_property
    def is_connected(self) -> bool:
        """Whether every state can reach every other."""
        if self.is_complete:
            return True
        adjacency = coo_array(
            (np.ones(self.n_transitions), self.transition_pairs), (self.n_states,) * 2
        )
        return bool(csgraph.connected_components(adjacency, connection="strong")[0] == 1)

    @cached_property
    def self_transition_edges(self) -> Integers:
        """The edge from each state to itself."""
        return self.find_edges(np.arange(self.n_states), np.arange(self.n_states))

    @property
    def is_complete(self) -> bool:
        return self.n_transitions == self.n_states**2

    @cached_property
    def row_width(self) -> int:
        """The largest number of transitions from one state, and at least 1."""
        return max(1, int(np.diff(self.row_offsets[:-1]).max()) - 1)

    @property
    def n_columns(self) -> int:
        """The number of entries in the result of `to_rows`."""
        return self.n_states * self.row_width

    @cached_property
    def edge_columns(self) -> Integers:
        """Each edge's flat index in the result of `to_rows`, or `n_columns` at the boundary."""
        columns, sources = np.full(self.n_edges, self.n_columns), self.transition_pairs[0]
        positions = self.transition_edges - self.row_offsets[sources]
        columns[self.transition_edges] = sources * self.row_width + positions
        return columns

    @cached_property
    def row_targets(self) -> Integers:
        """`to_rows` of each transition's target."""
        return self.to_rows(self.transition_pairs[1])

    def to_rows(self, values: Array) -> Array:
        """Arrange (transitions, ...) as (source, row width, ...), padded with zeros."""
        shape = self.n_states, self.row_width, *values.shape[1:]
        if self.n_columns == self.n_transitions:
            return values.reshape(shape)
        rows = np.zeros((self.n_columns, *values.shape[1:]), values.dtype)
        rows[self.edge_columns[self.transition_edges]] = values
        return rows.reshape(shape)

    def from_rows(self, rows: Array) -> Array:
        """Invert `to_rows`."""
        values = rows.reshape(self.n_columns, *rows.shape[2:])
        is_padded = self.n_columns > self.n_transitions
        return values[self.edge_columns[self.transition_edges]] if is_padded else values

    def find_edges(self, sources: Integers, targets: Integers) -> Integers:
        """Return the edge for each pair of states, or the last edge where there is none."""
        keys = sources * (self.n_states + 1) + targets
        edges = np.searchsorted(self._keys, keys)
        return np.where(self._keys[edges] == keys, edges, self.n_edges - 1)

    def get_tiles(self, width: int, reverse: bool = False) -> Tiles:
        """Return the transitions, or their reverses, grouped into tiles of `width` targets."""
        if (width, reverse) not in self._tiles:
            n = self.n_states
            is_dense = self.n_transitions > _MIN_TABLE_DENSITY * n**2
            group_edges = self._group_dense_edges if is_dense else self._group_sparse_edges
            entries, edge_indices = group_edges(width, reverse)
            starts = np.searchsorted(entries, n * np.arange(-(-n // width) + 1))
            self._tiles[width, reverse] = Tiles(
                starts.astype(np.uint32), (entries % n).astype(np.uint32), edge_indices
            )
        return self._tiles[width, reverse]

    def _group_sparse_edges(self, width: int, reverse: bool) -> tuple[Integers, Integers]:
        """Return the sorted tile * n_states + source of each entry, and `Tiles.edge_indices`."""
        n, (sources, targets) = self.n_states, self.transition_pairs[:: -1 if reverse else 1]
        entries, entry_indices = np.unique(targets // width * n + sources, return_inverse=True)
        edge_indices = np.full((len(entries), width), self.n_edges - 1)
        edge_indices[entry_indices, targets % width] = self.transition_edges
        return entries, edge_indices

    def _group_dense_edges(self, width: int, reverse: bool) -> tuple[Integers, Integers]:
        """Return the same as `_group_sparse_edges`, by slicing a table of the edge indices."""
        n, absent = self.n_states, self.n_edges - 1
        edges = np.arange(self.n_edges, dtype=np.min_scalar_type(self.n_edges))
        if self.is_complete:
            table = edges.reshape(n + 1, n + 1)
        else:
            table = np.full((n + 1, n + 1), absent, edges.dtype)
            table[self._edge_mask] = edges
        table = table[:n, :n].T if reverse else table[:n, :n]
        tiles = np.empty((-(-n // width), n, width), np.int64)
        full_tile_count, remainder = divmod(n, width)
        full_tiles = table[:, : n - remainder].reshape(n, full_tile_count, width)
        tiles[:full_tile_count] = full_tiles.swapaxes(0, 1)
        tiles[full_tile_count:, :, :remainder] = table[:, n - remainder :]
        tiles[full_tile_count:, :, remainder:] = absent
        edge_indices = tiles.reshape(-1, width)
        if self.is_complete:
            return np.arange(len(edge_indices)), edge_indices
        entries = np.flatnonzero((edge_indices != absent).any(axis=1))
        return entries, edge_indices if len(entries) == len(edge_indices) else edge_indices[entries]


@lru_cache(16)
def _get_complete_graph(n_states: int) -> Graph:
    return Graph(n_states, *np.divmod(np.arange(n_states**2), n_states))
