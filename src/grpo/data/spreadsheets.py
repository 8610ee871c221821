"""Records from CSV files and .xlsx workbooks. Every cell is text: `007` is not 7."""

import csv
import datetime
import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import islice
from typing import Any, NamedTuple
from warnings import catch_warnings
from xml.etree import ElementTree

from grpo.data.rows import Record, prompt_names, require_distinct, require_size
from grpo.data.tables import library_errors
from grpo.errors import UserError
from grpo.records import AmbiguousNumber

MAX_TITLE_ROWS = 20
_TOTAL = re.compile(r"(?i:(?:grand )?totals?|sum):?(?:\t[-$€£]*\d[\d.,]*)+")
_DELIMITERS = ",;\t|"
_EXCEL_DELIMITER = re.compile(r'"?sep=([,;\t|:^~])"?[,;\t ]*(?=\n)', re.IGNORECASE)
_FILLED_LINE = re.compile(r'^.*[^\s,;|"].*', re.MULTILINE)
_ONE_MARK = re.compile(r"[^\w,.]*[1-9]\d{0,2}[.,]\d{3}[^\w,.]*")
_DECIMAL_POINT = re.compile(r"[^\w,.]*(?:[\d,]+\.(?:\d\d?|\d{4,})|(?:0|[\d,]{4,})\.\d{3}) *")
_QUOTING = ' Put a cell that holds {!r}, a quote or a line break in "...", and double its quotes.'
_WORKBOOK = "xl/workbook.xml"
_FORMAT_LITERALS = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]')
_RETYPE = "Format the column as Text, and type the value again"


class GridRow(NamedTuple):
    """A row that is not blank."""

    first: int  # its first and last line in the file, or twice its number in the sheet
    last: int
    cells: list[str]


class _Sheet(NamedTuple):
    title: str
    rows: list[GridRow]
    errors: list[tuple[int, str]]  # (row number, message). Those above the header do not count.


# The header and the rows below it, in either format. `prefix` and a number name a row in messages:
# "a.csv, line".


def _header_index(rows: Sequence[GridRow], prompt_column: str) -> int | None:
    """Which of the first rows names the prompt column."""
    top = enumerate(rows[: MAX_TITLE_ROWS + 1])
    return next((index for index, row in top if prompt_names(row.cells, prompt_column)), None)


def _skip_title(rows: list[GridRow], prefix: str, prompt_column: str) -> list[GridRow]:
    """The rows from the header on."""
    index = _header_index(rows, prompt_column)
    multicell = next((row for row in rows[: MAX_TITLE_ROWS + 1] if _has_several_cells(row)), None)
    if index is None or len(prompt_names(rows[index].cells, prompt_column)) > 1:
        header = (multicell or rows[0]) if index is None else rows[index]
        names = [cell.strip() for cell in header.cells]
        require_distinct([name for name in names if name], f"{prefix} {header.first}")
        raise UserError(
            f"{prefix} {header.first} has no column {prompt_column!r}, only {names!r:.400}. "
            "Name the right one with --prompt-column, or put the header on the first line."
        )
    # A row above may be the true header, of a table that has the name as one of its values.
    if multicell and multicell.first < rows[index].first and not _starts_a_block(rows, index):
        raise UserError(
            f"{prefix} {rows[index].first} has {prompt_column!r}, but {prefix} {multicell.first} "
            f"may be the header too: {multicell.cells!r:.400}. Remove what stands above the "
            "header, or name the right column with --prompt-column."
        )
    return rows[index:]


def _records(
    header: GridRow, rows: Sequence[GridRow], prefix: str, advice: str = ""
) -> Iterator[Record]:
    """`advice` follows the message about a cell that is in the wrong column."""
    names = [cell.strip() for cell in header.cells]
    require_distinct([name for name in names if name], f"{prefix} {header.first}")
    last = [cell.strip() for row in rows[-1:] for cell in row.cells if cell.strip()]
    if _TOTAL.fullmatch("\t".join(last)):  # it would be trained on as a prompt
        raise UserError(f"{prefix} {rows[-1].first} looks like a total: {last!r:.200}. Remove it.")
    for line, _, cells in rows:
        source = f"{prefix} {line}"
        if len(cells) != len(names):
            raise UserError(
                f"{source} has {len(cells)} cells, but the header has {len(names)}. "
                f"Give each row a cell for each column.{advice}"
            )
        if [cell.strip().lstrip("\ufeff") for cell in cells] == names:  # joined files repeat it
            continue
        record = {}
        for index, (name, cell) in enumerate(zip(names, cells, strict=True)):
            if name:
                record[name] = cell
            elif cell.strip() and (index > 0 or not cell.strip().isdecimal()):  # not pandas' index
                raise UserError(
                    f"{source} has {cell!r:.80} in column {index + 1}, which has no name. "
                    f"Name it in the header.{advice}"
                )
        yield source, record


def _has_several_cells(row: GridRow) -> bool:
    """The comma of "Tickets, May" does not make a second one."""
    filled = [cell for cell in row.cells if cell.strip()]
    return any(not cell.startswith(" ") for cell in filled[1:])


def _starts_a_block(rows: Sequence[GridRow], index: int) -> bool:
    """Whether a blank row is above this one, and none below, as there is in double spacing."""
    above, row, *below = rows[index - 1 : index + 2]
    return row.first > above.last + 1 and all(r.first == row.last + 1 for r in below)


# CSV


def csv_records(text: str, name: str, prompt_column: str) -> list[Record]:
    delimiters, prefix = _DELIMITERS, f"{name}, line"
    if stated := _EXCEL_DELIMITER.match(text):
        delimiters, text = stated[1], text[stated.end() :]  # a blank line keeps the line numbers
    limit = csv.field_size_limit(2**31 - 1)  # the default would refuse a long prompt
    try:
        delimiter, spaced = _dialect(text, delimiters, prompt_column)
        rows = list(_csv_rows(text, prefix, delimiter, spaced))
    finally:
        csv.field_size_limit(limit)  # it is the whole process's
    if not rows:
        return []
    header, *rows = _skip_title(rows, prefix, prompt_column)
    if row := _joined_by_stray_quote(text, rows, len(header.cells), delimiter, spaced):
        raise UserError(
            f"{prefix} {row.first}: a quote opens a cell that runs to line {row.last}, but each of "
            f"these lines looks like a row. Remove the stray quote.{_QUOTING.format(delimiter)} "
            'If they are one row, put every cell of it in "...".'
        )
    if delimiter == ";":
        _mark_ambiguous_numbers(rows)
    return list(_records(header, rows, prefix, _QUOTING.format(delimiter)))


def _mark_ambiguous_numbers(rows: list[GridRow]) -> None:
    """Between semicolons, 1.250 may be 1250, unless another cell shows a decimal point."""
    if not any(_DECIMAL_POINT.fullmatch(cell) for row in rows for cell in row.cells):
        for row in rows:
            row.cells[:] = [AmbiguousNumber(c) if _ONE_MARK.fullmatch(c) else c for c in row.cells]


def _dialect(text: str, delimiters: str, prompt_column: str) -> tuple[str, bool]:
    """(the delimiter, whether a space follows it).

    Only the header decides. A sniffer such as clevercsv is misled by the punctuation of prompts.
    """
    top = [line[0] for line in islice(_FILLED_LINE.finditer(text), MAX_TITLE_ROWS + 1)] or [""]

    def split(line: str, delimiter: str) -> list[str]:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))

    def fit(line: str, delimiter: str) -> tuple[bool, int, int]:
        cells = split(line, delimiter)
        return bool(prompt_names(cells, prompt_column)), len(cells), len(split(top[0], delimiter))

    named = (line for line in top if any(fit(line, d)[0] for d in delimiters))
    multicell = (line for line in top if any(d in line for d in delimiters))
    header = next(named, None) or next(multicell, top[0])
    delimiter = max(delimiters, key=lambda d: fit(header, d))
    return delimiter, 0 < header.count(delimiter) == header.count(delimiter + " ")


def _csv_rows(text: str, prefix: str, delimiter: str, spaced: bool) -> Iterator[GridRow]:
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield GridRow(line, reader.line_num, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{prefix} {line}: a quote is not closed at the end of its cell ({error})."
            + _QUOTING.format(delimiter)
        ) from None


def _joined_by_stray_quote(
    text: str, rows: list[GridRow], width: int, delimiter: str, spaced: bool
) -> GridRow | None:
    """A row that is probably several, joined by a stray quote and one such as that of `5"`.

    That is valid CSV, so the only sign is that each of its lines has a cell for each column.
    """
    multiline = [row for row in rows if row.last > row.first]
    lines = text.split("\n") if multiline else []
    in_prose = delimiter in ",;" and not spaced  # there, a space follows it
    between_cells = re.compile(re.escape(delimiter) + ("(?! )" if in_prose else ""))

    def looks_like_rows(row: GridRow) -> bool:
        own = lines[row.first - 1 : row.last]
        quoted = ['"{}"'.format(cell.replace('"', '""')) for cell in row.cells]
        all_quoted = "\n".join(own) in (delimiter.join(quoted), f"{delimiter} ".join(quoted))
        if all_quoted and len(quoted) == width:  # that is no accident
            return False
        counts = [len(between_cells.findall(line)) + 1 for line in own if line.strip()]
        return len(counts) > 1 and set(counts) == {width}

    suspects = list(filter(looks_like_rows, multiline))
    # Among many cells of several lines, a few have a comma on each line by chance.
    by_chance = delimiter != "\t" and len(multiline) > 2 * len(suspects)
    return suspects[0] if suspects and not by_chance else None


# Workbooks. python-calamine would hide number formats and formulas: it reads 7% as 0.07, and a
# formula that was never calculated as an empty cell.


def is_workbook(content: bytes) -> bool:
    if not content.startswith(b"PK"):
        return False
    try:
        return _WORKBOOK in zipfile.ZipFile(io.BytesIO(content)).namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return b"xl/" in content  # a damaged one, which reading will name as such


def workbook_records(content: bytes, name: str, prompt_column: str) -> list[Record]:
    # openpyxl's warnings are about styles and other features.
    with library_errors(name, "Save or copy the workbook again."), catch_warnings(action="ignore"):
        reader = _open_workbook(content, name)
        sheets = [_read_sheet(s) for s in reader.wb.worksheets if s.sheet_state == "visible"]
        if not any(sheet.rows for sheet in sheets):
            return []
        sheet = _sheet_with_prompts(sheets, name, prompt_column)
        parts = {entry.name: link.target for entry, link in reader.parser.find_sheets()}
        merged, formula_errors = _read_layout(reader.archive, parts[sheet.title])
        images = list(_image_corners(reader.archive, parts[sheet.title]))
    where = f"{name}, sheet {sheet.title!r}"
    header, *rows = _skip_title(sheet.rows, f"{where}, row", prompt_column)
    if errors := [error for error in sheet.errors + formula_errors if error[0] >= header.first]:
        raise UserError(f"{where}, {min(errors)[1]}.")
    _require_no_images(images, header, rows, where)
    width = max(len(row.cells) for row in (header, *rows))
    for row in (header, *rows):
        row.cells.extend([""] * (width - len(row.cells)))
    _fill_merged(merged, header, rows, where)
    return list(_records(header, rows, f"{where}, row"))


def _open_workbook(content: bytes, name: str) -> Any:
    """The reader behind `load_workbook`, which also knows each sheet's part of the archive."""
    try:
        from openpyxl.reader.excel import ExcelReader  # type: ignore[import-untyped]
    except ImportError:
        raise UserError(
            f"{name} is an Excel workbook, which needs openpyxl. "
            'In your clone of grpo, run: pip install ".[excel]"'
        ) from None
    reader = ExcelReader(io.BytesIO(content), read_only=True, data_only=True)
    require_size(sum(part.file_size for part in reader.archive.infolist()), f"{name}, unpacked,")
    reader.read()
    return reader


def _sheet_with_prompts(sheets: list[_Sheet], name: str, prompt_column: str) -> _Sheet:
    """If there is none, the longest, whose columns the error will list."""
    named = [sheet for sheet in sheets if _header_index(sheet.rows, prompt_column) is not None]
    if len(named) > 1:
        raise UserError(
            f"{name} has a column {prompt_column!r} on the sheets {[s.title for s in named]!r:.400}"
            ". Hide all but one, or save each as a file of its own."
        )
    return max(named or sheets, key=lambda sheet: len(sheet.rows))


def _read_sheet(worksheet: Any) -> _Sheet:
    sheet = _Sheet(worksheet.title, [], [])
    worksheet.reset_dimensions()  # some programs state too few rows
    for number, cells in enumerate(worksheet.iter_rows(), start=1):
        texts = []
        for cell in cells:
            try:
                texts.append(_cell_text(cell))
            except ValueError as error:
                texts.append(str(cell.value))
                sheet.errors.append((number, f"cell {cell.coordinate} {error}"))
        while texts and not texts[-1]:
            texts.pop()
        if any(text.strip() for text in texts):
            sheet.rows.append(GridRow(number, number, texts))
    return sheet


def _read_layout(archive: zipfile.ZipFile, part: str) -> tuple[list[Any], list[tuple[int, str]]]:
    """(merged ranges, errors of formulas with no result). The streaming reader shows neither."""
    from openpyxl.worksheet.cell_range import CellRange  # type: ignore[import-untyped]

    never_calculated = re.search(rb'fullCalcOnLoad="(1|true)"', archive.read(_WORKBOOK))
    merged, errors = [], []
    for _, node in ElementTree.iterparse(archive.open(part)):
        tag = node.tag.rpartition("}")[2]
        if tag == "mergeCell":
            merged.append(CellRange(node.get("ref")))
        elif tag == "c" and node.find("{*}f") is not None:
            result = node.findtext("{*}v")
            missing = not result and (result is None or node.get("t") != "str")
            if missing or (never_calculated and result in ("", "0")):  # XlsxWriter puts 0
                message = (
                    f"cell {node.get('r')} holds a formula that was never calculated. "
                    "Recalculate the workbook in a spreadsheet program, and save it"
                )
                errors.append((CellRange(node.get("r")).min_row, message))
        elif tag == "row":
            node.clear()
    return merged, errors


def _image_corners(archive: zipfile.ZipFile, part: str) -> Iterator[tuple[int, int]]:
    """(row, column) of each pasted image, from 1. Images float above the cells."""
    from openpyxl.packaging import relationship  # type: ignore[import-untyped]

    links = relationship.get_rels_path(part)
    for link in relationship.get_dependents(archive, links) if links in archive.namelist() else ():
        if link.Type.endswith("/drawing"):
            for anchor in ElementTree.fromstring(archive.read(link.target)):
                row, column = (anchor.findtext(f"{{*}}from/{{*}}{x}") for x in ("row", "col"))
                if row and column and anchor.find("{*}pic") is not None:
                    yield int(row) + 1, int(column) + 1


def _require_no_images(
    corners: list[tuple[int, int]], header: GridRow, rows: list[GridRow], where: str
) -> None:
    """A single image beside the table is allowed, as it may be a logo."""
    numbers = {row.first for row in rows}
    found = sorted(corner for corner in corners if corner[0] in numbers)
    if len(found) > 1 or (found and found[0][1] <= len(header.cells)):
        raise UserError(
            f"{where}, row {found[0][0]} has a pasted image, which the model is not shown. Save "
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


def _cell_text(cell: Any) -> str:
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
        return _number_text(value, shown)
    if isinstance(value, datetime.date) and "d" in shown and "y" in shown:
        return str(value).removesuffix(" 00:00:00")
    raise ValueError(
        f"is stored as the date or time {value}, which is what a spreadsheet makes of 1/2, 3-4 "
        f"or 2:1. {_RETYPE}"
    )


def _number_text(value: float, shown: str) -> str:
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
