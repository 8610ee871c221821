"""The Llama block in few operators. This is the one place where we restate it.

The dozens of small operators in the model's own block take about as long as its matrix products.
Models with other blocks, or with patched ones, run their own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from grpo.models import kernels
from grpo.models.families import (
    family_of,
    gated_mlp,
    has_llama_block,
    is_unmodified,
    sliding_window,
    text_model,
)
from grpo.models.layers import Forwards
from grpo.models.policy import Policy
from grpo.models.quantization import Linear
from grpo.ops.attention import Attend, Rule

SILU = ("SiLU", "SiLUActivation")  # torch's and transformers'


def fits(block: Any, config: Any, is_linear: Callable[[nn.Module], bool]) -> bool:
    """Whether `Block` computes what this one does, given stand-ins for its linear layers."""
    if not (has_llama_block(config) and is_unmodified(block, config)):
        return False
    try:
        _, activation, _ = gated_mlp(block)
    except AttributeError:  # someone has put another MLP in
        return False
    parts = [part for name, part in block.named_modules() if name.count(".") < 2]
    return not any(map(_is_hooked, block.modules())) and all(
        is_linear(part) or is_unmodified(part, config)
        for part in parts
        if part is not activation  # `Block` calls it, unless it is a plain SiLU
    )


def _is_hooked(module: nn.Module) -> bool:
    """The lists are private to torch. Without them, the model's own blocks run."""
    hooks = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks"
    return any(getattr(module, name, True) for name in hooks)


class Block:
    """Stands in for a block's `forward`. `fused` gives linear layers' outputs side by side."""

    def __init__(self, layer: Any, dtype: torch.dtype, fused: Callable[..., Linear]) -> None:
        attention, config = layer.self_attn, layer.self_attn.config
        gate_up, self._activation, down = gated_mlp(layer)
        family, self._dtype = family_of(config), dtype
        self.share = config.residual_multiplier if family.multipliers else 1
        window = sliding_window(config if family.window_in_config else attention)
        self.rule = Rule(attention.layer_idx, attention.scaling, window)
        self.heads = config.num_attention_heads, *[config.num_key_value_heads] * 2
        self.qkv = fused(attention.q_proj, attention.k_proj, attention.v_proj)
        self.out, self.gate_up, self.down = fused(attention.o_proj), fused(*gate_up), fused(down)
        self.norms = layer.input_layernorm, layer.post_attention_layernorm
        self.head_norms = (attention.q_norm, attention.k_norm) if family.query_key_norm else ()
        is_patched = "forward" in vars(self._activation)
        self.is_silu = type(self._activation).__name__ in SILU and not is_patched

    def __call__(
        self, hidden: Tensor, *, position_embeddings: Any, grpo_attend: Attend, **_: Any
    ) -> Tensor:
        cos, sin = position_embeddings
        return self.run(hidden[0], cos[0], sin[0], grpo_attend)[None]

    def run(self, hidden: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        """[N, H] in float32, and [N, D] -> [N, H]"""
        attended = self._attention(self._norm(self.norms[0], hidden), cos, sin, attend)
        hidden = kernels.add(hidden, attended, self.share)
        return kernels.add(hidden, self._mlp(self._norm(self.norms[1], hidden)), self.share)

    def _attention(self, inputs: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        (queries, keys, _), rows = self.heads, len(inputs)
        heads = self.qkv(inputs).view(rows, queries + 2 * keys, -1)
        if self.head_norms:
            *normed, value = heads.split_with_sizes(self.heads, dim=1)
            heads = torch.cat([*map(self._norm, self.head_norms, normed), value], dim=1)
        heads = kernels.rotate(heads, queries + keys, cos, sin)
        query, key, value = heads.split_with_sizes(self.heads, dim=1)
        output = attend(self.rule, query.view(rows, keys, queries // keys, -1), key, value)
        return self.out(output.reshape(rows, -1).to(self._dtype))

    def _mlp(self, inputs: Tensor) -> Tensor:
        gate_up = self.gate_up(inputs)
        if self.is_silu:
            return self.down(kernels.silu_gated(gate_up))
        gate, up = gate_up.chunk(2, dim=-1)
        return self.down(self._activation.forward(gate) * up)

    def _norm(self, norm: Any, inputs: Tensor) -> Tensor:
        return kernels.rms_norm(inputs, norm.weight, norm.variance_epsilon, self._dtype)


def is_used_to_score(policy: Policy) -> bool:
    """On many rows it pays only with kernels."""
    return has_llama_block(policy.text_config) and kernels.work(policy.device, policy.dtype)


def scoring_forwards(policy: Policy) -> Forwards:
    """Stand-ins that can be differentiated, for the blocks that fit."""
    if not is_used_to_score(policy):
        return {}

    def fused(*layers: Any) -> Linear:
        is_plain = all(type(x) is nn.Linear and "forward" not in vars(x) for x in layers)
        kinds = {(x.weight.dtype, x.bias is None) for x in layers if is_plain}
        if policy.dtype != torch.float32 and [dtype for dtype, _ in kinds] == [torch.float32]:
            return partial(policy.working.product, layers)
        if len(layers) == 1:
            return lambda inputs: layers[0](inputs).to(policy.dtype)
        return lambda inputs: torch.cat([x(inputs).to(policy.dtype) for x in layers], dim=-1)

    return {
        layer: Block(layer, policy.dtype, fused)
        for layer in text_model(policy.model).layers
        if fits(layer, policy.text_config, lambda part: hasattr(part, "in_features"))
    }
