"""Transfer matrices, which map a chunk's forward input message to its output message."""

import math

from kakure.core.types import Floats, Integers
from kakure.kernels.compiler import inline_kernel, kernel
from kakure.kernels.recursions.transition_operator import (
    PackedOperator,
    TransitionOperator,
    apply_operator,
)
from kakure.kernels.simd.blocks import ONLY_STEP, PADDING_STEP, SHARD_INDEX
from kakure.kernels.simd.vector import any_lane, select_constant, view_vectors, where


@kernel
def multiply_transfer_matrices(
    packed_operator: PackedOperator, position_flags: Floats, weights: Floats, matrices: Floats,
    scratch: Floats,
) -> None:  # fmt: skip
    """Multiply each lane's matrix by diag(b[t]) A for every step of a time-parallel block.

    After a sequence's last step, A is a matrix of ones. Each product is scaled by a common factor.
    """
    operator = TransitionOperator(*packed_operator)
    b, matrix = view_vectors(weights, operator.semiring), view_vectors(matrices, operator.semiring)
    alpha, n = view_vectors(scratch, operator.semiring), len(matrices)
    zero, one = select_constant(b, 0.0, -math.inf), select_constant(b, 1.0, 0.0)
    scale = one
    for t in range(len(weights)):
        position_flag, total = view_vectors(position_flags)[t, 0], zero
        is_end = position_flag >= ONLY_STEP
        for i in range(n):
            row_total = zero
            for j in range(n):
                weight = where(position_flag == PADDING_STEP, one, b[t, j])
                mass = alpha[0, j] = matrix[i, j] * scale * weight
                row_total += mass
            apply_operator(operator, t, alpha, 0, matrix, i, n)
            for j in range(n if any_lane(is_end) else 0):
                matrix[i, j] = where(is_end, row_total, matrix[i, j])
            total += row_total
        scale = where(total > zero, one / total, one)
    for i in range(n):
        for j in range(n):
            matrix[i, j] *= scale


@kernel
def store_message(cursor: Integers, message: Floats, out: Floats) -> None:
    """Copy `message` to the current shard's entry of `out`."""
    for i in range(message.size):
        out.flat[cursor[SHARD_INDEX] * message.size + i] = message.flat[i]


@inline_kernel
def _multiply_vector(matrix: Floats, vector: Floats, is_max_plus: bool, out: Floats) -> None:
    """Compute out = matrix @ vector, scaled to a sum or a maximum of one."""
    total = zero = -math.inf if is_max_plus else 0.0
    for i in range(len(out)):
        value = zero
        for j in range(len(vector)):
            if is_max_plus:
                value = max(value, matrix[i, j] + vector[j])
            else:
                value += matrix[i, j] * vector[j]
        out[i], total = value, max(total, value) if is_max_plus else total + value
    for i in range(len(out)):
        out[i] = out[i] - total if is_max_plus else out[i] / total


@kernel
def compose_transfer_matrices(
    matrices: Floats, is_max_plus: bool, forward: Floats, backward: Floats
) -> None:
    """Compute each chunk's first prediction, and the posterior of the step after its last."""
    n_chunks, n = forward.shape
    for i in range(n):
        forward[0, i] = backward[n_chunks - 1, i] = 0.0 if is_max_plus else 1.0
    for c in range(1, n_chunks):
        _multiply_vector(matrices[c - 1].T, forward[c - 1], is_max_plus, forward[c])
        later = n_chunks - c
        _multiply_vector(matrices[later], backward[later], is_max_plus, backward[later - 1])
    for c in range(n_chunks - 1):
        total = 0.0
        for i in range(n):
            prediction, beta = forward[c + 1, i], backward[c, i]
            backward[c, i] = prediction + beta if is_max_plus else prediction * beta
            total += backward[c, i]
        for i in range(0 if is_max_plus else n):
            backward[c, i] /= total
