"""Format detection and dispatch, from file names to a `Dataset`."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from os import PathLike

from kakure.core import validation
from kakure.core.display import escape_unprintable
from kakure.core.errors import InputError
from kakure.core.types import Name, PathName
from kakure.data.parsing.cells import parse_missing_values
from kakure.io.columns import ColumnRequest, FamilySpec
from kakure.io.database import Database, QueryError
from kakure.io.dataset import Dataset
from kakure.io.files import InputFile, TemporaryStorage, validate_encoding
from kakure.io.formats import bed
from kakure.io.formats.conllu import ConlluRecords, is_conllu
from kakure.io.formats.delimited import DelimitedTable
from kakure.io.formats.fasta import FastaRecords, choose_alphabet, is_fasta
from kakure.io.formats.npy import read_npy
from kakure.io.formats.parquet import ParquetTable
from kakure.io.formats.records import Records
from kakure.io.formats.spreadsheet import SIGNATURES, read_spreadsheet
from kakure.io.formats.table import SqlTable
from kakure.io.formats.text import TextRecords
from kakure.io.formats.wide import WideTable
from kakure.io.model_protocol import ModelLike
lazy from kakure.data.time_step import TimeStep

FORMATS = "table", "bed", "fasta", "dna", "protein", "conllu", "words", "characters"
_TEXT_FORMAT_BY_COLUMN = frozendict(form="words", word="words", character="characters")
_FASTA_SUFFIXES = "fa", "faa", "fasta", "fna"
_ARGUMENT_BY_OPTION = frozendict({  # Only those whose names differ.
    "column": "columns=", "missing": "missing_values=", "time-format": "time_format=",
    "header": "header=True", "no-header": "header=False",
})  # fmt: skip

logger = logging.getLogger("kakure")


def read(
    paths: PathName | Sequence[PathName],
    columns: str | Sequence[str] | Mapping[str, FamilySpec | None] | None = None,
    *,
    family: FamilySpec | None = None,
    model: ModelLike | None = None,
    by: str | Sequence[str] | None = None,
    time: str | None = None,
    time_step: TimeStep | None = None,
    labels: str | None = None,
    covariates: str | Sequence[str] | None = None,
    transition_covariates: str | Sequence[str] | None = None,
    format: str | None = None,
    sheet: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    units: bool = False,
    wide: bool = False,
    time_format: str | None = None,
    missing_values: Sequence[Name] | None = None,
) -> Dataset:
    """Read one or more files, gzipped or not, for `kk.fit(data.x, ..., **data.options)`.

    Parameters
    ----------
    paths : path or sequence of paths
        Tables, BED, bedGraph, FASTA, CoNLL-U or plain text. "-" is standard input.
    columns : str, sequence of str or dict, optional
        The columns to model, or a dict from each column to its family.
    family : str or Emissions, optional
        The family of the other columns. It determines whether integers are symbols.
    model : HMM, optional
        The model to read the files for. It supplies `columns`, `by`, `time` and the symbols.
    by, time, labels : str, optional
        Column names, as `HMM` takes them. "" means no column, even if the model has one.
    time_step : float or str, optional
        As `HMM` takes it. It is stored in `options`.
    covariates, transition_covariates : str or sequence of str, optional
        Column names. By default, the model's.
    format : str, optional
        "table", "bed" (also for bedGraph), "fasta", "dna" or "protein" (FASTA with that alphabet),
        "conllu", or "words" or "characters" for plain text. By default, it is detected.
    sheet : str, optional
        The sheet to read, if a spreadsheet has several.
    header : bool, optional
        Whether a table has a header, if its first row is ambiguous.
    decimal : {".", ","}, optional
        The decimal mark, if the numbers are ambiguous. The other mark then groups thousands.
    encoding : str, optional
        The text encoding, such as "cp1250", if detection fails.
    units : bool
        Whether the row below the header holds units, if that is ambiguous.
    wide : bool
        Whether each row of a table is a sequence, with a column for each step.
    time_format : str, optional
        The `strptime` format of `time`, such as "%d/%m/%Y", if it is ambiguous.
    missing_values : sequence of str or float, optional
        The strings and numbers that denote a missing value. By default, the model's.

    Returns
    -------
    Dataset
        The columns, and the options that describe them.
    """
    for name, value, choices in ("format", format, FORMATS), ("decimal", decimal, (".", ",")):
        if value is not None:
            validation.validate_choice(name, value, choices)
    roles = {"by": by, "time": time, "labels": labels}
    covariate_names = {"covariates": covariates, "transition_covariates": transition_covariates}
    request = ColumnRequest.from_arguments(columns, family, model, roles, covariate_names)
    storage = TemporaryStorage()
    files = [
        InputFile(path, storage)
        for path in ([paths] if isinstance(paths, str | PathLike) else paths)
    ]
    if not files:
        raise InputError("at least one file is needed.", argument="paths")
    for file in files if encoding else ():
        file.encoding = validate_encoding(str(encoding))
    database = Database(storage, [file.path for file in files])
    parsed_missing_values = None if missing_values is None else parse_missing_values(missing_values)
    missing = (
        model.missing_values if model and parsed_missing_values is None else parsed_missing_values
    )
    options = request.build_parse_options(
        header, decimal, units=units, wide=wide, time_format=time_format, missing_values=missing
    )

    def open_file(file: InputFile, is_irregular: bool) -> Records:
        if file.has_signature(*SIGNATURES):
            return read_spreadsheet(file, database, sheet, options, is_irregular)
        if sheet is not None:
            raise InputError(f"{file.name} is not a spreadsheet.", argument="sheet")
        if file.has_signature(b"PAR1\x15"):
            return ParquetTable(file, database, options)
        if file.has_signature(b"\x93NUMPY"):
            return read_npy(file, database, options)
        file_format = format or _detect_format(
            file, () if request.columns else request.text_columns
        )
        if file_format in ("table", "bed"):
            table_type = bed.BedTable if file_format == "bed" else DelimitedTable
            return table_type(file, database, options, is_irregular)
        if file_format in _TEXT_FORMAT_BY_COLUMN.values():
            return TextRecords(file, by_words=file_format == "words")
        return ConlluRecords(file) if file_format == "conllu" else FastaRecords(file)

    def build_dataset(is_irregular: bool) -> Dataset:
        records = [open_file(file, is_irregular) for file in files]
        if fasta_files := [
            file_records for file_records in records if isinstance(file_records, FastaRecords)
        ]:
            choose_alphabet(
                fasta_files, format, request.model_symbols[0] if request.model_symbols else None
            )
        for index, file_records in enumerate(records) if wide else ():
            if not isinstance(file_records, SqlTable):
                raise file_records.build_unsupported_error("wide")
            records[index] = WideTable(file_records, database, request.role_names)
        return Dataset(records, request, database)

    try:
        with closing(database):
            try:
                data = build_dataset(is_irregular=False)
            except QueryError:
                data = build_dataset(is_irregular=True)
    except InputError as error:
        if format is None and not request.columns and files[0].suffix == "txt":
            hint = "If it is plain text, give --format words or characters."
            error.with_hint(f"{error.hint} {hint}" if error.hint else hint)
        for option in dict.fromkeys(re.findall(r" --([a-z-]+)", error.hint or "")):
            argument = _ARGUMENT_BY_OPTION.get(option, f"{option}=")
            error.add_note(f"In Python, --{option} is {argument}.")
        raise
    forwarded = {"missing_values": parsed_missing_values, "time_step": time_step}
    data.options |= {name: value for name, value in forwarded.items() if value is not None}
    data.notes += [] if encoding else [note for file in files for note in file.notes]
    for note in data.notes:
        logger.warning("%s", escape_unprintable(note))
    return data


def _detect_format(file: InputFile, columns: Sequence[str]) -> str:
    """Return the format of a text file, given the model's `columns`.

    For a model that was fitted to plain text, a file is plain text unless it has those columns.
    """
    head = file.read_text(2**16)
    is_plain_text = file.suffix == "txt" and any(
        column in _TEXT_FORMAT_BY_COLUMN for column in columns
    )
    if file.suffix in _FASTA_SUFFIXES or (
        is_fasta(head) and not (is_plain_text or file.suffix in ("csv", "tsv"))
    ):
        return "fasta"
    if file.suffix in bed.SUFFIXES or (bed.is_bed(head) and not is_plain_text):
        return "bed"
    if file.suffix == "conllu" or is_conllu(head):
        return "conllu"
    first_row = re.split(r'["\t;|,]', head.partition("\n")[0].casefold())
    if len(columns) == 1 and file.suffix in ("txt", "") and columns[0] not in first_row:
        return _TEXT_FORMAT_BY_COLUMN.get(columns[0], "table")
    return "table"
