"""Models that differ from a base chain at some steps.

Their last input is the 1-based index of the step's modification, or 0 for none.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kakure.core.types import Array, Floats
from kakure.data.sequences import Sequences, to_kernel_array
from kakure.parameters.statistics import Statistics, WeightedSample
from kakure.transitions.chain import Chain
from kakure.transitions.edges import EdgeProbabilities
from kakure.transitions.graph import Graph
from kakure.transitions.model import ReducedStatistics, TransitionModel


@dataclass
class ModifiedCounts(Statistics):
    """The expected transitions at the modified steps, and the base chain's statistics."""

    batches: list[WeightedSample]  # Each step's index, weighted by its (from, to) counts.
    base: Statistics | None
    other_counts: Floats | None = None  # (from, to), summed over the steps that are not modified.

    def sum_by_index(self, n_indices: int) -> Floats:
        sample = WeightedSample.concatenate(self.batches)
        sums = np.zeros((n_indices, *sample.weights.shape[1:]))
        np.add.at(sums, sample.values.astype(np.intp), sample.weights)
        return sums


def get_base_inputs(base: Chain, data: Sequences) -> Floats:
    has_inputs = base.is_time_varying and data.transition_inputs is not None
    return np.asarray(data.transition_inputs) if has_inputs else np.empty((data.n_steps, 0))


def build_modified_inputs(base: Chain, data: Sequences, indices: Array) -> Floats:
    """Return the inputs, given each step's 0-based index, or -1 where `base` applies."""
    return to_kernel_array(np.column_stack([get_base_inputs(base, data), indices + 1]), np.float64)


class ModifiedModel(TransitionModel):
    def __init__(self, base: Chain) -> None:
        self.base = base

    def _build_chain(self, graph: Graph, probabilities: Floats) -> Chain:
        base = self.base
        chain = Chain(graph, probabilities, base.has_end, base.expansion, self)
        chain.n_model_states = base.n_model_states
        chain.log_boundary_weights = base.log_boundary_weights
        return chain

    def _compute_base_weights(self, inputs: Floats, is_log_space: bool) -> Floats:
        return self.base.model.compute_weights(self.base, inputs[:, :-1], is_log_space)

    def _compute_base_statistics(self, inputs: Floats, xi: Floats) -> Statistics | None:
        """Return the base chain's statistics, for `xi` on its own graph."""
        if not self.base.is_time_varying:
            return None
        weights = self._compute_base_weights(inputs, False)
        return self.base.model.compute_statistics(self.base, inputs[:, :-1], weights, xi)

    @staticmethod
    def _find_modified_steps(inputs: Floats) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the modified steps, and the 0-based index of each one's modification."""
        steps = np.flatnonzero(inputs[:, -1])
        return steps, inputs[steps, -1].astype(np.intp) - 1


class ReplacedModel(ModifiedModel):
    """`base` on a complete graph, with other matrices at the modified steps."""

    def __init__(self, base: Chain, log_matrices: Floats) -> None:
        super().__init__(base)
        self._log_matrices = log_matrices

    def build_chain(self) -> Chain:
        base, n = self.base, self.base.n_states
        graph = Graph.from_dense(np.ones((n, n)))
        probabilities = np.full(graph.n_edges, 1 / n)
        probabilities[graph.start_edges] = base.probabilities[base.graph.start_edges]
        probabilities[graph.end_edges] = base.probabilities[base.graph.end_edges]
        probabilities[-1] = 0
        return self._build_chain(graph, probabilities)

    def compute_weights(
        self, edges: EdgeProbabilities, inputs: Floats, is_log_space: bool
    ) -> Floats:
        matrices = self.base.compute_matrices(inputs[:, :-1], is_log_space)
        steps, indices = self._find_modified_steps(inputs)
        log_matrices = self._log_matrices[indices]
        matrices[steps] = log_matrices if is_log_space else np.exp(log_matrices)
        return matrices

    def _to_base_rows(self, matrices: Floats) -> Floats:
        """Convert (steps, from, to) to (steps, from, row width) on the base graph."""
        if (graph := self.base.graph).is_complete:
            return matrices
        return np.moveaxis(graph.to_rows(matrices[:, *graph.transition_pairs].T), 2, 0).copy()


class WeightedModel(ModifiedModel):
    """`base`, times factors of at most 1, for densities that depend on the previous state too."""

    has_pair_factors = True

    def __init__(self, base: Chain, log_factors: Floats) -> None:
        """Take `log_factors` of shape (indices, from, to), over model states."""
        super().__init__(base)
        self._log_factors, n = log_factors.reshape(len(log_factors), -1), log_factors.shape[1]
        self._n_factor_states = n
        sources = np.arange(base.n_states)[:, None]
        self._factor_columns = sources % n * n + base.graph.row_targets % n

    def build_chain(self) -> Chain:
        return self._build_chain(self.base.graph, self.base.probabilities)

    def compute_weights(
        self, edges: EdgeProbabilities, inputs: Floats, is_log_space: bool
    ) -> Floats:
        weights = self._compute_base_weights(inputs, is_log_space)
        steps, indices = self._find_modified_steps(inputs)
        log_factors = self._log_factors[indices].take(self._factor_columns, axis=1)
        if is_log_space:
            weights[steps] += log_factors
        else:
            weights[steps] *= np.exp(log_factors)
        return weights

    def compute_statistics(
        self, edges: EdgeProbabilities, inputs: Floats, weights: Floats, xi: Floats
    ) -> ModifiedCounts:
        (steps, indices), n = self._find_modified_steps(inputs), self._n_factor_states
        cells = np.arange(len(steps))[:, None] * n * n + self._factor_columns.ravel()
        counts = np.bincount(cells.ravel(), xi[steps].ravel(), len(steps) * n * n)
        sample = WeightedSample(
            indices.astype(np.float64), counts.reshape(-1, n, n).astype(np.float64)
        )
        return ModifiedCounts([sample], self._compute_base_statistics(inputs, xi))

    def reduce_statistics(
        self, counts: Floats, statistics: Statistics | None, is_for_update: bool
    ) -> ReducedStatistics:
        assert isinstance(statistics, ModifiedCounts)
        reduced = self.base.model.reduce_statistics(counts, statistics.base, is_for_update)
        return reduced._replace(pair_counts=statistics.sum_by_index(len(self._log_factors)))
