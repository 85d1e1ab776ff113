"""Multivariate Gaussians at steps with missing features, with the states across the lanes.

Let z = x - mean, let H be half the precision matrix, and let m and o index the missing and observed
features. The conditional mean of z_m solves H_mm z_m = -H_mo z_o. With z_m imputed, the full
quadratic form equals the marginal one of the observed features. `steps` holds flat indices into the
block x, sorted by missing pattern so that each pattern is factorized once.

`GaussianParameters` holds the means (features, lanes), H (features, features, lanes), and its
factor W (features, rows of W, lanes) with H = W' W. `ConditioningBuffers` holds the indices of the
missing features, the LDL factors of H_mm, z, and the right-hand side of a linear system.
"""

import math

from kakure.core.types import Floats, Integers
from kakure.kernels.compiler import inline_kernel, kernel
from kakure.kernels.simd.elementary import log
from kakure.kernels.simd.vector import LANE_COUNT, to_vector, view_vectors, where

type GaussianParameters = tuple[Floats, Floats, Floats]
type ConditioningBuffers = tuple[Integers, Floats, Floats, Floats]


@inline_kernel
def _has_missing_pattern(x: Floats, step: int, missing_indices: Integers, n_missing: int) -> bool:
    """Return whether the missing features of `step` are exactly missing_indices[:n_missing]."""
    n_nan = 0
    for d in range(x.shape[1]):
        n_nan += math.isnan(x[step // LANE_COUNT, d, step % LANE_COUNT])
    is_match = n_nan == n_missing
    for i in range(n_missing):
        is_match &= math.isnan(x[step // LANE_COUNT, missing_indices[i], step % LANE_COUNT])
    return is_match


@inline_kernel
def _factorize_precision(
    x: Floats, step: int, parameters: GaussianParameters, buffers: ConditioningBuffers
) -> int:
    """List the missing features of `step`, factorize H_mm = L D L', and return their count.

    1 / D is stored on the diagonal of L.
    """
    missing_indices = buffers[0]
    factors = view_vectors(buffers[1])
    row = view_vectors(buffers[3])
    n_missing = 0
    for d in range(x.shape[1]):
        if math.isnan(x[step // LANE_COUNT, d, step % LANE_COUNT]):
            missing_indices[n_missing], n_missing = d, n_missing + 1
    for i in range(n_missing):
        for j in range(i + 1):
            total = view_vectors(parameters[1])[missing_indices[i], missing_indices[j]]
            for e in range(j):
                total -= row[e] * factors[j, e]
            row[j] = total
            factors[i, j] = total * factors[j, j] if j < i else 1.0 / total
    return n_missing


@inline_kernel
def _solve_factorized(buffers: ConditioningBuffers, n_missing: int) -> None:
    """Overwrite the right-hand side buffers[3] with the solution for the factorized H_mm."""
    factors, solution = view_vectors(buffers[1]), view_vectors(buffers[3])
    for i in range(n_missing):
        for j in range(i):
            solution[i] -= factors[i, j] * solution[j]
    for i in range(n_missing - 1, -1, -1):
        total = solution[i] * factors[i, i]
        for j in range(i + 1, n_missing):
            total -= factors[j, i] * solution[j]
        solution[i] = total


@inline_kernel
def _impute_missing(
    x: Floats,
    step: int,
    parameters: GaussianParameters,
    buffers: ConditioningBuffers,
    n_missing: int,
) -> None:
    """Set z = x - mean, with missing features replaced by their conditional means."""
    missing_indices = buffers[0]
    z = view_vectors(buffers[2])
    right_hand_side = view_vectors(buffers[3])
    for d in range(x.shape[1]):
        z[d] = x[step // LANE_COUNT, d, step % LANE_COUNT] - view_vectors(parameters[0])[d]
    for i in range(n_missing):
        z[missing_indices[i]] = 0.0
    for i in range(n_missing):
        total = to_vector(0.0)
        for d in range(x.shape[1]):
            total -= view_vectors(parameters[1])[missing_indices[i], d] * z[d]
        right_hand_side[i] = total
    _solve_factorized(buffers, n_missing)
    for i in range(n_missing):
        z[missing_indices[i]] = right_hand_side[i]


@kernel
def compute_marginal_densities(
    x: Floats,
    steps: Integers,
    parameters: GaussianParameters,
    log_normalizers: Floats,
    first_state: int,
    buffers: ConditioningBuffers,
    out: Floats,
) -> None:
    """Overwrite the log densities of `steps` for up to `LANE_COUNT` states from `first_state`.

    `log_normalizers` has shape (1, lanes).
    """
    n_missing, n_features, log_normalizer = 0, x.shape[1], to_vector(0.0)
    for step in steps:
        if not _has_missing_pattern(x, step, buffers[0], n_missing):
            n_missing = _factorize_precision(x, step, parameters, buffers)
            log_normalizer = view_vectors(log_normalizers)[0]
            for i in range(n_missing):
                log_normalizer += 0.5 * (math.log(math.pi) + log(view_vectors(buffers[1])[i, i]))
        total = to_vector(0.0)
        if n_missing < n_features:
            _impute_missing(x, step, parameters, buffers, n_missing)
            total = log_normalizer
            for row in range(n_features):
                whitened = to_vector(0.0)
                for d in range(row + 1):
                    whitened += view_vectors(parameters[2])[d, row] * view_vectors(buffers[2])[d]
                total -= whitened * whitened
        view_vectors(buffers[3])[0] = where(total > -math.inf, total, -math.inf)
        for k in range(first_state, min(first_state + LANE_COUNT, out.shape[1])):
            out[step // LANE_COUNT, k, step % LANE_COUNT] = buffers[3][0, k - first_state]


@inline_kernel
def _add_conditional_covariance(
    buffers: ConditioningBuffers, n_missing: int, weight_sums: Floats, scatter: Floats
) -> None:
    """Add weight_sums[1] * inverse(H_mm) / 2 to `scatter`, and reset weight_sums[1] to 0."""
    missing_indices, solution = buffers[0], view_vectors(buffers[3])
    for j in range(n_missing):
        for i in range(n_missing):
            solution[i] = 0.5 * (i == j)
        _solve_factorized(buffers, n_missing)
        for i in range(j, n_missing):
            view_vectors(scatter)[missing_indices[i], missing_indices[j]] += (
                view_vectors(weight_sums)[1] * solution[i]
            )
    view_vectors(weight_sums)[1] = 0.0


@kernel
def compute_expected_moments(
    x: Floats, steps: Integers, gammas: Floats, parameters: GaussianParameters,
    buffers: ConditioningBuffers, weight_sums: Floats, means: Floats, scatter: Floats,
) -> None:  # fmt: skip
    """Compute the expected complete-data moments of `steps` by Welford's algorithm.

    `gammas` has shape (steps, lanes). The outputs must be zero on input: `means` (features, lanes),
    `scatter` (features, features, lanes), and `weight_sums` (2, lanes), which holds the total
    weight and the weight of the current missing pattern.
    """
    n_missing, n_features, z, mean = 0, x.shape[1], view_vectors(buffers[2]), view_vectors(means)
    for i, step in enumerate(steps):
        if not _has_missing_pattern(x, step, buffers[0], n_missing):
            _add_conditional_covariance(buffers, n_missing, weight_sums, scatter)
            n_missing = _factorize_precision(x, step, parameters, buffers)
        if n_missing == n_features:
            continue
        _impute_missing(x, step, parameters, buffers, n_missing)
        gamma, previous_weight = view_vectors(gammas)[i], view_vectors(weight_sums)[0]
        view_vectors(weight_sums)[0] += gamma
        view_vectors(weight_sums)[1] += gamma
        new_fraction = where(gamma > 0.0, gamma / (previous_weight + gamma), 0.0)
        old_fraction = where(gamma > 0.0, previous_weight / (previous_weight + gamma), 1.0)
        for d in range(n_features):
            observed = x[step // LANE_COUNT, d, step % LANE_COUNT]
            value = (
                view_vectors(parameters[0])[d] + z[d]
                if math.isnan(observed)
                else to_vector(observed)
            )
            z[d] = where(gamma > 0.0, value - mean[d], 0.0)
            mean[d] = where(
                new_fraction > old_fraction,
                value - old_fraction * z[d],
                mean[d] + new_fraction * z[d],
            )
            weighted = gamma * old_fraction * z[d]
            for e in range(d + 1):
                view_vectors(scatter)[d, e] += weighted * z[e]
    _add_conditional_covariance(buffers, n_missing, weight_sums, scatter)
