"""The interface that inference and fitting require of emission models.

A family has two ways to implement it:

- In plain NumPy: subclass `custom.Family`, whose methods take (steps, features) arrays.
- Optionally, for speed, with compiled kernels: subclass `parametric.Parametric`, and implement
  `add_density_calls` and `add_statistics_calls` on (rows, columns, lanes) blocks. They then run
  without the GIL. A family that needs NumPy on blocks implements `compute_log_densities` and
  `accumulate_statistics` instead.

Callers outside a back end use `compute_step_log_densities` and `accumulate_step_statistics`, which
take (steps, columns) arrays.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from kakure.core.errors import InputError
from kakure.core.pickling import Fields, Picklable
from kakure.core.types import Array, Floats, Integers, Mask
from kakure.data.missing_lags import MissingLags
from kakure.data.sequences import MixedTypeTable, Sequences, to_kernel_array
from kakure.emissions.blocks import smooth_posteriors
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.inputs import (
    NO_INPUTS,
    DerivedParameter,
    FilteredLags,
    InputLayout,
    LagState,
    find_conditioned_steps,
)
from kakure.emissions.numeric import REAL_SUPPORT, Support
from kakure.kernels.runtime.program import IMMEDIATE, CallBuilder
from kakure.kernels.simd.blocks import convert_to_block, convert_to_steps
from kakure.kernels.simd.vector import LANE_COUNT
from kakure.parameters.domains import Domain
from kakure.parameters.statistics import Statistics

FAMILIES: dict[str, type[Emissions]] = {}
"""Every defined family class, by its name in model files."""


class Densities(ABC):
    """The log density of each state at each step, which is all that the recursions need.

    Blocks are (row, column, lane) arrays. Each (row, lane) pair is one step. A family treats all
    steps alike, so it does not depend on their order.
    """

    @property
    @abstractmethod
    def n_features(self) -> int:
        """The number of columns in an observation."""

    @property
    def step_cost_ns(self) -> float:
        """The approximate time to compute one step's densities, for the execution plan."""
        return 0.0

    @property
    def log_density_table(self) -> Floats | None:
        """The (codes, states) log densities, if an observation is one column of codes."""
        return None

    def compute_log_densities(self, x: Floats, out: Floats) -> None:
        """Fill the (rows, states, lanes) block `out` from the (rows, features, lanes) block `x`."""
        self.add_density_calls(IMMEDIATE, x, out)

    def add_density_calls(self, builder: CallBuilder, x: Floats, out: Floats) -> None:
        """Add the calls that implement `compute_log_densities`. Override one of the two."""
        builder.add_callback(self.compute_log_densities, x, out)

    def compute_missing_lag_densities(self, missing_lags: MissingLags) -> tuple[Floats, Floats]:
        """Return (rows, states) log densities, and (rows, previous state, state) terms to add.

        Only emissions with lags produce `missing_lags`.
        """
        raise NotImplementedError


class Autoregression(Protocol):
    """The operations that have a closed form if every state is linear and Gaussian in its lags."""

    @property
    def lag_slopes(self) -> Floats:
        """The (states, features, lags * features) coefficients of the lags, newest first."""

    def compute_conditional_means(self, inputs: Floats) -> Floats:
        """Return (steps, states, features) expected values, given (steps, inputs) `inputs`."""

    def filter_lags(
        self, missing_lags: MissingLags, initial: LagState | None = None
    ) -> FilteredLags:
        """Run each state's Kalman filter over the steps that have missing values or lags."""

    def compute_missing_lag_cdf(self, missing_lags: MissingLags) -> Floats:
        """Return `cdf` for the scored rows, as (previous state, rows, state, features)."""

    def sample_with_zeros(
        self,
        states: Integers,
        terms: Floats,
        rng: np.random.Generator,
        history: Floats | None,
        is_zero: Mask,
    ) -> Floats:
        """Return `sample_given_terms`, with 0 where `is_zero`, also where used as a lag."""


class UpdateArguments(NamedTuple):
    """Placeholders for a compiled M-step. Parameters have the shapes of `get_table_shape`."""

    parameters: dict[str, Floats]
    resolutions: Floats  # `DataResolution.spacing_upper_bounds`
    is_irregular: Floats  # One flag: whether `find_degenerate_states` might find any.


class CompiledUpdate[S: Statistics](Protocol):
    """An M-step without constraints or priors, so that an EM update needs no Python.

    A call may end the sweep with a status, and the fit then continues with `update_parameters`.
    """

    uses_resolutions: bool = False

    @property
    def parameters(self) -> dict[str, Floats]: ...

    def bind_parameters(self, builder: CallBuilder, arguments: UpdateArguments) -> Emissions[S]:
        """Return a copy whose block calls read tables that `builder` computes from `arguments`."""

    def add_update_calls(self, builder: CallBuilder, statistics: S, out: UpdateArguments) -> None:
        """Update `out.parameters`, which hold the current values."""

    def get_table_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of a parameter in `UpdateArguments`."""
        n_states, *other_sizes = self.parameters[name].shape
        return n_states, math.prod(other_sizes)

    def compute_scales(self, parameters: dict[str, Floats]) -> dict[str, Floats]:
        """Return `parameter_scales` at these `parameters`."""
        return {}


class Emissions[S: Statistics = Any](Densities, Picklable):
    """The emission distributions of all the states, as one immutable object."""

    family: ClassVar[str]
    domains: Mapping[str, Domain]
    """The domain of each parameter."""
    prior_parameter_names: Collection[str] = ()
    """The parameters for which `update_parameters` and `compute_log_prior` apply a prior."""
    n_inputs: int = 0
    """The number of input columns before the features of an encoded step. See `inputs`."""
    lags: int = 0
    """The number of previous observations that a density depends on."""
    has_state_features: ClassVar[bool] = False
    """Whether feature i belongs to state i."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "family" in vars(cls):
            FAMILIES[cls.family] = cls

    @property
    def display_name(self) -> str:
        """The family name that `kk.fit` accepts, such as "gaussian-mixture"."""
        return self.family

    @property
    @abstractmethod
    def parameters(self) -> dict[str, Floats]:
        """The parameter arrays by constructor argument, each with the states on its first axis."""

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor arguments that are not parameters."""
        return {}

    @property
    def arguments(self) -> dict[str, Any]:
        """All the constructor arguments that reproduce these emissions."""
        return self.settings | self.parameters

    @property
    def parameter_scales(self) -> dict[str, Floats]:
        """The characteristic scale of each parameter that is in the data's units."""
        return {}

    @property
    def tie_indices(self) -> dict[str, NDArray[np.intp]]:
        """For each parameter with tied entries, indices that are equal where they are tied."""
        return {}

    @property
    def derived_parameters(self) -> dict[str, DerivedParameter]:
        """The intercepts of each regression, by names like those of `parameters`."""
        return {}

    @property
    def inputs(self) -> InputLayout:
        """The covariates and lags that the densities depend on."""
        return NO_INPUTS

    @property
    def compiled_update(self) -> CompiledUpdate[S] | None:
        return None

    @property
    def autoregression(self) -> Autoregression | None:
        """The closed forms of these emissions, if they are one Gaussian autoregression."""
        return None

    @property
    def n_states(self) -> int:
        """The number of states."""
        return len(next(iter(self.parameters.values())))

    @property
    def characters(self) -> frozenset[str]:
        """The symbols, if observations are single symbols and each symbol is one character."""
        return frozenset()

    @property
    def state_sort_keys(self) -> Floats:
        """The keys that order fitted states: each state's mean of the first feature."""
        return self.expected[:, 0]

    @property
    def expected(self) -> Floats:
        """The (states, features) expected values. NaN where a distribution has none."""
        raise InputError(
            f"a {self.display_name} model has no expected values.", argument="emissions"
        )

    def expected_under(self, weights: Floats) -> Floats:
        """Return the expected values under a distribution over the states.

        Parameters
        ----------
        weights : ndarray
            State probabilities, of shape (..., states).

        Returns
        -------
        ndarray
            Expected values, of shape (..., features).
        """
        expected = self.expected
        return np.where(weights @ np.isnan(expected) > 0, np.nan, weights @ np.nan_to_num(expected))

    def compute_predictive_means(self, weights: Floats, inputs: Floats) -> Floats:
        """Return `expected_under` for (steps, states) `weights`, given (steps, inputs) `inputs`."""
        return self.expected_under(weights)

    @property
    def is_continuous(self) -> bool:
        """Whether the distributions have no point masses, so that `cdf` ignores `strict`."""
        return False

    def cdf(self, encoded: Array, strict: bool = False) -> Floats:
        """Return the cumulative distribution function of each feature in each state.

        Parameters
        ----------
        encoded : ndarray
            The result of `encode`, of shape (steps, features).
        strict : bool
            Whether to return P(X < x) instead of P(X <= x).

        Returns
        -------
        ndarray
            Probabilities, of shape (steps, states, features). NaN for a missing value.
        """
        raise InputError(
            f"a {self.display_name} model has no distribution function.", argument="emissions"
        )

    @classmethod
    @abstractmethod
    def create_placeholder(cls, data: Sequences, n_states: int) -> Self:
        """Return arbitrary valid emissions with the shape of `data`, which is not yet encoded."""

    @abstractmethod
    def encode(self, values: Array) -> Array:
        """Validate observations and convert them to numbers.

        Parameters
        ----------
        values : ndarray
            Observations, of shape (steps, features).

        Returns
        -------
        ndarray
            Numbers of the same shape, as `cdf` takes them. A symbol becomes its index.
        """

    def get_plain_support(self, dtype: np.dtype) -> Support | None:
        """Return the support, if `encode` does nothing else for an array of `dtype`."""
        return None

    def bind_observations(
        self, values: Array | MixedTypeTable, skip_unseen: bool
    ) -> tuple[Self, Array]:
        """Return the emissions that score `values`, and the encoded values.

        Those emissions differ from `self` only if they assign codes to unknown words.
        """
        return self, self.encode(values[:, :] if isinstance(values, MixedTypeTable) else values)

    def bind_inputs(self, data: Sequences) -> Sequences:
        """Return the encoded `data` with each step's inputs, from its covariates and lags."""
        if not (self.n_inputs or data.covariates):
            return data
        return self.prepend_inputs(self.inputs.build_terms(data), data)

    def prepend_inputs(
        self, terms: Floats, data: Sequences, n_previous_observations: Integers | int = 0
    ) -> Sequences:
        """Return the encoded `data` with inputs from (steps, terms) covariate `terms` and the lags.

        The first `lags` steps of each sequence become missing, as the likelihood conditions on
        them. For a stream, `n_previous_observations` counts each feature's earlier values.
        """
        if not self.n_inputs:
            return data
        if not self.lags:
            return data.with_values(to_kernel_array(np.hstack([terms, data.values]), np.float64))
        is_missing = self.get_missing_mask(data.values)
        is_conditioned = find_conditioned_steps(data, self.lags)
        inputs = self.inputs.build_inputs(terms, data, is_missing, is_conditioned)
        values = np.where(is_conditioned[:, None], self.missing_observation, data.values)
        result = data.with_values(to_kernel_array(np.hstack([inputs, values]), np.float64))
        result.n_conditioned = int(np.count_nonzero(~is_missing[is_conditioned]))
        return result

    @property
    def missing_observation(self) -> Floats:
        """The (features,) encoding of an observation whose features are all missing."""
        return np.full(self.n_features, np.nan)

    def format_observation(self, encoded: Array) -> str:
        """Return one encoded observation as display text."""
        return ", ".join(f"{value:.10g}" for value in encoded)

    def compute_step_log_densities(self, encoded: Array) -> Floats:
        """Return (steps, states) log densities, computed in one block on this thread."""
        x = convert_to_block(encoded, encoded[-1])
        out = np.empty((len(x), self.n_states, LANE_COUNT))
        self.compute_log_densities(x, out)
        return convert_to_steps(out)[: len(encoded)]

    def get_missing_mask(self, encoded: Array) -> Mask:
        """Return a (steps, features) mask of the missing values. `encoded` may omit the inputs."""
        return np.asarray(np.isnan(encoded))

    def count_missing(self, encoded: Array) -> int:
        return int(np.count_nonzero(np.isnan(encoded))) if encoded.dtype.kind == "f" else 0

    def compute_clustering_features(self, encoded: Array, rng: np.random.Generator) -> Floats:
        """Return a row for each step, which initialization clusters.

        Similar observations have nearby rows. The rows may contain NaN.
        """
        return encoded.astype(np.float64)

    def accumulate_statistics(self, statistics: S | None, x: Floats, gamma: Floats) -> S:
        """Add the statistics of block `x` with posteriors `gamma` to `statistics`, and return them.

        `statistics` is None for the first block.
        """
        return self.add_statistics_calls(IMMEDIATE, x, gamma).add_to(statistics)

    def add_statistics_calls(self, builder: CallBuilder, x: Floats, gamma: Floats) -> S:
        """Return statistics whose arrays are totals of `builder`.

        Override this or `accumulate_statistics`.
        """
        return builder.add_python_reduction(self.accumulate_statistics, x, gamma)

    def accumulate_step_statistics(self, statistics: S | None, encoded: Array, gamma: Floats) -> S:
        """Return `accumulate_statistics` for `encoded` steps and (steps, states) `gamma`."""
        x = convert_to_block(encoded, encoded[-1])
        return self.accumulate_statistics(statistics, x, convert_to_block(gamma, 0.0))

    def accumulate_missing_lag_statistics(
        self, statistics: S, missing_lags: MissingLags, counts: Floats
    ) -> S:
        """Add the steps of `missing_lags` to `statistics`, given (rows, from, to) posteriors."""
        raise NotImplementedError

    @abstractmethod
    def update_parameters(
        self, statistics: S, constraints: EmissionConstraints, step_size: float = 1.0
    ) -> Self:
        """Return emissions that maximize or increase the expected log-likelihood: the M-step.

        A state with no weight keeps its parameters. `step_size` is the fraction of a Newton step
        to take, so it has no effect unless `statistics.may_overshoot`.
        """

    def initialize_parameters(
        self, x: Floats, gamma: Floats, constraints: EmissionConstraints, rng: np.random.Generator
    ) -> Self:
        """Return initial emissions from a block with initial posteriors, whatever `self` has."""
        return self.fit_block(x, smooth_posteriors(x, gamma, self.n_states), constraints)

    def fit_block(
        self, x: Floats, gamma: Floats, constraints: EmissionConstraints, n_updates: int = 1
    ) -> Self:
        """Return the emissions after `n_updates` M-steps on one block with constant posteriors."""
        fitted = self
        for _ in range(n_updates):
            fitted = fitted.update_parameters(
                fitted.accumulate_statistics(None, x, gamma), constraints
            )
        return fitted

    def apply_bounds(self, constraints: EmissionConstraints) -> Self:
        """Return these emissions within the bounds that the user set, such as `min_variance`."""
        return self

    def compute_log_prior(self, constraints: EmissionConstraints) -> float:
        """Return the log density of the parameters under the priors, up to a constant."""
        return 0.0

    def find_degenerate_states(self, constraints: EmissionConstraints, occupancy: Floats) -> Mask:
        """Return a mask of the states that fit so few values that their likelihood is spurious."""
        return np.zeros(self.n_states, dtype=bool)

    def find_separated_states(self, statistics: S, constraints: EmissionConstraints) -> Mask:
        """Return a mask of the states with perfect separation, whose slopes diverge."""
        return np.zeros(self.n_states, dtype=bool)

    def build_free_masks(self, constraints: EmissionConstraints) -> dict[str, Mask]:
        """Return a mask for each parameter of the entries that an update may change."""
        free_masks = {
            name: self.domains[name].get_interior_mask(values)
            for name, values in self.parameters.items()
        }
        for name, fixed_mask in constraints.fixed.items():
            free_masks[name] &= ~fixed_mask
        return free_masks

    def count_parameters(self, constraints: EmissionConstraints) -> int:
        """Return the number of free parameters."""
        return sum(
            self.domains[name].count_free_parameters(free_mask)
            for name, free_mask in self.build_free_masks(constraints).items()
        )

    @abstractmethod
    def sample(self, states: Integers, rng: np.random.Generator) -> Array:
        """Sample one observation from each of the given states.

        Parameters
        ----------
        states : ndarray
            State indices, of shape (steps,).
        rng : numpy.random.Generator
            The source of random numbers.

        Returns
        -------
        ndarray
            Observations, of shape (steps,) or (steps, features).
        """

    def sample_given_terms(
        self,
        states: Integers,
        terms: Floats,
        rng: np.random.Generator,
        history: Floats | None = None,
    ) -> Array:
        """Return `sample`, given (steps, terms) covariate `terms`.

        With lags, the steps are one sequence that follows the encoded (lags, features) `history`,
        oldest first. By default, that is the origin.
        """
        return self.sample(states, rng)

    def _resample_observations(
        self,
        encoded: Array,
        states: Integers,
        rng: np.random.Generator,
        history: Floats | None = None,
    ) -> Array:
        """Sample encoded (steps, features) values, with the terms and missing values of `encoded`.

        `history` is as for `sample_given_terms`.
        """
        values = encoded[:, self.n_inputs :]
        samples = self.sample_given_terms(states, self.inputs.select_terms(encoded), rng, history)
        samples = self.encode(samples.reshape(values.shape))
        return np.where(self.get_missing_mask(values), values, samples)

    def resample_data(
        self, data: Sequences, states: Integers, rng: np.random.Generator
    ) -> Sequences:
        """Return `data`, from `bind_inputs`, with new observations sampled from `states`."""
        if self.lags:
            values = self._resample_sequences(data, states, rng)
        else:
            values = self._resample_observations(data.values, states, rng)
        resampled = data.with_values(to_kernel_array(values, data.values.dtype))
        return self.prepend_inputs(self.inputs.select_terms(data.values), resampled)

    def _resample_sequences(
        self, data: Sequences, states: Integers, rng: np.random.Generator
    ) -> Floats:
        """Resample each sequence, starting from the values that it is conditional on."""
        inputs, encoded = self.inputs, data.values.copy()
        values = encoded[:, self.n_inputs :]
        # A lagged feature is sampled at every step, as the next steps need it.
        values[:, inputs.build_lag_mask(self.lags, self.n_features)[-1]] = 0
        for start, stop in pairwise(data.offsets.tolist()):
            first_scored = min(start + self.lags, stop)
            history = np.tile(self.missing_observation, (self.lags, 1))
            inputs.restore_history(encoded[min(first_scored, stop - 1)], history)
            values[start:first_scored] = history[: first_scored - start]
            if first_scored < stop:
                steps = slice(first_scored, stop)
                values[steps] = self._resample_observations(
                    encoded[steps], states[steps], rng, history
                )
        if (missing_lags := data.missing_lags) is not None:
            is_missing = np.isnan(missing_lags.observations)
            values[missing_lags.steps] = np.where(is_missing, np.nan, values[missing_lags.steps])
        return values

    @abstractmethod
    def _set_parameters(self, **parameters: Floats) -> None:
        """Store validated `parameters`, and compute the values derived from them."""

    def _shallow_copy(self) -> Self:
        """Return a shallow copy. `copy.copy` would run the constructor and its validation."""
        result = object.__new__(type(self))
        vars(result).update(vars(self))
        return result

    def with_parameters(self, **parameters: Floats) -> Self:
        """Return a copy with these `parameters`, which are not validated."""
        result = self._shallow_copy()
        result._set_parameters(**(self.parameters | parameters))
        return result

    def reorder_states(self, order: NDArray[np.intp]) -> Self:
        """Return emissions whose state i is order[i]. States may be repeated or omitted."""
        return self.with_parameters(
            **{name: array[order] for name, array in self.parameters.items()}
        )

    def name_parts(self, columns: Sequence[str] | None) -> Self:
        """Return emissions whose parameter names begin with the column that they describe."""
        return self

    def tie_within_groups(self, size: int) -> Self:
        """Return emissions whose tied parameters are tied within groups of `size` states."""
        return self

    def with_zero_origin(self, names: Collection[str]) -> Self:
        """Return the same distributions, with an origin of 0 for these `derived_parameters`."""
        return self

    def map_families(
        self, function: Callable[[Emissions, slice], Emissions], first_feature: int = 0
    ) -> Emissions:
        """Return these emissions with function(family, features) in place of each family.

        A regression is replaced as a whole, and `function` receives its family at the origin.
        """
        return function(self, slice(first_feature, first_feature + self.n_features))

    def _to_fields(self) -> Fields:
        return self.arguments

    @classmethod
    def _from_fields(cls, fields: Fields) -> Self:
        return cls(**fields)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.n_states} states, {', '.join(self.parameters)})"


class NumericEmissions[S: Statistics = Any](Emissions[S]):
    """Emissions of numbers with one `support`, which `ZeroInflated` takes as its base."""

    support: Support = REAL_SUPPORT

    @property
    def is_separable(self) -> bool:
        """Whether one feature can be missing or zero-inflated independently of the others."""
        return True

    @abstractmethod
    def validate_observations(self, values: Array, support: Support) -> Array:
        """Encode `values` for a `support` that may be wider than the family's."""

    def compute_conditional_means(self, inputs: Floats) -> Floats:
        """Return (steps, states, features) expected values, given (steps, inputs) `inputs`."""
        return np.broadcast_to(self.expected, (len(inputs), self.n_states, self.n_features))
