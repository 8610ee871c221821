"""A shop's records, behind three tools. Each fact is a hash of its id, so none can be guessed."""

import random

CITIES = ["Lisbon", "Oslo", "Denver", "Nairobi", "Osaka", "Lima", "Perth", "Dublin", "Cairo"]
COLOURS = ["red", "blue", "green", "yellow", "purple", "black", "white", "orange", "brown"]
IDS = range(108, 1000, 19)  # few of the numbers, so that a made-up id finds nothing


def get_order(order_id: str) -> dict:
    """Get an order's customer id and product id.

    Args:
        order_id: Such as O1234.
    """
    rng = _record(order_id, "O")
    customer, product = rng.sample(IDS, 2)
    return {"customer_id": f"C{customer}", "product_id": f"P{product}"}


def get_customer(customer_id: str) -> dict:
    """Get a customer's city.

    Args:
        customer_id: Such as C123.
    """
    return {"city": _record(customer_id, "C").choice(CITIES)}


def get_product(product_id: str) -> dict:
    """Get a product's colour.

    Args:
        product_id: Such as P123.
    """
    return {"colour": _record(product_id, "P").choice(COLOURS)}


def looked_up(completions, answer):
    """1 if a tool gave the right fact, and the last reply names it and no other. Length is free."""
    scores = []
    for messages, gold in zip(completions, answer, strict=True):
        found = any(m["role"] == "tool" and f"'{gold}'" in m["content"] for m in messages)
        words = "".join(c if c.isalpha() else " " for c in messages[-1]["content"].lower()).split()
        named = [fact for fact in CITIES + COLOURS if fact.lower() in words]
        scores.append(float(found and named == [gold]))
    return scores


def _record(key: str, letter: str) -> random.Random:
    known = range(1000, 10_000) if letter == "O" else IDS
    if key not in (f"{letter}{number}" for number in known):
        raise ValueError("There is no such id.")
    return random.Random(key)
