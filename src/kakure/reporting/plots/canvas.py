"""Colors, axes, legends and text escaping for all plots."""

import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
lazy from matplotlib import colormaps, font_manager, pyplot, rcParams, style
lazy from matplotlib.axes import Axes
lazy from matplotlib.axis import Axis
lazy from matplotlib.colors import to_rgba_array
lazy from matplotlib.text import Text
lazy from matplotlib.ticker import MaxNLocator

from kakure.core.display import escape_unprintable
from kakure.core.errors import InputError, format_value
from kakure.core.types import Floats
from kakure.model.hmm import HMM

# The Okabe-Ito palette, which is distinguishable under common color vision deficiencies.
_PALETTE = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#777777"
DARK_GREY, GREY, LIGHT_GREY = "#222222", "#8c8c8c", "#dddddd"
LINE_STYLES = "-", "--", ":", "-.", (0, (7, 2)), (0, (4, 1.5, 1, 1.5, 1, 1.5))
WIDE_FIGURE_SIZE, DEFAULT_FIGURE_SIZE, SQUARE_FIGURE_SIZE = (9.0, 3.8), (4.8, 3.5), (4.2, 3.8)
MAX_COLORS = 100
_MAX_LEGEND_ENTRIES, _MAX_LABEL_LENGTH = 12, 40
_settings_lock = threading.Lock()


def get_state_colors(n_states: int) -> Floats:
    """Return RGB values in [0, 1], of shape (n_states, 3). Use viridis if the palette is short."""
    if n_states <= len(_PALETTE):
        return np.asarray(to_rgba_array(_PALETTE[:n_states])[:, :3])
    return np.asarray(colormaps["viridis"](np.linspace(0, 1, n_states))[:, :3])


def tint_color(color: Floats, strength: float) -> Floats:
    """Blend `color` with white. `strength` is the weight of `color`."""
    return 1 - strength * (1 - color)


def check_state_count(model: HMM, max_states: int = MAX_COLORS) -> None:
    if model.n_states > max_states:
        raise InputError(
            f"the model has {model.n_states:,} states, and this plot shows at most {max_states}.",
            argument="model",
        )


def get_state_labels(model: HMM) -> list[str]:
    return [name if isinstance(name, str) else f"state {name}" for name in model.states]


def format_label(text: object) -> str:
    """Escape and truncate `text` for Matplotlib. A character with no glyph becomes its code."""
    label = escape_unprintable(text)
    label = label if len(label) <= _MAX_LABEL_LENGTH else label[: _MAX_LABEL_LENGTH - 1] + "…"
    if rcParams["svg.fonttype"] != "none":  # Otherwise the SVG viewer chooses the fonts.
        label = "".join(c if c.isascii() or _find_font(c) else ascii(c)[1:-1] for c in label)
    return label.replace("$", r"\$") if rcParams["text.parse_math"] else label


@cache
def _find_font(character: str) -> str | None:
    """Return the family name of an installed font that has a glyph for `character`."""
    names = {font.name for font in font_manager.fontManager.ttflist if font.weight == 400}
    # Last Resort has only placeholder glyphs, and TeX fonts use nonstandard code points.
    usable = (n for n in names if not n.startswith(("Last Resort", "cm")) and "Emoji" not in n)
    for name in sorted(usable, key=lambda name: (name != "DejaVu Sans", name)):
        path = font_manager.findfont(font_manager.FontProperties(family=[name]))
        if font_manager.get_font(path).get_char_index(ord(character)):
            return name
    return None


@contextmanager
def use_svg_settings() -> Iterator[None]:
    """Apply the default style and reproducible SVG with real text, one thread at a time.

    Matplotlib has only global settings, and overlapping contexts would restore each other's.
    """
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "kakure"}
    with _settings_lock, style.context(["default", settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        yield


@contextmanager
def use_axes(ax: Axes | None, size: tuple[float, float]) -> Iterator[Axes]:
    """Yield `ax` or new axes. On exit, add fallback fonts to their non-ASCII text."""
    if ax is None:
        figure, new_axes = pyplot.subplots(figsize=size, layout="constrained")
        try:
            with use_axes(new_axes, size):
                yield new_axes
        except BaseException:
            pyplot.close(figure)  # Otherwise a notebook shows the empty figure.
            raise
        return
    if not isinstance(ax, Axes):
        raise InputError(f"expected Matplotlib axes, got {format_value(ax)}.", argument="ax")
    ax.spines[["top", "right"]].set_visible(False)
    yield ax
    for text in ax.findobj(Text):
        fonts = {_find_font(c) for c in text.get_text() if not c.isascii()}
        if fallback_fonts := sorted(filter(None, fonts)):
            text.set_fontfamily([*text.get_fontfamily(), *fallback_fonts])


def draw_legend(
    ax: Axes,
    handles: Sequence[Any],
    names: Iterable[object],
    padding_lines: float = 0,
    max_entries: int = _MAX_LEGEND_ENTRIES,
) -> None:
    """Draw a legend of at most `max_entries`, `padding_lines` above the axes, or else none."""
    texts = list(map(format_label, names))
    if 0 < len(texts) <= max_entries:
        width_inches = ax.bbox.width / ax.figure.dpi
        max_columns = max(int(width_inches / (0.4 + 0.07 * np.mean(list(map(len, texts))))), 1)
        ax.legend(
            handles,
            texts,
            loc="lower center",
            bbox_to_anchor=(0.5, 1),
            borderaxespad=0.2 + padding_lines,
            ncols=-(-len(texts) // -(-len(texts) // max_columns)),
            frameon=False,
            fontsize="small",
            handlelength=1.8,
            columnspacing=1.2,
        )


def set_category_ticks(ax: Axes, names: Iterable[object]) -> None:
    """Label the x ticks 0, 1, 2, ... with `names`, rotated if they would overlap."""
    texts = list(map(format_label, names))
    width_inches = 0.09 * len(texts) * (max(map(len, texts)) + 0.3)
    is_crowded = width_inches > ax.bbox.width / ax.figure.dpi and max(map(len, texts)) > 1
    ax.set_xticks(range(len(texts)), texts, rotation=90 * is_crowded)


def set_integer_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
