"""Move probabilities and rates off the boundary where the gradient points inward.

An EM update multiplies each by a factor, so it cannot leave 0, and near 0 it improves the objective
by less than the tolerance. The factor exceeds 1 exactly where the gradient is positive.
"""

import numpy as np

from kakure.core.errors import ImpossibleSequenceError
from kakure.core.types import Floats, Mask
from kakure.fitting.iterates import ModelParameters, OptimizerState
from kakure.fitting.objective import Objective
from kakure.parameters.domains import SIMPLEX

_NEAR_DISTANCE = 1e-4  # EM may stall if a row's total distance is less.
_PROBE_DISTANCE = 1e-9
_MIN_GROWTH_FACTOR = 1.001
_STEP_SIZES = 10.0 ** -np.arange(1, 7)
_EDGES_KEY = ""  # The key of the chain's probabilities among the emission parameter names.


def release_boundary(
    objective: Objective, iterate: OptimizerState, min_improvement: float
) -> OptimizerState | None:
    """Return an interior iterate that improves on `iterate` by over `min_improvement`, or None."""
    parameters = iterate.parameters
    if not (near_masks := _find_near_boundary(objective, parameters)):
        return None
    try:
        probe = objective.evaluate_model(
            *_shift_inward(objective, parameters, near_masks, _PROBE_DISTANCE)
        )
    except ImpossibleSequenceError:
        return None
    before, after = (
        _compute_distances(objective, candidate)
        for candidate in (probe.parameters, objective.update_parameters(probe))
    )
    inward_masks = {
        name: mask & (after[name] > _MIN_GROWTH_FACTOR * before[name])
        for name, mask in near_masks.items()
    }
    if not any(mask.any() for mask in inward_masks.values()):
        return None
    candidates = (
        _shift_inward(objective, parameters, inward_masks, distance) for distance in _STEP_SIZES
    )
    best = max(
        candidates,
        key=lambda candidate: (
            objective.compute_log_likelihood(*candidate) + objective.compute_log_prior(*candidate)
        ),
    )
    released = objective.evaluate_model(*best)
    return (
        released if released.objective_value > iterate.objective_value + min_improvement else None
    )


def move_off_boundary(objective: Objective, parameters: ModelParameters) -> ModelParameters:
    """Return parameters under which only structural zeros make the data impossible."""
    return _shift_inward(
        objective, parameters, _find_near_boundary(objective, parameters), _NEAR_DISTANCE
    )


def _compute_distances(objective: Objective, parameters: ModelParameters) -> dict[str, Floats]:
    """Return each learned entry's distance from its nearer bound, by parameter name."""
    chain, emissions = parameters
    distances = {_EDGES_KEY: chain.probabilities}
    for name, values in emissions.parameters.items() if objective.learns_emissions else ():
        if (domain := emissions.domains[name]).has_boundary:
            distances[name] = domain.compute_boundary_distances(values)
    return distances


def _find_near_boundary(objective: Objective, parameters: ModelParameters) -> dict[str, Mask]:
    masks = {}
    for name, distances in _compute_distances(objective, parameters).items():
        is_simplex = name != _EDGES_KEY and parameters[1].domains[name] is SIMPLEX
        is_near = distances < _NEAR_DISTANCE / (distances.shape[-1] if is_simplex else 1)
        is_near &= (
            objective.transition_constraints.free_mask
            if name == _EDGES_KEY
            else objective.free_emission_masks[name]
        )
        if is_near.any():
            masks[name] = is_near
    return masks


def _shift_inward(
    objective: Objective, parameters: ModelParameters, masks: dict[str, Mask], distance: float
) -> ModelParameters:
    """Return the parameters with the masked entries at least `distance` from the boundary."""
    chain, emissions = parameters
    new_values = {}
    for name, mask in masks.items():
        if name == _EDGES_KEY:
            weights = np.maximum(chain.probabilities, distance * mask)
            chain = objective.transition_constraints.normalize_weights(chain, weights)
            continue
        old_values, domain, free = (
            emissions.parameters[name],
            emissions.domains[name],
            objective.free_emission_masks[name],
        )
        new_values[name] = values = np.where(
            mask, old_values.clip(distance, domain.high - distance), old_values
        )
        if domain is SIMPLEX:
            free_mass, total = (
                (array * free).sum(axis=-1, keepdims=True) for array in (old_values, values)
            )
            new_values[name] = np.where(
                free, values * (free_mass / np.maximum(total, 1e-300)), old_values
            )
    return chain, emissions.with_parameters(**new_values) if new_values else emissions
