"""Sums over a weighted histogram, against sums over the steps."""

import numpy as np
import pytest
from scipy import special

import kakure as kk


@pytest.mark.parametrize("max_exponent", [3.05, 5, 12])
def test_histogram_sums_match_step_sums(max_exponent):
    rng = np.random.default_rng(0)
    x = np.floor(10 ** rng.uniform(0, max_exponent, (600, 2)))
    x[:4, 0] = np.nan, 1023, 1024, 2**32 - 1 if max_exponent > 10 else 0
    x, gamma = np.sort(x, axis=0), rng.dirichlet(np.ones(3), len(x))
    emissions, histogram = kk.NegativeBinomial(np.ones((3, 2)), np.ones((3, 2))), None
    for steps in np.split(np.arange(len(x)), 6):
        histogram = emissions.accumulate_step_statistics(histogram, x[steps], gamma[steps])
    for feature, values in enumerate(x.T):
        counts, weights = histogram.get_feature_histogram(feature)
        is_observed = ~np.isnan(values)
        for function in np.ones_like, np.positive, lambda c: special.digamma(c + 2.5):
            expected = function(values[is_observed]) @ gamma[is_observed]
            np.testing.assert_allclose(weights @ function(counts), expected, rtol=1e-13)
