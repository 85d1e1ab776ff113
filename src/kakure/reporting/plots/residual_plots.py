"""Quantile and autocorrelation plots of pseudo-residuals."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib.axes import Axes
lazy from scipy.special import betaincinv, ndtri

from kakure.core.errors import InputError, format_value
from kakure.core.types import Floats
from kakure.fitting.uncertainty.wald import compute_critical_value
from kakure.reporting.plots import canvas
from kakure.reporting.plots.canvas import DARK_GREY, GREY, LIGHT_GREY
from kakure.reporting.pseudo_residuals import compute_residuals
from kakure.reporting.view import Feature, ReportContext

_WINDOW_COUNT, _WINDOW_LENGTH = 100, 2000  # Longer data are subsampled to these windows.
_MAX_POINTS, _MAX_LAG, _CONFIDENCE_LEVEL = 600, 30, 0.95


class ResidualSample(NamedTuple):
    """The residuals of all steps or, for long data, of evenly spaced windows."""

    values: Floats  # (steps, features)
    window_ids: NDArray[np.intp]
    """Equal for consecutive steps of one sequence."""

    @classmethod
    def from_context(cls, context: ReportContext, rng: np.random.Generator) -> ResidualSample:
        n_steps = context.data.n_steps
        if n_steps <= _WINDOW_COUNT * _WINDOW_LENGTH:
            steps = np.arange(n_steps)
        else:
            window_starts = np.linspace(0, n_steps - _WINDOW_LENGTH, _WINDOW_COUNT).astype(np.intp)
            steps = (window_starts[:, None] + np.arange(_WINDOW_LENGTH)).ravel()
        is_first = np.isin(steps, context.data.offsets) | (np.diff(steps, prepend=0) != 1)
        return cls(compute_residuals(context.problem, steps, rng), is_first.cumsum())

    def get_column(self, feature: Feature) -> Floats:
        values = self.values[:, feature.column_index]
        if np.count_nonzero(~np.isnan(values)) < 2:
            raise InputError(
                f"{format_value(feature.name)} has fewer than two residuals.", argument="x"
            )
        return values


def draw_quantiles(ax: Axes, sample: ResidualSample, feature: Feature) -> None:
    """Draw a normal quantile plot with a pointwise 95% band."""
    values = sample.get_column(feature)
    values = np.sort(values[~np.isnan(values)])
    n = len(values)
    expected = ndtri((np.arange(n) + 0.5) / n)
    if n > _MAX_POINTS:  # Even spacing keeps every point of the tails.
        ranks = np.unique(
            expected.searchsorted(np.linspace(expected[0], expected[-1], _MAX_POINTS))
        )
    else:
        ranks = np.arange(n)
    lower, upper = (
        ndtri(betaincinv(ranks + 1, n - ranks, (1 + sign * _CONFIDENCE_LEVEL) / 2))
        for sign in (-1, 1)
    )
    band = ax.fill_between(expected[ranks], lower, upper, color=LIGHT_GREY, linewidth=0)
    ax.plot(expected[[0, -1]], expected[[0, -1]], color=GREY, linewidth=1)
    (markers,) = ax.plot(expected[ranks], values[ranks], ".", color=DARK_GREY, markersize=4)
    ax.set(xlabel="normal quantile", ylabel="pseudo-residual")
    canvas.draw_legend(ax, [markers, band], [feature.name, "95% band"])


def draw_autocorrelation(ax: Axes, sample: ResidualSample, feature: Feature) -> None:
    """Draw the autocorrelation, excluding pairs that have a missing value or span two windows."""
    values, window_ids = sample.get_column(feature), sample.window_ids
    centered = values - np.nanmean(values)
    lags = np.arange(1, np.clip(len(values) // 5, 1, _MAX_LAG) + 1)
    sums, counts = np.zeros((2, len(lags)))
    for i, lag in enumerate(lags):
        products = (centered[lag:] * centered[:-lag])[window_ids[lag:] == window_ids[:-lag]]
        sums[i], counts[i] = np.nansum(products), np.count_nonzero(~np.isnan(products))
    counts[counts == 0] = np.nan
    correlations = sums / counts / (np.nanvar(values) or np.nan)
    half_widths = compute_critical_value(_CONFIDENCE_LEVEL) / np.sqrt(
        np.r_[counts[0], counts, counts[-1]]
    )
    positions = np.r_[0.4, lags, lags[-1] + 0.6]
    band = ax.fill_between(positions, -half_widths, half_widths, color=LIGHT_GREY, linewidth=0)
    ax.axhline(0, color=GREY, linewidth=1)
    ax.vlines(lags, 0, correlations, DARK_GREY, linewidth=1.2)
    (markers,) = ax.plot(lags, correlations, "o", color=DARK_GREY, markersize=3.5)
    extent = 1.3 * max(map(abs, ax.get_ylim()))
    ax.set(xlim=positions[[0, -1]], ylim=(-extent, extent), xlabel="lag")
    ax.set_ylabel("autocorrelation of pseudo-residuals")
    canvas.set_integer_ticks(ax.xaxis)
    canvas.draw_legend(ax, [markers, band], [feature.name, "95% band"])
