"""Closed-form derivatives of the log densities, for the families that often have many parameters.

A state's entries are those of each parameter in turn. Each derivative is multiplied by the scale of
its entries, so that it is dimensionless and cannot overflow.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kakure.core.types import Array, Floats
from kakure.emissions.base import Emissions
from kakure.emissions.families.categorical import Categorical
from kakure.emissions.families.gaussian import Gaussian
from kakure.emissions.families.poisson import Poisson


class ScoreFunction(NamedTuple):
    """The first and second derivatives of each state's log density by its own entries."""

    scales: Floats  # (states, entries)
    compute_derivatives: Callable[[Array, Floats], tuple[Floats, Floats]]
    """Maps encoded steps and (steps, states) weights to the (steps, states, entries) scores, and
    the (states, entries, entries) weighted sum of the negative Hessians."""


def create_score_function(emissions: Emissions) -> ScoreFunction | None:
    """Return None if there is no closed form. A subclass may have another density."""
    if type(emissions) is Poisson:
        return _create_poisson_scores(emissions.expected)
    if type(emissions) is Categorical:
        return _create_categorical_scores(emissions.probabilities)
    if type(emissions) is Gaussian and "variances" in emissions.parameters:
        means = emissions.expected
        return _create_gaussian_scores(means, emissions.variances.reshape(means.shape))
    return None


def _create_poisson_scores(rates: Floats) -> ScoreFunction:
    def compute_derivatives(encoded: Array, weights: Floats) -> tuple[Floats, Floats]:
        is_observed = ~np.isnan(encoded)
        counts = np.where(is_observed, encoded, 0.0)
        scores = (counts[:, None] - rates) * is_observed[:, None]
        return scores, _build_diagonals(weights.T @ counts)

    return ScoreFunction(rates, compute_derivatives)


def _create_categorical_scores(probabilities: Floats) -> ScoreFunction:
    def compute_derivatives(encoded: Array, weights: Floats) -> tuple[Floats, Floats]:
        indicators = (encoded == np.arange(probabilities.shape[1])).astype(np.float64)
        scores = np.broadcast_to(indicators[:, None], (len(encoded), *probabilities.shape))
        return scores, _build_diagonals(weights.T @ indicators)

    return ScoreFunction(probabilities, compute_derivatives)


def _create_gaussian_scores(means: Floats, variances: Floats) -> ScoreFunction:
    deviations, features = np.sqrt(variances), np.arange(means.shape[1])

    def compute_derivatives(encoded: Array, weights: Floats) -> tuple[Floats, Floats]:
        is_counted = ~np.isnan(encoded)[:, None] & (weights[:, :, None] > 0)
        z = np.where(is_counted, (encoded[:, None] - means) / deviations, 0)
        totals, sums, squares = (
            np.einsum("tk,tkd->kd", weights, a) for a in (is_counted, z, z * z)
        )
        information = _build_diagonals(np.hstack([totals, squares - totals / 2]))
        information[:, features, features + len(features)] = sums
        information[:, features + len(features), features] = sums
        return np.concatenate([z, (z * z - is_counted) / 2], axis=2), information

    return ScoreFunction(np.hstack([deviations, variances]), compute_derivatives)


def _build_diagonals(rows: Floats) -> Floats:
    matrices, indices = np.zeros((*rows.shape, rows.shape[1])), np.arange(rows.shape[1])
    matrices[:, indices, indices] = rows
    return matrices
