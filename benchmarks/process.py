"""Measure process startup time, scaling with input size, and Ctrl-C latency."""

import os
import signal
import subprocess
import sys
import tempfile
import time

import numpy as np
from engines import Kakure
from limits import measure_min_time
from speed import TASKS
from workloads import NAMED_WORKLOADS

DATA_SCRIPT = (
    "import numpy as np; x = np.random.default_rng(0).normal(size=(500, 1)); x[250:] += 3\n"
)
KAKURE_SCRIPT = DATA_SCRIPT + "import kakure as kk; kk.fit(x, 2).model.viterbi(x)"
HMMLEARN_SCRIPT = DATA_SCRIPT + "from hmmlearn import hmm; hmm.GaussianHMM(2).fit(x).predict(x)"
LONG_RUNNING_SCRIPT = """
import numpy as np, kakure as kk
model = kk.HMM(np.full(200, 1 / 200), np.full((200, 200), 1 / 200), kk.Poisson(np.arange(1, 201)))
x = model.sample(20_000_000)[0]
model.log_likelihood(x[:100_000])
print(flush=True)
model.log_likelihood(x)
"""


def benchmark_startup():
    with tempfile.TemporaryDirectory() as cache_directory:

        def time_script(code, repeats):
            command, environment = (
                [sys.executable, "-c", code],
                os.environ | {"NUMBA_CACHE_DIR": cache_directory},
            )
            return measure_min_time(
                lambda: subprocess.run(command, env=environment, check=True), repeats
            )

        print(
            f"Import, fit 500 points and decode: cold cache {time_script(KAKURE_SCRIPT, 1):.1f} s,",
            end=" ",
        )
        print(
            f"warm cache {time_script(KAKURE_SCRIPT, 5):.2f} s; "
            f"hmmlearn {time_script(HMMLEARN_SCRIPT, 5):.2f} s"
        )


def benchmark_scaling():
    for workload in NAMED_WORKLOADS:
        model, x, lengths = workload.build_problem()
        if len(x) < 100_000:
            continue
        repeated_data = (
            np.concatenate([x] * 10),
            np.tile(lengths, 10) if len(lengths) > 1 else 10 * lengths,
        )
        small, large = Kakure(model, x, lengths), Kakure(model, *repeated_data)
        ratios = [
            measure_min_time(getattr(large, f"run_{task}"), 3)
            / measure_min_time(getattr(small, f"run_{task}"), 10)
            for task in TASKS
        ]
        print(
            f"Ten times the steps, {workload.name}:",
            *(f"{task} {ratio:.1f}" for task, ratio in zip(TASKS, ratios, strict=True)),
        )


def benchmark_interrupt():
    command = [sys.executable, "-c", LONG_RUNNING_SCRIPT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.readline()
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        print(f"Ctrl-C ends the process in {measure_min_time(process.wait, 1):.2f} s")


if __name__ == "__main__":
    benchmark_startup()
    benchmark_interrupt()
    benchmark_scaling()
