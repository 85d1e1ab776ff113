"""Autoregressions with missing lags, against the joint normal distribution and enumeration."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import build_joint_normal, compute_lag_densities, compute_last_density
from scipy import optimize, stats

import kakure as kk


def build_model(mean, slopes, variance=1.0):
    linear = kk.Linear(kk.Gaussian([mean], [variance]), [slopes], lags=len(slopes))
    return kk.HMM([1], [[1]], linear)


def remove_values(x, fraction):
    """Replace values with NaN. The seed is not `sample`'s, to be independent of the states."""
    return np.where(np.random.default_rng(1).random(x.shape) < fraction, np.nan, x)


AR2 = build_model(1, [0.9, -0.4])
X = remove_values(AR2.sample(60)[0], 0.3)


@pytest.mark.parametrize("first", [0.5, np.nan])
def test_likelihood_with_one_state_matches_joint_normal(first, layout):
    x = np.r_[first, 1.5, X]
    expected = compute_lag_densities(AR2.emissions, x)[:, 0, 0]
    assert_allclose(AR2.predictive_log_likelihoods(x), expected, atol=1e-10)


SWITCHING = kk.HMM(
    [0.5, 0.5],
    [[0.95, 0.05], [0.1, 0.9]],
    kk.Linear(kk.Gaussian([0, 5], [1, 2]), [[0.5], [0.4]], lags=1),
)


def test_likelihood_with_one_lag_and_isolated_missing_values_matches_enumeration():
    x, paths = np.array([0.3, np.nan, 6, np.nan, 9, 3]), list(product(range(2), repeat=6))
    joint = [
        np.log(0.5 * SWITCHING.transitions[path[:-1], path[1:]].prod())
        + sum(compute_last_density(SWITCHING.emissions, path, x[: t + 1]) for t in range(1, 6))
        for path in paths
    ]
    assert SWITCHING.log_likelihood(x) == pytest.approx(np.logaddexp.reduce(joint))
    assert tuple(SWITCHING.viterbi(x).states) == paths[np.argmax(joint)]


@pytest.mark.parametrize("covariance", ["diagonal", "tied"])
def test_standard_errors_with_two_states_match_finite_differences(covariance):
    x = remove_values(SWITCHING.sample(300)[0], 0.3)
    fit = kk.fit(x, 2, lags=1, covariance=covariance)
    fit = kk.baum_welch(fit.model, x, fixed=["start", "transitions"])
    model, step = fit.model, 1e-3
    parameters = model.emissions.parameters

    def compute_log_likelihood(shifts):
        variances = np.resize(shifts[4:], 2) + parameters["variances"]
        means, slopes = parameters["means"] + shifts[:2], parameters["slopes"] + shifts[2:4, None]
        emissions = model.emissions.with_parameters(means=means, slopes=slopes, variances=variances)
        return kk.HMM(model.start, model.transitions, emissions).log_likelihood(x)

    axes = step * np.eye(fit.n_parameters)
    differences = [
        [
            compute_log_likelihood(a + b)
            - compute_log_likelihood(a - b)
            - compute_log_likelihood(b - a)
            + compute_log_likelihood(-a - b)
            for b in axes
        ]
        for a in axes
    ]
    errors = np.sqrt(np.linalg.inv(-np.array(differences) / (4 * step**2)).diagonal())
    intervals = fit.intervals()
    actual = np.concatenate(
        [intervals[name].error.ravel() for name in ("means", "slopes", "variances")]
    )
    assert_allclose(actual[: len(errors)], errors, rtol=1e-3)


def test_random_walk_across_time_gap_has_summed_variance():
    model, columns = build_model(0.5, [1.0], 2), {"t": [0, 1, 5001], "x": [0, 1, 2400]}
    actual = model.predictive_log_likelihoods(columns, time="t")[-1]
    assert actual == pytest.approx(stats.norm.logpdf(2400, 1 + 0.5 * 5000, np.sqrt(2 * 5000)))


def test_explosive_state_does_not_overflow_posteriors_or_fit():
    emissions = kk.Linear(kk.Gaussian([0, 0], [1, 1]), [[0.5], [3.0]], lags=1)
    model = kk.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], emissions)
    x = np.r_[np.nan, AR2.sample(50)[0], np.full(900, np.nan), AR2.sample(50, seed=1)[0]]
    assert model.posteriors(x)[950, 0] == pytest.approx(1)
    assert (np.diff(kk.baum_welch(model, x, max_iter=20).history) >= 0).all()


def test_fit_and_standard_errors_match_direct_maximization():
    x = np.r_[0.5, 1.5, X]
    observed_indices = 2 + np.flatnonzero(~np.isnan(X))

    def compute_loss(vector):
        linear = build_model(vector[0], vector[1:3], vector[3]).emissions
        mean, covariance = build_joint_normal(linear, [0] * len(x), x, None)
        return -stats.multivariate_normal.logpdf(
            x[observed_indices],
            mean[observed_indices],
            covariance[np.ix_(observed_indices, observed_indices)],
        )

    bounds = [(0, 2), (0.3, 1.1), (-0.7, -0.1), (0.3, 3)]
    best = optimize.minimize(compute_loss, [1, 0.9, -0.4, 1], bounds=bounds, tol=1e-12)
    fit = kk.fit(x, 1, lags=2)
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-5)
    assert_allclose(fit.model.emissions.slopes[0], best.x[1:3], atol=1e-3)
    hessian = optimize.approx_fprime(
        best.x, lambda v: optimize.approx_fprime(v, compute_loss, 1e-5), 1e-4
    )
    errors = np.sqrt(np.linalg.inv(hessian).diagonal())
    assert_allclose(fit.intervals()["slopes"].error[0], errors[1:3], rtol=0.01)


def test_switching_coefficients_are_recovered_with_a_quarter_missing():
    x = remove_values(SWITCHING.sample(100_000)[0], 0.25)
    fitted = kk.baum_welch(SWITCHING, x, tol=1e-3).model.emissions
    assert_allclose(fitted.slopes[:, 0], [0.5, 0.4], atol=0.012)
    assert_allclose(fitted.intercepts, [0, 5], atol=0.08)


@pytest.mark.parametrize(("drift", "slope"), [(0.5, 1), (0, 1.02)])
def test_missing_first_value_does_not_change_the_fit_of_a_trend(drift, slope):
    x = [100.0]
    for noise in np.random.default_rng(0).normal(size=200):
        x.append(drift + slope * x[-1] + noise)
    complete, fit = kk.fit(x, 1, lags=1), kk.fit([np.nan, *x], 1, lags=1)
    assert fit.n_steps == complete.n_steps + 1
    actual, expected = fit.model.emissions, complete.model.emissions
    assert_allclose(actual.slopes, expected.slopes, atol=1e-5)
    assert_allclose(actual.at_origin.variances, expected.at_origin.variances, rtol=1e-3)


def test_search_on_a_subsample_fits_an_autoregression():
    x = SWITCHING.sample(70_000)[0]
    x[100::500] = np.nan
    assert_allclose(kk.fit(x, 2, lags=1).model.emissions.slopes[:, 0], [0.5, 0.4], atol=0.02)


def test_bic_selects_no_lags_for_white_noise():
    x = remove_values(np.random.default_rng(0).normal(size=2000), 0.1)
    assert np.argmin([kk.fit(x[4 - lags :], 1, lags=lags).bic for lags in range(5)]) == 0


def test_fit_with_no_complete_lag_estimates_the_process():
    x = build_model(2, [0.8]).sample(6000)[0]
    x[1::2] = np.nan
    fit = kk.fit(x, 1, lags=1)
    assert (fit.n_steps, fit.n_missing) == (2999, 3000)
    assert abs(fit.model.emissions.slopes.item()) == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize("model", [AR2, SWITCHING])
def test_residuals_after_missing_values_are_standard_normal(model):
    x = remove_values(model.sample(20_000)[0], 0.3)
    residuals = kk.residuals(model, x)[2:]
    assert (np.isnan(residuals) == np.isnan(x[2:])).all()
    residuals_after_missing = residuals[np.isnan(x[1:-1]) & ~np.isnan(x[2:])]
    assert stats.kstest(residuals_after_missing, "norm").pvalue > 1e-3


def test_forecast_integrates_out_a_missing_last_value():
    forecast = build_model(1, [0.5]).forecast([0, 4, np.nan], 2)
    assert_allclose(forecast.mean, [2.5, 2.25])
    assert forecast.sample(20_000)[0][:, 0].var() == pytest.approx(1.25, rel=0.04)
