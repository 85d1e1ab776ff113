"""Kernels that sample, count and score a single state path.

Matrices are in CSR form: row i is entries row_offsets[i] to row_offsets[i + 1] of a flat array. The
last row of a transition graph belongs to the boundary state, a virtual state that precedes and
follows every sequence.
"""

from kakure.core.types import Floats, Integers
from kakure.kernels.compiler import inline_kernel, kernel


@kernel
def _accumulate_rows(row_offsets: Integers, values: Floats) -> None:
    for i in range(len(row_offsets) - 1):
        for entry in range(row_offsets[i] + 1, row_offsets[i + 1]):
            values[entry] += values[entry - 1]


def compute_row_cumsums(row_offsets: Integers, probabilities: Floats) -> Floats:
    """Return the cumulative sums of `probabilities` within each row, as a flat array."""
    cumulative_sums = probabilities.flatten()
    _accumulate_rows(row_offsets, cumulative_sums)
    return cumulative_sums


@inline_kernel
def _search_sorted(sorted_values: Floats | Integers, low: int, high: int, threshold: float) -> int:
    """Return the first index in [low, high) whose value exceeds `threshold`, or `high`."""
    while low < high:
        middle = (low + high) // 2
        if sorted_values[middle] > threshold:
            high = middle
        else:
            low = middle + 1
    return low


@inline_kernel
def _sample_entry(row_offsets: Integers, cumulative_sums: Floats, row: int, uniform: float) -> int:
    last_entry = row_offsets[row + 1] - 1
    return _search_sorted(
        cumulative_sums, row_offsets[row], last_entry, uniform * cumulative_sums[last_entry]
    )


@kernel
def sample_columns(
    row_offsets: Integers,
    cumulative_sums: Floats,
    row_indices: Integers,
    uniforms: Floats,
    out: Integers,
) -> None:
    """Sample a column of each row in `row_indices` into `out`, by inverse transform."""
    for t in range(len(row_indices)):
        out[t] = (
            _sample_entry(row_offsets, cumulative_sums, row_indices[t], uniforms[t])
            - row_offsets[row_indices[t]]
        )


@kernel
def sample_path(
    row_offsets: Integers,
    targets: Integers,
    cumulative_sums: Floats,
    uniforms: Floats,
    path: Integers,
) -> int:
    """Sample `path` until it is full or reaches the boundary state, and return its length."""
    state = boundary_state = len(row_offsets) - 2
    for t in range(len(path)):
        state = path[t] = targets[_sample_entry(row_offsets, cumulative_sums, state, uniforms[t])]
        if state == boundary_state:
            return t
    return len(path)


@kernel
def count_path_edges(
    row_offsets: Integers, targets: Integers, path: Integers, offsets: Integers, weights: Floats,
    counts: Floats,
) -> None:  # fmt: skip
    """Add each sequence's weight to the `counts` of the edges along its path.

    A transition that is not in the graph is added to the last entry of `counts`.
    """
    boundary_state = len(row_offsets) - 2
    for sequence in range(len(offsets) - 1):
        state, stop = boundary_state, offsets[sequence + 1]
        for t in range(offsets[sequence], stop + 1):
            target = path[t] if t < stop else boundary_state
            edge, last_entry = row_offsets[state] + target, row_offsets[state + 1] - 1
            if last_entry - row_offsets[state] < boundary_state:  # The row is sparse.
                edge = _search_sorted(targets, row_offsets[state], last_entry, target - 1)
            counts[edge if targets[edge] == target else len(counts) - 1] += weights[sequence]
            state = target


@kernel
def accumulate_lengths(lengths: Integers, n_steps: int, offsets: Integers) -> bool:
    """Fill `offsets`, and return whether the `lengths` are positive and add up to `n_steps`."""
    total, is_valid = 0, True
    for i in range(len(lengths)):
        offsets[i], total = total, total + lengths[i]
        is_valid &= 0 < lengths[i] <= n_steps
    offsets[len(lengths)] = total
    return is_valid and total == n_steps
