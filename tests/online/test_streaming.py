"""Predictive log-likelihoods and streams, against enumeration and the batch results."""

import copy
import json
import pickle
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from family_examples import FAMILY_EXAMPLES, build_sticky_model, sample_with_missing
from hard_cases import HARD_CASES, build_hard_case
from model_cases import MODEL_KINDS, N_STEPS, build_enumeration_case
from numpy.testing import assert_allclose, assert_array_equal
from oracle import build_random_model, build_reference_trellis, sample_sequences
from scipy import sparse

import kakure as kk
from kakure.core.logarithms import logsumexp
from kakure.online import streaming


def test_filter_matches_exact_fractions_and_ignores_later_data(fraction_model):
    stream, expected = fraction_model.stream(), [3 / 4, 19 / 58, 51 / 362]
    assert_array_equal(stream.belief, fraction_model.start)
    assert_allclose([stream.update(x)[0] for x in (0, 1, 1)], expected)
    assert_allclose(fraction_model.filter([0, 1, 1, 0, 0])[:3, 0], expected)
    assert stream.log_likelihood == pytest.approx(np.log(543 / 4096))


@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_filter_and_predictive_log_likelihoods_agree_with_enumeration(kind):
    case, lengths = build_enumeration_case(kind), range(1, N_STEPS + 1)
    expected = np.diff([0, *map(case.log_likelihood, lengths)])
    actual = case.model.predictive_log_likelihoods(case.x, **case.get_options())
    assert_allclose(actual, expected, atol=1e-12)
    expected = [case.posteriors(n)[-1] for n in lengths]
    assert_allclose(case.model.filter(case.x, **case.get_options()), expected, atol=1e-12)


@pytest.mark.parametrize("zeros", [0, 0.4])
def test_long_sequences_agree_with_the_reference(zeros, layout, monkeypatch):
    monkeypatch.setattr(streaming, "_MAX_BATCH_FLOATS", 1000)
    rng = np.random.default_rng(0)
    model = build_random_model(rng, "poisson", 5, zeros, 0.5, has_end=True)
    x = sample_sequences(rng, model, [1, 700, 2, 90])
    alphas = [build_reference_trellis(model, sequence).compute_log_alpha() for sequence in x]
    expected = np.concatenate([np.diff(logsumexp(alpha, axis=1), prepend=0) for alpha in alphas])
    assert_allclose(model.predictive_log_likelihoods(x), expected, atol=1e-9)
    expected = np.exp(alphas[1] - logsumexp(alphas[1], axis=1, keepdims=True))
    assert_allclose(model.stream().update(x[1]), expected, atol=1e-9)


def test_predictive_log_likelihoods_follow_row_order_and_are_minus_inf_once_impossible():
    model = kk.HMM([0.25, 0.75], np.eye(2), kk.Categorical(np.eye(2)))
    frame = {"x": [0, 1, 1, 1, 0], "id": list("ababa")}
    actual = model.predictive_log_likelihoods(frame, by="id")
    assert_allclose(np.exp(actual), [0.25, 0.75, 0, 1, 0])


@pytest.mark.parametrize("boundaries", [range(N_STEPS + 1), (0, N_STEPS), (0, 1, 3, 4, N_STEPS)])
@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_stream_agrees_with_enumeration_across_save_and_resume(kind, boundaries, tmp_path):
    case, path = build_enumeration_case(kind), tmp_path / "stream.json"
    stream = case.model.stream(lag=2)
    for first, stop in pairwise(boundaries):
        stream.save(path)
        json.loads(path.read_text(), parse_constant=pytest.fail)
        stream = case.model.resume(path)
        steps = first if stop == first + 1 else slice(first, stop)
        filtered = stream.update(case.x[steps], **case.get_options(steps))
        expected = np.array([case.posteriors(t + 1)[-1] for t in range(stop)])
        assert_allclose(filtered, expected[steps], atol=1e-12, strict=True)
        assert_allclose(stream.belief, expected[-1], atol=1e-12)
        assert_allclose(stream.smoothed, case.posteriors(stop)[-3:], atol=1e-12)
        total, before = case.log_likelihood(stop), stop > 1 and case.log_likelihood(stop - 1)
        assert (stream.n_steps, stream.log_likelihood) == (stop, pytest.approx(total, abs=1e-12))
        assert stream.predictive_log_likelihood == pytest.approx(total - before, abs=1e-12)
    assert stream.final_log_likelihood == pytest.approx(
        logsumexp(case.enumerate_paths(is_terminated=True)[1])
    )


@pytest.mark.parametrize("n_chunks", [1, 3, 1000])
@pytest.mark.parametrize("case", HARD_CASES, ids=lambda case: case["name"])
def test_stream_matches_expected_values_of_hard_cases(case, n_chunks):
    (model, x), expected = build_hard_case(case), float(case["expected"]["log_likelihood"])
    stream, chunks = model.stream(), np.array_split(x, min(n_chunks, len(x)))
    chunks = [chunk[0] if len(chunk) == 1 else chunk for chunk in chunks]
    if expected == -np.inf:
        with pytest.raises(kk.ImpossibleSequenceError):
            list(map(stream.update, chunks))
        return
    assert_allclose(np.vstack(list(map(stream.update, chunks))), model.filter(x), atol=1e-8, rtol=0)
    assert stream.final_log_likelihood == pytest.approx(expected, rel=1e-9)
    total = model.predictive_log_likelihoods(x).sum()
    assert total == pytest.approx(stream.log_likelihood, rel=1e-9)


@pytest.mark.parametrize("name", FAMILY_EXAMPLES)
def test_stream_matches_filter_with_missing_values_for_every_family(name):
    model, x = (
        build_sticky_model(FAMILY_EXAMPLES[name]),
        sample_with_missing(FAMILY_EXAMPLES[name], 12),
    )
    stream = model.stream()
    assert_allclose([stream.update(row) for row in x], model.filter(x), atol=1e-12)
    assert stream.log_likelihood == pytest.approx(model.log_likelihood(x))


def test_stream_recovers_underflowed_state_after_a_chunk():
    model = kk.HMM([0.5, 0.5], np.full((2, 2), 0.5), kk.Gaussian([0, 50], [1, 1]))
    stream = model.stream(lag=2)
    stream.update([0, 0])
    assert_allclose(stream.update(50, transitions=np.eye(2)), [0.5, 0.5])
    assert_allclose(stream.smoothed, [[1, 0], [0.5, 0.5], [0.5, 0.5]], atol=1e-12)


def test_stream_recovers_underflowed_state_when_a_covariate_isolates_it():
    logit = kk.Logit(np.full((2, 2), 0.5), [[[0], [1]], [[1], [0]]])
    stream = kk.HMM([0.5, 0.5], logit, kk.Gaussian([0, 50], [1, 1])).stream()
    assert_allclose(stream.update([0, 0, 50], transition_covariates=[0, 0, -5000])[2], [0.5, 0.5])


def test_string_is_one_symbol_unless_symbols_are_characters(fraction_model):
    def build_model(symbols):
        return kk.HMM(
            fraction_model.start,
            fraction_model.transitions,
            kk.Categorical(fraction_model.emissions.probabilities, symbols),
        )

    expected, stream = (
        fraction_model.filter([0, 1, None, None]),
        build_model(["dry", "wet"]).stream(),
    )
    assert_allclose(build_model("AB").stream().update("AB"), expected[:2])
    actual = [*map(stream.update, ["dry", "wet", None]), stream.update("fog", unseen="missing")]
    assert_allclose(actual, expected)


def test_one_step_chunk_returns_one_row(fraction_model):
    stream = fraction_model.stream()
    actual = [stream.update(x) for x in ([0], [1], np.array([1]), np.array([[0]]), [None])]
    assert_allclose(actual, fraction_model.filter([0, 1, 1, 0, None])[:, None], strict=True)


def test_stream_matches_filter_for_unknown_words():
    sentences = [["the", "dog", "barks"], ["a", "cat", "sleeps"]]
    model = kk.fit(sentences, labels=[["D", "N", "V"]] * 2).model
    words, stream = ["the", "fox", "naps"], model.stream()
    assert_allclose([stream.update(word) for word in words], model.filter(words), atol=1e-12)


def test_stream_reads_covariates_from_frame_rows():
    logit = kk.Logit([[0.9, 0.1], [0.2, 0.8]], [[[0], [2]], [[-1], [0]]], ["k"], [["a", "b"]])
    model = kk.HMM([0.5, 0.5], logit, kk.Gaussian([0, 2], [1, 1]), columns=["x"])
    frame = pd.DataFrame({"k": list("abba"), "x": [0.0, 2, 1, 3], "t": [1, 0, 3, 2]})
    for rows in frame.to_dict("records"), [row for _, row in frame.iterrows()]:
        assert_allclose(list(map(model.stream().update, rows)), model.filter(frame))
    assert_allclose(model.stream().update(frame, time="t"), model.filter(frame, time="t"))


def test_failed_update_leaves_stream_unchanged():
    model = kk.HMM([1, 0], [[0.5, 0.5], [0, 1]], kk.Categorical(np.eye(2)))
    stream = model.stream(lag=3)
    stream.update([0, 1])
    before = pickle.dumps(stream)
    for invalid, options, message in [
        (0, {}, "stream step 2"),
        ([1, 1, 0, 1], {}, "stream step 4"),
        (7, {}, "7 is not one of"),
        ([1, 7], {}, "position 1"),
        ([], {}, "no observations"),
        ([np.ones(2), np.ones(3)], {}, "expected one sequence"),
        (1, {"transitions": np.ones((2, 2))}, "sum to 1"),
    ]:
        with pytest.raises(kk.InputError, match=message):
            stream.update(invalid, **options)
        assert pickle.dumps(stream) == before
    assert_array_equal(stream.update(1), [0, 1])


def test_stream_copy_is_independent_and_has_constant_size(fraction_model):
    stream = fraction_model.stream(lag=5)
    stream.update([0] * 300)
    size, other = len(pickle.dumps(stream)), copy.copy(stream)
    other.update([1] * 5000)
    assert (stream.n_steps, len(pickle.dumps(other))) == (300, size)
    assert_allclose(stream.smoothed, fraction_model.posteriors([0] * 300)[-6:])


def test_large_sparse_chain_supports_streams_and_forecasts():
    n = 200_000
    transitions = sparse.eye_array(n, k=1) + sparse.eye_array(n, k=1 - n)
    model = kk.HMM(np.eye(1, n)[0], transitions, kk.Poisson(np.ones(n)))
    stream = model.stream(lag=1)
    assert [stream.update(1).argmax() for _ in range(3)] == [0, 1, 2]
    assert stream.smoothed.argmax(axis=1).tolist() == [1, 2]
    assert stream.forecast(2).states.argmax(axis=1).tolist() == [3, 4]
    assert model.sample_paths([1, 1], 1).tolist() == [[0, 1]]
    assert len(model.best_paths([1, 1], 5)) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "0"}, "other parameters"),
        ({"format": "kakure-hmm"}, "not a saved stream"),
        ({"lag": -1}, "not a saved stream"),
        ({"log_beliefs": [[0.0]]}, "log_beliefs are damaged"),
        ({"log_beliefs": [[0.0, 0.0]]}, "log_beliefs are damaged"),
        ({"drivers": [[1.0]]}, "drivers are damaged"),
    ],
)
def test_resume_rejects_damaged_file(fraction_model, change, message, tmp_path):
    stream, path = fraction_model.stream(), tmp_path / "stream.json"
    stream.update(0)
    stream.save(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(kk.InputError, match=message):
        fraction_model.resume(path)


def test_resume_accepts_reloaded_model_and_rejects_reordered_model(fraction_model, tmp_path):
    fraction_model.stream(lag=4).save(tmp_path / "stream.json")
    fraction_model.save(tmp_path / "model.json")
    assert kk.load(tmp_path / "model.json").resume(tmp_path / "stream.json").lag == 4
    with pytest.raises(kk.InputError, match="other parameters"):
        fraction_model.reordered([1, 0]).resume(tmp_path / "stream.json")


@pytest.mark.parametrize("invalid", [7, 1], ids=["unknown", "impossible"])
def test_failed_first_update_does_not_set_sequence_name(invalid):
    model = kk.HMM([1], [[1]], kk.Categorical([[1, 0]]), columns=["x"], by="id")
    stream = model.stream()
    with pytest.raises(kk.InputError, match="x: "):
        stream.update({"x": [0, invalid], "id": ["a", "a"]})
    stream.update({"x": 0, "id": "b"})
    with pytest.raises(kk.InputError, match='follows "b", and these rows are of "a"'):
        stream.update({"x": 0, "id": "a"})
    assert stream.n_steps == 1


def test_resumed_stream_rejects_rows_of_another_sequence(tmp_path):
    model = kk.HMM([1], [[1]], kk.Poisson([2]), columns=["x"], by=["id", "day"])
    stream = model.stream()
    stream.update({"x": 0, "id": "a", "day": 1})
    stream.save(tmp_path / "s.json")
    resumed = model.resume(tmp_path / "s.json")
    resumed.update({"x": 0, "id": "a", "day": 1.0})
    with pytest.raises(kk.InputError, match='follows "a, 1", and these rows are of "a, 2"'):
        resumed.update({"x": 0, "id": "a", "day": 2})


def build_variant(emissions, transitions=((0.9, 0.1), (0.2, 0.8)), **options):
    return kk.HMM([0.5, 0.5], transitions, emissions, **options)


NORMAL, SLOPES = kk.Gaussian([1, 2], [3, 4]), np.ones((2, 2, 1))


@pytest.mark.parametrize(
    ("model", "other"),
    [
        (build_variant(NORMAL), build_variant(kk.LogNormal([1, 2], [3, 4]))),
        (build_variant(NORMAL, columns=["a"]), build_variant(NORMAL, columns=["b"])),
        (build_variant(NORMAL, time_step=1), build_variant(NORMAL, time_step=2)),
        (build_variant(NORMAL), build_variant(NORMAL, missing_values=[-999])),
        [build_variant(kk.Binomial([0.2, 0.6], trials)) for trials in (3, 4)],
        [build_variant(kk.Categorical(np.eye(2), symbols)) for symbols in ([1, 2], ["1", "2"])],
        [build_variant(kk.Linear(NORMAL, [[1], [2]], lags=lags)) for lags in (0, 1)],
        [build_variant(NORMAL, kk.Logit(np.full((2, 2), 0.5), SLOPES, origin=[o])) for o in (0, 1)],
    ],
)
def test_resume_rejects_model_with_equal_parameters_and_other_settings(model, other, tmp_path):
    model.stream().save(tmp_path / "stream.json")
    model.save(tmp_path / "model.json")
    assert kk.load(tmp_path / "model.json").resume(tmp_path / "stream.json").n_steps == 0
    with pytest.raises(kk.InputError, match="saved from a model with other"):
        other.resume(tmp_path / "stream.json")
