"""Time file-to-file decoding in a new process, compared with an equivalent hmmlearn script.

python benchmarks/files.py [--scale 0.1] [--repeats 3] [csv] [fasta]
"""

import argparse
import filecmp
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

N_ROWS, N_BASES = 10_000_000, 100_000_000

PANDAS_SCRIPT = """
import json, sys
import numpy as np, pandas as pd
from hmmlearn import hmm

saved = json.load(open(sys.argv[1]))
model = hmm.GaussianHMM(len(saved["start"]), implementation="scaling")
model.startprob_, model.transmat_ = np.array(saved["start"]), np.array(saved["transitions"])
model.means_ = np.array(saved["emissions"]["means"])[:, None]
model.covars_ = np.array(saved["emissions"]["variances"])[:, None]
table = pd.read_csv(sys.argv[2])
x = table[["y"]].to_numpy()
table["state"] = states = model.predict(x)
table["probability"] = model.predict_proba(x)[np.arange(len(x)), states].round(6)
table.to_csv(sys.argv[3], index=False)
"""

BIOPYTHON_SCRIPT = """
import json, sys
import numpy as np
from Bio import SeqIO
from hmmlearn import hmm

saved = json.load(open(sys.argv[1]))
model = hmm.CategoricalHMM(len(saved["start"]))
model.startprob_, model.transmat_ = np.array(saved["start"]), np.array(saved["transitions"])
model.emissionprob_ = np.array(saved["emissions"]["probabilities"])
codes = bytes.maketrans(b"ACGT", bytes(range(4)))
with open(sys.argv[3], "w") as bed:
    for record in SeqIO.parse(sys.argv[2], "fasta"):
        x = np.frombuffer(bytes(record.seq.upper()).translate(codes), np.uint8)
        states = model.predict(x[:, None])
        starts = np.r_[0, np.flatnonzero(states[1:] != states[:-1]) + 1]
        for a, b in zip(starts.tolist(), [*starts[1:].tolist(), len(x)]):
            bed.write(f"{record.id}\\t{a}\\t{b}\\t{states[a]}\\n")
"""


def write_csv_input(model_file, path, scale):
    import numpy as np
    import pandas as pd

    import kakure as kk

    transitions = np.full((3, 3), 0.01) + 0.97 * np.eye(3)
    model = kk.HMM([1 / 3] * 3, transitions, kk.Gaussian([-2, 0, 3], [1, 0.5, 2]), columns=["y"])
    model.save(model_file)
    y = model.sample(int(N_ROWS * scale))[0].round(6)
    pd.DataFrame({"t": np.arange(len(y)), "y": y}).to_csv(path, index=False)


def write_fasta_input(model_file, path, scale):
    import numpy as np

    import kakure as kk

    # These probabilities avoid tied paths, so both programs must return the same path.
    probabilities = [[0.301, 0.198, 0.207, 0.294], [0.213, 0.289, 0.302, 0.196]]
    start, transitions = [0.5, 0.5], [[0.9995, 0.0005], [0.001, 0.999]]
    kk.HMM(start, transitions, kk.Categorical(probabilities, "ACGT")).save(model_file)
    codes = kk.HMM(start, transitions, kk.Categorical(probabilities)).sample(
        int(N_BASES * scale) // 80 * 80
    )[0]
    lines = np.full((len(codes) // 80, 81), ord("\n"), np.uint8)
    lines[:, :80] = np.frombuffer(b"ACGT", np.uint8)[codes].reshape(-1, 80)
    path.write_bytes(b">chr1\n" + lines.tobytes())


JOBS = {
    "csv": (write_csv_input, "csv", "pandas", PANDAS_SCRIPT),
    "fasta": (write_fasta_input, "bed", "Biopython", BIOPYTHON_SCRIPT),
}


def measure_process(arguments, repeats):
    """Return the minimum wall time (s), CPU time (s) and peak RSS (MB) over `repeats` runs."""
    measurements = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        with subprocess.Popen([sys.executable, *arguments]) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"The process failed: {arguments}")
        seconds = time.perf_counter() - start_time
        measurements.append((seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024))
    return [min(values) for values in zip(*measurements, strict=True)]


def compare_with_script(job, scale, repeats, directory):
    write_input, suffix, library, script = JOBS[job]
    model_path, data_path = directory / "model.json", directory / f"data.{job}"
    kakure_output, peer_output = directory / f"kakure.{suffix}", directory / f"peer.{suffix}"
    # A child process inherits its parent's peak RSS, so another process generates the data.
    writer = multiprocessing.get_context("spawn").Process(
        target=write_input, args=(model_path, data_path, scale)
    )
    writer.start()
    writer.join()
    command = ["-m", "kakure", "decode", model_path, data_path, "-o", kakure_output]
    measure_process(command, 1)  # Warm-up run that fills the kernel cache.
    kakure_usage, peer_usage = (
        measure_process(command, repeats),
        measure_process(["-c", script, model_path, data_path, peer_output], repeats),
    )
    print(f"{job} of {data_path.stat().st_size / 2**20:,.0f} MB to {suffix}")
    for name, (seconds, cpu_seconds, peak_rss_mb) in (
        ("kakure", kakure_usage),
        (f"{library} and hmmlearn", peer_usage),
    ):
        print(f"  {name:24}{seconds:7.2f} s{cpu_seconds:7.2f} s CPU time{peak_rss_mb:8,.0f} MB")
    comparison = (
        "identical" if filecmp.cmp(kakure_output, peer_output, shallow=False) else "DIFFERENT"
    )
    print(
        f"  {peer_usage[0] / kakure_usage[0]:.1f} times as fast, "
        f"in {kakure_usage[2] / peer_usage[2]:.0%} of the memory. "
        f"The outputs are {comparison}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="csv, fasta or both")
    parser.add_argument("--scale", type=float, default=1, help="fraction of the full input size")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for name in options.jobs or JOBS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            compare_with_script(name, options.scale, options.repeats, Path(temporary_directory))
