"""The base class of emissions that add one parameter to other emissions."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kakure.core.errors import InputError
from kakure.core.types import Array, Floats, Mask
from kakure.emissions.base import Emissions
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.inputs import DerivedParameter, InputLayout
from kakure.parameters.domains import Domain
from kakure.parameters.statistics import Statistics


@dataclass
class WrapperStatistics(Statistics):
    """The expected counts for a wrapper's parameter, and the statistics of its inner emissions."""

    counts: Floats
    inner: Statistics

    @property
    def may_overshoot(self) -> bool:
        return self.inner.may_overshoot


class Wrapper[S: Statistics = Any](Emissions[S]):
    """Inner emissions and one additional parameter. The inner parameters keep their names."""

    _parameter_name: str
    _parameter_domain: Domain
    _parameter_values: Floats
    _inner: Emissions

    def _initialize_wrapper(self, values: Floats, inner: Emissions) -> None:
        if self._parameter_name in inner.parameters:
            raise InputError(
                f"the inner {inner.display_name} emissions already have this parameter.",
                argument=self._parameter_name,
            )
        self.domains = {self._parameter_name: self._parameter_domain, **inner.domains}
        self.prior_parameter_names = (self._parameter_name, *inner.prior_parameter_names)
        self._set_values_and_inner(
            self._parameter_domain.validate_values(self._parameter_name, values), inner
        )

    def _set_values_and_inner(self, values: Floats, inner: Emissions) -> None:
        """Store the wrapper's parameter and the inner emissions, and compute derived values."""
        self._parameter_values, self._inner = values, inner
        values.setflags(write=False)

    def _with_values_and_inner(self, values: Floats, inner: Emissions) -> Self:
        result = self._shallow_copy()
        result._set_values_and_inner(values, inner)
        return result

    def _reshape_inner_arrays(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Reshape `arrays` from a row for each inner state to a row for each outer state."""
        return dict(arrays)

    def _set_parameters(self, **parameters: Floats) -> None:
        inner_parameters = {
            name: parameters[name].reshape(current.shape)
            for name, current in self._inner.parameters.items()
        }
        self._set_values_and_inner(
            parameters[self._parameter_name], self._inner.with_parameters(**inner_parameters)
        )

    def _get_inner_constraints(self, constraints: EmissionConstraints) -> EmissionConstraints:
        return constraints.select_parameters(self._inner.parameters)

    @property
    def parameters(self) -> dict[str, Floats]:
        inner_parameters = self._reshape_inner_arrays(self._inner.parameters)
        return {self._parameter_name: self._parameter_values} | inner_parameters

    @property
    def parameter_scales(self) -> dict[str, Floats]:
        return self._reshape_inner_arrays(self._inner.parameter_scales)

    @property
    def tie_indices(self) -> dict[str, NDArray[np.intp]]:
        return self._reshape_inner_arrays(self._inner.tie_indices)

    @property
    def n_states(self) -> int:
        return len(self._parameter_values)

    @property
    def n_features(self) -> int:
        return self._inner.n_features

    @property
    def characters(self) -> frozenset[str]:
        return self._inner.characters

    @property
    def missing_observation(self) -> Floats:
        return self._inner.missing_observation

    def format_observation(self, encoded: Array) -> str:
        return self._inner.format_observation(encoded)

    def get_missing_mask(self, encoded: Array) -> Mask:
        return self._inner.get_missing_mask(encoded)

    def name_parts(self, columns: Sequence[str] | None) -> Self:
        if (inner := self._inner.name_parts(columns)) is self._inner:
            return self
        result = self._shallow_copy()
        result._initialize_wrapper(self._parameter_values.copy(), inner)
        return result

    def apply_bounds(self, constraints: EmissionConstraints) -> Self:
        inner = self._inner.apply_bounds(self._get_inner_constraints(constraints))
        if inner is self._inner:
            return self
        return self._with_values_and_inner(self._parameter_values, inner)

    def count_missing(self, encoded: Array) -> int:
        return self._inner.count_missing(encoded)

    def compute_log_prior(self, constraints: EmissionConstraints) -> float:
        inner_constraints = self._get_inner_constraints(constraints)
        return self._inner.compute_log_prior(inner_constraints) if inner_constraints.priors else 0.0

    def _build_wrapper_free_mask(self, constraints: EmissionConstraints) -> Mask:
        is_interior = self._parameter_domain.get_interior_mask(self._parameter_values)
        return is_interior & ~constraints.fixed.get(self._parameter_name, np.False_)

    def build_free_masks(self, constraints: EmissionConstraints) -> dict[str, Mask]:
        inner_masks = self._reshape_inner_arrays(
            self._inner.build_free_masks(self._get_inner_constraints(constraints))
        )
        return {self._parameter_name: self._build_wrapper_free_mask(constraints)} | inner_masks

    def count_parameters(self, constraints: EmissionConstraints) -> int:
        n_inner = self._inner.count_parameters(self._get_inner_constraints(constraints))
        free_mask = self._build_wrapper_free_mask(constraints)
        return self._parameter_domain.count_free_parameters(free_mask) + n_inner

    def __repr__(self) -> str:
        contents = f"{self.n_states} states, {self._parameter_name}, {self._inner!r}"
        return f"{type(self).__name__}({contents})"


class LatentWrapper(Wrapper[WrapperStatistics]):
    """A wrapper whose parameter is the distribution of a latent choice at each step.

    It has the inputs of its inner emissions.
    """

    def _initialize_wrapper(self, values: Floats, inner: Emissions) -> None:
        self.n_inputs, self.lags = inner.n_inputs, inner.lags
        super()._initialize_wrapper(values, inner)

    @property
    def inputs(self) -> InputLayout:
        return self._inner.inputs

    @property
    def derived_parameters(self) -> dict[str, DerivedParameter]:
        derived_parameters = self._inner.derived_parameters
        values = {name: derived.values for name, derived in derived_parameters.items()}
        return {
            name: _reshape_derived_parameter(derived_parameters[name], reshaped.shape)
            for name, reshaped in self._reshape_inner_arrays(values).items()
        }

    def with_zero_origin(self, names: Collection[str]) -> Self:
        inner = self._inner.with_zero_origin(names)
        return self._with_values_and_inner(self._parameter_values, inner)

    def map_families(
        self, function: Callable[[Emissions, slice], Emissions], first_feature: int = 0
    ) -> Emissions:
        result = self._shallow_copy()
        result._initialize_wrapper(
            self._parameter_values.copy(), self._inner.map_families(function, first_feature)
        )
        return result


def _reshape_derived_parameter(
    derived: DerivedParameter, shape: tuple[int, ...]
) -> DerivedParameter:
    def invert_link(predictors: Floats) -> Floats:
        return derived.invert_link(predictors.reshape(derived.values.shape)).reshape(shape)

    return derived._replace(values=derived.values.reshape(shape), invert_link=invert_link)
