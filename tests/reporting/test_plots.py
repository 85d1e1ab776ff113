"""The plots show the correct values for every kind of model."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from example_models import (
    CATEGORICAL_EMISSIONS,
    COVARIATES,
    GAUSSIAN_EMISSIONS,
    GAUSSIAN_MODEL,
    LOGIT,
    REGRESSIONS,
    SPECIAL_CHARACTER_NAMES,
    START,
    TRANSITIONS,
)
from family_examples import FAMILY_EXAMPLES, build_sticky_model, sample_with_missing
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure
from scipy import sparse, special, stats

import kakure as kk


def create_axes():
    return FigureCanvasAgg(Figure()).figure.subplots()


def render_plot(plot, *arguments, **options):
    """Draw and render a plot. Rendering raises for invalid markup and warns of missing glyphs."""
    ax = create_axes()
    assert plot(*arguments, ax=ax, **options) is ax
    ax.figure.canvas.draw()
    return ax


def get_legend_texts(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_series_shows_viterbi_shading_and_posteriors():
    x = GAUSSIAN_MODEL.sample(50)[0]
    ax = render_plot(kk.plot.series, GAUSSIAN_MODEL, x)
    (mesh,) = ax.findobj(QuadMesh)
    shades, states = np.asarray(mesh.get_array())[0], GAUSSIAN_MODEL.viterbi(x).states
    assert ((shades == shades[0]).all(axis=1) == (states == states[0])).all()
    assert ax.lines[0].get_ydata() == pytest.approx(x)
    outline = ax.child_axes[0].collections[0].get_paths()[0]
    for t, p in enumerate(GAUSSIAN_MODEL.posteriors(x)[:, 0]):
        assert not outline.contains_point((t, p + 1e-6))
        assert outline.contains_point((t, p * 0.999))


def test_long_series_keeps_extremes_with_few_vertices():
    x = GAUSSIAN_MODEL.sample(300_000)[0]
    x[123_456] = 40
    envelope = render_plot(kk.plot.series, GAUSSIAN_MODEL, x).collections[1].get_paths()[0].vertices
    assert len(envelope) < 4000
    assert (envelope[:, 1].min(), envelope[:, 1].max()) == (x.min(), 40)


def test_series_is_in_time_order():
    x, days = GAUSSIAN_MODEL.sample(20)[0], pd.date_range("2001-01-01", periods=20)
    frame = pd.DataFrame({"x": x, "day": days}).sample(frac=1, random_state=0)
    for data, options in (frame, {"time": "day"}), (pd.Series(x, days.rename("day")), {}):
        ax = render_plot(kk.plot.series, GAUSSIAN_MODEL, data, **options)
        assert ax.lines[0].get_ydata() == pytest.approx(x)
        assert (ax.get_xlabel(), ax.lines[0].get_xdata()[0]) == ("day", 11323)  # Since 1970.


@pytest.mark.parametrize(
    ("emissions", "density"),
    [
        (GAUSSIAN_EMISSIONS, lambda x: stats.norm.pdf(x, 3, 2**0.5)),
        (kk.Poisson([2, 9]), lambda x: stats.poisson.pmf(x, 9)),
        (kk.VonMises([0, 3], [2, 1]), lambda x: stats.vonmises.pdf(x, 1, 3)),
        (kk.LogNormal([0, 3], [1, 1]), lambda x: stats.norm.pdf(np.log(x), 3) * np.log(10)),
        (
            kk.ZeroInflated([0.5, 0.2], kk.Gamma([3, 5], [6, 9])),
            lambda x: 0.8 * stats.gamma.pdf(x, 9, 0, 5 / 9),
        ),
        (kk.Multinomial([[0.2, 0.8], [0.6, 0.4]], 9), lambda x: stats.binom.pmf(x, 9, 0.6)),
        (type(FAMILY_EXAMPLES["laplace"])([0, 4], [1, 2]), lambda x: stats.laplace.pdf(x, 4, 2)),
    ],
)
def test_distribution_curve_is_density_times_occupancy(emissions, density):
    model = build_sticky_model(emissions)
    x = model.sample(400)[0]
    positions, heights = kk.plot.distributions(model, x, ax=create_axes()).lines[1].get_data()
    occupancy = model.posteriors(x)[:, 1].mean()
    assert heights == pytest.approx(occupancy * density(positions), abs=1e-4)


@pytest.mark.parametrize("name", sorted(FAMILY_EXAMPLES.keys() - {"categorical", "laplace"}))
def test_distribution_curve_area_matches_histogram(name):
    model = build_sticky_model(FAMILY_EXAMPLES[name])
    x = sample_with_missing(FAMILY_EXAMPLES[name], 1000)
    ax = kk.plot.distributions(model, x, feature=model.emissions.n_features - 1, ax=create_axes())
    scale, (positions, heights) = ax.xaxis.get_transform().transform, ax.lines[-1].get_data()
    edges = scale([bar.get_x() for bar in ax.patches[:2]])
    histogram_area = sum(bar.get_height() for bar in ax.patches) * np.diff(edges).item()
    assert heights.sum() * np.diff(scale(positions[:2])).item() == pytest.approx(
        histogram_area, abs=0.05
    )


@pytest.mark.parametrize("name", REGRESSIONS)
def test_regression_curves_integrate_to_one(name):
    model = kk.HMM(START, TRANSITIONS, REGRESSIONS[name])
    x = model.sample(300, covariates=COVARIATES[:300])[0]
    ax = kk.plot.distributions(model, x, covariates=COVARIATES[:300], ax=create_axes())
    if name == "symbols":
        assert sum(bar.get_height() for bar in ax.patches) == pytest.approx(2)
    else:
        positions, heights = ax.lines[2].get_data()
        assert heights.sum() * (positions[1] - positions[0]) == pytest.approx(1, abs=0.02)


def test_state_color_is_same_in_all_plots():
    x = GAUSSIAN_MODEL.sample(30)[0]
    colors = [
        kk.plot.series(GAUSSIAN_MODEL, x, ax=create_axes())
        .get_legend()
        .legend_handles[1]
        .get_facecolor(),
        kk.plot.distributions(GAUSSIAN_MODEL, x, ax=create_axes()).lines[1].get_color(),
        kk.plot.transitions(GAUSSIAN_MODEL, ax=create_axes()).patches[1].get_edgecolor(),
        kk.plot.trellis(GAUSSIAN_MODEL, x, ax=create_axes()).collections[4].get_facecolor()[0],
    ]
    assert len({tuple(color[:3]) for color in colors}) == 1


def test_diagram_labels_each_possible_transition():
    model = kk.HMM([1, 0], [[0.9995, 0.0005], [0, 0.75]], GAUSSIAN_EMISSIONS, ["a", "b"], [0, 0.25])
    texts = [text.get_text() for text in render_plot(kk.plot.transitions, model).texts]
    assert texts == ["a", "b", "end", "0.99950", "0.00050", "0.75", "0.25"]


def test_transitions_with_many_states_use_heat_map():
    transitions = 0.7 * np.eye(9) + 0.3 * np.roll(np.eye(9), 1, 1)
    model = kk.HMM(np.eye(9)[0], sparse.csr_array(transitions), kk.Poisson(range(9)))
    assert np.asarray(
        render_plot(kk.plot.transitions, model).images[0].get_array()
    ) == pytest.approx(transitions)


def test_trellis_shows_viterbi_path(fraction_model):
    assert render_plot(kk.plot.trellis, fraction_model, [0, 1, 1]).lines[
        0
    ].get_ydata().tolist() == [1, 1, 1]


def test_effects_and_bands_match_closed_form():
    x = kk.HMM(START, LOGIT, GAUSSIAN_EMISSIONS).sample(1200, transition_covariates=COVARIATES)[0]
    fit = kk.fit(x, 2, transition_covariates=COVARIATES[:, 0])
    intervals = fit.intervals()
    ax = render_plot(
        kk.plot.effects, fit, x, intervals=intervals, transition_covariates=COVARIATES[:, 0]
    )
    z, probabilities = ax.lines[0].get_data()
    intercepts, slopes = intervals["transition_intercepts"], intervals["transition_slopes"]
    assert probabilities == pytest.approx(
        special.expit(intercepts.value[0, 1] + slopes.value[0, 1] * z)
    )
    error = np.linalg.norm(intercepts.root[0, 1] + z[-1] * slopes.root[0, 1, 0])
    band = ax.collections[1].get_paths()[0].vertices
    expected = special.expit(special.logit(probabilities[-1]) + 1.959964 * error)
    assert band[:, 1].max() == pytest.approx(expected, rel=1e-5)


def test_effects_of_categorical_covariate_match_closed_form():
    logit = kk.Logit(TRANSITIONS, LOGIT.slopes, ["soil"], [["clay", "sand", "loam"]])
    frame = {"x": [0.0, 1, 2], "soil": ["sand", "clay", "loam"]}
    probabilities = (
        render_plot(kk.plot.effects, kk.HMM(START, logit, GAUSSIAN_EMISSIONS), frame)
        .lines[0]
        .get_ydata()
    )
    assert probabilities == pytest.approx(special.expit(np.log(1 / 9) + np.array([0, 0.4, -0.2])))


def test_residual_plots_match_residuals():
    x = GAUSSIAN_MODEL.sample(200)[0]
    values = kk.residuals(GAUSSIAN_MODEL, x, [100, 100])
    markers = render_plot(kk.plot.residuals, GAUSSIAN_MODEL, x, [100, 100]).lines[1]
    assert markers.get_ydata() == pytest.approx(np.sort(values))
    rows = (values - values.mean()).reshape(2, 100) / values.std()
    markers = render_plot(kk.plot.autocorrelation, GAUSSIAN_MODEL, x, [100, 100]).lines[1]
    assert markers.get_ydata()[2] == pytest.approx((rows[:, 3:] * rows[:, :-3]).mean())


def test_convergence_and_selection_plots_match_results():
    selection = kk.select(GAUSSIAN_MODEL.sample(300)[0], [1, 2, 3])
    lines = render_plot(kk.plot.selection, selection).lines
    assert list(lines[0].get_ydata()) == [fit.bic for fit in selection.fits]
    assert list(lines[2].get_xdata()) == [2]
    assert (
        render_plot(kk.plot.convergence, selection.best).lines[1].get_ydata()
        == selection.best.history
    ).all()


@pytest.mark.parametrize("plot", ["series", "distributions", "trellis", "residuals"])
def test_names_are_escaped(plot):
    emissions = kk.Categorical(
        CATEGORICAL_EMISSIONS.probabilities, [*SPECIAL_CHARACTER_NAMES, "$$"]
    )
    model = kk.HMM(
        START, TRANSITIONS, emissions, SPECIAL_CHARACTER_NAMES, columns=SPECIAL_CHARACTER_NAMES[:1]
    )
    ax = render_plot(getattr(kk.plot, plot), model, model.sample(9)[0])
    texts = get_legend_texts(ax) + [text.get_text() for text in ax.get_yticklabels()]
    assert r"_a \$x^\$ <b>" in texts


def test_missing_glyph_uses_fallback_font():
    model = kk.HMM(START, TRANSITIONS, GAUSSIAN_EMISSIONS, ["\N{SCRIPT SMALL G}", "é"])
    ax = render_plot(kk.plot.trellis, model, [0.0, 1])
    assert [text.get_text() for text in ax.get_yticklabels()] == list(model.states)


def test_plot_without_axes_creates_figure_unless_it_raises():
    pyplot.switch_backend("agg")
    with pytest.raises(kk.InputError, match="a trellis shows 60"):
        kk.plot.trellis(GAUSSIAN_MODEL, np.zeros(61))
    assert not pyplot.get_fignums()
    assert kk.plot.transitions(GAUSSIAN_MODEL).figure is pyplot.gcf()
    pyplot.close("all")


@pytest.mark.parametrize(
    ("plot", "message"),
    [
        (lambda ax: kk.plot.series("model", [0.0], ax=ax), "model: expected"),
        (lambda ax: kk.plot.series(GAUSSIAN_MODEL, [0.0], feature="y", ax=ax), "feature: "),
        (lambda ax: kk.plot.series(GAUSSIAN_MODEL, [0.0], ax=ax.figure), "ax: expected"),
        (lambda ax: kk.plot.effects(GAUSSIAN_MODEL, [0.0], ax=ax), "no covariates"),
        (lambda ax: kk.plot.distributions(GAUSSIAN_MODEL, [np.nan], ax=ax), "is missing"),
        (lambda ax: kk.plot.convergence(GAUSSIAN_MODEL, ax=ax), "expected a kk.Fit"),
    ],
)
def test_plots_reject_invalid_arguments(plot, message):
    with pytest.raises(kk.InputError, match=message):
        plot(create_axes())


def test_import_does_not_load_matplotlib():
    code = "import sys; from kakure import *; print('matplotlib' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
