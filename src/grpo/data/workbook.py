"""Records from an .xlsx workbook. Every cell becomes text, as it does in a CSV file."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from typing import Any
from xml.etree import ElementTree

from grpo.data.grid import GridRow, grid_records, header_index, skip_title
from grpo.data.rows import Record, require_size
from grpo.data.tables import library_errors
from grpo.errors import UserError

_WORKBOOK = "xl/workbook.xml"
_FORMAT_LITERALS = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]')
_RETYPE = "Format the column as Text, and type the value again"


@dataclass
class _Sheet:
    title: str
    rows: list[GridRow] = field(default_factory=list)
    merged: list[Any] = field(default_factory=list)  # openpyxl's CellRange
    # (row number, message). They count only in the table, not in a title or on another sheet.
    faults: list[tuple[int, str]] = field(default_factory=list)
    pictures: list[tuple[int, int]] = field(default_factory=list)  # (row, column), from 1


def is_workbook(content: bytes) -> bool:
    try:
        return content.startswith(b"PK") and _WORKBOOK in _archive(content).namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return b"xl/" in content  # a damaged one, which reading will name as such


def workbook_records(content: bytes, name: str, prompt_column: str) -> Iterator[Record]:
    with library_errors(name, "Save or copy the workbook again."), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # openpyxl's are about styles and other features
        sheets = [sheet for sheet in _visible_sheets(content, name) if sheet.rows]
    if not sheets:
        return iter(())
    named = [sheet for sheet in sheets if header_index(sheet.rows, prompt_column) is not None]
    if len(named) > 1:
        raise UserError(
            f"{name} has a column {prompt_column!r} on the sheets {[s.title for s in named]!r:.400}"
            ". Hide all but one, or save each as a file of its own."
        )
    sheet = named[0] if named else max(sheets, key=lambda sheet: len(sheet.rows))
    where = f"{name}, sheet {sheet.title!r}"
    header, *rows = skip_title(sheet.rows, f"{where}, row", prompt_column)
    if faults := [fault for fault in sheet.faults if fault[0] >= header.first]:
        raise UserError(f"{where}, {min(faults)[1]}.")
    _require_no_pictures(sheet.pictures, header, rows, where)
    width = max(len(row.cells) for row in (header, *rows))
    for row in (header, *rows):
        row.cells.extend([""] * (width - len(row.cells)))
    _fill_merged(sheet.merged, header, rows, where)
    return grid_records(header, rows, f"{where}, row")


def _archive(content: bytes) -> zipfile.ZipFile:
    return zipfile.ZipFile(io.BytesIO(content))


def _visible_sheets(content: bytes, name: str) -> Iterator[_Sheet]:
    try:
        import openpyxl  # type: ignore[import-untyped]
    except ImportError:
        raise UserError(
            f"{name} is an Excel workbook, which needs openpyxl. "
            'In your clone of grpo, run: pip install ".[excel]"'
        ) from None
    archive = _archive(content)
    require_size(sum(part.file_size for part in archive.infolist()), f"{name}, unpacked,")
    never_calculated = bool(re.search(rb'fullCalcOnLoad="(1|true)"', archive.read(_WORKBOOK)))
    book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    for worksheet in book.worksheets:
        if worksheet.sheet_state == "visible":
            sheet = _Sheet(worksheet.title)
            _read_cells(worksheet, sheet)
            _read_layout(worksheet, sheet, never_calculated)
            sheet.pictures += _picture_corners(worksheet, archive)
            yield sheet


def _read_cells(worksheet: Any, sheet: _Sheet) -> None:
    worksheet.reset_dimensions()  # some programs state too few rows
    for number, cells in enumerate(worksheet.iter_rows(), start=1):
        texts = []
        for cell in cells:
            try:
                texts.append(_text(cell))
            except ValueError as error:
                texts.append(str(cell.value))
                sheet.faults.append((number, f"cell {cell.coordinate} {error}"))
        while texts and not texts[-1]:
            texts.pop()
        if any(text.strip() for text in texts):
            sheet.rows.append(GridRow(number, number, texts))


def _read_layout(worksheet: Any, sheet: _Sheet, never_calculated: bool) -> None:
    """Merged cells, and formulas with no result. openpyxl's streaming reader shows neither."""
    from openpyxl.worksheet.cell_range import CellRange  # type: ignore[import-untyped]

    for _, node in ElementTree.iterparse(worksheet._get_source()):
        tag = node.tag.rpartition("}")[2]
        if tag == "mergeCell":
            sheet.merged.append(CellRange(node.get("ref")))
        elif tag == "c" and node.find("{*}f") is not None:
            result = node.findtext("{*}v")
            missing = not result and (result is None or node.get("t") != "str")
            if missing or (never_calculated and result in ("", "0")):  # XlsxWriter puts 0
                fault = (
                    f"cell {node.get('r')} holds a formula that was never calculated. "
                    "Recalculate the workbook in a spreadsheet program, and save it"
                )
                sheet.faults.append((CellRange(node.get("r")).min_row, fault))
        elif tag == "row":
            node.clear()


def _picture_corners(worksheet: Any, archive: zipfile.ZipFile) -> Iterator[tuple[int, int]]:
    """A pasted picture floats above the cells, in a part of its own."""
    from openpyxl.packaging import relationship  # type: ignore[import-untyped]

    links = relationship.get_rels_path(worksheet._worksheet_path)
    for link in relationship.get_dependents(archive, links) if links in archive.namelist() else ():
        if link.Type.endswith("/drawing"):
            for anchor in ElementTree.fromstring(archive.read(link.target)):
                row, column = (anchor.findtext(f"{{*}}from/{{*}}{x}") for x in ("row", "col"))
                if row and column and anchor.find("{*}pic") is not None:
                    yield int(row) + 1, int(column) + 1


def _require_no_pictures(
    corners: list[tuple[int, int]], header: GridRow, rows: list[GridRow], where: str
) -> None:
    """One beside the table may be a logo."""
    numbers = {row.first for row in rows}
    found = sorted(corner for corner in corners if corner[0] in numbers)
    if len(found) > 1 or (found and found[0][1] <= len(header.cells)):
        raise UserError(
            f"{where}, row {found[0][0]} has a pasted picture, which the model is not shown. Save "
            "each as a file and give its path in a column `image`, or remove them."
        )


def _fill_merged(merged: list[Any], header: GridRow, rows: list[GridRow], where: str) -> None:
    """Cells merged down a column give their value to each of their rows."""
    cells = {row.first: row.cells for row in rows}
    for area in merged:
        if area.max_row < header.first or area.min_col > len(header.cells):
            continue
        if area.min_row <= header.first or area.max_col > area.min_col:
            raise UserError(
                f"{where}: the cells {area.coord} are merged, so their column or header is "
                "unclear. Unmerge them, and give the table one header row."
            )
        column = area.min_col - 1
        value = cells[area.min_row][column] if area.min_row in cells else ""
        for number in range(area.min_row, area.max_row + 1):
            if number in cells:
                cells[number][column] = value


def _text(cell: Any) -> str:
    """The cell's value. A ValueError says why it may not be what its author typed."""
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        raise ValueError(f"holds the error {value!r:.40}. Mend its formula, or remove the row")
    if isinstance(value, str):
        text = re.sub("_x(00[01][0-9A-F])_", lambda code: chr(int(code[1], 16)), value)
        return text.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    shown = _FORMAT_LITERALS.sub("", cell.number_format).split(";")[0].lower()
    if isinstance(value, int | float):
        return _number(value, shown)
    if isinstance(value, datetime.date) and "d" in shown and "y" in shown:
        return str(value).removesuffix(" 00:00:00")
    raise ValueError(
        f"is stored as the date or time {value}, which is what a spreadsheet makes of 1/2, 3-4 "
        f"or 2:1. {_RETYPE}"
    )


def _number(value: float, shown: str) -> str:
    """All the 15 digits that a spreadsheet keeps, whatever the cell's format rounds them to."""
    if not abs(value) < 1e15:
        raise ValueError(f"holds {value}, and a spreadsheet keeps only 15 digits. {_RETYPE}")
    digits = Decimal(f"{value:.15g}")
    if "%" in shown:
        return f"{(digits * 100).normalize():f}%"
    fraction = Fraction(value).limit_denominator(1000) if "/" in shown else None
    if fraction and f"{float(fraction):.15g}" == f"{value:.15g}":
        return str(fraction)
    return f"{digits:f}".zfill(len(shown) if set(shown) == {"0"} else 0)
