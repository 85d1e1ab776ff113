"""Transition probabilities as a function of one covariate."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from matplotlib.axes import Axes

from kakure.core import validation
from kakure.core.errors import InputError
from kakure.core.types import Array, Floats, Name
from kakure.fitting import Intervals
from kakure.fitting.uncertainty.information import compute_norms
from kakure.fitting.uncertainty.wald import compute_critical_value, compute_interval_bounds
from kakure.reporting.plots import canvas
from kakure.reporting.plots.canvas import GREY, LINE_STYLES, format_label
from kakure.reporting.view import ReportContext
from kakure.transitions import Chain

_MAX_STATES, _GRID_SIZE, _MAX_RUG_MARKS = len(LINE_STYLES), 101, 1000
_MAX_SECOND_ORDER_STATES = 3  # Needs a line style for each (previous, next) pair of a state.
_MAX_LEGEND_ENTRIES = 18
_MARKERS = "osD^vP"


class _Curve(NamedTuple):
    row: int  # The expanded source state.
    target: int
    style_index: int
    label: str


def draw_effects(
    ax: Axes, context: ReportContext, covariate: str | None, intervals: Intervals | None
) -> None:
    """Draw the effect of `covariate`, with the other terms at their means in the data."""
    chain, inputs = context.problem.chain, np.asarray(context.data.transition_inputs)
    if (design := chain.model.design) is None:
        raise InputError("its transitions depend on no covariates.", argument="model")
    canvas.check_state_count(
        context.model, _MAX_STATES if chain.order == 1 else _MAX_SECOND_ORDER_STATES
    )
    covariate = validation.validate_choice("covariate", covariate or design.names[0], design.names)
    index = design.names.index(covariate)
    first_term = sum(
        1 if levels is None else len(levels) - 1 for levels in design.categories[:index]
    )
    if (categories := design.categories[index]) is None:
        observed = inputs[:, first_term] + design.origin[first_term]
        positions = np.linspace(observed.min(), observed.max(), _GRID_SIZE)
        covariate_terms = positions[:, None]
        rug, transform = observed[:: 1 + len(observed) // _MAX_RUG_MARKS], ax.get_xaxis_transform()
        ax.vlines(rug, 0, 0.025, GREY, transform=transform, linewidth=0.5, alpha=0.5)
    else:
        positions = np.arange(float(len(categories)))
        covariate_terms = np.eye(len(categories))[:, 1:]
        ax.set_xlim(-0.5, len(positions) - 0.5)
        canvas.set_category_ticks(ax, categories)
    terms = np.tile(inputs.mean(axis=0), (len(covariate_terms), 1))
    columns = first_term + np.arange(covariate_terms.shape[1])
    terms[:, columns] = covariate_terms - design.origin[columns]
    weights = _to_rows(chain, chain.scatter_transitions(chain.compute_weights(terms)))
    probabilities = np.moveaxis(weights, -1, 0)
    bounds = (
        _compute_bounds(chain, probabilities, terms, intervals)
        if intervals and context.model.logit
        else np.full((2, *probabilities.shape), np.nan)
    )
    curves, handles = _list_curves(chain, context.model.states, probabilities), []
    colors = canvas.get_state_colors(chain.n_model_states)
    for k, (i, j, style_index, _) in enumerate(curves):
        color, curve = colors[i % len(colors)], probabilities[:, i, j]
        lower, upper = bounds[:, :, i, j]
        if categories is None:
            line_style: Any = LINE_STYLES[style_index]
            handles += ax.plot(positions, curve, color=color, linestyle=line_style, linewidth=1.8)
            ax.fill_between(positions, lower, upper, color=color, alpha=0.16, linewidth=0)
        else:
            shifted = positions + 0.5 * ((k + 0.5) / len(curves) - 0.5)
            handles += ax.plot(shifted, curve, _MARKERS[style_index], color=color)
            ax.vlines(shifted, lower, upper, color=color)
    ax.set_ylim(bottom=-0.04 * ax.get_ylim()[1])
    ax.set(xlabel=format_label(covariate), ylabel="transition probability")
    canvas.draw_legend(
        ax, handles, [curve.label for curve in curves], max_entries=_MAX_LEGEND_ENTRIES
    )


def _list_curves(chain: Chain, names: Sequence[Name], probabilities: Floats) -> list[_Curve]:
    """Return the possible changes of state, without a second order's first transition."""
    n_states, curves = chain.n_model_states, []
    for row, target in np.argwhere((probabilities > 0).any(axis=0)).tolist():
        previous, source = divmod(row, n_states)
        if target == source or previous == n_states:
            continue
        style_index, label = target * (n_states > 2), f"{names[source]} → {names[target]}"
        if chain.order > 1:
            style_index = previous * (n_states - 1) + target - (target > source)
            label = f"{names[previous]}, {label}"
        curves.append(_Curve(row, target, style_index, label))
    return curves


def _to_rows(chain: Chain, array: Array) -> Array:
    """Merge the source axes of an array that is indexed as `transitions`: (row, target, ...)."""
    return array.reshape(chain.n_states, *array.shape[chain.order :])


def _compute_bounds(
    chain: Chain, probabilities: Floats, terms: Floats, intervals: Intervals
) -> Floats:
    """Return delta-method bounds, of shape (2, points, row, target), NaN in undetermined rows."""
    baseline, slopes = intervals["transitions"], intervals["transition_slopes"]
    values, root, status = baseline.value, baseline.root, baseline.status
    if values.ndim == 1:  # A sparse matrix is indexed by edge.
        values, root, status = map(chain.scatter_transitions, (values, root, status))
    values, root, status, slope_root, slope_status = (
        _to_rows(chain, array) for array in (values, root, status, slopes.root, slopes.status)
    )
    scores = root / np.maximum(values, 1e-300)[:, :, None]
    scores = scores + np.einsum("tp,ijpr->tijr", terms, slope_root)
    # A row sums to the probability of not ending, which has an error of its own.
    totals = np.maximum(values.sum(axis=1, keepdims=True), 1e-300)
    centered = scores - np.einsum("tij,tijr->tir", probabilities / totals, scores)[:, :, None]
    centered += (root.sum(axis=1) / totals)[:, None]
    half_widths = compute_critical_value(intervals.level) * probabilities * compute_norms(centered)
    statuses = np.dstack([status, slope_status])
    is_determined = np.isin(statuses, ["estimated", "fixed", ""]).all(axis=(1, 2))
    return np.where(
        np.expand_dims(is_determined, 1),
        compute_interval_bounds(probabilities, half_widths, 0.0, 1.0),
        np.nan,
    )
