"""Conversions of `covars_` between its compact shape, full matrices and the native shape."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from kakure.core import validation
from kakure.core.types import Floats
from kakure.estimators.arguments import Shape
from kakure.estimators.attributes import validate_shape

_COVARIANCE_TYPES = "spherical", "diag", "full", "tied"


class CovarianceLayout(NamedTuple):
    """The shapes of the covariances for one `covariance_type`."""

    covariance_type: str
    batch_shape: Shape  # (states,) or (states, components). Ties are along the last axis.
    n_features: int

    @classmethod
    def from_settings(cls, covariance_type: str, batch_shape: Shape, n_features: int) -> Self:
        return cls(
            validation.validate_choice("covariance_type", covariance_type, _COVARIANCE_TYPES),
            batch_shape,
            n_features,
        )

    @property
    def is_full(self) -> bool:
        return self.covariance_type in ("full", "tied")

    @property
    def parameter_name(self) -> str:
        return "covariances" if self.is_full else "variances"

    @property
    def compact_shape(self) -> Shape:
        """The shape without redundant entries."""
        if self.covariance_type == "spherical":
            return self.batch_shape
        return (
            self.native_shape
            if self.covariance_type != "tied"
            else self.batch_shape[:-1] + self._matrix_shape
        )

    @property
    def native_shape(self) -> Shape:
        return self.batch_shape + self._matrix_shape[: 1 + self.is_full]

    @property
    def _matrix_shape(self) -> Shape:
        return self.n_features, self.n_features

    def to_native(self, compact: Floats) -> Floats:
        if self.covariance_type in ("spherical", "tied"):
            compact = np.expand_dims(compact, -1 if self.covariance_type == "spherical" else -3)
        return np.broadcast_to(compact, self.native_shape)

    def to_compact(self, native: Floats) -> Floats:
        if self.covariance_type in ("spherical", "tied"):
            return np.asarray(
                native.take(0, axis=-1 if self.covariance_type == "spherical" else -3)
            )
        return native

    def to_matrices(self, compact: Floats) -> Floats:
        native = self.to_native(compact)
        return native.copy() if self.is_full else native[..., None] * np.eye(self.n_features)

    def broadcast_matrix(self, matrix: Floats) -> Floats:
        """Return compact values that give every state `matrix`, reduced to this covariance type."""
        entries = matrix if self.is_full else matrix.diagonal()
        return np.broadcast_to(
            entries.mean() if self.covariance_type == "spherical" else entries, self.compact_shape
        )

    def validate_covars(self, covars: ArrayLike) -> Floats:
        """Validate compact or full `covars`, and return the compact values."""
        shapes = [self.compact_shape, self.batch_shape + self._matrix_shape]
        if self.covariance_type == "spherical":
            # The variance may have extra axes of length 1, or be repeated for each feature.
            shapes += [self.native_shape, *(self.batch_shape + (1,) * n for n in (1, 2, 3))]
        array = validate_shape("covars_", covars, *shapes)
        if array.shape == self.compact_shape:
            return array
        if self.covariance_type == "spherical":
            compact = array.reshape(*self.batch_shape, -1)[..., 0]
        else:
            compact = self.to_compact(array if self.is_full else array.diagonal(0, -2, -1))
        if array.size > compact.size:
            is_matrices = array.ndim == len(self.batch_shape) + 2
            expected = self.to_matrices(compact) if is_matrices else self.to_native(compact)
            requirement = f'that does not fit covariance_type="{self.covariance_type}"'
            validation.validate_entries("covars_", array, array == expected, requirement)
        return compact

    def build_gaussian_arguments(self, compact: Floats) -> dict[str, Any]:
        """Return the arguments of a `Gaussian` that has one state per component."""
        covariances = self.to_native(compact).reshape(
            -1, *self.native_shape[len(self.batch_shape) :]
        )
        tied = self.covariance_type == "tied" and (
            len(self.batch_shape) == 1 or self.batch_shape[1]
        )
        return {
            self.parameter_name: covariances,
            "tied": tied,
            "spherical": self.covariance_type == "spherical",
        }
