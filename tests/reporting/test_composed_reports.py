"""Plots and reports of models that combine features."""

import numpy as np
import pytest
from composed_models import COMPOSED_MODELS, sample_frame
from matplotlib.figure import Figure
from scipy import special, stats

import kakure as kk


@pytest.mark.parametrize("name", COMPOSED_MODELS)
def test_report_of_fit_has_every_section(name, tmp_path):
    model = COMPOSED_MODELS[name]
    frame = sample_frame(model)
    kk.report(kk.baum_welch(model, frame), frame, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Not shown" not in page
    assert ('alt="Transitions against z"' in page) == name.startswith("logit")


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("logit, end", [(0, 1), (1, 0)]),
        ("logit, sparse", [(0, 1), (1, 2), (2, 0)]),
        ("logit, second order", [(0, 0, 1), (0, 1, 0), (1, 0, 1), (1, 1, 0)]),
        ("logit, second order, end", [(0, 0, 1), (0, 1, 0), (1, 0, 1), (1, 1, 0)]),
    ],
)
def test_effects_and_bands_match_closed_form(name, cells):
    """Each row has two targets, so p = (1 - end) * expit(intercept + slope * z)."""
    frame = sample_frame(COMPOSED_MODELS[name], n_sequences=40)
    fit = kk.baum_welch(COMPOSED_MODELS[name], frame)
    intervals = fit.intervals()
    ax = kk.plot.effects(fit, frame, intervals=intervals, ax=Figure().subplots())
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels == [f"{', '.join(map(str, cell[:-1]))} → {cell[-1]}" for cell in cells]
    intercepts, slopes = intervals["transition_intercepts"], intervals["transition_slopes"]
    for cell, line, band in zip(cells, ax.lines, ax.collections[1:], strict=True):
        z, actual = line.get_data()
        conditional = special.expit(intercepts.value[cell] + slopes.value[cell] * z)
        end, end_root = 0, 0
        if "end" in intervals:
            end, end_root = intervals["end"].value[cell[:-1]], intervals["end"].root[cell[:-1]]
        assert actual == pytest.approx((1 - end) * conditional)
        log_odds_root = intercepts.root[cell] + z[-1] * slopes.root[cell][0]
        log_root = (1 - conditional[-1]) * log_odds_root - end_root / (1 - end)
        half_width = 1.959964 * np.linalg.norm(log_root) / (1 - actual[-1])
        expected = special.expit(special.logit(actual[-1]) + np.array([-1, 1]) * half_width)
        vertices = band.get_paths()[0].vertices
        assert np.unique(vertices[vertices[:, 0] == z[-1], 1]) == pytest.approx(expected, rel=1e-4)


def test_effects_of_second_order_have_distinct_styles():
    logit = kk.Logit(np.full((4, 3, 3), 1 / 3), np.zeros((4, 3, 3, 1)), ["z"])
    model = kk.HMM(np.full(3, 1 / 3), logit, kk.Poisson([1, 5, 9]), columns=["y"])
    ax = kk.plot.effects(model, {"y": [1, 4, 9], "z": [0.0, 1, 2]}, ax=Figure().subplots())
    styles = {(tuple(line.get_color()), str(line._unscaled_dash_pattern)) for line in ax.lines}
    assert len(styles) == len(ax.get_legend().get_texts()) == 18


def test_distribution_of_nested_regression_averages_over_covariates():
    model = COMPOSED_MODELS["independent"]
    frame = sample_frame(model, n_sequences=5)
    ax = kk.plot.distributions(model, frame, feature="count", ax=Figure().subplots())
    counts, actual = ax.lines[1].get_data()
    masses = stats.poisson.pmf(counts[:, None], 9 * np.exp(-0.2 * frame["w"].to_numpy()))
    assert actual == pytest.approx(masses @ model.posteriors(frame)[:, 1] / len(frame), abs=1e-9)
