"""FASTA: a sequence of letters for each record."""

import re
from collections.abc import Sequence

import numpy as np

from kakure.core.errors import InputError, Location, format_value
from kakure.core.types import Array, Name
from kakure.data.values import attach_symbols
from kakure.io.database import Database, Relation
from kakure.io.files import InputFile, iterate_line_blocks
from kakure.io.formats.records import TokenRecords
from kakure.io.limits import require_memory

_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ*-."
_BASES, _AMBIGUOUS_BASES, _AMBIGUOUS_RESIDUES = "ACGTU", "NRYSWKMBDHVX-.", "XBZJ-."
_PROTEIN_ONLY_LETTERS = set(_LETTERS) - set(_BASES + _AMBIGUOUS_BASES)
_COMMENT_PATTERN = re.compile(rb";(?<![^\r\n];)[^\r\n]*")
_SAMPLE_SIZE = 2**20
_INVALID_CODE = 255
_CODE_BY_BYTE = bytes(_LETTERS.find(bytes([i]).upper().decode("latin-1")) % 256 for i in range(256))
_HEADER_PATTERN = re.compile(rb">(?<!\S>)([^\r\n]*)")  # A literal first byte makes the search fast.


def is_fasta(head: str) -> bool:
    return re.match(r"\s*(;[^\n]*\n\s*)*+>", head) is not None


class FastaRecords(TokenRecords):
    format_name, observed_column = "FASTA", 2
    is_protein = False
    """Whether N is a residue and not a missing base. `choose_alphabet` sets it."""

    def __init__(self, file: InputFile) -> None:
        if not is_fasta(file.read_text(2**16)):
            raise InputError(
                'FASTA begins with ">" and a name, but this file does not.',
                location=Location(file=file.name),
            )
        require_memory(file.size, f"Reading {file.name}")
        self.name, self.header = file.name, ["record", "position", "symbol"]
        self.sequence_names = []
        self._codes, starts = bytearray(), list[int]()
        for block in iterate_line_blocks(file.utf8_path):
            block = _COMMENT_PATTERN.sub(b"", block) if b";" in block else block
            letters, *entries = _HEADER_PATTERN.split(block) if b">" in block else [block]
            if starts:  # Only comments precede the first header line.
                self._append_letters(letters)
            for header_line, letters in zip(entries[::2], entries[1::2], strict=True):
                words = header_line.replace(b"\x01", b" ").decode(errors="replace").split()
                self.sequence_names.append(words[0] if words else f"record{len(starts) + 1}")
                starts.append(len(self._codes))
                self._append_letters(letters)
        self.lengths = np.diff([*starts, len(self._codes)])
        if not self.lengths.all():
            record = self.sequence_names[self.lengths.argmin()]
            raise InputError(
                "the record is empty.", location=Location(file=self.name, record=record)
            )

    def _append_letters(self, letters: bytes) -> None:
        codes = letters.translate(_CODE_BY_BYTE, b" \t\r\n")
        if _INVALID_CODE in codes:
            character = re.findall(r"[^A-Za-z*.\- \t\r\n]", letters.decode(errors="replace"))[0]
            record = self.sequence_names[-1]
            raise InputError(
                f"{format_value(character)} is not a base or a residue.",
                location=Location(file=self.name, record=record),
            )
        self._codes += codes

    def read_symbols(self, column: int, known_symbols: Sequence[Name] | None) -> Array:
        """Return the letters. Ambiguity codes and alignment gaps are missing, unless known."""
        symbol_by_letter = {str(symbol).upper(): symbol for symbol in known_symbols or ()}
        missing = dict.fromkeys(_AMBIGUOUS_RESIDUES if self.is_protein else _AMBIGUOUS_BASES)
        return self._attach_symbols(
            [(missing | symbol_by_letter).get(letter, letter) for letter in _LETTERS]
        )

    def _attach_symbols(self, symbols: Sequence[Name | None]) -> Array:
        return attach_symbols(np.frombuffer(self._codes, np.uint8), symbols)

    def get_location(self, row: int, column: int | None = None) -> Location:
        record, position = self.locate_row(row)
        return Location(file=self.name, record=record, position=position)

    def to_relation(self, database: Database, infer_types: bool) -> Relation:
        return database.register_arrays(
            [*self.build_position_columns(), (self.header[2], self._attach_symbols(_LETTERS))]
        )


def choose_alphabet(
    files: list[FastaRecords], format: str | None, known_symbols: Sequence[Name] | None
) -> None:
    """Set `is_protein` from `format`, else from the model's symbols, else from the letters."""
    if format in ("dna", "protein"):
        is_protein = format == "protein"
    elif letters := {str(symbol).upper() for symbol in known_symbols or ()}:
        has_few_bases = 2 * len(letters & set(_BASES)) < len(letters) and not set("ACG") < letters
        is_protein = bool(letters & _PROTEIN_ONLY_LETTERS) or has_few_bases
    else:
        is_protein = _detect_protein(files)
    for file in files:
        file.is_protein = is_protein


def _detect_protein(files: list[FastaRecords]) -> bool:
    counts = np.zeros(len(_LETTERS))
    for file in files:
        sample = np.frombuffer(file._codes, np.uint8)[:: 1 + len(file._codes) // _SAMPLE_SIZE]
        counts += np.bincount(sample, minlength=len(_LETTERS))
    count_by_letter = {
        c: count for c, count in zip(_LETTERS, counts, strict=True) if c not in "X-."
    }
    base_fraction = sum(count_by_letter[c] for c in _BASES + "N") / max(
        sum(count_by_letter.values()), 1
    )
    has_residues = any(
        _LETTERS.find(c) in file._codes for file in files for c in _PROTEIN_ONLY_LETTERS
    )
    if base_fraction < (0.9 if has_residues else 0.5):
        return True
    if has_residues or base_fraction < 0.75:
        raise InputError(
            f"{base_fraction:.0%} of the letters are bases, so the file could be DNA or protein.",
            location=Location(file=files[0].name),
            hint="Give --format dna or --format protein.",
        )
    return False
