"""Standard errors and intervals from the observed information."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from example_models import (
    CATEGORICAL_EMISSIONS,
    COVARIATES,
    GAUSSIAN_EMISSIONS,
    GAUSSIAN_MODEL,
    LENGTHS,
    LOGIT,
    REGRESSIONS,
    START,
    TRANSITIONS,
)
from family_examples import FAMILY_EXAMPLES, Laplace, build_sticky_model, sample_with_missing
from hessians import assert_covariance_inverts_hessian
from scipy import sparse, special

import kakure as kk


def fit_to_convergence(model, x, lengths=None, **options):
    return kk.baum_welch(model, x, lengths, tol=1e-9, max_iter=5000, **options)


@pytest.mark.parametrize("name", [name for name in FAMILY_EXAMPLES if name != "laplace"])
def test_covariance_inverts_hessian_for_every_family_with_missing_values(name):
    emissions = FAMILY_EXAMPLES[name]
    x = sample_with_missing(emissions, 1500, 0.1)
    fit = fit_to_convergence(build_sticky_model(emissions), x, fixed="start")
    assert_covariance_inverts_hessian(fit, lambda model: model.log_likelihood(x))


@pytest.mark.parametrize("name", REGRESSIONS)
def test_covariance_inverts_hessian_for_regressions_with_logit(name):
    model, covariate_options = (
        kk.HMM(START, LOGIT, REGRESSIONS[name]),
        dict.fromkeys(["covariates", "transition_covariates"], COVARIATES),
    )
    x = model.sample(1200, **covariate_options)[0]
    fit = fit_to_convergence(model, x, LENGTHS, **covariate_options)
    assert_covariance_inverts_hessian(
        fit, lambda model: model.log_likelihood(x, LENGTHS, **covariate_options)
    )


@pytest.mark.usefixtures("layout")
def test_covariance_inverts_hessian_with_end_probabilities():
    model = kk.HMM(START, 0.9 * TRANSITIONS, GAUSSIAN_EMISSIONS, end=[0.1, 0.1])
    x = [model.sample(500, seed)[0] for seed in range(25)]
    assert_covariance_inverts_hessian(
        fit_to_convergence(model, x), lambda model: model.log_likelihood(x)
    )


def test_covariance_inverts_hessian_for_sparse_chain():
    ring = sparse.csr_array(0.8 * np.eye(3) + 0.2 * np.roll(np.eye(3), 1, 1))
    model = kk.HMM([1, 0, 0], ring, kk.Poisson([1, 6, 15]))
    x = model.sample(500)[0]
    fit = fit_to_convergence(model, x)
    assert_covariance_inverts_hessian(fit, lambda model: model.log_likelihood(x))
    assert [row["of"] for row in fit.intervals().records()[-2:]] == ["to 0", "to 2"]


def test_covariance_inverts_hessian_for_second_order():
    model = kk.HMM(START, [TRANSITIONS, TRANSITIONS[::-1], TRANSITIONS], GAUSSIAN_EMISSIONS)
    x = [model.sample(20, seed)[0] for seed in range(100)]
    fit = fit_to_convergence(model, x)
    assert_covariance_inverts_hessian(fit, lambda model: model.log_likelihood(x))
    assert "after the start, to 1" in repr(fit.intervals())


def test_covariance_inverts_hessian_with_stationary_start():
    x = GAUSSIAN_MODEL.sample(1200)[0]

    def compute_objective(model):
        exit_probabilities = model.transitions[[1, 0], [0, 1]]
        start = exit_probabilities / exit_probabilities.sum()
        assert model.start == pytest.approx(start, abs=1e-5)
        return kk.HMM(start, model.transitions, model.emissions).log_likelihood(x, [4] * 300)

    assert_covariance_inverts_hessian(
        fit_to_convergence(GAUSSIAN_MODEL, x, [4] * 300, start="stationary"), compute_objective
    )


def test_intervals_omit_per_step_transitions():
    matrices = np.random.default_rng(0).dirichlet([1, 1], (1200, 2))
    x = GAUSSIAN_MODEL.sample(1200, transitions=matrices)[0]
    fit = fit_to_convergence(GAUSSIAN_MODEL, x, LENGTHS, transitions=matrices)
    assert "transitions" not in fit.intervals()
    assert_covariance_inverts_hessian(
        fit, lambda m: m.log_likelihood(x, LENGTHS, transitions=matrices)
    )


def test_covariance_inverts_hessian_with_weights_priors_and_fixed_entries():
    model = kk.HMM(START, TRANSITIONS, kk.Poisson([[2, 3], [8, 1]]))
    x, weights = model.sample(1200)[0], np.arange(30) / 10
    fixed_mask = [[True, False], [False, False]]
    options = {"priors": {"rates": kk.Prior(4, 50)}, "pseudocounts": {"transitions": 20}}
    fit = fit_to_convergence(
        model, x, LENGTHS, weights=weights, fixed={"rates": fixed_mask}, **options
    )

    def compute_objective(model):
        rates = model.emissions.rates
        prior = 50 * (4 * np.log(rates) - rates).sum() + 20 * np.log(model.transitions).sum()
        return weights @ model.log_likelihoods(x, LENGTHS) + prior

    assert_covariance_inverts_hessian(fit, compute_objective)
    assert ((fit.intervals()["rates"].status == "fixed") == fixed_mask).all()


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-60, 0), (1e70, 0), (1, 1e9)])
def test_single_state_errors_match_closed_form_at_any_scale(scale, offset):
    x = np.random.default_rng(0).normal(size=200).round(3)
    intervals = kk.fit(x * scale + offset, 1, "gaussian").intervals(0.9)
    assert intervals["means"].error == pytest.approx(scale * x.std() / 200**0.5, rel=1e-5, abs=0)
    variance, half_width = x.var() * scale**2, 1.6448536 * (2 / 200) ** 0.5
    assert intervals["variances"].low == pytest.approx(
        variance * np.exp(-half_width), rel=1e-5, abs=0
    )
    assert intervals["variances"].high == pytest.approx(
        variance * np.exp(half_width), rel=1e-5, abs=0
    )


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 0), (1, 1e6)])
def test_single_state_errors_match_least_squares(scale, offset):
    z = COVARIATES[:, 0] * scale + offset
    y = COVARIATES[:, 1] + 2 * COVARIATES[:, 0]
    fit = kk.fit(y, 1, covariates=z)
    intervals, variance = fit.intervals(), fit.model.emissions.at_origin.variances[0]
    slope_variance = variance / (len(z) * z.var())
    assert intervals["slopes"].error.item() == pytest.approx(slope_variance**0.5, rel=1e-5)
    intercept_variance = variance / len(z) + z.mean() ** 2 * slope_variance
    assert intervals["intercepts"].error.item() == pytest.approx(intercept_variance**0.5, rel=1e-5)


def test_labelled_transition_errors_match_logistic_regression():
    x, states = kk.HMM(START, LOGIT, GAUSSIAN_EMISSIONS).sample(
        1200, transition_covariates=COVARIATES
    )
    fit = kk.fit(x, labels=states, transition_covariates=COVARIATES)
    intervals, terms = fit.intervals(), np.c_[np.ones(1200), COVARIATES][1:][states[:-1] == 0]
    intercepts, slopes = intervals["transition_intercepts"], intervals["transition_slopes"]
    p = special.expit(terms @ np.r_[intercepts.value[0, 1], slopes.value[0, 1]])
    expected = np.linalg.inv(terms.T * p * (1 - p) @ terms).diagonal() ** 0.5
    assert np.r_[intercepts.error[0, 1], slopes.error[0, 1]] == pytest.approx(expected, rel=1e-3)
    assert intercepts.status[0, 0] == slopes.status[0, 0, 0] == "fixed"


def test_probability_interval_uses_logit_scale():
    intervals = kk.fit([1] * 2 + [0] * 48, 1, "bernoulli").intervals()["probabilities"]
    bounds = special.expit(np.log(2 / 48) + np.array([-1, 1]) * 1.959964 * (1 / 2 + 1 / 48) ** 0.5)
    assert np.r_[intervals.low, intervals.high] == pytest.approx(bounds, rel=1e-5)


def test_errors_match_federal_funds_rate_reference(shared_data_directory):
    rates = pd.read_csv(shared_data_directory / "fedfunds.csv")["fedfunds"]
    intervals = kk.fit(rates, 2, covariance="tied", start="stationary").intervals()
    assert intervals["means"].error == pytest.approx([0.1767, 0.3000], abs=1e-4)


def test_boundary_estimate_has_no_interval():
    model = kk.HMM(START, TRANSITIONS, kk.Poisson([0.5, 20]))
    x = np.r_[np.zeros(50), np.random.default_rng(0).poisson(20, 50)]
    intervals = fit_to_convergence(model, x).intervals()
    assert intervals["start"].status.tolist() == ["boundary"] * 2
    assert intervals["rates"].status.tolist() == ["boundary", "estimated"]
    assert intervals["transitions"].status[:, 0].tolist() == ["estimated", "boundary"]
    assert np.isnan(intervals["rates"].high[0])
    assert intervals["rates"].error[1] == pytest.approx((x[50:].mean() / 50) ** 0.5, rel=1e-5)


def test_active_min_duration_has_boundary_status():
    intervals = fit_to_convergence(
        GAUSSIAN_MODEL, GAUSSIAN_MODEL.sample(1000)[0], min_duration=[5, 30]
    ).intervals()["transitions"]
    assert intervals.status[:, 0].tolist() == ["estimated", "boundary"]
    assert intervals.low[0, 0] > 0.8


@pytest.mark.parametrize(("family", "name"), [("t", "degrees"), ("negative-binomial", "sizes")])
def test_infinite_estimate_has_boundary_status(family, name):
    x = np.random.default_rng(0).binomial(12, 0.5, 500)
    assert kk.fit(x, 1, family).intervals()[name].status == "boundary"


def test_identical_states_leave_transitions_undetermined():
    model = kk.HMM(START, TRANSITIONS, kk.Poisson([3, 3]))
    intervals = fit_to_convergence(model, model.sample(300)[0], fixed="emissions").intervals()
    assert (intervals["transitions"].status == "undetermined").all()


def test_curved_ridge_is_undetermined_and_other_errors_are_unchanged():
    """The components of a mixture of single Bernoulli variables are not identifiable."""
    bernoulli_mixture = kk.Mixture([[0.5, 0.5]] * 2, kk.Bernoulli([0.1, 0.3, 0.6, 0.9]))
    model = kk.HMM(START, TRANSITIONS, kk.Independent([bernoulli_mixture, GAUSSIAN_EMISSIONS]))
    x = model.sample(600)[0]
    intervals = kk.baum_welch(model, x).intervals()
    assert (intervals["0.weights"].status == "undetermined").all()
    assert (intervals["0.probabilities"].status == "undetermined").all()
    single = kk.HMM(
        START, TRANSITIONS, kk.Independent([kk.Bernoulli([0.2, 0.7]), GAUSSIAN_EMISSIONS])
    )
    expected = fit_to_convergence(single, x).intervals()["1.means"].error
    assert intervals["1.means"].error == pytest.approx(expected, rel=1e-3)


def test_status_marks_unused_states_collapsed_states_and_empty_columns():
    x = np.c_[np.r_[np.random.default_rng(0).normal(size=50), [9.0] * 20], np.full(70, np.nan)]
    means = [[0, 0], [9, 0], [1000, 0]]
    intervals = fit_to_convergence(
        build_sticky_model(kk.Gaussian(means, np.ones((3, 2)))), x
    ).intervals()["means"]
    assert intervals.status[:, 0].tolist() == ["estimated", "collapsed", "undetermined"]
    assert intervals.status[0, 1] == "undetermined"


def test_perfect_separation_is_undetermined():
    intervals = kk.fit(
        (COVARIATES[:, 0] > 5) * 1, 1, "bernoulli", covariates=COVARIATES[:, 0]
    ).intervals()
    assert intervals["slopes"].status == intervals["intercepts"].status == "undetermined"


def test_nondifferentiable_maximum_has_not_smooth_status():
    model = build_sticky_model(Laplace([0], [1]))
    fit = fit_to_convergence(model, model.sample(201)[0])
    intervals = fit.intervals()
    assert intervals["locations"].status == "not smooth"
    assert intervals["scales"].error == pytest.approx(
        intervals["scales"].value / 201**0.5, rel=1e-5
    )
    assert fit.bootstrap()["locations"].error == pytest.approx(201**-0.5, rel=0.25)


def test_records_are_empty_without_free_parameters():
    fit = fit_to_convergence(GAUSSIAN_MODEL, [0.0, 1], fixed=["start", "transitions", "emissions"])
    assert fit.intervals().records() == []


def test_table_names_each_entry_and_escapes_html():
    model = kk.HMM(
        START,
        TRANSITIONS,
        kk.Independent([GAUSSIAN_EMISSIONS, CATEGORICAL_EMISSIONS]),
        ["<b>", "B"],
        columns=["u", "v"],
    )
    intervals = fit_to_convergence(model, model.sample(500)[0]).intervals()
    rows = pd.DataFrame(intervals.records()).set_index(["parameter", "state", "of"])
    assert rows.loc["v.probabilities", "B", "c"]["low"] == intervals["v.probabilities"].low[1, 2]
    assert "&lt;b&gt;" in intervals._repr_html_()
    assert "<b>" not in intervals._repr_html_()


def test_pickled_fit_excludes_data():
    fit = fit_to_convergence(GAUSSIAN_MODEL, GAUSSIAN_MODEL.sample(20_000)[0])
    assert len(pickle.dumps(fit)) < 10_000
    with pytest.raises(kk.InputError, match="pickled"):
        pickle.loads(pickle.dumps(fit)).intervals()
    assert copy.copy(fit).intervals()["means"].status[0] == "estimated"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: fit_to_convergence(GAUSSIAN_MODEL, x).intervals(95),
            "level: expected a probability",
        ),
        (lambda x: kk.baum_welch(GAUSSIAN_MODEL, x + 2, max_iter=1).intervals(), "below one"),
        (lambda x: fit_to_convergence(GAUSSIAN_MODEL, x, method="viterbi").intervals(), "viterbi"),
        (lambda x: kk.fit(x, labels=(x > 1) * 1, order=2).intervals(), "second order"),
        (lambda x: kk.fit(np.arange(8400) % 4200, 1, "categorical").intervals(), "limit"),
    ],
)
def test_intervals_reject_invalid_level_and_unsupported_fits(call, message):
    with pytest.raises(kk.InputError, match=message):
        call(GAUSSIAN_MODEL.sample(200)[0])
