"""Symbols and missing values in text cells."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any
from unicodedata import normalize

import numpy as np

from kakure.core.errors import InputError, format_value
from kakure.core.types import Name

MISSING_SYMBOL_LITERALS = frozenset(
    {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"}
)
MISSING_NUMBER_LITERALS = frozenset(
    {text.lower() for text in MISSING_SYMBOL_LITERALS} | {"none", ".", "?", "-nan"}
)
"""Matched in any case, and only among numbers: among symbols, these could be words."""
PLAIN_NUMBER_PATTERN = re.compile(r"[-+−]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?", re.ASCII)  # noqa: RUF001
BOOLEAN_LITERALS = frozendict({"true": True, "false": False})
"""Matched in any case."""
FORMULA_PREFIXES = "=+-@\t\r"
SIGNED_NUMBER_PATTERN = r"[-+](?:[$€£¥]?[0-9.,]+(?:[eE][-+]?[0-9]+)?%?|(?i:inf|infinity|nan))"
"""A cell that begins as a formula does, but is safe to write as it is."""
PROBABILITY_DECIMALS = 6
"""The number of decimals of the probabilities in output files."""
_INTEGER_PATTERN = re.compile(r"(0|-?[1-9][0-9]{0,17})(\.0+)?")


class CellError(InputError):
    """A cell cannot be parsed. The reader adds the location of `index`."""

    def __init__(self, index: int, cell: str, reason: str, hint: str | None = None) -> None:
        super().__init__(f"{format_value(cell.strip())} {reason}", hint=hint)
        self.index = index


def normalize_text(cell: str) -> str:
    """Remove the invisible differences: surrounding spaces and Unicode form."""
    return normalize("NFC", cell.strip())


def casefold_name(name: str) -> str:
    return normalize_text(name).casefold()


def escape_formula[T](cell: T) -> T | str:
    """Prevent a spreadsheet from evaluating `cell`. The DuckDB writer has the same rule in SQL."""
    if isinstance(cell, str) and len(cell) > 1 and cell[0] in FORMULA_PREFIXES:
        return cell if re.fullmatch(SIGNED_NUMBER_PATTERN, cell) else "'" + cell
    return cell


def parse_literal(cell: str) -> Name:
    """Return the number or boolean that `cell` represents, or else `cell`."""
    if match := _INTEGER_PATTERN.fullmatch(cell):
        return int(match[1])
    if PLAIN_NUMBER_PATTERN.fullmatch(cell):
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    return BOOLEAN_LITERALS.get(cell.lower(), cell)


def parse_missing_values(values: object) -> list[Name]:
    """Return `missing_values` as a list, in which text such as "-999" has become a number."""
    parsed = []
    for value in np.array(values, object, ndmin=1):
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, str | int | float):
            raise InputError(
                f"expected text or a number, got {format_value(value)}.", argument="missing_values"
            )
        is_code = isinstance(value, str) and re.match(r"-?(?:0(?!\d)|[1-9])", value)  # Not 007.
        parsed.append(parse_literal(str(value)) if is_code else value)
    return parsed


def parse_symbols(
    cells: Iterable[str],
    known_symbols: Sequence[Name] | None,
    missing: Collection[Name] = MISSING_SYMBOL_LITERALS,
) -> list[Name | None]:
    """Map each cell to one of `known_symbols`, to None if `missing`, or else to itself."""
    symbol_by_text: dict[Any, Name | None] = dict.fromkeys(missing)
    for format_symbol in (
        _escape_symbol,
        lambda s: normalize_text(str(s)),
        str,
        lambda symbol: symbol,
    ):
        symbol_by_text |= {format_symbol(symbol): symbol for symbol in known_symbols or ()}

    def parse_symbol(cell: str) -> Name | None:
        if cell not in symbol_by_text and not (cell.isspace() and "" not in missing):
            cell = normalize_text(cell)
        return (
            symbol_by_text[cell]
            if cell in symbol_by_text
            else symbol_by_text.get(parse_literal(cell), cell)
        )

    return list(map(parse_symbol, cells))


def _escape_symbol(symbol: Name) -> str:
    """Return a symbol as an output file may have escaped it."""
    text = str(symbol)
    return "'" * (text[:1] in tuple(FORMULA_PREFIXES) and len(text) > 1) + text


def are_booleans(cells: Collection[str]) -> bool:
    return bool(cells) and all(cell.lower() in BOOLEAN_LITERALS for cell in cells)


def infer_symbols(
    cells: Iterable[str], missing: Collection[Name] = MISSING_SYMBOL_LITERALS
) -> list[Name]:
    """Return the symbols of a column of booleans or integers. Any other column is text."""
    present = set(map(str.strip, cells)).difference(missing)
    if are_booleans(present):
        return [False, True]
    if not all(map(_INTEGER_PATTERN.fullmatch, present)):
        return []
    return [symbol for symbol in map(parse_literal, present) if symbol not in missing]
