"""Parameters as assignable attributes, and the native model that is built from them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from kakure.core import validation
from kakure.core.errors import InputError, format_value
from kakure.core.types import Floats
from kakure.data.sequences import Sequences
from kakure.data.time_step import TimeStep
from kakure.emissions import Emissions
from kakure.emissions.constraints import PriorStatistics
from kakure.estimators.arguments import Shape
from kakure.inference.model_parts import get_parts
from kakure.model.hmm import HMM

type ParametersByLetter = dict[str, Any]
"""Parameter values, keyed by their letters in `params`."""

CHAIN_LETTERS = "st"
ATTRIBUTE_NAMES = frozendict({
    "s": "startprob_",
    "t": "transmat_",
    "e": "emissionprob_",
    "l": "lambdas_",
    "w": "weights_",
    "m": "means_",
    "c": "covars_",
})  # fmt: skip
_LETTER_BY_NATIVE_NAME = frozendict({
    "start": "s",
    "transitions": "t",
    "probabilities": "e",
    "rates": "l",
    "weights": "w",
    "means": "m",
    "variances": "c",
    "covariances": "c",
})  # fmt: skip


def get_native_names(model: HMM) -> dict[str, str]:
    """Map each parameter letter to the native parameter name."""
    return {
        _LETTER_BY_NATIVE_NAME[name]: name
        for name in (*get_parts(model).chain.parameter_layouts, *model.emissions.parameters)
    }


class ParameterAttributes(BaseEstimator, ABC):  # type: ignore[misc]
    """An estimator whose attributes hold the parameters. `model_` is rebuilt when they change."""

    _parameter_letters: ClassVar[str]
    _location_letter: ClassVar[str]
    """The parameter that distinguishes the states. Its last axis indexes the features."""
    _shape_settings: ClassVar[tuple[str, ...]] = ("n_components",)
    """The settings that determine the parameters' shapes."""
    _cached: tuple[list[Any], HMM] | None = None
    _n_features: int | None = None
    _learned: frozendict[str, tuple[Floats, Any]] = frozendict()
    """By letter, the fitted values that contain learned zeros, and the indices of the zeros."""
    _unassigned: frozendict[str, Floats] = frozendict()
    """By letter, the fitted values that were neither assigned nor named in `init_params`."""
    _time_step: TimeStep | None = None
    feature_names_in_: NDArray[np.object_]
    """The column names, if `X` was a data frame in `fit`."""
    n_components: int

    @abstractmethod
    def _build_placeholders(self, n_features: int) -> ParametersByLetter:
        """Return valid emission parameters that are equal in all states."""

    @abstractmethod
    def _build_emissions(self, values: ParametersByLetter) -> Emissions:
        """Build the native emissions from `values`, whose shapes are already validated."""

    def _build_priors(self, emissions: Emissions) -> dict[str, PriorStatistics]:
        """Return the emission priors, keyed by native parameter name."""
        return {}

    def _compute_initial_values(self, data: Sequences, letters: set[str]) -> ParametersByLetter:
        """Return initial values for those `letters` whose placeholders are unsuitable."""
        return {}

    def _get_min_variance(self) -> float:
        return 0.0

    def _check_training_data(self, data: Sequences) -> None:
        """Validate `data` against the settings, and record defaults that depend on `data`."""

    def _infer_n_features(self, sequences: Sequences) -> int:
        return int(sequences.feature_table.shape[1])

    def _validate_parameter(
        self, letter: str, value: ArrayLike, shape: Shape, n_features: int
    ) -> Floats:
        return validate_shape(ATTRIBUTE_NAMES[letter], value, shape)

    def _extract_parameters(self, model: HMM) -> ParametersByLetter:
        """Return copies of the parameters of `model`, in the shapes of the attributes."""
        arrays = {"start": model.start, "transitions": model.transitions}
        return {
            _LETTER_BY_NATIVE_NAME[name]: array.copy()
            for name, array in (arrays | model.emissions.parameters).items()
        }

    @property
    def n_features(self) -> int | None:
        """The assigned number of features, or else that of the parameters."""
        location = vars(self).get(ATTRIBUTE_NAMES[self._location_letter])
        if self._n_features is not None or location is None:
            return self._n_features
        return self._get_feature_count(location)

    @n_features.setter
    def n_features(self, value: int | None) -> None:
        self._n_features = value

    @property
    def n_features_in_(self) -> int:
        """The number of columns in `X`."""
        return self.model_.emissions.n_features

    @property
    def model_(self) -> HMM:
        """The native `HMM` with the current attribute values."""
        state = vars(self)
        # An in-place edit is detectable only by comparing the values.
        key = [state[name] for name in self._shape_settings]
        key += self._n_features, self._time_step, tuple(state.get("feature_names_in_", ()))
        try:
            for letter in self._parameter_letters:
                array = np.asarray(state[ATTRIBUTE_NAMES[letter]], np.float64)
                key += array.shape, array.tobytes()
        except KeyError, TypeError, ValueError:
            pass  # The incomplete key misses the cache, and building raises the error.
        cached = self._cached
        if cached is None or cached[0] != key:
            self._check_assigned(self._parameter_letters)
            cached = self._cached = (
                key,
                self._build_model(self._get_assigned(), self.n_features),
            )
        return cached[1]

    def _get_feature_count(self, location: ArrayLike) -> int:
        shapes = {2: "(n_components, n_features)", 3: "(n_components, n_mix, n_features)"}
        n_axes = 2 + ("w" in self._parameter_letters)
        name = ATTRIBUTE_NAMES[self._location_letter]
        return int(validation.validate_array(name, location, {n_axes: shapes[n_axes]}).shape[-1])

    def _check_assigned(self, letters: str) -> None:
        if missing_names := [
            ATTRIBUTE_NAMES[letter]
            for letter in letters
            if ATTRIBUTE_NAMES[letter] not in vars(self)
        ]:
            names = ", ".join(missing_names)
            raise NotFittedError(
                f"This {type(self).__name__} has no {names}. Call fit, or assign them."
            )

    def _get_assigned(self) -> ParametersByLetter:
        state = vars(self)
        return {
            letter: state[ATTRIBUTE_NAMES[letter]]
            for letter in self._parameter_letters
            if ATTRIBUTE_NAMES[letter] in state
        }

    def _assign_parameters(self, values: Mapping[str, Any]) -> None:
        self.__dict__.update({ATTRIBUTE_NAMES[letter]: value for letter, value in values.items()})

    def _build_model(self, assigned: ParametersByLetter, n_features: int | None) -> HMM:
        """Build the model from the `assigned` values, with placeholders for the rest."""
        n_states = validation.validate_integer("n_components", self.n_components, 1)
        values = {"s": build_uniform(n_states), "t": build_uniform(n_states, n_states)}
        feature_count = validation.validate_integer("n_features", n_features, 1)
        values |= self._build_placeholders(feature_count)
        values |= {
            letter: self._validate_parameter(letter, value, values[letter].shape, feature_count)
            for letter, value in assigned.items()
        }
        names = vars(self).get("feature_names_in_", ())
        try:
            emissions = self._build_emissions(values)
            # Zeros count as learned only while their attribute keeps its fitted value.
            learned_zeros = {
                name: self._learned[letter][1]
                for name in ("start", "transitions", *emissions.parameters)
                if (letter := _LETTER_BY_NATIVE_NAME[name]) in self._learned
                and np.array_equal(self._learned[letter][0], assigned.get(letter, ()))
            }
            columns = names if len(names) == emissions.n_features else None
            return HMM(
                values["s"],
                values["t"],
                emissions,
                columns=columns,
                time_step=self._time_step,
                learned_zeros=learned_zeros,
            )
        except InputError as error:
            if error.argument in _LETTER_BY_NATIVE_NAME:
                error.with_argument(ATTRIBUTE_NAMES[_LETTER_BY_NATIVE_NAME[error.argument]])
            raise

    def _store_learned_zeros(self, model: HMM) -> None:
        values = self._extract_parameters(model) if model.learned_zeros else {}
        letters = (
            (_LETTER_BY_NATIVE_NAME[name], indices) for name, indices in model.learned_zeros.items()
        )
        self._learned = frozendict(
            {letter: (values[letter], indices) for letter, indices in letters}
        )

    def __sklearn_is_fitted__(self) -> bool:
        return len(self._get_assigned()) == len(self._parameter_letters)

    def __dir__(self) -> Iterable[str]:
        """Omit properties that raise for inconsistent attributes: notebooks read every name."""
        names = []
        for name in object.__dir__(self):
            with suppress(AttributeError, InputError):
                getattr(self, name)
                names.append(name)
        return names

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_cached"}


def build_uniform(*shape: int) -> Floats:
    return np.full(shape, 1 / shape[-1])


def validate_shape(name: str, value: ArrayLike, *shapes: Shape) -> Floats:
    """Return `value` as an array of finite numbers that has one of `shapes`."""
    array = validation.validate_array(
        name, value, {len(shape): format_value(shape) for shape in shapes}
    )
    if array.shape not in shapes:
        expected = " or ".join(map(format_value, dict.fromkeys(shapes)))
        raise InputError(f"expected shape {expected}, got {array.shape}.", argument=name)
    return array
