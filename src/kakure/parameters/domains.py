"""Parameter domains: the bounds and transforms that let fitting treat every family alike."""

import numpy as np
from numpy.typing import ArrayLike

from kakure.core import validation
from kakure.core.types import Floats, Mask

_INTERIOR_MARGIN = 1e-3


class Domain:
    """The set of valid values of a parameter. This base class is the real line."""

    low: float = -np.inf
    high: float = np.inf
    has_boundary = False
    """Whether a value can equal one of its bounds."""
    example_values: ArrayLike = (0.0, 5.0)
    """Well-separated values for two states, from which tests derive an example of a family."""

    def get_bounds(self, values: Floats) -> tuple[Floats, Floats]:
        """Return the lower and the upper bound of each entry."""
        return np.full(values.shape, self.low), np.full(values.shape, self.high)

    def validate_values(self, name: str, values: Floats) -> Floats:
        """Return `values`, or raise `InputError` for argument `name` if one is out of bounds."""
        return values

    def get_interior_mask(self, values: Floats) -> Mask:
        """Return the entries that EM can change. It never changes an entry on the boundary."""
        return np.ones(values.shape, bool)

    def compute_boundary_distances(self, values: Floats) -> Floats:
        """Return each entry's distance from the nearest value that EM cannot leave."""
        return np.full(values.shape, np.inf)

    def count_free_parameters(self, free_mask: Mask) -> int:
        """Return the degrees of freedom of the entries in `free_mask`."""
        return int(np.count_nonzero(free_mask))

    def to_unconstrained(self, values: Floats) -> Floats:
        """Return coordinates that have no bounds and about equal sensitivity everywhere."""
        return values

    def from_unconstrained(self, coordinates: Floats) -> Floats:
        """Invert `to_unconstrained`."""
        return coordinates

    def clip_to_interior(self, values: Floats) -> Floats:
        """Return interior values, so that an estimate from a subsample excludes no outcome."""
        return values


class _Angle(Domain):
    example_values = 0.0, 2.0

    def from_unconstrained(self, coordinates: Floats) -> Floats:
        return np.asarray(np.angle(np.exp(1j * coordinates)))


class _Positive(Domain):
    low = 0.0
    example_values = 1.0, 4.0

    def validate_values(self, name: str, values: Floats) -> Floats:
        validation.validate_entries(name, values, values > 0, "it must be above 0")
        return values

    def to_unconstrained(self, values: Floats) -> Floats:
        return np.log(values)

    def from_unconstrained(self, coordinates: Floats) -> Floats:
        return np.asarray(np.exp(np.minimum(np.maximum(coordinates, -700), 700)))


class _Rate(Domain):
    low, has_boundary = 0.0, True
    example_values: ArrayLike = (1.0, 6.0)

    def validate_values(self, name: str, values: Floats) -> Floats:
        validation.validate_entries(name, values, values >= 0, "a rate cannot be negative")
        return values

    def get_interior_mask(self, values: Floats) -> Mask:
        return values > 0

    def compute_boundary_distances(self, values: Floats) -> Floats:
        return values

    def to_unconstrained(self, values: Floats) -> Floats:
        return np.sqrt(values)

    def from_unconstrained(self, coordinates: Floats) -> Floats:
        return coordinates * coordinates

    def clip_to_interior(self, values: Floats) -> Floats:
        return np.maximum(values, _INTERIOR_MARGIN)


class _Probability(Domain):
    low, high, has_boundary = 0.0, 1.0, True
    example_values = 0.1, 0.8

    def validate_values(self, name: str, values: Floats) -> Floats:
        validation.validate_entries(
            name, values, (values >= 0) & (values <= 1), "it must be from 0 to 1"
        )
        return values

    def get_interior_mask(self, values: Floats) -> Mask:
        return (values > 0) & (values < 1)

    def compute_boundary_distances(self, values: Floats) -> Floats:
        return np.minimum(values, 1 - values)

    def to_unconstrained(self, values: Floats) -> Floats:
        return np.asarray(np.arcsin(np.sqrt(values)))

    def from_unconstrained(self, coordinates: Floats) -> Floats:
        return np.asarray(np.sin(coordinates) ** 2)

    def clip_to_interior(self, values: Floats) -> Floats:
        return values.clip(_INTERIOR_MARGIN, 1 - _INTERIOR_MARGIN)


class _Simplex(_Rate):
    """Probabilities that sum to 1 along the last axis."""

    high = 1.0
    example_values = (0.7, 0.2, 0.1), (0.1, 0.3, 0.6)

    def validate_values(self, name: str, values: Floats) -> Floats:
        return validation.validate_distributions(name, values)

    def count_free_parameters(self, free_mask: Mask) -> int:
        return int(
            np.count_nonzero(free_mask) - np.count_nonzero(np.logical_or.reduce(free_mask, -1))
        )

    def from_unconstrained(self, coordinates: Floats) -> Floats:
        squares = coordinates * coordinates
        return np.asarray(squares / squares.sum(axis=-1, keepdims=True))

    def clip_to_interior(self, values: Floats) -> Floats:
        return np.asarray((1 - _INTERIOR_MARGIN) * values + _INTERIOR_MARGIN / values.shape[-1])


class _Covariance(Domain):
    """Positive definite matrices on the last two axes."""

    def get_bounds(self, values: Floats) -> tuple[Floats, Floats]:
        low, high = super().get_bounds(values)
        return np.where(np.eye(values.shape[-1]), 0, low), high

    def count_free_parameters(self, free_mask: Mask) -> int:
        return int(np.count_nonzero(np.tril(free_mask)))

    def to_unconstrained(self, values: Floats) -> Floats:
        return np.asarray(np.linalg.cholesky(values), dtype=np.float64)

    def from_unconstrained(self, coordinates: Floats) -> Floats:
        product = np.einsum("...ik,...jk->...ij", coordinates, coordinates)
        return np.asarray(0.5 * (product + product.mT))


REAL, ANGLE, POSITIVE, RATE = Domain(), _Angle(), _Positive(), _Rate()
PROBABILITY, SIMPLEX, COVARIANCE = _Probability(), _Simplex(), _Covariance()
