"""Densities and statistics of the steps of an autoregression that have a missing lag.

The density of such a step also depends on the previous state, whose coefficients are used to filter
the missing values. docs/formulas.md describes the method.
"""

from functools import reduce

import numpy as np
from numpy.typing import NDArray

from kakure.core.errors import InputError
from kakure.core.types import Floats, Integers
from kakure.data.missing_lags import MissingLags
from kakure.emissions.inputs import FilteredLags, LagState
from kakure.emissions.numeric import Moments
from kakure.emissions.parametric import pad_count
from kakure.kernels.emissions import kalman
from kakure.kernels.recursions.tables import MIN_EXPECTED_COUNT

_MAX_TAPE_FLOATS = 2**28
# A diffuse value's density is normalized over a million standard deviations on each side.
_LOG_RANGE = 14.0


def _create_normal(*shape: int) -> kalman.Normal:
    return np.zeros(shape), np.zeros((*shape, shape[-1]))


def filter_lags(
    models: kalman.StackedParameters,
    missing_lags: MissingLags,
    initial: LagState | None,
    keeps_predictions: bool,
) -> FilteredLags:
    """Filter the rows in each state. With `initial`, the first row continues from there."""
    (n_states, n), n_rows, m = models[0].shape, len(missing_lags.steps), len(models[3])
    state = LagState(*(map(np.array, initial) if initial else _create_normal(n_states, m)))
    log_densities = np.zeros((n_states, n_rows, n_states))
    predictions = np.zeros((n_states, n_rows * keeps_predictions, n_states, 2, n))
    n_predicted, gains = np.empty((n_states, n_rows), np.int64), np.empty((n, n + m + 2))
    rows = (
        missing_lags.values,
        missing_lags.is_first,
        missing_lags.n_skipped,
        missing_lags.is_modelled,
    )
    for k in range(n_states):
        kalman.run_filter(
            rows, models, k, (state.means[k], state.covariances[k]), _create_normal(n + m), gains,
            n_predicted[k], predictions[k], log_densities[k],
        )  # fmt: skip
    diffuse_rows, _, _, widths = _find_diffuse_values(models, missing_lags)
    np.add.at(log_densities.swapaxes(0, 1), diffuse_rows, -np.log(2 * _LOG_RANGE * widths)[:, None])
    return FilteredLags(log_densities.swapaxes(0, 1), predictions, n_predicted, state)


def _find_diffuse_values(
    models: kalman.StackedParameters, missing_lags: MissingLags
) -> tuple[NDArray[np.intp], NDArray[np.intp], Floats, Floats]:
    """Return each diffuse value's row and feature, and per state sigma and sigma + |x - origin|.

    Such a value has no observed history, and a stationary prior would be wrong for a process near
    a unit root. Its density is therefore inversely proportional to sigma + |x - origin|.
    """
    rows, features = missing_lags.is_diffuse.nonzero()
    deviations = np.sqrt(models[2][:, features, features].T)
    distances = abs(missing_lags.observations[rows, features] - models[3][features])
    return rows, features, deviations, deviations + distances[:, None]


def compute_missing_lag_moments(
    models: kalman.StackedParameters,
    missing_lags: MissingLags,
    n_predicted: Integers,
    counts: Floats,
) -> Moments:
    """Return (terms, features) moments whose Gaussian likelihood has these steps' gradient."""
    n_states, n, n_terms = models[1].shape
    shape = n_states, n_terms + n
    moments = Moments(np.zeros(shape), np.zeros(shape), np.zeros((*shape, pad_count(shape[1]))))
    gradients = _compute_gradients(models, missing_lags, n_predicted, counts)
    for k, state_values in enumerate(zip(*models[:3], *gradients, strict=True)):
        mean, slopes, covariance, coefficient_gradient, covariance_gradient, products = state_values
        if not ((weight := products[0, 0]) > MIN_EXPECTED_COUNT and np.isfinite(products).all()):
            continue
        term_means = products[0, 1:] / weight
        term_scatter = products[1:, 1:] - weight * np.outer(term_means, term_means)
        # The sums of the residuals e, of e times the terms and of e e' follow from the gradient.
        residual_sums = covariance @ coefficient_gradient
        cross_scatter = residual_sums[:, 1:] - np.outer(residual_sums[:, 0], term_means)
        # The gradient also flows through the filter, where `term_scatter` may be singular.
        term_scatter += cross_scatter.T @ np.linalg.solve(weight * covariance, cross_scatter)
        change = 2 * covariance @ covariance_gradient @ covariance
        explained = np.outer(residual_sums[:, 0], residual_sums[:, 0]) / weight
        explained += cross_scatter @ np.linalg.pinv(term_scatter, hermitian=True) @ cross_scatter.T
        damping = _find_damping(weight * covariance, change, explained)
        weight, term_scatter = damping * weight, damping * term_scatter
        mean_error = residual_sums[:, 0] / weight
        residual_scatter = weight * (covariance - np.outer(mean_error, mean_error)) + change
        to_features = np.block([[np.eye(n_terms), np.zeros((n_terms, n))], [slopes, np.eye(n)]])
        scatter = np.block([[term_scatter, cross_scatter.T], [cross_scatter, residual_scatter]])
        moments.weights[k] = weight
        moments.means[k] = np.append(term_means, mean + slopes @ term_means + mean_error)
        moments.scatter[k, :, : shape[1]] = to_features @ scatter @ to_features.T
    return moments


def _find_damping(scatter: Floats, change: Floats, explained: Floats) -> float:
    """Return the factor on the weight that keeps the residual scatter positive semidefinite.

    A larger weight does not change the gradient, and shortens the update.
    """
    inverse_factor, damping = np.linalg.inv(np.linalg.cholesky(scatter)), 1.0
    change, explained = (inverse_factor @ a @ inverse_factor.T for a in (change, explained))
    while np.linalg.eigvalsh(change - explained / damping)[0] < -damping * (1 + 1e-6):
        damping *= 2
    return damping


def _compute_gradients(
    models: kalman.StackedParameters,
    missing_lags: MissingLags,
    n_predicted: Integers,
    counts: Floats,
) -> kalman.GradientSums:
    (n_states, n, n_terms), m = models[1].shape, len(models[3])
    bounds = np.append(np.flatnonzero(missing_lags.is_first), len(missing_lags.steps))
    n_steps = 1 + int(np.add.reduceat(n_predicted + 1, bounds[:-1], axis=1).max())
    if n_steps * m * m > _MAX_TAPE_FLOATS:
        raise InputError(
            f"{n_steps:,} consecutive steps have a missing value or lag, which is too many "
            f"for {m:,} lag terms.",
            argument="lags",
            hint="Use fewer lags.",
        )
    size = n_terms + 1
    sums = (
        np.zeros((n_states, n, size)),
        np.zeros((n_states, n, n)),
        np.zeros((n_states, size, size)),
    )
    tape, gains = _create_normal(n_steps, m), np.empty((n_steps, n, n + m + 2))
    for k in range(n_states):
        rows = missing_lags.values, missing_lags.is_first, n_predicted[k], missing_lags.is_modelled
        kalman.run_adjoint(
            rows, models, k, counts[:, k].copy(), bounds, tape, gains, _create_normal(n + m),
            _create_normal(n + m), np.empty((n + m + 1, size)), sums,
        )  # fmt: skip
    diffuse_rows, features, deviations, widths = _find_diffuse_values(models, missing_lags)
    weights = counts[diffuse_rows].sum(axis=1)
    np.add.at(sums[1].T, (features, features), -weights / (2 * deviations * widths))
    sums[2][:, 0, 0] += weights.sum(axis=0)
    return sums


def split_pair_densities(log_densities: Floats) -> tuple[Floats, Floats]:
    """Return (rows, from, to) log densities as their (rows, to) maxima and the remainders."""
    maxima = reduce(np.maximum, log_densities.swapaxes(0, 1))
    return maxima, log_densities - np.where(maxima > -np.inf, maxima, 0)[:, None]
