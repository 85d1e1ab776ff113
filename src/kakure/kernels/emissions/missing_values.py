"""Detection of missing values (NaN) in a block x (rows, features, lanes)."""

import math

import numpy as np
from numba import types

from kakure.core.types import Array, Floats
from kakure.kernels.compiler import define_generic, inline_kernel, kernel
from kakure.kernels.simd.vector import (
    Vector,
    any_lane,
    is_missing,
    is_observed,
    to_vector,
    view_flat_vectors,
    view_vectors,
    where,
)

OUT_OF_SUPPORT = -8
"""A status that ends a sweep."""


@inline_kernel
def row_has_missing(x: Floats, t: int) -> bool:
    missing_mask = is_missing(view_vectors(x)[t, 0])
    for d in range(1, x.shape[1]):
        missing_mask = missing_mask | is_missing(view_vectors(x)[t, d])
    return bool(any_lane(missing_mask))


@inline_kernel
def block_has_missing(x: Floats) -> bool:
    vectors, missing_mask = view_flat_vectors(x), is_missing(to_vector(0.0))
    for i in range(len(x) * x.shape[1]):
        missing_mask = missing_mask | is_missing(vectors[i])
    return bool(any_lane(missing_mask))


@inline_kernel
def sum_observed_features(x: Floats, t: int) -> Vector:
    """Return the sum of the observed features in row `t`."""
    total = to_vector(0.0)
    for d in range(x.shape[1]):
        total = where(is_observed(view_vectors(x)[t, d]), total + view_vectors(x)[t, d], total)
    return total


@inline_kernel
def sum_observed_probabilities(x: Floats, t: int, probabilities: Floats, k: int) -> Vector:
    """Return the sum of probabilities[k, d] over the observed features d in row `t`."""
    total = to_vector(0.0)
    for d in range(x.shape[1]):
        total = where(is_observed(view_vectors(x)[t, d]), total + probabilities[k, d], total)
    return total


@kernel
def hash_missing_patterns(x: Floats, keys: Floats) -> None:
    """Add a positive hash of each step's set of missing features to `keys` (rows, lanes)."""
    for d in range(x.shape[1]):
        feature_key = 2 + math.sin(d + 1)  # Distinct subsets of these keys have distinct sums.
        for t in range(len(x)):
            view_vectors(keys)[t] += where(is_missing(view_vectors(x)[t, d]), feature_key, 0.0)


@kernel
def check_support(x: Floats, lower: float, upper: float, is_integer: bool) -> int:
    """Fail unless `is_in_support` holds for a block. An integer above 2^52 may fail too."""
    vectors, is_invalid = view_flat_vectors(x), is_missing(to_vector(0.0))
    for i in range(len(x) * x.shape[1]):
        is_invalid = is_invalid | (vectors[i] < lower) | (vectors[i] > upper)
    for i in range(len(x) * x.shape[1] * is_integer):
        rounded = (vectors[i] + 2.0**52) - 2.0**52
        is_invalid = is_invalid | (rounded < vectors[i]) | (rounded > vectors[i])
    return OUT_OF_SUPPORT if any_lane(is_invalid) else 0


@kernel
def is_in_support(
    values: Array, lower: float, upper: float, is_integer: bool, allows_zero: bool
) -> bool:
    """Return whether every entry of the flat array `values` is NaN or in [lower, upper].

    If `is_integer`, entries must also be integers. If `allows_zero`, 0 is always valid.
    """
    n_invalid = 0
    if _has_integer_dtype(values):  # Converting them to floats would take most of the time.
        low, high = values[0], values[0]
        for i in range(len(values)):
            low, high = (
                values[i] if values[i] < low else low,
                values[i] if values[i] > high else high,
            )
        if lower <= low and high <= upper:
            return True
    for i in range(len(values)):
        value = np.float64(values[i])
        is_outside = (value < lower) | (value > upper) | ((value > np.floor(value)) & is_integer)
        n_invalid += is_outside & ((value != 0) | (not allows_zero))
    return n_invalid == 0


_has_integer_dtype = define_generic(
    lambda values: False,
    lambda values: (
        (lambda values: False)
        if values.dtype in types.real_domain
        else (lambda values: len(values) > 0)
    ),
)
