"""The trellis of a short sequence, with the Viterbi path."""

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.collections import LineCollection

from kakure.core.errors import InputError
from kakure.reporting.plots import canvas
from kakure.reporting.plots.canvas import DARK_GREY, LIGHT_GREY, format_label
from kakure.reporting.view import ReportContext

_MAX_STEPS, _MAX_STATES = 60, 20


def _check_size(context: ReportContext) -> None:
    canvas.check_state_count(context.model, _MAX_STATES)
    if context.data.n_sequences > 1:
        raise InputError(f"expected one sequence, got {context.data.n_sequences:,}.", argument="x")
    if context.data.n_steps > _MAX_STEPS:
        raise InputError(
            f"the sequence has {context.data.n_steps:,} steps, and a trellis shows {_MAX_STEPS}.",
            argument="x",
            hint="kk.plot.series shows any number.",
        )


def draw_trellis(ax: Axes, context: ReportContext) -> None:
    _check_size(context)
    chain, emissions, data = context.problem
    n_states, steps = chain.n_model_states, np.arange(data.n_steps)
    is_possible = chain.probabilities[chain.graph.transition_edges] > 0
    transitions = np.unique(
        np.transpose(chain.graph.transition_pairs)[is_possible] % n_states, axis=0
    )
    lines = [[(t, i), (t + 1, j)] for t in steps[:-1] for i, j in transitions]
    ax.add_collection(LineCollection(lines, colors=LIGHT_GREY, linewidths=0.7, zorder=1))
    (path_line,) = ax.plot(steps, context.path.states, color=DARK_GREY, linewidth=2.2, zorder=2)
    width, height = 72 / ax.figure.dpi * np.array(ax.bbox.size)  # In points.
    diameter = min(22, 0.75 * width / len(steps), 0.7 * height / n_states)
    for k, color in enumerate(canvas.get_state_colors(n_states)):
        row, areas = np.full(len(steps), k), np.full(len(steps), diameter**2)
        ax.scatter(steps, row, areas, facecolor="white", edgecolor=color, zorder=3)
        ax.scatter(steps, row, areas * context.posteriors[:, k], color=color, lw=0, zorder=4)
    canvas.set_category_ticks(ax, map(emissions.format_observation, data.values))
    ax.set_yticks(
        range(n_states), [format_label(name) for name in canvas.get_state_labels(context.model)]
    )
    ax.set(xlim=(-0.6, len(steps) - 0.4), ylim=(n_states - 0.5, -0.5), xlabel="observation")
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    marker = ax.scatter([], [], 50, color=canvas.GREY)
    canvas.draw_legend(ax, [path_line, marker], ["best path", "P(state), as the filled area"])
