"""Log probabilities of a block of counts, with the array layouts of `densities`.

The direct formulas lose half of their digits to cancellation at counts near 1e9. Counts of at least
`SADDLE_POINT_THRESHOLD` therefore use the saddle-point form. In it, a Poisson log probability is
saturated(x) + x * compute_deviance(rate / x), where saturated(x) is its value at rate = x, and the
other families are ratios of Poisson probabilities.
"""

import math

import numpy as np

from kakure.core.types import Floats
from kakure.kernels.compiler import inline_kernel, kernel
from kakure.kernels.emissions.densities import (
    LOG_ZERO,
    SADDLE_POINT_THRESHOLD,
    add_feature_term,
    compute_deviance,
    compute_linear_densities,
)
from kakure.kernels.emissions.missing_values import (
    row_has_missing,
    sum_observed_features,
    sum_observed_probabilities,
)
from kakure.kernels.emissions.shapes import MIN_STIRLING_ARGUMENT, STIRLING_SERIES
from kakure.kernels.simd.elementary import evaluate_polynomial, log
from kakure.kernels.simd.transpose import look_up_rows
from kakure.kernels.simd.vector import (
    Vector,
    any_lane,
    is_missing,
    is_observed,
    maximum,
    take,
    to_vector,
    view_vectors,
    where,
)

_LOG_FACTORIALS = np.array([math.lgamma(k + 1) for k in range(SADDLE_POINT_THRESHOLD)])
_SATURATED_DENSITIES = np.array(
    [k * math.log(max(k, 1)) - k - _LOG_FACTORIALS[k] for k in range(MIN_STIRLING_ARGUMENT)]
)


@inline_kernel
def _compute_saturated_density(count: Vector) -> Vector:
    """Return the Poisson log probability of `count` at rate = count."""
    inverse, is_small = 1.0 / count, count < MIN_STIRLING_ARGUMENT
    correction = inverse * evaluate_polynomial(inverse * inverse, STIRLING_SERIES)
    saturated = -0.5 * (log(count) + math.log(2 * math.pi)) - correction
    if any_lane(is_small):
        saturated = where(
            is_small, take(_SATURATED_DENSITIES, where(is_small, count, 0.0)), saturated
        )
    return saturated


@inline_kernel
def _compute_log_ratio(count: Vector, rate: Vector) -> Vector:
    """Return the Poisson log probability of `count` at `rate`, minus that at rate = count."""
    return where(count > 0.0, count * compute_deviance(rate / count), 0.0 - rate)


@inline_kernel
def _multiply_log(count: Vector, log_value: float) -> Vector:
    """Return count * log_value, with 0 * -inf defined as 0."""
    return where(count > 0.0, count * log_value, 0.0)


@kernel
def compute_poisson_coefficients(rates: Floats, out: Floats) -> None:
    """Fill `out` for `compute_linear_densities` of the counts."""
    n_states, n_features = rates.shape
    for k in range(out.shape[1]):
        out[n_features, k] = 0.0
        for d in range(n_features):
            rate = rates[k, d] if k < n_states else 0.0
            out[d, k] = math.log(rate) if rate > 0 else LOG_ZERO
            out[n_features, k] -= rate


@kernel
def compute_poisson_densities(x: Floats, rates: Floats, coefficients: Floats, out: Floats) -> None:
    for t in range(len(x)):
        total = offset = to_vector(0.0)
        for d in range(x.shape[1]):
            total += view_vectors(x)[t, d]
        if not any_lane(is_missing(total) | (total >= SADDLE_POINT_THRESHOLD)):
            for d in range(x.shape[1]):
                offset -= take(_LOG_FACTORIALS, view_vectors(x)[t, d])
            compute_linear_densities(view_vectors(x), t, coefficients, offset, out, t)
            continue
        for d in range(x.shape[1]):
            value = view_vectors(x)[t, d]
            count = maximum(value, 0.0)
            if any_lane(count >= SADDLE_POINT_THRESHOLD):
                saturated = _compute_saturated_density(count)
                for k in range(len(rates)):
                    term = saturated + _compute_log_ratio(count, to_vector(rates[k, d]))
                    add_feature_term(out, t, k, d, value, term)
                continue
            log_factorial = take(_LOG_FACTORIALS, count)
            for k in range(len(rates)):
                log_rate = coefficients[d, k] if rates[k, d] > 0 else -math.inf
                term = _multiply_log(count, log_rate) - rates[k, d] - log_factorial
                add_feature_term(out, t, k, d, value, term)


@kernel
def compute_binomial_coefficients(probabilities: Floats, out: Floats) -> None:
    """Fill `out` for `compute_linear_densities` of each feature's successes and failures."""
    n_states, n_features = probabilities.shape
    for k in range(out.shape[1]):
        out[2 * n_features, k] = 0.0
        for d in range(n_features):
            p = probabilities[k, d] if k < n_states else 0.0
            out[2 * d, k] = math.log(p) if p > 0 else LOG_ZERO
            out[2 * d + 1, k] = math.log1p(-p) if p < 1 else LOG_ZERO


@kernel
def compute_binomial_densities(
    x: Floats, trials: Floats, coefficients: Floats, scratch: Floats, out: Floats
) -> None:
    """Compute binomial log probabilities for trials below `SADDLE_POINT_THRESHOLD`."""
    outcomes = view_vectors(scratch)
    for t in range(len(x)):
        offset = to_vector(0.0)
        for d in range(x.shape[1]):
            value = view_vectors(x)[t, d]
            successes = outcomes[0, 2 * d] = maximum(value, 0.0)
            failures = outcomes[0, 2 * d + 1] = maximum(trials[d] - value, 0.0)
            if trials[d] > 1:
                log_factorials = take(_LOG_FACTORIALS, successes) + take(_LOG_FACTORIALS, failures)
                offset += take(_LOG_FACTORIALS, successes + failures) - log_factorials
        compute_linear_densities(outcomes, 0, coefficients, offset, out, t)


@kernel
def compute_large_binomial_densities(
    x: Floats, trials: Floats, probabilities: Floats, out: Floats
) -> None:
    """Compute binomial log probabilities in the saddle-point form."""
    for t in range(len(x)):
        for d in range(x.shape[1]):
            value, n_trials = view_vectors(x)[t, d], trials[d]
            successes = maximum(value, 0.0)
            failures = n_trials - successes
            saturated = (
                _compute_saturated_density(successes)
                + _compute_saturated_density(failures)
                - _compute_saturated_density(to_vector(n_trials))
            )
            for k in range(len(probabilities)):
                success_rate = to_vector(n_trials * probabilities[k, d])
                term = saturated + _compute_log_ratio(successes, success_rate)
                failure_rate = to_vector(n_trials * (1 - probabilities[k, d]))
                term += _compute_log_ratio(failures, failure_rate)
                add_feature_term(out, t, k, d, value, term)


@kernel
def compute_multinomial_densities(
    x: Floats, probabilities: Floats, log_probabilities: Floats, out: Floats
) -> None:
    """Compute multinomial log probabilities, conditional on the total of the observed features."""
    for t in range(len(x)):
        trials, has_missing = sum_observed_features(x, t), row_has_missing(x, t)
        is_large = any_lane(trials >= SADDLE_POINT_THRESHOLD)
        log_coefficient = (
            0.0 - _compute_saturated_density(trials) if is_large else take(_LOG_FACTORIALS, trials)
        )
        for d in range(x.shape[1]):
            count = maximum(view_vectors(x)[t, d], 0.0)
            log_coefficient += (
                _compute_saturated_density(count)
                if is_large
                else 0.0 - take(_LOG_FACTORIALS, count)
            )
        for k in range(len(log_probabilities)):
            total, observed_mass = log_coefficient, to_vector(1.0)
            if has_missing:
                observed_mass = maximum(sum_observed_probabilities(x, t, probabilities, k), 1e-300)
            if is_large:
                for d in range(x.shape[1]):
                    count = view_vectors(x)[t, d]
                    term = _compute_log_ratio(count, probabilities[k, d] / observed_mass * trials)
                    total = where(is_observed(count), total + term, total)
            else:
                for d in range(x.shape[1]):
                    count = view_vectors(x)[t, d]
                    total = where(count > 0.0, total + count * log_probabilities[k, d], total)
                if has_missing:
                    total -= trials * log(observed_mass)
            view_vectors(out)[t, k] = total


@kernel
def compute_negative_binomial_densities(
    x: Floats, table: Floats, means: Floats, sizes: Floats, size_terms: Floats,
    scratch: Floats, out: Floats,
) -> None:  # fmt: skip
    """Compute negative binomial log probabilities.

    Small counts are looked up in `table` (features, counts, states), which must cover at least 16
    counts. For larger counts x and size r, the probability is r / n times a binomial probability
    with n = x + r trials. `size_terms` holds the terms that depend only on r. `scratch` has shape
    (1, states, lanes).
    """
    for t in range(len(x)):
        for d in range(x.shape[1]):
            count = view_vectors(x)[t, d]
            look_up_rows(
                table[d], where(count < table.shape[1], count, 0.0), view_vectors(scratch), 0
            )
            exceeds_table = count >= table.shape[1]
            if any_lane(exceeds_table):
                large_count = where(exceeds_table, count, MIN_STIRLING_ARGUMENT)
                saturated = _compute_saturated_density(large_count)
                for k in range(len(means)):
                    r, n = sizes[k, d], large_count + sizes[k, d]
                    rate_ratio, inverse = n / (means[k, d] + r), 1.0 / n
                    # The terms in log(n) are those of -saturated(n) - log(n).
                    term = (
                        saturated
                        + size_terms[k, d]
                        - 0.5 * (log(n) - math.log(2 * math.pi))
                        + evaluate_polynomial(inverse * inverse, STIRLING_SERIES) * inverse
                        + r * compute_deviance(rate_ratio)
                    )
                    term += large_count * compute_deviance(rate_ratio * means[k, d] / large_count)
                    view_vectors(scratch)[0, k] = where(
                        exceeds_table, term, view_vectors(scratch)[0, k]
                    )
            for k in range(len(means)):
                add_feature_term(out, t, k, d, count, view_vectors(scratch)[0, k])


@kernel
def _sum_saturated_densities(counts: Floats, out: Floats) -> None:
    for t in range(len(counts)):
        for d in range(counts.shape[1]):
            view_vectors(out)[t, 0] += _compute_saturated_density(view_vectors(counts)[t, d])


def compute_saturated_poisson_densities(counts: Floats) -> Floats:
    """Return the (rows, 1, lanes) log density at rates equal to `counts`, which has no NaN."""
    out = np.zeros((len(counts), 1, counts.shape[2]))
    _sum_saturated_densities(counts, out)
    return out
