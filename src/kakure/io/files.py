"""Input from files or pipes, and atomic output, in which a failure leaves the old file intact."""

import codecs
import gzip
import os
import re
import shutil
import sys
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import IO, Any, BinaryIO

lazy import chardet

from kakure.core.errors import InputError, Location, format_value
from kakure.core.types import PathName
from kakure.io.limits import require_bounded_expansion
from kakure.io.temporary import register_path, remove_path

_BLOCK_SIZE = 2**18
_ENCODING_SAMPLE_SIZE = 2**17  # Bytes.
_MIN_CONFIDENCE = 0.02  # Below this, chardet confuses Western accents with Cyrillic or Greek.
# A table has few letters, so with more candidates chardet often detects a rare encoding.
_ENCODINGS = (
    "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32",
    "cp1252", "cp1251", "cp1253", "cp932", "cp949", "gb18030", "big5",
)  # fmt: skip
_GLOB_OR_SURROGATE = re.compile(r"[*?\[\ud800-\udfff]")  # DuckDB cannot open such paths.


@contextmanager
def _attribute_errors_to(path: PathName) -> Iterator[None]:
    """Set `path` as the file name of an `OSError`, which has none or a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


class TemporaryStorage:
    """A private directory that is created on first use and removed with this object."""

    def __init__(self) -> None:
        self._name_counter = count()

    @cached_property
    def directory(self) -> Path:
        directory = Path(tempfile.mkdtemp(prefix="kakure-")).resolve()
        register_path(directory)
        weakref.finalize(self, remove_path, directory)
        return directory

    def generate_path(self) -> Path:
        return self.directory / str(next(self._name_counter))

    @contextmanager
    def create_file(self, mode: str = "wb") -> Iterator[IO[Any]]:
        """Open a new file. Text is written as UTF-8, without newline translation."""
        encoding, newline = (None, None) if "b" in mode else ("utf-8", "")
        with (
            _attribute_errors_to(self.directory.parent),
            self.generate_path().open(mode, encoding=encoding, newline=newline) as file,
        ):
            yield file

    def copy_stream[Data: (str, bytes)](self, stream: IO[Data], mode: str = "wb") -> Path:
        with self.create_file(mode) as file:
            shutil.copyfileobj(stream, file)
        return Path(file.name)


class InputFile:
    """An input, whose content at `path` is decompressed and can be read more than once."""

    def __init__(self, name: PathName, storage: TemporaryStorage) -> None:
        self.name = "standard input" if name == "-" else os.fspath(name)
        self.suffix, self.storage = get_suffix(name), storage
        self.path = Path(name).resolve()
        if name == "-":
            self.path = storage.copy_stream(sys.stdin.buffer)
        elif not Path(name).is_file() or _GLOB_OR_SURROGATE.search(str(self.path)):
            with Path(name).open("rb") as stream:
                self.path = storage.copy_stream(stream)
        if self.has_signature(b"\x1f\x8b"):
            self.path = self._decompress()
        self.size = self.path.stat().st_size

    def _decompress(self) -> Path:
        hint = "If that is intended, decompress it first."
        try:
            with (
                self.path.open("rb") as compressed,
                gzip.open(compressed) as decompressed,
                self.storage.create_file() as output,
            ):
                while block := decompressed.read(_BLOCK_SIZE):
                    output.write(block)
                    require_bounded_expansion(self.name, compressed.tell(), output.tell(), hint)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(
                f"the gzip file is damaged: {error}.", location=Location(file=self.name)
            ) from None
        return Path(output.name)

    def has_signature(self, *signatures: bytes) -> bool:
        with self.path.open("rb") as file:
            return file.read(8).startswith(signatures)

    @cached_property
    def encoding(self) -> str:
        if not (sample := self._sample_non_ascii()):
            return "utf-8"
        detection = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding=None)
        if not detection["encoding"]:
            raise self._build_format_error()
        encoding = detection["encoding"].lower().replace("ascii", "utf-8")
        text, cp1252_text = (sample.decode(name, "replace") for name in (encoding, "cp1252"))
        if detection["confidence"] < _MIN_CONFIDENCE and text != cp1252_text:
            line = format_value(self._find_non_ascii_line())
            raise InputError(
                f"the file is not UTF-8, and the line {line} does not show its encoding.",
                location=Location(file=self.name),
                hint="Give --encoding, such as cp1252.",
            )
        return encoding

    def _iterate_non_ascii_lines(self) -> Iterator[bytes]:
        for block in iterate_line_blocks(self.path):
            if not block.isascii():
                yield from (line for line in block.splitlines() if not line.isascii())

    def _find_non_ascii_line(self) -> str:
        return next(self._iterate_non_ascii_lines(), b"").decode("ascii", "replace")

    def _sample_non_ascii(self) -> bytes:
        """Return the non-ASCII lines without their numbers, which would outweigh a few letters."""
        with self.path.open("rb") as file:
            if (
                b"\0\n" in (head := file.read(_ENCODING_SAMPLE_SIZE))
                or head.count(0) > len(head) / 20
            ):
                return head  # Binary, or UTF-16 or UTF-32, whose newline is several bytes.
        lines, size = dict[bytes, None](), 0
        for line in self._iterate_non_ascii_lines():
            lines[
                re.sub(rb"(?<![\x80-\xff])[\d.,;\0-\x1f]+", b" ", line[:_ENCODING_SAMPLE_SIZE])
            ] = None
            if (size := size + len(line)) > _ENCODING_SAMPLE_SIZE:
                break
        return b"\n".join(lines)

    @property
    def notes(self) -> list[str]:
        """A warning if the detected encoding is not Unicode, as the detection may be wrong."""
        if (encoding := vars(self).get("encoding", "utf")).startswith("utf"):
            return []
        return [
            f"{self.name}: read as {encoding}. If letters are decoded wrongly, give --encoding."
        ]

    def _build_format_error(self) -> InputError:
        return InputError(
            "the file is neither text in one encoding, nor Parquet, xlsx or .npy.",
            location=Location(file=self.name),
            hint="If it is text, give --encoding.",
        )

    @contextmanager
    def open_text(self, newline: str | None = None) -> Iterator[IO[str]]:
        try:
            with self.path.open(encoding=self.encoding, newline=newline) as text:
                yield text
        except UnicodeError:
            raise self._build_format_error() from None

    def read_text(self, size: int = -1) -> str:
        with self.open_text() as text:
            return text.read(size)

    @cached_property
    def utf8_path(self) -> Path:
        """The path of the content in UTF-8, without a byte-order mark."""
        if self.encoding == "utf-8":
            return self.path
        with self.open_text("") as text:
            return self.storage.copy_stream(text, "w")


def iterate_line_blocks(path: Path, skipped_line_count: int = 0) -> Iterator[bytes]:
    """Yield blocks of complete lines that fit in the CPU cache."""
    with path.open("rb") as file:
        for _ in range(skipped_line_count):
            file.readline()
        while block := file.read(_BLOCK_SIZE) + file.readline():
            yield block


def get_suffix(path: PathName) -> str:
    """Return the lower-case extension, such as "csv" for a.csv or A.CSV.gz."""
    return Path(os.fspath(path).lower().removesuffix(".gz")).suffix[1:]


def is_replaceable(path: PathName | None) -> bool:
    """Return whether `path` is a regular or new file, not standard output, a device or a pipe."""
    return path is not None and (Path(path).is_file() or not Path(path).exists())


def require_writable(path: PathName) -> None:
    """Raise the `OSError` that `replace_atomically` would, also for a read-only file."""
    with _reserve_temporary_path(path) as temporary_path:
        temporary_path.touch()
        if Path(path).exists():
            os.close(os.open(path, os.O_WRONLY))


@contextmanager
def open_output(path: PathName | None) -> Iterator[BinaryIO | gzip.GzipFile]:
    """Open `path`, with gzip if it ends in .gz, or standard output if it is None."""
    if path is None:
        sys.stdout.flush()
        yield sys.stdout.buffer
        sys.stdout.flush()  # Flush here, where a closed pipe exits without an error message.
        return
    with _open_for_writing(path) as file:
        if Path(path).suffix.lower() == ".gz":
            with gzip.GzipFile("", "wb", 6, file, mtime=0) as compressed:
                yield compressed
        else:
            yield file


@contextmanager
def _open_for_writing(path: PathName) -> Iterator[BinaryIO]:
    if not is_replaceable(path):
        with _attribute_errors_to(path), Path(path).open("wb") as file:
            yield file
        return
    with replace_atomically(path) as temporary_path, temporary_path.open("xb") as file:
        if Path(path).exists():
            shutil.copymode(path, temporary_path)
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def replace_atomically(path: PathName) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block succeeds."""
    with _reserve_temporary_path(path) as temporary_path:
        yield temporary_path
        temporary_path.replace(Path(path).resolve())


@contextmanager
def _reserve_temporary_path(path: PathName) -> Iterator[Path]:
    """Yield a temporary path in the directory of `path`. Any `OSError` names `path`."""
    temporary_path = Path(path).resolve().with_name(f".kakure-{os.urandom(6).hex()}.tmp")
    register_path(temporary_path)
    try:
        with _attribute_errors_to(path):
            yield temporary_path
    finally:
        remove_path(temporary_path)


def validate_encoding(name: str) -> str:
    """Return the name of the codec for `name`. For UTF-8, the codec skips a byte-order mark."""
    try:
        b"?".decode(name, "ignore")
    except LookupError, ValueError:
        raise InputError(
            f"there is no encoding called {format_value(name)}.", argument="encoding"
        ) from None
    return "utf-8-sig" if (codec_name := codecs.lookup(name).name) == "utf-8" else codec_name
