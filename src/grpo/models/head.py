"""The output layer, which the fast path applies itself."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from grpo.models import amx
from grpo.models.families import logit_cap
from grpo.models.policy import Policy
from grpo.models.quantization import is_narrow, pieces, project, project_back

CENTRE_ROWS = 256
CACHED_VALUES = 2**18  # in float32, they stay in the CPU's cache


@dataclass(frozen=True)
class Head:
    """Softmax ignores an offset that all logits share, but it would use up bfloat16's few digits.

    GPT-2's logits lie near -100, where bfloat16 counts in halves. So the offset is taken out: from
    the weights if they must be copied anyway, and else within the product, before it is rounded.
    """

    weight: Tensor  # [V, H], without a gradient
    centre: Tensor | None  # [H]: a typical row, whose logit is taken from all
    cap: float | None  # a soft cap, which does depend on the offset
    as_stored: bool = False  # the weight is the model's own narrow one, and must not be copied

    @classmethod
    def of(cls, policy: Policy) -> Self:
        return policy.working.get("head", lambda: cls._made_from(policy))

    @classmethod
    def _made_from(cls, policy: Policy) -> Self:
        weight, centre = policy.model.get_output_embeddings().weight.detach(), None
        cap = logit_cap(policy.text_config)
        if policy.dtype != torch.float32 and not cap:
            centre = weight[:: max(1, len(weight) // CENTRE_ROWS)].float().mean(dim=0)
        if not is_narrow(weight):
            if centre is None:
                return cls(weight.to(policy.dtype), None, cap)
            copy = torch.empty_like(weight, dtype=policy.dtype)
            rows = max(1, CACHED_VALUES // weight.shape[1])
            for piece, place in zip(weight.split(rows), copy.split(rows), strict=True):
                torch.sub(piece, centre, out=place)
            return cls(copy, None, cap)
        if centre is not None and weight.dtype == policy.dtype:
            return cls(weight, centre.to(policy.dtype), cap, as_stored=True)
        return cls(weight, None, cap, as_stored=True)

    def logits(self, hidden: Tensor) -> Tensor:
        """[N, H], at the policy's precision -> [N, V] in float32"""
        if self.is_on_amx(hidden.dtype):  # whose sums are float32, with digits to spare
            return self.capped(amx.product(hidden, self.weight.T, torch.float32))
        if self.centre is None:
            return self.capped(project(hidden, self.weight))
        return self.capped(torch.addmm(self.offset(hidden)[:, None], hidden, self.weight.T))

    def back(self, grad: Tensor, hidden: Tensor, weight_grad: Tensor | None) -> Tensor:
        """From the float32 gradient of the uncapped logits to `hidden`'s. It adds the weight's."""
        if self.is_on_amx(hidden.dtype):
            if weight_grad is not None:
                amx.product(grad.T, hidden, torch.float32, onto=weight_grad)
            return amx.product(grad, self.weight, hidden.dtype)
        grad = grad.to(hidden.dtype)
        if weight_grad is not None and hidden.dtype == torch.float32:
            weight_grad.addmm_(grad.T, hidden)
        elif weight_grad is not None:
            # The product is bfloat16, but the sum over chunks must not be.
            blocks = pieces(weight_grad)
            for block, part in zip(blocks, grad.split(len(blocks[0]), dim=1), strict=True):
                block += part.T @ hidden
        return project_back(grad, self.weight)

    def is_on_amx(self, dtype: torch.dtype) -> bool:
        return self.weight.dtype == dtype and amx.works(self.weight.device, dtype)

    def offset(self, hidden: Tensor) -> Tensor:
        """[N]: what to add to all the logits of a row."""
        return hidden.new_zeros(len(hidden)) if self.centre is None else -(hidden @ self.centre)

    def capped(self, logits: Tensor) -> Tensor:
        return logits.float().div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits.float()
