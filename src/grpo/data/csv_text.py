"""Records from CSV text. Every cell stays the text that it is: `007` is not 7."""

import csv
import io
import re
from collections.abc import Iterator
from typing import Any

from grpo.data.rows import Record, matching, require_distinct
from grpo.errors import UserError

_DELIMITERS = ",;\t|"
_EXCEL_DELIMITER = re.compile(r'"?sep=([,;\t|:^~])"?[,;\t ]*(?=\n)', re.IGNORECASE)
_QUOTING = 'Put a cell that holds {!r}, a quote or a line break in "...", and double its quotes.'


def csv_records(text: str, name: str, prompt_column: str) -> list[Record]:
    limit = csv.field_size_limit(2**31 - 1)  # the default would refuse a long prompt
    try:
        return list(_records(text, name, prompt_column))
    finally:
        csv.field_size_limit(limit)  # it is the whole process's


def _records(text: str, name: str, prompt_column: str) -> Iterator[Record]:
    delimiters = _DELIMITERS
    if stated := _EXCEL_DELIMITER.match(text):
        delimiters, text = stated[1], text[stated.end() :]  # a blank line keeps the line numbers
    delimiter, spaced = _dialect(text, delimiters, prompt_column)
    lines = _lines(text, name, delimiter, spaced)
    if (first := next(lines, None)) is None:
        return
    source, header = first[0], [cell.strip() for cell in first[1]]
    require_distinct([column for column in header if column], source)
    if len(matching(header, prompt_column)) != 1:
        raise UserError(
            f"{source} has no column {prompt_column!r}, only {header!r:.400}. "
            "Name the right one with --prompt-column, or put the header on the first line."
        )
    for source, cells in lines:
        if len(cells) != len(header):
            raise UserError(
                f"{source} has {len(cells)} cells, but the header has {len(header)}. "
                f"Give each row a cell for each column. {_QUOTING.format(delimiter)}"
            )
        if [cell.strip().lstrip("\ufeff") for cell in cells] == header:  # joined files repeat it
            continue
        record: dict[str, Any] = {}
        for index, (column, cell) in enumerate(zip(header, cells, strict=True)):
            if column:
                record[column] = cell
            elif cell.strip() and (index > 0 or not cell.strip().isdecimal()):  # not pandas' index
                raise UserError(
                    f"{source} has {cell!r:.80} in column {index + 1}, which has no name. "
                    f"Name it in the header. {_QUOTING.format(delimiter)}"
                )
        yield source, record


def _dialect(text: str, delimiters: str, prompt_column: str) -> tuple[str, bool]:
    """(the delimiter, whether a space follows it). Only the header decides: prompts are prose."""
    start = re.search(r'^.*[^\s,;|"].*', text, re.MULTILINE)
    line = start[0] if start else ""

    def fit(delimiter: str) -> tuple[bool, int]:
        header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        return bool(matching(header, prompt_column)), len(header)

    delimiter = max(delimiters, key=fit)
    return delimiter, 0 < line.count(delimiter) == line.count(delimiter + " ")


def _lines(text: str, name: str, delimiter: str, spaced: bool) -> Iterator[tuple[str, list[str]]]:
    """(where it starts, its cells) for each row that is not blank."""
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield f"{name}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line}: a quote is not closed at the end of its cell ({error}). "
            + _QUOTING.format(delimiter)
        ) from None
