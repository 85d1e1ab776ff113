"""Plain text: a sequence of words, or of characters, for each line."""

import re
from collections.abc import Sequence
from itertools import chain
from unicodedata import category, normalize

import numpy as np

from kakure.core.errors import InputError, Location
from kakure.core.types import Array, Name
from kakure.data.parsing.cells import parse_symbols
from kakure.data.values import attach_symbols, factorize_column
from kakure.io.database import Database, Relation
from kakure.io.files import InputFile
from kakure.io.formats.records import TokenRecords
from kakure.io.limits import require_memory

_MEMORY_PER_FILE_BYTE = 30


class TextRecords(TokenRecords):
    format_name, observed_column = "plain text", 2

    def __init__(self, file: InputFile, by_words: bool) -> None:
        require_memory(_MEMORY_PER_FILE_BYTE * file.size, f"Reading {file.name}")
        text = normalize("NFC", file.read_text())
        tokenize = _compile_word_pattern(text).findall if by_words else str.strip
        lines = {i: tokenize(line) for i, line in enumerate(text.split("\n"), 1) if line.strip()}
        if not lines:
            raise InputError("the file has no text.", location=Location(file=file.name))
        self.name, self.sequence_names = file.name, list(lines)
        self.header = ["line", "position", "word" if by_words else "character"]
        self.lengths = np.array(list(map(len, lines.values())))
        tokens = np.fromiter(chain.from_iterable(lines.values()), object, self.lengths.sum())
        self._tokens, self._codes = factorize_column(tokens)

    def read_symbols(self, column: int, known_symbols: Sequence[Name] | None) -> Array:
        return attach_symbols(self._codes, parse_symbols(self._tokens, known_symbols, ()))

    def get_location(self, row: int, column: int | None = None) -> Location:
        line, position = self.locate_row(row)
        return Location(
            file=self.name, line=int(line), position=position, position_unit=self.header[2]
        )

    def to_relation(self, database: Database, infer_types: bool) -> Relation:
        tokens = self.header[2], attach_symbols(self._codes, self._tokens)
        return database.register_arrays([*self.build_position_columns(), tokens])


def _compile_word_pattern(text: str) -> re.Pattern[str]:
    """Return a pattern that splits at spaces, with leading and trailing punctuation as words."""
    punctuation = re.escape("".join(c for c in set(text) if category(c).startswith("P")))
    return re.compile(rf"[^\s{punctuation}](?:\S*[^\s{punctuation}])?|\S")
