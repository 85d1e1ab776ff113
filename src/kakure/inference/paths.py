"""Result types for state paths."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kakure.backends.reference import Trellis, find_first_argmax
from kakure.core.errors import InputError
from kakure.core.logarithms import logsumexp
from kakure.core.pickling import Picklable
from kakure.core.types import Floats, Name

MAX_PATHS = 2**20


@dataclass(frozen=True, eq=False)
class Path(Picklable):
    """A state for every step, in the order of the input's rows."""

    states: NDArray[np.int64]
    """Indices into `names`, of shape (steps,)."""
    log_probability: float
    """log P(path, observations), summed over the sequences."""
    lengths: NDArray[np.int64] = field(repr=False)
    """The number of steps in each sequence."""
    names: tuple[Name, ...] = field(repr=False)
    """The model's states."""
    rows: NDArray[np.intp] | None = field(default=None, repr=False)
    """The row indices of the concatenated sequences, if a frame had them in another order."""

    @cached_property
    def labels(self) -> list[Name]:
        """The states by name."""
        labels: list[Name] = np.array(self.names, dtype=object)[self.states].tolist()
        return labels

    @cached_property
    def segments(self) -> np.recarray:
        """A record (start, end, state) for each run of one state, with `end` exclusive.

        Steps are counted through the concatenated sequences, and no segment spans two of them. If a
        frame had its rows in another order, a segment's rows are `rows[start:end]`.
        """
        states = self._sequence_order_states
        is_first = np.ones(len(states), bool)
        np.not_equal(states[1:], states[:-1], out=is_first[1:])
        is_first[self.lengths.cumsum()[:-1]] = True
        starts = np.flatnonzero(is_first)
        fields = [starts, np.append(starts[1:], len(states)), states[starts]]
        return np.rec.fromarrays(fields, [(name, np.int64) for name in ("start", "end", "state")])

    @property
    def _sequence_order_states(self) -> NDArray[np.int64]:
        return self.states if self.rows is None else self.states[self.rows]

    def split(self) -> list[NDArray[np.int64]]:
        """Split `states` by sequence.

        Returns
        -------
        list of ndarray
            The states of each sequence, in time order.
        """
        return np.split(self._sequence_order_states, self.lengths.cumsum()[:-1])


@dataclass(frozen=True, eq=False)
class Enumeration(Picklable):
    """Every path through one sequence, and the results computed from them without recursion."""

    paths: NDArray[np.int64] = field(repr=False)
    """State indices, of shape (paths, steps)."""
    log_probabilities: Floats = field(repr=False)
    """log P(path, observations), of shape (paths,)."""
    log_likelihood: float
    """log P(observations), as the sum over all the paths."""
    best: Path
    """The most likely path."""

    @classmethod
    def from_trellis(cls, trellis: Trellis, names: tuple[Name, ...]) -> Enumeration:
        paths = trellis.enumerate_paths()
        joint = trellis.compute_joint_log_probabilities(paths)
        i = int(find_first_argmax(joint))
        best = Path(paths[i].copy(), float(joint[i]), np.array([paths.shape[1]]), names)
        return cls(paths, joint, float(logsumexp(joint)), best)

    @property
    def posteriors(self) -> Floats:
        """P(state at t | observations), of shape (steps, states)."""
        path_probabilities = np.exp(self.log_probabilities - self.log_likelihood)
        n_states = len(self.best.names)
        return np.array(
            [np.bincount(states, path_probabilities, n_states) for states in self.paths.T]
        )


def check_path_count(n_states: int, n_steps: int) -> None:
    if n_states ** min(n_steps, 64) > MAX_PATHS:
        raise InputError(
            f"{n_states} states and {n_steps:,} steps make {n_states}^{n_steps} paths, and the "
            f"limit is {MAX_PATHS:,}.",
            argument="x",
            hint="viterbi and log_likelihood work at any length.",
        )
