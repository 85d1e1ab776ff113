"""The observed information, and the covariance of the reported parameters."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kakure.core.types import Floats, Integers, Mask
from kakure.fitting.uncertainty.gradient import ObjectiveGradient
from kakure.fitting.uncertainty.louis import ExactDerivatives, compute_exact_derivatives
from kakure.fitting.uncertainty.parameter_space import EstimateStatus, ParameterSpace
from kakure.fitting.uncertainty.slices import (
    MAX_REMAINING_IMPROVEMENT,
    raise_not_converged,
    scan_likelihood_slices,
)

# Thresholds on the eigenvalues of an information matrix whose diagonal is about 1.
_WEAK_EIGENVALUE, _NULL_EIGENVALUE = 1e-3, 1e-7
_MAX_NULL_FRACTION = 3e-3  # An entry with more of its norm in the null space is undetermined.


class InformationResult(NamedTuple):
    """Results by parameter name, for all that `ParameterSpace.get_reported_values` returns."""

    statuses: dict[str, Integers]
    covariance_factors: dict[str, Floats]
    """Factors F with one more axis than the parameter, whose covariance is F @ F.T."""


def compute_observed_information(space: ParameterSpace) -> InformationResult:
    with np.errstate(all="ignore"):  # The slices evaluate extreme parameters.
        exact = compute_exact_derivatives(space, space.values) if space.has_closed_form else None
        known_errors = exact.compute_conditional_errors(space) if exact else None
        statuses, conditional_errors = scan_likelihood_slices(space, known_errors)
        active = np.flatnonzero(np.isfinite(conditional_errors))
        quadratic = _QuadraticApproximation(space, active, conditional_errors[active], exact)
        # The slices use longer steps than the gradient. At a smooth maximum their curvatures agree.
        curvatures = quadratic.information.diagonal()
        is_smooth = (curvatures > 0.25) & (curvatures < 4)
        for i, curvature in zip(active[~is_smooth], curvatures[~is_smooth], strict=True):
            statuses[i] = (
                EstimateStatus.NOT_SMOOTH if curvature > 1 else EstimateStatus.UNDETERMINED
            )
        eigenvalues, eigenvectors = quadratic.decompose_information(is_smooth)
        jacobians = quadratic.compute_jacobians()
    is_null = eigenvalues < _NULL_EIGENVALUE
    result = InformationResult(space.compute_entry_statuses(statuses), {})
    for name, status in result.statuses.items():
        loadings = np.tensordot(jacobians[name][..., is_smooth], eigenvectors, 1)
        norms, is_estimated = compute_norms(loadings), status == EstimateStatus.ESTIMATED
        status[
            is_estimated & (compute_norms(loadings[..., is_null]) > _MAX_NULL_FRACTION * norms)
        ] = EstimateStatus.UNDETERMINED
        # An entry that depends on no direction, such as the log odds of a reference transition.
        status[is_estimated & (norms == 0)] = EstimateStatus.FIXED
        result.covariance_factors[name] = loadings[..., ~is_null] / np.sqrt(eigenvalues[~is_null])
    return result


def compute_norms(vectors: Floats) -> Floats:
    """Return the Euclidean norms along the last axis, without overflow."""
    return np.asarray(np.hypot.reduce(vectors, axis=-1, initial=0))


class _QuadraticApproximation:
    """The objective near the fit, with each direction scaled by its conditional standard error."""

    def __init__(
        self,
        space: ParameterSpace,
        active: NDArray[np.intp],
        conditional_errors: Floats,
        exact: ExactDerivatives | None,
    ) -> None:
        directions = [space.directions[i] for i in active]
        # About 1e-4 of one observation's standard error balances rounding and truncation error.
        step_sizes = conditional_errors * min(
            1e-4 * np.sqrt(space.objective.data.n_weighted_steps), 0.02
        )
        step_sizes = np.minimum(
            step_sizes,
            [1e-3 * min(space.get_bound_distances(direction)) for direction in directions],
        )
        step_sizes = np.maximum(
            step_sizes,
            [2 * np.spacing(abs(space.values[a.increasing_entries[0]])) for a in directions],
        )
        step_sizes = np.exp2(
            np.round(np.log2(step_sizes))
        )  # A power of 2 is added exactly at any offset.
        self._space, self._steps_per_error = space, conditional_errors / step_sizes
        self._gradient = ObjectiveGradient(space, directions, step_sizes)
        self._active, self._errors = active, conditional_errors
        self._compute_derivatives(space.values, exact)

    def _compute_derivatives(self, vector: Floats, exact: ExactDerivatives | None) -> None:
        self._vector = vector
        if exact:
            active, scales = self._active, self._errors / exact.units[self._active]
            self._slopes = exact.gradient[active] * scales
            self.information = exact.information[np.ix_(active, active)] * scales * scales[:, None]
            return
        gradient, n = self._gradient, len(self._steps_per_error)
        gradient_differences = [
            gradient(vector - displacement) - gradient(vector + displacement)
            for displacement in gradient.displacements
        ]
        matrix = np.reshape(gradient_differences, (n, n)) * np.outer(
            self._steps_per_error, self._steps_per_error
        )
        self._slopes = gradient(vector) * self._steps_per_error
        self.information = (matrix + matrix.T) / 4

    def decompose_information(self, is_selected: Mask) -> tuple[Floats, Floats]:
        """Return the eigenvalues and eigenvectors of the information of the selected directions."""
        eigenvalues, eigenvectors = np.linalg.eigh(
            self.information[np.ix_(is_selected, is_selected)]
        )
        gradient = self._slopes[is_selected]
        strong_eigenvectors = eigenvectors[:, eigenvalues > _WEAK_EIGENVALUE]
        newton_step = strong_eigenvectors @ (
            gradient @ strong_eigenvectors / eigenvalues[eigenvalues > _WEAK_EIGENVALUE]
        )
        if (improvement := float(gradient @ newton_step) / 2) > MAX_REMAINING_IMPROVEMENT:
            raise_not_converged(improvement)
        if (eigenvalues > _WEAK_EIGENVALUE).all():
            return eigenvalues, eigenvectors
        # Near a curved ridge the information along it is spuriously positive, so step onto it.
        space, displacements = self._space, self._gradient.displacements
        maximum = (
            self._vector
            + (newton_step * self._steps_per_error[is_selected]) @ displacements[is_selected]
        )
        is_inside = ((maximum >= space.lower_bounds) & (maximum <= space.upper_bounds))[
            maximum != self._vector
        ]
        if is_inside.all() and self._space.evaluate_objective(maximum) > -np.inf:
            exact = compute_exact_derivatives(space, maximum) if space.has_closed_form else None
            self._compute_derivatives(maximum, exact)
        eigenvalues, eigenvectors = np.linalg.eigh(
            self.information[np.ix_(is_selected, is_selected)]
        )
        return eigenvalues, eigenvectors

    def compute_jacobians(self) -> dict[str, Floats]:
        """Return the derivative of each reported entry by direction, which is the last axis."""
        space, vector = self._space, self._vector
        values = space.get_reported_values(space.from_vector(vector))
        jacobians = {
            name: np.empty((*v.shape, len(self._steps_per_error))) for name, v in values.items()
        }
        for i, displacement in enumerate(self._gradient.displacements):
            above, below = (
                space.get_reported_values(space.from_vector(vector + m))
                for m in (displacement, -displacement)
            )
            for name, array in jacobians.items():
                change = np.nan_to_num(above[name] - below[name])  # An intercept may be -inf.
                array[..., i] = change * self._steps_per_error[i] / 2
        return jacobians
