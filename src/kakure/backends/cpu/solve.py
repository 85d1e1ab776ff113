"""Run a query on the fast path, and again on a safer path where that fails."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kakure.backends.cpu.execution import NO_ARRAY, run_program
from kakure.backends.cpu.passes import RecursionProgram
from kakure.backends.cpu.plan import (
    Plan,
    PlanConfig,
    build_plan,
    has_split_sequences,
    prefers_time_parallel,
)
from kakure.backends.cpu.transfer import estimate_boundaries
from kakure.backends.protocol import Problem, SupportError
from kakure.core.errors import ImpossibleSequenceError, InputError
from kakure.core.types import Array, Floats, Mask
from kakure.data.sequences import Sequences
from kakure.kernels.emissions.missing_values import OUT_OF_SUPPORT
from kakure.kernels.runtime.sweep import NOT_CONVERGED, NOT_FINITE
from kakure.kernels.simd.vector import LogSumExp, MaxPlus, Semiring, SumProduct

type Query[Result] = Callable[[Attempt], Result]
type ProgramBuilder = Callable[..., object]
"""Adds a query's calls to a `RecursionProgram`, given a placeholder for each output."""


class PartialResult[Result](NamedTuple):
    """The result for a subset of the sequences."""

    result: Result
    sequence_mask: Mask
    step_mask: Mask


type Parts[Result] = list[PartialResult[Result]]


class UnderflowError(Exception):
    """Some sequences failed the underflow check."""

    def __init__(self, underflow_mask: Mask) -> None:
        self.underflow_mask = underflow_mask


class BoundaryConvergenceError(Exception):
    """Correcting the chunk boundaries would take longer than the state-parallel layout."""


def is_program_cacheable(data: Sequences) -> bool:
    """Return whether programs would hold none of the data, whose values and offsets are inputs."""
    has_tables = data.state_mask or data.start_weights or data.missing_lags is not None
    return not has_tables and data.transition_inputs is None


class Attempt:
    """A problem with a semiring and a layout, on which a query runs its programs."""

    __slots__ = "is_time_parallel", "problem", "semiring", "solver", "underflow_threshold"

    def __init__(
        self, solver: Solver, problem: Problem, semiring: Semiring, is_time_parallel: bool
    ) -> None:
        self.solver, self.problem = solver, problem
        self.semiring, self.is_time_parallel = semiring, is_time_parallel
        threshold = (
            None if semiring is LogSumExp else problem[0].get_underflow_threshold(problem[2])
        )
        if semiring is MaxPlus and threshold is not None:
            is_needed = is_time_parallel and has_split_sequences(problem, solver.config)
            threshold = threshold if is_needed else None
        self.underflow_threshold = threshold

    def create_program(self, n_paths: int = 0) -> RecursionProgram:
        n_paths = 1 if self.semiring is MaxPlus else n_paths
        arguments = self.semiring, self.is_time_parallel, self.underflow_threshold, n_paths
        return RecursionProgram(self.problem, *arguments)

    def run_query(
        self, build: ProgramBuilder, *outputs: Array, allows_impossible: bool = False
    ) -> Floats:
        """Return `run_program` for the program that `build` makes, which the chain caches."""
        chain, emissions, data = self.problem
        key = (
            build, self.semiring, self.is_time_parallel, self.underflow_threshold,
            data.unchecked_support, data.values.dtype, outputs and outputs[0].dtype,
        )  # fmt: skip
        is_cacheable = is_program_cacheable(data)
        program: Any = chain.backend_cache.get(key) if is_cacheable else None
        if program is None or not program.is_valid_for(emissions, data):
            program = self.create_program()
            build(program, *map(program.add_input, outputs))
            if is_cacheable:
                program.release_problem()
                chain.backend_cache[key] = program
        return self.run_program(program, NO_ARRAY, outputs, allows_impossible)

    def run_program(
        self,
        program: RecursionProgram,
        totals: Floats,
        outputs: tuple[Array, ...] = (),
        allows_impossible: bool = False,
    ) -> Floats:
        """Return each sequence's score, which is finite or, if that is allowed, -inf."""
        problem, solver = self.problem, self.solver
        data, plan = problem[2], build_plan(problem, self.is_time_parallel, program, solver.config)
        if solver.on_attempt:
            solver.on_attempt(plan, self.semiring)
        scores, inputs = np.empty(len(data.offsets) - 1), (data.values, data.offsets, *outputs)
        if not (status := run_program(program, plan, scores, totals, inputs)):
            return scores
        if status == OUT_OF_SUPPORT:
            raise SupportError
        if status == NOT_CONVERGED and (estimates := estimate_boundaries(program, problem, plan)):
            status = run_program(program, plan, scores, totals, inputs, *estimates)
        if status == NOT_CONVERGED:
            raise BoundaryConvergenceError
        if status == NOT_FINITE and np.isnan(scores).any():
            raise UnderflowError(np.isnan(scores))
        if status == NOT_FINITE and not allows_impossible:
            step = self._find_first_impossible_step(program, int(scores.argmin()))
            raise problem.build_impossible_error(step)
        return scores

    def _find_first_impossible_step(self, failed: RecursionProgram, sequence: int) -> int:
        all_data = self.problem.data
        data, _ = all_data.select_sequences(np.arange(all_data.n_sequences) == sequence)
        attempt = Attempt(self.solver, self.problem._replace(data=data), MaxPlus, False)
        program, scores = attempt.create_program(), np.empty((data.n_steps, 1))
        program.log_boundary_weights = failed.log_boundary_weights
        program.add_forward_pass(stores_step_scores=True)
        program.add_scatter(program.step_scores, scores)
        attempt.run_program(program, NO_ARRAY, allows_impossible=True)
        if not (is_impossible := scores[:, 0] == -np.inf).any():
            raise InputError(
                f"the log-likelihood of sequence {sequence} is too far below 0 for a float.",
                argument="x",
                hint="Is the model in other units than the data?",
            )
        return int(all_data.offsets[sequence] + is_impossible.argmax())


@dataclass(frozen=True)
class Solver:
    """Chooses the layout and the semiring of each attempt at a query."""

    config: PlanConfig
    first_semiring: Semiring
    on_attempt: Callable[[Plan, Semiring], None] | None

    def run_query[Result](
        self, problem: Problem, query: Query[Result], merge: Callable[[Parts[Result]], Result]
    ) -> Result:
        """Run `query` with scaled probabilities, and in log space for sequences that underflow."""
        try:
            return self._run_attempts(problem, self.first_semiring, query)
        except UnderflowError as error:
            underflow_mask = error.underflow_mask
        if underflow_mask.all():
            return self._run_attempts(problem, LogSumExp, query)
        parts = []
        for sequence_mask, semiring in (~underflow_mask, SumProduct), (underflow_mask, LogSumExp):
            data, step_mask = problem.data.select_sequences(sequence_mask)
            try:
                result = self._run_on_subset(problem._replace(data=data), semiring, query)
            except ImpossibleSequenceError as error:
                step = int(step_mask.nonzero()[0][error.step])
                raise problem.build_impossible_error(step) from None
            parts.append(PartialResult(result, sequence_mask, step_mask))
        return merge(parts)

    def run_max_plus_query[Result](self, problem: Problem, query: Query[Result]) -> Result:
        """Run `query` with `MaxPlus`. Only split sequences can fail the underflow check."""
        try:
            return self._run_attempts(problem, MaxPlus, query)
        except UnderflowError:
            return query(Attempt(self, problem, MaxPlus, False))

    def _run_on_subset[Result](
        self, problem: Problem, semiring: Semiring, query: Query[Result]
    ) -> Result:
        try:
            return self._run_attempts(problem, semiring, query)
        except UnderflowError:  # Different rounding made another sequence fail the check.
            return self._run_attempts(problem, LogSumExp, query)

    def _run_attempts[Result](
        self, problem: Problem, semiring: Semiring, query: Query[Result]
    ) -> Result:
        """Run `query` in the faster layout, and state-parallel if the boundaries mismatch."""
        if prefers_time_parallel(problem, self.config):
            with suppress(BoundaryConvergenceError):
                return query(Attempt(self, problem, semiring, True))
        return query(Attempt(self, problem, semiring, False))


def merge_by_step(parts: Parts[Array]) -> Array:
    """Merge the parts' arrays, which have a row per step, into one."""
    return _merge_rows([(part.result, part.step_mask) for part in parts])


def merge_by_sequence(parts: Parts[Array]) -> Array:
    return _merge_rows([(part.result, part.sequence_mask) for part in parts])


def _merge_rows(parts: list[tuple[Array, Mask]]) -> Array:
    first, first_mask = parts[0]
    merged = np.empty((len(first_mask), *first.shape[1:]), first.dtype)
    for rows, mask in parts:
        merged[mask] = rows
    return merged
