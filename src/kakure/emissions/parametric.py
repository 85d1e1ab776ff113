"""The base class of numeric families, with default implementations of most methods."""

from collections.abc import Iterable
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from kakure.core import validation
from kakure.core.errors import InputError
from kakure.core.types import Array, Floats, Mask
from kakure.core.validation import MAX_MAGNITUDE
from kakure.data.sequences import Sequences
from kakure.emissions import variance_floors
from kakure.emissions.base import CompiledUpdate, NumericEmissions, UpdateArguments
from kakure.emissions.blocks import smooth_posteriors
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.numeric import (
    Moments,
    Support,
    is_within_bounds,
    require_observed,
    validate_numeric_observations,
)
from kakure.kernels.recursions.tables import MIN_EXPECTED_COUNT, update_means
from kakure.kernels.runtime.program import IMMEDIATE, CallBuilder
from kakure.parameters.domains import POSITIVE
from kakure.parameters.statistics import Statistics

_MIN_POSITIVE = 1 / MAX_MAGNITUDE  # Keeps the ratio of two positive parameters finite.


class FrozenDistribution(Protocol):
    """A `scipy.stats` distribution with its parameters set."""

    def cdf(self, x: Array, /) -> ArrayLike: ...


def create_parameter_property(name: str) -> Any:
    """Return a read-only property for the parameter `name`."""
    return property(lambda self: self.parameters[name])


class Parametric[S: Statistics = Any](NumericEmissions[S]):
    """A numeric family whose parameters all have shape (states,), or all (states, features)."""

    shape_names: ClassVar[dict[int, str]] = {1: "(states,)", 2: "(states, features)"}
    _parameter_tables: list[Floats]
    """The parameters in the order of `domains`, each as (states, features)."""

    def _validate_and_set_parameters(self, **arguments: ArrayLike) -> None:
        """Validate the constructor arguments, and store them."""
        arrays = {
            name: validation.validate_array(name, v, self.shape_names)
            for name, v in arguments.items()
        }
        first_name, first_array = next(iter(arrays.items()))
        for name, array in arrays.items():
            if len(array) != len(first_array) or array.size != first_array.size:
                raise InputError(
                    f"its shape is {array.shape}, but that of {first_name} is {first_array.shape}.",
                    argument=name,
                )
            validation.validate_entries(
                name, array, abs(array) <= MAX_MAGNITUDE, f"the limit is ±{MAX_MAGNITUDE:g}"
            )
            arrays[name] = self.domains[name].validate_values(
                name, array.reshape(first_array.shape)
            )
        self._set_parameters(**arrays)

    def _set_parameters(self, **parameters: Floats) -> None:
        self._parameters, self._parameter_tables = parameters, []
        for name, domain in self.domains.items():
            values = validation.freeze_array(parameters[name])
            if domain is POSITIVE and not is_within_bounds(values, _MIN_POSITIVE, MAX_MAGNITUDE):
                is_valid = (values >= _MIN_POSITIVE) & (values <= MAX_MAGNITUDE)
                validation.validate_entries(
                    name,
                    values,
                    is_valid,
                    f"it must be from {_MIN_POSITIVE:g} to {MAX_MAGNITUDE:g}",
                )
            self._parameter_tables.append(np.ascontiguousarray(values.reshape(len(values), -1)))
        self._precompute_kernel_inputs()

    def _precompute_kernel_inputs(self) -> None:
        """Compute the tables that the kernels read from the parameters."""

    @property
    def parameters(self) -> dict[str, Floats]:
        return dict(self._parameters)

    @property
    def n_states(self) -> int:
        return int(self._parameter_tables[0].shape[0])

    @property
    def n_features(self) -> int:
        return int(self._parameter_tables[0].shape[1])

    @property
    def step_cost_ns(self) -> float:
        return 0.5 * self.n_features + 0.1 * self.n_states * self.n_features

    @classmethod
    def create_placeholder(cls, data: Sequences, n_states: int) -> Self:
        return cls(**cls._create_placeholder_parameters(data, n_states))

    @classmethod
    def create_example(cls) -> Self:
        """Return two well-separated states, with which the shared conformance tests run.

        Override this if the `example_values` of the domains do not suit the family.
        """
        return cls(**{name: domain.example_values for name, domain in cls.domains.items()})

    @classmethod
    def _create_placeholder_parameters(cls, data: Sequences, n_states: int) -> dict[str, Any]:
        require_observed(data)
        shape = n_states, *data.values.shape[1:]
        return {
            name: domain.from_unconstrained(np.ones(shape)) for name, domain in cls.domains.items()
        }

    def encode(self, values: Array) -> Array:
        return self.validate_observations(values, self.support)

    def validate_observations(self, values: Array, support: Support) -> Array:
        return validate_numeric_observations(values, self.n_features, support)

    def _create_scipy_distribution(self) -> FrozenDistribution | None:
        """Return the (states, features) marginals as a frozen SciPy distribution, or None."""
        return None

    @property
    def is_continuous(self) -> bool:
        return not self.support.is_integer

    def cdf(self, encoded: Array, strict: bool = False) -> Floats:
        if (distribution := self._create_scipy_distribution()) is None:
            return super().cdf(encoded, strict)
        return np.asarray(
            distribution.cdf(encoded[:, None] - float(strict and self.support.is_integer))
        )

    def _constrain_estimate(
        self, name: str, estimate: Floats, weights: Floats, constraints: EmissionConstraints
    ) -> Floats:
        """Return the (states, features) `estimate`, except where fixed or without weight."""
        current = self._parameters[name]
        estimate = (
            estimate.clip(_MIN_POSITIVE, MAX_MAGNITUDE)
            if self.domains[name] is POSITIVE
            else estimate
        )
        estimate = np.where(weights > MIN_EXPECTED_COUNT, estimate, current.reshape(estimate.shape))
        return constraints.restore_fixed_entries(name, estimate, current).reshape(estimate.shape)

    def _with_tables(self, *tables: Floats) -> Self:
        """Return a copy with these `_parameter_tables`."""
        pairs = zip(self.domains, tables, strict=True)
        return self.with_parameters(**{n: t.reshape(self._parameters[n].shape) for n, t in pairs})

    def _with_constrained_estimates(
        self, tables: Iterable[Floats], weights: Floats, constraints: EmissionConstraints
    ) -> Self:
        """Return a copy with `_constrain_estimate` applied to an estimate of each parameter."""
        pairs = zip(self.domains, tables, strict=True)
        return self._with_tables(
            *(
                self._constrain_estimate(name, estimate, weights, constraints)
                for name, estimate in pairs
            )
        )

    def _build_degenerate_mask(
        self, is_at_floor: Mask, name: str, constraints: EmissionConstraints, occupancy: Floats
    ) -> Mask:
        """Return the states that are at a floor or have low occupancy, unless `name` is fixed."""
        is_free = self.build_free_masks(constraints)[name].reshape(len(occupancy), -1).any(axis=1)
        return np.asarray(
            is_free & (is_at_floor | variance_floors.find_low_occupancy_states(occupancy))
        )

    def _fit_smoothed_block(
        self, x: Floats, gamma: Floats, constraints: EmissionConstraints, n_updates: int
    ) -> Self:
        """Run `n_updates` M-steps with smoothed posteriors, for families that need several."""
        return self.fit_block(x, smooth_posteriors(x, gamma, self.n_states), constraints, n_updates)


class FirstMomentFamily(Parametric[Moments]):
    """A family for which the weighted means are sufficient statistics."""

    def add_statistics_calls(self, builder: CallBuilder, x: Floats, gamma: Floats) -> Moments:
        return Moments.add_calls(builder, x, gamma, self.n_states, includes_scatter=False)


class MeanFamily(FirstMomentFamily, CompiledUpdate[Moments]):
    """A family whose only parameter is the mean, divided by a constant for each feature."""

    def _add_tables(self, builder: CallBuilder) -> None:
        """Compute the tables that the kernels read from `_parameter_tables`."""
        raise NotImplementedError

    def _get_divisors(self) -> Floats:
        return np.ones(self.n_features)

    def _precompute_kernel_inputs(self) -> None:
        self._add_tables(IMMEDIATE)

    @property
    def compiled_update(self) -> Self:
        return self

    def bind_parameters(self, builder: CallBuilder, arguments: UpdateArguments) -> Self:
        result = self._shallow_copy()
        result._parameter_tables = list(arguments.parameters.values())
        result._add_tables(builder)
        return result

    def add_update_calls(
        self, builder: CallBuilder, statistics: Moments, out: UpdateArguments
    ) -> None:
        ((name, table),) = out.parameters.items()
        divisors, limit = self._get_divisors(), self.domains[name].high
        builder.add_call(update_means, statistics.weights, statistics.means, divisors, limit, table)


def stack_by_feature(*tables: Floats) -> Floats:
    """Stack (states, features) tables as (features, states, tables), the order kernels read."""
    return np.array(tables).T.copy()


def pad_count(count: int) -> int:
    """Round `count` up to a multiple of 4, the number of accumulators in a kernel."""
    return -(-count // 4) * 4
