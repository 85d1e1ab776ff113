"""M-step estimates and log priors that several families use."""

import numpy as np

from kakure.core.errors import InputError
from kakure.core.types import Floats
from kakure.emissions.constraints import EmissionConstraints
from kakure.kernels.recursions import tables
from kakure.kernels.recursions.tables import MIN_EXPECTED_COUNT
from kakure.kernels.runtime.program import IMMEDIATE


def estimate_probabilities(
    counts: Floats, current: Floats, constraints: EmissionConstraints, name: str = "probabilities"
) -> Floats:
    """Return (states, outcomes) rows that sum to 1, from (outcomes, states) `counts`."""
    if name in constraints.priors:
        counts = np.maximum(counts + constraints.priors[name].total.T, 0)
    if name not in constraints.fixed:
        result, counts = np.array(current, order="C"), np.ascontiguousarray(counts)
        IMMEDIATE.add_call(tables.update_outcomes, counts, np.empty(len(current)), result)
        return result
    result, row_offsets = current.copy(), current.shape[1] * np.arange(len(current) + 1)
    tables.update_rows(
        row_offsets, counts.T.flatten(), ~constraints.fixed[name].ravel(), result.ravel()
    )
    return result


def estimate_means(
    name: str, means: Floats, weights: Floats, current: Floats, constraints: EmissionConstraints
) -> Floats:
    """Estimate the mean parameter `name` from (states, features) weighted `means`."""
    if name in constraints.priors:
        prior_total, prior_weight = (
            array.reshape(means.shape) for array in constraints.priors[name]
        )
        weights = weights + prior_weight
        means = means + (prior_total - prior_weight * means) / np.maximum(
            weights, MIN_EXPECTED_COUNT
        )
    return constraints.restore_fixed_entries(
        name, np.where(weights > MIN_EXPECTED_COUNT, means, current.reshape(means.shape)), current
    )


def compute_gamma_log_prior(name: str, values: Floats, constraints: EmissionConstraints) -> float:
    """Return sum(total * log(values) - weight * values): a gamma or (weight 0) Dirichlet prior."""
    if name not in constraints.priors:
        return 0.0
    prior_total, prior_weight = constraints.priors[name]
    return float((prior_total * np.log(np.maximum(values, 1e-300)) - prior_weight * values).sum())


def compute_beta_log_prior(
    name: str, values: Floats, constraints: EmissionConstraints, trials: Floats | int = 1
) -> float:
    """Return the log of a beta prior whose pseudo-observations have `trials` trials each."""
    if name not in constraints.priors:
        return 0.0
    prior_total, prior_weight = constraints.priors[name]
    if (prior_total > prior_weight).any():
        raise InputError(f"{name}: a probability cannot be above 1.", argument="priors")
    logs = np.log(np.maximum([values, 1 - values], 1e-300))
    return float((trials * (prior_total * logs[0] + (prior_weight - prior_total) * logs[1])).sum())
