"""Which rows are held out, and which ones each step trains on."""

import hashlib
from collections.abc import Iterable, Sequence

from grpo.data.identity import prompt_key
from grpo.errors import UserError
from grpo.records import Row

MAX_HELD_OUT = 100


def hold_out(rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """(training rows, held-out rows): a tenth of the prompts, and no prompt on both sides.

    A hash picks them, so that every run on the same rows is judged on the same prompts.
    """
    keys = [prompt_key(row) for row in rows]
    distinct = in_hash_order(keys)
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


def without_prompts_of(held_out: Sequence[Row], rows: Sequence[Row]) -> list[Row]:
    """For generated rows, which repeat by chance."""
    held = set(map(prompt_key, held_out))
    if not (rest := [row for row in rows if prompt_key(row) not in held]):
        raise UserError(
            "Every prompt of --data is also in --eval-data, so none is left to train on. Give "
            "--data a greater size, or options that allow more questions."
        )
    return rest


def in_hash_order(keys: Iterable[str]) -> list[str]:
    """The distinct ones, in an order that depends on neither the seed nor the order in the file."""
    return sorted(set(keys), key=lambda key: hashlib.sha256(key.encode()).digest())
