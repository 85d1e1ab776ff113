"""Emissions whose observations are precomputed log densities."""

from typing import Any, NoReturn, Self

import numpy as np

from kakure.core import validation
from kakure.core.errors import InputError
from kakure.core.types import Array, Floats, Integers, Mask
from kakure.data.sequences import Sequences, to_kernel_array
from kakure.emissions.base import Emissions
from kakure.emissions.constraints import EmissionConstraints
from kakure.emissions.numeric import Support, raise_if_invalid, validate_numeric_observations
from kakure.kernels.runtime.program import CallBuilder
from kakure.kernels.simd.blocks import take_columns
from kakure.parameters.statistics import CompositeStatistics


class LogLikelihoods(Emissions[CompositeStatistics]):
    """Emissions for precomputed log densities from any other model.

    `x` is a (steps, states) table of log P(observation | state). -inf makes a state impossible,
    and a row of NaN is a missing observation.

    Parameters
    ----------
    n_states : int
        The number of states, which is the number of columns of `x`.
    """

    family = "log-likelihoods"
    domains = frozendict()
    has_state_features = True

    def __init__(self, n_states: int) -> None:
        self._n_states = validation.validate_integer("n_states", n_states, 1)

    def _set_parameters(self, **parameters: Floats) -> None:
        """Do nothing: this family has no parameters."""

    @property
    def parameters(self) -> dict[str, Floats]:
        return {}

    @property
    def settings(self) -> dict[str, Any]:
        return {"n_states": self._n_states}

    @property
    def n_states(self) -> int:
        return self._n_states

    @property
    def n_features(self) -> int:
        return self._n_states

    @property
    def state_sort_keys(self) -> Floats:
        """The state indices, so that the states keep the order of the columns."""
        return np.arange(self._n_states, dtype=np.float64)

    @classmethod
    def create_placeholder(cls, data: Sequences, n_states: int) -> NoReturn:
        raise InputError(
            "log-likelihoods leave only the chain to fit.",
            argument="family",
            hint="Pass kk.HMM(start, transitions, kk.LogLikelihoods(n_states)) to kk.baum_welch.",
        )

    def encode(self, values: Array) -> Array:
        table = validate_numeric_observations(values, self._n_states, Support(low=-np.inf))
        if np.isnan(table.max()):
            is_missing = np.isnan(table)
            raise_if_invalid(
                table,
                is_missing & ~is_missing.all(axis=1, keepdims=True),
                "it is missing, but the step's other values are not.",
                "For an impossible state, use -inf.",
            )
            return to_kernel_array(np.where(is_missing, 0, table), np.float64)
        return table

    @property
    def missing_observation(self) -> Floats:
        return np.zeros(self._n_states)

    def get_missing_mask(self, encoded: Array) -> Mask:
        """Return a mask of the rows of zeros, which encode missing steps."""
        return np.broadcast_to(~encoded.any(axis=1, keepdims=True), encoded.shape)

    def count_missing(self, encoded: Array) -> int:
        return int(np.count_nonzero(self.get_missing_mask(encoded[encoded[:, 0] == 0])))

    def add_density_calls(self, builder: CallBuilder, x: Floats, out: Floats) -> None:
        builder.add_call(take_columns, x, np.arange(self._n_states), True, out)

    def add_statistics_calls(
        self, builder: CallBuilder, x: Floats, gamma: Floats
    ) -> CompositeStatistics:
        return CompositeStatistics(())

    def update_parameters(
        self,
        statistics: CompositeStatistics,
        constraints: EmissionConstraints,
        step_size: float = 1.0,
    ) -> Self:
        return self

    def sample(self, states: Integers, rng: np.random.Generator) -> NoReturn:
        raise InputError("log-likelihoods have no distribution to draw from.", argument="emissions")

    def __repr__(self) -> str:
        return f"LogLikelihoods({self._n_states})"
