"""Seeded random problems: inference matches the reference back end, which matches enumeration."""

import numpy as np
import pytest
from cpu_layouts import STATE_PARALLEL
from numpy.testing import assert_allclose, assert_array_equal
from oracle import (
    BASIC_FAMILIES,
    assert_matches_reference,
    build_random_model,
    build_reference_trellis,
    sample_sequences,
    sample_stochastic_matrix,
)

import kakure as kk
from kakure.core.logarithms import logsumexp


def build_random_problem(seed, family):
    rng = np.random.default_rng(seed)
    n_states = [1, 2, 3, 4, 5, 8, 17, 35][seed % 8]
    zero_fraction, stickiness = rng.choice([0, 0, 0.5, 0.9]), rng.choice([0, 0.9, 0.999])
    model = build_random_model(
        rng, family, n_states, zero_fraction, stickiness, has_end=rng.random() < 0.3
    )
    lengths = [[1], [1, 1, 2], [400], rng.integers(1, 20, 30), [1, 300, 2, 50]][rng.integers(5)]
    return model, sample_sequences(rng, model, lengths)


@pytest.mark.parametrize("seed", range(24))
def test_reference_matches_enumeration(seed):
    rng = np.random.default_rng(seed)
    model = build_random_model(
        rng, BASIC_FAMILIES[seed % 4], 1 + seed % 3, seed % 2 * 0.4, has_end=seed % 5 == 0
    )
    reference = build_reference_trellis(
        model, sample_sequences(rng, model, [rng.integers(1, 7)])[0]
    )
    paths = reference.enumerate_paths()
    joint = reference.compute_joint_log_probabilities(paths)
    path_posteriors, one_hot_paths = np.exp(joint - logsumexp(joint)), np.eye(model.n_states)[paths]
    assert reference.compute_log_likelihood() == pytest.approx(logsumexp(joint))
    assert_allclose(
        np.exp(reference.compute_log_gamma()),
        np.einsum("p,pti->ti", path_posteriors, one_hot_paths),
        atol=1e-12,
    )
    xi = np.einsum("p,pti,ptj->tij", path_posteriors, one_hot_paths[:, :-1], one_hot_paths[:, 1:])
    assert_allclose(np.exp(reference.compute_log_xi()), xi, atol=1e-12)
    path, score = reference.viterbi()
    assert (
        score
        == pytest.approx(joint.max())
        == reference.compute_joint_log_probabilities(path[None])[0]
    )


@pytest.mark.parametrize("family", BASIC_FAMILIES)
@pytest.mark.parametrize("seed", range(16))
def test_inference_matches_reference(seed, family, layout):
    assert_matches_reference(
        *build_random_problem(seed + 16 * BASIC_FAMILIES.index(family), family)
    )


@pytest.mark.parametrize("seed", range(16))
def test_inference_in_log_space_matches_reference(seed, layout, select_cpu_backend):
    select_cpu_backend(layout, forces_log_space=True)
    assert_matches_reference(*build_random_problem(100 + seed, BASIC_FAMILIES[seed % 3]))


@pytest.mark.parametrize("min_probability", [1e-4, 1e-30, 1e-90])
@pytest.mark.parametrize("is_log_space", [False, True])
def test_inference_with_pruned_states_matches_reference(
    min_probability, is_log_space, select_cpu_backend
):
    select_cpu_backend(STATE_PARALLEL, forces_log_space=is_log_space)
    rng, n_states = np.random.default_rng(0), 70
    transitions = min_probability ** rng.random((n_states, n_states))
    transitions /= transitions.sum(axis=1, keepdims=True)
    model = kk.HMM(
        np.full(n_states, 1 / n_states),
        transitions,
        kk.Gaussian(np.arange(n_states), np.full(n_states, 0.3)),
    )
    # The uniform data needs transitions so rare that low-probability states dominate the sums.
    assert_matches_reference(
        model, [*sample_sequences(rng, model, [40]), rng.uniform(0, n_states, 60)]
    )


@pytest.mark.parametrize("family", BASIC_FAMILIES)
@pytest.mark.parametrize("seed", range(4))
def test_em_update_equals_weighted_maximum_likelihood_estimate(seed, family, layout):
    rng = np.random.default_rng(seed)
    model = build_random_model(rng, family, [1, 2, 5, 9][seed])
    sequences = sample_sequences(rng, model, [700, 1, 300, 40])
    references = [build_reference_trellis(model, x) for x in sequences]
    gammas = [np.exp(reference.compute_log_gamma()) for reference in references]
    transition_counts = sum(
        np.exp(reference.compute_log_xi()).sum(axis=0) for reference in references
    )
    x, weights = np.concatenate(sequences), np.concatenate(gammas).T

    updated_model = kk.baum_welch(model, sequences, max_iter=1, tol=None).model
    assert_allclose(
        updated_model.start, np.mean([gamma[0] for gamma in gammas], axis=0), atol=1e-10
    )
    assert_allclose(
        updated_model.transitions,
        transition_counts / transition_counts.sum(axis=1, keepdims=True),
        atol=1e-10,
    )
    if family == "categorical":
        x = np.eye(len(model.emissions.symbols))[x]
    means = [np.average(x, axis=0, weights=w) for w in weights]
    assert_allclose(next(iter(updated_model.emissions.parameters.values())), means, atol=1e-9)
    if family in ("diagonal", "full"):
        full_covariances = np.array(
            [np.atleast_2d(np.cov(x.T, aweights=w, ddof=0)) for w in weights]
        )
        covariance_mask = 1 if family == "full" else np.eye(x.shape[1])
        assert_allclose(
            updated_model.emissions.covariances, full_covariances * covariance_mask, atol=1e-9
        )


NON_MIXING_TRANSITIONS = {
    "identity": np.eye(3),
    "cycle": np.roll(np.eye(3), 1, axis=1),
    "left to right": [[0.999, 0.001, 0], [0, 0.999, 0.001], [0, 0, 1]],
    "nearly identity": np.eye(3) * (1 - 3e-9) + 1e-9,
}


@pytest.mark.parametrize("name", NON_MIXING_TRANSITIONS)
def test_inference_on_non_mixing_chain_matches_reference(name, layout):
    emissions = kk.Categorical([[0.5, 0.5], [0.51, 0.49], [0.49, 0.51]])
    model = kk.HMM([0.5, 0.3, 0.2], NON_MIXING_TRANSITIONS[name], emissions)
    assert_matches_reference(
        model, sample_sequences(np.random.default_rng(0), model, [5000, 600]), 1e-8
    )


@pytest.mark.parametrize("order", [[0, 1, 2], [0, 2, 0, 0], [2, 1, 0]])
def test_left_to_right_inference_matches_reference_for_any_segment_order(order, layout):
    model = kk.HMM(
        [1, 0, 0], NON_MIXING_TRANSITIONS["left to right"], kk.Gaussian([0, 9, 18], [1, 1, 1])
    )
    x = np.random.default_rng(0).normal(9.0 * np.repeat(order, 1500))
    assert_matches_reference(model, [x], 1e-7)


def test_last_observation_propagates_across_all_chunk_boundaries(layout):
    emissions = kk.Categorical([[0.5, 0.5, 0], [0.5, 0, 0.5]])
    model = kk.HMM([0.5, 0.5], np.eye(2), emissions)
    x = np.array([0] * 6000 + [2])
    assert_allclose(model.posteriors(x), np.tile([0, 1], (len(x), 1)), atol=1e-12)
    assert model.viterbi(x).states.all()


@pytest.mark.parametrize("seed", range(20))
def test_inference_with_repeated_underflow_matches_reference(seed, layout):
    rng = np.random.default_rng(seed)
    n_states = rng.integers(2, 5)
    transitions = np.eye(n_states) + np.triu(
        rng.choice([0, 0, 1e-3, 1e-90, 1e-250], (n_states, n_states)), 1
    )
    transitions /= transitions.sum(axis=1, keepdims=True)
    means = 10.0 * rng.permutation(n_states)
    model = kk.HMM(
        sample_stochastic_matrix(rng, 1, n_states, 0.3)[0],
        transitions,
        kk.Gaussian(means, np.ones(n_states)),
    )
    sequences = []
    for _ in range(3):
        x = np.repeat(rng.choice(means, 4), rng.integers(1, 30, 4))
        sequences.append(x + rng.normal(size=len(x)))
    assert_matches_reference(model, sequences, 1e-8)


@pytest.mark.parametrize("seed", range(20))
def test_posterior_decode_maximizes_expected_correct_states(seed, layout):
    rng = np.random.default_rng(seed)
    model = build_random_model(rng, "categorical", 4, zero_fraction=0.6, has_end=seed % 2)
    (x,) = sample_sequences(rng, model, [6])
    search = model.exhaustive_search(x)
    expected_correct = search.posteriors[np.arange(6), search.paths].sum(axis=1)
    for legal in False, True:
        path = model.posterior_decode(x, legal=legal)
        (i,) = (search.paths == path.states).all(axis=1).nonzero()[0]
        is_allowed = search.log_probabilities > -np.inf if legal else slice(None)
        assert expected_correct[i] == pytest.approx(expected_correct[is_allowed].max())
        assert path.log_probability == pytest.approx(search.log_probabilities[i])


@pytest.mark.parametrize("stickiness", [0, 0.999])
@pytest.mark.parametrize("family", BASIC_FAMILIES)
def test_time_parallel_layout_matches_state_parallel_on_long_sequence(
    family, stickiness, select_cpu_backend
):
    rng = np.random.default_rng(1)
    model = build_random_model(rng, family, 3, stickiness=stickiness)
    (x,) = sample_sequences(rng, model, [300_000])
    chunked_results = model.log_likelihood(x), model.posteriors(x), model.viterbi(x).states
    select_cpu_backend(STATE_PARALLEL)
    assert chunked_results[0] == pytest.approx(model.log_likelihood(x), rel=1e-13)
    assert_allclose(chunked_results[1], model.posteriors(x), atol=1e-10, rtol=0)
    assert_array_equal(chunked_results[2], model.viterbi(x).states)
