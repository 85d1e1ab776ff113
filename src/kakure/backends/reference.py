"""The textbook algorithms in plain log-space NumPy.

They are slow, but short enough to verify by reading. The tests compare every kernel with them, and
`explain` and `exhaustive_search` display their results.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from kakure.backends.protocol import (
    TIE_TOLERANCE,
    Accumulator,
    Backend,
    ExpectedStatistics,
    FilterResult,
    Problem,
)
from kakure.core.logarithms import logsumexp
from kakure.core.types import Floats, Integers
from kakure.parameters.statistics import Statistics


def find_first_argmax(scores: Floats) -> NDArray[np.int64]:
    """Return the first index along axis 0 within `TIE_TOLERANCE` of the maximum."""
    return np.asarray((scores >= scores.max(axis=0) - TIE_TOLERANCE).argmax(axis=0))


@dataclass(frozen=True)
class Trellis:
    """One sequence under one model. Every field and result is a natural logarithm."""

    start: Floats  # (states,)
    transitions: Floats  # (from, to), or (steps - 1, from, to) if they vary
    end: Floats  # (states,); zeros if any state may be the last
    emissions: Floats  # (steps, states)

    @property
    def step_transitions(self) -> Floats:
        """Shape (steps - 1, from, to). Entry t is the matrix from step t to step t + 1."""
        n_steps, n_states = self.emissions.shape
        return np.broadcast_to(self.transitions, (n_steps - 1, n_states, n_states))

    def compute_log_alpha(self) -> Floats:
        """Return log alpha[t, j] = log P(observations up to t, state j at t)."""
        alpha = [self.start + self.emissions[0]]
        for a, b in zip(self.step_transitions, self.emissions[1:], strict=True):
            alpha.append(logsumexp(alpha[-1][:, None] + a, axis=0) + b)
        return np.array(alpha)

    def compute_log_beta(self) -> Floats:
        """Return log beta[t, i] = log P(observations after t | state i at t)."""
        beta = [self.end]
        for a, b in zip(self.step_transitions[::-1], self.emissions[:0:-1], strict=True):
            beta.append(logsumexp(a + b + beta[-1], axis=1))
        return np.array(beta[::-1])

    def compute_log_likelihood(self) -> float:
        return float(logsumexp(self.compute_log_alpha()[-1] + self.end))

    def compute_log_gamma(self) -> Floats:
        """Return log gamma[t, i] = log P(state i at t | all observations)."""
        return self.compute_log_alpha() + self.compute_log_beta() - self.compute_log_likelihood()

    def compute_log_xi(self) -> Floats:
        """Return log xi[t, i, j] = log P(state i at t, state j at t + 1 | all observations)."""
        prefix = self.compute_log_alpha()[:-1, :, None]
        suffix = (self.emissions + self.compute_log_beta())[1:, None, :]
        return prefix + self.step_transitions + suffix - self.compute_log_likelihood()

    def compute_log_delta_and_psi(self) -> tuple[Floats, NDArray[np.int64]]:
        """Return the score of the best path into state j at t, and that path's state at t - 1."""
        delta, psi = [self.start + self.emissions[0]], [np.full(len(self.start), -1)]
        for a, b in zip(self.step_transitions, self.emissions[1:], strict=True):
            scores = delta[-1][:, None] + a
            delta.append(scores.max(axis=0) + b)
            psi.append(find_first_argmax(scores))
        return np.array(delta), np.array(psi)

    def viterbi(self) -> tuple[NDArray[np.int64], float]:
        delta, psi = self.compute_log_delta_and_psi()
        path = [int(find_first_argmax(delta[-1] + self.end))]
        for pointers in psi[:0:-1]:
            path.append(pointers[path[-1]])
        return np.array(path[::-1]), float((delta[-1] + self.end).max())

    def find_k_best_paths(self, n: int) -> list[tuple[Integers, float]]:
        """Return up to n possible paths and their scores, by keeping n paths into each state."""
        n_states = len(self.start)
        scores = np.full((n_states, n), -np.inf)  # (state, rank)
        scores[:, 0], pointers = self.start + self.emissions[0], []
        for a, b in zip(self.step_transitions, self.emissions[1:], strict=True):
            candidates = (scores + a.T[:, :, None]).reshape(n_states, -1)
            pointers.append(np.argsort(-candidates, axis=1, kind="stable")[:, :n])
            scores = np.take_along_axis(candidates, pointers[-1], axis=1) + b[:, None]
        totals = (scores + self.end[:, None]).ravel()
        best = np.argsort(-totals, kind="stable")[:n]
        entries = [best[totals[best] > -np.inf]]
        for previous_entries in pointers[::-1]:
            entries.append(previous_entries.ravel()[entries[-1]])
        return list(zip(np.transpose(entries[::-1]) // n, totals[entries[0]].tolist(), strict=True))

    def sample_paths(self, uniforms: Floats) -> Integers:
        """Sample (paths, steps) backward, by inverting each step's distribution function."""
        paths, alpha = np.empty(uniforms.shape, np.int64), self.compute_log_alpha()
        outgoing = self.end[:, None]
        for t in reversed(range(len(alpha))):
            scores = alpha[t, :, None] + outgoing
            sums = np.exp(scores - scores.max(axis=0)).cumsum(axis=0)
            paths[:, t] = (sums <= uniforms[:, t] * sums[-1]).sum(axis=0)
            if t:
                outgoing = self.step_transitions[t - 1][:, paths[:, t]]
        return paths

    def enumerate_paths(self) -> NDArray[np.int64]:
        """Return every path, with shape (paths, steps). The first step changes fastest."""
        n_steps, n_states = self.emissions.shape
        path_indices = np.arange(n_states**n_steps)[:, None]
        return np.asarray(path_indices // n_states ** np.arange(n_steps) % n_states)

    def compute_joint_log_probabilities(self, paths: NDArray[np.int64]) -> Floats:
        """Return log P(path, observations) for each row of `paths`, from the definition."""
        total: Floats = self.start[paths[:, 0]] + self.end[paths[:, -1]]
        steps = np.arange(paths.shape[1])
        total += self.step_transitions[steps[:-1], paths[:, :-1], paths[:, 1:]].sum(axis=1)
        total += self.emissions[steps, paths].sum(axis=1)
        return total


class ReferenceBackend(Backend):
    """One `Trellis` per sequence, with dense matrices over the expanded states."""

    def compute_log_densities(self, problem: Problem) -> Floats:
        _, emissions, data = problem
        densities = emissions.compute_step_log_densities(data.values).copy()
        if data.missing_lags is not None:
            index = np.asarray(data.missing_lag_index)[:, 0]
            table, _ = emissions.compute_missing_lag_densities(data.missing_lags)
            densities[index >= 0] = table[index[index >= 0]]
        for mask in data.state_mask, data.start_weights:
            if mask is not None:
                densities += mask.log_table[mask.set_indices[:, 0]]
        return densities

    def compute_log_likelihoods(self, problem: Problem) -> Floats:
        return np.array([each.compute_log_likelihood() for each in self.build_trellises(problem)])

    def run_filter(self, problem: Problem, requires_log_space: bool = False) -> FilterResult:
        alphas, scores = [], []
        for trellis in self.build_trellises(problem):
            alpha = trellis.compute_log_alpha()
            totals = logsumexp(alpha, axis=1)
            with np.errstate(invalid="ignore"):  # After an impossible step.
                alphas.append(alpha - totals[:, None])
                scores.append(np.diff(totals, prepend=0))
        return FilterResult(np.vstack(alphas), True, np.concatenate(scores))

    def compute_posteriors(
        self, problem: Problem, destination: Floats | None = None
    ) -> tuple[float, Floats]:
        log_likelihood, trellises = self._build_possible_trellises(problem)
        gamma = np.exp(np.vstack([trellis.compute_log_gamma() for trellis in trellises]))
        return log_likelihood, problem.chain.sum_to_model_states(gamma)

    def compute_statistics[S: Statistics](
        self, problem: Problem, accumulator: Accumulator[S] | None
    ) -> ExpectedStatistics[S]:
        (chain, _, data), graph = problem, problem.chain.graph
        log_likelihood, trellises = self._build_possible_trellises(problem)
        gamma = np.exp(np.vstack([trellis.compute_log_gamma() for trellis in trellises]))
        xi = np.zeros((data.n_steps, graph.n_transitions))  # Into each step.
        for trellis, (start, stop) in zip(trellises, pairwise(data.offsets), strict=True):
            xi[start + 1 : stop] = np.exp(trellis.compute_log_xi()[:, *graph.transition_pairs])
        if data.step_weights is not None:
            gamma, xi = gamma * data.step_weights, xi * data.step_weights
        counts, transitions, emissions = np.zeros(graph.n_edges), None, None
        counts[graph.start_edges] = gamma[data.offsets[:-1]].sum(axis=0)
        counts[graph.end_edges] = gamma[data.offsets[1:] - 1].sum(axis=0)
        if chain.is_time_varying:
            inputs = np.asarray(data.transition_inputs)
            counts[graph.transition_edges], transitions = chain.compute_step_statistics(inputs, xi)
        else:
            counts[graph.transition_edges] = xi.sum(axis=0)
        if accumulator:
            if data.missing_lag_index is not None:
                gamma = gamma * (data.missing_lag_index < 0)
            gamma = chain.sum_to_model_states(gamma)
            emissions = accumulator.accumulate_step_statistics(None, data.values, gamma)
        return ExpectedStatistics(log_likelihood, counts, emissions, transitions)

    def run_viterbi(self, problem: Problem) -> tuple[Integers, float]:
        _, trellises = self._build_possible_trellises(problem)
        paths, scores = zip(*(trellis.viterbi() for trellis in trellises), strict=True)
        score = problem.data.compute_weighted_sum(np.array(scores))
        return problem.chain.to_model_states(np.concatenate(paths)), score

    def find_k_best_paths(self, problem: Problem, n: int) -> list[tuple[Integers, float]]:
        _, trellises = self._build_possible_trellises(problem)
        # Join the sequences into one, by a transition that ends one and starts the next.
        first = trellises[0]
        restart = (first.end[:, None] + first.start)[None]
        transitions = np.vstack([a for each in trellises for a in (restart, each.step_transitions)])
        emissions = np.vstack([trellis.emissions for trellis in trellises])
        joined = replace(first, transitions=transitions[1:], emissions=emissions)
        return [
            (problem.chain.to_model_states(path), score)
            for path, score in joined.find_k_best_paths(n)
        ]

    def sample_paths(self, problem: Problem, n: int, rng: np.random.Generator) -> Integers:
        _, trellises = self._build_possible_trellises(problem)
        uniforms = np.hsplit(rng.random((n, problem.data.n_steps)), problem.data.offsets[1:-1])
        paths = list(map(Trellis.sample_paths, trellises, uniforms, strict=True))
        return problem.chain.to_model_states(np.hstack(paths))

    def build_trellises(self, problem: Problem) -> list[Trellis]:
        """Return the trellis of each sequence, after `Problem.bind_gap_transitions`."""
        chain, _, data = problem
        log_start, log_end = chain.log_boundary_weights
        repeats = chain.n_states // chain.n_model_states
        densities = np.tile(self.compute_log_densities(problem), repeats)
        inputs = data.transition_inputs if chain.is_time_varying else np.empty((1, 0))
        matrices = chain.compute_matrices(np.asarray(inputs), is_log_space=True)
        matrices = np.broadcast_to(matrices, (data.n_steps, *matrices.shape[1:]))
        return [
            Trellis(log_start, matrices[start + 1 : stop], log_end, densities[start:stop])
            for start, stop in pairwise(data.offsets)
        ]

    def _build_possible_trellises(self, problem: Problem) -> tuple[float, list[Trellis]]:
        """Return the log-likelihood and the trellises, or raise if a sequence is impossible."""
        trellises = self.build_trellises(problem)
        scores = np.array([trellis.compute_log_likelihood() for trellis in trellises])
        for sequence in np.flatnonzero(scores == -np.inf):
            alpha = trellises[sequence].compute_log_alpha()
            alpha[-1] += trellises[sequence].end
            position = (alpha.max(axis=1) == -np.inf).argmax()
            raise problem.build_impossible_error(int(problem.data.offsets[sequence] + position))
        return problem.data.compute_weighted_sum(scores), trellises
