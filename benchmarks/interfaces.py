"""Time every public method and command through each interface, at three sizes.

python benchmarks/interfaces.py [--steps 400 300000 3000000] [--only WORD]
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
from limits import measure_min_time

import kakure as kk
from kakure import estimators

INFERENCE_METHODS = (
    "log_likelihood log_likelihoods predictive_log_likelihoods filter posteriors viterbi "
    "posterior_decode expected_transitions"
)


def build_models():
    rng = np.random.default_rng(11)

    def sample_chain_parameters(n):
        return np.full(n, 1 / n), 0.85 * np.eye(n) + 0.15 * rng.dirichlet(np.ones(n), n)

    gaussian = kk.Gaussian(rng.normal(0, 2, (5, 2)), rng.uniform(0.5, 1.5, (5, 2)))
    categorical = kk.Categorical(rng.dirichlet(np.full(300, 0.2), 6), [f"w{i}" for i in range(300)])
    return kk.HMM(*sample_chain_parameters(5), gaussian), kk.HMM(
        *sample_chain_parameters(6), categorical
    )


def build_input_formats(x, length):
    """Return the keyword arguments that pass the same sequences in each input format."""
    n, is_text = len(x), x.ndim == 1
    columns = {"word": x.tolist()} if is_text else {"a": x[:, 0], "b": x[:, 1]}
    sequence_ids = np.array([f"s{i}" for i in range(n // length)], object).repeat(length)
    table, sequences = columns | {"id": sequence_ids.tolist()}, np.split(x, n // length)
    # Long-format tables are often sorted by time, which interleaves the sequences.
    by_time = pd.DataFrame(table | {"t": np.arange(n) % length}).sort_values("t", kind="stable")
    return {
        "array": {"x": x, "lengths": np.full(n // length, length)},
        "list": {"x": [sequence.tolist() for sequence in sequences] if is_text else sequences},
        "pandas": {"x": pd.DataFrame(table), "by": "id"},
        "pandas by time": {"x": by_time, "by": "id", "time": "t"},
        "polars": {"x": pl.DataFrame(table), "by": "id"},
    }


def generate_format_calls(model, x, states):
    for input_format, arguments in build_input_formats(x, 50).items():
        yield f"viterbi, {input_format}", partial(model.viterbi, **arguments)
        yield f"posteriors, {input_format}", partial(model.posteriors, **arguments)
        yield (
            f"baum_welch, {input_format}",
            partial(kk.baum_welch, model, **arguments, max_iter=5, tol=None),
        )
        if "by" in arguments:
            yield f"annotate, {input_format}", partial(model.annotate, **arguments)
        if "time" not in arguments:
            yield f"fit from labels, {input_format}", partial(kk.fit, **arguments, labels=states)
            yield (
                f"evaluate, {input_format}",
                partial(kk.evaluate, model, **arguments, labels=states),
            )


def generate_single_sequence_calls(model, x):
    n, path = model.n_states, model.viterbi(x)
    for name in INFERENCE_METHODS.split():
        yield name, partial(getattr(model, name), x)
    yield "posterior_decode, legal", partial(model.posterior_decode, x, legal=True)
    yield "best_paths, 5", partial(model.best_paths, x, 5)
    yield "sample_paths, 5", partial(model.sample_paths, x, 5)
    yield "sample", partial(model.sample, len(x))
    yield "forecast, 10", lambda: model.forecast(x, 10).states
    yield "stream", lambda: model.stream().update(x)
    yield "labels of a path", lambda: type(path).labels.func(path)
    yield "segments of a path", lambda: type(path).segments.func(path)
    yield "residuals", partial(kk.residuals, model, x)
    yield "fit", partial(kk.fit, x, n)
    yield "select, 1 to 3", partial(kk.select, x, range(1, 4))


def generate_diagnostic_calls(model, x, directory):
    fit = kk.baum_welch(model, x)
    if x.ndim > 1:  # The categorical model has too many parameters for intervals.
        yield "intervals", fit.intervals
        yield "bootstrap, 40", partial(fit.bootstrap, 40)
    yield "report", partial(kk.report, fit, x, path=directory / "report.html")
    for name in "series", "distributions", "residuals", "autocorrelation":
        yield f"plot.{name}", lambda name=name: (getattr(kk.plot, name)(fit, x), plt.close())


def generate_estimator_calls(model, x):
    def fit_estimator():
        return estimators.GaussianHMM(model.n_states, random_state=0).fit(x)

    yield "estimator.fit", fit_estimator
    estimator = fit_estimator()
    for name in "score", "score_samples", "predict", "predict_proba", "bic":
        yield f"estimator.{name}", partial(getattr(estimator, name), x)
    yield "estimator.sample", partial(estimator.sample, len(x))


def generate_cli_calls(model, x, states, directory):
    table = build_input_formats(x, 50)["polars"]["x"].with_columns(truth=states)
    table.write_csv(directory / "x.csv")
    table.write_parquet(directory / "x.parquet")
    model.save(directory / "m.json")
    data_options = "--by id " + " ".join(f"--column {name}" for name in table.columns[:-2])
    for title, line in {
        "fit": f"fit x.csv --states {model.n_states} {data_options}",
        "fit --labels": f"fit x.csv --labels truth {data_options}",
        "score": f"score m.json x.csv {data_options}",
        "decode": f"decode m.json x.csv {data_options} -o y.csv",
        "decode, Parquet": f"decode m.json x.parquet {data_options} -o y.parquet",
        "decode --method filter": f"decode m.json x.csv {data_options} --method filter -o y.csv",
        "decode --segments": f"decode m.json x.csv {data_options} --segments -o y.csv",
        "evaluate": f"evaluate m.json x.csv --labels truth {data_options}",
        "sample": f"sample m.json --steps {len(x)} -o y.csv",
        "report": f"report m.json x.csv {data_options} -o y.html",
    }.items():
        command = [sys.executable, "-m", "kakure", *line.split()]
        options = {"cwd": directory, "check": True, "capture_output": True}
        yield f"kakure {title}", partial(subprocess.run, command, **options)


def generate_calls(model, n_steps, directory):
    x, states = model.sample(n_steps, seed=5)
    yield from generate_single_sequence_calls(model, x)
    yield from generate_format_calls(model, x, states)
    yield from generate_diagnostic_calls(model, x, directory)
    if x.ndim > 1:
        yield from generate_estimator_calls(model, x)
    yield from generate_cli_calls(model, x, states, directory)


def time_call(call):
    warmup_seconds = measure_min_time(call, 1)  # Warm-up call, which may compile kernels.
    return measure_min_time(call, int(np.clip(0.3 / warmup_seconds, 1, 20)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, nargs="+", default=[400, 300_000, 3_000_000])
    parser.add_argument("--only", default="", help="run only calls whose name contains this")
    options = parser.parse_args()
    for model in build_models():
        print(f"{model!r:44}", *(f"{f'ms, {n:,}':>14}" for n in options.steps))
        with tempfile.TemporaryDirectory() as temporary_directory:
            calls_by_size = [
                generate_calls(model, n, Path(tempfile.mkdtemp(dir=temporary_directory)))
                for n in options.steps
            ]
            for row in zip(*calls_by_size, strict=True):
                if options.only in (name := row[0][0]):
                    times = (f"{time_call(call) * 1e3:14.3f}" for _, call in row)
                    print(f"  {name:42}", *times, flush=True)


if __name__ == "__main__":
    main()
