"""Benchmark inputs whose trellis exceeds memory, and fits on a Dask cluster.

python benchmarks/scale.py memory    # 250 million symbols, one process per task
python benchmarks/scale.py cluster   # two Dask workers against two threads
"""

import pickle
import resource
import subprocess
import sys

import numpy as np
from limits import measure_min_time

import kakure as kk
from kakure.inference.model_parts import get_parts

N_STATES = 8


def build_model(stickiness, n=N_STATES):
    transitions = stickiness * np.eye(n) + (1 - stickiness) / n
    emissions = kk.Categorical(np.random.default_rng(0).dirichlet(np.full(4, 3), n))
    return kk.HMM(np.full(n, 1 / n), transitions, emissions)


def sample_symbols(model, n_steps, seed=0):
    return np.resize(model.sample(1_000_003, seed)[0].astype(np.uint8), n_steps)


def benchmark_task(task, n_steps, stickiness):
    model = build_model(float(stickiness))
    x = sample_symbols(build_model(0.99), int(n_steps))
    calls = {
        "likelihood": model.log_likelihood,
        "viterbi": model.viterbi,
        "update": lambda x: kk.baum_welch(model, x, max_iter=1, tol=None),
    }
    calls[task](x[:5_000_000])
    seconds = measure_min_time(lambda: calls[task](x), 2)
    peak_rss_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{task}, {len(x):,} steps, stickiness {stickiness}: {seconds / len(x) * 1e9:.1f} ns, "
        f"{peak_rss_mb:.0f} MB"
    )


def benchmark_memory():
    cases = [(task, n, 0.99) for task in ("likelihood", "update", "viterbi") for n in (25, 250)]
    for task, millions, stickiness in [*cases, ("update", 250, 1)]:  # Stickiness 1 does not mix.
        arguments = map(str, (task, millions * 10**6, stickiness))
        subprocess.run([sys.executable, __file__, "task", *arguments], check=True)


def time_update(model, x, n_updates):
    """Return the seconds per EM update, excluding the time to read the data."""
    short_fit_seconds, long_fit_seconds = (
        measure_min_time(lambda n=n: kk.baum_welch(model, x, max_iter=n, tol=None), 2)
        for n in (1, 1 + n_updates)
    )
    return (long_fit_seconds - short_fit_seconds) / n_updates


def benchmark_cluster():
    from dask import bag
    from distributed import Client, LocalCluster, wait

    model, n_partitions, n_steps = build_model(0.9, 48), 8, 2_500_000
    kk.set_threads(2)
    local_seconds = time_update(
        model, [sample_symbols(model, n_steps, seed) for seed in range(n_partitions)], 3
    )
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **options) as workers, Client(workers):

        def distribute_data(n_partitions, n_steps):
            seeds = bag.from_sequence(range(n_partitions), npartitions=n_partitions)
            wait(x := seeds.map(lambda seed: sample_symbols(model, n_steps, seed)).persist())
            return x

        remote_seconds = time_update(model, distribute_data(n_partitions, n_steps), 3)
        overheads = {n: time_update(model, distribute_data(n, 100), 20) for n in (2, 100)}
    print(
        f"EM update: two threads {local_seconds:.2f} s, "
        f"two workers {remote_seconds:.2f} s ({local_seconds / remote_seconds:.0%})"
    )
    for n, seconds in overheads.items():
        print(f"Scheduling overhead per update with {n} partitions: {seconds * 1e3:.0f} ms")
    state = kk.baum_welch(model, sample_symbols(model, 100), max_iter=0)._objective.evaluate_model(
        get_parts(model).chain, model.emissions
    )
    sizes = len(pickle.dumps(state[:2])), len(pickle.dumps(state.statistics))
    print(
        "Per partition: {:,} bytes of model sent, {:,} bytes of statistics received".format(*sizes)
    )


if __name__ == "__main__":
    {"memory": benchmark_memory, "cluster": benchmark_cluster, "task": benchmark_task}[sys.argv[1]](
        *sys.argv[2:]
    )
