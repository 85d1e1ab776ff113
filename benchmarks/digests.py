"""Record the results of seeded calls, to check that a refactoring changes none.

python benchmarks/digests.py before.npz                # At the old commit.
python benchmarks/digests.py after.npz before.npz      # Lists the results that differ.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import kakure as kk

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from combinations import (
    EMISSION_KINDS,
    Batch,
    Combination,
    SampledSequence,
    build_combination_model,
    to_dense,
)
from studies import sample_study


def compute_inference_results(model, x, options):
    yield "log_likelihoods", model.log_likelihoods(x, **options)
    yield "filter", model.filter(x, **options)
    yield "posteriors", model.posteriors(x, **options)
    yield "expected_transitions", to_dense(model.expected_transitions(x, **options))
    yield "viterbi", model.viterbi(x, **options).states
    yield "sample_paths", model.sample_paths(x, 2, **options)


def serialize_model(model):
    with tempfile.TemporaryDirectory() as directory:
        model.save(path := Path(directory, "model.json"))
        return np.frombuffer(path.read_bytes(), np.uint8)


def compute_combination_results(seed):
    combination, rng = Combination.from_seed(seed), np.random.default_rng([seed, 1])
    model = build_combination_model(combination, rng)
    lengths = rng.integers(2, 6, 1 if combination.input_format == "one" else 3)
    sequences = [
        SampledSequence.from_model(combination, model, n_steps, rng) for n_steps in lengths
    ]
    batch = Batch.from_sequences(sequences, combination, model.states, rng)
    yield from compute_inference_results(model, batch.x, batch.options)
    yield "history", kk.baum_welch(model, batch.x, max_iter=3, tol=None, **batch.options).history


def compute_study_results(seed):
    study = sample_study(seed)
    fit = study.fit(study.frame)
    yield "history", fit.history
    yield "bic", fit.bic
    yield "model_file", serialize_model(fit.model)
    yield from compute_inference_results(fit.model, study.frame, study.input_options)
    if seed % 4 == 0:
        yield "standard_errors", [row["error"] for row in fit.intervals().records()]


def compute_large_results(seed):
    n_states = [2, 3, 8, 20][seed]
    transitions = 0.95 * np.eye(n_states) + 0.05 / n_states
    emissions = kk.Gaussian(np.arange(n_states), np.ones(n_states))
    model = kk.HMM(np.full(n_states, 1 / n_states), transitions, emissions)
    x = model.sample(200_000, seed)[0]
    for name, result in compute_inference_results(model, x, {}):
        yield name, np.ravel(result)[::997]
    yield "history", kk.baum_welch(model, x, max_iter=3, tol=None).history


def record_results():
    results = {}
    groups = {
        "combination": (compute_combination_results, 4 * len(EMISSION_KINDS)),
        "study": (compute_study_results, 60),
        "large": (compute_large_results, 4),
    }
    for group, (compute_results, n_seeds) in groups.items():
        for seed in range(n_seeds):
            try:
                for name, result in compute_results(seed):
                    results[f"{group} {seed} {name}"] = np.asarray(result, float)
            except kk.InputError:  # An impossible sequence, or features that do not combine.
                results[f"{group} {seed} rejected"] = np.empty(0)
    return results


def print_differences(actual, expected):
    n_equal = 0
    for key in sorted({*actual, *expected}):
        if key not in actual or key not in expected:
            print(f"{key}: only {'after' if key in actual else 'before'}")
        elif actual[key].shape != expected[key].shape:
            print(f"{key}: shape {expected[key].shape} became {actual[key].shape}")
        elif not np.array_equal(actual[key], expected[key], equal_nan=True):
            print(f"{key}: differs by {np.nanmax(abs(actual[key] - expected[key])):.3g}")
        else:
            n_equal += 1
    print(f"{n_equal} of {len(expected)} results are equal in every bit.")


if __name__ == "__main__":
    results = record_results()
    np.savez(sys.argv[1], **results)
    if sys.argv[2:]:
        print_differences(results, dict(np.load(sys.argv[2])))
