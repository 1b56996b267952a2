"""Convert one sheet of an Excel workbook to CSV for the text reader."""

import csv
import datetime
import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Any
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.compute as pc
from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from mpifact.common import format_count
from mpifact.errors import InputError, require
from mpifact.io.batches import replace_labels
from mpifact.io.formats.array_files import wrap_library_errors
from mpifact.io.formats.blocks import File, TextFile, open_archive, open_decompressed
from mpifact.io.parsing import typed_cells
from mpifact.io.table import ColumnRequest, ParsedRows, Table
from mpifact.storage import arrow, limits

# The suffix of a cell that is a valid id but a missing value: an error cell, or a merged cell below the top row.
# The tag is whitespace, so the text reader treats a cell that contains only the tag as empty.
_NO_VALUE_TAG = "\u2001\u2000"
_CELL_ADDRESS = re.compile(rb'<(?:\w+:)?c [^>]*?(?<= )r="([A-Z]+)([0-9]+)"[^>]*+(?<!/)>(?!</)')
_UNEVALUATED_FORMULA = re.compile(rb'<c (?![^>]*t="str")[^>]*><f[^>]*(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>')
_CHUNK_BYTES = 2**22
# A sheet is rejected if the cell count of its empty rows and columns exceeds both _MAX_PADDING_CELLS and
# _MAX_PADDING_RATIO times the count of its other cells.
_MAX_PADDING_CELLS = 10**6
_MAX_PADDING_RATIO = 10


@dataclass(frozen=True)
class Sheet:
    """`tagged_csv` has a line for each row of the sheet, with _NO_VALUE_TAG after error and merged cells."""

    name: str
    tagged_csv: bytes
    warnings: list[str]  # Warning messages, each of which continues a sentence whose subject is the sheet.

    def get_text(self, is_tagged: bool = False) -> TextFile:
        """Return the CSV, with its tags if `is_tagged`. A table of tagged CSV must be passed to `resolve_tags`."""
        return TextFile(self.tagged_csv if is_tagged else self.tagged_csv.replace(_NO_VALUE_TAG.encode(), b""), "utf-8")


def load_sheet(file: File, sheet_name: str | None) -> Sheet:
    """Return the sheet `sheet_name` of the workbook `file`, or by default its first visible sheet with cells."""
    with (
        wrap_library_errors("an Excel workbook", CalamineError, ElementTree.ParseError),
        open_decompressed(file) as stream,
    ):
        content = stream.read()
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        archive = open_archive(io.BytesIO(content))
        for name in _list_candidate_sheets(workbook, sheet_name):
            with archive.open(_find_sheet_path(archive, name)) as xml:
                formula_count = _scan_sheet(xml, name)
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
            if sheet.start is not None:
                return _convert_sheet(sheet, formula_count)
    subject = "no visible sheet has" if sheet_name is None else f"the sheet {sheet_name!r} has no"
    raise InputError(f"{subject} cells; --sheet can name one of {', '.join(map(repr, workbook.sheet_names))}")


def resolve_tags(table: Table) -> Table:
    """Return `table`, reading a tagged cell as its text in a column of ids, and as missing in a column of values."""

    def replace_cells(column: pa.Array, pattern: str, replacement: str) -> pa.Array:
        if not pa.types.is_dictionary(column.type) or column.dictionary.type == pa.int64():
            return column
        return replace_labels(
            column, pc.replace_substring_regex(column.dictionary.cast(arrow.TEXT), pattern, replacement)
        )

    def read_span(span: Any, request: ColumnRequest) -> ParsedRows:
        rows = table.read_span(span, request)
        ids = [replace_cells(column, f"{_NO_VALUE_TAG}$", "") for column in rows.ids]
        values = [replace_cells(column, f"(?s)^.*{_NO_VALUE_TAG}$", "NA") for column in rows.values]
        return replace(rows, ids=ids, values=values)

    return replace(table, read_span=read_span)


def _list_candidate_sheets(workbook: CalamineWorkbook, sheet_name: str | None) -> list[str]:
    """Return the candidate sheet names. As in Excel, `sheet_name` is case-insensitive."""
    worksheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if sheet_name is None:
        return [sheet.name for sheet in worksheets if sheet.visible == SheetVisibleEnum.Visible]
    names = [sheet.name for sheet in worksheets]
    matches = [name for name in names if name.casefold() == sheet_name.casefold()]
    require(matches, f"--sheet names {sheet_name!r}, but the sheets are {', '.join(map(repr, names))}")
    return matches


def _find_sheet_path(archive: zipfile.ZipFile, name: str) -> str:
    """Return the path in `archive` of the XML of the sheet `name`."""
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {element.attrib["Id"]: element.attrib["Target"] for element in relationships}
    elements = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    attributes = {element.attrib["name"]: element.attrib for element in elements}[name]
    [relationship_id] = [value for key, value in attributes.items() if key.endswith("}id")]
    path = posixpath.normpath(posixpath.join("/xl", targets[relationship_id])).lstrip("/")
    return {member.lower(): member for member in archive.namelist()}[path.lower()]


def _scan_sheet(xml: IO[bytes], name: str) -> int:
    """Return the number of formulas with no saved result in `xml`, the XML of the sheet `name`.

    Raises InputError if the sheet's bounding rectangle is too large, since Calamine allocates every cell and aborts the
    process on failure.
    """
    columns: set[bytes] = set()
    rows: set[bytes] = set()
    formula_count = 0
    for chunk in _iterate_chunks(xml):
        addresses = _CELL_ADDRESS.findall(chunk)
        columns.update([column for column, _ in addresses])
        rows.update([row for _, row in addresses])
        if b"<f" in chunk:
            formula_count += len(_UNEVALUATED_FORMULA.findall(chunk))
    last_row = max(map(int, rows), default=0)
    last_column = max(columns, key=_parse_column_name, default=b"")
    area = last_row * _parse_column_name(last_column)
    used_area = len(rows) * len(columns)
    extent = f"the sheet {name!r} reaches row {last_row:,} and column {last_column.decode()}"
    require(
        area - used_area <= max(_MAX_PADDING_CELLS, _MAX_PADDING_RATIO * used_area),
        f"{extent}, but uses only {format_count(len(rows), 'row')} and {format_count(len(columns), 'column')}; "
        "delete the cells outside the table's range",
    )
    require(
        area <= limits.MAX_SHEET_CELLS, f"{extent}, and the limit is {limits.MAX_SHEET_CELLS:,} cells; save it as CSV"
    )
    return formula_count


def _iterate_chunks(xml: IO[bytes]) -> Iterator[bytes]:
    """Yield the contents of `xml` in chunks that end at row boundaries."""
    remainder = b""
    while data := xml.read(_CHUNK_BYTES):
        chunk, _, remainder = (remainder + data).rpartition(b"row>")
        yield chunk


def _parse_column_name(letters: bytes) -> int:
    """Return the 1-based number of the column `letters`.

    >>> _parse_column_name(b"AB")
    28
    """
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def _convert_sheet(sheet: Any, formula_count: int) -> Sheet:
    """Return the calamine `sheet` as a Sheet, without its empty columns."""
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    cells_by_column = list(zip(*rows, strict=True))
    errors = [cell.value for cells in cells_by_column for cell in cells if type(cell) is CellError]
    columns = list(map(_format_column, cells_by_column))
    _fill_merged_cells(columns, sheet.merged_cell_ranges)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(zip(*filter(any, columns), strict=True))
    warnings = []
    if errors:
        warnings.append(
            f"has {format_count(len(errors), 'error cell')} ({', '.join(sorted(set(errors)))}), read as missing"
        )
    if formula_count:
        warnings.append(
            f"has {format_count(formula_count, 'formula')} with no saved result, read as empty; "
            "open and save the workbook in a spreadsheet program"
        )
    return Sheet(sheet.name, text.getvalue().encode(), warnings)


def _fill_merged_cells(columns: list[list[str]], merged_ranges: Any) -> None:
    """Copy the top-left cell of each of `merged_ranges`, with _NO_VALUE_TAG, to the range's other rows in `columns`."""
    for (top, left), (bottom, _) in merged_ranges:
        if left >= len(columns) or top >= len(columns[left]) or not columns[left][top]:
            continue
        cells = columns[left]
        for row in range(top + 1, min(bottom + 1, len(cells))):
            cells[row] = cells[top].removesuffix(_NO_VALUE_TAG) + _NO_VALUE_TAG


def _format_column(cells: tuple[Any, ...]) -> list[str]:
    """Return the text of each of `cells`. The time of day is omitted if it is midnight in all the dates."""
    texts = [cell if type(cell) is str else _format_cell(cell) for cell in cells]
    date_rows = [row for row, cell in enumerate(cells) if isinstance(cell, datetime.date)]
    for row, text in zip(date_rows, typed_cells.strip_midnight([texts[row] for row in date_rows]), strict=True):
        texts[row] = text
    return texts


def _format_cell(cell: Any) -> str:
    if type(cell) is float and abs(cell) < 2**53:  # A fast path, with the same result as `typed_cells.format_cell`.
        return str(int(cell)) if cell.is_integer() else repr(cell)
    return _NO_VALUE_TAG if type(cell) is CellError else typed_cells.format_cell(cell)
