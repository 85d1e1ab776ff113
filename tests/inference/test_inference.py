"""Inference results with closed forms, and the input formats of observations."""

import copy
import pickle
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import build_random_model

import kakure as kk

WELL_SEPARATED = kk.Gaussian([0, 50], [1, 1])


def test_inference_on_three_steps_matches_closed_form(fraction_model):
    x = [0, 1, 1]
    assert np.exp(fraction_model.log_likelihood(x)) == pytest.approx(543 / 4096)
    best, stepwise = fraction_model.viterbi(x), fraction_model.posterior_decode(x)
    assert (best.labels, np.exp(best.log_probability)) == ([1, 1, 1], pytest.approx(441 / 8192))
    assert stepwise.labels == [0, 1, 1]
    assert np.exp(stepwise.log_probability) == pytest.approx(189 / 4096)
    assert_allclose(fraction_model.filter(x)[:, 0], [3 / 4, 19 / 58, 51 / 362])


@pytest.mark.parametrize(
    ("x", "lengths"),
    [
        ([[0], [1, 1]], None),
        ([np.array([0]), np.array([1, 1], dtype=np.uint8)], None),
        (np.array([np.array([0]), np.array([1, 1])], dtype=object), None),
        ([0, 1.0, 1], [1, 2]),
        ([[0], [1], [1]], [1, 2]),
        (np.array([[0, 9], [1, 9], [1, 9]])[:, :1], np.array([1, 2])),
        (np.array([False, True, True]), (1, 2)),
    ],
)
def test_multiple_sequences_give_same_results_in_every_input_format(fraction_model, x, lengths):
    assert_allclose(np.exp(fraction_model.log_likelihoods(x, lengths)), [1 / 2, 39 / 128])
    assert [states.tolist() for states in fraction_model.viterbi(x, lengths).split()] == [
        [0],
        [1, 1],
    ]


@pytest.mark.parametrize("x", [[0, None, 1], [0, np.nan, 1], np.ma.masked_equal([0, 7, 1], 7)])
def test_missing_symbol_is_marginalized(fraction_model, x):
    assert np.exp(fraction_model.log_likelihood(x)) == pytest.approx(257 / 1024)
    assert_allclose(
        fraction_model.posteriors(x)[:, 0], [0.677042801556, 0.443579766537, 0.247081712062]
    )


@pytest.mark.parametrize("repeats", [1, 1000])
@pytest.mark.parametrize("convert", [str, list, tuple, lambda text: np.array(list(text))])
def test_named_symbols_and_states_match_integer_codes(fraction_model, convert, repeats):
    emissions = kk.Categorical(fraction_model.emissions.probabilities, "晴é")
    named = kk.HMM(
        fraction_model.start, fraction_model.transitions, emissions, states=["dry", "wet"]
    )
    x = convert("晴éé" * repeats)
    assert named.log_likelihood(x) == fraction_model.log_likelihood([0, 1, 1] * repeats)
    assert named.viterbi(x).labels[-2:] == ["wet", "wet"]


def test_posterior_decode_with_legal_avoids_impossible_path():
    model = kk.HMM([0.4, 0.3, 0.3], [[0, 1, 0], [0, 0, 1], [0, 0, 1]], kk.Categorical([[1]] * 3))
    stepwise, legal = model.posterior_decode([0, 0]), model.posterior_decode([0, 0], legal=True)
    assert (stepwise.labels, stepwise.log_probability) == ([0, 2], -np.inf)
    assert (legal.labels, legal.log_probability) == ([1, 2], pytest.approx(np.log(0.3)))
    assert model.viterbi([0, 0]).labels == [0, 1]


def test_impossible_sequence_error_reports_sequence_and_position(layout):
    model = kk.HMM([0.5, 0.5], np.full((2, 2), 0.5), kk.Categorical([[1, 0], [1, 0]]))
    x = [[0, 0, 0], [0] * 100 + [1] + [0] * 200, [0, 0]]
    assert_allclose(model.log_likelihoods(x), [0, -np.inf, 0], atol=1e-12)
    for method in model.viterbi, model.posteriors, lambda x: kk.baum_welch(model, x):
        with pytest.raises(kk.ImpossibleSequenceError, match="sequence 1, position 100:"):
            method(x)


def test_inference_recovers_state_whose_probability_underflows():
    model = kk.HMM([1, 0], [[0.5, 0.5], [0, 1]], WELL_SEPARATED)
    assert model.log_likelihood([0, 50, 0, 0]) == pytest.approx(-1255.755195674499, rel=1e-13)
    assert model.viterbi([0, 50, 0, 0]).labels == [0, 0, 0, 0]


def test_log_likelihood_is_exact_when_only_end_state_underflows():
    model = kk.HMM([0.5, 0.5], [[0.5, 0.5], [0.25, 0.25]], WELL_SEPARATED, end=[0, 0.5])
    assert model.log_likelihood([0, 0]) == pytest.approx(-1253.9173186081, abs=1e-9)


def test_viterbi_breaks_ties_toward_lowest_state(layout):
    model = kk.HMM(np.full(3, 1 / 3), np.full((3, 3), 1 / 3), kk.Categorical([[0.3, 0.7]] * 3))
    assert not model.viterbi([0, 1] * 500).states.any()
    assert not model.exhaustive_search([0, 1, 0]).best.states.any()


def test_sample_frequencies_match_model_probabilities():
    model = build_random_model(np.random.default_rng(0), "categorical", 3, zero_fraction=0.3)
    x, states = model.sample(200_000, seed=1)
    for targets, table in (states[1:], model.transitions), (x, model.emissions.probabilities):
        counts = np.zeros_like(table)
        np.add.at(counts, (states[: len(targets)], targets), 1)
        assert_allclose(counts, counts.sum(axis=1, keepdims=True) * table, atol=1000)
        assert not counts[table == 0].any()
    assert (model.sample(200_000, seed=1)[0] == x).all()


def test_sample_moments_match_emission_parameters():
    covariance = [[4, 1.5], [1.5, 1]]
    x, _ = kk.HMM([1], [[1]], kk.Gaussian([[1, -2]], covariances=[covariance])).sample(100_000)
    assert_allclose(x.mean(axis=0), [1, -2], atol=0.03)
    assert_allclose(np.cov(x.T), covariance, rtol=0.03)
    for emissions in kk.Gaussian([9], [9]), kk.Poisson([9]):
        x, _ = kk.HMM([1], [[1]], emissions).sample(100_000)
        assert_allclose([x.mean(), x.var()], 9, rtol=0.03)


def test_sample_stops_when_chain_ends():
    model = kk.HMM([1, 0], [[0, 1], [0, 0]], kk.Poisson([1, 2]), end=[0, 1])
    assert model.sample(10)[1].tolist() == [0, 1]


def test_model_is_immutable_after_pickle_and_deepcopy(fraction_model):
    start = np.array([0.5, 0.5])
    model = kk.HMM(start, fraction_model.transitions, fraction_model.emissions)
    start[0] = 9
    for model_copy in model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        assert model_copy.start.tolist() == [0.5, 0.5]
        assert model_copy.log_likelihood([0, 1]) == fraction_model.log_likelihood([0, 1])
        for array in model_copy.start, model_copy.transitions, model_copy.emissions.probabilities:
            assert not array.flags.writeable
    with pytest.raises(AttributeError):
        model.start = start


def test_constructor_normalizes_rounded_rows_and_accepts_fractions():
    model = kk.HMM([0.333] * 3, [[Fraction(1, 3)] * 3] * 3, kk.Categorical([[0.17] * 6] * 3))
    assert_allclose(model.start, 1 / 3, rtol=1e-15)
    assert_allclose(model.emissions.probabilities, 1 / 6, rtol=1e-15)
