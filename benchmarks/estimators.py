"""Compare the estimators with the native API on large inputs, and with hmmlearn on small ones.

python benchmarks/estimators.py
python benchmarks/estimators.py --only GMM --cpu-time    # on a loaded machine
"""

import argparse
import copy
import logging
import time

import numpy as np
from engines import N_UPDATES
from families import create_uniform_sampler, time_call
from hmmlearn import hmm as peers

import kakure as kk
from kakure import estimators

N_STATES, N_FEATURES, N_COMPONENTS = 4, 3, 2
LARGE_N_STEPS, SEARCH_N_STEPS, SMALL_N_STEPS = 500_000, 30_000, 20
N_ROUNDS = 5  # The two calls alternate, so that a load spike does not bias one of them.

# Estimator class: (constructor arguments, equivalent `kk.fit` options).
CASES = {
    "CategoricalHMM": ({}, {"family": "categorical"}),
    "GaussianHMM diag": ({"covariance_type": "diag"}, {"family": "gaussian"}),
    "GaussianHMM full": ({"covariance_type": "full"}, {"family": "gaussian", "covariance": "full"}),
    "GMMHMM": ({"n_mix": N_COMPONENTS}, {"family": "gaussian-mixture", "components": N_COMPONENTS}),
    "MultinomialHMM": ({"n_trials": 20}, {"family": "multinomial"}),
    "PoissonHMM": ({}, {"family": "poisson"}),
}


def build_emission_attributes(case):
    leading_shape = (N_STATES, N_COMPONENTS) if case == "GMMHMM" else (N_STATES,)
    sample_uniform = create_uniform_sampler(*leading_shape, N_FEATURES)
    if case == "PoissonHMM":
        return {"lambdas_": sample_uniform(1, 30)}
    if case in ("CategoricalHMM", "MultinomialHMM"):
        return {"emissionprob_": (p := sample_uniform(0, 1)) / p.sum(1, keepdims=True)}
    covariances = (
        sample_uniform(0.5, 1.5)[..., None] * np.eye(N_FEATURES) + 0.3
        if "full" in case
        else sample_uniform(0.5, 1.5)
    )
    weights = {"weights_": np.full(leading_shape, 1 / N_COMPONENTS)} if case == "GMMHMM" else {}
    return {"means_": sample_uniform(-5, 5), "covars_": covariances} | weights


def create_estimator(module, case, **settings):
    return getattr(module, case.split()[0])(N_STATES, **CASES[case][0], **settings)


def create_initialized_estimator(module, case, implementation="scaling"):
    model = create_estimator(module, case, init_params="", n_iter=N_UPDATES, tol=-np.inf)
    model.implementation = implementation
    model.startprob_ = np.full(N_STATES, 1 / N_STATES)
    model.transmat_ = 0.9 * np.eye(N_STATES) + 0.1 / N_STATES
    for name, value in build_emission_attributes(case).items():
        setattr(model, name, value)
    return model


def measure_time_ratio(first_call, second_call, clock):
    times = [
        [time_call(call, clock, 0.02)[1] for call in (first_call, second_call)]
        for _ in range(N_ROUNDS)
    ]
    return np.divide(*np.min(times, axis=0))


def build_method_calls(model, x):
    return {
        "score": lambda: model.score(x),
        "predict": lambda: model.predict(x),
        "predict_proba": lambda: model.predict_proba(x),
        "score_samples": lambda: model.score_samples(x),
        "sample": lambda: model.sample(len(x)),
        "fit": lambda: copy.deepcopy(model).fit(x),
    }


def compare_with_native(case, clock):
    """Return each estimator method's time divided by the native API's time."""
    estimator = create_initialized_estimator(estimators, case)
    model, x = estimator._get_sampling_model(), estimator.sample(LARGE_N_STEPS, 0)[0]
    native_calls = {
        "score": lambda: model.log_likelihood(x),
        "predict": lambda: model.viterbi(x),
        "predict_proba": lambda: model.posteriors(x),
        "score_samples": lambda: model.posteriors(x),
        "sample": lambda: model.sample(LARGE_N_STEPS),
        "fit": lambda: kk.baum_welch(model, x, max_iter=N_UPDATES, tol=None),
    }
    ratios = {
        name: measure_time_ratio(call, native_calls[name], clock)
        for name, call in build_method_calls(estimator, x).items()
    }
    search_data, options = x[:SEARCH_N_STEPS], CASES[case][1]
    search_calls = (
        lambda: create_estimator(estimators, case).fit(search_data),
        lambda: kk.fit(search_data, N_STATES, **options),
    )
    return ratios | {"search": measure_time_ratio(*search_calls, clock)}


def compare_with_hmmlearn(case, clock):
    """Return hmmlearn's time divided by the estimator's time, for each method.

    hmmlearn uses its faster "scaling" implementation, except in "fit, log", which uses its default.
    """
    estimator = create_initialized_estimator(estimators, case)
    x = estimator.sample(SMALL_N_STEPS, 0)[0]
    kakure_calls, hmmlearn_calls = (
        build_method_calls(estimator, x),
        build_method_calls(create_initialized_estimator(peers, case), x),
    )
    # A fit to `SMALL_N_STEPS` steps gives hmmlearn a singular covariance.
    training_data = estimator.sample(25 * SMALL_N_STEPS, 0)[0]
    for name, implementation in ("fit", "scaling"), ("fit, log", "log"):
        kakure_calls[name] = build_method_calls(estimator, training_data)["fit"]
        hmmlearn_calls[name] = build_method_calls(
            create_initialized_estimator(peers, case, implementation), training_data
        )["fit"]
    return {
        name: measure_time_ratio(hmmlearn_calls[name], call, clock)
        for name, call in kakure_calls.items()
    }


def print_table(title, measure_ratios, name_filter, clock):
    print(title)
    for i, case in enumerate(case for case in CASES if name_filter in case):
        ratios = measure_ratios(case, clock)
        if i == 0:
            print(f"  {'':18}" + "".join(f"{name:>15}" for name in ratios))
        print(f"  {case:18}" + "".join(f"{r:14.2f}x" for r in ratios.values()), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="run only classes whose name contains this")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time on one thread")
    options = parser.parse_args()
    if options.cpu_time:
        kk.set_threads(1)
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    table_arguments = options.only, time.thread_time if options.cpu_time else time.perf_counter
    print_table(
        f"Speedup over hmmlearn: {SMALL_N_STEPS} steps, or {25 * SMALL_N_STEPS} to fit",
        compare_with_hmmlearn,
        *table_arguments,
    )
    print_table(
        f"Time / native time: {LARGE_N_STEPS:,} steps, or {SEARCH_N_STEPS:,} to search",
        compare_with_native,
        *table_arguments,
    )


if __name__ == "__main__":
    main()
