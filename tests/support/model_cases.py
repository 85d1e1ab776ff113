"""One short sequence for each kind of model, with path probabilities by enumeration."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from oracle import sample_stochastic_matrix
from scipy import sparse, special, stats

import kakure as kk
from kakure.core.logarithms import compute_log

MODEL_KINDS = [
    "plain", "zeros", "sparse", "end", "missing", "labels", "second order", "second order, end",
    "logit", "given", "regression", "lags", "lags, end", "lags, logit", "lags, second order",
]  # fmt: skip
N_STATES, N_STEPS = 3, 7


@dataclass
class EnumerationCase:
    model: kk.HMM
    x: np.ndarray
    per_step: dict  # Options with one row per step.
    step_transitions: np.ndarray  # (step, previous state, from, to), into that step.
    end_probabilities: np.ndarray  # (previous state, from)
    densities: np.ndarray  # (step, state)
    pair_densities: np.ndarray | None = None  # (step, previous state, state), added on.

    def get_options(self, steps=slice(None), prefix=""):
        return {prefix + name: values[steps] for name, values in self.per_step.items()}

    def enumerate_paths(self, steps=N_STEPS, n_observed=N_STEPS, is_terminated=False):
        """Return all paths of `steps` steps, and log P(path, first `n_observed` observations)."""
        n = self.model.n_states
        paths = np.array(list(product(range(n), repeat=steps)))
        previous_states = np.column_stack([np.full(len(paths), n), paths])
        log_joint = compute_log(self.model.start)[paths[:, 0]]
        for t in range(1, steps):
            log_joint += compute_log(
                self.step_transitions[t, previous_states[:, t - 1], paths[:, t - 1], paths[:, t]]
            )
        for t in range(min(steps, n_observed)):
            log_joint += self.densities[t, paths[:, t]]
            if t and self.pair_densities is not None:
                log_joint += self.pair_densities[t, paths[:, t - 1], paths[:, t]]
        return paths, log_joint + (
            compute_log(self.end_probabilities[previous_states[:, -2], paths[:, -1]])
            if is_terminated
            else 0
        )

    def posteriors(self, steps, n_observed=N_STEPS, is_terminated=False):
        paths, log_joint = self.enumerate_paths(steps, n_observed, is_terminated)
        path_probabilities, n = special.softmax(log_joint), self.model.n_states
        return np.array([np.bincount(states, path_probabilities, n) for states in paths.T])

    def log_likelihood(self, steps, n_observed=N_STEPS, is_terminated=False):
        return np.logaddexp.reduce(self.enumerate_paths(steps, n_observed, is_terminated)[1])


def build_enumeration_case(kind):
    rng, per_step = np.random.default_rng(MODEL_KINDS.index(kind)), {}
    is_second_order, zero_fraction = "second" in kind, 0.4 * (kind in ("zeros", "sparse"))
    rows = sample_stochastic_matrix(
        rng, (N_STATES + 1) * N_STATES if is_second_order else N_STATES, N_STATES, zero_fraction
    ).reshape(-1, N_STATES, N_STATES)
    end_probabilities = rng.uniform(0.1, 0.6, rows.shape[:2]) if "end" in kind else None
    rows = rows if end_probabilities is None else rows * (1 - end_probabilities[..., None])
    transitions, step_transitions = rows if is_second_order else rows[0], rows[None]
    if kind == "sparse":
        transitions = sparse.csr_array(transitions)
    if "logit" in kind:
        z, slopes = rng.normal(size=N_STEPS), rng.normal(size=(N_STATES, N_STATES, 1))
        step_transitions = special.softmax(
            np.log(rows) + z[:, None, None, None] * slopes[..., 0], axis=3
        )
        transitions, per_step["transition_covariates"] = kk.Logit(transitions, slopes), z
    if kind == "given":
        per_step["transitions"] = sample_stochastic_matrix(
            rng, N_STEPS * N_STATES, N_STATES
        ).reshape(N_STEPS, N_STATES, N_STATES)
        step_transitions = per_step["transitions"][:, None]
    x, means = rng.normal(size=N_STEPS), rng.normal(size=N_STATES)
    emissions, lags = kk.Gaussian(means, rng.uniform(0.5, 2, N_STATES)), 2 * ("lags" in kind)
    deviations = np.sqrt(emissions.variances)
    x[2] = np.nan if kind == "missing" else x[2]
    if lags or kind == "regression":
        per_step["covariates"], slopes = (
            rng.normal(size=N_STEPS),
            rng.normal(0, 0.5, (N_STATES, 1 + lags)),
        )
        lag_columns = [np.r_[[np.nan] * lag, x[:-lag]] for lag in range(1, lags + 1)]
        origin = rng.normal(size=1 + lags)
        means = (
            means + (np.column_stack([per_step["covariates"], *lag_columns]) - origin) @ slopes.T
        )
        emissions = kk.Linear(emissions, slopes, origin=origin, lags=lags)
    densities = np.nan_to_num(stats.norm.logpdf(x[:, None], means, deviations))
    if kind == "labels":
        per_step["labels"] = [None, 1, {0, 2}, *[None] * (N_STEPS - 3)]
        densities[1, [0, 2]] = densities[2, 1] = -np.inf
    end = (
        end_probabilities if end_probabilities is None or is_second_order else end_probabilities[0]
    )
    return EnumerationCase(
        kk.HMM(sample_stochastic_matrix(rng, 1, N_STATES)[0], transitions, emissions, end=end),
        x,
        per_step,
        np.broadcast_to(step_transitions, (N_STEPS, N_STATES + 1, N_STATES, N_STATES)),
        np.broadcast_to(
            1.0 if end_probabilities is None else end_probabilities, (N_STATES + 1, N_STATES)
        ),
        densities,
    )
