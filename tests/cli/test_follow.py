"""Filtering from the command line, for files and for streamed standard input."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kakure as kk
from kakure.io.columns import ColumnRequest
from kakure.io.streaming_csv import StreamingCsvReader

TRANSITIONS = [[0.9, 0.1], [0.2, 0.8]]
GAUSSIAN_EMISSIONS = kk.Gaussian([0, 3], [1, 1])
CATEGORICAL_EMISSIONS = kk.Categorical([[0.8, 0.2], [0.3, 0.7]], ["=no", "yes"])
LOGIT = kk.Logit(TRANSITIONS, [[[0], [1]], [[-1], [0]]], ["word"], [["=no", "yes"]])
MODELS = {
    "numbers": kk.HMM(
        [0.5, 0.5], TRANSITIONS, GAUSSIAN_EMISSIONS, ["low", "high"], columns=["y"], by="id"
    ),
    "mixed": kk.HMM(
        [0.5, 0.5],
        TRANSITIONS,
        kk.Independent([CATEGORICAL_EMISSIONS, GAUSSIAN_EMISSIONS]),
        columns=["word", "y"],
    ),
    "logit": kk.HMM([0.5, 0.5], LOGIT, GAUSSIAN_EMISSIONS, columns=["y"], by="id"),
    "lags": kk.HMM(
        [0.5, 0.5],
        TRANSITIONS,
        kk.Linear(GAUSSIAN_EMISSIONS, [[0.5], [-0.5]], lags=1),
        columns=["y"],
    ),
}
TABLE = (
    "id;Y;word\r\na;0,5;=no\r\nb;2,5;yes\r\na;NA;yes\r\n\r\nb;1,5;=no\r\na;3;yes\r\nb;-1;yes\r\n"
)


def feed_stdin(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


@pytest.mark.parametrize("name", MODELS)
def test_filter_stdin_matches_file(name, run_cli, monkeypatch):
    MODELS[name].save("m.json")
    Path("x.csv").write_bytes(TABLE.encode())
    feed_stdin(monkeypatch, TABLE)
    from_stdin, from_file = (
        pd.read_csv(io.StringIO(run_cli(f"decode m.json {file} --method filter --probabilities")))
        for file in ("-", "x.csv")
    )
    pd.testing.assert_frame_equal(from_stdin, from_file)
    columns = {
        "id": list("ababab"),
        "y": [0.5, 2.5, None, 1.5, 3, -1],
        "word": from_stdin["word"].str.lstrip("'"),
    }
    np.testing.assert_allclose(from_stdin.iloc[:, -2:], MODELS[name].filter(columns), atol=1e-6)


@pytest.mark.parametrize(
    "text",
    [
        "Lake levels\nBy the river office\nAll of 2020\n\nt,y\n1,0.5\n2,1.234\n",
        "Levels, 2020 edition\nt,y\n1,0.5\n2,1.234\n",
        "# a, b\nt\ty\ns\tm\n1\t0.5\n2\t1.234\n",
        "sep=;\nt;y;note\n1;0,5;a\n2;1,234\n",
        "sep=,\ny\n0.5\n1.234\n",
        "Levels\ny\n0.5\n1.234\n",
        '"t" "y"\n"1" 7 0.5\n"2" 8 1.234\n',
        "y\n0,5\n1,234\n",
        "0.5\n1.234\n",
    ],
)
def test_streaming_reader_detects_table_without_reading_second_row(text, run_cli, monkeypatch):
    model = kk.HMM([0.5, 0.5], TRANSITIONS, GAUSSIAN_EMISSIONS, columns=["y"])
    model.save("m.json")
    Path("x.csv").write_text(text)
    feed_stdin(monkeypatch, text)
    from_stdin = run_cli("decode m.json - --method filter --probabilities")
    assert from_stdin == run_cli("decode m.json x.csv --method filter --probabilities")
    probabilities = pd.read_csv(io.StringIO(from_stdin)).iloc[:, -2:]
    np.testing.assert_allclose(probabilities, model.filter([0.5, 1.234]), atol=1e-6)
    request, lines = ColumnRequest.from_arguments(None, None, model, {}, {}), io.StringIO(text)
    reader = StreamingCsvReader(lines, request, request.build_parse_options(None, None))
    assert next(iter(reader)).values == [0.5]
    assert lines.read() == text.splitlines(keepends=True)[-1]


def test_filter_stdin_compares_parsed_times(run_cli, monkeypatch):
    MODELS["lags"].save("m.json")
    feed_stdin(monkeypatch, "t,y\n2020-01-01 10:00+02:00,1\n2020-01-01 09:00Z,2\n2020-01,3\n")
    with pytest.raises(SystemExit, match='row 4, column "t": "2020-01" is not later'):
        run_cli("decode m.json - --method filter --time t")


def test_filter_stdin_writes_each_row_before_next_is_sent(fraction_model, tmp_path):
    fraction_model.save(tmp_path / "m.json")
    command = [
        sys.executable,
        "-m",
        "kakure",
        "decode",
        tmp_path / "m.json",
        "-",
        "--method",
        "filter",
    ]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        probabilities = []
        for symbol in "011":
            print(symbol, file=process.stdin, flush=True)
            if not probabilities:
                assert process.stdout.readline() == "1,state,probability\n"
            probabilities.append(float(process.stdout.readline().split(",")[-1]))
        process.stdin.close()
    assert probabilities == pytest.approx([3 / 4, 1 - 19 / 58, 1 - 51 / 362], abs=1e-6)
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,y\na,1\na,high\n", 'row 3, column "y": "high" is not a number'),
        ("id,y\na\n", "row 2: the row has one cell"),
        ("y\n1\n", 'no column "id"'),
        ("id;y\na;1,234\n", "is ambiguous"),
        ("id;y\na;1.234\n", "is ambiguous"),
        ("id;y\na;0,5\na;2.5\n", '"2.5" is ambiguous'),
        ("id,y\na,1\n,2\n", 'row 3, column "id": "" is empty'),
        ("id,y\n,m\na,2\n", "If the row holds units"),
        ('id,y\na,1\n"a,2\n', "not valid CSV"),
        ("t,id,y\n1,a,1\nTotal,a,1\n", 'row 3, column "t": "Total" marks a row'),
        ("", "no rows of data"),
        (">r\nACGT\n", "only a table in UTF-8"),
    ],
)
def test_filter_stdin_error_reports_row(run_cli, monkeypatch, text, message):
    MODELS["numbers"].save("m.json")
    feed_stdin(monkeypatch, text)
    with pytest.raises(SystemExit, match=message):
        run_cli("decode m.json - --method filter")


def test_composite_key_works_in_every_command(run_cli, monkeypatch):
    table = "id,day,y\n" + "a,1,0.5\na,2,3.5\nb,1,2.5\na,1,0.1\nb,1,-1.5\na,2,2.9\n"
    Path("x.csv").write_text(table)
    run_cli("fit x.csv --states 2 --column y --by id --by day -o m.json")
    model, sequences = kk.load("m.json"), np.array([[0.5, 0.1], [3.5, 2.9], [2.5, -1.5]])
    score = json.loads(run_cli("score m.json x.csv --json"))["log_likelihood"]
    assert score == pytest.approx(model.log_likelihood(list(sequences)))
    assert score == pytest.approx(model.log_likelihood(pd.read_csv("x.csv")))
    feed_stdin(monkeypatch, table)
    from_stdin, from_file = (
        run_cli(f"decode m.json {file} --method filter") for file in ("-", "x.csv")
    )
    assert from_stdin == from_file
    assert run_cli("sample m.json --steps 1").startswith("id,day,y,state\n1,1,")
