"""Gaussian emissions, with diagonal or full covariances."""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from scipy.special import ndtr

from kakure.core import validation
from kakure.core.errors import InputError
from kakure.core.types import Array, Floats, Integers, Mask
from kakure.core.validation import MAX_MAGNITUDE, freeze_array
from kakure.data.sequences import Sequences
from kakure.emissions import variance_floors
from kakure.emissions.base import CompiledUpdate, UpdateArguments
from kakure.emissions.blocks import smooth_posteriors
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.families import covariance_types
from kakure.emissions.families.covariance_types import COVARIANCE_TYPES, CovarianceType
from kakure.emissions.families.joint_gaussian import add_joint_density_calls, add_joint_moment_calls
from kakure.emissions.numeric import Moments, Support, is_kernel_dtype, require_observed
from kakure.emissions.parametric import Parametric, pad_count
from kakure.kernels.emissions import densities
from kakure.kernels.recursions import tables
from kakure.kernels.runtime.program import IMMEDIATE, CallBuilder
from kakure.parameters.domains import COVARIANCE, POSITIVE, REAL


class Gaussian(Parametric[Moments], CompiledUpdate[Moments]):
    """Gaussian emissions. Give exactly one of `variances` and `covariances`.

    Parameters
    ----------
    means : array_like of shape (states,) or (states, features)
        The means.
    variances : array_like, optional
        The variances of independent features, with the shape of `means`.
    covariances : array_like of shape (states, features, features), optional
        The positive definite covariance matrices.
    tied : bool or int
        If True, all states have the same variances or covariances. An integer ties each group of
        that many consecutive states, such as one state's mixture components. The arrays repeat
        the tied values, and fitting keeps them equal.
    spherical : bool
        If True, all features of a state have the same variance, which `variances` repeats.
    """

    family = "gaussian"
    domains = frozendict({"means": REAL, "variances": POSITIVE, "covariances": COVARIANCE})
    prior_parameter_names = ("means", "variances", "covariances")
    uses_resolutions = True

    def __init__(
        self,
        means: ArrayLike,
        variances: ArrayLike | None = None,
        covariances: ArrayLike | None = None,
        *,
        tied: bool | int = False,
        spherical: bool = False,
    ) -> None:
        mean_array = validation.validate_array(
            "means", means, {1: "(states,)", 2: "(states, features)"}
        )
        validation.validate_entries(
            "means",
            mean_array,
            abs(mean_array) <= MAX_MAGNITUDE,
            f"the limit is ±{MAX_MAGNITUDE:g}",
        )
        covariance_argument = covariances if variances is None else variances
        if covariance_argument is None or (variances is not None and covariances is not None):
            raise InputError("give either variances= or covariances=.", argument="variances")
        self._is_full = variances is None
        group_size = (
            0 if isinstance(tied, bool | np.bool_) else validation.validate_integer("tied", tied, 1)
        )
        self._covariance_type = CovarianceType(
            self._is_full, bool(tied), validation.validate_bool("spherical", spherical), group_size
        )
        covariance = self._covariance_type.validate_covariance(
            covariance_argument, mean_array.shape
        )
        self._set_parameters(means=mean_array, **{self._covariance_type.parameter_name: covariance})

    def _set_parameters(self, **parameters: Floats) -> None:
        self._means = freeze_array(parameters["means"])
        self._covariance = freeze_array(parameters[self._covariance_type.parameter_name])
        means = np.ascontiguousarray(self._means.reshape(len(self._means), -1))
        covariance = np.ascontiguousarray(self._covariance.reshape(*means.shape, -1))
        self._add_tables(IMMEDIATE, means, covariance)
        if self._is_full and not self._log_normalizers[:, -1].max() < np.inf:
            min_eigenvalues = np.linalg.eigvalsh(self._covariance)[:, 0]
            state = min_eigenvalues.argmin()
            raise InputError(
                f"matrix {state} is not positive definite: "
                f"its smallest eigenvalue is {min_eigenvalues[state]:.3g}.",
                argument="covariances",
            )

    def _add_tables(self, builder: CallBuilder, means: Floats, covariance: Floats) -> None:
        """Derive the tables from `means` and a `covariance` of one column or a full matrix."""
        n_states, n_features = means.shape
        shape = (*means.shape, pad_count(n_features)) if self._is_full else means.shape
        self._mean_table, self._precision_factors = means, builder.allocate_table(*shape)
        self._log_normalizers = builder.allocate_table(n_states, n_features + 1)
        out = self._precision_factors, self._log_normalizers
        if self._is_full:
            scratch = builder.allocate_scratch(n_features, n_features)
            builder.add_call(densities.compute_full_gaussian_tables, covariance, scratch, *out)
        else:
            builder.add_call(densities.compute_diagonal_gaussian_tables, covariance, *out)

    @property
    def compiled_update(self) -> Self | None:
        is_constrained = self._covariance_type.is_tied or self._covariance_type.is_spherical
        return None if is_constrained else self

    def bind_parameters(self, builder: CallBuilder, arguments: UpdateArguments) -> Self:
        result, (means, covariance) = self._shallow_copy(), arguments.parameters.values()
        result._add_tables(builder, means, covariance)
        factors = result._precision_factors
        builder.add_call(tables.check_variance_floors, covariance, factors, arguments.resolutions)
        return result

    def add_update_calls(
        self, builder: CallBuilder, statistics: Moments, out: UpdateArguments
    ) -> None:
        (means, covariance), weights = out.parameters.values(), statistics.weights
        divisors = np.ones(self.n_features)
        builder.add_call(tables.update_means, weights, statistics.means, divisors, math.inf, means)
        builder.add_call(
            tables.update_covariances, weights, statistics.scatter, covariance, out.is_irregular
        )
        self.bind_parameters(builder, out)  # For its check of the variance floors.

    def get_table_shape(self, name: str) -> tuple[int, ...]:
        n_columns = (self.n_features if self._is_full else 1,) * (name != "means")
        return self.n_states, self.n_features, *n_columns

    def compute_scales(self, parameters: dict[str, Floats]) -> dict[str, Floats]:
        covariance = parameters[self._covariance_type.parameter_name]
        variances = np.diagonal(covariance, axis1=1, axis2=2) if self._is_full else covariance
        deviations = np.sqrt(variances).reshape(self._means.shape)
        return {"means": deviations, "covariances": deviations.reshape(len(deviations), -1, 1)}

    @property
    def means(self) -> Floats:
        return self._means

    @property
    def variances(self) -> Floats:
        """The variance of each feature, with the shape of `means`."""
        if not self._is_full:
            return self._covariance
        return freeze_array(
            np.diagonal(self._covariance, axis1=1, axis2=2).reshape(self.means.shape)
        )

    @property
    def covariances(self) -> Floats:
        """The (states, features, features) covariances, which are diagonal without correlation."""
        if self._is_full:
            return self._covariance
        return freeze_array(
            self._covariance.reshape(self.n_states, -1, 1) * np.eye(self.n_features)
        )

    @property
    def scaled_precision_factors(self) -> Floats:
        """The (states, features, features) Cholesky factors W of the precisions, over sqrt(2).

        The log density is log_normalizer - |(x - mean) @ W|^2.
        """
        n_features = self.n_features
        return (
            self._precision_factors[:, :, :n_features]
            if self._is_full
            else self._precision_factors[:, None] * np.eye(n_features)
        )

    @property
    def log_normalizers(self) -> Floats:
        """Each state's log density at its mean."""
        return self._log_normalizers[:, -1]

    @property
    def parameters(self) -> dict[str, Floats]:
        return {"means": self._means, self._covariance_type.parameter_name: self._covariance}

    @property
    def settings(self) -> dict[str, Any]:
        settings = {
            "tied": self._covariance_type.group_size or self._covariance_type.is_tied,
            "spherical": self._covariance_type.is_spherical,
        }
        return {name: value for name, value in settings.items() if value}

    def tie_within_groups(self, size: int) -> Self:
        arguments: dict[str, Any] = self.arguments | {"tied": size}
        return type(self)(**arguments) if self._covariance_type.is_tied else self

    @property
    def parameter_scales(self) -> dict[str, Floats]:
        return self.compute_scales(self.parameters)

    @property
    def tie_indices(self) -> dict[str, NDArray[np.intp]]:
        return {
            self._covariance_type.parameter_name: self._covariance_type.build_tie_indices(
                self._covariance
            )
        }

    @property
    def n_states(self) -> int:
        return len(self._means)

    @property
    def n_features(self) -> int:
        return int(self._mean_table.shape[1])

    @property
    def step_cost_ns(self) -> float:
        return 0.05 * self._means.size + 0.015 * self._covariance.size

    @property
    def expected(self) -> Floats:
        return self._mean_table

    def cdf(self, encoded: Array, strict: bool = False) -> Floats:
        deviations = np.sqrt(self.variances).reshape(self._mean_table.shape)
        return np.asarray(ndtr((encoded[:, None] - self._mean_table) / deviations))

    @classmethod
    def create_placeholder(
        cls, data: Sequences, n_states: int, covariance: str = "diagonal"
    ) -> Self:
        require_observed(data)
        is_full, tied, spherical, _ = COVARIANCE_TYPES[
            validation.validate_choice("covariance", covariance, COVARIANCE_TYPES)
        ]
        means = np.zeros((n_states, *data.values.shape[1:]))
        n_features = means[0].size
        if is_full and (n_features > 1 or not tied):
            return cls(means, covariances=np.tile(np.eye(n_features), (n_states, 1, 1)), tied=tied)
        return cls(means, np.ones(means.shape), tied=tied, spherical=spherical)

    def get_plain_support(self, dtype: np.dtype) -> Support | None:
        return self.support if is_kernel_dtype(dtype) else None

    def add_density_calls(self, builder: CallBuilder, x: Floats, out: Floats) -> None:
        arrays = self._mean_table, self._precision_factors, self._log_normalizers
        if self._is_full:
            add_joint_density_calls(builder, x, *arrays, out)
        else:
            builder.add_call(densities.compute_diagonal_gaussian_densities, x, *arrays, out)

    def add_statistics_calls(self, builder: CallBuilder, x: Floats, gamma: Floats) -> Moments:
        if self._is_full:
            arrays = self._mean_table, self._precision_factors
            return add_joint_moment_calls(builder, x, gamma, *arrays)
        return Moments.add_calls(builder, x, gamma, self.n_states, includes_scatter=True)

    def initialize_parameters(
        self, x: Floats, gamma: Floats, constraints: EmissionConstraints, rng: np.random.Generator
    ) -> Self:
        gamma, initial = smooth_posteriors(x, gamma, self.n_states), self
        if self._is_full and np.isnan(x).any():
            # Missing values are imputed from the parameters, which must first match the data scale.
            marginal_moments = Moments.from_block(x, gamma, self.n_states, includes_scatter=True)
            variances = variance_floors.apply_variance_floor(
                marginal_moments.variances, constraints.resolution
            )
            covariance = variances[:, None] * np.eye(self.n_features)
            initial = self.with_parameters(
                means=constraints.restore_fixed_entries(
                    "means", marginal_moments.means, self._means
                ),
                covariances=self._covariance if "covariances" in constraints.fixed else covariance,
            )
        return initial.fit_block(x, gamma, constraints)

    def update_parameters(
        self, statistics: Moments, constraints: EmissionConstraints, step_size: float = 1.0
    ) -> Self:
        means = covariance_types.estimate_gaussian_means(
            self._means, self._covariance, statistics, constraints, self._covariance_type
        )
        covariance = covariance_types.estimate_covariance(
            self._covariance, means, statistics, constraints, self._covariance_type
        )
        return self.with_parameters(
            means=means, **{self._covariance_type.parameter_name: covariance}
        )

    def apply_bounds(self, constraints: EmissionConstraints) -> Self:
        if not constraints.min_variance:
            return self
        covariance = (
            self._covariance if self._is_full else self._covariance.reshape(self._mean_table.shape)
        )
        covariance = variance_floors.clip_variances(covariance, constraints.min_variance)
        name = self._covariance_type.parameter_name
        return self.with_parameters(
            **{name: constraints.restore_fixed_entries(name, covariance, self._covariance)}
        )

    def compute_log_prior(self, constraints: EmissionConstraints) -> float:
        return covariance_types.compute_gaussian_log_prior(
            self._mean_table, self.covariances, constraints, self._covariance_type
        )

    def find_degenerate_states(self, constraints: EmissionConstraints, occupancy: Floats) -> Mask:
        covariance = (
            self._covariance if self._is_full else self._covariance.reshape(self._mean_table.shape)
        )
        is_degenerate = variance_floors.find_states_at_variance_floor(
            covariance, constraints.resolution, self._covariance_type.is_spherical
        )
        if not (
            self._covariance_type.is_tied
            or self._covariance_type.parameter_name in constraints.priors
        ):
            is_degenerate |= variance_floors.find_low_occupancy_states(
                occupancy, self.n_features if self._is_full else 1
            )
        if self._covariance_type.parameter_name in constraints.fixed:
            free_mask = self.build_free_masks(constraints)[self._covariance_type.parameter_name]
            is_degenerate &= free_mask.reshape(len(is_degenerate), -1).any(axis=1)
        return is_degenerate

    def build_free_masks(self, constraints: EmissionConstraints) -> dict[str, Mask]:
        free_masks, name = (
            super().build_free_masks(constraints),
            self._covariance_type.parameter_name,
        )
        return (
            free_masks | {name: ~self._covariance_type.expand_mask_to_ties(~free_masks[name])}
            if constraints.fixed
            else free_masks
        )

    def count_parameters(self, constraints: EmissionConstraints) -> int:
        free_masks, name = self.build_free_masks(constraints), self._covariance_type.parameter_name
        distinct_mask = self._covariance_type.take_distinct_entries(free_masks[name])
        n_free_means = REAL.count_free_parameters(free_masks["means"])
        return n_free_means + self.domains[name].count_free_parameters(distinct_mask)

    def sample(self, states: Integers, rng: np.random.Generator) -> Floats:
        noise = rng.standard_normal((len(states), self.n_features))
        if self._is_full:
            for state, factor in enumerate(np.linalg.cholesky(self._covariance)):
                noise[states == state] @= factor.T
        else:
            noise *= np.sqrt(self._covariance.reshape(self._mean_table.shape))[states]
        noise += self._mean_table[states]
        return noise.reshape(len(states), *self.means.shape[1:])
