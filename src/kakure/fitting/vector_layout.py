"""The layout of a model's parameters in one vector."""

from collections.abc import Mapping
from itertools import accumulate, pairwise

import numpy as np

from kakure.core.types import Array, Floats
from kakure.fitting.iterates import ModelParameters


class VectorLayout:
    """The edge probabilities, then the chain's coefficients, then any learned emission parameters.

    Accelerated EM transforms the entries to be unconstrained, and the intervals move them along
    linear directions. Both index them through this class.
    """

    def __init__(self, parameters: ModelParameters, learns_emissions: bool) -> None:
        chain, emissions = parameters
        arrays = emissions.parameters if learns_emissions else {}
        sizes = [chain.graph.n_edges, len(chain.coefficients), *(a.size for a in arrays.values())]
        slices = [slice(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]
        self.edge_slice, self.coefficient_slice = slices[:2]
        self.emission_slices = dict(zip(arrays, slices[2:], strict=True))
        self.size: int = slices[-1].stop
        self.entry_states = np.concatenate(
            [chain.graph.sources, chain.coefficient_states]
            + [np.arange(len(a)).repeat(a[0].size) for a in arrays.values()]
        )
        """The state of each entry. In the chain's slices, that is an expanded state."""
        self._emission_shapes = {name: array.shape for name, array in arrays.items()}

    def pack_vector(
        self, edges: Floats, coefficients: Floats, emissions: Mapping[str, Floats]
    ) -> Floats:
        """Return a new (size,) vector. Emission parameters that are not learned are ignored."""
        vector = np.empty(self.size)
        vector[self.edge_slice], vector[self.coefficient_slice] = edges, coefficients
        for name, entries in self.emission_slices.items():
            vector[entries] = emissions[name].ravel()
        return vector

    def unpack_emissions(self, vector: Array) -> dict[str, Array]:
        """Return a view of the last axis in the shape of each learned emission parameter."""
        return {
            name: vector[..., entries].reshape(vector.shape[:-1] + self._emission_shapes[name])
            for name, entries in self.emission_slices.items()
        }
