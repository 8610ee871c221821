"""Records from rows of text cells under a header, as in a CSV file or a sheet."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from grpo.data.rows import Record, prompt_names, require_distinct
from grpo.errors import UserError

MAX_TITLE_ROWS = 20
_TOTAL = re.compile(r"(?i:(?:grand )?totals?|sum):?(?:\t[-$€£]*\d[\d.,]*)+")


class GridRow(NamedTuple):
    """A row that is not blank."""

    first: int  # its first and last line in the file, or twice its number in the sheet
    last: int
    cells: list[str]


def header_index(rows: Sequence[GridRow], prompt_column: str) -> int | None:
    """Which of the first rows names the prompt column."""
    top = enumerate(rows[: MAX_TITLE_ROWS + 1])
    return next((index for index, row in top if prompt_names(row.cells, prompt_column)), None)


def skip_title(rows: list[GridRow], place: str, prompt_column: str) -> list[GridRow]:
    """The rows from the header on. `place` and a number make a source: "a.csv, line"."""
    index = header_index(rows, prompt_column)
    wide = next((row for row in rows[: MAX_TITLE_ROWS + 1] if _is_wide(row)), None)
    if index is None or len(prompt_names(rows[index].cells, prompt_column)) > 1:
        header = (wide or rows[0]) if index is None else rows[index]
        names = [cell.strip() for cell in header.cells]
        require_distinct([name for name in names if name], f"{place} {header.first}")
        raise UserError(
            f"{place} {header.first} has no column {prompt_column!r}, only {names!r:.400}. "
            "Name the right one with --prompt-column, or put the header on the first line."
        )
    # A wide row above may be the true header, of a table that has the name as one of its values.
    if wide and wide.first < rows[index].first and not _starts_a_block(rows, index):
        raise UserError(
            f"{place} {rows[index].first} has {prompt_column!r}, but {place} {wide.first} may be "
            f"the header too: {wide.cells!r:.400}. Remove what stands above the header, "
            "or name the right column with --prompt-column."
        )
    return rows[index:]


def grid_records(
    header: GridRow, rows: Sequence[GridRow], place: str, advice: str = ""
) -> Iterator[Record]:
    """`advice` follows the message about a cell that is in the wrong column."""
    names = [cell.strip() for cell in header.cells]
    require_distinct([name for name in names if name], f"{place} {header.first}")
    _require_no_total(rows, place)
    for line, _, cells in rows:
        source = f"{place} {line}"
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


def _require_no_total(rows: Sequence[GridRow], place: str) -> None:
    """A spreadsheet's last row may sum up the others, and would be trained on as a prompt."""
    filled = [cell.strip() for row in rows[-1:] for cell in row.cells if cell.strip()]
    if _TOTAL.fullmatch("\t".join(filled)):
        raise UserError(f"{place} {rows[-1].first} looks like a total: {filled!r:.200}. Remove it.")


def _is_wide(row: GridRow) -> bool:
    """Whether it has several cells. The comma of "Tickets, May" does not make a second one."""
    filled = [cell for cell in row.cells if cell.strip()]
    return any(not cell.startswith(" ") for cell in filled[1:])


def _starts_a_block(rows: Sequence[GridRow], index: int) -> bool:
    """Whether a blank row is above this one, and none below, as there is in double spacing."""
    above, row, *below = rows[index - 1 : index + 2]
    return row.first > above.last + 1 and all(r.first == row.last + 1 for r in below)
