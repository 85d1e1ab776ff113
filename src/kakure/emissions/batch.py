"""Repeated fits of emissions to the same steps, for different posteriors."""

import numpy as np

from kakure.core.types import Floats
from kakure.data.sequences import Sequences
from kakure.emissions.base import Emissions
from kakure.emissions.blocks import ScratchBlock
from kakure.emissions.constraints import EmissionConstraints
from kakure.kernels.simd.blocks import convert_to_block
from kakure.kernels.simd.vector import LANE_COUNT


class ObservationBatch:
    """Data, converted once to the layout that emissions read. `gamma` is (states, steps)."""

    def __init__(self, data: Sequences, constraints: EmissionConstraints) -> None:
        self._block = convert_to_block(data.values, data.values[-1])
        self._weights, self._constraints = data.step_weights, constraints

    def initialize_emissions(
        self, placeholder: Emissions, gamma: Floats, rng: np.random.Generator
    ) -> Emissions:
        """Return initial emissions for `gamma`, ignoring the free parameters of `placeholder`."""
        with self._convert_posteriors(gamma) as block:
            return placeholder.initialize_parameters(self._block, block, self._constraints, rng)

    def update_emissions(self, emissions: Emissions, gamma: Floats) -> Emissions:
        """Return `emissions` after one M-step for `gamma`."""
        with self._convert_posteriors(gamma) as block:
            return emissions.fit_block(self._block, block, self._constraints)

    def _convert_posteriors(self, gamma: Floats) -> ScratchBlock:
        if self._weights is not None:
            gamma = gamma * self._weights.T
        scratch = ScratchBlock(len(self._block), len(gamma))
        n_full_rows, n_remaining = divmod(gamma.shape[1], LANE_COUNT)
        full_rows = gamma[:, : n_full_rows * LANE_COUNT].reshape(len(gamma), -1, LANE_COUNT)
        scratch.block[:n_full_rows] = full_rows.swapaxes(0, 1)
        if n_remaining:
            scratch.block[-1] = 0
            scratch.block[-1, :, :n_remaining] = gamma[:, -n_remaining:]
        return scratch
