"""The CPU back end. Each method is a query of an `Attempt`, which a `Solver` runs."""

from collections.abc import Callable
from functools import partial, reduce
from operator import iadd

import numpy as np
from numpy.typing import DTypeLike

from kakure.backends.cpu import alternatives, statistics
from kakure.backends.cpu.distinct_rows import find_distinct_rows
from kakure.backends.cpu.execution import NO_ARRAY, run_program
from kakure.backends.cpu.operators import MIN_REMAINDER_STATES
from kakure.backends.cpu.passes import DensityProgram, RecursionProgram
from kakure.backends.cpu.plan import Plan, PlanConfig, StepCosts, build_plan
from kakure.backends.cpu.solve import (
    Attempt,
    PartialResult,
    Parts,
    Solver,
    UnderflowError,
    merge_by_sequence,
    merge_by_step,
)
from kakure.backends.cpu.step_filter import SingleStepFilter
from kakure.backends.cpu.updates import CpuCompiledEM
from kakure.backends.protocol import (
    Accumulator,
    Backend,
    CompiledEM,
    ExpectedStatistics,
    FilterResult,
    Problem,
    StepFilter,
    propagate_impossible_steps,
)
from kakure.core.types import Floats, Integers, Mask
from kakure.data.sequences import to_kernel_array
from kakure.emissions import Emissions
from kakure.emissions.numeric import MIN_COMPACT_DTYPE_SIZE
from kakure.kernels.recursions import backtracking, posteriors
from kakure.kernels.runtime.worker import REDUCE
from kakure.kernels.simd import blocks
from kakure.kernels.simd.vector import LogSumExp, Semiring, SumProduct
from kakure.parameters.statistics import Statistics, map_leaves
from kakure.transitions import Chain


class CpuBackend(Backend):
    """SIMD kernels on a thread pool. No result depends on the number of threads."""

    checks_support = True

    def __init__(
        self,
        config: PlanConfig | None = None,
        *,
        forces_log_space: bool = False,
        on_attempt: Callable[[Plan, Semiring], None] | None = None,
    ) -> None:
        """Take the limits of the plans, and a function to call before each run of a query."""
        self.config = config or PlanConfig()
        self._solver = Solver(
            self.config, LogSumExp if forces_log_space else SumProduct, on_attempt
        )

    def compute_log_densities(self, problem: Problem) -> Floats:
        program, n = DensityProgram(problem), problem.chain.n_model_states
        program.stage, out = REDUCE, np.empty((problem.data.n_steps, n))
        program.add_observations()
        program.add_log_densities(densities := program.allocate_rows(n))
        program.add_call(blocks.scatter_block, densities, program.cursor, out)
        self._run_without_recursion(problem, program)
        return out

    def compute_log_likelihoods(self, problem: Problem) -> Floats:
        return self._solver.run_query(problem, _compute_sequence_scores, merge_by_sequence)

    def run_filter(self, problem: Problem, requires_log_space: bool = False) -> FilterResult:
        chain, _, data = problem

        def query(attempt: Attempt) -> FilterResult:
            is_log_space = attempt.semiring is not SumProduct
            # The underflow check covers the likelihood, not a state that later data may need.
            if not is_log_space and (requires_log_space or attempt.underflow_threshold is not None):
                raise UnderflowError(np.ones(data.n_sequences, np.bool_))
            alphas, scores = np.empty((data.n_steps, chain.n_states)), np.empty((data.n_steps, 1))
            attempt.run_query(_add_filter, alphas, scores, allows_impossible=True)
            return FilterResult(alphas, is_log_space, scores[:, 0])

        return self._solver.run_query(problem, query, lambda parts: parts[0].result)

    def compute_posteriors(
        self, problem: Problem, destination: Floats | None = None
    ) -> tuple[float, Floats]:
        def query(attempt: Attempt) -> tuple[float, Floats]:
            chain, _, data = attempt.problem
            shape = len(data.values), chain.n_model_states
            is_usable = destination is not None and destination.shape == shape
            out = destination if is_usable and destination is not None else np.empty(shape)
            return data.compute_weighted_sum(attempt.run_query(_add_posteriors, out)), out

        return self._solver.run_query(problem, query, _merge_posteriors)

    def compute_statistics[S: Statistics](
        self, problem: Problem, accumulator: Accumulator[S] | None
    ) -> ExpectedStatistics[S]:
        if rows := find_distinct_rows(problem):
            table_problem = rows.build_problem(problem)
            counts = self.compute_statistics(table_problem, accumulator and table_problem.emissions)
            return rows.convert_statistics(counts, accumulator)
        query = partial(statistics.compute_expected_statistics, accumulator=accumulator)
        return self._solver.run_query(
            problem, query, lambda parts: reduce(iadd, [part.result for part in parts])
        )

    def run_viterbi(self, problem: Problem) -> tuple[Integers, float]:
        return self._solver.run_max_plus_query(problem, _find_viterbi_path)

    def find_k_best_paths(self, problem: Problem, n: int) -> list[tuple[Integers, float]]:
        return alternatives.find_k_best_paths(self._solver, problem, n)

    def sample_paths(self, problem: Problem, n: int, rng: np.random.Generator) -> Integers:
        return alternatives.sample_paths(self._solver, problem, n, rng)

    def compute_filtered_probabilities(self, problem: Problem) -> Floats:
        return self._solver.run_query(problem, _compute_filtered_probabilities, merge_by_step)

    def compute_step_scores(self, problem: Problem) -> Floats:
        return self._solver.run_query(problem, _compute_step_scores, merge_by_step)

    def find_most_likely_states(self, problem: Problem) -> Integers:
        return self._solver.run_query(problem, _find_most_likely_states, merge_by_step)

    def sum_path_densities(self, problem: Problem, path: Integers) -> float:
        program = DensityProgram(problem)
        gamma, total = _add_path_posteriors(program, path), program.allocate_sum(1)
        program.add_log_densities(densities := program.allocate_rows(gamma.shape[1]))
        program.add_call(posteriors.sum_expected_densities, densities, gamma, total)
        return float(self._run_without_recursion(problem, program)[0])

    def accumulate_path[S: Statistics](
        self, problem: Problem, path: Integers, accumulator: Accumulator[S]
    ) -> S:
        program = DensityProgram(problem)
        gamma = _add_path_posteriors(program, path)
        placeholders = accumulator.add_statistics_calls(program, program.x, gamma)
        totals = self._run_without_recursion(problem, program)
        result: S = map_leaves(partial(program.read_total, totals=totals), placeholders)
        return result

    def create_step_filter(self, chain: Chain, n_features: int) -> StepFilter:
        return SingleStepFilter(chain, n_features)

    def create_compiled_em(
        self, problem: Problem, free_edges: Mask, resolutions: Floats
    ) -> CompiledEM | None:
        is_supported = self._solver.first_semiring is SumProduct and not find_distinct_rows(problem)
        # With many states, the operators of `compute_statistics` save more than Python costs.
        if not is_supported or problem.chain.n_states >= MIN_REMAINDER_STATES:
            return None
        return CpuCompiledEM(self._solver, problem, free_edges, resolutions)

    def estimate_step_cost_ns(self, chain: Chain, emissions: Emissions) -> float:
        return StepCosts.from_model(chain, emissions).time_parallel

    def _run_without_recursion(self, problem: Problem, program: DensityProgram) -> Floats:
        """Run a program whose steps are independent, and return its totals."""
        plan, data = build_plan(problem, True, program, self.config), problem.data
        totals = np.empty(program.total_size)
        run_program(program, plan, NO_ARRAY, totals, (data.values, data.offsets))
        return totals


def _add_path_posteriors(program: DensityProgram, path: Integers) -> Floats:
    """Load the observations, and return a block with each step's weight at its state in `path`."""
    program.stage, gamma = REDUCE, program.allocate_rows(program.chain.n_model_states)
    program.add_observations()
    states = program.add_gather(to_kernel_array(path[:, None], np.int64))
    program.add_call(posteriors.encode_path_one_hot, states, program.cursor, gamma)
    if (weights := program.data.step_weights) is not None:
        program.add_call(posteriors.apply_step_weights, program.add_gather(weights), False, gamma)
    return gamma


def _compute_sequence_scores(attempt: Attempt) -> Floats:
    return attempt.run_query(RecursionProgram.add_forward_pass, allows_impossible=True)


def _add_filter(program: RecursionProgram, alphas: Floats, scores: Floats) -> None:
    program.ignore_end_probabilities()
    program.add_forward_pass(normalizes=True, stores_step_scores=True)
    program.add_scatter(program.add_block(program.alpha), alphas)
    program.add_scatter(program.step_scores, scores)


def _add_step_scores(program: RecursionProgram, scores: Floats) -> None:
    program.ignore_end_probabilities()
    program.add_forward_pass(stores_step_scores=True)
    program.add_scatter(program.step_scores, scores)


def _compute_step_scores(attempt: Attempt) -> Floats:
    data = attempt.problem.data
    scores = np.empty((data.n_steps, 1))
    totals = attempt.run_query(_add_step_scores, scores, allows_impossible=True)
    propagate_impossible_steps(scores[:, 0], data.offsets, (totals == -np.inf).nonzero()[0])
    return scores[:, 0]


def _add_filtered_probabilities(program: RecursionProgram, out: Floats) -> None:
    program.ignore_end_probabilities()
    program.add_forward_pass(normalizes=True)
    program.add_scatter(program.add_model_state_sums(program.add_probabilities(program.alpha)), out)


def _compute_filtered_probabilities(attempt: Attempt) -> Floats:
    chain, _, data = attempt.problem
    attempt.run_query(
        _add_filtered_probabilities, out := np.empty((data.n_steps, chain.n_model_states))
    )
    return out


def _add_posteriors(program: RecursionProgram, out: Floats) -> None:
    program.add_forward_pass(stores_predictions=True)
    program.add_backward_pass()
    program.add_scatter(program.add_model_state_sums(program.gamma), out)


def _merge_posteriors(parts: Parts[tuple[float, Floats]]) -> tuple[float, Floats]:
    tables = [PartialResult(part.result[1], *part[1:]) for part in parts]
    return sum(part.result[0] for part in parts), merge_by_step(tables)


def _add_viterbi(program: RecursionProgram, path: Integers) -> None:
    program.add_forward_pass()
    program.add_scatter(program.add_backtracking(), path)


def _find_viterbi_path(attempt: Attempt) -> tuple[Integers, float]:
    chain, _, data = attempt.problem
    n_steps = len(data.values)
    # A long path has the smallest dtype that can still index pairs of states.
    dtype: DTypeLike = (
        np.min_scalar_type(-(chain.n_states**2)) if n_steps >= MIN_COMPACT_DTYPE_SIZE else np.int64
    )
    scores = attempt.run_query(_add_viterbi, path := np.empty((n_steps, 1), dtype))
    return chain.to_model_states(path.ravel()), data.compute_weighted_sum(scores)


def _add_most_likely_states(program: RecursionProgram, out: Integers) -> None:
    program.add_forward_pass(stores_predictions=True)
    program.add_backward_pass()
    gamma, path = program.add_model_state_sums(program.gamma), program.allocate_rows(1)
    program.add_call(backtracking.find_posterior_argmax, gamma, program.chain.n_model_states, path)
    program.add_scatter(path, out)


def _find_most_likely_states(attempt: Attempt) -> Integers:
    path = np.empty((attempt.problem.data.n_steps, 1), np.int64)
    attempt.run_query(_add_most_likely_states, path)
    return path.ravel()
