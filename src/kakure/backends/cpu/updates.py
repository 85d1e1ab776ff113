"""Whole EM updates in one sweep, by a program that takes the parameters as an input."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from kakure.backends.cpu import operators
from kakure.backends.cpu.execution import NO_ARRAY, run_program
from kakure.backends.cpu.passes import RecursionProgram
from kakure.backends.cpu.plan import Plan, build_plan, prefers_time_parallel
from kakure.backends.cpu.solve import Solver, is_program_cacheable
from kakure.backends.cpu.statistics import add_expected_statistics
from kakure.backends.protocol import ExpectedStatistics, Problem, UpdateResult
from kakure.core.types import Floats, Mask
from kakure.data.sequences import sum_scores
from kakure.emissions.base import CompiledUpdate, UpdateArguments
from kakure.kernels.recursions import tables
from kakure.kernels.recursions.transition_operator import PackedOperator
from kakure.kernels.runtime.sweep import NOT_CONVERGED
from kakure.kernels.runtime.worker import FINISH, SETUP
from kakure.kernels.simd.vector import SumProduct

_MAX_STATE_PARALLEL_STEPS = 50_000  # For more, transfer matrices are worth their Python overhead.
_N_STATE_PARALLEL_UPDATES = 4  # After a failure, before the time-parallel layout is tried again.


class _UpdateProgram(RecursionProgram):
    """Its inputs end with the free edges, the data's resolutions and the `_Result.state`."""

    def __init__(
        self, problem: Problem, is_time_parallel: bool, checks_underflow: bool, is_update: bool
    ) -> None:
        super().__init__(problem, SumProduct, is_time_parallel, 0.0 if checks_underflow else None)
        chain, update = problem.chain, cast(CompiledUpdate[Any], problem.emissions.compiled_update)
        free_edges = self.add_input(np.empty(0, np.bool_))
        self._resolutions, self._state = self.add_input(NO_ARRAY), self.add_input(NO_ARRAY)
        self._operators: dict[tuple[bool, bool], PackedOperator] = {}
        self.size = chain.graph.n_edges + sum(a.size for a in update.parameters.values())
        self._edges, arguments = self._view_vector(update, 0)
        self.table_builder, self.log_boundary_weights = self, self.allocate_table(2, chain.n_states)
        thresholds = self.allocate_table(1)
        self.underflow_thresholds = thresholds if checks_underflow else ()
        with self.use_stage(SETUP):
            self.add_call(
                tables.prepare_transitions, chain.graph.row_offsets, self._edges, chain.has_end,
                checks_underflow, self.log_boundary_weights, thresholds,
            )  # fmt: skip
            self.emissions = update.bind_parameters(self, arguments)
        if is_update:
            self.placeholders = add_expected_statistics(self, self.emissions)
            self.stage, (edges, out) = FINISH, self._view_vector(update, self.size)
            counts, statistics, _ = self.placeholders
            self.add_call(tables.update_rows, chain.graph.row_offsets, counts, free_edges, edges)
            update.add_update_calls(self, statistics, out)
        else:
            self.add_forward_pass()
        self.emissions = problem.emissions
        self.release_problem()

    def _view_vector(
        self, update: CompiledUpdate[Any], offset: int
    ) -> tuple[Floats, UpdateArguments]:
        edges, parameters = self.view_input(self._state, offset, self.chain.graph.n_edges), {}
        offset += self.chain.graph.n_edges
        for name, values in update.parameters.items():
            parameters[name] = self.view_input(self._state, offset, *update.get_table_shape(name))
            offset += values.size
        is_irregular = self.view_input(self._state, 2 * self.size, 1)
        return edges, UpdateArguments(parameters, self._resolutions, is_irregular)

    def get_constant_operator(
        self, is_time_parallel: bool, reverse: bool = False, may_split: bool = True
    ) -> PackedOperator:
        if (key := (is_time_parallel, reverse)) not in self._operators:
            tiles = operators.get_tiles(self.chain.graph, is_time_parallel, reverse)
            weights = self.allocate_table(*tiles.edge_indices.shape)
            with self.use_stage(SETUP):
                self.add_call(tables.take_values, self._edges, tiles.edge_indices, weights)
            self._operators[key] = operators.pack_operator(
                SumProduct, is_time_parallel, tiles, weights, self.chain.n_states
            )
        return self._operators[key]


@dataclass(slots=True)
class _Result:
    program: _UpdateProgram
    state: Floats  # The two `vectors`, and then the flag `UpdateArguments.is_irregular`.
    vectors: Floats
    totals: Floats
    log_likelihood: float
    checks_underflow: bool
    n_state_parallel_updates: int

    @property
    def is_regular(self) -> bool:
        return not self.state[-1]

    @property
    def counts(self) -> Floats:
        return self.totals[: self.program.placeholders.counts.shape[0]]  # They are the first total.

    def read_statistics(self) -> ExpectedStatistics:
        program = self.program
        return program.placeholders.read_statistics(program, self.totals, self.log_likelihood)


class CpuCompiledEM:
    def __init__(
        self, solver: Solver, problem: Problem, free_edges: Mask, resolutions: Floats
    ) -> None:
        self._solver, self._problem, data = solver, problem, problem.data
        self._inputs = data.values, data.offsets, free_edges, resolutions
        self._is_time_parallel = prefers_time_parallel(problem, solver.config)
        self._sweeps: dict[tuple[bool, bool, bool], tuple[_UpdateProgram, Plan]] = {}

    def run_update(self, vector: Floats, previous: UpdateResult | None = None) -> _Result | None:
        return self._run_sweep(vector, cast("_Result | None", previous), is_update=True)

    def run_forward_pass(self, previous: UpdateResult) -> _Result | None:
        last = cast(_Result, previous)
        if (result := self._run_sweep(last.vectors[1], last, is_update=False)) is not None:
            result.program, result.totals, result.state[-1] = (
                last.program,
                last.totals,
                last.state[-1],
            )
        return result

    def _prepare_sweep(self, options: tuple[bool, bool, bool]) -> tuple[_UpdateProgram, Plan]:
        chain, emissions, data = problem = self._problem
        key = _UpdateProgram, options, data.values.dtype
        cache: dict[Any, Any] = chain.backend_cache if is_program_cacheable(data) else {}
        if (program := cache.get(key)) is None or not program.is_valid_for(emissions, data):
            program = cache[key] = _UpdateProgram(problem, *options)
        plan = build_plan(problem, options[0], program, self._solver.config)
        return self._sweeps.setdefault(options, (program, plan))

    def _run_sweep(
        self, vector: Floats, previous: _Result | None, is_update: bool
    ) -> _Result | None:
        checks_underflow = previous is not None and previous.checks_underflow
        n_state_parallel = max(previous.n_state_parallel_updates - 1, 0) if previous else 0
        state, scores = np.empty(2 * len(vector) + 1), np.empty(len(self._inputs[1]) - 1)
        vectors = state[:-1].reshape(2, -1)
        vectors[:], state[-1] = vector, 0
        while True:
            options = self._is_time_parallel and not n_state_parallel, checks_underflow, is_update
            program, plan = self._sweeps.get(options) or self._prepare_sweep(options)
            if self._solver.on_attempt:
                self._solver.on_attempt(plan, SumProduct)
            totals = np.empty(program.total_size)
            status = run_program(program, plan, scores, totals, (*self._inputs, state))
            if not status:
                return _Result(
                    program, state, vectors, totals, sum_scores(scores), checks_underflow,
                    n_state_parallel,
                )  # fmt: skip
            if status == tables.NEEDS_UNDERFLOW_CHECK:
                checks_underflow = True
            elif status == NOT_CONVERGED and len(self._inputs[0]) <= _MAX_STATE_PARALLEL_STEPS:
                n_state_parallel = _N_STATE_PARALLEL_UPDATES
            else:
                return None
