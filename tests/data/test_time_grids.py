"""A row that is absent from a grid of times is a missing step, and a time index orders rows."""

import json
import pickle
from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from combinations import to_dense
from model_cases import MODEL_KINDS, build_enumeration_case
from numpy.testing import assert_allclose
from scipy import stats

import kakure as kk
from kakure import estimators
from kakure.data import time_grid

TRANSITIONS = np.array([[0.9, 0.1], [0.3, 0.7]])
MODEL = kk.HMM([0.8, 0.2], TRANSITIONS, kk.Gaussian([0, 3], [1, 1]))
X = MODEL.sample(60, seed=3)[0]
IS_KEPT = ~np.isin(np.arange(60), [5, 6, 7, 20, 41, 42])
WITH_NAN = np.where(IS_KEPT, X, np.nan)
JITTER = np.random.default_rng(0).uniform(-2, 2, 60)


def build_dates(frequency, start="2021-01-31", **options):
    return pd.date_range(start, periods=60, freq=frequency, **options)


@pytest.mark.parametrize(
    ("times", "step"),
    [
        (np.arange(60), 1),
        (1900 + 5 * np.arange(60), 5),
        (0.1 * np.arange(60), 0.1),
        (60 * np.arange(60) + JITTER, 60),
        (1_700_000_000_000_000_000 + 100 * np.arange(60), 100),
        (build_dates("15min"), "15 minutes"),
        (build_dates("20ms"), "20 milliseconds"),
        (build_dates("D"), "1 day"),
        (build_dates("D", "2021-03-01", tz="Europe/London"), "1 day"),
        (build_dates("W-FRI"), "1 week"),
        (build_dates("28D"), "4 weeks"),
        (build_dates("30D"), "30 days"),
        (build_dates("ME"), "1 month"),
        (build_dates("BME"), "1 month"),
        (build_dates("QS"), "3 months"),
        (build_dates("YE"), "1 year"),
        (build_dates("h") - pd.Timestamp("2021"), "1 hour"),
        (build_dates("MS").strftime("%Y%m").astype(int), "1 month"),
        (build_dates("D").strftime("%Y%m%d").astype(int), "1 day"),
    ],
)
def test_absent_rows_of_a_grid_are_missing_steps(times, step):
    frame = pd.DataFrame({"t": times, "x": X})[IS_KEPT]
    assert MODEL.log_likelihood(frame, time="t") == pytest.approx(MODEL.log_likelihood(WITH_NAN))
    fit = kk.baum_welch(MODEL, frame, time="t", max_iter=1)
    assert (fit.model.time_step, fit.n_missing, fit.n_steps) == (step, 6, 54)
    assert f"Time step: {step}." in str(fit)


@pytest.mark.parametrize(
    "times",
    [
        build_dates("B"),
        build_dates("B", tz="Asia/Tokyo"),
        build_dates("B", "2021-03-01 20:00", tz="America/New_York"),
        build_dates("B") - pd.Timedelta(days=1),
        build_dates("B")[:59].union(pd.to_datetime(["2021-03-06"])),
        1980 + np.arange(60) // 12 + (1 + np.arange(60) % 12) / 100,
        19801 + np.arange(60) // 4 * 10 + np.arange(60) % 4,
        build_dates("15min").strftime("%H%M").astype(int),
        build_dates("W").strftime("%G%V").astype(int),
        np.random.default_rng(0).exponential(size=60).cumsum(),
        np.resize([5, 5, 5, 7, 7, 10], 60).cumsum(),
    ],
)
def test_business_days_and_irregular_times_are_consecutive_steps(times):
    frame = pd.DataFrame({"t": times, "x": X})[IS_KEPT]
    assert MODEL.log_likelihood(frame, time="t") == MODEL.log_likelihood(X[IS_KEPT])
    assert kk.fit(frame, 1, time="t").model.time_step == "rows"


@pytest.mark.parametrize(
    "step", ["30 min", "0.5 hours", "30 Minutes", timedelta(minutes=30), np.timedelta64(1800, "s")]
)
def test_explicit_time_step_overrides_the_inferred_one(step):
    frame, interleaved = pd.DataFrame({"t": build_dates("h"), "x": X}), np.full(119, np.nan)
    interleaved[::2] = X
    actual = MODEL.log_likelihood(frame, time="t", time_step=step)
    assert actual == pytest.approx(MODEL.log_likelihood(interleaved))


@pytest.mark.parametrize(
    ("times", "step", "message"),
    [
        ([1, 2, 3], 0, "expected a positive number"),
        ([1, 2, 3], "1 fortnight", "expected a positive number"),
        ([1, 2, 3], "1 day", "the times are numbers"),
        (build_dates("D")[:3], 1, "need a duration"),
        ([0, 10, 11], 10, "row 2: the time is less than half a step"),
        ([0, 1, 1e30], 1, "row 2: the time is over"),
        (None, 5, "x has no times"),
    ],
)
def test_unusable_time_step_is_rejected(times, step, message):
    x, time = (X[:3], None) if times is None else ({"t": times, "x": X[:3]}, "t")
    with pytest.raises(kk.InputError, match=message):
        MODEL.log_likelihood(x, time=time, time_step=step)


def test_stored_step_applies_to_later_data_and_version_1_means_rows(tmp_path):
    model = kk.baum_welch(MODEL, {"t": np.arange(60), "x": X}, time="t", max_iter=0).model
    model.save(path := tmp_path / "model.json")
    sparse = {"t": [0, 2, 4], "x": X[:3]}
    expected = MODEL.log_likelihood([X[0], None, X[1], None, X[2]])
    assert kk.load(path).log_likelihood(sparse) == pytest.approx(expected)
    document = json.loads(path.read_text())
    del document["time_step"]
    path.write_text(json.dumps(document | {"version": 1}))
    assert kk.load(path).log_likelihood(sparse) == MODEL.log_likelihood(X[:3])


def test_one_late_row_leaves_the_grid_intact():
    times = np.delete(np.arange(400.0), [50, 51, 52])
    times[200] += 0.25
    fit = kk.baum_welch(MODEL, {"t": times, "x": np.resize(X, 397)}, time="t", max_iter=0)
    assert (fit.model.time_step, fit.n_missing) == (1, 3)


@pytest.mark.parametrize("kind", [kind for kind in MODEL_KINDS if kind not in ("given", "labels")])
def test_best_paths_differ_in_the_rows_that_are_present(kind):
    case, times = build_enumeration_case(kind), [0, 1, 2, 5, 6]
    options = {name: [name] for name in case.per_step} | {"time": "t"}
    present_rows = pd.DataFrame({"x": case.x} | case.per_step).iloc[times]
    all_rows = present_rows.reindex(range(7)).reset_index(names="t")
    expected = {}
    for path in case.model.best_paths(all_rows, 3**7, **options):
        expected.setdefault(tuple(path.states[times]), path.log_probability)
    paths = case.model.best_paths(present_rows.reset_index(names="t"), 6, **options)
    assert len({tuple(path.states) for path in paths}) == min(6, len(expected))
    assert_allclose([path.log_probability for path in paths], list(expected.values())[:6])
    assert_allclose([expected[tuple(path.states)] for path in paths], list(expected.values())[:6])


def test_model_stores_that_the_time_index_is_ignored(tmp_path):
    series = pd.Series(X, build_dates("D")[:30].repeat(2)).sample(frac=1, random_state=0)
    fit = kk.select(series, [1, 2], held_out=series, time=None).best
    fit.model.save(tmp_path / "model.json")
    assert kk.load(tmp_path / "model.json").log_likelihood(series) == pytest.approx(
        fit.log_likelihood
    )


def test_labels_with_the_same_index_are_aligned_in_panels_and_lists():
    index = pd.MultiIndex.from_product([["a", "b"], build_dates("D")[:30]], names=["id", "t"])
    frame, labels = pd.DataFrame({"x": X}, index), pd.Series(X > 1.5, index).astype(int)
    expected = MODEL.log_likelihood(frame, by="id", labels=labels)
    assert MODEL.log_likelihood(frame, by="id", labels=labels[::-1]) == expected
    series, reversed_labels = ([s[id] for id in "ab"] for s in (frame["x"], labels[::-1]))
    assert MODEL.log_likelihood(series, labels=reversed_labels) == pytest.approx(expected)


def test_dwell_times_are_not_biased_by_absent_rows():
    true_model = kk.HMM([1, 0], [[0.95, 0.05], [0.05, 0.95]], MODEL.emissions)
    frame = pl.DataFrame({"t": np.arange(40_000), "x": true_model.sample(40_000)[0]})
    frame = frame.filter(np.random.default_rng(0).random(40_000) < 0.6)
    assert_allclose(kk.fit(frame, 2, time="t").model.durations, 20, rtol=0.08)


@pytest.mark.parametrize("kind", [kind for kind in MODEL_KINDS if kind not in ("given", "labels")])
def test_matrix_power_equals_missing_steps(kind, layout, force_matrix_powers, tmp_path):
    case, times = build_enumeration_case(kind), np.array([0, 1, 2, 9, 10, 14, 15])
    model, columns = case.model, {"x": case.x} | case.per_step
    options = {name: [name] for name in case.per_step} | {"time": "t"}
    present_rows = pd.DataFrame(columns, times)
    all_rows = present_rows.reindex(range(16)).reset_index(names="t")
    present_rows = present_rows.reset_index(names="t")
    for method in "filter", "posteriors":
        actual, expected = (getattr(model, method)(x, **options) for x in (present_rows, all_rows))
        assert_allclose(actual, expected[times], atol=1e-10)
    for method in "log_likelihood", "expected_transitions":
        actual, expected = (getattr(model, method)(x, **options) for x in (present_rows, all_rows))
        assert_allclose(to_dense(actual), to_dense(expected), atol=1e-10)
    actual, expected = (model.viterbi(x, **options) for x in (present_rows, all_rows))
    assert actual.log_probability == pytest.approx(expected.log_probability)
    assert actual.states.tolist() == expected.states[times].tolist()
    scores = [model.predictive_log_likelihoods(x, **options) for x in (present_rows, all_rows)]
    assert_allclose(scores[0].cumsum(), scores[1].cumsum()[times], rtol=0, atol=1e-12)
    assert_allclose(*(kk.residuals(model, x, **options)[-2:] for x in (present_rows, all_rows)))
    paths, posteriors = (
        model.sample_paths(present_rows, 4000, **options),
        model.posteriors(present_rows, **options),
    )
    assert_allclose((paths[:, :, None] == range(3)).mean(axis=0), posteriors, atol=0.04)
    assert model.posterior_decode(present_rows, legal=True, **options).log_probability > -np.inf
    stream, batch_stream = model.stream(lag=2), model.stream(lag=2)
    for row in range(len(present_rows)):
        stream.update(present_rows[row : row + 1], **options)
        stream.save(tmp_path / "stream.json")
        stream = model.resume(tmp_path / "stream.json")
    batch_stream.update(all_rows, **options)
    assert (stream.n_steps, stream.log_likelihood) == pytest.approx(
        (16, batch_stream.log_likelihood)
    )
    assert_allclose(stream.smoothed, batch_stream.smoothed, atol=1e-10)


@pytest.mark.parametrize("gap", [10**6, 10**15])
def test_gap_of_any_length_restarts_from_the_stationary_distribution(gap):
    frame = {"t": np.r_[np.arange(30), gap + np.arange(30)], "x": X}
    expected = MODEL.log_likelihood(X[:30]) + MODEL.log_likelihood(X[30:], start=[0.75, 0.25])
    assert MODEL.log_likelihood(frame, time="t") == pytest.approx(expected, rel=1e-12)
    counts = MODEL.expected_transitions(frame, time="t")
    assert_allclose(counts / gap, [[0.75], [0.25]] * TRANSITIONS, rtol=1e-3)
    assert len(MODEL.annotate(frame, time="t")["state"]) == 60


def test_long_gap_keeps_a_state_whose_probability_underflows():
    model = kk.HMM([1, 0], [[0.5, 0.5], [0, 1]], kk.Poisson([5, 0]))
    expected = 2 * stats.poisson.logpmf(1, 5) + 10**9 * np.log(0.5)
    actual = model.log_likelihood({"t": [0, 10**9], "x": [1, 1]}, time="t", time_step=1)
    assert actual == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    "options", [{}, {"transition_covariates": "z"}, {"lags": 1}, {"start": "stationary"}]
)
def test_fit_with_matrix_powers_reaches_the_optimum_of_missing_steps(options, monkeypatch):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"t": np.arange(900), "x": MODEL.sample(900)[0], "z": rng.normal(size=900)}
    )
    frame, options = frame[frame["t"] % 30 < 18], options | {"time": "t", "columns": ["x"]}
    expected = kk.fit(frame, 2, **options)
    monkeypatch.setattr(time_grid, "_MIN_INSERTED", 0)
    monkeypatch.setattr(time_grid, "_INSERTED_PER_ROW", 0)
    actual = kk.fit(frame, 2, **options)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-4)
    assert (actual.n_missing, actual.bic) == pytest.approx((expected.n_missing, expected.bic))
    errors = [fit.intervals()["transitions"].error for fit in (actual, expected)]
    assert_allclose(*errors, rtol=0.01)
    assert_allclose(actual.bootstrap(39)["transitions"].error, errors[1], rtol=0.5)


def test_baum_welch_does_not_stall_on_a_huge_gap():
    x = MODEL.sample(2000)[0]
    frame = {"t": np.arange(2000) + 10**12 * (np.arange(2000) >= 1000), "x": x}
    initial = kk.HMM([0.5, 0.5], np.full((2, 2), 0.5), MODEL.emissions)
    fit = kk.baum_welch(initial, frame, time="t")
    assert fit.converged
    assert_allclose(fit.model.transitions, kk.baum_welch(initial, x).model.transitions, atol=3e-3)


@pytest.mark.parametrize(
    "index",
    [
        build_dates("D"),
        build_dates("h", tz="Asia/Tokyo"),
        build_dates("ME").to_period(),
        build_dates("D") - pd.Timestamp("2021"),
        pd.Index(build_dates("D").date),
        pd.MultiIndex.from_arrays([["a"] * 60, build_dates("D")]),
    ],
)
def test_time_index_orders_rows_and_defines_a_grid(index):
    series, expected = pd.Series(X, index)[IS_KEPT][::-1], MODEL.filter(WITH_NAN)[IS_KEPT][::-1]
    for x in series, series.to_frame("x"), [series], [series.to_frame("x")]:
        assert_allclose(MODEL.filter(x), expected)
    assert_allclose(MODEL.filter(series, time=None), MODEL.filter(series.to_numpy()))
    assert_allclose(MODEL.forecast(series, 2).states, MODEL.forecast(WITH_NAN, 2).states)


def test_index_may_repeat_a_time_only_if_it_is_sorted():
    series = pd.Series(X, build_dates("D")[:30].repeat(2))
    assert_allclose(MODEL.filter(series[::-1])[::-1], MODEL.filter(X))
    with pytest.raises(kk.InputError, match=r"same time in the index.*time=None"):
        MODEL.filter(series.sample(frac=1, random_state=0))


def test_covariates_with_the_same_times_are_aligned_to_the_observations():
    x, z = pd.Series(X, build_dates("D")), pd.Series(JITTER, build_dates("D"))
    model = kk.HMM([1], [[1]], kk.Linear(kk.Gaussian([0], [1]), [[2]]))
    expected = stats.norm.logpdf(X, 2 * JITTER).sum()
    assert model.log_likelihood(x[::-1], covariates=z) == pytest.approx(expected)


def test_estimator_reads_a_time_index_as_the_native_model_does():
    frame = pd.DataFrame({"x": X}, build_dates("D"))[IS_KEPT][::-1]
    estimator, expected = (
        estimators.GaussianHMM(2).fit(frame),
        estimators.GaussianHMM(2).fit(WITH_NAN),
    )
    assert_allclose(estimator.transmat_, expected.transmat_)
    assert_allclose(
        estimator.score_samples(frame)[1][::-1], expected.predict_proba(WITH_NAN)[IS_KEPT]
    )
    assert estimator.score(frame) == estimator.model_.log_likelihood(frame)
    assert estimator.model_.time_step == "1 day"
    classifier = estimators.HMMClassifier(estimators.GaussianHMM(2)).fit([frame, frame + 9], [0, 1])
    assert_allclose(classifier.estimators_[0].transmat_, expected.transmat_)
    assert classifier.predict([frame + 9]).tolist() == [1]


def test_stream_rejects_earlier_time_also_after_resuming(tmp_path):
    model = kk.HMM([0.8, 0.2], TRANSITIONS, MODEL.emissions, columns=["x"], time="t")
    stream = model.stream()
    stream.update({"t": "2021-01-05", "x": 0.1})
    stream.save(tmp_path / "stream.json")
    for candidate in (
        stream,
        model.resume(tmp_path / "stream.json"),
        pickle.loads(pickle.dumps(stream)),
    ):
        for time in "2021-01-05", "2021-01-03", 7:
            with pytest.raises(kk.InputError, match="is not later than 2021-01-05"):
                candidate.update({"t": time, "x": 3.1})
        assert candidate.n_steps == 1


def test_stream_infers_the_grid_from_the_index_of_single_rows():
    model = kk.HMM([0.8, 0.2], TRANSITIONS, MODEL.emissions, columns=["x"])
    frame = pd.DataFrame({"x": X}, build_dates("D", "2021-01-02"))[IS_KEPT]
    for rows in frame.itertuples(), (row for _, row in frame.iterrows()):
        assert_allclose(list(map(model.stream().update, rows)), model.filter(WITH_NAN)[IS_KEPT])


def test_missing_transition_covariate_is_rejected_after_the_first_step():
    model = build_enumeration_case("logit").model
    stream = model.stream()
    stream.update(0.5, transition_covariates=[np.nan])
    with pytest.raises(kk.InputError, match="is missing"):
        stream.update(0.5, transition_covariates=[np.nan])
    with pytest.raises(kk.InputError, match="is missing"):
        stream.forecast(1, future_transition_covariates=[np.nan])


@pytest.mark.parametrize("step", [5, 0.25, "1 day", "3 months", "15 minutes", "20 milliseconds"])
def test_sample_times_lie_on_the_grid(step):
    frame = {"t": time_grid.build_sample_times(step, 60), "x": X}
    assert kk.baum_welch(MODEL, frame, time="t", max_iter=0).model.time_step == step
