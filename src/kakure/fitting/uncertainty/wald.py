"""Wald intervals from the observed information."""

from statistics import NormalDist

import numpy as np

from kakure.core.types import Floats
from kakure.fitting.objective import Objective
from kakure.fitting.uncertainty.information import compute_norms, compute_observed_information
from kakure.fitting.uncertainty.intervals import Estimate, Intervals, validate_level
from kakure.fitting.uncertainty.parameter_space import EstimateStatus, ParameterSpace
from kakure.model.hmm import HMM
from kakure.parameters.domains import ANGLE


def compute_wald_intervals(model: HMM, objective: Objective | None, level: float) -> Intervals:
    level, space = validate_level(level), ParameterSpace(model, objective)
    statuses, factors = compute_observed_information(space)
    lower_bounds = space.unpack_vector(space.lower_bounds)
    upper_bounds = space.unpack_vector(space.upper_bounds)
    estimates = {}
    for name, values in space.get_reported_values((space.chain, space.emissions)).items():
        half_width = compute_critical_value(level) * compute_norms(factors[name])
        if model.emissions.domains.get(name) is ANGLE:  # The interval would cover the circle.
            statuses[name][half_width >= np.pi] = EstimateStatus.UNDETERMINED
        bounds = compute_interval_bounds(
            values, half_width, lower_bounds.get(name, -np.inf), upper_bounds.get(name, np.inf)
        )
        estimates[name] = Estimate.from_covariance_factor(
            values, factors[name], bounds, statuses[name]
        )
    return Intervals(model, estimates, level, "the observed information")


def compute_critical_value(level: float) -> float:
    """Return the half-width of a normal interval at `level`, in standard errors."""
    return -NormalDist().inv_cdf((1 - level) / 2)


def compute_interval_bounds(
    values: Floats, half_width: Floats, lower: Floats | float, upper: Floats | float
) -> Floats:
    """Return `values ± half_width`, on the log scale with one bound or the logit scale with two."""
    shifts = np.array([-half_width, half_width])
    with np.errstate(all="ignore"):  # Each formula is also evaluated where it is invalid.
        below, above = values - lower, upper - values
        log_bounds = lower + below * np.exp(shifts / below)
        odds_against = above / below * np.exp(-shifts / below - shifts / above)
        logit_bounds = lower + (upper - lower) / (1 + odds_against)
        return np.where(
            np.isfinite(upper),
            logit_bounds,
            np.where(np.isfinite(lower), log_bounds, values + shifts),
        )
