"""The k best paths and posterior samples, by backtracking through the stored forward pass."""

import heapq
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from kakure.backends.cpu.execution import NO_ARRAY
from kakure.backends.cpu.passes import RecursionProgram
from kakure.backends.cpu.solve import Attempt, Solver, merge_by_step
from kakure.backends.protocol import TIE_TOLERANCE, Problem, check_cell_count
from kakure.core.types import Floats, Integers
from kakure.data.sequences import to_kernel_array
from kakure.kernels.recursions import alternative_paths
from kakure.kernels.runtime.worker import BACKWARD, REDUCE
from kakure.kernels.simd.vector import LANE_COUNT, SumProduct

_BATCH_FLOATS = 2**17
_MAX_TIME_PARALLEL_PATHS = 16


class _ForwardTable:
    """The alphas of every step, stored for repeated backtracking or backward sampling."""

    def __init__(self, attempt: Attempt) -> None:
        self._chain, _, self._data = attempt.problem
        check_cell_count("x", self._chain.n_states, "states", self._data.n_steps)
        self.starts, self.sources, _ = self._chain.incoming_edges
        self.alphas = np.empty((self._data.n_steps, self._chain.n_states))
        self.score = self._data.compute_weighted_sum(attempt.run_query(_add_alphas, self.alphas))
        self.is_last = np.zeros(self._data.n_steps, np.bool_)
        self.is_last[self._data.offsets[1:] - 1] = True

    def iterate_batches(self, stop: int, width: int) -> Iterator[tuple[int, int, Floats]]:
        """Yield (first, stop, outgoing log weights) in reverse, for `width` floats per step."""
        chain, inputs = self._chain, self._data.transition_inputs
        batch_size = max(
            16, _BATCH_FLOATS // max(width, chain.is_time_varying * chain.graph.n_columns)
        )
        for end in range(stop, 0, -batch_size):
            first, next_inputs = max(end - batch_size, 0), None
            if chain.is_time_varying and inputs is not None:
                next_inputs = inputs.take(np.arange(first, end) + 1, axis=0, mode="clip")
            yield first, end, chain.compute_incoming_log_weights(next_inputs)


def _add_alphas(program: RecursionProgram, out: Floats) -> None:
    program.add_forward_pass(normalizes=True)
    program.add_scatter(program.add_block(program.alpha), out)


def _sample_time_parallel(attempt: Attempt, uniforms: Floats) -> Integers:
    """Sample a path for each (steps, 1) array of `uniforms`. The backward message is their states.

    A step uses the same uniform variate whenever it is recomputed, so a path from an estimated
    state soon merges with the true one, and chunk boundaries are corrected as for Viterbi.
    """
    program, out = attempt.create_program(len(uniforms)), np.empty(uniforms.shape, np.int64)
    program.add_forward_pass()
    transitions_transposed = np.exp(program.chain.log_transitions_transposed)
    scratch = program.allocate_scratch(1, program.chain.n_states, LANE_COUNT)
    for index, (variates, states) in enumerate(zip(uniforms, out, strict=True)):
        program.stage = BACKWARD
        path = program.add_gather(variates)
        program.add_call(
            alternative_paths.sample_backward_time_parallel, transitions_transposed, program.cursor,
            program.position_flags, program.alpha, index, program.backward_message, path, scratch,
        )  # fmt: skip
        program.stage = REDUCE
        program.add_scatter(path, states)
    attempt.run_program(program, NO_ARRAY)
    return out[:, :, 0]


def sample_paths(solver: Solver, problem: Problem, n: int, rng: np.random.Generator) -> Integers:
    """Sample (n, steps) paths from the posterior by forward filtering, backward sampling."""
    chain, _, data = problem
    # Whether chunk boundaries converge depends on the variates, so a retry must reuse them.
    stored_uniforms = (
        to_kernel_array(rng.random((n, data.n_steps, 1)), np.float64)
        if n <= _MAX_TIME_PARALLEL_PATHS
        else None
    )

    def query(attempt: Attempt) -> Integers:
        fixed_uniforms = stored_uniforms if attempt.problem.data is data else None
        is_log_space = attempt.semiring is not SumProduct
        if (
            fixed_uniforms is not None
            and attempt.is_time_parallel
            and chain.prefers_dense
            and not is_log_space
        ):
            return _sample_time_parallel(attempt, fixed_uniforms).T
        table = _ForwardTable(attempt)
        paths, sums = (
            np.empty((n, attempt.problem.data.n_steps), np.int64),
            np.empty(len(table.sources)),
        )
        for first, stop, log_weights in table.iterate_batches(attempt.problem.data.n_steps, n):
            shape = stop - first, n
            uniforms = (
                rng.random(shape)
                if fixed_uniforms is None
                else fixed_uniforms[:, first:stop, 0].T.copy()
            )
            alternative_paths.sample_backward(
                table.starts, table.sources, log_weights if is_log_space else np.exp(log_weights),
                is_log_space, table.is_last, table.alphas, first, uniforms, sums, paths,
            )  # fmt: skip
        return paths.T

    return chain.to_model_states(solver.run_query(problem, query, merge_by_step).T)


def find_k_best_paths(solver: Solver, problem: Problem, n: int) -> list[tuple[Integers, float]]:
    """Return up to n most likely possible paths, with their joint log probabilities."""
    chain = problem.chain

    def query(attempt: Attempt) -> _ForwardTable:
        attempt.underflow_threshold = None  # Its floors would keep only the best path exact.
        return _ForwardTable(attempt)

    table = solver.run_max_plus_query(problem, query)
    return [
        (chain.to_model_states(path), table.score - loss) for path, loss in _rank_paths(table, n)
    ]


def _rank_paths(table: _ForwardTable, n: int) -> list[tuple[Integers, float]]:
    """Return the n best paths, each with its loss in log probability against the best.

    Each path copies an earlier one, deviates from it at some step, and is optimal before that step.
    Its own deviations lie before that step, so no path is found twice.
    """
    n_steps, n_states = table.alphas.shape
    ranked: list[tuple[Integers, float]] = []
    candidates = [(0.0, -1, n_steps, 0)]  # (loss, parent path, step, new state)
    max_loss, deviations = np.inf, np.empty((max(_BATCH_FLOATS, 16 * n_states), 3))
    while candidates and len(ranked) < n:
        loss, parent, step, state = heapq.heappop(candidates)
        path = ranked[parent][0].copy() if ranked else np.empty(n_steps, np.int64)
        path[step : step + 1] = state
        ranked.append((path, loss))
        n_remaining = n - len(ranked)
        for first, stop, log_weights in table.iterate_batches(step, n_states):
            count = alternative_paths.backtrack_with_deviations(
                table.starts, table.sources, log_weights, TIE_TOLERANCE, table.is_last,
                table.alphas, first, stop, max_loss - loss if n_remaining else 0.0, path,
                deviations,
            )  # fmt: skip
            for extra_loss, deviation_step, deviation_state in _select_smallest_rows(
                deviations[:count], n_remaining
            ).tolist():
                heapq.heappush(
                    candidates,
                    (loss + extra_loss, len(ranked) - 1, int(deviation_step), int(deviation_state)),
                )
            if len(candidates) >= 2 * n_remaining > 0:
                candidates = sorted(candidates)[:n_remaining]
                max_loss = candidates[-1][0]
    return ranked


def _select_smallest_rows(rows: Floats, n: int) -> NDArray[np.float64]:
    """Return up to 2n rows, including the n with the smallest first entries."""
    return rows if len(rows) <= 2 * n else rows[rows[:, 0].argpartition(2 * n)[: 2 * n]]
