"""One episode's chats as token ids, in which the model's earlier replies keep their sampled ids.

Encoding a reply's text again could give other ids, and a template may reformat its tool calls.
All the text between the replies is the template's own.
"""

import json
import re
from typing import Any, NamedTuple

from grpo.chat.reasoning_parser import thought_of
from grpo.chat.template import as_text
from grpo.chat.tool_parser import BREAK, ToolParser
from grpo.records import Chat, Messages, Reply, TokenIds


class _Prompt(NamedTuple):
    text: str
    turns: int  # the end tokens in it
    header: str  # what follows the last of them


class History:
    """It renders each prompt once, or the cost would grow with the cube of the turns."""

    def __init__(self, parser: ToolParser) -> None:
        self._parser = parser
        # By what a reply says, and then by the prompt that it answered: it, with its ids.
        self._replies: dict[str, dict[str, tuple[Reply, TokenIds]]] = {}
        self._seen: set[str] = set()
        self._numbers: dict[tuple[int, str], int] = {}  # by the messages before, and the last
        self._prompts: dict[int, _Prompt] = {}  # these two by that number
        self._keys: dict[int, str] = {}

    def add(self, chat: Chat, reply: Reply) -> Messages:
        """The result is what the episode's transcript gains: the new messages, and the reply."""
        numbers = self._numbered(chat)
        keys = [self._keys[number] for number in numbers]
        if replies := [place for place, key in enumerate(keys) if key in self._replies]:
            new = chat.messages[replies[-1] + 1 :]
        else:
            new = [m for m, key in zip(chat.messages, keys, strict=True) if key not in self._seen]
        self._seen.update(keys)
        alike = self._replies.setdefault(_key(reply.message), {})
        alike[self._prompt(chat, numbers, len(numbers)).text] = reply, self._ids_of(reply)
        return [*new, reply.message]

    def context_ids(self, chat: Chat) -> TokenIds:
        parser, numbers = self._parser, self._numbered(chat)
        text = self._prompt(chat, numbers, len(numbers)).text
        ends, ids = list(parser.turn_end.finditer(text)), list[int]()
        done = 0  # the characters of `text` that `ids` stands for
        for place, number in enumerate(numbers):
            if place and (alike := self._replies.get(self._keys[number])):
                prompt = self._prompt(chat, numbers, place)
                reply, own_ids = alike.get(prompt.text) or alike[min(alike)]
                start, stop = self._span(text, ends, prompt, reply)
                if done <= start < stop:
                    ids += parser.encode(text[done:start], not done) + own_ids
                    done = stop
        return (*ids, *parser.encode(text[done:], not done))

    def _numbered(self, chat: Chat) -> list[int]:
        """For each message, a number that is equal in all chats that are equal up to it."""
        known, numbers = self._numbers, []
        number = known.setdefault((-1, repr((chat.tools, chat.options))), len(known))
        for message in chat.messages:
            numbers.append(number := known.setdefault((number, repr(message)), len(known)))
            if number not in self._keys:
                self._keys[number] = _key(message)
        return numbers

    def _prompt(self, chat: Chat, numbers: list[int], count: int) -> _Prompt:
        """After the first `count` messages."""
        if (number := numbers[count - 1]) not in self._prompts:
            parts = self._parser.turn_end.split(text := self._parser.render(chat, count))
            self._prompts[number] = _Prompt(text, len(parts) - 1, parts[-1])
        return self._prompts[number]

    def _span(
        self, text: str, ends: list[re.Match[str]], prompt: _Prompt, reply: Reply
    ) -> tuple[int, int]:
        """Where in `text` the reply to `prompt` stands. It is empty if the template rewrote it."""
        if len(ends) < prompt.turns:
            return 0, 0
        # Between the same two end tokens as it was, even if the turns before have changed.
        start = ends[prompt.turns - 1].end() if prompt.turns else 0
        if len(ends) > prompt.turns and text.startswith(prompt.header, start):
            start, stop = start + len(prompt.header), ends[prompt.turns].start()
            if self._thought(reply) in text[start:stop].replace(BREAK, ""):  # many drop it
                return start, stop
        if text.startswith(whole := prompt.text + reply.text):  # no token stands between turns
            return len(prompt.text), len(whole)
        return 0, 0

    def _ids_of(self, reply: Reply) -> TokenIds:
        """Without the end token, which the template writes, or any stop string that was cut."""
        parser, ids = self._parser, reply.turn.text_ids
        while not reply.text.startswith(kept := parser.decode(ids)):
            ids = ids[:-1]
        return ids + parser.encode(reply.text[len(kept) :], False)

    def _thought(self, reply: Reply) -> str:
        form = self._parser.reasoning
        before, closed, _ = reply.text.partition(form.closing)
        unparsed = before.replace(form.opening, "") if closed else ""
        return (thought_of(reply.message) or unparsed).strip()


def _key(message: dict[str, Any]) -> str:
    """Equal for a message and the copy that a client sends back, which may lack some fields."""
    calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
    spelled = [[call.get("name"), call.get("arguments")] for call in calls]
    said = as_text(message.get("content")).strip()
    return json.dumps([message["role"], said, spelled], sort_keys=True, default=str)
