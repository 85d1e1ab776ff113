"""Families at extreme parameters, in extreme units, and on degenerate data."""

import math
from decimal import Decimal, localcontext

import numpy as np
import pytest
from family_examples import FAMILY_EXAMPLES, build_sticky_model, sample_with_missing
from numpy.testing import assert_allclose
from scipy import special, stats

import kakure as kk

PI = Decimal("3.14159265358979323846264338327950288419716939937511")


def compute_log_gamma(a):
    """Return log Gamma(a) to about 20 decimal places, by Stirling's series."""
    log_shift = 0
    while a < 1000:
        log_shift, a = log_shift + a.ln(), a + 1
    series = 1 / (12 * a) - 1 / (360 * a**3) + 1 / (1260 * a**5)
    return (a - Decimal("0.5")) * a.ln() - a + (2 * PI).ln() / 2 + series - log_shift


def compute_poisson_logpmf(x, rate):
    return x * rate.ln() - rate - compute_log_gamma(x + 1)


def compute_binomial_logpmf(x, p, n):
    log_coefficient = (
        compute_log_gamma(n + 1) - compute_log_gamma(x + 1) - compute_log_gamma(n - x + 1)
    )
    return log_coefficient + x * p.ln() + (n - x) * (1 - p).ln()


def compute_negative_binomial_logpmf(x, mean, size):
    return (size / (x + size)).ln() + compute_binomial_logpmf(x, mean / (mean + size), x + size)


def compute_gamma_logpdf(x, mean, a):
    return a * (a / mean).ln() + (a - 1) * x.ln() - a * x / mean - compute_log_gamma(a)


def compute_beta_logpdf(x, a, b):
    return (
        compute_log_gamma(a + b)
        - compute_log_gamma(a)
        - compute_log_gamma(b)
        + (a - 1) * x.ln()
        + (b - 1) * (1 - x).ln()
    )


def compute_student_t_logpdf(x, location, scale, n):
    log_normalizer = (
        compute_log_gamma((n + 1) / 2) - compute_log_gamma(n / 2) - (n * PI).ln() / 2 - scale.ln()
    )
    return log_normalizer - (n + 1) / 2 * (1 + ((x - location) / scale) ** 2 / n).ln()


CLOSED_FORM_CASES = [
    (kk.Poisson, compute_poisson_logpmf, 4095, [4000]),
    (kk.Poisson, compute_poisson_logpmf, 1e12 + 1e6, [1e12]),
    (kk.Binomial, compute_binomial_logpmf, 3e11 + 4e5, [0.3, 1e12]),
    (kk.Binomial, compute_binomial_logpmf, 0, [1e-12, 1e12]),
    (kk.Binomial, compute_binomial_logpmf, 1e12 - 3, [1 - 2**-39, 1e12]),
    (kk.NegativeBinomial, compute_negative_binomial_logpmf, 7, [5, 1e14]),
    (kk.NegativeBinomial, compute_negative_binomial_logpmf, 4000, [4100, 1e9]),
    (kk.NegativeBinomial, compute_negative_binomial_logpmf, 1e12 + 2e6, [1e12, 1e12]),
    (kk.NegativeBinomial, compute_negative_binomial_logpmf, 1e9, [3, 1e-8]),
    (kk.NegativeBinomial, compute_negative_binomial_logpmf, 500, [0.01, 2]),
    (kk.Gamma, compute_gamma_logpdf, 7.000005, [7, 1e12]),
    (kk.Gamma, compute_gamma_logpdf, 1e-300, [7, 1e-3]),
    (kk.Gamma, compute_gamma_logpdf, 1.01e100, [1e100, 4000]),
    (kk.Beta, compute_beta_logpdf, 0.2500003, [1e12, 3e12]),
    (kk.Beta, compute_beta_logpdf, 1e-12, [2, 3e12]),
    (kk.Beta, compute_beta_logpdf, 1 - 2**-53, [1e-3, 1e-4]),
    (kk.StudentT, compute_student_t_logpdf, 1e9 + 2, [1e9, 1.5, 1e15]),
    (kk.StudentT, compute_student_t_logpdf, 1e100, [0, 1e-20, 1e-3]),
]


def compute_log_density(emissions, *x):
    return build_sticky_model(emissions).log_likelihood(np.array([x]))


@pytest.mark.parametrize(("family_class", "formula", "x", "parameters"), CLOSED_FORM_CASES)
def test_log_density_matches_50_digit_formula(family_class, formula, x, parameters):
    with localcontext(prec=50):
        expected = float(formula(*map(Decimal, [x, *parameters])))
    assert_allclose(
        compute_log_density(family_class(*([p] for p in parameters)), x), expected, rtol=2e-11
    )


def test_multinomial_with_1e12_trials_matches_50_digit_formula():
    with localcontext(prec=50):
        expected = float(compute_binomial_logpmf(*map(Decimal, (2.5e11 + 4e5, 0.25, 1e12))))
    actual = compute_log_density(
        kk.Multinomial([[0.125, 0.5, 0.375]]), 2.5e11 + 4e5, np.nan, 7.5e11 - 4e5
    )
    assert_allclose(actual, expected, rtol=2e-11)


@pytest.mark.parametrize("concentration", [1e-12, 0.5, 19.9, 20, 700, 1e12])
def test_von_mises_at_extreme_concentrations_matches_formula(concentration):
    mean, x = 3, 3 + 1 / math.sqrt(1 + concentration)
    expected = -2 * concentration * math.sin((x - mean) / 2) ** 2
    expected -= math.log(2 * math.pi * special.i0e(concentration))
    assert_allclose(
        compute_log_density(kk.VonMises([mean], [concentration]), x), expected, rtol=2e-11
    )


@pytest.mark.parametrize("trials", [3, 10_000])
def test_log_density_with_probabilities_0_and_1_is_exact(trials):
    deterministic = kk.Binomial([[0, 1]], trials)
    assert_allclose(compute_log_density(deterministic, 0, trials), 0, atol=1e-12)
    assert (
        compute_log_density(deterministic, 1, trials)
        == compute_log_density(deterministic, 0, trials - 1)
        == -np.inf
    )
    one_category = kk.Multinomial([[1, 0, 0]])
    assert_allclose(
        [
            compute_log_density(one_category, trials, 0, 0),
            compute_log_density(one_category, np.nan, 0, 0),
        ],
        0,
        atol=1e-12,
    )
    assert compute_log_density(one_category, np.nan, trials, 0) == -np.inf
    for always_zero in kk.NegativeBinomial([0], [2]), kk.ZeroInflated([0.5], kk.Poisson([0])):
        assert (compute_log_density(always_zero, 0), compute_log_density(always_zero, trials)) == (
            0,
            -np.inf,
        )


def run_em_update(emissions, x):
    return kk.baum_welch(build_sticky_model(emissions), x, max_iter=1, tol=None).model.emissions


@pytest.mark.parametrize("shape", [0.05, 1, 30, 1e5])
def test_shape_estimates_after_one_update_match_scipy(shape):
    rng = np.random.default_rng(0)
    x = rng.gamma(shape, 1e-30, 500)
    assert_allclose(
        run_em_update(kk.Gamma([1], [1]), x).shapes, stats.gamma.fit(x, floc=0)[0], 1e-7
    )
    x = rng.beta(shape, 3, 500)
    a, b = run_em_update(kk.Beta([1], [1]), x).parameters.values()
    means = special.digamma([a[0], b[0]]) - special.digamma(a + b)
    assert_allclose(means, [np.log(x).mean(), np.log1p(-x).mean()], rtol=1e-6)
    x = rng.vonmises(1, shape, 500)
    actual = run_em_update(kk.VonMises([-2], [1]), x)
    assert_allclose([*actual.concentrations, *actual.means], stats.vonmises.fit(x)[:2], rtol=1e-7)


def test_negative_binomial_on_underdispersed_counts_converges_to_poisson():
    x = np.tile([9, 10, 11], 50)
    fit = kk.baum_welch(build_sticky_model(kk.NegativeBinomial([1], [1])), x)
    assert fit.converged
    assert_allclose(fit.log_likelihood, stats.poisson.logpmf(x, 10).sum(), rtol=1e-8)


@pytest.mark.parametrize(
    ("family", "offset"),
    [
        ("exponential", 0), ("gamma", 0), ("lognormal", 0), ("zero-inflated-gamma", 0),
        ("student-t", 1e6), ("gaussian-mixture", 1e6), ("gaussian, full", 1e6),
    ],
)  # fmt: skip
@pytest.mark.parametrize("unit", [1e-60, 1e60])
def test_fit_is_invariant_to_scale_and_offset(family, offset, unit):
    emissions = FAMILY_EXAMPLES[family]
    x, transformed_parameters = sample_with_missing(emissions, 300), dict(emissions.parameters)
    for name, values in emissions.parameters.items():
        if family == "lognormal":
            transformed_parameters[name] = values + math.log(unit) * (name == "means")
        elif name in ("means", "locations"):
            transformed_parameters[name] = (values + offset) * unit
        elif name in ("scales", "variances", "covariances"):
            transformed_parameters[name] = values * unit ** (1 if name == "scales" else 2)
    original_fit, transformed_fit = (
        kk.baum_welch(build_sticky_model(e), values, max_iter=10, tol=None)
        for e, values in (
            (emissions, x),
            (emissions.with_parameters(**transformed_parameters), (x + offset) * unit),
        )
    )
    jacobian = np.count_nonzero(abs(x) > 0) * math.log(unit)
    assert_allclose(transformed_fit.history + jacobian, original_fit.history, rtol=1e-9)
    assert transformed_fit.collapsed_states == ()


@pytest.mark.parametrize(
    ("emissions", "repeated_value"),
    [
        (kk.Gamma([0.3, 0.5], [2, 1e4]), 0.5),
        (kk.LogNormal([-1, math.log(0.5)], [1, 1e-4]), 0.5),
        (kk.StudentT([0.3, 0.5], [0.2, 0.01], [5, 5]), 0.5),
        (kk.Beta([2, 5000], [3, 5000]), 0.5),
        (kk.VonMises([0.3, 0.5], [10, 1e4]), 0.5),
        (kk.Exponential([0.3, 0.01]), 0),
        (kk.ZeroInflated([0.1, 0.1], kk.Gamma([0.3, 0.5], [2, 1e4])), 0.5),
        (
            kk.Mixture(
                [[0.5, 0.5]] * 2, kk.Gaussian([0.2, 0.4, 0.5, 0.6], [0.01, 0.01, 1e-4, 0.01])
            ),
            0.5,
        ),
    ],
    ids=lambda value: getattr(value, "display_name", ""),
)
@pytest.mark.parametrize("decimals", [2, 15])
def test_state_fitted_to_repeated_value_is_floored_and_reported_as_collapsed(
    emissions, repeated_value, decimals
):
    x = np.r_[
        np.random.default_rng(0).uniform(0.1, 0.45, 200).round(decimals),
        [repeated_value] * 50,
        np.nan,
    ]
    fit = kk.baum_welch(build_sticky_model(emissions), x, max_iter=200)
    assert fit.collapsed_states == (1,)
    assert fit.stop_reason != "fell"
    assert np.isfinite(fit.log_likelihood)
