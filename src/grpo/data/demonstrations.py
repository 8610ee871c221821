"""The cells of --warm-start-column: a reply as text, or chat messages."""

import math
from collections.abc import Sequence
from dataclasses import replace

from grpo.data.columns import ABSENT, find_path, paths_of, value_at
from grpo.data.images import asks_for_images
from grpo.data.prompts import plain, read_prompt, without_nulls
from grpo.errors import UserError
from grpo.records import Messages, Row


def read_demonstrations(rows: Sequence[Row], column: str | None) -> dict[int, str | Messages]:
    """By the place of their row. A row with an empty cell has none."""
    if column is None:
        return {}
    if (path := find_path(rows, column)) is None:
        raise UserError(
            f"--warm-start-column is {column!r}, but beside the prompt the rows have only "
            f"{paths_of(rows)!r:.400}. Name one of those."
        )
    found: dict[int, str | Messages] = {}
    for place, row in enumerate(rows):
        cell, where = plain(value_at(row.columns, path)), f"{row.source}: {path!r}"
        if _is_empty(cell):
            continue
        if isinstance(cell, int | float) and not isinstance(cell, bool):
            cell = str(cell).removesuffix(".0")  # pandas makes floats of a column with gaps
        found[place] = shown = without_nulls(read_prompt(cell, where))
        if not isinstance(shown, str) and not any(m["role"] == "assistant" for m in shown):
            raise UserError(f"{where} has no message from the assistant to learn. Add one.")
        if asks_for_images(replace(row, prompt=shown)) and not row.images:
            raise UserError(f"{where} has an image part, and its row no image. Remove that part.")
    if not found:
        raise UserError(f"The column {path!r} is empty in every training row. Fill in some.")
    return found


def _is_empty(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell in (None, ABSENT, []) or (isinstance(cell, float) and math.isnan(cell))
