"""Which tokens the model computes next, and where their keys and values go. It holds no tensors.

The KV cache is paged, with a slot for each token. Sequences share the slots of whatever prefix they
have in common: a template, a group's prompt, answers that are equal so far, or earlier turns.
"""

from array import array
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from grpo.inference.limits import EngineLimits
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

    def find(self, key: tuple[int, int]) -> _Slot:
        """The padding's, if there is none."""
        return self.slots[self._by_key.get(key, PADDING)]

    def acquire(self, key: tuple[int, int]) -> int:
        index = self._by_key.get(key) or self._allocate(key)
        self._cached.pop(index, None)
        self.slots[index].users += 1
        return index

    def release(self, index: int, keep: bool) -> None:
        slot = self.slots[index]
        slot.users -= 1
        if not slot.users and keep and slot.computed:
            self._cached[index] = None
        elif not slot.users:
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


@dataclass(eq=False)
class Slots:
    """A sequence's, by position."""

    full: "array[int]" = field(default_factory=lambda: array("q"))
    # For layers with a sliding window or a recurrent state. Before `oldest`, they are freed.
    recent: "array[int]" = field(default_factory=lambda: array("q"))
    oldest: int = 0


class Chunk(NamedTuple):
    """The tokens of a sequence from `start` to `end`. After its last token, it samples one."""

    generation: Generation
    slots: Slots
    start: int
    end: int


class Scheduler:
    """Continuous batching, with chunked prefill. Out of slots, it preempts the latest request."""

    def __init__(self, limits: EngineLimits) -> None:
        self._limits, self._held = limits, limits.held
        # A prefill holds a whole chunk of recent slots for a while.
        self._spare = limits.token_budget if limits.window else 0
        self.pool = SlotPool(limits.capacity)
        self.recent = SlotPool(max(limits.recent_capacity, self._held + self._spare + 1))
        self._waiting: deque[Generation] = deque()
        self._running: dict[Generation, Slots] = {}  # the oldest first
        self._prefilling: deque[Generation] = deque()  # some of those
        self._latest: list[Chunk] = []
        self._refill_at = limits.max_rows

    def add(self, generation: Generation) -> None:
        longest = len(generation.tokens) + generation.tokens_left
        self.pool.capacity = max(self.pool.capacity, int(LEAST_GROWTH * longest))
        self._waiting.append(generation)
        self._refill_at = self._limits.max_rows

    def schedule(self) -> tuple[list[Chunk], bool]:
        """(the next pass, whether it is a prefill). Otherwise each chunk is one token."""
        for generation, own, _, end in self._latest if self._held else ():
            self._free_recent(generation, own, end - self._held)
        if self._waiting and len(self._running) <= self._refill_at and not self._prefilling:
            self._admit()
        prefill = self._prefill()
        self._latest = prefill or self._decode()
        return self._latest, bool(prefill)

    def finish(self, generation: Generation) -> None:
        """Its slots stay cached if a later turn, or the next request, may read them."""
        context, keep = generation.request.context_ids, len(generation.tokens)
        if generation.request.session is None:
            is_next = self._waiting and self._waiting[0].request.context_ids == context
            keep = len(context) if is_next else 0
        self._release(generation, keep)

    def _admit(self) -> None:
        """It leaves room for a share of what the running requests may still sample."""
        reserved = sum(RESERVED_SHARE * each.tokens_left for each in self._running)
        recent, last = self._spare + sum(map(self._recent_growth, self._running)), None
        while self._waiting and len(self._running) < self._limits.max_rows:
            generation = self._waiting[0]
            reserved += RESERVED_SHARE * generation.tokens_left
            recent += self._recent_growth(generation)
            recent += 0 if generation.tokens == last else min(self._held, len(generation.tokens))
            fits = self._new_slots(generation.tokens) + reserved <= self.pool.available
            if self._running and not (fits and recent <= self.recent.available):
                break
            self._running[self._waiting.popleft()] = own = Slots()
            self._extend(own, last := generation.tokens)
            self._prefilling.append(generation)
        self._refill_at = int(REFILL_SHARE * len(self._running))

    def _prefill(self) -> list[Chunk]:
        chunks, budget, slots = list[Chunk](), self._limits.token_budget, self.pool.slots
        while self._prefilling and budget:
            own = self._running[generation := self._prefilling[0]]
            start = len(own.full) - 1  # the last token gives the logits, so it is always computed
            # A state is kept only where a chunk ends, and a group needs the one before that token.
            target = start if self._limits.is_recurrent else len(own.full)
            while start and not slots[own.full[start - 1]].computed:
                start -= 1
            start = self._resumable(own, start)
            chunk = self._chunk(generation, own, start, min(target, start + budget))
            chunks += [chunk] if start < chunk.end else []
            budget -= chunk.end - start
            if chunk.end == target:
                self._prefilling.popleft()
        return chunks

    def _decode(self) -> list[Chunk]:
        pools = [self.pool, self.recent] if self._held else [self.pool]
        while any(pool.available < len(self._running) for pool in pools):
            latest = next(reversed(self._running))
            self._release(latest, keep=len(latest.tokens))
            self._waiting.appendleft(latest)
            self._refill_at = int(REFILL_SHARE * len(self._running))
        chunks = []
        for generation, own in self._running.items():
            self._extend(own, generation.tokens)
            chunks.append(self._chunk(generation, own, len(own.full) - 1, len(own.full)))
        return chunks

    def _chunk(self, generation: Generation, own: Slots, start: int, end: int) -> Chunk:
        """It takes the recent slots that the chunk reads and writes, and counts all as computed."""
        slots = self.pool.slots
        for index in own.full[start:end]:
            slots[index].computed = True
        if self._held:
            first = max(0, start - (1 if self._limits.is_recurrent else self._held - 1))
            self._free_recent(generation, own, first)
            wanted = range(max(first, len(own.recent)), end)
            own.recent.extend([PADDING] * (end - len(own.recent)))
            for position in wanted:
                if self._limits.window or position in (start - 1, end - 1):
                    index = self.recent.acquire((slots[own.full[position]].id, 0))
                    own.recent[position], self.recent.slots[index].computed = index, True
        return Chunk(generation, own, start, end)

    def _resumable(self, own: Slots, start: int) -> int:
        """The last position up to `start` for which the recent slots before it are still there."""
        needed = 1 if self._limits.is_recurrent else self._held - 1
        for position in reversed(range(start)):
            if start - position > needed:
                break
            if not self.recent.find((self.pool.slots[own.full[position]].id, 0)).computed:
                start = position
        return start

    def _recent_growth(self, generation: Generation) -> float:
        sampled, held = len(generation.logp), self._held
        expected = sampled + RESERVED_SHARE * generation.tokens_left
        return held and 1 + min(held, expected) - min(held, sampled)

    def _new_slots(self, tokens: Sequence[int]) -> int:
        """How many a new sequence would take of those available."""
        before = self.pool.slots[PADDING]
        for shared, token in enumerate(tokens):
            if not (before := self.pool.find((before.id, token))).users:
                return len(tokens) - shared
        return 0

    def _extend(self, own: Slots, tokens: Sequence[int]) -> None:
        pool, index = self.pool, own.full[-1] if own.full else PADDING
        for token in tokens[len(own.full) :]:
            own.full.append(index := pool.acquire((pool.slots[index].id, token)))

    def _free_recent(self, generation: Generation, own: Slots, before: int, keep: int = 0) -> None:
        """Those at the prompt's end stay cached, for the rest of its group."""
        prompt = len(generation.request.context_ids)
        for position in range(own.oldest, min(before, len(own.recent))):
            if index := own.recent[position]:
                at_prompt_end = prompt - self._held - 1 <= position < prompt
                self.recent.release(
                    index, position < keep or (at_prompt_end and bool(self._waiting))
                )
                own.recent[position] = PADDING
        own.oldest = max(own.oldest, before)

    def _release(self, generation: Generation, keep: int) -> None:
        """The slots of its first `keep` tokens stay cached."""
        own = self._running.pop(generation)
        self._free_recent(generation, own, len(own.recent), keep)
        for position in reversed(range(len(own.full))):  # so that a prefix outlasts what follows it
            self.pool.release(own.full[position], position < keep)
