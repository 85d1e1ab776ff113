"""Initial models for the multi-start search.

Each initializer assigns the steps to states and fits a model to that assignment, so an emission
family needs no code here. Posteriors are (states, steps), so that NumPy's inner loops are long.
Sums over steps use `einsum`: `@` holds the GIL if its result is small, and starts BLAS threads.
"""

import copy
from collections.abc import Iterator
from functools import cached_property
from itertools import count

import numpy as np
from numpy.typing import NDArray

from kakure.core.types import Floats, Integers
from kakure.emissions import Emissions
from kakure.emissions.batch import ObservationBatch
from kakure.emissions.clustering_features import (
    MAX_CLUSTERING_SAMPLE_SIZE,
    cluster_points,
    standardize_columns,
)
from kakure.fitting.iterates import ModelParameters
from kakure.fitting.objective import Objective
from kakure.fitting.optimizers.coordinates import replace_free_parameters
from kakure.transitions import Chain

_LABEL_SMOOTHING = 0.02  # The posterior mass that is distributed evenly over the states.


class Initializer:
    """Generates approximate fits that keep the zeros and fixed values of a template."""

    def __init__(
        self, objective: Objective, template: ModelParameters, rng: np.random.Generator
    ) -> None:
        self.objective, self.rng, (self._chain, self._emissions) = objective, rng, template
        self.n_states, self.n_steps = self._chain.n_states, objective.data.n_steps
        self._is_symmetric = objective.is_symmetric(self._chain)
        component_counts = [
            v.shape[1] for n, v in self._emissions.parameters.items() if n.endswith("weights")
        ]
        self.n_components = max(component_counts, default=1)
        self._data = objective.local_data
        self._batch = ObservationBatch(self._data, objective.emission_constraints)
        self.features = standardize_columns(
            self._emissions.compute_clustering_features(self._data.values, rng)
        )
        """(steps, dimensions) clustering features, each with mean 0 and variance 1."""

    def with_generator(self, rng: np.random.Generator) -> Initializer:
        """Return a copy that draws from `rng`."""
        result = copy.copy(self)
        result.rng = rng
        return result

    @cached_property
    def relative_positions(self) -> Floats:
        """The position of each step in its sequence, from 0 to 1."""
        data = self._data
        positions = np.arange(self.n_steps) - data.offsets[:-1].repeat(data.lengths)
        return np.asarray((positions + 0.5) / data.lengths.repeat(data.lengths))

    @cached_property
    def transposed_features(self) -> Floats:
        """`features` as a contiguous (dimensions, steps) array."""
        return np.ascontiguousarray(self.features.T)

    @cached_property
    def _cumulative_sums(self) -> Floats:
        """The (2 * dimensions, steps + 1) prefix sums of the features, then of their deviations.

        A deviation is a standardized log squared distance from the median, as variances may differ
        by a factor of 1e6.
        """
        features, stride = self.transposed_features, 1 + self.n_steps // 500
        sums = np.zeros((2 * len(features), self.n_steps + 1))
        sums[: len(features), 1:], deviations = features, sums[len(features) :, 1:]
        np.subtract(features, np.median(features[:, ::stride], axis=1)[:, None], out=deviations)
        np.square(deviations, out=deviations)
        sample = np.sort(deviations[:, ::stride])
        low_quantiles = sample[:, sample.shape[1] // 30, None]
        deviations += np.where(low_quantiles > 0, low_quantiles, 0.1)
        np.log(deviations, out=deviations)
        deviations -= deviations.mean(axis=1, keepdims=True)
        variances = np.einsum("dt,dt->d", deviations, deviations) / self.n_steps
        deviations *= (variances + 1e-20)[:, None] ** -0.5
        # A flat sum releases the GIL. It only adds a constant to each row, whose mean is 0.
        return sums.cumsum(out=sums.ravel()).reshape(sums.shape)

    def __iter__(self) -> Iterator[ModelParameters]:
        """Yield initial models indefinitely. The first few use different methods."""
        n, rng, data = self.n_states, self.rng, self._data
        max_window_size = max(3.0, min(data.lengths.max() / 2, self.n_steps / (6 * n), 2000))
        is_reducible = not self._chain.graph.is_connected
        if data.state_mask is not None:
            yield self._fit_from_state_mask()
        for round_index in count():
            scales = max_window_size ** (
                (np.arange(3) + (rng.random(3) if round_index else 0.9)) / 3
            )
            short, medium, long = np.maximum(scales, 2).astype(int).tolist()
            if is_reducible:
                for thresholds in (
                    np.sort(rng.random((3, n - 1))) if round_index else [np.arange(1, n) / n]
                ):
                    yield self._fit_from_labels(
                        np.searchsorted(thresholds, self.relative_positions)
                    )
            for _ in range(3 * (self.n_components > 1)):
                yield self._fit_from_labels(self._cluster_by_transitions(self.n_components))
            yield self._fit_from_labels(self._cluster_windows(self.features))
            yield self._fit_from_labels(
                self._cluster_windows(self._summarize_windows(short), short), 1 - 0.5 / short
            )
            yield self._fit_from_labels(
                self._cluster_windows(self._summarize_windows(long), long), 1 - 0.5 / long
            )
            if round_index:
                yield self._fit_from_labels(
                    self._partition_by_quantiles(self.features, rng.dirichlet(np.full(n, 2.0))), 0.8
                )
            else:
                yield self._fit_from_labels(
                    self._partition_by_quantiles(self.features[:, :1], np.full(n, 1 / n)), 0.0
                )
            for _ in range(3 if round_index else 1):
                yield self._fit_from_random_posteriors()
            yield self._fit_from_labels(
                self._partition_by_quantiles(
                    self._summarize_windows(medium, True), np.full(n, 1 / n), medium
                ),
                1 - 0.5 / medium,
            )

    def _summarize_windows(self, size: int, only_deviations: bool = False) -> Floats:
        """Return the mean features and log deviations of each window of `size` steps."""
        bounds = np.append(np.arange(0, max(self.n_steps - size // 2, 1), size), self.n_steps)
        sums = self._cumulative_sums[only_deviations * self.features.shape[1] :]
        return np.ascontiguousarray((np.diff(sums.take(bounds, axis=1)) / np.diff(bounds)).T)

    def _expand_labels(self, labels: Integers, size: int) -> Integers:
        """Expand one label per window of `size` steps to one label per step."""
        if size == 1:
            return labels
        # The last window also has the remaining steps.
        return np.append(labels, labels[-1]).repeat(size)[: self.n_steps]

    def _cluster_by_transitions(self, group_size: int) -> Integers:
        """Cluster finely, then group the clusters to maximize mutual information between steps."""
        n, m = self.n_states, self.n_states * group_size
        clusters = cluster_points(self.features, m, self.rng)
        transition_counts = (
            np.bincount(clusters[:-1] * m + clusters[1:], minlength=m * m).reshape(m, m) + 1e-9
        )

        def compute_mutual_information(groups: Integers) -> float:
            membership = np.eye(n)[groups]
            joint = membership.T @ transition_counts @ membership
            return float((joint * np.log(joint / np.outer(joint.sum(1), joint.sum(0)))).sum())

        groups = self.rng.permutation(m) % n
        best = compute_mutual_information(groups)
        for pair in self.rng.integers(m, size=(min(3 * m * m, 400), 2)):
            swapped = groups.copy()
            swapped[pair] = groups[pair[::-1]]
            if (swapped != groups).any() and (score := compute_mutual_information(swapped)) > best:
                groups, best = swapped, score
        return np.asarray(groups[clusters])

    def _cluster_windows(self, points: Floats, size: int = 1) -> Integers:
        return self._expand_labels(cluster_points(points, self.n_states, self.rng), size)

    def _partition_by_quantiles(self, points: Floats, fractions: Floats, size: int = 1) -> Integers:
        """Partition a random projection of `points` into bins that hold these `fractions`."""
        projections = np.einsum("td,d->t", points, self.rng.standard_normal(points.shape[1]))
        projections += 1e-6 * self.rng.random(len(projections))  # Jitter breaks ties.
        sample = np.sort(projections[:: 1 + len(projections) // MAX_CLUSTERING_SAMPLE_SIZE])
        thresholds = sample[
            (fractions.cumsum()[:-1] * len(sample)).astype(int).clip(0, len(sample) - 1)
        ]
        return self._expand_labels((projections > thresholds[:, None]).sum(axis=0), size)

    def _fit_from_labels(
        self, labels: Integers, self_transition: float | None = None
    ) -> ModelParameters:
        """Fit to labels. `self_transition`, if given, replaces their self-transition frequency."""
        n = self.n_states
        pairs = labels[:-1] * n + labels[1:]
        transition_counts: Floats = (
            np.bincount(pairs, minlength=n * n).reshape(n, n).astype(np.float64) + 1
        )
        if self_transition is not None:
            np.fill_diagonal(transition_counts, 0)
            transition_counts = _smooth_rows(transition_counts, 0.5) * (1 - np.eye(n))
            transition_counts = (
                (1 - self_transition) * _smooth_rows(transition_counts, 0)
                + self_transition * np.eye(n)
                + (1 - self_transition) * 0.1 / n
            )
        gamma = np.multiply(labels == np.arange(n)[:, None], 1 - _LABEL_SMOOTHING)
        gamma += _LABEL_SMOOTHING / n
        return self.fit_from_posteriors(gamma, transition_counts)

    def _fit_from_random_posteriors(self) -> ModelParameters:
        """Return a model with overlapping states, from a softmax of random projections."""
        n, rng = self.n_states, self.rng
        directions = (
            rng.standard_normal((self.features.shape[1], n)) / self.features.shape[1] ** 0.5
        )
        gamma = np.einsum("dk,dt->kt", 1.5 * directions, self.transposed_features, order="C")
        np.exp(gamma.clip(-5, 5, out=gamma), out=gamma)
        gamma *= 1 / gamma.sum(axis=0)
        return self.fit_from_posteriors(gamma, rng.dirichlet(np.full(n, 0.5), n) + 0.02 / n)

    def _fit_from_state_mask(self) -> ModelParameters:
        n = self.n_states
        gamma = self._apply_state_mask(np.full((n, self.n_steps), 1 / n))
        weighted_gamma = gamma * (gamma.max(axis=0) ** 4 * (1 - 1e-3) + 1e-3 * _LABEL_SMOOTHING)
        transition_counts = np.einsum("it,jt->ij", gamma[:, :-1], gamma[:, 1:]) + 1 / n
        return self._build_chain(transition_counts), _clip_to_interior(
            self.objective, self._initialize_emissions(weighted_gamma)
        )

    def _apply_state_mask(self, gamma: Floats) -> Floats:
        """Zero the posteriors of states that the labels exclude, and renormalize."""
        if (state_mask := self._data.state_mask) is None:
            return gamma
        masked = (gamma + 1e-9) * np.exp(state_mask.log_table.T).take(
            state_mask.set_indices[:, 0], axis=1
        )
        return np.asarray(masked / (masked.sum(axis=0) + 1e-300))

    def fit_from_posteriors(
        self, gamma: Floats, transition_counts: Floats, warm_start: Emissions | None = None
    ) -> ModelParameters:
        """Fit to (states, steps) posteriors and (states, states) transition counts.

        `warm_start`, if given, is the initial value of the emissions.
        """
        order = self._assign_clusters(gamma, transition_counts)
        if order is not None:
            gamma, transition_counts, warm_start = (
                gamma[order],
                transition_counts[np.ix_(order, order)],
                None,
            )
        gamma = self._apply_state_mask(gamma)
        if warm_start is None:
            emissions = self._initialize_emissions(gamma)
        else:
            emissions = self._batch.update_emissions(warm_start, gamma)
        return self._build_chain(transition_counts), _clip_to_interior(self.objective, emissions)

    def _initialize_emissions(self, gamma: Floats) -> Emissions:
        if not self.objective.learns_emissions:
            return self._emissions
        return self._batch.initialize_emissions(self._emissions, gamma, self.rng)

    def _assign_clusters(self, gamma: Floats, transition_counts: Floats) -> NDArray[np.intp] | None:
        """Return the cluster to assign to each state, or None if the states are exchangeable."""
        if self._is_symmetric:
            return None
        n, graph, rng = self.n_states, self._chain.graph, self.rng
        sizes = gamma.sum(axis=1)
        keys = [self.features[:, 0], self.relative_positions]
        orders: list[NDArray[np.intp]] = [
            (np.einsum("t,kt->k", key, gamma) / sizes).argsort() for key in keys
        ]
        if graph.n_transitions == n * n:
            return orders[0] if rng.random() < 0.4 else rng.permutation(n)
        if not graph.is_connected:
            return orders[1] if rng.random() < 0.8 else rng.permutation(n)
        # The Fiedler vector orders clusters by their transitions.
        adjacency = transition_counts + transition_counts.T
        orders.append(np.linalg.eigh(np.diag(adjacency.sum(axis=1)) - adjacency)[1][:, 1].argsort())
        orders += [rng.permutation(n) for _ in range(20)]
        sources, targets = graph.transition_pairs
        return max(
            orders, key=lambda order: transition_counts[order[sources], order[targets]].sum()
        )

    def _build_chain(self, transition_counts: Floats) -> Chain:
        chain, data = self._chain, self._data
        table = np.ones((self.n_states + 1,) * 2)
        table[:-1, :-1], table[:-1, -1] = (
            _smooth_rows(transition_counts, 1e-5),
            data.n_sequences / self.n_steps,
        )
        weights = table[chain.graph.sources, chain.graph.targets]
        return self.objective.transition_constraints.normalize_weights(chain, weights)


def _clip_to_interior(objective: Objective, emissions: Emissions) -> Emissions:
    """Move the emissions off their boundaries, which EM cannot leave."""
    if not objective.learns_emissions:
        return emissions
    old = emissions.parameters
    clipped = {
        name: emissions.domains[name].clip_to_interior(values) for name, values in old.items()
    }
    return replace_free_parameters(
        emissions, {n: v for n, v in clipped.items() if v is not old[n]}, objective
    )


def smooth_parameters(objective: Objective, parameters: ModelParameters) -> ModelParameters:
    """Return the parameters with some probability on every free start state and transition."""
    chain, emissions = parameters
    graph, weights = chain.graph, chain.probabilities.copy()
    exit_probabilities = np.append(1 - weights[graph.self_transition_edges], 1.0).clip(
        1 / objective.data.n_steps
    )
    weights += 0.02 / chain.n_states * exit_probabilities[graph.sources]
    weights[graph.start_edges] += 1 / objective.data.n_sequences
    return objective.transition_constraints.normalize_weights(chain, weights), _clip_to_interior(
        objective, emissions
    )


def _smooth_rows(weights: Floats, smoothing: float) -> Floats:
    """Normalize the rows, and mix each with a uniform distribution of weight `smoothing`."""
    fractions = weights / (np.einsum("ij->i", weights)[:, None] + 1e-300)
    return np.asarray(
        (1 - smoothing) * fractions + smoothing / weights.shape[1] if smoothing else fractions
    )
