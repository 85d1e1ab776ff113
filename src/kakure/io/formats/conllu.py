"""CoNLL-U: a sequence of words for each sentence, with their tags."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from kakure.core.errors import InputError, Location, format_value
from kakure.core.types import Array, Name
from kakure.data.parsing.cells import parse_symbols
from kakure.data.values import attach_symbols, factorize_column
from kakure.io.database import Database, Relation
from kakure.io.files import InputFile
from kakure.io.formats.records import TokenRecords
from kakure.io.limits import require_memory

FIELDS = "id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"
_SIGNATURE_PATTERN = re.compile(
    r"\s*(?:#[^\n]*\n\s*)*+(?=[^\n]*\t_)1(?:-\d+)?(?:\t[^\t\n]+){9}$", re.M
)
_NON_WORD_ID_PATTERN = re.compile(r"\d+[-.]\d+")  # A multiword token or an empty node.
_MEMORY_PER_FILE_BYTE = 8


def is_conllu(head: str) -> bool:
    return _SIGNATURE_PATTERN.match(head) is not None


class ConlluRecords(TokenRecords):
    format_name, observed_column, has_selectable_columns = "CoNLL-U", 1, True

    def __init__(self, file: InputFile) -> None:
        require_memory(_MEMORY_PER_FILE_BYTE * file.size, f"Reading {file.name}")
        self.name, self.header, self.sequence_names = file.name, list(FIELDS), []
        self._lines = file.read_text().rstrip().split("\n")
        self._word_line_indices: list[int] = []
        starts, sentence_id, expected_id = [], None, 1
        for i, line in enumerate(self._lines):
            if line.startswith("#") or not line.strip():
                key, _, value = line[1:].partition("=")
                sentence_id = value.strip() if key.strip() == "sent_id" else sentence_id
                continue
            if (field_count := line.count("\t") + 1) != len(FIELDS):
                raise InputError(
                    f"CoNLL-U has {len(FIELDS)} fields between tabs, but this line has "
                    f"{field_count}.",
                    location=Location(file=self.name, line=i + 1),
                )
            word_id = line[: line.index("\t")]
            if word_id == "1":
                starts.append(len(self._word_line_indices))
                self.sequence_names.append(sentence_id or str(len(starts)))
                sentence_id, expected_id = None, 1
            if word_id == str(expected_id):
                self._word_line_indices.append(i)
                expected_id += 1
            elif not _NON_WORD_ID_PATTERN.fullmatch(word_id):
                raise InputError(
                    f"expected word {expected_id}, or a new sentence, but got "
                    f"{format_value(word_id)}.",
                    location=Location(file=self.name, line=i + 1),
                )
        if not starts:
            raise InputError("the file has no sentences.", location=Location(file=self.name))
        self.lengths = np.diff([*starts, len(self._word_line_indices)])

    def _factorize_field(self, column: int) -> tuple[list[str], NDArray[np.intp]]:
        cells = (self._lines[i].split("\t", column + 1)[column] for i in self._word_line_indices)
        return factorize_column(np.fromiter(cells, object, len(self._word_line_indices)))

    def read_symbols(self, column: int, known_symbols: Sequence[Name] | None) -> Array:
        cells, codes = self._factorize_field(column)
        is_text = FIELDS[column] in ("form", "lemma")  # There, "_" may be the word itself.
        return attach_symbols(
            codes, parse_symbols(cells, known_symbols, [""] if is_text else ["", "_"])
        )

    def get_location(self, row: int, column: int | None = None) -> Location:
        return Location(file=self.name, line=self._word_line_indices[row] + 1)

    def to_relation(self, database: Database, infer_types: bool) -> Relation:
        fields = zip(FIELDS, map(self._factorize_field, range(len(FIELDS))), strict=True)
        columns = [(name, attach_symbols(codes, cells)) for name, (cells, codes) in fields]
        return database.register_arrays(
            [("sentence", self.build_position_columns()[0][1]), *columns]
        )

    def format_with_tags(self, field: str | None, tags: Iterable[str]) -> str:
        """Return the text with each tag in `field` or, if there is no such field, in `misc`."""
        lines, columns = self._lines.copy(), self.find_matching_columns(field or "")
        for i, tag in zip(self._word_line_indices, tags, strict=True):
            cells = lines[i].split("\t")
            if columns:
                cells[columns[0]] = tag
            else:
                attributes = [
                    c for c in cells[-1].split("|") if c != "_" and not c.startswith("State=")
                ]
                cells[-1] = "|".join([*attributes, f"State={tag}"])
            lines[i] = "\t".join(cells)
        return "\n".join(lines) + "\n\n"
