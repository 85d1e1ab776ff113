"""The base class of emissions that depend on covariates. `emissions.inputs` has their layout."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kakure.core import validation
from kakure.core.errors import InputError, format_value
from kakure.core.types import Array, Floats, Integers, Mask, Name
from kakure.core.validation import MAX_MAGNITUDE
from kakure.data.covariates import Design
from kakure.data.sequences import MixedTypeTable, Sequences
from kakure.emissions.base import Emissions, NumericEmissions
from kakure.emissions.composite.wrapper import Wrapper
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.inputs import DerivedParameter, InputGroup, InputLayout
from kakure.emissions.numeric import Support
from kakure.parameters.domains import REAL
from kakure.parameters.statistics import Statistics

_MAX_INTERACTION_TERMS = 3  # The number of terms that are multiplied by residuals for clustering.


class Regression[S: Statistics = Any](Wrapper[S], NumericEmissions[S]):
    """Emissions that equal `at_origin` where the terms equal `origin`. See `Logit` for terms."""

    _parameter_name, _parameter_domain = "slopes", REAL
    base_classes: ClassVar[tuple[type[Emissions], ...]]
    """The families that `at_origin` can have."""

    def __init__(
        self,
        at_origin: Emissions,
        slopes: ArrayLike,
        covariates: Iterable[str] | None = None,
        categories: Iterable[Iterable[Name] | None] | None = None,
        origin: ArrayLike | None = None,
    ) -> None:
        if type(at_origin) not in self.base_classes:
            class_names = " or ".join(f"kk.{base.__name__}" for base in self.base_classes)
            raise InputError(
                f"expected a {class_names}, got {format_value(at_origin)}.", argument="at_origin"
            )
        shape = next(iter(at_origin.parameters.values())).shape
        array = validation.validate_array(
            "slopes", slopes, {len(shape) + 1: f"({', '.join(map(str, shape))}, terms)"}
        )
        if array.shape[:-1] != shape:
            raise InputError(
                f"its shape is {array.shape}, but at_origin requires {shape} and an axis of terms.",
                argument="slopes",
            )
        validation.validate_entries(
            "slopes", array, abs(array) <= MAX_MAGNITUDE, f"the limit is ±{MAX_MAGNITUDE:g}"
        )
        self.n_inputs = array.shape[-1]
        n_lag_terms = self.lags * at_origin.n_features
        self.design = Design(self.n_inputs, covariates, categories, origin, n_lag_terms)
        self._initialize_wrapper(array, at_origin)
        self.prior_parameter_names = at_origin.prior_parameter_names
        if isinstance(at_origin, NumericEmissions):
            self.support = at_origin.support

    @classmethod
    def create_placeholder(cls, data: Sequences, n_states: int) -> Self:
        raise InputError("name the base family, and pass covariates= or lags=.", argument="family")

    @property
    def at_origin(self) -> Emissions:
        return self._inner

    @property
    def slopes(self) -> Floats:
        return self._parameter_values

    @property
    @abstractmethod
    def intercepts(self) -> Floats:
        """The linear predictors where every term is 0."""

    @property
    def terms(self) -> list[str]:
        """The name of each term, in the order of the last axis of `slopes`."""
        return self.design.term_names

    @property
    def display_name(self) -> str:
        return f"{self._inner.display_name} regression"

    @property
    def arguments(self) -> dict[str, Any]:
        return {"at_origin": self._inner, "slopes": self.slopes} | self.design.arguments

    @property
    def state_sort_keys(self) -> Floats:
        return self._inner.state_sort_keys

    @property
    def step_cost_ns(self) -> float:
        return self._inner.step_cost_ns + 3.0 * self.slopes[..., 0].size + 0.1 * self.slopes.size

    def encode(self, values: Array) -> Array:
        return self._inner.encode(values)

    def bind_observations(
        self, values: Array | MixedTypeTable, skip_unseen: bool
    ) -> tuple[Self, Array]:
        """Encode only the observations. `bind_inputs` adds the inputs."""
        return self, self._inner.bind_observations(values, skip_unseen)[1]

    @property
    def is_separable(self) -> bool:
        return isinstance(self._inner, NumericEmissions) and self._inner.is_separable

    def validate_observations(self, values: Array, support: Support) -> Array:
        if isinstance(self._inner, NumericEmissions):
            return self._inner.validate_observations(values, support)
        return self._inner.encode(values)

    @property
    def inputs(self) -> InputLayout:
        return InputLayout((InputGroup(self.design, self.lags, slice(0, self.n_features)),))

    @property
    def derived_parameters(self) -> dict[str, DerivedParameter]:
        intercepts = DerivedParameter(
            self.intercepts, self._base_parameter_name, "slopes", self.terms, self._invert_link
        )
        return {"intercepts": intercepts}

    def tie_within_groups(self, size: int) -> Self:
        return self._with_values_and_inner(self.slopes, self._inner.tie_within_groups(size))

    def map_families(
        self, function: Callable[[Emissions, slice], Emissions], first_feature: int = 0
    ) -> Emissions:
        return function(self._inner, slice(first_feature, first_feature + self.n_features))

    @property
    def _base_parameter_name(self) -> str:
        """The parameter of `at_origin` that the terms act on."""
        return next(iter(self._inner.parameters))

    @abstractmethod
    def _invert_link(self, predictors: Floats) -> Floats:
        """Return the values of the base parameter that have these linear predictors."""

    def with_zero_origin(self, names: Collection[str]) -> Self:
        if "intercepts" not in names:
            return self
        base_parameters = {self._base_parameter_name: self._invert_link(self.intercepts)}
        result = self._shallow_copy()
        result.design = copy.copy(self.design)
        result.design.origin = np.zeros(self.n_inputs)
        result._set_values_and_inner(
            self.slopes, type(self._inner)(**self._inner.arguments | base_parameters)
        )
        return result

    def _get_inner_constraints(self, constraints: EmissionConstraints) -> EmissionConstraints:
        return constraints.select_part("", slice(-self.n_features, None), self._inner.parameters)

    def get_missing_mask(self, encoded: Array) -> Mask:
        return self._inner.get_missing_mask(encoded[:, -self.n_features :])

    def format_observation(self, encoded: Array) -> str:
        return self._inner.format_observation(encoded[-self.n_features :])

    def count_missing(self, encoded: Array) -> int:
        return self._inner.count_missing(encoded[:, -self.n_features :])

    def compute_clustering_features(self, encoded: Array, rng: np.random.Generator) -> Floats:
        """Return the residuals of one regression for all states, and their products with terms."""
        z = encoded[:, : self.n_inputs] / self.design.scales
        y = self._inner.compute_clustering_features(encoded[:, self.n_inputs :], rng)
        terms, is_observed = np.column_stack([np.ones(len(z)), z]), np.isfinite(y).all(axis=1)
        observed_terms = terms[is_observed]
        gram = observed_terms.T @ observed_terms
        coefficients = np.linalg.lstsq(gram, observed_terms.T @ y[is_observed])[0]
        residuals = y - terms @ coefficients
        return np.hstack(
            [residuals, *(residuals[:, :2] * t[:, None] for t in z.T[:_MAX_INTERACTION_TERMS])]
        )

    @abstractmethod
    def compute_conditional_means(self, inputs: Floats) -> Floats: ...

    def compute_predictive_means(self, weights: Floats, inputs: Floats) -> Floats:
        return np.asarray(
            np.einsum("tk,tk...->t...", weights, self.compute_conditional_means(inputs))
        )

    @abstractmethod
    def sample_given_terms(
        self,
        states: Integers,
        terms: Floats,
        rng: np.random.Generator,
        history: Floats | None = None,
    ) -> Array: ...

    def sample(self, states: Integers, rng: np.random.Generator) -> Array:
        """Sample observations with the covariates at their origin."""
        return self.sample_given_terms(states, np.zeros((len(states), self.inputs.n_terms)), rng)

    def reorder_states(self, order: NDArray[np.intp]) -> Self:
        return self._with_values_and_inner(self.slopes[order], self._inner.reorder_states(order))
