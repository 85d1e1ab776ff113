"""An unconstrained parameter vector, any value of which satisfies an objective's constraints."""

import numpy as np

from kakure.backends.protocol import UpdateResult
from kakure.core.types import Floats
from kakure.emissions import Emissions
from kakure.fitting.iterates import ModelParameters, OptimizerState
from kakure.fitting.objective import Objective
from kakure.fitting.vector_layout import VectorLayout
from kakure.kernels.recursions.tables import update_rows
from kakure.parameters.domains import POSITIVE, PROBABILITY, RATE, REAL, SIMPLEX
from kakure.transitions.chain import join_arrays

# The Fisher information of one observation per transformed coordinate. The default is 1.
_UNIT_INFORMATION = frozendict({RATE: 4.0, PROBABILITY: 4.0, SIMPLEX: 4.0, POSITIVE: 0.5})


class UnconstrainedSpace:
    """The edge probabilities' square roots, the coefficients and the transformed emissions."""

    def __init__(self, objective: Objective) -> None:
        self._objective, (self._chain, self._emissions) = objective, objective.template
        self._domains = self._emissions.domains
        self._free_edges = objective.transition_constraints.free_mask
        self.layout = VectorLayout(objective.template, objective.learns_emissions)
        self._information = np.full(self.layout.size, 4.0)
        for name, entries in self.layout.emission_slices.items():
            self._information[entries] = _UNIT_INFORMATION.get(self._domains[name], 1.0)
        # Views are built once, because they would take most of the time of a short pass.
        self._vectors, self._weights = np.empty((2, self.layout.size)), np.empty(self.layout.size)
        self._edges, self._compiled = self._vectors[:, self.layout.edge_slice], self._weights.copy()
        self._parameters = self.layout.unpack_emissions(self._vectors[0])
        self._emission_weights = self.layout.unpack_emissions(self._weights)
        self._transformed = [
            (self._domains[name], values, self.layout.unpack_emissions(self._compiled)[name])
            for name, values in self.layout.unpack_emissions(self._vectors).items()
            if self._domains[name] is not REAL
        ]

    def compute_em_vectors(self, iterate: OptimizerState) -> tuple[Floats, Floats]:
        """Return the coordinates before and after an EM update, and the information weights.

        Those are the approximate diagonal of the complete-data information. The next call
        overwrites both arrays.
        """
        layout, vectors, weights = self.layout, self._vectors, self._weights
        if iterate.result and (update := self._emissions.compiled_update):
            vectors[:], counts = iterate.result.vectors, iterate.result.counts
            scales = update.compute_scales(self._parameters)
        else:
            models = iterate.parameters, self._objective.update_parameters(iterate)
            vectors[:] = [
                layout.pack_vector(c.probabilities, c.coefficients, e.parameters) for c, e in models
            ]
            counts, scales = iterate.statistics.counts, iterate.emissions.parameter_scales
        np.sqrt(self._edges, self._edges)
        for domain, values, _ in self._transformed:
            values[:] = domain.to_unconstrained(values)
        occupancy = np.add.reduceat(counts, self._chain.graph.row_offsets[:-1])
        np.multiply(occupancy[layout.entry_states], self._information, weights)
        if self._chain.is_time_varying:
            information = iterate.chain.model.compute_unit_information(iterate.chain).values()
            weights[layout.coefficient_slice] *= join_arrays(information) / 4
        for name, values in self._emission_weights.items():
            if name in scales:
                values /= scales[name] * scales[name]
        return vectors, weights

    def to_compiled(self, vector: Floats, result: UpdateResult) -> Floats:
        """Return the parameters at the coordinates `vector`, as `evaluate_compiled` takes them."""
        edges, compiled = self.layout.edge_slice, self._compiled
        compiled[:], compiled[edges] = vector, result.vectors[0, edges]
        update_rows(self._chain.graph.row_offsets, vector * vector, self._free_edges, compiled)
        for domain, _, values in self._transformed:
            values[:] = domain.from_unconstrained(values)
        return compiled

    def from_vector(self, vector: Floats, template: ModelParameters) -> ModelParameters:
        (chain, emissions), objective = template, self._objective
        new_values = {
            name: self._domains[name].from_unconstrained(values)
            for name, values in self.layout.unpack_emissions(vector).items()
        }
        roots = vector[self.layout.edge_slice]
        chain = objective.transition_constraints.normalize_weights(chain, roots * roots)
        chain = chain.with_coefficients(vector[self.layout.coefficient_slice])
        emissions = replace_free_parameters(emissions, new_values, objective)
        return chain, emissions.apply_bounds(objective.emission_constraints)


def replace_free_parameters(
    emissions: Emissions, new_values: dict[str, Floats], objective: Objective
) -> Emissions:
    """Return the emissions with `new_values` in the entries that are not fixed."""
    if not objective.emission_constraints.fixed:
        return emissions.with_parameters(**new_values) if new_values else emissions
    old_values, merged = emissions.parameters, {}
    free = emissions.build_free_masks(objective.emission_constraints)
    for name, values in new_values.items():
        if emissions.domains[name] is SIMPLEX:
            free_mass, new_mass = (
                (v * free[name]).sum(-1, keepdims=True) for v in (old_values[name], values)
            )
            values = values * free_mass / (new_mass + 1e-300)
        merged[name] = np.where(free[name], values, old_values[name])
    return emissions.with_parameters(**merged)
