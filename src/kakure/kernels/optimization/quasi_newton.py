"""The L-BFGS two-loop recursion, with the EM step in place of the gradient."""

import math

from kakure.core.types import Floats
from kakure.kernels.compiler import gil_kernel, internal_kernel

_MAX_INITIAL_SCALE = 30.0
_SADDLE_EXTRAPOLATION = 2.5


@internal_kernel
def _compute_dot(a: Floats, i: int, b: Floats, j: int, weights: Floats) -> float:
    """Return the weighted inner product of row i of the flattened `a` and row j of `b`."""
    total, size = 0.0, len(weights)
    for k in range(size):
        total += a.flat[i * size + k] * b.flat[j * size + k] * weights[k]
    return total


@gil_kernel
def compute_lbfgs_direction(
    vectors: Floats, weights: Floats, previous: Floats, pairs: Floats, n_calls: int, scratch: Floats
) -> float:
    """Replace the EM update vectors[1] of vectors[0] with a quasi-Newton step, in place.

    Each call after the first adds a secant pair to the ring buffers `pairs` (2, history, size):
    the parameter change since `previous`, and the resulting decrease of the EM step. `weights`
    defines the inner product. Return the ratio of the new to the old step norm.
    """
    _, history_size, size = pairs.shape
    newest = n_calls - 1 + history_size
    for k in range(size):
        vectors[1, k] -= vectors[0, k]
        pairs[0, newest % history_size, k] = vectors[0, k] - previous[0, k]
        pairs[1, newest % history_size, k] = previous[1, k] - vectors[1, k]
        previous[0, k], previous[1, k] = vectors[0, k], vectors[1, k]
    scale, n_stored = 0.0, n_calls if n_calls < history_size else history_size
    initial_squared_norm = _compute_dot(vectors, 1, vectors, 1, weights)
    for offset in range(n_stored):
        i = (newest - offset) % history_size
        j = i + history_size
        curvature = scratch[0, offset] = _compute_dot(pairs, i, pairs, j, weights)
        if curvature > 0:
            factor = scratch[1, offset] = _compute_dot(pairs, i, vectors, 1, weights) / curvature
            for k in range(size):
                vectors[1, k] -= factor * pairs[1, i, k]
            scale = scale or curvature / _compute_dot(pairs, j, pairs, j, weights)
    scale = 1.0 if not scale > 1.0 else scale if scale < _MAX_INITIAL_SCALE else _MAX_INITIAL_SCALE
    for k in range(size):
        vectors[1, k] *= scale
    for offset in range(n_stored - 1, -1, -1):
        i = (newest - offset) % history_size
        if scratch[0, offset] > 0:
            product = _compute_dot(pairs, i + history_size, vectors, 1, weights)
            factor = scratch[1, offset] - product / scratch[0, offset]
            for k in range(size):
                vectors[1, k] += factor * pairs[0, i, k]
    # Near a saddle the updates grow and give no usable curvature, so extrapolate.
    for k in range(size if n_stored and not scratch[0, 0] > 0 else 0):
        vectors[1, k] *= _SADDLE_EXTRAPOLATION
    squared_norm = _compute_dot(vectors, 1, vectors, 1, weights)
    return math.sqrt(squared_norm / (initial_squared_norm + 1e-300))
