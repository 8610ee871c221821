"""The forward pass of the plain path: the model's own, on padded rows.

With padding, a sliding window or eager attention, transformers makes tables of all queries against
all keys. For long rows, only one block of queries is computed at a time, so memory is linear.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface

from grpo.models.families import attention_is_replaceable
from grpo.models.layers import replaced_attention
from grpo.models.memory import pair_bytes
from grpo.models.policy import PolicyModel, attention_kernels
from grpo.models.processor import TOKEN_TABLES
from grpo.models.quantization import Copies
from grpo.ops.attention import recomputed
from grpo.records import TokenIds

BLOCK_QUERIES = 256


@contextmanager
def plain_pass(policy: PolicyModel, width: int, copies: Copies | None = None) -> Iterator[None]:
    """Within this, the model's own `forward` can run on rows of `width` tokens."""
    with policy.computing(copies), blockwise_attention(policy, width):
        yield


def pad_rows(
    policy: PolicyModel, sequences: Sequence[TokenIds], side: str
) -> tuple[Tensor, Tensor]:
    """(input_ids, attention_mask), with the padding on the left or the right."""
    rows = [policy.tensor(sequence) for sequence in sequences]
    ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side)
    return ids.clamp(min=0), (ids >= 0).long()


def image_inputs(
    policy: PolicyModel, context: TokenIds
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The processor's tensors for one prompt: (those with a value for each token, the others)"""
    inputs = policy.tower.inputs(context)
    tables = {name: inputs.pop(name) for name in list(inputs) if name in TOKEN_TABLES}
    return tables, inputs


def blockwise_attention(policy: PolicyModel, width: int) -> AbstractContextManager[None]:
    """Within this, the model attends in blocks, if it can and rows of `width` tokens need it."""
    if not _in_blocks(policy, width):
        return nullcontext()
    own = policy.text_config._attn_implementation
    name = f"grpo_blockwise_{own}"
    AttentionInterface.register(name, partial(_attend, own))
    AttentionMaskInterface.register(name, partial(_mask, own))
    return replaced_attention(policy.text_config, name)


def attention_bytes(policy: PolicyModel, width: int, training: bool = False) -> int:
    """What attention's masks and scores take for one row of `width` tokens."""
    if _in_blocks(policy, width):
        return BLOCK_QUERIES * width * pair_bytes(policy.text_config)
    return width * width * pair_bytes(policy.text_config, all_layers=training)


def _in_blocks(policy: PolicyModel, width: int) -> bool:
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
        with attention_kernels(key.device):  # the backward pass runs this again
            return attend(module, queries, key, value, part, *rest[1:], **options)[0]

    outputs = [
        recomputed(partial(attend_block, index * BLOCK_QUERIES), queries, key, value)
        for index, queries in enumerate(query.split(BLOCK_QUERIES, dim=2))
    ]
    return torch.cat(outputs, dim=1), None  # [B, length, heads, D]
