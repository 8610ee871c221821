"""A model of Llama blocks, without the wrappers that cost as much as a few rows do."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from grpo.inference.linears import Linears
from grpo.models import amx
from grpo.models.families import family_of, has_llama_block, is_unmodified
from grpo.ops import block
from grpo.ops.attention import Attend


def fits(model: Any, linears: Linears) -> bool:
    """Whether `Decoder` computes what this base model does."""
    config = model.config
    if not (has_llama_block(config) and is_unmodified(model, config)):
        return False
    return all(block.fits(layer, config, linears.covers) for layer in model.layers)


class Decoder:
    """Stands in for the base model's `forward`, as `hidden_states` calls it."""

    def __init__(self, model: Any, linears: Linears, dtype: torch.dtype) -> None:
        self._model, layers = model, model.layers[: model.config.num_hidden_layers]
        self._blocks = [block.Block(layer, dtype, linears.fused) for layer in layers]
        self._is_native = all(map(_is_native, self._blocks))

    def __call__(
        self,
        *,
        position_ids: Tensor,
        grpo_attend: Attend,
        input_ids: Any = None,
        inputs_embeds: Any = None,
        **_: Any,
    ) -> BaseModelOutput:
        hidden = (inputs_embeds if input_ids is None else self._model.embed_tokens(input_ids))[0]
        if family_of(config := self._model.config).multipliers:
            hidden = hidden * config.embedding_multiplier
        (cos,), (sin,) = self._model.rotary_emb(hidden, position_ids)
        if self._is_native and _fits_heads(self._blocks[0], cos):
            hidden = _run_native(self._blocks, hidden, cos, sin, grpo_attend)
        else:
            for each in self._blocks:
                hidden = each.run(hidden, cos, sin, grpo_attend)
        return BaseModelOutput(self._model.norm(hidden[None]))


def _is_native(own: block.Block) -> bool:
    """Whether c/layer.c computes this block."""
    return (
        own.is_silu
        and not own.head_norms
        and all(norm.weight.dtype == torch.float32 for norm in own.norms)
        and all(
            isinstance(x, amx.TileLinear) and x.bias is None and x.weight.is_contiguous()
            for x in (own.qkv, own.out, own.gate_up, own.down)
        )
    )


def _fits_heads(own: Any, cos: Tensor) -> bool:
    """Rotary positions may turn only a part of each head."""
    return cos.dtype == torch.float32 and sum(own.heads) * cos.shape[1] == len(own.qkv.weight)


def _run_native(
    blocks: list[Any], hidden: Tensor, cos: Tensor, sin: Tensor, attend: Attend
) -> Tensor:
    """Each block's `run`, as one call before its attention and one after."""
    (rows, width), counts, size = hidden.shape, blocks[0].heads, cos.shape[1]
    hidden, angles = hidden.to(torch.float32, copy=True), (cos.contiguous(), sin.contiguous())
    widest = max(width, *(len(x.weight) for own in blocks for x in (own.qkv, own.gate_up)))
    shared = rows, hidden, *torch.empty(2, rows, widest, dtype=torch.bfloat16)
    heads = torch.empty(rows, sum(counts), size, dtype=torch.bfloat16)
    query, key, value = heads.split_with_sizes(counts, dim=1)
    query = query.unflatten(1, (counts[1], -1))
    head_sizes = sum(counts), counts[0] + counts[1], size
    for own in blocks:
        before, after = ((float(norm.variance_epsilon), norm.weight) for norm in own.norms)
        weights = own.qkv.weight, own.out.weight, own.gate_up.weight, own.down.weight
        amx.call(
            "before_attention", width, *head_sizes, *before, weights[0], *shared, *angles, heads
        )
        attended = attend(own.rule, query, key, value).to(torch.bfloat16).contiguous()
        sizes = width, counts[0] * size, weights[3].shape[1], float(own.share)
        amx.call("after_attention", *sizes, *after, *weights[1:], *shared, attended)
    return hidden
