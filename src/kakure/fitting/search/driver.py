"""The search for the best optimum: multi-start on a subsample, then refinement on all data."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from kakure.cluster import DistributedSequences
from kakure.data.sequences import Sequences
from kakure.fitting.iterates import ModelParameters
from kakure.fitting.objective import Objective
from kakure.fitting.optimizers.accelerated_em import AcceleratedEM
from kakure.fitting.search.initialization import smooth_parameters
from kakure.fitting.search.multi_start import (
    CANDIDATE_MARGIN,
    MAX_TRIAL_PASSES,
    TRIAL_TOLERANCE,
    MultiStartSearch,
)
from kakure.fitting.search.optima import LocalOptimum, OptimumSet
from kakure.fitting.search.subsample import select_subsample

_MAX_REFINED_OPTIMA = 3  # Optima of a subsample that are refined on the full data.


class OptimumSearch:
    """Call `run_search`, then `recover_best_result` if it was interrupted. Then read `optima`."""

    def __init__(
        self, objective: Objective, max_iter: int, progress: Callable[[float], None]
    ) -> None:
        self._full_objective, self._max_iter = objective, max_iter
        self._progress, self._completed_fraction = progress, 0.0
        self.optima, self.n_starts = OptimumSet(), 0
        self._current_optimizer: AcceleratedEM | None = None

    @np.errstate(under="ignore")  # Tiny weights may underflow, whatever the caller's errstate.
    def run_search(self, template: ModelParameters, rng: np.random.Generator) -> None:
        objective, data = self._full_objective, self._full_objective.data
        keeps_entire_sequences = template[0].has_end or not template[0].graph.is_connected
        subsample = select_subsample(objective, template[1], keeps_entire_sequences, rng)
        if isinstance(data, DistributedSequences):
            local_objective = replace(
                objective, data=objective.emission_constraints.data, checkpoint=None
            )
            search = partial(_search_on_worker, local_objective, template, rng, self._max_iter)
            steps = subsample or (np.arange(data.n_steps), data.lengths)
            self.optima, self.n_starts = data.run_on_worker(*steps, search)
            for optimum in self.optima:
                optimum.optimizer.objective = local_objective if subsample else objective
        else:  # Variance floors are still those of the full data.
            if subsample:
                sampled_data = objective.local_data.take_subsequences(*subsample)
                objective = replace(objective, data=sampled_data, checkpoint=None)
            self._run_multi_start(
                MultiStartSearch(objective, template, rng, self._max_iter, self._report_progress)
            )
        if subsample:
            self._refine_on_full_data()
        self._refine_candidates()

    def _run_multi_start(self, search: MultiStartSearch) -> None:
        try:
            search.run_search()
        finally:
            self.optima, self.n_starts = search.optima, search.n_starts
            self._current_optimizer = search.current_optimizer

    def recover_best_result(self) -> bool:
        """Put the best result so far first in `optima`. Return whether there is one."""
        optima = [
            *self.optima,
            *([LocalOptimum(self._current_optimizer)] if self._current_optimizer else []),
        ]
        self.optima = OptimumSet(
            optimum for optimum in optima if optimum.optimizer.objective is self._full_objective
        )
        if optima and not self.optima:
            self.optima.add_optimum(
                LocalOptimum(
                    self._restart_on_full_data(
                        max(optima, key=lambda optimum: optimum.rank_key).optimizer
                    )
                )
            )
        return bool(self.optima)

    def _optimize_to_tolerance(
        self, optimizer: AcceleratedEM, tol: float, max_passes: float = np.inf
    ) -> AcceleratedEM:
        self._current_optimizer = optimizer
        optimizer.reset_convergence()
        while optimizer.run_cycle(tol, self._max_iter) and optimizer.n_passes < max_passes:
            self._report_progress(self._completed_fraction + 0.02 * (1 - self._completed_fraction))
        return optimizer

    def _restart_on_full_data(self, optimizer: AcceleratedEM) -> AcceleratedEM:
        """Return an optimizer on the full data, from the smoothed parameters of `optimizer`."""
        return AcceleratedEM(
            self._full_objective,
            *smooth_parameters(self._full_objective, optimizer.iterate.parameters),
        )

    def _refine_on_full_data(self) -> None:
        """Refine the subsample's best optima, and any with other dwell times, on the full data."""
        refined = OptimumSet()
        for optimum in self.optima.select_diverse_optima(
            _MAX_REFINED_OPTIMA, margin=2 * CANDIDATE_MARGIN
        ):
            optimizer = self._optimize_to_tolerance(
                self._restart_on_full_data(optimum.optimizer), TRIAL_TOLERANCE, MAX_TRIAL_PASSES
            )
            refined.add_optimum(LocalOptimum(optimizer, optimum.n_starts))
            self.optima = refined

    def _refine_candidates(self) -> None:
        """Optimize to the final tolerance each optimum that could still become the best."""
        tol = max(
            1e-6,
            1e-9 * self._full_objective.data.n_weighted_steps / self._full_objective.weight_scale,
        )
        finished: list[AcceleratedEM] = []
        while candidates := [
            optimum
            for optimum in self.optima.select_candidates()
            if optimum.optimizer not in finished
        ]:
            candidate = candidates[0]
            refined = LocalOptimum(
                self._optimize_to_tolerance(candidate.optimizer, tol), candidate.n_starts
            )
            if refined.optimizer.stop_reason == "converged" and _has_vanishing_edges(
                refined.optimizer
            ):
                restarted = self._optimize_to_tolerance(
                    self._restart_on_full_data(refined.optimizer), TRIAL_TOLERANCE
                )
                if restarted.scaled_objective > refined.scaled_objective + 1e-3:
                    improved = LocalOptimum(
                        self._optimize_to_tolerance(restarted, tol), candidate.n_starts
                    )
                    refined = max(refined, improved, key=lambda optimum: optimum.rank_key)
            optimizer = refined.optimizer
            while optimizer.is_converged and optimizer.try_boundary_release(self._max_iter, tol):
                refined = LocalOptimum(
                    self._optimize_to_tolerance(optimizer, tol), candidate.n_starts
                )
            self.optima.remove(candidate)
            self.optima.add_optimum(refined)
            finished.append(refined.optimizer)

    def _report_progress(self, fraction: float) -> None:
        self._completed_fraction = max(self._completed_fraction, fraction)
        self._progress(self._completed_fraction)


def _has_vanishing_edges(optimizer: AcceleratedEM) -> bool:
    """Return whether a free edge's expected count is so small that EM would barely raise it."""
    is_free = optimizer.objective.transition_constraints.free_mask
    return bool((optimizer.iterate.statistics.counts[is_free] < 1e-3).any())


def _search_on_worker(
    objective: Objective,
    template: ModelParameters,
    rng: np.random.Generator,
    max_iter: int,
    data: Sequences,
) -> tuple[OptimumSet, int]:
    """Run the search on a Dask worker, and return the optima without their data."""
    search = MultiStartSearch(
        replace(objective, data=data), template, rng, max_iter, lambda fraction: None
    )
    search.run_search()
    for optimum in search.optima:
        optimum.optimizer.objective = objective
    return search.optima, search.n_starts
