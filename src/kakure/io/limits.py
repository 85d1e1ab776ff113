"""Size limits, which are checked before time or memory is spent on an input."""

from contextlib import suppress
from pathlib import Path

from kakure.core.errors import InputError, Location

MAX_STATES = 1_000_000
MAX_SYMBOLS = 5_000_000
MAX_COLUMNS = 10_000
MAX_MODEL_BYTES = 2**30
MAX_EMISSIONS_DEPTH = 8
MAX_LINE_LENGTH = 2**24
MAX_EXPANSION = 100
_UNCHECKED_EXPANSION_BYTES = 2**26
_UNCHECKED_MEMORY_BYTES = 2**27


def format_byte_count(n_bytes: float) -> str:
    return f"{n_bytes / 2**30:,.1f} GB" if n_bytes >= 2**30 else f"{n_bytes / 2**20:,.0f} MB"


def require_at_most(
    count: int,
    limit: int,
    unit: str,
    *,
    argument: str | None = None,
    location: Location | None = None,
) -> None:
    if count > limit:
        reason = f"found {count:,} {unit}, and the limit is {limit:,}."
        raise InputError(reason, argument=argument, location=location)


def require_bounded_expansion(file_name: str, size: int, expanded_size: int, hint: str) -> None:
    if expanded_size > max(_UNCHECKED_EXPANSION_BYTES, MAX_EXPANSION * size):
        raise InputError(
            f"the file expands to over {MAX_EXPANSION} times its size, which is the limit.",
            location=Location(file=file_name),
            hint=hint,
        )


def require_memory(n_bytes: float, description: str) -> None:
    """Raise if `n_bytes` are not free. The system would overcommit, and then kill the process."""
    if n_bytes > _UNCHECKED_MEMORY_BYTES and n_bytes > (free := _get_free_memory()):
        raise InputError(
            f"{description} needs about {format_byte_count(n_bytes)} of memory, "
            f"and {format_byte_count(free)} is free."
        )


def _get_free_memory() -> int:
    """Return the bytes available under the limits of the machine, container and process."""
    import psutil

    process, free = psutil.Process(), [psutil.virtual_memory().available]
    with suppress(OSError, ValueError):  # There is no cgroup, or its limit is "max".
        free += [int(Path("/sys/fs/cgroup/memory.max").read_text()) - process.memory_info().rss]
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        free += [limit - process.memory_info().vms]
    return max(min(free), 0)
