"""Tables with one sequence in each row."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kakure as kk
from kakure import io

pytestmark = pytest.mark.usefixtures("run_cli")


def read_sequences(content, columns=None, **options):
    Path("x.csv").write_text(content)
    data = io.read("x.csv", columns, wide=True, **options)
    values = [None if value != value else value for value in data[data.columns[0]].tolist()]
    ends = data.sequences[1].cumsum()
    return [values[start:end] for start, end in zip([0, *ends], ends, strict=False)]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("id,t1,t2,t3\n7,0.5,,2\n3,4,NA,\n", {}),
        ("id,t1,t2,t3\n7,0.5,,2\n3,4\n", {"by": "id"}),
        ("t10,t2,sex,t1\n2,,f,0.5\n,,m,4\n", {}),
        ("name,2001,2002,2003\nAna,0.5,,2\nBo,4,,\n", {}),
        ("name,2020-03,2020-02,2020-01\nAna,2,,0.5\nBo,,,4\n", {}),
        ("name;jan;feb;mar\nAna;0,5;;2\nBo;4;;\n", {}),
        ("0.5,,2\n4,,\n", {}),
        ("id,jan,feb,mar\n107,0.5,,2\n103,4,,\n", {}),
        ("t0,t1,t0.5\n0.5,2,\n4,,\n", {}),
        ("gdp2023Q3,gdp2023Q4,gdp2024Q1\n0.5,,2\n4,,\n", {}),
        ("X2024.11,X2024.12,X2025.01\n0.5,,2\n4,,\n", {}),
        ("X2024.01.30,X2024.01.31,X2024.02.01\n0.5,,2\n4,,\n", {}),
        ("x1.1,x1.2,x1.3,x2.1,x2.2,x2.3\n9,9,9,0.5,,2\n9,,,4,,\n", {"columns": "x2"}),
        ("Ana,0.5,,2\nBo,4\n", {}),
        ("x_1,y_1,x_2,y_2,x_3,y_3\n9,0.5,9,,9,2\n9,4,,,,\n", {"columns": "y"}),
    ],
)
def test_each_row_is_a_sequence_that_ends_at_its_last_value(content, options):
    assert read_sequences(content, **options) == [[0.5, None, 2], [4]]


def test_symbols_with_no_header_are_all_steps():
    assert read_sequences("a,b\nb,b,a\na,a\n") == [["a", "b"], ["b", "b", "a"], ["a", "a"]]


@pytest.mark.parametrize("name", ["x.csv", "x.parquet", "x.xlsx"])
def test_wide_fit_equals_that_of_the_long_table(run_cli, name):
    values = np.random.default_rng(0).normal([0, 0, 0, 5, 5, 5], size=(30, 6)).round(4)
    frame = pd.DataFrame(values, columns=[f"score{age}" for age in range(15, 21)])
    frame.insert(0, "id", range(101, 131))
    getattr(frame, "to_" + name[2:].replace("xlsx", "excel"))(name, index=False)
    fit = json.loads(run_cli(f"fit {name} --wide --by id --states 2 -o m.json --json"))
    assert fit["log_likelihood"] == pytest.approx(kk.fit(list(values), 2).log_likelihood)
    run_cli(f"decode m.json {name} --wide -o out.csv")
    decoded = pd.read_csv("out.csv")
    assert list(decoded) == ["id", "step", "score", "state", "probability"]
    assert decoded["step"].tolist() == [*range(15, 21)] * 30
    assert decoded["state"].tolist() == [0, 0, 0, 1, 1, 1] * 30
    score = json.loads(run_cli("score m.json out.csv --json"))
    assert score["log_likelihood"] == pytest.approx(fit["log_likelihood"])


def test_long_wide_table_keeps_its_order():
    values = np.random.default_rng(0).normal(size=(130_000, 3))
    pd.DataFrame(values, columns=["y1", "y2", "y3"]).to_parquet("x.parquet", row_group_size=9000)
    np.testing.assert_array_equal(io.read("x.parquet", wide=True)["y"], values.ravel())


def test_model_of_a_long_table_reads_a_wide_one():
    model = kk.HMM([1], [[1]], kk.Gaussian([0], [1]), columns=["y"], by="subject", time="day")
    assert read_sequences("d1,d2\n1,2\n3,\n", model=model) == [[1, 2], [3]]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("id,t1,t2\na,0.5,1\nb,2,x3\n", {}, 'row 3, column "t2": "x3" is not a number'),
        ("id,t1,t2\na,0.5,1\na,2,3\n", {"by": "id"}, "each row needs its own value of --by"),
        ("t1,t2,t_2\n0.5,1,2\n", {}, "two columns are step 2"),
        ("t-3,t-2,t-1\n0.5,1,2\n", {}, "may be negative or positive"),
        (">r\nACGT\n", {"format": "fasta"}, "is FASTA, which does not support this option"),
    ],
)
def test_error_gives_the_location_in_the_wide_table(content, options, message):
    with pytest.raises(kk.InputError, match=re.escape(message)):
        read_sequences(content, **options)
