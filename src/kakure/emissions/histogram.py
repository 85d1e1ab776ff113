"""Weighted histograms of counts, for families with no fixed-size sufficient statistics."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kakure.core.types import Floats
from kakure.kernels.emissions import histograms, statistics
from kakure.kernels.emissions.histograms import MAX_INTERPOLATED_COUNT, MIN_INTERPOLATED_COUNT
from kakure.parameters.statistics import Statistics, WeightedSample


@dataclass
class WeightedHistogram(Statistics):
    """The weight of each count in each state: exact if small or huge, and interpolated between."""

    table: Floats  # (counts, features, states)
    node_weights: Floats  # (bins, features, states, nodes)
    large_batches: tuple[list[WeightedSample], ...]  # For each feature.

    @classmethod
    def from_block(cls, x: Floats, gamma: Floats, n_states: int) -> Self:
        """Return the histogram of block `x` with weights `gamma`."""
        max_count, n_features = statistics.compute_block_maximum(x), x.shape[1]
        table_size = int(min(max_count + 1, MIN_INTERPOLATED_COUNT)) + 1
        n_bins = histograms.count_bins(max_count) if max_count >= MIN_INTERPOLATED_COUNT else 0
        node_weights = np.zeros((n_bins, n_features, n_states, histograms.NODES_PER_BIN))
        if n_bins:
            histograms.accumulate_node_weights(x, gamma, node_weights)
        has_small_counts = not n_bins or (x < MIN_INTERPOLATED_COUNT).any()
        table = np.zeros((table_size * has_small_counts, n_features, n_states))
        if has_small_counts:
            statistics.accumulate_histogram(x, gamma, table)
        histogram = cls(table[:-1], node_weights[:-1], tuple([] for _ in range(n_features)))
        if max_count >= MAX_INTERPOLATED_COUNT:
            for feature, batches in enumerate(histogram.large_batches):
                rows, lanes = (x[:, feature] >= MAX_INTERPOLATED_COUNT).nonzero()
                batches.append(
                    WeightedSample(x[rows, feature, lanes], gamma[rows, :n_states, lanes])
                )
        return histogram

    @property
    def is_sufficient(self) -> bool:
        return False

    def __iadd__(self, other: Self) -> Self:
        self.table = _add_padded(self.table, other.table)
        self.node_weights = _add_padded(self.node_weights, other.node_weights)
        for batches, other_batches in zip(self.large_batches, other.large_batches, strict=True):
            batches += other_batches
        return self

    def get_feature_histogram(self, feature: int) -> tuple[Floats, Floats]:
        """Return counts and (states, counts) weights, over which sums equal those over `feature`.

        Interpolation nodes are not integers, and their weights may be negative.
        """
        small_counts = np.flatnonzero(self.table[:, feature].any(axis=1))
        counts, weights = small_counts.astype(np.float64), self.table[small_counts, feature].T
        if len(bins := np.flatnonzero(self.node_weights[:, feature].any(axis=(1, 2)))):
            counts = np.append(counts, histograms.NODE_COUNTS[bins])
            weights = np.hstack([weights, *self.node_weights[bins, feature]])
        if self.large_batches[feature]:
            sample = WeightedSample.concatenate(self.large_batches[feature])
            large_counts, indices = np.unique(sample.values, return_inverse=True)
            sums = [np.bincount(indices, gamma, len(large_counts)) for gamma in sample.weights.T]
            counts, weights = np.r_[counts, large_counts], np.hstack([weights, np.array(sums)])
        return counts, np.ascontiguousarray(weights)


def _add_padded(total: Floats, addend: Floats) -> Floats:
    """Add `addend` to the first rows of `total`, in place unless `total` has too few."""
    if (n_new_rows := len(addend) - len(total)) > 0:
        total = np.concatenate([total, np.zeros((n_new_rows, *total.shape[1:]))])
    total[: len(addend)] += addend
    return total
