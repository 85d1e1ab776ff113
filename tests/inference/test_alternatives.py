"""The k best paths and sampled paths, compared with enumeration."""

import numpy as np
import pytest
from hard_cases import HARD_CASES, build_hard_case
from model_cases import MODEL_KINDS, N_STATES, N_STEPS, build_enumeration_case
from numpy.testing import assert_allclose, assert_array_equal
from oracle import build_random_model, build_reference_trellis, sample_sequences
from scipy import special, stats

import kakure as kk
from kakure.backends.cpu import alternatives

POSSIBLE_CASES = [
    case for case in HARD_CASES if float(case["expected"]["log_likelihood"]) > -np.inf
]


@pytest.mark.parametrize("n", [1, 2, 30, 10**9])
@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_best_paths_match_sorted_enumeration(kind, n):
    case = build_enumeration_case(kind)
    _, joint = case.enumerate_paths(is_terminated=True)
    expected = np.sort(joint[joint > -np.inf])[::-1][:n]
    paths = case.model.best_paths(case.x, n, **case.get_options())
    path_indices = [np.ravel_multi_index(path.states, [N_STATES] * N_STEPS) for path in paths]
    assert_allclose([path.log_probability for path in paths], expected, rtol=1e-12)
    assert_allclose(joint[path_indices], expected, rtol=1e-12)
    assert len(set(path_indices)) == len(paths)


@pytest.mark.parametrize("zero_fraction", [0, 0.4])
def test_best_paths_of_long_sequence_match_list_viterbi(zero_fraction, layout, monkeypatch):
    monkeypatch.setattr(alternatives, "_BATCH_FLOATS", 1)
    rng, n = np.random.default_rng(0), 25
    model = build_random_model(rng, "diagonal", 4, zero_fraction)
    (x,) = sample_sequences(rng, model, [900])
    reference = build_reference_trellis(model, x)
    top_scores = np.full((n, 4), -np.inf)
    top_scores[0] = reference.start + reference.emissions[0]
    for b in reference.emissions[1:]:
        top_scores = (
            np.sort((top_scores[:, :, None] + reference.transitions).reshape(-1, 4), axis=0)[-n:]
            + b
        )
    expected, paths = np.sort(top_scores.ravel())[::-1][:n], model.best_paths(x, n)
    assert_allclose([path.log_probability for path in paths], expected, rtol=1e-12)
    assert_allclose(
        reference.compute_joint_log_probabilities(np.array([p.states for p in paths])),
        expected,
        rtol=1e-12,
    )


def test_best_paths_with_ties_are_distinct_and_start_with_viterbi_path():
    model = kk.HMM([0.5, 0.5], np.full((2, 2), 0.5), kk.Categorical([[1], [1]]))
    paths = model.best_paths([0] * 200, 50)
    assert len({path.states.tobytes() for path in paths}) == 50
    assert not paths[0].states.any()
    assert_allclose([path.log_probability for path in paths], 200 * np.log(0.5))


def test_paths_of_interleaved_sequences_are_in_row_order(fraction_model):
    frame = {"x": [0, 1, 1, 0, 1], "id": list("ababa")}
    a, b = (fraction_model.exhaustive_search(x) for x in ([0, 1, 1], [1, 0]))
    joint = np.add.outer(a.log_probabilities, b.log_probabilities).ravel()
    paths = fraction_model.best_paths(frame, 32, by="id")
    assert_allclose([path.log_probability for path in paths], np.sort(joint)[::-1])
    assert_array_equal(paths[0].states[::2], a.best.states)
    samples = fraction_model.sample_paths(frame, 40_000, by="id")
    assert_allclose(samples[:, ::2].mean(axis=0), a.posteriors[:, 1], atol=0.01)
    assert_allclose(samples[:, 1::2].mean(axis=0), b.posteriors[:, 1], atol=0.01)


@pytest.mark.parametrize("n_states", [3, 20])
def test_sample_paths_of_long_sequences_match_reference_posteriors(n_states, layout):
    rng = np.random.default_rng(1)
    model = build_random_model(rng, "categorical", n_states, 0.2, 0.7, has_end=True)
    x = sample_sequences(rng, model, [1, 400, 2, 90])
    gamma = np.exp(
        np.concatenate(
            [build_reference_trellis(model, sequence).compute_log_gamma() for sequence in x]
        )
    )
    samples = model.sample_paths(x, 2001)
    frequencies = np.array([np.bincount(states, minlength=n_states) for states in samples.T]) / 2001
    assert abs(frequencies - gamma).max() < 5 * 0.5 / np.sqrt(2001)
    assert not frequencies[gamma == 0].any()


@pytest.mark.parametrize(("n_states", "stickiness"), [(2, 0.999), (4, 0.5), (20, 0.9)])
def test_sample_paths_match_reference_sampler_with_same_uniforms(n_states, stickiness, layout):
    rng = np.random.default_rng(2)
    model = build_random_model(rng, "categorical", n_states, 0.2, stickiness, has_end=True)
    x, expected = sample_sequences(rng, model, [1, 2000, 2, 90]), []
    uniforms = np.split(np.random.default_rng(7).random((3, 2093)).T, [1, 2001, 2003])
    for sequence, sequence_uniforms in zip(x, uniforms, strict=True):
        reference, path = build_reference_trellis(model, sequence), []
        for alpha, u in zip(
            reference.compute_log_alpha()[::-1], sequence_uniforms[::-1], strict=True
        ):
            log_outgoing = reference.transitions[:, path[-1]] if path else reference.end[:, None]
            cdf = special.softmax(alpha[:, None] + log_outgoing, axis=0).cumsum(axis=0)
            path.append((cdf <= u).sum(axis=0))
        expected += path[::-1]
    assert_array_equal(model.sample_paths(x, 3, np.random.default_rng(7)), np.transpose(expected))


@pytest.mark.parametrize("case", POSSIBLE_CASES, ids=lambda case: case["name"])
def test_best_and_sampled_paths_match_hard_case_results(case):
    (model, x), expected = build_hard_case(case), case["expected"]
    best = model.best_paths(x, 3)[0]
    assert best.log_probability == pytest.approx(expected["viterbi_log_probability"], rel=1e-9)
    samples = np.vstack([model.sample_paths(x, 90), model.sample_paths(x, 10, seed=1)])
    for step, row in expected["posteriors"].items():
        counts = np.bincount(samples[:, int(step)], minlength=model.n_states)
        low, high = stats.binom.interval(1 - 1e-6, 100, np.clip(row, 0, 1))
        assert ((low <= counts) & (counts <= high)).all()


def test_sample_paths_are_determined_by_seed(fraction_model):
    x = [0, 1] * 30
    assert_array_equal(
        fraction_model.sample_paths(x, 3, seed=1), fraction_model.sample_paths(x, 3, seed=1)
    )
    assert (
        fraction_model.sample_paths(x, 3, seed=1) != fraction_model.sample_paths(x, 3, seed=2)
    ).any()


@pytest.mark.parametrize("method", ["best_paths", "sample_paths"])
def test_invalid_path_count_or_impossible_data_raises_error(fraction_model, method):
    for n, message in (0, "an integer"), (1.5, "an integer"), (10**9, "more than the limit"):
        with pytest.raises(kk.InputError, match=f"n: .*{message}"):
            getattr(fraction_model, method)([0] * 100, n)
    model = kk.HMM([1, 0], np.eye(2), kk.Categorical(np.eye(2)))
    with pytest.raises(kk.ImpossibleSequenceError, match="position 1"):
        getattr(model, method)([0, 1], 2)
