"""AdamW and its learning rate, as transformers' Trainer sets them up."""

import math
import re
from typing import Any

import torch
from torch import nn

from grpo.config import Config
from grpo.model.policy import Policy

_NOT_DECAYED = re.compile(r"bias|(layer|rms)norm|(^|[._])norm($|\.)", re.IGNORECASE)


def make_optimizer(policy: Policy, config: Config) -> torch.optim.AdamW:
    """Its rate is set before each step. Biases and norms do not decay."""
    norms = [module for module in policy.model.modules() if isinstance(module, nn.LayerNorm)]
    in_norms = {weight for norm in norms for weight in norm.parameters()}
    by_decay: dict[float, list[nn.Parameter]] = {}
    for name, weight in policy.trainable().items():
        decays = not (_NOT_DECAYED.search(name) or weight in in_norms)
        by_decay.setdefault(config.weight_decay * decays, []).append(weight)
    groups = [{"params": weights, "weight_decay": decay} for decay, weights in by_decay.items()]
    betas: Any = tuple(config.adam_betas)
    return torch.optim.AdamW(groups, betas=betas, eps=config.adam_epsilon, fused=True)


def learning_rates(config: Config, step: int) -> list[float]:
    """One for each optimiser step within `step`, which counts from 1."""
    each = config.updates_per_batch * config.mini_batches
    total, warmup = config.steps * each, config.warmup_steps
    rising = math.ceil(round(warmup * (each if warmup >= 1 else total), 9))

    def share(done: int) -> float:
        if done < rising:
            return done / rising
        gone = (done - rising) / (total - rising)
        left = {"constant": 1, "linear": 1 - gone, "cosine": (1 + math.cos(math.pi * gone)) / 2}
        return config.min_lr_share + (1 - config.min_lr_share) * left[config.lr_schedule]

    return [(config.lr or 0) * share(done) for done in range((step - 1) * each, step * each)]
