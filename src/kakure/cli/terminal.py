"""Standard output, warnings and the progress bar."""

import json
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

lazy from numba.core import event
lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from kakure.core.display import escape_unprintable
from kakure.core.errors import InputError, Location, format_values
from kakure.io.files import get_suffix, open_output
lazy from kakure.kernels.compiler import UNCACHED_KERNELS

_COMPILE_NOTICE_DELAY = 0.7  # Seconds.


def resolve_output_format(
    output: Path | None, requested: str | None, formats: Sequence[str]
) -> str:
    """Return `requested`, or else the format of the output's suffix, or else `formats[0]`."""
    suffix = get_suffix(output) if output else ""
    suffix = "bedgraph" if suffix in ("bg", "bdg") else suffix
    output_format = requested or (formats[0] if suffix in ("", "txt") else suffix)
    if output_format not in formats:
        raise InputError(
            f"cannot write this as {output_format}.",
            argument=None if output else "--to",
            location=Location(file=str(output)) if output else None,
            hint=f"Choose from {format_values(formats)}.",
        )
    if output_format == "parquet" and output is None and sys.stdout.isatty():
        raise InputError(
            "Parquet is a binary format.", argument="--to", hint="Give a file, with -o."
        )
    return output_format


def print_result(result: object) -> None:
    """Print to standard output in UTF-8, regardless of the locale."""
    with open_output(None) as stdout:
        stdout.write(f"{result}\n".encode(errors="replace"))


def print_json(fields: Mapping[str, object]) -> None:
    """Print a JSON object. Infinity and NaN become strings, because JSON has neither."""
    text = json.dumps(fields)
    if "Infinity" in text or "NaN" in text:
        text = json.dumps(json.loads(text, parse_constant=lambda constant: str(float(constant))))
    print_result(text)


def print_warning(text: str) -> None:
    print(escape_unprintable(text), file=sys.stderr)


class StderrHandler(logging.Handler):
    """A log handler that looks up `sys.stderr` on each call, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print_warning(record.getMessage())


@contextmanager
def show_progress(description: str) -> Iterator[Callable[[float], None]]:
    """Show a progress bar if stderr is a terminal. Yield a callback for the fraction completed."""
    with _announce_compilation():
        if not sys.stderr.isatty():
            yield lambda fraction: None
            return
        columns = description, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
            task_id = progress.add_task(description, total=None)
            yield lambda fraction: progress.update(task_id, completed=fraction, total=1)


@contextmanager
def _announce_compilation() -> Iterator[None]:
    """Print one notice if Numba is still compiling after `_COMPILE_NOTICE_DELAY`."""

    class CompileListener(event.Listener):  # type: ignore[misc]
        deadline: float | None = None

        def on_start(self, _event: object) -> None:
            self.deadline = self.deadline or time.monotonic() + _COMPILE_NOTICE_DELAY
            if time.monotonic() > self.deadline:
                remedy = "To keep the result, set NUMBA_CACHE_DIR to a writable directory."
                suffix = remedy if UNCACHED_KERNELS else "Later runs will skip this."
                print_warning(f"Compiling for this processor. {suffix}")
                self.deadline = math.inf

        def on_end(self, _event: object) -> None:
            pass

    with event.install_listener("numba:compile", CompileListener()):
        yield
