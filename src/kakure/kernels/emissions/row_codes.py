"""Integer codes for rows of small nonnegative integers."""

import numpy as np
from numpy.typing import NDArray

from kakure.core.types import Array, Floats, Mask
from kakure.kernels.compiler import kernel


@kernel
def compute_codes(
    values: Array, powers: Floats, missing_digit: float, out: NDArray[np.int32]
) -> bool:
    """Set out[t] = sum_d values[t, d] * powers[d], and return whether none is NaN.

    NaN has the value `missing_digit`.
    """
    is_valid = True
    for t in range(len(out)):
        code = 0.0
        for d in range(len(powers)):
            value = np.float64(values[t, d])
            code += (value if value == value else missing_digit) * powers[d]
        out[t], is_valid = code if code == code else 0.0, is_valid & (code == code)
    return is_valid


@kernel
def mark_codes(codes: NDArray[np.int32], is_used: Mask) -> None:
    for i in range(len(codes)):
        is_used[np.uint32(codes[i])] = True


@kernel
def replace_codes(table: NDArray[np.int32], codes: NDArray[np.int32]) -> None:
    for i in range(len(codes)):
        codes[i] = table[np.uint32(codes[i])]
