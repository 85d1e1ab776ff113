"""Each state's distribution of one feature, over the histogram of the data."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib.axes import Axes

from kakure.core.errors import InputError, format_value
from kakure.core.types import Floats, Name
from kakure.emissions import (
    Emissions,
    Family,
    Independent,
    Multinomial,
    VonMises,
    ZeroInflated,
)
from kakure.parameters.domains import ANGLE
from kakure.reporting.plots import canvas
from kakure.reporting.plots.canvas import DARK_GREY, LIGHT_GREY, format_label
from kakure.reporting.view import Feature, ReportContext

_MAX_HISTOGRAM_STEPS = 200_000
_MAX_AVERAGED_STEPS = 400  # For curves that depend on covariates or multinomial totals.
_GRID_SIZE, _MAX_BINS, _MAX_SYMBOLS = 200, 60, 20


def draw_distributions(ax: Axes, context: ReportContext, feature: Feature) -> None:
    canvas.check_state_count(context.model)
    steps = _subsample_steps(
        np.flatnonzero(~_get_missing_mask(context, feature)), _MAX_HISTOGRAM_STEPS
    )
    if not len(steps):
        raise InputError(f"every value of {format_value(feature.name)} is missing.", argument="x")
    if feature.symbols is None:
        _draw_numeric(ax, context, feature, steps)
    else:
        _draw_categorical(ax, context, feature, steps, feature.symbols)
    ax.set_xlabel(format_label(feature.name))


def _subsample_steps(steps: NDArray[np.intp], max_count: int) -> NDArray[np.intp]:
    """Sample at random, because evenly spaced steps could alias with a seasonal period."""
    if len(steps) <= max_count:
        return steps
    return np.sort(np.random.default_rng(0).choice(steps, max_count, replace=False))


def _get_missing_mask(context: ReportContext, feature: Feature) -> NDArray[np.bool_]:
    # Index from the end, because regression terms precede the observations.
    values = context.data.values[:, feature.column_index - context.model.emissions.n_features]
    return np.isnan(values) if feature.symbols is None else values >= len(feature.symbols)


def _get_feature_emissions(
    context: ReportContext, feature: Feature
) -> tuple[Emissions, NDArray[np.intp], int]:
    """Return the part that models `feature`, its encoded columns, and a negative index in them."""
    emissions = context.problem.emissions
    columns = np.arange(emissions.n_inputs + emissions.n_features)
    if not isinstance(emissions, Independent):
        return emissions, columns, feature.column_index - emissions.n_features
    parts = zip(emissions.split_encoded(columns[None]), emissions.column_slices, strict=True)
    return next(
        (part, part_columns[0], feature.column_index - features.stop)
        for (part, part_columns), features in parts
        if feature.column_index < features.stop
    )


def _compute_cdf(
    context: ReportContext, feature: Feature, steps: NDArray[np.intp], points: Floats, strict: bool
) -> Floats:
    """Return the CDF at `points`, as (points, states). If it varies, average it over `steps`."""
    emissions, columns, index = _get_feature_emissions(context, feature)
    is_step_dependent = emissions.n_inputs > 0 or feature.has_family(Multinomial)
    steps = _subsample_steps(steps, _MAX_AVERAGED_STEPS if is_step_dependent else 1)
    rows = context.data.values[np.ix_(steps, columns)].astype(float)
    weights = context.posteriors[steps] + 1e-12
    mean_cdf = np.zeros((len(points), emissions.n_states))
    for row, weight in zip(rows, weights / weights.sum(axis=0), strict=True):
        grid = np.tile(row, (len(points), 1))
        if feature.has_family(Multinomial):
            # Adjust another count, so that the total stays constant.
            other_index = index + 1 if index < -1 else index - 1
            grid[:, other_index] = np.nan_to_num(row[other_index]) + row[index] - points
        grid[:, index] = points
        mean_cdf += weight * emissions.cdf(grid, strict)[:, :, index]
    return mean_cdf


def _compute_masses(
    context: ReportContext, feature: Feature, steps: NDArray[np.intp], edges: Floats
) -> Floats:
    """Return the probability strictly between consecutive `edges`, of shape (cells, states)."""
    family = feature.families[-1]
    if isinstance(family, Family) and type(family).cdf is Family.cdf and family.is_separable:
        return _integrate_densities(context, feature, edges)
    if _has_integer_support(feature):
        return np.diff(_compute_cdf(context, feature, steps, np.floor(edges), False), axis=0)
    strict_cdf = _compute_cdf(context, feature, steps, edges[1:], True)
    return strict_cdf - _compute_cdf(context, feature, steps, edges[:-1], False)


def _integrate_densities(context: ReportContext, feature: Feature, edges: Floats) -> Floats:
    """Approximate `_compute_masses` by the midpoint rule, for a custom family with no `cdf`."""
    (emissions, _, index) = _get_feature_emissions(context, feature)
    widths = np.diff(edges)[:, None]
    points_per_cell = int(min(widths[0, 0], _GRID_SIZE)) if _has_integer_support(feature) else 1
    points = (
        edges[:-1, None] + widths * (np.arange(points_per_cell) + 0.5) / points_per_cell
    ).ravel()
    grid = np.tile(
        np.r_[np.zeros(emissions.n_inputs), emissions.missing_observation], (len(points), 1)
    )
    grid[:, index] = points.round() if _has_integer_support(feature) else points
    densities = np.exp(emissions.compute_step_log_densities(grid)).reshape(
        len(widths), points_per_cell, -1
    )
    return np.asarray(densities.mean(axis=1) * widths)


def _has_integer_support(feature: Feature) -> bool:
    support = getattr(feature.families[-1], "support", None)
    return bool(support and support.is_integer)


def _draw_numeric(
    ax: Axes, context: ReportContext, feature: Feature, steps: NDArray[np.intp]
) -> None:
    values, is_integer = feature.values[steps].astype(np.float64), _has_integer_support(feature)
    if feature.has_family(VonMises):
        values = ANGLE.from_unconstrained(values)
    # Exact zeros have no density.
    plotted = values[values != 0] if feature.has_family(ZeroInflated) and not is_integer else values
    if not len(plotted):
        raise InputError(f"every value of {format_value(feature.name)} is 0.", argument="x")
    is_log = (
        not is_integer
        and plotted.min() > 0
        and np.quantile(plotted, 0.99) > 10 * np.median(plotted)
    )
    scaled = np.log10(plotted) if is_log else plotted
    bin_edges, grid_edges = _compute_edges(scaled, is_integer, feature.has_family(VonMises))
    if (
        feature.has_family(ZeroInflated)
        and not is_log
        and not is_integer
        and grid_edges[0] < 0 < grid_edges[-1]
    ):
        grid_edges = grid_edges - grid_edges[abs(grid_edges).argmin()]
    heights = np.histogram(scaled, bin_edges)[0] / len(values) / np.diff(bin_edges)
    centers, widths = (grid_edges[1:] + grid_edges[:-1]) / 2, np.diff(grid_edges)[:, None]
    if is_log:
        bin_edges, grid_edges, centers = 10**bin_edges, 10**grid_edges, 10**centers
        ax.set_xscale("log")
    fractions = context.posteriors[steps].mean(axis=0)
    curves = fractions * _compute_masses(context, feature, steps, grid_edges).clip(0) / widths
    has_markers = is_integer and widths.max() == 1
    style: dict[str, Any] = {"marker": "o", "markersize": 3} if has_markers else {}
    handles: list[Any] = [
        ax.plot(centers, curve, color=color, linewidth=1.3 if has_markers else 1.8, **style)[0]
        for curve, color in zip(curves.T, canvas.get_state_colors(len(fractions)), strict=True)
    ]
    handles += ax.plot(centers, curves.sum(axis=1), "--", color=DARK_GREY, linewidth=1)
    ax.bar(
        bin_edges[:-1],
        heights,
        np.diff(bin_edges),
        align="edge",
        color=LIGHT_GREY,
        edgecolor="white",
        lw=0.5,
    )
    # Limit the y range, which a collapsed state or a pole would otherwise dominate.
    ax.set_ylim(0, 1.05 * max(heights.max(), min(curves.sum(axis=1).max(), 2 * heights.max())))
    ax.set_ylabel("probability" if is_integer else "density per decade" if is_log else "density")
    if is_integer:
        canvas.set_integer_ticks(ax.xaxis)
    if feature.has_family(VonMises):
        ax.set_xticks(
            np.pi * np.arange(-2, 3) / 2, ["\N{MINUS SIGN}π", "\N{MINUS SIGN}π/2", "0", "π/2", "π"]
        )
    canvas.draw_legend(ax, handles, [*canvas.get_state_labels(context.model), "all"])


def _compute_edges(values: Floats, is_integer: bool, is_angle: bool) -> tuple[Floats, Floats]:
    """Return the edges of the histogram bins, and those of the finer grid for the curves."""
    lower, upper = np.quantile(values, [0.005, 0.995])
    margin = 0.3 * (upper - lower)  # More distant outliers would compress the other data.
    lower, upper = max(lower - margin, values.min()), min(upper + margin, values.max())
    n_bins = int(np.clip(2.5 * len(values) ** (1 / 3), 8, _MAX_BINS))
    if is_integer:
        width = 1 if upper - lower < _MAX_BINS else np.ceil((upper - lower + 1) / n_bins)
        edges = np.floor(lower) - 0.5 + width * np.arange((upper - np.floor(lower)) // width + 2)
        return edges, edges
    if lower == upper:
        lower, upper = lower + np.array([-0.1, 0.1]) * (abs(lower) or 1)
    lower, upper = (-np.pi, np.pi) if is_angle else (lower, upper)
    return np.linspace(lower, upper, n_bins + 1), np.linspace(lower, upper, _GRID_SIZE + 1)


def _draw_categorical(
    ax: Axes,
    context: ReportContext,
    feature: Feature,
    steps: NDArray[np.intp],
    symbols: tuple[Name, ...],
) -> None:
    counts = np.bincount(feature.values[steps].astype(np.intp), minlength=len(symbols))
    fractions = counts / len(steps)
    codes = np.sort(np.argsort(-fractions, kind="stable")[:_MAX_SYMBOLS])
    cdf, strict_cdf = (
        _compute_cdf(context, feature, steps, codes.astype(float), strict)
        for strict in (False, True)
    )
    n_states, positions = context.model.n_states, np.arange(len(codes))
    handles: list[Any] = [
        ax.bar(
            positions + 0.8 * ((k + 0.5) / n_states - 0.5),
            (cdf - strict_cdf)[:, k],
            0.8 / n_states,
            color=color,
        )
        for k, color in enumerate(canvas.get_state_colors(n_states))
    ]
    handles.append(
        ax.hlines(fractions[codes], positions - 0.45, positions + 0.45, DARK_GREY, linewidth=1.5)
    )
    canvas.set_category_ticks(ax, (symbols[code] for code in codes))
    ax.set_ylabel("probability in each state")
    canvas.draw_legend(ax, handles, [*canvas.get_state_labels(context.model), "all the data"])
