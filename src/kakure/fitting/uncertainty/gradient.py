"""The gradient of the objective, from one forward-backward pass.

By Fisher's identity it is the posterior expectation of the gradient of log P(states, observations).
The transition term has a closed form. The emission term is the posterior-weighted derivative of
each step's log density, which a central difference gives for any family.
"""

import numpy as np

from kakure.backends.protocol import ExpectedStatistics, Problem
from kakure.core.types import Floats
from kakure.data.sequences import Sequences
from kakure.emissions import Emissions
from kakure.emissions.differences import CentralDifferences
from kakure.fitting.uncertainty.parameter_space import EntryIndices, FreeDirection, ParameterSpace
from kakure.inference import smoothing
from kakure.parameters.statistics import WeightedSums
from kakure.transitions import Chain


def _run_e_step(
    data: Sequences, chain: Chain, emissions: Emissions, differences: CentralDifferences | None
) -> ExpectedStatistics[WeightedSums]:
    return smoothing.compute_expected_statistics(Problem(chain, emissions, data), differences)


class ObjectiveGradient:
    """A callable that returns each directional derivative, times the direction's step size."""

    def __init__(
        self, space: ParameterSpace, directions: list[FreeDirection], step_sizes: Floats
    ) -> None:
        self._space = space
        self.displacements = np.reshape(
            list(map(space.build_displacement, directions, step_sizes, strict=True)),
            (-1, len(space.values)),
        )
        # A state's density depends only on its parameters, so a batch can perturb many states.
        self._emission_indices = [
            i for i, direction in enumerate(directions) if space.is_emission_direction(direction)
        ]
        self._direction_states = [
            np.unique(space.layout.entry_states[directions[i].increasing_entries])
            for i in self._emission_indices
        ]
        self._batch_indices, next_batch = [], np.zeros(space.emissions.n_states, int)
        for states in self._direction_states:
            self._batch_indices.append(int(next_batch[states].max()))
            next_batch[states] = self._batch_indices[-1] + 1
        self._perturbed_states: list[list[EntryIndices]] = [[] for _ in range(next_batch.max())]
        for batch_index, states in zip(self._batch_indices, self._direction_states, strict=True):
            self._perturbed_states[batch_index].append(states)
        self._shifts = np.zeros((next_batch.max(), len(space.values)))
        np.add.at(
            self._shifts,
            np.array(self._batch_indices, int),
            self.displacements[self._emission_indices],
        )

    def _perturb_emissions(self, vector: Floats, shift: Floats) -> tuple[Emissions, Emissions]:
        space = self._space
        return space.build_emissions(vector + shift), space.build_emissions(vector - shift)

    def __call__(self, vector: Floats) -> Floats:
        space, constraints = self._space, self._space.objective.emission_constraints
        chain, emissions = space.from_vector(vector)
        pairs = [self._perturb_emissions(vector, shift) for shift in self._shifts]
        differences = (
            CentralDifferences(emissions, pairs, self._perturbed_states) if pairs else None
        )
        statistics = space.objective.data.map_reduce(_run_e_step, chain, emissions, differences)
        chain_gradient = space.objective.transition_constraints.compute_gradient(
            chain, statistics.counts, statistics.transitions
        )
        derivatives = np.einsum(
            "ae,e->a", self.displacements[:, : len(chain_gradient)], chain_gradient
        )
        for i, batch_index, states in zip(
            self._emission_indices, self._batch_indices, self._direction_states, strict=True
        ):
            assert statistics.emissions is not None
            derivatives[i] = statistics.emissions.sums[batch_index, states].sum() / 2
            if constraints.priors:
                above, below = self._perturb_emissions(vector, self.displacements[i])
                derivatives[i] += (
                    above.compute_log_prior(constraints) - below.compute_log_prior(constraints)
                ) / 2
        return np.asarray(derivatives)
