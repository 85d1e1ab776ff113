"""The optional compiled path of a transition model, on the CPU back end's SIMD blocks.

A block is (row, column, lane), and each pair of a row and a lane is one step.
"""

import math
from abc import ABC, abstractmethod

import numpy as np

from kakure.core.types import Floats
from kakure.kernels.simd.blocks import convert_to_block, convert_to_steps
from kakure.parameters.statistics import Statistics
from kakure.transitions.chain import Chain
from kakure.transitions.edges import EdgeProbabilities
from kakure.transitions.model import TransitionModel


class CompiledTransitionModel(TransitionModel, ABC):
    """A model that computes on blocks. Its methods on step arrays convert."""

    @abstractmethod
    def fill_weight_block(
        self, edges: EdgeProbabilities, inputs: Floats, is_log_space: bool, out: Floats
    ) -> None:
        """Fill the first columns of `out` with the flattened result of `compute_weights`."""

    @abstractmethod
    def compute_block_statistics(
        self, edges: EdgeProbabilities, inputs: Floats, weights: Floats, xi: Floats
    ) -> Statistics | None:
        """Return `compute_statistics`. `weights` and `xi` are (row, state, row width, lane)."""

    def compute_weights(
        self, edges: EdgeProbabilities, inputs: Floats, is_log_space: bool
    ) -> Floats:
        block, graph = _to_block(inputs), edges.graph
        out = np.empty((len(block), graph.n_columns, block.shape[2]))
        self.fill_weight_block(edges, block, is_log_space, out)
        return convert_to_steps(out)[: len(inputs)].reshape(-1, graph.n_states, graph.row_width)

    def compute_statistics(
        self, edges: EdgeProbabilities, inputs: Floats, weights: Floats, xi: Floats
    ) -> Statistics | None:
        return self.compute_block_statistics(edges, *map(_to_block, (inputs, weights, xi)))


def fill_weight_block(chain: Chain, inputs: Floats, is_log_space: bool, out: Floats) -> None:
    """Run `CompiledTransitionModel.fill_weight_block` for a chain with any model."""
    if isinstance(model := chain.model, CompiledTransitionModel):
        model.fill_weight_block(chain, inputs, is_log_space, out)
        return
    weights = model.compute_weights(chain, _to_steps(inputs), is_log_space)
    out[:, : chain.graph.n_columns] = weights.reshape(len(out), out.shape[2], -1).mT


def compute_block_statistics(
    chain: Chain, inputs: Floats, weights: Floats, xi: Floats
) -> Statistics | None:
    """Run `CompiledTransitionModel.compute_block_statistics` for a chain with any model."""
    if isinstance(model := chain.model, CompiledTransitionModel):
        return model.compute_block_statistics(chain, inputs, weights, xi)
    return model.compute_statistics(chain, *map(_to_steps, (inputs, weights, xi)))


def _to_block(steps: Floats) -> Floats:
    block = convert_to_block(steps.reshape(len(steps), math.prod(steps.shape[1:])), 0)
    return block.reshape(len(block), *steps.shape[1:], block.shape[2])


def _to_steps(block: Floats) -> Floats:
    return np.moveaxis(block, -1, 1).copy().reshape(-1, *block.shape[1:-1])
