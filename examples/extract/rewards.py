"""The reward for turning an order into JSON."""

import json


def fields_right(
    completions: list[list[dict[str, str]]], item: list[str], quantity: list[int], city: list[str]
) -> list[float]:
    """One score for each answer. `item`, `quantity` and `city` are columns of the data."""
    return [
        _share_right(messages[-1]["content"], {"item": i, "quantity": int(q), "city": c})
        for messages, i, q, c in zip(completions, item, quantity, city, strict=True)
    ]


def _share_right(text: str, order: dict[str, object]) -> float:
    """The share of right fields, or 0 unless the text is one JSON object with each key once."""
    try:
        # As pairs: a dict would hide a repeated key, and so pay for a second guess.
        pairs = json.loads(text, object_pairs_hook=tuple)
    except ValueError:
        return 0.0
    if not isinstance(pairs, tuple) or sorted(key for key, _ in pairs) != sorted(order):
        return 0.0
    # Partial credit lets a group rank its answers before any of them is wholly right.
    return sum(value == order[key] for key, value in pairs) / len(order)
