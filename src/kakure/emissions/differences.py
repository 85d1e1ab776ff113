"""Central differences of the expected log density, from which any family's gradient follows."""

import numpy as np

from kakure.core.types import Array, Floats, Integers
from kakure.data.missing_lags import MissingLags
from kakure.emissions.base import Emissions
from kakure.emissions.blocks import ScratchBlock
from kakure.kernels.runtime.program import CallBuilder
from kakure.kernels.simd.blocks import convert_to_block
from kakure.parameters.statistics import WeightedSums


class CentralDifferences:
    """Replaces the emissions in the E-step, to sum (pairs, states) log density differences."""

    def __init__(
        self,
        center: Emissions,
        pairs: list[tuple[Emissions, Emissions]],
        perturbed_states: list[list[Integers]],
    ) -> None:
        """Store the pairs. `perturbed_states[p]` has the states of each direction in pair p."""
        self._center, self._pairs, self._perturbed_states = center, pairs, perturbed_states

    def accumulate_statistics(
        self, statistics: WeightedSums | None, x: Floats, gamma: Floats
    ) -> WeightedSums:
        n = self._center.n_states
        statistics = statistics or WeightedSums(np.zeros((len(self._pairs), n)))
        gamma = gamma[:, :n]
        is_unvisited = ~(gamma > 0)
        with (
            ScratchBlock(len(x), n) as differences,
            ScratchBlock(len(x), n) as subtrahend,
            np.errstate(all="ignore"),
        ):
            for sums, (above, below) in zip(statistics.sums, self._pairs, strict=True):
                above.compute_log_densities(x, differences)
                below.compute_log_densities(x, subtrahend)
                differences -= subtrahend
                np.copyto(differences, 0, where=is_unvisited)
                sums += np.einsum("tkl,tkl->k", gamma, differences)
        return statistics

    def add_statistics_calls(self, builder: CallBuilder, x: Floats, gamma: Floats) -> WeightedSums:
        return builder.add_python_reduction(self.accumulate_statistics, x, gamma)

    def accumulate_step_statistics(
        self, statistics: WeightedSums | None, encoded: Array, gamma: Floats
    ) -> WeightedSums:
        x = convert_to_block(encoded, encoded[-1])
        return self.accumulate_statistics(statistics, x, convert_to_block(gamma, 0.0))

    def accumulate_missing_lag_statistics(
        self, statistics: WeightedSums, missing_lags: MissingLags, counts: Floats
    ) -> WeightedSums:
        """Perturb one state at a time, as these densities depend on two states' parameters."""
        for sums, pair, states in zip(
            statistics.sums, self._pairs, self._perturbed_states, strict=True
        ):
            for direction_states in states:
                above, below = (
                    self._compute_pair_densities(emissions, direction_states, missing_lags)
                    for emissions in pair
                )
                with np.errstate(invalid="ignore"):
                    sums[direction_states[0]] += np.sum(counts * (above - below), where=counts > 0)
        return statistics

    def _compute_pair_densities(
        self, perturbed: Emissions, states: Integers, missing_lags: MissingLags
    ) -> Floats:
        """Return the missing-lag log densities with only `states` perturbed."""
        parameters = {name: values.copy() for name, values in self._center.parameters.items()}
        for name, values in perturbed.parameters.items():
            parameters[name][states] = values[states]
        emissions = self._center.with_parameters(**parameters)
        maxima, log_factors = emissions.compute_missing_lag_densities(missing_lags)
        return np.asarray(maxima[:, None] + log_factors)
