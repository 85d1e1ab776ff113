"""The commands and their output."""

import csv
import gzip
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kakure as kk
from kakure.cli.messages import format_error
from kakure.emissions import FAMILIES
from kakure.emissions.registry import family_names
from kakure.inference import binding
from kakure.io.formats import csv_append

GAUSSIAN_MODEL = kk.HMM(
    [0.5, 0.5],
    [[0.9, 0.1], [0.2, 0.8]],
    kk.Gaussian([0, 9], [1, 1]),
    ["low", "high"],
    columns=["y"],
)
DNA_MODEL = kk.HMM(
    [0.5, 0.5],
    [[0.9, 0.1], [0.1, 0.9]],
    kk.Categorical([[0.45, 0.05, 0.05, 0.45], [0.05, 0.45, 0.45, 0.05]], "ACGT"),
    ["AT rich", "GC rich"],
)


@pytest.fixture(autouse=True)
def _save_models(run_cli):
    GAUSSIAN_MODEL.save("levels.json")
    DNA_MODEL.save("bases.json")


def get_log_likelihood(run_cli, arguments):
    return json.loads(run_cli(f"score {arguments} --json"))["log_likelihood"]


def parse_csv(text):
    return list(csv.reader(io.StringIO(text)))


def test_fit_earthquakes_reaches_published_likelihood(run_cli, shared_data_directory):
    file = shared_data_directory / "earthquakes.csv"
    assert "-341.8787" in run_cli(
        f"fit {file} --states 2 --family poisson --column count -o m.json"
    )
    assert get_log_likelihood(run_cli, f"m.json {file}") == pytest.approx(-341.8787, abs=5e-5)
    decoded = parse_csv(run_cli(f"decode m.json {file}"))
    assert (decoded[0], len(decoded)) == (["year", "count", "state", "probability"], 108)


def test_fit_phage_lambda_reaches_best_known_likelihood(run_cli, shared_data_directory):
    file = shared_data_directory / "lambda_NC_001416.fa"
    fit = json.loads(run_cli(f"fit {file} --states 2 -o m.json --json"))
    assert fit["log_likelihood"] == pytest.approx(-66678.0713, abs=1e-3)
    run_cli(f"decode m.json {file} -o m.bed")
    starts = [int(line.split("\t")[1]) for line in Path("m.bed").read_text().splitlines()]
    assert starts == [0, 176, 22499, 31224, 33186, 38365, 46493]


@pytest.mark.parametrize(
    ("content", "symbols", "n_steps"),
    [
        ("s\n+\n-\n+\n-\n", ("+", "-"), 4),
        ("s\n_\n~\n~\n", ("_", "~"), 3),
        ("s\n++\n--\n", ("++", "--"), 2),
        ('s\na\n""\n\nb\n', ("a", "b"), 2),
        ("s\n1\n1.0\n2\n", (1, 2), 3),
    ],
)
def test_symbols_round_trip_through_fit_sample_and_score(run_cli, content, symbols, n_steps):
    Path("x.csv").write_text(content)
    fit = json.loads(run_cli("fit x.csv -n 1 --family categorical -o m.json --json"))
    assert (kk.load("m.json").emissions.symbols, fit["n_steps"]) == (symbols, n_steps)
    run_cli("sample m.json -o drawn.csv")
    assert get_log_likelihood(run_cli, "m.json drawn.csv") < 0


def test_decode_interleaved_sequences_keeps_row_order(run_cli):
    Path("x.csv").write_text("id,y,state\na,0,p\nb,9,q\na,9,r\nb,0,s\nb,0,t\n")
    assert get_log_likelihood(
        run_cli, "levels.json x.csv --by id"
    ) == GAUSSIAN_MODEL.log_likelihood([[0, 9], [9, 0, 0]])
    header, *decoded = parse_csv(run_cli("decode levels.json x.csv --by id --probabilities"))
    assert header == ["id", "y", "input_state", "state", "probability", "p_low", "p_high"]
    assert [row[3] for row in decoded] == ["low", "high", "high", "low", "low"]
    assert [row[2] for row in decoded] == list("pqrst")
    expected = GAUSSIAN_MODEL.posteriors([[0, 9], [9, 0, 0]])[[0, 2, 1, 3, 4]]
    written = np.array([row[4:] for row in decoded], float)
    np.testing.assert_allclose(written, np.c_[expected.max(axis=1), expected], atol=1e-10)


def test_fit_stores_columns_and_by_in_model(run_cli):
    x = np.random.default_rng(0).normal(size=(40, 2))
    table = [f"{i % 2},{a},{b}" for i, (a, b) in enumerate(x)]
    Path("x.csv").write_text("\n".join(["id,a,b", *table]))
    fit = json.loads(run_cli("fit x.csv -n 2 -c b -c a --by id --covariance full -o m.json --json"))
    assert get_log_likelihood(run_cli, "m.json x.csv") == pytest.approx(fit["log_likelihood"])
    run_cli("sample m.json --steps 30 -o drawn.tsv")
    assert get_log_likelihood(run_cli, "m.json drawn.tsv") == kk.load("m.json").log_likelihood(
        kk.load("m.json").sample(30)[0]
    )


def test_fasta_records_are_sequences_with_n_missing(run_cli):
    Path("x.fa").write_bytes(b">one first\r\nAAtt\r\nNGGCc\r\n\r\n>two\r\nggg")
    expected = DNA_MODEL.log_likelihood([[*"AATT", None, *"GGCC"], list("GGG")])
    assert get_log_likelihood(run_cli, "bases.json x.fa") == expected
    Path("x.fa").write_text(">one\nAATTGGCC\n>two\nGGG\n")
    run_cli("decode bases.json x.fa -o x.bed")
    assert (
        Path("x.bed").read_text() == "one\t0\t4\tAT_rich\none\t4\t8\tGC_rich\ntwo\t0\t3\tGC_rich\n"
    )
    assert parse_csv(run_cli("decode bases.json x.fa"))[-1][:4] == ["two", "3", "G", "GC rich"]


def test_decode_escapes_spreadsheet_formulas(run_cli):
    Path("x.csv").write_text("=note,y\n=1+1,-1\n@cmd,+2\n")
    expected = [["'=note", "y", "state"], ["'=1+1", "-1", "low"], ["'@cmd", "+2", "low"]]
    assert [row[:3] for row in parse_csv(run_cli("decode levels.json x.csv"))] == expected


def test_explain_parses_observations_option(run_cli):
    for observations in "A,G", "'A G'", "AG":
        assert run_cli(f"explain bases.json -x {observations}") == f"{DNA_MODEL.explain('AG')}\n"


def test_decode_quotes_sql_characters_in_names_and_cells(run_cli):
    special = "a') FROM t0 --\"x"
    kk.HMM([1], [[1]], kk.Categorical([[1]], [special]), [special], columns=[special]).save(
        "m.json"
    )
    pd.DataFrame({"": [1], special: [special]}).to_csv("x.csv", index=False)
    assert parse_csv(run_cli("decode m.json x.csv")) == [
        ["", special, "state", "probability"],
        ["1", special, special, "1.0"],
    ]
    run_cli("decode m.json x.csv -o x.parquet")
    assert pd.read_parquet("x.parquet").to_dict("list") == {
        "probability": [1.0],
        special: [special],
        "column 1": [1],
        "state": [special],
    }


def test_csv_append_fast_path_matches_general_writer(run_cli, monkeypatch):
    rng, outputs = np.random.default_rng(0), []
    ordinary = ["", "a b", "-1.5e-07", "+2", "-", "é", "007"]
    special = ["=1", "-a", "@b", "\tc", '"d,e"']
    for i in range(24):
        notes = rng.choice(ordinary + special[i % 8 : i % 8 + 1], 12)
        lines = [
            "note,y",
            *(f"{note},{y}" for note, y in zip(notes, rng.choice([0, 9], 12), strict=True)),
        ]
        lines[5:5] = [[], [], [""], [","]][i // 6]
        Path(f"{i}.csv").write_bytes(
            ["\n", "\r\n", "\n"][i % 3].join([*lines, *[""] * (i % 3)]).encode()
        )
        outputs.append(run_cli(f"decode levels.json {i}.csv"))

    def raise_unsupported(*_):
        raise csv_append.FastPathUnsupportedError

    monkeypatch.setattr(csv_append, "append_columns", raise_unsupported)
    assert outputs == [run_cli(f"decode levels.json {i}.csv") for i in range(24)]


@pytest.mark.parametrize("last", ["z", "=1"])
def test_decode_long_table_keeps_row_order(run_cli, last):
    y = GAUSSIAN_MODEL.sample(300_000)[0].round(3)
    table = pd.DataFrame({"t": np.arange(len(y)), "y": y, "note": ["z"] * (len(y) - 1) + [last]})
    table.to_csv("x.csv", index=False)
    run_cli("decode levels.json x.csv -o out.csv")
    table["note"] = table["note"].replace("=1", "'=1")
    path = GAUSSIAN_MODEL.viterbi(y)
    probabilities = GAUSSIAN_MODEL.posteriors(y)[np.arange(len(y)), path.states].round(6)
    expected = table.assign(state=path.labels, probability=probabilities)
    pd.testing.assert_frame_equal(pd.read_csv("out.csv"), expected)


def test_decode_to_parquet_keeps_dtypes_and_identifiers(run_cli):
    Path("x.csv").write_text("id,n,y\n007,1,0.5\n008,NA,9\n")
    run_cli("decode levels.json x.csv -o out.parquet")
    table = pd.read_parquet("out.parquet")
    expected = pd.DataFrame(
        {"id": ["007", "008"], "n": [1, None], "y": [0.5, 9], "state": ["low", "high"]}
    ).assign(probability=1.0)
    pd.testing.assert_frame_equal(table, expected)
    table = table.assign(day=pd.to_datetime(["2020-01-02", "2020-01-01"])).drop(
        columns=["state", "probability"]
    )
    table.to_parquet("x.parquet")
    run_cli("decode levels.json x.parquet --time day -o out.parquet")
    pd.testing.assert_frame_equal(
        pd.read_parquet("out.parquet"), table.join(expected[["state", "probability"]])
    )


def test_segments_are_in_time_order_within_sequence(run_cli):
    Path("x.csv").write_text("id,day,y\na,3,9\nb,1,9\na,1,0\na,2,0\nb,5,9\n")
    assert run_cli("decode levels.json x.csv --by id --time day --segments") == (
        "sequence,first,last,steps,first_day,last_day,state,probability\n"
        "a,1,2,2,1,2,low,1.0\na,3,3,1,3,3,high,1.0\nb,1,2,2,1,5,high,1.0\n"
    )
    with_probabilities = parse_csv(
        run_cli("decode levels.json x.csv --by id --time day --segments --probabilities")
    )
    assert [round(float(row[7]), 6) for row in with_probabilities[1:]] == [1, 1, 1]


def test_filter_segments_encode_data_once_and_are_in_time_order(run_cli, monkeypatch):
    Path("x.csv").write_text("id,day,y\na,3,9\nb,1,9\na,1,0\na,2,0\nb,5,9\n")
    calls, encode = [], binding.encode_observations
    monkeypatch.setattr(binding, "encode_observations", lambda *a: calls.append(a) or encode(*a))
    actual = parse_csv(
        run_cli("decode levels.json x.csv --by id --time day --segments --method filter")
    )
    assert [row[:3] + row[6:7] for row in actual[1:]] == [
        ["a", "1", "2", "low"],
        ["a", "3", "3", "high"],
        ["b", "1", "2", "high"],
    ]
    assert len(calls) == 1


def test_fit_defaults_match_library(run_cli):
    x = {"w": [*"abcabcab"], "tag": ["O", "B-X", "I-X", "O", "O", "B-X", "O", "O"]}
    pd.DataFrame(x).to_csv("x.csv", index=False)
    run_cli("fit x.csv --labels tag -o m.json")
    expected = kk.fit(x, labels="tag").model.transitions
    assert (expected == 0).any()
    np.testing.assert_array_equal(kk.load("m.json").transitions, expected)


def test_decode_multiple_files_keeps_all_columns(run_cli):
    Path("a.csv").write_text("t,y\n1,0\n")
    Path("b.tsv.gz").write_bytes(gzip.compress(b"y\tnote\n9\thi\n"))
    assert parse_csv(run_cli("decode levels.json a.csv b.tsv.gz")) == [
        ["file", "t", "y", "note", "state", "probability"],
        ["a.csv", "1", "0", "", "low", "1.0"],
        ["b.tsv.gz", "", "9", "hi", "high", "1.0"],
    ]
    assert get_log_likelihood(
        run_cli, "levels.json a.csv b.tsv.gz"
    ) == GAUSSIAN_MODEL.log_likelihood([0, 9], [1, 1])


def test_decode_is_silent_on_broken_pipe():
    command = [sys.executable, "-m", "kakure", "decode", "levels.json", "-"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as process:
        process.stdin.write(gzip.compress(b"y\n" + b"9\n" * 200_000))
        process.stdin.close()
        assert [process.stdout.readline() for _ in range(2)] == [
            b"y,state,probability\n",
            b"9,high,1.0\n",
        ]
        process.stdout.close()
        assert re.fullmatch(rb"(Compiling.*\n)?", process.stderr.read())


def test_fit_elk_reaches_best_known_likelihood(run_cli, shared_data_directory):
    columns = "--column step:zero-inflated-gamma --column angle:vonmises --by ID"
    file = shared_data_directory / "elk_steps.csv"
    fit = json.loads(run_cli(f"fit {file} --states 2 {columns} -o m.json --json"))
    assert fit["log_likelihood"] == pytest.approx(-1895.6687, abs=1e-3)
    assert get_log_likelihood(run_cli, f"m.json {file}") == pytest.approx(fit["log_likelihood"])


def test_fit_elk_with_transition_covariate_reaches_best_known_likelihood(
    run_cli, shared_data_directory
):
    columns = "-c step:zero-inflated-gamma -c angle:vonmises --transition-covariate dist_water"
    file = shared_data_directory / "elk_steps.csv"
    fit = json.loads(run_cli(f"fit {file} --states 2 {columns} --by ID -o m.json --json"))
    assert fit["log_likelihood"] == pytest.approx(-1887.4456, abs=1e-3)
    assert get_log_likelihood(run_cli, f"m.json {file}") == pytest.approx(fit["log_likelihood"])


def test_score_reads_categorical_and_numeric_covariates_of_model(run_cli):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"site": rng.choice(["a", "b"], 80), "heat": rng.normal(size=80)})
    frame["y"] = GAUSSIAN_MODEL.sample(80)[0] + frame["heat"]
    frame.to_csv("x.csv", index=False)
    options = {"covariates": ["heat", "site"], "transition_covariates": ["heat"], "lags": 1}
    expected = kk.fit(frame, 2, **options).log_likelihood
    arguments = "--covariate heat --covariate site --transition-covariate heat --lags 1"
    run_cli(f"fit x.csv -n 2 {arguments} --held-out x.csv -o m.json")
    assert get_log_likelihood(run_cli, "m.json x.csv") == pytest.approx(expected)


def test_fit_state_range_matches_published_bic(run_cli, shared_data_directory):
    file = shared_data_directory / "earthquakes.csv"
    command = f"fit {file} -n 2-3 --family poisson --start stationary -o m.json"
    result = json.loads(run_cli(f"{command} --json"))
    assert [fit["bic"] for fit in result["fits"]] == pytest.approx([703.328, 700.976], abs=2e-3)
    assert kk.load("m.json").n_states == result["n_states"] == 3


def test_fit_held_out_scores_match_select(run_cli):
    for seed, name in enumerate(["x.csv", "held_out.csv"]):
        run_cli(f"sample levels.json --seed {seed} -o {name}")
    result = json.loads(run_cli("fit x.csv -c y -n 1-2 --held-out held_out.csv -o m.json --json"))
    x, held_out = (GAUSSIAN_MODEL.sample(100, seed)[0] for seed in range(2))
    expected = kk.select(x, [1, 2], held_out=held_out).held_out
    assert [fit["held_out"] for fit in result["fits"]] == list(expected)


@pytest.mark.parametrize("files", ["bad.csv --held-out good.csv", "good.csv --held-out bad.csv"])
def test_fit_error_names_file_with_invalid_value(run_cli, files):
    Path("good.csv").write_text("y\n1\n2\n3\n")
    Path("bad.csv").write_text("Y\n1\n-2\n")
    with pytest.raises(SystemExit, match=r"bad\.csv: row 3"):
        run_cli(f"fit {files} -n 1-2 --family poisson")


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ("--min-duration 30", {"min_duration": 30}),
        ("--start stationary --covariance tied", {"start": "stationary", "covariance": "tied"}),
        ("--topology left-to-right", {"topology": "left-to-right"}),
        ("--pseudocounts 5 --method viterbi", {"pseudocounts": 5, "method": "viterbi"}),
        (
            "--family gaussian-mixture --components 3",
            {"family": "gaussian-mixture", "components": 3},
        ),
    ],
)
def test_fit_options_match_library_arguments(run_cli, options, arguments):
    run_cli("sample levels.json --steps 200 -o x.csv")
    expected = kk.fit(GAUSSIAN_MODEL.sample(200)[0], 2, **arguments).log_likelihood
    assert (
        json.loads(run_cli(f"fit x.csv -c y -n 2 {options} --json"))["log_likelihood"] == expected
    )


def test_column_name_may_contain_colon(run_cli):
    Path("x.csv").write_text("a:b,c:d\n1,2.5\n3,0.5\n")
    run_cli("fit x.csv -n 1 -c a:b:poisson -c c:d -o m.json")
    model = kk.load("m.json")
    assert model.columns == ("a:b", "c:d")
    assert [part.family for part in model.emissions.parts] == ["poisson", "gaussian"]


def test_empty_label_is_unknown(run_cli):
    Path("x.csv").write_text("y,kind\n0.1,a\n-0.1,a\n0,\n9.1,\n8.9,b\n9,b\n")
    run_cli("fit x.csv --labels kind -o m.json")
    assert [row[2] for row in parse_csv(run_cli("decode m.json x.csv"))] == ["state", *"aaabbb"]
    result = json.loads(run_cli("evaluate m.json x.csv --json"))
    assert (result["accuracy"], result["n_steps"]) == (1, 4)
    Path("x.csv").write_text("y,kind\n9,low\n9,\n")
    assert run_cli("decode levels.json x.csv --labels kind").split()[1:] == [
        "9,low,low,1.0",
        "9,,high,1.0",
    ]


def test_score_treats_unknown_symbol_as_missing_with_option(run_cli):
    Path("x.csv").write_text("base\nA\nZ\n")
    assert get_log_likelihood(
        run_cli, "bases.json x.csv --unseen missing"
    ) == DNA_MODEL.log_likelihood(["A", None])


@pytest.mark.parametrize("file_exists", [False, True])
def test_interrupted_fit_prints_summary_and_keeps_existing_file(
    run_cli, monkeypatch, capsys, file_exists
):
    def interrupt(fraction):
        raise KeyboardInterrupt

    run_cli("sample levels.json -o x.csv")
    fit, name = kk.fit, "bases.json" if file_exists else "new.json"
    monkeypatch.setattr(
        kk, "fit", lambda *a, **options: fit(*a, **options | {"progress": interrupt})
    )
    with pytest.raises(SystemExit, match="130"):
        run_cli(f"fit x.csv -c y -n 2 -o {name}")
    assert "Log-likelihood" in capsys.readouterr().out
    assert kk.load(name).emissions.family == ("categorical" if file_exists else "gaussian")


@pytest.mark.parametrize("command", ["fit", "decode", "score", "evaluate", "sample", "explain"])
def test_help_includes_example(run_cli, command):
    assert re.search(f"Example:\\s+kakure {command} ", run_cli(f"{command} --help"))


def test_fit_help_lists_every_public_family(run_cli):
    text = "".join(run_cli("fit --help").split())
    built_in = [name for name in family_names() if FAMILIES[name].__name__ in kk.__all__]
    assert [name for name in built_in if name not in text] == []


def test_shell_completion_completes_option(run_cli, monkeypatch):
    monkeypatch.setenv("_KAKURE_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "kakure fit --min")
    monkeypatch.setenv("COMP_CWORD", "2")
    assert run_cli("") == "--min-duration\n"


def test_fit_rejects_too_many_symbols(run_cli, monkeypatch):
    monkeypatch.setattr("kakure.io.formats.table.MAX_SYMBOLS", 2)
    Path("x.csv").write_text("s\na\nb\nc\n")
    with pytest.raises(SystemExit, match="3 different values, and the limit is 2"):
        run_cli("fit x.csv -n 1")


@pytest.mark.parametrize(
    ("content", "command", "message"),
    [
        ("y\n1\n2\n", "fit x -n 1", '--family: the values of "y" are integers, so choose'),
        ("y\n1\n-2\n", "fit x -n 1 --family poisson", 'row 3, column "y": -2.0 is not a count'),
        ("y\n1\n", "fit x -n 1 -c y:poison", '--family: "poison" is not one of'),
        ("y\n1\n", "fit x -n 1 --family binomial", "as in --trials 10."),
        ("y\n180\n", "fit x -n 1 --family vonmises", "Convert degrees to radians."),
        ("y\n1\n", "decode levels.json x --start 1", "--start: expected shape (2,)"),
        ("y\n1\n", "decode levels.json x --start low", '--start: expected "stationary", or'),
        ("y\n1\n", "decode levels.json x --time-step 2", "Name the time column with --time."),
        ("t,y\n1,1\n2,1\n", "decode levels.json x --time t --time-step 9", "set --time-step to"),
        ("y\n1.5\n", "fit x -n 3-1", "--states: expected a number, or a range"),
        ("y\n1.5\n", "fit x -n 99999", "--states: 99,999 is more than the limit"),
        ("y\n1.5\n", "fit x", "--states: give the number of states"),
        ("s\nA\nZ\n", "decode bases.json x", 'set --unseen to "missing"'),
        (">r\nACGU\n", "decode bases.json x", 'record "r", position 4: "U" is not one of'),
        (">r\nACGT\n", "decode levels.json x", "FASTA holds symbols"),
        (">r\nACGT\n", "fit x -n 1 --by id", "--by: x is FASTA"),
        ("y\n1\n", "decode levels.json x --to conllu", "cannot write this as conllu"),
        ("y\n1\n", "decode x x", "not valid JSON"),
        ("", "decode levels.json absent.csv", "absent.csv: No such file"),
        ("", "sample levels.json --steps 1000000000000", "needs about 37,252.9 GB of memory"),
    ],
)
def test_invalid_input_prints_one_message_and_keeps_output(run_cli, content, command, message):
    Path("x").write_text(content)
    GAUSSIAN_MODEL.save("out.csv")  # `fit` replaces only a model.
    with pytest.raises(SystemExit, match=re.escape(message)):
        run_cli(f"{command} -o out.csv")
    assert Path("out.csv").read_text() == Path("levels.json").read_text()


def test_fit_rejects_output_that_is_an_input(run_cli):
    Path("x.csv").write_text("y\n1.5\n2\n")
    with pytest.raises(SystemExit, match="also an input"):
        run_cli("fit x.csv -n 1 -o ./x.csv")


def test_report_includes_dates_from_file(run_cli):
    days = np.datetime64("2020-01-01") + np.arange(200)
    pd.DataFrame({"day": days, "y": GAUSSIAN_MODEL.sample(200)[0]}).to_csv("x.csv", index=False)
    run_cli("fit x.csv --states 2 --time day -o m.json")
    run_cli("report m.json x.csv -o page.html")
    page = Path("page.html").read_text()
    assert "2020-01-01" in page
    assert "95% intervals" in page


@pytest.mark.parametrize("format_bool", [str, lambda value: str(value).upper()])
def test_fit_with_boolean_and_key_covariates_matches_library(run_cli, format_bool):
    rng = np.random.default_rng(0)
    frame = {"day": np.arange(60) // 20, "night": rng.random(60) < 0.5, "y": rng.normal(size=60)}
    lines = (f"{d},{format_bool(n)},{y}\n" for d, n, y in zip(*frame.values(), strict=True))
    Path("x.csv").write_text("day,night,y\n" + "".join(lines))
    run_cli("fit x.csv --states 1 -c y --by day --covariate day --covariate night -o m.json")
    fit = kk.fit(frame, 1, by="day", covariates=["day", "night"])
    assert kk.load("m.json").log_likelihood(frame) == pytest.approx(fit.log_likelihood)


def test_score_matches_reordered_columns_by_name(run_cli):
    kk.HMM([1], [[1]], kk.Gaussian([[0, 9]], [[1, 1]]), columns=["a", "b"]).save("m.json")
    Path("x.csv").write_text("a,b\n0.5,9.5\n")
    assert run_cli("score m.json x.csv -c b -c a") == run_cli("score m.json x.csv")


def test_decode_reads_plain_text_with_library_tagger(run_cli):
    kk.fit([["the", "dog"], ["a", "cat"]], labels=[["D", "N"]] * 2).model.save("m.json")
    Path("x.txt").write_text("the cat\na dog\n")
    decoded = [line.split(",") for line in run_cli("decode m.json x.txt").split()[1:]]
    assert [row[-3:-1] for row in decoded] == [["the", "D"], ["cat", "N"], ["a", "D"], ["dog", "N"]]


@pytest.mark.parametrize("separator", ["\uff0c", "\u3001", "\uff1b", ";", "\u3000"])
def test_explain_splits_observations_at_cjk_separators(run_cli, separator):
    assert run_cli(f"explain bases.json -x A{separator}G") == f"{DNA_MODEL.explain('AG')}\n"
    assert (
        run_cli(f"explain levels.json -x \uff11{separator}9")
        == f"{GAUSSIAN_MODEL.explain([1, 9])}\n"
    )


def feed_stdin(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


@pytest.mark.parametrize(
    ("times", "step"),
    [
        ([10, 20, 50], "10"),
        (["30/01/2024", "31/01/2024", "03/02/2024"], "'1 day'"),
        ([202411, 202412, 202503], "'1 month'"),
    ],
)
def test_absent_rows_are_missing_steps_in_files_and_streams(run_cli, monkeypatch, times, step):
    text = "t,y\n" + "".join(map("{},{}\n".format, times, [0.5, 9, 4.5], strict=True))
    Path("x.csv").write_text(text)
    x, options = [0.5, 9, None, None, 4.5], f"--time t --time-step {step}"
    result = json.loads(run_cli(f"score levels.json x.csv {options} --json"))
    assert result["log_likelihood"] == pytest.approx(GAUSSIAN_MODEL.log_likelihood(x))
    assert result["n_steps"] == result["sequences"][0]["n_steps"] == 3
    actual = get_log_likelihood(run_cli, "levels.json x.csv --time t --time-step rows")
    assert actual == GAUSSIAN_MODEL.log_likelihood([0.5, 9, 4.5])
    feed_stdin(monkeypatch, text)
    for file in "-", "x.csv":
        decoded = parse_csv(
            run_cli(f"decode levels.json {file} {options} --method filter --probabilities")
        )
        actual = np.array([row[-2:] for row in decoded[1:]], float)
        np.testing.assert_allclose(actual, GAUSSIAN_MODEL.filter(x)[[0, 1, 4]], atol=1e-6)


@pytest.mark.parametrize("step", [0.25, "1 month", "2 days", "15 minutes", "10 nanoseconds"])
@pytest.mark.parametrize("name", ["x.csv", "x.parquet"])
def test_sample_times_follow_model_time_step(run_cli, step, name):
    parts = GAUSSIAN_MODEL.start, GAUSSIAN_MODEL.transitions, GAUSSIAN_MODEL.emissions
    kk.HMM(*parts, columns=["y"], time="t", time_step=step).save("m.json")
    run_cli(f"sample m.json --steps 30 -o {name}")
    assert get_log_likelihood(run_cli, f"m.json {name}") == GAUSSIAN_MODEL.log_likelihood(
        GAUSSIAN_MODEL.sample(30)[0]
    )
    run_cli(f"fit {name} -n 1 -c y --time t -o fitted.json")
    assert kk.load("fitted.json").time_step == step


@pytest.mark.parametrize(("option", "start"), [("0,1", [0, 1]), ("stationary", [2 / 3, 1 / 3])])
def test_start_option_overrides_initial_distribution(run_cli, monkeypatch, option, start):
    parts = GAUSSIAN_MODEL.transitions, GAUSSIAN_MODEL.emissions, GAUSSIAN_MODEL.states
    kk.HMM(start, *parts, columns=["y"]).save("expected.json")
    Path("x.csv").write_text(text := "y,kind\n4.5,high\n0.5,low\n")
    for command in (
        "decode {} x.csv",
        "decode {} - --method filter",
        "score {} x.csv",
        "evaluate {} x.csv --labels kind",
        "explain {} x.csv",
        "explain {} -x 4.5,0.5",
        "sample {} --steps 9",
    ):
        feed_stdin(monkeypatch, text)
        actual = run_cli(command.format("levels.json") + f" --start {option}")
        feed_stdin(monkeypatch, text)
        assert actual == run_cli(command.format("expected.json"))
    run_cli(f"report levels.json x.csv --start {option} -o page.html")
    expected = kk.load("expected.json").log_likelihood([4.5, 0.5])
    assert f"Log-likelihood {expected:.4f}" in Path("page.html").read_text()


@pytest.mark.parametrize("command", ["score {} x", "decode {} - --method filter", "sample {}"])
def test_commands_reject_model_that_requires_transitions(run_cli, command):
    parts = GAUSSIAN_MODEL.start, GAUSSIAN_MODEL.transitions, GAUSSIAN_MODEL.emissions
    kk.HMM(*parts, requires_transitions=True).save("m.json")
    with pytest.raises(SystemExit, match=r"a transition matrix for each step.* In Python"):
        run_cli(command.format("m.json"))


@pytest.mark.parametrize(
    "text",
    [
        "sleep,wake\n-0.5,-9.5\n",
        "epoch,Sleep,other,Wake\n1,0,7,-9\n",
        "other,wake\n-0.5,-9.5\n",
        "-9.5,-0.5\n",
    ],
)
def test_log_likelihood_columns_are_matched_to_states_by_name(run_cli, monkeypatch, text):
    kk.HMM([0.5, 0.5], GAUSSIAN_MODEL.transitions, kk.LogLikelihoods(2), ["wake", "sleep"]).save(
        "m.json"
    )
    Path("x.csv").write_text(text)
    feed_stdin(monkeypatch, text)
    for file in "x.csv", "-":
        assert parse_csv(run_cli(f"decode m.json {file} --method filter"))[1][-2] == "sleep"


def test_column_names_take_precedence_over_positions(run_cli):
    emissions = kk.Linear(kk.Gaussian([[0, 9]], [[1, 1]]), [[[1, 2], [3, 4]]], ["u", "v"])
    kk.HMM([1], [[1]], emissions, columns=["a", "b"]).save("m.json")
    Path("x.csv").write_text("a,b,u,v\n0.5,9.5,1,2\n")
    Path("renamed.csv").write_text("a,new_b,u,new_v\n0.5,9.5,1,2\n")
    options = "-c new_b -c A --covariate new_v --covariate u"
    assert get_log_likelihood(run_cli, f"m.json renamed.csv {options}") == get_log_likelihood(
        run_cli, "m.json x.csv"
    )


def test_fit_stores_missing_values_for_later_commands(run_cli, monkeypatch):
    Path("x.csv").write_text(text := "region,y\nNA,0.5\nEU,-999\n-,1.5\nNA,2.5\n")
    options = "-c region -c y --missing -999 --missing -"
    fit = json.loads(run_cli(f"fit x.csv -n 1 {options} -o m.json --json"))
    model = kk.load("m.json")
    assert (model.missing_values, fit["n_missing"]) == ((-999, "-"), 2)
    assert model.emissions.parts[0].symbols == ("EU", "NA")
    assert get_log_likelihood(run_cli, "m.json x.csv") == pytest.approx(fit["log_likelihood"])
    feed_stdin(monkeypatch, text)
    assert run_cli("decode m.json - --method filter") == run_cli("decode m.json x.csv")
    assert run_cli("explain levels.json -x 1,off --missing off") == run_cli(
        "explain levels.json -x 1,NA"
    )


def test_format_error_translates_only_options_of_running_command():
    reason, hint = 'it takes no start=, "start= " or lags=.', "Set start to 1. kk.fit can."
    error = kk.InputError(reason, argument="order", hint=hint)
    assert format_error(error, {"start": "--start"}) == (
        'order: it takes no --start, "start= " or lags=. Set --start to 1. In Python, kk.fit can.'
    )
