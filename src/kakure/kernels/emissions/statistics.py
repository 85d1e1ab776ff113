"""Sufficient statistics of a block x (rows, features, lanes), weighted by the posteriors gamma.

gamma may have one unused column after the last state. Missing values (NaN) contribute nothing.
"""

from kakure.core.types import Floats
from kakure.kernels.compiler import inline_kernel, kernel
from kakure.kernels.emissions.missing_values import (
    block_has_missing,
    row_has_missing,
    sum_observed_features,
    sum_observed_probabilities,
)
from kakure.kernels.simd.elementary import evaluate_reduced_log, reduce_log1p_argument
from kakure.kernels.simd.transpose import MAX_LINEAR_SCAN_SIZE, TRANSPOSE_SIZE, add_rows
from kakure.kernels.simd.vector import (
    Vector,
    is_missing,
    is_observed,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    to_vector,
    view_vectors,
    where,
)

_ROW_BATCH_SIZE = 48  # These rows stay in cache for all states and features.


@kernel
def count_symbols(x: Floats, gammas: Floats, counts: Floats) -> None:
    """Add gamma[k] to counts[symbol, k] for each observed symbol."""
    gamma, n_states = view_vectors(gammas), counts.shape[1]
    if counts.size > 2 * MAX_LINEAR_SCAN_SIZE:
        for t in range(len(x)):
            for k in range(0, n_states, TRANSPOSE_SIZE):
                add_rows(gamma, t, k, n_states - k, counts, view_vectors(x)[t, 0] * n_states)
        return
    for first_row in range(0, len(x), _ROW_BATCH_SIZE):
        for symbol in range(len(counts)):
            for k in range(n_states):
                total = to_vector(0.0)
                for t in range(first_row, min(first_row + _ROW_BATCH_SIZE, len(x))):
                    total += where(view_vectors(x)[t, 0] == symbol, gamma[t, k], 0.0)
                counts[symbol, k] += reduce_sum(total)


@inline_kernel
def _add_power_term(total: Vector, power: int, weight: Vector, x: Vector, center: float) -> Vector:
    return total + (weight * (x - center)) * (x - center) if power == 2 else total + weight * x


@inline_kernel
def _accumulate_powers(
    power: int, n_features: int, x: Floats, gammas: Floats, centers: Floats, out: Floats
) -> None:
    """Add sum_t gamma[t, k] * f to out[k, d], for four states at a time.

    f is 1, x or (x - center)^2 for `power` 0, 1 or 2.
    """
    gamma, last = view_vectors(gammas), len(centers) - 1
    for first_row in range(0, len(x), _ROW_BATCH_SIZE):
        stop_row = first_row + _ROW_BATCH_SIZE if first_row + _ROW_BATCH_SIZE < len(x) else len(x)
        for k in range(0, len(centers), 4):
            k1 = k + (k < last)
            k2 = k1 + (k1 < last)
            k3 = k2 + (k2 < last)
            for d in range(n_features):
                sum0 = sum1 = sum2 = sum3 = to_vector(0.0)
                for t in range(first_row, stop_row):
                    value = view_vectors(x)[t, d] if power else to_vector(1.0)
                    sum0 = _add_power_term(sum0, power, gamma[t, k], value, centers[k, d])
                    sum1 = _add_power_term(sum1, power, gamma[t, k1], value, centers[k1, d])
                    sum2 = _add_power_term(sum2, power, gamma[t, k2], value, centers[k2, d])
                    sum3 = _add_power_term(sum3, power, gamma[t, k3], value, centers[k3, d])
                flat, width = out.flat, centers.shape[1]
                flat[k * width + d] += reduce_sum(sum0)
                flat[k1 * width + d] += reduce_sum(sum1) * (k1 > k)
                flat[k2 * width + d] += reduce_sum(sum2) * (k2 > k1)
                flat[k3 * width + d] += reduce_sum(sum3) * (k3 > k2)


@inline_kernel
def _compute_observed_moments(
    x: Floats, gamma: Floats, k: int, d: int, includes_scatter: bool
) -> tuple[float, float, float]:
    """Return the weight, mean and scatter of one state and feature, without the missing values."""
    weights = sums = squares = to_vector(0.0)
    for t in range(len(x)):
        value = view_vectors(x)[t, d]
        weight = where(is_observed(value), view_vectors(gamma)[t, k], 0.0)
        weights, sums = weights + weight, sums + weight * where(is_observed(value), value, 0.0)
    total = reduce_sum(weights)
    mean = reduce_sum(sums) / total if total > 0 else 0.0
    for t in range(len(x) * includes_scatter):
        value = view_vectors(x)[t, d]
        residual = where(is_observed(value), value - mean, 0.0)
        squares += (view_vectors(gamma)[t, k] * residual) * residual
    return total, mean, reduce_sum(squares)


@kernel
def compute_weighted_moments(
    x: Floats, gamma: Floats, weights: Floats, means: Floats, scatter: Floats, has_missing: Floats
) -> None:
    """Compute (states, features) `weights` and `means`, and flag NaN in has_missing[0].

    `scatter` receives the squared deviations if it has one column, and zeros otherwise.
    """
    (n_states, n_features), includes_scatter = means.shape, scatter.shape[2] == 1
    has_missing[0] = block_has_missing(x)
    for i in range(scatter.size):
        scatter.flat[i] = 0.0
    for k in range(n_states):
        for d in range(n_features):
            weights[k, d] = means[k, d] = 0.0
            if has_missing[0]:
                moments = _compute_observed_moments(x, gamma, k, d, includes_scatter)
                weights[k, d], means[k, d] = moments[0], moments[1]
                if includes_scatter:
                    scatter[k, d, 0] = moments[2]
    if has_missing[0]:
        return
    _accumulate_powers(0, 1, x, gamma, means, weights)  # All features have the same weight.
    _accumulate_powers(1, n_features, x, gamma, means, means)
    for k in range(n_states):
        for d in range(n_features):
            weights[k, d] = weights[k, 0]
            means[k, d] = means[k, d] / weights[k, d] if weights[k, d] > 0 else 0.0
    _accumulate_powers(2, n_features * includes_scatter, x, gamma, means, scatter)


@kernel
def merge_moments(
    weights: Floats, means: Floats, scatter: Floats,
    other_weights: Floats, other_means: Floats, other_scatter: Floats,
) -> None:  # fmt: skip
    """Merge the `other_` moments into `weights`, `means` and `scatter`, in place.

    A `scatter` with one column holds only the diagonal.
    """
    n_features, n_columns = scatter.shape[1:]
    for k in range(len(means)):
        for d in range(n_features - 1, -1, -1):  # Row d reads the old means of features 0 to d.
            total = weights[k, d] + other_weights[k, d]
            other_fraction = other_weights[k, d] / total if total > 0 else 0.0
            self_fraction = weights[k, d] / total if total > 0 else 1.0
            difference = other_means[k, d] - means[k, d]
            for column in range(n_columns if n_columns <= d else d + 1):
                e = d if n_columns == 1 else column
                cross_term = difference * (other_means[k, e] - means[k, e])
                scatter[k, d, column] += (
                    other_scatter[k, d, column] + weights[k, d] * other_fraction * cross_term
                )
            # Start from the mean with more weight, so that a distant mean with little weight causes
            # no cancellation.
            means[k, d] = (
                means[k, d] + other_fraction * difference
                if other_fraction < self_fraction
                else other_means[k, d] - self_fraction * difference
            )
            weights[k, d] = total


@kernel
def accumulate_scatter_matrices(
    x: Floats, gamma: Floats, means: Floats, scratch: Floats, out: Floats
) -> None:
    """Add sum_t gamma[t, k] z[t, d] z[t, e] to out[k, d, e] for e <= d, with z = x - means[k].

    `scratch` has shape (features, batch rows, lanes). Its first axis and the last axis of `out` are
    padded to a multiple of 4.
    """
    z, batch_size = view_vectors(scratch), scratch.shape[1]
    for d in range(means.shape[1], len(scratch)):
        for t in range(batch_size):
            z[d, t] = 0.0
    for first_row in range(0, len(x), batch_size):
        n_rows = min(batch_size, len(x) - first_row)
        for k in range(len(means)):
            for d in range(means.shape[1]):
                for t in range(n_rows):
                    z[d, t] = view_vectors(x)[first_row + t, d] - means[k, d]
            for tile in range(len(scratch) // 4):
                e = 4 * tile
                for d in range(e, means.shape[1]):
                    sum0 = sum1 = sum2 = sum3 = to_vector(0.0)
                    for t in range(n_rows):
                        weighted = view_vectors(gamma)[first_row + t, k] * z[d, t]
                        sum0 += weighted * z[e, t]
                        sum1 += weighted * z[e + 1, t]
                        sum2 += weighted * z[e + 2, t]
                        sum3 += weighted * z[e + 3, t]
                    out[k, d, e] += reduce_sum(sum0)
                    out[k, d, e + 1] += reduce_sum(sum1)
                    out[k, d, e + 2] += reduce_sum(sum2)
                    out[k, d, e + 3] += reduce_sum(sum3)


@kernel
def accumulate_student_t_sums(
    x: Floats, gamma: Floats, table: Floats, scratch: Floats, out: Floats
) -> None:
    """Add sum_t gamma * [1, q, q z, q z^2, log(1 + z^2)] to out[:, k, d], with q = 1 / (1 + z^2).

    `table` and z are as in `densities.compute_student_t_densities`. `scratch` has shape
    (batch rows, 3, lanes).
    """
    reduced = view_vectors(scratch)
    for first_row in range(0, len(x), len(scratch)):
        n_rows = min(len(scratch), len(x) - first_row)
        for d in range(len(table)):
            for k in range(table.shape[1]):
                weight_sum = q_sum = qz_sum = qzz_sum = log_sum = to_vector(0.0)
                for t in range(n_rows):
                    value = view_vectors(x)[first_row + t, d]
                    weight = where(is_observed(value), view_vectors(gamma)[first_row + t, k], 0.0)
                    z = (value - table[d, k, 0]) * table[d, k, 1]
                    z = maximum(minimum(z, 1e150), -1e150)  # Clamped so that z^2 is finite.
                    weighted_q = weight / (1.0 + z * z)
                    weight_sum = weight_sum + weight
                    q_sum = q_sum + weighted_q
                    qz_sum = qz_sum + weighted_q * z
                    qzz_sum = qzz_sum + weighted_q * (z * z)
                    reduced[t, 0], reduced[t, 2] = z * z, weight
                for t in range(n_rows):
                    reduced[t, 0], reduced[t, 1] = reduce_log1p_argument(reduced[t, 0])
                for t in range(n_rows):
                    log_sum += reduced[t, 2] * evaluate_reduced_log(reduced[t, 0], reduced[t, 1])
                for i, total in enumerate((weight_sum, q_sum, qz_sum, qzz_sum, log_sum)):
                    out[i, k, d] += reduce_sum(total)


@kernel
def compute_block_maximum(x: Floats) -> float:
    """Return the maximum of the observed values and 0."""
    largest = to_vector(0.0)
    for t in range(len(x)):
        for d in range(x.shape[1]):
            largest = maximum(view_vectors(x)[t, d], largest)
    return float(reduce_max(largest))


@kernel
def accumulate_histogram(x: Floats, gamma: Floats, out: Floats) -> None:
    """Add gamma[k] to out[count, d, k]. The last bin takes NaN and counts that are out of range."""
    overflow_bin, n_states = len(out) - 1, out.shape[2]
    for t in range(len(x)):
        for d in range(x.shape[1]):
            bin_index = where(
                view_vectors(x)[t, d] < overflow_bin, view_vectors(x)[t, d], overflow_bin
            )
            for k in range(0, n_states, TRANSPOSE_SIZE):
                add_rows(
                    view_vectors(gamma),
                    t,
                    k,
                    n_states - k,
                    out,
                    (bin_index * x.shape[1] + d) * n_states,
                )


@kernel
def accumulate_missing_counts(
    x: Floats, gamma: Floats, probabilities: Floats, sums: Floats
) -> None:
    """Add missing features' expected multinomial counts to `sums` (states, features, lanes)."""
    for t in range(len(x)):
        if not row_has_missing(x, t):
            continue
        trials = sum_observed_features(x, t)
        for k in range(len(probabilities)):
            observed_mass = sum_observed_probabilities(x, t, probabilities, k)
            scale = where(
                observed_mass > 0.0, view_vectors(gamma)[t, k] * trials / observed_mass, 0.0
            )
            for d in range(x.shape[1]):
                view_vectors(sums)[k, d] += (
                    where(is_missing(view_vectors(x)[t, d]), scale, 0.0) * probabilities[k, d]
                )


@kernel
def accumulate_zero_weights(x: Floats, gamma: Floats, out: Floats) -> None:
    """Add the posterior weight of zeros to out[0, k, d], and that of nonzeros to out[1, k, d]."""
    for first_row in range(0, len(x), _ROW_BATCH_SIZE):
        for k in range(out.shape[1]):
            for d in range(x.shape[1]):
                zero_weight = nonzero_weight = to_vector(0.0)
                for t in range(first_row, min(first_row + _ROW_BATCH_SIZE, len(x))):
                    value, weight = view_vectors(x)[t, d], view_vectors(gamma)[t, k]
                    zero_weight += where(value == 0.0, weight, 0.0)
                    nonzero_weight += where((value < 0.0) | (value > 0.0), weight, 0.0)
                out[0, k, d] += reduce_sum(zero_weight)
                out[1, k, d] += reduce_sum(nonzero_weight)


@kernel
def accumulate_products(a: Floats, b: Floats, out: Floats) -> None:
    for i in range(out.size):
        out.flat[i] += a.flat[i] * b.flat[i]
