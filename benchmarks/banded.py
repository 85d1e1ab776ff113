"""Measure time and memory for banded models with 5 transitions per state, on 10,000 steps."""

import resource

import numpy as np
from limits import measure_min_time
from scipy.sparse import coo_array

import kakure as kk


def build_banded_problem(n_states):
    rng = np.random.default_rng(0)
    sources = np.arange(n_states).repeat(5)
    targets = (sources + np.tile(np.arange(-2, 3), n_states)) % n_states
    transitions = coo_array((rng.dirichlet(np.ones(5), n_states).ravel(), (sources, targets)))
    model = kk.HMM(
        np.full(n_states, 1 / n_states),
        transitions,
        kk.Gaussian(rng.normal(0, 3, n_states), np.ones(n_states)),
    )
    return model, model.sample(10_000)[0]


def time_hmmlearn_viterbi(model, x):
    from hmmlearn.hmm import GaussianHMM

    peer = GaussianHMM(model.n_states)
    peer.startprob_, peer.transmat_ = model.start, model.transitions.toarray()
    peer.means_, peer.covars_ = model.emissions.means[:, None], model.emissions.variances[:, None]
    return measure_min_time(lambda: peer.decode(x[:, None]), 1)


def benchmark_banded_model(n_states):
    model, x = build_banded_problem(n_states)
    likelihood_seconds, viterbi_seconds = (
        measure_min_time(lambda method=method: method(x), 2)
        for method in (model.log_likelihood, model.viterbi)
    )
    update_seconds = measure_min_time(lambda: kk.baum_welch(model, x, max_iter=2, tol=None), 2) / 2
    peak_rss_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{n_states:>6,} states: likelihood {likelihood_seconds:.3f} s, "
        f"Viterbi {viterbi_seconds:.3f} s, "
        f"EM update {update_seconds:.3f} s; peak RSS {peak_rss_mb:.0f} MB"
    )
    return viterbi_seconds


if __name__ == "__main__":
    times = {n_states: benchmark_banded_model(n_states) for n_states in (1000, 3000, 10_000)}
    speedup = time_hmmlearn_viterbi(*build_banded_problem(1000)) / times[1000]
    print(f"At 1,000 states, Viterbi is {speedup:.0f} times as fast as hmmlearn's")
