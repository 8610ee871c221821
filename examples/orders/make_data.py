"""Write the questions. Each needs two look-ups in a row; the held-out ones have other wordings."""

import json
import random
from pathlib import Path

from tools import get_customer, get_order, get_product

# Some wordings spell the steps out. Without those, too few episodes succeed to learn from.
TRAINING = {
    "city": [
        "In which city does the customer of order {} live?",
        "Look up order {}. Once you have its details, look up the customer's city.",
        "Get order {}. After that, call get_customer with its customer id, and tell me the city.",
        "Find the customer behind order {}. What is their city?",
    ],
    "colour": [
        "What colour is the product in order {}?",
        "Look up order {}. Once you have its details, look up the product's colour.",
        "Get order {}. After that, call get_product with its product id, and tell me the colour.",
        "Find the product of order {}. What is its colour?",
    ],
}
HELD_OUT = {
    "city": ["Which city is order {} going to?", "Tell me the city of whoever placed order {}."],
    "colour": [
        "Which colour was bought in order {}?",
        "Tell me the colour of the item in order {}.",
    ],
}


def write(name: str, wordings: dict[str, list[str]], numbers: list[int]) -> None:
    rng = random.Random(name)
    with Path(__file__).with_name(name).open("w", encoding="utf-8") as file:
        for number in numbers:
            order, fact = get_order(f"O{number}"), rng.choice(list(wordings))
            facts = get_customer(order["customer_id"]) | get_product(order["product_id"])
            prompt = rng.choice(wordings[fact]).format(f"O{number}")
            print(json.dumps({"prompt": prompt, "answer": facts[fact]}), file=file)


if __name__ == "__main__":
    numbers = random.Random(0).sample(range(1000, 10_000), 240)
    write("train.jsonl", TRAINING, numbers[:200])
    write("held_out.jsonl", HELD_OUT, numbers[200:])
