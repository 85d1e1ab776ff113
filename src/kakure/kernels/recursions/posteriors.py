"""Elementwise operations on a block of posteriors (rows, states, lanes)."""

import math

from kakure.core.types import Floats, Integers
from kakure.kernels.compiler import kernel
from kakure.kernels.simd.blocks import compute_step_indices, read_block
from kakure.kernels.simd.elementary import log
from kakure.kernels.simd.vector import reduce_sum, to_vector, view_vectors, where


@kernel
def exponentiate_block(logs: Floats, out: Floats) -> None:
    """Unlike the vectorized `exp`, this underflows to 0."""
    for i in range(logs.size):
        out.flat[i] = math.exp(logs.flat[i])


@kernel
def sum_expanded_states(gamma: Floats, n_expanded_states: int, out: Floats) -> None:
    """Set out[k] to the sum of gamma[j] over the expanded states j that are model state k."""
    for t in range(len(out)):
        for k in range(out.shape[1]):
            total = to_vector(0.0)
            for j in range(k, n_expanded_states, out.shape[1]):
                total += view_vectors(gamma)[t, j]
            view_vectors(out)[t, k] = total


@kernel
def apply_step_weights(weights: Floats, is_log_space: bool, array: Floats) -> None:
    """Multiply every column of `array` by `weights` (rows, 1, lanes)."""
    for t in range(len(array)):
        weight = view_vectors(weights)[t, 0]
        weight = log(weight) if is_log_space else weight
        for k in range(array.shape[1]):
            value = view_vectors(array)[t, k]
            view_vectors(array)[t, k] = value + weight if is_log_space else value * weight


@kernel
def encode_path_one_hot(path: Floats, cursor: Integers, gamma: Floats) -> None:
    """Set `gamma` to the one-hot encoding of a block's `path`, and to 0 at padding steps."""
    block = read_block(cursor)
    for t in range(len(gamma)):
        state = where(compute_step_indices(block, t) < block.stop, view_vectors(path)[t, 0], -1.0)
        for k in range(gamma.shape[1]):
            view_vectors(gamma)[t, k] = where(state == k, 1.0, 0.0)


@kernel
def sum_expected_densities(densities: Floats, gamma: Floats, out: Floats) -> None:
    """Add the sum of gamma * densities to out[0], with 0 * -inf defined as 0."""
    total = to_vector(0.0)
    for t in range(len(densities)):
        for k in range(densities.shape[1]):
            weight = view_vectors(gamma)[t, k]
            total += where(weight > 0.0, weight * view_vectors(densities)[t, k], 0.0)
    out[0] += reduce_sum(total)
