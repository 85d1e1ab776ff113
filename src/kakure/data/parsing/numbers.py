"""Numbers in text cells: decimal marks, thousands separators, currencies and percentages."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from kakure.core.errors import format_value
from kakure.data.parsing.cells import BOOLEAN_LITERALS, MISSING_NUMBER_LITERALS, CellError

# In a date such as 03.2024, the point is not a decimal mark.
_MONTH_YEAR_PATTERN = re.compile(r"(0?[1-9]|1[012])\.[12]\d{3}")
NUMBER_LIKE_PATTERN = re.compile(r"(?!.*\d_\d)\W*\d.*")
"""A cell such as 12, 3 kg or a date, which is parsed as a number and never as a symbol."""
DEFAULT_DECIMAL_MARKS: Mapping[str, str] = frozendict({".": "."})
_THOUSANDS_SEPARATORS = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}'\u2019"
_CURRENCIES = "$€£¥₹₩₽"
_UNIT = re.compile(f"[%{_CURRENCIES}]")
_ASCII_EQUIVALENTS = {chr(0xFEE0 + ord(c)): c for c in "0123456789+-.%"} | {
    "\N{MINUS SIGN}": "-",
    "\u2013": "-",
}
_TO_ASCII = str.maketrans(_ASCII_EQUIVALENTS)
_MISSING_HINT = "If it marks a missing value, give --missing."
_DECIMAL_HINT = 'Name the decimal mark, with --decimal "." or --decimal ",".'


def _compile_number_pattern(decimal: str) -> re.Pattern[str]:
    other = ".,".replace(decimal, "")
    groups = rf"(?:[{other}]\d{{3}})+|(?:[{_THOUSANDS_SEPARATORS}]\d{{3}})+"
    groups += r"|(?:,\d\d)+,\d{3}" * (decimal == ".")  # Indian digit grouping, as in 12,34,567.
    digits = rf"(?:(?:\d++|[1-9]\d{{0,2}}(?:{groups}))(?:[{decimal}]\d*+)?|[{decimal}]\d++)"
    space, currency = f"[{_THOUSANDS_SEPARATORS[:4]}]?", f"[{_CURRENCIES}]"
    amount = f"(?:{currency}{space}{digits}|{digits}(?:{space}(?:{currency}|%))?)"
    signed = rf"[-+]?(?:{digits}e[-+]?\d++|{amount}|inf(?:inity)?)|{currency}{space}-{digits}"
    return re.compile(rf"{signed}|\({amount}\)", re.ASCII | re.IGNORECASE)


_NUMBER_PATTERNS = {mark: _compile_number_pattern(mark) for mark in ".,"}


def find_decimal_marks(cell: str) -> str:
    """Return the decimal marks under which `cell` is a number: "", ".", "," or ".,"."""
    cell = cell.strip().translate(_TO_ASCII)
    return "".join(mark for mark, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(cell))


def is_number(cell: str) -> bool:
    return bool(find_decimal_marks(cell))


def find_common_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark that these cells imply, unless they imply both or neither."""
    marks = {find_decimal_marks(cell) for cell in cells if "," in cell or "." in cell} - {"", ".,"}
    return marks.pop() if len(marks) == 1 else None


def choose_default_marks(cells: Iterable[str], separator: str) -> Mapping[str, str]:
    """Return the `defaults` of `NumberParser` for a file with these cells, from any column."""
    mark = find_common_decimal_mark(c for c in cells if not _MONTH_YEAR_PATTERN.fullmatch(c))
    if separator == ";":  # Such files come from regions where 1.234 may be 1234.
        return dict.fromkeys(".,", mark) if mark else {}
    return {".": dict.fromkeys(".,", "."), ",": {",": ","}}[mark] if mark else DEFAULT_DECIMAL_MARKS


def parse_number_unchecked(cell: str, decimal: str | None) -> float:
    """Return the value of a cell that `is_number`, preferring `decimal`, with no other check."""
    marks = find_decimal_marks(cell)
    return NumberParser(decimal if decimal and decimal in marks else marks[0]).convert_cell(cell)


class NumberParser:
    """A parser for one column of numbers, whose cells may arrive in several batches.

    Parameters
    ----------
    decimal : str or None
        The decimal mark, if the user specified it.
    defaults : mapping of str to str
        The decimal mark to assume if a column has only cells such as 1,234 or 1.234, keyed by the
        mark that they contain. With no entry, the column's other cells must decide, and with "",
        such a cell is always ambiguous.
    """

    def __init__(
        self, decimal: str | None = None, defaults: Mapping[str, str] = DEFAULT_DECIMAL_MARKS
    ) -> None:
        self.decimal, self._is_explicit, self._defaults = decimal, decimal is not None, defaults
        self._examples: dict[str, str] = {}  # By currency or percent sign, or "" for neither.

    def parse_cells(self, cells: Sequence[str]) -> list[float]:
        self.validate_cells(cells)
        return list(map(self.convert_cell, cells))

    def validate_cells(self, cells: Sequence[str], hint: str = "") -> None:
        """Determine the decimal mark, or raise `CellError`, whose hint ends with `hint`.

        Cells that differ only in their digits give the same result, unless one has a leading zero.
        A caller may therefore pass one cell for each such format.
        """
        unambiguous: dict[str, int] = {}
        ambiguous: dict[str, int] = {}
        for index, cell in enumerate(cells):
            if cell.strip().lower() in MISSING_NUMBER_LITERALS:
                continue
            marks = ".," if cell.strip().lower() in BOOLEAN_LITERALS else find_decimal_marks(cell)
            if not marks or (self._is_explicit and str(self.decimal) not in marks):
                may_be_missing_marker = not any(map(str.isdigit, cell)) or cell.startswith("#")
                hints = [_MISSING_HINT * may_be_missing_marker, hint.strip()]
                raise CellError(
                    index, cell, "is not a number.", " ".join(filter(None, hints)) or None
                )
            self._validate_unit(index, cell)
            if len(marks) == 1:
                unambiguous.setdefault(marks, index)
            elif mark := next((c for c in cell.translate(_TO_ASCII) if c in marks), None):
                ambiguous.setdefault(mark, index)
        for mark, index in sorted(unambiguous.items(), reverse=True):
            self._set_decimal_mark(mark, index, cells[index])
        for mark, index in () if self._is_explicit else ambiguous.items():
            self._set_decimal_mark(self._defaults.get(mark, self.decimal), index, cells[index])

    def _set_decimal_mark(self, mark: str | None, index: int, cell: str) -> None:
        if not mark or self.decimal not in (None, mark):
            raise CellError(index, cell, "is ambiguous.", _DECIMAL_HINT)
        self.decimal = mark

    def _validate_unit(self, index: int, cell: str) -> None:
        unit = "".join(_UNIT.findall(cell.translate(_TO_ASCII)))
        unit = "boolean" if cell.strip().lower() in BOOLEAN_LITERALS else unit
        for other, example in self._examples.items():
            # A cell may omit its column's currency symbol, but no other unit.
            if other != unit and ((unit and other) or (unit or other) not in _CURRENCIES):
                reason = f"has a different unit from {format_value(example)}."
                raise CellError(index, cell, reason)
        self._examples.setdefault(unit, cell.strip())

    def get_replacements(self, characters: Iterable[str]) -> list[tuple[str, str]]:
        """Return the substitutions, in order, that turn a valid cell into a float literal."""
        thousands_separator = "." if self.decimal == "," else ","
        table = dict.fromkeys(f"{thousands_separator}{_THOUSANDS_SEPARATORS}{_CURRENCIES})", "")
        table |= {"(": "-", "%": "e-2"} | ({",": "."} if self.decimal == "," else {})
        present = set(characters)
        if not all(map(str.isascii, present)):
            present |= {*_ASCII_EQUIVALENTS, *_ASCII_EQUIVALENTS.values()}
        return [pair for pair in (_ASCII_EQUIVALENTS | table).items() if pair[0] in present]

    def convert_cell(self, cell: str) -> float:
        """Return the value of a cell that passed `validate_cells`."""
        cell = cell.strip().lower()
        if cell in MISSING_NUMBER_LITERALS or cell in BOOLEAN_LITERALS:
            return float(BOOLEAN_LITERALS.get(cell, math.nan))
        for old, new in self.get_replacements(cell):
            cell = cell.replace(old, new)
        return float(cell)
