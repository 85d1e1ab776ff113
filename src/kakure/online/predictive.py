"""The predictive distribution of observations, given their state probabilities."""

import math
from typing import cast

import numpy as np

from kakure.core.errors import InputError
from kakure.core.types import Floats, Integers, Mask
from kakure.emissions import (
    Binomial,
    Categorical,
    Emissions,
    Independent,
    LogLikelihoods,
    Multinomial,
    VonMises,
)
from kakure.emissions.composite.nesting import get_nested_families
from kakure.emissions.parametric import Parametric


def get_feature_families(emissions: Emissions) -> list[Emissions]:
    """Return the innermost family of each feature."""
    return [get_nested_families(emissions, feature)[-1] for feature in range(emissions.n_features)]


def find_text_features(emissions: Emissions) -> Mask:
    return np.array(
        [isinstance(f, Categorical) and f.has_text_symbols for f in get_feature_families(emissions)]
    )


def validate_numeric_emissions(emissions: Emissions) -> None:
    if isinstance(emissions, LogLikelihoods):
        raise InputError(
            "log-likelihoods define no distribution of future observations.", argument="emissions"
        )
    if find_text_features(emissions).all():
        raise InputError(
            "text has no mean and no quantiles.", argument="emissions", hint="See `probabilities`."
        )


class PredictiveDistribution:
    """A mixture for each step, with (steps, states) `weights` and (steps, terms) covariate `terms`.

    With lags, only `compute_probabilities` is valid: no symbol depends on a lag.
    """

    def __init__(self, emissions: Emissions, weights: Floats, terms: Floats) -> None:
        self._emissions, self._weights = emissions, weights
        self._inputs = emissions.inputs.pad_terms(terms)
        self._families = get_feature_families(emissions)

    def compute_mean(self) -> Floats | None:
        """Return the (steps, features) mean, or None if a family has no closed form for it."""
        try:
            return self._emissions.compute_predictive_means(self._weights, self._inputs)
        except InputError:
            return None

    def compute_probabilities(self, feature: int) -> Floats:
        """Return the (steps, symbols) probabilities of `feature`, marginal to the others."""
        missing = self._emissions.missing_observation
        rows = np.tile(missing, (int(missing[feature]), 1))  # That code is the number of symbols.
        rows[:, feature] = np.arange(len(rows))
        if not self._emissions.n_inputs:
            return np.asarray(np.einsum("tk,vk->tv", self._weights, self._compute_densities(rows)))
        encoded_by_symbol = (
            np.hstack([self._inputs, np.tile(row, (len(self._inputs), 1))]) for row in rows
        )
        return np.column_stack(
            [
                self._average_over_states(self._compute_densities(steps))
                for steps in encoded_by_symbol
            ]
        )

    @property
    def has_cdf(self) -> bool:
        marginals = _build_marginals(self._emissions)
        if any(isinstance(family, Multinomial) for family in get_feature_families(marginals)):
            return False
        try:
            marginals.cdf(np.hstack([self._inputs[:1], np.zeros((1, marginals.n_features))]))
        except InputError:
            return False
        return True

    def compute_quantiles(self, levels: Floats) -> Floats:
        """Return (levels, steps, features) quantiles.

        Bisection on the ranks of the floats locates a discontinuity of the CDF exactly.
        """
        emissions = _build_marginals(self._emissions)
        n_steps, n_features = len(self._inputs), len(self._families)
        bounds = _to_float_ranks(
            np.array([_get_support_bounds(family) for family in get_feature_families(emissions)]).T
        )
        lower, upper = (
            np.broadcast_to(b, (len(levels), n_steps, n_features))
            for b in (bounds[0] - 1, bounds[1])
        )
        targets, inputs = (
            levels[:, None, None] * (1 - 1e-14),
            np.tile(self._inputs, (len(levels), 1)),
        )
        for _ in range(64):
            middle = (lower | upper) - ((lower ^ upper) >> 1)  # Rounded up, and without overflow.
            encoded = np.hstack([inputs, self._from_float_ranks(middle).reshape(-1, n_features)])
            with np.errstate(all="ignore"):
                cdfs = emissions.cdf(encoded).reshape(len(levels), n_steps, -1, n_features)
            is_below = np.einsum("tk,ltkd->ltd", self._weights, cdfs) < targets
            lower, upper = np.where(is_below, middle, lower), np.where(is_below, upper, middle)
        values = self._from_float_ranks(upper) + 0.0
        for feature, family in enumerate(self._families):
            if isinstance(family, Categorical):
                values[..., feature] = (
                    np.nan
                    if family.has_text_symbols
                    else family.symbol_values[values[..., feature].astype(int)]
                )
        return values

    def _from_float_ranks(self, ranks: Integers) -> Floats:
        """Return the encoded observations that have these float ranks."""
        values = np.copysign(abs(ranks).view(np.float64), ranks)
        for feature, family in enumerate(self._families):
            if isinstance(family, Categorical):
                values[..., feature] = family.symbol_values.argsort()[
                    values[..., feature].astype(int)
                ]
            elif cast(Parametric, family).support.is_integer:
                values[..., feature] = np.floor(values[..., feature])
        return values

    def _average_over_states(self, by_state: Floats) -> Floats:
        return np.asarray(np.einsum("tk,tk...->t...", self._weights, by_state))

    def _compute_densities(self, encoded: Floats) -> Floats:
        return np.exp(self._emissions.compute_step_log_densities(encoded))


def _build_marginals(emissions: Emissions) -> Emissions:
    """Return `emissions` with each multinomial replaced by its binomial marginals.

    A multinomial's `cdf` conditions on the row's total, which a forecast takes from `trials`.
    """
    if isinstance(emissions, Multinomial):
        return Binomial(emissions.probabilities, emissions.trials)
    if isinstance(emissions, Independent):
        return Independent([_build_marginals(part) for part in emissions.parts])
    return emissions


def _get_support_bounds(family: Emissions) -> tuple[float, float]:
    if isinstance(family, Categorical):
        return 0.0, len(family.symbols) - 1.0
    if isinstance(family, VonMises):
        return -math.pi, math.pi
    support = cast(Parametric, family).support
    return min(support.low, 0.0), support.high  # The family may be zero-inflated.


def _to_float_ranks(values: Floats) -> Integers:
    """Return each float's signed rank among all float64 values, with rank 0 for 0.0."""
    return np.asarray(
        np.sign(values).astype(np.int64) * np.ascontiguousarray(abs(values)).view(np.int64)
    )
