"""A model of Llama blocks, without the wrappers that cost as much as a few rows do."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from grpo.model.families import family_of, has_llama_block, is_unmodified
from grpo.sampling.linears import Linears
from grpo.scoring import block
from grpo.scoring.attention import Attend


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

    def __call__(
        self, *, input_ids: Tensor, position_ids: Tensor, grpo_attend: Attend, **_: Any
    ) -> BaseModelOutput:
        hidden = self._model.embed_tokens(input_ids[0])  # [N, H]
        if family_of(config := self._model.config).multipliers:
            hidden = hidden * config.embedding_multiplier
        (cos,), (sin,) = self._model.rotary_emb(hidden, position_ids)
        for each in self._blocks:
            hidden = each.run(hidden, cos, sin, grpo_attend)
        return BaseModelOutput(self._model.norm(hidden[None]))
