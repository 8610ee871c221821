"""The backend for CUDA: torch's own attention kernels, and graphs for decoding."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from grpo.errors import describe
from grpo.models.memory import is_out_of_memory
from grpo.models.policy import PolicyModel, attention_kernels
from grpo.ops.attention import Attend, Indices, PrefixTree, Rule, build_tree
from grpo.ops.backend import Backend, Graphs
from grpo.ops.cuda.graphs import CudaGraphs

MAX_FLEX_ERROR = 0.05  # relative; bfloat16 rounding is about 0.005
CHECKED_LENGTHS = 150, 260  # of a prompt. The second compiles the kernels that later trees use.


class CudaBackend(Backend):
    least_block = 1024  # a call costs more than the masked pairs of a larger block

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._flex_works: dict[tuple[Any, ...], bool] = {}  # by the kind of layer

    @classmethod
    def is_available(cls, device: torch.device, dtype: torch.dtype) -> bool:
        return device.type == "cuda"

    def tree_attention(
        self, policy: PolicyModel, tree: PrefixTree, queries: Indices | None = None
    ) -> Attend:
        """FlexAttention trains in bfloat16. A prefill or float32 would not repay compiling it."""
        in_blocks = super().tree_attention(policy, tree, queries)
        if queries is not None or self.dtype != torch.bfloat16:
            return in_blocks
        from grpo.ops.cuda.flex import FlexTreeAttention

        flex = FlexTreeAttention(tree, self.device, self.dtype)

        def attend(rule: Rule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if (kind := (*query.shape[1:], rule.scale, rule.cap)) not in self._flex_works:
                self._flex_works[kind] = self._check_flex(policy, rule, query.shape[1:])
            return (flex if self._flex_works[kind] else in_blocks)(rule, query, key, value)

        return attend

    def sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        scale: float,
        low_memory: bool,
    ) -> Tensor:
        with attention_kernels(self.device):  # the backward pass may run this again
            return super().sdpa(query, key, value, mask, scale, low_memory)

    def graphs(self) -> Graphs | None:
        return CudaGraphs(self.device)

    def _check_flex(self, policy: PolicyModel, rule: Rule, heads: torch.Size) -> bool:
        """It needs Triton and a compiler, and not every size of head fits every card."""
        from grpo.ops.cuda.flex import FlexTreeAttention

        draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        rule = rule._replace(window=200)
        try:
            for length in CHECKED_LENGTHS:
                tree = build_tree([(0,) * length + (n,) * 70 for n in (1, 2)])
                shapes = [(len(tree.tokens), *heads), *[(len(tree.tokens), heads[0], heads[2])] * 2]
                inputs = [draw(shape).to(self.device, self.dtype) for shape in [*shapes, shapes[0]]]
                attends = (
                    FlexTreeAttention(tree, self.device, self.dtype),
                    super().tree_attention(policy, tree),
                )
                flex, blocks = (_with_gradients(each, rule, *inputs) for each in attends)
                if length == CHECKED_LENGTHS[-1]:
                    with torch.no_grad():  # as for the reference, which takes another kernel
                        flex.append(attends[0](rule, *inputs[:3]).float())
                    blocks.append(blocks[0])
                for ours, theirs in zip(flex, blocks, strict=True):
                    if not (ours - theirs).norm() <= MAX_FLEX_ERROR * theirs.norm():
                        raise ValueError("it disagrees with SDPA")
        except Exception as error:  # torch's compiler has many kinds
            if is_out_of_memory(error):
                raise
            cause = describe(error).splitlines()[0]
            self.notes.append(
                f"Attention runs in SDPA blocks, since FlexAttention failed: {cause:.300}"
            )
            return False
        return True


def _with_gradients(attend: Attend, rule: Rule, *inputs: Tensor) -> list[Tensor]:
    """The output and the gradients of query, key and value. The last input is the output's."""
    # The caller may be in a checkpointed block, whose hooks count the tensors that are saved.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        leaves = [each.detach().requires_grad_() for each in inputs[:3]]
        output = attend(rule, *leaves)
        found = [output.detach(), *torch.autograd.grad(output, leaves, inputs[3])]
    return [each.float() for each in found]
