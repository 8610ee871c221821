"""The operators that differ by device. These use torch alone, and are the oracle of the others.

A faster kernel is a method of a subclass, in cpu/ or cuda/. No other code asks which one it has.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from grpo.models.layers import Forwards
from grpo.models.policy import PolicyModel
from grpo.models.quantization import Linear, pieces
from grpo.ops.attention import Attend, Indices, PrefixTree, TreeAttention, paged_attention

# (hidden [N, H] in float32, cos and sin [N, D], the attention) -> [N, H]
RunBlocks = Callable[[Tensor, Tensor, Tensor, Attend], Tensor]
# The forward pass for one new token in each row: (the attention) -> the logits
DecodeStep = Callable[[Attend], Tensor]


class Graphs(Protocol):
    failure: str  # why this model cannot be captured, once that is known

    def capture(self, step: DecodeStep) -> DecodeStep:
        """`step`, in few launches. It must read its inputs from tensors that stay in place.

        Each call may overwrite the result of any earlier one.
        """


class Backend:
    has_kernels = False  # for a block's small operators, so that our Llama block pays in training
    static_shapes = True  # decoding pads to a few shapes: graphs need that, and MPS compiles each
    sparse_gradients = False  # for a tied embedding: quicker than a dense table of mostly zeros
    least_block = 64  # nodes in a block of tree attention
    paged_attention = staticmethod(paged_attention)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        """`dtype` is that of the matrix products."""
        self.device, self.dtype = device, dtype
        self.notes: list[str] = []  # for the user: what it could not use, and why

    @classmethod
    def is_available(cls, device: torch.device, dtype: torch.dtype) -> bool:
        return True

    # Attention

    def tree_attention(
        self, policy: PolicyModel, tree: PrefixTree, queries: Indices | None = None
    ) -> Attend:
        return TreeAttention(policy, tree, queries, self.sdpa, self.least_block)

    def sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        scale: float,
        low_memory: bool,
    ) -> Tensor:
        """One block of tree attention: [K, F, queries, D] on [K, 1, keys, D]."""
        # CUDA's kernel for masks needs a key head for each query head, and misreads the mask if
        # they are views with a stride of 0 (pytorch 191937).
        key, value = (part.repeat(1, query.shape[1], 1, 1) for part in (key, value))
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)

    # Matrix products

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return nn.functional.linear(inputs, weight, bias)

    def matmul(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        """a @ b, in `dtype` if that is free, and otherwise in the backend's own."""
        return a.to(self.dtype) @ b

    def add_matmul(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        """total += a @ b. The product may be bfloat16, but the sum is float32."""
        if self.dtype == torch.float32:
            total.addmm_(a, b)
            return
        blocks = pieces(total)
        for block, part in zip(blocks, a.split(len(blocks[0])), strict=True):
            block += part.to(self.dtype) @ b

    def logits(self, weight: Tensor, centre: Tensor | None, hidden: Tensor) -> Tensor:
        """hidden @ weight.T, less any offset for each row that saves digits. See `Head`."""
        if centre is None:
            return hidden @ weight.T
        return torch.addmm(-(hidden @ centre)[:, None], hidden, weight.T)

    # The same for decoding, where a few rows meet the same weights again and again

    def prepared_linear(self, weight: Tensor, bias: Tensor | None, in_place: bool) -> Linear:
        """It may copy the weight into a faster layout, unless `in_place`."""
        bias = None if bias is None else bias.to(self.dtype)
        return partial(self.linear, weight=weight.to(self.dtype), bias=bias)

    def prepared_logits(self, weight: Tensor, centre: Tensor | None, in_place: bool) -> Linear:
        return partial(self.logits, weight, centre)

    def fused_blocks(self, blocks: Sequence[Any]) -> RunBlocks | None:
        """A kernel for these Llama blocks, which have prepared linear layers, if there is one."""
        return None

    def graphs(self) -> Graphs | None:
        """For one model, if the device has them."""
        return None

    # A block's small operators

    def add(self, hidden: Tensor, change: Tensor, share: float) -> Tensor:
        """[N, H] in float32, plus a share of a change."""
        return hidden.add(change, alpha=share)

    def rms_norm(self, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Over the last axis, in float32. The result is in the backend's dtype."""
        normed = nn.functional.rms_norm(inputs.float(), weight.shape, weight.float(), eps)
        return normed.to(self.dtype)

    def rotate(self, heads: Tensor, turned: int, cos: Tensor, sin: Tensor) -> Tensor:
        """RoPE on the first `turned` of [N, heads, D]. `cos` and `sin` are [N, D]."""
        own, rest = heads.tensor_split([turned], dim=1)
        first, second = own.chunk(2, dim=-1)
        own = torch.addcmul(own * cos[:, None], torch.cat([-second, first], dim=-1), sin[:, None])
        return torch.cat([own.to(heads.dtype), rest], dim=1)

    def silu_gated(self, gate_up: Tensor) -> Tensor:
        """[N, 2 * I] -> [N, I]"""
        gate, up = gate_up.chunk(2, dim=-1)
        return nn.functional.silu(gate) * up

    def vision_forwards(self, block: nn.Module) -> Forwards:
        """Faster forwards, without a gradient, for a block of a vision tower and its layers."""
        return {}
