"""Scored groups to optimiser steps. The loss is the core's own code, run on torch."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo.core.objective import Objective
from grpo.core.weights import KL
from grpo.model.paths import ComputePath
from grpo.model.policy import Policy
from grpo.records import Group, Rollout
from grpo.trainer.placement import Replicas

MAX_GRAD_NORM = 1.0
IDLE = [Rollout((0,), (0,), (0.0,), truncated=True)]  # the least that makes a pass
TOKEN_MEANS = ("kl", "clip_fraction", "clip_fraction_low", "clip_fraction_high")


@dataclass
class Pass:
    """Whole answers that go through the model together.

    Its tensors are float64 on the CPU: they are small, and not every device has float64.
    """

    rollouts: list[Rollout]
    advantages: Tensor  # [B]
    weights: Tensor  # [B, T, 3], from the whole batch, and 0 on padding
    ref_logp: Tensor | None  # [B, T]
    old_logp: Tensor | None = None  # [B, T], known once the first update has run


@dataclass(frozen=True)
class Plan:
    """A batch, ready for its updates."""

    passes: list[Pass]  # of this process
    advantages: list[float]  # of every answer, with or without a pass
    tokens: int  # that count in the loss
    idle_passes: int = 0


@dataclass
class UpdateStats:
    """Sums over the passes and updates of one batch."""

    loss: float = 0.0
    token_sums: dict[str, float] = field(default_factory=lambda: dict.fromkeys(TOKEN_MEANS, 0.0))
    ratio_min: float = math.inf
    ratio_max: float = -math.inf
    sampler_gap: float = 0.0  # of the first update only
    scored_tokens: int = 0  # the same
    grad_norms: list[float] = field(default_factory=list)  # one for each update, before clipping
    optimizer_seconds: float = 0.0

    def join(self, other: "UpdateStats") -> None:
        """Add another process's passes."""
        self.loss += other.loss
        self.token_sums = {k: total + other.token_sums[k] for k, total in self.token_sums.items()}
        self.ratio_min = min(self.ratio_min, other.ratio_min)
        self.ratio_max = max(self.ratio_max, other.ratio_max)
        self.sampler_gap += other.sampler_gap
        self.scored_tokens += other.scored_tokens


class Learner:
    def __init__(
        self, placement: Replicas, path: ComputePath, objective: Objective, lr: float
    ) -> None:
        self.placement, self.path, self.objective = placement, path, objective
        self.policy, self.reference = placement.policy, placement.reference
        self.world, self.parameters = placement.world, list(self.policy.trainable().values())
        self.optimizer = torch.optim.AdamW(self.parameters, lr=lr, weight_decay=0.0, fused=True)

    def learn(
        self, plan: Plan, updates: int, before_update: Callable[[], None] = lambda: None
    ) -> UpdateStats:
        """Take `updates` optimiser steps, each on the whole batch."""
        stats = UpdateStats()
        for _ in range(updates):
            for part in plan.passes:
                self.backward(part, stats)
            for _ in range(plan.idle_passes):
                self._idle_backward()
            before_update()
            start = time.perf_counter()
            stats.grad_norms.append(self._step())
            stats.optimizer_seconds += time.perf_counter() - start
        total, *others = self.world.gather(stats)
        for other in others:
            total.join(other)
        return total

    @torch.no_grad()
    def plan(self, groups: Sequence[Group], max_new_tokens: int, skip: bool = True) -> Plan:
        """Take the advantages and weights from the whole batch, and cut it into passes."""
        objective, size = self.objective, len(groups[0].answers)
        rollouts = [answer.rollout for group in groups for answer in group.answers]
        lengths = np.array([len(rollout.answer_ids) for rollout in rollouts])
        mask = torch.from_numpy(np.arange(lengths.max()) < lengths[:, None]).double()
        entropy, kl, known_ref_logp = self._survey(rollouts, size, mask)

        advantages = advantages_of(groups, objective, max_new_tokens, kl)
        truncated = torch.tensor([rollout.truncated for rollout in rollouts])
        weights = objective.weights(mask, truncated=truncated, entropy=entropy, group_size=size)
        counts = (weights[..., KL] > 0).sum(dim=1).tolist()
        # A row with no gradient needs no pass. The weights above still count it.
        always = not skip or _has_gradient_without_advantage(objective)
        needed = [i for i, count in enumerate(counts) if count and (always or advantages[i])]

        passes, (parts, idle) = [], self._cut(rollouts, needed, size)
        for rows in parts:
            part, width = [rollouts[i] for i in rows], max(lengths[rows])
            ref_logp = None if known_ref_logp is None else known_ref_logp[rows, :width]
            if self.reference and ref_logp is None:
                ref_logp = self._score(self.reference, part)[0]
            part_advantages = torch.tensor([advantages[i] for i in rows], dtype=torch.float64)
            passes.append(Pass(part, part_advantages, weights[rows, :width], ref_logp))
        for _ in range(idle):
            if self.reference and known_ref_logp is None:
                self._score(self.reference, IDLE)
        return Plan(passes, advantages, sum(counts), idle)

    @torch.enable_grad()
    def backward(self, part: Pass, stats: UpdateStats) -> None:
        """Add this pass's share of the loss to the gradient."""
        logp, entropy = self._score(self.policy, part.rollouts, bool(self.objective.entropy_coef))
        mask = part.weights[..., KL] > 0
        recorded = [torch.tensor(r.sampler_logp, dtype=torch.float64) for r in part.rollouts]
        sampler_logp = pad_sequence(recorded, batch_first=True)
        if part.old_logp is None:  # the weights have not moved since they sampled these answers
            part.old_logp = logp.detach()
            stats.sampler_gap += (part.old_logp - sampler_logp).abs().sum().item()
            stats.scored_tokens += int(mask.sum())
        inputs = logp, part.old_logp, part.ref_logp, part.advantages, mask
        loss = self.objective.loss(
            *inputs, weights=part.weights, entropy=entropy, sampler_logp=sampler_logp
        )
        loss.backward()

        stats.loss += loss.item()
        found = {name: float(value) for name, value in self.objective.diagnostics(*inputs).items()}
        for name in found.keys() & TOKEN_MEANS:
            stats.token_sums[name] += found[name] * int(mask.sum())
        stats.ratio_min = min(stats.ratio_min, found["ratio_min"])
        stats.ratio_max = max(stats.ratio_max, found["ratio_max"])

    def clip_gradient(self) -> float:
        """Add it up over the processes, and clip it. The result is its norm before."""
        gradients = []
        for parameter in self.parameters:
            # AdamW treats no gradient unlike a zero one, and a skipped pass stands for zero.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        self.placement.all_reduce(gradients)
        return torch.nn.utils.clip_grad_norm_(self.parameters, MAX_GRAD_NORM).item()

    def _cut(
        self, rollouts: Sequence[Rollout], rows: Sequence[int], group_size: int
    ) -> tuple[list[list[int]], int]:
        """(this process's share of `rows` as passes, its idle passes). Groups are dealt whole."""
        groups = [list(members) for _, members in groupby(rows, lambda row: row // group_size)]
        costs = [
            len(rollouts[group[0]].prompt_ids) + sum(len(rollouts[i].answer_ids) for i in group)
            for group in groups
        ]
        own = [row for place in self.world.balanced_share(costs) for row in groups[place]]
        parts = [[own[i] for i in part] for part in self.path.passes([rollouts[i] for i in own])]
        return parts, self.placement.idle_passes(len(parts))

    def _survey(
        self, rollouts: Sequence[Rollout], group_size: int, mask: Tensor
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """(entropy [B, T], KL [B], ref_logp [B, T]), for the objectives that need them first."""
        wants_entropy, wants_kl = self.objective.entropy_quantile < 1, self.objective.kl_in_reward
        if not (wants_entropy or wants_kl):
            return None, None, None
        found = mask.new_zeros(3, *mask.shape)
        parts, idle = self._cut(rollouts, range(len(rollouts)), group_size)
        for rows in parts + [[]] * idle:
            part = [rollouts[i] for i in rows] or IDLE
            logp, entropy = self._score(self.policy, part, wants_entropy)
            ref_logp = self._score(self.reference, part)[0] if wants_kl and self.reference else None
            for table, values in zip(found, (logp, entropy, ref_logp), strict=True):
                if rows and values is not None:
                    table[rows, : logp.shape[1]] = values
        logp, entropy, ref_logp = torch.stack(self.world.gather(found)).sum(dim=0)
        if not wants_kl:
            return entropy, None, None
        return entropy, (logp - ref_logp).sum(dim=1), ref_logp

    @torch.enable_grad()
    def _idle_backward(self) -> None:
        (0 * self._score(self.policy, IDLE)[0].sum()).backward()

    def _score(
        self, policy: Policy, rollouts: Sequence[Rollout], with_entropy: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        run, path = self.placement.run, self.path
        if not with_entropy:
            return run(policy, lambda: path.logp(policy, rollouts)).cpu().double(), None
        logp, entropy = run(policy, lambda: path.logp_and_entropy(policy, rollouts))
        return logp.cpu().double(), entropy.cpu().double()

    def _step(self) -> float:
        """Apply the gradient unless it is not finite, and return its norm."""
        if math.isfinite(norm := self.clip_gradient()):
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm


def advantages_of(
    groups: Sequence[Group], objective: Objective, max_new_tokens: int, kl: Tensor | None = None
) -> list[float]:
    """One for each answer. An unscored answer stays out of the baseline, and gets 0."""
    rewards = np.array([[[*a.rewards.values()] for a in g.answers] for g in groups], np.float64)
    lengths = np.array([[len(a.rollout.answer_ids) for a in g.answers] for g in groups])
    cost = None if kl is None else kl.numpy().reshape(lengths.shape)
    advantages = objective.advantages(rewards, lengths=lengths, max_length=max_new_tokens, kl=cost)
    return [float(advantage) for advantage in advantages.ravel()]


def _has_gradient_without_advantage(objective: Objective) -> bool:
    """Asked of the objective itself, off-policy, so that a new surrogate needs no entry here."""
    if objective.beta or objective.entropy_coef:
        return True
    logp, old_logp = np.array([[-1.0]]), np.array([[-1.1]])
    extras = {"weights": np.ones((1, 1, 3)), "truncated": [False], "sampler_logp": old_logp}
    return bool(objective.loss_and_grad(logp, old_logp, None, [0.0], [[1]], **extras)[1].any())
