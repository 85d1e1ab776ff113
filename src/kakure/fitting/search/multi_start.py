"""Multi-start search, from new initial models and split-merge proposals of the best fit.

Termination depends only on the results, never on a clock or the threads, so a seed always gives the
same fit.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import count, tee
from threading import Event, current_thread

import numpy as np

from kakure.backends.selection import get_backend
from kakure.core.errors import ImpossibleSequenceError
from kakure.core.threads import get_threads, map_ahead
from kakure.fitting.iterates import ModelParameters
from kakure.fitting.objective import Objective
from kakure.fitting.optimizers.accelerated_em import AcceleratedEM
from kakure.fitting.search.initialization import Initializer
from kakure.fitting.search.optima import DUPLICATE_TOLERANCE, LocalOptimum, OptimumSet
from kakure.fitting.search.split_merge import SplitMergeProposals

_N_INITIAL_STARTS = 6
MAX_TRIAL_PASSES = 60
# Stop a trial if best_objective - objective > _PRUNING_HORIZON * last_improvement.
_PRUNING_HORIZON = 12
_MAX_COST_NS = 2e10  # The planner's estimate of the cost after which no trial is started.
_MIN_PARALLEL_PASS_NS = 60_000  # Shorter passes would mostly wait for the GIL.
_MAX_PARALLEL_PARAMETERS = 50_000  # Each running trial holds many copies of them.
# Differences in the objective:
TRIAL_TOLERANCE = 0.02  # A trial has converged when a cycle improves by at most this.
_EQUIVALENCE_TOLERANCE = 0.3  # Optima this close are equally good.
CANDIDATE_MARGIN = 15  # An optimum this close to the best suggests that others exist.


def _split_generator(rng: np.random.Generator) -> np.random.Generator:
    return np.random.default_rng(rng.integers(2**63))


class MultiStartSearch:
    """Call `run_search`, and then read `optima`."""

    def __init__(
        self,
        objective: Objective,
        template: ModelParameters,
        rng: np.random.Generator,
        max_iter: int,
        progress: Callable[[float], None],
    ) -> None:
        self._initializer, self._rng = Initializer(objective, template, _split_generator(rng)), rng
        self._max_iter, self._progress = max_iter, progress
        pass_cost = 3 * get_backend().estimate_step_cost_ns(*template) * objective.data.n_steps
        self._max_passes = _MAX_COST_NS / pass_cost
        is_parallel = (
            pass_cost > _MIN_PARALLEL_PASS_NS and objective.n_parameters < _MAX_PARALLEL_PARAMETERS
        )
        self._n_threads = get_threads() if is_parallel else 1
        self.optima, self.n_starts, self._n_passes = OptimumSet(), 0, 0
        self.current_optimizer: AcceleratedEM | None = None
        self._unused_models = tee(self._initializer, 1)[0]

    def run_search(self) -> None:
        objective = self._initializer.objective
        skips_restarts = (
            self._initializer.n_states == 1 or objective.local_data.has_label_for_every_state
        )
        n_initial = (
            2 if skips_restarts and self._initializer.n_components == 1 else _N_INITIAL_STARTS
        )
        with closing(self._run_trials([False] * n_initial, None)) as improvements:
            for i, _ in enumerate(improvements):
                self._progress(0.3 * (i + 1) / _N_INITIAL_STARTS)
                if i and self._n_passes > self._max_passes:
                    break
        if not self.optima:  # The data are impossible. This raises an error with the location.
            optimizer = AcceleratedEM(objective, *next(self._unused_models))
            self.optima.add_optimum(LocalOptimum(optimizer))
        third_best = sorted(
            optimum.scaled_objective for optimum in self.optima for _ in range(optimum.n_starts)
        )[-3:][0]
        n_failures = 0
        while not skips_restarts and n_failures < self._get_max_failed_restarts():
            n_failures = self._search_until_improved(third_best, n_failures)

    def _search_until_improved(self, third_best: float, n_failures: int) -> int:
        """Run trials that derive from the best optimum, and return the new count of failures."""
        best = self.optima[0]
        period = 3 if best.scaled_objective - third_best < CANDIDATE_MARGIN else 6
        period = period if self._initializer.objective.local_data.state_mask is None else 1
        is_proposal = (index % period > 0 for index in count(self.n_starts))
        with closing(self._run_trials(is_proposal, best)) as improvements:
            for improvement in improvements:
                n_failures += 1
                if improvement > DUPLICATE_TOLERANCE:
                    return 0 if improvement > _EQUIVALENCE_TOLERANCE else n_failures // 2
                if n_failures >= (max_failures := self._get_max_failed_restarts()):
                    break
                self._progress(0.3 + 0.6 * n_failures / max_failures)
        return n_failures

    def _run_trials(
        self, is_proposal: Iterable[bool], best: LocalOptimum | None
    ) -> Generator[float]:
        """Yield each trial's improvement on the best optimum.

        Later trials run ahead on other threads. Those that are discarded leave no trace: proposals
        have their own random generator, and unused initial models are kept.
        """
        models, proposal_rng = tee(self._unused_models, 1)[0], _split_generator(self._rng)
        iterate, is_cancelled = best.optimizer.iterate if best else None, Event()
        target = best.scaled_objective if best and not best.is_degenerate else None

        def generate_proposals() -> Iterator[ModelParameters]:
            assert iterate is not None
            yield from SplitMergeProposals(self._initializer.with_generator(proposal_rng), iterate)

        def run_trial(
            item: tuple[bool, ModelParameters],
        ) -> tuple[bool, AcceleratedEM | None, bool]:
            try:
                optimizer = AcceleratedEM(self._initializer.objective, *item[1])
            except ImpossibleSequenceError:
                return item[0], None, False
            if current_thread() is thread:
                self.current_optimizer = optimizer
            return item[0], optimizer, self._optimize_with_pruning(optimizer, target, is_cancelled)

        thread, proposals = current_thread(), generate_proposals()
        items = ((flag, next(proposals if flag else models)) for flag in is_proposal)
        try:
            with closing(map_ahead(run_trial, items, self._n_threads)) as results:
                for was_proposal, optimizer, is_kept in results:
                    if not was_proposal:
                        next(self._unused_models)
                    self.n_starts += 1
                    self._n_passes += optimizer.n_passes if optimizer else 0
                    yield (
                        self.optima.add_optimum(LocalOptimum(optimizer))
                        if optimizer and is_kept
                        else 0.0
                    )
        finally:
            is_cancelled.set()

    def _get_max_failed_restarts(self) -> float:
        """Return the limit on consecutive restarts without improvement. Agreement lowers it."""
        n, best = self._initializer.n_states * self._initializer.n_components, self.optima[0]
        # Small data sets have many spurious optima, so their budget is smaller.
        if self._n_passes > min(self._max_passes, 40 * n * n + n * self._initializer.n_steps / 5):
            return 0
        differences = [
            (abs(best.scaled_objective - optimum.scaled_objective), optimum.n_starts)
            for optimum in self.optima
        ]
        if (
            sum(
                n_starts
                for difference, n_starts in differences
                if difference < _EQUIVALENCE_TOLERANCE
            )
            > 0.6 * self.n_starts
        ):
            return n
        n_close_optima = sum(
            _EQUIVALENCE_TOLERANCE <= difference < CANDIDATE_MARGIN for difference, _ in differences
        )
        return min(5 * n - 4, 40) * (1 + 0.4 * min(n_close_optima, 4))

    def _optimize_with_pruning(
        self, optimizer: AcceleratedEM, target: float | None, is_cancelled: Event
    ) -> bool:
        """Optimize until convergence or the `target` objective. Return False if pruned."""
        while (
            optimizer.run_cycle(TRIAL_TOLERANCE, self._max_iter)
            and optimizer.n_passes < MAX_TRIAL_PASSES
            and not is_cancelled.is_set()
        ):
            if target is None:
                continue
            deficit = target - optimizer.scaled_objective
            is_prunable = optimizer.n_passes > (12 if deficit < CANDIDATE_MARGIN else 4)
            if optimizer.objective.find_collapsed_states(optimizer.iterate) or (
                is_prunable
                and deficit
                > max(_PRUNING_HORIZON * optimizer.last_improvement, DUPLICATE_TOLERANCE)
            ):
                return False
            if (
                0 < deficit < DUPLICATE_TOLERANCE
                and optimizer.last_improvement < 10 * DUPLICATE_TOLERANCE
            ):
                break
        return True
