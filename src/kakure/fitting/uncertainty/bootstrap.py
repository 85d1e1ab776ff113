"""Percentile intervals from a parametric bootstrap."""

import math
from dataclasses import replace

import numpy as np
lazy from scipy.optimize import linear_sum_assignment

from kakure.backends.protocol import Problem
from kakure.cluster import DistributedSequences
from kakure.core import validation
from kakure.core.errors import InputError
from kakure.core.types import Integers
from kakure.fitting.iterates import ModelParameters, OptimizerState
from kakure.fitting.objective import MIN_USED_OCCUPANCY, Objective
from kakure.fitting.optimizers.accelerated_em import AcceleratedEM
from kakure.fitting.uncertainty.information import compute_observed_information
from kakure.fitting.uncertainty.intervals import Estimate, Intervals, validate_level
from kakure.fitting.uncertainty.parameter_space import EstimateStatus, ParameterSpace
from kakure.fitting.uncertainty.sampler import BootstrapSampler
from kakure.inference import decoding
from kakure.model.hmm import HMM
from kakure.parameters.domains import ANGLE

_MAX_REPLICATES = 100_000
_TOLERANCE, _MAX_ITERATIONS = 1e-4, 1000


def compute_bootstrap_intervals(
    model: HMM, objective: Objective | None, n: int, level: float, seed: int | np.random.Generator
) -> Intervals:
    """Refit `n` sampled data sets, and return percentile intervals at `level`."""
    level = validate_level(level)
    rng = validation.create_generator(seed, "bootstrap")
    space = ParameterSpace(model, objective)
    # With fewer replicates, the quantiles would lie beyond the most extreme refits.
    min_replicates = math.ceil(round(2 / (1 - level), 6)) - 1
    validation.validate_integer(f"n, for a level of {level:g}", n, min_replicates, _MAX_REPLICATES)
    fitted = space.chain, space.emissions
    if isinstance(space.objective.data, DistributedSequences):
        raise InputError(
            "a bootstrap needs the data in memory.",
            argument="fit",
            hint="intervals() works on Dask.",
        )
    sampler = BootstrapSampler(Problem(*fitted, space.objective.local_data), rng)
    # Refits start at the estimate, so an undetermined parameter would appear to have no variance.
    statuses = compute_observed_information(space).statuses
    degenerate_states = _find_degenerate_states(
        space.objective, space.objective.evaluate_model(*fitted)
    )
    refits = (_refit_replicate(space, sampler, degenerate_states) for _ in range(n))
    replicates = [space.get_reported_values(refit) for refit in refits if refit]
    if 2 * len(replicates) <= n:
        raise InputError(
            f"a state was unused or collapsed in {n - len(replicates):,} of {n:,} refits, "
            "so the rest would be biased.",
            argument="fit",
            hint="The data are too few for this many states.",
        )
    estimates = {}
    for name, values in space.get_reported_values(fitted).items():
        draws, status = np.stack([refit[name] for refit in replicates], axis=-1), statuses[name]
        status[status == EstimateStatus.NOT_SMOOTH] = EstimateStatus.ESTIMATED
        if model.emissions.domains.get(name) is ANGLE:
            draws = values[..., None] + ANGLE.from_unconstrained(draws - values[..., None])
        with np.errstate(invalid="ignore"):  # An intercept may be -inf.
            covariance_factor = (draws - draws.mean(axis=-1, keepdims=True)) / math.sqrt(
                len(replicates) - 1
            )
            bounds = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], -1, method="weibull")
        status[
            (status == EstimateStatus.ESTIMATED) & ~np.isfinite(covariance_factor).all(axis=-1)
        ] = EstimateStatus.UNDETERMINED
        estimates[name] = Estimate.from_covariance_factor(values, covariance_factor, bounds, status)
    method = f"a parametric bootstrap of {n:,} refits"
    if n_discarded := n - len(replicates):
        method += f", less {n_discarded:,} in which a state was unused or collapsed"
    return Intervals(model, estimates, level, method)


def _find_degenerate_states(objective: Objective, iterate: OptimizerState) -> set[int]:
    return {
        *objective.find_collapsed_states(iterate),
        *np.flatnonzero(iterate.occupancy < MIN_USED_OCCUPANCY).tolist(),
    }


def _refit_replicate(
    space: ParameterSpace, sampler: BootstrapSampler, degenerate_states: set[int]
) -> ModelParameters | None:
    """Sample and refit one data set. Return None if another state becomes degenerate."""
    (data, states), original = sampler.sample_dataset(), space.objective
    path = None if original.labeled_path is None else states
    objective = replace(
        original,
        data=data,
        emission_constraints=replace(original.emission_constraints, data=data),
        labeled_path=path,
    )
    optimizer = AcceleratedEM(objective, space.chain, space.emissions)
    iterate = optimizer.run_iterations(_MAX_ITERATIONS, _TOLERANCE)
    if _find_degenerate_states(objective, iterate) - degenerate_states:
        return None
    problem = Problem(*iterate.parameters, data)
    is_exchangeable = (
        problem.chain.order == 1
        and objective.learns_emissions
        and objective.is_symmetric(space.chain)
    )
    return _align_states(problem, states) if is_exchangeable else problem[:2]


def _align_states(problem: Problem, states: Integers) -> ModelParameters:
    """Undo label switching: permute the states to maximize their overlap with `states`."""
    chain, emissions, _ = problem
    n = chain.n_states
    decoded = decoding.run_viterbi(problem)[0]
    overlaps = np.bincount(states * n + decoded, minlength=n * n).reshape(n, n)
    order = linear_sum_assignment(overlaps + 0.1 * np.eye(n), maximize=True)[1]
    return chain.reorder_states(order), emissions.reorder_states(order)
