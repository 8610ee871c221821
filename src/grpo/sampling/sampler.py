"""The Sampler protocol, and the queue that the fast and the plain sampler share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, islice
from math import ceil
from typing import Protocol

from grpo.model.memory import cache_bytes, logit_bytes, working_bytes
from grpo.model.policy import Policy
from grpo.records import Request, TokenIds, Turn

MAX_WAVE_ROWS = 256


class Sampler(Protocol):
    """Takes requests at any time, and gives back turns as they end, in any order."""

    def submit(self, request: Request) -> int:
        """Queue a request. The result is the id under which its turn will come back."""

    def advance(self) -> dict[int, Turn]:
        """Do some of the queued work, and give the turns that ended, by id."""

    def sync(self, version: int) -> None:
        """The policy's weights have changed. Later turns come from them, and carry `version`."""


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


class WaveSampler(ABC):
    """A Sampler whose `advance` decodes one wave to its end.

    A wave holds whole groups, which here are the requests with equal contexts, as far as they fit
    in the policy's memory budget.
    """

    shares_contexts = False  # whether a group keeps one copy of its context's keys and values

    def __init__(self, policy: Policy, max_groups: int = MAX_WAVE_ROWS) -> None:
        self.policy, self.max_groups = policy, max_groups
        # By (max_new_tokens, greedy), then by context, then by id.
        self._queue: dict[tuple[int, bool], dict[TokenIds, dict[int, Request]]] = {}
        self._ids, self._version = count(), 0

    def submit(self, request: Request) -> int:
        groups = self._queue.setdefault((request.max_new_tokens, request.greedy), {})
        groups.setdefault(request.context_ids, {})[id_ := next(self._ids)] = request
        return id_

    def advance(self) -> dict[int, Turn]:
        if not self._queue:
            return {}
        requests = self._take_wave()
        try:
            turns = self.decode(Wave(list(requests.values()), self._version))
        except BaseException:
            self._queue.clear()  # the caller has given up on them too
            raise
        finally:
            if not self._queue:
                self.release_weights()
        return dict(zip(requests, turns, strict=True))

    def sync(self, version: int) -> None:
        self._version = version
        self.release_weights()

    @abstractmethod
    def decode(self, wave: Wave) -> list[Turn]:
        """A turn for each of the wave's requests."""

    def release_weights(self) -> None:  # noqa: B027
        """Drop any copy of the weights: it is out of date, or training needs the memory."""

    def _take_wave(self) -> dict[int, Request]:
        """Remove the next wave's requests from the queue, and give them by id."""
        kind, groups = next(iter(self._queue.items()))
        wave: dict[int, Request] = {}
        rows = self._rows_of_next_wave([*map(len, groups.values())], max(map(len, groups)), kind[0])
        for context, group in list(groups.items()):
            wave |= {id_: group.pop(id_) for id_ in list(islice(group, rows - len(wave)))}
            if group:
                break
            del groups[context]
        if not groups:
            del self._queue[kind]
        return wave

    def _rows_of_next_wave(self, group_sizes: list[int], longest: int, new_tokens: int) -> int:
        config, budget = self.policy.text_config, self.policy.budget_bytes
        context_bytes = longest * (cache_bytes(config) + working_bytes(config))
        row_bytes = new_tokens * cache_bytes(config) + logit_bytes(config)
        if not self.shares_contexts:
            context_bytes, row_bytes = 0, row_bytes + context_bytes
        # A group that does not fit is cut. Each part computes the context again, so a context
        # that fills the budget by itself still leaves its rows half as much again.
        room = max(budget - context_bytes, context_bytes // 2)
        if group_sizes[0] > (most_rows := max(1, min(room // row_bytes, MAX_WAVE_ROWS))):
            return _even_share(group_sizes[0], most_rows)
        fitting = rows = 0
        for size in group_sizes[: self.max_groups]:
            rows += size
            if rows > MAX_WAVE_ROWS or (fitting + 1) * context_bytes + rows * row_bytes > budget:
                break
            fitting += 1
        return sum(group_sizes[: _even_share(len(group_sizes), max(fitting, 1))])


def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal parts of up to `most`. A last wave of a few rows runs slowly."""
    return ceil(total / ceil(total / most))
