"""Warnings of prompts that the model would read otherwise than their author meant."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from grpo.model.stops import special_tokens
from grpo.records import Prompt, message_text
from grpo.rollout.chat import Codec

# How the start of an answer breaks off, as in "Answer:", "<think>" or "The answer is".
_BREAKS_OFF = re.compile(
    r"""(^|[:=,(\[{]["']?|\.\.\.|<\w+>|</think>|####|```[a-z]+|\b(is|are|the|that))\s*\Z"""
)
_THOUGHT_TAGS = ("<think>", "</think>")  # instructions name these on purpose


def prompt_warnings(
    codec: Codec, prompts: Sequence[Prompt], in_episodes: bool = False
) -> list[str]:
    if in_episodes:  # which continue no reply, and in which all text stays text
        return list(_unread_options(codec, prompts))
    return [
        *_finished_replies(prompts),
        *_control_tokens(codec, prompts),
        *_unread_options(codec, prompts),
    ]


def _finished_replies(prompts: Sequence[Prompt]) -> Iterator[str]:
    chats = [(p.row.source, p.row.prompt) for p in prompts if not isinstance(p.row.prompt, str)]
    if finished := [(source, chat[-1]) for source, chat in chats if _is_finished(chat[-1])]:
        source, message = finished[0]
        yield (
            f"In {len(finished)} of {len(prompts)} prompts, the last message is an assistant "
            f"message that looks finished, first at {source}: {message_text(message)!r:.80}. "
            "The model reads it, and is trained on what it writes after that. If it is the gold "
            "answer, move it out of the prompt and into a column."
        )


def _is_finished(message: dict[str, Any]) -> bool:
    if message["role"] != "assistant":
        return False
    return bool(message.get("tool_calls")) or not _BREAKS_OFF.search(message_text(message)[-80:])


def _control_tokens(codec: Codec, prompts: Sequence[Prompt]) -> Iterator[str]:
    """Those are the special tokens, and the other added ones that the template writes."""
    tokens = special_tokens(codec.tokenizer) | {
        text: id_
        for text, id_ in codec.tokenizer.get_added_vocab().items()
        if text.strip() and text in codec.template.source and text not in _THOUGHT_TAGS
    }
    pattern = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
    found = []
    for prompt in prompts:
        if not codec.is_formatted_by_hand(prompt.row):
            texts = _strings([codec.system_prompt, prompt.row.prompt, prompt.options])
            if spelled := [t for t in pattern.findall("\n".join(texts)) if tokens[t] in prompt.ids]:
                found.append((prompt.row.source, spelled))
    if found:
        (source, (token, *_)), count = found[0], sum(len(spelled) for _, spelled in found)
        yield (
            f"In {len(found)} of {len(prompts)} prompts, the text spells a control token "
            f"({count} in all), first {token!r} at {source}. The model reads the token and not "
            "its letters, so it can end or forge a turn. Unless that is meant, reword the text."
        )


def _unread_options(codec: Codec, prompts: Sequence[Prompt]) -> Iterator[str]:
    first_use: dict[str, str] = {}
    for prompt in prompts:
        chat = [] if isinstance(prompt.row.prompt, str) else prompt.row.prompt
        for name in (*prompt.options, *("tool_calls" for m in chat if m.get("tool_calls"))):
            first_use.setdefault(name, prompt.row.source)
    for name, source in first_use.items():
        if not codec.template.mentions(str(name)):
            yield (
                f"The model's chat template never reads {name!r}, so it has no effect, first at "
                f"{source}. Check its spelling, or use a model whose template has it."
            )


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
