"""A fit's parameters as one vector, and the directions that its constraints leave free.

The directions are linear in the parameters' own units. At a maximum, standard errors are invariant
under reparameterization, so no nonlinear transform is needed.
"""

from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kakure.core.errors import InputError
from kakure.core.types import Array, Floats, Integers, Mask
from kakure.data.sequences import Sequences
from kakure.emissions import Emissions
from kakure.emissions.scores import create_score_function
from kakure.fitting.iterates import ModelParameters
from kakure.fitting.objective import Objective
from kakure.fitting.vector_layout import VectorLayout
from kakure.inference.model_parts import get_parts
from kakure.model.hmm import HMM
from kakure.parameters.domains import SIMPLEX
from kakure.transitions.chain import prefix_names
from kakure.transitions.per_step import build_per_step_chain
from kakure.transitions.stationary import compute_stationary_distribution

MAX_PARAMETERS = 1000
MAX_CLOSED_FORM_PARAMETERS = 4000
MIN_CLOSED_FORM_PARAMETERS = 50  # With fewer, differences of compiled passes are faster.

type EntryIndices = NDArray[np.intp]


class EstimateStatus(IntEnum):
    """An entry has the highest status among the directions that change it."""

    FIXED = 0
    BOUNDARY = 1
    ESTIMATED = 2
    NOT_SMOOTH = 3
    UNDETERMINED = 4
    COLLAPSED = 5


class FreeDirection(NamedTuple):
    """One free parameter: an entry and its ties, and any entry that decreases to keep a sum."""

    increasing_entries: EntryIndices
    decreasing_entries: EntryIndices


class ParameterSpace:
    """A vector of the edge probabilities, the chain's coefficients and any learned emissions."""

    def __init__(self, model: HMM, objective: Objective | None) -> None:
        self.model, self.objective = model, (objective := _validate_objective(model, objective))
        has_per_step_matrices = (
            isinstance(objective.data, Sequences)
            and objective.data.transition_inputs is not None
            and not get_parts(model).chain.is_time_varying
        )
        self.chain = chain = (
            build_per_step_chain(get_parts(model).chain)
            if has_per_step_matrices
            else get_parts(model).chain
        )
        self.emissions = emissions = model.emissions
        self.layout = VectorLayout((chain, emissions), objective.learns_emissions)
        self.has_closed_form = self._check_closed_form()
        """Whether `louis` computes the information."""
        limit = MAX_CLOSED_FORM_PARAMETERS if self.has_closed_form else MAX_PARAMETERS
        if objective.n_parameters > limit:
            raise InputError(
                f"the model has {objective.n_parameters:,} free parameters, "
                f"and the limit for intervals is {limit:,}.",
                argument="fit",
                hint="kk.baum_welch can fix some of them, with fixed=.",
            )
        self.values = self.to_vector((chain, emissions))
        self.lower_bounds, self.upper_bounds = np.full((2, len(self.values)), [[-np.inf], [np.inf]])
        self.default_statuses = np.full(len(self.values), EstimateStatus.FIXED)
        """Each entry's status if no direction changes it."""
        self.directions = [
            *self._generate_chain_directions(),
            *self._generate_emission_directions(),
        ]

    def _check_closed_form(self) -> bool:
        objective, chain, data = self.objective, self.chain, self.objective.data
        constraints = objective.transition_constraints
        # `louis` has an entry for every pair of states, and for the fixed emission entries.
        n_entries = chain.n_states**2 + self.layout.size - self.layout.coefficient_slice.stop
        return (
            objective.n_parameters >= max(MIN_CLOSED_FORM_PARAMETERS, n_entries / 2)
            and objective.learns_emissions
            and create_score_function(self.emissions) is not None
            and isinstance(data, Sequences)
            and not data.has_long_gaps_or_missing_lags
            and data.start_weights is None
            and not (chain.is_time_varying or chain.is_expanded or chain.has_end)
            and not (constraints.has_stationary_start or objective.emission_constraints.priors)
            and constraints.pseudocounts is None
        )

    def _generate_chain_directions(self) -> Iterator[FreeDirection]:
        constraints, graph = self.objective.transition_constraints, self.chain.graph
        self.lower_bounds[self.layout.edge_slice], self.upper_bounds[self.layout.edge_slice] = 0, 1
        if constraints.min_self_transition is not None:
            self.lower_bounds[graph.self_transition_edges] = constraints.min_self_transition
        for start, stop in pairwise(graph.row_offsets):
            yield from self._generate_simplex_directions(
                start + np.flatnonzero(constraints.free_mask[start:stop])
            )
        entries = self.layout.coefficient_slice.start + np.flatnonzero(
            constraints.free_coefficients
        )
        yield from (FreeDirection(entry, entry[:0]) for entry in entries[:, None])

    def _generate_emission_directions(self) -> Iterator[FreeDirection]:
        emissions, constraints = self.emissions, self.objective.emission_constraints
        free, ties = emissions.build_free_masks(constraints), emissions.tie_indices
        for name, entry_slice in self.layout.emission_slices.items():
            values, domain = emissions.parameters[name], emissions.domains[name]
            is_free = free[name]
            lower, upper = domain.get_bounds(values)
            self.lower_bounds[entry_slice] = lower.ravel()
            self.upper_bounds[entry_slice] = upper.ravel()
            is_at_bound = ((values == lower) | (values == upper)) & ~constraints.fixed.get(
                name, np.False_
            )
            self.default_statuses[entry_slice][is_at_bound.ravel()] = EstimateStatus.BOUNDARY
            entries = np.arange(entry_slice.start, entry_slice.stop).reshape(values.shape)
            if domain is SIMPLEX:
                for row in np.ndindex(values.shape[:-1]):
                    yield from self._generate_simplex_directions(entries[row][is_free[row]])
                continue
            tie_indices, entries = ties.get(name, entries)[is_free], entries[is_free]
            yield from (
                FreeDirection(entries[tie_indices == tie_index], entries[:0])
                for tie_index in np.unique(tie_indices)
            )

    def _generate_simplex_directions(self, entries: EntryIndices) -> Iterator[FreeDirection]:
        """Yield directions for entries with a constant sum. The one with most slack compensates."""
        if len(entries) > 1:
            slack = self.values[entries] - self.lower_bounds[entries]
            self.upper_bounds[entries] = np.minimum(self.lower_bounds[entries] + slack.sum(), 1)
            pivot = entries[[slack.argmax()]]
            yield from (FreeDirection(entry, pivot) for entry in entries[entries != pivot, None])

    def get_bound_distances(self, direction: FreeDirection) -> tuple[float, float]:
        """Return the distances along `direction` to the lower and the upper bound."""
        entry = direction.increasing_entries[0]
        value = self.values[entry]
        return max(value - self.lower_bounds[entry], 0), max(self.upper_bounds[entry] - value, 0)

    def build_displacement(self, direction: FreeDirection, distance: float) -> Floats:
        displacement = np.zeros(len(self.values))
        displacement[direction.increasing_entries] = distance
        displacement[direction.decreasing_entries] = -distance
        return displacement

    def is_emission_direction(self, direction: FreeDirection) -> bool:
        return bool(direction.increasing_entries[0] >= self.layout.coefficient_slice.stop)

    def to_vector(self, parameters: ModelParameters) -> Floats:
        chain, emissions = parameters
        return self.layout.pack_vector(
            chain.probabilities, chain.coefficients, emissions.parameters
        )

    def from_vector(self, vector: Floats) -> ModelParameters:
        template, edges = self.chain, vector[self.layout.edge_slice].copy()
        if self.objective.transition_constraints.has_stationary_start:
            edges[template.graph.start_edges] = compute_stationary_distribution(
                template.to_matrix(edges)
            )
        chain = template.with_probabilities(edges).with_coefficients(
            vector[self.layout.coefficient_slice]
        )
        return chain, self.build_emissions(vector)

    def build_emissions(self, vector: Floats) -> Emissions:
        return self.emissions.with_parameters(**self._unpack_emissions(vector))

    def evaluate_objective(self, vector: Floats) -> float:
        """Return the log-likelihood plus the log prior, or -inf if the model is invalid."""
        try:
            parameters = self.from_vector(vector)
            total = self.objective.compute_log_likelihood(*parameters)
            total += self.objective.compute_log_prior(*parameters)
        except InputError, np.linalg.LinAlgError:
            return -np.inf
        return -np.inf if np.isnan(total) else total

    def _unpack_emissions(self, vector: Array) -> dict[str, Array]:
        return self.layout.unpack_emissions(vector.copy())

    def unpack_vector(self, vector: Array) -> dict[str, Array]:
        """Split per-entry values into arrays in the model's shapes. Absent transitions get 0."""
        arrays, chain = self._unpack_emissions(vector), self.chain
        for name, layout in chain.parameter_layouts.items():
            edge_values = vector[self.layout.edge_slice][layout.edges]
            if name == "transitions" and not chain.learns_transitions:
                continue
            if name == "transitions" and get_parts(self.model).is_sparse:
                arrays[name] = edge_values
                continue
            arrays[name] = array = np.zeros(layout.shape, vector.dtype)
            array[layout.cells] = edge_values.reshape(array[layout.cells].shape)
        return arrays | prefix_names(
            chain.split_coefficients(vector[self.layout.coefficient_slice])
        )

    def get_reported_values(self, parameters: ModelParameters) -> dict[str, Floats]:
        """Return the parameters by name, and the intercepts derived from them."""
        (chain, emissions), arrays = parameters, self.unpack_vector(self.to_vector(parameters))
        if self.objective.learns_emissions:
            arrays |= {name: d.values for name, d in emissions.derived_parameters.items()}
        if exported := chain.export_model():
            arrays |= prefix_names(exported.derived_parameters)
        return arrays

    def compute_entry_statuses(
        self, direction_statuses: list[EstimateStatus]
    ) -> dict[str, Integers]:
        """Return the status of each entry of `get_reported_values`."""
        status, graph = self.default_statuses.copy(), self.chain.graph
        for direction, direction_status in zip(self.directions, direction_statuses, strict=True):
            np.maximum.at(status, np.concatenate(direction), direction_status)
        if self.objective.transition_constraints.has_stationary_start:
            status[self.layout.edge_slice][graph.start_edges] = status[graph.transition_edges].max()
        arrays = self.unpack_vector(status)
        if self.objective.learns_emissions:
            for name, derived in self.emissions.derived_parameters.items():
                arrays[name] = _compute_intercept_statuses(
                    arrays[derived.base_name], arrays[derived.slopes_name]
                )
        if (exported := self.chain.export_model()) and "intercepts" in exported.derived_parameters:
            arrays["transition_intercepts"] = _compute_intercept_statuses(
                self.chain.scatter_transitions(status[graph.transition_edges]),
                arrays["transition_slopes"],
            )
        return arrays


def _compute_intercept_statuses(base_statuses: Integers, slope_statuses: Integers) -> Integers:
    is_infinite: Mask = base_statuses == EstimateStatus.BOUNDARY
    return np.where(
        is_infinite, base_statuses, np.maximum(base_statuses, slope_statuses.max(axis=-1))
    )


def _validate_objective(model: HMM, objective: Objective | None) -> Objective:
    if objective is None:
        raise InputError(
            "a pickled fit does not contain its data.",
            argument="fit",
            hint="kk.baum_welch(fit.model, x), with the options of the first fit, restores them.",
        )
    if objective.uses_viterbi_training:
        raise InputError(
            'intervals need a maximum of the likelihood, not method="viterbi".', argument="fit"
        )
    if (
        model.order > 1
        and len(objective.transition_constraints.free_mask) != get_parts(model).chain.graph.n_edges
    ):
        raise InputError(
            "a second order that was counted from labels is smoothed, and so at no maximum.",
            argument="fit",
            hint="kk.baum_welch(fit.model, x, labels=...) finds one.",
        )
    return replace(objective, checkpoint=None)
