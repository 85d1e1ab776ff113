"""A Kalman filter over the missing lags of one state's autoregression, and its adjoint.

A scored step gets one log density for each state that the step itself may be in.

With n features and m = lags * n, the filter's state is the last m values, newest first. A `Normal`
is a (mean, covariance) pair, either of those values (`lags`) or of the n new values followed by
them (`joint`).

`FilterRows` holds the steps that have a missing value or a missing lag:

    values (rows, terms + n)   covariate terms, lag terms, then the observation with NaN
    is_first (rows,)           whether the filter restarts from the row's own lag terms
    n_skipped (rows,)          unobserved steps between the previous row and this one
    is_modelled (rows, n)      the observed values for which the filter computes densities
"""

import math

from kakure.core.types import Floats, Integers, Mask
from kakure.kernels.compiler import inline_kernel, kernel

type Normal = tuple[Floats, Floats]
type FilterRows = tuple[Floats, Mask, Integers, Mask]
# Mean, coefficients, covariance, and the center of the lag terms.
type StateParameters = tuple[Floats, Floats, Floats, Floats]
type StackedParameters = StateParameters  # All but the center have a leading axis of states.
type GradientSums = tuple[Floats, Floats, Floats]

_CONVERGENCE_TOLERANCE = 1e-15
# Prediction of an explosive process stops at this ratio to the noise variance, before cancellation
# loses all digits.
_MAX_VARIANCE_RATIO = 1e12
_WEIGHT_DECAY = 0.95


@inline_kernel
def _select_state(all_parameters: StackedParameters, state: int) -> StateParameters:
    """Return the parameters of one state."""
    return (
        all_parameters[0][state],
        all_parameters[1][state],
        all_parameters[2][state],
        all_parameters[3],
    )


@inline_kernel
def _reset_lags(row: Floats, parameters: StateParameters, lags: Normal) -> None:
    """Set `lags` to the lag terms of `row`, with zero covariance."""
    center, first_lag = parameters[3], parameters[1].shape[1] - len(parameters[3])
    for i in range(len(center)):
        lags[0][i] = row[first_lag + i] + center[i]
        for j in range(len(center)):
            lags[1][i, j] = 0.0


@inline_kernel
def _predict_step(row: Floats, parameters: StateParameters, lags: Normal, joint: Normal) -> None:
    """Compute the `joint` moments of the next observation and the `lags`."""
    mean, coefficients, covariance, center = parameters
    n, m = len(mean), len(center)
    first_lag = coefficients.shape[1] - m
    for d in range(n):
        total = mean[d]
        for j in range(first_lag):
            total += coefficients[d, j] * row[j]
        for j in range(m):
            total += coefficients[d, first_lag + j] * (lags[0][j] - center[j])
            cross_covariance = 0.0
            for i in range(m):
                cross_covariance += coefficients[d, first_lag + i] * lags[1][j, i]
            joint[1][d, n + j] = joint[1][n + j, d] = cross_covariance
        joint[0][d] = total
        for e in range(d + 1):
            total = covariance[d, e]
            for j in range(m):
                total += joint[1][d, n + j] * coefficients[e, first_lag + j]
            joint[1][d, e] = joint[1][e, d] = total
    for i in range(m):
        joint[0][n + i] = lags[0][i]
        for j in range(m):
            joint[1][n + i, n + j] = lags[1][i, j]


@inline_kernel
def _condition_on_row(
    row: Floats, is_modelled: Mask, parameters: StateParameters, joint: Normal, gains: Floats
) -> float:
    """Condition on each observed feature, and return the log density of the modelled ones.

    gains[d] receives the Kalman gain, the innovation's variance and the innovation.
    """
    mean, covariance = joint
    n, size, log_density = len(parameters[0]), len(mean), 0.0
    for d in range(n):
        value = row[len(row) - n + d]
        if math.isnan(value):
            continue
        variance = max(covariance[d, d], parameters[2][d, d] / _MAX_VARIANCE_RATIO)
        innovation = value - mean[d]
        if is_modelled[d]:
            log_density -= 0.5 * (math.log(2 * math.pi * variance) + innovation**2 / variance)
        gains[d, size], gains[d, size + 1] = variance, innovation
        for i in range(size):
            gains[d, i] = covariance[d, i] / variance
        for i in range(size):
            mean[i] += gains[d, i] * innovation
            for j in range(size):
                covariance[i, j] -= gains[d, i] * gains[d, j] * variance
        mean[d] = value
        for i in range(size):
            covariance[d, i] = covariance[i, d] = 0.0
    return log_density if log_density > -math.inf else -math.inf


@inline_kernel
def _copy_leading(source: Normal, target: Normal) -> bool:
    """Copy the first values of `source`, and return whether `target` changed beyond rounding."""
    has_changed = False
    for i in range(len(target[0])):
        scale = abs(source[0][i]) + math.sqrt(abs(source[1][i, i]))
        has_changed |= abs(source[0][i] - target[0][i]) > _CONVERGENCE_TOLERANCE * scale
        has_changed |= (
            abs(source[1][i, i] - target[1][i, i]) > _CONVERGENCE_TOLERANCE * source[1][i, i]
        )
        target[0][i] = source[0][i]
        for j in range(len(target[0])):
            target[1][i, j] = source[1][i, j]
    return has_changed


@kernel
def run_filter(
    rows: FilterRows, all_parameters: StackedParameters, state: int, lags: Normal, joint: Normal,
    gains: Floats, n_predicted: Integers, predictions: Floats, log_densities: Floats,
) -> None:  # fmt: skip
    """Compute `log_densities` (rows, states) for the scored rows, given the previous `state`.

    The filter assumes `state` at all earlier steps. Unless it is empty, `predictions`
    (rows, states, 2, n) receives their means and variances. `lags` is the filter's initial state on
    input and its final state on output. Skipped steps are predicted only until `lags` is
    stationary, and `n_predicted` receives their count.
    """
    values, is_first, n_skipped, is_modelled = rows
    parameters = _select_state(all_parameters, state)
    n_states = len(all_parameters[0])
    for t in range(len(values)):
        if is_first[t]:
            _reset_lags(values[t], parameters, lags)
        n_predicted[t], is_active = 0, True
        while is_active and n_predicted[t] < n_skipped[t]:
            _predict_step(values[t], parameters, lags, joint)
            is_active = _copy_leading(joint, lags)
            n_predicted[t] += 1
            for d in range(len(parameters[0])):
                is_active &= joint[1][d, d] < _MAX_VARIANCE_RATIO * parameters[2][d, d]
        # `state` is processed last, so that the filter continues from its result.
        for offset in range(1 if is_modelled[t].any() else n_states, n_states + 1):
            k = (state + offset) % n_states
            _predict_step(values[t], _select_state(all_parameters, k), lags, joint)
            for d in range(len(parameters[0]) if len(predictions) else 0):
                predictions[t, k, 0, d], predictions[t, k, 1, d] = joint[0][d], joint[1][d, d]
            other_parameters = _select_state(all_parameters, k)
            log_densities[t, k] = _condition_on_row(
                values[t], is_modelled[t], other_parameters, joint, gains
            )
        _copy_leading(joint, lags)


@inline_kernel
def _backpropagate_condition(
    row: Floats, is_modelled: Mask, gains: Floats, weight: float, adjoint: Normal
) -> bool:
    """Backpropagate `adjoint` through `_condition_on_row`; return whether a feature is missing."""
    mean_adjoint, covariance_adjoint = adjoint
    n, size, has_missing = len(gains), len(mean_adjoint), False
    for d in range(n - 1, -1, -1):
        if math.isnan(row[len(row) - n + d]):
            has_missing = True
            continue
        variance = gains[d, size]
        score = gains[d, size + 1] / variance
        # Multiplying by L = I - gain e_d' changes only entry, row and column d.
        total = 0.0
        for i in range(size):
            total += gains[d, i] * mean_adjoint[i]
        mean_adjoint[d] -= total
        for i in range(size):
            total = 0.0
            for j in range(size):
                total += covariance_adjoint[i, j] * gains[d, j]
            covariance_adjoint[i, d] -= total
        total = 0.0
        for i in range(size):
            total += gains[d, i] * covariance_adjoint[i, d]
        diagonal_entry = covariance_adjoint[d, d] - total + mean_adjoint[d] * score
        for i in range(size):
            covariance_adjoint[d, i] = covariance_adjoint[i, d] = (
                covariance_adjoint[i, d] + mean_adjoint[i] * score / 2
            )
        covariance_adjoint[d, d] = (
            diagonal_entry + is_modelled[d] * weight * (score * score - 1 / variance) / 2
        )
        mean_adjoint[d] += is_modelled[d] * weight * score
    return has_missing


@inline_kernel
def _backpropagate_predict(
    row: Floats, parameters: StateParameters, lags: Normal, weight: float, adjoint: Normal,
    product: Floats, sums: GradientSums,
) -> None:  # fmt: skip
    """Add one step to `sums`, and backpropagate `adjoint` to the previous step's `joint`."""
    coefficients, center = parameters[1], parameters[3]
    mean_adjoint, covariance_adjoint = adjoint
    coefficient_gradient, noise_gradient, second_moments = sums
    n, m = len(coefficients), len(center)
    first_lag = coefficients.shape[1] - m
    terms = product[n + m]
    terms[0] = 1.0
    for j in range(first_lag + m):
        terms[1 + j] = row[j] if j < first_lag else lags[0][j - first_lag] - center[j - first_lag]
    for i in range(1 + first_lag + m):
        for j in range(1 + first_lag + m):
            second_moments[i, j] += weight * terms[i] * terms[j]
    # product = covariance_adjoint T, where T stacks the lag coefficients on the identity.
    for i in range(n + m):
        for j in range(m):
            total = covariance_adjoint[i, n + j]
            for d in range(n):
                total += covariance_adjoint[i, d] * coefficients[d, first_lag + j]
            product[i, j] = total
    for d in range(n):
        for j in range(1 + first_lag + m):
            coefficient_gradient[d, j] += mean_adjoint[d] * terms[j]
        for j in range(m):
            for i in range(m):
                coefficient_gradient[d, 1 + first_lag + j] += 2 * product[d, i] * lags[1][j, i]
        for e in range(n):
            noise_gradient[d, e] += covariance_adjoint[d, e]
    for i in range(m):
        terms[i] = mean_adjoint[n + i]
        for d in range(n):
            terms[i] += coefficients[d, first_lag + i] * mean_adjoint[d]
        for j in range(m):
            second_moments[1 + first_lag + i, 1 + first_lag + j] += weight * lags[1][i, j]
    for i in range(n + m):
        mean_adjoint[i] = terms[i] if i < m else 0.0
        for j in range(n + m):
            total = 0.0
            if i < m and j < m:
                total = product[n + i, j]
                for d in range(n):
                    total += coefficients[d, first_lag + i] * product[d, j]
            covariance_adjoint[i, j] = total


@inline_kernel
def _clear_moments(normal: Normal) -> None:
    for i in range(len(normal[0])):
        normal[0][i] = 0.0
        for j in range(len(normal[0])):
            normal[1][i, j] = 0.0


@inline_kernel
def _add_moments(target: Normal, source: Normal) -> None:
    for i in range(len(target[0])):
        target[0][i] += source[0][i]
        for j in range(len(target[0])):
            target[1][i, j] += source[1][i, j]


@kernel
def run_adjoint(
    rows: FilterRows, all_parameters: StackedParameters, state: int, weights: Floats,
    bounds: Integers,
    tape: Normal, gains: Floats, joint: Normal, branch: Normal, product: Floats, sums: GradientSums,
) -> None:  # fmt: skip
    """Accumulate the gradient of `run_filter`'s log densities times `weights` (rows, states).

    Rows bounds[i] to bounds[i + 1] lie between two restarts, and `rows` has `n_predicted` instead
    of `n_skipped`. `tape` and `gains` need one entry per step of the longest such range, plus one.
    For each state, `sums` receives the gradient with respect to (mean, coefficients), the gradient
    with respect to the covariance, and the second moments of (1, terms). In the second moments, a
    step with a missing value takes the weight of the later steps that depend on it.
    """
    (values, _, n_skipped, is_modelled), parameters = rows, _select_state(all_parameters, state)
    state_sums = sums[0][state], sums[1][state], sums[2][state]
    for index in range(len(bounds) - 1):
        step, stop = 0, bounds[index]
        _reset_lags(values[stop], parameters, (tape[0][0], tape[1][0]))
        while stop < bounds[index + 1]:
            for repeat in range(n_skipped[stop] + 1):
                _predict_step(values[stop], parameters, (tape[0][step], tape[1][step]), joint)
                log_density = 0.0
                if repeat == n_skipped[stop]:
                    log_density = _condition_on_row(
                        values[stop], is_modelled[stop], parameters, joint, gains[step]
                    )
                step += 1
                _copy_leading(joint, (tape[0][step], tape[1][step]))
            # Stop at the first row where the filter overflows.
            if not (log_density > -1e100 and joint[1][0, 0] + abs(joint[0][0]) < 1e200):
                step -= n_skipped[stop] + 1
                break
            stop += 1
        _clear_moments(joint)
        weight = 0.0
        for t in range(stop - 1, bounds[index] - 1, -1):
            weight *= _backpropagate_condition(
                values[t], is_modelled[t], gains[step - 1], 0.0, joint
            )
            for repeat in range(n_skipped[t] + 1):
                step -= 1
                lags, total = (tape[0][step], tape[1][step]), 0.0
                _backpropagate_predict(
                    values[t], parameters, lags, weight, joint, product, state_sums
                )
                for k in range(weights.shape[1] if repeat == 0 and is_modelled[t].any() else 0):
                    if weights[t, k] > 0:
                        other_parameters = _select_state(all_parameters, k)
                        other_sums = (sums[0][k], sums[1][k], sums[2][k])
                        _predict_step(values[t], other_parameters, lags, branch)
                        _condition_on_row(
                            values[t], is_modelled[t], other_parameters, branch, gains[-1]
                        )
                        _clear_moments(branch)
                        _backpropagate_condition(
                            values[t], is_modelled[t], gains[-1], weights[t, k], branch
                        )
                        _backpropagate_predict(
                            values[t],
                            other_parameters,
                            lags,
                            weights[t, k],
                            branch,
                            product,
                            other_sums,
                        )
                        _add_moments(joint, branch)
                        total += weights[t, k]
                weight = _WEIGHT_DECAY * max(weight, total)
