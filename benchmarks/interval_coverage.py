"""Measure the coverage of 95% intervals on data sets simulated from known models.

Each data set is fitted without initial values. A parameter with no interval counts as not covered.
"""

import argparse
from collections import defaultdict

import numpy as np

import kakure as kk

N_STEPS = 1000
TRANSITIONS = np.array([[0.9, 0.1], [0.2, 0.8]])


def build_stationary_case(
    emissions, family, transitions=TRANSITIONS, missing_fraction=0.0, **options
):
    start = np.linalg.matrix_power(transitions, 1000)[0]
    model = kk.HMM(start, transitions, emissions)

    def simulate_and_fit(rng):
        x = model.sample(N_STEPS, rng)[0].astype(float)
        x[rng.random(x.shape) < missing_fraction] = np.nan
        return kk.fit(x, len(transitions), family, rng, start="stationary", **options)

    return simulate_and_fit, {"start": start, "transitions": transitions} | emissions.parameters


def build_autoregression_case():
    emissions = kk.Linear(kk.Gaussian([0, 3], [1, 1], tied=True), [[0.5], [0.3]], lags=1)
    simulate_and_fit, true_parameters = build_stationary_case(
        emissions, "gaussian", covariance="tied", lags=1
    )
    del true_parameters["means"]  # They depend on the origin, which differs between fits.
    return simulate_and_fit, true_parameters | {"intercepts": emissions.intercepts}


def build_logit_case():
    transitions = kk.Logit(TRANSITIONS, [[[0], [0.8]], [[-0.5], [0]]])
    model = kk.HMM([0.5, 0.5], transitions, kk.Poisson([2, 8]))

    def simulate_and_fit(rng):
        z = rng.normal(size=N_STEPS)
        x = model.sample(N_STEPS, rng, transition_covariates=z)[0]
        return kk.fit(x, 2, "poisson", rng, transition_covariates=z)

    true_parameters = {
        "transition_intercepts": transitions.intercepts,
        "transition_slopes": transitions.slopes,
    }
    return simulate_and_fit, true_parameters | model.emissions.parameters


FULL_COVARIANCES = [[[1, 0.6], [0.6, 1]], [[2, -0.5], [-0.5, 1]]]
MOVEMENT_EMISSIONS = [
    kk.ZeroInflated([0.1, 0.05], kk.Gamma([0.5, 4], [1, 3])),
    kk.VonMises([2, 0], [1, 3]),
]
SYMBOL_PROBABILITIES = [[0.7, 0.15, 0.1, 0.05], [0.05, 0.1, 0.15, 0.7]]
CASES = {
    "Gaussian": build_stationary_case(kk.Gaussian([0, 3], [1, 2]), "gaussian"),
    "Full covariances, 10% missing": build_stationary_case(
        kk.Gaussian([[0, 0], [2, 2]], covariances=FULL_COVARIANCES),
        "gaussian",
        missing_fraction=0.1,
        covariance="full",
    ),
    "Poisson, 3 states": build_stationary_case(
        kk.Poisson([2, 9, 20]), "poisson", 0.76 * np.eye(3) + 0.08
    ),
    "Categorical": build_stationary_case(kk.Categorical(SYMBOL_PROBABILITIES), "categorical"),
    "Zero-inflated gamma and von Mises": build_stationary_case(
        kk.Independent(MOVEMENT_EMISSIONS), {0: "zero-inflated-gamma", 1: "vonmises"}
    ),
    "Autoregression": build_autoregression_case(),
    "Poisson under a logit": build_logit_case(),
}


def measure_coverage(title, n_sets, n_refits):
    (simulate_and_fit, true_parameters), rng, coverage_masks = (
        CASES[title],
        np.random.default_rng(0),
        defaultdict(list),
    )
    for _ in range(n_sets):
        intervals = (
            simulate_and_fit(rng).bootstrap(n_refits, seed=rng)
            if n_refits
            else simulate_and_fit(rng).intervals()
        )
        for name, true_value in true_parameters.items():
            estimate = intervals[name]
            is_covered = (estimate.low <= true_value) & (true_value <= estimate.high)
            coverage_masks[name].append(is_covered[estimate.status != "fixed"])
    coverages = np.concatenate([np.mean(masks, axis=0) for masks in coverage_masks.values()])
    print(
        f"| {title} | {coverages.mean():.1%} | {coverages.min():.1%} | {coverages.max():.1%} |",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--sets", type=int, default=1000, help="data sets for each model")
    parser.add_argument("--bootstrap", type=int, default=0, help="refits for each data set")
    arguments = parser.parse_args()
    print("| Model | Mean coverage | Minimum | Maximum |\n|---|---|---|---|")
    for case in arguments.cases:
        measure_coverage(case, arguments.sets, arguments.bootstrap)
