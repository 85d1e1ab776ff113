"""Operations on small probability tables, where NumPy's call overhead would dominate."""

import math

from kakure.core.types import Floats, Integers, Mask
from kakure.kernels.compiler import gil_kernel, inline_kernel, kernel
from kakure.kernels.simd.elementary import log
from kakure.kernels.simd.vector import LANE_COUNT, view_flat_vectors

NEEDS_UNDERFLOW_CHECK, NEAR_VARIANCE_FLOOR = -6, -7
"""Statuses that end a sweep."""

MIN_EXPECTED_COUNT = 1e-20
"""Expected counts below this are within the numerical error of 0, and are treated as no data."""


@inline_kernel
def _compute_logs(values: Floats) -> None:
    n_vectorized = values.size // LANE_COUNT * LANE_COUNT
    vectors = view_flat_vectors(values)
    for i in range(n_vectorized // LANE_COUNT):
        vectors[i] = log(vectors[i])
    for i in range(n_vectorized, values.size):
        values.flat[i] = math.log(values.flat[i])


@gil_kernel
def compute_logs_in_place(values: Floats) -> None:
    """Replace each entry of a flat array with its logarithm."""
    _compute_logs(values)


def compute_logs(probabilities: Floats) -> Floats:
    """Return math.log(probabilities), without a warning for zeros."""
    result = probabilities.copy()
    compute_logs_in_place(result.ravel())
    return result


@gil_kernel
def update_rows(row_offsets: Integers, counts: Floats, is_free: Mask, values: Floats) -> None:
    """Distribute each row's free probability mass in proportion to `counts`, in place.

    Row i is entries row_offsets[i] to row_offsets[i + 1] of `values`. Fixed entries, and rows whose
    free counts sum to at most `MIN_EXPECTED_COUNT`, are unchanged.
    """
    for i in range(len(row_offsets) - 1):
        total, free_mass = 0.0, 1.0
        for j in range(row_offsets[i], row_offsets[i + 1]):
            total += counts[j] if is_free[j] else 0.0
            free_mass -= 0.0 if is_free[j] else values[j]
        for j in range(row_offsets[i], row_offsets[i + 1] if total > MIN_EXPECTED_COUNT else 0):
            if is_free[j]:
                values[j] = counts[j] / total * (free_mass if free_mass > 0 else 0.0)


@kernel
def update_outcomes(counts: Floats, totals: Floats, probabilities: Floats) -> None:
    """Set each row of `probabilities` to the first entries of a column of `counts`, normalized.

    Rows whose counts sum to at most `MIN_EXPECTED_COUNT` are unchanged. `totals` is scratch memory.
    """
    n_states, n_outcomes = probabilities.shape
    for k in range(n_states):
        totals[k] = 0.0
    for i in range(n_outcomes):
        for k in range(n_states):
            totals[k] += counts[i, k]
    for first in range(0, n_outcomes, 256):  # These rows of `counts` stay in cache.
        for k in range(n_states):
            stop = first + 256 if first + 256 < n_outcomes else n_outcomes
            for i in range(first, stop if totals[k] > MIN_EXPECTED_COUNT else 0):
                probabilities[k, i] = counts[i, k] / totals[k]


@kernel
def compute_log_table(probabilities: Floats, out: Floats) -> None:
    """Write the transposed logs of `probabilities` to `out`, followed by a row of zeros."""
    n_states, n_outcomes = probabilities.shape
    for i in range(n_outcomes + 1):
        for k in range(n_states):
            out[i, k] = probabilities[k, i] if i < n_outcomes else 1.0
    _compute_logs(out)


@kernel
def update_means(
    weights: Floats, means: Floats, divisors: Floats, limit: float, out: Floats
) -> None:
    """Set out[k, d] to min(means[k, d] / divisors[d], limit), except where the weight is 0."""
    for k in range(len(out)):
        for d in range(out.shape[1]):
            if weights[k, d] > MIN_EXPECTED_COUNT:
                out[k, d] = (
                    means[k, d] / divisors[d] if means[k, d] / divisors[d] < limit else limit
                )


@kernel
def update_covariances(weights: Floats, scatter: Floats, out: Floats, is_irregular: Floats) -> None:
    """Divide the diagonal or the lower triangle in `scatter` by the weights, except where 0.

    `out` has one column or a full matrix. is_irregular[0] becomes 1 if any weight is low.
    """
    n_columns = out.shape[2]
    for k in range(len(out)):
        for d in range(out.shape[1]):
            weight = weights[k, d if n_columns == 1 else 0]
            is_irregular[0] = 1.0 if weight < n_columns + 2 else is_irregular[0]
            for e in range(n_columns if weight > MIN_EXPECTED_COUNT else 0):
                out[k, d, e] = (scatter[k, d, e] if e <= d else scatter[k, e, d]) / weight


@kernel
def check_variance_floors(
    covariances: Floats, precision_factors: Floats, resolutions: Floats
) -> int:
    """Fail unless every state is far above its variance floor in every direction.

    The trace of the precision matrix, in units of the floors, bounds its largest eigenvalue.
    """
    n_columns = covariances.shape[2]
    for k in range(len(covariances)):
        trace = 0.0
        for d in range(len(resolutions)):
            floor = 1e-4 * resolutions[d] * resolutions[d] + 1e-299
            if n_columns == 1:
                trace = floor / covariances[k, d, 0]
            for e in range(d, n_columns if n_columns > 1 else 0):
                factor = precision_factors.flat[
                    (k * n_columns + d) * precision_factors.shape[-1] + e
                ]
                trace += 2 * factor * factor * (floor + 1e-9 * covariances[k, d, d])
            if not 0 <= trace < 0.1:
                return NEAR_VARIANCE_FLOOR
    return 0


@inline_kernel
def _summarize_transitions(
    row_offsets: Integers, values: Floats, has_end: bool, log_boundary_weights: Floats
) -> tuple[float, float]:
    n_states = len(row_offsets) - 2
    min_probability, min_positive_probability = 1.0, 1.0
    for i in range(n_states):
        final_edge = row_offsets[i + 1] - 1
        log_boundary_weights[0, i] = math.log(values[row_offsets[n_states] + i])
        log_boundary_weights[1, i] = math.log(values[final_edge]) if has_end else 0.0
        min_probability = min_probability if final_edge - row_offsets[i] == n_states else 0.0
        for j in range(row_offsets[i], final_edge):
            min_probability = values[j] if values[j] < min_probability else min_probability
            if 0 < values[j] < min_positive_probability:
                min_positive_probability = values[j]
    threshold = -1.0 if min_positive_probability < 2.0**-200 else 0.0
    return min_probability, math.nan if min_probability >= 1e-100 else threshold


@gil_kernel
def summarize_transitions(
    row_offsets: Integers, values: Floats, has_end: bool, log_boundary_weights: Floats
) -> tuple[float, float]:
    """Fill `log_boundary_weights` (2, states) with the log start and end probabilities.

    Return the minimum transition probability, which is 0 for a sparse graph, and the underflow
    threshold, which is NaN if no check is needed.
    """
    return _summarize_transitions(row_offsets, values, has_end, log_boundary_weights)


@kernel
def prepare_transitions(
    row_offsets: Integers, values: Floats, has_end: bool, checks_underflow: bool,
    log_boundary_weights: Floats, thresholds: Floats,
) -> int:  # fmt: skip
    """Run `summarize_transitions`, and fail if the threshold is needed but would be ignored."""
    _, threshold = _summarize_transitions(row_offsets, values, has_end, log_boundary_weights)
    thresholds[0] = threshold if threshold == threshold else 0.0
    return NEEDS_UNDERFLOW_CHECK if threshold == threshold and not checks_underflow else 0


@kernel
def take_values(values: Floats, indices: Integers, out: Floats) -> None:
    for i in range(indices.size):
        out.flat[i] = values[indices.flat[i]]


@gil_kernel
def is_above_variance_floor(variances: Floats, resolutions: Floats, factor: float) -> bool:
    """Return whether variances[k, d] > factor * resolutions[d]^2 for every state and feature."""
    is_above = True
    for k in range(len(variances)):
        for d in range(len(resolutions)):
            is_above &= variances[k, d] > factor * resolutions[d] * resolutions[d] + 1e-299
    return is_above
