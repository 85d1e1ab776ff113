"""The fast path of a stream, which filters one observation at a time."""

import numpy as np

from kakure.backends.cpu.operators import get_constant_operator
from kakure.core.types import Floats
from kakure.emissions import Densities
from kakure.kernels.recursions.forward_backward import run_forward
from kakure.kernels.runtime.calls import bind_call, run_call
from kakure.kernels.runtime.program import CallRecorder
from kakure.kernels.simd.blocks import CURSOR_FIELDS, INNER_STEP
from kakure.kernels.simd.vector import LANE_COUNT, LogSumExp
from kakure.transitions import Chain


class SingleStepFilter:
    """One forward step of a constant chain, on preallocated arrays."""

    def __init__(self, chain: Chain, n_features: int) -> None:
        n, width = chain.n_states, -(-chain.n_states // LANE_COUNT)
        # The log densities of the first of two steps are the previous filtered distribution.
        weights, alpha = np.full((2, 2, width, LANE_COUNT), -np.inf)
        self._message, predicted = np.zeros((2, 1, width, LANE_COUNT))
        shifts, scores, self._step_scores = np.zeros((3, 1, 1, LANE_COUNT))
        self._forward_call = bind_call(
            run_forward, get_constant_operator(chain, LogSumExp, False), (), True,
            np.zeros(len(CURSOR_FIELDS), np.int64), np.full_like(shifts, INNER_STEP), weights,
            shifts, self._message, alpha, predicted, scores, self._step_scores,
        )  # fmt: skip
        self._x = np.empty((1, n_features, LANE_COUNT))
        self._model_densities = np.empty((1, chain.n_model_states, LANE_COUNT))
        self._observation_lanes = self._x[0].T
        self._first_lane_densities = self._model_densities[0, :, 0]
        self._previous, self._densities = weights.reshape(2, -1)[:, :n]
        self._densities_by_model_state = self._densities.reshape(-1, chain.n_model_states)
        self._next = alpha[1].reshape(-1)[:n]
        self._emissions: Densities | None = None

    def run_step(
        self, log_filtered: Floats, emissions: Densities, observation: Floats
    ) -> tuple[Floats, Floats, float]:
        """Return the next `log_filtered`, the log densities and the predictive log-likelihood."""
        if emissions is not self._emissions:
            self._emissions, self._density_calls = emissions, CallRecorder()
            emissions.add_density_calls(self._density_calls, self._x, self._model_densities)
        self._observation_lanes[...] = observation
        self._density_calls.replay_calls()
        self._previous[...] = log_filtered
        self._densities_by_model_state[...] = self._first_lane_densities
        densities = self._densities.copy()
        # Subtracting the maximum keeps the digits of `log_filtered` beside huge log densities.
        shift = max(*densities.tolist(), -1e308)
        self._densities -= shift
        self._message.fill(0)
        run_call(self._forward_call)
        return self._next.copy(), densities, self._step_scores.item(1) + shift
