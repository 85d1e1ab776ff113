"""The layouts and semirings that the CPU back end runs, and its fallbacks."""

import numpy as np
import pytest
from cpu_layouts import LAYOUT_CONFIGS, STATE_PARALLEL, use_cpu_backend
from numpy.testing import assert_allclose

import kakure as kk
from kakure.backends.cpu.plan import PlanConfig
from kakure.kernels.simd.vector import LogSumExp, MaxPlus, SumProduct


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # (is time-parallel, has several blocks, is speculative, caches blocks)
        ("default", (True, False, False, False)),
        ("time-parallel", (True, True, False, True)),
        ("time-parallel, one block", (True, False, False, False)),
        ("time-parallel, speculative", (True, True, True, True)),
        ("time-parallel, recomputed", (True, True, False, False)),
        ("state-parallel, recomputed", (False, True, False, False)),
    ],
)
def test_layout_config_selects_plan_that_it_names(name, expected, fraction_model):
    with use_cpu_backend(LAYOUT_CONFIGS[name]) as attempts:
        fraction_model.posteriors(fraction_model.sample(2000)[0])
    plan, semiring = attempts[0]
    assert semiring is SumProduct
    has_blocks, has_cache = plan.n_blocks > 1, plan.n_cached_blocks > 0
    assert (plan.is_time_parallel, has_blocks, plan.is_speculative, has_cache) == expected


def test_short_sequence_runs_state_parallel(fraction_model):
    with use_cpu_backend(PlanConfig()) as attempts:
        fraction_model.viterbi([0, 1, 1])
    assert [(plan.is_time_parallel, semiring) for plan, semiring in attempts] == [(False, MaxPlus)]


def test_only_sequences_that_underflow_run_in_log_space():
    model = kk.HMM([1, 0], [[0.5, 0.5], [0, 1]], kk.Gaussian([0, 50], [1, 1]))
    x = [np.array([0.0, 50, 0, 0]), np.zeros(9)]
    with use_cpu_backend(PlanConfig()) as attempts:
        scores = model.log_likelihoods(x)
    assert_allclose(scores[0], -1255.755195674499, rtol=1e-13)
    runs = [(plan.shard_offsets[-1], semiring) for plan, semiring in attempts]
    assert runs == [(13, SumProduct), (9, SumProduct), (4, LogSumExp)]


def test_chain_that_does_not_mix_falls_back_to_state_parallel():
    rng, n = np.random.default_rng(0), 32
    emissions = kk.Gaussian(rng.normal(0, 1e-3, n), np.ones(n))
    model = kk.HMM(rng.dirichlet(np.ones(n)), (1 - 1e-9) * np.eye(n) + 1e-9 / n, emissions)
    x = rng.normal(size=100_000)
    with use_cpu_backend(PlanConfig()) as attempts:
        score = model.log_likelihood(x)
    assert [plan.is_time_parallel for plan, _ in attempts] == [True, False]
    with use_cpu_backend(STATE_PARALLEL):
        assert score == model.log_likelihood(x)
