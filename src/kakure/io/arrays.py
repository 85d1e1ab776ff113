"""Results that are written directly into the caller's array or a .npy file."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from kakure.core.errors import InputError
from kakure.core.types import Floats, PathName
from kakure.io.files import replace_atomically


def compute_into_output(
    out: Floats | PathName, shape: tuple[int, int], compute: Callable[[Floats], Floats]
) -> Floats:
    """Store the result of `compute` in the array or .npy file `out`, and return it.

    `compute` receives the output buffer, and may fill it in place or return another array.
    """
    if not isinstance(out, str | os.PathLike):
        is_array = isinstance(out, np.ndarray) and out.flags.c_contiguous and out.flags.writeable
        if not (is_array and out.dtype == np.float64 and out.shape == shape):
            reason = f"expected a file's name, or a writable float64 array of shape {shape}."
            raise InputError(reason, argument="out")
        buffer = np.asarray(out)
        if (result := compute(buffer)) is not buffer:
            buffer[:] = result
        return out
    with replace_atomically(out) as temporary_path:
        compute_into_output(
            np.lib.format.open_memmap(temporary_path, "w+", np.float64, shape), shape, compute
        )
    memory_map: Floats = np.load(out, mmap_mode="r")
    return memory_map


def require_separate_output(out: object, x: object, argument: str = "out") -> None:
    """Raise if writing to `out` would change `x`, or a file that it maps."""
    target = Path(out) if isinstance(out, str | os.PathLike) else _get_mapped_file(out)
    items = x.values() if isinstance(x, Mapping) else x if isinstance(x, list | tuple) else [x]
    for array in (item for item in items if isinstance(item, np.ndarray)):
        source = _get_mapped_file(array)
        if target and source and target.exists() and source.exists() and target.samefile(source):
            raise InputError(
                f"{target} is the file that x maps.",
                argument=argument,
                hint="Write to another file.",
            )
        if isinstance(out, np.ndarray) and np.may_share_memory(out, array):
            raise InputError(
                "the array shares memory with x.", argument="out", hint="Pass another array."
            )


def _get_mapped_file(array: object) -> Path | None:
    while isinstance(array, np.ndarray) and not getattr(array, "filename", None):
        array = array.base
    name = getattr(array, "filename", None)
    return Path(name) if isinstance(name, str | os.PathLike) else None
