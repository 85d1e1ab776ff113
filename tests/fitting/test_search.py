"""Fitting with automatic initialization: published optima, known models and options."""

import numpy as np
import pandas as pd
import pytest
from family_examples import FAMILY_EXAMPLES, build_sticky_model
from numpy.testing import assert_allclose, assert_array_equal
from oracle import BASIC_FAMILIES, build_random_model, sample_sequences

import kakure as kk
from kakure.emissions.families.covariance_types import COVARIANCE_TYPES

STICKY_MODEL = kk.HMM([1, 0], [[0.95, 0.05], [0.1, 0.9]], kk.Gaussian([0, 3], [1, 2]))


def read_column(shared, file, name):
    return np.genfromtxt(shared / file, delimiter=",", names=True)[name]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("file", "name", "options", "best"),
    [
        ("earthquakes.csv", "count", {"family": "poisson"}, [-341.8787, -328.5275, -326.4106]),
        ("geyser.csv", "waiting", {"family": "gaussian"}, [-1092.3995, -1050.3263, -1037.7630]),
        ("fedfunds.csv", "fedfunds", {"covariance": "tied", "start": "stationary"}, [-508.63592]),
    ],
)
def test_fit_reaches_best_known_optima(shared_data_directory, file, name, options, best, seed):
    for n_states, reference in enumerate(best, start=2):
        fit = kk.fit(read_column(shared_data_directory, file, name), n_states, seed=seed, **options)
        assert fit.log_likelihood > reference - (0.1 if n_states == 4 else 1e-3)
        assert (fit.converged, fit.collapsed_states) == (True, ())


def test_select_matches_published_earthquake_table(shared_data_directory):
    counts = read_column(shared_data_directory, "earthquakes.csv", "count")
    selection = kk.select(counts, range(2, 5), "poisson", start="stationary")
    assert_allclose([fit.bic for fit in selection.fits], [703.328, 700.976, 730.428], atol=1e-3)
    assert selection.best is selection.fits[1]
    assert "700.976  best" in str(selection)


def test_tied_geyser_durations_do_not_collapse_state(shared_data_directory):
    fit = kk.fit(read_column(shared_data_directory, "geyser.csv", "duration"), 3)
    assert fit.collapsed_states == ()
    assert fit.model.emissions.variances.min() > 1e-3


@pytest.mark.parametrize("stickiness", [0, 0.9])
@pytest.mark.parametrize("n_states", [3, 7])
@pytest.mark.parametrize("family", BASIC_FAMILIES)
def test_fit_matches_baum_welch_from_true_model(family, n_states, stickiness):
    rng = np.random.default_rng(5)
    true_model = build_random_model(rng, family, n_states, stickiness=stickiness)
    x = sample_sequences(rng, true_model, [1500, 500])
    name = "gaussian" if family in ("diagonal", "full") else family
    fit = kk.fit(x, n_states, name, covariance="full" if family == "full" else None)
    assert fit.log_likelihood > kk.baum_welch(true_model, x).log_likelihood - 0.5
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(x), rel=1e-12)
    assert np.diff(fit.history).min() > -1e-6
    assert (np.diff(fit.model.emissions.state_sort_keys) >= 0).all()


@pytest.mark.parametrize("is_labelled", [False, True])
@pytest.mark.parametrize("name", [name for name in FAMILY_EXAMPLES if name != "independent"])
def test_fit_initializes_every_family(name, is_labelled):
    true_model = build_sticky_model(FAMILY_EXAMPLES[name])
    x, states = true_model.sample(1500)
    family = true_model.emissions.display_name
    covariance_type = name.partition(", ")[2].replace(" ", "-")
    options = {"covariance": covariance_type} if covariance_type in COVARIANCE_TYPES else {}
    if family == "binomial":
        options["trials"] = true_model.emissions.trials
    label_options = {"labels": states, "pseudocounts": 0} if is_labelled else {}
    fit = kk.fit(x, 2, family, **options, **label_options)
    assert fit.log_likelihood > kk.baum_welch(true_model, x, **label_options).log_likelihood - 0.5
    assert f"{fit.log_likelihood:.4f}" in str(fit)


def test_fit_reaches_best_known_elk_optimum(shared_data_directory):
    families = {"step": "zero-inflated-gamma", "angle": "vonmises"}
    fit = kk.fit(pd.read_csv(shared_data_directory / "elk_steps.csv"), 2, families, by="ID")
    assert fit.log_likelihood == pytest.approx(-1895.6687, abs=5e-5)
    assert "12 missing values" in str(fit)


def test_fit_finds_states_that_differ_only_in_variance():
    emissions = kk.Gaussian(np.zeros(5), 4.0 ** np.arange(5))
    true_model = kk.HMM(np.full(5, 0.2), 0.95 * np.eye(5) + 0.01, emissions)
    x, _ = true_model.sample(3000)
    assert kk.fit(x, 5).log_likelihood > kk.baum_welch(true_model, x).log_likelihood - 0.5


def test_subsample_includes_short_regime_of_large_data():
    x, _ = STICKY_MODEL.sample(400_000)
    x[123_456:123_900] = np.random.default_rng(0).normal(1.5, 0.1, 444)
    assert kk.fit(x, 3).model.emissions.variances[1] == pytest.approx(0.01, rel=0.2)


def test_normalized_weights_give_same_optimum():
    x = sample_sequences(np.random.default_rng(0), STICKY_MODEL, [5] * 400)
    unweighted, weighted = kk.fit(x, 3), kk.fit(x, 3, weights=np.full(400, 1 / 400))
    assert 400 * weighted.log_likelihood == pytest.approx(unweighted.log_likelihood, abs=1e-3)
    assert weighted.collapsed_states == ()


def test_collapse_is_detected_with_missing_values():
    x = np.random.default_rng(0).normal(np.repeat([[0], [20]], 100, axis=0), 1, (200, 2))
    x[100:, 1] = [0.3, 0.3001, *[np.nan] * 98]
    start = kk.HMM(
        [1, 0], STICKY_MODEL.transitions, kk.Gaussian([[0, 0], [20, 0]], np.ones((2, 2)))
    )
    assert kk.baum_welch(start, x).collapsed_states == (1,)


def test_same_seed_gives_same_fit():
    x, _ = STICKY_MODEL.sample(300)
    assert_array_equal(kk.fit(x, 3).model.transitions, kk.fit(x, 3).model.transitions)


def sample_two_time_scales():
    """Return symbols that mostly alternate, with long regions of different composition."""
    rng = np.random.default_rng(0)
    phases = (rng.random(24_000) < 0.8).cumsum() % 2
    return 2 * phases + (rng.random(24_000) < np.tile([0.4, 0.6], 6).repeat(2000))


def test_optima_include_other_time_scale():
    fit = kk.fit(sample_two_time_scales(), 2, "categorical")
    assert fit.model.durations.max() < 2
    assert fit.optima[0].log_likelihood == fit.log_likelihood
    assert any(optimum.model.durations.min() > 1000 for optimum in fit.optima)
    assert f"{fit.optima[0].n_starts} of {fit.n_starts} starts" in str(fit)
    assert "Optima found" in str(fit)


def test_min_duration_finds_long_regions():
    x = sample_two_time_scales()
    model = kk.fit(x, 2, "categorical", min_duration=100).model
    assert model.durations.min() > 1000
    assert np.mean(model.viterbi(x).states == np.tile([0, 1], 6).repeat(2000)) > 0.95


def test_left_to_right_finds_change_points_in_time_order():
    states = np.repeat(np.arange(5), [30, 200, 25, 120, 60])
    x = np.random.default_rng(0).normal(np.array([5, 0, 9, 0, 4])[states], 0.5)
    fit = kk.fit(x, 5, topology="left-to-right")
    assert_array_equal(fit.model.viterbi(x).states, states)
    assert_array_equal(fit.model.transitions > 0, np.eye(5) + np.eye(5, k=1))
    assert fit.n_parameters == 4 + 10


def test_banded_topology_is_found_for_unsorted_means():
    band = 0.1 * (np.eye(4, k=1) + np.eye(4, k=-1))
    transitions = band + np.diag(1 - band.sum(axis=1))
    x, states = kk.HMM([1, 0, 0, 0], transitions, kk.Gaussian([0, 20, 10, 30], np.ones(4))).sample(
        1000
    )
    assert_array_equal(kk.fit(x, 4, topology="banded").model.viterbi(x).states, states)


def test_fixed_values_keep_their_state_indices():
    x, _ = STICKY_MODEL.sample(2000)
    fit = kk.fit(x, 2, fixed={"means": [3, None], "transitions": [[None, 0.1], [None, None]]})
    assert (fit.model.emissions.means[0], fit.model.transitions[0, 1]) == (3, 0.1)
    assert fit.model.emissions.means[1] == pytest.approx(0, abs=0.1)
    assert fit.n_parameters == 5


def test_fixed_symbol_probability_is_unchanged():
    x, _ = kk.HMM(
        [1, 0], STICKY_MODEL.transitions, kk.Categorical([[0.8, 0.2, 0], [0.1, 0.2, 0.7]])
    ).sample(900)
    fit = kk.fit(x, 2, "categorical", fixed={"probabilities": [[None, 0.2, 0], [None] * 3]})
    assert_allclose(fit.model.emissions.probabilities[0], [0.8, 0.2, 0], rtol=1e-14)
    assert fit.converged


def test_fit_learns_end_probabilities():
    x = [np.array([0.1, -0.1, 0.2, 5.0]), np.array([-0.2, 5.1, 4.9])] * 5
    model = kk.fit(x, 2, end=True).model
    assert_allclose(model.end, [0, 2 / 3], atol=1e-9)


def test_select_chooses_by_held_out_likelihood():
    x, _ = STICKY_MODEL.sample(600)
    held_out, _ = STICKY_MODEL.sample(5000, seed=1)
    selection = kk.select(x, [1, 2, 5], held_out=held_out, criterion="held-out")
    assert selection.best.model.n_states == 2
    occupancy_fractions = selection.best.occupancy / 600
    expected = selection.best.model.log_likelihood(held_out, start=occupancy_fractions)
    assert selection.held_out[1] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("n_steps", [500, 100_000])
def test_interrupt_returns_best_fit_so_far(n_steps):
    def raise_interrupt(fraction):
        if fraction > 0.12:
            raise KeyboardInterrupt

    x, _ = STICKY_MODEL.sample(n_steps)
    fit = kk.fit(x, 2, progress=raise_interrupt)
    assert (fit.stop_reason, fit.converged) == ("interrupted", False)
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(x))
    assert fit.log_likelihood > kk.fit(x, 1).log_likelihood
    assert len(kk.select(x, [2, 3], progress=raise_interrupt).fits) == 1


@pytest.mark.parametrize("x", [[1.5, 2.5], [0.5] * 5, [0.5, 0.5, 1e100], [1e-200, 2e-200, 4e-200]])
def test_degenerate_data_give_valid_model(x):
    fit = kk.fit(x, 2, "gaussian")
    assert np.isfinite(fit.log_likelihood)
    kk.HMM(fit.model.start, fit.model.transitions, kk.Gaussian(**fit.model.emissions.parameters))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixed": ["means"]}, "with no model to take values from"),
        ({"fixed": {"means": [True, False]}}, "expected values"),
        ({"fixed": {"transitions": [[0.9, 0.3], [None, None]]}}, "sums to 1.2"),
        ({"fixed": {"variances": [0, None]}}, "must be above 0"),
        ({"topology": "ring"}, "not one of"),
        ({"topology": [[1, 1], [0, 0]]}, "state 1 has no allowed transition"),
        ({"band": 2}, "a band requires the topology"),
        ({"topology": "left-to-right", "start": "stationary"}, "reachable from every other"),
        ({"order": 2}, "learned from labels"),
    ],
)
def test_invalid_option_raises_input_error(options, message):
    with pytest.raises(kk.InputError, match=message):
        kk.fit(STICKY_MODEL.sample(50)[0], 2, **options)


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_fit_ignores_caller_underflow_errstate(covariance):
    separated_model = kk.HMM(
        [1, 0], [[0.9, 0.1], [0.1, 0.9]], kk.Gaussian([[0, 0], [25, 25]], np.ones((2, 2)))
    )
    x, _ = separated_model.sample(300, 0)
    expected = kk.fit(x, 4, covariance=covariance).log_likelihood
    with np.errstate(all="raise"):
        assert kk.fit(x, 4, covariance=covariance).log_likelihood == expected
