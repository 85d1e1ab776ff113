"""The default M-step and gradient of a transition model, by central differences."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
lazy from scipy.optimize import minimize

from kakure.core.logarithms import compute_log
from kakure.core.types import Floats, Integers, Mask
from kakure.parameters.statistics import Statistics, WeightedSample
from kakure.transitions.edges import EdgeProbabilities

type Parameters = Mapping[str, Floats]

_DIFFERENCE_STEP = 1e-5
_MAX_ITERATIONS = 6


@dataclass
class StepCounts(Statistics):
    """The default statistics: each step's inputs, weighted by its expected transition counts.

    A step's counts have shape (states, `Graph.row_width`), in the layout of `Graph.to_rows`.
    """

    batches: list[WeightedSample]

    @property
    def may_overshoot(self) -> bool:
        return True


class NumericalObjective:
    """The expected log of the conditional transitions, as a function of a parameter delta.

    A delta is added to the logs of `edges.conditional_rows` and to each parameter. `masks` has one
    array for each of these, and `parameter_delta` is a vector of the entries that they select.
    """

    def __init__(
        self,
        compute_log_rows: Callable[[EdgeProbabilities, Parameters, Floats], Floats],
        edges: EdgeProbabilities,
        parameters: Parameters,
        parameter_states: Integers,
        statistics: StepCounts,
        pseudocounts: Floats | None,
    ) -> None:
        self._compute_log_rows, self._edges, self._parameters = compute_log_rows, edges, parameters
        sample = WeightedSample.concatenate(statistics.batches)
        self._inputs, self._counts = sample.values, sample.weights
        self._occupancy = self._counts.sum(axis=(0, 2))
        row_states = np.arange(edges.n_states).repeat(edges.graph.row_width)
        self._entry_states = np.append(row_states, parameter_states)
        self._pseudocounts = 0.0 if pseudocounts is None else edges.to_rows(pseudocounts)

    def compute_gradients(self) -> list[Floats]:
        """Return the gradients by the log conditional rows and by each parameter, at zero delta."""
        masks = [self._edges.conditional_rows > 0]
        masks += [np.ones(values.shape, bool) for values in self._parameters.values()]
        zero_delta = np.zeros(sum(map(np.count_nonzero, masks)))
        return _scatter_vector(self._compute_gradient_vector(zero_delta, masks), masks)

    def maximize(self, masks: list[Mask], step_size: float) -> tuple[Floats, Parameters]:
        """Return conditional rows and parameters after L-BFGS steps on the entries in `masks`."""
        # An entry's curvature is roughly proportional to its state's number of transitions.
        transition_counts = np.append(self._occupancy, self._occupancy.sum())
        scales = (transition_counts[self._get_source_states(masks)] + 1) ** -0.5
        if not len(scales):
            return self._apply_delta(scales, masks)
        result = minimize(
            lambda vector: -self._compute_state_objectives(scales * vector, masks).sum(),
            np.zeros(len(scales)),
            method="L-BFGS-B",
            jac=lambda vector: -scales * self._compute_gradient_vector(scales * vector, masks),
            options={"maxiter": _MAX_ITERATIONS, "ftol": 1e-14},
        )
        return self._apply_delta(step_size * scales * result.x, masks)

    def _get_source_states(self, masks: list[Mask]) -> Integers:
        return self._entry_states[np.concatenate([mask.ravel() for mask in masks])]

    def _apply_delta(self, parameter_delta: Floats, masks: list[Mask]) -> tuple[Floats, Parameters]:
        log_factors, *changes = _scatter_vector(parameter_delta, masks)
        rows = self._edges.conditional_rows * np.exp(log_factors.clip(-300, 300))
        rows /= np.maximum(rows.sum(axis=1, keepdims=True), 1e-300)
        pairs = zip(self._parameters.items(), changes, strict=True)
        return rows, {name: values + change for (name, values), change in pairs}

    def _compute_state_objectives(self, parameter_delta: Floats, masks: list[Mask]) -> Floats:
        """Return each source state's contribution to the objective."""
        (rows, parameters), edges = self._apply_delta(parameter_delta, masks), self._edges
        graph, probabilities = edges.graph, edges.probabilities.copy()
        scaled = rows if edges.continuation is None else rows * edges.continuation[:, None]
        probabilities[graph.transition_edges] = graph.from_rows(scaled)
        new_edges = EdgeProbabilities(graph, probabilities, edges.has_end, edges.expansion)
        log_rows = self._compute_log_rows(new_edges, parameters, self._inputs)
        weighted_logs = np.multiply(
            self._counts, log_rows, np.zeros(log_rows.shape), where=self._counts > 0
        )
        log_prior = self._pseudocounts * compute_log(rows).clip(-700)
        return np.asarray((weighted_logs.sum(axis=0) + log_prior).sum(axis=1))

    def _compute_gradient_vector(self, parameter_delta: Floats, masks: list[Mask]) -> Floats:
        """Return the gradient by central differences.

        A state's objective depends only on its own and the shared entries. One evaluation can
        therefore perturb one entry of every state, whereas each shared entry needs its own.
        """
        states, n = self._get_source_states(masks), self._edges.n_states
        gradient = np.zeros(len(parameter_delta))
        remaining = np.flatnonzero(states < n)
        batches = list(np.flatnonzero(states == n)[:, None])
        while len(remaining):
            batches.append(remaining[np.unique(states[remaining], return_index=True)[1]])
            remaining = np.setdiff1d(remaining, batches[-1])
        for entries in batches:
            step = np.bincount(entries, minlength=len(parameter_delta)) * _DIFFERENCE_STEP
            changes = self._compute_state_objectives(parameter_delta + step, masks)
            changes -= self._compute_state_objectives(parameter_delta - step, masks)
            gradient[entries] = np.append(changes, changes.sum())[states[entries]]
        return gradient / (2 * _DIFFERENCE_STEP)


def _scatter_vector(vector: Floats, masks: list[Mask]) -> list[Floats]:
    """Return an array for each mask, with consecutive entries of `vector` where it is true."""
    arrays, offset = [np.zeros(mask.shape) for mask in masks], 0
    for array, mask in zip(arrays, masks, strict=True):
        array[mask] = vector[offset : (offset := offset + int(np.count_nonzero(mask)))]
    return arrays
