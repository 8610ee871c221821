"""The fast path's runner: it computes what the scheduler asks for, on a paged KV cache."""

import sys
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpo.inference.limits import CACHE_GROWTH, EngineLimits
from grpo.inference.recurrent import RecurrentStates
from grpo.inference.sampling import Generation, sample
from grpo.inference.scheduler import PADDING, Chunk, Scheduler, SlotPool
from grpo.models.memory import BatchSize
from grpo.models.policy import PolicyModel
from grpo.ops.attention import Attend, Recurrence, Rule, SlotTable, build_tree
from grpo.ops.backend import Backend, DecodeStep, Graphs
from grpo.ops.forward import Forward

WIDTH_STEP = 64  # of a table of slots, with static shapes


class PagedRunner:
    def __init__(
        self, policy: PolicyModel, backend: Backend | None = None, longest: int = sys.maxsize
    ) -> None:
        """For sequences of up to `longest` tokens."""
        self.policy, self._forward = policy, Forward(policy, backend)
        budget, config = policy.engine_bytes, policy.text_config
        self.limits = EngineLimits.within(budget, config, policy.dtype, longest)
        self.graphs = self._forward.backend.graphs()

    def begin(self) -> "PagedDecoding":
        return PagedDecoding(self._forward, self.limits, self.graphs)

    def peak_bytes(self, size: BatchSize) -> int:
        return self.limits.peak_bytes(size)


class KVCache:
    """The tensors behind a pool of slots. They grow with the slots in use."""

    def __init__(self, pool: SlotPool) -> None:
        self._pool, self._size = pool, 0
        self._tables: dict[Hashable, Tensor] = {}  # [heads, slots, ...]

    def table(self, key: Hashable, slot: Tensor) -> Tensor:
        """`slot` is [heads, ...], and gives a new table its shape and dtype."""
        if key not in self._tables:
            self._tables[key] = slot.new_empty(len(slot), self._size, *slot.shape[1:])
            self._tables[key][:, PADDING] = 0  # it is read with a weight of 0, so it must be no NaN
        return self._tables[key]

    def of_layer(self, rule: Rule, key: Tensor, dtype: torch.dtype) -> Tensor:
        """[K, slots, 2, D]"""
        if rule.layer in self._tables:
            return self._tables[rule.layer]
        return self.table(rule.layer, key.new_empty(key.shape[1], 2, key.shape[2], dtype=dtype))

    def grow(self) -> None:
        if (used := len(self._pool.slots)) > self._size:
            self._size = min(int(CACHE_GROWTH * used), self._pool.capacity + 1)
            for key, old in self._tables.items():  # one at a time, so that little is held twice
                self._tables[key] = old.new_empty(len(old), self._size, *old.shape[2:])
                self._tables[key][:, : old.shape[1]] = old


class PagedDecoding:
    @torch.inference_mode()
    def __init__(self, forward: Forward, limits: EngineLimits, graphs: Graphs | None) -> None:
        self._forward, self._policy, self._backend = forward, forward.policy, forward.backend
        self._scheduler, self._limits, self._graphs = Scheduler(limits), limits, graphs
        self.add = self._scheduler.add
        self._context, self._hidden_states = forward.for_decoding()
        self._logits = forward.head().for_decoding()
        self._caches = KVCache(self._scheduler.pool), KVCache(self._scheduler.recent)
        if limits.is_recurrent:
            self._states = RecurrentStates(self._policy.text_config, self._caches[1].table)
        self._offsets: dict[Generation, int] = {}  # of positions, which an image's grid may shift
        self._steps: dict[int, tuple[Tensor, DecodeStep]] = {}  # by batch size, with their inputs

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        chunks, is_prefill = self._scheduler.schedule()
        sampling = [chunk for chunk in chunks if chunk.end == len(chunk.generation.tokens)]
        # Sequences that are equal so far end in the same slot, and share a row of the logits.
        leaders = {chunk.slots.full[-1]: chunk for chunk in sampling}
        row_of = {slot: row for row, slot in enumerate(leaders)}
        for cache in self._caches:
            cache.grow()
        with self._context():
            compute = partial(self._prefill, chunks) if is_prefill else self._decode
            logits = compute(list(leaders.values()))
        generations = [chunk.generation for chunk in sampling]
        if logits is not None:
            sample(logits, [row_of[chunk.slots.full[-1]] for chunk in sampling], generations)
        finished = [generation for generation in generations if generation.finish_reason]
        for generation in finished:
            self._scheduler.finish(generation)
            self._offsets.pop(generation, None)
        return finished

    def _prefill(self, chunks: list[Chunk], leaders: list[Chunk]) -> Tensor | None:
        """One pass over the prefix tree of the chunks' sequences, for the nodes that are new."""
        tree, tensor = build_tree([tuple(x.generation.tokens) for x in chunks]), self._policy.tensor
        slots, is_new = np.full((2, len(tree.tokens)), PADDING), np.zeros(len(tree.tokens), bool)
        for (_, own, start, end), path in zip(chunks, tree.paths, strict=True):
            slots[0, path[:end]] = own.full[:end]
            if self._limits.window:
                slots[1, path[own.oldest : end]] = own.recent[own.oldest : end]
            is_new[path[start:end]] = True
        new, row_of_node = np.flatnonzero(is_new), np.cumsum(is_new) - 1
        inputs, next_positions = self._forward.tree_inputs(tree, new)
        for chunk, position in zip(chunks, next_positions, strict=True):
            self._offsets[chunk.generation] = position - len(chunk.generation.tokens)
        tree_attention = self._backend.tree_attention(self._policy, tree, new)
        all_slots, new_slots = tensor(slots), tensor(slots[:, new])

        def attend(rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            cache = self._caches[kind := self._kind(rule)].of_layer(rule, key, self._policy.dtype)
            both = torch.stack([key, value], dim=2).transpose(0, 1)
            cache.index_copy_(1, new_slots[kind], both.to(cache.dtype))
            if len(new) < len(is_new):
                key, value = cache.index_select(1, all_slots[kind]).transpose(0, 1).unbind(2)
            return tree_attention(rule, query, key, value)

        def recur(layer: Recurrence, hidden: Tensor) -> Tensor:
            output = torch.empty_like(hidden)
            for chunk, path in zip(chunks, tree.paths, strict=True):
                rows = tensor(row_of_node[path[chunk.start : chunk.end]])
                own = self._states(layer, hidden[rows][None], *self._state_slots([chunk]))
                output[rows] = own[0].to(output.dtype)
            return output

        hidden = self._hidden_states(inputs, partial(_either, attend, recur))
        row_of = dict(zip(slots[0, new].tolist(), range(len(new)), strict=True))
        rows = [row_of[chunk.slots.full[-1]] for chunk in leaders]
        return self._logits(hidden[tensor(rows)]) if rows else None

    def _decode(self, chunks: list[Chunk]) -> Tensor:
        """One token for each. With static shapes, further rows compute into the padding slot."""
        rows, width, tensor = len(chunks), max(chunk.end for chunk in chunks), self._policy.tensor
        if self._backend.static_shapes:
            rows, width = _batch_size(rows), width + -width % WIDTH_STEP
        slots = np.full((1 + bool(self._limits.window), rows, width), PADDING)
        columns = np.repeat([[0], [0], [1]], rows, axis=1)  # tokens, positions and lengths
        for row, (generation, own, last, length) in enumerate(chunks):
            slots[0, row, :length] = own.full
            if self._limits.window:
                slots[1, row, :length] = own.recent
            columns[:, row] = generation.tokens[-1], last + self._offsets.get(generation, 0), length
        inputs, paged_attention = tensor(columns), self._backend.paged_attention
        tables = [SlotTable(each, inputs[2]) for each in tensor(slots)]
        states = self._state_slots(chunks) if self._limits.is_recurrent else ()

        def attend(rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            cache = self._caches[kind := self._kind(rule)].of_layer(rule, key, self._policy.dtype)
            return paged_attention(rule, query, key, value, cache, tables[kind])

        def recur(layer: Recurrence, hidden: Tensor) -> Tensor:
            output = torch.zeros_like(hidden)
            output[: len(chunks)] = self._states(layer, hidden[: len(chunks), None], *states)[:, 0]
            return output

        either = partial(_either, attend, recur) if states else attend
        if not self._graphs:
            return _next_logits(self._hidden_states, self._logits, inputs, either)
        if rows not in self._steps:
            # Not a method of self, whose cycle would keep the KV cache from being freed at once.
            step = partial(_next_logits, self._hidden_states, self._logits, inputs)
            self._steps[rows] = inputs, self._graphs.capture(step)
        kept, replay = self._steps[rows]
        kept.copy_(inputs)
        return replay(either)

    def _kind(self, rule: Rule) -> int:
        """1 for a layer whose keys and values are in the recent slots."""
        return int(rule.window is not None and rule.window == self._limits.window)

    def _state_slots(self, chunks: list[Chunk]) -> Any:
        """[2, chunks]: where each one's state is before it, and after."""
        before = [own.recent[start - 1] if start else PADDING for _, own, start, _ in chunks]
        after = [own.recent[end - 1] for _, own, _, end in chunks]
        return self._policy.tensor([before, after]).unbind()


def _next_logits(hidden_states: Any, logits: Any, columns: Tensor, attend: Attend) -> Tensor:
    inputs = {"input_ids": columns[:1], "position_ids": columns[1:2]}
    found: Tensor = logits(hidden_states(inputs, attend))
    return found


def _either(attend: Attend, recur: Attend, layer: Rule | Recurrence, *inputs: Tensor) -> Tensor:
    return (recur if isinstance(layer, Recurrence) else attend)(layer, *inputs)


def _batch_size(rows: int) -> int:
    """Rounded up to 8, 16, 32, 64, 96, 128 and so on. Few rows cost no less than 8."""
    return max(8, 1 << (rows - 1).bit_length()) if rows <= 64 else rows + -rows % 32
