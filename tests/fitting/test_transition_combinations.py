"""`fit` with transition covariates, end probabilities and a second order, against SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import kakure as kk

END = np.array([0.05, 0.1])


def sample_labelled_data(order, n_sequences, seed=0):
    """Return observations, states, covariates and lengths from a two-state logit with an end."""
    rng = np.random.default_rng(seed)
    intercepts, slopes = rng.uniform(-1, 1, (2, 3, 2))
    states, covariates, lengths = [], [], []
    for _ in range(n_sequences):
        path, z = [2, rng.integers(2)], [rng.normal(3)]
        while rng.random() > END[path[-1]]:
            z.append(rng.normal(3))
            cell = path[-2] if order == 2 else 0, path[-1]
            score = intercepts[cell] + slopes[cell] * (z[-1] - 3)
            path.append(int(rng.random() < special.expit(score)))
        states += path[1:]
        covariates += z
        lengths.append(len(z))
    states = np.array(states)
    return rng.normal(3.0 * states), states, np.array(covariates), np.array(lengths)


def maximize_logistic_likelihood(z, outcomes, weights):
    """Return the maximum log-likelihood, the slope and its standard error."""
    design, signs = np.column_stack([np.ones(len(z)), z]), 2 * outcomes - 1
    best = optimize.minimize(
        lambda beta: -weights @ special.log_expit(signs * (design @ beta)), [0, 0], tol=1e-9
    )
    p = special.expit(design @ best.x)
    covariance = np.linalg.inv(design.T * (weights * p * (1 - p)) @ design)
    return -best.fun, best.x[1], covariance[1, 1] ** 0.5


def maximize_multinomial_likelihood(counts):
    return special.xlogy(counts, counts / np.sum(counts)).sum()


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("has_end", [False, True])
@pytest.mark.parametrize("order", [1, 2])
def test_supervised_logit_matches_logistic_regression_per_history(order, has_end, is_weighted):
    x, states, z, lengths = sample_labelled_data(order, 200)
    weights = 1.0 + is_weighted * (np.arange(200) % 3)
    options = {"labels": states, "transition_covariates": z, "pseudocounts": 0}
    options |= {"weights": weights} if is_weighted else {}
    fit = kk.fit(x, lengths=lengths, order=order, end=has_end, **options)
    slopes, errors = fit.model.logit.slopes, fit.intervals()["transition_slopes"].error

    firsts, step_weights = lengths.cumsum() - lengths, weights.repeat(lengths)
    previous = np.roll(states, 1)
    previous[firsts] = 2
    is_last = np.roll(previous == 2, -1)
    expected = maximize_multinomial_likelihood(np.bincount(states[firsts], weights))
    for state in 0, 1:
        values, value_weights = x[states == state], step_weights[states == state]
        mean = np.average(values, weights=value_weights)
        deviation = np.average((values - mean) ** 2, weights=value_weights) ** 0.5
        expected += value_weights @ stats.norm(mean, deviation).logpdf(values)
    histories = list(np.ndindex((3, 2)[-order:]))
    for history in histories:
        is_history = (states == history[-1]) & ((previous == history[0]) | (order == 1))
        following = np.flatnonzero(is_history & ~is_last) + 1
        switches = (states[following] != history[-1]).astype(int)
        maximum, slope, error = maximize_logistic_likelihood(
            z[following], switches, step_weights[following]
        )
        end_counts = np.bincount(is_last[is_history], step_weights[is_history])
        expected += maximum + has_end * maximize_multinomial_likelihood(end_counts)
        assert slopes[*history, 1 - history[-1], 0] == pytest.approx(slope, abs=1e-4)
        assert errors[*history, 1 - history[-1], 0] == pytest.approx(error, rel=1e-3)
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-5)
    assert fit.n_parameters == 5 + len(histories) * (2 + has_end)
    assert (fit.converged, fit.n_starts, fit.model.order) == (True, 0, order)


@pytest.mark.parametrize("has_end", [False, True])
def test_smoothed_second_order_logit_maximizes_witten_bell_posterior(has_end):
    x, states, z, lengths = sample_labelled_data(2, 15)
    options = {"lengths": lengths, "labels": states, "transition_covariates": z}
    fit = kk.fit(x, order=2, end=has_end, **options)
    logit = fit.model.logit
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(x, **options))

    previous = np.roll(states, 1)
    previous[lengths.cumsum() - lengths] = 2
    following = np.roll(np.where(previous == 2, 2, states), -1)
    incoming = np.r_[np.bincount(states), len(lengths)] + 1
    is_counted = (following < 2) | has_end
    backoff = np.tile(incoming / incoming.sum() * [1, 1, has_end], (2, 1))
    np.add.at(backoff, (states[is_counted], following[is_counted]), 1)
    backoff /= backoff.sum(axis=1, keepdims=True)
    for history in np.ndindex(3, 2):
        is_history = (previous == history[0]) & (states == history[1])
        pseudocounts = 4 * len(set(following[is_history & is_counted])) * backoff[history[1], :2]
        steps = np.flatnonzero(is_history & (following < 2)) + 1
        _, slope, _ = maximize_logistic_likelihood(
            np.r_[z[steps], logit.design.origin.repeat(2)],
            np.r_[states[steps], 0, 1],
            np.r_[np.ones(len(steps)), pseudocounts],
        )
        assert np.diff(logit.slopes[history][:, 0]).item() == pytest.approx(slope, abs=1e-3)


@pytest.mark.parametrize("pseudocounts", [None, 0])
def test_second_order_logit_keeps_topology_and_tolerates_unobserved_pairs(pseudocounts, tmp_path):
    rng = np.random.default_rng(0)
    lengths = rng.integers(2, 9, (30, 3))
    states = np.tile(np.arange(3), 30).repeat(lengths.ravel())
    x, z = rng.normal(3.0 * states), rng.normal(size=len(states))
    options = {"lengths": lengths.sum(axis=1), "labels": states, "transition_covariates": z}
    fit = kk.fit(
        x, order=2, topology="left-to-right", end=True, pseudocounts=pseudocounts, **options
    )
    assert fit.converged
    assert not (fit.model.transitions * (1 - np.eye(3) - np.eye(3, k=1))).any()
    assert_allclose(fit.model.transitions.sum(axis=2) + fit.model.end, 1)
    assert "Counted from the labels" in str(fit)
    fit.model.save(tmp_path / "model.json")
    loaded = kk.load(tmp_path / "model.json")
    assert loaded.log_likelihood(x, **options) == pytest.approx(fit.log_likelihood)


def test_second_order_with_emission_covariates_matches_least_squares():
    x, states, z, lengths = sample_labelled_data(2, 40)
    options = {"lengths": lengths, "labels": states, "covariates": z}
    fit = kk.fit(x + 2 * z, order=2, **options)
    expected = [np.polyfit(z[states == k], x[states == k], 1)[0] + 2 for k in (0, 1)]
    assert_allclose(fit.model.emissions.slopes.ravel(), expected)
    assert fit.log_likelihood == pytest.approx(fit.model.log_likelihood(x + 2 * z, **options))


def test_unsupervised_logit_with_end_matches_direct_maximization():
    x, _, z, lengths = sample_labelled_data(1, 30)
    fit = kk.fit(x, 2, lengths=lengths, end=True, transition_covariates=z)
    firsts = lengths.cumsum() - lengths

    def compute_loss(parameters):
        """Run the forward algorithm on all the sequences at once."""
        means, log_deviations, intercepts, slopes, end_scores = parameters[1:].reshape(5, 2)
        densities = stats.norm.pdf(x[:, None], means, np.exp(log_deviations))
        to_second = special.expit(intercepts + slopes * (z[:, None] - 3))
        end = special.expit(end_scores)
        matrices = np.stack([1 - to_second, to_second], axis=2) * (1 - end)[:, None]
        alpha = special.expit(parameters[0] * np.array([-1, 1])) * densities[firsts]
        for t in range(1, lengths.max()):
            is_active = lengths > t
            steps = firsts[is_active] + t
            predicted = np.einsum("si,sij->sj", alpha[is_active], matrices[steps])
            alpha[is_active] = predicted * densities[steps]
        return -np.log(alpha @ end).sum()

    best = optimize.minimize(compute_loss, [0, 0, 3, 0, 0, 0, 0, 0, 0, -2.5, -2.5])
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-4)
    assert_allclose(fit.model.end, special.expit(best.x[-2:]), atol=1e-3)
    assert fit.n_parameters == 11


@pytest.mark.parametrize(
    "options",
    [
        {"fixed": {"means": [0, None]}},
        {"min_duration": 2},
        {"start": "stationary"},
        {"transitions": np.full((4, 2, 2), 0.5)},
    ],
)
def test_second_order_rejects_first_order_options(options):
    with pytest.raises(kk.InputError, match="a second order takes no"):
        kk.fit([0.1, 0.2, 3.1, 3.3], labels=[0, 0, 1, 1], order=2, **options)
