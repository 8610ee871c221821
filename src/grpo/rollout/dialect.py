"""How one model reads and writes a conversation: its control tokens, and its tool calls."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from grpo.errors import UserError, describe
from grpo.model.stops import StopStrings, special_tokens
from grpo.records import Chat, Messages, Reply, TokenIds, Turn
from grpo.rollout.calls import FORMATS, CallFormat, tool_call
from grpo.rollout.chat import Codec, shared_start, with_system
from grpo.rollout.template import as_text

# Goes inside the spelling of a control token. Text is cut there before it is encoded, so the
# model reads the letters. Unicode reserves this code point for such use.
BREAK = "\ufdd0"
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "?"}}}
_PROBE = {"name": "probe_weather", "description": "?", "parameters": _PARAMETERS}


class Dialect:
    def __init__(self, codec: Codec, end_ids: Collection[int]) -> None:
        self._codec, self._tokenizer = codec, codec.tokenizer
        added = self._tokenizer.added_tokens_decoder
        self._ends = [added[id_].content for id_ in end_ids if id_ in added]
        self.turn_end = _any_of(self._ends)
        self._special = _any_of([*special_tokens(self._tokenizer), *self._ends])
        written = [
            t.content for t in added.values() if t.special or t.content in codec.template.source
        ]
        self._control = _any_of([text for text in written + self._ends if len(text.strip()) > 1])
        self.encode = lru_cache(256)(self._encode)  # every turn repeats the long opening
        self.stop_strings = lru_cache(16)(lambda strings: StopStrings(strings, self._tokenizer))

    def render(self, chat: Chat, count: int | None = None) -> str:
        """The prompt after the first `count` messages. Nothing in them can end or forge a turn."""
        messages = list(map(self._defused, _with_ids(chat.messages[:count])))
        if system := self._codec.system_prompt:
            messages = with_system(system, messages)
        tools = {"tools": _broken(chat.tools, self._control)} if chat.tools else {}
        return self._codec.template.render([messages], chat.options | tools)[0]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _encode(self, text: str, opens: bool) -> TokenIds:
        """Some tokenizers put a space before a text, so a later piece follows an end token."""
        ids: list[int] = []
        for place, piece in enumerate(text.split(BREAK)):
            anchor = "".join(self._ends[:1]) if place or not opens else ""
            ids += self._tokenizer.encode(anchor + piece, add_special_tokens=False)[bool(anchor) :]
        return tuple(ids)

    def read(self, chat: Chat, turn: Turn) -> Reply:
        """The message that a turn spells. If a call in it is malformed, all of it is content."""
        text = self.decode(turn.text_ids)
        for stop in chat.stop:  # as in OpenAI's API, the reply ends before it
            text = text.partition(stop)[0]
        try:
            return Reply(self._message(text, chat, turn.context_ids), turn, text)
        except Exception as error:  # a model can write anything
            message = {"role": "assistant", "content": self._special.sub("", text)}
            fault = "" if turn.truncated or not chat.tools else f"{error}" or describe(error)
            return Reply(message, turn, text, fault)

    def _message(self, text: str, chat: Chat, context_ids: Sequence[int]) -> dict[str, Any]:
        if getattr(self._tokenizer, "response_template", None) is not None:
            return self._by_own_template(text, chat, self.decode(context_ids))
        message: dict[str, Any] = {"role": "assistant"}
        if "</think>" in text and self._codec.template.mentions("reasoning_content"):
            thought, _, text = text.partition("</think>")
            message["reasoning_content"], text = (
                thought.replace("<think>", "").strip(),
                text.lstrip(),
            )
        text, calls = self._format.split(text, chat.tools) if chat.tools else (text, [])
        message["content"] = self._special.sub("", text)
        return message | ({"tool_calls": calls} if calls else {})

    def _by_own_template(self, text: str, chat: Chat, context: str) -> dict[str, Any]:
        tokenizer: Any = self._tokenizer
        message = dict(tokenizer.parse_response(text, prefix=context, tools=chat.tools or None))
        content = message.get("content") or ""
        message["content"] = self._special.sub("", content) if isinstance(content, str) else text
        found = [call.get("function", call) for call in message.pop("tool_calls", None) or ()]
        if found and not chat.tools:
            raise ValueError("there are no tools")
        calls = [tool_call(call.get("name"), call.get("arguments")) for call in found]
        return {"role": "assistant"} | message | ({"tool_calls": calls} if calls else {})

    def require_tools(self) -> None:
        """Refuse a model whose template does not show tools, or whose calls we cannot read."""
        if getattr(self._tokenizer, "response_template", None) is None:
            _ = self._format
        elif self._probe and not self._own_template_reads_calls():
            raise UserError(
                "The tokenizer's response_template does not read the tool calls that its chat "
                "template writes. Mend it, or set it to None to use a built-in form."
            )

    def _own_template_reads_calls(self) -> bool:
        prompt, written = self._probe
        with suppress(Exception):
            message = self._by_own_template(written, _probe_chat(), prompt)
            return bool(message["tool_calls"] == _probe_chat().messages[1]["tool_calls"])
        return False

    @cached_property
    def _format(self) -> CallFormat:
        """The one that reads back a call as the chat template writes it."""
        written, chat = self._probe[1], _probe_chat()
        for form in FORMATS:
            with suppress(ValueError, SyntaxError):
                if form.split(written, chat.tools)[1] == chat.messages[1]["tool_calls"]:
                    return form
        raise UserError(
            f"This model writes a tool call in a form that grpo does not know: {written!r:.200}. "
            "Set its tokenizer's response_template, or use another --model."
        )

    @cached_property
    def _probe(self) -> tuple[str, str]:
        """(a prompt with a tool, the call after it as the template writes it)"""
        chat, cause = _probe_chat(), "it does not show them to the model"
        try:
            prompt, whole = self.render(chat, 1), self.render(chat)
        except Exception as error:  # a template is a program, and can raise anything
            prompt, whole, cause = "", "", str(error).rstrip(".")
        if "probe_weather" not in prompt:
            raise UserError(
                f"The model's chat template cannot take tools: {cause}. Use a model that was "
                "trained to call tools, or an --agent that describes them in plain text."
            )
        shared = shared_start([prompt, whole])
        shared = shared if shared == prompt else re.sub(r"<[^>]*\Z", "", shared)  # a whole tag
        return shared, self.turn_end.split(whole[len(shared) :])[0]

    def _defused(self, message: dict[str, Any]) -> dict[str, Any]:
        # The model's own tags, such as </think>, are for the template to find.
        tokens = self._special if message["role"] == "assistant" else self._control
        others: dict[str, Any] = _broken(message | {"content": ""}, self._control)
        return others | {"content": _broken(as_text(message.get("content")), tokens)}


def _probe_chat() -> Chat:
    call = tool_call("probe_weather", {"city": "Oslo"})
    messages: Messages = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "probe_weather", "content": "Rain"},
    ]
    return Chat(messages, [{"type": "function", "function": _PROBE}])


def _with_ids(messages: Messages) -> Messages:
    """Mistral's template insists on ids of nine characters, which pair results with calls."""
    paired, calls, results = [], 0, 0
    for message in messages:
        if listed := message.get("tool_calls"):
            numbered = [{"id": f"{calls + n:09}"} | call for n, call in enumerate(listed)]
            message, results, calls = message | {"tool_calls": numbered}, calls, calls + len(listed)
        elif message["role"] == "tool":
            message, results = {"tool_call_id": f"{results:09}"} | message, results + 1
        paired.append(message)
    return paired


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    """The look ahead keeps it quick, where a tokenizer has thousands of special tokens."""
    if not texts:
        return re.compile("(?!)")
    starts = re.escape("".join({text[0] for text in texts}))
    return re.compile(f"(?=[{starts}])(?:{'|'.join(map(re.escape, sorted(texts, key=len)[::-1]))})")


def _broken(value: Any, tokens: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        text = value.encode(errors="replace").decode()  # tokenizers crash on lone surrogates
        return re.sub(f"(?={tokens.pattern})(.)", rf"\1{BREAK}", text, flags=re.DOTALL)
    if isinstance(value, dict):
        return {_broken(key, tokens): _broken(item, tokens) for key, item in value.items()}
    return [_broken(item, tokens) for item in value] if isinstance(value, list) else value
