"""One episode's chats as token ids, in which the model's earlier replies keep their sampled ids.

Encoding a reply's text again could give other ids, and a template may reformat its tool calls.
All the text between the replies is the template's own.
"""

import json
import operator
import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

from grpo.chat.reasoning_parser import thought_of
from grpo.chat.tool_parser import BREAK, ToolParser, with_call_ids
from grpo.errors import ImageError
from grpo.records import Chat, ImageRef, Messages, Reply, TokenIds, as_parts, images_of


class _Prompt(NamedTuple):
    text: str
    turns: int  # the end tokens in it
    header: str  # what follows the last of them


class _Sampled(NamedTuple):
    text: str
    thought: str
    ids: TokenIds


@dataclass(eq=False)
class _MessageNode:
    """In a trie, which chats share as far as their messages are equal."""

    message: dict[str, Any]  # a copy, since its owner may change it
    escaped: dict[str, Any]
    key: str
    next_ids: tuple[int, int]  # as in with_call_ids
    prompt: _Prompt | None = None  # for a reply after this message
    children: dict[str, "_MessageNode"] = field(default_factory=dict)  # by the message's repr


@dataclass
class _Encoding:
    """A prompt's ids as far as its last reply. A prompt that extends it goes on from there."""

    text: str = ""
    nodes: list[_MessageNode] = field(default_factory=list)
    ends: list[re.Match[str]] = field(default_factory=list)  # the end tokens in `text`
    ids: list[int] = field(default_factory=list)
    done: int = 0  # the characters of `text` that `ids` stands for
    unmatched: set[str] = field(default_factory=set)  # keys that a new reply could match better


class History:
    """It escapes each message, renders each prompt and encodes each piece of text only once."""

    def __init__(self, parser: ToolParser) -> None:
        self._parser, self._encode_piece = parser, cache(parser.encode)
        self._replies: dict[str, dict[str, _Sampled]] = {}  # by key, and then by prompt
        self._seen: set[str] = set()  # the keys of the messages in the transcript
        self._roots: dict[str, dict[str, _MessageNode]] = {}  # by the tools and options
        self._last_walk: tuple[str, Messages, list[_MessageNode]] = "", [], []
        self._last_encoding = _Encoding()

    def add(self, chat: Chat, reply: Reply, keeps_ids: bool = True) -> Messages:
        """The result is what the episode's transcript gains: the new messages, and the reply.

        `keeps_ids` is false where the message says less than was sampled.
        """
        nodes = self._nodes(chat)
        keys = [node.key for node in nodes]
        if replies := [index for index, key in enumerate(keys) if key in self._replies]:
            new = chat.messages[replies[-1] + 1 :]
        else:
            new = [m for m, key in zip(chat.messages, keys, strict=True) if key not in self._seen]
        self._seen.update(keys)
        key, prompt = _key(reply.message), self._prompt(chat, nodes, len(nodes)).text
        alike = self._replies.setdefault(key, {})
        if prompt in alike or key in self._last_encoding.unmatched:
            self._last_encoding = _Encoding()
        processor = self._parser.processor  # the model would count a sampled placeholder
        if keeps_ids and not (processor and processor.placeholder in reply.turn.sampled_ids):
            alike[prompt] = self._sampled(reply)
        return [*new, reply.message]

    def context_ids(self, chat: Chat) -> TokenIds:
        nodes = self._nodes(chat)
        text = self._prompt(chat, nodes, len(nodes)).text
        images = images_of(chat.messages) if self._parser.processor else []
        if images and (marks := self._parser.marks_in(text)) != len(images):
            raise ImageError(
                f"The messages have {len(images)} images, and the chat template shows {marks}. It "
                "may show them only in some roles. Give a --chat-template that shows them all."
            )
        state, self._last_encoding = self._last_encoding, _Encoding()  # in case this raises
        if not (text.startswith(state.text) and nodes[: len(state.nodes)] == state.nodes):
            state = _Encoding()
        rest = iter(images[self._parser.marks_in(text[: state.done]) :] if images else ())
        state.ends += self._parser.turn_end.finditer(
            text, state.ends[-1].end() if state.ends else 0
        )
        for index in range(max(1, len(state.nodes)), len(nodes)):
            key = nodes[index].key
            if not (alike := self._replies.get(key)):
                state.unmatched.add(key)
                continue
            prompt = self._prompt(chat, nodes, index)
            if not (reply := alike.get(prompt.text)):
                state.unmatched.add(key)
                reply = alike[min(alike)]
            # gpt-oss closes a past answer with no end token, so the next one is a later turn's.
            is_closed = self._prompt(chat, nodes, _next_reply(nodes, index)).turns > prompt.turns
            start, stop = _span(text, state.ends if is_closed else [], prompt, reply)
            if state.done <= start < stop:
                state.ids += self._encode(text[state.done : start], not state.done, rest)
                state.ids += reply.ids
                state.done = stop
        state.text, state.nodes, self._last_encoding = text, nodes, state
        return tuple(state.ids + self._encode(text[state.done :], not state.done, rest))

    def _nodes(self, chat: Chat) -> list[_MessageNode]:
        """One for each message. The walk goes on from the last, if those messages are unchanged."""
        root, messages = repr((chat.tools, chat.options)), chat.messages
        last_root, last_messages, nodes = self._last_walk
        # Equality alone would not do: it ignores the order of keys, and takes 1 for True.
        is_same = root == last_root and all(map(operator.is_, messages, last_messages))
        is_same = is_same and messages[: len(nodes)] == [node.message for node in nodes]
        nodes = list(nodes) if is_same else []
        for message in messages[len(nodes) :]:
            children = nodes[-1].children if nodes else self._roots.setdefault(root, {})
            if (spelled := repr(message)) not in children:
                numbered, next_ids = with_call_ids(message, nodes[-1].next_ids if nodes else (0, 0))
                escaped = self._parser.escaped(numbered)
                children[spelled] = _MessageNode(
                    deepcopy(message), escaped, _key(message), next_ids
                )
            nodes.append(children[spelled])
        self._last_walk = root, list(messages), nodes
        return nodes

    def _prompt(self, chat: Chat, nodes: list[_MessageNode], count: int) -> _Prompt:
        """After the first `count` messages. It is built on the last prompt before it."""
        if known := nodes[count - 1].prompt:
            return known
        parser = self._parser
        messages, options = parser.template_input(chat, [node.escaped for node in nodes[:count]])
        for added in range(1, count):
            if earlier := nodes[count - 1 - added].prompt:
                text = parser.template.render_next(messages, options, added, earlier.text)
                break
        else:
            (text,) = parser.template.render([messages], options)
        parts = parser.turn_end.split(text)
        nodes[count - 1].prompt = prompt = _Prompt(text, len(parts) - 1, parts[-1])
        return prompt

    def _encode(self, text: str, opens: bool, images: Iterator[ImageRef]) -> list[int]:
        """Turn by turn, since the text spans many turns where the template rewrote the replies."""
        parser, ids = self._parser, list[int]()
        for index, piece in enumerate(parser.piece_start.split(text)):
            own = tuple(islice(images, parser.marks_in(piece)))
            ids += self._encode_piece(piece, opens or bool(index), own)
        return ids

    def _sampled(self, reply: Reply) -> _Sampled:
        """Its ids lack the end token, which the template writes, and any stop string."""
        parser, ids = self._parser, reply.turn.text_ids
        while not reply.text.startswith(kept := parser.decode(ids)):
            ids = ids[:-1]
        ids += parser.encode(reply.text[len(kept) :], False)
        before, closed, _ = reply.text.partition(parser.reasoning.closing)
        unparsed = before.replace(parser.reasoning.opening, "") if closed else ""
        return _Sampled(reply.text, (thought_of(reply.message) or unparsed).strip(), ids)


def _next_reply(nodes: list[_MessageNode], index: int) -> int:
    """The index at which the assistant next answers another role, or the number of messages."""
    for later in range(index + 2, len(nodes)):
        role, before = nodes[later].message["role"], nodes[later - 1].message["role"]
        if role == "assistant" and before != "assistant":
            return later
    return len(nodes)


def _span(
    text: str, ends: list[re.Match[str]], prompt: _Prompt, reply: _Sampled
) -> tuple[int, int]:
    """Where in `text` the reply to `prompt` stands. It is empty if the template rewrote it."""
    # Between the same two end tokens as it was, even if the turns before have changed.
    if len(ends) > prompt.turns:
        turn = ends[prompt.turns - 1].end() if prompt.turns else 0
        start, stop = turn + len(prompt.header), ends[prompt.turns].start()
        has_thought = reply.thought in text[start:stop].replace(BREAK, "")  # many drop it
        if has_thought and text.startswith(prompt.header, turn):
            return start, stop
    start = len(prompt.text)  # for a template that puts no token between turns
    if text.startswith(reply.text, start) and text.startswith(prompt.text):
        return start, start + len(reply.text)
    return 0, 0


def _key(message: dict[str, Any]) -> str:
    """Equal for a message and the copy that a client sends back, which may lack some fields."""
    calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
    spelled = [[call.get("name"), call.get("arguments")] for call in calls]
    parts = as_parts(message.get("content"))
    said = "".join(p["text"] if p["type"] == "text" else repr(p) for p in parts).strip()
    return json.dumps([message["role"], said, spelled], sort_keys=True, default=str)
