"""Which tokens the model computes next, and where their keys and values go. It holds no tensors.

The KV cache is paged, with a slot for each token. Sequences share the slots of whatever prefix they
have in common: a template, a group's prompt, answers that are equal so far, or earlier turns.
"""

from array import array
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from grpo.inference.sampling import Generation
from grpo.models.memory import LEAST_GROWTH

PADDING = 0  # a slot that no token has
RESERVED_SHARE = 1 / 4  # of the tokens that a request may still sample, when others are admitted
REFILL_SHARE = 3 / 4  # of a full batch. Admitting at every free row would double the passes.


@dataclass(slots=True)
class _Slot:
    key: tuple[int, int]  # (the id of the prefix before its token, that token)
    id: int  # of the prefix that ends here. Unlike a slot, an id is never used again.
    users: int = 0
    computed: bool = False


class SlotPool:
    """Prefix caching: a slot that nobody uses can be found again, until its room is needed."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.slots = capacity, [_Slot((0, 0), 0)]
        self._by_key: dict[tuple[int, int], int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._free: list[int] = []
        self._ids = count(1)

    @property
    def available(self) -> int:
        return self.capacity + 1 - len(self.slots) + len(self._free) + len(self._cached)

    def needed_for(self, tokens: Sequence[int]) -> int:
        """How much `available` would fall for a new sequence."""
        before = self.slots[PADDING]
        for shared, token in enumerate(tokens):
            before = self.slots[self._by_key.get((before.id, token), PADDING)]
            if not before.users:
                return len(tokens) - shared
        return 0

    def extend(self, own: "array[int]", tokens: Sequence[int]) -> None:
        """Give a sequence, which has the slots `own`, those for the rest of its tokens."""
        before = self.slots[own[-1] if own else PADDING]
        for token in tokens[len(own) :]:
            key = before.id, token
            index = self._by_key.get(key) or self._allocate(key)
            self._cached.pop(index, None)
            before = self.slots[index]
            before.users += 1
            own.append(index)

    def release(self, own: Sequence[int], keep: int) -> None:
        """The first `keep` slots stay cached."""
        for position in reversed(range(len(own))):  # so that a prefix outlasts what follows it
            slot = self.slots[index := own[position]]
            slot.users -= 1
            if slot.users:
                continue
            if position < keep and slot.computed:
                self._cached[index] = None
            else:
                del self._by_key[slot.key]
                self._free.append(index)

    def _allocate(self, key: tuple[int, int]) -> int:
        slot = _Slot(key, next(self._ids))
        if self._free:
            index = self._free.pop()
        elif len(self.slots) <= self.capacity:
            index = len(self.slots)
            self.slots.append(slot)
        else:
            index, _ = self._cached.popitem(last=False)
            del self._by_key[self.slots[index].key]
        self.slots[index], self._by_key[key] = slot, index
        return index


class Chunk(NamedTuple):
    """The tokens of a sequence from `start` to `end`. After its last token, it samples one."""

    generation: Generation
    slots: "array[int]"  # of all its tokens
    start: int
    end: int


class Scheduler:
    """Continuous batching, with chunked prefill. Out of slots, it preempts the latest request."""

    def __init__(self, capacity: int, max_rows: int, token_budget: int) -> None:
        """`token_budget` is for one prefill."""
        self.pool, self._max_rows, self._token_budget = SlotPool(capacity), max_rows, token_budget
        self._waiting: deque[Generation] = deque()
        self._running: dict[Generation, array[int]] = {}  # with their slots, the oldest first
        self._prefilling: deque[Generation] = deque()  # some of those
        self._refill_at = max_rows

    def add(self, generation: Generation) -> None:
        longest = len(generation.tokens) + generation.tokens_left
        self.pool.capacity = max(self.pool.capacity, int(LEAST_GROWTH * longest))
        self._waiting.append(generation)
        self._refill_at = self._max_rows

    def schedule(self) -> tuple[list[Chunk], bool]:
        """(the next pass, whether it is a prefill). Otherwise each chunk is one token."""
        if self._waiting and len(self._running) <= self._refill_at and not self._prefilling:
            self._admit()
        return (self._prefill(), True) if self._prefilling else (self._decode(), False)

    def finish(self, generation: Generation) -> None:
        own, context = self._running.pop(generation), generation.request.context_ids
        keep = (
            len(context) if self._waiting and self._waiting[0].request.context_ids == context else 0
        )
        self.pool.release(own, keep if generation.request.session is None else len(own))

    def _admit(self) -> None:
        reserved = sum(RESERVED_SHARE * each.tokens_left for each in self._running)
        while self._waiting and len(self._running) < self._max_rows:
            generation = self._waiting[0]
            reserved += RESERVED_SHARE * generation.tokens_left
            needed = self.pool.needed_for(generation.tokens)
            if self._running and needed + reserved > self.pool.available:
                break
            self._running[self._waiting.popleft()] = own = array("q")
            self.pool.extend(own, generation.tokens)
            self._prefilling.append(generation)
        self._refill_at = int(REFILL_SHARE * len(self._running))

    def _prefill(self) -> list[Chunk]:
        chunks, budget, slots = list[Chunk](), self._token_budget, self.pool.slots
        while self._prefilling and budget:
            own = self._running[generation := self._prefilling[0]]
            start = len(own) - 1  # the last token gives the logits, so it is always computed
            while start and not slots[own[start - 1]].computed:
                start -= 1
            end = min(len(own), start + budget)
            for index in own[start:end]:
                slots[index].computed = True
            chunks.append(Chunk(generation, own, start, end))
            budget -= end - start
            if end == len(own):
                self._prefilling.popleft()
        return chunks

    def _decode(self) -> list[Chunk]:
        while self.pool.available < len(self._running):
            generation, own = self._running.popitem()
            self.pool.release(own, keep=len(own))
            self._waiting.appendleft(generation)
            self._refill_at = int(REFILL_SHARE * len(self._running))
        for generation, own in self._running.items():
            self.pool.extend(own, generation.tokens)
            self.pool.slots[own[-1]].computed = True
        return [Chunk(each, own, len(own) - 1, len(own)) for each, own in self._running.items()]
