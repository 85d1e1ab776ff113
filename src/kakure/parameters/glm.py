"""Newton steps for log and logit links.

Each row of coefficients (an intercept, then slopes) is fitted independently. For a softmax, twice
the diagonal blocks of the Hessian bound the full Hessian, so this is valid there too.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kakure.core.types import Floats
from kakure.kernels.optimization import regression
from kakure.kernels.recursions.tables import MIN_EXPECTED_COUNT
from kakure.kernels.simd.vector import LANE_COUNT
from kakure.parameters.statistics import Statistics

_MAX_PREDICTOR_CHANGE = 2.0  # Limit on a step's mean change in a linear predictor.
_MIN_INFORMATION = 0.05  # Less leaves a predictor's standard error above 4.


@dataclass
class NewtonStatistics(Statistics):
    """Gradients and curvatures at the current parameters. Those of disjoint data can be added."""

    counts: Floats  # (rows,): how often each outcome occurred.
    gradients: Floats  # (rows, terms + 1)
    curvatures: Floats  # (rows, terms + 1, terms + 1), as lower triangles
    difference_sums: Floats
    """Shape (2, terms): a count of sampled unequal pairs, and the sum of their log differences."""

    @classmethod
    def from_blocks(
        cls, terms: Floats, n_terms: int, observed: Floats, expected: Floats, weights: Floats
    ) -> Self:
        """Accumulate blocks of each outcome's count, its expectation and that one's derivative."""
        observed, expected, weights = (
            a.reshape(len(terms), -1, LANE_COUNT) for a in (observed, expected, weights)
        )
        n, size = observed.shape[1], n_terms + 1
        gradients, curvatures = np.zeros((n, size)), np.zeros((n, size, size))
        regression.accumulate_newton_sums(
            terms, observed - expected, weights, gradients, curvatures
        )
        sample = terms[:: 1 + len(terms) // 16, :n_terms]
        differences = abs(sample - sample[::-1, :, ::-1])
        difference_sums = np.array(
            [differences > 0, np.log(np.where(differences > 0, differences, 1))]
        ).sum(axis=(1, 3))
        return cls(np.einsum("tml->m", observed), gradients, curvatures, difference_sums)

    @classmethod
    def from_softmax_blocks(
        cls, terms: Floats, n_terms: int, observed: Floats, probabilities: Floats
    ) -> Self:
        """Accumulate blocks of shape (row, group, outcome, lane)."""
        expected = probabilities * observed.sum(axis=2, keepdims=True)
        return cls.from_blocks(
            terms, n_terms, observed, expected, 2 * expected * (1 - probabilities)
        )

    @property
    def is_sufficient(self) -> bool:
        return False

    @property
    def may_overshoot(self) -> bool:
        return True

    def with_pseudocounts(self, pseudocounts: Floats, probabilities: Floats) -> Self:
        """Add (group, outcome) counts at the origin, where the model has `probabilities`."""
        expected = probabilities * pseudocounts.sum(axis=1, keepdims=True)
        return self.with_pseudo_observation(
            pseudocounts, expected, 2 * expected * (1 - probabilities)
        )

    def with_pseudo_observation(self, observed: Floats, expected: Floats, weights: Floats) -> Self:
        """Add one observation at the origin."""
        gradients, curvatures = self.gradients.copy(), self.curvatures.copy()
        gradients[:, 0] += (observed - expected).ravel()
        curvatures[:, 0, 0] += weights.ravel()
        return replace(self, gradients=gradients, curvatures=curvatures)

    def _rescale_curvatures(self) -> tuple[Floats, Floats]:
        """Return the curvatures in outlier-robust units (typical differences), and the units."""
        n_pairs, log_sums = self.difference_sums
        units = np.append(1.0, np.exp(log_sums / np.maximum(n_pairs, 1)))
        return (self.curvatures + np.tril(self.curvatures, -1).mT) / units / units[:, None], units

    def compute_newton_steps(self, free_mask: NDArray[np.bool_], step_size: float = 1.0) -> Floats:
        """Return the (rows, terms + 1) change in each coefficient, times `step_size`."""
        matrices, units = self._rescale_curvatures()
        diagonals = np.diagonal(matrices, axis1=1, axis2=2)
        free_mask = free_mask & (diagonals > MIN_EXPECTED_COUNT)
        scales = free_mask / np.sqrt(np.where(free_mask, diagonals, 1))
        scaled = matrices * scales[:, :, None] * scales[:, None, :]
        scaled += np.eye(free_mask.shape[1]) * np.where(free_mask, 1e-13, 1)[:, None, :]
        steps = (
            scales * np.linalg.solve(scaled, (scales * self.gradients / units)[..., None])[..., 0]
        )
        squared_change = np.einsum("ma,mab,mb->m", steps, matrices, steps) / (
            diagonals[:, 0] + 1e-300
        )
        # If the origin is far from the data, the intercept could otherwise overflow.
        squared_change = np.maximum(squared_change, (steps[:, 0] / 10) ** 2)
        step_sizes = (
            step_size
            * _MAX_PREDICTOR_CHANGE
            / np.sqrt(np.maximum(squared_change, _MAX_PREDICTOR_CHANGE**2))
        )
        return np.asarray(steps / units * step_sizes[:, None])

    def find_separated_rows(self, free_mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return a mask of rows whose outcomes occur but are separated: no finite slope is best."""
        matrices, is_separated = self._rescale_curvatures()[0], np.zeros(len(free_mask), bool)
        for m in np.flatnonzero((self.counts > 0.5) & free_mask[:, 1:].any(axis=1)):
            information, intercept_row = matrices[m], matrices[m, 0]
            information = (
                information
                - np.outer(intercept_row, intercept_row)
                / (intercept_row[0] + 1e-300)
                * free_mask[m, 0]
            )
            slopes = 1 + np.flatnonzero(free_mask[m, 1:])
            is_separated[m] = (
                np.linalg.eigvalsh(information[np.ix_(slopes, slopes)])[0] < _MIN_INFORMATION
            )
        return is_separated


def compute_linear_predictors(
    terms: Floats, intercepts: Floats, slopes: Floats, out: Floats | None = None
) -> Floats:
    """Return a block with one column per entry of `intercepts`, which may have any shape."""
    out = np.empty((len(terms), intercepts.size, LANE_COUNT)) if out is None else out
    regression.compute_linear_predictors(
        terms, intercepts.flatten(), slopes.reshape(intercepts.size, -1).copy(), out
    )
    return out


def compute_softmax(
    terms: Floats, intercepts: Floats, slopes: Floats, is_log_space: bool, out: Floats | None = None
) -> Floats:
    """Return the softmax of the linear predictors, for (group, outcome) `intercepts`."""
    out = compute_linear_predictors(terms, intercepts, slopes, out)
    regression.apply_softmax(len(intercepts), intercepts.shape[1], is_log_space, out)
    return out


def update_softmax_parameters(
    statistics: NewtonStatistics,
    at_origin: Floats,
    slopes: Floats,
    free_mask: NDArray[np.bool_],
    references: NDArray[np.intp],
    step_size: float = 1.0,
) -> tuple[Floats, Floats]:
    """Return `at_origin` and `slopes` after a Newton step. The references keep their slopes."""
    groups, free_mask = np.arange(len(free_mask)), free_mask.copy()
    # If nothing is fixed, updating the reference too and then subtracting its change converges
    # faster.
    is_other_outcome = (at_origin > 0) & (np.arange(free_mask.shape[1]) != references[:, None])
    is_reference_free = (free_mask[:, :, 1:] | ~is_other_outcome[:, :, None]).all(axis=1)
    free_mask[groups, references, 1:] = is_reference_free
    steps = statistics.compute_newton_steps(
        free_mask.reshape(-1, free_mask.shape[2]), step_size
    ).reshape(free_mask.shape)
    updated = at_origin * np.exp(steps[:, :, 0])
    updated /= updated.sum(axis=1, keepdims=True)
    change = np.where(
        is_other_outcome[:, :, None], steps[:, :, 1:] - steps[groups, references, None, 1:], 0
    )
    is_updated = free_mask[:, :, :1].any(axis=1)
    return np.where(is_updated, updated, at_origin), slopes + change
