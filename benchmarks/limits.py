"""Roofline estimate of a task's minimum run time, from its arithmetic and memory traffic."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

import kakure as kk

EXP_OPERATION_COUNT = 12  # Multiply-adds per evaluation of exp().


def measure_min_time(call, repeats=5):
    times = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        call()
        times.append(time.perf_counter() - start_time)
    return min(times)


def measure_interleaved(calls, repeats):
    """Return each call's minimum time after a warm-up. Alternating them shares out the noise."""
    rounds = [[measure_min_time(call, 1) for call in calls] for _ in range(repeats + 1)]
    return np.min(rounds[1:], axis=0).tolist()


@cache
def measure_machine_throughput():
    """Return (multiply-adds per second, bytes per second) on all cores.

    They are measured with a matrix product and a large array copy.
    """
    matrix, n_threads = np.ones((2000, 2000)), kk.get_threads()
    sources, targets = np.ones((2, n_threads, 20_000_000))
    with ThreadPoolExecutor(n_threads) as pool:
        copy_seconds = measure_min_time(lambda: list(pool.map(np.copyto, targets, sources)))
    return 2000**3 / measure_min_time(lambda: matrix @ matrix), 2 * sources.nbytes / copy_seconds


def estimate_min_seconds(model, x, task):
    n_states, emissions = model.n_states, model.emissions
    n_features, n_edges = emissions.n_features, np.count_nonzero(model.transitions)
    density_operations = {
        "categorical": 0,
        "poisson": n_states * n_features,
        "gaussian": 2 * n_states * n_features,
    }[emissions.family]
    if "covariances" in emissions.parameters:
        density_operations = n_states * n_features * (n_features + 3) // 2
    forward_operations = (
        n_edges
        + n_states
        + density_operations
        + EXP_OPERATION_COUNT * n_states * (density_operations > 0 and task != "viterbi")
    )
    backward_operations = {
        "posteriors": n_edges + n_states,
        "baum_welch": 2 * (n_edges + n_states) + density_operations,
    }
    operations = forward_operations + backward_operations.get(task, 0)
    output_bytes = {"viterbi": 8, "posteriors": 8 * n_states}.get(task, 0)
    operations_per_second, bytes_per_second = measure_machine_throughput()
    return len(x) * max(
        operations / operations_per_second, (8 * n_features + output_bytes) / bytes_per_second
    )
