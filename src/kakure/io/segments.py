"""Segments of a decoded path: maximal ranges of steps with the same state."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kakure.core.types import Array, Floats, Integers
from kakure.data.values import attach_symbols
from kakure.io.database import NamedArrays, Relation
from kakure.io.dataset import Dataset
lazy from kakure.inference.paths import Path


class PathSegments(NamedTuple):
    """The segments of a path. Every array but `row_indices` has shape (n_segments,)."""

    starts: Integers  # Index into the concatenated steps of all sequences.
    lengths: Integers
    sequence_indices: Integers
    positions: Integers  # Zero-based index within the sequence.
    states: Integers
    row_indices: NDArray[np.intp] | None  # See `Path.rows`.

    @classmethod
    def from_states(cls, data: Dataset, row_states: Integers) -> PathSegments:
        """Return the segments, given the state of each input row."""
        order = data.order
        path = Path(
            row_states,
            np.nan,
            order.lengths,
            (),
            order.schema.row_indices if order.schema else None,
        )
        segments, offsets = path.segments, path.lengths.cumsum() - path.lengths
        starts, ends, states = (segments[name].copy() for name in ("start", "end", "state"))
        sequences = np.searchsorted(offsets, starts, side="right") - 1
        return cls(starts, ends - starts, sequences, starts - offsets[sequences], states, path.rows)

    def compute_means(self, values: Floats) -> Floats:
        """Return the mean over each segment of `values`, which has an entry for each input row."""
        ordered_values = values if self.row_indices is None else values[self.row_indices]
        return np.asarray(np.add.reduceat(ordered_values, self.starts) / self.lengths)

    def to_relation(self, data: Dataset, results: NamedArrays) -> Relation:
        """Return a row per segment, with inclusive one-based positions, times and `results`."""
        database = data.database
        relation = database.register_arrays([
            ("sequence", attach_symbols(self.sequence_indices, data.sequences[0])),
            ("first", self.positions + 1),
            ("last", self.positions + self.lengths),
            ("steps", self.lengths),
        ])  # fmt: skip
        if times := data.build_time_relation():
            indexed_times = f"SELECT c0, row_number() OVER () - 1 AS row FROM ({times.query})"
            for prefix, steps in ("first", self.starts), ("last", self.starts + self.lengths - 1):
                row_indices = steps if self.row_indices is None else self.row_indices[steps]
                lookup = database.register_arrays([("row", row_indices), ("order", steps)]).query
                source = f"({indexed_times}) a JOIN ({lookup}) b ON a.row = b.c0 ORDER BY b.c1"
                relation = relation.join_by_position(
                    Relation.from_expressions([f"{prefix}_{times.header[0]}"], ["a.c0"], source)
                )
        return relation.join_by_position(database.register_arrays(results))


def merge_intervals(data: Dataset, row_states: Integers) -> list[Array]:
    """Return the dictionary-encoded chromosome, start, end and state of each segment.

    For a table of intervals, a segment is split wherever the intervals are not contiguous.
    """
    segments = PathSegments.from_states(data, row_states)
    if (intervals := data.read_intervals()) is None:
        names = attach_symbols(segments.sequence_indices, data.sequences[0])
        starts = segments.positions
        return [names, starts, starts + segments.lengths, segments.states]
    rows = slice(None) if segments.row_indices is None else segments.row_indices
    names, starts, ends, states = (values[rows] for values in (*intervals, row_states))
    is_break = (names[1:] != names[:-1]) | (starts[1:] > ends[:-1]) | (starts[1:] < starts[:-1])
    first_rows = np.union1d(segments.starts, np.flatnonzero(is_break) + 1)
    return [
        names[first_rows],
        starts[first_rows],
        np.maximum.reduceat(ends, first_rows),
        states[first_rows],
    ]
