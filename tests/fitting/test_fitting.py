"""Baum-Welch from an initial model, and fitting with automatic initialization."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import BASIC_FAMILIES, build_random_model, load_textbook_case, sample_sequences

import kakure as kk

UNIFORM_TRANSITIONS = np.full((2, 2), 0.5)


def run_one_update(model, x, **options):
    return kk.baum_welch(model, x, max_iter=1, tol=None, **options)


def test_update_keeps_transition_row_without_counts():
    model = kk.HMM([1, 0], UNIFORM_TRANSITIONS, kk.Categorical(np.eye(2)))
    assert_allclose(
        run_one_update(model, [0, 0, 0, 1]).model.transitions, [[2 / 3, 1 / 3], [0.5, 0.5]]
    )


def test_update_keeps_and_reports_unused_state():
    fit = run_one_update(
        kk.HMM([0.5, 0.5], UNIFORM_TRANSITIONS, kk.Gaussian([0, 1000], [1, 1])), [-1, 0, 1, 2]
    )
    assert_allclose(fit.model.emissions.means, [0.5, 1000])
    assert_allclose(fit.model.emissions.variances, [1.25, 1])
    assert fit.unused_states == (1,)
    assert "Unused states" in str(fit)


@pytest.mark.parametrize(("scale", "offset"), [(0.001, 0), (1, 1e9), (1e-30, 0)])
def test_variance_is_exact_at_any_scale_and_offset(scale, offset):
    x = np.array([-3, -1, 1, 3]) * scale + offset
    distant_fit = run_one_update(kk.HMM([1], [[1]], kk.Gaussian([0], [1])), x)
    for fit in distant_fit, kk.fit(x, 1, "gaussian"):
        assert_allclose(fit.model.emissions.variances, [5 * scale**2], rtol=1e-12)


def test_rescaling_shifts_log_likelihood_by_jacobian():
    x, _ = kk.HMM([1, 0], [[0.9, 0.1], [0.2, 0.8]], kk.Gaussian([0, 3], [1, 2])).sample(300)
    original, scaled = kk.fit(x, 2), kk.fit(1e-6 * x + 5, 2)
    assert scaled.log_likelihood == pytest.approx(original.log_likelihood + 300 * np.log(1e6))
    assert_array_equal(scaled.model.viterbi(1e-6 * x + 5).states, original.model.viterbi(x).states)


def test_small_full_covariance_has_no_absolute_floor():
    x = 0.01 * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    fit = kk.fit(x, 1, covariance="full")
    assert_allclose(fit.model.emissions.covariances[0], 1e-4 * np.eye(2), atol=1e-18)
    assert fit.collapsed_states == ()


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_constant_column_is_floored_and_reported(covariance):
    x = np.column_stack([np.random.default_rng(0).normal(size=100), np.full(100, 7.1)])
    fit = kk.fit(x, 2, covariance=covariance)
    assert np.isfinite(fit.log_likelihood)
    assert fit.collapsed_states == (0, 1)


@pytest.mark.parametrize("n", [20, 5000])
def test_collinear_points_are_floored_and_reported(n):
    x = np.random.default_rng(0).normal(size=(n, 1)) * [1, 300]
    fit = kk.fit(x, 1, covariance="full")
    assert np.isfinite(fit.log_likelihood)
    assert "Collapsed states" in str(fit)


@pytest.mark.parametrize("seed", range(5))
def test_fit_converges_despite_rounding_noise(seed):
    z, _ = kk.HMM([1, 0], [[0.9, 0.1], [0.2, 0.8]], kk.Gaussian([0, 3], [1, 2])).sample(300, seed)
    collinear = kk.fit(np.column_stack([z, 1.8 * z + 32]), 2, covariance="full")
    assert (collinear.converged, collinear.collapsed_states) == (True, (0, 1))
    assert kk.fit(z + 1e12, 2).converged


def test_rare_burst_in_constant_signal_keeps_its_variance():
    x = np.zeros(100_000)
    x[50_050:50_110] = burst = np.random.default_rng(0).normal(230, 0.5, 60)
    fit = kk.fit(x, 2)
    assert fit.model.emissions.variances[1] == pytest.approx(burst.var())
    assert fit.collapsed_states == (0,)


def test_narrow_state_without_ties_is_not_floored():
    rng = np.random.default_rng(0)
    narrow = rng.normal(1000, 1e-3, 50)
    fit = kk.fit(np.r_[rng.normal(0, 100, 250), narrow], 2)
    assert fit.model.emissions.variances[1] == pytest.approx(narrow.var())
    assert fit.collapsed_states == ()


def test_fit_is_not_converged_at_max_iter(fraction_model):
    x = [0, 0, 1, 1, 1, 0]
    fit = kk.baum_welch(fraction_model, x, max_iter=1, tol=1e-12)
    assert (fit.converged, fit.stop_reason, len(fit.history)) == (False, "max_iter", 2)
    assert fit.history[0] == pytest.approx(-4.217768970640286, rel=1e-14)
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(x), rel=1e-14)
    assert len(kk.baum_welch(fraction_model, x, max_iter=300, tol=None).history) == 301


def test_fit_is_not_converged_when_objective_decreases():
    # The initial variance is below the floor, so the first update must increase it.
    narrow_model = kk.HMM([0.5, 0.5], UNIFORM_TRANSITIONS, kk.Gaussian([0, 5], [1e-200, 1]))
    fit = kk.baum_welch(narrow_model, [0, 0, 4, 5, 6])
    assert (fit.converged, fit.stop_reason, fit.model.emissions) == (
        False,
        "fell",
        narrow_model.emissions,
    )


@pytest.mark.parametrize("family", BASIC_FAMILIES)
def test_updates_are_monotonic_and_preserve_zeros(family):
    rng = np.random.default_rng(3)
    model = build_random_model(rng, family, 4, zero_fraction=0.3, has_end=True)
    fit = kk.baum_welch(model, sample_sequences(rng, model, [200] * 10), max_iter=30, tol=None)
    assert np.diff(fit.history).min() > -1e-8
    assert not fit.model.transitions[model.transitions == 0].any()
    kk.HMM(fit.model.start, fit.model.transitions, fit.model.emissions, end=fit.model.end)


def test_variance_is_computed_about_fixed_mean():
    fit = run_one_update(kk.HMM([1], [[1]], kk.Gaussian([0], [1])), [1, 3], fixed="means")
    assert (fit.model.emissions.means[0], fit.model.emissions.variances[0]) == (0, 5)
    assert fit.n_parameters == 1


@pytest.mark.parametrize(
    ("name", "n_free"), [("start", 8), ("transitions", 5), ("end", 7), ("emissions", 5)]
)
def test_fixed_parameter_is_unchanged_and_not_counted(name, n_free):
    model, x, _ = load_textbook_case("ice_cream")
    fit = kk.baum_welch(model, x, fixed=[name])
    assert np.all(getattr(fit.model, name) == getattr(model, name))
    assert_allclose(fit.model.transitions.sum(axis=1) + fit.model.end, 1)
    assert fit.n_parameters == n_free
    assert fit.aic == pytest.approx(2 * n_free - 2 * fit.log_likelihood)
    assert fit.bic == pytest.approx(np.log(33) * n_free - 2 * fit.log_likelihood)


def test_fit_defaults_to_categorical_for_text():
    fit = kk.fit([["to", "be"], ["or", "not", None, "to", "be"]], 1)
    assert fit.model.emissions.symbols == ("be", "not", "or", "to")
    assert_allclose(fit.model.emissions.probabilities, [[1 / 3, 1 / 6, 1 / 6, 1 / 3]])


def test_baum_welch_matches_published_earthquake_history(shared_data_directory):
    counts = np.loadtxt(shared_data_directory / "earthquakes.csv", delimiter=",", skiprows=1)[:, 1]
    model = kk.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], kk.Poisson([10, 30]))
    fit = kk.baum_welch(model, counts)
    assert_allclose(fit.history[:3], [-413.27542, -343.76023, -343.13618], atol=5e-6, rtol=0)
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(-341.8787, abs=5e-5)


def test_viterbi_matches_published_casino_path(shared_data_directory):
    rolls = np.loadtxt(
        shared_data_directory / "durbin_casino.csv", delimiter=",", skiprows=1, usecols=0
    )
    dice = kk.Categorical([[1 / 6] * 6, [0.1] * 5 + [0.5]], range(1, 7))
    casino = kk.HMM([0.5, 0.5], [[0.95, 0.05], [0.1, 0.9]], dice)
    assert casino.log_likelihood(rolls) == pytest.approx(-516.927712, abs=5e-7)
    loaded = np.r_[49:67, 79:113, 180:193, 271:290]
    assert_array_equal(casino.viterbi(rolls).states.nonzero()[0] + 1, loaded)


def test_fit_accepts_only_cpu_device():
    assert kk.fit([1.0, 2.5], 1, device="cpu").model.emissions.means == pytest.approx([1.75])
    with pytest.raises(kk.InputError, match='only on "cpu", got "cuda"'):
        kk.fit([1.0, 2.5], 1, device="cuda")
