"""Compare the speed and results of streaming, filtering and path sampling with other libraries.

python benchmarks/live.py                     # all workloads
python benchmarks/live.py --only stream
"""

import argparse
import sys
import time
import warnings

import numpy as np
from engines import Dynamax, Hmmlearn, load_dynamax_inference
from workloads import Workload

STREAM_WORKLOADS = [
    Workload(f"stream: 4 {family} states", family, 4, size, 1, 300, stickiness=0.9)
    for family, size in [("gaussian", 1), ("categorical", 6), ("poisson", 1), ("full", 3)]
]
# (workload, numbers of sampled paths)
BATCH_WORKLOADS = [
    (
        Workload("one: 2 states, 500,000 steps", "categorical", 2, 4, 1, 500_000, stickiness=0.99),
        (1, 20),
    ),
    (
        Workload("one: 4 states, 100,000 steps", "gaussian", 4, 1, 1, 100_000, stickiness=0.9),
        (1, 100),
    ),
    (
        Workload("one: 32 states, 20,000 steps", "gaussian", 32, 2, 1, 20_000, stickiness=0.8),
        (1, 100),
    ),
    (
        Workload("many: 4 states, 1,000 x 100", "gaussian", 4, 1, 1000, 100, stickiness=0.9),
        (1, 100),
    ),
    (Workload("many: 17 states, 2,000 x 25", "categorical", 17, 5000, 2000, 25), (1, 50)),
]
BEST_PATHS_WORKLOAD = Workload("ranked: 4 states", "gaussian", 4, 1, 1, 10_000, stickiness=0.9)


def time_call(call, clock, budget=0.3):
    """Return the result of a warm-up call, and the minimum time of calls totaling `budget` s."""
    result, times = call(), []
    time.sleep(0.1)  # Wait for the previous library's threads to stop spinning.
    while sum(times) < budget:
        start_time = clock()
        call()
        times.append(clock() - start_time)
    return result, min(times)


class DynamaxSampler(Dynamax):
    """dynamax's filter and sampler under jit, with vmap over paths and equal-length sequences."""

    def __init__(self, model, x, lengths):
        super().__init__(model, x, lengths)
        hmm = load_dynamax_inference()
        jax, ((batch, _),) = self.jax, self.batches

        def map_sequences(function):
            def run_batch(parameters, batch, keys):
                def run_sequence(x, keys):
                    return function(
                        keys, *parameters[:2], self._compute_log_densities(x, *parameters[2:])
                    )

                return (
                    jax.vmap(run_sequence)(batch, keys)
                    if len(batch) > 1
                    else run_sequence(batch[0], keys[0])[None]
                )

            return jax.jit(run_batch)

        def sample_sequence_paths(keys, *arrays):
            if len(keys) == 1:
                return hmm.hmm_posterior_sample(keys[0], *arrays)[1][None]
            return jax.vmap(lambda key: hmm.hmm_posterior_sample(key, *arrays)[1])(keys)

        self._batch, self._sample = batch, map_sequences(sample_sequence_paths)
        self._filter = map_sequences(lambda _, *arrays: hmm.hmm_filter(*arrays).filtered_probs)

    def _bind_arguments(self, function, n):
        keys = self.jax.random.split(self.jax.random.key(0), (len(self._batch), n))
        return lambda: np.asarray(function(self.parameters, self._batch, keys))

    def create_filter_call(self):
        return self._bind_arguments(self._filter, 1)

    def create_sample_call(self, n):
        return self._bind_arguments(self._sample, n)


def benchmark_streaming(workload, clock):
    model, x, lengths = workload.build_problem()
    peer, values = Hmmlearn(model, x, lengths).peer, list(x) if x.ndim > 1 else x.tolist()
    rows = list(x.reshape(len(x), 1, -1))

    def run_stream():
        stream = model.stream()
        for value in values:
            stream.update(value)
        return stream.log_likelihood

    log_likelihood, kakure_seconds = time_call(run_stream, clock)
    _, peer_seconds = time_call(lambda: [peer.score(row) for row in rows], clock)
    speedup = peer_seconds / kakure_seconds
    print(f"  update{kakure_seconds / len(x) * 1e6:13.1f} us{speedup:9.1f}x hmmlearn's score")
    return np.isclose(log_likelihood, peer.score(x.reshape(len(x), -1)), rtol=1e-9)


def benchmark_batch(workload, path_counts, clock):
    model, x, lengths = workload.build_problem()
    peer, batch_lengths = DynamaxSampler(model, x, lengths), lengths if len(lengths) > 1 else None

    def compare_calls(title, kakure_call, peer_call):
        actual, kakure_seconds = time_call(kakure_call, clock)
        expected, peer_seconds = time_call(peer_call, clock)
        speedup = peer_seconds / kakure_seconds
        print(f"  {title:10}{kakure_seconds * 1e3:9.2f} ms{speedup:9.1f}x dynamax", flush=True)
        return actual, expected

    kakure_result, peer_result = compare_calls(
        "filter", lambda: model.filter(x, batch_lengths), peer.create_filter_call()
    )
    is_match, posteriors = (
        np.allclose(kakure_result, peer_result.reshape(kakure_result.shape), atol=1e-7),
        model.posteriors(x, batch_lengths),
    )
    for n in path_counts:
        title = f"{n} path{'s' * (n > 1)}"
        kakure_result, peer_result = compare_calls(
            title,
            lambda n=n: model.sample_paths(x, n, 0, batch_lengths),
            peer.create_sample_call(n),
        )
        # For a path sampled from the posterior, E[gamma[t, path[t]]] = sum(gamma[t] ** 2).
        for paths in kakure_result, peer_result.swapaxes(0, 1).reshape(kakure_result.shape):
            mean_posterior = posteriors[np.arange(len(x)), paths].mean()
            is_match &= abs(mean_posterior - (posteriors**2).sum(axis=1).mean()) < 0.03
    return is_match


def benchmark_best_paths(clock):
    model, x, _ = BEST_PATHS_WORKLOAD.build_problem()
    for n_steps, n in (1000, 100), (10_000, 100), (10_000, 1000):
        _, seconds = time_call(lambda n_steps=n_steps, n=n: model.best_paths(x[:n_steps], n), clock)
        print(f"  the best {n:,} paths of {n_steps:,} steps: {seconds * 1e3:.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="run only workloads whose name contains this")
    parser.add_argument("--cpu", action="store_true", help="measure CPU time, not wall time")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    clock, mismatches = time.process_time if options.cpu else time.perf_counter, []
    jobs = [(benchmark_streaming, (workload,)) for workload in STREAM_WORKLOADS] + [
        (benchmark_batch, job) for job in BATCH_WORKLOADS
    ]
    for run_benchmark, (workload, *arguments) in jobs:
        if options.only in workload.name:
            print(workload.name)
            if not run_benchmark(workload, *arguments, clock):
                mismatches.append(workload.name)
    if options.only in BEST_PATHS_WORKLOAD.name:
        print(BEST_PATHS_WORKLOAD.name)
        benchmark_best_paths(clock)
    if mismatches:
        sys.exit(f"Results differ from the peer's: {'; '.join(mismatches)}.")


if __name__ == "__main__":
    main()
