"""The closed-form observed information, against differences of the log-likelihood."""

import numpy as np
import pytest
from hessians import assert_covariance_inverts_hessian

import kakure as kk
from kakure.fitting.uncertainty import information, louis, parameter_space

TRANSITIONS = [[0.8, 0.1, 0.1], [0.15, 0.7, 0.15], [0.2, 0.2, 0.6]]
MEANS = np.array([[0.0, 1.0], [2.0, 3.0], [4.0, 0.0]])
EMISSIONS = {
    "poisson": kk.Poisson(1 + 2 * MEANS),
    "gaussian": kk.Gaussian(1e3 * MEANS, 1e6 * (1 + MEANS / 4)),
    "tied": kk.Gaussian(MEANS, np.ones((3, 2)), tied=True),
    "categorical": kk.Categorical(0.05 + 0.35 * np.eye(3).repeat(2, axis=1)),
}


@pytest.fixture(autouse=True)
def use_closed_form_for_small_models(monkeypatch):
    monkeypatch.setattr(parameter_space, "MIN_CLOSED_FORM_PARAMETERS", 0)
    monkeypatch.setattr(louis, "_BATCH_FLOATS", 5000)


def fit_sample(name, n_sequences, **options):
    model = kk.HMM([0.3, 0.3, 0.4], TRANSITIONS, EMISSIONS[name])
    x = np.concatenate([model.sample(40, seed)[0] for seed in range(n_sequences)]).astype(float)
    x[np.random.default_rng(0).random(x.shape) < 0.05] = np.nan
    lengths = [40] * n_sequences
    return kk.baum_welch(model, x, lengths, tol=1e-9, max_iter=5000, **options), x, lengths


@pytest.mark.parametrize("name", EMISSIONS)
def test_covariance_inverts_hessian_with_weights_and_missing_values(name, monkeypatch):
    monkeypatch.delattr(information.ObjectiveGradient, "__call__")
    weights = 1 + np.arange(80) % 3 / 2
    fit, x, lengths = fit_sample(name, 80, weights=weights)
    assert_covariance_inverts_hessian(
        fit, lambda model: weights @ model.log_likelihoods(x, lengths)
    )


def test_statuses_and_errors_match_central_differences_at_boundary(monkeypatch):
    model = kk.HMM([1, 0, 0], TRANSITIONS, kk.Poisson([[0, 3], [4, 1], [9, 9]]))
    initial = kk.HMM([0.4, 0.3, 0.3], TRANSITIONS, kk.Poisson([[0.1, 3], [4, 1], [9, 9]]))
    x = model.sample(600, 0)[0]
    actual = kk.baum_welch(initial, x, tol=1e-9).intervals()
    monkeypatch.setattr(parameter_space, "MIN_CLOSED_FORM_PARAMETERS", 1000)
    for name, expected in kk.baum_welch(initial, x, tol=1e-9).intervals().items():
        np.testing.assert_array_equal(actual[name].status, expected.status)
        np.testing.assert_allclose(actual[name].error, expected.error, rtol=1e-4)
    assert (actual["start"].status == "boundary").all()


def test_errors_match_known_path_when_filtered_probabilities_underflow():
    # The filter leaves state 0 at the outlier, but only state 0 can explain the later steps.
    noise = np.random.default_rng(0).normal(size=(2, 10_000))
    x = np.r_[noise[0, :5000], 100, noise[0, 5000:], 100 + noise[1]]
    model = kk.HMM([1, 0], [[0.99, 0.01], [0, 1]], kk.Gaussian([0, 100], [1, 1]))
    fit = kk.baum_welch(model, x, tol=1e-9)
    expected = np.sqrt([x[:10_001].var() / 10_001, noise[1].var() / 10_000])
    np.testing.assert_allclose(fit.intervals()["means"].error, expected, rtol=1e-4)
