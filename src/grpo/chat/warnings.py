"""Warnings of prompts that the model would read otherwise than their author meant."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from grpo.chat.reasoning_parser import END_THINK, THINK
from grpo.chat.renderer import Renderer
from grpo.chat.tool_parser import any_of
from grpo.data.prompts import strings_in
from grpo.errors import UserError
from grpo.models.stops import special_tokens
from grpo.records import Messages, Prompt, as_parts, message_text

# How the start of an answer breaks off, as in "Answer:", "<think>" or "The answer is".
_BREAKS_OFF = re.compile(
    r"""(^|[:=,(\[{]["']?|\.\.\.|<\w+>|</think>|####|```[a-z]+|\b(is|are|the|that))\s*\Z"""
)
_THOUGHT_TAGS = (THINK, END_THINK)  # instructions name these on purpose
_CONTENT = ("tools", "documents", "tool_calls")  # unlike an option, these are part of the task


def prompt_warnings(
    renderer: Renderer, prompts: Sequence[Prompt], in_episodes: bool = False, resumes: bool = False
) -> list[str]:
    """A new run is refused if its template would leave out a part of the task."""
    if in_episodes:  # which continue no reply, and escape control tokens
        return list(_unread_options(renderer, prompts))
    if not resumes:
        _require_read(renderer, prompts)
    return [
        *_finished_replies(prompts),
        *_control_tokens(renderer, prompts),
        *_unread_options(renderer, prompts),
    ]


def _require_read(renderer: Renderer, prompts: Sequence[Prompt]) -> None:
    unread = [name for name in _CONTENT if not renderer.template.mentions(name)]
    for prompt in prompts:
        for name in (name for name in unread if _held(prompt, name)):
            texts = [renderer.system_prompt or "", *map(_content_of, _chat_of(prompt))]
            if not all(word in "\n".join(texts) for word in _gist(_held(prompt, name))):
                raise UserError(
                    f"{prompt.row.source} has {name!r}, which the model's chat template never "
                    "reads, so the model would not see them. Write them into the messages, remove "
                    "them, or use a model or a --chat-template that reads them."
                )


def _chat_of(prompt: Prompt) -> Messages:
    own = prompt.row.prompt
    return [{"content": own}] if isinstance(own, str) else own


def _content_of(message: dict[str, Any]) -> str:
    return "".join(part.get("text") or "" for part in as_parts(message.get("content")))


def _held(prompt: Prompt, name: str) -> Any:
    if name == "tool_calls":
        return [call for message in _chat_of(prompt) for call in message.get(name) or ()]
    return prompt.options.get(name)


def _gist(items: Any) -> Iterator[str]:
    """What a prompt that spells them out itself would have: a tool's name, a document's text."""
    for item in items if isinstance(items, list) else [items]:
        item = item.get("function", item) if isinstance(item, dict) else item
        name = item.get("name") if isinstance(item, dict) else getattr(item, "__name__", None)
        yield str(name or max(strings_in(item), key=len, default=item))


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


def _control_tokens(renderer: Renderer, prompts: Sequence[Prompt]) -> Iterator[str]:
    """Those are the special tokens, and the other added ones that the template writes."""
    tokens = special_tokens(renderer.tokenizer) | {
        text: id_
        for text, id_ in renderer.tokenizer.get_added_vocab().items()
        if text.strip() and text in renderer.template.source and text not in _THOUGHT_TAGS
    }
    pattern = any_of(tokens)
    found = []
    for prompt in prompts:
        if not renderer.is_formatted_by_hand(prompt.row):
            texts = strings_in([renderer.system_prompt, prompt.row.prompt, prompt.options])
            if spelled := [t for t in pattern.findall("\n".join(texts)) if tokens[t] in prompt.ids]:
                found.append((prompt.row.source, spelled))
    if found:
        (source, (token, *_)), count = found[0], sum(len(spelled) for _, spelled in found)
        yield (
            f"In {len(found)} of {len(prompts)} prompts, the text spells a control token "
            f"({count} in all), first {token!r} at {source}. The model reads the token and not "
            "its letters, so it can end or forge a turn. Unless that is meant, reword the text."
        )


def _unread_options(renderer: Renderer, prompts: Sequence[Prompt]) -> Iterator[str]:
    first_use: dict[str, str] = {}
    for prompt in prompts:
        for name in (*prompt.options, *["tool_calls"] * bool(_held(prompt, "tool_calls"))):
            first_use.setdefault(name, prompt.row.source)
    for name, source in first_use.items():
        if not renderer.template.mentions(str(name)):
            yield (
                f"The model's chat template never reads {name!r}, so it has no effect, first at "
                f"{source}. Check its spelling, or use a model whose template has it."
            )
