"""Each shortcut of the CPU back end gives the results of the NumPy reference."""

from dataclasses import replace

import numpy as np
import pytest
from cpu_layouts import LAYOUT_CONFIGS, STATE_PARALLEL, use_cpu_backend
from numpy.testing import assert_allclose, assert_array_equal

import kakure as kk
from kakure.backends.cpu import distinct_rows
from kakure.backends.cpu.plan import PlanConfig, SimdLayout
from kakure.backends.reference import ReferenceBackend
from kakure.backends.selection import use_backend
from kakure.inference.model_parts import get_parts
from kakure.kernels.simd.vector import LogSumExp

TIME_PARALLEL = PlanConfig(SimdLayout.TIME_PARALLEL)


def run_queries(model, x, lengths=None, n_updates=1):
    fit, path = (
        kk.baum_welch(model, x, lengths, max_iter=n_updates, tol=None),
        model.viterbi(x, lengths),
    )
    return {
        "log-likelihoods": model.log_likelihoods(x, lengths),
        "posteriors": model.posteriors(x, lengths),
        "path score": path.log_probability,
        "history": fit.history,
        "transitions": fit.model.transitions,
        **fit.model.emissions.parameters,
    }


def assert_matches_reference(config, model, x, lengths=None, n_updates=1):
    """Return the (plan, semiring) of each attempt."""
    with use_backend(ReferenceBackend()):
        expected = run_queries(model, x, lengths, n_updates)
    with use_cpu_backend(config) as attempts:
        actual = run_queries(model, x, lengths, n_updates)
    for name, values in expected.items():
        assert_allclose(actual[name], values, rtol=1e-8, atol=1e-10, err_msg=name)
    return attempts


def normalize_rows(matrix):
    return matrix / matrix.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("lengths", [None, [2500, 1, 1499]])
@pytest.mark.parametrize("n_states", [2, 3, 5])
def test_chain_that_does_not_mix_stays_time_parallel_by_transfer_matrices(n_states, lengths):
    rng = np.random.default_rng(n_states)
    transitions = normalize_rows(np.eye(n_states) + 1e-7 * rng.random((n_states, n_states)))
    emissions = kk.Gaussian(rng.normal(0, 0.02, n_states), np.ones(n_states))
    model, x = (
        kk.HMM(rng.dirichlet(np.ones(n_states)), transitions, emissions),
        rng.normal(size=4000),
    )
    config = replace(LAYOUT_CONFIGS["time-parallel"], min_mixing_times=0)
    assert_matches_reference(config, model, x, lengths)
    with use_cpu_backend(config) as attempts:
        model.posteriors(x, lengths)
        path = model.viterbi(x, lengths).states
    assert all(plan.is_time_parallel for plan, _ in attempts)
    with use_cpu_backend(STATE_PARALLEL):
        assert_array_equal(path, model.viterbi(x, lengths).states)


@pytest.mark.parametrize("config", [STATE_PARALLEL, TIME_PARALLEL])
@pytest.mark.parametrize("background", ["1e-300", "1e-30", "1e-12", "random", "with zeros"])
def test_band_with_small_background_matches_reference(background, config):
    rng, n = np.random.default_rng(0), 70
    small = 10.0 ** rng.uniform(-200, -8, (n, n))
    small = small * (rng.random((n, n)) < 0.9) if background == "with zeros" else small
    small = float(background) if background[0].isdigit() else small
    band = abs(np.subtract.outer(*[np.arange(n)] * 2)) < 3
    emissions = kk.Gaussian(np.arange(n), np.full(n, 0.5))
    model = kk.HMM(np.full(n, 1 / n), normalize_rows(band + small), emissions)
    x = (30 + rng.normal(0, 1, 150).cumsum() + 25 * (np.arange(150) // 40 % 2)) % n  # With jumps.
    assert_matches_reference(config, model, x)


@pytest.mark.parametrize("jump", [0, 20, 36, 60])
def test_underflow_check_resumes_where_predictions_become_small(jump, layout):
    """State 2 is entered only from state 1, whose weight is e^-(jump^2 / 2) at step 100."""
    transitions = [[0.6, 0.4, 0], [0.3, 0.3, 0.4], [0.5, 0.2, 0.3]]
    model = kk.HMM([0.4, 0.3, 0.3], transitions, kk.Gaussian([0, 1, 2], [1, 1, 1]))
    x = np.random.default_rng(0).normal(1, 1, 400)
    x[100:102] = -(jump**2) / 2, 2 * jump**2
    with use_backend(ReferenceBackend()):
        # The reference's sums of huge logs leave each row with a common rounding factor.
        expected = model.log_likelihood(x), normalize_rows(model.posteriors(x))
    assert model.log_likelihood(x) == pytest.approx(expected[0], rel=1e-13)
    assert_allclose(model.posteriors(x), expected[1], atol=1e-8)


@pytest.mark.parametrize("smallest", [1e-5, 1e-40, 1e-280, 0])
def test_table_of_weights_handles_tiny_start_end_and_symbol_probabilities(smallest, layout):
    probabilities = normalize_rows(
        np.array([[1, smallest, 1e-30], [smallest, 1, 1e-40], [1, 1, 1e-20]])
    )
    end = np.array([smallest, 0.2, 0.1])
    transitions = normalize_rows(np.eye(3) + 0.2) * (1 - end[:, None])
    start = normalize_rows(np.array([1, smallest, smallest + 1e-200]))
    model = kk.HMM(start, transitions, kk.Categorical(probabilities), end=end)
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 9, 60)
    x = rng.integers(3, size=lengths.sum())
    with use_backend(ReferenceBackend()):
        expected = model.log_likelihoods(x, lengths), model.posteriors(x, lengths)
        expected_score = model.viterbi(x, lengths).log_probability
    assert_allclose(model.log_likelihoods(x, lengths), expected[0], rtol=1e-12)
    assert_allclose(model.posteriors(x, lengths), expected[1], atol=1e-11)
    assert model.viterbi(x, lengths).log_probability == pytest.approx(expected_score, rel=1e-12)


@pytest.mark.parametrize("has_missing", [False, True])
@pytest.mark.parametrize("emissions", [
    kk.Bernoulli([[0, 0.1, 0.9, 1], [0.5, 0.02, 0.1, 0.3]]),
    kk.Poisson([[0.01, 0.1, 0.05, 0.1], [0.1, 0.01, 0.2, 0.01]]),
])  # fmt: skip
def test_table_of_distinct_rows_matches_reference(emissions, has_missing, monkeypatch):
    monkeypatch.setattr(distinct_rows, "MIN_STEPS", 0)
    model = kk.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], emissions)
    x = model.sample(3000)[0]
    if has_missing:
        x = np.where((np.arange(3000) % 50 == 0)[:, None] & [True, False, True, False], np.nan, x)
    rows = distinct_rows.find_distinct_rows(get_parts(model).build_problem(x, None))
    assert_array_equal(rows.rows[rows.indices[:, 0]], x)
    assert_matches_reference(PlanConfig(), model, x, n_updates=2)


@pytest.mark.parametrize("value", [0.5, -1, 1e9])
def test_one_value_that_is_no_digit_prevents_the_table(value, monkeypatch):
    monkeypatch.setattr(distinct_rows, "MIN_STEPS", 0)
    model, x = kk.HMM([1], [[1]], kk.Gaussian([[0] * 4], [[1] * 4])), np.zeros((3000, 4))
    x[2000, 2] = value
    assert distinct_rows.find_distinct_rows(get_parts(model).build_problem(x, None)) is None


@pytest.mark.parametrize("layout_name", ["default", "time-parallel", "state-parallel, recomputed"])
@pytest.mark.parametrize("transitions", [[[0.9, 0.1], [0.2, 0.8]], [[0.99, 0.01], [0, 1]]])
@pytest.mark.parametrize("emissions", [
    kk.Categorical([[0.5, 0.5, 0], [0.1, 0.3, 0.6]]),
    kk.Poisson([[0, 3], [2, 9]]),
    kk.Binomial([[0.2, 1], [0.6, 0.5]], [3, 7]),
    kk.Gaussian([[0, 1], [3, 1]], [[1, 2], [0.5, 1]]),
    kk.Gaussian([[0, 1], [3, 1]], covariances=[[[1, 0.5], [0.5, 2]], [[1, -0.8], [-0.8, 1]]]),
])  # fmt: skip
def test_compiled_updates_match_reference(emissions, transitions, layout_name, monkeypatch):
    model = kk.HMM([0.7, 0.3], transitions, emissions)
    x = np.concatenate([model.sample(100, seed)[0] for seed in range(4)]).astype(float)
    x.flat[5::37] = np.nan
    attempts = assert_matches_reference(LAYOUT_CONFIGS[layout_name], model, x, [100] * 4, 4)
    assert LogSumExp not in [semiring for _, semiring in attempts]
    monkeypatch.delattr(type(emissions), "update_parameters")  # The updates need no Python M-step.
    kk.baum_welch(model, x, [100] * 4, max_iter=4, tol=None)


def test_speculation_that_fails_in_a_long_gap_is_redone():
    model = kk.HMM([0.5, 0.5], [[0.99, 0.01], [0.02, 0.98]], kk.Gaussian([0, 3], [1, 1]))
    x = model.sample(20_000)[0]
    x[7000:7300] = x[15_000:15_100] = np.nan
    config = replace(
        TIME_PARALLEL, max_single_block_floats=0, min_speculative_floats=0, target_block_floats=1
    )
    with use_cpu_backend(config) as attempts:
        actual = run_queries(model, x)
    assert attempts[0][0].is_speculative
    with use_cpu_backend(STATE_PARALLEL):
        for name, expected in run_queries(model, x).items():
            assert_allclose(actual[name], expected, rtol=1e-10, atol=1e-11, err_msg=name)


@pytest.mark.parametrize("method", ["log_likelihood", "viterbi", "posteriors"])
@pytest.mark.parametrize("step", [0, 1234, 2999])
@pytest.mark.parametrize(("emissions", "value"), [
    (kk.Categorical([[0.5, 0.5], [0.1, 0.9]]), 2),
    (kk.Categorical([[0.5, 0.5], [0.1, 0.9]]), -(2**62)),
    (kk.Poisson([1, 2]), 1.5),
    (kk.Poisson([1, 2]), -1),
    (kk.Gaussian([1, 2], [1, 1]), np.inf),
])  # fmt: skip
def test_sweep_finds_a_value_outside_the_support(emissions, value, step, method, layout):
    model = kk.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], emissions)
    with pytest.raises(kk.InputError, match=f"position {step}\\b"):
        getattr(model, method)(np.where(np.arange(3000) == step, value, 1))
