"""Collapsed states of families in plain NumPy, which have no variance floor."""

import numpy as np
import pytest
from family_examples import Geometric, Laplace

import kakure as kk
from kakure.data.sequences import Sequences
from kakure.emissions.constraints import EmissionConstraints

NOISE = np.random.default_rng(0).laplace(3, 1, (160, 2))
TIED = np.where(np.arange(160) < 60, 0, NOISE[:, 0])


def find_degenerate_states(emissions, x, occupancy=(60.0, 100.0), **fixed):
    data = Sequences(x.reshape(len(x), -1), np.array([0, len(x)]))
    mask = emissions.find_degenerate_states(EmissionConstraints(data, fixed), np.array(occupancy))
    return np.flatnonzero(mask).tolist()


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_baum_welch_reports_state_on_repeated_value(unit):
    emissions = Laplace([0, 3 * unit], [0.1 * unit, unit])
    fit = kk.baum_welch(kk.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], emissions), unit * TIED)
    assert fit.collapsed_states == (0,)


def test_search_reports_or_avoids_collapse():
    fit = kk.fit(TIED, 2, family=Laplace)
    assert bool(fit.collapsed_states) == (fit.model.emissions.scales.min() < 1e-3)
    assert any(optimum.collapsed for optimum in fit.optima)


def test_collapse_in_one_feature_is_found_despite_missing_rows():
    x = np.column_stack([1e6 * NOISE[:, 1], TIED])
    x[::7] = np.nan
    emissions = Laplace([[3e6, 0], [3e6, 3]], [[1e6, 1e-4], [1e6, 1]])
    assert find_degenerate_states(emissions, x) == [0]


@pytest.mark.parametrize("x", [NOISE[:, 0], NOISE[:, 0].round(), TIED, np.zeros(160)])
def test_wide_states_are_not_collapsed(x):
    assert find_degenerate_states(Laplace([0, 3], [0.2, 1]), x) == []


def test_state_with_one_observation_is_collapsed():
    assert find_degenerate_states(Laplace([0, 3], [1, 1]), NOISE[:, 0], (1.0, 159.0)) == [0]


def test_fixed_scale_is_not_collapsed():
    emissions = Laplace([0, 3], [1e-9, 1])
    assert find_degenerate_states(emissions, TIED, locations=np.ones(2, bool)) == [0]
    assert find_degenerate_states(emissions, TIED, scales=np.array([True, False])) == []


def test_discrete_state_on_one_value_is_not_collapsed():
    assert find_degenerate_states(Geometric([1e-100, 3]), abs(TIED).round()) == []
