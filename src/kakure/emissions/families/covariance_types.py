"""The covariance structures of a Gaussian, and the M-step for each.

A `covariance` is variances in the shape of the means, or (states, features, features) matrices.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kakure.core import validation
from kakure.core.errors import InputError
from kakure.core.types import Array, Floats, Mask
from kakure.emissions import variance_floors
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.estimates import estimate_means
from kakure.emissions.numeric import Moments
from kakure.kernels.recursions.tables import MIN_EXPECTED_COUNT


class CovarianceType(NamedTuple):
    """The structure of the covariances: diagonal or full, and which entries are tied."""

    is_full: bool = False
    is_tied: bool = False  # Equal for all the states of a group.
    is_spherical: bool = False  # Equal for all features.
    group_size: int = 0  # The number of consecutive states in a group, or 0 for all states.

    @property
    def parameter_name(self) -> str:
        return "covariances" if self.is_full else "variances"

    def _get_group_size(self, array: Array) -> int:
        return (self.group_size or len(array)) if self.is_tied else 1

    def take_first_of_groups(self, array: Array) -> Array:
        """Return the entries of the first state of each group."""
        return array[:: self._get_group_size(array)]

    def repeat_first_of_groups(self, array: Array) -> Array:
        """Return for each state the entries of the first state of its group."""
        if not self.is_tied:
            return array
        return self.take_first_of_groups(array).repeat(self._get_group_size(array), axis=0)

    def sum_over_groups(self, array: Array) -> Array:
        """Return for each state the sum over its group."""
        size = self._get_group_size(array)
        return np.asarray(array.reshape(-1, size, *array.shape[1:]).sum(axis=1).repeat(size, 0))

    def take_distinct_entries(self, covariance: Array) -> Array:
        """Return one entry for each set that is tied across states or features."""
        covariance = self.take_first_of_groups(covariance)
        return covariance[:, :1] if self.is_spherical and covariance.ndim > 1 else covariance

    def build_tie_indices(self, covariance: Floats) -> NDArray[np.intp]:
        """Return an index for each entry, which is equal for tied entries."""
        indices = self.repeat_first_of_groups(np.arange(covariance.size).reshape(covariance.shape))
        if self.is_full:
            return np.asarray(np.minimum(indices, indices.mT))
        return np.broadcast_to(
            CovarianceType(is_spherical=self.is_spherical).take_distinct_entries(indices),
            indices.shape,
        )

    def expand_mask_to_ties(self, mask: Mask) -> Mask:
        """Return `mask`, extended to every entry that is tied to a masked one."""
        mask = self.sum_over_groups(mask | mask.mT if self.is_full else mask) > 0
        axes = (1,) * (self.is_spherical and mask.ndim > 1)
        return np.broadcast_to(mask.any(axis=axes, keepdims=True), mask.shape)

    def validate_covariance(self, values: ArrayLike, shape: tuple[int, ...]) -> Floats:
        """Validate the variances or covariances argument, for means of this `shape`."""
        if self.is_full and self.is_spherical:
            raise InputError("it requires variances=, not covariances=.", argument="spherical")
        validate = _validate_covariances if self.is_full else _validate_variances
        covariance = validate(values, shape)
        if self.group_size and len(covariance) % self.group_size:
            raise InputError(
                f"{len(covariance)} states do not make groups of {self.group_size}.",
                argument="tied",
            )
        name, rule = self.parameter_name, f"tied={self.group_size or True} makes them equal"
        is_equal = covariance == self.repeat_first_of_groups(covariance)
        validation.validate_entries(name, covariance, is_equal, rule)
        untied_type = CovarianceType(is_spherical=self.is_spherical)
        is_equal = covariance == untied_type.take_distinct_entries(covariance)
        validation.validate_entries(name, covariance, is_equal, "spherical=True makes them equal")
        return covariance


COVARIANCE_TYPES = frozendict(
    {
        "diagonal": CovarianceType(),
        "full": CovarianceType(is_full=True),
        "spherical": CovarianceType(is_spherical=True),
        "tied": CovarianceType(is_full=True, is_tied=True),
        "tied-diagonal": CovarianceType(is_tied=True),
    }
)


def _validate_variances(variances: ArrayLike, shape: tuple[int, ...]) -> Floats:
    array = validation.validate_array(
        "variances", variances, {1: "(states,)", 2: "(states, features)"}
    )
    if len(array) != shape[0] or array.size != math.prod(shape):
        raise InputError(
            f"its shape is {array.shape}, but that of means is {shape}.", argument="variances"
        )
    validation.validate_entries("variances", array, array > 0, "a variance must be above 0")
    return array.reshape(shape)


def _validate_covariances(covariances: ArrayLike, mean_shape: tuple[int, ...]) -> Floats:
    array = validation.validate_array(
        "covariances", covariances, {3: "(states, features, features)"}
    )
    shape = mean_shape[0], math.prod(mean_shape[1:]), math.prod(mean_shape[1:])
    if array.shape != shape:
        raise InputError(
            f"its shape is {array.shape}, but means requires {shape}.", argument="covariances"
        )
    transposed = array.mT
    deviations = np.sqrt(abs(np.diagonal(array, axis1=1, axis2=2)))
    is_symmetric = abs(array - transposed) <= 1e-6 * deviations[:, :, None] * deviations[:, None, :]
    validation.validate_entries("covariances", array, is_symmetric, "the matrix must be symmetric")
    return np.ascontiguousarray(0.5 * array + 0.5 * transposed)


def estimate_gaussian_means(
    current: Floats,
    covariance: Floats,
    statistics: Moments,
    constraints: EmissionConstraints,
    covariance_type: CovarianceType,
) -> Floats:
    """Return the M-step estimate of the means, given the current `covariance`."""
    means = estimate_means("means", statistics.means, statistics.weights, current, constraints)
    if not (covariance_type.is_full and "means" in constraints.fixed and current.ndim > 1):
        return means
    # Each free mean compensates for the errors of the fixed means that it is correlated with.
    priors_only = EmissionConstraints(constraints.data, {}, constraints.priors)
    unconstrained_means = estimate_means(
        "means", statistics.means, statistics.weights, current, priors_only
    )
    for k, fixed_mask in enumerate(constraints.fixed["means"]):
        coefficients = np.linalg.solve(
            covariance[k][np.ix_(fixed_mask, fixed_mask)],
            (current[k] - unconstrained_means[k])[fixed_mask],
        )
        means[k, ~fixed_mask] += covariance[k][np.ix_(~fixed_mask, fixed_mask)] @ coefficients
    return means


def estimate_covariance(
    current: Floats,
    means: Floats,
    statistics: Moments,
    constraints: EmissionConstraints,
    covariance_type: CovarianceType,
) -> Floats:
    """Return the M-step estimate of the variances or covariances, given the updated `means`."""
    means, counts = means.reshape(statistics.means.shape), statistics.weights
    n = statistics.means.shape[1]
    if covariance_type.is_full:
        lower, counts = statistics.scatter[:, :, :n], counts[:, :1, None]
        scatter = np.where(np.tri(n, dtype=bool), lower, lower.mT)
    else:
        scatter = statistics.scatter[:, :, 0]
    if "means" in constraints.fixed or "means" in constraints.priors:
        scatter = scatter + counts * _compute_squares(statistics.means - means, covariance_type)
    if "means" in constraints.priors:
        scatter = scatter + _compute_squares(
            _compute_prior_residuals(means, constraints), covariance_type
        )
    if covariance_type.is_tied:
        scatter = covariance_type.sum_over_groups(scatter)
        counts = covariance_type.sum_over_groups(counts)
    if covariance_type.parameter_name in constraints.priors:
        prior_scatter, prior_weight = (
            covariance_type.repeat_first_of_groups(a).reshape(scatter.shape)
            for a in constraints.priors[covariance_type.parameter_name]
        )
        scatter, counts = scatter + prior_scatter, counts + prior_weight
    if covariance_type.is_spherical:
        scatter, counts = scatter.mean(axis=1, keepdims=True), counts.mean(axis=1, keepdims=True)
    previous = current if covariance_type.is_full else current.reshape(means.shape)
    covariance = np.divide(scatter, counts, out=previous.copy(), where=counts > MIN_EXPECTED_COUNT)
    floored = variance_floors.clip_variances(
        variance_floors.apply_variance_floor(
            covariance, constraints.resolution, covariance_type.is_spherical
        ),
        constraints.min_variance,
    )
    if floored is not covariance:
        covariance = np.where(counts > MIN_EXPECTED_COUNT, floored, previous)
    if covariance_type.parameter_name not in constraints.fixed:
        return covariance.reshape(current.shape)
    fixed_mask = covariance_type.expand_mask_to_ties(
        constraints.fixed[covariance_type.parameter_name]
    )
    if covariance_type.is_full:
        return np.array(
            list(map(_update_partly_fixed_covariance, current, covariance, fixed_mask, strict=True))
        )
    return np.where(fixed_mask, current, covariance.reshape(current.shape))


def _compute_squares(residuals: Floats, covariance_type: CovarianceType) -> Floats:
    if covariance_type.is_full:
        return residuals[:, :, None] * residuals[:, None, :]
    return residuals * residuals


def _compute_prior_residuals(means: Floats, constraints: EmissionConstraints) -> Floats:
    """Return (means - prior means) * sqrt(prior weight)."""
    prior_total, prior_weight = (
        array.reshape(means.shape) for array in constraints.priors["means"]
    )
    return np.asarray(
        (prior_weight * means - prior_total) / np.sqrt(np.maximum(prior_weight, 1e-300))
    )


def _update_partly_fixed_covariance(current: Floats, empirical: Floats, fixed_mask: Mask) -> Floats:
    """Return a covariance with a higher likelihood and the fixed entries of `current`.

    This is one step of Fisher scoring toward the `empirical` covariance, with step halving.
    """
    if fixed_mask.all() or not fixed_mask.any():
        return current if fixed_mask.all() else empirical
    scales = np.sqrt(np.outer(current.diagonal(), current.diagonal()))
    standardized, empirical = current / scales, empirical / scales

    def compute_loss(covariance: Floats) -> float:
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        projected_variances = np.einsum("ik,ij,jk->k", eigenvectors, empirical, eigenvectors)
        return (
            float((np.log(eigenvalues) + projected_variances / eigenvalues).sum())
            if eigenvalues[0] > 1e-12
            else math.inf
        )

    i, j = np.tril(~fixed_mask).nonzero()
    inverse, step = np.linalg.inv(standardized), np.zeros(current.shape)
    information = inverse[np.ix_(i, i)] * inverse[np.ix_(j, j)]
    information += inverse[np.ix_(i, j)] * inverse[np.ix_(j, i)]
    step[i, j] = np.linalg.solve(
        information, (inverse @ (empirical - standardized) @ inverse)[i, j]
    )
    steps = (0.5**halvings * (step + step.T) for halvings in range(30))
    return current + scales * next(
        (step for step in steps if compute_loss(standardized + step) < compute_loss(standardized)),
        0.0,
    )


def compute_gaussian_log_prior(
    means: Floats,
    covariances: Floats,
    constraints: EmissionConstraints,
    covariance_type: CovarianceType,
) -> float:
    """Return the log of a normal-inverse-Wishart or -gamma prior, up to a constant."""
    result, precisions = 0.0, np.linalg.inv(covariances)
    if "means" in constraints.priors:
        residuals = _compute_prior_residuals(means, constraints)
        result += np.einsum("kd,kde,ke->", residuals, precisions, residuals)
    if covariance_type.parameter_name in constraints.priors:
        prior_total, prior_weight = constraints.priors[covariance_type.parameter_name]
        if covariance_type.is_full:
            terms = prior_weight[:, 0, 0] * np.linalg.slogdet(covariances)[1]
            terms += np.einsum("kde,kde->k", prior_total, precisions)
        else:
            variances = np.diagonal(covariances, axis1=1, axis2=2).reshape(prior_total.shape)
            terms = prior_weight * np.log(variances) + prior_total / variances
        result += covariance_type.take_first_of_groups(terms).sum()
    return -0.5 * float(result)
