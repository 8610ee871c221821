"""The Engine protocol, through which all sampling goes, and the engine in this process."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from grpo.inference.sampling import Generation
from grpo.models.memory import BatchSize
from grpo.models.policy import PolicyModel
from grpo.records import Request, Turn
from grpo.utils import aio

JOIN_RATIO = 3  # new requests join once this many turns have ended for each that is still running


class Engine(Protocol):
    async def generate(self, request: Request) -> Turn:
        """Any number of calls may be in flight."""

    async def update_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """Later turns come from these trained weights, by name, and carry `version`."""

    def session(self, key: int) -> AbstractContextManager[None]:
        """Within this, an episode of several turns makes requests that have this `session`."""


class Runner(Protocol):
    """Runs the model for `LocalEngine`: runner.py on the fast path, and padded.py on the plain."""

    def begin(self) -> "Decoding":
        """It holds the KV cache and any copy of the weights, which go when it is dropped."""

    def peak_bytes(self, size: BatchSize) -> int:
        """About the most that it holds for such requests, beside the weights."""


class Decoding(Protocol):
    def add(self, generation: Generation) -> None: ...

    def step(self) -> list[Generation]:
        """Do some of the work. The result is the generations that have finished."""


class LocalEngine:
    """It samples with the policy's own model, and repeats exactly.

    Rounding depends on which requests are computed together, so that must not depend on timing.
    New requests join the batch at points that only the tokens decide. There the engine first waits
    for the next request of every open session. In between, tools run while it decodes.
    """

    def __init__(self, policy: PolicyModel, runner: Runner, tokenizer: Any = None) -> None:
        """The tokenizer is for stop strings and grammars."""
        self.policy, self.runner, self._tokenizer, self._version = policy, runner, tokenizer, 0
        self._arrived: list[Generation] = []  # and not yet in the batch
        self._turns: dict[Generation, asyncio.Future[Turn]] = {}  # those, and the running ones
        self._sessions: set[int] = set()
        self._in_flight: Counter[int | None] = Counter()  # requests, by session
        self._decoding: Decoding | None = None
        self._task: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()

    async def generate(self, request: Request) -> Turn:
        generation = Generation(request, self._tokenizer)
        turn = self._turns[generation] = asyncio.Future[Turn]()
        self._arrived.append(generation)
        self._in_flight[request.session] += 1
        self._changed.set()
        self._task = self._task or asyncio.create_task(self._serve())
        try:
            return await turn
        finally:
            if turn.cancelled() and all(each.done() for each in self._turns.values()):
                self._reset()

    async def update_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """The learner trains the model's own weights, so those need no copy."""
        while self._task:  # a turn comes from one version
            await asyncio.wait([self._task])
        own = dict(self.policy.model.named_parameters())
        for name, weight in weights:
            if weight is not own[name]:
                with torch.no_grad():
                    own[name].copy_(weight)
                self.policy.weight_cache.clear()
        self._decoding, self._version = None, version

    @contextmanager
    def session(self, key: int) -> Iterator[None]:
        self._sessions.add(key)
        try:
            yield
        finally:
            self._sessions.remove(key)
            self._changed.set()
            if not (self._sessions or self._task):
                self._decoding = None

    def free(self) -> None:
        """Let go of all tensors. Cancelled episodes can still leave their sessions."""
        del self.policy, self.runner
        self._decoding = None

    async def _serve(self) -> None:
        ended = 0  # since requests last joined
        try:
            decoding = self._decoding = self._decoding or await aio.on_calling_thread(
                self.runner.begin
            )
            while self._turns:
                if JOIN_RATIO * (len(self._turns) - len(self._arrived)) <= ended:
                    await self._join(decoding)
                    ended = 0
                for generation in await aio.on_calling_thread(decoding.step):
                    self._in_flight[generation.request.session] -= 1
                    if not (turn := self._turns.pop(generation)).done():
                        turn.set_result(generation.turn(self._version))
                    ended += 1
        except Exception as error:
            for turn in self._turns.values():
                if not turn.done():
                    turn.set_exception(error)
            self._task = None
            self._reset()
        else:
            self._task, self._decoding = None, decoding if self._sessions else None

    async def _join(self, decoding: Decoding) -> None:
        while not all(self._in_flight[session] for session in self._sessions):
            self._changed = asyncio.Event()
            await self._changed.wait()
        for generation in sorted(self._arrived, key=lambda each: each.request.session or 0):
            decoding.add(generation)
        self._arrived.clear()

    def _reset(self) -> None:
        """Nobody waits for a turn any more."""
        if self._task:
            self._task.cancel()
        self._task, self._decoding, self._arrived, self._turns = None, None, [], {}
        self._in_flight.clear()
