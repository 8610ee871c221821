"""Write the questions. The held-out ones have other items and other wordings."""

import json
import random
from pathlib import Path

from shop import ITEMS, PER_EURO, exchange, price_of

TRAINING = ["What does the {} cost in {}?", "Give me the price of the {} in {}."]
HELD_OUT = ["How much is the {} in {}?", "I want to buy the {} and pay in {}. What will it cost?"]


def write(name: str, items: list[str], wordings: list[str]) -> None:
    rng = random.Random(name)
    with Path(__file__).with_name(name).open("w", encoding="utf-8") as file:
        for item in items:
            amount, own = price_of(item)
            for currency in sorted(PER_EURO.keys() - {own}):
                prompt = rng.choice(wordings).format(item, currency)
                answer = exchange(amount, own, currency)
                print(json.dumps({"prompt": prompt, "answer": answer}), file=file)


if __name__ == "__main__":
    write("train.jsonl", ITEMS[:30], TRAINING)
    write("held_out.jsonl", ITEMS[30:], HELD_OUT)
