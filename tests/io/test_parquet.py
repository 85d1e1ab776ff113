"""The columns of Parquet files pass through `decode` unchanged."""

import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import kakure as kk
from kakure import io

MODEL = kk.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], kk.Gaussian([0, 9], [1, 1]), columns=["T"])
TABLE = pa.table(
    {
        "nested": [{"T": [1], "b": 2}, None],
        "t": [9.0, 0.0],
        "T": [0.0, 9.0],
        "zoned": pa.array([300, 100], pa.timestamp("ns", "Asia/Tokyo")),
        "duration": pa.array([5, 2], pa.duration("ms")),
        "category": pa.array(["a", None]).dictionary_encode(),
        "amount": [decimal.Decimal("1.10"), None],
        "half": np.array([1, 2], np.float16),
    }
)


@pytest.fixture(autouse=True)
def save_inputs(run_cli):
    MODEL.save("m.json")
    pq.write_table(TABLE, "a.parquet")


@pytest.mark.parametrize("copy_count", [1, 2])
def test_columns_keep_their_names_types_and_values(run_cli, copy_count):
    run_cli(f"decode m.json {'a.parquet ' * copy_count} -o out.parquet")
    actual = pq.read_table("out.parquet")
    assert actual.select(TABLE.column_names).equals(pa.concat_tables([TABLE] * copy_count))
    assert actual["state"].to_pylist() == [0, 1] * copy_count


def test_names_differing_in_case_remain_distinct(run_cli):
    assert io.mapped("a.parquet", ["T", "t"])[0].tolist() == [[0, 9], [9, 0]]
    pq.write_table(TABLE.select(["T", "t"]), "b.parquet")
    run_cli("decode m.json a.parquet b.parquet -o out.csv")
    assert pd.read_csv("out.csv")[["t", "T"]].to_numpy().tolist() == [[9, 0], [0, 9]] * 2


@pytest.mark.parametrize("name", ["zoned", "duration"])
def test_time_column_keeps_its_type(name):
    actual, expected = io.read("a.parquet", "T", time=name)[name], TABLE[name].to_numpy()
    assert (actual.dtype, actual.tolist()) == (expected.dtype, expected.tolist())


def test_pandas_index_is_preserved(run_cli):
    frame = pd.DataFrame({"T": [0.0, 9.0]}, pd.date_range("2021", periods=2, tz="CET", name="day"))
    frame.to_parquet("b.parquet")
    run_cli("decode m.json b.parquet -o out.parquet")
    assert pd.read_parquet("out.parquet").index.equals(frame.index)


def test_columns_of_different_types_are_promoted(run_cli):
    pq.write_table(pa.table({"T": [0], "id": [7]}), "b.parquet")
    pq.write_table(pa.table({"id": ["x"], "T": [9.5], "only": [True]}), "c.parquet")
    run_cli("decode m.json b.parquet c.parquet -o out.parquet")
    actual = pq.read_table("out.parquet", columns=["T", "id", "only"]).to_pydict()
    assert actual == {"T": [0, 9.5], "id": ["7", "x"], "only": [None, True]}


@pytest.mark.parametrize("source", ["parquet", "csv"])
@pytest.mark.parametrize("target", ["parquet", "csv"])
def test_several_long_files_keep_their_row_order(run_cli, monkeypatch, source, target):
    monkeypatch.setenv("KAKURE_THREADS", "4")
    frame = pd.DataFrame({"i": range(390_000), "T": 9 * (np.arange(390_000) // 77 % 2)})
    for index in range(3):
        part = frame[130_000 * index :][:130_000]
        getattr(part, f"to_{source}")(f"{index}.{source}", index=False)
    run_cli(f"decode m.json 0.{source} 1.{source} 2.{source} -o out.{target}")
    actual = getattr(pd, f"read_{target}")(f"out.{target}")
    np.testing.assert_array_equal(actual[["i", "state"]], frame // [1, 9])
