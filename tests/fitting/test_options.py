"""Fixed entries, priors, weights and the other fit options, against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import (
    BASIC_FAMILIES,
    build_random_model,
    build_reference_trellis,
    load_textbook_case,
    sample_sequences,
)
from scipy import optimize, stats

import kakure as kk
from kakure.fitting.iterates import CompiledState

UNIFORM_TRANSITIONS = np.full((2, 2), 0.5)
CORRELATED_POINTS = (
    np.random.default_rng(0).normal(size=(60, 3)) @ [[1, 0.5, 0], [0, 2, 1], [0, 0, 0.3]] + 1
)


def run_one_update(model, x, **options):
    return kk.baum_welch(model, x, max_iter=1, tol=None, **options)


def build_single_state_model(emissions):
    return kk.HMM([1], [[1]], emissions)


def compute_expected_counts(model, sequences):
    """Return the posteriors and the expected transition counts of the reference algorithms."""
    references = [build_reference_trellis(model, x) for x in sequences]
    gamma = np.concatenate([np.exp(reference.compute_log_gamma()) for reference in references])
    return gamma, sum(np.exp(reference.compute_log_xi()).sum(axis=0) for reference in references)


def build_model_and_data(family, n_states=3, lengths=(300, 40), seed=0):
    rng = np.random.default_rng(seed)
    model = build_random_model(rng, family, n_states, stickiness=0.5)
    return model, sample_sequences(rng, model, lengths)


def test_fixed_transition_is_unchanged_and_row_is_renormalized():
    model, x = build_model_and_data("poisson")
    mask = np.zeros((3, 3), bool)
    mask[0, 1] = True
    fit, transitions = (
        run_one_update(model, x, fixed={"transitions": mask}),
        compute_expected_counts(model, x)[1],
    )
    fixed_probability = model.transitions[0, 1]
    assert fit.model.transitions[0, 1] == fixed_probability
    assert_allclose(
        fit.model.transitions[0, ::2],
        (1 - fixed_probability) * transitions[0, ::2] / transitions[0, ::2].sum(),
    )
    assert fit.n_parameters == run_one_update(model, x).n_parameters - 1


def test_fixed_symbol_probability_is_unchanged_and_row_is_renormalized():
    model = build_single_state_model(kk.Categorical([[0.5, 0.25, 0.25]]))
    fit = run_one_update(model, [0, 1, 2, 2, 2], fixed={"probabilities": [[True, False, False]]})
    assert_allclose(fit.model.emissions.probabilities, [[0.5, 0.125, 0.375]])
    assert fit.n_parameters == 1


def maximize_gaussian_likelihood(build_moments, start):
    def compute_loss(free):
        mean, covariance = build_moments(free)
        is_valid = np.linalg.eigvalsh(covariance)[0] > 1e-6
        return (
            -stats.multivariate_normal(mean, covariance).logpdf(CORRELATED_POINTS).sum()
            if is_valid
            else 1e9
        )

    return -optimize.minimize(compute_loss, start, method="SLSQP", tol=1e-12).fun


def test_free_mean_compensates_for_correlated_fixed_mean():
    covariance = np.cov(CORRELATED_POINTS.T)
    model = build_single_state_model(kk.Gaussian([[0, 0, 0]], covariances=[covariance]))
    fit = run_one_update(
        model, CORRELATED_POINTS, fixed={"means": [[True, False, False]], "covariances": True}
    )
    best = maximize_gaussian_likelihood(lambda free: ([0, *free], covariance), [1, 1])
    assert (fit.log_likelihood, fit.n_parameters) == (pytest.approx(best, abs=1e-6), 2)


def test_covariance_is_maximum_likelihood_given_fixed_entries():
    mask = np.zeros((1, 3, 3), bool)
    mask[0, 1, 2] = mask[0, 0, 0] = True
    model = build_single_state_model(kk.Gaussian([[0, 0, 0]], covariances=[np.eye(3)]))
    fit = kk.baum_welch(model, CORRELATED_POINTS, fixed={"covariances": mask}, tol=1e-10)

    def build_moments(free):
        a, b, c, d = free
        return CORRELATED_POINTS.mean(axis=0), np.array([[1, a, b], [a, c, 0], [b, 0, d]])

    assert fit.log_likelihood == pytest.approx(
        maximize_gaussian_likelihood(build_moments, [0, 0, 1, 1]), abs=1e-5
    )
    assert fit.model.emissions.covariances[0][[0, 1, 2], [0, 2, 1]].tolist() == [1, 0, 0]
    assert fit.n_parameters == 7


@pytest.mark.parametrize(
    ("covariance_type", "n_covariance_parameters"),
    [("tied", 6), ("tied-diagonal", 3), ("spherical", 2)],
)
def test_tied_covariances_are_pooled(covariance_type, n_covariance_parameters):
    model = kk.fit(CORRELATED_POINTS, 2, covariance=covariance_type, max_iter=0).model
    gamma, fit = (
        compute_expected_counts(model, [CORRELATED_POINTS])[0],
        run_one_update(model, CORRELATED_POINTS),
    )
    per_state = np.array(
        [np.cov(CORRELATED_POINTS.T, aweights=weights, ddof=0) for weights in gamma.T]
    )
    pooled = np.average(per_state, axis=0, weights=gamma.sum(axis=0))
    spherical = [matrix.trace() / 3 * np.eye(3) for matrix in per_state]
    expected = {
        "tied": [pooled] * 2,
        "tied-diagonal": [pooled * np.eye(3)] * 2,
        "spherical": spherical,
    }
    assert_allclose(fit.model.emissions.covariances, expected[covariance_type], atol=1e-12)
    assert fit.n_parameters == 3 + 6 + n_covariance_parameters


def test_pseudocounts_add_to_counts_and_preserve_structural_zeros():
    model = kk.HMM([1, 0], [[0.5, 0.5], [0, 1]], kk.Categorical([[0.5, 0.5, 0], [0, 0, 1]]))
    fit = run_one_update(model, [0, 0, 0, 2], pseudocounts=1)
    assert_allclose(fit.model.transitions, [[3 / 5, 2 / 5], [0, 1]])
    assert_allclose(fit.model.emissions.probabilities, [[4 / 5, 1 / 5, 0], [0, 0, 1]])
    assert fit.log_likelihood == pytest.approx(np.log(0.6**2 * 0.4 * 0.8**3))
    assert fit.history[-1] == pytest.approx(fit.log_likelihood + np.log(0.6 * 0.4 * 0.8 * 0.2))


def test_conjugate_priors_act_as_pseudo_observations():
    rates = run_one_update(
        build_single_state_model(kk.Poisson([1])), [0, 0, 3], priors={"rates": kk.Prior(10, 2)}
    )
    assert rates.model.emissions.rates == pytest.approx([23 / 5])
    priors = {"means": kk.Prior(8, 1), "variances": kk.Prior(4, 3)}
    normal = run_one_update(
        build_single_state_model(kk.Gaussian([0], [1])), [1, 3], priors=priors
    ).model.emissions
    assert (normal.means[0], normal.variances[0]) == pytest.approx((4, (9 + 1 + 16 + 12) / 5))


@pytest.mark.parametrize(
    "covariance_type", ["diagonal", "full", "tied", "tied-diagonal", "spherical"]
)
def test_penalized_objective_is_monotonic(covariance_type):
    model = kk.fit(CORRELATED_POINTS, 3, covariance=covariance_type, max_iter=0).model
    parameter_name = "covariances" if covariance_type in ("full", "tied") else "variances"
    priors = {"means": kk.Prior([0, 1, 2], 2), parameter_name: kk.Prior(0.5, 4)}
    fit = kk.baum_welch(
        model, CORRELATED_POINTS, max_iter=40, tol=None, priors=priors, pseudocounts=0.5
    )
    assert np.diff(fit.history).min() > -1e-9
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(CORRELATED_POINTS))


@pytest.mark.parametrize("method", ["baum-welch", "viterbi"])
@pytest.mark.parametrize("family", BASIC_FAMILIES)
def test_integer_weight_equals_repeated_sequence(family, method, layout):
    model, (a, b, c) = build_model_and_data(family, lengths=[200, 90, 30])
    weighted = run_one_update(model, [a, b, c], weights=[1, 3, 0], method=method)
    copied = run_one_update(model, [a, b, b, b], method=method)
    assert_allclose(weighted.history, copied.history)
    assert_allclose(weighted.model.transitions, copied.model.transitions, atol=1e-12)
    assert weighted.bic == pytest.approx(copied.bic)


def test_weights_apply_in_log_space():
    model = kk.HMM([1, 0], [[0.5, 0.5], [0, 1]], kk.Gaussian([0, 50], [1, 1]))
    a, b = np.array([0.0, 50, 0, 1]), np.array([1.0, 49, 51])
    weighted, copied = (
        run_one_update(model, [a, b], weights=[2, 1]),
        run_one_update(model, [a, a, b]),
    )
    assert_allclose(weighted.model.transitions, copied.model.transitions)
    assert_allclose(weighted.history, copied.history)


def test_viterbi_training_counts_along_best_path(layout):
    model, (x,) = build_model_and_data("poisson", lengths=[500])
    path, score = build_reference_trellis(model, x).viterbi()
    fit, transitions = run_one_update(model, x, method="viterbi"), np.zeros((3, 3))
    np.add.at(transitions, (path[:-1], path[1:]), 1)
    assert fit.history[0] == pytest.approx(score)
    assert_allclose(fit.model.transitions, transitions / transitions.sum(axis=1, keepdims=True))
    assert_allclose(fit.model.emissions.rates, [x[path == k].mean(axis=0) for k in range(3)])
    assert fit.log_likelihood == pytest.approx(
        build_reference_trellis(fit.model, x).compute_log_likelihood()
    )


@pytest.mark.parametrize("lengths", [[60], [3] * 80], ids=["one", "many"])
def test_stationary_start_matches_direct_maximization(lengths):
    emissions = kk.Poisson([2, 6])
    x = sample_sequences(
        np.random.default_rng(1), kk.HMM([1, 0], [[0.7, 0.3], [0.2, 0.8]], emissions), lengths
    )

    def build_model(exit_probabilities):
        return kk.HMM(
            exit_probabilities[::-1] / exit_probabilities.sum(),
            [
                [1 - exit_probabilities[0], exit_probabilities[0]],
                [exit_probabilities[1], 1 - exit_probabilities[1]],
            ],
            emissions,
        )

    best = optimize.minimize(
        lambda exit_probabilities: -build_model(exit_probabilities).log_likelihood(x),
        [0.3, 0.3],
        bounds=[(1e-3, 0.999)] * 2,
        tol=1e-13,
    )
    initial = kk.HMM([0.9, 0.1], UNIFORM_TRANSITIONS, emissions)
    fit = kk.baum_welch(initial, x, start="stationary", fixed="emissions", tol=1e-11)
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-7)
    assert_allclose(fit.model.start @ fit.model.transitions, fit.model.start)
    assert np.diff(fit.history).min() > -1e-10
    assert fit.n_parameters == 2


def test_min_duration_constrains_only_shorter_dwell_times():
    model = kk.HMM([1, 0, 0], np.full((3, 3), 0.1) + 0.7 * np.eye(3), kk.Categorical(np.eye(3)))
    x = [0] * 10 + [1, 2, 1, 2, 1, 0]
    rows = run_one_update(model, x, min_duration=4).model.transitions
    assert_allclose(rows, [[0.9, 0.1, 0], [1 / 12, 0.75, 2 / 12], [0, 0.25, 0.75]], atol=1e-15)


def test_baum_welch_matches_published_ice_cream_updates():
    model, x, published = load_textbook_case("ice_cream")
    fit = kk.baum_welch(model, x, max_iter=10, tol=None)
    assert_allclose(np.exp(fit.history), published["probability_after_0_to_10_updates"], rtol=1e-10)
    assert_allclose(fit.model.end, published["after_10_updates"]["end"], rtol=1e-8)


def test_interrupt_keeps_completed_updates(fraction_model, monkeypatch):
    x, run_update, calls = [0, 0, 1, 1, 1, 0], CompiledState.run_compiled_update, []

    def interrupt_update(*arguments):
        calls.append(None)
        if len(calls) > 2:
            raise KeyboardInterrupt
        return run_update(*arguments)

    uninterrupted = kk.baum_welch(fraction_model, x, max_iter=2, tol=None)
    monkeypatch.setattr(CompiledState, "run_compiled_update", interrupt_update)
    fit = kk.baum_welch(fraction_model, x)
    assert (fit.stop_reason, fit.converged) == ("interrupted", False)
    assert_array_equal(fit.model.transitions, uninterrupted.model.transitions)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pseudocounts": -1}, "pseudocounts: expected a number of 0 or more"),
        ({"pseudocounts": {"transitions": [[1, -1], [1, 1]]}}, "is -1.0, but it must be 0 or more"),
        ({"priors": {"transitions": kk.Prior(UNIFORM_TRANSITIONS)}}, "take pseudocounts= instead"),
        ({"priors": {"probabilities": UNIFORM_TRANSITIONS}}, "kk.Prior"),
        ({"fixed": {"transitions": UNIFORM_TRANSITIONS}}, "expected True or False"),
        ({"fixed": {"start": [True] * 3}}, r"shape \(2,\)"),
        ({"weights": [1, 2]}, "got 2 for 1 sequences"),
        ({"start": "stationary", "fixed": "start"}, "both fixed and stationary"),
        (
            {"min_duration": 50, "fixed": "transitions"},
            "requires a self-transition probability of at least 0.98",
        ),
        ({"min_duration": 0.5}, "must be from 1"),
        ({"method": "hard"}, 'not one of "baum-welch", "viterbi"'),
    ],
)
def test_invalid_option_raises_input_error(fraction_model, options, message):
    with pytest.raises(kk.InputError, match=message):
        kk.baum_welch(fraction_model, [0, 1, 1], **options)
