"""Output checks that run before a command, so that it neither fails late nor overwrites data."""

import os
import re
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import dropwhile, pairwise, takewhile
from pathlib import Path
from typing import TextIO

lazy from pyarrow import ArrowException, parquet

from kakure.core.errors import InputError, Location
from kakure.io.files import get_suffix, is_replaceable, require_writable
from kakure.io.formats import bed

_MAX_HEAD_BYTES = 2**16
_RESULT_HEADER = re.compile(rb"[,\t]state[,\t]probability|^sequence[,\t].*[,\t]state\b")


def check_output(output: Path | None, *inputs: str) -> None:
    """Raise if `output` is an input or is not writable. None is stdout, and "-" is stdin."""
    input_ids = {_get_file_id(sys.stdin if name == "-" else name) for name in inputs} - {None}
    location = Location(file=str(output or "standard output"))
    if _get_file_id(output or sys.stdout) in input_ids:
        raise InputError("this is also an input.", location=location, hint="Write to another file.")
    if output is None:
        return
    if output.is_dir():
        raise InputError("this is a directory.", location=location, hint="Give a file name.")
    if not output.parent.is_dir():
        raise InputError(f"there is no directory {output.parent}.", location=location)
    if is_replaceable(output):
        require_writable(output)


def check_not_sibling_table(output: Path | None, states: Sequence[object], *inputs: str) -> None:
    """Raise if `output` has the layout of an input, as when the shell expands `-o *.csv`."""
    if output is None or not output.is_file():
        return
    suffix, paths = get_suffix(output), [Path(name) for name in inputs if Path(name).is_file()]
    if suffix in bed.SUFFIXES:
        is_sibling = suffix in map(get_suffix, paths) and not _is_segmentation(output, states)
    elif suffix == "conllu":  # A previous result has the same words as an input.
        words = [_read_words(path) for path in paths if get_suffix(path) == suffix]
        is_sibling = bool(words) and _read_words(output) not in ([], *words)
    elif suffix in ("csv", "tsv", "parquet"):
        output_layout = _read_layout(output)
        is_sibling = not any(map(_RESULT_HEADER.search, output_layout)) and any(
            output_layout & _read_layout(path) for path in paths
        )
    else:
        return
    if is_sibling:
        raise InputError(
            "the file has the same layout as an input, so it is not replaced.",
            location=Location(file=str(output)),
            hint="Remove it, or write to another file.",
        )


def _read_layout(path: Path) -> set[bytes]:
    """Return the first lines with every number as 0, or the header of a Parquet file."""
    if get_suffix(path) != "parquet":
        return {re.sub(rb"-?\d[\d.]*", b"0", line) for line in _read_lines(path)[:10]} - {b""}
    with suppress(ArrowException, OSError):
        return {",".join(parquet.read_schema(path).names).encode()}
    return set()


def _read_words(path: Path) -> list[list[bytes]]:
    """Return the index and form of each word in the first sentence of a CoNLL-U file."""
    lines = takewhile(bool, dropwhile(lambda line: not line[:1].isdigit(), _read_lines(path)))
    return [line.split(b"\t")[:2] for line in lines]


def _is_segmentation(path: Path, states: Sequence[object]) -> bool:
    """Return whether a BED file begins with merged intervals that are labelled with `states`."""
    labels = {re.sub(r"\s+", "_", str(name)).encode() for name in (*states, *range(len(states)))}
    rows = [line.split(b"\t") for line in _read_lines(path)[:100]]
    if not all(len(row) == 4 and row[3] in labels for row in rows):
        return False
    return not any((a[0], a[2], a[3]) == (b[0], b[1], b[3]) for a, b in pairwise(rows))


def check_html_output(output: Path) -> None:
    """Raise if `output` is an existing file that is neither empty nor HTML."""
    line = next(iter(_read_lines(output)), b"")
    if line and get_suffix(output) not in ("html", "htm") and not line.lstrip().startswith(b"<"):
        raise InputError(
            "the file is not a page of HTML, so it is not replaced.",
            location=Location(file=str(output)),
            hint="Name another file.",
        )


def _read_lines(path: Path) -> list[bytes]:
    if not path.is_file():
        return []
    with path.open("rb") as file:
        return [line.strip() for line in file.read(_MAX_HEAD_BYTES).splitlines()]


def _get_file_id(file: str | Path | TextIO) -> tuple[int, int] | None:
    """Return the device and inode of a path or a stream, if it is a regular file."""
    with suppress(OSError, ValueError, AttributeError):
        status = Path(file).stat() if isinstance(file, str | Path) else os.fstat(file.fileno())
        return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
    return None
