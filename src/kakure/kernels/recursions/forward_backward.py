"""The forward and backward recursions over one block, generic in semiring and layout.

The semiring of the `TransitionOperator` selects the scaled, log-space or Viterbi algorithm, and its
layout determines what the lanes hold. docs/formulas.md derives the recursions.
"""

import math

from numba import types

from kakure.core.types import Floats, Integers
from kakure.kernels.compiler import define_generic, inline_kernel, kernel
from kakure.kernels.recursions.transition_operator import (
    PackedOperator,
    TransitionOperator,
    apply_operator,
    read_step,
    sum_over_states,
    write_step,
)
from kakure.kernels.simd.blocks import FIRST_ROW, IS_ESTIMATE, N_ROWS, ONLY_STEP
from kakure.kernels.simd.elementary import split_log_factor, to_log
from kakure.kernels.simd.vector import (
    LaneMask,
    LogSumExp,
    Vector,
    VectorView,
    any_lane,
    minimum,
    prefetch,
    select_constant,
    to_vector,
    uses_semiring,
    view_vectors,
    where,
)

PROBABILITY_FLOOR = 2.0**-800
_CONTROL_FLOOR = 2.0**-700
_SAFE_PREDICTION = 2.0**-630  # The floors of all the states together are lost in its rounding.
_MAX_DEFERRED_SCALE = 2.0**64  # With a larger one, a product above the floor could underflow.
_MIN_PREDICTION = 2.0**-900
_PREFETCH_ROWS = 2


@inline_kernel
def _run_control_step(
    operator: TransitionOperator, t: int, alpha: VectorView, floor_scale: Vector, scale: Vector,
    predicted: VectorView, row: int, message: VectorView, n_vectors: int,
) -> tuple[LaneMask, bool]:  # fmt: skip
    """Advance the control recursion from its masses in `message[2]` to `message[1]`.

    Return the lanes that fail the underflow check, and whether it differs from `predicted`.
    """
    zero = total = select_constant(alpha, 0.0, -math.inf)
    floor = select_constant(alpha, _CONTROL_FLOOR, math.log(_CONTROL_FLOOR)) * floor_scale
    for j in range(n_vectors):
        mass = message[2, j] = (message[2, j] + where(alpha[t, j] > zero, floor, zero)) * scale
        total += mass
    apply_operator(operator, t, message, 2, message, 1, n_vectors)
    upper_scale, differs = scale * select_constant(alpha, 1 + 1e-13, 5e-13), zero > zero
    for j in range(n_vectors):
        differs = differs | (message[1, j] > predicted[row, j] * upper_scale)
    limit = select_constant(alpha, 2.0, math.log(2.0))
    return sum_over_states(operator, total) > limit, any_lane(differs)


@kernel
def run_forward(
    packed_operator: PackedOperator, underflow_thresholds: Floats | tuple[()], normalize: bool,
    cursor: Integers, position_flags: Floats, weights: Floats, shifts: Floats, messages: Floats,
    alphas: Floats, predictions: Floats, scores: Floats, step_scores: Floats,
) -> None:  # fmt: skip
    """Compute alpha[t] = predicted[t] / c[t - 1] * b[t] and predicted[t + 1] = alpha[t] A.

    c[t] is the sum of alpha[t]. Dividing one step late takes the division off the critical path;
    with `normalize`, alpha[t] is divided by c[t] immediately. `messages[0]` is the prediction for
    the cursor's first row on input, and the prediction for the next block on output. `weights` and
    `shifts` come from `compute_weights`.

    At the last step of each segment, `scores` receives the segment's log-likelihood: -inf if it is
    impossible, NaN if it fails the underflow check. Unless it is empty, `step_scores` receives each
    step's term of that sum. To reduce cache use, `alphas` may alias `weights`, and `predictions`
    may be a single reused row.

    The underflow check runs if `underflow_thresholds` is an array. `PROBABILITY_FLOOR` is added to
    each state with a positive emission weight and a prediction above its first entry, so alpha is
    an upper bound. `messages[1]` is a control recursion whose floor is 2^100 times higher, and
    `messages[2]` is its scratch row. Unless the higher floor doubles the likelihood, the floors
    contribute less than 2^-100 of it. While every prediction is far above both floors, the control
    equals the main recursion and is skipped. `MaxPlus` cannot underflow, but the floor makes the
    score of a state that is never re-entered independent of its history, so boundaries converge.
    """
    operator = TransitionOperator(*packed_operator)
    semiring = operator.semiring
    b, message = view_vectors(weights, semiring), view_vectors(messages, semiring)
    alpha, predicted = view_vectors(alphas, semiring), view_vectors(predictions, semiring)
    zero, one = select_constant(b, 0.0, -math.inf), select_constant(b, 1.0, 0.0)
    n_steps, n_vectors, first_row = (
        len(weights),
        operator.size or messages.shape[1],
        cursor[FIRST_ROW],
    )
    prediction_stride = 1 if len(predictions) > 1 else 0
    checks_underflow, threshold = _read_threshold(underflow_thresholds)
    min_prior = select_constant(b, threshold, -math.inf)
    score, product, scale, is_restart = to_vector(0.0), one, one, one < zero
    has_control = checks_underflow
    for j in range(n_vectors):
        predicted[first_row * prediction_stride, j] = message[0, j]
    for t in range(first_row, n_steps):
        row, next_row = t * prediction_stride, (t + 1) * prediction_stride
        for j in range(n_vectors if has_control else 0):
            message[2, j] = where(is_restart, one, message[1, j]) * b[t, j]
        c = zero
        for j in range(n_vectors):
            prior = where(is_restart, one, predicted[row, j] * scale)
            mass = prior * b[t, j]
            if checks_underflow:
                floor = select_constant(b, PROBABILITY_FLOOR, math.log(PROBABILITY_FLOOR))
                mass += where((b[t, j] > zero) & (prior > min_prior), floor, zero)
            alpha[t, j] = mass
            c += mass
        c = sum_over_states(operator, c)
        is_possible = c > zero
        scale, floor_scale = where(is_possible, one / c, zero), one
        product, log_scale = split_log_factor(where(is_possible, product * c, one))
        score += where(is_possible, log_scale + read_step(operator, shifts, t), -math.inf)
        if len(step_scores):
            write_step(operator, step_scores, t, to_log(c) + read_step(operator, shifts, t))
        max_scale = select_constant(b, _MAX_DEFERRED_SCALE, math.log(_MAX_DEFERRED_SCALE))
        if normalize or (checks_underflow and any_lane(scale > max_scale)):
            for j in range(n_vectors):
                alpha[t, j] *= scale
            for j in range(n_vectors if has_control else 0):
                message[2, j] *= scale
            scale, floor_scale = one, scale
        apply_operator(operator, t, alpha, t, predicted, next_row, n_vectors)
        if checks_underflow and not has_control:
            smallest = one
            for j in range(n_vectors):
                value = predicted[next_row, j]
                smallest = minimum(smallest, where(value > min_prior, value, one))
            safe = select_constant(b, _SAFE_PREDICTION, math.log(_SAFE_PREDICTION))
            has_control = any_lane(smallest < safe * floor_scale)
            for j in range(n_vectors if has_control else 0):
                message[2, j] = alpha[t, j]
        if checks_underflow and has_control:
            has_underflow, has_control = _run_control_step(
                operator, t, alpha, floor_scale, scale, predicted, next_row, message, n_vectors
            )
            score = where(has_underflow, math.nan, score)
        is_sequence_end = read_step(operator, position_flags, t) >= ONLY_STEP
        # Restarting after an impossible step lets that sequence's chunk boundaries converge.
        is_restart = is_sequence_end | (c == zero)
        if t == n_steps - 1 or any_lane(is_restart):
            write_step(operator, scores, t, score + to_log(product))
            score = where(is_sequence_end, 0.0, score)
            product = where(is_sequence_end, one, product)
    for j in range(n_vectors):
        message[0, j] = where(is_restart, one, predicted[n_steps * prediction_stride, j] * scale)
        if checks_underflow:
            control = where(is_restart, one, message[1, j]) if has_control else message[0, j]
            message[1, j], message[2, j] = control, one


_read_threshold = define_generic(
    lambda thresholds: (False, 0.0),
    lambda thresholds: (
        (lambda thresholds: (True, thresholds[0]))
        if isinstance(thresholds, types.Array)
        else (lambda thresholds: (False, 0.0))
    ),
)
"""Return whether the underflow check runs, which is a compile-time constant, and its threshold."""


@kernel
def store_scores(segments: Integers, scores: Floats, carries: Floats, out: Floats) -> None:
    """Write the score of each segment that begins a sequence to that sequence's entry of `out`.

    `carries` (2, lanes) receives the others by chunk: the sequence index and the score.
    """
    view_vectors(carries)[0] = view_vectors(carries)[1] = 0.0
    i = 0
    while segments[i, 0] >= 0:
        sequence, chunk, score = segments[i, 0], segments[i, 2], scores.flat[segments[i, 1]]
        if chunk < 0:
            out[sequence] = score
        else:
            carries[0, chunk], carries[1, chunk] = sequence, score
        i += 1


@kernel
def run_backward(
    packed_operator: PackedOperator, cursor: Integers, position_flags: Floats, alphas: Floats,
    predictions: Floats, messages: Floats, ratios: Floats, gammas: Floats,
) -> None:  # fmt: skip
    """Compute ratio[t] = gamma[t + 1] / predicted[t + 1] and gamma[t] = alpha[t] * (A ratio[t]).

    `packed_operator` is A transposed. `messages[0]` is gamma at the step after the block on input,
    and at the block's first step on output. Unlike beta, gamma cannot overflow and does not need
    the emission densities.
    """
    transposed = TransitionOperator(*packed_operator)
    semiring = transposed.semiring
    predicted, alpha = view_vectors(predictions, semiring), view_vectors(alphas, semiring)
    ratio, gamma = view_vectors(ratios, semiring), view_vectors(gammas, semiring)
    message = view_vectors(messages, semiring)
    zero, one = select_constant(alpha, 0.0, -math.inf), select_constant(alpha, 1.0, 0.0)
    # A smaller prediction comes from PROBABILITY_FLOOR, not from the model.
    min_prediction = select_constant(alpha, _MIN_PREDICTION, -math.inf)
    n_steps, n_vectors = cursor[N_ROWS], transposed.size or messages.shape[1]
    for j in range(n_vectors * cursor[IS_ESTIMATE]):
        message[0, j] = predicted[n_steps, j]
    for t in range(n_steps - 1, -1, -1):
        position_flag = read_step(transposed, position_flags, t)
        has_successor = position_flag < ONLY_STEP
        ahead = t - _PREFETCH_ROWS if t > _PREFETCH_ROWS else 0
        for j in range(n_vectors):
            prefetch(alpha, (ahead, j))  # The hardware does not foresee rows in descending order.
            prefetch(predicted, (ahead, j))
            is_reachable = has_successor & (predicted[t + 1, j] > min_prediction)
            ratio[t, j] = where(is_reachable, message[0, j] * (one / predicted[t + 1, j]), zero)
        apply_operator(transposed, t, ratio, t, gamma, t, n_vectors)
        total = zero
        for j in range(n_vectors):
            posterior = alpha[t, j] * where(has_successor, gamma[t, j], one)
            gamma[t, j] = message[0, j] = posterior
            total += posterior
        # In SumProduct, the recursion preserves the sum of gamma within a sequence, up to rounding.
        if (
            t == 0
            or t == n_steps - 1
            or uses_semiring(alpha, LogSumExp(0))
            or any_lane(position_flag >= ONLY_STEP)
        ):
            total = sum_over_states(transposed, total)
            scale = where(total > zero, one / total, zero)
            for j in range(n_vectors):
                gamma[t, j] = message[0, j] = message[0, j] * scale
