"""The suite that every back end passes. To test a new one, add it to `BACKENDS`."""

import numpy as np
import pandas as pd
import pytest
from cpu_layouts import LAYOUT_CONFIGS
from hard_cases import HARD_CASES, build_hard_case
from model_cases import MODEL_KINDS, N_STATES, N_STEPS, build_enumeration_case
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import kakure as kk
from kakure.backends.cpu.backend import CpuBackend
from kakure.backends.reference import ReferenceBackend
from kakure.backends.selection import get_backend, use_backend
from kakure.data import time_grid

BACKENDS = {
    "reference": ReferenceBackend(),
    "cpu": CpuBackend(),
    "cpu, time-parallel": CpuBackend(LAYOUT_CONFIGS["time-parallel"]),
    "cpu, log space": CpuBackend(forces_log_space=True),
}
TRANSITIONS, GAUSSIAN = np.array([[0.8, 0.2], [0.3, 0.7]]), kk.Gaussian([0, 2], [1, 2])


@pytest.fixture(params=BACKENDS, autouse=True)
def backend(request):
    with use_backend(BACKENDS[request.param]) as backend:
        yield backend


@pytest.fixture(params=MODEL_KINDS)
def case(request):
    return build_enumeration_case(request.param)


def test_likelihoods_and_filter_match_enumeration(case):
    model, x, options = case.model, case.x, case.get_options()
    expected = case.log_likelihood(N_STEPS, is_terminated=True)
    assert model.log_likelihood(x, **options) == pytest.approx(expected, rel=1e-12)
    totals = [0, *map(case.log_likelihood, range(1, N_STEPS + 1))]
    assert_allclose(model.predictive_log_likelihoods(x, **options), np.diff(totals), atol=1e-12)
    filtered = [case.posteriors(steps)[-1] for steps in range(1, N_STEPS + 1)]
    assert_allclose(model.filter(x, **options), filtered, atol=1e-12)
    stream = model.stream()
    for t in range(N_STEPS):
        step = slice(t, t + 1)
        assert_allclose(
            stream.update(x[step], **case.get_options(step))[0], filtered[t], atol=1e-12
        )


def test_posteriors_and_transition_counts_match_enumeration(case):
    model, x, options = case.model, case.x, case.get_options()
    gamma = case.posteriors(N_STEPS, is_terminated=True)
    assert_allclose(model.posteriors(x, **options), gamma, atol=1e-12)
    paths, log_joint = case.enumerate_paths(is_terminated=True)
    previous = np.column_stack([np.full(len(paths), N_STATES), paths[:, :-2]])
    counts = np.zeros((N_STATES + 1, N_STATES, N_STATES))
    np.add.at(counts, (previous, paths[:, :-1], paths[:, 1:]), special.softmax(log_joint)[:, None])
    actual = model.expected_transitions(x, **options)
    actual = actual if isinstance(actual, np.ndarray) else actual.toarray()
    assert_allclose(actual, counts if model.order == 2 else counts.sum(axis=0), atol=1e-12)


def test_decoded_paths_match_enumeration(case):
    model, x, options = case.model, case.x, case.get_options()
    paths, log_joint = case.enumerate_paths(is_terminated=True)
    best = model.best_paths(x, 20, **options)
    assert len({path.states.tobytes() for path in best}) == len(best)
    expected = np.sort(log_joint[log_joint > -np.inf])[::-1][:20]
    assert_allclose([path.log_probability for path in best], expected, rtol=1e-12)
    viterbi, stepwise = model.viterbi(x, **options), model.posterior_decode(x, **options)
    assert viterbi.log_probability == pytest.approx(log_joint.max(), rel=1e-12)
    assert_array_equal(stepwise.states, case.posteriors(N_STEPS, is_terminated=True).argmax(axis=1))
    for path in *best, viterbi, stepwise, model.posterior_decode(x, legal=True, **options):
        assert_allclose(log_joint[(paths == path.states).all(axis=1)], path.log_probability)


def test_sampled_path_frequencies_match_enumeration(case):
    n, n_paths = 20_000, N_STATES**N_STEPS
    expected = n * special.softmax(case.enumerate_paths(is_terminated=True)[1])
    samples = case.model.sample_paths(case.x, n, **case.get_options())
    counts = np.bincount(np.ravel_multi_index(samples.T, [N_STATES] * N_STEPS), minlength=n_paths)
    assert not counts[expected == 0].any()
    bins = np.unique(np.where(expected > 10, np.arange(n_paths), -1), return_inverse=True)[1]
    assert stats.chisquare(np.bincount(bins, counts), np.bincount(bins, expected)).pvalue > 1e-4


def test_best_paths_run_through_all_sequences():
    model = kk.HMM([0.4, 0.6], 0.9 * TRANSITIONS, GAUSSIAN, end=[0.1, 0.1])
    x = [np.array([0.5, 2]), np.array([1.0]), np.array([3, -1.0])]
    a, b, c = (model.exhaustive_search(sequence).log_probabilities for sequence in x)
    expected = np.sort(np.add.outer(np.add.outer(a, b), c).ravel())[::-1]
    assert_allclose([path.log_probability for path in model.best_paths(x, 100)], expected)


def test_ties_go_to_lowest_state():
    model = kk.HMM(np.full(3, 1 / 3), np.full((3, 3), 1 / 3), kk.Categorical([[0.3, 0.7]] * 3))
    assert not model.viterbi([0, 1] * 50).states.any()
    assert not model.best_paths([0, 1] * 50, 2)[0].states.any()


@pytest.mark.parametrize("hard_case", HARD_CASES, ids=lambda case: case["name"])
def test_log_likelihood_matches_hard_case(hard_case):
    (model, x), expected = build_hard_case(hard_case), hard_case["expected"]["log_likelihood"]
    assert model.log_likelihood(x) == pytest.approx(float(expected), rel=1e-9)


def test_impossible_sequence_error_reports_first_impossible_step():
    model = kk.HMM([1, 0], [[0.5, 0.5], [0, 0.5]], kk.Categorical(np.eye(2)), end=[0, 0.5])
    for x, position in ([0, 1, 0, 1], 2), ([0, 0], 1):  # The second cannot end.
        assert_allclose(model.log_likelihoods([[0, 1, 1], x]), [np.log(1 / 8), -np.inf])
        for query in model.viterbi, model.posteriors, model.expected_transitions:
            with pytest.raises(kk.ImpossibleSequenceError) as error:
                query([[0, 1, 1], x])
            assert (error.value.location.sequence, error.value.location.position) == (1, position)
    scores = model.predictive_log_likelihoods([[0, 1, 0, 1], [0]])
    assert_allclose(scores, [0, np.log(0.5), -np.inf, -np.inf, 0])
    with pytest.raises(kk.ImpossibleSequenceError, match="position 2"):
        model.filter([0, 1, 0, 1])


@pytest.mark.parametrize("method", ["baum-welch", "viterbi"])
def test_weighted_update_matches_enumeration(method):
    model, weights = kk.HMM([0.4, 0.6], TRANSITIONS, GAUSSIAN), [2, 0.5, 1]
    x = [np.array([0.5, 2, 3, -1, 0]), np.array([1.0]), np.array([3, 4, -1.0, 0.2])]
    start, counts, gammas = np.zeros(2), np.zeros((2, 2)), []
    for sequence, weight in zip(x, weights, strict=True):
        search = model.exhaustive_search(sequence)
        paths, masses = search.paths, weight * special.softmax(search.log_probabilities)
        if method == "viterbi":
            paths, masses = search.best.states[None], np.array([weight])
        np.add.at(counts, (paths[:, :-1], paths[:, 1:]), masses[:, None])
        gammas.append(np.einsum("p,pti->ti", masses, np.eye(2)[paths]))
        start += gammas[-1][0]
    fitted = kk.baum_welch(model, x, weights=weights, method=method, max_iter=1, tol=None)
    gamma = np.vstack(gammas)
    assert_allclose(fitted.model.start, start / start.sum())
    assert_allclose(fitted.model.transitions, counts / counts.sum(axis=1, keepdims=True))
    assert_allclose(fitted.model.emissions.means, np.concatenate(x) @ gamma / gamma.sum(axis=0))


def test_long_time_gap_matches_inserted_missing_steps(monkeypatch):
    model = kk.HMM([0.4, 0.6], TRANSITIONS, GAUSSIAN, time="t", time_step=1)
    frame = pd.DataFrame({"t": [0, 1, 6, 7], "x": [0.5, 2, 3, -1]})
    x = np.full(8, np.nan)
    x[frame["t"]] = frame["x"]
    plain = kk.HMM(model.start, TRANSITIONS, GAUSSIAN)
    search = plain.exhaustive_search(x)
    counts = np.zeros((2, 2))
    masses = special.softmax(search.log_probabilities)[:, None]
    np.add.at(counts, (search.paths[:, :-1], search.paths[:, 1:]), masses)
    monkeypatch.setattr(time_grid, "_MIN_INSERTED", 0)  # The gap becomes a matrix power.
    monkeypatch.setattr(time_grid, "_INSERTED_PER_ROW", 0)
    assert model.log_likelihood(frame) == pytest.approx(search.log_likelihood)
    assert_allclose(model.posteriors(frame), search.posteriors[frame["t"]])
    assert_allclose(model.expected_transitions(frame), counts)
    assert model.viterbi(frame).log_probability == pytest.approx(search.best.log_probability)


def test_fit_with_missing_lags_and_logit_matches_other_back_end(backend):
    rng = np.random.default_rng(0)
    logit = kk.Logit(TRANSITIONS, [[[0], [1]], [[-1], [0]]])
    model = kk.HMM([0.4, 0.6], logit, kk.Linear(GAUSSIAN, [[0.5], [-0.3]], lags=1))
    options = {"transition_covariates": rng.normal(size=50)}
    x = model.sample(50, **options)[0].copy()
    x[[10, 11, 30]] = np.nan

    def fit_model():
        fit = kk.baum_welch(model, x, max_iter=3, tol=None, **options)
        return fit.history, fit.model.logit.slopes, fit.model.emissions.slopes

    actual = fit_model()
    with use_backend(BACKENDS["cpu" if backend is BACKENDS["reference"] else "reference"]):
        expected = fit_model()
    assert get_backend() is backend
    for actual_values, expected_values in zip(actual, expected, strict=True):
        assert_allclose(actual_values, expected_values, rtol=1e-8)


def test_search_and_intervals_match_closed_form_for_separated_states():
    x = np.random.default_rng(0).normal(np.tile(np.repeat([0, 100], 10), 2))
    fit = kk.fit(x, 2, "gaussian")
    low, high = x[x < 50], x[x > 50]
    assert_allclose(fit.model.emissions.means, [low.mean(), high.mean()])
    assert_allclose(fit.intervals()["means"].error, np.std([low, high], axis=1) / 20**0.5, 1e-3)
