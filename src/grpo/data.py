"""JSONL files to rows, the held-out split, and the order in which training sees the rows."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from grpo.errors import UserError
from grpo.records import Row

MAX_FILE_BYTES = 2**30
MAX_HELD_OUT = 100


def read_rows(path: Path, prompt_column: str) -> list[Row]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path} is over the limit of 1 GiB. Train on a part of it.")
        with path.open(encoding="utf-8-sig") as lines:
            rows = [
                _parse_row(line, f"{path}, line {number}", prompt_column)
                for number, line in enumerate(lines, start=1)
                if line.strip()
            ]
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as JSONL in UTF-8.") from None
    if not rows:
        raise UserError(f'{path} has no rows. Write one on each line: {{"prompt": "..."}}')
    return rows


def prompt_key(row: Row) -> str:
    """Equal for two rows that ask the same, whatever their spacing and case."""
    texts = [row.prompt] if isinstance(row.prompt, str) else [m["content"] for m in row.prompt]
    return " ".join(" ".join(texts).casefold().split())


def hold_out(rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """(training rows, held-out rows): a tenth of the prompts, and no prompt on both sides.

    A hash picks them, so that every run on the same rows is judged on the same prompts.
    """
    keys = [prompt_key(row) for row in rows]
    distinct = sorted(set(keys), key=lambda key: hashlib.sha256(key.encode()).digest())
    if len(distinct) < 2:
        raise UserError(
            "The data has only one distinct prompt, so none can be held out. "
            "Add rows, or pass --eval-data."
        )
    held = set(distinct[: min(max(len(distinct) // 10, 1), MAX_HELD_OUT)])
    return (
        [row for row, key in zip(rows, keys, strict=True) if key not in held],
        [row for row, key in zip(rows, keys, strict=True) if key in held],
    )


def batch_indices(row_count: int, batch_size: int, seed: int, step: int) -> list[int]:
    """The rows of a step (from 1). Each epoch visits every row once, in an order of its own."""
    cursors = range((step - 1) * batch_size, step * batch_size)
    epochs = {cursor // row_count for cursor in cursors}
    orders = {e: np.random.default_rng([seed, e]).permutation(row_count) for e in epochs}
    return [int(orders[cursor // row_count][cursor % row_count]) for cursor in cursors]


def _parse_row(line: str, source: str, prompt_column: str) -> Row:
    form = "JSONL has one whole {...} object on each line."
    try:
        columns = json.loads(line, object_pairs_hook=_unique_keys)
        json.dumps(columns, ensure_ascii=False).encode()  # tokenizers crash on lone surrogates
    except json.JSONDecodeError as error:
        raise UserError(f"{source}, column {error.colno}: {error.msg}. {form}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{source}: {error}. Mend or remove the row.") from None
    if not isinstance(columns, dict):
        raise UserError(f"{source} is not an object. {form}")
    if prompt_column not in columns:
        raise UserError(
            f"{source} has no column {prompt_column!r}, only {list(columns)}. "
            "Name the right one with --prompt-column, or mend the row."
        )
    prompt = columns.pop(prompt_column)
    if not _is_prompt(prompt):
        raise UserError(
            f"{source}: {prompt_column!r} is {prompt!r:.80}. It must be text that is not empty, "
            'or a list of {"role": "...", "content": "..."} messages.'
        )
    return Row(prompt, columns, source)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        raise ValueError(f"a key appears twice in {[key for key, _ in pairs]}")
    return table


def _is_prompt(value: object) -> bool:
    if isinstance(value, list) and value:
        return all(
            isinstance(message, dict)
            and all(isinstance(message.get(key), str) for key in ("role", "content"))
            for message in value
        )
    return isinstance(value, str) and bool(value.strip())
