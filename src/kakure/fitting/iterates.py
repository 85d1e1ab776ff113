"""The iterates of an optimizer."""

from functools import cached_property

import numpy as np

from kakure.backends.protocol import CompiledEM, ExpectedStatistics, UpdateResult
from kakure.core.types import Floats
from kakure.emissions import Emissions
from kakure.transitions import Chain

type ModelParameters = tuple[Chain, Emissions]


class OptimizerState:
    """An iterate: the parameters, their expected statistics and the objective value."""

    result: UpdateResult | None = None
    """The compiled update that produced this iterate, which also ran the next M-step."""

    def __init__(
        self,
        chain: Chain,
        emissions: Emissions,
        statistics: ExpectedStatistics,
        objective_value: float,
    ) -> None:
        self.parameters, self.statistics = (chain, emissions), statistics
        self.objective_value = objective_value

    def __reduce__(self) -> tuple[object, ...]:
        return OptimizerState, (*self.parameters, self.statistics, self.objective_value)

    @property
    def chain(self) -> Chain:
        return self.parameters[0]

    @property
    def emissions(self) -> Emissions:
        return self.parameters[1]

    @property
    def occupancy(self) -> Floats:
        """The expected number of steps in each state."""
        chain, counts = self.chain, (self.result or self.statistics).counts
        return chain.sum_to_model_states(np.add.reduceat(counts, chain.graph.row_offsets[:-1])[:-1])

    @property
    def log_likelihood(self) -> float:
        return (self.result or self.statistics).log_likelihood

    def run_compiled_update(self, is_last: bool) -> OptimizerState | None:
        """Return the iterate after an EM update, or None if that needs the general E-step."""
        return None

    def evaluate_compiled(self, vector: Floats) -> OptimizerState | None:
        """Return the iterate at other parameters, or None if they need the general E-step."""
        return None


class CompiledState(OptimizerState):
    """An iterate that is a vector. Its model and statistics are built only if they are read."""

    result: UpdateResult

    def __init__(self, em: CompiledEM, template: ModelParameters, result: UpdateResult) -> None:
        self._em, self._template, self.result = em, template, result
        self.objective_value = result.log_likelihood

    @classmethod
    def evaluate_model(
        cls, em: CompiledEM, template: ModelParameters, chain: Chain, emissions: Emissions
    ) -> CompiledState | None:
        arrays = chain.probabilities, *emissions.parameters.values()
        result = em.run_update(np.concatenate(arrays, axis=None))
        return None if result is None else cls(em, template, result)

    def _build_parameters(self, vector: Floats) -> ModelParameters:
        (chain, emissions), arrays = self._template, {}
        offset = n_edges = chain.graph.n_edges
        for name, values in emissions.parameters.items():
            arrays[name] = vector[offset : (offset := offset + values.size)].reshape(values.shape)
        return chain.with_probabilities(vector[:n_edges]), emissions.with_parameters(**arrays)

    @cached_property
    def parameters(self) -> ModelParameters:  # type: ignore[override]
        return self._build_parameters(self.result.vectors[0].copy())

    @cached_property
    def statistics(self) -> ExpectedStatistics:  # type: ignore[override]
        return self.result.read_statistics()

    def run_compiled_update(self, is_last: bool) -> OptimizerState | None:
        if not is_last:
            return self.evaluate_compiled(self.result.vectors[1])
        # No update follows, so the forward pass is enough.
        result = self._em.run_forward_pass(self.result)
        return None if result is None else CompiledState(self._em, self._template, result)

    def evaluate_compiled(self, vector: Floats) -> OptimizerState | None:
        result = self._em.run_update(vector, self.result)
        return None if result is None else CompiledState(self._em, self._template, result)
