"""Log densities of a block x (rows, features, lanes), written to `out` (rows, states, lanes).

NaN marks a missing value, whose density is 1. Parameters have shape (states, features) unless
stated otherwise. `count_densities` has the families for counts.
"""

import math

import numpy as np

from kakure.core.types import Floats
from kakure.kernels.compiler import inline_kernel, kernel
from kakure.kernels.emissions.missing_values import (
    block_has_missing,
    sum_observed_features,
)
from kakure.kernels.simd.elementary import evaluate_reduced_log, log, log1p, reduce_log1p_argument
from kakure.kernels.simd.transpose import look_up_rows
from kakure.kernels.simd.vector import (
    LANE_COUNT,
    Vector,
    VectorView,
    is_observed,
    maximum,
    minimum,
    to_vector,
    view_vectors,
    where,
)

LOG_ZERO = -1e300
SADDLE_POINT_THRESHOLD = 4096
"""From this count or shape up, direct formulas suffer cancellation; use `compute_deviance`."""


@inline_kernel
def compute_deviance(ratio: Vector) -> Vector:
    """Return log r + 1 - r, which is 0 with zero slope at r = 1, so errors in r barely matter."""
    # The errors of log r and 1 - r cancel only if r is rounded once for both. Clamping prevents a
    # fused multiply-add from using the unrounded ratio.
    r = minimum(maximum(ratio, 0.0), 1e308)
    return log(r) + (1.0 - r)


@inline_kernel
def add_feature_term(out: Floats, t: int, k: int, d: int, x: Vector, term: Vector) -> None:
    """Add `term` to out[t, k] where `x` is observed. Feature d = 0 initializes the sum."""
    total = view_vectors(out)[t, k] if d else to_vector(0.0)
    view_vectors(out)[t, k] = where(is_observed(x), total + term, total)


@kernel
def compute_categorical_densities(x: Floats, table: Floats, out: Floats) -> None:
    """Copy each symbol's row of `table` (symbols, states) to `out`."""
    for t in range(len(x)):
        look_up_rows(table, view_vectors(x)[t, 0], view_vectors(out), t)


@kernel
def add_table_rows(x: Floats, table: Floats, out: Floats) -> None:
    """Add row x[t, 0] of `table` (rows, states) to each step of `out`. Row index 0 is skipped."""
    for t in range(len(x)):
        for lane in range(LANE_COUNT):
            row = int(x[t, 0, lane])
            for k in range(out.shape[1] if row else 0):
                out[t, k, lane] += table[row, k]


@kernel
def compute_diagonal_gaussian_tables(variances: Floats, scales: Floats, out: Floats) -> None:
    """Write 1 / sqrt(2 variances) to `scales`, and each feature's log density at its mean to `out`.

    The last column of `out` receives the sum of the others.
    """
    n_features = variances.shape[1]
    for k in range(len(out)):
        out[k, n_features] = 0.0
        for d in range(n_features):
            deviation = math.sqrt(variances[k, d, 0])
            scales[k, d] = math.sqrt(0.5) / deviation
            out[k, d] = -0.5 * math.log(2 * math.pi) - math.log(deviation)
            out[k, n_features] += out[k, d]


@kernel
def compute_full_gaussian_tables(
    covariances: Floats, factor: Floats, precision_factors: Floats, log_normalizers: Floats
) -> None:
    """Fill the tables of `compute_full_gaussian_densities`, by a Cholesky decomposition.

    `factor` is scratch memory. The last log normalizer is NaN or inf unless the matrix is positive
    definite. The loops add multiples of rows, which vectorizes.
    """
    n = len(factor)
    for k in range(len(covariances)):
        log_normalizers[k, n] = 0.0
        for d in range(n):
            for e in range(d, n):
                factor[d, e] = covariances[k, d, e]
            for i in range(d):
                multiplier = factor[i, d]
                for e in range(np.uint64(d), np.uint64(n)):
                    factor[d, e] -= multiplier * factor[i, e]
            deviation = math.sqrt(factor[d, d])
            for e in range(d, n):
                factor[d, e] /= deviation
            log_normalizers[k, d] = -0.5 * math.log(2 * math.pi) - math.log(deviation)
            log_normalizers[k, n] += log_normalizers[k, d]
        for d in range(n - 1, -1, -1):
            for e in range(precision_factors.shape[2]):
                precision_factors[k, d, e] = math.sqrt(0.5) * (e == d)
            for i in range(d + 1, n):
                multiplier = factor[d, i]
                for e in range(np.uint64(i), np.uint64(n)):
                    precision_factors[k, d, e] -= multiplier * precision_factors[k, i, e]
            for e in range(d, n):
                precision_factors[k, d, e] /= factor[d, d]


@kernel
def compute_diagonal_gaussian_densities(
    x: Floats, means: Floats, scales: Floats, log_normalizers: Floats, out: Floats
) -> None:
    """Compute sum_d log_normalizers[k, d] - ((x[d] - means[k, d]) * scales[k, d])^2.

    Subtracting the mean before scaling avoids cancellation.
    """
    (n_states, n_features), has_missing = means.shape, block_has_missing(x)
    values, densities = view_vectors(x), view_vectors(out)
    for k in range(n_states if n_features == 1 and not has_missing else 0):
        mean, scale, constant = means[k, 0], scales[k, 0], log_normalizers[k, 1]
        for t in range(len(x)):
            z = (values[t, 0] - mean) * scale
            densities[t, k] = constant - z * z
    for t in range(len(x) if n_features > 1 and not has_missing else 0):
        for k in range(0, n_states, 2):  # Two states share each load of a feature.
            j = k + (k + 1 < n_states)
            sum0 = to_vector(log_normalizers[k, n_features])
            sum1 = to_vector(log_normalizers[j, n_features])
            for d in range(n_features):
                z0 = (values[t, d] - means[k, d]) * scales[k, d]
                z1 = (values[t, d] - means[j, d]) * scales[j, d]
                sum0, sum1 = sum0 - z0 * z0, sum1 - z1 * z1
            densities[t, k], densities[t, j] = sum0, sum1
    for t in range(len(x) if has_missing else 0):
        for k in range(n_states):
            total = to_vector(0.0)
            for d in range(n_features):
                z = (values[t, d] - means[k, d]) * scales[k, d]
                total = where(is_observed(z), total + (log_normalizers[k, d] - z * z), total)
            densities[t, k] = total


@kernel
def compute_full_gaussian_densities(
    x: Floats,
    means: Floats,
    precision_factors: Floats,
    log_normalizers: Floats,
    scratch: Floats,
    out: Floats,
    has_missing: Floats,
) -> None:
    """Compute log_normalizer[k] - |W[k] (x - means[k])|^2, and flag NaN in has_missing[0].

    W is lower triangular, and W' W is half the precision matrix. `precision_factors` has shape
    (states, features, rows of W), with the rows padded to a multiple of 4. Steps with missing
    values must be recomputed by `conditioning.compute_marginal_densities`.
    """
    centered, n_features = view_vectors(scratch), means.shape[1]
    for k in range(len(means)):
        for t in range(len(x)):
            for d in range(n_features):
                centered[d] = view_vectors(x)[t, d] - means[k, d]
            total = to_vector(log_normalizers[k, n_features])
            for tile in range(precision_factors.shape[2] // 4):
                row = 4 * tile
                sum0 = sum1 = sum2 = sum3 = to_vector(0.0)
                if row + 2 >= n_features:  # Skip the padding.
                    for d in range(n_features):
                        sum0 += centered[d] * precision_factors[k, d, row]
                        sum1 += centered[d] * precision_factors[k, d, row + 1]
                    total -= sum0 * sum0 + sum1 * sum1
                    break
                for d in range(row + 4 if row + 4 < n_features else n_features):
                    sum0 += centered[d] * precision_factors[k, d, row]
                    sum1 += centered[d] * precision_factors[k, d, row + 1]
                    sum2 += centered[d] * precision_factors[k, d, row + 2]
                    sum3 += centered[d] * precision_factors[k, d, row + 3]
                total -= (sum0 * sum0 + sum1 * sum1) + (sum2 * sum2 + sum3 * sum3)
            # Overflow can give inf - inf = NaN, but only where the log density is out of range.
            view_vectors(out)[t, k] = where(total > -math.inf, total, -math.inf)
    has_missing[0] = block_has_missing(x)


@kernel
def subtract_feature_sums(x: Floats, out: Floats) -> None:
    """Subtract sum_d x[d] from out[k]: the Jacobian term if `x` holds log-transformed values."""
    for t in range(len(x)):
        total = sum_observed_features(x, t)
        for k in range(out.shape[1]):
            view_vectors(out)[t, k] -= total


@kernel
def compute_exponential_densities(x: Floats, rates: Floats, log_rates: Floats, out: Floats) -> None:
    for t in range(len(x)):
        for d in range(x.shape[1]):
            value = view_vectors(x)[t, d]
            for k in range(len(rates)):
                add_feature_term(out, t, k, d, value, log_rates[k, d] - value * rates[k, d])


@kernel
def compute_gamma_densities(x: Floats, table: Floats, out: Floats) -> None:
    """Compute saturated + a * compute_deviance(x / mean) - log x for shape a.

    The expanded formula is used if a < SADDLE_POINT_THRESHOLD. `table` has shape
    (features, states, 4), with columns a, 1 / mean, saturated = a log a - a - log Gamma(a), and the
    constant of the expanded formula.
    """
    for t in range(len(x)):
        for d in range(x.shape[1]):
            value = view_vectors(x)[t, d]
            log_value = log(value)
            for k in range(table.shape[1]):
                a, inverse_mean = table[d, k, 0], table[d, k, 1]
                if a < SADDLE_POINT_THRESHOLD:
                    term = table[d, k, 3] + (a - 1) * log_value - (a * inverse_mean) * value
                else:
                    term = table[d, k, 2] + a * compute_deviance(value * inverse_mean) - log_value
                add_feature_term(out, t, k, d, value, term)


@kernel
def compute_beta_densities(x: Floats, table: Floats, out: Floats) -> None:
    """Compute beta log densities as in `compute_gamma_densities`, with terms for x and 1 - x.

    `table` has shape (features, states, 4), with columns a, b, the constant of the saddle-point
    form, and the constant of the expanded formula.
    """
    for t in range(len(x)):
        for d in range(x.shape[1]):
            value = view_vectors(x)[t, d]
            log_value, log_complement = log(value), log1p(0.0 - value)
            for k in range(table.shape[1]):
                a, b = table[d, k, 0], table[d, k, 1]
                if min(a, b) < SADDLE_POINT_THRESHOLD:
                    term = table[d, k, 3] + (a - 1) * log_value + (b - 1) * log_complement
                else:
                    term = (
                        table[d, k, 2]
                        - log_value
                        - log_complement
                        + a * compute_deviance(value * (1 + b / a))
                    )
                    term += b * compute_deviance((1.0 - value) * (1 + a / b))
                add_feature_term(out, t, k, d, value, term)


@kernel
def compute_student_t_densities(x: Floats, table: Floats, scratch: Floats, out: Floats) -> None:
    """Compute log_normalizer - exponent * log(1 + z^2), with z = (x - location) * inverse_scale.

    `table` has shape (features, states, 4), with columns location, inverse_scale, exponent and
    log_normalizer. The logarithm takes two passes through `scratch` (states, 2, lanes), because the
    CPU overlaps short dependency chains better.
    """
    reduced = view_vectors(scratch)
    for t in range(len(x)):
        for d in range(x.shape[1]):
            value = view_vectors(x)[t, d]
            for k in range(table.shape[1]):
                z = (value - table[d, k, 0]) * table[d, k, 1]
                reduced[k, 0], reduced[k, 1] = reduce_log1p_argument(minimum(z * z, 1e300))
            for k in range(table.shape[1]):
                log_term = evaluate_reduced_log(reduced[k, 0], reduced[k, 1])
                term = table[d, k, 3] - table[d, k, 2] * log_term
                add_feature_term(out, t, k, d, value, term)


@inline_kernel
def compute_linear_densities(
    features: VectorView, row: int, coefficients: Floats, offset: Vector, out: Floats, t: int
) -> None:
    """Set out[t, k] = offset + coefficients[-1, k] + sum_d features[row, d] * coefficients[d, k].

    The states are padded to a multiple of 4. `LOG_ZERO` stands for -inf, so that 0 * -inf is 0.
    """
    n_features, n_states = len(coefficients) - 1, out.shape[1]
    for k in range(0, n_states, 4):
        sum0, sum1 = offset + coefficients[n_features, k], offset + coefficients[n_features, k + 1]
        sum2, sum3 = (
            offset + coefficients[n_features, k + 2],
            offset + coefficients[n_features, k + 3],
        )
        for d in range(n_features):
            value = features[row, d]
            sum0 += value * coefficients[d, k]
            sum1 += value * coefficients[d, k + 1]
            sum2 += value * coefficients[d, k + 2]
            sum3 += value * coefficients[d, k + 3]
        view_vectors(out)[t, k] = where(sum0 > 0.5 * LOG_ZERO, sum0, -math.inf)
        if k + 1 < n_states:
            view_vectors(out)[t, k + 1] = where(sum1 > 0.5 * LOG_ZERO, sum1, -math.inf)
        if k + 2 < n_states:
            view_vectors(out)[t, k + 2] = where(sum2 > 0.5 * LOG_ZERO, sum2, -math.inf)
        if k + 3 < n_states:
            view_vectors(out)[t, k + 3] = where(sum3 > 0.5 * LOG_ZERO, sum3, -math.inf)
