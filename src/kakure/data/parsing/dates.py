"""Calendar dates in text, as days since 1970-01-01."""

import re
from contextlib import suppress
from datetime import date

EPOCH = date(1970, 1, 1)
DATE_ORDERS = "day", "month", "year"
"""The field that comes first in a date such as 01/02/03."""

_MONTHS = (
    "january", "february", "march", "april", "may", "june",
    "july", "august", "september", "october", "november", "december",
)  # fmt: skip
_MONTH_NUMBERS = {name[:n]: i for i, name in enumerate(_MONTHS, 1) for n in (3, 4, None)}
_FIELDS = frozendict(
    {
        "Y": r"(?P<year>\d{4})",
        "y": r"(?P<year>\d{4}|\d\d)",
        "m": r"(?P<month>\d\d?)",
        "B": f"(?P<month>{'|'.join(_MONTH_NUMBERS)})",
        "d": r"(?P<day>\d\d?)(?:st|nd|rd|th)?",
        "q": r"q(?P<quarter>[1-4])",
        "s": r"(?:[-/.,] ?| +)",
    }
)
_TEMPLATES = [
    (DATE_ORDERS, "{Y}{s}{m}(?:{s}{d}[.]?)?"),
    (DATE_ORDERS, r"{Y}(?P<month>\d\d)(?P<day>\d\d)"),
    (DATE_ORDERS, "{Y}[年년] ?{m}[月월] ?(?:{d}[日일])?"),
    (DATE_ORDERS, "{Y}{s}?{B}(?:{s}{d})?"),
    (DATE_ORDERS, "{d}{s}?{B}[.]?{s}?{y}"),
    (DATE_ORDERS, "{B}{s}{d}{s}{y}"),
    (DATE_ORDERS, "{B}{s}?{Y}"),
    (DATE_ORDERS, "{m}{s}{Y}"),
    (DATE_ORDERS, "{Y}m{m}"),
    (DATE_ORDERS, "{Y}[-: ]?{q}"),
    (DATE_ORDERS, "{q}{s}?{Y}"),
    (DATE_ORDERS, r"{Y}-?w(?P<week>\d\d)(?:-?(?P<day>\d))?"),
    (("day",), "{d}{s}{m}{s}{y}"),
    (("month",), "{m}{s}{d}{s}{y}"),
    (("year",), r"(?P<year>\d\d)[-/](?P<month>\d\d)[-/](?P<day>\d\d)"),
]
_PATTERNS = [
    (orders, re.compile(template.format_map(_FIELDS), re.IGNORECASE | re.ASCII))
    for orders, template in _TEMPLATES
]
_CENTURY_PIVOT = 69  # As in POSIX.


def parse_date(text: str) -> dict[str, int]:
    """Return `text` as days since `EPOCH`, for each of the `DATE_ORDERS` that matches it.

    A month, quarter or week is converted to its first day.
    """
    days: dict[str, int] = {}
    for orders, pattern in _PATTERNS:
        if match := pattern.fullmatch(text):
            with suppress(ValueError):
                days |= dict.fromkeys(orders, (_build_date(match.groupdict()) - EPOCH).days)
            if orders is DATE_ORDERS and days:
                break
    return days


def _build_date(fields: dict[str, str]) -> date:
    year, day = int(fields["year"]), int(fields.get("day") or 1)
    if len(fields["year"]) == 2:
        year += 1900 if year >= _CENTURY_PIVOT else 2000
    if "week" in fields:
        return date.fromisocalendar(year, int(fields["week"]), day)
    if "quarter" in fields:
        return date(year, 3 * int(fields["quarter"]) - 2, 1)
    return date(year, _MONTH_NUMBERS.get(fields["month"].lower()) or int(fields["month"]), day)
