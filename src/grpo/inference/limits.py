"""How the fast path's engine divides its memory. It needs only the model's config."""

from dataclasses import dataclass, field
from typing import Any, Self

import torch

from grpo.inference.sampling import TOKEN_BYTES
from grpo.models import families
from grpo.models.memory import LEAST_GROWTH, BatchSize, logit_bytes, working_bytes

MAX_ROWS, LEAST_ROWS = 256, 4
MAX_PREFILL, LEAST_PREFILL = 8192, 64  # tokens
PREFILL_SHARE, ROWS_SHARE, MASKS_SHARE = 0.15, 0.25, 0.05  # at most. The KV cache has the rest.
LOGIT_COPIES = 5  # the logits, and the steps from them to a token
LAYER_COPIES = 2  # of one layer's cache, while it is read or grows
CACHE_GROWTH = 1.5
TYPICAL_TOKENS = 8192  # at most, of a sequence, where two kinds of layer divide the cache


@dataclass(frozen=True)
class EngineLimits:
    """Layers with a sliding window or a recurrent state have their own slots, the recent ones."""

    capacity: int  # slots
    max_rows: int
    token_budget: int  # of one prefill
    recent_capacity: int = 0
    window: int | None = None  # if sequences can outgrow it
    is_recurrent: bool = False
    held: int = field(init=False)  # the recent slots that a sequence holds between passes
    # In bytes: a slot, a recent one, a token of a prefill, a row that samples, and the masks.
    sizes: tuple[int, int, int, int, int] = (0, 0, 0, 0, 0)

    def __post_init__(self) -> None:
        object.__setattr__(self, "held", 1 if self.is_recurrent else self.window or 0)

    @classmethod
    def within(cls, budget: int, config: Any, dtype: torch.dtype, longest: int) -> Self:
        """For sequences of up to `longest` tokens."""
        token = working_bytes(config)
        row, masks = token + LOGIT_COPIES * logit_bytes(config), int(MASKS_SHARE * budget)
        max_rows = min(max(int(ROWS_SHARE * budget) // row, LEAST_ROWS), MAX_ROWS)
        prefill = min(max(int(PREFILL_SHARE * budget) // token, LEAST_PREFILL), MAX_PREFILL)
        masks = min(masks, 16 * MAX_PREFILL * longest)
        for_cache = max(0, int(0.99 * budget) - max_rows * row - prefill * token - masks)

        layer = 2 * dtype.itemsize * families.sizes_of(config).keys
        (full, sliding, recurrent), window = families.layer_counts(config), None
        recent, held = 0, 0
        if recurrent:
            recent, held = 4 * families.state_values(config) * (recurrent + LAYER_COPIES), 2
        elif sliding and (size := families.sliding_window(config)) and size < longest:
            window, recent, held = size, layer * (sliding + LAYER_COPIES), size + 1
            for_cache = max(0, for_cache - prefill * recent)
        else:
            full += sliding
        slot, length = layer * (full + LAYER_COPIES * bool(full)), min(longest, TYPICAL_TOKENS)
        sequences = for_cache / (length * slot + held * recent)
        capacity = int(sequences * (length if slot else longest))
        recent_capacity = int(sequences * held) + (prefill if window else 0)
        sizes = slot, recent, token, row, masks
        return cls(capacity, max_rows, prefill, recent_capacity, window, bool(recurrent), sizes)

    def answers_at_once(self, size: BatchSize) -> int:
        """How many it decodes together when all have their full length."""
        groups = self.capacity / (size.prompt_tokens + size.group_size * size.new_tokens)
        rows = min(self.max_rows, int(groups * size.group_size))
        if self.held:
            for_decoding = self.recent_capacity - (self.token_budget if self.window else 0)
            rows = min(rows, for_decoding // (min(self.held, size.width) + 1))
        return max(1, rows)

    def peak_bytes(self, size: BatchSize) -> int:
        """About the most that the engine holds for such requests, beside the weights."""
        slot, recent, token, row, masks = self.sizes
        prompts, rows = size.prompts * size.prompt_tokens, min(size.rows, self.max_rows)
        tokens, prefill = prompts + rows * size.new_tokens, min(prompts, self.token_budget)
        slots = min(CACHE_GROWTH * tokens, max(self.capacity, LEAST_GROWTH * size.width))
        held = size.prompts * (self.held + 1) + rows * (self.held + 1)
        held = min(tokens, held + prefill) if self.window else held
        recents = min(CACHE_GROWTH * held, max(self.recent_capacity, 2 * self.held + prefill))
        tables = 16 * rows * size.width  # of slots
        masks = max(min(masks, 8 * prefill * prompts + tables), 16 * LEAST_PREFILL * size.width)
        per_row = row + TOKEN_BYTES * size.new_tokens
        return int(slots * slot + recents * recent + prefill * token + masks + rows * per_row)
