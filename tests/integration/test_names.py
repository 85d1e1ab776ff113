"""Labeled inputs are matched by name, not by position, and parameter names are consistent."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import kakure as kk
from kakure import estimators

START, TRANSITIONS, STATES = [0.8, 0.2], [[0.9, 0.1], [0.3, 0.7]], ["wake", "sleep"]
RNG = np.random.default_rng(0)
MOVEMENT_DATA = {
    "step": RNG.gamma(2, np.repeat([1, 9], 100)),
    "step.angle": RNG.vonmises(0, 2, 200),
}
FAMILIES = {"step": "gamma", "step.angle": "vonmises"}


@pytest.mark.parametrize("frame_type", [dict, pd.DataFrame, pl.DataFrame])
def test_log_likelihood_columns_match_states_by_name(frame_type):
    model, scores = (
        kk.HMM(START, TRANSITIONS, kk.LogLikelihoods(2), STATES),
        RNG.normal(size=(9, 2)),
    )
    frame = frame_type({"sleep": scores[:, 1], "other": RNG.normal(size=9), "wake": scores[:, 0]})
    assert_allclose(model.posteriors(frame), model.posteriors(scores))
    assert_allclose(
        model.reordered(STATES[::-1]).posteriors(frame)[:, ::-1], model.posteriors(scores)
    )
    row = {"sleep": scores[0, 1], "wake": scores[0, 0]}
    assert_allclose(model.stream().update(row), model.filter(scores)[0])


def test_covariates_with_model_names_match_by_name():
    model = kk.HMM([1], [[1]], kk.Linear(kk.Gaussian([0], [1]), [[1, 10]], ["a", "b"]))
    frame = {"x": [0.0], "b": [1.0], "c": [2.0]}
    actual = model.log_likelihood(frame, covariates=["b", "c"])
    assert actual == pytest.approx(stats.norm.logpdf(0, 12))


def test_labeled_parameters_align_by_state_and_symbol():
    transitions = pd.DataFrame(TRANSITIONS, STATES, STATES).iloc[::-1, ::-1]
    symbols = pd.DataFrame({"b": [0.4, 0.9], "a": [0.6, 0.1]})
    start = pd.Series(START, STATES)[::-1]
    model = kk.HMM(start, transitions, kk.Categorical(symbols, ["a", "b"]), STATES)
    assert_allclose([model.start, *model.transitions], [START, *TRANSITIONS])
    assert_allclose(model.emissions.probabilities[:, 0], [0.6, 0.1])
    assert_allclose(model.filter([None], start={"sleep": 0.9, "wake": 0.1}), [[0.1, 0.9]])


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame])
def test_estimator_reads_columns_by_name(frame_type):
    frame = frame_type({"a": RNG.normal(size=50), "b": RNG.normal(9, 1, 50)})
    estimator = estimators.GaussianHMM(1).fit(frame)
    assert list(estimator.feature_names_in_) == list(estimator.model_.columns) == ["a", "b"]
    assert estimator.score(frame[["b", "a"]]) == estimator.score(frame.to_numpy())
    with pytest.raises(kk.InputError, match='lacks the column "b"'):
        estimator.score(frame_type({"a": [0.0], "c": [9.0]}))
    estimator.set_params(init_params="").fit(frame[["b", "a"]])
    assert_allclose(estimator.means_, [[0, 9]], atol=0.5)


def test_baum_welch_stores_frame_columns_and_by_in_model():
    frame = pd.DataFrame({"a": RNG.normal(size=8), "b": RNG.normal(9, 1, 8), "id": list("pq") * 4})
    model = kk.HMM(START, TRANSITIONS, kk.Gaussian([[0, 9], [1, 8]], np.ones((2, 2))))
    fit = kk.baum_welch(model, frame, by="id", max_iter=1)
    assert fit.model.log_likelihood(frame[["id", "b", "a"]]) == pytest.approx(fit.log_likelihood)


def test_column_parameter_name_is_consistent_across_interfaces(tmp_path):
    fit = kk.fit(MOVEMENT_DATA, 2, FAMILIES, fixed={"step.angle.means": [0, 0]})
    fit.model.save(tmp_path / "model.json")
    names = ["step.means", "step.shapes", "step.angle.means", "step.angle.concentrations"]
    for model in fit.model, kk.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(fit.model)):
        assert list(model.emissions.parameters) == names
    intervals = fit.intervals()
    assert set(names) <= set(intervals) & set(str(fit).split())
    assert {row["parameter"] for row in intervals.records()} <= set(intervals)
    constrained_fit = kk.baum_welch(fit.model, MOVEMENT_DATA, fixed="step.means", max_iter=1)
    assert constrained_fit.n_parameters == fit.n_parameters


def test_model_without_columns_accepts_positional_parameter_names():
    emissions = kk.Independent([kk.Gamma([1, 9], [2, 2]), kk.VonMises([0, 0], [1, 1])])
    fit = kk.baum_welch(kk.HMM(START, TRANSITIONS, emissions), MOVEMENT_DATA, fixed="0.means")
    assert fit.model.emissions.parameters["step.means"].tolist() == [1, 9]


@pytest.mark.parametrize("topology", ["left-to-right", "banded"])
@pytest.mark.parametrize("label_fraction", [1, 0.3])
def test_fit_with_ordered_topology_infers_state_order_from_labels(topology, label_fraction):
    stages, rng = ["new", "worn", "cracked", "failed"], np.random.default_rng(0)
    path = np.repeat([0, 1, 2, 3], 20)
    labels = [stages[i] if rng.random() < label_fraction else None for i in path]
    fit = kk.fit(rng.normal(4 * path), labels=labels, topology=topology)
    assert list(fit.model.states) in (stages, stages[::-1] if topology == "banded" else stages)


def test_fit_rejects_labels_that_violate_topology_in_every_order():
    with pytest.raises(kk.InputError, match="topology forbids"):
        kk.fit([0.1, 1.2, 0.3], labels=list("aba"), topology="left-to-right")


@pytest.mark.parametrize("seed", range(3))
def test_states_with_equal_fixed_values_are_sorted_by_variance(seed):
    rng = np.random.default_rng(0)
    x = rng.normal(np.repeat([0, 0, 40], 200), np.repeat([9, 1, 3], 200))
    variances = kk.fit(x, 3, seed=seed, fixed={"means": [0, 40, 0]}).model.emissions.variances
    assert_allclose(np.sqrt(variances), [1, 3, 9], rtol=0.15)


def test_fit_of_frame_excludes_year_and_row_counter_columns():
    frame = pd.DataFrame({"row": range(50), "year": range(1950, 2000), "n": RNG.poisson(5, 50)})
    assert kk.fit(frame, 1, "poisson").model.columns == ("n",)
    model = kk.HMM([1], [[1]], kk.Poisson([5]))
    assert model.log_likelihood(frame) == model.log_likelihood(frame["n"])


def test_list_of_strings_is_read_as_character_sequences():
    model = kk.HMM([1], [[1]], kk.Categorical([[0.1, 0.2, 0.3, 0.4]], list("ACGT")))
    assert_allclose(model.log_likelihoods(["ACG", "T", "TT"]), np.log([0.006, 0.4, 0.16]))
    assert model.log_likelihood(["A", "C", "NA"], unseen="missing") == pytest.approx(np.log(0.02))


@pytest.mark.parametrize(
    ("x", "expected_suffix"),
    [
        (["up", "up", "level"], 'set unseen to "missing".'),
        (["up", "up", "Down"], 'Did you mean "down"?'),
        (["left", "right", "up"], "2 of the 3 values are unknown."),
    ],
)
def test_unknown_symbol_hint_suggests_unseen_option_only_if_rare(x, expected_suffix):
    with pytest.raises(kk.InputError) as error:
        kk.HMM([1], [[1]], kk.Categorical([[0.5, 0.5]], ["up", "down"])).log_likelihood(x)
    assert str(error.value).endswith(expected_suffix)


def test_labeled_constraints_and_priors_align_by_state():
    x, labels = RNG.normal(np.repeat([0, 3], 20)), np.repeat(["lo", "hi"], 20)
    by_state = pd.Series({"lo": 0.5, "hi": 3.5})
    for options in {"fixed": {"means": by_state}}, {"priors": {"means": kk.Prior(by_state, 1e9)}}:
        model = kk.fit(x, labels=labels, **options).model
        assert_allclose(model.reordered(["lo", "hi"]).emissions.means, [0.5, 3.5])
    refitted = kk.baum_welch(model, x, min_duration={"lo": 90, "hi": 1}).model
    assert refitted.reordered(["lo", "hi"]).durations[0] == pytest.approx(90)


def test_covariates_in_frame_list_or_row_match_by_name():
    model = kk.HMM([1], [[1]], kk.Linear(kk.Gaussian([0], [1]), [[1, 10]], ["a", "b"]))
    frame, expected = pd.DataFrame({"b": [1.0, 1.0], "a": [2.0, 2.0]}), stats.norm.logpdf(0, 12)
    actual = model.log_likelihood([np.zeros(2)] * 2, covariates=[frame] * 2)
    assert actual == pytest.approx(4 * expected)
    (stream := model.stream()).update(0.0, covariates=frame.iloc[0])
    assert stream.log_likelihood == pytest.approx(expected)
