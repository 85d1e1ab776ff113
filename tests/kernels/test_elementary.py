"""Vectorized elementary functions, compared with NumPy."""

import numba
import numpy as np
from numpy.testing import assert_allclose

from kakure.kernels.recursions.tables import compute_logs
from kakure.kernels.simd.elementary import MIN_EXP_ARGUMENT, compute_cos_sin, exp, log1p
from kakure.kernels.simd.vector import LANE_COUNT, view_vectors


@numba.njit
def compute_exp(values):
    for i in range(len(values)):
        view_vectors(values)[i] = exp(view_vectors(values)[i])
    return values


def test_exp_error_is_bounded_by_argument_rounding():
    x = -np.geomspace(1e-9, -MIN_EXP_ARGUMENT, 1000 * LANE_COUNT).reshape(-1, LANE_COUNT)
    assert (abs(compute_exp(x.copy()) / np.exp(x) - 1) < 1e-15 + 2e-16 * abs(x)).all()


def test_exp_returns_zero_only_for_negative_infinity():
    x = np.zeros((1, LANE_COUNT))
    x[0, :2] = -np.inf, -1e300
    at_negative_infinity, at_clamped_argument, at_zero = compute_exp(x)[0, :3]
    assert (at_negative_infinity, at_zero) == (0, 1)
    assert_allclose(at_clamped_argument, 2.0**-850)


def test_log_matches_numpy_over_full_float_range():
    x = np.r_[np.geomspace(5e-324, 1e308, 10_000), 1 + np.linspace(-1e-3, 1e-3, 1001)]
    assert_allclose(compute_logs(x), np.log(x), rtol=1e-15)
    assert compute_logs(np.zeros(1))[0] == -np.inf


@numba.njit
def compute_log1p_cos_sin(values, out):
    for i in range(len(values)):
        view_vectors(out)[0, i] = log1p(view_vectors(values)[i])
        view_vectors(out)[1, i], view_vectors(out)[2, i] = compute_cos_sin(view_vectors(values)[i])
    return out


def test_log1p_matches_numpy_for_small_and_large_arguments():
    x = np.r_[
        np.geomspace(1e-300, 1e300, 500 * LANE_COUNT), np.linspace(2**-53 - 1, 2, 500 * LANE_COUNT)
    ]
    x = x.reshape(-1, LANE_COUNT)
    assert_allclose(compute_log1p_cos_sin(x, np.empty((3, *x.shape)))[0], np.log1p(x), rtol=1e-15)


def test_cos_sin_match_numpy_within_one_period_of_zero():
    x = np.linspace(-6.3, 6.3, 1000 * LANE_COUNT).reshape(-1, LANE_COUNT)
    actual = compute_log1p_cos_sin(x, np.empty((3, *x.shape)))[1:]
    assert_allclose(actual, [np.cos(x), np.sin(x)], rtol=0, atol=1e-15)
