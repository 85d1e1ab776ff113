"""One-dimensional slices of the objective: whether each has a maximum, and its curvature."""

import math
from typing import NoReturn

import numpy as np

from kakure.core.errors import InputError
from kakure.core.types import Floats, Integers, Mask
from kakure.fitting.iterates import OptimizerState
from kakure.fitting.objective import MIN_USED_OCCUPANCY
from kakure.fitting.uncertainty.parameter_space import EstimateStatus, FreeDirection, ParameterSpace

# A fit this far below the maximum is a third of a standard error from it.
MAX_REMAINING_IMPROVEMENT = 0.05
_NEGLIGIBLE_DECREASE = 1e-3  # A statistically insignificant change in the objective.
_TARGET_DECREASE = 0.01  # Summed over both sides, 0.1 standard errors from the maximum.
_MAX_STEP_ATTEMPTS = 30


def raise_not_converged(improvement: float) -> NoReturn:
    raise InputError(
        "intervals need a maximum of the likelihood, and these parameters are at least "
        f"{improvement:.3g} below one.",
        argument="fit",
        hint="kk.baum_welch can continue from them.",
    )


def scan_likelihood_slices(
    space: ParameterSpace, known_errors: Floats | None = None
) -> tuple[list[EstimateStatus], Floats]:
    """Return each direction's status, and its standard error conditional on all the others.

    A direction with a finite entry in `known_errors` needs no slice.
    """
    objective = space.objective
    iterate = objective.evaluate_model(space.chain, space.emissions)
    maximum = space.evaluate_objective(space.values)
    improvement = (
        space.evaluate_objective(space.to_vector(objective.update_parameters(iterate))) - maximum
    )
    if improvement > MAX_REMAINING_IMPROVEMENT:
        raise_not_converged(improvement)
    entry_statuses = _classify_degenerate_entries(space, iterate)
    statuses = [
        EstimateStatus(int(entry_statuses[direction.increasing_entries].min()))
        for direction in space.directions
    ]
    conditional_errors = np.full(len(statuses), np.nan)
    for i, direction in enumerate(space.directions):
        if statuses[i] != EstimateStatus.ESTIMATED:
            continue
        if known_errors is not None and np.isfinite(known_errors[i]):
            conditional_errors[i] = known_errors[i]
        else:
            statuses[i], conditional_errors[i] = _LikelihoodSlice(
                space, direction, maximum
            ).classify_direction()
    return statuses, conditional_errors


def _classify_degenerate_entries(space: ParameterSpace, iterate: OptimizerState) -> Integers:
    """Return the entry statuses that follow from unused, separated and collapsed states."""
    objective, statistics = space.objective, iterate.statistics
    chain, emissions = iterate.parameters
    status = np.full(len(space.values), EstimateStatus.ESTIMATED)
    is_emission = np.arange(len(status)) >= space.layout.coefficient_slice.stop

    def select_entries(states: Mask) -> Mask:
        return np.isin(space.layout.entry_states, np.flatnonzero(states))

    status[is_emission & select_entries(iterate.occupancy < MIN_USED_OCCUPANCY)] = (
        EstimateStatus.UNDETERMINED
    )
    is_separated = objective.transition_constraints.find_separated_states(
        chain, statistics.transitions
    )
    status[~is_emission & select_entries(is_separated)] = EstimateStatus.UNDETERMINED
    if emissions.n_inputs and objective.learns_emissions:
        is_separated = emissions.find_separated_states(
            statistics.emissions, objective.emission_constraints
        )
        status[is_emission & select_entries(is_separated)] = EstimateStatus.UNDETERMINED
    # A collapsed state's variance floor would determine the errors of all its parameters.
    is_collapsed = is_emission & np.isin(
        space.layout.entry_states, objective.find_collapsed_states(iterate)
    )
    status[is_collapsed] = EstimateStatus.COLLAPSED
    return status


class _LikelihoodSlice:
    """The objective along one free direction through the estimate."""

    def __init__(self, space: ParameterSpace, direction: FreeDirection, maximum: float) -> None:
        self._space, self._direction, self._maximum = space, direction, maximum
        self._value = float(space.values[direction.increasing_entries[0]])
        self._lower_distance, self._upper_distance = space.get_bound_distances(direction)

    def _compute_decrease(self, distance: float) -> float:
        space = self._space
        return self._maximum - space.evaluate_objective(
            space.values + space.build_displacement(self._direction, distance)
        )

    def classify_direction(self) -> tuple[EstimateStatus, float]:
        """Return the direction's status and conditional standard error."""
        if self._lower_distance < math.inf and (status := self._check_bounds()) is not None:
            return status, math.nan
        error = self._estimate_conditional_error()
        return EstimateStatus.UNDETERMINED if math.isnan(error) else EstimateStatus.ESTIMATED, error

    def _check_bounds(self) -> EstimateStatus | None:
        """Return a status if a bound fits as well as the estimate. EM only approaches bounds."""
        to_lower, to_upper, fraction = self._lower_distance, self._upper_distance, 1 - 1e-9
        if to_upper == math.inf:  # Doubling approximates infinity, as for Student's t degrees.
            outward, inward = [-fraction * to_lower, to_lower], 1 - self._value
        elif to_lower <= to_upper:
            outward, inward = [-fraction * to_lower], to_upper / 2
        else:
            outward, inward = [fraction * to_upper], -to_lower / 2
        if all(self._compute_decrease(distance) > _NEGLIGIBLE_DECREASE for distance in outward):
            return None
        return (
            EstimateStatus.BOUNDARY
            if self._compute_decrease(inward) > _NEGLIGIBLE_DECREASE
            else EstimateStatus.UNDETERMINED
        )

    def _estimate_conditional_error(self) -> float:
        """Return the conditional standard error, or NaN if the slice is flat.

        The step size adapts to the objective, so units and offsets do not matter.
        """
        max_step, min_step = (
            min(self._lower_distance, self._upper_distance) / 2,
            4 * math.ulp(self._value),
        )
        step = min(1e-2 * (abs(self._value) or 1), max_step)
        too_short, too_long = 0.0, math.inf
        for _ in range(_MAX_STEP_ATTEMPTS):
            decrease = self._compute_decrease(step) + self._compute_decrease(-step)
            is_short = decrease < _TARGET_DECREASE / 4
            if (
                step >= max_step
                if is_short
                else decrease < 4 * _TARGET_DECREASE or step <= min_step
            ):
                return step / math.sqrt(decrease) if 1e-6 < decrease < math.inf else math.nan
            too_short, too_long = (step, too_long) if is_short else (too_short, step)
            step *= math.sqrt(
                _TARGET_DECREASE
                / min(max(decrease, 1e-6 * _TARGET_DECREASE), 1e6 * _TARGET_DECREASE)
            )
            if not too_short < step < too_long:
                step = math.sqrt(too_short) * math.sqrt(too_long)
            step = min(max(step, min_step), max_step)
        return math.nan
