"""Time the workloads of specialist packages: pitch tracking, chromatin states and neural data.

python benchmarks/specialists.py [pitch] [chromatin] [neural] [--seed N]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from limits import measure_interleaved, measure_min_time

import kakure as kk

N_PITCH_BINS = 601
N_UPDATES = 5


def build_pitch_transitions(width, background):
    """Return pYIN's matrix: a triangular band within and between a voiced and an unvoiced block."""
    distances = abs(np.subtract.outer(*[np.arange(N_PITCH_BINS)] * 2))
    band = np.maximum(width // 2 + 1 - distances, 0)
    matrix = np.kron([[0.99, 0.01], [0.01, 0.99]], band / band.sum(axis=1, keepdims=True))
    matrix += background
    return matrix / matrix.sum(axis=1, keepdims=True)


def sample_pitch_probabilities(n_frames, rng):
    """Return (frames, states) probabilities with a few voiced candidates near a random walk."""
    pitch = (300 + 200 * np.sin(rng.normal(0, 0.02, n_frames).cumsum())).astype(int)
    is_voiced = np.sin(rng.normal(0, 0.15, n_frames).cumsum()) > -0.5
    probabilities, frames = np.zeros((n_frames, 2 * N_PITCH_BINS)), np.arange(n_frames)
    for _ in range(3):
        candidates = rng.integers(N_PITCH_BINS, size=n_frames)
        probabilities[frames, candidates] = rng.uniform(0, 0.03, n_frames)
    probabilities[frames, pitch] = is_voiced * rng.uniform(0.5, 0.9, n_frames)
    unvoiced = 1 - probabilities.sum(axis=1, keepdims=True)
    probabilities[:, N_PITCH_BINS:] = unvoiced / N_PITCH_BINS
    return probabilities + np.finfo(float).tiny


def benchmark_pitch(rng):
    import librosa

    for n_frames, width, background in (1300, 101, 1e-300), (8000, 101, 1e-12), (8000, 41, 1e-300):
        transitions = build_pitch_transitions(width, background)
        probabilities, n = sample_pitch_probabilities(n_frames, rng), len(transitions)

        def decode(transitions=transitions, probabilities=probabilities, n=n):
            model = kk.HMM(np.full(n, 1 / n), transitions, kk.LogLikelihoods(n))
            return model.viterbi(np.log(probabilities)).states

        def decode_with_librosa(threshold, transitions=transitions, probabilities=probabilities):
            return librosa.sequence.viterbi(
                probabilities.T, transitions, transition_min_prob=threshold
            )

        # pYIN's default threshold of 1e-4 also drops some transitions of the band.
        calls = decode, lambda: decode_with_librosa(1e-9), lambda: decode_with_librosa(1e-4)
        seconds, band_seconds, default_seconds = measure_interleaved(calls, 3)
        print(
            f"Pitch, {n_frames:,} frames, width {width}, background {background:g}: "
            f"{seconds * 1e3:.0f} ms with building the model, {band_seconds / seconds:.1f} times "
            f"librosa's speed on the band and {default_seconds / seconds:.1f} at a threshold of "
            f"1e-4; {np.mean(decode() == decode_with_librosa(1e-9)):.2%} of the states agree"
        )


def build_sticky_chain(n_states, stickiness, concentration, rng):
    jumps = rng.dirichlet(np.full(n_states, concentration), n_states)
    return np.full(n_states, 1 / n_states), stickiness * np.eye(n_states) + (1 - stickiness) * jumps


def benchmark_chromatin(rng, n_bins=2_000_000):
    for n_marks, n_states in (10, 15), (12, 25), (12, 50), (40, 50):
        is_marked = rng.random((n_states, n_marks)) < 0.2
        marks = np.where(is_marked, rng.uniform(0.4, 0.99, is_marked.shape), 0.005)
        truth = kk.HMM(*build_sticky_chain(n_states, 0.9, 0.1, rng), kk.Bernoulli(marks))
        x = truth.sample(n_bins, rng)[0].astype(np.uint8)
        # Many updates on a part of the data drive the unused probabilities toward 0.
        fitted = kk.baum_welch(truth, x[:50_000], max_iter=150, tol=None).model
        fitted = kk.HMM(truth.start, fitted.transitions + 1e-300, fitted.emissions)
        symbols = kk.Categorical(rng.dirichlet(np.ones(256), n_states))
        categorical = kk.HMM(*build_sticky_chain(n_states, 0, 1, rng), symbols)
        seconds, categorical_seconds = measure_interleaved(
            [
                lambda job=job: kk.baum_welch(*job, max_iter=N_UPDATES, tol=None)
                for job in [(fitted, x), (categorical, categorical.sample(n_bins, rng)[0])]
            ],
            2,
        )
        print(
            f"Chromatin, {n_marks} marks, {n_states} states: {seconds / N_UPDATES * 1e3:.0f} ms an "
            f"update, {seconds / categorical_seconds:.2f} times the categorical model's"
        )


def benchmark_neural(rng, n_steps=20_000):
    rates = rng.gamma(1.0, 1.0, (20, 100)) + 0.05
    x = kk.HMM(*build_sticky_chain(20, 0.95, 1, rng), kk.Poisson(rates)).sample(n_steps, rng)[0]
    fits = []
    with tempfile.TemporaryDirectory() as directory:
        calls = {
            "fit": lambda: fits.append(kk.fit(x, 20, family="poisson")),
            "intervals": lambda: fits[0].intervals(),
            "report": lambda: fits[0].report(x, Path(directory, "report.html")),
        }
        times = [f"{name} {measure_min_time(call, 1):.1f} s" for name, call in calls.items()]
    print(f"Neural, 100 Poisson features, 20 states, {n_steps:,} steps:", ", ".join(times))


if __name__ == "__main__":
    benchmarks = {
        "pitch": benchmark_pitch,
        "chromatin": benchmark_chromatin,
        "neural": benchmark_neural,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", choices=benchmarks)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.names or benchmarks:
        benchmarks[name](np.random.default_rng(options.seed))
