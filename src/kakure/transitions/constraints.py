"""The M-step of a chain, under a fit's constraints and priors."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kakure.core.errors import InputError
from kakure.core.types import Floats, Mask
from kakure.kernels.recursions import tables
from kakure.parameters.statistics import Statistics
from kakure.transitions.chain import Chain, join_arrays
from kakure.transitions.stationary import compute_stationary_distribution, compute_stationary_vjp

_MAX_STATIONARY_STEPS = 3


@dataclass(frozen=True)
class ChainConstraints:
    """Fixed entries, priors and bounds. Arrays have one entry per edge unless noted."""

    free_mask: NDArray[np.bool_]
    pseudocounts: Floats | None = None
    min_self_transition: Floats | None = None  # For each state.
    has_stationary_start: bool = False  # Whether the start is the stationary distribution.
    free_coefficients: Mask = field(default_factory=lambda: np.empty(0, bool))  # For each.

    @property
    def is_normalization(self) -> bool:
        """Whether the M-step of a constant chain only normalizes the counts of the free edges."""
        is_unbounded = self.min_self_transition is None and not self.has_stationary_start
        return self.pseudocounts is None and is_unbounded

    def count_parameters(self, chain: Chain) -> int:
        rows_with_free = np.logical_or.reduceat(self.free_mask, chain.graph.row_offsets[:-1])
        n_free = np.count_nonzero(self.free_mask) + np.count_nonzero(self.free_coefficients)
        return int(n_free - np.count_nonzero(rows_with_free))

    def compute_log_prior(self, chain: Chain) -> float:
        if self.pseudocounts is None:
            return 0.0
        return float((self.pseudocounts * np.maximum(chain.log_probabilities, -700)).sum())

    def update_parameters(
        self,
        chain: Chain,
        counts: Floats,
        statistics: Statistics | None = None,
        step_size: float = 1.0,
    ) -> Chain:
        """Return the chain that maximizes the expected counts' likelihood. Empty rows are kept."""
        if self.pseudocounts is not None:
            counts = np.maximum(counts + self.pseudocounts, 0)
        if statistics is not None:
            return self._update_model(chain, counts, statistics, step_size)
        if not self.has_stationary_start:
            return self.normalize_weights(chain, counts)
        for _ in range(_MAX_STATIONARY_STEPS):
            chain, gain = self._update_stationary(chain, counts)
            if gain < 1e-4:
                break
        return chain

    def normalize_weights(self, chain: Chain, weights: Floats) -> Chain:
        """Return the constrained chain whose free entries are proportional to `weights`."""
        graph, values = chain.graph, chain.probabilities.copy()
        tables.update_rows(graph.row_offsets, weights, self.free_mask, values)
        if self.min_self_transition is not None:
            is_below_minimum = self.free_mask[graph.self_transition_edges] & (
                values[graph.self_transition_edges] < self.min_self_transition
            )
            free, weights = self.free_mask.copy(), values + 1e-18
            free[graph.self_transition_edges[is_below_minimum]] = False
            values[graph.self_transition_edges[is_below_minimum]] = self.min_self_transition[
                is_below_minimum
            ]
            tables.update_rows(graph.row_offsets, weights, free, values)
        if self.has_stationary_start:
            values[graph.start_edges] = compute_stationary_distribution(chain.to_matrix(values))
        return chain.with_probabilities(values)

    def _update_model(
        self, chain: Chain, counts: Floats, statistics: Statistics, step_size: float
    ) -> Chain:
        """The start and the end follow from `counts`, and the model divides the remainder."""
        graph, free = chain.graph, chain.split_coefficients(self.free_coefficients)
        rows, model = chain.model.update_parameters(
            chain, statistics, self.free_mask, free, self.pseudocounts, step_size
        )
        constant = self.normalize_weights(chain, counts)
        if constant.continuation is not None:
            rows = rows * constant.continuation[:, None]
        is_updated = chain.to_rows(self.free_mask).any(axis=1) & chain.conditional_rows.any(axis=1)
        rows = np.where(is_updated[:, None], rows, constant.to_rows(constant.probabilities))
        values = constant.probabilities.copy()
        values[graph.transition_edges] = graph.from_rows(rows)
        return Chain(graph, values, chain.has_end, chain.expansion, model)

    def find_separated_states(self, chain: Chain, statistics: Statistics | None) -> Mask:
        """Return a mask of the expanded states for which no finite coefficients are best."""
        if statistics is None:
            return np.zeros(chain.n_states, bool)
        free = chain.split_coefficients(self.free_coefficients)
        return chain.model.find_separated_states(chain, statistics, self.free_mask, free)

    def compute_gradient(
        self, chain: Chain, counts: Floats, statistics: Statistics | None
    ) -> Floats:
        """Return the gradient by each edge and coefficient, for directions that keep row sums."""
        graph, counts, gradients = chain.graph, counts.copy(), dict[str, Floats]()
        if statistics is not None:
            scores, gradients = chain.model.compute_gradients(chain, statistics)
            if chain.has_end:  # Otherwise this adds the same amount to every derivative of a row.
                n_continuing = chain.to_rows(counts).sum(axis=1, keepdims=True)
                scores = scores + n_continuing * chain.conditional_rows
            counts[graph.transition_edges] = graph.from_rows(scores)
        if self.pseudocounts is not None:
            counts += self.pseudocounts
        by_edge = counts / np.maximum(chain.probabilities, 1e-290)
        if self.has_stationary_start:
            matrix, (sources, targets) = (
                chain.to_matrix(chain.probabilities),
                graph.transition_pairs,
            )
            vjp = compute_stationary_vjp(matrix, chain.start, by_edge[graph.start_edges])
            by_edge[graph.transition_edges] += chain.start[sources] * vjp[targets]
        return np.concatenate([by_edge, join_arrays(gradients.values())])

    def _update_stationary(self, chain: Chain, counts: Floats) -> tuple[Chain, float]:
        """Return an improved stationary chain and its gain. docs/formulas.md derives the step."""
        graph, transitions, start = chain.graph, chain.to_matrix(chain.probabilities), chain.start
        start_counts = counts[graph.start_edges]
        vjp = compute_stationary_vjp(transitions, start, start_counts / np.maximum(start, 1e-300))
        start_gradient = np.zeros((len(start) + 1,) * 2)
        start_gradient[:-1, :-1] = (
            start[:, None] * transitions * (vjp - (transitions @ vjp)[:, None])
        )
        weights = counts + start_gradient[graph.sources, graph.targets]
        has_counts = counts > 0
        has_counts[graph.end_edges] = False

        def compute_objective(chain: Chain) -> float:
            return float(counts[has_counts] @ chain.log_probabilities[has_counts])

        # Damping toward the current chain shortens the step, and keeps every weight positive, apart
        # from subnormal ones.
        current = np.maximum(chain.probabilities, 1e-300)
        damping = np.maximum.reduceat(
            -2 * weights * self.free_mask / current, graph.row_offsets[:-1]
        )
        damping, old_objective = np.maximum(damping[graph.sources], 0), compute_objective(chain)
        for extra_damping in 0, *start_counts.sum() * 4.0 ** np.arange(12):
            candidate = self.normalize_weights(
                chain, (weights + (damping + extra_damping) * chain.probabilities).clip(0)
            )
            if (gain := compute_objective(candidate) - old_objective) > -1e-13 * abs(old_objective):
                return candidate, gain
        return chain, 0.0


def restrict_free_edges(chain: Chain, free_edges: Mask) -> None:
    """Clear the edges that the transition model ignores, or raise if it cannot fit the rest."""
    if not chain.learns_transitions:
        free_edges[chain.graph.transition_edges] = False
    elif chain.is_time_varying:
        is_allowed, is_free = chain.to_rows(chain.probabilities > 0), chain.to_rows(free_edges)
        if (is_free.any(axis=1) & (is_allowed != is_free).any(axis=1)).any():
            raise InputError(
                "with covariates, fix all of a row of transitions or none.", argument="fixed"
            )
