"""A probability for each edge of a graph, and its conversions to and from the user's arrays."""

import math
from functools import cached_property
from types import EllipsisType
from typing import NamedTuple, TypeGuard

import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse import coo_array, csr_array, sparray

from kakure.core.types import Array, Floats, Integers, Mask
from kakure.core.validation import freeze_array
from kakure.kernels.recursions import tables
from kakure.transitions.expansions import StateExpansion, get_identity_expansion
from kakure.transitions.graph import Graph

type TransitionMatrix = Floats | sparray


def is_sparse(matrix: object) -> TypeGuard[sparray]:
    return hasattr(matrix, "tocoo")  # `scipy.sparse.issparse` would import SciPy.


class ParameterLayout(NamedTuple):
    """The edges of `start`, `transitions` or `end`, and their cells in the user's array."""

    edges: Integers | slice
    shape: tuple[int, ...]
    cells: tuple[Integers, ...] | EllipsisType = ...


class EdgeProbabilities:
    """The start, transition and end probabilities, apart from any dependence on the step.

    A sparse graph never allocates a states-by-states array, so its cost is linear in its edges. The
    end probabilities are all 0 unless `has_end`.
    """

    def __init__(
        self, graph: Graph, probabilities: Floats, has_end: bool, expansion: StateExpansion | None
    ) -> None:
        self.graph, self.probabilities, self.has_end = graph, freeze_array(probabilities), has_end
        self.n_states = n = graph.n_states
        self.expansion = expansion or get_identity_expansion(n)
        self.n_model_states = self.expansion.n_model_states
        """The states that have emissions. Expanded state i is model state i % this count."""
        self.log_boundary_weights = np.empty((2, n))
        """Log start and end weights, shape (2, states). Without `end`, the end weights are 1."""
        self.min_probability, threshold = tables.summarize_transitions(
            graph.row_offsets, probabilities, has_end, self.log_boundary_weights
        )
        self.underflow_threshold = None if math.isnan(threshold) else threshold
        """The prediction above which the underflow check treats a state as reachable.

        None if no check is needed, because every transition probability exceeds a lower bound.
        Negative if a transition is so unlikely that a prediction of 0 may itself be an underflow.
        """

    @property
    def is_expanded(self) -> bool:
        return self.n_model_states < self.n_states

    @property
    def start(self) -> Floats:
        return self.probabilities[-self.n_model_states - 1 : -1]

    @property
    def end(self) -> Floats | None:
        if not self.has_end:
            return None
        end = self.probabilities[self.graph.end_edges]
        return freeze_array(end.reshape(self.expansion.state_shape))

    @property
    def durations(self) -> Floats:
        """The mean dwell time of each model state, in steps."""
        edges = self.graph.self_transition_edges[self.expansion.dwell_states]
        with np.errstate(divide="ignore"):
            return 1 / (1 - self.probabilities[edges])

    @cached_property
    def min_exit_probability(self) -> float:
        return float(1 - self.probabilities[self.graph.self_transition_edges].max())

    @cached_property
    def log_probabilities(self) -> Floats:
        return freeze_array(tables.compute_logs(self.probabilities))

    @cached_property
    def continuation(self) -> Floats | None:
        """Each state's probability of not ending, or None if that is always 1."""
        if not self.probabilities[self.graph.end_edges].any():
            return None
        return np.asarray(self.to_rows(self.probabilities).sum(axis=1))

    @cached_property
    def conditional_rows(self) -> Floats:
        """`to_rows` of P(next state | state, the sequence continues)."""
        rows = self.to_rows(self.probabilities)
        if self.continuation is None:
            return rows
        np.divide(rows, self.continuation[:, None], out=rows, where=rows > 0)
        return rows

    @cached_property
    def transition_cells(self) -> tuple[Integers, ...]:
        """The index of each transition in the user's array."""
        return self.expansion.to_cells(*self.graph.transition_pairs)

    @property
    def _has_every_cell(self) -> bool:
        return self.graph.n_transitions == math.prod(self.expansion.transition_shape)

    @property
    def parameter_layouts(self) -> dict[str, ParameterLayout]:
        graph, expansion, n = self.graph, self.expansion, self.n_model_states
        # The cells of a complete expanded graph would take several times its memory.
        cells = ... if self.is_expanded and self._has_every_cell else self.transition_cells
        layouts = {
            "start": ParameterLayout(slice(-n - 1, -1), (n,)),
            "transitions": ParameterLayout(
                graph.transition_edges, expansion.transition_shape, cells
            ),
        }
        if self.has_end:
            layouts["end"] = ParameterLayout(graph.end_edges, expansion.state_shape)
        return layouts

    def find_edges(self, name: str, indices: NDArray[np.intp]) -> Integers:
        """Return the edge for each row of `indices` into the parameter `name`."""
        edges, shape, cells = self.parameter_layouts[name]
        if not isinstance(cells, EllipsisType):
            return self.graph.find_edges(*self.expansion.from_cells(*indices.T))
        return np.asarray(np.arange(self.graph.n_edges)[edges].reshape(shape)[*indices.T])

    def locate_edges(self, mask: Mask) -> dict[str, NDArray[np.intp]]:
        """Return, for each parameter, the array indices of the edges in `mask`."""
        return {
            name: np.array(mask[edges].reshape(shape).nonzero()).T
            if isinstance(cells, EllipsisType)
            else np.column_stack(cells)[mask[edges]]
            for name, (edges, shape, cells) in self.parameter_layouts.items()
        }

    def gather_transitions(self, array: Array) -> Array:
        """Return (transitions, ...) from an array whose shape begins with `transition_shape`."""
        if self._has_every_cell:
            return array.reshape(-1, *array.shape[len(self.expansion.transition_shape) :])
        return array[self.transition_cells]

    def scatter_transitions(self, values: Array) -> Array:
        """Invert `gather_transitions`, with 0 for each absent transition."""
        shape = *self.expansion.transition_shape, *values.shape[1:]
        if self._has_every_cell:
            return values.reshape(shape)
        array = np.zeros(shape, values.dtype)
        array[self.transition_cells] = values
        return array

    def to_rows(self, values: Array) -> Array:
        """Arrange the transitions' part of one value per edge as `Graph.to_rows` does."""
        return self.graph.to_rows(values[self.graph.transition_edges])

    def to_dense(self, values: Array, fill_value: float = 0.0) -> Floats:
        """Arrange one value per edge as (from, to), with the boundary state last on both axes."""
        if self.graph.is_complete:
            return values.astype(np.float64).reshape(self.n_states + 1, -1)
        table = np.full((self.n_states + 1,) * 2, fill_value)
        table[self.graph.sources, self.graph.targets] = values
        return table

    def to_matrix(self, values: Array, sparse: bool = False) -> TransitionMatrix:
        """Arrange the transitions' part of one value per edge in the shape of `transitions`."""
        if sparse and not self.is_expanded:
            return self.to_csr(values)
        values = values[self.graph.transition_edges].astype(np.float64, copy=False)
        if sparse:
            return coo_array((values, self.transition_cells), self.expansion.transition_shape)
        return self.scatter_transitions(values)

    def to_csr(self, values: Array) -> csr_array:
        """Arrange the transitions' part of one value per edge as (from, to) expanded states."""
        graph, n = self.graph, self.n_states
        rows = graph.row_offsets[:-1] - np.arange(n + 1)
        return csr_array(
            (values[graph.transition_edges], graph.transition_pairs[1].copy(), rows), (n, n)
        )

    def to_model_states(self, path: Integers) -> Integers:
        return path % self.n_model_states if self.is_expanded else path

    def sum_to_model_states(self, values: Array) -> Floats:
        """Sum (..., expanded states) over the expanded states of each model state."""
        if not self.is_expanded:
            return values
        shape = *values.shape[:-1], self.n_states // self.n_model_states, self.n_model_states
        return np.asarray(values.reshape(shape).sum(-2))

    @cached_property
    def log_transitions_transposed(self) -> Floats:
        """Log transitions as (to, from), plus a row of zeros for a sequence's last step."""
        table = self.to_dense(self.log_probabilities, -np.inf)[:-1].T.copy()
        table[-1] = 0
        return table

    @cached_property
    def incoming_edges(self) -> tuple[NDArray[np.uint32], NDArray[np.uint32], Floats]:
        """`log_transitions_transposed` in CSR form: row offsets, sources and log weights."""
        starts, sources, edge_indices = self.graph.get_tiles(1)
        all_states = np.arange(self.n_states, dtype=np.uint32)
        return (
            np.append(starts, starts[-1:] + self.n_states),
            np.append(sources, all_states),
            np.append(self.log_probabilities[edge_indices[:, 0]], np.zeros(self.n_states)),
        )
