"""Measure how often the default fit finds the best known optimum, and its run time.

python benchmarks/fits.py references ../shared/data   # real data, 20 seeds
python benchmarks/fits.py random                      # 200 random models
python benchmarks/fits.py speed                       # against 20 fits by hmmlearn
python benchmarks/fits.py regression                  # against statsmodels
"""

import argparse
import logging
import time
import warnings
from pathlib import Path

import numpy as np

import kakure as kk

EMISSION_KINDS = ["gaussian", "variances", "poisson", "categorical", "diagonal", "full"]


def build_random_problem(seed, n_states=None, n_steps=None, kind=None):
    """Return (true model, observations, `kk.fit` options). Half of the models are sticky."""
    rng = np.random.default_rng(seed)
    kind, n = (
        kind or EMISSION_KINDS[seed % len(EMISSION_KINDS)],
        n_states or int(rng.integers(2, 11)),
    )
    stickiness = rng.choice([0.8, 0.95, 0.99]) if rng.random() < 0.5 or kind == "variances" else 0
    transitions = stickiness * np.eye(n) + (1 - stickiness) * rng.dirichlet(
        np.full(n, rng.choice([0.5, 2])), n
    )
    options = {"family": kind if kind in ("poisson", "categorical") else "gaussian"}
    if kind == "gaussian":
        emissions = kk.Gaussian(rng.normal(0, n, n), rng.uniform(0.3, 2, n))
    elif kind == "variances":
        emissions = kk.Gaussian(np.zeros(n), rng.uniform(2, 5, n).cumprod())
    elif kind == "poisson":
        emissions = kk.Poisson(rng.uniform(0.5, 1.5 * n + 1, n) ** 2)
    elif kind == "categorical":
        emissions = kk.Categorical(rng.dirichlet(np.full(n + rng.integers(2, 12), 0.5), n))
    else:
        means = rng.normal(0, 2, (n, rng.integers(2, 5)))
        emissions = kk.Gaussian(means, rng.uniform(0.3, 2, means.shape))
        if kind == "full":
            factors = rng.normal(0, 0.6, (*means.shape, means.shape[1]))
            emissions = kk.Gaussian(
                means, covariances=factors @ factors.mT + 0.2 * np.eye(len(factors[0]))
            )
            options["covariance"] = "full"
    true_model = kk.HMM(np.full(n, 1 / n), transitions, emissions)
    return (
        true_model,
        true_model.sample(n_steps or int(n * rng.uniform(200, 1000)), rng)[0],
        options,
    )


def time_call(function, *arguments, **options):
    start_time = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start_time


def benchmark_random_models(first_seed, n_models):
    n_matches, seconds = 0, 0
    for seed in range(first_seed, first_seed + n_models):
        true_model, x, options = build_random_problem(seed)
        fit, elapsed = time_call(kk.fit, x, true_model.n_states, **options)
        reference_fit = kk.baum_welch(true_model, x)
        difference = fit.log_likelihood - reference_fit.log_likelihood
        n_matches, seconds = n_matches + (difference >= -0.5), seconds + elapsed
        if difference < -0.5:
            suffix = ", but the reference has collapsed" if reference_fit.collapsed_states else ""
            kind = EMISSION_KINDS[seed % len(EMISSION_KINDS)]
            shape = f"{kind}, {true_model.n_states} states, {len(x)} steps"
            print(
                f"seed {seed} ({shape}): {difference:.2f} after {fit.n_starts} starts{suffix}",
                flush=True,
            )
    print(
        f"{n_matches} of {n_models} fits match Baum-Welch started from the true model, "
        f"in {seconds:.1f} s"
    )


def benchmark_reference_data(data_directory):
    def read_column(file, name):
        return np.genfromtxt(data_directory / file, delimiter=",", names=True)[name]

    earthquake_counts, waiting_times = (
        read_column("earthquakes.csv", "count"),
        read_column("geyser.csv", "waiting"),
    )
    phage = "".join((data_directory / "lambda_NC_001416.fa").read_text().splitlines()[1:])
    poisson, stationary = {"family": "poisson"}, {"start": "stationary"}
    cases = [
        ("earthquakes", earthquake_counts, poisson, {2: -341.8787, 3: -328.5275, 4: -326.4106}),
        (
            "stationary",
            earthquake_counts,
            poisson | stationary,
            {2: -342.3183, 3: -329.4603, 4: -327.8316},
        ),
        (
            "geyser",
            waiting_times,
            {"family": "gaussian"},
            {2: -1092.3995, 3: -1050.3263, 4: -1037.763},
        ),
        ("lambda", phage, {}, {2: -66678.0713}),
        (
            "federal funds",
            read_column("fedfunds.csv", "fedfunds"),
            stationary | {"covariance": "tied"},
            {2: -508.63592},
        ),
    ]
    for name, x, options, best_log_likelihoods in cases:
        for n, reference in best_log_likelihoods.items():
            fits, seconds = zip(
                *(time_call(kk.fit, x, n, seed=s, **options) for s in range(20)), strict=True
            )
            differences = np.array([fit.log_likelihood - reference for fit in fits])
            is_nondegenerate = np.array([not fit.collapsed_states for fit in fits])
            print(
                f"{name}, {n} states: {np.sum(is_nondegenerate & (differences > -0.1))} of 20 "
                "seeds, "
                f"{differences.min():+.4f} to {differences.max():+.4f}, "
                f"{1e3 * np.median(seconds):.0f} ms"
            )


def run_hmmlearn_restarts(x, n_states, family, covariance="diag"):
    """Return the best log-likelihood of 20 hmmlearn restarts, at its default tolerance."""
    from hmmlearn import hmm

    estimator_classes = {
        "gaussian": hmm.GaussianHMM,
        "poisson": hmm.PoissonHMM,
        "categorical": hmm.CategoricalHMM,
    }
    options = {"covariance_type": covariance} if family == "gaussian" else {}
    x, best_log_likelihood = x.reshape(len(x), -1), -np.inf
    for seed in range(20):
        model = estimator_classes[family](
            n_states, n_iter=1000, implementation="scaling", random_state=seed, **options
        )
        try:
            best_log_likelihood = max(best_log_likelihood, model.fit(x).score(x))
        except ValueError:
            continue
    return best_log_likelihood


def benchmark_speed(step_counts, state_counts):
    logging.getLogger("hmmlearn").setLevel(logging.CRITICAL)
    for n_steps in step_counts:
        for i, n in enumerate(state_counts):
            for kind in "gaussian", "poisson", "categorical", "full":
                _, x, options = build_random_problem(1000 + i, n, n_steps, kind)
                fit, kakure_seconds = min(
                    (time_call(kk.fit, x, n, **options) for _ in range(2)), key=lambda r: r[1]
                )
                best_log_likelihood, peer_seconds = time_call(
                    run_hmmlearn_restarts, x, n, **options
                )
                print(
                    f"{n_steps:>7,} steps, {n} states, {kind:11} {1e3 * kakure_seconds:6.0f} ms, "
                    f"{peer_seconds / kakure_seconds:5.1f}x, "
                    f"likelihood {fit.log_likelihood - best_log_likelihood:+.2f}",
                    flush=True,
                )


def benchmark_regression():
    """Compare a switching regression on 100,000 steps with the same model in statsmodels."""
    from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

    z = np.random.default_rng(0).normal(size=100_000)
    emissions = kk.Linear(kk.Gaussian([0, 1], [1, 2]), [[1.0], [-0.5]])
    x, _ = kk.HMM([1, 0], [[0.95, 0.05], [0.1, 0.9]], emissions).sample(len(z), covariates=z)
    runs = [time_call(kk.fit, x, 2, covariates=z, start="stationary") for _ in range(2)]
    fit, kakure_seconds = runs[-1]
    peer, peer_seconds = time_call(MarkovRegression(x, 2, exog=z, switching_variance=True).fit)
    print(
        f"{kakure_seconds:.2f} s, {peer_seconds / kakure_seconds:.0f}x, "
        f"likelihood {fit.log_likelihood - peer.llf:+.5f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("benchmark", choices=["references", "random", "speed", "regression"])
    parser.add_argument(
        "data_directory", nargs="?", type=Path, help="directory of the real data sets"
    )
    parser.add_argument("--seed", type=int, default=0, help="the first random model's seed")
    parser.add_argument("--count", type=int, default=200, help="number of random models")
    parser.add_argument("--steps", type=int, nargs="*", default=[100, 1000, 10_000, 100_000])
    parser.add_argument("--states", type=int, nargs="*", default=[2, 3, 6])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.benchmark == "references":
        benchmark_reference_data(arguments.data_directory)
    elif arguments.benchmark == "random":
        benchmark_random_models(arguments.seed, arguments.count)
    elif arguments.benchmark == "regression":
        benchmark_regression()
    else:
        benchmark_speed(arguments.steps, arguments.states)
