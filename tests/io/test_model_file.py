"""The JSON model file."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from oracle import BASIC_FAMILIES, build_random_model, sample_sequences

import kakure as kk
from kakure.io import limits
from kakure.io.files import open_output

BOXES = Path(__file__).parents[2] / "examples" / "boxes.json"


def get_contents(model):
    arrays = [model.start, model.transitions, model.end, *model.emissions.parameters.values()]
    exact = [None if array is None else (array.shape, array.tobytes()) for array in arrays]
    return exact, repr((model.states, model.emissions.settings, model.columns, model.by))


@pytest.mark.parametrize("end", [False, True])
@pytest.mark.parametrize("family", BASIC_FAMILIES)
def test_save_and_load_round_trip_is_exact(family, end, tmp_path):
    rng = np.random.default_rng(1)
    model = build_random_model(rng, family, 5, zero_fraction=0.3, has_end=end)
    for original in (
        model,
        kk.baum_welch(model, sample_sequences(rng, model, [300]), max_iter=20).model,
    ):
        original.save(tmp_path / "m.json")
        assert get_contents(kk.load(tmp_path / "m.json")) == get_contents(original)


@pytest.mark.parametrize("symbols", [[1, "1", 2.5], ["é", '"\n', "晴"], ["ő", "\u200b", "\x85"]])
def test_round_trip_preserves_text_and_types_of_names(symbols, tmp_path):
    emissions = kk.Categorical([[0.2, 0.3, 0.5]], symbols)
    model = kk.HMM([1], [[1]], emissions, ["naïve"], columns=["größe"], by="ID")
    model.save(tmp_path / "m.json")
    assert get_contents(kk.load(tmp_path / "m.json")) == get_contents(model)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_accepts_unicode_encodings_and_crlf(encoding, tmp_path):
    (tmp_path / "m.json").write_text(BOXES.read_text(), encoding=encoding, newline="\r\n")
    assert kk.load(tmp_path / "m.json").viterbi(["red", "white", "red"]).labels == ["box 3"] * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version 3, and this release reads 1 to 2. Upgrade"),
        ({"start": [0.2, "a", 0.4]}, "$.start[1]"),
        ({"transitions": {"slopes": []}}, 'transitions: the field "at_origin" is missing'),
        ({"transitions": {"sources": []}}, "missing required field `targets`"),
        ({"transition": []}, "unknown field `transition`"),
        ({"start": [0.2, 0.2, 0.2]}, "start: the probabilities sum to 0.6"),
        ({"emissions": {"family": "cauchy"}}, "emissions.family"),
    ],
)
def test_load_invalid_field_reports_field_name(change, message, tmp_path):
    (tmp_path / "m.json").write_text(json.dumps(json.loads(BOXES.read_text()) | change))
    with pytest.raises(kk.InputError, match=re.escape(message)):
        kk.load(tmp_path / "m.json")


@pytest.mark.parametrize("text", ["", '{\n"start": [1,]}', "[" * 100_000, "[]"])
def test_load_rejects_file_that_is_not_model(text, tmp_path):
    (tmp_path / "m.json").write_text(text)
    with pytest.raises(kk.InputError, match=r"m\.json"):
        kk.load(tmp_path / "m.json")


@pytest.mark.parametrize("text", ['{"é": 1,\n"start": [1,]\n}', '{\n"by": "\\ud800 and more"\n}'])
def test_json_syntax_error_reports_line_number(text, tmp_path):
    (tmp_path / "m.json").write_text(text, "utf-16")
    with pytest.raises(kk.InputError, match=r"not valid JSON.*\(line 2\)"):
        kk.load(tmp_path / "m.json")


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("MAX_STATES", "start: found 3 states, and the limit is 1."),
        ("MAX_SYMBOLS", "emissions.symbols: found 2 symbols, and the limit is 1."),
        ("MAX_MODEL_BYTES", "bytes, and the limit is 1."),
    ],
)
def test_load_rejects_file_over_limit(limit, message, monkeypatch):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(kk.InputError, match=re.escape(message)):
        kk.load(BOXES)


def test_load_rejects_emissions_nested_over_limit(tmp_path):
    document = json.loads(BOXES.read_text())
    for _ in range(20):
        document["emissions"] = {"family": "independent", "parts": [document["emissions"]]}
    (tmp_path / "m.json").write_text(json.dumps(document))
    with pytest.raises(kk.InputError, match="nested at most 8 deep"):
        kk.load(tmp_path / "m.json")


def test_round_trip_preserves_transition_covariates(tmp_path):
    slopes = np.random.default_rng(0).normal(size=(2, 2, 2))
    logit = kk.Logit(
        [[0.9, 0.1], [0.2, 0.8]], slopes, ["heat", "site"], [None, ["a", "b"]], [20, 0.5]
    )
    model = kk.HMM([1, 0], logit, kk.Poisson([1, 5]))
    model.save(tmp_path / "m.json")
    covariates = {"heat": [10, 30], "site": ["b", "a"]}
    assert (
        kk.load(tmp_path / "m.json").transitions_at(covariates) == model.transitions_at(covariates)
    ).all()


def test_gzip_round_trip_preserves_tagger(tmp_path):
    frame = {"word": ["a", "dog", "barks", "a", "cat"], "tag": ["D", "N", "V", "D", "N"]}
    model = kk.fit(frame, labels="tag", order=2).model
    model.save(tmp_path / "m.json.gz")
    loaded = kk.load(tmp_path / "m.json.gz")
    assert (loaded.label_column, loaded.order) == ("tag", 2)
    assert loaded.log_likelihood(["a", "fox"]) == model.log_likelihood(["a", "fox"])


def test_failed_write_preserves_existing_file(tmp_path):
    path = tmp_path / "m.json"
    path.write_text("old")

    def write_and_interrupt():
        with open_output(path) as file:
            file.write(b"partial")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


def test_save_replaces_only_a_model_or_an_empty_file(fraction_model, tmp_path):
    path = tmp_path / "target"
    for content in "x\n1.5\n", '{"name": "settings"}':
        path.write_text(content)
        with pytest.raises(kk.InputError, match="is not a model file"):
            fraction_model.save(path)
        assert path.read_text() == content
    path.write_text("")
    for _ in range(2):
        fraction_model.save(path)
        assert kk.load(path).n_states == 2
