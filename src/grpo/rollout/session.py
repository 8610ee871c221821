"""An episode of several turns while it is being played: its calls of the model, and how it ends."""

import zlib
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from grpo.chat.grammar import ReplyGrammars
from grpo.chat.history import History
from grpo.chat.images import EpisodeImages
from grpo.chat.tool_parser import ToolParser
from grpo.errors import NO_GRAMMAR, BadRequest, ImageError, UserError
from grpo.inference.engine import Engine
from grpo.inference.grammar import compiled
from grpo.models.stops import split_stops
from grpo.records import (
    Chat,
    Conversation,
    Ending,
    Episode,
    Messages,
    Prompt,
    Reply,
    Request,
    SamplingParams,
    TokenIds,
    Turn,
)


@dataclass(frozen=True)
class SessionSettings:
    """The same for all of a run's episodes."""

    parser: ToolParser
    tokenizer: Any
    max_turns: int
    context_limit: int | None
    no_images: str = ""  # if the parser has no processor: why, and the fix

    @cached_property
    def grammars(self) -> ReplyGrammars:
        return ReplyGrammars(self.parser, self.tokenizer)


class Session:
    def __init__(
        self,
        settings: SessionSettings,
        engine: Engine,
        prompt: Prompt,
        params: SamplingParams,
        index: int,
    ) -> None:
        """`index` tells it from the other episodes that are being played."""
        self._settings, self.engine, self._params = settings, engine, params
        self.prompt, self.index, self.max_turns = prompt, index, settings.max_turns
        seed: Any = params.seed
        self.group_seed: list[int] = list(seed.entropy)
        self.seed: list[int] = [*seed.entropy, 1 + seed.spawn_key[0]]
        self.decode, self.end_of_thought = settings.parser.decode, settings.parser.reasoning.closing
        self.turns: list[Turn] = []
        self.counts: Counter[str] = Counter()
        self.ending: Ending = "finished"
        self.failure, self._at_fault = "", False
        self.reward: float | None = None  # from the agent or the environment
        self.parts: dict[str, float | None] = {}  # of that, by name
        self.environment: Any = None
        self._history, self._joined = History(settings.parser), ExitStack()
        self.images = EpisodeImages(prompt.row, settings.parser.processor, settings.no_images)
        self._opening: Messages = []
        self._messages: Messages = []
        self._last: Reply | None = None
        self._has_tools = False
        self._ids: list[int] = []  # as in Conversation
        self._contexts: Counter[int] = Counter()  # of its requests, by checksum

    def join(self) -> None:
        """From now on, the engine may wait for its next request."""
        self._is_joined = True
        self._joined.enter_context(self.engine.session(self.index))

    def leave(self) -> None:
        self._is_joined = False
        self._joined.close()

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_joined = self._is_joined
        self.leave()
        yield
        if was_joined:
            self.join()

    async def chat(self, chat: Chat) -> Reply:
        """Call the model. It may raise BadRequest, or ImageError, which is no fault of its."""
        try:
            request = self.request(chat)
        except BadRequest as error:
            raise (error.__cause__ if isinstance(error.__cause__, ImageError) else error) from None
        return self.reply(chat, await self.engine.generate(request))

    def request(self, chat: Chat) -> Request:
        """Its seed comes from what it asks, so the order of parallel calls does not matter."""
        params, limit = self._params, self._settings.context_limit
        if self._contexts.total() >= self.max_turns:
            self.ending = "max_turns"
            raise BadRequest(f"The episode has had its {self.max_turns} turns.", "max_turns")
        if chat.tools:
            self._settings.parser.require_tools()
            self._has_tools = True
        try:
            ids = self._history.context_ids(self._with_images(chat))
            if chat.stop:
                end_ids, strings = split_stops(chat.stop, self._settings.tokenizer)
                end_ids.update(params.stop_token_ids)
                params = replace(params, stop_token_ids=(*end_ids,), stop=params.stop + strings)
        except UserError as error:
            raise BadRequest(str(error)) from error
        except Exception as error:  # a template is a program, and can raise anything
            raise BadRequest(
                f"The messages do not fit the model's chat template: {error}"
            ) from None
        room = limit - len(ids) if limit else params.max_tokens
        if room < 1:
            self.ending = "context"
            text = f"{len(ids)} tokens leave no room in the model's context of {limit}."
            raise BadRequest(text, "context_length_exceeded")
        if chat.is_constrained:
            params = replace(params, grammar=self._grammar(chat, ids))
        self._contexts[checksum := zlib.crc32(array("q", ids))] += 1
        seed = np.random.SeedSequence((*self.seed, checksum, self._contexts[checksum]))
        most = min(room, params.max_tokens, chat.max_tokens or room)
        params = replace(params, max_tokens=most, seed=seed, top_logprobs=chat.top_logprobs)
        return Request(ids, params, self.index, tuple(self.group_seed))

    def _with_images(self, chat: Chat) -> Chat:
        return replace(chat, messages=self.images.checked(chat.messages))

    def _grammar(self, chat: Chat, ids: TokenIds) -> str:
        settings = self._settings
        begun = settings.parser.begun(chat, ids)
        try:
            grammar = settings.grammars.of(chat, begun, self._params.stop_token_ids)
            compiled(grammar, settings.tokenizer)  # so that the agent is told, and not the engine
        except (AttributeError, LookupError, TypeError, RecursionError) as error:
            text = f"A tool's parameters are no JSON schema ({error})."
            raise BadRequest(text, NO_GRAMMAR) from None
        except BadRequest as error:
            raise BadRequest(str(error), NO_GRAMMAR) from None
        return grammar

    def withdraw(self, request: Request) -> None:
        """It does not count as a turn, and gets the same seed if it is asked again."""
        self._contexts[zlib.crc32(array("q", request.context_ids))] -= 1

    def reply(self, chat: Chat, turn: Turn) -> Reply:
        reply = self._settings.parser.read(chat, turn)
        calls = reply.message.get("tool_calls", ())
        if is_cut := len(calls) > 1 and not chat.parallel_tool_calls:
            reply = replace(reply, message=reply.message | {"tool_calls": calls[:1]})
        *new, message = self._history.add(self._with_images(chat), reply, keeps_ids=not is_cut)
        (self._messages if self.turns else self._opening).extend(new)
        self._messages.append(message)
        if self.turns and new and all(each["role"] == "tool" for each in new):
            processor = (parser := self._settings.parser).processor
            between = parser.ids_between(self.turns[-1], turn)
            self._ids += [processor.placeholder if processor and t < 0 else t for t in between]
        self._ids += turn.sampled_ids
        self._last = reply
        self.turns.append(turn)
        self.counts["calls"] += len(message.get("tool_calls", ())) + bool(reply.parse_error)
        self.counts.update(errors=bool(reply.parse_error), malformed=bool(reply.parse_error))
        if self.ending != "max_turns":
            self.ending, length = "finished", len(turn.sampled_ids)
            # Below our own limit, an agent that stops a reply has all that it wanted.
            asked_for = length == chat.max_tokens and length < self._params.max_tokens
            if turn.truncated and not asked_for:
                self.ending = "length" if length == self._params.max_tokens else "context"
        return reply

    def fail(self, cause: str, at_fault: bool = False) -> None:
        """`at_fault`: a reply of the model could cause this. Before the first, none has."""
        if not self.failure:
            self.failure, self._at_fault = cause, at_fault and bool(self.turns)

    def episode(self, reward_name: str | None) -> Episode:
        truncated = self.turns and self.ending != "finished"
        ending: Ending = "failed" if self.failure and not truncated else self.ending
        calls = self.counts["calls"], self.counts["errors"], self.counts["malformed"]
        opening = self.images.as_in_the_row(self._opening)
        return Episode(
            tuple(self.turns),
            self._messages[-1]["content"] if self._messages else "",
            rewards={reward_name: self.reward} if reward_name else {},
            parts=self.parts,
            messages=self._messages,
            conversation=Conversation(opening, ending, *calls, tuple(self._ids), self._has_tools),
            begun=self._last.begun if self._last else "",
            tagged=self._settings.parser.tagged(self._last) if self._last else None,
            environment=self.environment,
            images=self.images.added,
            failure=self.failure,
            at_fault=self._at_fault,
        )
