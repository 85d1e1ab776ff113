"""Split-merge proposals: initial models that merge two states of a fit and split another.

With many states, EM nearly always converges with two states on one cluster and one state on two. No
local step corrects that, and a restart makes the same error with other states.
"""

from collections.abc import Iterator
from functools import cache, cached_property
from itertools import count

import numpy as np

from kakure.backends.protocol import Problem
from kakure.core.types import Floats
from kakure.fitting.iterates import ModelParameters, OptimizerState
from kakure.fitting.search.initialization import Initializer
from kakure.fitting.search.splits import StateSplitter
from kakure.inference.smoothing import compute_posteriors

_N_MERGE_CANDIDATES = 4  # Candidate pairs, for each of two similarity measures.

type StatePair = tuple[int, int]


class SplitMergeProposals:
    """An infinite iterable of initial models, the most promising first."""

    def __init__(self, initializer: Initializer, iterate: OptimizerState) -> None:
        self._initializer, self._iterate, self._rng = initializer, iterate, initializer.rng
        gamma = compute_posteriors(
            Problem(iterate.chain, iterate.emissions, initializer.objective.local_data)
        )
        self._gamma = np.add(
            gamma.T, 1e-12, order="C"
        )  # Every state has some weight at every step.
        self._transition_counts = iterate.chain.to_matrix(iterate.statistics.counts) + 1e-6

    def __iter__(self) -> Iterator[ModelParameters]:
        n, rng, merge_pairs = len(self._gamma), self._rng, self._find_merge_pairs()
        splitters = [
            StateSplitter(self._initializer, self._gamma, state_gamma)
            for state_gamma in self._gamma
        ]
        by_size = (-self._gamma.sum(axis=1)).argsort().tolist()
        # With two states, every proposal splits the merged pair, so their order has no effect.
        by_heterogeneity = (
            sorted(by_size, key=lambda k: -splitters[k].heterogeneity) if n > 2 else by_size
        )

        @cache
        def create_merged_splitter(merged: int, free_state: int) -> StateSplitter:
            gamma = self._merge_posteriors(merged, free_state)
            return StateSplitter(self._initializer, gamma, gamma[merged])

        split_methods = [
            StateSplitter.split_by_value,
            StateSplitter.split_by_adjacent_states,
            StateSplitter.split_by_dispersion,
            StateSplitter.split_by_outliers,
        ]
        split_methods += [StateSplitter.split_by_time] * (
            not self._iterate.chain.graph.is_connected
        )
        for i in count():
            if self._initializer.n_components > 1:
                yield self._exchange_clusters(splitters)
            if i % 7 == 6:
                yield self._perturb_posteriors()
            # Every second split is by window, and every third of those splits the merged pair.
            round_index, ranks = i // 2, rng.geometric(0.5, 2) - 1 if i > 3 else (0, i // 4)
            split_method = (
                split_methods[round_index // n % len(split_methods)]
                if i % 2
                else StateSplitter.split_by_window
            )
            k = by_size[round_index % n] if i % 2 else by_heterogeneity[ranks[1] % n]
            others = [pair for pair in merge_pairs if k not in pair]
            pairs = others if others and i % 6 != 2 else merge_pairs
            pair = pairs[ranks[0] % len(pairs)]
            if pairs is merge_pairs:
                yield self._merge_and_split(
                    pair, pair[0], split_method(create_merged_splitter(*pair))
                )
            else:
                yield self._merge_and_split(pair, k, split_method(splitters[k]))

    def _exchange_clusters(self, splitters: list[StateSplitter]) -> ModelParameters:
        """Transfer clusters between two random states, or none, and reinitialize the components."""
        gamma, rng = self._gamma.copy(), self._rng
        i, j = rng.choice(len(gamma), 2, replace=False)
        for source_state, target_state in [(i, j), (j, i)][: rng.integers(3)]:
            cluster = self._gamma[source_state] * splitters[source_state].split_by_value().round()
            gamma[source_state] -= cluster
            gamma[target_state] += cluster
        return self._initializer.fit_from_posteriors(
            gamma.clip(1e-12), np.einsum("it,jt->ij", gamma[:, :-1], gamma[:, 1:]) + 1
        )

    @cached_property
    def _log_gamma(self) -> Floats:
        return np.asarray(np.log(self._gamma + 0.02 / len(self._gamma)))

    def _perturb_posteriors(self) -> ModelParameters:
        """Return a model fitted to tempered posteriors with multiplicative noise."""
        gamma, rng = self._gamma, self._rng
        size = int(np.clip(self._iterate.chain.durations.min(), 1, gamma.shape[1] / 50 + 1))
        noise = rng.standard_exponential((len(gamma), -(-gamma.shape[1] // size)))
        gamma = self._log_gamma * rng.uniform(0.3, 0.7)
        np.exp(gamma, out=gamma)
        gamma *= (noise * noise * noise).take(np.arange(gamma.shape[1]) // size, axis=1)
        gamma *= 1 / gamma.sum(axis=0)
        exit_counts = self._transition_counts.sum(axis=1) - self._transition_counts.diagonal() + 1
        counts = self._transition_counts + 0.3 * exit_counts[:, None] * rng.dirichlet(
            np.ones(len(gamma)), len(gamma)
        )
        return self._initializer.fit_from_posteriors(gamma, counts)

    def _find_merge_pairs(self) -> list[StatePair]:
        """Return the most similar pairs of states, sorted by the likelihood after merging them."""
        gamma, features, n = self._gamma, self._initializer.features, len(self._gamma)
        if n == 2:
            return [(0, 1)]
        sizes = gamma.sum(axis=1, keepdims=True) + 1e-12
        means = np.dot(gamma, features) / sizes
        variances = np.maximum(np.dot(gamma, features**2) / sizes - means**2, 0) + 1e-12
        i, j = np.triu_indices(n, 1)
        fraction = sizes[i] / (sizes[i] + sizes[j])
        pooled = fraction * variances[i] + (1 - fraction) * variances[j]
        pooled += fraction * (1 - fraction) * (means[i] - means[j]) ** 2
        losses = sizes[i] * np.log(pooled / variances[i]) + sizes[j] * np.log(pooled / variances[j])
        overlaps = np.dot(gamma, gamma.T)[i, j] / np.minimum(sizes[i], sizes[j])[:, 0]
        selected = np.union1d(
            losses.sum(axis=1).argsort()[:_N_MERGE_CANDIDATES],
            (-overlaps).argsort()[:_N_MERGE_CANDIDATES],
        )
        return sorted(
            zip(i[selected].tolist(), j[selected].tolist(), strict=True),
            key=self._compute_merge_loss,
        )

    def _compute_merge_loss(self, pair: StatePair) -> float:
        merged_model = self._merge_and_split(pair, pair[0], np.full(self._initializer.n_steps, 0.5))
        return -self._initializer.objective.compute_log_likelihood(*merged_model)

    def _merge_posteriors(self, merged: int, free_state: int) -> Floats:
        gamma = self._gamma.copy()
        gamma[merged] += gamma[free_state]
        gamma[free_state] = 0
        return gamma

    def _merge_and_split(self, pair: StatePair, k: int, assignments: Floats) -> ModelParameters:
        """Merge `pair` into its first state, and then split state `k`.

        Each step of `k` goes to the second state of `pair` with probability `assignments`.
        """
        merged, free_state = pair
        gamma, counts = self._merge_posteriors(*pair), self._transition_counts.copy()
        counts[merged] += counts[free_state]
        counts[:, merged] += counts[:, free_state]
        # Soft assignments overstate the switching rate of a split into long windows.
        n_switches, is_switch = None, assignments[1:] != assignments[:-1]
        if 0 < np.count_nonzero(is_switch) < 0.2 * len(is_switch):
            steps = is_switch.nonzero()[0] + 1
            jumps = abs(assignments[steps] - assignments[steps - 1])
            n_switches = np.einsum("t,t", jumps, gamma[k, steps]) / 4 + 0.1
        np.multiply(gamma[k], assignments, out=gamma[free_state])
        gamma[k] -= gamma[free_state]
        # Divide each transition count between the two halves in proportion to the posteriors.
        parents, pair_weights = np.arange(len(gamma)), np.ones(counts.shape)
        parents[free_state] = k
        for half in k, free_state:
            pair_weights[half] = np.einsum("t,jt->j", gamma[half, :-1], gamma[:, 1:]) + 1e-9
            pair_weights[:, half] = np.einsum("it,t->i", gamma[:, :-1], gamma[half, 1:]) + 1e-9
        has_same_parent = parents[:, None] == parents
        counts = counts[parents[:, None], parents] * pair_weights
        counts /= has_same_parent @ pair_weights @ has_same_parent
        if n_switches is not None:
            n_switches = min(n_switches, counts[k, free_state])
            for half, other in (k, free_state), (free_state, k):
                counts[half, half] += counts[half, other]
                counts[half, other] = n_switches
        counts += 0.01 * (counts.sum(axis=1) - counts.diagonal() + 1)[:, None] / len(counts)
        warm_start = self._iterate.emissions.reorder_states(parents)
        return self._initializer.fit_from_posteriors(gamma, counts, warm_start)
