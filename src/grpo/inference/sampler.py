"""The Sampler protocol, and the queue that the fast and the plain sampler share."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from itertools import count, islice
from math import ceil
from typing import Any, NamedTuple, Protocol

from grpo.models.memory import LEAST_GROWTH, BatchSize
from grpo.models.policy import Policy
from grpo.records import Request, TokenIds, Turn

MAX_WAVE_ROWS = 256
TOKEN_BYTES = 128  # a sampled token's random numbers, id and log-probability, also in Python lists


class Sampler(Protocol):
    """Takes requests at any time, and gives back turns as they end, in any order.

    It draws at the policy's temperature, and ends a turn at its end tokens and stop strings.
    """

    def submit(self, request: Request) -> int:
        """Queue a request. The result is the id under which its turn will come back."""

    def advance(self) -> dict[int, Turn]:
        """Do some of the queued work, and give the turns that ended, by id."""

    def keeping(self) -> AbstractContextManager[None]:
        """Within this, more turns will follow, so it keeps what it has computed if it can."""

    def sync(self, version: int) -> None:
        """The policy's weights have changed. Later turns come from them, and carry `version`.

        Read them in `advance` and not here: between steps, a sharded model is empty.
        """


def sample_all(sampler: Sampler, requests: Sequence[Request]) -> list[Turn]:
    """A turn for each request, in order. The sampler must have no other requests."""
    ids = [sampler.submit(request) for request in requests]
    turns: dict[int, Turn] = {}
    while len(turns) < len(ids):
        turns |= sampler.advance()
    return [turns[id_] for id_ in ids]


@dataclass(frozen=True)
class Wave:
    """Requests that are decoded together, one in each row. They differ in context and seed."""

    requests: list[Request]
    policy_version: int

    @property
    def max_new_tokens(self) -> int:
        return self.requests[0].max_new_tokens

    @property
    def greedy(self) -> bool:
        return self.requests[0].greedy


class Room(NamedTuple):
    """The most that a wave may have."""

    groups: int
    rows: int
    size: int  # in bytes


class WaveSampler(ABC):
    """A Sampler whose `advance` decodes until one wave has ended.

    A wave holds whole groups, which here are the requests with equal contexts, as far as they fit
    in the policy's memory budget.
    """

    def __init__(self, policy: Policy, max_groups: int = MAX_WAVE_ROWS) -> None:
        self.policy, self.max_groups = policy, max_groups
        # By (max_new_tokens, greedy), then by context, then by id.
        self._queue: dict[tuple[int, bool], dict[TokenIds, dict[int, Request]]] = {}
        self._ids, self.version = count(), 0
        self.running: list[Any] = []  # waves that `advance` has begun, each with its `requests`
        self.is_keeping = False

    def submit(self, request: Request) -> int:
        self._enqueue(id_ := next(self._ids), request)
        return id_

    def _enqueue(self, id_: int, request: Request) -> None:
        groups = self._queue.setdefault((request.max_new_tokens, request.greedy), {})
        groups.setdefault(request.context_ids, {})[id_] = request

    @property
    def is_waiting(self) -> bool:
        """Whether some request has not begun."""
        return bool(self._queue)

    def advance(self) -> dict[int, Turn]:
        if not self._queue:
            return {}
        with self.advancing():
            requests = self.take_wave()
            turns = self.decode(Wave(list(requests.values()), self.version))
        return dict(zip(requests, turns, strict=True))

    @contextmanager
    def advancing(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._queue.clear()  # the caller has given up on them too
            self.running.clear()
            raise
        finally:
            if not (self._queue or self.running or self.is_keeping):
                self.release_weights()

    @contextmanager
    def keeping(self) -> Iterator[None]:
        self.is_keeping = True
        try:
            yield
        finally:
            self.is_keeping = False
            self.release_weights()

    def sync(self, version: int) -> None:
        self.version = version
        while self.running:  # they begin again: a turn comes from one version of the weights
            for id_, request in self.running.pop(0).requests.items():
                self._enqueue(id_, request)
        self.release_weights()

    @abstractmethod
    def decode(self, wave: Wave) -> list[Turn]:
        """A turn for each of the wave's requests."""

    @abstractmethod
    def wave_bytes(self, size: BatchSize) -> int:
        """About the most that `decode` holds for a wave of this size, beside the weights."""

    def peak_bytes(self, size: BatchSize) -> int:
        """The same for all the waves into which a batch of this size is cut."""
        rows = min(size.group_size, MAX_WAVE_ROWS)
        prompts = min(size.prompts, self.max_groups, MAX_WAVE_ROWS // rows)
        uncut = replace(size, prompts=prompts, group_size=rows)
        return min(self.wave_bytes(uncut), self._limit(size))

    def release_weights(self) -> None:  # noqa: B027
        """Drop any copy of the weights, and any cache: it is out of date, or in the way."""

    def take_wave(self, room: Room | None = None) -> dict[int, Request]:
        """Remove the next wave's requests from the queue, and give them by id.

        With `room`, which other waves have left, it is whole groups or nothing.
        """
        kind, groups = next(iter(self._queue.items()))
        wave: dict[int, Request] = {}
        rows = self._rows_of_next_wave(groups, kind[0], room)
        for context, group in list(groups.items()):
            wave |= {id_: group.pop(id_) for id_ in list(islice(group, rows - len(wave)))}
            if group:
                break
            del groups[context]
        if not groups:
            del self._queue[kind]
        return wave

    def _rows_of_next_wave(
        self, groups: dict[TokenIds, dict[int, Request]], new_tokens: int, room: Room | None
    ) -> int:
        """The rows of as many whole groups as fit, or else of a part of the first."""
        sizes: list[int] = []
        longest, most = 0, room or Room(self.max_groups, MAX_WAVE_ROWS, self.policy.budget_bytes)
        for context, group in islice(groups.items(), most.groups):
            sizes.append(len(group))
            longest = max(longest, len(context))
            padded = BatchSize(len(sizes), max(sizes), longest, new_tokens)
            if sum(sizes) > most.rows or self.wave_bytes(padded) > most.size:
                sizes.pop()
                if sizes and len(context) > 2 * max(map(len, islice(groups, len(sizes)))):
                    return sum(sizes)  # it says nothing of how many fit in the later waves
                break
        if room:
            return sum(sizes)
        if sizes:
            return sum(sizes[: _even_share(len(groups), len(sizes))])
        parts = [replace(padded, group_size=rows) for rows in range(1, MAX_WAVE_ROWS + 1)]
        most_rows = bisect_right(parts, self._limit(padded), key=self.wave_bytes)
        return _even_share(padded.group_size, most_rows)

    def _limit(self, size: BatchSize) -> int:
        """The most bytes that a wave of such sequences may take."""
        alone = self.wave_bytes(replace(size, prompts=1, group_size=1))
        return max(self.policy.budget_bytes, int(LEAST_GROWTH * alone))


def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal parts of up to `most`. A last wave of a few rows runs slowly."""
    return ceil(total / ceil(total / most))
