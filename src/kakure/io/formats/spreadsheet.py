"""A sheet of a workbook, which is converted to TSV and read by the rules for CSV."""

import csv
import re
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import PurePosixPath
from xml.etree import ElementTree

lazy from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from kakure.core.errors import InputError, Location, format_value, format_values
from kakure.data.parsing.cells import casefold_name
from kakure.data.parsing.numbers import choose_default_marks
from kakure.io import limits
from kakure.io.database import Database
from kakure.io.files import InputFile
from kakure.io.formats.delimited import DelimitedTable
from kakure.io.formats.dialect import CsvDialect, detect_dialect
from kakure.io.formats.parse_options import ParseOptions
from kakure.io.formats.table import SqlTable

SIGNATURES = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_WORKBOOK_PATH, _SHARED_STRINGS_PATH = "xl/workbook.xml", "xl/sharedStrings.xml"
# The end of a formula, then of its cell, with no value between. An empty string is a value.
_UNCALCULATED_FORMULA_PATTERN = re.compile(rb"(?:</f>|<f [^<>]*/>)\s*(?:<v ?/>|<v></v>)?\s*</c>")
_NON_EMPTY_CELL_PATTERN = re.compile(rb"""\sr=["']([A-Z]{1,3})(\d{1,9})["'][^<>/]*>""")
_SHARED_STRING_PATTERN = re.compile(rb't="s"[^<>]*>\s*<v>(\d{1,9})<')
_HEAD_ROW_COUNT = 200
_MAX_SPARSE_AREA = 2**22  # Cells.
_MAX_AREA_PER_CELL = 16
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    ElementTree.ParseError,
    LookupError,
    RuntimeError,
)
_EXPANSION_HINT = "Save the sheet as CSV."


class _SheetTable(DelimitedTable):
    """A sheet as TSV. Only the text cells of `head_rows` determine the decimal marks of text."""

    def __init__(
        self,
        head_rows: Iterable[Iterable[object]],
        file: InputFile,
        database: Database,
        options: ParseOptions,
        is_irregular: bool,
    ) -> None:
        texts = (cell for row in head_rows for cell in row if isinstance(cell, str))
        self._decimal_marks = dict(choose_default_marks(texts, "\t"))
        # 1.234 may come from a numeric cell, so "." never groups thousands.
        self._decimal_marks.setdefault(".", "")
        super().__init__(file, database, options, is_irregular)

    def _detect_dialect(self, lines: list[str], options: ParseOptions) -> CsvDialect:
        return detect_dialect(self.name, lines, options, '"', "\t")._replace(
            default_marks=self._decimal_marks
        )


def read_spreadsheet(
    file: InputFile,
    database: Database,
    sheet_name: str | None,
    options: ParseOptions,
    is_irregular: bool,
) -> SqlTable:
    """Read the sheet `sheet_name`, or by default the longest visible sheet."""
    location = Location(file=file.name)
    try:
        sheet, non_empty_count = _load_sheet(file, sheet_name)
    except InputError:
        raise
    except (CalamineError, ValueError, EOFError, *_CORRUPTION_ERRORS) as error:
        raise InputError(
            f"the file is not a spreadsheet, or is damaged: {error}.", location=location
        ) from None
    limits.require_at_most(sheet.width, limits.MAX_COLUMNS, "columns", location=location)

    def format_cell(cell: object) -> str:
        if isinstance(cell, float):  # Spreadsheets store all numbers as floats.
            return repr(cell).removesuffix(".0").replace(".", options.decimal or ".")
        return str(getattr(cell, "value", cell))  # An error's value is its text, such as #DIV/0!.

    empty_row = [""] * (sheet.width == 1)  # In a table of one column, it is a missing value.
    with file.storage.create_file("w") as output:
        rows = sheet.iter_rows(preserve_errors=True) if sheet.height else ()
        texts = (map(format_cell, row) if row.count("") < len(row) else empty_row for row in rows)
        csv.writer(output, delimiter="\t").writerows(texts)
    tsv_file = InputFile(output.name, file.storage)
    tsv_file.name, tsv_file.encoding = file.name, "utf-8"
    table = _SheetTable(
        sheet.to_python(nrows=_HEAD_ROW_COUNT), tsv_file, database, options, is_irregular
    )
    if non_empty_count > 1:
        table.notes += [
            f"read the longest sheet, {format_value(sheet.name)}. For another, give --sheet."
        ]
    return table


def _load_sheet(file: InputFile, sheet_name: str | None) -> tuple[CalamineSheet, int]:
    """Return the sheet, and the number of candidate sheets that are not empty."""
    if file.has_signature(SIGNATURES[0]):
        with zipfile.ZipFile(file.path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            limits.require_bounded_expansion(file.name, file.size, size, _EXPANSION_HINT)
            limits.require_memory(3 * size, f"Reading {file.name}")
            if member := archive.testzip():  # calamine would read past a declared size.
                raise zipfile.BadZipFile(f"{format_value(member)} has the wrong checksum")
    with file.path.open("rb") as stream:
        workbook = CalamineWorkbook.from_filelike(stream)
    if sheet_name is None:
        names = [s.name for s in workbook.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
    else:
        names = [n for n in workbook.sheet_names if casefold_name(n) == casefold_name(sheet_name)]
    longest, formula_cell, non_empty_count = None, None, 0
    for name in names:
        xml, strings = _read_xml(file, name)
        _require_compact(file, name, xml, strings)
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        non_empty_count += bool(sheet.height)
        if longest is None or sheet.height > longest.height:
            longest, formula_cell = sheet, _find_uncalculated_formula(xml)
    if longest is None:
        description = "visible sheet" if sheet_name is None else f"sheet {format_value(sheet_name)}"
        raise InputError(
            f"there is no {description}.",
            location=Location(file=file.name),
            hint=f"It has {format_values(workbook.sheet_names)}.",
        )
    if formula_cell:
        raise InputError(
            f"{formula_cell} of sheet {format_value(longest.name)} is a formula that was never "
            "calculated.",
            location=Location(file=file.name),
            hint="Open the file in a spreadsheet program, and save it again.",
        )
    return longest, non_empty_count


def _require_compact(file: InputFile, sheet_name: str, xml: bytes, strings: bytes) -> None:
    """Raise if loading the sheet would need far more memory than the file's size.

    calamine stores every cell of the bounding box, and a copy of a shared string for each use.
    """
    letters, rows, count = set[bytes](), set[bytes](), 0
    for count, match in enumerate(_NON_EMPTY_CELL_PATTERN.finditer(xml), 1):  # noqa: B007
        letters.add(match[1])
        rows.add(match[2])
    if count:
        first, *_, last = sorted([*letters] * 2, key=_parse_column_letters)
        width, last_row = (
            _parse_column_letters(last) - _parse_column_letters(first) + 1,
            max(map(int, rows)),
        )
        area = width * (last_row - min(map(int, rows)) + 1)
        if area > max(_MAX_SPARSE_AREA, _MAX_AREA_PER_CELL * count):
            raise InputError(
                f"sheet {format_value(sheet_name)} is mostly empty, but has cells as far as column "
                f"{last.decode()} and row {last_row:,}.",
                location=Location(file=file.name),
                hint="Remove those outside the table.",
            )
    sizes = list(map(len, strings.split(b"<si>")[1:]))
    if max(sizes, default=0) > 1000:
        size = sum(sizes[int(match[1])] for match in _SHARED_STRING_PATTERN.finditer(xml))
        limits.require_bounded_expansion(file.name, file.size, size, _EXPANSION_HINT)


def _parse_column_letters(letters: bytes) -> int:
    return sum((c - ord("A") + 1) * 26**i for i, c in enumerate(letters[::-1]))


def _find_uncalculated_formula(xml: bytes) -> str | None:
    """Return a description of the first formula cell that has no cached value, or None.

    Libraries that write xlsx do not calculate formulas, and calamine reads such a cell as empty.
    """
    for match in _UNCALCULATED_FORMULA_PATTERN.finditer(xml) if b"</f>" in xml else ():
        cell = xml[xml.rfind(b"<c", 0, match.start()) : match.start()].partition(b">")[0]
        if b't="str"' not in cell or b"<v" not in match[0]:
            reference = re.search(rb'\br="([A-Z]+\d+)"', cell)
            return f"cell {reference[1].decode()}" if reference else "a cell"
    return None


def _read_xml(file: InputFile, sheet_name: str) -> tuple[bytes, bytes]:
    """Return the XML of a sheet and of the shared strings. Both are empty if it is not xlsx."""
    if not file.has_signature(SIGNATURES[0]):
        return b"", b""
    with zipfile.ZipFile(file.path) as archive:
        if _WORKBOOK_PATH not in archive.namelist():
            return b"", b""
        parts = _WORKBOOK_PATH, "xl/_rels/workbook.xml.rels"
        workbook, links = (ElementTree.fromstring(archive.read(part)) for part in parts)
        entry = {element.get("name"): element for element in workbook.iterfind(".//{*}sheet")}[
            sheet_name
        ]
        attributes = {key.rpartition("}")[2]: value for key, value in entry.items()}
        target = {link.get("Id"): link.attrib["Target"] for link in links}[attributes["id"]]
        strings = (
            archive.read(_SHARED_STRINGS_PATH)
            if _SHARED_STRINGS_PATH in archive.namelist()
            else b""
        )
        return archive.read(str(PurePosixPath("/xl", target)).lstrip("/")), strings
