"""The k best paths over the input's rows, with the absent time steps maximized out."""

import numpy as np

from kakure.backends.protocol import Problem
from kakure.core.errors import InputError
from kakure.core.types import Integers
from kakure.data.sequences import Sequences, compute_offsets, to_kernel_array
from kakure.data.time_grid import MAX_MATRIX_POWER_STATES
from kakure.emissions import LogLikelihoods
from kakure.inference import alternatives
from kakure.inference.likelihood import compute_log_densities
from kakure.transitions.matrix_powers import multiply_log_matrices
from kakure.transitions.modified import ReplacedModel, build_modified_inputs, get_base_inputs


def find_best_row_paths(problem: Problem, n: int) -> list[tuple[Integers, float]]:
    """Return the n most likely distinct paths through the rows, with their log probabilities."""
    problem, n_requested = _maximize_absent_steps(problem), n
    while True:
        # A second-order state still holds the absent step before it, so some paths repeat.
        paths = alternatives.find_k_best_paths(problem, n_requested)
        distinct: dict[bytes, tuple[Integers, float]] = {}
        for path in paths:
            distinct.setdefault(path[0].tobytes(), path)
        if len(distinct) >= n or len(paths) < n_requested:
            return list(distinct.values())[:n]
        n_requested *= 4


def _maximize_absent_steps(problem: Problem) -> Problem:
    """Return a problem with one step per row. A time gap's matrix is its max-plus product."""
    if (is_present := problem.data.is_present) is None:
        return problem
    if problem.chain.n_states > MAX_MATRIX_POWER_STATES:
        raise InputError(
            f"with absent rows, the limit for the best paths is {MAX_MATRIX_POWER_STATES} states.",
            argument="x",
            hint='Add the rows, or set time_step to "rows".',
        )
    chain, _, data = problem.bind_gap_transitions(uses_max_plus=True)
    inputs, steps = get_base_inputs(chain, data), np.flatnonzero(is_present)
    n_absent = np.diff(steps, prepend=-1) - 1
    rows = np.flatnonzero(n_absent)
    products = chain.compute_matrices(inputs[steps[rows]], is_log_space=True)
    for distance in range(1, n_absent.max() + 1):
        is_in_gap = n_absent[rows] >= distance
        earlier_matrices = chain.compute_matrices(
            inputs[steps[rows[is_in_gap]] - distance], is_log_space=True
        )
        products[is_in_gap] = multiply_log_matrices(
            earlier_matrices, products[is_in_gap], np.maximum
        )
    indices = np.full(data.n_steps, -1)
    indices[steps[rows]] = np.arange(len(rows))
    row_data = Sequences(
        to_kernel_array(compute_log_densities(problem)[steps, : chain.n_model_states], np.float64),
        compute_offsets(data.row_lengths, len(steps)),
        transition_inputs=to_kernel_array(
            build_modified_inputs(chain, data, indices)[steps], np.float64
        ),
    )
    chain = ReplacedModel(chain, products).build_chain()
    return Problem(chain, LogLikelihoods(chain.n_model_states), row_data)
