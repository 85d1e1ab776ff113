"""Tables of values, and their rendering as plain text and HTML."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from itertools import chain, count
from numbers import Real
from typing import NamedTuple, Protocol

lazy import numpy as np
lazy from rich.cells import cell_len

lazy from kakure.core.types import Array


def escape_unprintable(value: object) -> str:
    """Return `value` as text with control characters escaped, so that terminals ignore them."""
    if (text := str(value)).isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class Tabular(Protocol):
    """A result that can be converted to named columns, and so to a data frame."""

    def to_columns(self) -> Mapping[str, Array]: ...


@dataclass(frozen=True)
class FormattedValue:
    """A cell whose text does not follow from its column's format, such as "over 100" for inf."""

    value: object
    text: str

    def __str__(self) -> str:
        return self.text


class DisplayTable(NamedTuple):
    """A titled table of values, which are formatted only when it is rendered."""

    title: str
    header: Sequence[object]
    rows: Sequence[Sequence[object]]
    highlighted_cells: frozenset[tuple[int, int]] = frozenset()
    """(row, column) indices into `rows`."""
    formats: Sequence[str] = ()
    """A `format` specification for the numbers of each column. Without one, `str` is used."""

    def format_rows(self) -> list[list[str]]:
        """Return the text of each cell of `rows`."""
        formats = self.formats or [""] * len(self.header)
        return [list(map(_format_cell, row, formats, strict=True)) for row in self.rows]

    def to_columns(self) -> dict[str, Array]:
        """Return the unformatted values by column name. A repeated name gets a suffix, as "x_2"."""
        columns: dict[str, Array] = {}
        for index, title in enumerate(map(str, self.header)):
            candidates = chain([title], (f"{title}_{suffix}" for suffix in count(2)))
            name = next(name for name in candidates if name not in columns)
            columns[name] = _build_column([row[index] for row in self.rows])
        return columns

    def to_text(self) -> str:
        formats = self.formats or [""] * len(self.header)
        columns = [
            _align_right(self._format_column(index, number_format))
            for index, number_format in enumerate(formats)
        ]
        lines = map("".join, zip(*columns, strict=True))
        return "\n".join([self.title, *map(str.rstrip, lines)])

    def _format_column(self, index: int, number_format: str) -> list[str]:
        """Return the printable text of a column's header and cells, with "*" after a highlight."""
        cells = [
            self.header[index],
            *(_format_cell(row[index], number_format) for row in self.rows),
        ]
        texts = list(map(escape_unprintable, cells))
        if not self.highlighted_cells:
            return texts
        return [
            text + ("*" if (row_index, index) in self.highlighted_cells else " ")
            for row_index, text in enumerate(texts, start=-1)
        ]

    def to_html(self) -> str:
        def render_cell(tag: str, text: str, is_highlighted: bool) -> str:
            content = f"<mark><b>{escape(text)}</b></mark>" if is_highlighted else escape(text)
            return f'<{tag} style="text-align:right;padding:0.2em 0.7em">{content}</{tag}>'

        rows = "".join(
            f"<tr>{''.join(render_cell('td' if index else 'th', *cell) for cell in row)}</tr>"
            for index, row in enumerate(self._format_header_and_rows())
        )
        return f"<p>{escape(self.title)}</p><table>{rows}</table>"

    def _format_header_and_rows(self) -> list[list[tuple[str, bool]]]:
        """Return each cell's printable text, and whether the cell is highlighted."""
        return [
            [
                (escape_unprintable(cell), (row_index, column_index) in self.highlighted_cells)
                for column_index, cell in enumerate(row)
            ]
            for row_index, row in enumerate([self.header, *self.format_rows()], start=-1)
        ]


def _align_right(texts: list[str]) -> Iterator[str]:
    """Pad printable texts to the same terminal width, with a margin of two spaces."""
    widths = [len(text) if text.isascii() else cell_len(text) for text in texts]
    column_width = max(widths) + 2
    return (" " * (column_width - width) + text for text, width in zip(texts, widths, strict=True))


def _format_cell(cell: object, number_format: str) -> str:
    return (
        format(cell, number_format)
        if number_format and isinstance(cell, (float, Real))
        else str(cell)
    )


def _build_column(cells: Iterable[object]) -> Array:
    """Return a numeric array if all values are numbers, and otherwise an array of objects."""
    values = [cell.value if isinstance(cell, FormattedValue) else cell for cell in cells]
    if all(isinstance(value, Real) for value in values):
        return np.array(values)
    return np.fromiter(values, object, len(values))


def render_text(parts: Iterable[DisplayTable | str]) -> str:
    return "\n\n".join(part if isinstance(part, str) else part.to_text() for part in parts)


def render_html(parts: Iterable[DisplayTable | str]) -> str:
    body = "".join(
        f"<p>{escape(part).replace(chr(10), '<br>')}</p>"
        if isinstance(part, str)
        else part.to_html()
        for part in parts
    )
    # These classes stop MathJax in a notebook from parsing a symbol such as $ as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'
