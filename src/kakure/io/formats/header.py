"""Classification of a table's first rows as header, units or data. Ambiguity is an error."""

import re
from dataclasses import replace
from itertools import pairwise

from kakure.core.errors import InputError, Location, format_value, format_values
from kakure.data.parsing.cells import are_booleans, casefold_name, normalize_text
from kakure.data.parsing.numbers import NUMBER_LIKE_PATTERN, is_number
from kakure.data.parsing.times import is_date
from kakure.io.formats.parse_options import ParseOptions

type CellRows = list[list[str]]

_FRACTION_PATTERN = re.compile(r"[-+]?\d*[.,]\d+")
_PLACEHOLDER_PATTERN = re.compile(
    r"[-_?*.\u2013\u2014]+|#[A-Z/0]+[!?]|(?i:n\.[ad]\.?|missing|unknown)"
)
_UNIT_NAME = (
    r"(?:[kMGhcdmµμun]?(?:m|g|s|l|L|Pa|W|Wh|V|A|J|Hz|B|N|S|mol|bar|t|rad)|°?[CFK]|°|%|‰|[$€£¥]"
    r"|h|d|a|y|yr|ha|ft|in|mi|lb|mph|kn|ppm|ppb|dB|bpm|rpm|mmHg|USD|EUR|GBP|(?i:deg ?[cf]?"
    r"|(?:sec|second|min|minute|hour|day|week|month|year|degree|met(?:er|re)|count|percent)s?))"
)
_UNIT_PATTERN = re.compile(
    rf"\[.+\]|\(.+\)|(?:1/)?{_UNIT_NAME}(?:[-^\d²³]*[/*· ]{_UNIT_NAME})*[-^\d²³]*"
)


def is_number_or_date(cell: str) -> bool:
    return any(map(str.isdigit, cell)) and (is_number(cell) or is_date(cell))  # Not "inf".


def _is_placeholder(cell: str, options: ParseOptions) -> bool:
    is_missing = cell.lower() in options.missing_number_literals and cell != "Na"  # Sodium.
    return is_missing or bool(_PLACEHOLDER_PATTERN.fullmatch(cell))


def _get_column(rows: CellRows, index: int, options: ParseOptions) -> list[str]:
    cells = (row[index] for row in rows if index < len(row))
    return [cell for cell in cells if cell.lower() not in options.missing_number_literals]


def resembles_column(cell: str, column: list[str], options: ParseOptions) -> bool:
    """Return whether `cell` is a model symbol, or matches a cell of `column` except in digits."""
    pattern = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", cell[:200]))))
    is_symbol = cell in options.symbols or are_booleans([cell, *column[:9]])
    return is_symbol or any(pattern.fullmatch(other[:200]) for other in column)


def _are_step_labels(cells: list[str]) -> bool:
    """Return whether cells are evenly spaced integers or distinct dates, as in a wide header."""
    if all(cell.isascii() and cell.isdigit() and len(cell) < 10 for cell in cells):
        differences = {b - a for a, b in pairwise(map(int, cells))}
        return differences in ({1}, {-1}) or (
            len(differences) == 1 and 0 not in differences and len(cells) > 3
        )
    return len(set(cells)) == len(cells) > 1 and all(map(is_date, cells))


def detect_header(
    location: Location, row: list[str], data_rows: CellRows, options: ParseOptions
) -> bool | None:
    """Return whether `row` is a header, or None for text above text, which probably is one."""
    row = list(map(normalize_text, row))
    default_names = {str(i + 1) for i in range(len(row))}
    if options.header is not None:
        return options.header
    if row == ["", *map(str, range(len(row) - 1))] and len(row) > 1:  # pandas' default header.
        return True
    if (set(map(casefold_name, options.column_names)) - default_names) & set(
        map(casefold_name, row)
    ):
        return True
    values = list(filter(is_number_or_date, row))
    text_indices = [
        i for i, c in enumerate(row) if not (is_number_or_date(c) or _is_placeholder(c, options))
    ]
    columns = [_get_column(data_rows, i, options) for i in range(len(row))]
    numeric_indices = {
        i for i, c in enumerate(columns) if 2 * sum(map(is_number_or_date, c[:9])) > len(c[:9])
    }
    name_indices = [i for i in text_indices if not resembles_column(row[i], columns[i], options)]
    numeric_column_names = {row[i] for i in name_indices if i in numeric_indices}
    if len(numeric_column_names) > bool(values):
        return True
    if text_indices and name_indices == [i for i, cell in enumerate(row) if cell]:
        return None
    if _are_step_labels(values) and not any(
        _are_step_labels(next_row[-len(values) :]) for next_row in data_rows[:1]
    ):
        # Two small counts may be consecutive by coincidence.
        are_likely_labels = len(values) > 2 or len(values[0]) > 3
        if (name_indices or not row[0]) and (are_likely_labels or numeric_column_names):
            return True
        is_data = not (
            name_indices
            or (len(values) == len(row) and (are_likely_labels or values == ["0", "1"]))
        )
    else:
        is_data = not name_indices or (
            any(map(_FRACTION_PATTERN.fullmatch, values)) and not numeric_column_names
        )
    if is_data:
        return False
    raise InputError(
        f"{format_values(row)} could be a header or data.",
        location=location,
        hint="Give --header or --no-header.",
    )


def detect_units(
    location: Location, header: list[str], rows: CellRows, options: ParseOptions
) -> bool:
    """Return whether the first of `rows` has units above two or more columns of numbers."""
    if options.units or options.header or not rows:
        return options.units
    row, non_numeric_indices, numeric_count = (rows[0] + [""] * len(header))[: len(header)], [], 0
    for index, cell in enumerate(row):
        column = _get_column(rows[1:], index, options)
        if is_number_or_date(cell) or (cell and resembles_column(cell, column, options)):
            return False
        if column and all(map(NUMBER_LIKE_PATTERN.fullmatch, column)):
            numeric_count += 1
            is_non_numeric = (
                cell.lower() not in options.missing_number_literals
                and not NUMBER_LIKE_PATTERN.fullmatch(cell)
            )
            non_numeric_indices += [index] * is_non_numeric
    cells = {row[index] for index in non_numeric_indices} - {"-"}
    if not non_numeric_indices or (
        numeric_count > 1 and cells and all(map(_UNIT_PATTERN.fullmatch, cells))
    ):
        return bool(non_numeric_indices)
    raise InputError(
        f"{format_value(row[non_numeric_indices[0]])} is not a number.",
        location=replace(location, column=header[non_numeric_indices[0]]),
        hint="If the row holds units, give --units. If it is data, give --header, and name its "
        "missing values with --missing.",
    )
