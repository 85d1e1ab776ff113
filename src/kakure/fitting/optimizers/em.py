"""The EM optimizer."""

from dataclasses import replace

import numpy as np

from kakure.core.errors import ImpossibleSequenceError
from kakure.emissions import Emissions
from kakure.fitting.iterates import ModelParameters, OptimizerState
from kakure.fitting.objective import Objective
from kakure.fitting.optimizers.boundary import release_boundary
from kakure.fitting.optimizers.protocol import Optimizer, StopReason
from kakure.parameters.domains import REAL
from kakure.transitions import Chain

_MAX_BACKTRACKING_STEPS = 20
_ROUNDING_ULPS = 8  # The error of a weighted mean, which depends on the order of summation.


def _compute_rounding_loss(emissions: Emissions) -> float:
    """Return the log-likelihood lost per step if each location is off by a few ulps.

    It matters when the data's offset is many orders of magnitude larger than their scale.
    """
    parameters, scales = emissions.parameters, emissions.parameter_scales
    errors = (
        _ROUNDING_ULPS * np.spacing(abs(values)) / scales[name]
        for name, values in parameters.items()
        if name in scales and emissions.domains[name] is REAL
    )
    return sum(float(np.square(error).max(axis=0).sum()) / 2 for error in errors)


def _shorten_update(
    objective: Objective, iterate: OptimizerState, updated: ModelParameters, step_size: float
) -> ModelParameters:
    """Scale the update by `step_size`, for the parameters whose statistics are approximate."""
    chain, emissions = updated
    if "counts" in iterate.statistics.approximate_fields:
        weights = (1 - step_size) * iterate.chain.probabilities + step_size * chain.probabilities
        chain = objective.transition_constraints.normalize_weights(chain, weights)
    if "emissions" in iterate.statistics.approximate_fields:
        before, after = iterate.emissions.parameters, emissions.parameters
        emissions = emissions.with_parameters(
            **{n: v + step_size * (after[n] - v) for n, v in before.items()}
        )
    return chain, emissions


class EMOptimizer(Optimizer):
    """EM from one initial model. It can be paused and resumed."""

    def __init__(self, objective: Objective, chain: Chain, emissions: Emissions) -> None:
        self.objective, self.iterate = objective, objective.evaluate_model(chain, emissions)
        self.history = [self.iterate.objective_value]
        self.stop_reason: StopReason = "max_iter"

    def run_iterations(
        self, max_iter: int, tol: float | None, is_final: bool = False
    ) -> OptimizerState:
        """Iterate until `max_iter` updates in total, or until one improves by at most `tol`.

        `is_final` means that no call follows, so that the last E-step can be a forward pass.
        """
        while self.stop_reason == "max_iter" and len(self.history) <= max_iter:
            self._accept_iterate(
                self._compute_next_iterate(is_last=is_final and len(self.history) == max_iter), tol
            )
            if self.is_converged and tol is not None:
                self.try_boundary_release(max_iter, tol)
        return self.iterate

    @property
    def is_converged(self) -> bool:
        return self.stop_reason == "converged"

    def try_boundary_release(self, max_iter: int, tol: float) -> bool:
        """Step off the boundary if that improves by more than `tol`. Return whether it does."""
        iterate = release_boundary(
            self.objective, self.iterate, max(tol, 1e-12 * abs(self.iterate.objective_value))
        )
        return self.resume_from(iterate, max_iter)

    def resume_from(self, iterate: OptimizerState | None, max_iter: int) -> bool:
        """Accept a better `iterate` as an update and reset convergence. Return False for None."""
        if iterate is not None:
            self.stop_reason = "max_iter"
            if len(self.history) <= max_iter:
                self._accept_iterate(iterate, None)
        return iterate is not None

    def _compute_next_iterate(self, is_last: bool = False) -> OptimizerState | None:
        """Return the next iterate, or None if rounding has made the data impossible."""
        if iterate := self.iterate.run_compiled_update(is_last):
            return iterate
        statistics, iterate = self.iterate.statistics, self._evaluate_update(is_last)
        may_overshoot = bool(statistics.transitions or statistics.approximate_fields)
        may_overshoot = may_overshoot or (
            statistics.emissions is not None and statistics.emissions.may_overshoot
        )
        for attempt in range(_MAX_BACKTRACKING_STEPS if may_overshoot else 0):
            baseline = self.iterate.objective_value
            if iterate and iterate.objective_value >= baseline - 1e-13 * abs(
                iterate.objective_value
            ):
                return iterate
            iterate = self._evaluate_update(is_last, 0.25 ** (attempt + 1))
        # A decrease at so small a step size is rounding, magnified by an explosive lag filter.
        return self.iterate if iterate and "emissions" in statistics.approximate_fields else iterate

    def _evaluate_update(self, is_last: bool, step_size: float = 1) -> OptimizerState | None:
        objective = self.objective
        parameters = objective.update_parameters(self.iterate, step_size)
        if step_size != 1:
            parameters = _shorten_update(objective, self.iterate, parameters, step_size)
        try:
            if not is_last or objective.uses_viterbi_training:
                return objective.evaluate_general_model(*parameters)
        except ImpossibleSequenceError:
            return None
        # No update follows, so the forward pass is enough.
        log_likelihood = objective.compute_log_likelihood(*parameters)
        statistics = replace(self.iterate.statistics, log_likelihood=log_likelihood)
        return OptimizerState(
            *parameters, statistics, log_likelihood + objective.compute_log_prior(*parameters)
        )

    def _accept_iterate(self, iterate: OptimizerState | None, tol: float | None) -> None:
        improvement = (
            np.nan if iterate is None else iterate.objective_value - self.iterate.objective_value
        )
        may_decrease = tol is None and improvement > -np.inf
        if iterate is None or not (
            improvement >= 0 or may_decrease or -improvement <= self._estimate_rounding_error()
        ):
            self.stop_reason = "fell"
            return
        self.iterate = iterate
        self.history.append(iterate.objective_value)
        if tol is not None and improvement <= tol:
            self.stop_reason = "converged"

    def _estimate_rounding_error(self) -> float:
        """Return the rounding error of the objective. A near-singular covariance magnifies it."""
        per_step = 1e-5 if self.objective.find_collapsed_states(self.iterate) else 1e-8
        per_step += _compute_rounding_loss(self.iterate.emissions)
        return (
            1e-12 * abs(self.iterate.objective_value)
            + per_step * self.objective.data.n_weighted_steps
        )
