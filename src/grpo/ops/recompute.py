"""Keep less for the backward pass, by computing cheap tensors again from those that are kept.

It reads the autograd graph and not the model's code, so it works for any family. In a Llama block
it drops the outputs of the norms and of the activation, and the gated product: about half.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu
from torch.utils.checkpoint import checkpoint

Compute = Callable[[], Tensor]


def recomputing() -> AbstractContextManager[None]:
    """Within this, autograd saves a function in place of a tensor that is cheap to get again."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, lambda compute: compute())


def without_keeping(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, which keeps only its inputs and runs again in the backward pass."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    output: Tensor = checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    return output


def _pack(saved: Tensor) -> Compute:
    whole = saved if saved._base is None else saved._base  # `saved` may be a view
    unchanged = whole._version == 0 and whole.is_contiguous() and whole.dtype == saved.dtype
    if not (unchanged and (compute := _from_its_inputs(whole.grad_fn, whole.output_nr))):
        kept = saved.detach()  # an output that its own node holds would never be freed
        return kept.detach
    view = saved.shape, saved.stride(), saved.storage_offset()
    return lambda: compute().contiguous().as_strided(*view)


def _from_its_inputs(node: Any, output: int) -> Compute | None:
    """For operators that save their inputs anyway. The result must not hold on to the output."""
    match type(node).__name__:
        case "MulBackward0" if all(source for source, _ in node.next_functions):
            return lambda: node._saved_self * node._saved_other  # each is saved for the other
        case "SiluBackward0":
            return lambda: silu(node._saved_self)
        case "GeluBackward0":
            return lambda: gelu(node._saved_self, approximate=node._saved_approximate)
        case "_NormBackward" | "_GatedBackward":  # in models/kernels.py
            return lambda: node.again(*node.saved_tensors, *node.options)
        case "GatherRowsBackward":
            return lambda: node.saved_tensors[0].index_select(0, node.places[output])
    return None


class GatherRows(torch.autograd.Function):
    """`whole.index_select(0, rows)` for each of `places`, with copies that need not be kept.

    With separate calls, the backward pass would also fill a whole gradient for each of them.
    """

    @staticmethod
    def forward(ctx: Any, whole: Tensor, places: list[Tensor]) -> tuple[Tensor, ...]:
        ctx.shape, ctx.places = whole.shape, places
        ctx.save_for_backward(whole)
        return tuple(whole.index_select(0, rows) for rows in places)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        total = grads[0].new_zeros(ctx.shape, dtype=torch.float32)  # a row may have many readers
        for rows, grad in zip(ctx.places, grads, strict=True):
            total.index_add_(0, rows, grad.float())
        return total, None
