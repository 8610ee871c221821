"""Samples as the page shows them, with texts of bounded length."""

import json
from dataclasses import dataclass
from hashlib import blake2b
from typing import Annotated

from pydantic import PlainValidator

from grpo.records import message_text
from grpo.runs.schema import HeldOutSample, TrainingSample

MAX_CHARACTERS = 1_000  # of one text on the page


@dataclass(frozen=True)
class Text:
    """The two ends of a text of any length."""

    head: str
    omitted: int
    tail: str
    digest: int  # of the whole


def digest(value: object) -> int:
    return int.from_bytes(blake2b(json.dumps(value).encode(), digest_size=16).digest())


def shorten(value: object) -> Text:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if len(text) <= MAX_CHARACTERS:
        return Text(text, 0, "", digest(text))
    half = MAX_CHARACTERS // 2
    return Text(text[:half], len(text) - 2 * half, text[-half:], digest(text))


def _prompt(prompt: object) -> Text:
    if not (isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt)):
        return shorten(prompt)
    return shorten("\n".join(f"{turn.get('role')}: {message_text(turn)}" for turn in prompt))


ShownPrompt = Annotated[Text, PlainValidator(_prompt)]
ShownCompletion = Annotated[Text, PlainValidator(shorten)]


class ShownSample(TrainingSample):
    prompt: ShownPrompt
    completion: ShownCompletion


class ShownHeldOut(HeldOutSample):
    prompt: ShownPrompt
    completion: ShownCompletion
