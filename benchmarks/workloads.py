"""The benchmark's workloads. Every trainer gets these prompts and rewards."""

import random
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHOLE_IMAGES = {"do_image_splitting": False}

WORKED_EXAMPLES = """\
Here are two problems with their solutions, and then one more problem. Solve the last problem in \
the same way as the two examples. Take one step at a time, write down each calculation, and \
finish with the answer.

Problem: A bakery makes 14 trays of rolls in the morning and 9 trays in the afternoon. Each tray \
holds 12 rolls. The baker sells 230 rolls and gives the rest to a school. How many rolls does the \
school get?
Solution: First count the trays. The bakery makes 14 + 9 = 23 trays in the whole day. Each tray \
holds 12 rolls, so there are 23 * 12 = 276 rolls. The baker sells 230 of them, which leaves \
276 - 230 = 46 rolls for the school. The answer is 46.

Problem: A cyclist rides 18 kilometres on each weekday and 35 kilometres on each day of the \
weekend. She wants to ride 200 kilometres this week. How many more kilometres must she ride to \
reach her goal?
Solution: There are 5 weekdays, so she rides 5 * 18 = 90 kilometres on those. The weekend has 2 \
days, so she rides 2 * 35 = 70 kilometres then. Together that makes 90 + 70 = 160 kilometres. She \
still needs 200 - 160 = 40 kilometres to reach her goal. The answer is 40.

Problem: """


def text_hash(completions: list[Any], **_: Any) -> list[float]:
    """Unrelated to quality, so that groups rarely tie and no pass can be skipped."""
    texts = ["".join(m["content"] + str(m.get("tool_calls", "")) for m in c) for c in completions]
    return [zlib.crc32(text.encode()) / 2**32 for text in texts]


def last_number(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    found = [re.findall(r"\d+", messages[0]["content"])[-1:] for messages in completions]
    return [float(last == [gold]) for last, gold in zip(found, answer, strict=True)]


def word_problem(rng: random.Random) -> tuple[str, int]:
    who = rng.choice(["A farmer", "The teacher", "One shopkeeper", "My neighbour", "Our cook"])
    things = rng.choice(["apples", "pencils", "candles", "eggs", "stamps"])
    boxes, each, given, lost = (rng.randint(*span) for span in [(4, 9), (12, 30), (10, 25), (2, 9)])
    text = (
        f"{who} buys {boxes} boxes with {each} {things} in each box, gives {given} of them to a "
        f"friend and then loses {lost} more on the way home. How many {things} are left in the end?"
    )
    return text, boxes * each - given - lost


def behind_examples(rng: random.Random) -> tuple[str, int]:
    text, answer = word_problem(rng)
    return WORKED_EXAMPLES + text, answer


def small_sum(rng: random.Random) -> tuple[str, int]:
    a, b = rng.randint(2, 49), rng.randint(2, 19)
    return f"What is {a} + {b}?", a + b


def get_order(order_id: str) -> dict:
    """Get the customer and the product of an order.

    Args:
        order_id: The order's id, such as O1234.
    """
    number = zlib.crc32(str(order_id).encode())
    return {"customer_id": f"C{number % 1000}", "product_id": f"P{number // 1000 % 1000}"}


def get_customer(customer_id: str) -> dict:
    """Get the city in which a customer lives.

    Args:
        customer_id: The customer's id, such as C123.
    """
    return {"city": random.Random(str(customer_id)).choice(["Lisbon", "Oslo", "Lima", "Perth"])}


def get_product(product_id: str) -> dict:
    """Get the colour of a product.

    Args:
        product_id: The product's id, such as P123.
    """
    return {"colour": random.Random(str(product_id)).choice(["red", "blue", "green", "white"])}


def order_question(rng: random.Random) -> tuple[str, int]:
    number, fact = rng.randint(1000, 9999), rng.choice(["customer's city", "product's colour"])
    return f"Look up order O{number}. Once you have its details, look up the {fact}.", number


def image_question(rng: random.Random) -> tuple[str, int]:
    colour = rng.choice(["red", "green", "blue"])
    return f"Describe this picture. How many {colour} circles does it show?", 0


def circles(rng: random.Random) -> Any:
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (512, 512), "white")
    for _ in range(rng.randint(2, 7)):
        centre = rng.randint(40, 472), rng.randint(40, 472)
        ImageDraw.Draw(image).circle(centre, 36, rng.choice(["red", "green", "blue"]))
    return image


@dataclass(frozen=True)
class Workload:
    problem: Callable[[random.Random], tuple[str, int]]
    reward: Callable[..., list[float]]
    prompts_per_step: int
    max_new_tokens: int
    beta: float
    lr: float
    steps: int
    warm_up: int  # steps before those, which are not timed
    seeds: int = 1
    group_size: int = 8
    prompt_repeats: int = 1  # problems joined into one prompt
    lora_rank: int | None = None
    model: str = MODEL
    tools: tuple[Callable[..., Any], ...] = ()
    max_turns: int = 1
    image: Callable[[random.Random], Any] | None = None
    trl_passes: int = 1  # over which TRL accumulates a gradient, where one would not fit in 24 GB

    def settings(self) -> dict[str, Any]:
        """As keywords of `grpo.train`."""
        names = "prompts_per_step", "group_size", "max_new_tokens", "beta", "lr", "reward"
        names += ("lora_rank", "tools", "max_turns") if self.tools else ("lora_rank",)
        tables = {"processor_kwargs": WHOLE_IMAGES} if self.image else {}
        return {name: getattr(self, name) for name in names} | tables

    def rows(self, seed: int, count: int | None = None) -> list[dict[str, Any]]:
        rng = random.Random(seed)
        count = count or (self.warm_up + self.steps) * self.prompts_per_step
        rows = []
        for _ in range(count):
            problems = [self.problem(rng) for _ in range(self.prompt_repeats)]
            message = {"role": "user", "content": "\n".join(text for text, _ in problems)}
            rows.append({"prompt": [message], "answer": str(problems[-1][1])})
            rows[-1] |= {"image": self.image(rng)} if self.image else {}
        return rows


WORKLOADS = {
    "short": Workload(word_problem, text_hash, 2, 64, beta=0.04, lr=1e-6, steps=3, warm_up=1),
    "long": Workload(behind_examples, text_hash, 2, 32, beta=0.04, lr=1e-6, steps=3, warm_up=1),
    "learn": Workload(
        small_sum, last_number, 4, 12, beta=0.0, lr=2e-5, steps=10, warm_up=0, seeds=3
    ),
    "ragged": Workload(
        word_problem, text_hash, 6, 384, beta=0.0, lr=1e-6, steps=1, warm_up=0, trl_passes=6
    ),
    "tools": Workload(
        *(order_question, text_hash, 2, 48),
        **{"beta": 0.0, "lr": 1e-6, "steps": 3, "warm_up": 1, "max_turns": 3},
        model="ibm-granite/granite-4.0-350m",
        tools=(get_order, get_customer, get_product),
    ),
    "vision": Workload(
        *(image_question, text_hash, 2, 16),
        **{"beta": 0.04, "lr": 1e-6, "steps": 3, "warm_up": 1},
        model="HuggingFaceTB/SmolVLM-256M-Instruct",
        image=circles,
    ),
}
