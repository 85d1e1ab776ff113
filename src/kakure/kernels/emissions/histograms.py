"""A histogram of large counts on a fixed grid, from which smooth functions have exact sums.

The logarithms of the counts are divided into bins, and each count's weight is distributed over the
Chebyshev nodes of its bin by Lagrange interpolation. A weighted sum over the nodes then equals the
sum over the counts to rounding error, for a function such as digamma(count + size).
"""

import math

import numpy as np

from kakure.core.types import Floats
from kakure.kernels.compiler import kernel
from kakure.kernels.simd.elementary import log
from kakure.kernels.simd.transpose import TRANSPOSE_SIZE, add_rows
from kakure.kernels.simd.vector import (
    LANE_COUNT,
    any_lane,
    maximum,
    take,
    to_vector,
    view_vectors,
    where,
)

MIN_INTERPOLATED_COUNT = 1024
# Above this limit, a bin is so much wider than a Poisson distribution that digits would be lost.
MAX_INTERPOLATED_COUNT = 2**32
NODES_PER_BIN = 8  # A multiple of TRANSPOSE_SIZE.
_BIN_WIDTH = 0.125  # In log(count).
_NODES = -0.5 * np.cos(np.pi * (np.arange(NODES_PER_BIN) + 0.5) / NODES_PER_BIN)
_NODE_SCALES = 1 / (_NODES[:, None] - _NODES + np.eye(NODES_PER_BIN)).prod(axis=1)


def count_bins(max_count: float) -> int:
    """Return the number of bins for counts up to `max_count`, including the overflow bin."""
    ratio = min(max_count, MAX_INTERPOLATED_COUNT) / MIN_INTERPOLATED_COUNT
    return int(math.log(ratio) / _BIN_WIDTH + 1e-9) + 2


_BIN_CENTERS = np.arange(count_bins(MAX_INTERPOLATED_COUNT)) + 0.5
NODE_COUNTS = MIN_INTERPOLATED_COUNT * np.exp(_BIN_WIDTH * (_BIN_CENTERS[:, None] + _NODES))
"""The (bins, nodes) count at each node."""


def accumulate_node_weights(x: Floats, gamma: Floats, out: Floats) -> None:
    """Add block `x` with weights `gamma` to `out` (bins, features, states, nodes).

    The last bin takes NaN and the counts that are not interpolated.
    """
    _accumulate_node_weights(x, gamma, np.empty((1, out[0, 0].size, LANE_COUNT)), out)


@kernel
def _accumulate_node_weights(x: Floats, gamma: Floats, scratch: Floats, out: Floats) -> None:
    overflow_bin, n_columns = len(out) - 1, scratch.shape[1]
    for d in range(x.shape[1]):
        for t in range(len(x)):
            count = view_vectors(x)[t, d]
            is_in_range = (count >= MIN_INTERPOLATED_COUNT) & (count < MAX_INTERPOLATED_COUNT)
            if not any_lane(is_in_range):
                continue
            position = log(where(is_in_range, count * (1 / MIN_INTERPOLATED_COUNT), 1.0))
            position = position * (1 / _BIN_WIDTH)
            center = take(_BIN_CENTERS, maximum(position - 0.5, 0.0))  # The index is rounded.
            offset = position - center
            # A Lagrange basis polynomial is the product of the factors before and after its node.
            prefix = suffix = to_vector(1.0)
            for j in range(NODES_PER_BIN):
                view_vectors(scratch)[0, j] = prefix * _NODE_SCALES[j]
                prefix = prefix * (offset - _NODES[j])
            for j in range(NODES_PER_BIN - 1, -1, -1):
                basis = view_vectors(scratch)[0, j] * suffix
                suffix = suffix * (offset - _NODES[j])
                for k in range(out.shape[2]):
                    weight = view_vectors(gamma)[t, k]
                    view_vectors(scratch)[0, k * NODES_PER_BIN + j] = basis * weight
            bin_index = where(is_in_range, center - 0.5, overflow_bin)
            flat_index = (bin_index * x.shape[1] + d) * n_columns
            for column in range(0, n_columns, TRANSPOSE_SIZE):
                add_rows(view_vectors(scratch), 0, column, TRANSPOSE_SIZE, out, flat_index)
