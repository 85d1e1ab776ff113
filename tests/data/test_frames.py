"""A frame gives the same results as its arrays, row for row."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kakure as kk

TRANSITIONS = [[0.8, 0.2], [0.3, 0.7]]
EMISSIONS = kk.Gaussian([[0, 5], [2, 3]], [[1, 2], [1, 1]])
MODEL = kk.HMM([0.5, 0.5], TRANSITIONS, EMISSIONS, ["low", "high"], columns=["a", "b"], by="id")
X = MODEL.sample(90)[0]
LENGTHS = [40, 1, 49]
COLUMNS = {
    "b": X[:, 1],
    "id": np.repeat(["z", "x", "y"], LENGTHS),
    "a": X[:, 0],
    "t": np.arange(90),
}
FRAME_BUILDERS = [pd.DataFrame, pl.DataFrame, pa.table, dict, lambda c: pl.DataFrame(c).lazy()]


@pytest.mark.parametrize("build_frame", FRAME_BUILDERS)
def test_results_follow_input_order_for_shuffled_rows(build_frame):
    rows = np.random.default_rng(0).permutation(90)
    frame = build_frame({name: values[rows] for name, values in COLUMNS.items()})
    for method in MODEL.posteriors, MODEL.filter:
        assert_allclose(method(frame, time="t"), method(X, LENGTHS)[rows])
    path, expected = MODEL.viterbi(frame, time="t"), MODEL.viterbi(X, LENGTHS)
    assert_array_equal(path.states, expected.states[rows])
    assert sorted(map(list, path.split())) == sorted(map(list, expected.split()))


@pytest.mark.parametrize("build_frame", FRAME_BUILDERS)
def test_interleaved_groups_are_ordered_by_first_appearance(build_frame):
    rows = np.concatenate(list(map(np.arange, LENGTHS))).argsort(kind="stable")
    frame = build_frame({name: values[rows] for name, values in COLUMNS.items()})
    assert_allclose(MODEL.log_likelihoods(frame), MODEL.log_likelihoods(X, LENGTHS))
    assert MODEL.log_likelihood(build_frame(COLUMNS), by=None) == pytest.approx(
        MODEL.log_likelihood(X)
    )


def test_list_of_frames_is_matched_by_column_name():
    frame = pd.DataFrame(COLUMNS)
    parts = [frame[:45], frame[45:][["t", "a", "id", "b"]]]
    assert_allclose(MODEL.log_likelihoods(parts), MODEL.log_likelihoods(X, [40, 1, 4, 45]))
    without_key = [part.drop(columns="id") for part in parts]
    assert_allclose(MODEL.log_likelihoods(without_key), MODEL.log_likelihoods(X, [45, 45]))


def test_index_levels_serve_as_by_and_time():
    frame = pd.DataFrame(COLUMNS).set_index(["id", "t"])[::-1]
    assert_allclose(
        MODEL.posteriors(frame, by=["id"], time="t"), MODEL.posteriors(X, LENGTHS)[::-1]
    )


def test_weights_and_fixed_values_are_matched_by_name():
    options = {
        "by": "id",
        "family": {"a": "gaussian", "b": "student-t"},
        "fixed": {"a.means": [0, 2]},
    }
    fit_by_name = kk.fit(COLUMNS, 2, weights=pd.Series({"x": 1, "y": 2, "z": 3}), **options)
    assert (
        fit_by_name.log_likelihood
        == kk.fit(COLUMNS, 2, weights=[3, 1, 2], **options).log_likelihood
    )
    assert fit_by_name.model.emissions.parts[0].means.tolist() == [0, 2]


@pytest.mark.parametrize("argument", ["labels", "covariates"])
def test_per_sequence_values_are_rejected_for_interleaved_rows(argument):
    frame = {"id": [0, 1] * 3, "x": [0.1, 4.2, 0.3, 3.9, 0.2, 4.1]}
    with pytest.raises(kk.InputError, match=f"{argument}: the frame's rows are not in the order"):
        kk.fit(frame, 2, by="id", **{argument: [[0, 0, 1], [1, 1, 0]]})


def test_annotate_keeps_the_index():
    frame = pd.DataFrame(COLUMNS, index=np.arange(90)[::-1] * 10)
    result = MODEL.annotate(frame)
    assert result.index.equals(frame.index)
    assert result["state"].tolist() == MODEL.viterbi(X, LENGTHS).labels
    assert_allclose(result["p_high"], MODEL.posteriors(X, LENGTHS)[:, 1])
    assert "state" not in frame
    assert MODEL.annotate(pl.DataFrame(COLUMNS))["state"].to_list() == result["state"].tolist()


@pytest.mark.parametrize("build_frame", FRAME_BUILDERS)
def test_fit_stores_column_names_in_the_model(build_frame, tmp_path):
    fit = kk.fit(build_frame(COLUMNS), 2, by="id", time="t")
    fit.model.save(tmp_path / "m.json")
    model = kk.load(tmp_path / "m.json")
    assert (model.columns, model.by, model.time) == (("b", "a"), "id", "t")
    assert fit.log_likelihood == pytest.approx(
        kk.fit(X[:, ::-1], 2, lengths=LENGTHS).log_likelihood
    )
    assert model.log_likelihood(build_frame(dict(sorted(COLUMNS.items())))) == pytest.approx(
        fit.log_likelihood
    )


def test_independent_log_likelihood_is_the_sum_over_columns():
    words = kk.Categorical([[0.9, 0.1], [0.4, 0.6]], ["no", "yes"])
    parts = [kk.Poisson([1, 4]), words, kk.Gaussian([0, 1], [1, 2])]
    model = kk.HMM([1, 0], np.eye(2), kk.Independent(parts), columns=["n", "w", "v"])
    columns = {"v": [0.5, -1.0, 2.0], "w": ["yes", None, "no"], "n": [0, 3, 1]}
    terms = [
        kk.HMM([1, 0], np.eye(2), p).log_likelihood(columns[c])
        for p, c in zip(parts, "nwv", strict=True)
    ]
    for build_frame in FRAME_BUILDERS:
        assert model.log_likelihood(build_frame(columns)) == pytest.approx(sum(terms))


def test_mixed_columns_are_fitted_and_saved(tmp_path):
    words = kk.Categorical([[0.9, 0.1], [0.2, 0.8]], ["no", "yes"])
    true_model = kk.HMM(
        [1, 0], TRANSITIONS, kk.Independent([kk.Poisson([1, 6]), words]), columns=["n", "w"]
    )
    x, _ = true_model.sample(800)
    frame = pd.DataFrame({"w": x[:, 1], "n": x[:, 0].astype(int), "other": 0})
    fit = kk.fit(frame, 2, {"n": "poisson", "w": None})
    assert fit.log_likelihood == pytest.approx(
        kk.baum_welch(true_model, frame).log_likelihood, abs=1e-3
    )
    assert "w (categorical): Symbol probabilities" in str(fit)
    fit.model.save(tmp_path / "m.json")
    assert kk.load(tmp_path / "m.json").log_likelihood(frame) == fit.model.log_likelihood(frame)


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint16", "float16", ">f8"])
def test_compact_dtypes_and_memory_maps_are_summed_in_float64(dtype, tmp_path):
    values = np.random.default_rng(0).integers(0, 100, 5000)
    np.save(tmp_path / "x.npy", values.astype(dtype))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    for emissions in kk.Poisson([30, 70]), kk.Gaussian([30, 70], [400, 400]):
        model = kk.HMM([0.5, 0.5], TRANSITIONS, emissions)
        assert model.log_likelihood(mapped) == model.log_likelihood(values.astype(float))


@pytest.mark.parametrize(
    "build_series", [pd.Series, pl.Series, pa.array, lambda v: pd.Series(v, dtype="category")]
)
def test_series_is_one_sequence(build_series, fraction_model):
    model = kk.HMM(
        fraction_model.start,
        fraction_model.transitions,
        kk.Categorical(fraction_model.emissions.probabilities, ["a", "b"]),
    )
    assert np.exp(model.log_likelihood(build_series(["a", None, "b"]))) == pytest.approx(257 / 1024)


def test_time_column_accepts_dates_and_numeric_strings():
    days = np.datetime64("2020-01-01") + np.arange(90)
    for times in days, days.astype(str), np.arange(90).astype(str):
        frame = pd.DataFrame(COLUMNS | {"t": times})[::-1]
        assert_allclose(MODEL.posteriors(frame, time="t"), MODEL.posteriors(X, LENGTHS)[::-1])


@pytest.mark.parametrize("build_frame", FRAME_BUILDERS[:4])
@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"by": "ID2"}, 'by: the frame has no column "ID2"'),
        ({"id": [None] + ["x"] * 89}, {}, 'by: row 0: "id" is missing'),
        ({"t": [0, *range(89)]}, {"time": "t"}, "row 1: an earlier row of its sequence has the"),
        ({"t": ["1/2/20"] * 90}, {"time": "t"}, "must hold numbers, or dates"),
        ({"b": [1.0] * 50 + [np.inf] * 40}, {}, r'row 50 \(id "y"\), column "b": inf'),
        ({}, {"lengths": [90]}, "either lengths= or by="),
    ],
)
def test_invalid_frame_error_reports_row_and_column(build_frame, change, options, message):
    with pytest.raises(kk.InputError, match=message):
        MODEL.viterbi(build_frame(COLUMNS | change), **options)


@pytest.mark.parametrize(
    "other",
    [np.datetime64("2020-01-01") + np.arange(90), np.arange(90), [f"row {i}" for i in range(90)]],
)
def test_fit_excludes_date_and_identifier_columns(other):
    assert kk.fit(pd.DataFrame({"a": X[:, 0], "other": other}), 2).model.columns == ("a",)


def test_absent_column_error_reports_its_name():
    with pytest.raises(kk.InputError, match='no column "b"'):
        MODEL.viterbi(pd.DataFrame(COLUMNS).drop(columns="b"))


def build_composite_key_columns():
    """Return interleaved columns in which only both keys together distinguish the sequences."""
    keys = {"id": np.repeat(["z", "z", "x"], LENGTHS), "day": np.repeat([2, 1, 2], LENGTHS)}
    rows = np.concatenate(list(map(np.arange, LENGTHS))).argsort(kind="stable")
    return {name: values[rows] for name, values in (keys | {"a": X[:, 0], "b": X[:, 1]}).items()}


@pytest.mark.parametrize(
    "build_frame", [*FRAME_BUILDERS, lambda c: pd.DataFrame(c).set_index(["id", "day"])]
)
def test_composite_key_distinguishes_sequences(build_frame):
    actual = MODEL.log_likelihoods(build_frame(build_composite_key_columns()), by=["id", "day"])
    assert_allclose(actual, MODEL.log_likelihoods(X, LENGTHS))


def test_fit_stores_composite_key_and_excludes_it_from_features(tmp_path):
    frame, weights = (
        pd.DataFrame(build_composite_key_columns()),
        {("x", 2): 3, ("z", 1): 2, ("z", 2): 1},
    )
    kk.fit(frame, 2, by=["id", "day"], weights=weights).model.save(tmp_path / "model.json")
    model, expected = (
        kk.load(tmp_path / "model.json"),
        kk.fit(X, 2, lengths=LENGTHS, weights=[1, 2, 3]),
    )
    assert (model.columns, model.by) == (("a", "b"), "id & day")
    assert_allclose(model.log_likelihoods(frame), expected.model.log_likelihoods(X, LENGTHS))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"by": ["id", "dya"]}, 'by: the frame has no column "dya"'),
        ({}, {"by": ["id", "id"]}, "names a column twice"),
        ({}, {"by": []}, "by: expected one column"),
        ({}, {"by": ["id", "R & D"]}, 'rename "R & D"'),
        ({}, {"time": ["id", "day"]}, "time: expected one column"),
        ({"day": [1.0] * 89 + [np.nan]}, {}, 'by: row 89: "day" is missing'),
        ({"day": [1] * 5}, {}, 'column "day" has 5 rows'),
        ({"a": [0, np.inf] + [0] * 88}, {}, r"row 1 \(id & day \('z', 1\)\)"),
    ],
)
def test_invalid_composite_key_error_reports_the_column(change, options, message):
    with pytest.raises(kk.InputError, match=message):
        MODEL.log_likelihood(
            build_composite_key_columns() | change, **{"by": ["id", "day"]} | options
        )


@pytest.mark.parametrize("form", ["array", "pandas", "polars", "polars enum", "arrow"])
@pytest.mark.parametrize("first_symbol", [None, "a"])
def test_long_text_column_gives_the_result_of_a_list(form, first_symbol):
    symbols = ["a", "ab", "b", "\u00e9t\u00e9", "a b"]
    emissions = kk.Categorical([[0.1, 0.2, 0.3, 0.15, 0.25], [0.4, 0.3, 0.1, 0.1, 0.1]], symbols)
    model = kk.HMM([0.5, 0.5], TRANSITIONS, emissions)
    words = [first_symbol, *model.sample(6000)[0].tolist()]

    def build_input(words):
        return {
            "array": lambda: np.array(words),
            "pandas": lambda: pd.DataFrame({"w": pd.Series(words, dtype="string")}),
            "polars": lambda: pl.DataFrame({"w": words}),
            "polars enum": lambda: pl.DataFrame({"w": words}).cast(pl.Enum([*symbols, "c", "d"])),
            "arrow": lambda: pa.table({"w": words}),
        }[form]()

    assert model.log_likelihood(build_input(words)) == model.log_likelihood(words)
    assert kk.fit(build_input(words), 1).model.emissions.symbols == tuple(sorted(symbols))
    with pytest.raises(kk.InputError, match=r'6001.*"c" is not one'):
        model.log_likelihood(build_input([*words, "c"]))


@pytest.mark.parametrize("build_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_annotate_writes_mixed_names_as_text(build_frame):
    model = kk.HMM([0.5, 0.5], TRANSITIONS, kk.Gaussian([0, 9], [1, 1]), ["calm", 1])
    annotated = model.annotate(build_frame({"x": [0.0, 9.0]}))
    assert np.asarray(annotated["state"]).tolist() == ["calm", "1"]
    with pytest.raises(kk.InputError, match="look the same"):
        model.renamed(["1", 1]).annotate(build_frame({"x": [0.0]}))


def test_missing_key_in_index_reports_its_row():
    frame = pd.DataFrame({"id": pd.array(["a", None], "string"), "a": 1.0, "b": 2.0})
    with pytest.raises(kk.InputError, match='row 1: "id" is missing'):
        MODEL.log_likelihood(frame.set_index("id"))


def test_invalid_observation_error_has_structured_fields():
    with pytest.raises(kk.InputError) as caught:
        MODEL.viterbi(COLUMNS | {"b": [1.0] * 50 + [np.inf] * 40})
    location = caught.value.location
    assert caught.value.argument == "x"
    assert (location.row, location.group, location.column) == (50, ("id", "y"), "b")


def test_absent_column_in_a_list_of_frames_reports_the_frame():
    frame = pd.DataFrame(COLUMNS)
    with pytest.raises(kk.InputError, match='x: frame 1: the frame has no column "a"'):
        MODEL.viterbi([frame, frame.drop(columns="a")])
