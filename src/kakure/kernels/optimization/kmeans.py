"""k-means clustering, used to initialize emission parameters."""

import numpy as np

from kakure.core.types import Floats, Integers
from kakure.kernels.compiler import inline_kernel, kernel

_N_ITERATIONS = 5


def run_k_means(
    sample: Floats, points: Floats, n_clusters: int, rng: np.random.Generator
) -> Integers:
    """Return the cluster label of each row of `points`. The centers are fitted to `sample`."""
    centers, labels = np.empty((n_clusters, points.shape[1])), np.empty(len(points), np.int64)
    scratch = np.empty(len(sample)), np.empty((n_clusters, points.shape[1] + 1))
    _run_lloyd_iterations(sample, points, rng.random((n_clusters, 3)), centers, *scratch, labels)
    return labels


@inline_kernel
def _compute_squared_distance(points: Floats, t: int, centers: Floats, k: int) -> float:
    total = 0.0
    for d in range(points.shape[1]):
        total += (points[t, d] - centers[k, d]) * (points[t, d] - centers[k, d])
    return total


@inline_kernel
def _initialize_centers(
    sample: Floats, uniforms: Floats, centers: Floats, min_distances: Floats
) -> None:
    """Choose centers by greedy k-means++, with one candidate per column of `uniforms`."""
    for t in range(len(sample)):
        min_distances[t] = 1e30
    inertia = 1e30 * len(sample)
    for k in range(len(centers)):
        best_index, best_inertia = 0, np.inf
        for attempt in range(uniforms.shape[1] if k else 1):
            candidate, remaining_mass = 0, uniforms[k, attempt] * inertia - min_distances[0]
            while remaining_mass > 0 and candidate < len(sample) - 1:
                candidate += 1
                remaining_mass -= min_distances[candidate]
            candidate_inertia = 0.0
            for t in range(len(sample)):
                candidate_inertia += min(
                    min_distances[t], _compute_squared_distance(sample, t, sample, candidate)
                )
            if candidate_inertia < best_inertia:
                best_index, best_inertia = candidate, candidate_inertia
        for d in range(sample.shape[1]):
            centers[k, d] = sample[best_index, d]
        for t in range(len(sample)):
            min_distances[t] = min(
                min_distances[t], _compute_squared_distance(sample, t, centers, k)
            )
        inertia = best_inertia


@kernel
def _run_lloyd_iterations(
    sample: Floats, points: Floats, uniforms: Floats, centers: Floats, min_distances: Floats,
    sums: Floats, labels: Integers,
) -> None:  # fmt: skip
    """Fit `centers` to `sample`, then label `points` in a final iteration."""
    _initialize_centers(sample, uniforms, centers, min_distances)
    n_clusters, n_features = centers.shape
    for iteration in range(_N_ITERATIONS + 1):
        data = sample if iteration < _N_ITERATIONS else points
        for k in range(n_clusters):
            for d in range(n_features + 1):
                sums[k, d] = 0.0
        for t in range(len(data)):
            nearest, min_distance = 0, np.inf
            for k in range(n_clusters):
                distance = _compute_squared_distance(data, t, centers, k)
                nearest = k if distance < min_distance else nearest
                min_distance = min(distance, min_distance)
            labels[t] = nearest
            sums[nearest, n_features] += 1
            for d in range(n_features):
                sums[nearest, d] += data[t, d]
        for k in range(n_clusters):
            for d in range(n_features if sums[k, n_features] else 0):
                centers[k, d] = sums[k, d] / sums[k, n_features]
