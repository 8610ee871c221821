"""The cells of --warm-start-column: a reply as text, or chat messages."""

from collections.abc import Sequence

from grpo.data.columns import ABSENT, find_path, paths_of, value_at
from grpo.data.images import has_image_parts
from grpo.data.prompts import is_blank, plain, read_prompt, without_nulls
from grpo.errors import UserError
from grpo.records import Messages, Row


def read_demonstrations(rows: Sequence[Row], column: str | None) -> dict[int, str | Messages]:
    """By row index. A row with an empty cell has none."""
    if column is None:
        return {}
    if (path := find_path(rows, column)) is None:
        raise UserError(
            f"--warm-start-column is {column!r}, but beside the prompt the rows have only "
            f"{paths_of(rows)!r:.400}. Name one of those."
        )
    found: dict[int, str | Messages] = {}
    for index, row in enumerate(rows):
        cell, where = plain(value_at(row.columns, path)), f"{row.source}: {path!r}"
        if cell is ABSENT or is_blank(cell):
            continue
        if isinstance(cell, int | float) and not isinstance(cell, bool):
            cell = str(cell).removesuffix(".0")  # pandas makes floats of a column with gaps
        found[index] = shown = without_nulls(read_prompt(cell, where))
        if not isinstance(shown, str) and not any(m["role"] == "assistant" for m in shown):
            raise UserError(f"{where} has no message from the assistant to learn. Add one.")
        if has_image_parts(shown) and not row.images:
            raise UserError(f"{where} has an image part, and its row no image. Remove that part.")
    if not found:
        raise UserError(f"The column {path!r} is empty in every training row. Fill in some.")
    return found
