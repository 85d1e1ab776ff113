"""Every frame library and column type gives the same result."""

import datetime
import decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import kakure as kk
from kakure.data.frames import FrameAdapter
from kakure.data.values import attach_symbols

TRANSITIONS = [[0.9, 0.1], [0.3, 0.7]]
SYMBOL_MODEL = kk.HMM([0.5, 0.5], TRANSITIONS, kk.Categorical([[0.8, 0.2], [0.3, 0.7]], "ab"))
NUMBER_MODEL = kk.HMM([0.5, 0.5], TRANSITIONS, kk.Gaussian([0, 3], [1, 1]))
CONTAINERS = {
    "table": lambda table: table,
    "chunks": lambda table: pa.concat_tables([table[:2], table[2:]]),
    "batch": lambda table: table.to_batches()[0],
    "pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
}
ENCODINGS = {
    "plain": lambda array: array,
    "view": lambda array: array.cast(pa.string_view()),
    "dictionary": lambda array: array.dictionary_encode(),
    "dictionary of views": lambda array: array.cast(pa.string_view()).dictionary_encode(),
    "run ends": pc.run_end_encode,
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("repeats", [1, 2000])
def test_arrow_encodings_give_the_result_of_lists(container, encoding, repeats):
    columns = {"x": ["b", None, "a", "a", None] * repeats, "id": list("ppqpq") * repeats}
    table = pa.table({name: ENCODINGS[encoding](pa.array(v)) for name, v in columns.items()})
    actual = SYMBOL_MODEL.log_likelihoods(CONTAINERS[container](table), by="id")
    np.testing.assert_array_equal(actual, SYMBOL_MODEL.log_likelihoods(columns, by="id"))


@pytest.mark.parametrize(
    "build_frame",
    [
        lambda values: pa.table({"x": pa.array(values).dictionary_encode()}),
        lambda values: pa.table({"x": pa.array(values, pa.decimal128(9, 2))}),
        lambda values: pd.DataFrame({"x": pd.array(values, "Int64")}),
        lambda values: pd.DataFrame({"x": pd.array(values, "int64[pyarrow]")}),
        lambda values: pl.DataFrame({"x": values}).cast(pl.Decimal(9, 2)),
        lambda values: duckdb.connect().from_arrow(pa.table({"x": values})),
        lambda values: {"x": [value and decimal.Decimal(value) for value in values]},
    ],
)
def test_null_among_numbers_is_missing(build_frame):
    actual = NUMBER_MODEL.log_likelihood(build_frame([3, None, 0, 3]))
    assert actual == NUMBER_MODEL.log_likelihood([3, np.nan, 0, 3])


@pytest.mark.parametrize(
    "build_frame",
    [
        lambda frame: frame,
        lambda frame: frame.set_index("t"),
        lambda frame: frame.astype({"t": object}),
        lambda frame: frame.astype({"t": str}),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        pl.from_pandas,
        pa.table,
    ],
)
def test_zoned_times_are_utc_instants_with_nanoseconds(build_frame):
    expected = np.datetime64("2021-10-31T00:30", "ns") + np.array([1, 3600 * 10**9], "m8[ns]")
    times = pd.to_datetime(expected, utc=True).tz_convert("Europe/London")
    actual = FrameAdapter(build_frame(pd.DataFrame({"t": times, "x": 0.5}))).get_times("t")
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pd.period_range("2020-12", periods=2, freq="M"), np.array(["2020-12", "2021-01"], "M8")),
        ([datetime.date(2020, 1, 2)], np.array(["2020-01-02"], "M8")),
        (pd.Series([datetime.timedelta(hours=1)], dtype=object), np.array([1], "m8[h]")),
        (pd.Categorical(["10", "9"]), np.array([10, 9])),
        (np.array([2, 1], np.uint8), np.array([2, 1])),
    ],
)
def test_times_have_a_numpy_dtype(values, expected):
    actual = FrameAdapter(pd.DataFrame({"t": values})).get_times("t")
    assert actual.dtype.kind == expected.dtype.kind
    np.testing.assert_array_equal(actual, expected)


def test_list_of_frames_joins_columns_with_different_codes():
    frames = [{"x": attach_symbols(np.array([0, 0, 1]), symbols)} for symbols in ("ab", "ba")]
    assert SYMBOL_MODEL.log_likelihood(frames) == SYMBOL_MODEL.log_likelihood(["aab", "bba"])


def test_null_of_a_chunked_dictionary_array_is_missing():
    model = kk.HMM([1], [[1]], kk.Categorical([[0.25, 0.75]], symbols=["a", "b"]))
    x = pa.chunked_array([pa.array(["a", None, "b"]).dictionary_encode()])
    assert model.log_likelihood(x) == pytest.approx(np.log(0.25 * 0.75))
    assert model.log_likelihood([x, x]) == pytest.approx(2 * np.log(0.25 * 0.75))


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("keys", [["b", "b", "a", "b", "c"], [5, 5, -1, 5, 0]])
@pytest.mark.parametrize("repeat_count", [1, 300])
def test_group_rows_of_short_or_long_frame_orders_keys_by_appearance(
    frame_type, keys, repeat_count
):
    column = keys * repeat_count
    names, lengths, rows = FrameAdapter(frame_type({"id": column})).group_rows("id", len(column))
    assert names == [keys[0], keys[2], keys[4]]
    assert lengths.tolist() == [3 * repeat_count, repeat_count, repeat_count]
    assert rows.tolist() == sorted(range(len(column)), key=lambda row: names.index(column[row]))
