"""Attention over shared prefixes, plugged into a model through transformers' AttentionInterface.

The model sees one row of tokens with their positions. An `Attend` decides what each token sees.
Query heads that share a key head lie along an axis of their own, the fold.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from grpo.model.policy import Policy
from grpo.scoring.recompute import GatherRows
from grpo.scoring.tree import PrefixTree

# (layer, query [N, key heads, fold, D], key and value [N, key heads, D], scale) -> as query
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]

BLOCK_NODES = 64
CUDA_BLOCK_NODES = 1024  # there a call costs more than the masked pairs of a larger block
KEY_ALIGNMENT = 16  # CUDA's fused kernel would copy a mask of another width, in every layer
_IMPLEMENTATION = "grpo_shared_prefix"


@contextmanager
def shared_prefix_attention(policy: Policy) -> Iterator[None]:
    """Within this, `hidden_states` works, at the policy's precision."""
    AttentionInterface.register(_IMPLEMENTATION, _dispatch)
    # Not `set_attn_implementation`: it walks all modules, and each checkpointed block comes here.
    config: Any = policy.model.config
    own, config._attn_implementation = config._attn_implementation, _IMPLEMENTATION
    try:
        with policy.autocast():
            yield
    finally:
        config._attn_implementation = own


def hidden_states(policy: Policy, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """[N] tokens and positions -> [N, H], the input of the output layer."""
    output = policy.model.base_model(
        input_ids=tokens[None], position_ids=positions[None], use_cache=False, grpo_attend=attend
    )
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


def _dispatch(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    grpo_attend: Attend,
    **options: Any,
) -> tuple[Tensor, None]:
    """What the model's attention layers call. `fast_path_obstacle` has ruled out a window."""
    for name in ("softcap", "s_aux"):  # a cap on the scores, and attention sinks
        if options.get(name) is not None:
            raise NotImplementedError(f"attention over a prefix tree cannot apply {name}")
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    output = grpo_attend(
        module.layer_idx, query.unflatten(1, (key.shape[1], -1)), key, value, scaling
    )
    return output.flatten(1, 2)[None], None  # [1, N, heads, D]


class TreeAttention:
    """Each node attends to its ancestors and itself.

    It works on blocks of consecutive nodes. A block sees only itself and the ancestors of its
    first node, so the cost is about N x depth and not N x N.
    """

    def __init__(self, policy: Policy, tree: PrefixTree) -> None:
        self._dtype = policy.dtype
        least = CUDA_BLOCK_NODES if policy.device.type == "cuda" else BLOCK_NODES
        # Each block reads a copy of its ancestors' keys, so deep trees get larger blocks.
        self._block = max(least, int(tree.depths.max()) // 6)
        self._keys: list[Tensor] = []
        self._masks: list[Tensor] = []
        for start in range(0, len(tree.tokens), self._block):
            stop = min(start + self._block, len(tree.tokens))
            seen = np.flatnonzero(tree.ends[:stop] > start)
            padding = 0, -len(seen) % KEY_ALIGNMENT
            keys = policy.tensor(np.pad(seen, padding))
            ends = policy.tensor(np.pad(tree.ends[seen], padding))  # 0 hides the padding
            queries = torch.arange(start, stop, device=policy.device)[:, None]
            visible = (keys <= queries) & (queries < ends)
            self._keys.append(keys)
            self._masks.append(torch.where(visible, 0.0, -torch.inf).to(policy.dtype))

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        query, key, value = (part.to(self._dtype).contiguous() for part in (query, key, value))
        keys, values = (GatherRows.apply(part, self._keys) for part in (key, value))  # type: ignore[no-untyped-call]
        blocks = zip(query.split(self._block), keys, values, self._masks, strict=True)
        return torch.cat([_attend(*block, scale) for block in blocks])


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """torch's fused kernel, with key heads as its batch and the fold as its heads."""
    shape = -1, query.shape[2], -1, -1
    key, value = (part.transpose(0, 1)[:, None].expand(shape) for part in (key, value))
    output = scaled_dot_product_attention(query.movedim(0, 2), key, value, mask, scale=scale)
    return output.movedim(2, 0)
