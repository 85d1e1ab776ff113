"""Linear predictors and Newton statistics for a block of covariates z (rows, terms, lanes)."""

import math

from kakure.core.types import Floats, Integers
from kakure.kernels.compiler import inline_kernel, kernel
from kakure.kernels.simd.elementary import exp, log
from kakure.kernels.simd.vector import Vector, maximum, reduce_sum, to_vector, view_vectors

_ROW_BATCH_SIZE = 64  # These rows stay in cache for all pairs of terms.


@kernel
def compute_linear_predictors(
    z: Floats, intercepts: Floats, coefficients: Floats, out: Floats
) -> None:
    """Compute out[m] = intercepts[m] + sum_p coefficients[m, p] * z[p].

    `z` and `out` may have extra columns, which are ignored.
    """
    for t in range(len(z)):
        for m in range(len(intercepts)):
            total = to_vector(intercepts[m])
            for p in range(coefficients.shape[1]):
                total += view_vectors(z)[t, p] * coefficients[m, p]
            view_vectors(out)[t, m] = total


@kernel
def apply_softmax(n_groups: int, group_size: int, is_log_space: bool, scores: Floats) -> None:
    """Apply softmax, or log-softmax, in place to each group of `group_size` columns."""
    score = view_vectors(scores)
    for t in range(len(scores)):
        for first_column in range(0, n_groups * group_size, group_size):
            max_score, total = to_vector(-1e308), to_vector(0.0)
            for j in range(first_column, first_column + group_size):
                max_score = maximum(max_score, score[t, j])
            for j in range(first_column, first_column + group_size):
                exponential = exp(score[t, j] - max_score)
                score[t, j] = score[t, j] - max_score if is_log_space else exponential
                total += exponential
            normalizer = log(total) if is_log_space else 1.0 / total
            for j in range(first_column, first_column + group_size):
                score[t, j] = score[t, j] - normalizer if is_log_space else score[t, j] * normalizer


@inline_kernel
def _load_design_term(z: Floats, t: int, p: int) -> Vector:
    """Return term `p` of the design row (1, z)."""
    return view_vectors(z)[t, p - 1] if p else to_vector(1.0)


@kernel
def accumulate_newton_sums(
    z: Floats, residuals: Floats, weights: Floats, gradients: Floats, hessians: Floats
) -> None:
    """Add residuals[m] * u to gradients[m] and weights[m] * u u' to hessians[m], with u = (1, z).

    Only the lower triangle of `hessians` is written.
    """
    n_predictors, n_terms = gradients.shape
    for first_row in range(0, len(z), _ROW_BATCH_SIZE):
        rows = range(first_row, min(first_row + _ROW_BATCH_SIZE, len(z)))
        for m in range(n_predictors):
            for p in range(n_terms):
                total = to_vector(0.0)
                for t in rows:
                    total += view_vectors(residuals)[t, m] * _load_design_term(z, t, p)
                gradients[m, p] += reduce_sum(total)
                for q in range(p + 1):
                    total = to_vector(0.0)
                    for t in rows:
                        total += (
                            view_vectors(weights)[t, m]
                            * _load_design_term(z, t, p)
                            * _load_design_term(z, t, q)
                        )
                    hessians[m, p, q] += reduce_sum(total)


@kernel
def run_autoregression(coefficients: Floats, center: Floats, states: Integers, y: Floats) -> None:
    """Add the autoregressive terms to `y` in place. Its first `n_lags` rows are initial values.

    `coefficients` has shape (states, features, terms), with the terms ordered by lag, then feature.
    """
    n_features = y.shape[1]
    n_lags = coefficients.shape[2] // n_features
    for t in range(len(states)):
        for d in range(n_features):
            total = y[t + n_lags, d]
            for p in range(n_lags * n_features):
                total += coefficients[states[t], d, p] * (
                    y[t + n_lags - 1 - p // n_features, p % n_features] - center[p]
                )
            y[t + n_lags, d] = total if math.isfinite(total) else math.nan


@kernel
def sample_varying_path(
    weights: Floats, targets: Integers, uniforms: Floats, state: int, path: Integers
) -> int:
    """Sample `path` from `state`, and return its length, which is shorter if the chain ends.

    weights[t, i, k] is the probability of the transition from i to targets[i, k] into step t. A
    negative target is the end of the sequence.
    """
    for t in range(len(path)):
        remaining_mass, next_state = uniforms[t], 0
        for k in range(weights.shape[2]):
            if remaining_mass >= 0 and weights[t, state, k] > 0:
                next_state = targets[state, k]
            remaining_mass -= weights[t, state, k]
        if next_state < 0:
            return t
        state = path[t] = next_state
    return len(path)
