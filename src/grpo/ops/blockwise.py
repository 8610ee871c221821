"""A model's own attention, on a block of queries at a time, for long rows on the plain path.

With padding, a sliding window or eager attention, transformers makes tables of all queries against
all keys. Here only one block's part of them exists at a time, so memory is linear in the length.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from grpo.models.families import attention_is_replaceable
from grpo.models.layers import replaced_attention
from grpo.models.memory import pair_bytes
from grpo.models.policy import Policy
from grpo.ops.recompute import without_keeping

BLOCK_QUERIES = 256


def blockwise_attention(policy: Policy, width: int) -> AbstractContextManager[None]:
    """Within this, the model attends in blocks, if it can and rows of `width` tokens need it."""
    if not _in_blocks(policy, width):
        return nullcontext()
    own = policy.text_config._attn_implementation
    name = f"grpo_blockwise_{own}"
    AttentionInterface.register(name, partial(_attend, own))
    AttentionMaskInterface.register(name, partial(_mask, own))
    return replaced_attention(policy.text_config, name)


def attention_bytes(policy: Policy, width: int, training: bool = False) -> int:
    """What attention's masks and scores take for one row of `width` tokens."""
    if _in_blocks(policy, width):
        return BLOCK_QUERIES * width * pair_bytes(policy.text_config)
    return width * width * pair_bytes(policy.text_config, all_layers=training)


def _in_blocks(policy: Policy, width: int) -> bool:
    return width > BLOCK_QUERIES and attention_is_replaceable(policy.model)


def _mask(own: str, **options: Any) -> Any:
    """The model's own mask if that is small or None, or else a function that makes it in parts."""
    make = partial(AttentionMaskInterface()[own], **options)
    if options["q_length"] <= BLOCK_QUERIES:
        return make()
    padding, window = options.get("attention_mask"), options.get("local_size")
    needs_none = (  # torch's kernel is then told to be causal, which is faster
        own == "sdpa"
        and options.get("allow_is_causal_skip")
        and (padding is None or padding.all())
        and (window is None or window > options["kv_length"])
    )
    return make() if needs_none else make


def _attend(
    own: str, module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
) -> Any:
    """What the model's attention layers call. `query` is [B, heads, length, D]."""
    mask = rest[0] if rest else options.pop("attention_mask")
    # Each family has an eager attention of its own, in the file of its layers.
    eager = getattr(sys.modules[module.forward.__module__], "eager_attention_forward", None)
    attend: Callable[..., Any] = AttentionInterface().get(own, eager)
    if not isinstance(mask, partial):
        return attend(module, query, key, value, mask, *rest[1:], **options)

    def attend_block(start: int, queries: Tensor, key: Tensor, value: Tensor) -> Any:
        first, count = mask.keywords["q_offset"] + start, queries.shape[2]
        part = mask(q_offset=first, q_length=count, allow_is_causal_skip=False)
        return attend(module, queries, key, value, part, *rest[1:], **options)[0]

    outputs = [
        without_keeping(partial(attend_block, place * BLOCK_QUERIES), queries, key, value)
        for place, queries in enumerate(query.split(BLOCK_QUERIES, dim=2))
    ]
    return torch.cat(outputs, dim=1), None  # [B, length, heads, D]
