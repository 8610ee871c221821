"""AdamW as transformers' Trainer sets it up, and a way to undo a part of its step."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from grpo.models.policy import PolicyModel

_NOT_DECAYED = re.compile(r"bias|(layer|rms)norm|(^|[._])norm($|\.)", re.IGNORECASE)


@dataclass(frozen=True)
class OptimizerSettings:
    betas: tuple[float, ...] = (0.9, 0.999)
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0  # 0: no clipping


def make_optimizer(policy: PolicyModel, settings: OptimizerSettings) -> torch.optim.AdamW:
    """Its rate is set before each step. Biases and norms do not decay."""
    norms = [module for module in policy.model.modules() if isinstance(module, nn.LayerNorm)]
    in_norms = {weight for norm in norms for weight in norm.parameters()}
    by_decay: dict[float, list[nn.Parameter]] = {}
    for name, weight in policy.trainable().items():
        decays = not (_NOT_DECAYED.search(name) or weight in in_norms)
        by_decay.setdefault(settings.weight_decay * decays, []).append(weight)
    groups = [{"params": weights, "weight_decay": decay} for decay, weights in by_decay.items()]
    groups = groups or [{"params": []}]  # a frozen model
    betas: Any = settings.betas
    return torch.optim.AdamW(groups, betas=betas, eps=settings.epsilon, fused=True)


@torch.no_grad()
def take_back(optimizer: torch.optim.AdamW, share: float) -> None:
    """Undo a share of AdamW's last step. Its moments give that step, so no copy is needed."""
    for group in optimizer.param_groups:
        lr, decay, (beta1, beta2) = group["lr"], group["weight_decay"], group["betas"]
        for weight in group["params"]:
            state = optimizer.state[weight]
            step = int(state["step"])
            root = (state["exp_avg_sq"] / (1 - beta2**step)).sqrt_().add_(group["eps"])
            weight.addcdiv_(state["exp_avg"], root, value=share * lr / (1 - beta1**step))
            if decay:
                weight.mul_(1 + share * lr * decay)  # exact to first order in the rate
