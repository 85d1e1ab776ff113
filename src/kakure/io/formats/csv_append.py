"""A fast path that appends a state and its probability to CSV lines, without parsing cells."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from kakure.core.types import Floats, Integers
from kakure.data.parsing.cells import PROBABILITY_DECIMALS
from kakure.data.sequences import to_kernel_array
from kakure.kernels.compiler import inline_kernel, kernel

type Bytes = NDArray[np.uint8]

_TAB, _NEWLINE, _PLUS, _MINUS, _POINT, _ZERO, _NINE, _EQUALS, _AT, _E = b"\t\n+-.09=@e"


class FastPathUnsupportedError(Exception):
    """A line needs quoting or escaping, or is not a row of the table."""


def append_columns(
    blocks: Iterable[bytes],
    separator: str,
    width: int,
    states: Integers,
    state_names: Sequence[str],
    probabilities: Floats,
) -> Iterator[Bytes]:
    """Yield the blocks, with state_names[states[t]] and probabilities[t] appended to line t."""
    _require_supported(all(re.fullmatch(r"\w[\w .+-]*", name) for name in state_names))
    suffixes = [f"{separator}{name}{separator}".encode() for name in state_names]
    offsets, max_suffix_length = np.cumsum([0, *map(len, suffixes)]), max(map(len, suffixes))
    suffix_bytes, states = (
        np.frombuffer(b"".join(suffixes), np.uint8),
        to_kernel_array(states, np.int64),
    )
    for block in blocks:
        block = block.replace(b"\r\n", b"\n") if b"\r" in block else block
        lines = np.frombuffer(block.rstrip(b"\n") + b"\n", np.uint8)
        n_lines = int(np.count_nonzero(lines == _NEWLINE))
        _require_supported(n_lines <= len(states) and b'"' not in block and b"\r" not in block)
        out = np.empty(
            len(lines) + n_lines * (max_suffix_length + PROBABILITY_DECIMALS + 3), np.uint8
        )
        size = _append_to_lines(
            lines, ord(separator), width, states, probabilities, suffix_bytes, offsets, out
        )
        _require_supported(int(size) >= 0)
        states, probabilities = states[n_lines:], probabilities[n_lines:]
        yield out[:size]
    _require_supported(not len(states))


def _require_supported(is_supported: bool) -> None:
    if not is_supported:
        raise FastPathUnsupportedError


@inline_kernel
def _write_probability(probability: float, out: Bytes, index: np.uint64) -> np.uint64:
    """Write the value without trailing zeros, then a newline. Return the next index in `out`."""
    one, ten = np.uint64(1), np.uint64(10)
    remaining, end = np.uint64(probability * 10**PROBABILITY_DECIMALS + 0.5), index + np.uint64(3)
    for digit in range(PROBABILITY_DECIMALS + 1, 1, -1):
        digit_index = index + np.uint64(digit)
        out[digit_index] = _ZERO + remaining % ten
        end = max(end, digit_index + one) if remaining % ten else end
        remaining //= ten
    out[index], out[index + one], out[end] = _ZERO + remaining, _POINT, _NEWLINE
    return end + one


@kernel
def _append_to_lines(
    lines: Bytes,
    separator: int,
    width: int,
    states: Integers,
    probabilities: Floats,
    suffixes: Bytes,
    offsets: Integers,
    out: Bytes,
) -> np.int64 | int:
    """Return the number of bytes written, or -1 for a wrong `width` or a possible formula.

    Indices are unsigned, so that Numba emits no check for negative indices.
    """
    one, i, size = np.uint64(1), np.uint64(0), np.uint64(0)
    row, n_cells = 0, 0
    while i < np.uint64(len(lines)):
        cell_start, first_byte = i, lines[i]
        while lines[i] != _NEWLINE and lines[i] != separator:
            out[size] = lines[i]
            i, size = i + one, size + one
        if first_byte in (_PLUS, _MINUS):
            for index in range(cell_start + one, i):
                is_digit = _ZERO <= lines[index] <= _NINE or lines[index] == _POINT
                is_exponent = lines[index] == _E and _ZERO <= lines[index - one] <= _NINE
                is_exponent_sign = lines[index - one] == _E and lines[index] in (_PLUS, _MINUS)
                if not (is_digit or is_exponent or is_exponent_sign):
                    return -1
        elif first_byte != separator and first_byte in (_EQUALS, _AT, _TAB):
            return -1
        n_cells += 1
        if lines[i] == separator:
            out[size] = separator
            size += one
        elif n_cells != width:
            return -1
        else:
            for index in range(offsets[states[row]], offsets[states[row] + 1]):
                out[size] = suffixes[index]
                size += one
            size = _write_probability(probabilities[row], out, size)
            row, n_cells = row + 1, 0
        i += one
    return np.int64(size)
