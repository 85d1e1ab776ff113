"""The commands agree with the library for models that combine features."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from composed_models import COMPOSED_MODELS, sample_frame

import kakure as kk


@pytest.fixture(params=COMPOSED_MODELS)
def model_and_frame(request, run_cli):
    model = COMPOSED_MODELS[request.param]
    frame = sample_frame(model)
    model.save("m.json")
    frame.to_csv("x.csv", index=False)
    return model, frame


def test_score_matches_library(run_cli, model_and_frame):
    model, frame = model_and_frame
    actual = json.loads(run_cli("score m.json x.csv --json"))["log_likelihood"]
    assert actual == pytest.approx(model.log_likelihood(frame), rel=1e-12)


def test_decode_matches_library(run_cli, model_and_frame):
    model, frame = model_and_frame
    decoded = pd.read_csv(io.StringIO(run_cli("decode m.json x.csv --probabilities")))
    np.testing.assert_array_equal(decoded["state"], model.viterbi(frame).states)
    np.testing.assert_allclose(decoded.filter(like="p_"), model.posteriors(frame), atol=1e-6)


@pytest.mark.parametrize("file", ["x.csv", "-"])
def test_filter_matches_library(run_cli, monkeypatch, model_and_frame, file):
    model, frame = model_and_frame
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("x.csv").read_bytes())))
    output = run_cli(f"decode m.json {file} --method filter --probabilities")
    actual = pd.read_csv(io.StringIO(output)).filter(like="p_")
    np.testing.assert_allclose(actual, model.filter(frame), atol=1e-6)


def test_sample_reports_required_covariates(run_cli, model_and_frame):
    with pytest.raises(SystemExit, match="needs covariates"):
        run_cli("sample m.json")


def test_sample_with_nested_lags_matches_library(run_cli):
    gaussian = kk.Gaussian([0, 4], [1, 1])
    emissions = kk.Independent([kk.Linear(gaussian, [[0.4], [-0.3]], lags=1), kk.Poisson([2, 9])])
    model = kk.HMM([0.5, 0.5], [[0.8, 0.2], [0.3, 0.7]], emissions, columns=["y", "count"])
    model.save("m.json")
    actual = pd.read_csv(io.StringIO(run_cli("sample m.json --steps 30")))
    np.testing.assert_allclose(actual[["y", "count"]], model.sample(30)[0].astype(float))


def test_report_includes_log_likelihood(run_cli, model_and_frame):
    model, frame = model_and_frame
    run_cli("report m.json x.csv -o page.html")
    assert f"Log-likelihood {model.log_likelihood(frame):.4f}" in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("name", "options", "arguments"),
    [
        (
            "logit, end",
            "-n 2 -c y --transition-covariate z --end",
            {"n_states": 2, "transition_covariates": ["z"], "end": True},
        ),
        (
            "logit, sparse",
            "-n 3 -c y --transition-covariate z --topology banded --band 1",
            {"n_states": 3, "transition_covariates": ["z"], "topology": "banded", "band": 1},
        ),
        (
            "logit, second order",
            "-c y --transition-covariate z --order 2 --labels label",
            {"transition_covariates": ["z"], "order": 2, "labels": "label"},
        ),
        (
            "independent",
            "-n 2 -c y:gaussian -c count:poisson --covariate z --covariate w",
            {
                "n_states": 2,
                "family": {"y": "gaussian", "count": "poisson"},
                "covariates": ["z", "w"],
            },
        ),
        (
            "mixture",
            "-n 2 -c y --family gaussian-mixture --covariate z",
            {"n_states": 2, "family": "gaussian-mixture", "covariates": ["z"]},
        ),
        (
            "zero-inflated",
            "-n 2 -c y --family zero-inflated-poisson --covariate z",
            {"n_states": 2, "family": "zero-inflated-poisson", "covariates": ["z"]},
        ),
    ],
)
def test_fit_matches_library(run_cli, name, options, arguments):
    frame = sample_frame(COMPOSED_MODELS[name], n_sequences=8)
    frame["label"] = np.where(frame["y"] > 2, "high", "low")
    frame.to_csv("x.csv", index=False)
    columns = [word for word in options.replace(":", " ").split() if word in frame]
    expected = kk.fit(frame[["id", *columns]], by="id", **arguments).log_likelihood
    actual = json.loads(run_cli(f"fit x.csv --by id {options} -o m.json --json"))
    assert actual["log_likelihood"] == pytest.approx(expected)
    assert kk.load("m.json").log_likelihood(frame, labels=arguments.get("labels")) == pytest.approx(
        expected
    )
