"""Compare kakure's speed and results with other libraries (peers) on the same inputs.

python benchmarks/speed.py                     # all workloads
python benchmarks/speed.py --peers hmmlearn --drawn 0 --only genome
"""

import argparse
import json
import statistics
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from engines import N_UPDATES, PEERS, Kakure
from limits import estimate_min_seconds
from workloads import NAMED_WORKLOADS, load_fitted_workloads, sample_small_workload, sample_workload

import kakure as kk
from kakure.inference.likelihood import compute_joint_log_probability
from kakure.inference.model_parts import get_parts

TASKS = ["likelihood", "viterbi", "posteriors", "baum_welch"]


def time_task(engine, task, budget=0.4):
    """Return the result of a warm-up call, and the minimum time of calls totaling `budget` s."""
    call = getattr(engine, f"run_{task}")
    start_time = time.perf_counter()
    result, times = call(), []
    if engine.is_precompiled:  # The warm-up call then counts, which saves time.
        times.append(time.perf_counter() - start_time)
    time.sleep(0.1)  # Wait for the previous library's threads to stop spinning.
    while sum(times) < budget:
        start_time = time.perf_counter()
        call()
        times.append(time.perf_counter() - start_time)
    seconds = (
        min(times) / engine.get_workload_fraction(task) / (N_UPDATES if task == "baum_welch" else 1)
    )
    return engine.normalize_result(task, result), seconds


def is_result_match(task, actual, expected, model, x, lengths):
    if task == "viterbi":  # Tied paths may differ, so compare their probabilities.
        problem = get_parts(model).build_problem(x, lengths)
        actual, expected = (
            compute_joint_log_probability(problem, np.int64(p)) for p in (actual, expected)
        )
    if task == "posteriors":
        return np.allclose(actual, expected, atol=1e-7, rtol=0)
    if task == "baum_welch":
        # A collapsed state has unbounded likelihood, and only kakure applies a variance floor.
        fit = kk.baum_welch(model, x, lengths, max_iter=N_UPDATES, tol=None)
        n_updates = min(len(expected), 2 if fit.collapsed_states else N_UPDATES)
        actual, expected = actual[:n_updates], expected[:n_updates]
    return np.allclose(actual, expected, rtol=1e-8)


def benchmark_workload(workload, peers):
    """Yield one result row per task, with each engine's time in seconds."""
    problem = workload.build_problem()
    kakure_engine, engines = Kakure(*problem), {name: PEERS[name](*problem) for name in peers}
    for task in TASKS:
        row = {
            "shape": workload.name,
            "task": task,
            "states": workload.n_states,
            "steps": len(problem[1]),
        }
        row["limit"] = estimate_min_seconds(*problem[:2], task)
        kk.set_threads(1)
        _, row["one thread"] = time_task(kakure_engine, task)
        kk.set_threads(None)
        kakure_result, row["kakure"] = time_task(kakure_engine, task)
        row["peers"], row["agree"], row["differ"] = {}, [], []
        for name, engine in engines.items():
            try:
                peer_result, row["peers"][name] = time_task(engine, task)
            except (ValueError, RuntimeError) as error:
                print(f"{name} fails on {workload.name}, {task}: {error}", file=sys.stderr)
                continue
            if peer_result is not None:
                row[
                    "agree"
                    if is_result_match(task, kakure_result, peer_result, *problem)
                    else "differ"
                ].append(name)
        yield row


def is_large(row):
    return row["steps"] >= 100_000 or row["states"] >= 100


def compute_speedup(row, peer=None):
    """Return kakure's speedup over `peer`, or over the fastest peer if `peer` is None."""
    return (row["peers"][peer] if peer else min(row["peers"].values())) / row["kakure"]


def format_row(row):
    ratios = "".join(f"{compute_speedup(row, peer):9.1f}x {peer}" for peer in row["peers"])
    mismatch_note = f"  DIFFERS from {', '.join(row['differ'])}" if row["differ"] else ""
    seconds = row["kakure"]
    return (
        f"  {row['task']:11}{seconds * 1e3:9.3f} ms{seconds / row['steps'] * 1e9:8.1f} ns/step"
        f"{row['one thread'] / seconds:6.2f}x one thread{ratios}{mismatch_note}"
    )


def format_json(row):
    """Return the row on one line, with times rounded to four digits."""
    return json.dumps(
        json.loads(json.dumps(row), parse_float=lambda text: float(f"{float(text):.4g}"))
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument("--drawn", type=int, default=8, help="number of random workloads")
    parser.add_argument("--seed", type=int, default=0, help="seed of the first random workload")
    parser.add_argument("--only", default="", help="run only workloads whose name contains this")
    parser.add_argument("--json", type=Path, help="output path for the measurements")
    parser.add_argument("--data", type=Path, help="directory of the real data sets, to fit")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = []
    seeds = range(options.seed, options.seed + options.drawn)
    workloads = [*NAMED_WORKLOADS, *map(sample_workload, seeds), *map(sample_small_workload, seeds)]
    for workload in workloads + (load_fitted_workloads(options.data) if options.data else []):
        if options.only in workload.name:
            print(workload.name)
            for row in benchmark_workload(workload, options.peers):
                print(format_row(row), flush=True)
                rows.append(row)
    if options.json:
        options.json.write_text("[\n" + ",\n".join(map(format_json, rows)) + "\n]\n")
    if speedups := [compute_speedup(row) for row in rows if is_large(row) and row["peers"]]:
        print(
            f"Speedup over the fastest peer on large workloads: minimum {min(speedups):.1f}x, "
            f"geometric mean {statistics.geometric_mean(speedups):.1f}x"
        )
    # A peer can underflow, so a mismatch is a failure only if no other peer matches.
    if any(row["differ"] and not row["agree"] for row in rows):
        sys.exit("Some results differ from every peer's.")


if __name__ == "__main__":
    main()
