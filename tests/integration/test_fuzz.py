"""Corrupted files and invalid options produce a result or an `InputError`, never a crash.

Each trial depends only on its seed. KAKURE_FUZZ multiplies the number of trials (for example, 50).
"""

import copy
import gzip
import io
import json
import os
import shlex
import sys
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from random import Random

import numpy as np
import pandas as pd
import pytest
from family_examples import FAMILY_EXAMPLES, build_sticky_model
from model_cases import MODEL_KINDS, build_enumeration_case

import kakure as kk
import kakure.io

JSON_VALUES = [
    None, True, 0, 1, -1, 2, 0.5, 1e-320, 1e-200, 1e150, 1e308, -1e308, 2**31, 2**63, 10**400,
    "", "a", "1", "\0", "\ud800", [], [[]], [0], [1], [None], ["a", "a"], [[1], [1, 2]], [[[1]]],
    {}, [{}], {"family": "poisson", "rates": [1, 2]},
    {"family": "log-likelihoods", "n_states": 10**9},
]  # fmt: skip
BYTE_FRAGMENTS = [
    *(bytes([byte]) for byte in b"\0\t\n\r \"'#,-.;=>_|\\\x0c\x1c\x85\xff019e"),
    *map(str.encode, ["\r\n", "\n\n", '""', "# ", "sep=;\n", "NA", "inf", "1e999", "1,234"]),
    *map(str.encode, ["Total", "é", "\ufeff", "\u2028", "\xa0", "²", "٣", "9" * 5000]),
    b"x" * 200_000,
]
OPTION_VALUES = [
    "", " ", "0", "1", "2", "-1", "1.5", "1-2", "2-1", "1-", "1-9999", "٢", "nan", "inf", "1e308",
    "9" * 30, "9" * 5000, "y", "t", "id", "sky", "y:", ":gamma", "y:gamma", "sun,fog", ",", "'",
    "\udcff", "a\nb", "poisson", "binomial", "gaussian-mixture", "zero-inflated-", "x.csv", ".",
]  # fmt: skip
FRAME = pd.DataFrame({
    "id": list("aaabbb"),
    "t": [f"2020-01-0{day}" for day in range(1, 7)],
    "sky": ["sun", "fog", "sun", "sun", None, "fog"],
    "y": [0.5, 1.25, None, 3, 2.5, 9],
})  # fmt: skip
CSV = FRAME.to_csv(index=False, lineterminator="\n")
TABLES = [
    CSV,
    "Levels\n\n" + CSV.replace(",", ";").replace(".", ",").replace("y\n", "y\n;day;;m\n"),
    FRAME.to_csv(sep=" ", index_label=False, quoting=2, na_rep="NA"),
    FRAME.to_csv(sep="\t", lineterminator="\r\n"),
    "y\n0,5\n1,5\nNA\n",
    "0.5\n1.5\n2\n",
]
CONLLU = "# sent_id = a\n1-2\tsunfog" + "\t_" * 8 + "\n"
CONLLU += "".join(f"{i}\t{w}\t_\tN" + "\t_" * 6 + "\n" for i, w in [(1, "sun"), (2, "fog")] * 2)
TRANSITIONS = [[0.9, 0.1], [0.2, 0.8]]
LEVEL_EMISSIONS, SKY_EMISSIONS = (
    kk.Gaussian([0, 3], [1, 1]),
    kk.Categorical(TRANSITIONS, ["sun", "fog"]),
)
MODELS = {
    "levels": kk.HMM([0.5, 0.5], TRANSITIONS, LEVEL_EMISSIONS, columns=["y"]),
    "both": kk.HMM(
        [0.5, 0.5],
        TRANSITIONS,
        kk.Independent([SKY_EMISSIONS, LEVEL_EMISSIONS]),
        columns=["sky", "y"],
        by="id",
        time="t",
    ),
    "sky": kk.HMM([0.5, 0.5], TRANSITIONS, SKY_EMISSIONS),
    "bases": kk.HMM([0.5, 0.5], TRANSITIONS, kk.Categorical(TRANSITIONS, "AC")),
}


def corrupt_bytes(rng, content):
    """Return `content` as bytes, with random insertions, deletions, duplications or overwrites."""
    content = bytearray(content.encode() if isinstance(content, str) else content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        offset = rng.randrange(len(content) + 1)
        fragment, size = rng.choice(BYTE_FRAGMENTS), rng.choice([1, 2, 9, 9, 999])
        replacement, n_removed = rng.choice([
            (fragment, 0), (fragment, len(fragment)), (b"", size), (rng.randbytes(1), 1),
            (content[offset : offset + size], 0),
        ])  # fmt: skip
        content[offset : offset + n_removed] = replacement
    return bytes(content)


def mutate_json(rng, text):
    """Return the JSON `text` as bytes, with random values replaced, removed, repeated or nested."""
    root = [json.loads(text)]
    for _ in range(rng.choice([1, 1, 2, 3])):
        parent, key = root, 0
        while isinstance(value := parent[key], list | dict) and value:
            if parent is not root and rng.random() < 0.25:
                break
            keys = list(value) if isinstance(value, dict) else range(len(value))
            parent, key = value, rng.choice(keys)
        repeated = value + value[-1:] if isinstance(value, list) else [value]
        parent[key] = copy.deepcopy(rng.choice([*rng.sample(JSON_VALUES, 4), repeated]))
        if parent is not root and rng.random() < 0.15:
            del parent[key]
    return json.dumps(root[0]).encode()


def try_command(run_cli, line):
    """Return the command's output, or None after a usage error or a single-line error message."""
    try:
        return run_cli(line)
    except SystemExit as exit_error:
        code = exit_error.code
    assert code == 2 or (code.startswith("Error: ") and "\n" not in code), code
    return None


@cache
def build_model_cases():
    """Return (model, observations, options) for each model whose file is fuzzed."""
    tagged = {"word": ["a", "dog", "barks", "a", "cat"], "tag": ["D", "N", "V", "D", "N"]}
    sites = {"covariates": {"site": list("abab")}}
    counts = kk.GeneralizedLinear(kk.Poisson([1, 5]), [[0.5], [-1]], ["site"], [["a", "b"]])
    model_cases = [
        (case.model, case.x, case.per_step) for case in map(build_enumeration_case, MODEL_KINDS)
    ]
    model_cases += [
        (m, m.sample(5)[0], {}) for m in map(build_sticky_model, FAMILY_EXAMPLES.values())
    ]
    model_cases += [
        (kk.fit(tagged, labels="tag", order=2).model, ["a", "fox"], {}),
        (build_sticky_model(counts), [1, 0, 7, 2], sites),
        (build_sticky_model(kk.LogLikelihoods(2)), np.log(TRANSITIONS), {}),
        (MODELS["both"], FRAME.assign(t=range(6))[:3], {}),
    ]
    return model_cases


def fuzz_model_file(rng, run_cli):
    model, x, options = rng.choice(build_model_cases())
    model.save("m.json")
    Path("m.json").write_bytes(
        rng.choice([mutate_json] * 5 + [corrupt_bytes])(rng, Path("m.json").read_text())
    )
    model = kk.load("m.json")
    model.save("m.json")
    assert str(kk.load("m.json")) == str(model)
    with suppress(kk.InputError):
        step_inputs = {name: value for name, value in options.items() if name != "labels"}
        assert model.sample(len(x), **step_inputs)[1].max() < model.n_states
    assert model.log_likelihood(x, **options) < np.inf
    assert model.viterbi(x, **options).states.max() < model.n_states
    np.testing.assert_allclose(model.posteriors(x, **options).sum(axis=1), 1)


def fuzz_stream_file(rng, run_cli):
    case = build_enumeration_case(rng.choice(MODEL_KINDS))
    stream = case.model.stream(rng.choice([0, 2]))
    stream.update(case.x[:4], **case.get_options(slice(4)))
    stream.save("s.json")
    Path("s.json").write_bytes(
        rng.choice([mutate_json] * 5 + [corrupt_bytes])(rng, Path("s.json").read_text())
    )
    stream = case.model.resume("s.json")
    np.testing.assert_allclose(stream.smoothed.sum(axis=1), 1, atol=1e-5)
    filtered = stream.update(case.x[4:], **case.get_options(slice(4, None)))
    np.testing.assert_allclose(filtered.sum(axis=1), 1)


def fuzz_checkpoint(rng, run_cli):
    path, x = Path("fit.db"), FRAME["y"].to_numpy()
    path.unlink(missing_ok=True)
    original = kk.baum_welch(MODELS["levels"], x, max_iter=2, checkpoint=path)
    content = bytearray(path.read_bytes())
    for offset in rng.sample([i for i, byte in enumerate(content) if byte], rng.choice([1, 3])):
        content[offset] = rng.randrange(256)
    path.write_bytes(content)
    resumed = kk.baum_welch(MODELS["levels"], x, max_iter=2, checkpoint=path)
    np.testing.assert_array_equal(resumed.history, original.history)


def check_decoding(rng, run_cli, content, model, options=""):
    """Decode `content`, and check that an accepted input yields one output row per step."""
    content = rng.choice([content] * 8 + [gzip.compress(content)])
    Path("x").write_bytes(corrupt_bytes(rng, content) if content[:1] == b"\x1f" else content)
    MODELS[model].save("m.json")
    name = rng.choice(["out.csv", "out.csv", "out.parquet", "out.bed"])
    if (
        try_command(run_cli, f"decode m.json x {options} -o {name}") is not None
        and name != "out.bed"
    ):
        n_steps = json.loads(run_cli(f"score m.json x {options} --json"))["n_steps"]
        table = pd.read_csv(name, dtype=str) if name == "out.csv" else pd.read_parquet(name)
        assert table["state"].astype(int).isin([0, 1]).sum() == n_steps


def fuzz_delimited(rng, run_cli):
    check_decoding(
        rng, run_cli, corrupt_bytes(rng, rng.choice(TABLES)), rng.choice(["levels", "both"])
    )


def fuzz_read_without_model(rng, run_cli):
    Path("x").write_bytes(corrupt_bytes(rng, rng.choice([*TABLES, CONLLU, ">a\nACGT\n"])))
    options = [{}, {"by": "id"}, {"time": "t"}, {"columns": "sky"}, {"header": False}]
    data = kakure.io.read("x", **rng.choice(options), decimal=rng.choice([None, None, *".,"]))
    assert {len(column) for column in data.x.values()} == {data.sequences[1].sum()}


def fuzz_fasta(rng, run_cli):
    content = corrupt_bytes(rng, ";note\n>one first\nACCA\nNac\n\n>two\nCA-C\n")
    check_decoding(rng, run_cli, content, "bases", "--format fasta --unseen missing")


def fuzz_conllu(rng, run_cli):
    check_decoding(
        rng, run_cli, corrupt_bytes(rng, CONLLU), "sky", "--format conllu --unseen missing"
    )
    try_command(run_cli, "decode m.json x --unseen missing")


def fuzz_text(rng, run_cli):
    options = f"--format {rng.choice(['words', 'characters'])} --unseen missing"
    check_decoding(rng, run_cli, corrupt_bytes(rng, 'sun, "fog" sun.\n\n[fog]-^\n'), "sky", options)


def fuzz_parquet(rng, run_cli):
    check_decoding(rng, run_cli, corrupt_bytes(rng, FRAME.to_parquet(compression=None)), "both")


def fuzz_npy(rng, run_cli):
    records = np.array([("a", 0.5), ("b", 2)], [("id", "U1"), ("y", "f8")])
    np.save(file := io.BytesIO(), rng.choice([np.arange(4.0), records]))
    check_decoding(rng, run_cli, corrupt_bytes(rng, file.getvalue()), "levels")


def fuzz_xlsx(rng, run_cli):
    FRAME.to_excel(workbook := io.BytesIO(), index=False)
    part = rng.choice(["sheet1.xml"] * 4 + ["workbook.xml", ".rels", "styles.xml", None])
    with (
        zipfile.ZipFile(workbook) as input_archive,
        zipfile.ZipFile(file := io.BytesIO(), "w") as output_archive,
    ):
        for name in sorted(
            set(input_archive.namelist()) - {"docProps/core.xml"}
        ):  # It has a timestamp.
            content = input_archive.read(name)
            is_target = part and name.endswith(part)
            output_archive.writestr(
                zipfile.ZipInfo(name), corrupt_bytes(rng, content) if is_target else content
            )
    check_decoding(
        rng, run_cli, file.getvalue() if part else corrupt_bytes(rng, file.getvalue()), "both"
    )


def fuzz_stdin_stream(rng, run_cli):
    MODELS[rng.choice(["levels", "both"])].save("m.json")
    stdin, sys.stdin = (
        sys.stdin,
        io.TextIOWrapper(io.BytesIO(corrupt_bytes(rng, rng.choice(TABLES)))),
    )
    try:
        try_command(run_cli, "decode m.json - --method filter")
    finally:
        sys.stdin = stdin


def fuzz_option_values(rng, run_cli):
    Path("x.csv").write_text(CSV)
    MODELS[rng.choice(["levels", "sky"])].save("m.json")
    input_options = "column by time labels covariate transition-covariate sheet decimal"
    fit_options = (
        "states family components trials lags band min-duration pseudocounts seed held-out"
    )
    line, names = rng.choice([
        ("fit x.csv -n 1 -c y --max-iter 1", f"{fit_options} {fit_options} {input_options}"),
        ("decode m.json x.csv", f"{input_options} output"),
        ("sample m.json", "steps seed output"),
        ("explain m.json", "observations"),
    ])  # fmt: skip
    arguments = (
        f"--{rng.choice(names.split())}={rng.choice(OPTION_VALUES)}"
        for _ in range(rng.randint(1, 2))
    )
    try_command(run_cli, f"{line} {shlex.join(arguments)}")


TRIAL_COUNTS = {
    fuzz_model_file: 500,
    fuzz_stream_file: 150,
    fuzz_delimited: 25,
    fuzz_read_without_model: 30,
    fuzz_fasta: 10,
    fuzz_conllu: 10,
    fuzz_text: 10,
    fuzz_parquet: 10,
    fuzz_npy: 10,
    fuzz_xlsx: 10,
    fuzz_stdin_stream: 50,
    fuzz_option_values: 40,
    fuzz_checkpoint: 20,
}


@pytest.mark.parametrize("fuzz_target", TRIAL_COUNTS)
def test_invalid_input_raises_only_input_errors(fuzz_target, run_cli):
    for seed in range(TRIAL_COUNTS[fuzz_target] * int(os.environ.get("KAKURE_FUZZ", "1"))):
        try:
            with suppress(kk.InputError):
                fuzz_target(Random(seed), run_cli)
        except BaseException as error:
            error.add_note(f"The seed is {seed}.")
            raise
