"""A text game, played through OpenAI's API. This program knows nothing of the trainer.

The player must find the map, and then follow it to the gold. Each is worth half.
"""

import random
import re

from openai import DefaultHttpxClient, OpenAI

CONTAINERS = ["chest", "barrel", "sack", "basket", "drawer", "bucket", "crate"]
PLACES = ["cellar", "attic", "garden", "kitchen", "tower", "stable", "library"]
HTTP = DefaultHttpxClient(trust_env=False)  # one for all episodes, and no proxy


def clues(prize, options, rng):
    """(three sentences in any order, where the prize is)"""
    right, trap, empty = rng.sample(options, 3)
    told = [
        f"The {prize} is in the {right}.",
        f"A trap is in the {trap}.",
        f"The {empty} is empty.",
    ]
    rng.shuffle(told)
    return f"{' '.join(told)} Where do you look for the {prize}?", right


def play(prompt, map_in, seed, base_url, model):
    client, messages = OpenAI(base_url=base_url, api_key="none", http_client=HTTP), []

    def choose(text, options):
        """The first option that the reply names, however long the reply is."""
        messages.append({"role": "user", "content": text})
        response = client.chat.completions.create(model=model, messages=messages, max_tokens=12)
        messages.append(response.choices[0].message)
        named = re.search("|".join(options), messages[-1].content.lower())
        return named and named[0]

    if choose(prompt, CONTAINERS) != map_in:
        return 0.0
    text, gold_in = clues("gold", PLACES, random.Random(seed))
    return 1.0 if choose(f"You read the map. {text}", PLACES) == gold_in else 0.5
