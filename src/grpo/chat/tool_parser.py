"""How one model reads and writes a conversation: its control tokens, and its tool calls."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from grpo.chat.form import USUAL_FIELD, thought_of
from grpo.chat.renderer import Renderer, with_system
from grpo.chat.replies import parse, parse_reply
from grpo.chat.template import as_text, shared_start
from grpo.chat.tool_formats import FORMATS, CallFormat, tool_call
from grpo.errors import UserError, describe
from grpo.models.stops import StopStrings, special_tokens
from grpo.records import Chat, Messages, Reply, TokenIds, Turn

# Goes inside the spelling of a control token. Text is cut there before it is encoded, so the
# model reads the letters. Unicode reserves this code point for such use.
BREAK = "\ufdd0"
_START_TOKENS = 256  # of a context's end, in which a template may have begun the reply
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "?"}}}
_PROBE = {"name": "probe_weather", "description": "?", "parameters": _PARAMETERS}


class ToolParser:
    def __init__(self, renderer: Renderer, end_ids: Collection[int]) -> None:
        self._renderer, self._tokenizer = renderer, renderer.tokenizer
        self.form, self._end_ids = renderer.form, end_ids
        added = self._tokenizer.added_tokens_decoder
        self._ends = [added[id_].content for id_ in end_ids if id_ in added]
        self.turn_end = _any_of(self._ends)
        marks = self.form.opening, self.form.closing
        special = [token for token in special_tokens(self._tokenizer) if token not in marks]
        self._special = _any_of([*special, *self._ends])
        written = [
            t.content for t in added.values() if t.special or t.content in renderer.template.source
        ]
        self._control = _any_of([text for text in written + self._ends if len(text.strip()) > 1])
        self.encode = lru_cache(256)(self._encode)  # every turn repeats the long opening
        self.stop_strings = lru_cache(16)(lambda strings: StopStrings(strings, self._tokenizer))

    def render(self, chat: Chat, count: int | None = None, closed: bool = False) -> str:
        """The prompt after the first `count` messages. Nothing in them can end or forge a turn.

        If `closed`, a last message from the assistant is finished, and not left to be continued.
        """
        messages = list(map(self._defused, _with_ids(chat.messages[:count])))
        if system := self._renderer.system_prompt:
            messages = with_system(system, messages)
        tools = {"tools": _broken(chat.tools, self._control)} if chat.tools else {}
        template, options = self._renderer.template, chat.options | tools
        return (
            template.whole(messages, options) if closed else template.render([messages], options)[0]
        )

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
        form, sampled = self.form, self.decode(turn.text_ids)
        text = _before(chat.stop, sampled)  # as in OpenAI's API
        begun = form.begun_in(self.decode(turn.context_ids[-_START_TOKENS:]), chat.options)
        said = _before(chat.stop, self._renderer.decode(turn))
        whole = begun.rpartition(form.closing)[2].lstrip() + said
        message, fault = {"content": whole}, ""
        try:
            if getattr(self._tokenizer, "response_template", None) is None:
                message = self._message(whole, chat)
            elif text == sampled:
                message = _checked(parse_reply(self._tokenizer, turn, chat.tools), chat, said)
            else:
                context = self.decode(turn.context_ids)
                message = _checked(parse(self._tokenizer, text, context, chat.tools), chat, said)
        except Exception as error:  # a model can write anything
            fault = "" if turn.truncated or not chat.tools else f"{error}" or describe(error)
        if form.is_thinking(
            said, begun
        ):  # so it has neither answered nor called, whoever opened that
            thought = whole.replace(form.opening, "", 1).strip()
            message, fault = {form.field or USUAL_FIELD: thought, "content": ""}, ""
        return Reply({"role": "assistant"} | message, turn, text, fault, begun)

    def tagged(self, reply: Reply) -> tuple[str, str]:
        """As in Episode."""
        text = self._renderer.decode(reply.turn)
        was_cut = reply.text != self.decode(reply.turn.text_ids)
        return self._renderer.tagged(reply.begun, reply.text if was_cut else text, reply.message)

    def ids_between(self, first: Turn, second: Turn) -> TokenIds:
        """What the second's context has after the first's reply, which it may have rewritten."""
        context, earlier = second.context_ids, first.context_ids + first.sampled_ids
        if context[: len(earlier)] == earlier:
            return context[len(earlier) :]
        ends = [place for place, token in enumerate(context) if token in self._end_ids]
        later = ends[sum(token in self._end_ids for token in first.context_ids) :]
        return context[later[0] + 1 :] if later else ()

    def _message(self, whole: str, chat: Chat) -> dict[str, Any]:
        """A thought stays in the content, unless the template reads it from a field."""
        form = self.form
        thought, closed, text = whole.partition(form.closing)
        if not closed or (thought.strip() and form.opening not in thought and not form.field):
            thought, closed, text = "", "", whole  # it only mentions the mark
        text = text.removeprefix(form.before.strip()).removesuffix(form.after)
        text, calls = self._format.split(text, chat.tools) if chat.tools else (text, [])
        message: dict[str, Any] = {"content": thought + closed + text}
        if closed and form.field:
            thought = thought.replace(form.opening, "").strip()
            message = ({form.field: thought} if thought else {}) | {"content": text.lstrip()}
        return message | ({"tool_calls": calls} if calls else {})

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
        (prompt, written, end), chat = self._probe, _probe_chat()
        with suppress(Exception):
            message = _checked(parse(self._tokenizer, written + end, prompt, chat.tools), chat, "")
            return bool(message["tool_calls"] == chat.messages[1]["tool_calls"])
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
            "Set its tokenizer's response_template, as TRL's add_response_schema does, or use "
            "another --model."
        )

    @cached_property
    def _probe(self) -> tuple[str, str, str]:
        """(a prompt with a tool, the call after it as the template writes it, its end token)"""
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
        end = self.turn_end.search(whole, len(shared))
        return shared, whole[len(shared) : end and end.start()], end[0] if end else ""

    def _defused(self, message: dict[str, Any]) -> dict[str, Any]:
        # The model's own tags, such as </think>, are for the template to find.
        tokens = self._special if message["role"] == "assistant" else self._control
        form, content = self.form, as_text(message.get("content"))
        if thought := thought_of(message):  # where this template will find it
            if form.field:
                message = message | {form.field: thought}
            else:
                content = f"{form.opening}{thought}{form.closing}{content}"
        others: dict[str, Any] = _broken(message | {"content": ""}, self._control)
        return others | {"content": _broken(content, tokens)}


def _before(stops: Sequence[str], text: str) -> str:
    for stop in stops:
        text = text.partition(stop)[0]
    return text


def _checked(message: dict[str, Any], chat: Chat, text: str) -> dict[str, Any]:
    """A parsed message, with text as its content and calls that can be made."""
    if not isinstance(message["content"], str):
        message["content"] = text
    found = [call.get("function", call) for call in message.pop("tool_calls", None) or ()]
    if found and not chat.tools:
        raise ValueError("there are no tools")
    calls = [tool_call(call.get("name"), call.get("arguments")) for call in found]
    return message | ({"tool_calls": calls} if calls else {})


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
