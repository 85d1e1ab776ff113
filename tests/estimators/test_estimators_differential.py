"""The estimators match hmmlearn, given the same parameters and settings."""

import inspect
import logging

import numpy as np
import pytest
from hmmlearn import base as hmmlearn_base
from hmmlearn import hmm as hmmlearn_hmm
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

from kakure import estimators

N_STATES, N_MIX, N_FEATURES = 3, 2, 4
LENGTHS = [300, 1, 149, 150]
COVARIANCE_TYPES = "spherical", "diag", "full", "tied"
CASES = ["CategoricalHMM", "MultinomialHMM", "PoissonHMM"]
CASES += [
    f"{name} {covariance_type}"
    for name in ("GaussianHMM", "GMMHMM")
    for covariance_type in COVARIANCE_TYPES
]
TOLERANCE = {"rtol": 1e-8, "atol": 1e-10}


@pytest.fixture(autouse=True)
def _silence_hmmlearn(caplog):
    caplog.set_level(logging.ERROR, "hmmlearn")


@pytest.fixture(autouse=True, scope="module")
def _limit_threads():
    with threadpool_limits(1):  # hmmlearn's k-means takes far longer with more.
        yield


def sample_covars(covariance_type, batch_shape, rng):
    if covariance_type in ("spherical", "diag"):
        return rng.uniform(
            0.5, 2, batch_shape if covariance_type == "spherical" else (*batch_shape, N_FEATURES)
        )
    factors = rng.normal(
        0,
        0.4,
        (*(batch_shape[:-1] if covariance_type == "tied" else batch_shape), N_FEATURES, N_FEATURES),
    )
    return factors @ factors.mT + 0.5 * np.eye(N_FEATURES)


def build_parameters(case):
    name, _, covariance_type = case.partition(" ")
    rng = np.random.default_rng(0)
    values = {
        "startprob_": rng.dirichlet([5] * N_STATES),
        "transmat_": rng.dirichlet([5] * N_STATES, N_STATES),
    }
    if name == "PoissonHMM":
        return values | {"lambdas_": rng.uniform(1, 9, (N_STATES, N_FEATURES))}
    if not covariance_type:
        return values | {"emissionprob_": rng.dirichlet([2] * N_FEATURES, N_STATES)}
    batch_shape = (N_STATES, N_MIX) if name == "GMMHMM" else (N_STATES,)
    values |= {
        "means_": rng.normal(0, 3, (*batch_shape, N_FEATURES)),
        "covars_": sample_covars(covariance_type, batch_shape, rng),
    }
    return (
        values | {"weights_": rng.dirichlet([5] * N_MIX, N_STATES)} if name == "GMMHMM" else values
    )


def build_estimator(module, case, values=None, **settings):
    name, _, covariance_type = case.partition(" ")
    shape = {"GMMHMM": {"n_mix": N_MIX}, "MultinomialHMM": {"n_trials": 6}}.get(name, {})
    shape |= {"covariance_type": covariance_type} if covariance_type else {}
    # hmmlearn's default covariance priors are not flat in these cases.
    explicit = {"covars_prior": 0} if name == "GaussianHMM" else {}
    explicit |= {"covars_prior": -1 - N_FEATURES / 2} if case == "GMMHMM spherical" else {}
    explicit |= {"init_params": "", "n_iter": 10, "tol": -np.inf, "random_state": 0}
    estimator = getattr(module, name)(N_STATES, **(shape | explicit | settings))
    for attribute, value in (build_parameters(case) if values is None else values).items():
        setattr(estimator, attribute, value.copy())
    return estimator


def sample_data(case):
    return build_estimator(estimators, case).sample(sum(LENGTHS))[0]


def assert_same_parameters(case, estimator, reference, **tolerance):
    for name in build_parameters(case):
        expected = getattr(reference, name)
        if (case, name) == ("GaussianHMM spherical", "covars_"):
            expected = expected[:: len(expected) // N_STATES]  # hmmlearn repeats each matrix.
        assert_allclose(
            getattr(estimator, name), expected, err_msg=name, **(tolerance or TOLERANCE)
        )


def assert_same_fit(case, values=None, **settings):
    x = sample_data(case)
    estimator, reference = (
        build_estimator(module, case, values, **settings).fit(x, LENGTHS)
        for module in (estimators, hmmlearn_hmm)
    )
    assert_allclose(estimator.monitor_.history, reference.monitor_.history, rtol=1e-10)
    assert estimator.monitor_.iter == reference.monitor_.iter
    assert_same_parameters(case, estimator, reference)
    return estimator


@pytest.mark.parametrize("name", sorted({case.split()[0] for case in CASES}))
def test_constructor_signatures_match(name):
    actual, expected = (
        inspect.signature(getattr(module, name)).parameters for module in (estimators, hmmlearn_hmm)
    )
    assert [(p.name, p.kind) for p in actual.values()] == [
        (p.name, p.kind) for p in expected.values()
    ]
    changed = {p for p in actual if actual[p].default != expected[p].default}
    assert changed <= {"n_iter", "tol", "min_covar", "covars_prior"}


@pytest.mark.parametrize("implementation", ["log", "scaling"])
@pytest.mark.parametrize("case", CASES)
def test_scores_paths_and_posteriors_match(case, implementation):
    x = sample_data(case)
    estimator, reference = (
        build_estimator(module, case, implementation=implementation)
        for module in (estimators, hmmlearn_hmm)
    )
    for lengths in None, LENGTHS:
        score, posteriors = reference.score_samples(x, lengths)
        for actual in estimator.score(x, lengths), estimator.score_samples(x, lengths)[0]:
            assert_allclose(actual, score, **TOLERANCE)
        for actual in estimator.predict_proba(x, lengths), estimator.score_samples(x, lengths)[1]:
            assert_allclose(actual, posteriors, **TOLERANCE)
        path_score, path = reference.decode(x, lengths)
        assert_allclose(estimator.decode(x, lengths)[0], path_score, **TOLERANCE)
        if case in ("CategoricalHMM", "MultinomialHMM"):  # Repeated values make paths tie.
            for candidate in path, estimator.predict(x, lengths):
                assert_allclose(
                    estimator.model_.log_likelihood(x, lengths, labels=candidate), path_score, 1e-13
                )
        else:
            assert_array_equal(estimator.predict(x, lengths), path)
        assert_array_equal(
            estimator.decode(x, lengths, "map")[1], reference.decode(x, lengths, "map")[1]
        )
    assert_allclose(
        estimator.get_stationary_distribution(),
        reference.get_stationary_distribution(),
        **TOLERANCE,
    )


@pytest.mark.parametrize("case", CASES)
def test_criteria_match_except_for_mixture_weight_count(case):
    x = sample_data(case)
    estimator = build_estimator(estimators, case)
    reference = build_estimator(hmmlearn_hmm, case)
    assert_allclose(
        estimator.score(x), reference.score(x)
    )  # hmmlearn counts nothing until it has scored.
    n_extra_parameters = (N_STATES - 1) * (N_MIX - 1) if "GMM" in case else 0
    assert_allclose(
        estimator.aic(x, LENGTHS), reference.aic(x, LENGTHS) + 2 * n_extra_parameters, **TOLERANCE
    )
    assert_allclose(
        estimator.bic(x, LENGTHS),
        reference.bic(x, LENGTHS) + np.log(len(x)) * n_extra_parameters,
        **TOLERANCE,
    )


@pytest.mark.parametrize("case", [case for case in CASES if "GMM" not in case])
def test_ten_updates_match(case):
    assert assert_same_fit(case).monitor_.iter == 10


@pytest.mark.parametrize("case", CASES)
def test_updates_of_single_parameter_match(case):
    for letter in build_estimator(estimators, case).params:
        # hmmlearn's GaussianHMM gathers the sums for covariances only if it learns the means.
        needs_means = letter == "c" and "Gaussian" in case
        assert_same_fit(case, params="mc" if needs_means else letter, n_iter=3)


@pytest.mark.parametrize("params", ["stwm", "stwc"])
@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_mixture_updates_match_with_fixed_means_or_covariances(covariance_type, params):
    assert_same_fit(f"GMMHMM {covariance_type}", params=params)


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_mixture_matches_at_convergence(covariance_type):
    case = f"GMMHMM {covariance_type}"
    x, tolerance = sample_data(case), {"rtol": 1e-8, "atol": 1e-8}
    estimator, reference = (
        build_estimator(module, case, n_iter=80).fit(x, LENGTHS)
        for module in (estimators, hmmlearn_hmm)
    )
    assert_allclose(estimator.score(x, LENGTHS), reference.score(x, LENGTHS), rtol=1e-10)
    assert_same_parameters(case, estimator, reference, **tolerance)


def build_priors(case):
    name, _, covariance_type = case.partition(" ")
    uniform = np.random.default_rng(1).uniform
    settings = {
        "startprob_prior": uniform(1, 3, N_STATES),
        "transmat_prior": uniform(1, 9, (N_STATES, N_STATES)),
    }
    if name == "CategoricalHMM":
        settings |= {"emissionprob_prior": uniform(1, 9, (N_STATES, N_FEATURES))}
    if name == "GaussianHMM":
        covars = sample_covars(
            "diag" if covariance_type == "spherical" else covariance_type,
            (N_STATES,),
            np.random.default_rng(2),
        )
        settings |= {"means_prior": uniform(-1, 1, (N_STATES, N_FEATURES)), "means_weight": 2.0}
        settings |= {"covars_prior": covars, "covars_weight": 9.0}
    if name == "GMMHMM":
        covars = sample_covars(covariance_type, (N_STATES, N_MIX), np.random.default_rng(2))
        shape = covars.shape[:-2] if covariance_type in ("full", "tied") else covars.shape
        settings |= {
            "means_prior": uniform(-1, 1, (N_STATES, N_MIX, N_FEATURES)),
            "means_weight": uniform(1, 3, (N_STATES, N_MIX)),
        }
        settings |= {"covars_prior": covars, "covars_weight": uniform(1, 5, shape)}
        settings |= {"weights_prior": uniform(1, 9, N_MIX)}
    return settings


@pytest.mark.parametrize("case", CASES)
def test_priors_match(case):
    for params in ["stwm", "stwc"] if "GMM" in case else [build_estimator(estimators, case).params]:
        assert_same_fit(case, params=params, **build_priors(case))


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
def test_explicit_default_covariance_prior_matches(covariance_type):
    assert_same_fit(f"GaussianHMM {covariance_type}", covars_prior=1e-2, min_covar=1e-3)


def test_poisson_prior_uses_state_occupancy_unlike_hmmlearn():
    x, prior = sample_data("PoissonHMM"), {"lambdas_prior": 5.0, "lambdas_weight": 3.0}
    gamma = build_estimator(hmmlearn_hmm, "PoissonHMM").predict_proba(x)
    sums, occupancy = gamma.T @ x, gamma.sum(axis=0)[:, None]
    estimator, reference = (
        build_estimator(module, "PoissonHMM", n_iter=1, **prior).fit(x)
        for module in (estimators, hmmlearn_hmm)
    )
    assert_allclose(estimator.lambdas_, (sums + 5) / (occupancy + 3), **TOLERANCE)
    assert_allclose(reference.lambdas_, (len(x) * sums / occupancy + 5) / (len(x) + 3), **TOLERANCE)


def test_priors_below_one_are_clipped_at_zero():
    prior = np.ones((N_STATES, N_STATES))
    prior[0] = 0.01
    values = build_parameters("CategoricalHMM")
    values["transmat_"][0] = [0.6, 0.399, 0.001]
    settings = {"transmat_prior": prior, "startprob_prior": 0.5, "emissionprob_prior": 0.2}
    assert assert_same_fit("CategoricalHMM", values, **settings).transmat_[0, 2] == 0


def test_prior_keeps_zeros_in_transitions_but_not_in_emissions():
    values = build_parameters("CategoricalHMM")
    values["startprob_"], values["transmat_"][0] = np.array([0.5, 0.5, 0]), [0.5, 0.5, 0]
    values["emissionprob_"][0] = [0.5, 0.5, 0, 0]
    settings = {"startprob_prior": 2, "transmat_prior": np.r_[2:5], "emissionprob_prior": 2}
    estimator = assert_same_fit("CategoricalHMM", values, **settings)
    assert estimator.startprob_[2] == estimator.transmat_[0, 2] == 0 < estimator.emissionprob_.min()


@pytest.mark.parametrize("tol", [1e6, 1.0, 1e-2])
def test_explicit_tol_stops_at_same_update(tol):
    estimator = assert_same_fit("PoissonHMM", n_iter=500, tol=tol)
    assert estimator.monitor_.converged
    assert estimator.monitor_.iter < 500


@pytest.mark.parametrize("covariance_type", ["diag", "full", "tied"])
def test_initial_covariances_are_sample_covariances_plus_min_covar(covariance_type):
    case = f"GaussianHMM {covariance_type}"
    values = {name: v for name, v in build_parameters(case).items() if name != "covars_"}
    # This value is below all learned variances, because hmmlearn does not apply it as a floor.
    assert_same_fit(case, values, init_params="c", min_covar=0.05)


def test_hmmlearn_monitor_can_be_assigned():
    x = sample_data("PoissonHMM")
    fits = [
        build_estimator(module, "PoissonHMM", n_iter=50) for module in (estimators, hmmlearn_hmm)
    ]
    for estimator in fits:
        estimator.monitor_ = hmmlearn_base.ConvergenceMonitor(0.1, 50, False)
        estimator.fit(x).fit(x)
    assert_allclose(*(estimator.monitor_.history for estimator in fits), rtol=1e-10)


@pytest.mark.parametrize("is_fitted", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_from_hmmlearn_preserves_likelihood_and_settings(case, is_fitted):
    x, reference = sample_data(case), build_estimator(hmmlearn_hmm, case, n_iter=2)
    estimator = estimators.from_hmmlearn(reference.fit(x) if is_fitted else reference)
    assert type(estimator).__name__ == type(reference).__name__
    assert_allclose(estimator.model_.log_likelihood(x), reference.score(x), rtol=1e-10)
    assert estimator.fit(x).monitor_.iter == 2


def test_from_hmmlearn_rejects_subclass():
    with pytest.raises(ValueError, match=r"fitted: expected hmmlearn's .* got a Mine"):
        estimators.from_hmmlearn(type("Mine", (hmmlearn_hmm.PoissonHMM,), {})())
