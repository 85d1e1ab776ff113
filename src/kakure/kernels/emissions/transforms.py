"""Elementwise transforms of a block x (rows, features, lanes). NaN is preserved."""

import math

from kakure.core.types import Floats
from kakure.kernels.compiler import kernel
from kakure.kernels.simd.elementary import compute_cos_sin, log, log1p
from kakure.kernels.simd.vector import is_observed, minimum, view_vectors, where


@kernel
def compute_block_logs(x: Floats, out: Floats) -> None:
    for t in range(len(x)):
        for d in range(x.shape[1]):
            value = view_vectors(x)[t, d]
            view_vectors(out)[t, d] = where(is_observed(value), log(value), value)


@kernel
def compute_log_and_log_complement(x: Floats, out: Floats) -> None:
    """Write log x to the first half of the columns of `out`, and log(1 - x) to the second."""
    for t in range(len(x)):
        for d in range(x.shape[1]):
            value = view_vectors(x)[t, d]
            view_vectors(out)[t, d] = where(is_observed(value), log(value), value)
            view_vectors(out)[t, x.shape[1] + d] = where(
                is_observed(value), log1p(0.0 - value), value
            )


@kernel
def compute_block_cos_sin(x: Floats, out: Floats) -> None:
    """Write cos x to the first half of the columns of `out`, and sin x to the second."""
    for t in range(len(x)):
        for d in range(x.shape[1]):
            view_vectors(out)[t, d], view_vectors(out)[t, x.shape[1] + d] = compute_cos_sin(
                view_vectors(x)[t, d]
            )


@kernel
def replace_zeros_with_nan(x: Floats, first_column: int, out: Floats) -> None:
    for t in range(len(x)):
        for d in range(x.shape[1]):
            value = view_vectors(x)[t, d]
            masked = where(value == 0.0, math.nan, value)
            view_vectors(out)[t, d] = value if d < first_column else masked


@kernel
def split_at_limit(x: Floats, limit: int, clipped: Floats, excess: Floats) -> None:
    """Write min(x, limit) to `clipped`, and the difference to `excess`, for one column."""
    for t in range(len(x)):
        value = view_vectors(clipped)[t, 0] = minimum(view_vectors(x)[t, 0], limit)
        view_vectors(excess)[t, 0] = view_vectors(x)[t, 0] - value
