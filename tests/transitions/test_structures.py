"""Sparse chains compared with dense ones, and second-order chains with enumeration."""

import pickle
import tracemalloc
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import (
    BASIC_FAMILIES,
    assert_matches_reference,
    build_random_emissions,
    build_random_model,
    build_reference_trellis,
    sample_sequences,
    sample_stochastic_matrix,
)
from scipy import sparse

import kakure as kk
from kakure.core.logarithms import compute_log, logsumexp


@pytest.mark.parametrize("seed", range(6))
def test_sparse_transitions_match_dense_results(seed, layout, tmp_path):
    rng = np.random.default_rng(seed)
    dense = build_random_model(
        rng, BASIC_FAMILIES[seed % 4], [5, 40, 70][seed % 3], zero_fraction=0.93, has_end=seed % 2
    )
    x = sample_sequences(rng, dense, [300, 2, 50])
    assert_matches_reference(dense, x)
    kk.HMM(dense.start, sparse.coo_array(dense.transitions), dense.emissions, end=dense.end).save(
        tmp_path / "m"
    )
    model = pickle.loads(pickle.dumps(kk.load(tmp_path / "m")))
    assert_array_equal(model.transitions.toarray(), dense.transitions)
    assert_array_equal(model.viterbi(x).states, dense.viterbi(x).states)
    assert_allclose(model.expected_transitions(x).toarray(), dense.expected_transitions(x))
    sparse_fitted, dense_fitted = (
        kk.baum_welch(initial, x, max_iter=1, tol=None).model for initial in (model, dense)
    )
    assert_allclose(sparse_fitted.transitions.toarray(), dense_fitted.transitions)


def test_large_sparse_chain_allocates_no_dense_matrix():
    n = 20_000
    transitions = (
        0.5 * sparse.eye_array(n)
        + 0.5 * sparse.eye_array(n, k=1)
        + 0.5 * sparse.eye_array(n, k=1 - n)
    )
    tracemalloc.start()
    try:
        model = kk.HMM(np.full(n, 1 / n), transitions, kk.Gaussian(10.0 * np.arange(n), np.ones(n)))
        x, states = model.sample(40)
        assert_array_equal(model.viterbi(x).states, states)
        assert_array_equal(model.posterior_decode(x, legal=True).states, states)
        assert "20,000 states" in str(kk.baum_welch(model, x, max_iter=1))
        assert tracemalloc.get_traced_memory()[1] < n * n
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("rows", "message"),
    [([[1, 0], [0.5, 0.4]], "row 1 sums to 0.9"), ([[1.5, -0.5], [0, 1]], r"\[0, 1\] is -0.5")],
)
def test_invalid_sparse_matrix_raises_input_error(rows, message):
    with pytest.raises(kk.InputError, match=message):
        kk.HMM([1, 0], sparse.csr_matrix(rows), kk.Poisson([1, 2]))


@pytest.mark.parametrize("seed", range(8))
def test_second_order_inference_matches_enumeration(seed, layout, tmp_path):
    rng, n, has_end = np.random.default_rng(seed), 2 + seed % 2, seed % 4 > 1
    rows = sample_stochastic_matrix(
        rng, (n + 1) * n, n + has_end, zero_fraction=0.2 * (not has_end)
    ).reshape(n + 1, n, -1)
    emissions = build_random_emissions(rng, BASIC_FAMILIES[seed % 4], n)
    start, end = sample_stochastic_matrix(rng, 1, n)[0], rows[:, :, n] if has_end else None
    kk.HMM(start, rows[:, :, :n], emissions, end=end).save(tmp_path / "m")
    model, first_order = kk.load(tmp_path / "m"), kk.HMM(start, np.full((n, n), 1 / n), emissions)
    x, paths = first_order.sample(5)[0], np.array(list(product(range(n), repeat=5)))
    previous = np.column_stack([np.full(len(paths), n), paths])
    joint = np.log(start[paths[:, 0]]) + build_reference_trellis(first_order, x).emissions[
        range(5), paths
    ].sum(axis=1)
    joint += compute_log(rows[previous[:, :4], paths[:, :4], paths[:, 1:]]).sum(axis=1)
    joint += np.log(end[paths[:, 3], paths[:, 4]]) if has_end else 0
    path_probabilities, sequences = np.exp(joint - logsumexp(joint)), [x] * 30
    gamma, expected_counts = (
        np.einsum("p,pti->ti", path_probabilities, np.eye(n)[paths]),
        np.zeros((n + 1, n, n)),
    )
    np.add.at(
        expected_counts, (previous[:, :4], paths[:, :4], paths[:, 1:]), path_probabilities[:, None]
    )

    assert_allclose(model.log_likelihoods(sequences), logsumexp(joint))
    assert_allclose(model.posteriors(sequences), np.tile(gamma, (30, 1)), atol=1e-12)
    assert_allclose(model.expected_transitions(sequences), 30 * expected_counts, atol=1e-10)
    path = model.viterbi(sequences)
    assert path.log_probability == pytest.approx(30 * joint.max())
    assert joint[(paths == path.states[-5:]).all(axis=1)] == pytest.approx(joint.max())
    legal = model.posterior_decode(x, legal=True)
    assert legal.log_probability == pytest.approx(joint[(paths == legal.states).all(axis=1)][0])
    if not has_end:
        assert_allclose(model.filter(x)[-1], gamma[-1], atol=1e-12)
    assert np.diff(kk.baum_welch(model, sequences, max_iter=3, tol=None).history).min() > -1e-8


def test_second_order_fit_learns_period_four_labels():
    labels = list("aabb" * 50)
    x = ["?"] * 200
    fit = kk.fit(x, labels=labels, order=2, pseudocounts=0)
    assert_allclose(fit.model.transitions[:2, :, 1], [[1, 1], [0, 0]])
    assert fit.log_likelihood == pytest.approx(0, abs=1e-12)
    assert kk.fit(x, labels=labels, order=2).model.viterbi(x[:8]).labels == labels[:8]
    assert fit.model.sample(8)[1].tolist() == [0, 0, 1, 1] * 2
