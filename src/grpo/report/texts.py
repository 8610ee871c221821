"""A sample's prompt and messages, as plain text."""

import json
from contextlib import suppress
from typing import Any

from grpo.records import THOUGHT_FIELDS, message_text, transcript_line
from grpo.storage.schema import Sample


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def prompt_text(prompt: object) -> str:
    if not (isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt)):
        return as_text(prompt)
    return "\n".join(f"{turn.get('role')}: {message_text(turn)}" for turn in prompt)


def transcript(prompt: Any, opening: Any, messages: Any) -> list[tuple[str, str]]:
    """(role, text) for each message after the row's prompt. A plain answer has no `opening`."""
    lines: list[tuple[str, str]] = []
    with suppress(KeyError, TypeError, AttributeError):  # one turn, or a line that is refused
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        for message in [m for m in opening if m not in (asked or ())] + messages:
            if thought := next(filter(None, map(message.get, THOUGHT_FIELDS)), None):
                lines.append(("thought", as_text(thought)))
            lines.append((str(message["role"]), transcript_line(message)))
    return lines


def answer_lines(sample: Sample) -> list[tuple[str, str]]:
    """(role, text) for all that follows the prompt. A plain answer has the role ""."""
    lines = transcript(sample.prompt, sample.opening, sample.messages)
    return lines or [("", as_text(sample.completion))]


def own_text(sample: Sample) -> str:
    """What the model wrote itself."""
    return "\n".join(t for role, t in answer_lines(sample) if role in ("", "assistant", "thought"))


def ending_of(sample: Sample) -> str:
    return sample.ending or (
        "failed" if sample.failure else "length" if sample.truncated else "finished"
    )
