"""AdamW as transformers' Trainer sets it up, and its learning rate: a schedule and a KL bound."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from grpo.models.policy import PolicyModel

MAX_KL = 0.1  # of one update: the mean k3 over its sampled tokens
MAX_GROWTH = 1.25  # of the rate, from one update to the next
MAX_CUT, ATTEMPTS = 10, 6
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


@dataclass(frozen=True)
class RateSchedule:
    """The share of the peak rate at each optimiser step, as transformers' schedulers give it."""

    kind: str
    total: int  # optimiser steps, as are the next three
    rises_from: int
    peaks_at: int
    falls_from: int
    top: float  # the share from which it falls
    floor: float  # and to which

    def share(self, done: int) -> float:
        if done < self.peaks_at:
            return (done - self.rises_from) / (self.peaks_at - self.rises_from)
        gone = (done - self.falls_from) / (self.total - self.falls_from)
        left = {"constant": 1, "linear": 1 - gone, "cosine": (1 + math.cos(math.pi * gone)) / 2}
        return self.floor + (self.top - self.floor) * left[self.kind]


@dataclass
class TrustRegion:
    """The default learning rate: as high as it can be while each update changes the policy little.

    No constant suits every model. Adam's first steps move each weight by the whole rate, and the
    rate that one model needs can ruin another of the same size in two steps.
    """

    scale: float = 1.0  # the share of the scheduled rate that the next update starts with

    def enforce(
        self, measure: Callable[[], float], take_back: Callable[[float], None]
    ) -> tuple[float, float]:
        """Shorten the update that was just made. (the share of it that is kept, its KL)

        `measure` gives its KL as it stands, and `take_back` undoes a share of the whole update.
        """
        kept, kl = 1.0, measure()
        for _ in range(ATTEMPTS):
            if kl <= MAX_KL:
                break
            shorter = kept * _towards_target(kl)
            take_back(kept - shorter)
            kept, kl = shorter, measure()
        self.scale = min(1.0, self.scale * kept * min(MAX_GROWTH, max(1, _towards_target(kl))))
        return kept, kl


def _towards_target(kl: float) -> float:
    """A factor for the update's length. KL goes with its square, and the aim is half the limit."""
    if not math.isfinite(kl):
        return 1 / MAX_CUT
    return max(1 / MAX_CUT, math.sqrt(MAX_KL / 2 / kl)) if kl > 0 else math.inf
