"""The exact gradient and observed information in one pass, by Louis's identity.

The information is the posterior mean of the complete-data information, minus the posterior
covariance of the complete-data score S = sum_t s[t]. That covariance is C + C.T, with
C = sum_t Cov(s[t], s[0] + ... + s[t - 1] + s[t] / 2). Given the data, the states are a Markov
chain, so a forward recursion gives the mean of each partial sum given the current state.

Entries are grouped by state: its incoming edges, of which the start is the last, then its emission
entries. Each is in units of its scale, which for an edge is its probability.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from kakure.backends.protocol import Problem
from kakure.core.types import Floats, Integers
from kakure.emissions.scores import ScoreFunction, create_score_function
from kakure.fitting.uncertainty.parameter_space import ParameterSpace
from kakure.inference.likelihood import compute_filtered_probabilities
from kakure.inference.smoothing import compute_posteriors

_BATCH_FLOATS = 2**23
_MIN_POSTERIOR = 1e-15  # A smaller probability counts as 0.
# A state's rows of C omit the steps at which its weight is below this fraction of its mean weight.
_MIN_RELATIVE_WEIGHT = 1e-8


class ExactDerivatives(NamedTuple):
    """The derivatives of the log-likelihood along each direction, per `units` of distance."""

    units: Floats
    gradient: Floats
    information: Floats

    def compute_conditional_errors(self, space: ParameterSpace) -> Floats:
        """Return the standard errors, or NaN where a slice is nearly flat or near a bound."""
        curvatures = self.information.diagonal()
        errors = self.units / np.sqrt(np.where(curvatures > 0.25, curvatures, np.nan))
        distances = np.array([min(space.get_bound_distances(d)) for d in space.directions])
        return np.where(distances > errors / 2, errors, np.nan)


def compute_exact_derivatives(space: ParameterSpace, vector: Floats) -> ExactDerivatives | None:
    """Return the derivatives at `vector`, or None if the filtered probabilities underflow."""
    chain, emissions = space.from_vector(vector)
    score_function = create_score_function(emissions)
    assert score_function is not None
    problem = Problem(chain, emissions, space.objective.local_data)
    if (derivatives := _compute_entry_derivatives(problem, score_function)) is None:
        return None
    gradient, information = derivatives
    edge_scales = np.column_stack([chain.to_matrix(chain.probabilities).T, chain.start])
    scales = np.hstack([edge_scales, score_function.scales]).ravel().clip(1e-300)
    indices = _find_grouped_indices(space, len(scales) // chain.n_states)
    units = scales[indices[[direction.increasing_entries[0] for direction in space.directions]]]
    jacobian = sparse.lil_array((len(units), len(scales)))
    for i, direction in enumerate(space.directions):
        for sign, entries in zip((1, -1), direction, strict=True):
            for index in indices[entries].tolist():
                jacobian[i, index] = sign * units[i] / scales[index]
    jacobian = jacobian.tocsr()
    return ExactDerivatives(units, jacobian @ gradient, jacobian @ (jacobian @ information).T)


def _find_grouped_indices(space: ParameterSpace, group_size: int) -> Integers:
    """Return the grouped index of each entry of `space`. That of an end edge is not valid."""
    graph, layout = space.chain.graph, space.layout
    indices, offset = np.zeros(layout.size, np.int64), graph.n_states + 1
    indices[layout.edge_slice] = graph.targets * group_size + graph.sources
    for array in layout.unpack_emissions(indices).values():
        rows = array.reshape(graph.n_states, -1)
        rows[:] = group_size * np.arange(len(rows))[:, None] + offset + np.arange(rows.shape[1])
        offset += rows.shape[1]
    return indices


def _compute_entry_derivatives(
    problem: Problem, score_function: ScoreFunction
) -> tuple[Floats, Floats] | None:
    """Return the gradient and the information by grouped entry."""
    chain, _, data = problem
    n, transitions = chain.n_states, chain.to_matrix(chain.probabilities)
    filtered, posteriors = compute_filtered_probabilities(problem), compute_posteriors(problem)
    posteriors[posteriors < _MIN_POSTERIOR] = 0
    weights = posteriors if data.step_weights is None else posteriors * data.step_weights
    accumulator = _InformationAccumulator(weights, score_function.scales.shape[1])
    for start in range(0, data.n_steps, accumulator.batch_size):
        steps = np.arange(start, min(start + accumulator.batch_size, data.n_steps))
        gamma, is_first = posteriors[steps], np.isin(steps, data.offsets)
        backward = np.zeros((len(steps), n, n + 1))  # P(previous state | state, data)
        backward[:, :, :n] = filtered[steps - 1, None] * transitions.T
        backward[is_first] = np.arange(n + 1) == n
        backward /= backward.sum(axis=2, keepdims=True).clip(1e-300)
        backward[backward < 1e-100] = 0  # Subnormal products are slow.
        errors = np.einsum("tj,tji->ti", gamma, backward[:, :, :n]) - posteriors[steps - 1]
        if abs(errors[~is_first]).max(initial=0) > 1e-8:
            return None
        scores, information = score_function.compute_derivatives(data.values[steps], weights[steps])
        accumulator.add_steps(gamma, weights[steps], backward, scores, information)
    return accumulator.gradient.ravel(), accumulator.compute_information()


class _InformationAccumulator:
    """Accumulates C over consecutive batches of steps."""

    def __init__(self, weights: Floats, n_emission_entries: int) -> None:
        n_steps, n = weights.shape
        group_size = n + 1 + n_emission_entries
        self._min_weights = np.append(_MIN_RELATIVE_WEIGHT * weights.mean(axis=0), 0)
        self.batch_size = min(max(_BATCH_FLOATS // ((n + 1) * n * group_size), 16), 1024, n_steps)
        self.gradient = np.zeros((n, group_size))
        self._cross_covariance = np.zeros((n, group_size, n * group_size))
        self._within_state = np.zeros((n, n_emission_entries, n_emission_entries))
        self._partial_sums = np.zeros((self.batch_size + 1, n + 1, n * group_size))
        """[t, j] is the mean score before step t, given that the last state is j. Row n is not
        conditional, because a start is independent of the earlier sequences."""

    def add_steps(
        self,
        gamma: Floats,
        weights: Floats,
        backward: Floats,
        scores: Floats,
        complete_information: Floats,
    ) -> None:
        """Add steps with (steps, states) posteriors `gamma`, and those times the step `weights`."""
        (n_steps, n), sums = gamma.shape, self._partial_sums
        increments = np.concatenate([backward, scores], axis=2)  # The mean s[t], given the state.
        self.gradient += np.einsum("tj,tja->ja", weights, increments)
        means = (gamma[:, :, None] * increments).reshape(n_steps, -1)
        sums[1 : n_steps + 1, n] = means.cumsum(axis=0)
        own_groups = np.einsum("tjja->tja", sums[:, :n].reshape(len(sums), n, n, -1))  # A view.
        for t in range(n_steps):
            np.matmul(backward[t], sums[t], out=sums[t + 1, :n])
            own_groups[t + 1] += increments[t]
        # An edge's term lacks half of the step's own score, and an emission's has half too much.
        # In C + C.T these cancel, or are the edges' complete information, or `_within_state`.
        midpoints = sums[1 : n_steps + 1, n] - means / 2
        xi = weights[:, :, None] * backward
        for i, is_included in enumerate((xi.sum(axis=1) > self._min_weights).T):
            if len(steps := is_included.nonzero()[0]):
                centered = sums[steps, i] - midpoints[steps]
                self._cross_covariance[:, i] += xi[steps, :, i].T @ centered
        self._within_state += complete_information
        for j, is_included in enumerate((weights > self._min_weights[:n]).T):
            if len(steps := is_included.nonzero()[0]):
                centered = sums[steps + 1, j] - midpoints[steps]
                weighted_scores = weights[steps, j] * scores[steps, j].T
                self._cross_covariance[j, n + 1 :] += weighted_scores @ centered
                self._within_state[j] += weighted_scores @ scores[steps, j]
        sums[0] = sums[n_steps] - sums[n_steps, n]  # Centering prevents cancellation.

    def compute_information(self) -> Floats:
        n, group_size = self.gradient.shape
        half = self._cross_covariance.reshape(n * group_size, -1)
        information = -half - half.T
        for j, block in enumerate(self._within_state):
            entries = slice(j * group_size + n + 1, (j + 1) * group_size)
            information[entries, entries] += block
        return information
