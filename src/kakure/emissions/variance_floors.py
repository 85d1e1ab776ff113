"""Lower bounds on variances, without which the likelihood is unbounded.

A `covariance` is (states, features) variances or (states, features, features) matrices. Floors
are relative to the spacing of the data's distinct values: see docs/formulas.md.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from kakure.core.types import Array, Floats, Mask
from kakure.kernels.recursions import tables

type DataTransform = Callable[[Floats], Floats]

# The approximate minimum fraction of a feature's variance that other features do not explain.
_MIN_RESIDUAL_FRACTION = 1e-9
MAX_CONCENTRATION = 1e10  # Above this, mean logarithms cannot resolve the shape parameter.
_MAX_TIED_VALUES = 256  # For each feature.


class DataResolution:
    """The spacing of each feature's distinct values, after an optional `transform` such as log."""

    def __init__(self, values: Array, transform: DataTransform | None = None) -> None:
        self._values, self._transform = values, transform

    def _apply_transform(self, values: Array) -> Floats:
        if self._transform is None:
            return values.astype(np.float64)
        with np.errstate(divide="ignore"):  # The log of an inflated zero is -inf.
            transformed = self._transform(values.astype(np.float64))
        return np.where(np.isinf(transformed), np.nan, transformed)

    @cached_property
    def min_spacings(self) -> Floats:
        """Each feature's minimum spacing, ignoring differences that are rounding errors."""
        return np.array(
            [_compute_min_spacing(self._apply_transform(column)) for column in self._values.T]
        )

    @cached_property
    def spacing_upper_bounds(self) -> Floats:
        """Upper bounds on `min_spacings`, computed from a sample and therefore much faster."""
        sample = np.sort(
            self._apply_transform(self._values[:: 1 + len(self._values) // 256]), axis=0
        )
        max_spacings: Floats = np.fmax.reduce(sample[1:] - sample[:-1], axis=0, initial=0)
        return max_spacings if max_spacings.all() else np.maximum(max_spacings, self.min_spacings)

    @cached_property
    def tied_rows(self) -> Floats:
        """A row for each of the most repeated values, as (3, rows, features), with no transform.

        Index 0 has the observed rows. At 1 and 2, the repeated value is replaced by its feature's
        next lower and next higher value. If either does not exist, the other is used twice.
        """
        features = range(self._values.shape[1])
        return np.concatenate([_build_tied_rows(self._values, j) for j in features], axis=1)


def _build_tied_rows(values: Array, feature: int) -> Floats:
    column = values[:, feature].astype(np.float64)
    distinct, indices, counts = np.unique(column, return_index=True, return_counts=True)
    counts = counts[: np.count_nonzero(~np.isnan(distinct))]  # NaN sorts last.
    tied = np.argsort(-counts, kind="stable")[: min(_MAX_TIED_VALUES, (counts > 1).sum())]
    # Skip the adjacent values that differ only by a rounding error.
    margins = 1e-12 * abs(distinct[tied])
    lower = np.searchsorted(distinct, distinct[tied] - margins, "left") - 1
    upper = np.searchsorted(distinct, distinct[tied] + margins, "right")
    lower = np.where(lower >= 0, lower, np.where(upper < len(counts), upper, tied))
    upper = np.where(upper < len(counts), upper, lower)
    rows = np.stack([values[indices[tied]].astype(np.float64)] * 3)
    rows[1:, :, feature] = distinct[[lower, upper]]
    return rows


def _compute_min_spacing(column: Floats) -> float:
    distinct = np.unique(column[~np.isnan(column)])
    magnitude = float(np.median(abs(distinct))) if len(distinct) else 0.0
    spacings = np.diff(distinct)
    if len(spacings) == 0:
        return 1e-3 * (magnitude or 1)
    # A floating-point mean cannot resolve a spacing below a few hundred ulps.
    return max(float(spacings[spacings >= 1e-6 * np.median(spacings)].min()), 1e-13 * magnitude)


def find_low_occupancy_states(occupancy: Floats, rank: int = 1) -> Mask:
    """Return the states with so few observations that these may be close only by coincidence."""
    return (occupancy > 0.5) & (occupancy < 1.5 + rank) & (len(occupancy) > 1)


def clip_concentrations(
    concentrations: Floats, current: Floats, resolution: DataResolution
) -> Floats:
    """Clip `concentrations` to about 1 / variance floor, or to `current` if that is higher."""
    floor = apply_variance_floor(np.maximum(1 / concentrations, 1 / MAX_CONCENTRATION), resolution)
    return np.minimum(concentrations, np.maximum(1 / floor, current))


def find_states_at_max_concentration(concentrations: Floats, resolution: DataResolution) -> Mask:
    is_extreme = (1.01 * concentrations >= MAX_CONCENTRATION).any(axis=1)
    return np.asarray(is_extreme | find_states_at_variance_floor(1 / concentrations, resolution))


def apply_variance_floor(
    covariance: Floats, resolution: DataResolution, is_spherical: bool = False
) -> Floats:
    """Return the maximum-likelihood covariance that meets the floor in every direction."""
    floors = _compute_floors(covariance, resolution, is_spherical)
    return covariance if floors is None else _apply_floors(covariance, floors)


def clip_variances(covariance: Floats, min_variance: float) -> Floats:
    """Return the maximum-likelihood covariance with `min_variance` or more in every direction."""
    if not min_variance:
        return covariance
    return _apply_floors(covariance, np.full(covariance.shape[:2], min_variance))


def _apply_floors(covariance: Floats, floors: Floats) -> Floats:
    if covariance.ndim == 2:
        return np.maximum(covariance, floors)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / _compute_scale_matrices(floors))
    correction = (eigenvectors * np.maximum(1 - eigenvalues, 0)[:, None, :]) @ eigenvectors.mT
    return np.asarray(
        covariance + 0.5 * (correction + correction.mT) * _compute_scale_matrices(floors)
    )


def find_states_at_variance_floor(
    covariance: Floats, resolution: DataResolution, is_spherical: bool = False
) -> Mask:
    floors = _compute_floors(covariance, resolution, is_spherical)
    return (
        np.zeros(len(covariance), bool)
        if floors is None
        else _find_states_at_floors(covariance, floors)
    )


def _compute_floors(
    covariance: Floats, resolution: DataResolution, is_spherical: bool
) -> Floats | None:
    """Return the floor of each state and feature, or None if all variances are well above it."""
    # `min_spacings` sorts all the data, so test the upper bounds first.
    if covariance.ndim == 2 and tables.is_above_variance_floor(
        covariance, resolution.spacing_upper_bounds, 1e-3
    ):
        return None
    floor_bounds = _convert_spacings_to_floors(resolution.spacing_upper_bounds)
    conditioning_floors: Floats | float = 0.0
    if covariance.ndim == 3:
        # Quantized to factors of 16, as a floor that changed at each update could lower
        # the likelihood.
        target_floors = _MIN_RESIDUAL_FRACTION * np.diagonal(covariance, axis1=1, axis2=2)
        exponents = np.floor(
            (np.log2(np.maximum(target_floors, 1e-300)) - np.log2(floor_bounds)) / 4
        )
        conditioning_floors = np.exp2(np.log2(floor_bounds) + 4 * exponents)
    if not _find_states_at_floors(covariance, np.maximum(floor_bounds, conditioning_floors)).any():
        return None
    spacings = (
        resolution.min_spacings.min(keepdims=True) if is_spherical else resolution.min_spacings
    )
    return np.maximum(_convert_spacings_to_floors(spacings), conditioning_floors)


def _convert_spacings_to_floors(spacings: Floats) -> Floats:
    return np.maximum((0.01 * spacings) ** 2, 1e-300)


def _compute_scale_matrices(floors: Floats) -> Floats:
    roots = np.sqrt(floors)
    return np.asarray(roots[:, :, None] * roots[:, None, :])


def _find_states_at_floors(covariance: Floats, floors: Floats) -> Mask:
    if covariance.ndim == 2:
        return np.asarray((covariance <= 1.01 * floors).any(axis=1))
    return np.asarray(
        np.linalg.eigvalsh(covariance / _compute_scale_matrices(floors))[:, 0] <= 1.01
    )
