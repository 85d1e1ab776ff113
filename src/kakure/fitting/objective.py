"""The function that a fit maximizes, with its E-step and M-step."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kakure.backends.protocol import CompiledEM, ExpectedStatistics, Problem
from kakure.backends.selection import get_backend
from kakure.core.types import Integers, Mask
from kakure.data.sequences import PartitionedSequences, Sequences
from kakure.emissions import EmissionConstraints, Emissions
from kakure.fitting.checkpoint import Checkpoint
from kakure.fitting.iterates import CompiledState, ModelParameters, OptimizerState
from kakure.inference import decoding, smoothing
from kakure.inference.likelihood import compute_joint_log_probability, compute_log_likelihoods
from kakure.transitions import Chain, ChainConstraints

MIN_USED_OCCUPANCY = 1e-6  # Expected steps.
_MAX_COMPARED_STATES = 64
_NO_FLOATS = np.empty(0)


def _run_e_step(
    data: Sequences,
    chain: Chain,
    emissions: Emissions,
    learns_emissions: bool,
    uses_viterbi_training: bool,
    path: Integers | None,
) -> ExpectedStatistics:
    problem, family = Problem(chain, emissions, data), emissions if learns_emissions else None
    if path is not None:
        return smoothing.compute_path_statistics(
            problem, path, compute_joint_log_probability(problem, path), family
        )
    if uses_viterbi_training:
        return smoothing.compute_path_statistics(
            problem, *decoding.run_viterbi(problem.bind_gap_transitions()), family
        )
    return smoothing.compute_expected_statistics(problem, family)


def _compute_log_likelihood(data: Sequences, chain: Chain, emissions: Emissions) -> float:
    return data.compute_weighted_sum(compute_log_likelihoods(Problem(chain, emissions, data)))


@dataclass(frozen=True)
class Objective:
    """The function that a fit maximizes: its data, constraints and priors."""

    data: PartitionedSequences
    transition_constraints: ChainConstraints
    emission_constraints: EmissionConstraints
    template: ModelParameters
    """Parameters with the fixed values, and with only the structural zeros."""
    n_parameters: int
    learns_emissions: bool = True
    uses_viterbi_training: bool = False
    labeled_path: Integers | None = None  # The state path, if every step has a label.
    checkpoint: Checkpoint | None = None

    @property
    def local_data(self) -> Sequences:
        """`data`, for the callers that need every step in this process."""
        assert isinstance(self.data, Sequences), "The data are on Dask workers."
        return self.data

    @cached_property
    def _compiled_em(self) -> CompiledEM | None:
        """Updates without Python, if the objective is a plain likelihood of local data."""
        (chain, emissions), data = self.template, self.data
        update, constraints = emissions.compiled_update, self.emission_constraints
        if update is None or not isinstance(data, Sequences) or not self.learns_emissions:
            return None
        has_other_inputs = data.weights is not None or data.has_long_gaps_or_missing_lags
        has_other_e_step = self.uses_viterbi_training or self.labeled_path is not None
        if has_other_inputs or has_other_e_step or chain.is_time_varying or self.checkpoint:
            return None
        is_constrained = constraints.fixed or constraints.priors or constraints.min_variance
        if is_constrained or not self.transition_constraints.is_normalization:
            return None
        resolutions = (
            constraints.resolution.spacing_upper_bounds if update.uses_resolutions else _NO_FLOATS
        )
        return get_backend().create_compiled_em(
            Problem(chain, emissions, data), self.transition_constraints.free_mask, resolutions
        )

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_compiled_em"}

    def evaluate_model(self, chain: Chain, emissions: Emissions) -> OptimizerState:
        """Run the E-step. Later updates are compiled for as long as that is possible."""
        em = self._compiled_em
        iterate = em and CompiledState.evaluate_model(em, self.template, chain, emissions)
        return iterate or self.evaluate_general_model(chain, emissions)

    def evaluate_general_model(self, chain: Chain, emissions: Emissions) -> OptimizerState:
        """Run the E-step that handles every case."""

        def compute_statistics() -> ExpectedStatistics:
            return self.data.map_reduce(
                _run_e_step,
                chain,
                emissions,
                self.learns_emissions,
                self.uses_viterbi_training,
                self.labeled_path,
            )

        if self.checkpoint is None:
            statistics = compute_statistics()
        else:
            statistics = self.checkpoint.get_or_compute(chain, emissions, compute_statistics)
        objective_value = statistics.log_likelihood + self.compute_log_prior(chain, emissions)
        return OptimizerState(chain, emissions, statistics, objective_value)

    @np.errstate(under="ignore")  # Tiny weights may underflow, whatever the caller's errstate.
    def update_parameters(self, iterate: OptimizerState, step_size: float = 1) -> ModelParameters:
        """Run the M-step."""
        (chain, emissions), statistics = iterate.parameters, iterate.statistics
        if self.learns_emissions:
            emissions = emissions.update_parameters(
                statistics.emissions, self.emission_constraints, step_size
            )
        chain = self.transition_constraints.update_parameters(
            chain, statistics.counts, statistics.transitions, step_size
        )
        return chain, emissions

    @cached_property
    def weight_scale(self) -> float:
        """The mean weight of a step, at most 1. Tolerances on the objective scale with it."""
        return min(1.0, self.data.n_weighted_steps / self.data.n_steps)

    @cached_property
    def free_emission_masks(self) -> dict[str, Mask]:
        """The emission entries that are neither fixed nor structural zeros."""
        return self.template[1].build_free_masks(self.emission_constraints)

    def compute_log_likelihood(self, chain: Chain, emissions: Emissions) -> float:
        return float(self.data.map_reduce(_compute_log_likelihood, chain, emissions))

    def compute_log_prior(self, chain: Chain, emissions: Emissions) -> float:
        emission_log_prior = (
            emissions.compute_log_prior(self.emission_constraints)
            if self.emission_constraints.priors
            else 0.0
        )
        return self.transition_constraints.compute_log_prior(chain) + emission_log_prior

    def is_symmetric(self, chain: Chain) -> bool:
        """Return whether the objective is invariant under every permutation of the states."""
        indices = np.arange(chain.n_states)
        swap = np.r_[indices[1::-1], indices[2:]]
        return self._is_invariant_under(chain, np.roll(indices, 1)) and self._is_invariant_under(
            chain, swap
        )

    def find_exchangeable_states(self, chain: Chain) -> list[list[int]]:
        """Return groups of states within which any permutation preserves the objective."""
        n = chain.n_states
        if self.is_symmetric(chain):
            return [list(range(n))]
        groups: list[list[int]] = []
        for state in range(n if n <= _MAX_COMPARED_STATES else 0):
            for group in groups:
                swap = np.arange(n)
                swap[[state, group[0]]] = group[0], state
                if self._is_invariant_under(chain, swap):
                    group.append(state)
                    break
            else:
                groups.append([state])
        return groups

    def is_reversal_symmetric(self, chain: Chain) -> bool:
        return self._is_invariant_under(chain, np.arange(chain.n_states)[::-1])

    def _is_invariant_under(self, chain: Chain, order: NDArray[np.intp]) -> bool:
        """Return whether the objective is invariant under the permutation `order` of the states."""
        constraints, graph, data = self.transition_constraints, chain.graph, self.data
        permutation = np.append(order, len(order))
        has_distinct_states = not chain.learns_transitions
        if isinstance(data, Sequences):
            has_distinct_states |= data.state_mask is not None or data.start_weights is not None
        if len(free := constraints.free_coefficients):
            is_symmetric = (chain.reorder_coefficients(free, order) == free).all() and free.any()
            has_distinct_states |= not is_symmetric
        if has_distinct_states:
            return False
        per_state = [
            constraints.min_self_transition,
            *(array for p in self.emission_constraints.priors.values() for array in p),
        ]
        for name, mask in self.emission_constraints.fixed.items():
            per_state += [mask, np.where(mask, self.template[1].parameters[name], 0)]
        per_edge = [constraints.free_mask, constraints.pseudocounts]
        per_edge.append(
            None
            if constraints.has_stationary_start
            else np.where(constraints.free_mask, 0, chain.probabilities)
        )
        edges = graph.find_edges(permutation[graph.sources], permutation[graph.targets])
        return all(a is None or (a[order] == a).all() for a in per_state) and all(
            a is None or (a[edges] == a).all() for a in per_edge
        )

    def find_collapsed_states(self, iterate: OptimizerState) -> tuple[int, ...]:
        if not self.learns_emissions or (iterate.result and iterate.result.is_regular):
            return ()
        assert iterate.statistics.emissions is not None
        n_observed = iterate.statistics.emissions.count_min_observed(iterate.occupancy)
        if self.data.weights is not None:
            n_observed = n_observed * self.data.n_steps / self.data.n_weighted_steps
        return tuple(
            iterate.emissions.find_degenerate_states(self.emission_constraints, n_observed)
            .nonzero()[0]
            .tolist()
        )

    def find_separated_states(self, iterate: OptimizerState) -> tuple[int, ...]:
        chain, emissions = iterate.parameters
        if not (chain.is_time_varying or emissions.n_inputs):
            return ()
        statistics = iterate.statistics
        is_separated = self.transition_constraints.find_separated_states(
            chain, statistics.transitions
        )
        is_separated = chain.sum_to_model_states(is_separated) > 0
        if self.learns_emissions:
            is_separated |= emissions.find_separated_states(
                statistics.emissions, self.emission_constraints
            )
        return tuple(is_separated.nonzero()[0].tolist())
