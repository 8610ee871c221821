"""Write the games' openings. Where the gold is follows from `seed`, which the model never sees."""

import json
import random
from pathlib import Path

from agent import VILLAGERS


def write(name: str, seeds: range) -> None:
    with Path(__file__).with_name(name).open("w", encoding="utf-8") as file:
        for seed in seeds:
            rng = random.Random(f"opening {seed}")
            knows, asleep, away = rng.sample(VILLAGERS, 3)
            facts = [
                f"The {knows} knows where.",
                f"The {asleep} is asleep.",
                f"The {away} is away.",
            ]
            rng.shuffle(facts)
            prompt = f"Gold is hidden in the village. {' '.join(facts)} Whom do you ask?"
            print(json.dumps({"prompt": prompt, "knows": knows, "seed": seed}), file=file)


if __name__ == "__main__":
    write("train.jsonl", range(300))
    write("held_out.jsonl", range(300, 400))
