"""Fixed values and priors for a regression's intercepts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import kakure as kk

RNG = np.random.default_rng(0)
Z = RNG.normal(10, 1, 300)
X = 5 + 2 * Z + RNG.normal(size=300)


@pytest.mark.parametrize("intercept", [0, -3])
def test_fixed_intercept_gives_constrained_least_squares_slope(intercept):
    fit = kk.fit(X, 1, covariates=Z, fixed={"intercepts": [intercept]})
    assert fit.model.emissions.intercepts.item() == intercept
    assert fit.model.emissions.slopes.item() == pytest.approx(Z @ (X - intercept) / (Z @ Z))
    assert fit.n_parameters == 2
    assert fit.intervals()["intercepts"].status.item() == "fixed"


def test_free_intercept_converges_in_one_update_when_another_is_fixed():
    years, labels = 2000 + Z, np.repeat([0, 1], 150)
    fit = kk.fit(X, labels=labels, covariates=years, fixed={"intercepts": [0, None]}, max_iter=1)
    expected = np.polynomial.Polynomial.fit(years[150:], X[150:], 1).convert().coef
    emissions = fit.model.emissions
    assert_allclose([emissions.intercepts[1], emissions.slopes[1, 0]], expected, rtol=1e-6)


def test_intercept_prior_equals_pseudo_observations_at_zero():
    emissions = kk.fit(X, 1, covariates=Z, priors={"intercepts": kk.Prior(1, 4)}).model.emissions
    slope, intercept = np.polyfit(np.r_[Z, [0] * 4], np.r_[X, [1] * 4], 1)
    assert_allclose([emissions.intercepts.item(), emissions.slopes.item()], [intercept, slope])


@pytest.mark.parametrize(("family", "inverse"), [("poisson", np.exp), ("bernoulli", special.expit)])
def test_fixed_intercept_is_on_the_scale_of_the_link(family, inverse):
    y = np.random.default_rng(1).binomial(1, 0.6, 300)
    expected = optimize.brentq(lambda slope: Z @ (y - inverse(0.5 + slope * Z)), -1, 1)
    emissions = kk.fit(y, 1, family, covariates=Z, fixed={"intercepts": [0.5]}).model.emissions
    assert emissions.intercepts.item() == pytest.approx(0.5)
    assert emissions.slopes.item() == pytest.approx(expected, abs=1e-5)


def test_baum_welch_keeps_fixed_intercept_with_nonzero_origin():
    model = kk.HMM([1], [[1]], kk.Linear(kk.Gaussian([12], [1]), [[1]], origin=[10]))
    emissions = kk.baum_welch(model, X, covariates=Z, fixed="intercepts").model.emissions
    assert emissions.intercepts.item() == 2
    assert emissions.slopes.item() == pytest.approx(Z @ (X - 2) / (Z @ Z))


def test_autoregression_with_zero_intercept_matches_least_squares():
    emissions = kk.fit(X, 1, lags=1, fixed={"intercepts": [0]}).model.emissions
    assert emissions.slopes.item() == pytest.approx(X[:-1] @ X[1:] / (X[:-1] @ X[:-1]))


def test_fixed_intercepts_raise_without_regression_or_with_means_prior():
    with pytest.raises(kk.InputError, match="these have none"):
        kk.fit(X, 1, fixed={"intercepts": [0]})
    with pytest.raises(kk.InputError, match="are one parameter"):
        kk.fit(X, 1, covariates=Z, fixed={"intercepts": [0]}, priors={"means": kk.Prior(0)})


def test_fixed_intercept_outside_link_range_raises():
    model = kk.HMM([1], [[1]], kk.GeneralizedLinear(kk.Poisson([3]), [[0.5]], origin=[2020]))
    with pytest.raises(kk.InputError, match=r"an intercept is -1009.*Subtract a typical value"):
        kk.baum_welch(model, [2, 3, 5], covariates=[2019, 2020, 2021], fixed="intercepts")
