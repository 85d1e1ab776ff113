"""Generalized linear emissions: a log link for counts, and a logit for booleans and symbols."""

from typing import Self

import numpy as np
from numpy.typing import NDArray
lazy from scipy.stats import poisson

from kakure.core.errors import InputError
from kakure.core.logarithms import compute_log, logsumexp
from kakure.core.types import Array, Floats, Integers, Mask
from kakure.emissions.base import Emissions
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.families import Bernoulli, Categorical, Poisson
from kakure.emissions.families.poisson import sample_poisson_counts
from kakure.emissions.regression.base import Regression
from kakure.kernels.emissions.count_densities import compute_saturated_poisson_densities
from kakure.kernels.simd.blocks import convert_to_block, convert_to_steps
from kakure.kernels.simd.vector import LANE_COUNT
from kakure.parameters import glm

# If 1 - p is below this, p has too few significant digits for an update to improve it.
_MIN_COMPLEMENT = 1e-13


class GeneralizedLinear(Regression[glm.NewtonStatistics]):
    """A Poisson or logistic regression in each state.

    slopes @ (terms - origin) is added to the log rates or log odds of `at_origin`. For symbols, a
    fit does not change the slopes of each state's first symbol with a positive probability.

    Parameters
    ----------
    at_origin : Poisson, Bernoulli or Categorical
        The emissions where the terms equal `origin`.
    slopes : array_like
        Coefficients, with the shape of those rates or probabilities and a last axis of terms.
    covariates : iterable of str, optional
        The covariates' column names, as for `Logit`.
    categories : iterable, optional
        The categories of each covariate, or None for a numeric one, as for `Logit`.
    origin : array_like, optional
        The value of each term at which `at_origin` applies, of shape (terms,). By default 0.
    """

    family = "generalized-linear"
    base_classes = Poisson, Bernoulli, Categorical

    def _set_values_and_inner(self, values: Floats, inner: Emissions) -> None:
        """Store the base parameter as (groups, outcomes). A count is a group of one outcome."""
        super()._set_values_and_inner(values, inner)
        (self._base_name, base_values), *_ = inner.parameters.items()
        self._is_count, self._is_binary = isinstance(inner, Poisson), isinstance(inner, Bernoulli)
        self._base_values = self._to_groups(base_values, 1 - base_values)
        self._grouped_slopes = self._to_groups(values, 0 * values)
        self._log_base_values = compute_log(self._base_values)

    def _to_groups(self, values: Array, zero_values: Array) -> Array:
        """Reshape `values` to (groups, outcomes, ...). `zero_values` are a Bernoulli's 0."""
        if not (self._is_count or self._is_binary):
            return values
        outcomes = [zero_values, values] if self._is_binary else [values]
        trailing_shape = values.shape[self.slopes.ndim - 1 :]
        return np.stack([array.reshape(-1, *trailing_shape) for array in outcomes], axis=1)

    def _from_groups(self, values: Array) -> Array:
        """Invert `_to_groups`."""
        if not (self._is_count or self._is_binary):
            return values
        return values[:, -1].reshape(*self.slopes.shape[:-1], *values.shape[2:])

    @property
    def _reference_outcomes(self) -> NDArray[np.intp]:
        """Each group's reference outcome: the first with a positive probability."""
        return np.asarray((self._base_values > 0).argmax(axis=1))

    @property
    def intercepts(self) -> Floats:
        scores = self._log_base_values - self._grouped_slopes @ self.design.origin
        if not self._is_count:
            references = self._reference_outcomes * (not self._is_binary)
            scores -= scores[np.arange(len(scores)), references, None]
        return self._from_groups(scores)

    def _invert_link(self, predictors: Floats) -> Floats:
        # Outside these bounds, a rate or a probability would round to its boundary.
        low, high = -300, 30 if self._is_binary else 300
        out_of_range = predictors[
            np.isfinite(predictors) & (predictors.clip(low, high) != predictors)
        ]
        if out_of_range.size:
            raise InputError(
                f"an intercept is {out_of_range[0]:.4g}, but to be fixed or have a prior "
                f"it must be from {low} to {high}.",
                argument="intercepts",
                hint="Subtract a typical value from each covariate.",
            )
        if self._is_count:
            return np.exp(predictors)
        log_normalizers = (
            np.logaddexp(0, predictors) if self._is_binary else logsumexp(predictors, 1)[:, None]
        )
        with np.errstate(invalid="ignore"):  # A certain outcome has infinite log odds.
            return np.where(predictors == np.inf, 1.0, np.exp(predictors - log_normalizers))

    @property
    def parameter_scales(self) -> dict[str, Floats]:
        information = self._base_values * (1 if self._is_count else 1 - self._base_values)
        precisions = self._from_groups(information)[..., None] + 1e-6
        return {"slopes": 1 / self.design.scales / np.sqrt(precisions)}

    def compute_block_means(self, z: Floats, as_logs: bool = False) -> Floats:
        """Return (rows, states, features, outcomes, lanes) rates or probabilities for block `z`."""
        if self._is_count:
            block = glm.compute_linear_predictors(
                z, self._log_base_values, self._grouped_slopes
            ).clip(max=700)
            block = block if as_logs else np.exp(block, out=block)
        else:
            block = glm.compute_softmax(z, self._log_base_values, self._grouped_slopes, as_logs)
        return block.reshape(len(z), self.n_states, self.n_features, -1, LANE_COUNT)

    def compute_step_means(self, terms: Floats) -> Floats:
        """Return (steps, states, features, outcomes) rates or probabilities for rows of `terms`."""
        z = convert_to_block(terms[:, : self.n_inputs], 0)
        block = self.compute_block_means(z).reshape(len(z), -1, LANE_COUNT)
        means = convert_to_steps(block)[: len(terms)]
        return means.reshape(len(terms), self.n_states, self.n_features, -1)

    def compute_conditional_means(self, inputs: Floats) -> Floats:
        means = self.compute_step_means(inputs)
        if not isinstance(self._inner, Categorical):
            return means[..., -1]
        return means @ self._inner.symbol_values * (np.nan if self._inner.has_text_symbols else 1)

    def cdf(self, encoded: Array, strict: bool = False) -> Floats:
        means, y = self.compute_step_means(encoded), encoded[:, self.n_inputs :]
        if self._is_count:
            return np.asarray(poisson.cdf(y[:, None] - float(strict), means[..., 0]))
        outcome_values = np.array([0.0, 1.0])
        if isinstance(self._inner, Categorical):
            outcome_values = self._inner.symbol_values
            y = np.append(outcome_values, np.nan)[y.astype(np.intp)]
        observed = y[:, None, :, None]
        is_below = outcome_values < observed if strict else outcome_values <= observed
        cumulative = (means * is_below).sum(axis=3)
        return np.where(np.isnan(observed[..., 0]), np.nan, np.minimum(cumulative, 1))

    def _encode_outcomes(self, x: Floats) -> tuple[Floats, Mask]:
        """Return (rows, 1, features, outcomes, lanes) counts, and a mask of observed values."""
        y = x[:, None, self.n_inputs :, None]
        if self._is_count:
            return np.nan_to_num(y), ~np.isnan(y)
        is_outcome = y == np.arange(self._base_values.shape[1])[:, None]
        return is_outcome.astype(np.float64), np.asarray(is_outcome.any(axis=3, keepdims=True))

    def compute_log_densities(self, x: Floats, out: Floats) -> None:
        (counts, is_observed) = self._encode_outcomes(x)
        log_means = self.compute_block_means(x, as_logs=True)
        if not self._is_count:
            np.sum(log_means, axis=(2, 3), where=counts > 0, out=out)
            return
        # Add a small difference to the density at rate = count, which avoids cancellation.
        log_ratios = log_means - np.log(np.maximum(counts, 1))
        with np.errstate(invalid="ignore"):
            terms = np.where(
                counts > 0, counts * (log_ratios - np.expm1(log_ratios)), -np.exp(log_means)
            )
        np.sum(terms, axis=(2, 3), where=is_observed, out=out)
        out += compute_saturated_poisson_densities(counts[:, 0, :, 0].copy())

    def accumulate_statistics(
        self, statistics: glm.NewtonStatistics | None, x: Floats, gamma: Floats
    ) -> glm.NewtonStatistics:
        (counts, is_observed), means = self._encode_outcomes(x), self.compute_block_means(x)
        weights = gamma[:, : self.n_states, None, None] * is_observed
        if self._is_count:
            block_statistics = glm.NewtonStatistics.from_blocks(
                x, self.n_inputs, weights * counts, *[weights * means] * 2
            )
        else:
            shape = len(x), *self._base_values.shape, LANE_COUNT
            block_statistics = glm.NewtonStatistics.from_softmax_blocks(
                x, self.n_inputs, (weights * counts).reshape(shape), means.reshape(shape)
            )
        return block_statistics.add_to(statistics)

    def initialize_parameters(
        self, x: Floats, gamma: Floats, constraints: EmissionConstraints, rng: np.random.Generator
    ) -> Self:
        inner = self._inner.initialize_parameters(
            x[:, self.n_inputs :].copy(), gamma, self._get_inner_constraints(constraints), rng
        )
        return self._with_values_and_inner(self.slopes, inner).fit_block(x, gamma, constraints, 3)

    def _build_wrapper_free_mask(self, constraints: EmissionConstraints) -> Mask:
        is_free = self._base_values > 0
        if not self._is_count:
            is_free[np.arange(len(is_free)), self._reference_outcomes] = False
        return np.asarray(
            super()._build_wrapper_free_mask(constraints) & self._from_groups(is_free)[..., None]
        )

    def _build_coefficient_mask(self, constraints: EmissionConstraints) -> Mask:
        """Return a (groups, outcomes, 1 + terms) mask of the free base values and slopes."""
        free_masks = self.build_free_masks(constraints)
        base_mask, slope_mask = free_masks[self._base_name], free_masks["slopes"]
        grouped_mask = self._to_groups(base_mask, base_mask)
        has_fixed = (~grouped_mask & (self._base_values > 0)).any(axis=1)
        is_partly_fixed = grouped_mask.any(axis=1) & has_fixed
        if not self._is_count and is_partly_fixed.any():
            raise InputError(
                "with covariates, fix all of a state's probabilities or none.", argument="fixed"
            )
        return np.concatenate(
            [grouped_mask[:, :, None], self._to_groups(slope_mask, slope_mask & False)], axis=2
        )

    def update_parameters(
        self,
        statistics: glm.NewtonStatistics,
        constraints: EmissionConstraints,
        step_size: float = 1.0,
    ) -> Self:
        free_mask, base_values = self._build_coefficient_mask(constraints), self._base_values
        prior = self._get_inner_constraints(constraints).priors.get(self._base_name)
        if prior and self._is_count:
            statistics = statistics.with_pseudo_observation(
                prior.total.reshape(base_values.shape),
                *[prior.weight.reshape(base_values.shape) * base_values] * 2,
            )
        elif prior:
            statistics = statistics.with_pseudocounts(
                self._to_groups(prior.total, prior.weight - prior.total), base_values
            )
        if self._is_count:
            steps = statistics.compute_newton_steps(free_mask[:, 0], step_size)[:, None]
            values = base_values * np.exp(steps[:, :, 0])
            slopes = self._grouped_slopes + steps[:, :, 1:]
        else:
            values, slopes = glm.update_softmax_parameters(
                statistics,
                base_values,
                self._grouped_slopes,
                free_mask,
                self._reference_outcomes,
                step_size,
            )
        if self._is_binary:
            is_saturated = values[:, :1] < _MIN_COMPLEMENT
            values = np.where(is_saturated, base_values, values)
            slopes = np.where(is_saturated[..., None], self._grouped_slopes, slopes)
        inner = self._inner.with_parameters(**{self._base_name: self._from_groups(values)})
        return self._with_values_and_inner(self._from_groups(slopes), inner)

    def find_separated_states(
        self, statistics: glm.NewtonStatistics, constraints: EmissionConstraints
    ) -> Mask:
        is_separated = statistics.find_separated_rows(
            self._build_coefficient_mask(constraints).reshape(-1, self.n_inputs + 1)
        )
        return np.asarray(is_separated.reshape(self.n_states, -1).any(axis=1))

    def sample_given_terms(
        self,
        states: Integers,
        terms: Floats,
        rng: np.random.Generator,
        history: Floats | None = None,
    ) -> Array:
        n_features, samples = self.n_features, []
        chunk_size = LANE_COUNT * (1 + 2**16 // self._base_values.size)
        for start in range(0, len(states), chunk_size):
            chunk_states = states[start : start + chunk_size]
            means = self.compute_step_means(terms[start : start + chunk_size])
            means = means[np.arange(len(chunk_states)), chunk_states]
            if self._is_count:
                samples.append(sample_poisson_counts("slopes", means[:, :, 0], rng))
            else:
                uniforms = rng.random((len(chunk_states), n_features, 1))
                samples.append((means.cumsum(axis=2)[:, :, :-1] <= uniforms).sum(axis=2))
        if isinstance(self._inner, Categorical):
            return self._inner.decode_symbols(np.concatenate(samples)[:, 0])
        return np.concatenate(samples).reshape(len(states), *self.slopes.shape[1:-1])
