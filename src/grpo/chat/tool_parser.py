"""Parses tool calls out of sampled turns, and escapes the control tokens in messages."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any

from grpo.chat.options import Options
from grpo.chat.reasoning_parser import USUAL_FIELD, thought_of
from grpo.chat.renderer import Renderer, with_system
from grpo.chat.template import as_text, shared_start
from grpo.chat.tool_formats import FORMATS, CallFormat, tool_call, tool_calls_of, with_types
from grpo.errors import ImageError, UserError, describe
from grpo.models.stops import special_tokens
from grpo.records import Chat, ImageRef, Messages, Reply, TokenIds, Turn, images_of

if TYPE_CHECKING:
    from grpo.models.processor import Processor

# Goes inside the spelling of a control token. Text is cut there before it is encoded, so the
# model reads the letters. Unicode reserves this code point for such use.
BREAK = "\ufdd0"
_START_TOKENS = 256  # of a context's end, in which a template may have begun the reply
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "?"}}}
_TOOL = {"name": "probe_weather", "description": "?", "parameters": _PARAMETERS}
_CALL = tool_call("probe_weather", {"city": "Oslo"})
_PROBE = Chat(
    [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "name": "probe_weather", "content": "Rain"},
    ],
    [{"type": "function", "function": _TOOL}],
)


class ToolParser:
    def __init__(
        self, renderer: Renderer, end_ids: Collection[int], processor: "Processor | None" = None
    ) -> None:
        """With a processor, messages may have image parts, each with its `ImageRef`."""
        self._renderer, self._tokenizer, self.processor = renderer, renderer.tokenizer, processor
        self.template, self.reasoning = renderer.template, renderer.reasoning
        self._end_ids = end_ids
        added = self._tokenizer.added_tokens_decoder
        self._ends = [added[id_].content for id_ in end_ids if id_ in added]
        self.turn_end = any_of(self._ends)
        # Text can be encoded in pieces that start at these, since no neighbour affects them.
        fixed = [t for t in added.values() if not (t.lstrip or t.single_word or t.normalized)]
        cuts = {t.content for t in fixed if not self._tokenizer.split_special_tokens}
        self.piece_start = re.compile(f"(?={any_of(cuts & set(self._ends)).pattern})")
        marks = self.reasoning.opening, self.reasoning.closing
        special = [token for token in special_tokens(self._tokenizer) if token not in marks]
        special += [processor.mark] if processor else []
        self._special = any_of([*special, *self._ends])
        source = self.template.source
        written = [t.content for t in added.values() if t.special or t.content in source]
        written += [processor.mark] if processor else []
        self._control = any_of([text for text in written + self._ends if len(text.strip()) > 1])
        self.encode = lru_cache(256)(self._encode)  # every episode repeats the long opening

    def render(self, chat: Chat, count: int | None = None, closed: bool = False) -> str:
        """The prompt after the first `count` messages. Nothing in them can end or forge a turn.

        If `closed`, a last message from the assistant is finished, and not left to be continued.
        """
        escaped, next_ids = [], (0, 0)
        for message in chat.messages[:count]:
            message, next_ids = with_call_ids(message, next_ids)
            escaped.append(self.escaped(message))
        messages, options = self.template_input(chat, escaped)
        if closed:
            return self.template.whole(messages, options)
        return self.template.render([messages], options)[0]

    def escaped(self, message: dict[str, Any]) -> dict[str, Any]:
        """With BREAK in each control token that it spells."""
        if images_of([message]):
            parts = []
            for is_text, run in groupby(message["content"], lambda part: part["type"] == "text"):
                if is_text:  # joined, since a control token may span two
                    parts.append({"type": "text", "text": as_text(list(run))})
                else:
                    parts += [{"type": "image"} for _ in run]
            shown: dict[str, Any] = _broken(message | {"content": parts}, self._control)
            return shown
        # The model's own tags, such as </think>, are for the template to find.
        tokens = self._special if message["role"] == "assistant" else self._control
        reasoning, content = self.reasoning, as_text(message.get("content"))
        if thought := thought_of(message):  # where this template will find it
            if reasoning.field:
                message = message | {reasoning.field: thought}
            else:
                content = f"{reasoning.opening}{thought}{reasoning.closing}{content}"
        others: dict[str, Any] = _broken(message | {"content": ""}, self._control)
        return others | {"content": _broken(content, tokens)}

    def template_input(self, chat: Chat, escaped: Messages) -> tuple[Messages, Options]:
        """These messages with the system prompt, and the chat's options with its tools."""
        system = self._renderer.system_prompt
        tools = {"tools": _broken(chat.tools, self._control)} if chat.tools else {}
        return with_system(system, escaped) if system else escaped, chat.options | tools

    def decode(self, ids: Sequence[int]) -> str:
        text = [token for token in ids if token >= 0]  # without images
        return str(self._tokenizer.decode(text, clean_up_tokenization_spaces=False))

    def marks_in(self, text: str) -> int:
        """How many images a rendered text shows."""
        return text.count(self.processor.mark) if self.processor else 0

    def _encode(self, text: str, opens: bool, images: tuple[ImageRef, ...] = ()) -> TokenIds:
        """Some tokenizers put a space before a text, so a later piece follows an end token."""
        ids, rest = list[int](), iter(images)
        for index, piece in enumerate(text.split(BREAK)):
            anchor = "".join(self._ends[:1]) if index or not opens else ""
            if self.processor and (own := list(islice(rest, self.marks_in(piece)))):
                try:
                    found = self.processor.encode(anchor + piece, False, own, "A message")
                except UserError as error:
                    raise ImageError(str(error)) from None
            else:
                found = tuple(self._tokenizer.encode(anchor + piece, add_special_tokens=False))
            ids += found[bool(anchor) :]
        return tuple(ids)

    def read(self, chat: Chat, turn: Turn) -> Reply:
        """The message that a turn spells. If a call in it is malformed, all of it is content."""
        reasoning, sampled = self.reasoning, self.decode(turn.text_ids)
        tail = self._tail(turn.context_ids)
        text = _before(chat.stop, sampled)  # as in OpenAI's API
        begun = reasoning.begun_in(tail, chat.options)
        said = _before(chat.stop, self._renderer.decode(turn))
        whole = begun.rpartition(reasoning.closing)[2].lstrip() + said
        message, problem = {"content": whole}, ""
        try:
            if self._renderer.response_template is None:
                message = self._by_format(whole, chat)
            else:
                # transformers decodes all that it is given, and reads from the last anchor on.
                context = turn.context_ids[-_START_TOKENS if self._has_anchor(tail) else 0 :]
                context = tuple(token for token in context if token >= 0)
                if text == sampled:
                    message = self._by_template(list(turn.sampled_ids), list(context), chat, said)
                else:
                    message = self._by_template(text, self.decode(context), chat, said)
        except Exception as error:  # a model can write anything
            problem = "" if turn.truncated or not chat.tools else f"{error}" or describe(error)
        if turn.masks and _is_json_answer(whole, message, chat):
            message, problem = {"content": whole}, ""
        if reasoning.is_thinking(said, begun):  # so it has neither answered nor called a tool
            thought = whole.replace(reasoning.opening, "", 1).strip()
            message, problem = {reasoning.field or USUAL_FIELD: thought, "content": ""}, ""
        elif turn.masks and message["content"].startswith(reasoning.opening):
            thought, _, rest = message["content"].partition(reasoning.closing)  # which is no JSON
            thought = thought.removeprefix(reasoning.opening).strip()
            message |= {USUAL_FIELD: thought, "content": rest.lstrip()}
        return Reply({"role": "assistant"} | message, turn, text, problem, begun)

    def begun(self, chat: Chat, context_ids: TokenIds) -> str:
        """The start of the reply, which the template wrote."""
        return self.reasoning.begun_in(self._tail(context_ids), chat.options)

    def _tail(self, context_ids: TokenIds) -> str:
        return self.decode(context_ids[-_START_TOKENS:])

    def tagged(self, reply: Reply) -> tuple[str, str]:
        """`Episode.tagged`, for a reply that a stop string may have ended."""
        text = self._renderer.decode(reply.turn)
        was_cut = reply.text != self.decode(reply.turn.text_ids)
        return self._renderer.tagged(reply.begun, reply.text if was_cut else text, reply.message)

    def ids_between(self, first: Turn, second: Turn) -> TokenIds:
        """What the second's context has after the first's reply, which it may have rewritten."""
        context, earlier = second.context_ids, first.context_ids + first.sampled_ids
        if context[: len(earlier)] == earlier:
            return context[len(earlier) :]
        ends = [index for index, token in enumerate(context) if token in self._end_ids]
        later = ends[sum(token in self._end_ids for token in first.context_ids) :]
        return context[later[0] + 1 :] if later else ()

    def _has_anchor(self, text: str) -> bool:
        """Whether it has the text after which the `response_template` starts to parse."""
        spec = self._renderer.response_template
        anchor = spec.get("start_anchor_pattern") or re.escape(str(spec.get("start_anchor")))
        with suppress(re.error):  # transformers takes the wider syntax of the `regex` package
            return bool(re.search(anchor, text))
        return False

    def _by_template(
        self, reply: str | list[int], prompt: str | list[int], chat: Chat, text: str
    ) -> dict[str, Any]:
        """By the `response_template`. `text` replaces a content that is no string."""
        message = self._renderer.parse(reply, prompt, with_types(chat.tools))
        if not isinstance(message["content"], str):
            message["content"] = text
        if message.get("tool_calls") and not chat.tools:
            raise ValueError("there are no tools")
        calls = tool_calls_of(message)
        message.pop("tool_calls", None)
        return message | ({"tool_calls": calls} if calls else {})

    def _by_format(self, whole: str, chat: Chat) -> dict[str, Any]:
        """By a built-in format. A thought stays in the content, unless it has a field."""
        reasoning = self.reasoning
        thought, closed, text = reasoning.split(whole)
        text = text.removeprefix(reasoning.before.strip()).removesuffix(reasoning.after)
        text, calls = self._format.split(text, chat.tools) if chat.tools else (text, [])
        message: dict[str, Any] = {"content": thought + closed + text}
        if closed and reasoning.field:
            thought = thought.replace(reasoning.opening, "").strip()
            message = ({reasoning.field: thought} if thought else {}) | {"content": text.lstrip()}
        return message | ({"tool_calls": calls} if calls else {})

    def require_tools(self) -> None:
        """Refuse a model whose template does not show tools, or whose calls we cannot read."""
        if self._renderer.response_template is None:
            _ = self._format
        elif not self._template_reads_calls:
            raise UserError(
                "The tokenizer's response_template does not read the tool calls that its chat "
                "template writes. Mend it, or set it to None to use a built-in form."
            )

    @cached_property
    def _template_reads_calls(self) -> bool:
        prompt, written, end = self._probe
        with suppress(Exception):
            return self._by_template(written + end, prompt, _PROBE, "").get("tool_calls") == [_CALL]
        return False

    @cached_property
    def _format(self) -> CallFormat:
        """The one that reads back a call as the chat template writes it."""
        _, written, _ = self._probe
        for candidate in FORMATS:
            with suppress(ValueError, SyntaxError):
                if candidate.split(written, _PROBE.tools)[1] == [_CALL]:
                    return candidate
        raise UserError(
            f"This model writes a tool call in a form that grpo does not know: {written!r:.200}. "
            "Set its tokenizer's response_template, as TRL's add_response_schema does, or use "
            "another --model."
        )

    @cached_property
    def _probe(self) -> tuple[str, str, str]:
        return self.as_written(_CALL)

    def as_written(self, call: dict[str, Any]) -> tuple[str, str, str]:
        """(a prompt with a tool, this call after it as the template writes it, its end token)"""
        asked, called, result = _PROBE.messages
        probe = replace(_PROBE, messages=[asked, called | {"tool_calls": [call]}, result])
        cause = "it does not show them to the model"
        try:
            prompt, whole = self.render(probe, 1), self.render(probe)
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


def _is_json_answer(text: str, parsed: dict[str, Any], chat: Chat) -> bool:
    """One such as {"name": "Ann"} looks like a call of Llama 3's, but names no tool."""
    names = {tool.get("function", tool).get("name") for tool in chat.tools}
    is_call = any(call["function"]["name"] in names for call in parsed.get("tool_calls", ()))
    with suppress(ValueError, RecursionError):
        return not is_call and text.startswith("{") and isinstance(json.loads(text), dict)
    return False


def _before(stops: Sequence[str], text: str) -> str:
    for stop in stops:
        text = text.partition(stop)[0]
    return text


def with_call_ids(
    message: dict[str, Any], next_ids: tuple[int, int]
) -> tuple[dict[str, Any], tuple[int, int]]:
    """(it, the numbers of the next call and result). Mistral pairs them by ids of nine digits."""
    call, result = next_ids
    if listed := message.get("tool_calls"):
        numbered = [{"id": f"{call + n:09}"} | each for n, each in enumerate(listed)]
        return message | {"tool_calls": numbered}, (call + len(listed), call)
    if message["role"] == "tool":
        return {"tool_call_id": f"{result:09}"} | message, (call, result + 1)
    return message, next_ids


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    """It matches the longest of them."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _broken(value: Any, tokens: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        text = value.encode(errors="replace").decode()  # tokenizers crash on lone surrogates
        pieces, start = [], 0
        while found := tokens.search(text, start):  # unlike finditer, this finds overlapping ones
            pieces.append(text[start : found.start() + 1])
            start = found.start() + 1
        return BREAK.join([*pieces, text[start:]])
    if isinstance(value, dict):
        return {_broken(key, tokens): _broken(item, tokens) for key, item in value.items()}
    return [_broken(item, tokens) for item in value] if isinstance(value, list) else value
