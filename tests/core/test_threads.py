"""Results do not depend on threads or processes."""

import math
import multiprocessing
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from oracle import BASIC_FAMILIES, build_random_model, sample_sequences

import kakure as kk
from kakure.core import threads


@pytest.fixture(autouse=True)
def _restore_default_threads():
    yield
    kk.set_threads(None)


def compute_result_bytes(model, x):
    fitted = kk.baum_welch(model, x, max_iter=2, tol=None).model
    arrays = [model.log_likelihoods(x), model.posteriors(x), model.viterbi(x).states]
    arrays += [fitted.transitions, *fitted.emissions.parameters.values()]
    return [array.tobytes() for array in arrays]


def build_case(family, lengths):
    rng = np.random.default_rng(0)
    model = build_random_model(rng, family, 12, stickiness=0.99)
    return model, sample_sequences(rng, model, lengths)


@pytest.mark.parametrize("lengths", [[700_000], range(1, 500)], ids=["long", "ragged"])
@pytest.mark.parametrize("family", BASIC_FAMILIES)
def test_results_are_bitwise_equal_for_every_thread_count(family, lengths):
    model, x = build_case(family, lengths)
    kk.set_threads(1)
    expected = compute_result_bytes(model, x)
    for count in 2, 5:
        kk.set_threads(count)
        assert compute_result_bytes(model, x) == expected


def test_concurrent_calls_match_sequential_calls():
    cases = [build_case(family, [60_000, 10]) for family in BASIC_FAMILIES] * 2
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda case: compute_result_bytes(*case), cases)) == [
            compute_result_bytes(*case) for case in cases
        ]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_worker_matches_parent_results():
    model, x = build_case("diagonal", [100_000])
    expected = compute_result_bytes(model, x)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about any fork.
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(compute_result_bytes, (model, x)).get(timeout=120) == expected


def test_set_threads_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("KAKURE_THREADS", "3")
    assert kk.get_threads() == 3
    kk.set_threads(7)
    assert kk.get_threads() == 7


@pytest.mark.parametrize("name", ["PYTHON_CPU_COUNT", "NUMBA_NUM_THREADS", "OMP_NUM_THREADS"])
def test_default_thread_count_obeys_the_environment(name):
    environment = {k: v for k, v in os.environ.items() if k != "KAKURE_THREADS"} | {name: "1"}
    command = [sys.executable, "-c", "import kakure; print(kakure.get_threads())"]
    assert subprocess.check_output(command, env=environment, text=True) == "1\n"


def test_thread_count_obeys_joblib_worker_limit(monkeypatch):
    monkeypatch.delenv("KAKURE_THREADS", raising=False)
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        assert joblib.Parallel(2)(joblib.delayed(kk.get_threads)() for _ in range(2)) == [1, 1]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000"}, math.inf),
        ({"cpu.max": "150000 100000"}, 2),
        ({"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "max 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
    ],
)
def test_cpu_quota_is_the_minimum_over_control_groups(files, expected, tmp_path):
    for name, text in (files | {"membership": "0::/pod/job\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads._read_cpu_quota(tmp_path, tmp_path / "membership") == expected


@pytest.mark.parametrize("n_threads", [1, 2, 5])
def test_map_ahead_yields_in_order_and_raises_at_the_failing_item(n_threads):
    results = threads.map_ahead(lambda i: 60 // (6 - i), iter(range(20)), n_threads)
    assert [next(results) for _ in range(6)] == [10, 12, 15, 20, 30, 60]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert list(threads.map_ahead(str, iter(range(3)), n_threads)) == ["0", "1", "2"]


def test_map_ahead_takes_a_bounded_number_of_items():
    items = iter(range(1000))
    results = threads.map_ahead(abs, items, 3)
    assert next(results) == 0
    results.close()
    assert next(items) <= 6


@pytest.mark.parametrize("family", ["gaussian", "student-t"])
def test_parallel_search_gives_the_same_bits_on_any_thread_count(family):
    model = kk.HMM([0.3, 0.3, 0.4], 0.85 * np.eye(3) + 0.05, kk.Gaussian([0, 1, 2], [1, 1, 1]))
    x, fits = model.sample(5000)[0], []
    try:
        for count in 1, 2, 5:
            kk.set_threads(count)
            fits.append(kk.fit(x, 3, family=family))
    finally:
        kk.set_threads(None)
    assert len({(fit.n_starts, fit.history.tobytes(), str(fit)) for fit in fits}) == 1
