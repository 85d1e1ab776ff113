"""Compare every `HMM` method with path enumeration, on random combinations of features.

KAKURE_COMBINATIONS sets the number of seeds.
"""

import os
import pickle
from functools import cached_property, reduce
from itertools import cycle

import numpy as np
import pandas as pd
import pytest
from combinations import (
    EMISSION_KINDS,
    FORECAST_HORIZON,
    INPUT_FORMATS,
    LABEL_MODES,
    NESTED_REGRESSION_KINDS,
    TRANSITION_KINDS,
    Batch,
    Combination,
    SampledSequence,
    build_combination_model,
    compute_reference_log_densities,
    compute_step_transitions,
    to_dense,
)
from family_examples import Laplace
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special, stats

import kakure as kk
from kakure.data.sequences import Sequences
from kakure.emissions import EmissionConstraints
from kakure.inference.model_parts import get_parts

SEEDS = range(int(os.environ.get("KAKURE_COMBINATIONS", 3 * len(EMISSION_KINDS))))
NESTED_SEEDS = SEEDS[: len(SEEDS) // 3]
LAYOUTS = (
    "default",
    "time-parallel",
    "time-parallel, speculative",
    "time-parallel, recomputed",
    "state-parallel, recomputed",
)
CHECKS = {}


def register_check(*names):
    """Register a function as the check of the public `HMM` members in `names`."""

    def register(function):
        CHECKS[function] = names
        return function

    return register


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-9, atol=1e-10, equal_nan=False)


def expect_input_error(reason):
    return pytest.raises(kk.InputError, match=reason)


class Trial:
    """A model and a batch of sequences, with the expected results from path enumeration."""

    def __init__(self, combination, model, sequences, rng, directory):
        self.combination, self.model, self.sequences = combination, model, sequences
        self.rng, self.directory = rng, directory
        self.batch = Batch.from_sequences(sequences, combination, model.states, rng)
        self.cases = [sequence.to_enumeration_case(model) for sequence in sequences]
        self.enumerations = [
            case.enumerate_paths(len(case.x), is_terminated=True) for case in self.cases
        ]
        self.log_likelihoods = np.array(
            [np.logaddexp.reduce(log_joint) for _, log_joint in self.enumerations]
        )

    def with_inputs(self, model=None, sequences=None):
        model, sequences = model or self.model, sequences or self.sequences
        return Trial(self.combination, model, sequences, self.rng, self.directory)

    def call_method(self, method, *arguments, **options):
        return getattr(self.model, method)(self.batch.x, *arguments, **self.batch.options | options)

    @cached_property
    def first_sequence_trial(self):
        """A trial of the first sequence only, for methods that accept a single sequence."""
        return self.with_inputs(sequences=self.sequences[:1])

    @cached_property
    def posteriors(self):
        return np.vstack([case.posteriors(len(case.x), is_terminated=True) for case in self.cases])

    @cached_property
    def filtered(self):
        return np.array([c.posteriors(t + 1)[-1] for c in self.cases for t in range(len(c.x))])

    @cached_property
    def predictive(self):
        totals = [[0, *(c.log_likelihood(t + 1) for t in range(len(c.x)))] for c in self.cases]
        return np.concatenate(list(map(np.diff, totals)))

    def compute_counts(self, weights):
        """Return expected counts of (previous, from, to). Index n is the start and end state."""
        n = self.model.n_states
        counts = np.zeros((n + 1,) * 3)
        for (paths, log_joint), weight in zip(self.enumerations, weights, strict=True):
            steps = np.pad(paths, ((0, 0), (2, 1)), constant_values=n)
            indices = steps[:, :-2], steps[:, 1:-1], steps[:, 2:]
            np.add.at(counts, indices, weight * special.softmax(log_joint)[:, None])
        return counts

    def compute_log_joint(self, states):
        """Return log P(path, observations) for paths whose last axis is in input row order."""
        states = np.asarray(states)[..., self.batch.rows]
        parts = np.split(states, np.cumsum(list(map(len, self.sequences)))[:-1], axis=-1)
        path_indices = (
            part @ self.model.n_states ** np.arange(part.shape[-1])[::-1] for part in parts
        )
        return sum(
            log_joint[i] for (_, log_joint), i in zip(self.enumerations, path_indices, strict=True)
        )

    def compute_top_scores(self, n):
        """Return the `n` highest finite log probabilities of paths through all the sequences."""
        top_scores = (np.sort(log_joint)[::-1][:n] for _, log_joint in self.enumerations)
        sums = np.sort(reduce(np.add.outer, top_scores).ravel())[::-1][:n]
        return sums[sums > -np.inf]


def assert_binomial_counts(counts, n_samples, probabilities):
    """Assert that each count has binomial tail probabilities above 1e-9."""
    probabilities = np.clip(probabilities, 0, 1)
    assert stats.binom.cdf(counts, n_samples, probabilities).min() > 1e-9
    assert stats.binom.sf(counts - 1, n_samples, probabilities).min() > 1e-9


@register_check("log_likelihood", "log_likelihoods")
def check_likelihoods(trial):
    assert_close(trial.call_method("log_likelihoods"), trial.log_likelihoods)
    assert_close(trial.call_method("log_likelihood"), trial.log_likelihoods.sum())


@register_check("filter", "predictive_log_likelihoods")
def check_filtering(trial):
    assert_close(trial.batch.to_sequence_order(trial.call_method("filter")), trial.filtered)
    assert_close(
        trial.batch.to_sequence_order(trial.call_method("predictive_log_likelihoods")),
        trial.predictive,
    )


@register_check("posteriors", "expected_transitions")
def check_smoothing(trial):
    assert_close(trial.batch.to_sequence_order(trial.call_method("posteriors")), trial.posteriors)
    trial.call_method("posteriors", out=(out := np.empty(trial.posteriors.shape)))
    assert_close(trial.batch.to_sequence_order(out), trial.posteriors)
    counts = trial.compute_counts(np.ones(len(trial.cases)))[:, :-1, :-1]
    actual = trial.call_method("expected_transitions")
    assert sparse.issparse(actual) == ("sparse" in trial.combination.transition_kind)
    assert_close(to_dense(actual), counts if trial.model.order > 1 else counts.sum(axis=0))


@register_check("viterbi", "best_paths")
def check_best_paths(trial):
    paths, best_scores = (
        [trial.call_method("viterbi"), *trial.call_method("best_paths", 5)],
        trial.compute_top_scores(5),
    )
    assert_close([path.log_probability for path in paths], [best_scores[0], *best_scores])
    assert_close(
        trial.compute_log_joint([path.states for path in paths]), [best_scores[0], *best_scores]
    )
    assert len({tuple(path.states) for path in paths[1:]}) == len(best_scores)
    assert paths[0].labels == [trial.model.states[i] for i in paths[0].states]
    assert list(map(len, paths[0].split())) == list(map(len, trial.sequences))


@register_check("posterior_decode")
def check_posterior_decoding(trial):
    def count_expected_correct(path):
        return trial.posteriors[
            np.arange(len(path.states)), trial.batch.to_sequence_order(path.states)
        ].sum()

    unconstrained_path, legal_path = (
        trial.call_method("posterior_decode"),
        trial.call_method("posterior_decode", legal=True),
    )
    assert_close(count_expected_correct(unconstrained_path), trial.posteriors.max(axis=1).sum())
    max_expected_correct = 0
    for case, (paths, log_joint) in zip(trial.cases, trial.enumerations, strict=True):
        gamma = case.posteriors(len(case.x), is_terminated=True)
        max_expected_correct += (
            gamma[np.arange(len(gamma)), paths[log_joint > -np.inf]].sum(axis=1).max()
        )
    assert_close(count_expected_correct(legal_path), max_expected_correct)
    assert legal_path.log_probability > -np.inf
    for path in unconstrained_path, legal_path:
        assert_close(path.log_probability, trial.compute_log_joint(path.states))


@register_check("sample_paths")
def check_sampled_paths(trial):
    paths = trial.call_method("sample_paths", 400)
    assert trial.compute_log_joint(paths).min() > -np.inf
    counts = (paths[:, :, None] == np.arange(trial.model.n_states)).sum(axis=0)
    assert_binomial_counts(trial.batch.to_sequence_order(counts), len(paths), trial.posteriors)


@register_check("annotate")
def check_annotation(trial):
    if not isinstance(trial.batch.x, pd.DataFrame):
        with expect_input_error("expected a data frame"):
            trial.call_method("annotate")
        return
    frame, states = trial.call_method("annotate"), trial.model.states
    assert_close(trial.batch.to_sequence_order(frame[[f"p_{s}" for s in states]]), trial.posteriors)
    assert_close(
        trial.compute_log_joint(list(map(states.index, frame["state"]))),
        trial.compute_top_scores(1)[0],
    )


@register_check("exhaustive_search", "explain")
def check_explanation_tables(trial):
    single = trial.first_sequence_trial
    for method in "exhaustive_search", "explain":
        if trial.model.order > 1:
            with expect_input_error("for chains of first order"):
                single.call_method(method)
        elif len(trial.cases) > 1 and "lengths" not in trial.batch.options:
            with expect_input_error("expected one sequence|the limit is"):
                trial.call_method(method)
    if trial.model.order > 1:
        return
    search, explanation = single.call_method("exhaustive_search"), single.call_method("explain")
    # Unlike other results, these tables are in step order, not in the frame's row order.
    assert_close(
        search.log_probabilities,
        single.compute_log_joint(search.paths[:, single.batch.rows.argsort()]),
    )
    assert_close([search.log_likelihood, explanation.log_likelihood], single.log_likelihoods[0])
    assert_close([search.posteriors, explanation.gamma], [single.posteriors] * 2)
    assert_close(special.softmax(explanation.log_alpha, axis=1), single.filtered)
    assert_close(explanation.xi.sum(axis=0), single.compute_counts([1]).sum(axis=0)[:-1, :-1])
    assert_close(
        [search.best.log_probability, explanation.path.log_probability],
        single.compute_top_scores(1)[0],
    )
    assert f"(log {explanation.log_likelihood:.6f})" in str(explanation)


def assert_forecasts(trial, forecast):
    """Check `forecast(n_steps, **future_options)` against enumeration."""
    (case,), (sequence,) = trial.cases, trial.sequences
    n_observed, forecast_lengths = (
        len(sequence),
        range(len(sequence) + 1, len(sequence) + FORECAST_HORIZON + 1),
    )
    actual = forecast(FORECAST_HORIZON, **sequence.future_options)
    states = np.array([case.posteriors(steps, n_observed)[-1] for steps in forecast_lengths])
    assert_close(actual.states, states)
    log_survival = [
        case.log_likelihood(steps, n_observed) - case.log_likelihood(n_observed)
        for steps in forecast_lengths
    ]
    assert_close(actual.survival, np.exp(log_survival))


@register_check("forecast")
def check_forecasts(trial):
    assert_forecasts(
        trial.first_sequence_trial,
        lambda steps, **future: trial.first_sequence_trial.call_method("forecast", steps, **future),
    )


@register_check("stream", "resume")
def check_streams(trial):
    single, model = trial.first_sequence_trial, trial.model
    batch_stream = model.stream(lag=2)
    assert_close(
        single.batch.to_sequence_order(batch_stream.update(single.batch.x, **single.batch.options)),
        single.filtered,
    )

    (case,), (sequence,), stepwise_stream = single.cases, single.sequences, model.stream(lag=2)
    options = sequence.get_options(model.states)
    for t, value in enumerate(
        sequence.x.ravel() if model.emissions.n_features == 1 else sequence.x
    ):
        filtered = stepwise_stream.update(
            value, **{name: values[t] for name, values in options.items()}
        )
        assert_close(filtered.ravel(), single.filtered[t])
        assert_close(stepwise_stream.predictive_log_likelihood, single.predictive[t])
        if t == 1:
            stepwise_stream.save(trial.directory / "stream.json")
            stepwise_stream = model.resume(trial.directory / "stream.json")
    for stream in batch_stream, stepwise_stream:
        assert_close(stream.smoothed, case.posteriors(len(sequence))[-3:])
        assert_close(stream.log_likelihood, single.predictive.sum())
        assert_close(stream.final_log_likelihood, single.log_likelihoods[0])
        assert_forecasts(single, stream.forecast)


@register_check("sample")
def check_sampling(trial):
    model, (case,), n = trial.model, trial.first_sequence_trial.cases, FORECAST_HORIZON + 1
    options = case.get_options(slice(n))
    if isinstance(model.emissions, kk.LogLikelihoods):
        with expect_input_error("no distribution to draw from"):
            model.sample(n, **options)
        return
    probabilities = {}
    for steps in range(1, n + 1) if model.end is not None else [n]:
        paths, log_joint = case.enumerate_paths(steps, n_observed=0, is_terminated=steps < n)
        probabilities |= dict(zip(map(tuple, paths.tolist()), np.exp(log_joint), strict=True))
    samples = [model.sample(n, trial.rng, **options) for _ in range(30)]
    paths = [tuple(states.tolist()) for _, states in samples]
    assert set(paths) <= probabilities.keys()
    assert_binomial_counts(
        np.array(list(map(paths.count, probabilities))), len(samples), list(probabilities.values())
    )
    x, states = samples[0]
    densities = compute_reference_log_densities(model.emissions, x, options.get("covariates"))
    assert np.isfinite(densities[np.arange(len(x)), states]).all()


@register_check()
def check_per_sequence_start(trial):
    """Check per-sequence `start`. Averaging with `model.start` keeps the likelihood positive."""
    model, n = trial.model, trial.model.n_states
    starts = (model.start + trial.rng.dirichlet(np.ones(n), len(trial.cases))) / 2
    transitions, expected = model.transition_model or model.transitions, []
    for start, sequence in zip(starts, trial.sequences, strict=True):
        model_with_start = kk.HMM(start, transitions, model.emissions, model.states, model.end)
        expected.append(trial.with_inputs(model_with_start, [sequence]))
    assert_close(
        trial.call_method("log_likelihoods", start=starts),
        [single.log_likelihoods[0] for single in expected],
    )
    posteriors = trial.batch.to_sequence_order(trial.call_method("posteriors", start=starts))
    assert_close(posteriors, np.vstack([single.posteriors for single in expected]))
    best_score = sum(single.compute_top_scores(1)[0] for single in expected)
    assert_close(trial.call_method("viterbi", start=starts).log_probability, best_score)
    batch = expected[0].batch
    filtered = model.stream(start=starts[0]).update(batch.x, **batch.options)
    assert_close(batch.to_sequence_order(filtered), expected[0].filtered)


@register_check("renamed", "reordered")
def check_renaming_and_reordering(trial):
    model, n = trial.model, trial.model.n_states
    renamed = trial.with_inputs(model.renamed("abc"[:n]))
    assert_close(renamed.call_method("log_likelihoods"), trial.log_likelihoods)
    order = np.roll(np.arange(n), 1)
    sequences = [sequence.reorder_states(order, model.emissions) for sequence in trial.sequences]
    reordered = trial.with_inputs(model.reordered(order), sequences)
    assert_close(
        reordered.batch.to_sequence_order(reordered.call_method("posteriors")),
        trial.posteriors[:, order],
    )


@register_check("transitions_at", "stationary", "durations")
def check_transition_properties(trial):
    model, n = trial.model, trial.model.n_states
    z = trial.rng.normal(size=3)
    if model.logit:
        expected = compute_step_transitions(model, {"transition_covariates": z}, 3)
        assert_close(model.transitions_at(z), expected if model.order > 1 else expected[:, 0])
    else:
        with expect_input_error("transitions depend on none"):
            model.transitions_at(z)
    transitions, states = np.broadcast_to(to_dense(model.transitions), (n + 1, n, n)), np.arange(n)
    assert_close(1 / model.durations, 1 - transitions[states, states, states])
    if model.end is not None:
        with expect_input_error("a chain that ends has no stationary distribution"):
            _ = model.stationary
        return
    # Use the lazy chain (P + I) / 2 over state pairs, which converges even if P is periodic.
    pairs = np.einsum("abc,bd->abdc", transitions, np.eye(n + 1)[:n]).reshape((n + 1) * n, -1)
    limit = (pairs + np.eye(len(pairs))) / 2
    for _ in range(40):
        limit = limit @ limit
        limit /= limit.sum(axis=1, keepdims=True)
    assert_close(model.stationary, (model.start @ limit[-n:]).reshape(-1, n).sum(axis=0))


def assert_transitions_are_updated(trial, new, weights):
    old, n, counts = trial.model, trial.model.n_states, trial.compute_counts(weights)
    assert_close(new.start, counts[n, n, :n] / weights.sum())
    assert sparse.issparse(new.transitions) == sparse.issparse(old.transitions)
    if trial.combination.has_matrices:
        assert_array_equal(to_dense(new.transitions), to_dense(old.transitions))
    elif not old.logit:
        counts = counts[:, :n] if old.order > 1 else counts[:, :n].sum(axis=0)
        before, after = to_dense(old.transitions), to_dense(new.transitions)
        if old.end is not None:
            before = np.concatenate([before, old.end[..., None]], axis=-1)
            after = np.concatenate([after, new.end[..., None]], axis=-1)
        counts = counts[..., : after.shape[-1]]
        # Weight each row by its visits, since a row with negligible counts may be unchanged.
        visits = counts.sum(axis=-1, keepdims=True)
        assert_close(after * visits, counts)
        assert_close(after * (visits == 0), before * (visits == 0))


def assert_emissions_are_updated(trial, new, weights):
    """Check that the M-step uses the enumerated posteriors. Other tests cover its formulas."""
    old, options = trial.model.emissions, dict(trial.batch.options)
    data = (
        get_parts(trial.model)
        .build_problem(trial.batch.x, options.pop("lengths", None), options)
        .data
    )
    gamma = trial.posteriors * weights.repeat(data.lengths)[:, None]
    statistics = old.accumulate_step_statistics(None, data.values, gamma)
    constraints = EmissionConstraints(Sequences(data.values, data.offsets))
    expected = old.update_parameters(statistics, constraints)
    if isinstance(old, kk.Linear):  # Short data identify the fitted values, not the slopes.
        inputs, observations = np.hsplit(data.values, [old.n_inputs])
        step_weights = gamma[:, :, None] * ~np.isnan(observations[:, None])
        pairs = [[step_weights * e.compute_conditional_means(inputs) for e in (new, expected)]]
    else:
        pairs = zip(new.parameters.values(), expected.parameters.values(), strict=True)
    for actual_values, expected_values in pairs:
        assert_allclose(actual_values, expected_values, rtol=1e-6, atol=1e-6)


def check_single_update(trial):
    model, batch, n = trial.model, trial.batch, len(trial.cases)
    weights, options = np.ones(n), dict(batch.options)
    if trial.combination.has_weights:
        weights = options["weights"] = trial.rng.uniform(0.2, 3, n)
    before = weights @ trial.log_likelihoods

    fit = kk.baum_welch(model, batch.x, max_iter=1, tol=None, fixed="emissions", **options)
    assert_transitions_are_updated(trial, fit.model, weights)
    after = weights @ trial.with_inputs(fit.model).log_likelihoods
    assert_close(fit.history, [before, after])
    assert after >= before - 1e-9

    fit = kk.baum_welch(model, batch.x, max_iter=1, tol=None, **options)
    assert_transitions_are_updated(trial, fit.model, weights)
    assert_close(fit.history[0], before)
    assert fit.history[1] >= before - 1e-9
    is_nested = trial.combination.family in NESTED_REGRESSION_KINDS
    has_missing_lags = model.emissions.lags and trial.combination.has_missing and not is_nested
    if has_missing_lags:  # The oracle does not support explosive processes, which may result.
        assert_close(fit.history[1], weights @ fit.model.log_likelihoods(batch.x, **batch.options))
    elif is_nested or isinstance(model.emissions, kk.GeneralizedLinear | Laplace):
        # The update is not unique: a Newton step may be shortened, short data do not identify
        # slopes, and medians may tie.
        assert_close(fit.history[1], weights @ trial.with_inputs(fit.model).log_likelihoods)
    else:
        assert_emissions_are_updated(trial, fit.model.emissions, weights)


def assert_impossible(trial):
    check_likelihoods(trial)
    for method in "posteriors", "expected_transitions", "viterbi", "posterior_decode":
        with pytest.raises(kk.ImpossibleSequenceError):
            trial.call_method(method)
    for method in "best_paths", "sample_paths":
        with pytest.raises(kk.ImpossibleSequenceError):
            trial.call_method(method, 2)
    with pytest.raises(kk.ImpossibleSequenceError):
        kk.baum_welch(trial.model, trial.batch.x, **trial.batch.options)


def assert_matrices_are_rejected(trial):
    reason = "per-step matrices need a plain model of first order, with no end"
    for method in "log_likelihood", "filter", "posteriors", "viterbi", "explain":
        with expect_input_error(reason):
            trial.first_sequence_trial.call_method(method)
    with expect_input_error(reason):
        kk.baum_welch(trial.model, trial.batch.x, **trial.batch.options)
    with expect_input_error(reason):
        trial.model.sample(FORECAST_HORIZON, **trial.cases[0].get_options(slice(FORECAST_HORIZON)))
    with expect_input_error(reason):
        trial.model.stream().update(
            trial.first_sequence_trial.batch.x, **trial.first_sequence_trial.batch.options
        )


def assign_layouts(seeds):
    """Pair each seed with one CPU layout, and the first third also with the reference back end."""
    return [*zip(seeds, cycle(LAYOUTS)), *zip(seeds[: len(seeds) // 3], cycle(["reference"]))]


def check_combination(combination, seed, tmp_path):
    rng = np.random.default_rng([seed, 1])
    print(combination)
    model = build_combination_model(combination, rng)
    lengths = rng.integers(1, 6, 1 if combination.input_format == "one" else rng.integers(2, 4))
    sequences = [SampledSequence.from_model(combination, model, steps, rng) for steps in lengths]
    trial = Trial(combination, model, sequences, rng, tmp_path)
    if combination.has_matrices and (
        combination.has_end or combination.transition_kind not in TRANSITION_KINDS[:3]
    ):
        assert_matrices_are_rejected(trial)
        return
    if np.isneginf(trial.log_likelihoods).any():
        assert_impossible(trial)
        return
    model.save(tmp_path / "model.json")
    for trial.model in model, kk.load(tmp_path / "model.json"):
        trial.first_sequence_trial.model = trial.model
        for check in [*CHECKS, check_single_update]:
            check(trial)
    trial.model = pickle.loads(pickle.dumps(model))
    check_likelihoods(trial)


@pytest.mark.parametrize(("seed", "layout"), assign_layouts(SEEDS), indirect=["layout"])
def test_combination_matches_enumeration_or_is_rejected(seed, layout, tmp_path):
    check_combination(Combination.from_seed(seed), seed, tmp_path)


@pytest.mark.parametrize(("seed", "layout"), assign_layouts(NESTED_SEEDS), indirect=["layout"])
def test_nested_regression_matches_enumeration_or_is_rejected(seed, layout, tmp_path):
    check_combination(Combination.from_seed(seed, NESTED_REGRESSION_KINDS), seed, tmp_path)


def test_every_public_method_is_checked():
    inputs = "start transitions transition_model logit end emissions states n_states order"
    inputs += " learned_zeros requires_transitions"
    frame_attributes = "columns default_columns by time time_step missing_values label_column"
    checked = {"save", *inputs.split(), *frame_attributes.split()}.union(*CHECKS.values())
    assert {name for name in vars(kk.HMM) if not name.startswith("_")} == checked


def test_seeds_cover_every_transition_kind_input_format_and_label_mode():
    combinations = list(map(Combination.from_seed, SEEDS))
    for name, expected in {
        "transition_kind": TRANSITION_KINDS,
        "input_format": INPUT_FORMATS,
        "labels": LABEL_MODES,
    }.items():
        assert {getattr(combination, name) for combination in combinations} == set(expected)
