"""BED and bedGraph: zero-based, half-open intervals on chromosomes."""

import re
from collections.abc import Sequence

import numpy as np

from kakure.core.errors import InputError, Location, format_values
from kakure.core.types import Array, Integers
from kakure.io.formats.delimited import DelimitedTable
from kakure.io.formats.dialect import CsvDialect, generate_column_names
from kakure.io.formats.parse_options import ParseOptions
from kakure.io.formats.table import SqlTable

SUFFIXES = "bed", "bedgraph", "bdg", "bg"
_COORDINATE_NAMES = frozendict(
    {
        "chrom": ("chrom", "#chrom", "chr", "#chr", "chromosome", "seqnames", "seqname", "contig"),
        "start": ("start", "chromStart"),
        "end": ("end", "chromEnd", "stop"),
    }
)
_OPTIONAL_FIELDS = "name", "score", "strand"
_PREAMBLE_PATTERN = re.compile(r"\s*$|#|(?:track|browser)\s")
_INTERVAL_PATTERN = re.compile(r"\S[^\t]*?[\t ]+\d+[\t ]+\d+(?:\s|$)")
_SIGNATURE_PATTERN = re.compile(r"(?:#.*\n)*+(?:track \w+=|browser position |chr\w+\t\d+\t\d+\s)")


def is_bed(head: str) -> bool:
    return _SIGNATURE_PATTERN.match(head) is not None


class BedTable(DelimitedTable):
    """Each interval is a step, and each chromosome is a sequence."""

    def _detect_dialect(self, lines: list[str], options: ParseOptions) -> CsvDialect:
        data_index = next(
            (i for i, line in enumerate(lines) if not _PREAMBLE_PATTERN.match(line)), len(lines)
        )
        # Skip a line of column names.
        data_index += not any(map(_INTERVAL_PATTERN.match, lines[data_index : data_index + 1]))
        if not any(map(_INTERVAL_PATTERN.match, lines[data_index : data_index + 1])):
            raise InputError(
                "a BED line begins with a chromosome, start and end.",
                location=Location(file=self.name),
            )
        separator = "\t" if "\t" in lines[data_index] else None
        width = len(lines[data_index].strip().split(separator))
        names = lines[data_index - 1].lstrip("# ").strip().split(separator) if data_index else []
        if len(names) != width or names[1].lower() not in ("start", "chromstart"):
            optional_names = ["value"] if width == 4 else _OPTIONAL_FIELDS
            names = [*_COORDINATE_NAMES, *optional_names, *generate_column_names(width)[6:]][:width]
        self.observable_columns = range(3, width)
        return CsvDialect(separator or " ", "", names, True, data_index, self.default_marks)

    def get_default_roles(self, model_roles: dict[str, str]) -> dict[str, str]:
        return {"by": self.header[0], "time": self.header[1]}

    def find_matching_columns(self, column: str) -> list[int]:
        """Return the columns with this name, or else the column with this one-based number."""
        positions = enumerate(generate_column_names(len(self.header)))
        return super().find_matching_columns(column) or [
            i for i, name in positions if name == column
        ]


def read_intervals(table: SqlTable, by: Sequence[int]) -> list[Array]:
    """Return the dictionary-encoded chromosome, the start and the end of each row."""
    indices = [
        next((index for name in names for index in table.find_matching_columns(name)), None)
        for names in _COORDINATE_NAMES.values()
    ]
    indices[0] = by[0] if indices[0] is None and len(by) == 1 else indices[0]
    if len(columns := [index for index in indices if index is not None]) < len(indices):
        raise InputError(
            f"BED needs coordinates, in columns {format_values(_COORDINATE_NAMES)}, but "
            f"the table has {format_values(table.header)}.",
            location=Location(file=table.name),
            hint="For positions by row, write --segments as CSV.",
        )
    table.retain_columns(columns)
    starts, ends = (_read_coordinates(table, column) for column in columns[1:])
    if (ends < starts).any():
        raise InputError(
            "the interval ends before its start.",
            location=table.get_location(int((ends < starts).argmax())),
        )
    return [table.read_keys(columns[:1]), starts, ends]


def _read_coordinates(table: SqlTable, column: int) -> Integers:
    values = table.parse_numbers(column)
    if not (is_valid := (values >= 0) & (values < 2**53) & (values == values.round())).all():
        location = table.get_location(int(is_valid.argmin()), column)
        raise InputError("a coordinate must be an integer of 0 or more.", location=location)
    return values.astype(np.int64)
