"""A digest of nested values that is the same in every process and release."""

import hashlib
import json
from collections.abc import Iterator, Mapping

import numpy as np

from kakure.emissions import Emissions


def compute_digest(*values: object) -> bytes:
    """Return the SHA-256 of arrays, emissions, dicts, lists and JSON scalars."""
    digest = hashlib.sha256()
    for chunk in _encode_value(values):
        digest.update(chunk)
    return digest.digest()


def _encode_value(value: object) -> Iterator[bytes | memoryview]:
    if isinstance(value, Emissions):
        value = {"family": value.family} | value.arguments
    if isinstance(value, Mapping):  # A later release may add an optional field.
        value = [(key, value[key]) for key in sorted(value) if value[key] is not None]
    if isinstance(value, np.ndarray):
        array = np.ascontiguousarray(value, value.dtype.newbyteorder("<"))
        yield f"{array.shape}{array.dtype.str}".encode()
        yield array.data
    elif isinstance(value, list | tuple) and not set(map(type, value)) <= {str, int, float}:
        yield b"["
        for item in value:
            yield from _encode_value(item)
        yield b"]"
    else:
        yield value if isinstance(value, bytes) else json.dumps(value, default=str).encode() + b","
