"""One episode while it is being played: its calls of the model, and how it ended."""

import zlib
from array import array
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from grpo.errors import UserError
from grpo.records import Chat, Conversation, Ending, Episode, Messages, Prompt, Reply, Request, Turn

if TYPE_CHECKING:
    from grpo.chat.history import History
    from grpo.chat.tool_parser import ToolParser


class Refused(Exception):
    """A call of the model that cannot be answered. `code` is as in OpenAI's errors."""

    def __init__(self, message: str, code: str | None = None, of_messages: bool = False) -> None:
        """`of_messages`: it is about the conversation, which a reply of the model can spoil."""
        super().__init__(message)
        self.code, self.of_messages = code, of_messages


@dataclass(frozen=True)
class Limits:
    max_turns: int
    max_new_tokens: int  # of each turn
    context: int | None
    timeout: float  # seconds that users' code may take before it next calls the model


@dataclass(eq=False)
class Session:
    prompt: Prompt
    seed: tuple[int, ...]  # the last is its place in the group, which shares the others
    greedy: bool
    limits: Limits
    parser: "ToolParser"
    history: "History"
    environment: Any = None
    turns: list[Turn] = field(default_factory=list)
    opening: Messages = field(default_factory=list)
    messages: Messages = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    ending: Ending = "finished"
    failure: str = ""
    at_fault: bool = False
    reward: float | None = None  # from the agent or the environment
    over: bool = False
    _last: Reply | None = None
    _ids: list[int] = field(default_factory=list)  # as in Conversation
    _contexts: Counter[int] = field(default_factory=Counter)  # of its requests, by checksum

    def request(self, chat: Chat) -> Request:
        """Its seed comes from what it asks, so the order of parallel calls does not matter."""
        limits, parser = self.limits, self.parser
        if self._contexts.total() >= limits.max_turns:
            self.ending = "max_turns"
            raise Refused(f"The episode has had its {limits.max_turns} turns.", "max_turns")
        if chat.tools:
            parser.require_tools()
        try:
            ids = self.history.context_ids(chat)
            stops = parser.stop_strings(chat.stop) if chat.stop else None
        except UserError as error:
            raise Refused(str(error)) from None
        except Exception as error:  # a template is a program, and can raise anything
            raise Refused(f"The messages do not fit the model's chat template: {error}") from None
        room = limits.context - len(ids) if limits.context else limits.max_new_tokens
        if room < 1:
            self.ending = "context"
            text = f"{len(ids)} tokens leave no room in the model's context of {limits.context}."
            raise Refused(text, "context_length_exceeded")
        self._contexts[checksum := zlib.crc32(array("q", ids))] += 1
        seed = np.random.SeedSequence((*self.seed, checksum, self._contexts[checksum]))
        most = min(room, limits.max_new_tokens, chat.max_tokens or room)
        return Request(ids, most, seed, self.greedy, stops)

    def withdraw(self, request: Request) -> None:
        """It does not count as a turn, and gets the same seed if it is asked again."""
        self._contexts[zlib.crc32(array("q", request.context_ids))] -= 1

    def reply(self, chat: Chat, turn: Turn) -> Reply:
        reply = self.parser.read(chat, turn)
        *new, message = self.history.add(chat, reply)
        (self.messages if self.turns else self.opening).extend(new)
        self.messages.append(message)
        if self.turns and new and all(each["role"] == "tool" for each in new):
            self._ids += self.parser.ids_between(self.turns[-1], turn)
        self._ids += turn.sampled_ids
        self._last = reply
        self.turns.append(turn)
        self.counts["calls"] += len(message.get("tool_calls", ())) + bool(reply.fault)
        self.counts.update(errors=bool(reply.fault), malformed=bool(reply.fault))
        if self.ending != "max_turns":
            self.ending, length = "finished", len(turn.sampled_ids)
            # Below our own limit, an agent that stops a reply has all that it wanted.
            asked_for = length == chat.max_tokens and length < self.limits.max_new_tokens
            if turn.truncated and not asked_for:
                self.ending = "length" if length == self.limits.max_new_tokens else "context"
        return reply

    def fail(self, cause: str, at_fault: bool = False) -> None:
        """`at_fault`: a reply of the model could cause this. Before the first, none has."""
        if not self.failure:
            self.failure, self.at_fault = cause, at_fault and bool(self.turns)

    def episode(self) -> Episode:
        cut_off = self.turns and self.ending != "finished"
        ending: Ending = "failed" if self.failure and not cut_off else self.ending
        calls = self.counts["calls"], self.counts["errors"], self.counts["malformed"]
        return Episode(
            tuple(self.turns),
            self.messages[-1]["content"] if self.messages else "",
            messages=self.messages,
            conversation=Conversation(self.opening, ending, *calls, tuple(self._ids)),
            begun=self._last.begun if self._last else "",
            tagged=self.parser.tagged(self._last) if self._last else None,
            failure=self.failure,
            at_fault=self.at_fault,
        )
