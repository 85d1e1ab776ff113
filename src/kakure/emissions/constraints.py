"""Fixed entries, priors and variance floors, which constrain an update of the emissions."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kakure.core.types import Floats, Mask
from kakure.data.sequences import Sequences
from kakure.emissions.variance_floors import DataResolution, DataTransform


class PriorStatistics(NamedTuple):
    """A conjugate prior, as the statistics of pseudo-observations, in the parameter's shape.

    The estimate sum / count becomes (sum + total) / (count + weight). For probabilities,
    `total` holds the pseudocounts.
    """

    total: Floats
    weight: Floats


@dataclass(frozen=True)
class EmissionConstraints:
    """Constraints on an M-step. `fixed` and `priors` have keys only for constrained parameters."""

    data: Sequences  # Variance floors are relative to the resolution of these data.
    fixed: Mapping[str, Mask] = field(default_factory=dict)
    priors: Mapping[str, PriorStatistics] = field(default_factory=dict)
    data_transform: DataTransform | None = None
    min_variance: float = 0.0  # Of a Gaussian in any direction, in the data's units.
    _cache: dict[str | DataTransform, EmissionConstraints] = field(default_factory=dict, init=False)

    @cached_property
    def resolution(self) -> DataResolution:
        return DataResolution(self.data.values, self.data_transform)

    def with_data_transform(self, transform: DataTransform) -> EmissionConstraints:
        """Return these constraints with variance floors for the transformed data."""
        if transform not in self._cache:
            self._cache[transform] = replace(self, data_transform=transform)
        return self._cache[transform]

    def restore_fixed_entries(self, name: str, estimate: Floats, current: Floats) -> Floats:
        """Return `estimate` in the shape of `current`, with the fixed entries of `current`."""
        estimate = estimate.reshape(current.shape)
        return np.where(self.fixed[name], current, estimate) if name in self.fixed else estimate

    def select_part(
        self, prefix: str, columns: slice, names: Collection[str]
    ) -> EmissionConstraints:
        """Return the constraints on the parameters `prefix` + `names`, which model `columns`."""
        if prefix not in self._cache:
            self._cache[prefix] = EmissionConstraints(
                Sequences(self.data.values[:, columns], self.data.offsets),
                {n: self.fixed[prefix + n] for n in names if prefix + n in self.fixed},
                {n: self.priors[prefix + n] for n in names if prefix + n in self.priors},
                min_variance=self.min_variance,
            )
        return self._cache[prefix]

    def select_parameters(self, parameters: Mapping[str, Floats]) -> EmissionConstraints:
        """Return the constraints on only these `parameters`, in their shapes, for all columns."""
        if not (self.fixed or self.priors):
            return self
        if "" not in self._cache:
            shapes = {name: values.shape for name, values in parameters.items()}
            self._cache[""] = EmissionConstraints(
                self.data,
                {
                    name: mask.reshape(shapes[name])
                    for name, mask in self.fixed.items()
                    if name in shapes
                },
                {
                    name: PriorStatistics(*(array.reshape(shapes[name]) for array in prior))
                    for name, prior in self.priors.items()
                    if name in shapes
                },
                min_variance=self.min_variance,
            )
        return self._cache[""]
