"""Methods of splitting a state. Each returns every step's probability of the new state."""

from functools import cached_property

import numpy as np

from kakure.core.types import Floats
from kakure.fitting.search.initialization import Initializer

_ASSIGNMENT_SMOOTHING = 0.1
_WINDOW_GROWTH = 3  # The ratio of successive window sizes.
_N_POWER_ITERATIONS = 4


class StateSplitter:
    """Splits the state with the (steps,) posteriors `state_gamma`. `gamma` is (states, steps)."""

    def __init__(self, initializer: Initializer, gamma: Floats, state_gamma: Floats) -> None:
        self._initializer, self._gamma, self._rng = initializer, gamma, initializer.rng
        self._state_gamma = state_gamma

    @cached_property
    def _weights(self) -> Floats:
        return np.asarray((self._state_gamma + 1e-300) / (self._state_gamma.sum() + 1e-290))

    def _standardize_points(self, points: Floats, out: Floats | None = None) -> Floats:
        out = np.subtract(points, np.einsum("dt,t->d", points, self._weights)[:, None], out=out)
        out *= (np.einsum("dt,dt,t->d", out, out, self._weights)[:, None] + 1e-20) ** -0.5
        return np.asarray(out)

    def _compute_features(self, out: Floats | None = None) -> Floats:
        """Return the (dimensions, steps) features, standardized within this state.

        They are not cached, as that would keep a copy of the data for every state.
        """
        return self._standardize_points(self._initializer.transposed_features, out)

    def _split_at_mean(self, points: Floats) -> Floats:
        is_above = project_points(points, self._weights, self._rng) > 0
        return np.asarray(is_above * (1 - 2 * _ASSIGNMENT_SMOOTHING) + _ASSIGNMENT_SMOOTHING)

    def split_by_value(self) -> Floats:
        return self._split_at_mean(self._compute_features())

    def split_by_dispersion(self) -> Floats:
        return self._split_at_mean(_compute_norms(self._compute_features())[None])

    def split_by_time(self) -> Floats:
        return self._split_at_mean(self._initializer.relative_positions[None])

    def split_by_adjacent_states(self) -> Floats:
        """Split by the observation that the previous and next states predict."""
        adjacent_gamma = np.vstack([np.roll(self._gamma, shift, axis=1) for shift in (1, -1)])
        features = self._compute_features()
        features *= self._weights
        totals = np.einsum("kt,t->k", adjacent_gamma, self._weights) + 0.02
        coefficients = np.dot(features, adjacent_gamma.T) / totals
        return self._split_at_mean(np.dot(coefficients, adjacent_gamma, out=features))

    def split_by_outliers(self) -> Floats:
        """Split off the most distant steps, or a cluster around one of them."""
        features = self._compute_features()
        distances = _compute_norms(features) * self._state_gamma
        distances *= self._rng.uniform(0.8, 1, len(distances))
        if self._rng.random() < 0.4:
            return np.where(
                distances >= np.sort(distances)[-12:][0], 1 - _ASSIGNMENT_SMOOTHING, 1e-3
            )
        features -= features[:, [distances.argmax()]]
        squared_distances = np.einsum("dt,dt->t", features, features)
        threshold = self._rng.uniform(0.05, 0.4) * np.einsum(
            "t,t", squared_distances, self._weights
        )
        return np.where(squared_distances <= threshold, 1 - _ASSIGNMENT_SMOOTHING, 1e-4)

    @cached_property
    def _window_statistics(self) -> list[tuple[float, int, Floats]]:
        """(excess variance between windows, window size, window sums), by decreasing excess."""
        n_dimensions, n_steps = self._initializer.transposed_features.shape
        # The rows are the features, their norm, and the squared weight.
        table = np.empty((n_dimensions + 2, n_steps))
        self._standardize_points(
            _compute_norms(self._compute_features(table[:-2]))[None], table[-2:-1]
        )
        table[-1] = self._state_gamma
        table *= self._state_gamma
        step_squares, size = np.einsum("dt,dt->d", table[:-1], table[:-1]), 1
        statistics: list[tuple[float, int, Floats]] = []
        while table.shape[1] >= 4 * _WINDOW_GROWTH or not statistics:
            table, size = _sum_adjacent_columns(table), size * _WINDOW_GROWTH
            squares = np.einsum("dt,dt->d", table, table)
            excess = np.maximum(squares[:-1] - step_squares, 0)
            statistics.append((float(excess @ excess / (2 * squares[-1] + 1)), size, table))
        return sorted(statistics, key=lambda entry: -entry[0])

    @property
    def heterogeneity(self) -> float:
        """The evidence that this state's distribution differs between time windows."""
        return self._window_statistics[0][0]

    def split_by_window(self) -> Floats:
        """Split by window means and dispersions, preferring the most heterogeneous size."""
        rank = min(self._rng.geometric(0.6), len(self._window_statistics)) - 1
        _, size, table = self._window_statistics[rank]
        scores = table[:-1] / np.sqrt(table[-1] + 0.5)
        projections = project_points(
            scores, np.full(scores.shape[1], 1 / scores.shape[1]), self._rng
        )
        projections = projections * np.sign(projections[abs(projections).argmax()])
        is_rare = self._rng.random() < 0.35
        threshold = 0.6 * projections.max() if is_rare else 0.0
        assignments = np.where(
            projections > threshold,
            1 - _ASSIGNMENT_SMOOTHING / 3,
            1e-4 if is_rare else _ASSIGNMENT_SMOOTHING / 3,
        )
        return np.asarray(assignments.repeat(size)[: len(self._state_gamma)])


def project_points(points: Floats, weights: Floats, rng: np.random.Generator) -> Floats:
    """Project (dimensions, steps) `points` on a random direction, biased toward the principal axes.

    `weights` sum to 1, and the result has weighted mean 0 and an arbitrary scale. Power iteration
    never forms the covariance matrix, so its cost is linear in the dimensions.
    """
    if len(points) == 1:
        return np.asarray(points[0] - np.einsum("t,t", points[0], weights))
    direction = rng.standard_normal(len(points))
    for iteration in range(_N_POWER_ITERATIONS + 1):
        projections: Floats = np.einsum("d,dt->t", direction, points)
        projections -= np.einsum("t,t", projections, weights)
        if iteration < _N_POWER_ITERATIONS:
            projections *= weights
            direction = np.einsum("dt,t->d", points, projections)
            direction /= abs(direction).max() or 1
    return projections


def _compute_norms(points: Floats) -> Floats:
    return np.asarray(np.sqrt(np.einsum("dt,dt->t", points, points)))


def _sum_adjacent_columns(table: Floats) -> Floats:
    """Sum each `_WINDOW_GROWTH` columns. `np.add.reduceat` is slower, and holds the GIL."""
    sums = table[:, ::_WINDOW_GROWTH].copy()
    for offset in range(1, _WINDOW_GROWTH):
        columns = table[:, offset::_WINDOW_GROWTH]
        sums[:, : columns.shape[1]] += columns
    return sums
