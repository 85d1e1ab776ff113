"""The observations over time, shaded by the Viterbi path, above the posteriors.

A long series is first reduced to `_MAX_BINS` bins, so that drawing time is bounded.
"""

from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.dates import date2num
lazy from matplotlib.patches import Patch

from kakure.core.types import Array, Floats, Integers
from kakure.emissions import VonMises
from kakure.reporting.plots import canvas
from kakure.reporting.plots.canvas import DARK_GREY, GREY, LINE_STYLES, format_label
from kakure.reporting.view import Feature, ReportContext

_MAX_BINS = 1500
_FREQUENCY_WINDOW_COUNT = 60
_POSTERIORS_TOP, _SERIES_BOTTOM = 0.2, 0.26  # In axes coordinates.
_MAX_LABELED_SEQUENCES, _MAX_SEPARATED_SEQUENCES, _MAX_SYMBOLS = 12, 100, 20


def draw_series(ax: Axes, context: ReportContext, feature: Feature) -> None:
    canvas.check_state_count(context.model)
    offsets = _compute_bin_offsets(context.data.n_steps, _MAX_BINS)
    edges = _compute_bin_edges(context, offsets)
    colors = canvas.get_state_colors(context.model.n_states)
    _draw_path_shading(ax, context.path.states, offsets, edges, colors)
    lines = _draw_observations(ax, context, feature, offsets)
    _draw_posteriors(ax, _compute_bin_means(context.posteriors, offsets), edges, colors)
    has_sequence_labels = _draw_sequence_boundaries(ax, context)
    ax.set_xlim(edges[0], edges[-1])
    ax.set_xlabel(format_label(context.time_axis[0] if context.time_axis else "step"))
    if context.time_axis and context.time_axis[1].dtype.kind == "M":
        ax.xaxis_date()
    elif not context.time_axis or context.time_axis[1].dtype.kind != "f":
        canvas.set_integer_ticks(ax.xaxis)
        if not context.time_axis or edges[-1] > 1e4:
            ax.xaxis.set_major_formatter("{x:,.0f}")
    handles = [*(Patch(color=color) for color in colors), *lines.values()]
    canvas.draw_legend(
        ax, handles, [*canvas.get_state_labels(context.model), *lines], 1.4 * has_sequence_labels
    )


def _compute_bin_offsets(n_steps: int, max_bins: int) -> Integers:
    return np.linspace(0, n_steps, min(n_steps, max_bins) + 1).round().astype(np.int64)


def _compute_bin_means(values: Array, offsets: Integers) -> Floats:
    sums = np.add.reduceat(values, offsets[:-1], dtype=np.float64)
    return np.asarray((sums.T / np.diff(offsets)).T)


def _compute_x_positions(context: ReportContext, steps: Integers) -> Floats:
    """Return the x coordinate of each of `steps`."""
    times = context.time_axis[1][steps] if context.time_axis else steps
    if times.dtype.kind == "M":
        times = date2num(times)  # type: ignore[no-untyped-call]
    return np.asarray(times, np.float64)


def _compute_bin_edges(context: ReportContext, offsets: Integers) -> Floats:
    """Return the x coordinates halfway between the steps before and after each offset."""
    last = context.data.n_steps - 1
    edges = (
        _compute_x_positions(context, (offsets - 1).clip(0))
        + _compute_x_positions(context, offsets.clip(max=last))
    ) / 2
    end_positions = _compute_x_positions(context, np.array([0, 1, last - 1, last]).clip(0, last))
    edges[offsets == 0] -= (end_positions[1] - end_positions[0] or 1) / 2
    edges[offsets > last] += (end_positions[3] - end_positions[2] or 1) / 2
    return edges


def _draw_path_shading(
    ax: Axes, states: Integers, offsets: Integers, edges: Floats, colors: Floats
) -> None:
    """Shade each bin with the mean color of its states."""
    n_states, sizes = len(colors), np.diff(offsets)
    counts = np.array(
        [
            np.bincount(bin_states, minlength=n_states)
            for bin_states in np.split(states, offsets[1:-1])
        ]
    )
    blend = canvas.tint_color(counts / sizes[:, None] @ colors, 0.3).clip(0, 1)
    limits = ax.dataLim.frozen()
    ax.pcolormesh(
        edges, [_SERIES_BOTTOM, 1], blend[None], transform=ax.get_xaxis_transform(), rasterized=True
    )
    ax.dataLim.set(limits)


def _draw_observations(
    ax: Axes, context: ReportContext, feature: Feature, offsets: Integers
) -> dict[str, Any]:
    """Draw the values of `feature`, and return the lines that need legend entries."""
    values, symbols, lines = feature.values, feature.symbols, {}
    is_short, title = len(values) <= _MAX_BINS, format_label(feature.name)
    positions = _compute_x_positions(context, (offsets[:-1] + offsets[1:] - 1) // 2)
    marker_style: dict[str, Any] = {
        "color": DARK_GREY,
        "markersize": 5 if len(values) <= 150 else 2.5,
    }
    if symbols is not None and is_short:
        codes = _find_frequent_codes(values, len(symbols), _MAX_SYMBOLS)
        rows = np.where(values[:, None] == codes, np.arange(len(codes)), 0).sum(axis=1)
        ax.plot(positions, np.where(np.isin(values, codes), rows, np.nan), ".", **marker_style)
        ax.set_yticks(range(len(codes)), [format_label(symbols[code]) for code in codes])
        _set_series_limits(ax, -0.5, len(codes) - 0.5)
    elif symbols is not None:
        lines = _draw_symbol_frequencies(ax, context, feature, symbols)
        window_size = len(values) / _FREQUENCY_WINDOW_COUNT
        title = f"frequency per {float(f'{window_size:.2g}'):,.0f} steps"
    elif not is_short:
        values = values.astype(np.float64, copy=False)
        minima, maxima = (ufunc.reduceat(values, offsets[:-1]) for ufunc in (np.fmin, np.fmax))
        ax.fill_between(positions, minima, maxima, color=DARK_GREY, linewidth=0.4, alpha=0.75)
    elif feature.has_family(VonMises):  # A line would jump where an angle wraps.
        ax.plot(positions, values, ".", **marker_style)
    else:
        boundaries = context.data.offsets[1:-1]
        separated = (
            np.insert(a.astype(np.float64), boundaries, np.nan) for a in (positions, values)
        )
        marker_style["markersize"] -= 1
        ax.plot(*separated, ".-", linewidth=0.8, **marker_style)
    if symbols is None or not is_short:
        lower, upper = ax.dataLim.intervaly if np.isfinite(ax.dataLim.y0) else (0, 1)
        margin = 0.05 * (upper - lower or abs(upper) or 1)
        ax.set_ylim(lower - margin, upper + margin)
        ax.set_yticks([y for y in ax.get_yticks() if lower - margin <= y <= upper + margin])
        _set_series_limits(ax, lower - margin, upper + margin)
    ax.set_ylabel(title, y=(1 + _SERIES_BOTTOM) / 2)
    return lines


def _find_frequent_codes(values: Array, n_symbols: int, max_count: int) -> Integers:
    counts = np.bincount(values.astype(np.int64, copy=False), minlength=n_symbols)[:n_symbols]
    return np.sort(np.argsort(-counts, kind="stable")[:max_count])


def _draw_symbol_frequencies(
    ax: Axes, context: ReportContext, feature: Feature, symbols: tuple[Any, ...]
) -> dict[str, Any]:
    values, lines = feature.values, {}
    offsets = _compute_bin_offsets(len(values), _FREQUENCY_WINDOW_COUNT)
    positions = _compute_x_positions(context, (offsets[:-1] + offsets[1:]) // 2)
    observed_fractions = _compute_bin_means(values != len(symbols), offsets)
    for i, code in enumerate(_find_frequent_codes(values, len(symbols), len(LINE_STYLES))):
        frequencies = _compute_bin_means(values == code, offsets) / np.where(
            observed_fractions > 0, observed_fractions, np.nan
        )
        style = {
            "color": (DARK_GREY, "#6b6b6b")[i % 2],
            "linestyle": LINE_STYLES[i // 2],
            "linewidth": 1.3,
        }
        (lines[str(symbols[code])],) = ax.plot(positions, frequencies, **style)  # type: ignore[arg-type]
    return lines


def _set_series_limits(ax: Axes, lower: float, upper: float) -> None:
    """Map the range from `lower` to `upper` to the part of the axes above `_SERIES_BOTTOM`."""
    ax.set_ylim(upper - (upper - lower) / (1 - _SERIES_BOTTOM), upper)
    ax.spines["left"].set_bounds(lower, upper)


def _draw_posteriors(ax: Axes, posteriors: Floats, edges: Floats, colors: Floats) -> None:
    inset = ax.inset_axes((0, 0, 1, _POSTERIORS_TOP), sharex=ax)
    heights = np.vstack([posteriors, posteriors[-1:]]).T
    inset.stackplot(edges, heights, colors=list(colors), step="post", linewidth=0)
    inset.set(ylim=(0, 1), yticks=[0, 1], ylabel="P(state)")
    inset.tick_params(bottom=False, labelbottom=False)
    inset.spines[["top", "right"]].set_visible(False)
    inset.xaxis.offsetText.set_visible(False)


def _draw_sequence_boundaries(ax: Axes, context: ReportContext) -> bool:
    """Draw lines between the sequences. Return whether their names are drawn above them."""
    names, n_sequences = context.sequence_names, context.data.n_sequences
    edges = (
        _compute_bin_edges(context, context.data.offsets)
        if 1 < n_sequences <= _MAX_SEPARATED_SEQUENCES
        else np.empty(0)
    )
    for edge in edges[1:-1]:
        ax.axvline(edge, color="white", linewidth=2.5, zorder=6)
        ax.axvline(edge, color=GREY, linewidth=0.8, zorder=6)
    if not (names and 1 < n_sequences <= _MAX_LABELED_SEQUENCES):
        return False
    for name, center in zip(names, (edges[1:] + edges[:-1]) / 2, strict=True):
        transform = ax.get_xaxis_transform()
        ax.text(
            center,
            1.01,
            format_label(name),
            transform=transform,
            ha="center",
            va="bottom",
            size="small",
        )
    return True
