"""EM with quasi-Newton acceleration.

An EM update is the gradient, preconditioned by the complete-data information. The change in the
update between iterates estimates the missing information, which an L-BFGS step accounts for. A step
that would decrease the objective is replaced by a plain EM update.
"""

import math

import numpy as np

from kakure.core.errors import InputError
from kakure.core.types import Floats
from kakure.fitting.iterates import OptimizerState
from kakure.fitting.optimizers.coordinates import UnconstrainedSpace
from kakure.fitting.optimizers.em import EMOptimizer
from kakure.kernels.optimization.quasi_newton import compute_lbfgs_direction

_MAX_PLAIN_EM_RATIO = 0.35  # Use plain EM while successive improvements shrink faster.
_STEPS_PER_CYCLE = 3
_MAX_SECANT_PAIRS = 8
_MIN_TRUST_RADIUS = 4.0


class _SecantHistory:
    """The most recent secant pairs: differences of iterates, and of their EM updates."""

    def __init__(self, space: UnconstrainedSpace) -> None:
        self.space, self._scratch = space, np.empty((2, _MAX_SECANT_PAIRS))
        self._differences = np.empty((2, _MAX_SECANT_PAIRS, space.layout.size))
        self._previous, self._pair_count = np.zeros((2, space.layout.size)), 0

    def compute_step(self, iterate: OptimizerState) -> tuple[Floats, Floats, float]:
        """Return the iterate's vector, an L-BFGS step from it, and its length in EM updates."""
        vectors, weights = self.space.compute_em_vectors(iterate)
        length = compute_lbfgs_direction(
            vectors, weights, self._previous, self._differences, self._pair_count, self._scratch
        )
        self._pair_count += 1
        return vectors[0], vectors[1], length

    def clear_pairs(self) -> None:
        self._pair_count = 1  # The latest iterate begins the next pair.


class AcceleratedEM(EMOptimizer):
    """An EM optimizer that takes quasi-Newton steps once plain EM converges slowly."""

    n_passes = 1
    last_improvement = math.inf
    """The increase of `scaled_objective` in the latest cycle."""
    _trust_radius = _MIN_TRUST_RADIUS  # The maximum step length, in EM updates.
    _secant_history: _SecantHistory | None = None

    @property
    def scaled_objective(self) -> float:
        return self.iterate.objective_value / self.objective.weight_scale

    def run_iterations(
        self, max_iter: int, tol: float | None, is_final: bool = False
    ) -> OptimizerState:
        """Run cycles until `max_iter` updates in total, or until one improves by at most `tol`."""
        while self.run_cycle(-math.inf if tol is None else tol, max_iter):
            pass
        return self.iterate

    def run_cycle(self, tol: float, max_iter: int) -> bool:
        """Take up to `_STEPS_PER_CYCLE` steps. Return whether the optimizer can continue."""
        previous = self.iterate
        for _ in range(_STEPS_PER_CYCLE):
            if self.stop_reason != "max_iter" or len(self.history) > max_iter:
                break
            uses_plain_em = self._secant_history is None and (
                self.objective.uses_viterbi_training or self._is_converging_fast()
            )
            self._accept_iterate(
                self._take_em_step() if uses_plain_em else self._take_quasi_newton_step(),
                (0.1 if uses_plain_em else 1e-6) * tol * self.objective.weight_scale,
            )
        if self.iterate is not previous:
            self.last_improvement = (
                self.iterate.objective_value - previous.objective_value
            ) / self.objective.weight_scale
            if self.last_improvement <= tol and self.stop_reason == "max_iter":
                self.stop_reason = "converged"
        return self.stop_reason == "max_iter" and len(self.history) <= max_iter

    def release_secant_history(self) -> None:
        """Free the memory of the secant pairs."""
        self._secant_history = None

    def reset_convergence(self) -> None:
        """Allow a converged optimizer to continue with a smaller tolerance."""
        if self.stop_reason == "converged":
            self.stop_reason = "max_iter"

    def _is_converging_fast(self) -> bool:
        """Return whether plain EM is still fast, so that extrapolation would not help."""
        if len(self.history) < 4:
            return True
        a, b, c = self.history[-3:]
        return c - b < _MAX_PLAIN_EM_RATIO * (b - a)

    def _take_em_step(self) -> OptimizerState | None:
        self.n_passes += 1
        return self._compute_next_iterate()

    def _take_quasi_newton_step(self) -> OptimizerState | None:
        objective, iterate = self.objective, self.iterate
        secants = self._secant_history = self._secant_history or _SecantHistory(
            UnconstrainedSpace(objective)
        )
        with np.errstate(all="ignore"):
            position, step, length = secants.compute_step(iterate)
            if abs(length - 1) < 0.02:
                return self._take_em_step()
            fraction = min(1, self._trust_radius / (length + 1e-300))
            for step_size in 1.0, 0.3:
                candidate = self._evaluate_vector(secants, position + (fraction * step_size) * step)
                if candidate and candidate.objective_value >= iterate.objective_value:
                    self._trust_radius *= (
                        3 if step_size == 1 and 2 * length > self._trust_radius else 1
                    )
                    return candidate
                self._trust_radius = max(_MIN_TRUST_RADIUS, min(self._trust_radius, length) / 2)
        secants.clear_pairs()
        return self._take_em_step()

    def _evaluate_vector(self, secants: _SecantHistory, vector: Floats) -> OptimizerState | None:
        """Return the iterate at `vector`, or None if its model is invalid or has collapsed."""
        self.n_passes += 1
        iterate, space = self.iterate, secants.space
        result = iterate.result
        if (is_regular := result is not None and result.is_regular) and (
            candidate := iterate.evaluate_compiled(space.to_compiled(vector, result))
        ):
            return candidate
        try:
            chain, emissions = space.from_vector(vector, iterate.parameters)
            candidate = OptimizerState(iterate.chain, emissions, iterate.statistics, math.nan)
            if self.objective.find_collapsed_states(candidate):
                return None
            if result and not is_regular:
                return self.objective.evaluate_model(chain, emissions)
            return self.objective.evaluate_general_model(chain, emissions)
        except InputError, np.linalg.LinAlgError:
            return None
