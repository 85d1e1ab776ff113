"""Segments, the stationary distribution, and renaming and reordering states."""

import numpy as np
import pytest
from family_examples import FAMILY_EXAMPLES, sample_with_missing
from numpy.testing import assert_allclose, assert_array_equal
from oracle import sample_stochastic_matrix
from scipy import sparse

import kakure as kk


def build_uninformative_model(start, transitions, **options):
    return kk.HMM(start, transitions, kk.Categorical(np.ones((len(start), 1))), **options)


def test_segments_split_at_state_changes_and_sequence_ends():
    model = kk.HMM([0.5, 0.5], np.full((2, 2), 0.5), kk.Categorical(np.eye(2)))
    path = model.viterbi([0, 0, 1, 1, 1, 0], lengths=[3, 3])
    assert path.segments.tolist() == [(0, 2, 0), (2, 3, 1), (3, 5, 1), (5, 6, 0)]
    path = model.viterbi({"x": [0, 1, 0, 1], "id": list("abab")}, by="id")
    assert [path.rows[a:b].tolist() for a, b, _ in path.segments] == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    ("start", "transitions", "expected"),
    [
        ([1], [[1]], [1]),
        ([1, 0], [[3 / 4, 1 / 4], [1 / 8, 7 / 8]], [1 / 3, 2 / 3]),
        ([1, 0], [[1, 1e-30], [3e-30, 1]], [3 / 4, 1 / 4]),
        ([1, 0], [[0, 1], [1, 0]], [1 / 2, 1 / 2]),
        ([1, 0, 0], [[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]], [0, 0, 1]),
        ([0.2, 0.8, 0], [[1, 0, 0], [0.1, 0.6, 0.3], [0, 0, 1]], [0.4, 0, 0.6]),
    ],
)
def test_stationary_matches_closed_form(start, transitions, expected):
    assert_allclose(build_uninformative_model(start, transitions).stationary, expected, atol=1e-14)


def test_stationary_of_large_sparse_random_walk_is_geometric():
    n, up, down = 20_000, 0.3, 0.3001
    diagonal = np.r_[1 - up, np.full(n - 2, 1 - up - down), 1 - down]
    matrix = sparse.diags_array([down, diagonal, up], offsets=[-1, 0, 1], shape=(n, n))
    expected = (up / down) ** np.arange(n)
    assert_allclose(
        build_uninformative_model(np.full(n, 1 / n), matrix).stationary,
        expected / expected.sum(),
        1e-7,
    )


@pytest.mark.parametrize("n", [3, 40])
def test_stationary_of_second_order_chain_matches_power_iteration(n):
    matrix = sample_stochastic_matrix(np.random.default_rng(0), (n + 1) * n, n).reshape(n + 1, n, n)
    pairs = np.full((n, n), 1 / n**2)
    for _ in range(300):
        pairs = np.einsum("ab,abc->bc", pairs, matrix[:n])
    assert_allclose(
        build_uninformative_model(np.full(n, 1 / n), matrix).stationary, pairs.sum(axis=0), 1e-10
    )


def test_stationary_with_end_probabilities_raises_input_error():
    with pytest.raises(kk.InputError, match="a chain that ends"):
        _ = build_uninformative_model([1], [[0.5]], end=[0.5]).stationary


@pytest.mark.parametrize("name", FAMILY_EXAMPLES)
def test_reordered_permutes_posteriors(name):
    model = kk.HMM([0.3, 0.7], [[0.9, 0.1], [0.4, 0.6]], FAMILY_EXAMPLES[name], ["a", "b"])
    x, swapped = sample_with_missing(model.emissions, 20), model.reordered(["b", "a"])
    assert swapped.states == model.reordered([1, 0]).states == ("b", "a")
    assert_allclose(swapped.posteriors(x), model.posteriors(x)[:, ::-1], atol=1e-12)


def test_reordered_keeps_sparse_transitions_and_renumbers_unnamed_states():
    matrix = np.array([[0.5, 0.5, 0], [0, 0.2, 0.8], [0, 0, 1]])
    model = build_uninformative_model([1, 0, 0], sparse.csr_array(matrix)).reordered([2, 0, 1])
    assert model.states == (0, 1, 2)
    assert_array_equal(model.transitions.toarray(), matrix[np.ix_([2, 0, 1], [2, 0, 1])])


def test_renamed_changes_only_state_names(fraction_model):
    assert fraction_model.renamed(["dry", "wet"]).viterbi([0, 1, 1]).labels == ["wet"] * 3
    assert fraction_model.renamed({1: "wet"}).states == (0, "wet")
    assert fraction_model.states == (0, 1)


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("renamed", ["a"], "got 1 names for 2"),
        ("renamed", {0: 1}, "1 appears twice"),
        ("renamed", {"a": "b"}, '"a" is not one of the states'),
        ("reordered", [0, 0], "0 appears twice"),
        ("reordered", [0, 2], "2 is not one of the states"),
    ],
)
def test_invalid_names_or_order_raise_input_error(fraction_model, method, argument, message):
    with pytest.raises(kk.InputError, match=message):
        getattr(fraction_model, method)(argument)


def test_model_tables_escape_state_names_in_html(fraction_model):
    model = fraction_model.renamed(["<b>", "wet"])
    assert "0.875" in str(model)
    assert "&lt;b&gt;" in model._repr_html_()


def test_reordered_permutes_log_likelihood_columns():
    model = kk.HMM([0.25, 0.75], np.eye(2), kk.LogLikelihoods(2), columns=["a", "b"])
    frame = {"a": np.log([0.5]), "b": np.log([0.1])}
    assert np.exp(model.reordered([1, 0]).log_likelihood(frame)) == pytest.approx(0.2)
