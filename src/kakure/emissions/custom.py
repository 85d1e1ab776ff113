"""The base class of families that are written in plain NumPy, by users or in `families/`."""

import inspect
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from kakure.core import validation
from kakure.core.errors import InputError, format_value, format_values
from kakure.core.types import Array, Floats, Integers, Mask
from kakure.emissions.base import FAMILIES
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.numeric import Support, raise_if_invalid
from kakure.emissions.parametric import Parametric
from kakure.emissions.variance_floors import DataResolution, find_low_occupancy_states
from kakure.kernels.recursions.tables import MIN_EXPECTED_COUNT
from kakure.kernels.simd.blocks import convert_to_steps
from kakure.kernels.simd.vector import LANE_COUNT
from kakure.parameters.domains import POSITIVE, Domain
from kakure.parameters.statistics import Statistics, WeightedSample

# Replaces zero weights, which np.average and np.quantile reject. The estimate is discarded.
_NEGLIGIBLE_WEIGHT = 1e-200
# The decrease in log density, from a repeated value to both adjacent values, that marks a collapse.
# A heavy-tailed density reaches about 70 before rounding errors stop its scale from decreasing.
_COLLAPSE_LOG_RATIO = 50.0


@dataclass
class FamilyStatistics(Statistics):
    """Each state's weight, and either the sums of `Family.statistics` or the data."""

    occupancy: Floats
    sums: tuple[Floats, ...]
    batches: list[WeightedSample]

    @property
    def is_sufficient(self) -> bool:
        return False  # A user's sums may depend on the current parameters.


class Family(Parametric[FamilyStatistics]):
    """The base class of families in plain NumPy, including user-defined ones.

    A subclass lists its parameters in `domains`, and implements `log_density` and `estimate`. As
    attributes, the parameters always have shape (states, features). docs/families.md has an
    example.

    Parameters
    ----------
    *values : array_like
        The parameters in the order of `domains`, each of shape (states,) or (states, features).
    **named : array_like
        The parameters by name.
    """

    marginalizes: ClassVar[bool] = False
    """Whether the methods handle partly missing rows. They never receive a row of only NaN."""
    __signature__: ClassVar[inspect.Signature]

    def __init_subclass__(cls) -> None:
        domains = getattr(cls, "domains", {})
        if not domains or not all(isinstance(domain, Domain) for domain in domains.values()):
            raise TypeError(f'{cls.__name__}: it needs domains, such as {{"scales": POSITIVE}}.')
        cls.family = vars(cls).get("family", cls.__name__.lower())
        if not issubclass(FAMILIES.get(cls.family, Family), Family):
            raise TypeError(
                f"{cls.__name__}: {format_value(cls.family)} is built in. Set another `family`."
            )
        for i, name in enumerate(domains):
            if hasattr(Family, name):
                raise TypeError(
                    f"{cls.__name__}: a parameter cannot be called {format_value(name)}."
                )
            setattr(cls, name, property(lambda self, i=i: self._parameter_tables[i]))  # type: ignore[misc]
        parameter_kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        cls.__signature__ = inspect.Signature(
            [inspect.Parameter(name, parameter_kind) for name in domains]
        )
        super().__init_subclass__()

    def __init__(self, *values: ArrayLike, **named: ArrayLike) -> None:
        self._validate_and_set_parameters(**self.__signature__.bind(*values, **named).arguments)

    @abstractmethod
    def log_density(self, x: Floats) -> Floats:
        """Return the log density of each observation in each state.

        Parameters
        ----------
        x : ndarray
            Observations, of shape (steps, features).

        Returns
        -------
        ndarray
            Log densities, of shape (steps, states). -inf marks an impossible observation.
        """

    @abstractmethod
    def estimate(self, *statistics: Any) -> Mapping[str, ArrayLike]:
        """Return parameters whose weighted likelihood is at least that of the current ones.

        Parameters
        ----------
        *statistics : ndarray
            `x` of shape (steps, features) and `weights` of shape (steps, states), or the summed
            results of `statistics` if the subclass implements it.

        Returns
        -------
        mapping
            The estimates by parameter name, each of shape (states, features).
        """

    def statistics(self, x: Floats, weights: Floats) -> Sequence[ArrayLike] | None:
        """Return additive statistics of part of the data. Implementing this is optional.

        Parameters
        ----------
        x : ndarray
            Observations, of shape (steps, features).
        weights : ndarray
            Posterior probabilities, of shape (steps, states).

        Returns
        -------
        sequence of array_like, or None
            Arrays that are summed over the parts and passed to `estimate`. With None, all the
            observations and weights are kept in memory instead.
        """
        return None

    def sample(self, states: Integers, rng: np.random.Generator) -> Array:
        raise InputError(f"{type(self).__name__} has no `sample` method.", argument="emissions")

    @property
    def state_sort_keys(self) -> Floats:
        return self._parameter_tables[0][:, 0]

    @property
    def step_cost_ns(self) -> float:
        return 10.0 * self._parameter_tables[0].size

    @property
    def is_continuous(self) -> bool:
        return False  # A user-defined `cdf` may be discontinuous, whatever the support.

    @property
    def is_separable(self) -> bool:
        return self.marginalizes or self.n_features == 1

    def validate_observations(self, values: Array, support: Support) -> Array:
        numbers = super().validate_observations(values, support)
        if not self.is_separable:
            is_missing = np.isnan(numbers)
            reason = f"it is missing, and {type(self).__name__} does not set `marginalizes`."
            raise_if_invalid(numbers, is_missing & ~is_missing.all(axis=1, keepdims=True), reason)
        return numbers

    def compute_log_densities(self, x: Floats, out: Floats) -> None:
        steps = convert_to_steps(x)
        is_observed = ~np.isnan(steps).all(axis=1)
        log_densities = np.zeros((len(steps), self.n_states))
        if is_observed.any():
            log_densities[is_observed] = self._call_log_density(steps[is_observed])
        out[:] = log_densities.reshape(len(x), LANE_COUNT, -1).swapaxes(1, 2)

    def _call_log_density(self, steps: Floats) -> Floats:
        log_densities = np.asarray(self.log_density(steps))
        method_name = f"{type(self).__name__}.log_density"
        if log_densities.shape != (shape := (len(steps), self.n_states)):
            raise InputError(
                f"it gave shape {log_densities.shape}, not (steps, states) = {shape}.",
                argument=method_name,
            )
        if not (is_valid := log_densities < np.inf).all():
            step, state = np.argwhere(~is_valid)[0]
            raise InputError(
                f"it gave {log_densities[step, state]} for x = {format_values(steps[step])} "
                f"in state {state}.",
                argument=method_name,
            )
        return log_densities

    def accumulate_statistics(
        self, statistics: FamilyStatistics | None, x: Floats, gamma: Floats
    ) -> FamilyStatistics:
        steps, weights = convert_to_steps(x), convert_to_steps(gamma)[:, : self.n_states]
        is_used = ~np.isnan(steps).all(axis=1) & weights.any(axis=1)
        steps, weights = steps[is_used], weights[is_used]
        block_statistics = FamilyStatistics(weights.sum(axis=0), (), [])
        if (sums := self.statistics(steps, weights)) is None:
            block_statistics.batches.append(WeightedSample(steps, weights))
        else:
            block_statistics.sums = tuple(np.array(values, float) for values in sums)
        return block_statistics.add_to(statistics)

    def update_parameters(
        self, statistics: FamilyStatistics, constraints: EmissionConstraints, step_size: float = 1.0
    ) -> Self:
        occupancy, arguments = statistics.occupancy, statistics.sums
        if not (occupancy > MIN_EXPECTED_COUNT).any():
            return self
        if statistics.batches:
            sample = WeightedSample.concatenate(statistics.batches)
            sample.weights[:, occupancy == 0] = _NEGLIGIBLE_WEIGHT
            arguments = sample.values, sample.weights
        with np.errstate(all="ignore"):  # A state may have no weight.
            estimates = self.estimate(*arguments)
            tables = dict(zip(self.domains, self._parameter_tables, strict=True))
            is_valid = occupancy > MIN_EXPECTED_COUNT
            for name, values in estimates.items():
                validation.validate_choice(f"{type(self).__name__}.estimate", name, self.domains)
                tables[name] = self._validate_estimate_shape(name, values)
                coordinates = self.domains[name].to_unconstrained(tables[name])
                is_valid &= np.isfinite(coordinates).all(axis=1)
        return self._with_constrained_estimates(
            tables.values(), is_valid[:, None].astype(float), constraints
        )

    def _validate_estimate_shape(self, name: str, values: ArrayLike) -> Floats:
        array, shape = np.array(values, dtype=np.float64), self._parameter_tables[0].shape
        if array.shape not in (shape, shape[:1] if shape[1] == 1 else shape):
            method_name = f"{type(self).__name__}.estimate"
            raise InputError(f"{name} has shape {array.shape}, not {shape}.", argument=method_name)
        return array.reshape(shape)

    def find_degenerate_states(self, constraints: EmissionConstraints, occupancy: Floats) -> Mask:
        if self.support.is_integer:  # Probabilities are bounded, unlike densities.
            return np.zeros(self.n_states, bool)
        # The scale is assumed to be among the positive parameters, if there are any.
        names = [n for n, domain in self.domains.items() if domain is POSITIVE] or self.domains
        is_free = np.zeros(self.n_states, bool)
        for name in names:
            is_fixed = np.broadcast_to(
                constraints.fixed.get(name, False), self._parameters[name].shape
            )
            is_free |= ~is_fixed.reshape(self.n_states, -1).all(axis=1)
        is_narrow = self._find_point_mass_states(constraints.resolution) & (occupancy > 0.5)
        return is_free & (is_narrow | find_low_occupancy_states(occupancy))

    def _find_point_mass_states(self, resolution: DataResolution) -> Mask:
        """Return the states whose density is negligible on both sides of a repeated value.

        Unlike a limit on the density itself, this ratio does not depend on the other features.
        """
        rows = resolution.tied_rows
        # Inside `ZeroInflated`, the data include zeros that may be outside the support.
        is_valid = ~((rows < self.support.low) | (rows > self.support.high)).any(axis=2)
        if not is_valid[0].any():
            return np.zeros(self.n_states, bool)
        log_densities = np.full((*is_valid.shape, self.n_states), -np.inf)
        with np.errstate(all="ignore"):
            log_densities[is_valid] = self.log_density(rows[is_valid])
            is_peak = log_densities[0] - log_densities[1:].max(axis=0) > _COLLAPSE_LOG_RATIO
        # A discrete family need not declare its support.
        is_integer = ~(rows > np.floor(rows)).any(axis=(0, 2))
        may_be_probability = is_integer[:, None] & (log_densities[0] <= 0)
        return np.asarray((is_peak & ~may_be_probability).any(axis=0))

    def initialize_parameters(
        self, x: Floats, gamma: Floats, constraints: EmissionConstraints, rng: np.random.Generator
    ) -> Self:
        return self._fit_smoothed_block(x, gamma, constraints, 3)
