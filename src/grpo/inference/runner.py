"""The fast path's runner: it computes what the scheduler asks for, on a paged KV cache."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from grpo.inference.sampling import TOKEN_BYTES, Generation, sample
from grpo.inference.scheduler import PADDING, Chunk, Scheduler
from grpo.models.memory import LEAST_GROWTH, BatchSize, cache_bytes, logit_bytes, working_bytes
from grpo.models.policy import Policy
from grpo.ops.attention import MASK_SHARE, Rule, SlotTable, build_tree
from grpo.ops.backend import Backend
from grpo.ops.forward import Forward

MAX_ROWS = 256
# Of the memory budget: the KV cache, the tokens of a prefill, and the rows that sample.
CACHE_SHARE, PREFILL_SHARE, ROWS_SHARE = 0.55, 0.15, 0.25
LEAST_PREFILL, LEAST_ROWS = 64, 4
LOGIT_COPIES = 5  # the logits, and the steps from them to a token
CACHE_GROWTH = 1.5


class PagedRunner:
    def __init__(self, policy: Policy, backend: Backend | None = None) -> None:
        self._forward, config, budget = (
            Forward(policy, backend),
            policy.text_config,
            policy.budget_bytes,
        )
        self.policy = policy
        cached, self._token_bytes = cache_bytes(config, policy.dtype), working_bytes(config)
        self._slot_bytes = cached + 2 * cached // config.num_hidden_layers  # one layer's copies
        self._row_bytes = self._token_bytes + LOGIT_COPIES * logit_bytes(config)
        self.capacity = int(CACHE_SHARE * budget) // self._slot_bytes
        self.max_rows = min(max(int(ROWS_SHARE * budget) // self._row_bytes, LEAST_ROWS), MAX_ROWS)
        self.token_budget = max(int(PREFILL_SHARE * budget) // self._token_bytes, LEAST_PREFILL)

    def begin(self) -> "PagedDecoding":
        scheduler = Scheduler(self.capacity, self.max_rows, self.token_budget)
        return PagedDecoding(self._forward, scheduler)

    def peak_bytes(self, size: BatchSize) -> int:
        prompts, rows = size.prompts * size.prompt_tokens, min(size.rows, self.max_rows)
        slots = CACHE_GROWTH * (prompts + rows * size.new_tokens)
        slots = min(slots, max(self.capacity, LEAST_GROWTH * size.width))
        prefill = min(prompts, self.token_budget)
        masks = MASK_SHARE * self.policy.budget_bytes + 16 * LEAST_PREFILL * size.width
        per_row = self._row_bytes + 16 * size.width + TOKEN_BYTES * size.new_tokens
        return int(slots * self._slot_bytes + prefill * self._token_bytes + masks + rows * per_row)


class PagedDecoding:
    @torch.inference_mode()
    def __init__(self, forward: Forward, scheduler: Scheduler) -> None:
        self._forward, self._policy, self._backend = forward, forward.policy, forward.backend
        self._scheduler, self.add = scheduler, scheduler.add
        self._context, self._hidden_states = forward.for_decoding()
        self._logits = forward.head().for_decoding()
        self._cache: dict[int, Tensor] = {}  # by layer: [K, slots, 2, D]
        self._size = 0  # its slots
        self._offsets: dict[Generation, int] = {}  # of positions, which an image's grid may shift
        self._graphs: dict[tuple[int, ...], tuple[list[Tensor], Callable[[], Tensor]]] = {}

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        chunks, is_prefill = self._scheduler.schedule()
        sampling = [chunk for chunk in chunks if chunk.end == len(chunk.slots)]
        # Sequences that are equal so far end in the same slot, and share a row of the logits.
        leaders = list({chunk.slots[-1]: chunk for chunk in sampling}.values())
        row_of = {chunk.slots[-1]: row for row, chunk in enumerate(leaders)}
        self._grow_cache()
        with self._context():
            logits = self._prefill(chunks, leaders) if is_prefill else self._decode(leaders)
        generations = [chunk.generation for chunk in sampling]
        if logits is not None:
            sample(logits, [row_of[chunk.slots[-1]] for chunk in sampling], generations)
        finished = [generation for generation in generations if generation.finish_reason]
        for generation in finished:
            self._scheduler.finish(generation)
            del self._offsets[generation]
        return finished

    def _prefill(self, chunks: list[Chunk], leaders: list[Chunk]) -> Tensor | None:
        """One pass over the prefix tree of the chunks' sequences, for the nodes that are new."""
        tree = build_tree([tuple(chunk.generation.tokens) for chunk in chunks])
        slots, is_new = np.full(len(tree.tokens), PADDING), np.zeros(len(tree.tokens), bool)
        for chunk, path in zip(chunks, tree.paths, strict=True):
            slots[path[: chunk.end]] = chunk.slots[: chunk.end]
            is_new[path[chunk.start : chunk.end]] = True
        new, tensor = np.flatnonzero(is_new), self._policy.tensor
        inputs, next_positions = self._forward.tree_inputs(tree, new)
        for chunk, position in zip(chunks, next_positions, strict=True):
            self._offsets[chunk.generation] = position - len(chunk.slots)
        tree_attention = self._backend.tree_attention(self._policy, tree, new)
        all_slots, new_slots = tensor(slots), tensor(slots[new])

        def attend(rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            cache = self._layer_cache(rule, key)
            cache[:, new_slots] = torch.stack([key, value], dim=2).transpose(0, 1).to(cache.dtype)
            if len(new) < len(slots):
                key, value = cache.index_select(1, all_slots).transpose(0, 1).unbind(2)
            return tree_attention(rule, query, key, value)

        hidden = self._hidden_states(inputs, attend)
        row_of = dict(zip(slots[new].tolist(), range(len(new)), strict=True))
        rows = [row_of[chunk.slots[-1]] for chunk in leaders]
        return self._logits(hidden[tensor(rows)]) if rows else None

    def _decode(self, chunks: list[Chunk]) -> Tensor:
        """One token for each. With static shapes, further rows compute into the padding slot."""
        shape = len(chunks), max(chunk.end for chunk in chunks)
        if self._backend.static_shapes:
            shape = _rounded_up(shape[0], 1), _rounded_up(shape[1], 64)
        slots, columns = np.full(shape, PADDING), np.zeros((3, shape[0]), np.int64)
        columns[2] = 1
        for row, (generation, own, last, length) in enumerate(chunks):
            slots[row, :length] = own
            columns[:, row] = generation.tokens[-1], last + self._offsets[generation], length
        inputs = [self._policy.tensor(columns), self._policy.tensor(slots)]
        if not self._backend.static_shapes:
            return self._next_logits(*inputs)
        if shape not in self._graphs:
            self._graphs[shape] = inputs, self._backend.graphed(partial(self._next_logits, *inputs))
        kept, replay = self._graphs[shape]
        for old, new in zip(kept, inputs, strict=True):
            old.copy_(new)
        return replay()

    def _next_logits(self, columns: Tensor, slots: Tensor) -> Tensor:
        tokens, positions, lengths = columns
        table, paged_attention = SlotTable(slots, lengths), self._backend.paged_attention

        def attend(rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return paged_attention(rule, query, key, value, self._cache[rule.layer], table)

        inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
        return self._logits(self._hidden_states(inputs, attend))

    def _layer_cache(self, rule: Rule, key: Tensor) -> Tensor:
        if rule.layer not in self._cache:  # only now are its sizes known
            shape = key.shape[1], self._size, 2, key.shape[2]
            self._cache[rule.layer] = key.new_empty(shape, dtype=self._policy.dtype)
            self._cache[rule.layer][:, PADDING] = 0  # read with a weight of 0, so it must be no NaN
        return self._cache[rule.layer]

    def _grow_cache(self) -> None:
        """It follows the slots in use, unless graphs need it to stay where it is."""
        pool = self._scheduler.pool
        if len(pool.slots) <= self._size:
            return
        wanted = pool.capacity if self._backend.static_shapes else CACHE_GROWTH * len(pool.slots)
        self._size = min(int(wanted), pool.capacity) + 1
        self._graphs.clear()
        for layer, old in self._cache.items():  # one at a time, so that little is held twice
            self._cache[layer] = old.new_empty(len(old), self._size, *old.shape[2:])
            self._cache[layer][:, : old.shape[1]] = old


def _rounded_up(size: int, least: int) -> int:
    """To a power of two, or one and a half times one."""
    power = max(least, 1 << (size - 1).bit_length())
    return 3 * power // 4 if power > 2 * least and size <= 3 * power // 4 else power
