"""Random models, and their expected results from SciPy densities and the reference algorithms."""

import json
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, stats

import kakure as kk
from kakure.backends.reference import Trellis
from kakure.core.logarithms import compute_log, logsumexp

BASIC_FAMILIES = ["categorical", "diagonal", "full", "poisson"]


def load_json_fixture(name):
    return json.loads((Path(__file__).parents[1] / "fixtures" / name).read_text())


def load_textbook_case(name):
    case = load_json_fixture("textbook.json")[name]
    emissions = kk.Categorical(case["emissions"], case["symbols"])
    model = kk.HMM(case["start"], case["transitions"], emissions, end=case.get("end"))
    return model, case["observations"], case["expected"]


def sample_stochastic_matrix(rng, n_rows, n_columns, zero_fraction=0.0):
    """Return a row-stochastic matrix in which about `zero_fraction` of the entries are 0."""
    rows = rng.random((n_rows, n_columns)) + 0.01
    rows[rng.random(rows.shape) < zero_fraction] = 0
    rows[np.arange(n_rows), rng.integers(n_columns, size=n_rows)] += 0.1
    return rows / rows.sum(axis=1, keepdims=True)


def build_random_emissions(rng, family, n_states, zero_fraction=0.0):
    n_features = rng.choice([1, 2, 5, 9])
    if family == "categorical":
        return kk.Categorical(
            sample_stochastic_matrix(rng, n_states, rng.choice([2, 4, 8, 9, 30]), zero_fraction)
        )
    if family == "poisson":
        return kk.Poisson(rng.gamma(1, 15, (n_states, min(n_features, 2))))
    means = rng.normal(size=(n_states, n_features))
    if family == "diagonal":
        return kk.Gaussian(means, rng.uniform(0.3, 2, means.shape))
    factors = rng.normal(size=(n_states, n_features, n_features))
    return kk.Gaussian(means, covariances=factors @ factors.transpose(0, 2, 1) + np.eye(n_features))


def build_random_model(rng, family, n_states, zero_fraction=0.0, stickiness=0.0, has_end=False):
    transitions = sample_stochastic_matrix(rng, n_states, n_states, zero_fraction)
    transitions = stickiness * np.eye(n_states) + (1 - stickiness) * transitions
    end_probabilities = rng.uniform(0.01, 0.2, n_states) if has_end else None
    return kk.HMM(
        sample_stochastic_matrix(rng, 1, n_states, zero_fraction)[0],
        transitions * (1 - end_probabilities[:, None]) if has_end else transitions,
        build_random_emissions(rng, family, n_states, zero_fraction),
        end=end_probabilities,
    )


def sample_sequences(rng, model, lengths):
    """Sample sequences of exactly `lengths`, ignoring the model's end probabilities."""
    rows = model.transitions / model.transitions.sum(axis=1, keepdims=True)
    model_without_end = kk.HMM(model.start, rows, model.emissions)
    return [model_without_end.sample(int(n), rng)[0] for n in lengths]


def build_reference_trellis(model, x):
    emissions = model.emissions
    if isinstance(emissions, kk.Categorical):
        densities = compute_log(emissions.probabilities[:, x].T)
    elif isinstance(emissions, kk.Poisson):
        rates = emissions.rates.reshape(model.n_states, -1)
        densities = stats.poisson.logpmf(np.reshape(x, (len(x), 1, -1)), rates).sum(axis=2)
    else:
        pairs = zip(emissions.means, emissions.covariances, strict=True)
        densities = np.column_stack([stats.multivariate_normal(*p).logpdf(x) for p in pairs])
    end = np.zeros(model.n_states) if model.end is None else compute_log(model.end)
    return Trellis(compute_log(model.start), compute_log(model.transitions), end, densities)


def assert_matches_reference(model, sequences, tolerance=1e-9):
    references = [build_reference_trellis(model, x) for x in sequences]
    likelihoods = [reference.compute_log_likelihood() for reference in references]
    assert_allclose(model.log_likelihoods(sequences), likelihoods, rtol=1e-11, atol=1e-11)

    gamma = np.exp(np.concatenate([reference.compute_log_gamma() for reference in references]))
    assert_allclose(model.posteriors(sequences), gamma, atol=tolerance, rtol=0)

    alpha = np.concatenate([reference.compute_log_alpha() for reference in references])
    filtered = np.exp(alpha - logsumexp(alpha, axis=1, keepdims=True))
    assert_allclose(model.filter(sequences), filtered, atol=tolerance, rtol=0)

    counts = sum(np.exp(reference.compute_log_xi()).sum(axis=0) for reference in references)
    assert_allclose(model.expected_transitions(sequences), counts, atol=tolerance, rtol=tolerance)

    paths, scores = zip(*(reference.viterbi() for reference in references), strict=True)
    path = model.viterbi(sequences)
    assert_array_equal(path.states, np.concatenate(paths))
    assert_allclose(path.log_probability, sum(scores), rtol=1e-11, atol=1e-11)


def build_joint_normal(linear, path, x, covariates):
    """Return the mean and covariance of all of `x`, given the state `path`.

    The first `lags` values are constants or, if any is missing, follow the stationary distribution.
    """
    n, lags, n_steps = linear.n_features, linear.lags, len(x)
    m, y = n * lags, np.reshape(x, (n_steps, n))
    z = np.reshape(covariates[:n_steps], (n_steps, -1)) if covariates is not None else y[:, :0]

    def get_step_dynamics(state, t):
        slopes, noise = linear.slopes[state].reshape(n, -1), np.zeros((m, m))
        noise[:n, :n] = linear.at_origin.covariances[state]
        intercept = linear.intercepts[state] + slopes[:, :-m] @ z[t]
        return intercept, np.vstack([slopes[:, -m:], np.eye(m - n, m)]), noise

    mean, covariance = np.zeros(n_steps * n), np.zeros((n_steps * n,) * 2)
    newest_first = np.arange(m).reshape(lags, n)[::-1].ravel()
    mean[:m] = y[:lags].ravel()
    if np.isnan(y[:lags]).any():
        intercept, companion, noise = get_step_dynamics(path[0], lags)
        mean[:m] = np.linalg.solve(np.eye(m) - companion, np.pad(intercept, (0, m - n)))
        stationary = linalg.solve_discrete_lyapunov(companion, noise)
        covariance[:m, :m] = stationary[np.ix_(newest_first, newest_first)]
    for t in range(lags, n_steps):
        current, lagged = slice(t * n, (t + 1) * n), (t - lags) * n + newest_first
        intercept, companion, noise = get_step_dynamics(path[t], t)
        mean[current] = intercept + companion[:n] @ mean[lagged]
        covariance[current] = companion[:n] @ covariance[lagged]
        covariance[:, current] = covariance[current].T
        covariance[current, current] = (
            companion[:n] @ covariance[lagged][:, current] + noise[:n, :n]
        )
    return mean, covariance


def compute_last_density(linear, path, x, covariates=None):
    """Return log p(x[-1] | x[:-1], path), from ratios of marginal densities."""
    (mean, covariance), y = build_joint_normal(linear, path, x, covariates), np.ravel(x)
    is_random, n, log_density = ~np.isnan(y) & (covariance.diagonal() > 0), linear.n_features, 0

    def compute_log_marginal(stop):
        observed = np.flatnonzero(is_random[:stop])
        block = covariance[np.ix_(observed, observed)]
        return len(observed) and stats.multivariate_normal.logpdf(
            y[observed], mean[observed], block
        )

    for feature in np.flatnonzero(~np.isnan(y[-n:])):
        index = len(y) - n + feature
        if np.count_nonzero(~np.isnan(y[feature:index:n])) >= linear.lags:
            log_density += compute_log_marginal(index + 1) - compute_log_marginal(index)
        else:  # The diffuse density of docs/formulas.md.
            deviation = np.sqrt(linear.at_origin.covariances[path[-1], feature, feature])
            origin = linear.design.origin[feature - n * linear.lags]
            log_density -= np.log(28 * (deviation + abs(y[index] - origin)))
    return log_density


def compute_lag_densities(linear, x, covariates=None):
    """Return log densities of shape (steps, previous state, state).

    Entry [t, i, j] assumes state i at every step before t, and state j at step t.
    """
    table = np.zeros((len(x), linear.n_states, linear.n_states))
    for t, previous, state in np.ndindex(table.shape):
        if t >= linear.lags:
            path = [previous] * t + [state]
            table[t, previous, state] = compute_last_density(linear, path, x[: t + 1], covariates)
    return table
