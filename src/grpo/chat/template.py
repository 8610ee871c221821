"""The model's chat template: messages to text, and the token that closes a turn."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from string import ascii_letters
from typing import Any

from transformers import PreTrainedTokenizerBase

from grpo.chat.options import Options
from grpo.chat.window import allows_windows, window
from grpo.records import Content, Messages, as_parts

Reshape = Callable[[Content], Content]

# transformers passes no function to a template, so this macro hides its `strftime_now`.
# `stopped_clock` has the value of each directive, such as "d" and "-d".
_STRFTIME_NOW = """\
{% macro strftime_now(format) %}
{% for piece in format.replace('%%', '%=').split('%') %}
{% set code = piece[:2] if piece[:2] in stopped_clock else piece[:1] %}
{{- piece if loop.first else stopped_clock.get(code, '%' ~ code) ~ piece[code | length:] -}}
{% endfor %}
{% endmacro %}
"""
_MARK = "8675{}4309"  # stands for a message's text, and survives any change of case
_PRINTED_PART = re.compile(r"""["']text["']: ?["']8675\d+4309""")


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, time: datetime) -> None:
        """Whenever the template asks for the time, it is `time`."""
        self._tokenizer, self._clock = tokenizer, _directives(time)
        own = tokenizer.chat_template or ""
        self.source = "\n".join(own.values()) if isinstance(own, dict) else str(own)
        self.time = time if self.mentions("strftime_now") else None
        self._reshapes: dict[object, Reshape] = {}  # by the outline of a chat
        self._allows_windows = allows_windows(self.source)

    def mentions(self, name: str) -> bool:
        return bool(re.search(rf"\b{re.escape(name)}\b", self.source))

    def render(self, chats: list[Messages], options: Options) -> list[str]:
        """Their prompts. Either all are begun, or none is. A template may raise anything."""
        fitted = [_reshaped(chat, self._reshape_for(chat, options)) for chat in chats]
        return self._prompts(fitted, options, is_begun(chats[0]))

    def render_next(self, chat: Messages, options: Options, added: int, earlier: str) -> str:
        """As `render`, given the `earlier` prompt, which lacks the last `added` messages.

        They change the end of that prompt as they change the end of a window's.
        """
        if self._allows_windows and (part := window(chat, added)):
            with suppress(Exception):  # it may refuse the roles on the two sides of the gap
                before, after = self.render([part[:-added], part], options)
                same = len(shared_start([before, after]))
                is_text = as_parts not in self._reshapes.values()  # in the gap as in the window
                if is_text and earlier.endswith(before[same:]):
                    return earlier.removesuffix(before[same:]) + after[same:]
        return self.render([chat], options)[0]

    def whole(self, chat: Messages, options: Options) -> str:
        """As `render`, but a last message from the assistant is closed."""
        is_answered = chat[-1]["role"] == "assistant"
        fitted = _reshaped(chat, self._reshape_for(chat[:-1] if is_answered else chat, options))
        return self._apply([fitted], options | {"add_generation_prompt": not is_answered})[0]

    def end_of_turn(self, options: Options) -> int | None:
        """The last token after a final reply, but for white space, if it is an added token."""
        reply = _MARK.format("")
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": reply}]
        text = ""
        with suppress(Exception):  # a template for prompts alone closes no turn
            (text,) = self._apply([_reshaped(chat, self._reshape_for(chat, options))], options)
        closing = text.rpartition(reply)[2] if reply in text else ""
        ids = self._tokenizer.encode(closing, add_special_tokens=False)
        visible = [id_ for id_ in ids if str(self._tokenizer.decode([id_])).strip()]
        is_added = visible and visible[-1] in self._tokenizer.added_tokens_decoder
        return visible[-1] if is_added else None

    def _reshape_for(self, chat: Messages, options: Options) -> Reshape:
        """Some templates read content only as text, and some only as parts. Many pass over the
        other form, or a role that they do not know, in silence. So each is tried with marks."""
        has_images = any(p["type"] == "image" for m in chat for p in as_parts(m.get("content")))
        outline = (has_images, *options, *((m["role"], type(m.get("content")), *m) for m in chat))
        if outline not in self._reshapes:
            errors = []
            for reshape in (as_parts, _as_given) if has_images else (_as_given, as_text, as_parts):
                try:
                    self._require_kept(chat, reshape, options)
                except Exception as error:
                    errors.append(error)
                else:
                    self._reshapes[outline] = reshape
                    break
            else:
                raise errors[1]
        return self._reshapes[outline]

    def _require_kept(self, chat: Messages, reshape: Reshape, options: Options) -> None:
        marked = _reshaped([_marked(message, i) for i, message in enumerate(chat)], reshape)
        (text,) = self._prompts([marked], options, is_begun(chat))
        if _PRINTED_PART.search(text):
            raise ValueError("it prints content parts as a list")
        for index, message in enumerate(marked):
            role, content, mark = message["role"], message["content"], _MARK.format(index)
            droppable = role == "assistant" and isinstance(content, str)  # to shorten the history
            if content and not droppable and mark not in text:
                usual = role in ("system", "user", "tool")
                fix = "" if usual else ". Use the roles system, user and assistant, in lower case"
                raise ValueError(f"it leaves out a message with the role {role!r}{fix}")

    def _prompts(self, chats: list[Messages], options: Options, begun: bool) -> list[str]:
        ending = {"add_generation_prompt": not begun, "continue_final_message": begun}
        return self._apply(chats, options | ending)

    def _apply(self, chats: list[Messages], options: Options) -> list[str]:
        if self.time:
            source = self._tokenizer.get_chat_template(tools=options.get("tools"))
            timed = {"chat_template": _STRFTIME_NOW + source, "stopped_clock": self._clock}
            options = options | timed
        texts: Any = self._tokenizer.apply_chat_template(chats, tokenize=False, **options)
        return list(texts)


def is_begun(prompt: str | Messages) -> bool:
    """Whether it is a chat whose last message is a prefill, which the answer continues."""
    last = {} if isinstance(prompt, str) else prompt[-1]
    return last.get("role") == "assistant" and last.get("content") not in (None, [])


def as_text(content: Content) -> str:
    return "".join(part["text"] for part in as_parts(content))


def shared_start(texts: list[str]) -> str:
    low, high = min(texts), max(texts)  # all the others sort between these
    return next((low[:i] for i, letter in enumerate(low) if letter != high[i]), low)


def _as_given(content: Content) -> Content:
    return content


def _reshaped(chat: Messages, reshape: Reshape) -> Messages:
    return [message | {"content": reshape(message.get("content"))} for message in chat]


def _marked(message: dict[str, Any], index: int) -> dict[str, Any]:
    content, mark = message.get("content"), _MARK.format(index)
    if message.get("tool_calls") and not content:  # gpt-oss takes no text beside a thought here
        return message
    if isinstance(content, str):
        return message | {"content": mark}
    return message | {"content": content and as_parts(mark)}


def _directives(time: datetime) -> dict[str, str]:
    values = {"=": "%"}
    for code in (flag + letter for flag in ("", *"-_0^#") for letter in ascii_letters):
        with suppress(ValueError):  # Windows refuses those that it does not know
            values[code] = time.strftime(f"%{code}")
    return values
