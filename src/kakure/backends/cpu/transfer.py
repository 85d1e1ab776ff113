"""Chunk boundaries of a chain that mixes slowly, from each chunk's transfer matrix.

The results are only estimates: the sweep that starts from them verifies every boundary.
"""

import numpy as np

from kakure.backends.cpu.execution import NO_ARRAY, run_program
from kakure.backends.cpu.passes import MessageDescription, RecursionProgram
from kakure.backends.cpu.plan import Plan, StepCosts
from kakure.backends.protocol import Problem
from kakure.core.logarithms import compute_log
from kakure.core.types import Array, Floats
from kakure.kernels.recursions import transfer
from kakure.kernels.runtime.program import BoundarySettings
from kakure.kernels.runtime.worker import EMIT, FORWARD
from kakure.kernels.simd.vector import LANE_COUNT, LogSumExp, MaxPlus

_MAX_COST_RATIO = 2.0  # To the state-parallel layout, which has one thread for each sequence.


class _TransferProgram(RecursionProgram):
    """Its forward message is a matrix, which does not depend on the other chunks."""

    def describe_messages(self, n_forward_rows: int, n_paths: int) -> MessageDescription:
        return (self.width, self.width), (0, 0), BoundarySettings()


def estimate_boundaries(
    program: RecursionProgram, problem: Problem, plan: Plan
) -> tuple[Floats] | None:
    """Return `program`'s input messages for each shard, or None if that would take too long."""
    chain, emissions, _ = problem
    n, semiring, costs = chain.n_states, program.semiring, StepCosts.from_model(chain, emissions)
    n_passes, is_max_plus = 2 if program.has_backward else 1, semiring is MaxPlus
    n_passes = 1 if is_max_plus else n_passes
    cost = n * costs.recursion + (n_passes + 1) * costs.time_parallel
    max_cost = n_passes * costs.state_parallel * (_MAX_COST_RATIO if plan.n_shards > 1 else 1)
    is_sampling = not is_max_plus and program.backward_message.shape[1] != n
    if cost > max_cost or semiring is LogSumExp or is_sampling:
        return None
    matrices = _compute_transfer_matrices(program, problem, plan)
    forward, backward = np.empty((2, len(matrices), n))
    transfer.compose_transfer_matrices(matrices, is_max_plus, forward, backward)
    messages: list[Array] = [forward] * program.forward_message.shape[0]
    messages.append(backward.argmax(axis=1)[:, None] if is_max_plus else backward)
    estimates = np.hstack(messages).reshape(plan.n_shards, LANE_COUNT, -1).mT.copy()
    return (estimates,) if not np.isnan(estimates).any() else None


def _compute_transfer_matrices(program: RecursionProgram, problem: Problem, plan: Plan) -> Floats:
    """Return (chunks, from, to) products of the weights and the transitions, up to a factor."""
    n, data = problem.chain.n_states, problem.data
    products = _TransferProgram(problem, program.semiring, True, None)
    products.log_boundary_weights = program.log_boundary_weights
    products.add_emission_weights(stores_predictions=False, stores_observations=False)
    operator, products.stage = products.get_operator(), FORWARD
    message, scratch = products.forward_message, products.allocate_scratch(1, n, LANE_COUNT)
    products.add_call(
        transfer.multiply_transfer_matrices,
        operator, products.position_flags, products.weights, message, scratch,
    )  # fmt: skip
    products.stage, out = EMIT, np.empty((plan.n_shards, n * n, LANE_COUNT))
    products.add_call(transfer.store_message, products.cursor, message, out)
    identity = np.eye(n) if products.is_sum_product else compute_log(np.eye(n))
    identities = np.tile(identity.reshape(-1, 1), (plan.n_shards, 1, LANE_COUNT))
    run_program(products, plan, NO_ARRAY, NO_ARRAY, (data.values, data.offsets), identities)
    return out.mT.reshape(-1, n, n).copy()
