"""The sums of an E-step, accumulated while each block is in the CPU cache."""

from functools import partial
from typing import NamedTuple

import numpy as np

from kakure.backends.cpu import operators
from kakure.backends.cpu.passes import RecursionProgram
from kakure.backends.cpu.solve import Attempt
from kakure.backends.protocol import Accumulator, ExpectedStatistics
from kakure.core.types import Floats
from kakure.kernels.recursions import counts, posteriors
from kakure.kernels.simd.vector import LANE_COUNT
from kakure.parameters.statistics import Statistics, map_leaves
from kakure.transitions import Chain
from kakure.transitions.compiled import compute_block_statistics


class StatisticPlaceholders[S: Statistics](NamedTuple):
    counts: Floats
    emissions: S | None
    transitions: Statistics | None

    def read_statistics(
        self, program: RecursionProgram, totals: Floats, log_likelihood: float
    ) -> ExpectedStatistics[S]:
        values = map_leaves(partial(program.read_total, totals=totals), tuple(self))
        return ExpectedStatistics(log_likelihood, *values)


def _accumulate_varying_counts(
    chain: Chain, is_sum_product: bool, total: Statistics | None, inputs: Floats, matrices: Floats,
    alpha: Floats, ratio: Floats, edge_counts: Floats,
) -> Statistics | None:  # fmt: skip
    n, graph = chain.n_states, chain.graph
    weights = matrices[:, :-1].reshape(-1, n, graph.row_width, LANE_COUNT)
    ratio = ratio[:, None, :n] if graph.is_complete else ratio[:, graph.row_targets]
    if is_sum_product:
        xi = alpha[:, :n, None] * (weights * ratio)
    else:
        xi, weights = np.exp(alpha[:, :n, None] + ratio + weights), np.exp(weights)
    edge_counts[graph.transition_edges] += graph.from_rows(np.einsum("tijl->ij", xi))
    statistics = compute_block_statistics(chain, inputs, weights, xi)
    return None if statistics is None else statistics.add_to(total)


def _clear_indexed_steps(indices: Floats, gamma: Floats) -> None:
    np.copyto(gamma, 0, where=indices >= 0)


def add_expected_statistics[S: Statistics](
    program: RecursionProgram, accumulator: Accumulator[S] | None
) -> StatisticPlaceholders[S]:
    """Add both passes and the sums."""
    chain, data, graph = program.chain, program.data, program.chain.graph
    operator = program.get_constant_operator(True, may_split=False)
    program.add_forward_pass(stores_predictions=True, stores_observations=accumulator is not None)
    program.add_backward_pass()
    alpha, ratio = program.add_block(program.alpha), program.add_block(program.ratio)
    gamma, edge_counts = program.gamma, program.allocate_sum(graph.n_edges)
    if data.step_weights is not None:
        weights = program.add_gather(data.step_weights)
        program.add_call(posteriors.apply_step_weights, weights, False, gamma)
        program.add_call(posteriors.apply_step_weights, weights, not program.is_sum_product, ratio)
    tiles = operators.get_tiles(graph, True)
    # For a time-varying chain, the kernel counts only the starts and ends.
    starts = tiles.starts[:1] if chain.is_time_varying else tiles.starts
    program.add_call(
        counts.accumulate_edge_counts, operator[0], starts, tiles.sources, operator[4],
        tiles.edge_indices, graph.row_offsets, program.position_flags, alpha, ratio, gamma,
        edge_counts,
    )  # fmt: skip
    emissions = transitions = None
    if chain.is_time_varying:
        transitions = program.add_python_reduction(
            partial(_accumulate_varying_counts, chain, program.is_sum_product),
            program.transition_inputs, program.matrices, alpha, ratio, edge_counts,
        )  # fmt: skip
    if accumulator:
        gamma = program.add_model_state_sums(gamma)
        if data.missing_lags is not None:
            program.add_callback(_clear_indexed_steps, program.add_missing_lag_indices(), gamma)
        emissions = accumulator.add_statistics_calls(program, program.x, gamma)
    return StatisticPlaceholders(edge_counts, emissions, transitions)


def compute_expected_statistics[S: Statistics](
    attempt: Attempt, accumulator: Accumulator[S] | None
) -> ExpectedStatistics[S]:
    program = attempt.create_program()
    placeholders = add_expected_statistics(program, accumulator)
    scores = attempt.run_program(program, totals := np.empty(program.total_size))
    return placeholders.read_statistics(
        program, totals, attempt.problem.data.compute_weighted_sum(scores)
    )
