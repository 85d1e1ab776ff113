"""The array operations of the initial models and split-merge proposals."""

import numpy as np
import pytest

import kakure as kk
from kakure.fitting.search.splits import project_points


def test_projection_applies_fourth_power_of_covariance():
    rng = np.random.default_rng(0)
    points, weights = 5 + rng.normal(size=(7, 40)), rng.dirichlet(np.ones(40))
    power = np.linalg.matrix_power(np.cov(points, aweights=weights), 4)
    direction = power @ np.random.default_rng(1).standard_normal(7)
    expected = direction @ (points - (points @ weights)[:, None])
    actual = project_points(points, weights, np.random.default_rng(1))
    np.testing.assert_allclose(actual / abs(actual).max(), expected / abs(expected).max())


@pytest.mark.parametrize("n_steps", [6, 16, 37])
def test_fit_separates_two_levels_for_any_block_padding(n_steps):
    is_high = np.arange(n_steps) >= n_steps // 2
    x = np.where(is_high, 1000, 2) + np.arange(n_steps) % 2
    rates = kk.fit(x, 2, family="poisson").model.emissions.rates
    np.testing.assert_allclose(rates, [x[~is_high].mean(), x[is_high].mean()])
