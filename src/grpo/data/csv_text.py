"""Records from CSV text. Every cell stays the text that it is: `007` is not 7."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice

from grpo.data.grid import MAX_TITLE_ROWS, GridRow, grid_records, skip_title
from grpo.data.rows import Record, prompt_names
from grpo.errors import UserError
from grpo.records import AmbiguousNumber

_DELIMITERS = ",;\t|"
_EXCEL_DELIMITER = re.compile(r'"?sep=([,;\t|:^~])"?[,;\t ]*(?=\n)', re.IGNORECASE)
_FILLED_LINE = re.compile(r'^.*[^\s,;|"].*', re.MULTILINE)
_ONE_MARK = re.compile(r"[^\w,.]*[1-9]\d{0,2}[.,]\d{3}[^\w,.]*")
_DECIMAL_POINT = re.compile(r"[^\w,.]*(?:[\d,]+\.(?:\d\d?|\d{4,})|(?:0|[\d,]{4,})\.\d{3}) *")
_QUOTING = ' Put a cell that holds {!r}, a quote or a line break in "...", and double its quotes.'


def csv_records(text: str, name: str, prompt_column: str) -> list[Record]:
    delimiters, place = _DELIMITERS, f"{name}, line"
    if stated := _EXCEL_DELIMITER.match(text):
        delimiters, text = stated[1], text[stated.end() :]  # a blank line keeps the line numbers
    limit = csv.field_size_limit(2**31 - 1)  # the default would refuse a long prompt
    try:
        delimiter, spaced = _dialect(text, delimiters, prompt_column)
        rows = list(_rows(text, place, delimiter, spaced))
    finally:
        csv.field_size_limit(limit)  # it is the whole process's
    if not rows:
        return []
    header, *rows = skip_title(rows, place, prompt_column)
    if row := _swallower(text, rows, len(header.cells), delimiter, spaced):
        raise UserError(
            f"{place} {row.first}: a quote opens a cell that runs to line {row.last}, but each of "
            f"these lines looks like a row. Remove the stray quote.{_QUOTING.format(delimiter)} "
            'If they are one row, put every cell of it in "...".'
        )
    if delimiter == ";":
        _mark_ambiguous_numbers(rows)
    return list(grid_records(header, rows, place, _QUOTING.format(delimiter)))


def _mark_ambiguous_numbers(rows: list[GridRow]) -> None:
    """Spreadsheets write semicolons where the comma is the decimal mark, but others may too."""
    if not any(_DECIMAL_POINT.fullmatch(cell) for row in rows for cell in row.cells):
        for row in rows:
            row.cells[:] = [AmbiguousNumber(c) if _ONE_MARK.fullmatch(c) else c for c in row.cells]


def _dialect(text: str, delimiters: str, prompt_column: str) -> tuple[str, bool]:
    """(the delimiter, whether a space follows it). Only the header decides: prompts are prose."""
    top = [line[0] for line in islice(_FILLED_LINE.finditer(text), MAX_TITLE_ROWS + 1)] or [""]

    def split(line: str, delimiter: str) -> list[str]:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))

    def fit(line: str, delimiter: str) -> tuple[bool, int, int]:
        cells = split(line, delimiter)
        return bool(prompt_names(cells, prompt_column)), len(cells), len(split(top[0], delimiter))

    named = (line for line in top if any(fit(line, d)[0] for d in delimiters))
    wide = (line for line in top if any(d in line for d in delimiters))
    header = next(named, None) or next(wide, top[0])
    delimiter = max(delimiters, key=lambda d: fit(header, d))
    return delimiter, 0 < header.count(delimiter) == header.count(delimiter + " ")


def _rows(text: str, place: str, delimiter: str, spaced: bool) -> Iterator[GridRow]:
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
            f"{place} {line}: a quote is not closed at the end of its cell ({error})."
            + _QUOTING.format(delimiter)
        ) from None


def _swallower(
    text: str, rows: list[GridRow], width: int, delimiter: str, spaced: bool
) -> GridRow | None:
    """A row that is probably several, joined by a stray quote and one such as that of `5"`.

    That is valid CSV, so the only sign is that each of its lines has a cell for each column.
    """
    tall = [row for row in rows if row.last > row.first]
    lines = text.split("\n") if tall else []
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

    suspects = list(filter(looks_like_rows, tall))
    # Among many cells of several lines, a few have a comma on each line by chance.
    by_chance = delimiter != "\t" and len(tall) > 2 * len(suspects)
    return suspects[0] if suspects and not by_chance else None
