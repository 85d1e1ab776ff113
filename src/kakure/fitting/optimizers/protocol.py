"""The interface of a local optimizer."""

from typing import Literal, Protocol

from kakure.fitting.iterates import OptimizerState
from kakure.fitting.objective import Objective

type StopReason = Literal["converged", "max_iter", "interrupted", "fell"]


class Optimizer(Protocol):
    """Maximizes an objective from one initial model. Its state remains valid after Ctrl-C."""

    objective: Objective
    iterate: OptimizerState
    history: list[float]
    """The objective value of the initial model, and after each update."""
    stop_reason: StopReason
    """It is "max_iter" for as long as more updates could improve the objective."""

    def run_iterations(self, max_iter: int, tol: float | None) -> OptimizerState:
        """Iterate until `max_iter` updates in total or convergence, and return `iterate`.

        `tol` is the improvement at which the optimizer has converged, or None for no such test.
        """
        ...
