"""Filtering that resumes from a state distribution, for streams and forecasts.

The distribution is kept as log P(state | past observations), so no state underflows. It enters the
recursion as an extra first step whose log densities are the distribution itself.
"""

import numpy as np
from numpy.typing import ArrayLike

from kakure.backends.protocol import FilterResult, Problem
from kakure.backends.selection import get_backend
from kakure.core.errors import InputError
from kakure.core.types import Floats, Integers
from kakure.data.sequences import Sequences, compute_offsets, to_kernel_array
from kakure.emissions import LogLikelihoods
from kakure.transitions import Chain
from kakure.transitions.per_step import validate_matrices


def build_resumed_problem(
    chain: Chain,
    log_filtered: Floats | None,
    densities: Floats,
    inputs: Floats | None,
    powers: Integers | None = None,
    log_factors: Floats | None = None,
) -> Problem:
    """Return a problem of `log_filtered` and then the new steps. None starts a sequence."""
    if log_filtered is None:
        table = np.vstack([chain.log_boundary_weights[0] + densities[0], densities[1:]])
    else:
        table = np.vstack([log_filtered, densities])
        inputs = None if inputs is None else np.vstack([inputs[:1], inputs])
        powers = None if powers is None else np.append(1, powers)
    data = Sequences(
        to_kernel_array(table, np.float64),
        compute_offsets(None, len(table)),
        transition_powers=powers,
    )
    data.transition_inputs = None if inputs is None else to_kernel_array(inputs, np.float64)
    problem = Problem(chain.without_boundaries, LogLikelihoods(chain.n_states), data)
    if log_factors is None:
        return problem
    indices = np.arange(len(table)) - (log_filtered is not None)
    return problem.bind_gap_transitions().weight_transitions(indices, log_factors)


def build_resumed_transition_inputs(
    chain: Chain, data: Sequences, matrices: ArrayLike | None
) -> Floats | None:
    """Return the inputs of steps that continue a sequence, so the first matrix applies too."""
    if matrices is None:
        return data.transition_inputs
    repeated = np.asarray(matrices)[[data.get_row_index(0)] * 2]
    try:
        first = validate_matrices(
            repeated, chain.n_states, Sequences(np.empty(2), np.array([0, 2]))
        )[1]
    except InputError:
        reason = "the first matrix's rows are not probabilities that sum to 1."
        raise InputError(reason, argument="transitions") from None
    return np.vstack([first, np.asarray(data.transition_inputs)[1:]])


def run_resumed_filter(
    problem: Problem, n_new: int, requires_log_space: bool = False
) -> FilterResult:
    """Filter the last `n_new` steps of a resumed problem, in log space if underflow is possible."""
    result = get_backend().run_filter(problem.bind_gap_transitions(), requires_log_space)
    return FilterResult(result.alphas[-n_new:], result.is_log_space, result.scores[-n_new:])
