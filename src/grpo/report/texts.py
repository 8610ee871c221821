"""Samples as the page shows them, with texts of bounded length."""

import json
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b
from typing import Annotated, Any

from pydantic import BaseModel, PlainValidator, model_validator

from grpo.records import message_text, transcript_line
from grpo.storage.schema import Digest, HeldOutSample, TrainingSample

MAX_CHARACTERS = 1_000  # of one text on the page
MAX_MESSAGES = 24  # of one episode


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


class _Shown(BaseModel):
    prompt: ShownPrompt
    completion: ShownCompletion
    # Of an episode of several turns: (role, text) for each message after the row's prompt.
    transcript: tuple[tuple[str, ShownCompletion], ...] = ()
    images: list[Digest] = []

    @property
    def question(self) -> int:
        """A digest of the prompt with its images."""
        return digest([self.prompt.digest, self.images]) if self.images else self.prompt.digest

    @model_validator(mode="before")
    @classmethod
    def _with_transcript(cls, line: Any) -> Any:
        """The messages themselves are dropped, since they have no bound on their length."""
        if not isinstance(line, dict):
            return line
        shown = []
        with suppress(KeyError, TypeError, AttributeError):  # one turn, or a line that is refused
            prompt = line["prompt"]
            asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            messages = [m for m in line["opening"] if m not in asked] + line.get("messages", [])
            shown = [(str(message["role"]), transcript_line(message)) for message in messages]
        if (extra := len(shown) - MAX_MESSAGES) > 0:
            half = MAX_MESSAGES // 2
            shown[half:-half] = [("", f"[{extra} messages left out]")]
        shown += [("failed", line["failure"])] if line.get("failure") else []
        return line | {"transcript": shown, "opening": None, "messages": []}


class ShownSample(_Shown, TrainingSample):
    pass


class ShownHeldOut(_Shown, HeldOutSample):
    pass
