"""The transitions of a model, as a node-link diagram or a heat map."""

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib.axes import Axes
lazy from matplotlib.colors import PowerNorm
lazy from matplotlib.patches import Circle

from kakure.core.errors import InputError
from kakure.core.types import Floats, Name
from kakure.inference.model_parts import get_parts
from kakure.model.hmm import HMM
from kakure.reporting.plots import canvas
from kakure.reporting.plots.canvas import DARK_GREY, GREY, format_label

type ComplexArray = NDArray[np.complex128]

_MAX_NODES = 8
_MAX_ANNOTATED_STATES = 8
_MAX_LABELED_STATES = 30
_MAX_CELLS_PER_AXIS = 400
_MIN_PROBABILITY = 1e-8  # A fitted probability below this is converging to 0 under EM.
_NODE_RADIUS, _ARC_HEIGHT = 0.3, 0.19
_CURVE_PARAMETER = np.linspace(0, 1, 200)


def draw_transitions(ax: Axes, model: HMM) -> None:
    if model.order > 1:
        raise InputError("a transition diagram is for chains of first order.", argument="model")
    chain, n_nodes = get_parts(model).chain, model.n_states + (model.end is not None)
    sources, targets = chain.graph.sources, chain.graph.targets
    is_arrow = (chain.probabilities >= _MIN_PROBABILITY) & (sources < model.n_states)
    distances = abs(sources - targets)[is_arrow]
    # Arrows across the circle cover each other's labels. Those between neighbors do not.
    n_crossing = np.count_nonzero((distances > 1) & (distances < n_nodes - 1))
    (_draw_graph if n_nodes <= _MAX_NODES and n_crossing <= 4 else _draw_heat_map)(ax, model)
    if chain.is_time_varying:
        ax.set_title("With the covariates at their origin", size="small", color=GREY)


def _get_node_names(model: HMM) -> list[Name]:
    return [*model.states, *["end"] * (model.end is not None)]


def _draw_graph(ax: Axes, model: HMM) -> None:
    """Draw the nodes on a circle, with self-transitions outside it. Points are complex numbers."""
    chain, names = get_parts(model).chain, [format_label(name) for name in _get_node_names(model)]
    colors = [*canvas.get_state_colors(model.n_states), np.full(3, 0.6)][: (n_nodes := len(names))]
    first_angle = {3: 7 / 6, 4: 3 / 4}.get(n_nodes, 1)  # In units of pi, for a level layout.
    direction = np.exp(1j * np.pi * (first_angle - 2 * np.arange(n_nodes) / n_nodes))
    centers = direction * max(0.85, 0.3 * n_nodes)
    for center, name, color in zip(centers, names, colors, strict=True):
        face_color = canvas.tint_color(color, 0.3)
        ax.add_patch(
            Circle(_to_xy(center), _NODE_RADIUS, facecolor=face_color, edgecolor=color, linewidth=2)
        )
        size = float(np.clip((75 if n_nodes < 4 else 55) / max(len(name), 1), 6, 12))
        ax.text(*_to_xy(center), name, ha="center", va="center", size=size, color=DARK_GREY)
    transitions = chain.to_dense(chain.probabilities)[: model.n_states, :n_nodes]
    for i, j in np.argwhere(transitions >= _MIN_PROBABILITY):
        text = _format_probability(transitions[i, j])
        if i == j:
            curve = _draw_loop_label(ax, centers[i], direction[i], text)
        else:
            curve = _draw_arc_label(
                ax, centers[i], centers[j], text, abs(i - j) not in (1, n_nodes - 1), n_nodes > 3
            )
        is_outside = (
            np.minimum(abs(curve - centers[i]), abs(curve - centers[j])) > 1.06 * _NODE_RADIUS
        )
        _draw_arrow(ax, curve[is_outside], transitions[i, j], colors[i])
    ax.autoscale_view()
    ax.set_aspect("equal")
    ax.set_axis_off()


def _to_xy(point: complex) -> tuple[float, float]:
    return float(point.real), float(point.imag)


def _draw_loop_label(ax: Axes, center: complex, direction: complex, text: str) -> ComplexArray:
    """Draw the label of a self-transition, and return its curve."""
    curve = center + direction * _NODE_RADIUS * (
        1.15 - 0.75 * np.exp(-2j * np.pi * _CURVE_PARAMETER)
    )
    label_position = center + direction * 2.05 * _NODE_RADIUS
    (x, y) = (1 + round(1.1 * v) for v in _to_xy(direction))
    alignment = {"ha": ("right", "center", "left")[x], "va": ("top", "center", "bottom")[y]}
    ax.text(*_to_xy(label_position), text, alignment, size=9)
    ax.update_datalim([_to_xy(label_position + 0.4 * direction.real + 0.15j * direction.imag)])
    return curve


def _draw_arc_label(
    ax: Axes, source: complex, target: complex, text: str, is_crossing: bool, is_crowded: bool
) -> ComplexArray:
    """Draw a transition's label, and return its curve, which bends left of the reverse one."""
    chord = target - source
    curve = (
        source
        + chord * _CURVE_PARAMETER
        + 4j * _ARC_HEIGHT * chord / abs(chord) * _CURVE_PARAMETER * (1 - _CURVE_PARAMETER)
    )
    label_position = curve[len(curve) // (3 if is_crossing else 2)]
    rotation = (np.angle(chord, deg=True) + 90) % 180 - 90 if is_crowded else 0
    box = {"facecolor": "white", "edgecolor": "none", "boxstyle": "round,pad=0.1"}
    size = 8 if is_crowded else 9
    ax.text(
        *_to_xy(label_position),
        text,
        ha="center",
        va="center",
        size=size,
        rotation=rotation,
        bbox=box,
    )
    return curve


def _draw_arrow(ax: Axes, curve: ComplexArray, probability: float, color: Floats) -> None:
    length = 0.09 + 0.03 * probability
    shaft = curve[: np.flatnonzero(abs(curve - curve[-1]) > length)[-1] + 1]
    half_width = 0.42j * (curve[-1] - shaft[-1])
    head = np.array([curve[-1], shaft[-1] + half_width, shaft[-1] - half_width])
    ax.plot(shaft.real, shaft.imag, color=color, linewidth=0.9 + 2.2 * probability**0.5)
    ax.fill(head.real, head.imag, color=color, linewidth=0)


def _format_probability(probability: float) -> str:
    """Format with two significant digits of `min(probability, 1 - probability)`."""
    margin = max(min(probability, 1 - probability), 1e-300)
    if margin < _MIN_PROBABILITY:
        return f"{probability:.0f}"
    return (
        f"{probability:#.2g}"
        if probability < 0.5
        else f"{probability:.{1 - int(np.floor(np.log10(margin)))}f}"
    )


def _draw_heat_map(ax: Axes, model: HMM) -> None:
    """Draw the transition matrix. A cell that covers several states shows their maximum."""
    chain, graph, n_states = get_parts(model).chain, get_parts(model).chain.graph, model.n_states
    n_columns, states_per_cell = n_states + chain.has_end, -(-n_states // _MAX_CELLS_PER_AXIS)
    cells = np.zeros((-(-n_states // states_per_cell), -(-n_columns // states_per_cell)))
    is_shown = (graph.sources < n_states) & (graph.targets < n_columns)
    indices = graph.sources[is_shown] // states_per_cell, graph.targets[is_shown] // states_per_cell
    np.maximum.at(cells, indices, chain.probabilities[is_shown])
    extent = (-0.5, n_columns - 0.5, n_states - 0.5, -0.5)
    norm = PowerNorm(0.5, 0, 1)  # On a linear scale, small probabilities would all be white.
    image = ax.imshow(cells, "Greys", norm, extent=extent, interpolation="nearest")
    ax.spines[:].set_visible(True)
    ax.set(xlabel="to state", ylabel="from state")
    if n_states <= _MAX_LABELED_STATES:
        canvas.set_category_ticks(ax, _get_node_names(model))
        ax.set_yticks(range(n_states), [format_label(name) for name in model.states])
        ax.tick_params(labelsize="small")
    if n_states > _MAX_ANNOTATED_STATES:
        ax.figure.colorbar(image, ax.inset_axes((1.04, 0, 0.04, 1)), label="probability")
        return
    for i, j in np.argwhere(cells >= _MIN_PROBABILITY):
        color, font_size = "white" if cells[i, j] > 0.35 else DARK_GREY, min(9, 52 / n_columns)
        ax.text(
            j,
            i,
            _format_probability(cells[i, j]),
            ha="center",
            va="center",
            size=font_size,
            color=color,
        )
