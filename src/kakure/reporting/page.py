"""A self-contained HTML report of a model's results and diagnostics on a data set."""

import base64
import io
from collections.abc import Callable, Iterator
from html import escape
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike
lazy from matplotlib.figure import Figure

from kakure.core import validation
from kakure.core.display import DisplayTable, render_html
from kakure.core.errors import InputError
from kakure.core.types import Observations, PathName
from kakure.data.inputs import InputOptions
from kakure.fitting import Fit, Intervals, baum_welch
from kakure.fitting.result import summarize_search
from kakure.inference.likelihood import compute_log_likelihoods
from kakure.inference.model_parts import get_parts
from kakure.io import files
from kakure.io.arrays import require_separate_output
from kakure.model import description
from kakure.model.description import format_count
from kakure.model.hmm import HMM, replace_parameters
from kakure.reporting import segments
from kakure.reporting.plots import diagram, distributions, effects, residual_plots, scores, series
from kakure.reporting.plots.canvas import (
    DEFAULT_FIGURE_SIZE,
    SQUARE_FIGURE_SIZE,
    WIDE_FIGURE_SIZE,
    use_axes,
    use_svg_settings,
)
from kakure.reporting.view import Feature, ReportContext

_MAX_FEATURES = 6  # Also the limit on covariates.
_MAX_INTERVAL_COST = 2e9  # In n_steps * n_parameters**2. At this limit, intervals take seconds.
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 60rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; line-height: 1.25; margin-bottom: 0.4rem; }
h2 { font-size: 1.2rem; margin-top: 2.2rem; border-bottom: 1px solid #ddd; }
img { display: block; width: 100%; }
.wide { margin: 1rem 0; }
.pairs { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr));
  gap: 1rem 2rem; align-items: center; }
.pairs img { max-height: 24rem; }
.tables { overflow: auto; max-height: 60rem; }
table { border-collapse: collapse; font-size: 0.9rem; font-variant-numeric: tabular-nums;
  border-block: 1.5px solid #222; white-space: nowrap; }
th { border-bottom: 1px solid #999; font-weight: 600; }
p:has(+ table) { margin: 1rem 0 0.3rem; font-weight: 600; font-size: 0.9rem; }
.note, table + p:last-child { color: #555; font-size: 0.9rem; }
@media print { .tables { max-height: none; } img, tr { break-inside: avoid; } }
"""
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def report(
    model: HMM | Fit,
    x: Observations,
    path: PathName,
    lengths: ArrayLike | None = None,
    **options: Unpack[InputOptions],
) -> None:
    """Write a self-contained HTML page with the summary, plots, intervals and segments.

    A section that cannot be computed is replaced by the reason.

    Parameters
    ----------
    model : HMM or Fit
        An `HMM` has intervals only if its parameters maximize the likelihood of `x`.
    x, lengths, **options
        The observations and their options, as for the methods of `HMM`.
    path : str or os.PathLike
        The file to write.
    """
    require_separate_output(path, x, "path")
    context = ReportContext(model, x, lengths, options)
    heading = _format_heading(context)  # Raises for impossible data, before errors are caught.
    intervals: Intervals | InputError
    try:
        fit = model if isinstance(model, Fit) else _build_fit(model, x, lengths, options)
        intervals = _compute_intervals(fit)
    except InputError as error:
        intervals = error
    title = escape(description.format_title(get_parts(context.model)))
    body = "\n".join(
        _render_sections(context, model if isinstance(model, Fit) else None, intervals)
    )
    page = (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">\n'
        f"<title>{title}</title>\n<style>{_STYLE}</style>\n</head>\n"
        f"<body>\n<h1>{title}</h1>\n<p>{heading}</p>\n{body}\n</body>\n</html>\n"
    )
    with files.open_output(path) as file:
        file.write(page.encode(errors="backslashreplace"))


def _format_heading(context: ReportContext) -> str:
    data, n_segments = context.data, len(context.path.segments)
    n_missing = context.problem.emissions.count_missing(data.values)
    missing = f", with {format_count(n_missing, 'missing value')}" * (n_missing > 0)
    return (
        f"{format_count(data.n_steps, 'step')} in "
        f"{format_count(data.n_sequences, 'sequence')}{missing}. "
        f"Log-likelihood {compute_log_likelihoods(context.problem).sum():.4f}. "
        f"The best path has {format_count(n_segments, 'segment')}."
    )


def _build_fit(
    model: HMM, x: Observations, lengths: ArrayLike | None, options: InputOptions
) -> Fit:
    """Wrap `model` in a `Fit`, without updating it.

    A model does not record `start="stationary"`, so that is inferred from its initial
    distribution: no other fit would reproduce the stationary distribution exactly.
    """
    chain = get_parts(model).chain
    # For a fit, `start` selects how the initial distribution is estimated.
    fit_options: dict[str, Any] = {
        name: value for name, value in options.items() if name != "start"
    }
    may_be_stationary = chain.order == 1 and not (
        chain.is_time_varying or chain.has_end or "transitions" in options
    )
    may_be_stationary = may_be_stationary and chain.graph.is_connected
    if may_be_stationary and np.allclose(model.start, model.stationary, rtol=1e-9, atol=0):
        return baum_welch(model, x, lengths, max_iter=0, start="stationary", **fit_options)
    return baum_welch(model, x, lengths, max_iter=0, **fit_options)


def _compute_intervals(fit: Fit) -> Intervals:
    if fit.n_parameters**2 * fit.n_steps > _MAX_INTERVAL_COST:
        size = (
            f"{format_count(fit.n_parameters, 'parameter')} on {format_count(fit.n_steps, 'step')}"
        )
        raise InputError(f"intervals for {size} take too long for a report.", argument="fit")
    return fit.intervals()


def _render_sections(
    context: ReportContext, fit: Fit | None, intervals: Intervals | InputError
) -> Iterator[str]:
    model, n_features = context.model, len(context.feature_names)
    features = [context.get_feature(i) for i in range(min(n_features, _MAX_FEATURES))]
    yield "<h2>States through time</h2>"
    yield _render_note(
        "The shading is the best path. Beneath it is each state's probability, given all the data."
        + f" Plots show the first {_MAX_FEATURES} of {n_features:,} features."
        * (n_features > _MAX_FEATURES)
    )
    plots = [
        _render_plot(
            f"{feature.name} through time", WIDE_FIGURE_SIZE, series.draw_series, context, feature
        )
        for feature in features
    ]
    yield _render_group("wide", plots)
    yield "<h2>Parameters</h2>"
    mean_chain = description.compute_mean_chain(context.problem)
    diagram_model = model
    if mean_chain and context.problem.chain.is_time_varying:
        diagram_model = replace_parameters(model, mean_chain, model.emissions)
        yield _render_note(
            "Each step has its own matrix. The diagram and dwell times use their mean."
        )
    diagram_image = _render_plot(
        "The transitions", SQUARE_FIGURE_SIZE, diagram.draw_transitions, diagram_model
    )
    tables = _render_tables(
        *description.build_parameter_tables(
            get_parts(model), context.occupancy, context.data.n_steps, mean=mean_chain
        )
    )
    yield _render_group("pairs", [tables, diagram_image])
    yield "<h2>Uncertainty</h2>"
    band_intervals = intervals if isinstance(intervals, Intervals) else None
    yield (
        _render_tables(*intervals.build_sections())
        if isinstance(intervals, Intervals)
        else _render_error(intervals)
    )
    if covariate_names := context.problem.chain.covariate_names:
        yield "<h2>Transitions against covariates</h2>"
        yield _render_note(
            "Any other covariates are at their means."
            + " Bands are 95% intervals." * bool(band_intervals)
        )
        names = covariate_names[:_MAX_FEATURES]
        plots = [
            _render_plot(
                f"Transitions against {name}",
                DEFAULT_FIGURE_SIZE,
                effects.draw_effects,
                context,
                name,
                band_intervals,
            )
            for name in names
        ]
        yield _render_group("pairs", plots)
    yield "<h2>Distributions</h2>"
    plots = [
        _render_plot(
            f"{feature.name} by state",
            DEFAULT_FIGURE_SIZE,
            distributions.draw_distributions,
            context,
            feature,
        )
        for feature in features
    ]
    yield _render_group("pairs", plots)
    yield "<h2>Residuals</h2>"
    yield from _render_residuals(context, features)
    if fit:
        yield "<h2>Fitting</h2>"
        plot = _render_plot(
            "The objective after each update", DEFAULT_FIGURE_SIZE, scores.draw_convergence, fit
        )
        yield _render_group("pairs", [_render_tables(*summarize_search(fit)), plot])
    yield "<h2>Segments</h2>"
    yield _render_tables(segments.build_segment_table(context))


def _render_residuals(context: ReportContext, features: list[Feature]) -> Iterator[str]:
    try:
        sample = residual_plots.ResidualSample.from_context(
            context, validation.create_generator(0, "residuals")
        )
    except InputError as error:
        yield _render_error(error)
        return
    yield _render_note(
        "Each is the normal quantile of an observation in its one-step forecast. If the model "
        "is correct, they are independent and normal, and about 95% lie in the bands."
    )
    draw_functions = {
        "Quantiles": residual_plots.draw_quantiles,
        "Autocorrelation": residual_plots.draw_autocorrelation,
    }
    plots = [
        _render_plot(
            f"{title} of the residuals of {feature.name}",
            DEFAULT_FIGURE_SIZE,
            draw,
            sample,
            feature,
        )
        for feature in features
        for title, draw in draw_functions.items()
    ]
    yield _render_group("pairs", plots)


def _render_plot(
    title: str, size: tuple[float, float], draw: Callable[..., None], *arguments: object
) -> str:
    """Return an inline SVG image. Its text stays text, so the browser's fonts render any script."""
    buffer = io.BytesIO()
    with use_svg_settings():
        figure = Figure(size, layout="constrained")
        try:
            with use_axes(figure.subplots(), size) as ax:
                draw(ax, *arguments)
        except InputError as error:
            return _render_error(error)
        figure.savefig(buffer, format="svg", dpi=200, bbox_inches="tight", metadata={"Date": None})
    encoded = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="{escape(title)}" src="data:image/svg+xml;base64,{encoded}">'


def _render_group(css_class: str, parts: list[str]) -> str:
    return f'<div class="{css_class}">{"".join(dict.fromkeys(parts))}</div>'


def _render_tables(*parts: DisplayTable | str) -> str:
    return f'<div class="tables">{render_html(parts)}</div>'


def _render_note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _render_error(error: InputError) -> str:
    return _render_note(f"Not shown ({error})")
