"""Where the answer is in a completion. Every built-in reward looks for it here."""

import re
from collections.abc import Sequence

from grpo.records import Messages

Completions = Sequence[str | Messages]
Begun = Sequence[str] | None  # for each completion, the start of the reply that the prompt wrote

_THOUGHT_WORDS = "think|thinking|thought|reasoning|seed:think"
_OPENS = re.compile(
    rf"<(?:{_THOUGHT_WORDS})>|\[THINK\]|◁think▷|<\|START_THINKING\|>|<\|begin_of_thought\|>"
    r"|<\|channel>thought|<\|channel\|>analysis"
)
_CLOSES = re.compile(
    rf"</(?:{_THOUGHT_WORDS})>|\[/THINK\]|◁/think▷|<\|END_THINKING\|>|<\|end_of_thought\|>"
    r"|<channel\|>|<\|channel\|>final<\|message\|>"
)
# Of the prompt's words, only what leads into the answer counts. Its numbers are not the model's.
_LEAD_IN = re.compile(
    r"(?:<answer>(?!.*</answer>).*|\\boxed *\{[^{}]*|(?:####|\banswer(?: is|:))[\s:*$(\\-]*)\Z",
    re.DOTALL | re.IGNORECASE,
)


def written(completions: Completions, begun: Begun) -> list[tuple[str, str]]:
    """For each reply, (what the prompt wrote of it, what the model wrote), thoughts included."""
    return list(map(_written, completions, begun or [""] * len(completions)))


def replies_of(completions: Completions, begun: Begun) -> list[str]:
    """What each completion says once it has finished thinking, which it may never do."""
    return [_reply(start, text) for start, text in written(completions, begun)]


def after_thoughts(text: str) -> str:
    """What follows the last thought. A text that ends inside a thought says nothing."""
    reply = _CLOSES.split(text)[-1]
    return "" if _OPENS.search(reply) else reply.strip()


def has_thought_tag(text: str) -> bool:
    return bool(_OPENS.search(text) or _CLOSES.search(text))


def _written(completion: str | Messages, start: str) -> tuple[str, str]:
    if isinstance(completion, str):
        return start or "", completion
    message = completion[-1]
    text = message.get("content") or ""  # a message that only thinks or calls a tool has none
    if thought := message.get("reasoning_content") or message.get("thinking"):
        return "", f"<think>{thought}</think>{text}"  # a tokenizer has parsed it out
    return start or "", text


def _reply(start: str, text: str) -> str:
    reply = after_thoughts(start + text)
    if not reply or _CLOSES.search(text):
        return reply
    lead_in = _LEAD_IN.search(_CLOSES.split(start)[-1])
    return ((lead_in[0] if lead_in and text.strip() else "") + text).strip()
