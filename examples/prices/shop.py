"""A shop's prices and exchange rates. Each price is a hash of its item, so none can be guessed."""

import random

PER_EURO = {"EUR": 1.0, "USD": 1.13, "GBP": 0.87, "CHF": 0.94, "CAD": 1.52}
ITEMS = """
    lamp desk chair sofa kettle mirror guitar camera tent bicycle printer piano jacket helmet drill
    ladder toaster blender violin rug clock fridge oven kayak drone monitor speaker suitcase
    telescope mattress wardrobe scooter laptop heater trumpet bench canoe projector stroller grill
""".split()  # noqa: SIM905


def price_of(item: str) -> tuple[int, str]:
    rng = random.Random(item.lower())
    return rng.randrange(100, 600), rng.choice(list(PER_EURO))


def exchange(amount: float, source: str, target: str) -> int:
    return round(amount / PER_EURO[source] * PER_EURO[target])
