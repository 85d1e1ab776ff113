"""Invariants of fits to random feature combinations. KAKURE_INVARIANCES sets the seed count."""

import copy
import os
import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from studies import LABEL_COVERAGES, NESTINGS, TIME_KINDS, TOPOLOGIES, sample_study

import kakure as kk
from kakure import estimators, io

SEEDS = range(int(os.environ.get("KAKURE_INVARIANCES", 80)))
ESTIMATORS = {
    "gaussian": (estimators.GaussianHMM, "means_"),
    "poisson": (estimators.PoissonHMM, "lambdas_"),
    "multinomial": (estimators.MultinomialHMM, "emissionprob_"),
}


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-8, atol=1e-8, equal_nan=False)


def move_index_to_column(study):
    """Return (frame, options) with the time index as a column, for formats that have no index."""
    if study.design.time != "index":
        return study.frame, {}
    return study.frame.reset_index(names="t"), {"time": "t"}


def convert_to_array(study, directory, rng):
    frame, options = study.frame, {"lengths": study.lengths, "by": None, "time": None}
    for option_name in {"covariates", "transition_covariates"} & study.options.keys():
        options[option_name] = frame[study.options[option_name]].reset_index(drop=True)
    if study.input_options:
        options["labels"] = frame["stage"].to_numpy()
    return frame[study.columns].to_numpy(), options, slice(None)


def convert_to_polars(study, directory, rng):
    frame, options = move_index_to_column(study)
    return pl.from_pandas(frame), options, slice(None)


def convert_to_file(study, directory, rng):
    frame, options = move_index_to_column(study)
    frame.to_csv(directory / "data.csv", index=False)
    names = "by", "time", "labels", "covariates", "transition_covariates"
    roles = {name: value for name, value in (study.options | options).items() if name in names}
    data = io.read(directory / "data.csv", study.options["family"], **roles)
    return data.x, data.options, slice(None)


def permute_columns(study, directory, rng):
    return study.frame[rng.permutation(study.frame.columns)], {}, slice(None)


def shuffle_rows(study, directory, rng):
    """Shuffle rows, but keep the sequences' order of first appearance, which affects restarts."""
    first_rows = study.lengths.cumsum() - study.lengths
    rows = np.append(
        first_rows, rng.permutation(np.delete(np.arange(len(study.frame)), first_rows))
    )
    return study.frame.iloc[rows], {}, rows


def drop_blank_rows(study, directory, rng):
    return study.frame[~study.is_blank], {}, ~study.is_blank


def check_counts(study, fit):
    frame, weights = study.frame, study.options.get("weights")
    scores = fit.model.log_likelihoods(frame, **study.input_options)
    assert_close(fit.log_likelihood, scores @ list(weights.values()) if weights else scores.sum())
    is_missing = frame[study.columns].isna().to_numpy()
    is_initial_lag = frame.groupby("id").cumcount().to_numpy() < study.design.lags
    step_weights = frame["id"].map(weights).to_numpy() if weights else np.ones(len(frame))
    assert_close(fit.n_steps, step_weights[~is_missing.all(axis=1) & ~is_initial_lag].sum())
    assert fit.n_missing == is_missing.sum()


def check_interfaces(study, fit, directory, rng):
    """Compare inference in every input format, and the fit in one randomly chosen format."""
    converters = [convert_to_array, convert_to_polars, convert_to_file, permute_columns]
    converters += [shuffle_rows, drop_blank_rows] * (study.design.time != "none")
    model, refit_converter = fit.model, converters[rng.integers(len(converters))]
    scores = model.log_likelihoods(study.frame, **study.input_options)
    posteriors = model.posteriors(study.frame, **study.input_options)
    expected_path = model.viterbi(study.frame, **study.input_options)
    for convert in converters:
        x, options, rows = convert(study, directory, rng)
        options = study.input_options | options
        assert_close(model.log_likelihoods(x, **options), scores)
        assert_close(model.posteriors(x, **options), posteriors[rows])
        path = model.viterbi(x, **options)
        assert_close(path.log_probability, expected_path.log_probability)
        assert path.states.tolist() == expected_path.states[rows].tolist()
        if convert is refit_converter:
            if weights := convert is convert_to_array and study.options.get("weights"):
                options["weights"] = list(weights.values())
            refit = study.fit(x, **options)
            assert_close(refit.log_likelihood, fit.log_likelihood)
            assert_close(refit.bic, fit.bic)
            assert refit.n_missing == fit.n_missing


def check_stream(study, model, directory, rng):
    frame = study.frame.iloc[: study.lengths[0]]
    expected = model.filter(frame, **study.input_options)
    if study.design.time != "none":
        frame, expected = (values[~study.is_blank[: len(frame)]] for values in (frame, expected))
    stream, boundaries = (
        model.stream(lag=1),
        [0, *np.sort(rng.choice(11, 4, replace=False) + 1), None],
    )
    for i, rows in enumerate(map(slice, boundaries[:-1], boundaries[1:], strict=True)):
        assert_close(stream.update(frame.iloc[rows], **study.input_options), expected[rows])
        stream.save(directory / "stream.json")
        stream = model.resume(directory / "stream.json") if i % 2 else copy.deepcopy(stream)
    assert_close(stream.final_log_likelihood, model.log_likelihood(frame, **study.input_options))
    assert_close(stream.smoothed[-1], expected[-1])


def check_estimator(study, model):
    if model.emissions.family not in ESTIMATORS or model.logit or model.end is not None:
        return
    (estimator_class, name), emissions = ESTIMATORS[model.emissions.family], model.emissions
    estimator = estimator_class(model.n_states, init_params="", n_iter=2, tol=-np.inf)
    estimator.startprob_, estimator.transmat_ = model.start, model.transitions
    setattr(estimator, name, next(iter(emissions.parameters.values())).reshape(model.n_states, -1))
    if emissions.family == "gaussian":
        estimator.covariance_type = "full" if "covariances" in emissions.parameters else "diag"
        estimator.covars_ = emissions.covariances
    x, lengths = study.frame[study.columns], study.lengths
    for candidate in estimator, clone(estimator), pickle.loads(pickle.dumps(estimator)):
        assert_close(candidate.score(x, lengths), model.log_likelihood(study.frame))
        assert_close(candidate.predict_proba(x, lengths), model.posteriors(study.frame))
    score = estimator.fit(x, lengths).score(x[study.columns[::-1]], lengths)
    assert_close(clone(estimator).score(x, lengths), score)


def check_persistence(study, fit, directory):
    """Check that saved and pickled models load, and keep their structure in a subsequent fit."""
    fit.model.save(directory / "model.json")
    continued_fit = kk.baum_welch(fit.model, study.frame, max_iter=25, **study.constraint_options)
    if fit.converged and not fit.separated_states:
        assert continued_fit.log_likelihood < fit.log_likelihood + 0.01
    assert continued_fit.n_parameters == fit.n_parameters
    for model in kk.load(directory / "model.json"), pickle.loads(pickle.dumps(fit)).model:
        assert (str(model), model.time_step) == (str(fit.model), fit.model.time_step)
        restored_fit = kk.baum_welch(model, study.frame, max_iter=1, **study.constraint_options)
        assert_close(restored_fit.history[0], continued_fit.history[0])
        assert restored_fit.n_parameters == fit.n_parameters
    continued_fit.model.save(directory / "model.json")
    kk.load(directory / "model.json")


@pytest.mark.parametrize("seed", SEEDS)
def test_fit_is_invariant_to_interface_layout_and_persistence(seed, tmp_path):
    study, rng = sample_study(seed), np.random.default_rng([seed, 3])
    print(study.design)
    fit = study.fit(study.frame)
    assert fit.stop_reason != "fell"
    check_counts(study, fit)
    check_interfaces(study, fit, tmp_path, rng)
    check_stream(study, fit.model, tmp_path, rng)
    check_estimator(study, fit.model)
    check_persistence(study, fit, tmp_path)


def test_sampled_designs_cover_every_feature_value():
    designs = [sample_study(seed).design for seed in SEEDS[:80]]
    expected_values = {
        "nesting": NESTINGS,
        "topology": TOPOLOGIES,
        "time": TIME_KINDS,
        "labels": LABEL_COVERAGES,
    }
    for name, expected in (expected_values | {"lags": [0, 1, 2]}).items():
        assert {getattr(design, name) for design in designs} == set(expected)


@pytest.mark.parametrize("seed", [1701, 2315, 2341])
def test_fit_converges_when_only_lag_filter_rounding_decreases_objective(seed):
    study = sample_study(seed)
    fit = study.fit(study.frame)
    assert fit.converged
    assert (np.diff(fit.history) >= 0).all()
