"""Plots of a fit's objective history and of model selection criteria."""

from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from kakure.fitting import Fit, Selection
from kakure.reporting.plots import canvas
from kakure.reporting.plots.canvas import DARK_GREY, GREY, LINE_STYLES


def draw_convergence(ax: Axes, fit: Fit) -> None:
    history = fit.history
    ax.axhline(history[-1], color=GREY, linewidth=0.8, linestyle=":")
    (line,) = ax.plot(history, ".-" if len(history) <= 100 else "-", color=DARK_GREY, linewidth=1.2)
    is_log_likelihood = np.isclose(history[-1], fit.log_likelihood, rtol=1e-12, atol=0)
    ax.set(xlabel="update", ylabel="log-likelihood" if is_log_likelihood else "objective")
    ax.ticklabel_format(axis="y", useOffset=False)
    canvas.set_integer_ticks(ax.xaxis)
    status = "converged" if fit.converged else "not converged,"
    canvas.draw_legend(ax, [line], [f"{status} at {history[-1]:,.4f}"])


def draw_selection(ax: Axes, selection: Selection) -> None:
    fits, best_index = selection.fits, selection.fits.index(selection.best)
    state_counts = np.array([fit.model.n_states for fit in fits])
    scores = {"BIC": [fit.bic for fit in fits], "AIC": [fit.aic for fit in fits]}
    criterion, ylabel = selection.criterion.upper(), "criterion (lower is better)"
    if selection.held_out and selection.criterion == "held-out":
        criterion, ylabel = "held out", "log-likelihood"
        scores = {criterion: list(selection.held_out)}
    handles: dict[str, Any] = {}
    for (name, values), line_style, marker in zip(
        scores.items(), LINE_STYLES[:2], "os", strict=False
    ):
        color = DARK_GREY if name == criterion else GREY
        (handles[name],) = ax.plot(
            state_counts, values, f"{marker}{line_style}", color=color, markersize=5
        )
    criterion_values = np.array(scores[criterion])
    (handles["best"],) = ax.plot(
        state_counts[best_index],
        criterion_values[best_index],
        "o",
        color=DARK_GREY,
        mfc="none",
        ms=13,
    )
    if (is_collapsed := np.array([bool(fit.collapsed_states) for fit in fits])).any():
        (handles["collapsed"],) = ax.plot(
            state_counts[is_collapsed], criterion_values[is_collapsed], "x", color=DARK_GREY, ms=11
        )
    ax.set(xlabel="number of states", ylabel=ylabel)
    ax.margins(0.08)
    canvas.set_integer_ticks(ax.xaxis)
    canvas.draw_legend(ax, list(handles.values()), handles)
