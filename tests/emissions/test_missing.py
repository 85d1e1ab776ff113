"""Missing values in the numeric families."""

import numpy as np
import pandas as pd
import pytest
from family_examples import (
    FAMILY_EXAMPLES,
    build_sticky_model,
    compute_scipy_log_densities,
    sample_with_missing,
)
from numpy.testing import assert_allclose, assert_array_equal

import kakure as kk
from kakure.inference.likelihood import compute_log_densities
from kakure.inference.model_parts import get_parts


@pytest.mark.parametrize(
    "x",
    [
        [1, None, 4],
        np.array([1, pd.NA, 4], dtype=object),
        np.array([1, np.nan, 4], dtype=np.float32),
        np.ma.masked_equal([1, -9, 4], -9),
        np.ma.masked_equal(np.array([1, "n/a", 4], dtype=object), "n/a"),
        pd.Series([1, None, 4], dtype="Int64"),
    ],
)
def test_log_likelihood_is_equal_for_every_missing_value_marker(x):
    model = build_sticky_model(kk.Poisson([1, 5]))
    first, last = np.exp(compute_scipy_log_densities(model.emissions, [1, 4]))
    expected = (model.start * first) @ model.transitions @ model.transitions @ last
    assert_allclose(model.log_likelihood(x), np.log(expected))
    assert kk.baum_welch(model, x, max_iter=1).n_missing == 1


def test_diagonal_gaussian_estimates_each_column_from_its_observed_values():
    x = sample_with_missing(FAMILY_EXAMPLES["gaussian"], 200) + 1e9
    fitted = kk.fit(x, 1).model.emissions
    assert_allclose(fitted.means[0], np.nanmean(x, axis=0), rtol=1e-15)
    assert_allclose(fitted.variances[0], np.nanvar(x - 1e9, axis=0), rtol=1e-7)


def test_full_gaussian_estimates_partly_observed_column_by_regression():
    """The expected values are the closed form for a monotone missing-value pattern."""
    x = np.random.default_rng(0).multivariate_normal([1, 2], [[2, 1], [1, 1]], 100)
    slope, intercept = np.polyfit(*x[:60].T, 1)
    residual_variance = np.var(x[:60, 1] - slope * x[:60, 0])
    x[60:, 1], mean, variance = np.nan, x[:, 0].mean(), x[:, 0].var()
    initial_model = build_sticky_model(kk.Gaussian([[0, 0]], covariances=[np.eye(2)]))
    fitted = kk.baum_welch(initial_model, x, max_iter=100, tol=None).model.emissions
    assert_allclose(fitted.means[0], [mean, intercept + slope * mean])
    expected = variance * np.outer([1, slope], [1, slope]) + np.diag([0, residual_variance])
    assert_allclose(fitted.covariances[0], expected)


def test_full_gaussian_update_with_many_states_and_patterns_matches_conditioning():
    rng, n_states, n = np.random.default_rng(0), 19, 13
    factors = rng.normal(size=(n_states, n, n))
    emissions = kk.Gaussian(
        rng.normal(size=(n_states, n)), covariances=factors @ factors.mT + 99 * np.eye(n)
    )
    model, x = build_sticky_model(emissions), sample_with_missing(emissions, 60, 0.4)
    assert_allclose(
        compute_log_densities(get_parts(model).build_problem(x, None)),
        compute_scipy_log_densities(emissions, x),
        1e-12,
    )
    fitted = kk.baum_welch(model, x, max_iter=1, tol=None).model.emissions
    for k, weights in enumerate(model.posteriors(x).T):
        mean, covariance, conditional_means, conditional_covariances = (
            emissions.means[k],
            emissions.covariances[k],
            [],
            [],
        )
        for row, is_observed in zip(x, ~np.isnan(x), strict=True):
            gain = np.linalg.solve(
                covariance[is_observed][:, is_observed], covariance[is_observed]
            ).T
            conditional_means.append(mean + gain @ (row - mean)[is_observed])
            conditional_covariances.append(covariance - gain @ covariance[is_observed])
        expected = np.cov(np.transpose(conditional_means), aweights=weights, bias=True)
        assert_allclose(fitted.means[k], np.average(conditional_means, 0, weights), atol=1e-10)
        assert_allclose(
            fitted.covariances[k],
            expected + np.average(conditional_covariances, 0, weights),
            atol=1e-9,
        )


def test_update_keeps_parameters_of_unobserved_column():
    for name in "gaussian", "gamma", "negative-binomial", "student-t", "beta", "vonmises":
        emissions, x = FAMILY_EXAMPLES[name], sample_with_missing(FAMILY_EXAMPLES[name], 100)
        x[:, 1] = np.nan
        fitted = kk.baum_welch(build_sticky_model(emissions), x, max_iter=3).model.emissions
        for key, values in emissions.parameters.items():
            assert_array_equal(fitted.parameters[key][:, 1], values[:, 1])
            assert (fitted.parameters[key][:, 0] != values[:, 0]).all()


def test_variance_floor_ignores_missing_values():
    x = np.r_[np.arange(1.0, 30), [50] * 20, [np.nan] * 300]
    fit = kk.baum_welch(build_sticky_model(kk.Gaussian([10, 50], [50, 1])), x)
    assert_allclose(fit.model.emissions.variances[1], (1 / 100) ** 2)


def test_fit_of_elk_data_reaches_best_known_likelihood(shared_data_directory):
    elk = pd.read_csv(shared_data_directory / "elk_steps.csv")
    steps = kk.ZeroInflated([0.01, 0.01], kk.Gamma([0.3, 3], [1, 1]))
    emissions = kk.Independent([steps, kk.VonMises([3, 0], [1, 1])])
    fit = kk.baum_welch(
        build_sticky_model(emissions), elk[["ID", "step", "angle"]], by="ID", tol=1e-9
    )
    assert_allclose(fit.log_likelihood, -1895.6687, atol=1e-4)


@pytest.mark.parametrize(
    ("x", "family", "codes"),
    [
        (np.array([1.5, -999, 2.5]), "gaussian", [-999]),
        (np.array([1.5, -99.9, 2.5], np.float32), "gaussian", ["-99.9"]),
        ({"x": np.array([1, -1, 3])}, "poisson", -1),
        (["NA", "?", "EU"], "categorical", ["?"]),
    ],
)
def test_missing_value_codes_are_stored_and_applied(x, family, codes, tmp_path):
    fit = kk.fit(x, 1, family, missing_values=codes)
    assert (fit.n_steps, fit.n_missing) == (2, 1)
    fit.model.save(tmp_path / "model.json")
    model = kk.load(tmp_path / "model.json")
    assert model.log_likelihood(x) == pytest.approx(fit.log_likelihood)
    stream = model.stream()
    for value in x["x"] if isinstance(x, dict) else x:
        stream.update(value)
    assert stream.log_likelihood == pytest.approx(fit.log_likelihood)
