"""The transitions that labelled data rule out, which smoothing must leave at zero.

Tables are (from, to), with the start as the last row and the end as the last column.
"""

import re
from collections.abc import Sequence

import numpy as np

from kakure.core.types import Floats, Mask, Name

# An unobserved transition is ruled out if its expected count under independence is at least this.
# A start or an end needs more, as ruling it out can make a sequence impossible.
_MIN_EXPECTED_COUNT, _MIN_EXPECTED_BOUNDARY_COUNT = 5, 30
_TAG_PATTERN = re.compile(r"([BIMELSUO])(?:[-_](.+))?", re.IGNORECASE | re.DOTALL)


def find_scheme_transitions(states: Sequence[Name], counts: Floats) -> Mask | None:
    """Return the legal transitions if the labels follow BMES, BIOES, BILOU or BIO, else None."""
    matches = [_TAG_PATTERN.fullmatch(name) if isinstance(name, str) else None for name in states]
    tags = [(match[1].upper(), match[2]) for match in matches if match]
    roles = {role for role, _ in tags}
    if len(tags) < len(states) or "B" not in roles or not roles & set("IMEL"):
        return None
    has_end_tags, tags = bool(roles & set("EL")), [*tags, ("O", None)]

    def is_legal(
        role: str, span_type: str | None, next_role: str, next_span_type: str | None
    ) -> bool:
        is_open = role in "BIM"
        if next_role in "IMEL":
            return is_open and span_type == next_span_type
        return not (is_open and has_end_tags)

    legal = np.array([[is_legal(*tag, *next_tag) for next_tag in tags] for tag in tags])
    return None if counts[~legal].any() else legal


def find_plausible_transitions(counts: Floats) -> Mask:
    """Return a mask of all transitions but the unobserved ones with a large expected count."""
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / max(counts.sum(), 1e-300)
    limits = np.full(counts.shape, _MIN_EXPECTED_BOUNDARY_COUNT)
    limits[:-1, :-1] = _MIN_EXPECTED_COUNT
    plausible = (counts > 0) | (expected < limits)
    # A state with no observed transitions keeps all of them.
    return np.asarray(
        plausible
        | ~counts[:, :-1].any(axis=1, keepdims=True) & (np.arange(len(counts)) < len(counts) - 1)
    )
