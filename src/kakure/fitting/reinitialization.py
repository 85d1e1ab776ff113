"""Reinitialize the states that an earlier fit left unused or collapsed.

Such a state has a zero gradient, so a series of warm starts would never recover it.
"""

from itertools import islice

import numpy as np
lazy from scipy.optimize import linear_sum_assignment

from kakure.backends.protocol import Problem
from kakure.core import validation
from kakure.core.errors import ImpossibleSequenceError
from kakure.fitting.iterates import OptimizerState
from kakure.fitting.objective import Objective
from kakure.fitting.optimizers.accelerated_em import AcceleratedEM
from kakure.fitting.search.initialization import Initializer
from kakure.fitting.search.multi_start import MAX_TRIAL_PASSES, TRIAL_TOLERANCE
from kakure.fitting.search.split_merge import SplitMergeProposals
from kakure.inference.smoothing import compute_posteriors

_N_TRIALS = 10
_MIN_OCCUPANCY = 0.5


def reinitialize_degenerate_states(
    objective: Objective, iterate: OptimizerState
) -> OptimizerState | None:
    """Return a better iterate from split-merge proposals, if a state is unused or collapsed."""
    if not (objective.learns_emissions and iterate.chain.order == 1 and iterate.chain.n_states > 1):
        return None
    if (
        iterate.occupancy.min() >= _MIN_OCCUPANCY * objective.weight_scale
        and not objective.find_collapsed_states(iterate)
    ):
        return None
    initializer = Initializer(
        objective, objective.template, validation.create_generator(0, "revival")
    )
    best = iterate
    for parameters in islice(SplitMergeProposals(initializer, iterate), _N_TRIALS):
        try:
            optimizer = AcceleratedEM(objective, *parameters)
        except ImpossibleSequenceError:
            continue
        candidate = optimizer.run_iterations(MAX_TRIAL_PASSES, TRIAL_TOLERANCE)
        is_better = candidate.objective_value > best.objective_value + TRIAL_TOLERANCE
        if is_better and not objective.find_collapsed_states(candidate):
            best = candidate
    return None if best is iterate else _match_states(objective, best, iterate)


def _match_states(objective: Objective, new: OptimizerState, old: OptimizerState) -> OptimizerState:
    """Permute the states of `new` to maximize their posterior overlap with those of `old`."""
    if not objective.is_symmetric(new.chain):
        return new
    old_gamma, new_gamma = (
        compute_posteriors(Problem(*iterate.parameters, objective.local_data))
        for iterate in (old, new)
    )
    order = linear_sum_assignment(np.einsum("ti,tj->ij", old_gamma, new_gamma), maximize=True)[1]
    return objective.evaluate_model(
        new.chain.reorder_states(order), new.emissions.reorder_states(order)
    )
