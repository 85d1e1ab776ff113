"""Random combinations of model features and input formats, with each path's probability."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from family_examples import FAMILY_EXAMPLES, FULL_COVARIANCES, Laplace, compute_scipy_log_densities
from model_cases import EnumerationCase
from oracle import compute_lag_densities, sample_stochastic_matrix
from scipy import sparse, special

import kakure as kk
from kakure.core.logarithms import compute_log
from kakure.emissions import Regression

REGRESSION_KINDS = [
    "linear",
    "linear, full",
    "lags",
    "lags, full",
    "lags only",
    "log",
    "bit",
    "symbol",
]
EMISSION_KINDS = [
    *FAMILY_EXAMPLES,
    "text",
    "text and numbers",
    "log-likelihoods",
    *REGRESSION_KINDS,
]
# Each kind is a tuple (composite class, *nested kinds). The list is separate from
# `EMISSION_KINDS`, whose length determines the combinations that benchmarks/digests.py records.
NESTED_REGRESSION_KINDS = [
    (kk.Independent, "poisson", "log", "linear"),
    (kk.Independent, "symbol", "linear, full"),
    (kk.Independent, "lags", "bit", "lags only"),
    (kk.Mixture, "linear"),
    (kk.Mixture, "log"),
    (kk.Mixture, "lags, full"),
    (kk.ZeroInflated, "log"),
    (kk.ZeroInflated, "linear"),
    (kk.ZeroInflated, "lags"),
    (kk.Mixture, (kk.Independent, "linear", "bit")),
    (kk.Independent, "text", (kk.Mixture, (kk.ZeroInflated, "log"))),
]
TRANSITION_KINDS = [
    "dense",
    "zeros",
    "sparse",
    "second order",
    "second order, zeros",
    "logit",
    "logit, zeros",
    "logit, sparse",
    "second order, sparse",
    "second order, logit",
    "second order, logit, sparse",
]
INPUT_FORMATS = [
    "one",
    "ragged",
    "lengths",
    "frames",
    "by",
    "by, mixed",
    "by two, mixed",
    "by, time",
]
LABEL_MODES = ["none", "none", "some", "sets", "all", "any"]  # "any" may be an impossible path.
FORECAST_HORIZON = 2


@dataclass(frozen=True)
class Combination:
    family: str | tuple
    n_states: int
    transition_kind: str
    input_format: str
    labels: str
    has_matrices: bool  # Per-step transition matrices replace the model's.
    has_end: bool
    has_missing: bool
    has_weights: bool
    has_names: bool

    @classmethod
    def from_seed(cls, seed, emission_kinds=EMISSION_KINDS):
        """Sample a combination. Consecutive seeds cycle through `emission_kinds`."""
        rng = np.random.default_rng([seed, 0])
        candidates = [1, 2, 2, 3, 3, 3], TRANSITION_KINDS, INPUT_FORMATS, LABEL_MODES
        choices = [values[rng.integers(len(values))] for values in candidates]
        is_constant_first_order = choices[1] in TRANSITION_KINDS[:3]
        flag_probabilities = [0.3 if is_constant_first_order else 0.05, 0.4, 0.5, 0.5, 0.5]
        return cls(
            emission_kinds[seed % len(emission_kinds)],
            *choices,
            *(rng.random(5) < flag_probabilities).tolist(),
        )


def _build_composite(composite_class, kinds, n, rng):
    if composite_class is kk.Independent:
        return kk.Independent([_build_emissions(kind, n, rng) for kind in kinds])
    if composite_class is kk.Mixture:
        weights = sample_stochastic_matrix(rng, n, 2)
        return kk.Mixture(weights, _build_emissions(*kinds, weights.size, rng))
    base = _build_emissions(*kinds, n, rng)
    shape = (n, base.n_features) if base.n_features > 1 else n
    return kk.ZeroInflated(rng.uniform(0.1, 0.4, shape), base)


def _build_emissions(family, n, rng):
    if isinstance(family, tuple):
        return _build_composite(family[0], family[1:], n, rng)
    if family in FAMILY_EXAMPLES:
        return FAMILY_EXAMPLES[family].reorder_states(np.arange(n) % 2)
    if family == "log-likelihoods":
        return kk.LogLikelihoods(n)
    if family == "text and numbers":
        return kk.Independent([_build_emissions(part, n, rng) for part in ("text", "gaussian")])
    if family in ("text", "symbol"):
        base = kk.Categorical(sample_stochastic_matrix(rng, n, 3), ["up", "down", "level"])
    elif family == "log":
        base = kk.Poisson(rng.uniform(1, 6, (n, 2)))
    elif family == "bit":
        base = kk.Bernoulli(rng.uniform(0.2, 0.8, (n, 2)))
    elif "full" in family:
        base = kk.Gaussian(rng.normal(size=(n, 3)), covariances=FULL_COVARIANCES[np.arange(n) % 2])
    else:
        base = kk.Gaussian(rng.normal(size=n), rng.uniform(0.5, 2, n))
    if family == "text":
        return base
    lags = int(rng.integers(1, 3)) * ("lags" in family)
    names = [] if "only" in family else ["w"]
    n_terms = len(names) + lags * base.n_features
    slopes = rng.normal(0, 0.3, (*next(iter(base.parameters.values())).shape, n_terms))
    if lags:  # Keep the process stationary, so that missing initial lags have a closed form.
        sums = abs(slopes[..., len(names) :]).sum(axis=-1, keepdims=True)
        slopes[..., len(names) :] /= np.maximum(sums / 0.8, 1)
    if isinstance(base, kk.Gaussian):
        return kk.Linear(base, slopes, names, origin=rng.normal(size=n_terms), lags=lags)
    return kk.GeneralizedLinear(base, slopes, names, origin=rng.normal(size=n_terms))


def build_combination_model(combination, rng):
    n, transition_kind = combination.n_states, combination.transition_kind
    zero_fraction = 0.4 * ("zeros" in transition_kind or "sparse" in transition_kind)
    shape = (n + 1, n) if "second" in transition_kind else (n,)
    transitions = sample_stochastic_matrix(rng, np.prod(shape), n, zero_fraction).reshape(*shape, n)
    end = None
    if combination.has_end:
        end = rng.uniform(0.1, 0.6, shape) * (rng.random(shape) > zero_fraction / 4)
        transitions = transitions * (1 - end[..., None])
    if "sparse" in transition_kind:
        transitions = (sparse.coo_array if len(shape) > 1 else sparse.csr_array)(transitions)
    if "logit" in transition_kind:
        transitions = kk.Logit(
            transitions, rng.normal(size=(*shape, n, 1)), ["z"], origin=rng.normal(size=1)
        )
    emissions = _build_emissions(combination.family, n, rng)
    states = ["dry", "wet", "cold"][:n] if combination.has_names else None
    return kk.HMM(
        sample_stochastic_matrix(rng, 1, n, zero_fraction)[0], transitions, emissions, states, end
    )


def to_dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def compute_step_transitions(model, per_step, n_steps):
    """Return (step, previous state, from, to) probabilities, by the documented formulas."""
    transitions, n = to_dense(model.transitions), model.n_states
    if "transitions" in per_step:
        transitions = per_step["transitions"][:, None]
    elif logit := model.logit:
        z = per_step["transition_covariates"] - logit.design.origin[0]
        scores = (
            compute_log(transitions).clip(-1e300) + z[:, None, None, None] * logit.slopes[..., 0]
        )
        transitions = special.softmax(scores, axis=3) * transitions.sum(axis=-1, keepdims=True)
    return np.broadcast_to(transitions, (n_steps, n + 1, n, n))


def _evaluate_regression(emissions, terms):
    """Return the base family of a regression, evaluated at one row of `terms`."""
    base, shifts = emissions.at_origin, emissions.slopes @ (terms - emissions.design.origin)
    if isinstance(base, kk.Gaussian):
        return base.with_parameters(means=base.means + shifts)
    if isinstance(base, kk.Poisson):
        return kk.Poisson(base.rates * np.exp(shifts))
    if isinstance(base, kk.Bernoulli):
        return kk.Bernoulli(special.expit(special.logit(base.probabilities) + shifts))
    return kk.Categorical(
        special.softmax(compute_log(base.probabilities) + shifts, 1), base.symbols
    )


def _evaluate_at_step(emissions, x, t, covariates):
    """Return `emissions` with each regression replaced by its base family at step `t`."""
    if isinstance(emissions, Regression):
        step_covariates = [covariates[t]] if emissions.design.names else []
        lagged_values = [x[t - lag] for lag in range(1, emissions.lags + 1)]
        terms = np.hstack([*step_covariates, *lagged_values]).astype(float)
        return _evaluate_regression(emissions, terms)
    if isinstance(emissions, kk.Independent):
        parts = zip(emissions.parts, emissions.column_slices, strict=True)
        return kk.Independent(
            [_evaluate_at_step(part, x[:, columns], t, covariates) for part, columns in parts]
        )
    if isinstance(emissions, kk.Mixture):
        components = _evaluate_at_step(emissions.components, x, t, covariates)
        return kk.Mixture(emissions.weights, components)
    if isinstance(emissions, kk.ZeroInflated):
        return kk.ZeroInflated(emissions.zeros, _evaluate_at_step(emissions.base, x, t, covariates))
    return emissions


def compute_reference_log_densities(emissions, x, covariates):
    """Return (steps, states) log densities, conditioned on the first `lags` steps."""
    if emissions.n_inputs:
        table = np.zeros((len(x), emissions.n_states))
        for t in range(emissions.lags, len(x)):
            step_emissions = _evaluate_at_step(emissions, x, t, covariates)
            table[t] = compute_reference_log_densities(step_emissions, x[t : t + 1], None)[0]
        return table
    if isinstance(emissions, kk.LogLikelihoods):
        return np.where(np.isnan(x), 0, x).reshape(len(x), -1)
    if isinstance(emissions, kk.Independent):
        parts = zip(emissions.parts, emissions.column_slices, strict=True)
        return sum(
            compute_reference_log_densities(part, x[:, columns], None) for part, columns in parts
        )
    if isinstance(emissions, kk.Categorical):
        logs = dict(zip(emissions.symbols, compute_log(emissions.probabilities).T, strict=True))
        return np.array([logs.get(value, np.zeros(emissions.n_states)) for value in x.ravel()])
    return compute_scipy_log_densities(emissions, x)


@dataclass
class SampledSequence:
    """One sequence. `per_step` has `FORECAST_HORIZON` more rows than `x`, for forecasts."""

    x: np.ndarray
    per_step: dict
    state_mask: np.ndarray  # (steps, states)

    @classmethod
    def from_model(cls, combination, model, n_steps, rng):
        n, emissions, per_step = model.n_states, model.emissions, {}
        if combination.has_matrices:
            rows = sample_stochastic_matrix(rng, (n_steps + FORECAST_HORIZON) * n, n, 0.2)
            per_step["transitions"] = rows.reshape(-1, n, n)
        if model.logit:
            per_step["transition_covariates"] = rng.normal(size=n_steps + FORECAST_HORIZON)
        if emissions.inputs.covariate_names:
            per_step["covariates"] = rng.normal(size=n_steps + FORECAST_HORIZON)
        path = [n, rng.choice(n, p=model.start)]
        step_transitions = compute_step_transitions(model, per_step, n_steps + FORECAST_HORIZON)
        for transitions in step_transitions[1:n_steps]:
            row = transitions[path[-2], path[-1]]
            path.append(rng.choice(n, p=row / row.sum()))
        path = np.array(path[1:])
        # Only a top-level `Linear` supports missing lags.
        supports_missing = not emissions.lags or isinstance(emissions, kk.Linear)
        missing_fraction = 0.25 * (combination.has_missing and supports_missing)
        x = _sample_observations(emissions, path, missing_fraction, rng)
        return cls(x, per_step, _sample_state_mask(combination.labels, path, n, rng))

    def __len__(self):
        return len(self.x)

    def to_enumeration_case(self, model):
        n, arguments = model.n_states, (model.emissions, self.x, self.per_step.get("covariates"))
        densities, pair_densities = np.zeros((len(self), n)), None
        if (
            isinstance(model.emissions, kk.Linear)
            and model.emissions.lags
            and np.isnan(self.x).any()
        ):
            pair_densities = compute_lag_densities(*arguments)
        else:
            densities = compute_reference_log_densities(*arguments)
        return EnumerationCase(
            model,
            self.x,
            self.per_step,
            compute_step_transitions(model, self.per_step, len(self) + FORECAST_HORIZON),
            np.broadcast_to(1.0 if model.end is None else model.end, (n + 1, n)),
            np.where(self.state_mask, densities, -np.inf),
            pair_densities,
        )

    def get_options(self, states):
        options = {name: values[: len(self)] for name, values in self.per_step.items()}
        state_sets = [{states[i] for i in np.flatnonzero(row)} for row in self.state_mask]
        labels = [
            s.pop() if len(s) == 1 else None if len(s) == len(states) else s for s in state_sets
        ]
        return options | {"labels": np.fromiter(labels, object)}

    @property
    def future_options(self):
        return {f"future_{name}": values[len(self) :] for name, values in self.per_step.items()}

    def reorder_states(self, order, emissions):
        per_step = dict(self.per_step)
        if "transitions" in per_step:
            per_step["transitions"] = per_step["transitions"][:, order][:, :, order]
        x = self.x[:, order] if isinstance(emissions, kk.LogLikelihoods) else self.x
        return SampledSequence(x, per_step, self.state_mask[:, order])


def _sample_observations(emissions, path, missing_fraction, rng):
    masks_entire_rows = isinstance(emissions, Laplace | kk.LogLikelihoods)
    if isinstance(emissions, kk.LogLikelihoods):
        x = rng.normal(size=(len(path), emissions.n_states))
    else:
        x = emissions.sample(path, rng)
    is_text = x.dtype.kind in "OU"
    if missing_fraction or is_text:
        x = x.astype(object if is_text else float)
        x[rng.random(len(x) if masks_entire_rows else x.shape) < missing_fraction] = None
    return x


def _sample_state_mask(labels, path, n, rng):
    state_mask = np.eye(n, dtype=bool)[rng.integers(n, size=len(path)) if labels == "any" else path]
    if labels == "sets":
        state_mask |= rng.random(state_mask.shape) < 0.5
    state_mask[rng.random(len(path)) < {"none": 1, "all": 0}.get(labels, 0.5)] = True
    return state_mask


@dataclass
class Batch:
    """Sequences in a user's input format. `rows` holds each step's row index in the input."""

    x: object
    options: dict
    rows: np.ndarray

    @classmethod
    def from_sequences(cls, sequences, combination, states, rng):
        input_format, lengths = combination.input_format, list(map(len, sequences))
        sequence_options = [sequence.get_options(states) for sequence in sequences]
        names = [
            name for name in sequence_options[0] if name != "labels" or combination.labels != "none"
        ]
        concatenated = {
            name: np.concatenate([options[name] for options in sequence_options]) for name in names
        }
        x, rows = np.concatenate([s.x for s in sequences]), np.arange(sum(lengths))
        if input_format == "ragged":
            nested = {
                name: [options[name] for options in sequence_options]
                for name in names
                if name != "transitions"
            }
            return cls([s.x for s in sequences], concatenated | nested, rows)
        if input_format in ("one", "lengths"):
            return cls(x, concatenated | ({"lengths": lengths} if len(lengths) > 1 else {}), rows)

        columns = {f"x{d}": column for d, column in enumerate(x.reshape(len(x), -1).T)}
        for name, column in {"covariates": "w", "transition_covariates": "z"}.items():
            if name in concatenated:
                columns[column] = concatenated.pop(name)
        if "labels" in concatenated:
            columns["known"], concatenated["labels"] = concatenated["labels"], "known"
        sequence_indices = np.arange(len(lengths)).repeat(lengths)
        if input_format == "frames":
            frame = pd.DataFrame(columns)
            return cls(
                [frame[sequence_indices == i] for i in range(len(lengths))], concatenated, rows
            )
        if "two" in input_format:
            columns |= {
                "id": np.array(["q", "p"])[sequence_indices // 2],
                "day": sequence_indices % 2,
            }
        else:
            columns["id"] = np.array(["r", "q", "p"])[sequence_indices]
        concatenated["by"] = ["id", "day"] if "two" in input_format else "id"
        if "time" in input_format:
            columns["t"], concatenated["time"] = rows * 1.5, "t"
        if input_format != "by":
            rows = _interleave_rows(sequence_indices, "time" in input_format, rng)
        step_order = rows.argsort()
        if "transitions" in concatenated:
            concatenated["transitions"] = concatenated["transitions"][step_order]
        return cls(
            pd.DataFrame({name: c[step_order] for name, c in columns.items()}), concatenated, rows
        )

    def to_sequence_order(self, results):
        return np.asarray(results)[self.rows]


def _interleave_rows(sequence_indices, shuffles_steps, rng):
    """Return row indices that interleave the sequences but keep their order of first appearance."""
    keys = sequence_indices + 1 + rng.random(len(sequence_indices)) * 10
    keys[np.flatnonzero(np.diff(sequence_indices, prepend=-1))] = np.unique(sequence_indices) / 10
    rows = keys.argsort().argsort()
    return rows[np.lexsort((rng.random(len(rows)) if shuffles_steps else rows, sequence_indices))]
