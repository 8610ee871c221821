"""Write the games' openings. Where the gold is follows from `seed`, which the model never sees."""

import json
import random
from pathlib import Path

from agent import CONTAINERS, clues

if __name__ == "__main__":
    rng = random.Random(0)
    openings = list(dict(clues("map", CONTAINERS, rng) for _ in range(600)).items())[:400]
    rows = [
        {"prompt": text, "map_in": right, "seed": n} for n, (text, right) in enumerate(openings)
    ]
    for name, part in (("train.jsonl", rows[:300]), ("held_out.jsonl", rows[300:])):
        lines = "".join(json.dumps(row) + "\n" for row in part)
        Path(__file__).with_name(name).write_text(lines, encoding="utf-8")
