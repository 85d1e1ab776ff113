"""Pseudo-residuals."""

from itertools import pairwise
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from example_models import (
    COVARIATES,
    GAUSSIAN_EMISSIONS,
    GAUSSIAN_MODEL,
    LOGIT,
    REGRESSIONS,
    START,
    TRANSITIONS,
)
from family_examples import FAMILY_EXAMPLES, build_sticky_model, sample_with_missing
from scipy import sparse, stats

import kakure as kk
from kakure.emissions import POSITIVE

FAMILIES_WITH_CDF = [
    name for name in FAMILY_EXAMPLES if "laplace" not in name and "geometric" not in name
]


def assert_standard_normal(values):
    values = values[~np.isnan(values)]
    assert stats.kstest(values, "norm").pvalue > 1e-3
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 4 / len(values) ** 0.5


@pytest.mark.parametrize("name", FAMILIES_WITH_CDF)
def test_residuals_are_standard_normal_under_model(name):
    x = sample_with_missing(FAMILY_EXAMPLES[name], 3000)
    residuals = kk.residuals(build_sticky_model(FAMILY_EXAMPLES[name]), x, seed=7)
    assert (np.isnan(residuals) == np.isnan(x)).all()
    for column in residuals.reshape(len(x), -1).T:
        assert_standard_normal(column)


@pytest.mark.parametrize("name", REGRESSIONS)
def test_regression_residuals_are_standard_normal(name):
    model = kk.HMM(START, LOGIT, REGRESSIONS[name])
    options = dict.fromkeys(["covariates", "transition_covariates"], COVARIATES)
    residuals = kk.residuals(model, model.sample(1200, **options)[0], seed=7, **options)
    assert_standard_normal(residuals.reshape(1200, -1)[:, 0])


@pytest.mark.parametrize(
    "transitions",
    [
        TRANSITIONS,
        sparse.csr_array(TRANSITIONS),
        LOGIT,
        [TRANSITIONS, TRANSITIONS[::-1], TRANSITIONS],
    ],
)
def test_residuals_match_integral_of_likelihood(transitions):
    """P(X <= x | past) is the likelihood integrated over smaller last values, normalized."""
    model, x = kk.HMM(START, transitions, GAUSSIAN_EMISSIONS), np.array([0.3, 2.5, 1.0, 3.1, -0.4])
    options = {"transition_covariates": COVARIATES[:5]} if transitions is LOGIT else {}
    residuals = kk.residuals(model, x, [3, 2], **options)
    nodes, weights = np.polynomial.legendre.leggauss(60)
    for start, stop in pairwise([0, 3, 5]):
        for t in range(start, stop):
            prefix_options = {name: z[start : t + 1] for name, z in options.items()}
            half_width = (x[t] + 10) / 2
            last_values = [np.nan, *(x[t] - half_width * (1 + nodes))]
            past, *joint = np.exp(
                [model.log_likelihood([*x[start:t], v], **prefix_options) for v in last_values]
            )
            assert stats.norm.cdf(residuals[t]) == pytest.approx(
                half_width * weights @ joint / past
            )


def test_discrete_residual_lies_between_strict_and_inclusive_cdf(fraction_model):
    # After 0, 1, 1 the next symbol is 0 with probability 0.3565262431.
    probabilities = stats.norm.cdf(
        kk.residuals(fraction_model, [0, 1, 1, 1] * 2000, [4] * 2000)[3::4]
    )
    assert np.min(probabilities) == pytest.approx(0.3565262431 + 0.001, abs=0.001)
    assert np.max(probabilities) == pytest.approx(0.999, abs=0.001)


def test_residual_conditions_on_sequence_continuing():
    model = kk.HMM([1, 0], [[0.1, 0.3], [0, 0.5]], GAUSSIAN_EMISSIONS, end=[0.6, 0.5])
    expected = np.array([0.25, 0.75]) @ stats.norm.cdf(1, [0, 3], [1, 2**0.5])
    assert stats.norm.cdf(kk.residuals(model, [0.0, 1.0])[1]) == pytest.approx(expected)


def test_residuals_follow_frame_row_order():
    x = GAUSSIAN_MODEL.sample(30)[0]
    frame = pd.DataFrame({"x": x, "t": range(30)}).sample(frac=1, random_state=0)
    assert kk.residuals(GAUSSIAN_MODEL, frame, time="t") == pytest.approx(
        kk.residuals(GAUSSIAN_MODEL, x)[frame.t]
    )


def test_residual_is_nan_for_unknown_word():
    sentences, tags = [["the", "dog", "runs"], ["a", "cat"]], [["D", "N", "V"], ["D", "N"]]
    residuals = kk.residuals(kk.fit(sentences, labels=tags, order=2), ["the", "zebra", "runs"])
    assert np.isnan(residuals).tolist() == [False, True, False]


def test_residual_of_outlier_is_finite():
    assert kk.residuals(GAUSSIAN_MODEL, [-1e3, 1e3]) == pytest.approx([-8.21, 8.21], abs=0.01)


def test_residuals_reject_family_without_cdf():
    with pytest.raises(kk.InputError, match="no distribution function"):
        kk.residuals(build_sticky_model(FAMILY_EXAMPLES["laplace"]), np.zeros((3, 2)))


def test_default_seeds_of_sample_and_residuals_are_independent(fraction_model):
    assert kk.residuals(fraction_model, fraction_model.sample(20_000)[0]).std() == pytest.approx(
        1, abs=0.02
    )


def test_custom_discrete_family_without_support_is_randomized():
    class CustomPoisson(kk.Family):
        domains: ClassVar = {"rates": POSITIVE}

        def log_density(self, x):
            return stats.poisson.logpmf(x[:, None], self.rates).sum(axis=2)

        def estimate(self, x, weights):
            return {"rates": weights.T @ x / weights.sum(axis=0)[:, None]}

        def cdf(self, encoded, strict=False):
            return stats.poisson.cdf(encoded[:, None] - strict, self.rates)

    x = np.array([0, 3, 1, 7, 2])
    custom, built_in = (
        kk.HMM(START, TRANSITIONS, family([1, 5])) for family in (CustomPoisson, kk.Poisson)
    )
    assert kk.residuals(custom, x) == pytest.approx(kk.residuals(built_in, x))


def test_count_residuals_lie_between_poisson_cdfs_for_each_feature():
    rates = np.array([0.5, 4, 20])
    model = kk.HMM([1], [[1]], kk.Poisson([rates]))
    x = model.sample(500, 0)[0].astype(float)
    x[3, 1] = np.nan
    probabilities = stats.norm.cdf(kk.residuals(model, x))
    lower, upper = (stats.poisson.cdf(x - offset, rates) for offset in (1, 0))
    np.testing.assert_allclose(probabilities, probabilities.clip(lower, upper))
    np.testing.assert_array_equal(np.isnan(probabilities), np.isnan(x))
