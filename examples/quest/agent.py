"""A text game, played through OpenAI's API. This program knows nothing of the trainer.

The player must ask the one villager who knows where the gold is, and then follow what they say.
"""

import random
import re

from openai import DefaultHttpxClient, OpenAI

VILLAGERS = ["baker", "sailor", "farmer", "doctor", "painter", "hunter"]
PLACES = ["cellar", "attic", "garden", "kitchen", "tower", "stable", "library"]
HTTP = DefaultHttpxClient(trust_env=False)  # one for all episodes, and no proxy


def play(prompt, knows, seed, base_url, model):
    client, messages = OpenAI(base_url=base_url, api_key="none", http_client=HTTP), []

    def choose(text, options):
        """The first option that the reply names, however long the reply is."""
        messages.append({"role": "user", "content": text})
        response = client.chat.completions.create(model=model, messages=messages, max_tokens=12)
        messages.append(response.choices[0].message)
        named = re.search("|".join(options), messages[-1].content.lower())
        return named and named[0]

    if choose(prompt, VILLAGERS) != knows:
        return 0.0
    rng = random.Random(seed)
    gold, trap, empty = rng.sample(PLACES, 3)
    clues = [f"The gold is in the {gold}.", f"A trap is in the {trap}.", f"The {empty} is empty."]
    rng.shuffle(clues)
    return float(choose(f'The {knows} says: "{" ".join(clues)}" Where do you go?', PLACES) == gold)
