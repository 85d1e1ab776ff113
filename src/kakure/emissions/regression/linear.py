"""Linear regression and autoregression in each state."""

from collections.abc import Iterable
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.special import ndtr

from kakure.core import validation
from kakure.core.errors import InputError
from kakure.core.types import Array, Floats, Integers, Mask, Name
from kakure.data.missing_lags import MissingLags
from kakure.data.sequences import Sequences, to_kernel_array
from kakure.emissions.base import Autoregression, Emissions
from kakure.emissions.blocks import smooth_posteriors
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.families import Gaussian
from kakure.emissions.families.joint_gaussian import add_joint_density_calls, add_joint_moment_calls
from kakure.emissions.inputs import FilteredLags, LagState, build_lag_matrix, find_conditioned_steps
from kakure.emissions.numeric import Moments
from kakure.emissions.parametric import pad_count
from kakure.emissions.regression.base import Regression
from kakure.emissions.regression.lag_filter import (
    compute_missing_lag_moments,
    filter_lags,
    split_pair_densities,
)
from kakure.kernels.emissions import kalman
from kakure.kernels.optimization import regression
from kakure.kernels.recursions.tables import MIN_EXPECTED_COUNT
from kakure.kernels.runtime.program import CallBuilder

MAX_LAGS = 200


class Linear(Regression[Moments]):
    """A Gaussian linear regression or autoregression in each state.

    The mean is at_origin.means + slopes @ (terms - origin).

    Parameters
    ----------
    at_origin : Gaussian
        The emissions where the terms equal `origin`.
    slopes : array_like
        Coefficients, with the shape of the means and a last axis of terms.
    covariates : iterable of str, optional
        The covariates' column names, as for `Logit`.
    categories : iterable, optional
        The categories of each covariate, or None for a numeric one, as for `Logit`.
    origin : array_like, optional
        The value of each term at which `at_origin` applies, of shape (terms,). By default 0.
    lags : int
        The number of previous observations that are terms. They are the last terms, lag 1 first.
        The likelihood is conditional on the first `lags` steps of each sequence, and a Kalman
        filter integrates out a missing lag.
    """

    family = "linear"
    base_classes = (Gaussian,)

    def __init__(
        self,
        at_origin: Emissions,
        slopes: ArrayLike,
        covariates: Iterable[str] | None = None,
        categories: Iterable[Iterable[Name] | None] | None = None,
        origin: ArrayLike | None = None,
        lags: int = 0,
    ) -> None:
        self.lags = validation.validate_integer("lags", lags, 0, MAX_LAGS)
        super().__init__(at_origin, slopes, covariates, categories, origin)

    def _set_values_and_inner(self, values: Floats, inner: Emissions) -> None:
        """Build a joint Gaussian over (terms, features) whose density is the residuals'."""
        super()._set_values_and_inner(values, inner)
        self._gaussian = gaussian = cast(Gaussian, inner)
        k, p, n = len(values), self.n_inputs, inner.n_features
        self._slope_table, factors = values.reshape(k, n, p), gaussian.scaled_precision_factors
        self._joint_means = np.hstack([np.zeros((k, p)), gaussian.expected])
        self._joint_precision_factors = np.zeros((k, p + n, pad_count(p + n)))
        self._joint_precision_factors[:, :p, p : p + n] = -self._slope_table.mT @ factors
        self._joint_precision_factors[:, p:, p : p + n] = factors
        self._log_normalizers = np.repeat(gaussian.log_normalizers[:, None], p + n + 1, axis=1)

    @property
    def arguments(self) -> dict[str, Any]:
        return super().arguments | ({"lags": self.lags} if self.lags else {})

    @property
    def intercepts(self) -> Floats:
        return np.asarray(self._gaussian.means - self.slopes @ self.design.origin)

    def _invert_link(self, predictors: Floats) -> Floats:
        return predictors

    @property
    def terms(self) -> list[str]:
        n = self.n_features
        suffixes = [f" of x{d}" * (n > 1) for d in range(n)]
        return super().terms + [
            f"lag {i + 1}{suffix}" for i in range(self.lags) for suffix in suffixes
        ]

    @property
    def parameter_scales(self) -> dict[str, Floats]:
        scales = self._inner.parameter_scales
        return scales | {"slopes": scales["means"][..., None] / self.design.scales}

    @property
    def step_cost_ns(self) -> float:
        return 0.03 * self._joint_precision_factors.size

    @property
    def autoregression(self) -> Autoregression | None:
        return self if self.lags else None

    @property
    def lag_slopes(self) -> Floats:
        return self._slope_table[:, :, self.inputs.n_terms :]

    def prepend_inputs(
        self, terms: Floats, data: Sequences, n_previous_observations: Integers | int = 0
    ) -> Sequences:
        """Also record the steps with a missing lag, which the Kalman filter scores."""
        if not self.lags:
            return super().prepend_inputs(terms, data)
        y, offsets, n_covariate_terms = data.values, data.offsets, terms.shape[1]
        lag_terms = build_lag_matrix(y, offsets, self.lags) - self.design.origin[n_covariate_terms:]
        steps, sequence_starts = np.hstack([terms, lag_terms, y]), offsets[:-1].repeat(data.lengths)
        is_conditioned, missing_lags = find_conditioned_steps(data, self.lags), None
        if (is_missing := np.isnan(y)).any():
            steps[:, n_covariate_terms : self.n_inputs] = np.nan_to_num(lag_terms)
            # Conditioning steps use the first scored step's covariates, as a stream does not
            # keep their own.
            first_scored = np.minimum(
                sequence_starts + self.lags, offsets[1:].repeat(data.lengths) - 1
            )
            steps[is_conditioned, :n_covariate_terms] = terms[first_scored[is_conditioned]]
            missing_lags = MissingLags.from_steps(
                steps,
                is_missing,
                is_conditioned,
                offsets,
                data.transition_powers,
                self.lags,
                n_previous_observations,
            )
        steps[is_conditioned, n_covariate_terms : self.n_inputs] = 0
        steps[is_conditioned, self.n_inputs :] = np.nan
        result = data.with_values(to_kernel_array(steps, np.float64))
        result.missing_lags = missing_lags
        result.n_conditioned = int(np.count_nonzero(~is_missing[is_conditioned]))
        return result

    def filter_lags(
        self,
        missing_lags: MissingLags,
        initial: LagState | None = None,
        keeps_predictions: bool = False,
    ) -> FilteredLags:
        """Run each state's Kalman filter over the steps that have missing values or lags."""
        return filter_lags(self._build_kalman_models(), missing_lags, initial, keeps_predictions)

    def _build_kalman_models(self) -> kalman.StackedParameters:
        """Return contiguous, writable copies, so that the kernels are compiled only once."""
        origin, gaussian = self.design.origin[len(self.design.term_names) :], self._gaussian
        return (
            gaussian.expected.copy(),
            self._slope_table.copy(),
            gaussian.covariances.copy(),
            origin.copy(),
        )

    def _get_cached_filter_result(
        self, missing_lags: MissingLags
    ) -> tuple[tuple[Floats, Floats], Integers]:
        """Return the split log densities and `n_predicted`, cached in `missing_lags`."""
        owner, result = missing_lags.cache
        if owner is not self:
            filtered = self.filter_lags(missing_lags)
            result = split_pair_densities(filtered.log_densities), filtered.n_predicted
            missing_lags.cache = self, result
        return cast(tuple[tuple[Floats, Floats], Integers], result)

    def compute_missing_lag_densities(self, missing_lags: MissingLags) -> tuple[Floats, Floats]:
        return self._get_cached_filter_result(missing_lags)[0]

    def compute_missing_lag_cdf(self, missing_lags: MissingLags) -> Floats:
        """Return `cdf` for the scored rows, as (previous state, rows, state, features)."""
        predictions = self.filter_lags(missing_lags, keeps_predictions=True).predictions
        observations = np.where(missing_lags.is_diffuse, np.nan, missing_lags.observations)
        errors = observations[:, None] - predictions[..., 0, :]
        with np.errstate(all="ignore"):
            return np.asarray(ndtr(errors / np.sqrt(predictions[..., 1, :])))

    def accumulate_missing_lag_statistics(
        self, statistics: Moments, missing_lags: MissingLags, counts: Floats
    ) -> Moments:
        n_predicted = self._get_cached_filter_result(missing_lags)[1]
        moments = compute_missing_lag_moments(
            self._build_kalman_models(), missing_lags, n_predicted, counts
        )
        return moments.add_to(statistics)

    def _compute_mean_offsets(self, encoded: Floats) -> Floats:
        """Return (steps, states, features) offsets of the means, from each step's terms."""
        return np.asarray(np.einsum("tp,kdp->tkd", encoded[:, : self.n_inputs], self._slope_table))

    def compute_conditional_means(self, inputs: Floats) -> Floats:
        return self._gaussian.expected + self._compute_mean_offsets(inputs)

    @property
    def is_continuous(self) -> bool:
        return True

    def cdf(self, encoded: Array, strict: bool = False) -> Floats:
        centered = encoded[:, None, self.n_inputs :] - self._gaussian.expected
        residuals = centered - self._compute_mean_offsets(encoded)
        deviations = np.sqrt(self._gaussian.variances).reshape(residuals.shape[1:])
        return np.asarray(ndtr(residuals / deviations))

    def add_density_calls(self, builder: CallBuilder, x: Floats, out: Floats) -> None:
        tables = self._joint_means, self._joint_precision_factors, self._log_normalizers
        add_joint_density_calls(builder, x, *tables, out)

    def add_statistics_calls(self, builder: CallBuilder, x: Floats, gamma: Floats) -> Moments:
        tables = self._joint_means, self._joint_precision_factors
        return add_joint_moment_calls(builder, x, gamma, *tables, self.n_inputs)

    def initialize_parameters(
        self, x: Floats, gamma: Floats, constraints: EmissionConstraints, rng: np.random.Generator
    ) -> Self:
        gamma, y = smooth_posteriors(x, gamma, self.n_states), x[:, self.n_inputs :].copy()
        inner_constraints = self._get_inner_constraints(constraints)
        inner = self._inner.initialize_parameters(y, gamma, inner_constraints, rng)
        return self._with_values_and_inner(self.slopes, inner).fit_block(x, gamma, constraints)

    def update_parameters(
        self, statistics: Moments, constraints: EmissionConstraints, step_size: float = 1.0
    ) -> Self:
        p = self.n_inputs
        size = statistics.means.shape[1]
        inner_constraints = self._get_inner_constraints(constraints)
        lower, weights = statistics.scatter[:, :, :size], statistics.weights[:, :1, None]
        scatter = np.where(np.tri(size, dtype=bool), lower, lower.mT)
        free_mask = self._build_wrapper_free_mask(constraints).reshape(self._slope_table.shape)
        free_mask = free_mask & (weights > MIN_EXPECTED_COUNT)
        if "means" in inner_constraints.fixed or "means" in inner_constraints.priors:
            change = self._solve_with_means(statistics, scatter, free_mask, inner_constraints)
        else:
            change = self._solve_slope_change(scatter[:, :p, :p], scatter[:, p:, :p], free_mask)
        slopes, n = self._slope_table + change, size - p
        to_residuals = np.concatenate([-slopes, np.broadcast_to(np.eye(n), (len(slopes), n, n))], 2)
        residual_scatter = to_residuals @ scatter @ to_residuals.mT
        if "covariances" not in self._inner.parameters:
            residual_scatter = residual_scatter.diagonal(0, 1, 2).clip(0)[:, :, None]
        residual_means = np.einsum("kde,ke->kd", to_residuals, statistics.means)
        moments = Moments(statistics.weights[:, p:], residual_means, residual_scatter)
        return self._with_values_and_inner(
            slopes.reshape(self.slopes.shape),
            self._inner.update_parameters(moments, inner_constraints),
        )

    def _solve_with_means(
        self,
        statistics: Moments,
        scatter: Floats,
        free_mask: Mask,
        constraints: EmissionConstraints,
    ) -> Floats:
        """Return the change in the slopes, solved jointly with means that are fixed or have priors.

        Alternating between the two would take many updates if the terms are far from the origin.
        """
        p, shape = self.n_inputs, self._slope_table.shape[:2]
        precisions, means = np.linalg.inv(self._gaussian.covariances), self._gaussian.expected
        prior_total, prior_weight = (
            np.reshape(a, shape) for a in constraints.priors.get("means", [np.zeros(shape)] * 2)
        )
        root_weights = np.sqrt(prior_weight)
        prior_residuals = (prior_total - prior_weight * means) / np.maximum(root_weights, 1e-300)
        is_fixed = constraints.fixed.get("means", np.zeros(shape, bool)).reshape(shape)
        change = np.zeros(free_mask.shape)
        for k in np.flatnonzero(free_mask.any(axis=(1, 2))):
            weight, term_means = statistics.weights[k, 0], np.append(1.0, statistics.means[k, :p])
            gram = np.pad(scatter[k, :p, :p], (1, 0)) + weight * np.outer(term_means, term_means)
            mean_error = statistics.means[k, p:] - means[k] - self._slope_table[k] @ term_means[1:]
            errors = weight * np.outer(mean_error, term_means)
            errors[:, 1:] += scatter[k, p:, :p] - self._slope_table[k] @ scatter[k, :p, :p]
            matrix, right_side = np.kron(precisions[k], gram), precisions[k] @ errors
            matrix[:: p + 1, :: p + 1] += precisions[k] * np.outer(root_weights[k], root_weights[k])
            right_side[:, 0] += root_weights[k] * (precisions[k] @ prior_residuals[k])
            is_free = np.column_stack([~is_fixed[k], free_mask[k]])
            solution = np.zeros(is_free.shape)
            solution[is_free] = _solve_scaled_system(
                matrix[np.ix_(*[is_free.ravel()] * 2)], right_side[is_free][:, None]
            )[:, 0]
            change[k] = solution[:, 1:]
        return change

    def _solve_slope_change(
        self, term_scatter: Floats, cross_scatter: Floats, free_mask: Mask
    ) -> Floats:
        """Return the least-squares change in the slopes.

        If some slopes are fixed, the others depend on the correlations between the features.
        """
        errors = cross_scatter - self._slope_table @ term_scatter
        if free_mask.all():
            return _solve_scaled_system(term_scatter, errors.mT).mT
        change, precisions = np.zeros(free_mask.shape), np.linalg.inv(self._gaussian.covariances)
        for k in np.flatnonzero(free_mask.any(axis=(1, 2))):
            is_free = free_mask[k].ravel()
            matrix = np.kron(precisions[k], term_scatter[k])[np.ix_(is_free, is_free)]
            right_side = (precisions[k] @ errors[k]).reshape(-1, 1)[is_free]
            change[k][free_mask[k]] = _solve_scaled_system(matrix, right_side)[:, 0]
        return change

    def find_degenerate_states(self, constraints: EmissionConstraints, occupancy: Floats) -> Mask:
        # Each slope uses one degree of freedom.
        residual_occupancy = np.where(
            occupancy > 0.5, np.maximum(occupancy - self.n_inputs, 1), occupancy
        )
        return self._inner.find_degenerate_states(
            self._get_inner_constraints(constraints), residual_occupancy
        )

    def sample_given_terms(
        self,
        states: Integers,
        terms: Floats,
        rng: np.random.Generator,
        history: Floats | None = None,
    ) -> Floats:
        y = self._sample_without_lags(states, terms, rng)
        if self.lags:
            y = self._add_lags(self.lag_slopes, states, y, history)
        return y.reshape(len(states), *self.slopes.shape[1:-1])

    def sample_with_zeros(
        self,
        states: Integers,
        terms: Floats,
        rng: np.random.Generator,
        history: Floats | None,
        is_zero: Mask,
    ) -> Floats:
        # Each combination of a state and its zero features has slopes that are 0 in those rows.
        keys, indices = np.unique(np.column_stack([states, is_zero]), axis=0, return_inverse=True)
        slopes = np.where(keys[:, 1:, None], 0, self.lag_slopes[keys[:, 0]])
        y = np.where(is_zero, 0, self._sample_without_lags(states, terms, rng))
        y = self._add_lags(slopes, indices, y, history)
        return y.reshape(len(states), *self.slopes.shape[1:-1])

    def _sample_without_lags(
        self, states: Integers, terms: Floats, rng: np.random.Generator
    ) -> Floats:
        """Return (steps, features) samples for lags that equal their origin."""
        y = self._inner.sample(states, rng).reshape(-1, self.n_features)
        for index, term in enumerate(terms.T):
            y += self._slope_table[states, :, index] * term[:, None]
        return y

    def _add_lags(
        self, slopes: Floats, indices: Integers, y: Floats, history: Floats | None
    ) -> Floats:
        """Return `y` after adding, step by step, slopes[indices[t]] times the centered lags."""
        origin = self.inputs.groups[0].lag_origin
        y = np.vstack([origin.reshape(self.lags, -1)[::-1] if history is None else history, y])
        regression.run_autoregression(slopes.copy(), origin.copy(), indices, y)
        if np.isnan(y[-1]).any():
            raise InputError(
                "the autoregression is explosive, so its sample overflows.", argument="slopes"
            )
        return y[self.lags :]


def _solve_scaled_system(matrices: Floats, right_side: Floats) -> Floats:
    """Solve scale-invariantly, with a zero solution along directions that have no data."""
    diagonals = np.diagonal(matrices, axis1=-2, axis2=-1)[..., None]
    scales = np.where(diagonals > 1e-290, 1 / np.sqrt(np.maximum(diagonals, 1e-290)), 0)
    matrices = matrices * scales * scales.mT + 1e-13 * np.eye(matrices.shape[-1])
    return np.asarray(scales * np.linalg.solve(matrices, scales * right_side))
