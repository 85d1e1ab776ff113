"""Iterative maximum likelihood estimates of shape parameters, and their special functions.

The leading terms of log Gamma and its derivatives are removed analytically to avoid cancellation.
"""

import math
from collections.abc import Callable

import numpy as np

from kakure.core.types import Floats
from kakure.kernels.compiler import gil_kernel, inline_kernel

STIRLING_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188)
MIN_STIRLING_ARGUMENT = 16
_MAX_ITERATIONS = 100


def _apply_pair_kernel(function: Callable[[Floats, Floats], None], values: Floats) -> Floats:
    """Apply a kernel with two outputs per value, and return shape (2, *values.shape)."""
    out = np.empty((2, values.size))
    function(values.flatten(), out)
    return out.reshape(2, *values.shape)


def _apply_kernel_to_copy(function: Callable[[Floats], None], values: Floats) -> Floats:
    """Apply an in-place kernel to a copy of `values`, and return the copy."""
    flat_values = values.flatten()
    function(flat_values)
    return flat_values.reshape(values.shape)


@inline_kernel
def _compute_gamma_term(a: float) -> float:
    """Return a log a - a - log Gamma(a)."""
    if a < MIN_STIRLING_ARGUMENT:
        return a * math.log(a) - a - math.lgamma(a)
    gamma_term, power = 0.5 * math.log(a / (2 * math.pi)), 1 / a
    for coefficient in STIRLING_SERIES:
        gamma_term, power = gamma_term - coefficient * power, power / a / a
    return gamma_term


@inline_kernel
def _compute_gamma_derivatives(a: float) -> tuple[float, float]:
    """Return the first two derivatives of `_compute_gamma_term`.

    The first is log a - digamma(a).
    """
    first, second, shifted = 0.0, 0.0, a
    while shifted < MIN_STIRLING_ARGUMENT:
        first, second, shifted = first + 1 / shifted, second - 1 / (shifted * shifted), shifted + 1
    if shifted > a:
        first, second = first + math.log(a / shifted), second + 1 / a - 1 / shifted
    inverse = 1 / shifted
    power, order = inverse * inverse, 1
    first, second = first + 0.5 * inverse, second - 0.5 * power
    for coefficient in STIRLING_SERIES:
        first += order * coefficient * power
        second -= order * (order + 1) * coefficient * power * inverse
        power, order = power * inverse * inverse, order + 2
    return first, second


@gil_kernel
def _compute_gamma_terms(shapes: Floats, out: Floats) -> None:
    for i in range(len(shapes)):
        out[0, i] = _compute_gamma_term(shapes[i])
        out[1, i] = _compute_gamma_derivatives(shapes[i])[0]


def compute_gamma_terms(shapes: Floats) -> Floats:
    """Return a log a - a - log Gamma(a) and its derivative, stacked on a new first axis."""
    return _apply_pair_kernel(_compute_gamma_terms, shapes)


@gil_kernel
def _invert_gamma_derivatives(values: Floats) -> None:
    for i in range(len(values)):
        target = min(max(values[i], 1e-100), 1e100)
        a = 0.5 / target
        for _ in range(6):  # Newton's method in 1 / a, in which the derivative is nearly linear.
            first, second = _compute_gamma_derivatives(a)
            a = 1 / (1 / a + (first - target) / (a * a * second))
        values[i] = a


def estimate_gamma_shapes(deviances: Floats) -> Floats:
    """Solve log a - digamma(a) = deviance for the shape a.

    Each of `deviances` is the mean of r - 1 - log r, with r = x / mean.
    """
    return _apply_kernel_to_copy(_invert_gamma_derivatives, deviances)


@inline_kernel
def _compute_beta_objective(a: float, b: float, log_x: float, log_complement: float) -> float:
    gamma_term = _compute_gamma_term(a) + _compute_gamma_term(b) - _compute_gamma_term(a + b)
    return gamma_term + a * (log_x + math.log1p(b / a)) + b * (log_complement + math.log1p(a / b))


@gil_kernel
def update_beta_shapes(
    mean_logs: Floats, free_mask: Floats, max_precisions: Floats, shapes: Floats
) -> None:
    """Update beta `shapes` (2, n) in place by Newton's method with step halving.

    `mean_logs` holds the means of log x and log(1 - x). `free_mask` is 0 for a fixed shape and 1
    otherwise. `max_precisions` is the upper bound on 1 / (1 / a + 1 / b).
    """
    for i in range(shapes.shape[1]):
        a, b = shapes[0, i], shapes[1, i]
        objective = _compute_beta_objective(a, b, mean_logs[0, i], mean_logs[1, i])
        for _ in range(_MAX_ITERATIONS):
            first_a, second_a = _compute_gamma_derivatives(a)
            first_b, second_b = _compute_gamma_derivatives(b)
            first_sum, second_sum = _compute_gamma_derivatives(a + b)
            # The gradient and the information matrix for relative changes in a and b.
            gradient_a = (
                free_mask[0, i] * a * (mean_logs[0, i] + math.log1p(b / a) + first_a - first_sum)
            )
            gradient_b = (
                free_mask[1, i] * b * (mean_logs[1, i] + math.log1p(a / b) + first_b - first_sum)
            )
            precision = 1 / (1 / a + 1 / b)
            info_aa = precision + a * a * (second_sum - second_a)
            info_bb = precision + b * b * (second_sum - second_b)
            info_ab = free_mask[0, i] * free_mask[1, i] * (a * b * second_sum - precision)
            determinant = info_aa * info_bb - info_ab * info_ab
            step_a = (info_bb * gradient_a - info_ab * gradient_b) / determinant
            step_b = (info_aa * gradient_b - info_ab * gradient_a) / determinant
            step_size, previous_objective = min(1.0, 0.9 / max(-step_a, -step_b, 0.9)), objective
            while (
                objective == previous_objective
                and step_size * (abs(step_a) + abs(step_b)) > 1e-9
                and step_size > 1e-30
            ):
                new_a, new_b = a * (1 + step_size * step_a), b * (1 + step_size * step_b)
                excess = max(1.0, 1 / (1 / new_a + 1 / new_b) / max_precisions[i])
                new_a, new_b = new_a / excess ** free_mask[0, i], new_b / excess ** free_mask[1, i]
                new_objective = _compute_beta_objective(
                    new_a, new_b, mean_logs[0, i], mean_logs[1, i]
                )
                if new_objective > objective:
                    a, b, objective = new_a, new_b, new_objective
                step_size /= 2
            if objective == previous_objective:
                break
        shapes[0, i], shapes[1, i] = a, b


@gil_kernel
def estimate_negative_binomial_size(
    counts: Floats, weights: Floats, mean: float, size: float
) -> float:
    """Return the maximum likelihood size, by a bracketed Newton's method on log(size)."""
    log_size = math.log(size)
    # Above the upper bound, the distribution equals the Poisson distribution to eight digits.
    lower, upper = min(log_size, math.log(1e-8)), max(log_size, math.log(1e8 * max(mean, 1.0)))
    for _ in range(_MAX_ITERATIONS):
        size, gradient, curvature = math.exp(log_size), 0.0, 0.0
        size_first, size_second = _compute_gamma_derivatives(size)
        for i in range(len(counts)):
            first, second = _compute_gamma_derivatives(counts[i] + size)
            residual = (counts[i] - mean) / (size + mean)
            log_ratio = (
                math.log1p(residual)
                if residual > -0.5
                else math.log((counts[i] + size) / (size + mean))
            )
            gradient += weights[i] * (size_first - first + (log_ratio - residual))
            curvature += weights[i] * (
                size_second - second + residual * residual / (counts[i] + size)
            )
        lower, upper = (log_size, upper) if gradient > 0 else (lower, log_size)
        curvature = curvature * size + gradient
        step = (
            min(max(-gradient / curvature, -2.0), 2.0)
            if curvature < 0
            else math.copysign(2.0, gradient)
        )
        step = step if lower <= log_size + step <= upper else (lower + upper) / 2 - log_size
        log_size += step
        if abs(step) < 1e-5:
            break
    return math.exp(log_size)


@inline_kernel
def _compute_bessel_pair(x: float) -> tuple[float, float]:
    """Return log I0(x) - x and 1 - I1(x) / I0(x), by their series.

    The power series is used for x < 20, and the asymptotic series otherwise.
    """
    i0_sum, n = 1.0, 0
    if x < 20:
        i0_term, i1_sum = 1.0, 1.0
        while i0_term > 1e-17 * i0_sum:
            n += 1
            i0_term *= 0.25 * x * x / (n * n)
            i0_sum, i1_sum = i0_sum + i0_term, i1_sum + i0_term / (n + 1)
        return math.log(i0_sum) - x, 1 - 0.5 * x * i1_sum / i0_sum
    i0_term, i1_term, difference = 1.0, 1.0, 0.0
    while i0_term > 1e-16 * difference and n < 2 * x:
        n += 1
        i0_term *= (2 * n - 1) ** 2 / (8 * n * x)
        i1_term *= ((2 * n - 1) ** 2 - 4) / (8 * n * x)
        i0_sum, difference = i0_sum + i0_term, difference + i0_term - i1_term
    return math.log(i0_sum) - 0.5 * math.log(2 * math.pi * x), difference / i0_sum


@gil_kernel
def _compute_bessel_terms(values: Floats, out: Floats) -> None:
    for i in range(len(values)):
        out[0, i], out[1, i] = _compute_bessel_pair(values[i])


def compute_bessel_terms(concentrations: Floats) -> Floats:
    """Return log I0(c) - c and the circular variance 1 - I1(c) / I0(c), on a new first axis."""
    return _apply_pair_kernel(_compute_bessel_terms, concentrations)


@inline_kernel
def _approximate_concentration(circular_variance: float) -> float:
    """Approximate the concentration: exact at circular variances 0 and 1, within 10% between."""
    resultant = 1 - circular_variance
    return resultant * (2 - resultant * resultant) / (circular_variance * (1 + resultant))


@gil_kernel
def _invert_circular_variances(values: Floats) -> None:
    for i in range(len(values)):
        x = approximation = _approximate_concentration(min(max(values[i], 1e-100), 1 - 1e-8))
        for _ in range(12):  # Each iteration corrects x by the approximation's relative error at x.
            x *= approximation / _approximate_concentration(_compute_bessel_pair(x)[1])
        values[i] = x


def estimate_concentrations(circular_variances: Floats) -> Floats:
    """Return the von Mises concentrations that have the given means of 1 - cos(angle - mean)."""
    return _apply_kernel_to_copy(_invert_circular_variances, circular_variances)
