"""Plots, such as `kk.plot.series(model, x)`.

Each function draws on `ax`, or on a new figure if `ax` is None, and returns the Matplotlib axes.
`model` is an `HMM` or a `Fit`. `x`, `lengths` and `**options` are as for the methods of `HMM`.
"""

from collections.abc import Callable
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike
lazy from matplotlib.axes import Axes

from kakure.core import validation
from kakure.core.errors import InputError, format_value
from kakure.core.types import Observations
from kakure.data.inputs import InputOptions
from kakure.fitting import Fit, Intervals, Selection
from kakure.model.hmm import HMM
from kakure.reporting.plots import diagram, residual_plots, scores
from kakure.reporting.plots import distributions as _distributions
from kakure.reporting.plots import effects as _effects
from kakure.reporting.plots import series as _series
from kakure.reporting.plots import trellis as _trellis
from kakure.reporting.plots.canvas import (
    DEFAULT_FIGURE_SIZE,
    SQUARE_FIGURE_SIZE,
    WIDE_FIGURE_SIZE,
    use_axes,
)
from kakure.reporting.view import Feature, ReportContext, get_model

__all__ = [
    "autocorrelation",
    "convergence",
    "distributions",
    "effects",
    "residuals",
    "selection",
    "series",
    "transitions",
    "trellis",
]


def series(
    model: HMM | Fit,
    x: Observations,
    lengths: ArrayLike | None = None,
    *,
    feature: int | str = 0,
    ax: Axes | None = None,
    **options: Unpack[InputOptions],
) -> Axes:
    """Plot one feature over time, shaded by the Viterbi path, above the posteriors.

    Parameters
    ----------
    feature : int or str
        The index or name of the column.
    """
    context = ReportContext(model, x, lengths, options)
    selected = context.get_feature(feature)
    with use_axes(ax, WIDE_FIGURE_SIZE) as axes:
        _series.draw_series(axes, context, selected)
    return axes


def distributions(
    model: HMM | Fit,
    x: Observations,
    lengths: ArrayLike | None = None,
    *,
    feature: int | str = 0,
    ax: Axes | None = None,
    **options: Unpack[InputOptions],
) -> Axes:
    """Plot each state's distribution, weighted by its occupancy, over the histogram.

    Parameters
    ----------
    feature : int or str
        The index or name of the column.
    """
    context = ReportContext(model, x, lengths, options)
    selected = context.get_feature(feature)
    with use_axes(ax, DEFAULT_FIGURE_SIZE) as axes:
        _distributions.draw_distributions(axes, context, selected)
    return axes


def transitions(model: HMM | Fit, *, ax: Axes | None = None) -> Axes:
    """Plot the transition diagram, or the matrix if the diagram would be crowded."""
    with use_axes(ax, SQUARE_FIGURE_SIZE) as axes:
        diagram.draw_transitions(axes, get_model(model))
    return axes


def trellis(
    model: HMM | Fit, x: Observations, *, ax: Axes | None = None, **options: Unpack[InputOptions]
) -> Axes:
    """Plot the trellis of one short sequence, with the posteriors and the Viterbi path."""
    context = ReportContext(model, x, None, options)
    with use_axes(ax, (WIDE_FIGURE_SIZE[0], 1.6 + 0.5 * min(context.model.n_states, 10))) as axes:
        _trellis.draw_trellis(axes, context)
    return axes


def effects(
    model: HMM | Fit,
    x: Observations,
    lengths: ArrayLike | None = None,
    *,
    covariate: str | None = None,
    intervals: Intervals | None = None,
    ax: Axes | None = None,
    **options: Unpack[InputOptions],
) -> Axes:
    """Plot each transition probability against one covariate, over its range in the data.

    Parameters
    ----------
    covariate : str, optional
        The covariate to vary, by default the first. The others are fixed at their means.
    intervals : Intervals, optional
        The intervals of the same fit. They add confidence bands.
    """
    context = ReportContext(model, x, lengths, options)
    if (
        intervals is not None
        and _validate_type("intervals", intervals, Intervals).model is not context.model
    ):
        raise InputError("these intervals belong to another model.", argument="intervals")
    with use_axes(ax, DEFAULT_FIGURE_SIZE) as axes:
        _effects.draw_effects(axes, context, covariate, intervals)
    return axes


def residuals(
    model: HMM | Fit,
    x: Observations,
    lengths: ArrayLike | None = None,
    *,
    feature: int | str = 0,
    seed: int | np.random.Generator = 0,
    ax: Axes | None = None,
    **options: Unpack[InputOptions],
) -> Axes:
    """Draw a normal quantile plot of `kk.residuals`. A correct model follows the diagonal.

    Parameters
    ----------
    feature : int or str
        The index or name of the column.
    seed : int or numpy.random.Generator
        The seed for the residuals of discrete values.
    """
    context = ReportContext(model, x, lengths, options)
    return _plot_residuals(residual_plots.draw_quantiles, context, feature, seed, ax)


def autocorrelation(
    model: HMM | Fit,
    x: Observations,
    lengths: ArrayLike | None = None,
    *,
    feature: int | str = 0,
    seed: int | np.random.Generator = 0,
    ax: Axes | None = None,
    **options: Unpack[InputOptions],
) -> Axes:
    """Plot the autocorrelation of `kk.residuals`. Outside the band, dependence is unexplained.

    Parameters
    ----------
    feature : int or str
        The index or name of the column.
    seed : int or numpy.random.Generator
        The seed for the residuals of discrete values.
    """
    context = ReportContext(model, x, lengths, options)
    return _plot_residuals(residual_plots.draw_autocorrelation, context, feature, seed, ax)


def convergence(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Plot the objective of `fit` after each update."""
    with use_axes(ax, DEFAULT_FIGURE_SIZE) as axes:
        scores.draw_convergence(axes, _validate_type("fit", fit, Fit))
    return axes


def selection(selection: Selection, *, ax: Axes | None = None) -> Axes:
    """Plot the criteria of a `kk.select` result against the number of states."""
    with use_axes(ax, DEFAULT_FIGURE_SIZE) as axes:
        scores.draw_selection(axes, _validate_type("selection", selection, Selection))
    return axes


def _plot_residuals(
    draw: Callable[[Axes, residual_plots.ResidualSample, Feature], None],
    context: ReportContext,
    feature: int | str,
    seed: int | np.random.Generator,
    ax: Axes | None,
) -> Axes:
    selected = context.get_feature(feature)
    sample = residual_plots.ResidualSample.from_context(
        context, validation.create_generator(seed, "residuals")
    )
    with use_axes(ax, DEFAULT_FIGURE_SIZE) as axes:
        draw(axes, sample, selected)
    return axes


def _validate_type[T](name: str, value: object, expected_type: type[T]) -> T:
    if not isinstance(value, expected_type):
        raise InputError(
            f"expected a kk.{expected_type.__name__}, got {format_value(value)}.", argument=name
        )
    return value
