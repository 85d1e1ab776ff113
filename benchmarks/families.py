"""Compare each family's run time with the diagonal Gaussian's, and three families with hmmlearn.

python benchmarks/families.py
python benchmarks/families.py --only gamma --cpu-time    # on a loaded machine
"""

import argparse
import logging
import time

import numpy as np
from engines import N_UPDATES

import kakure as kk

SHAPES = [
    (3, 1, 400_000),
    (4, 4, 200_000),
    (8, 8, 100_000),
    (16, 16, 50_000),
]  # (n_states, n_features, n_steps)
MISSING_FRACTION = 0.1

# Factories. `uniform(low, high)` returns random numbers of shape (n_states, n_features).
FAMILIES = {
    "gaussian": lambda uniform: kk.Gaussian(uniform(-3, 3), uniform(0.5, 1.5)),
    "poisson": lambda uniform: kk.Poisson(uniform(1, 30)),
    "bernoulli": lambda uniform: kk.Bernoulli(uniform(0.05, 0.95)),
    "binomial": lambda uniform: kk.Binomial(uniform(0.05, 0.95), 20),
    "multinomial": lambda uniform: kk.Multinomial(
        (p := uniform(0, 1)) / p.sum(1, keepdims=True), 20
    ),
    "negative-binomial": lambda uniform: kk.NegativeBinomial(uniform(1, 30), uniform(2, 10)),
    "exponential": lambda uniform: kk.Exponential(uniform(0.1, 10)),
    "gamma": lambda uniform: kk.Gamma(uniform(1, 10), uniform(1, 10)),
    "lognormal": lambda uniform: kk.LogNormal(uniform(-3, 3), uniform(0.5, 1.5)),
    "student-t": lambda uniform: kk.StudentT(uniform(-3, 3), uniform(0.5, 1.5), uniform(3, 10)),
    "beta": lambda uniform: kk.Beta(uniform(1, 10), uniform(1, 10)),
    "vonmises": lambda uniform: kk.VonMises(uniform(-3, 3), uniform(1, 10)),
}


def create_uniform_sampler(*shape):
    rng = np.random.default_rng(0)
    return lambda low, high: rng.uniform(low, high, shape)


def build_problem(emissions, n_steps, missing_fraction=0.0):
    n = emissions.n_states
    model = kk.HMM(np.full(n, 1 / n), 0.9 * np.eye(n) + 0.1 / n, emissions)
    x = model.sample(n_steps)[0]
    if missing_fraction:
        x = np.where(np.random.default_rng(1).random(x.shape) < missing_fraction, np.nan, x)
    return model, x


def time_call(call, clock, budget=0.15):
    """Return the result of a warm-up call, and the minimum time of calls totaling `budget` s."""
    result, times = call(), []
    while sum(times) < budget:
        start_time = clock()
        call()
        times.append(clock() - start_time)
    return result, min(times)


def run_baum_welch(model, x):
    return kk.baum_welch(model, x, max_iter=N_UPDATES, tol=None).history[:-1]


def time_family(name, n_states, n_features, n_steps, clock):
    """Return seconds per likelihood and per EM update, without and then with missing values."""
    emissions, times = FAMILIES[name](create_uniform_sampler(n_states, n_features)), []
    for missing_fraction in 0.0, MISSING_FRACTION:
        model, x = build_problem(emissions, n_steps, missing_fraction)
        times.append(time_call(lambda model=model, x=x: model.log_likelihood(x), clock)[1])
        times.append(
            time_call(lambda model=model, x=x: run_baum_welch(model, x), clock)[1] / N_UPDATES
        )
    return np.array(times)


def compare_with_gaussian(name_filter, clock):
    titles = "likelihood", "baum_welch", "with missing", "with missing"
    for shape in SHAPES:
        print("{} states, {} features, {:,} steps".format(*shape))
        print(f"  {'':18}" + "".join(f"{title:>13}" for title in titles))
        baseline = time_family("gaussian", *shape, clock)
        print(
            f"  {'gaussian, ns/step':18}" + "".join(f"{t / shape[2] * 1e9:13.1f}" for t in baseline)
        )
        for name in list(FAMILIES)[1:]:
            if name_filter in name and (shape[1] > 1 or name != "multinomial"):
                # The baseline of all four times is the Gaussian without missing values.
                ratios = time_family(name, *shape, clock) / np.tile(baseline[:2], 2)
                print(f"  {name:18}" + "".join(f"{ratio:12.1f}x" for ratio in ratios), flush=True)


def build_mixture(covariance, n_states=4, n_components=3, n_features=4):
    uniform, n = (
        create_uniform_sampler(n_states * n_components, n_features),
        n_states * n_components,
    )
    means, variances = uniform(-5, 5), uniform(0.5, 1.5)
    if covariance in ("diag", "spherical"):
        variances = variances if covariance == "diag" else variances[:, :1].repeat(n_features, 1)
        components = kk.Gaussian(means, variances, spherical=covariance == "spherical")
    else:
        tie_size = n_components if covariance == "tied" else 1
        matrices = (variances[:, :, None] * np.eye(n_features) + 0.3)[np.arange(n) // tie_size]
        components = kk.Gaussian(
            means, covariances=matrices, tied=tie_size if tie_size > 1 else False
        )
    return kk.Mixture(np.full((n_states, n_components), 1 / n_components), components)


def run_hmmlearn_baum_welch(model, x, covariance):
    from hmmlearn import hmm

    emissions, n = model.emissions, model.n_states
    options = {"implementation": "scaling", "init_params": "", "n_iter": N_UPDATES, "tol": -np.inf}
    values = {name: array.copy() for name, array in emissions.parameters.items()}
    if isinstance(emissions, kk.Poisson):
        peer = hmm.PoissonHMM(n, **options)
        peer.lambdas_ = values["rates"]
    elif isinstance(emissions, kk.Multinomial):
        peer = hmm.MultinomialHMM(n, n_trials=emissions.trials, **options)
        peer.emissionprob_ = values["probabilities"]
    else:
        # GMMHMM._init runs k-means even when `init_params` is empty.
        estimator_class = type(
            "PreinitializedGMMHMM",
            (hmm.GMMHMM,),
            {"_init": lambda self, *_: self._init_covar_priors()},
        )
        peer = estimator_class(n, emissions.weights.shape[1], covariance_type=covariance, **options)
        peer.n_features, (peer.weights_, peer.means_, covariances) = x.shape[1], values.values()
        peer.covars_ = {"tied": covariances[:, 0], "spherical": covariances[:, :, 0]}.get(
            covariance, covariances
        )
    peer.startprob_, peer.transmat_ = model.start.copy(), model.transitions.copy()
    return np.array(peer.fit(x).monitor_.history)


def compare_with_hmmlearn(name_filter, clock, n_steps=50_000):
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    cases = {
        name: (FAMILIES[name](create_uniform_sampler(4, 4)), None)
        for name in ("poisson", "multinomial")
    }
    for covariance in "diag", "spherical", "full", "tied":
        cases[f"gaussian-mixture, {covariance}"] = build_mixture(covariance), covariance
    print(f"Baum-Welch compared with hmmlearn: 4 states, 4 features, {n_steps:,} steps")
    for name, (emissions, covariance) in cases.items():
        if name_filter in name:
            model, x = build_problem(emissions, n_steps)
            kakure_history, kakure_seconds = time_call(
                lambda model=model, x=x: run_baum_welch(model, x), clock
            )
            hmmlearn_history, hmmlearn_seconds = time_call(
                lambda args=(model, x, covariance): run_hmmlearn_baum_welch(*args), clock
            )
            relative_error = abs(hmmlearn_history / kakure_history - 1).max()
            print(
                f"  {name:30}{hmmlearn_seconds / kakure_seconds:7.1f}x as fast, "
                f"histories within {relative_error:.0e}",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="run only families whose name contains this")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time on one thread")
    options = parser.parse_args()
    if options.cpu_time:
        kk.set_threads(1)
    clock = time.thread_time if options.cpu_time else time.perf_counter
    compare_with_gaussian(options.only, clock)
    compare_with_hmmlearn(options.only, clock)


if __name__ == "__main__":
    main()
