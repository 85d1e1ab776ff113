"""The base class of the statistics that an E-step accumulates and an M-step reads."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from itertools import count, takewhile
from operator import attrgetter
from typing import Any, ClassVar, Self

import numpy as np

from kakure.core.types import Array, Floats

_CLASSES: dict[str, type[Statistics]] = {}
_TYPE_KEY = "@type"


@dataclass
class Statistics:
    """Weighted sums over steps. A subclass is a dataclass, whose fields define every method.

    ========================  =================================
    Field type                `+=`
    ========================  =================================
    array, number             Adds.
    `Statistics`, tuple       Adds field by field, or by index.
    list of `Statistics`      Concatenates.
    None                      Remains None.
    ========================  =================================
    """

    unweighted_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that are not proportional to the weights. `+=` and `scale_by` skip them."""

    def __init_subclass__(cls) -> None:
        _CLASSES[cls.__name__] = cls

    def _get_weighted_fields(self) -> dict[str, Any]:
        items = vars(self).items()
        return {name: value for name, value in items if name not in self.unweighted_fields}

    def _iterate_children(self) -> Iterator[Statistics]:
        return _iterate_statistics(tuple(self._get_weighted_fields().values()))

    @property
    def is_sufficient(self) -> bool:
        """Whether the statistics have a fixed size and remain valid at other parameter values."""
        return all(child.is_sufficient for child in self._iterate_children())

    @property
    def may_overshoot(self) -> bool:
        """Whether an update takes a Newton step, which may lower the likelihood if too long.

        EM asks at every update, so only a class that can contain such statistics inspects fields.
        """
        return False

    def count_min_observed(self, occupancy: Floats) -> Floats:
        """Return each state's weight in its least observed feature, given its total `occupancy`."""
        counts = [child.count_min_observed(occupancy) for child in self._iterate_children()]
        return np.asarray(np.min(counts, axis=0)) if counts else occupancy

    def __iadd__(self, other: Self) -> Self:
        """Add the statistics of other steps in place."""
        for name, value in self._get_weighted_fields().items():
            setattr(self, name, _add_values(value, getattr(other, name)))
        return self

    def add_to(self, statistics: Self | None) -> Self:
        """Add these to `statistics` in place, unless that is None, and return the sum."""
        return self if statistics is None else statistics.__iadd__(self)

    def scale_by(self, factor: float) -> Self:
        """Return new statistics, in which the weight of every step is multiplied by `factor`."""
        changes: dict[str, Any] = {
            field.name: _scale_value(
                getattr(self, field.name), None if field.name in self.unweighted_fields else factor
            )
            for field in fields(self)
        }
        return replace(self, **changes)

    def to_arrays(self) -> dict[str, Array]:
        """Return the contents as numeric and string arrays by path, as `numpy.savez` takes them."""
        return dict(_flatten_value("", self))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        """Invert `to_arrays`. Raise `ValueError` unless `arrays` describe an instance of `cls`."""
        try:
            statistics = _restore_value("", arrays)
        except KeyError as error:
            raise ValueError(f"the statistics have no entry or class {error}") from None
        if not isinstance(statistics, cls):
            raise ValueError(f"expected {cls.__name__}, got {type(statistics).__name__}")
        return statistics


@dataclass
class WeightedSums(Statistics):
    """One array of sums, such as the expected count of each symbol in each state."""

    sums: Floats


@dataclass
class CompositeStatistics(Statistics):
    """The statistics of several components that are updated independently."""

    parts: tuple[Statistics, ...]

    @property
    def may_overshoot(self) -> bool:
        return any(map(attrgetter("may_overshoot"), self.parts))


@dataclass
class WeightedSample(Statistics):
    """A batch of observations, for a family that retains its data. Lists of them are added."""

    values: Floats  # (steps,) or (steps, features)
    weights: Floats  # (steps, states)

    unweighted_fields = ("values",)

    @property
    def is_sufficient(self) -> bool:
        return False

    def __iadd__(self, other: Self) -> Self:
        self.values = np.concatenate([self.values, other.values])
        self.weights = np.concatenate([self.weights, other.weights])
        return self

    @classmethod
    def concatenate(cls, batches: list[Self]) -> Self:
        """Return one new batch with the steps of all `batches`."""
        values = np.concatenate([batch.values for batch in batches])
        return cls(values, np.concatenate([batch.weights for batch in batches]))


def _iterate_statistics(value: object) -> Iterator[Statistics]:
    if isinstance(value, Statistics):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _iterate_statistics(item)


def map_leaves(function: Callable[[Any], object], value: Any) -> Any:
    """Return nested statistics and tuples with `function` applied to each other value but None."""
    if isinstance(value, Statistics):
        return type(value)(*(map_leaves(function, item) for item in vars(value).values()))
    if isinstance(value, tuple):
        return tuple(map_leaves(function, item) for item in value)
    return None if value is None else function(value)


def _add_values(value: Any, other: object) -> object:
    if isinstance(value, tuple) and isinstance(other, tuple):
        return tuple(map(_add_values, value, other, strict=True))
    if value is not None:
        value += other
    return value


def _scale_value(value: object, factor: float | None) -> object:
    """Return `value` times `factor`, or a copy if `factor` is None."""
    if isinstance(value, Statistics):
        return value.scale_by(1.0 if factor is None else factor)
    if isinstance(value, tuple | list):
        return type(value)(_scale_value(item, factor) for item in value)
    if isinstance(value, np.ndarray):
        return value.copy() if factor is None else np.asarray(value * factor)
    return value * factor if factor is not None and isinstance(value, int | float) else value


def _flatten_value(path: str, value: object) -> Iterator[tuple[str, Array]]:
    """Yield a type name for `value` and each of its descendants, and the array of each leaf."""
    children: dict[str, object] = {}
    if isinstance(value, Statistics):
        type_name = type(value).__name__
        children = {field.name: getattr(value, field.name) for field in fields(value)}
    elif isinstance(value, tuple | list):
        type_name = "tuple" if isinstance(value, tuple) else "list"
        children = {str(index): item for index, item in enumerate(value)}
    elif value is None:
        type_name = "none"
    else:
        type_name = "array" if isinstance(value, np.ndarray) else "scalar"
        yield path, np.asarray(value)
    yield path + _TYPE_KEY, np.array(type_name)
    for name, child in children.items():
        yield from _flatten_value(f"{path}.{name}", child)


def _restore_value(path: str, arrays: Mapping[str, Array]) -> object:
    match type_name := str(arrays[path + _TYPE_KEY]):
        case "array":
            return np.array(arrays[path])
        case "scalar":
            return arrays[path].item()
        case "none":
            return None
        case "tuple" | "list":
            paths = (f"{path}.{index}" for index in count())
            item_paths = takewhile(lambda item_path: item_path + _TYPE_KEY in arrays, paths)
            items = [_restore_value(item_path, arrays) for item_path in item_paths]
            return tuple(items) if type_name == "tuple" else items
    statistics_class = _CLASSES[type_name]
    values = [_restore_value(f"{path}.{field.name}", arrays) for field in fields(statistics_class)]
    return statistics_class(*values)
