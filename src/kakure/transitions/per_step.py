"""Transition matrices that the caller gives for each step, in place of the model's own."""

import numpy as np
from numpy.typing import ArrayLike

from kakure.core.errors import InputError
from kakure.core.pickling import Fields
from kakure.core.types import Floats, Integers
from kakure.data.sequences import Sequences, to_kernel_array
from kakure.kernels.recursions import tables
from kakure.transitions.chain import Chain
from kakure.transitions.compiled import CompiledTransitionModel
from kakure.transitions.edges import EdgeProbabilities
from kakure.transitions.model import TransitionModel


class _PerStepModel(CompiledTransitionModel):
    """The inputs are the flattened matrices themselves."""

    def __init__(self, replaced_edges: EdgeProbabilities | None, is_support: bool = False) -> None:
        self.replaced_edges, self._is_support = replaced_edges, is_support

    def _to_fields(self) -> Fields:
        return {"replaced_edges": self.replaced_edges, "is_support": self._is_support}

    def build_support_model(self) -> TransitionModel:
        return _PerStepModel(self.replaced_edges, is_support=True)

    def fill_weight_block(
        self, edges: EdgeProbabilities, inputs: Floats, is_log_space: bool, out: Floats
    ) -> None:
        values = np.sign(inputs) if self._is_support else inputs
        out[:, : inputs.shape[1]] = tables.compute_logs(values) if is_log_space else values

    def compute_block_statistics(
        self, edges: EdgeProbabilities, inputs: Floats, weights: Floats, xi: Floats
    ) -> None:
        return None


def build_per_step_chain(chain: Chain) -> Chain:
    """Return a chain whose inputs are matrices. Its only parameter is the `start` of `chain`."""
    if chain.has_end or chain.is_expanded or chain.is_time_varying:
        raise InputError(
            "per-step matrices need a plain model of first order, with no end.",
            argument="transitions",
        )
    uniform = _build_chain(chain.start, np.full((chain.n_states,) * 2, 1 / chain.n_states))
    return uniform.with_model(_PerStepModel(chain))


def average_matrices(chain: Chain, inputs: Floats, offsets: Integers) -> Chain:
    """Return the constant chain whose matrix is the mean of those that a transition uses."""
    has_transition, n = np.ones((len(inputs), 1), bool), chain.n_states
    # With no transitions, all matrices are uniform.
    has_transition[offsets[:-1]] = len(offsets) > len(inputs)
    return _build_chain(chain.start, inputs.mean(axis=0, where=has_transition).reshape(n, n))


def _build_chain(start: Floats, matrix: Floats) -> Chain:
    return Chain.from_dense(np.pad(np.vstack([matrix, start]), ((0, 0), (0, 1))), False)


def validate_matrices(matrices: ArrayLike, n: int, data: Sequences) -> Floats:
    """Convert a user's (steps, from, to) array to inputs. A sequence's first is ignored."""
    if np.shape(matrices) != (data.n_steps, n, n) or np.asarray(matrices).dtype.kind not in "biuf":
        raise InputError(
            f"expected a matrix for each step, as {(data.n_steps, n, n)} numbers.",
            argument="transitions",
        )
    rows = data.schema and data.schema.row_indices
    array = np.array(matrices if rows is None else np.asarray(matrices)[rows], np.float64)
    array[data.offsets[:-1]] = 1 / n
    sums = np.einsum("tij->ti", array)
    is_valid = (abs(sums - 1) <= 1e-6) & (array >= 0).all(axis=2)
    if not is_valid.all():
        step, state = map(int, np.argwhere(~is_valid)[0])
        reason = f"row {state} is {array[step, state]}, not probabilities that sum to 1."
        raise InputError(reason, argument="transitions", location=data.get_location(step))
    array /= sums[:, :, None]
    return to_kernel_array(array.reshape(len(array), -1), np.float64)
