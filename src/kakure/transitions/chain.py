"""A chain: edge probabilities, and the transition model that varies them by step."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kakure.core.types import Array, Floats, Integers
from kakure.data.sequences import Sequences
from kakure.kernels.optimization import regression
from kakure.kernels.recursions import paths, tables
from kakure.parameters.statistics import Statistics
from kakure.transitions.edges import EdgeProbabilities
from kakure.transitions.expansions import StateExpansion, get_complete_graph
from kakure.transitions.graph import Graph
from kakure.transitions.model import CONSTANT, TransitionModel

PARAMETER_PREFIX = "transition_"
"""Users know the parameter "slopes" of a transition model as "transition_slopes"."""

_BATCH_FLOATS = 2**20


class Chain(EdgeProbabilities):
    """The only class of chains. Features are its graph, `has_end`, `expansion` and `model`.

    The model's parameters, end to end in one vector, are the chain's `coefficients`.
    """

    def __init__(
        self,
        graph: Graph,
        probabilities: Floats,
        has_end: bool,
        expansion: StateExpansion | None = None,
        model: TransitionModel = CONSTANT,
    ) -> None:
        super().__init__(graph, probabilities, has_end, expansion)
        self.model, self.is_time_varying = model, model.is_time_varying
        self.backend_cache: dict[object, Any] = {}
        """A back end's packed forms of `probabilities`."""

    @classmethod
    def from_dense(cls, table: Floats, has_end: bool) -> Chain:
        """Build a chain from a (from, to) table whose last row is `start` and last column `end`."""
        graph = Graph.from_dense(table[:-1, :-1])
        return cls(graph, table[graph.sources, graph.targets], has_end)

    @classmethod
    def from_arrays(
        cls, expansion: StateExpansion, start: Floats, transitions: Floats, end: Floats | None
    ) -> Chain:
        """Build a chain with every transition of `expansion`, from arrays in the user's shapes."""
        graph = get_complete_graph(expansion)
        probabilities = np.zeros(graph.n_edges)
        probabilities[graph.transition_edges] = transitions.ravel()
        probabilities[-len(start) - 1 : -1] = start
        probabilities[graph.end_edges] = 0 if end is None else end.ravel()
        return cls(graph, probabilities, end is not None, expansion)

    def __reduce__(self) -> tuple[object, ...]:
        return Chain, (self.graph, self.probabilities, self.has_end, self.expansion, self.model)

    def get_cached[Value](self, key: object, owner: object, compute: Callable[[], Value]) -> Value:
        """Return `compute()`, which depends on this chain and `owner`. One owner's is kept."""
        entry = self.backend_cache.get(key)
        if entry is None or entry[0] is not owner:
            entry = self.backend_cache[key] = owner, compute()
        value: Value = entry[1]
        return value

    def with_probabilities(self, probabilities: Floats) -> Chain:
        return Chain(self.graph, probabilities, self.has_end, self.expansion, self.model)

    def with_model(self, model: TransitionModel) -> Chain:
        return Chain(self.graph, self.probabilities, self.has_end, self.expansion, model)

    def with_start(self, start: Floats) -> Chain:
        probabilities = self.probabilities.copy()
        probabilities[-len(start) - 1 : -1] = start
        return self.with_probabilities(probabilities)

    def with_edges(self, cells: NDArray[np.intp]) -> Chain:
        """Return the same chain on a graph that also has these cells of `transitions`."""
        old, pairs = self.graph, self.expansion.from_cells(*cells.T)
        if (old.find_edges(*pairs) < old.n_edges - 1).all():
            return self
        graph = Graph(self.n_states, *np.hstack([old.transition_pairs, pairs]))
        probabilities = np.zeros(graph.n_edges)
        probabilities[graph.find_edges(old.sources, old.targets)] = self.probabilities
        return Chain(graph, probabilities, self.has_end, self.expansion, self.model)

    def reorder_states(self, order: NDArray[np.intp]) -> Chain:
        """Return the chain whose model state i is this chain's state order[i]."""
        old, graph = self.graph, self.graph
        new_index = np.append(self.expansion.expand_order(order).argsort(), self.n_states)
        sources, targets = new_index[old.sources], new_index[old.targets]
        if not self._has_every_cell:
            edges = old.transition_edges
            graph = Graph(self.n_states, sources[edges], targets[edges])
        probabilities = np.empty(graph.n_edges)
        probabilities[graph.find_edges(sources, targets)] = self.probabilities
        chain = Chain(graph, probabilities, self.has_end, self.expansion, self.model)
        return chain.with_coefficients(self.reorder_coefficients(self.coefficients, order))

    @cached_property
    def without_expansion(self) -> Chain:
        """The same chain, in which each expanded state has emissions of its own."""
        chain = object.__new__(Chain)
        vars(chain).update(vars(self), n_model_states=self.n_states, backend_cache={})
        vars(chain).pop("without_boundaries", None)
        return chain

    @cached_property
    def without_boundaries(self) -> Chain:
        """`without_expansion` for a subsequence, with boundary weights of 1."""
        chain, zeros = object.__new__(Chain), np.zeros((2, self.n_states))
        vars(chain).update(vars(self), n_model_states=self.n_states, backend_cache={})
        vars(chain).update(has_end=False, log_boundary_weights=zeros)
        vars(chain).pop("without_expansion", None)
        return chain

    @property
    def order(self) -> int:
        return self.expansion.order

    @property
    def model_chain(self) -> Chain:
        """The chain that an `HMM` stores, without anything that depends on the data."""
        if (edges := self.model.replaced_edges) is None:
            return self
        return Chain(edges.graph, edges.probabilities, edges.has_end).with_start(self.start)

    @property
    def learns_transitions(self) -> bool:
        return self.model.replaced_edges is None

    @property
    def covariate_names(self) -> tuple[str, ...]:
        return self.model.design.names if self.model.design else ()

    def export_model(self, is_sparse: bool = False) -> TransitionModel | None:
        """Return the model as the argument `transitions` of `HMM`, or None if it is constant."""
        if self.model.design is None:
            return None
        model = copy.copy(self.model)
        model.set_origin_matrix(self.to_matrix(self.probabilities, is_sparse))
        return model

    @property
    def coefficients(self) -> Floats:
        return join_arrays(self.model.parameters.values())

    @property
    def coefficient_states(self) -> Integers:
        """The expanded state that each coefficient belongs to, or `n_states` if it is shared."""
        return self.model.get_entry_states(self.n_states)

    def split_coefficients(self, vector: Array) -> dict[str, Array]:
        """Split one value per coefficient into arrays, by the model's own parameter names."""
        arrays, offset = {}, 0
        for name, values in self.model.parameters.items():
            arrays[name] = vector[offset : (offset := offset + values.size)].reshape(values.shape)
        return arrays

    def with_coefficients(self, vector: Floats) -> Chain:
        if not len(vector):
            return self
        return self.with_model(self.model.with_parameters(**self.split_coefficients(vector)))

    def reorder_coefficients(self, vector: Array, order: NDArray[np.intp]) -> Array:
        """Permute one value per coefficient as `reorder_states` permutes the coefficients."""
        arrays, axes = self.split_coefficients(vector), self.model.parameter_axes
        for name, values in arrays.items():
            if axes[name] == "target":
                arrays[name] = values[order]
            elif axes[name] != "none":
                rows = values.reshape(self.n_states, *values.shape[self.order :])
                rows = rows[self.expansion.expand_order(order)]
                arrays[name] = rows[:, order] if axes[name] == "transition" else rows
        return join_arrays(arrays.values()).astype(vector.dtype)

    def get_underflow_threshold(self, data: Sequences) -> float | None:
        """Return the `underflow_threshold` that applies to `data`."""
        return self.model.get_underflow_threshold(self, data)

    @property
    def prefers_dense(self) -> bool:
        """Whether `log_transitions_transposed` applies, and is not much larger than the edges."""
        return not self.is_time_varying and (
            self.n_states < 32 or 4 * self.graph.n_transitions > self.n_states**2
        )

    def compute_weights(self, inputs: Floats, is_log_space: bool = False) -> Floats:
        """Return the (transitions, steps) probabilities for (steps, inputs). Callers batch."""
        rows = self.model.compute_weights(self, inputs, is_log_space)
        return self.graph.from_rows(np.moveaxis(rows, 0, 2))

    def compute_matrices(self, inputs: Floats, is_log_space: bool = False) -> Floats:
        """Return `compute_weights` as (steps, from, to), over the expanded states."""
        weights, n = self.compute_weights(inputs, is_log_space).T, self.n_states
        if self.graph.is_complete:
            return np.ascontiguousarray(weights).reshape(-1, n, n)
        matrices = np.full((len(inputs), n, n), -np.inf if is_log_space else 0.0)
        matrices[:, *self.graph.transition_pairs] = weights
        return matrices

    def compute_step_statistics(
        self, inputs: Floats, xi: Floats
    ) -> tuple[Floats, Statistics | None]:
        """Return the counts and the model's statistics, for (steps, transitions) `xi`."""
        weights = self.model.compute_weights(self, inputs, False)
        rows = np.moveaxis(self.graph.to_rows(xi.T), 2, 0).copy()
        return xi.sum(axis=0), self.model.compute_statistics(self, inputs, weights, rows)

    def compute_incoming_log_weights(self, inputs: Floats | None) -> Floats:
        """Return the log weights of `incoming_edges`: one row, or one per row of `inputs`."""
        log_weights, graph = self.incoming_edges[2], self.graph
        if not self.is_time_varying or inputs is None:
            return log_weights[None]
        indices = np.searchsorted(graph.transition_edges, graph.get_tiles(1).edge_indices[:, 0])
        table = np.zeros((len(inputs), len(log_weights)))
        table[:, : len(indices)] = self.compute_weights(inputs, is_log_space=True)[indices].T
        return table

    def build_mean_chain(self, counts: Floats) -> Chain:
        """Return the constant first-order chain that has these expected edge counts.

        A state with no outgoing counts keeps its current probabilities.
        """
        graph, n = self.graph, self.n_model_states
        model_state = np.append(np.arange(self.n_states) % n, n)
        sources, targets = model_state[graph.sources], model_state[graph.targets]
        weights = counts + tables.MIN_EXPECTED_COUNT * self.probabilities
        weights[graph.end_edges] *= self.has_end
        table = np.zeros((n + 1, n + 1))
        np.add.at(table, (sources, targets), weights)
        table[n, :n] = self.start
        return Chain.from_dense(table / table.sum(axis=1, keepdims=True), self.has_end)

    def build_support_chain(self) -> Chain:
        """Return a chain with weight 1 on every edge of positive probability, and 0 elsewhere."""
        signs, model = np.sign(self.probabilities), self.model.build_support_model()
        return Chain(self.graph, signs, self.has_end, self.expansion, model)

    def count_transitions(
        self, path: Integers, offsets: Integers, weights: Floats | None = None
    ) -> Floats:
        """Count the edges of a path of model states. The last entry counts absent edges."""
        graph, counts = self.graph, np.zeros(self.graph.n_edges)
        path = self.expansion.expand_path(path, offsets) if self.is_expanded else path
        weights = np.ones(len(offsets) - 1) if weights is None else weights
        paths.count_path_edges(graph.row_offsets, graph.targets, path, offsets, weights, counts)
        return counts

    def compute_path_log_probability(
        self, path: Integers, offsets: Integers, weights: Floats | None = None
    ) -> float:
        """Return log P(path), summed over the sequences."""
        counts, log_weights = (
            self.count_transitions(path, offsets, weights),
            self.log_probabilities.copy(),
        )
        log_weights[self.graph.end_edges] = self.log_boundary_weights[1]
        return float((counts[counts > 0] * log_weights[counts > 0]).sum())

    def sample(self, n: int, rng: np.random.Generator, inputs: Floats | None = None) -> Integers:
        """Sample n model states, or fewer if the chain ends first. `inputs` has n rows."""
        if not self.is_time_varying or inputs is None:
            return self.to_model_states(self._sample_constant(n, rng))
        graph, path = self.graph, np.full(n, self._sample_constant(1, rng)[0])
        targets = np.column_stack([graph.row_targets, np.full(self.n_states, -1)])
        batch_size = 1 + _BATCH_FLOATS // graph.n_columns
        for t in range(1, n, batch_size):
            batch = path[t : t + batch_size]
            weights = np.empty((len(batch), *targets.shape))
            weights[:, :, :-1] = self.model.compute_weights(self, inputs[t : t + batch_size], False)
            weights[:, :, -1] = self.probabilities[graph.end_edges]
            uniforms = rng.random(len(batch))
            length = regression.sample_varying_path(weights, targets, uniforms, path[t - 1], batch)
            if length < len(batch):
                return self.to_model_states(path[: t + length].copy())
        return self.to_model_states(path)

    def _sample_constant(self, n: int, rng: np.random.Generator) -> Integers:
        path, graph = np.empty(n, np.int64), self.graph
        length = paths.sample_path(
            graph.row_offsets, graph.targets, self._cumulative_probabilities, rng.random(n), path
        )
        return path if length == n else path[:length].copy()

    @cached_property
    def _cumulative_probabilities(self) -> Floats:
        return paths.compute_row_cumsums(self.graph.row_offsets, self.probabilities)


def join_arrays(arrays: Iterable[Array]) -> Array:
    """Return the entries of the arrays end to end, which may be none."""
    flat = [array.ravel() for array in arrays]
    return np.concatenate(flat) if flat else np.empty(0)


def prefix_names[Value](arrays: Mapping[str, Value]) -> dict[str, Value]:
    """Return a transition model's arrays under the names that users know."""
    return {PARAMETER_PREFIX + name: array for name, array in arrays.items()}
