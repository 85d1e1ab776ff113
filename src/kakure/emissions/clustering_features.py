"""Standardization and clustering of the feature vectors from which fits are initialized."""

import numpy as np

from kakure.core.types import Floats, Integers
from kakure.kernels.optimization.kmeans import run_k_means

MAX_CLUSTERING_SAMPLE_SIZE = 1500


def cluster_points(points: Floats, n_clusters: int, rng: np.random.Generator) -> Integers:
    """Return each point's k-means cluster. With many points, centroids are fitted to a sample."""
    sample = points
    if len(points) > MAX_CLUSTERING_SAMPLE_SIZE:
        sample = points[rng.integers(len(points), size=MAX_CLUSTERING_SAMPLE_SIZE)]
    return run_k_means(sample, points, n_clusters, rng)


def standardize_columns(points: Floats) -> Floats:
    """Return `points` with mean 0 and variance 1 in each column, and 0 for missing values."""
    columns = np.array(points.T, np.float64, order="C")
    for column in columns:
        is_missing = ~np.isfinite(column)
        column -= column[is_missing.argmin()] if not is_missing.all() else 0
        column[is_missing] = 0
        column -= column.sum() / max(len(column) - is_missing.sum(), 1)
        column[is_missing] = 0
        column /= abs(column).max() or 1
        column /= np.sqrt(np.mean(column**2)) or 1
    return np.ascontiguousarray(columns.T)
