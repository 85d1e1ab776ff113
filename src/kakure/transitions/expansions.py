"""State expansions, which run a chain with memory as a first-order chain over more states.

With n model states, expanded state p has the emissions of model state p % n, and a sequence starts
in one of the last n expanded states.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np

from kakure.core.types import Integers
from kakure.transitions.graph import Graph

MAX_SECOND_ORDER_STATES = 160


@dataclass(frozen=True)
class StateExpansion:
    """The identity expansion, and the interface of the others."""

    n_model_states: int
    order: ClassVar[int] = 1

    @property
    def state_shape(self) -> tuple[int, ...]:
        """The shape of a user's array that has one entry per expanded state, such as `end`."""
        return (self.n_model_states,)

    @property
    def transition_shape(self) -> tuple[int, ...]:
        return *self.state_shape, self.n_model_states

    @property
    def dwell_states(self) -> slice:
        """The expanded states whose self-transitions give the model states' dwell times."""
        return slice(None)

    def to_cells(self, sources: Integers, targets: Integers) -> tuple[Integers, ...]:
        """Return the indices into `transition_shape` of transitions between expanded states."""
        return sources, targets

    def from_cells(self, *cells: Integers) -> tuple[Integers, Integers]:
        """Invert `to_cells`."""
        return cells[0], cells[1]

    def expand_order(self, order: Integers) -> Integers:
        """Return the permutation of the expanded states for one of the model states."""
        return order

    def expand_path(self, path: Integers, offsets: Integers) -> Integers:
        """Return the expanded states of a path of model states."""
        return path


class SecondOrderExpansion(StateExpansion):
    """Expanded state a * n + b is state b after state a, and a = n marks a sequence's start."""

    order = 2

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.n_model_states + 1, self.n_model_states

    @property
    def dwell_states(self) -> slice:
        """The states that have already lasted two steps."""
        return slice(0, self.n_model_states**2, self.n_model_states + 1)

    def to_cells(self, sources: Integers, targets: Integers) -> tuple[Integers, ...]:
        return *np.divmod(sources, self.n_model_states), targets % self.n_model_states

    def from_cells(self, *cells: Integers) -> tuple[Integers, Integers]:
        (previous, current, following), n = cells, self.n_model_states
        return previous * n + current, current * n + following

    def expand_order(self, order: Integers) -> Integers:
        return np.ravel(np.append(order, len(order))[:, None] * len(order) + order)

    def expand_path(self, path: Integers, offsets: Integers) -> Integers:
        previous = np.roll(path, 1)
        previous[offsets[:-1]] = self.n_model_states
        return previous * self.n_model_states + path


get_identity_expansion = lru_cache(64)(StateExpansion)


@lru_cache(2)
def get_complete_graph(expansion: StateExpansion) -> Graph:
    """Return the graph that has every transition of `expansion`."""
    cells = np.indices(expansion.transition_shape).reshape(len(expansion.transition_shape), -1)
    return Graph(int(np.prod(expansion.state_shape)), *expansion.from_cells(*cells))
