"""Traversal of nested emissions."""

from kakure.emissions.base import Emissions
from kakure.emissions.composite.independent import Independent
from kakure.emissions.composite.wrapper import Wrapper


def get_nested_families(emissions: Emissions, feature: int) -> list[Emissions]:
    """Return the emissions that model `feature`, from the outermost to the innermost."""
    if isinstance(emissions, Wrapper):
        return [emissions, *get_nested_families(emissions._inner, feature)]
    if isinstance(emissions, Independent):
        for part, columns in zip(emissions.parts, emissions.column_slices, strict=True):
            if feature < columns.stop:
                return [emissions, *get_nested_families(part, feature - columns.start)]
    return [emissions]
