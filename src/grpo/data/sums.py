"""The built-in task: "What is a + b?" for a in 2..49 and b in 2..19."""

import random

from grpo.records import Row

HELD_OUT_PAIRS = 160


def sum_rows() -> tuple[list[Row], list[Row]]:
    """(training rows, held-out rows). a + b and b + a always fall on the same side."""
    sums = [(a, b) for a in range(2, 50) for b in range(2, 20)]
    pairs = sorted({(max(a, b), min(a, b)) for a, b in sums})
    held = random.Random(0).sample(pairs, HELD_OUT_PAIRS)
    train = [(a, b) for a, b in sums if (a, b) not in held and (b, a) not in held]
    return [_row(a, b) for a, b in train], [_row(a, b) for a, b in held]


def _row(a: int, b: int) -> Row:
    return Row(f"What is {a} + {b}?", {"answer": str(a + b)}, f"built-in sum {a} + {b}")
