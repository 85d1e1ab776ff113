"""The HTML report."""

import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from example_models import (
    COVARIATES,
    GAUSSIAN_EMISSIONS,
    GAUSSIAN_MODEL,
    LOGIT,
    SPECIAL_CHARACTER_NAMES,
    START,
    TRANSITIONS,
)

import kakure as kk

TAGS = "html head meta title style body h1 h2 p br div img table tr th td"


class ParsedReport(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.images = set(), [], {}
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            values = dict(attributes)
            encoded = values["src"].removeprefix("data:image/svg+xml;base64,")
            svg = ElementTree.fromstring(base64.b64decode(encoded, validate=True))
            self.images[values["alt"]] = [text.text for text in svg.findall(".//{*}text")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def build_report(tmp_path):
    def build_report(model, x, **options):
        kk.report(model, x, tmp_path / "report.html", **options)
        return ParsedReport(tmp_path / "report.html")

    return build_report


def test_report_is_self_contained_and_escapes_names(build_report):
    column, covariate = '"><script>alert(1)</script>', "$z$"
    logit = kk.Logit(TRANSITIONS, LOGIT.slopes[:, :, :1], [covariate], origin=[5])
    model = kk.HMM(
        START, logit, GAUSSIAN_EMISSIONS, SPECIAL_CHARACTER_NAMES, columns=[column], by="id"
    )
    x = model.sample(400, transition_covariates=COVARIATES[:400, 0])[0]
    frame = pd.DataFrame(
        {column: x, covariate: COVARIATES[:400, 0], "id": np.repeat(["<i>", "&lt;"], 200)}
    )
    page = build_report(kk.baum_welch(model, frame), frame)
    assert page.tags <= set(TAGS.split())
    assert {SPECIAL_CHARACTER_NAMES[0], "<i>", "&lt;", "transition_slopes"} <= set(page.texts)
    assert "Not shown" not in page.text
    assert len(page.images) == 7
    assert {SPECIAL_CHARACTER_NAMES[0], column, "<i>"} <= set(page.images[f"{column} through time"])
    assert any(text.startswith("隠れ") for text in page.images["The transitions"])
    assert covariate in page.images[f"Transitions against {covariate}"]


def test_report_of_stationary_model_has_fit_intervals(build_report):
    x = GAUSSIAN_MODEL.sample(300)[0]
    fit = kk.fit(x, 2, start="stationary")
    assert (
        " ".join(map(str, fit.intervals().build_sections()[0].rows[4][3:7]))
        in build_report(fit.model, x).text
    )


def test_unavailable_section_shows_reason(build_report):
    model = kk.HMM(START, [TRANSITIONS] * 3, kk.LogLikelihoods(2))
    text = build_report(model, np.log([[0.9, 0.1], [0.9, 0.1], [0.01, 0.99], [0.01, 0.99]])).text
    for reason in "first order", "below one", "no distribution function":
        assert reason in text
    assert "0 1 2 2" in text  # State 0 from position 1 to 2, which is 2 steps.


def test_report_accepts_single_step(build_report):
    assert "1 step in 1 sequence" in build_report(GAUSSIAN_MODEL, [0.5]).text


def test_report_of_impossible_data_writes_no_file(build_report, tmp_path):
    with pytest.raises(kk.ImpossibleSequenceError):
        build_report(kk.HMM([1], [[1]], kk.Poisson([0])), [1])
    assert not list(tmp_path.iterdir())


def test_report_lists_phage_lambda_segments(build_report, shared_data_directory):
    genome = "".join((shared_data_directory / "lambda_NC_001416.fa").read_text().splitlines()[1:])
    page = build_report(kk.fit(genome, 2).model, genome)
    assert {"176", "22499", "31224", "33186", "38365", "46493"} <= set(page.texts)


@pytest.mark.parametrize("fitted", [False, True])
def test_report_shows_mean_of_per_step_matrices(build_report, fitted):
    model = kk.HMM([0.5, 0.5], [[0.99, 0.01], [0.01, 0.99]], kk.Gaussian([0, 5], [1, 1]))
    alternating = [[[0.5, 0.5], [0.1, 0.9]], [[0.7, 0.3], [0.3, 0.7]]]
    matrices = np.array([np.eye(2), *alternating * 30] * 2)  # A sequence's first matrix is unused.
    options = {"lengths": [61, 61], "transitions": matrices}
    x = model.sample(122, transitions=matrices)[0]
    result = kk.baum_welch(model, x, **options) if fitted else model
    page = build_report(result, x, **options)
    counts = (result.model if fitted else model).expected_transitions(x, **options)
    expected = counts / counts.sum(axis=1, keepdims=True)
    for text in [page.text, str(result)] if fitted else [page.text]:
        assert "averaged over the data" in text
        assert {f"{p:.6f}" for p in expected.flat} <= set(text.split())
        assert "0.990000" not in text
    assert {f"{p:.2f}" for p in expected.flat} <= set(page.images["The transitions"])
