"""The distinct local optima of a search."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kakure.fitting.optimizers.accelerated_em import AcceleratedEM

DUPLICATE_TOLERANCE = 0.05
"""Optima whose objective values differ by less than this are the same optimum."""
_MAX_OTHER_TIME_SCALES = 3


@dataclass(eq=False)
class LocalOptimum:
    """The best optimizer that reached an optimum, and the number of starts that reached it."""

    optimizer: AcceleratedEM
    n_starts: int = 1

    def __post_init__(self) -> None:
        collapsed_states = self.optimizer.objective.find_collapsed_states(self.optimizer.iterate)
        self.is_degenerate = bool(collapsed_states)

    @property
    def scaled_objective(self) -> float:
        return self.optimizer.scaled_objective

    @property
    def rank_key(self) -> tuple[bool, float]:
        """The sort key. Degenerate optima rank last, as their likelihood is unbounded."""
        return not self.is_degenerate, self.scaled_objective

    @property
    def log_mean_dwell_time(self) -> float:
        """The log of the mean number of steps between changes of state."""
        iterate = self.optimizer.iterate
        self_transition_fraction = (
            iterate.statistics.counts[iterate.chain.graph.self_transition_edges].sum()
            / iterate.occupancy.sum()
        )
        return -float(np.log(max(1 - self_transition_fraction, 1e-12)))


class OptimumSet(list[LocalOptimum]):
    """Distinct optima, in decreasing order of `rank_key`."""

    def __init__(self, optima: Iterable[LocalOptimum] = ()) -> None:
        for optimum in optima:
            self.add_optimum(optimum)

    def add_optimum(self, new: LocalOptimum) -> float:
        """Insert or merge `new`, and return the improvement of the best objective value."""
        was_degenerate = not self or self[0].is_degenerate
        previous_best = self[0].scaled_objective if self else -np.inf
        new.optimizer.release_secant_history()
        for optimum in self:
            if (
                optimum.is_degenerate == new.is_degenerate
                and abs(optimum.scaled_objective - new.scaled_objective) < DUPLICATE_TOLERANCE
            ):
                optimum.n_starts += new.n_starts * (optimum.optimizer is not new.optimizer)
                if new.scaled_objective > optimum.scaled_objective:
                    optimum.optimizer = new.optimizer
                break
        else:
            self.append(new)
        self.sort(key=lambda optimum: optimum.rank_key, reverse=True)
        if was_degenerate and not self[0].is_degenerate:
            return np.inf
        return self[0].scaled_objective - previous_best

    def select_candidates(self) -> list[LocalOptimum]:
        """Return the best optimum, and any that are improving fast enough to overtake it."""
        improving = [
            optimum
            for optimum in self[1:3]
            if not optimum.is_degenerate
            and optimum.scaled_objective + 30 * optimum.optimizer.last_improvement
            > self[0].scaled_objective
        ]
        return [self[0], *improving]

    def select_diverse_optima(self, max_count: int, margin: float = np.inf) -> list[LocalOptimum]:
        """Return up to `max_count` optima within `margin`, and any with other dwell times."""
        selected = [
            optimum
            for optimum in self[:max_count]
            if optimum.scaled_objective >= self[0].scaled_objective - margin
        ]
        for optimum in self:
            distance = min(
                abs(optimum.log_mean_dwell_time - other.log_mean_dwell_time) for other in selected
            )
            if (
                not optimum.is_degenerate
                and len(selected) < max_count + _MAX_OTHER_TIME_SCALES
                and distance > np.log(5)
            ):
                selected.append(optimum)
        return selected
