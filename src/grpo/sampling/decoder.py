"""The Llama block in few operators, for sampling. This is the one place where we restate it.

With only a few rows, the dozens of small operators in the model's own block take a good part of
the time. Models with other blocks, or with patched ones, run their own.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from grpo.model.families import family_of, gated_mlp, has_llama_block, is_unmodified, sliding_window
from grpo.sampling.linears import Linears
from grpo.scoring.attention import Attend, Rule


def fits(model: Any, linears: Linears) -> bool:
    """Whether `Decoder` computes what this base model does."""
    config = model.config
    if not (has_llama_block(config) and is_unmodified(model, config)):
        return False
    return all(_block_fits(block, config, linears) for block in model.layers)


def _block_fits(block: Any, config: Any, linears: Linears) -> bool:
    if not is_unmodified(block, config) or any(map(_is_hooked, block.modules())):
        return False
    try:
        _, activation, _ = gated_mlp(block)
    except AttributeError:  # someone has put another MLP in
        return False
    parts = [part for name, part in block.named_modules() if name.count(".") < 2]
    return all(
        linears.covers(part) or is_unmodified(part, config)
        for part in parts
        if part is not activation  # `Decoder` calls the block's own
    )


def _is_hooked(module: nn.Module) -> bool:
    """The lists are private to torch. Without them, the model's own blocks run."""
    return any(getattr(module, name, True) for name in ("_forward_hooks", "_forward_pre_hooks"))


class Decoder:
    """Stands in for the base model's `forward`, as `hidden_states` calls it."""

    def __init__(self, model: Any, linears: Linears) -> None:
        layers = model.layers[: model.config.num_hidden_layers]
        self._model, self._blocks = model, [_Block(layer, linears) for layer in layers]

    def __call__(
        self, *, input_ids: Tensor, position_ids: Tensor, grpo_attend: Attend, **_: Any
    ) -> BaseModelOutput:
        hidden = self._model.embed_tokens(input_ids[0])  # [N, H]
        if family_of(config := self._model.config).multipliers:
            hidden = hidden * config.embedding_multiplier
        cos, sin = (part[0, :, None] for part in self._model.rotary_emb(hidden, position_ids))
        first, second = sin.chunk(2, dim=-1)
        signed_sin = torch.cat([-first, second], dim=-1)  # [N, 1, D]
        for block in self._blocks:
            attended = block.attention(hidden, cos, signed_sin, grpo_attend)
            hidden = hidden.add(attended, alpha=block.share)
            hidden.add_(block.mlp(hidden), alpha=block.share)
        return BaseModelOutput(self._model.norm(hidden[None]))


class _Block:
    def __init__(self, layer: Any, linears: Linears) -> None:
        attention, config = layer.self_attn, layer.self_attn.config
        gate_up, activation, down = gated_mlp(layer)
        self.share = config.residual_multiplier if family_of(config).multipliers else 1
        window = sliding_window(config if family_of(config).window_in_config else attention)
        self._rule = Rule(attention.layer_idx, attention.scaling, window)
        self._heads = config.num_attention_heads, config.num_key_value_heads
        self._head_size, self._activation = attention.head_dim, activation.forward
        self._qkv = linears.fused(attention.q_proj, attention.k_proj, attention.v_proj)
        self._gate_up = linears.fused(*gate_up)
        self._out, self._down = linears.fused(attention.o_proj), linears.fused(down)
        self._attention_norm = _Norm(layer.input_layernorm)
        self._mlp_norm = _Norm(layer.post_attention_layernorm)
        self._head_norm = None
        if family_of(config).query_key_norm:
            queries, keys = self._heads
            self._head_norm = _Norm(*[attention.q_norm] * queries, *[attention.k_norm] * keys)

    def attention(self, hidden: Tensor, cos: Tensor, signed_sin: Tensor, attend: Attend) -> Tensor:
        (queries, keys), rows, size = self._heads, hidden.shape[0], self._head_size
        heads = self._qkv(self._attention_norm(hidden)).view(rows, -1, size)
        both, value = heads.split_with_sizes([queries + keys, keys], dim=1)
        if self._head_norm:
            both = self._head_norm(both.float())
        both = (both * cos).addcmul_(both.roll(size // 2, dims=-1), signed_sin)  # RoPE
        query, key = both.split_with_sizes([queries, keys], dim=1)
        output = attend(self._rule, query.view(rows, keys, -1, size), key, value)
        return self._out(output.reshape(rows, -1))

    def mlp(self, hidden: Tensor) -> Tensor:
        gate, up = self._gate_up(self._mlp_norm(hidden)).chunk(2, dim=-1)
        return self._down(self._activation(gate).mul_(up))


class _Norm:
    """RMS norms, one for each row of the last two axes, or one for all."""

    def __init__(self, *norms: nn.Module) -> None:
        layers: Any = norms
        weight = torch.stack([norm.weight for norm in layers]).float()
        eps, size = weight.new_tensor([[n.variance_epsilon] for n in layers]), weight.shape[1]
        # x / sqrt(mean(x^2) + eps) = x * sqrt(size) / hypot(|x|, sqrt(size * eps))
        self._weight, self._floor = weight * size**0.5, (size * eps).sqrt()

    def __call__(self, inputs: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).hypot_(self._floor)
        outputs: Tensor = (inputs * self._weight).div_(length)
        return outputs
