"""Measure the speedup from each number of threads, up to the number of cores."""

import argparse
import os
import statistics
from functools import partial

from engines import Kakure
from limits import measure_interleaved
from speed import TASKS
from workloads import NAMED_WORKLOADS, Workload, sample_workload

import kakure as kk


def call_with_threads(call, count):
    kk.set_threads(count)
    call()


def benchmark_call(name, call, thread_counts):
    """Print and return the speedup of each thread count over the first."""
    times = measure_interleaved([partial(call_with_threads, call, n) for n in thread_counts], 5)
    speedups = [times[0] / seconds for seconds in times]
    print(
        f"{name[:60]:60}{times[0] * 1e3:9.1f} ms", *(f"{s:5.1f}" for s in speedups[1:]), flush=True
    )
    return times[0], speedups


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="seed of the first random workload")
    seed, n_cores = parser.parse_args().seed, os.process_cpu_count()
    thread_counts = [2**i for i in range(n_cores.bit_length())]
    print("Time on one thread, and speedups on", *thread_counts[1:])
    results = []
    for workload in NAMED_WORKLOADS[2:] + [sample_workload(seed + i) for i in range(8)]:
        engine = Kakure(*workload.build_problem())
        for task in TASKS:
            call = getattr(engine, f"run_{task}")
            results.append(benchmark_call(f"{task}, {workload.name}", call, thread_counts))
    for family, n_states, size in ("gaussian", 4, 2), ("poisson", 3, 1), ("categorical", 6, 20):
        x = Workload("", family, n_states, size, 1, 20_000, stickiness=0.9).build_problem()[1]
        call = partial(kk.fit, x, n_states, family=family)
        benchmark_call(f"fit, {family}, {n_states} states, 20,000 steps", call, thread_counts)
    long_speedups = zip(
        *(speedups for seconds, speedups in results if seconds >= 0.01), strict=True
    )
    print(
        "Median over calls of 10 ms or more:",
        *(f"{statistics.median(s):.1f}" for s in long_speedups),
    )


if __name__ == "__main__":
    main()
