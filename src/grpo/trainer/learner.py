"""From groups to optimiser steps. The loss is the core's own code, run on torch tensors."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpo.core.loss import k3
from grpo.core.objective import KL, Objective
from grpo.models.policy import Policy
from grpo.ops.scorer import Scorer, TokenScores, by_episode, sampler_logp
from grpo.ops.tree import count_nodes
from grpo.records import Episode, Group, episodes_of
from grpo.trainer.batch import FILLER, Batch, MicroBatch, group_of_each_row, split_groups
from grpo.trainer.method import WholeLoss
from grpo.trainer.metrics import OptimStats, UpdateStats
from grpo.trainer.optimizer import OptimizerSettings, make_optimizer, take_back
from grpo.trainer.placement import Replicas
from grpo.trainer.trust_region import MAX_KL, TrustRegion

MEASURED_GROUPS = 4  # on which an update's KL is measured, unless it is tiny on the first


class Learner:
    """Trains the policy: it holds the weights, the frozen reference and the optimiser."""

    def __init__(self, placement: Replicas, scorer: Scorer, settings: OptimizerSettings) -> None:
        self.placement, self.scorer = placement, scorer
        self.policy, self.reference = placement.policy, placement.reference
        self.world, self.parameters = placement.world, list(self.policy.trainable().values())
        self.optimizer = make_optimizer(self.policy, settings)
        self._max_grad_norm = settings.max_grad_norm
        self._latest: tuple[Batch, UpdateStats] | None = None  # of `forward_backward`

    @torch.no_grad()
    def prepare(
        self,
        groups: Sequence[Group],
        objective: Objective,
        policy_version: int = 0,
        mini_batches: int = 1,
        loss_fn: WholeLoss | None = None,
    ) -> Batch:
        """Compute what needs no gradient. `policy_version` is that of the weights as they are."""
        episodes, parts = episodes_of(groups), split_groups(groups, mini_batches)
        lengths = torch.tensor([episode.length for episode in episodes])
        mask = (torch.arange(int(lengths.max())) < lengths[:, None]).double()
        rows = [row for row, episode in enumerate(episodes) if episode.turns]

        logp = entropy = None
        needs_entropy = objective.entropy_quantile < 1
        if needs_entropy or objective.kl_in_reward or len(parts) > 1:
            logp, entropy = self._score_rows(self.policy, groups, rows, needs_entropy)
        truncated = torch.tensor([episode.truncated for episode in episodes])
        weights = torch.empty(*mask.shape, 3, dtype=torch.float64)
        for own_groups, own in parts:
            sizes = [len(group.episodes) for group in groups[own_groups]]
            weights[own] = objective.weights(
                mask[own],
                truncated=truncated[own],
                entropy=None if entropy is None else entropy[own],
                group_size=sizes[0] if len(set(sizes)) == 1 else sizes,
            )

        # A turn from today's weights gets its old_logp from the first update, at no cost, unless
        # that is on another mini-batch. For older weights, the sampler's record is all there is.
        recorded, stale = sampler_logp(episodes), _stale_tokens(episodes, policy_version)
        old_logp = torch.where(stale, recorded, torch.nan)
        if logp is not None:
            later = slice(parts[0][1].stop, None)
            old_logp[later] = recorded.where(stale, logp)[later]

        ref_logp = kl = None
        if self.reference and (objective.beta or loss_fn):
            rows = rows if objective.kl_in_reward else _rows_in_loss(weights)
            ref_logp = self._score_rows(self.reference, groups, rows).logp
            if objective.kl_in_reward and logp is not None:
                kl = (recorded.where(stale, logp) - ref_logp).sum(dim=1).numpy()
        return Batch(
            groups,
            objective,
            loss_fn,
            kl,
            weights,
            ref_logp,
            sampler_logp=recorded,
            old_logp=old_logp,
            latest_logp=torch.full_like(old_logp, torch.nan),
            parts=len(parts),
        )

    @torch.enable_grad()
    def forward_backward(
        self, batch: Batch, advantages: NDArray[np.float64], skip_zeros: bool = True
    ) -> UpdateStats:
        """Add the gradient of the loss to the parameters' `grad`, one micro-batch at a time.

        Each token's weight comes from the whole batch, so the sum does not depend on the cut.
        `advantages` is [B]. With `skip_zeros`, a row whose gradient must be 0 is not computed.
        """
        by_row, rows = torch.from_numpy(advantages), _rows_in_loss(batch.weights)
        if batch.loss_fn:
            stats = self._accumulate_whole(batch.loss_fn, batch, by_row, rows)
        else:
            if skip_zeros and not _has_gradient_without_advantage(batch.objective):
                rows = [row for row in rows if by_row[row]]
            own = UpdateStats(trained_tokens=int(batch.mask.sum()))
            for micro_batch in self._split(batch.groups, rows):
                self._backward(batch, by_row, micro_batch, own)
            stats = UpdateStats.total(self.world.gather(own))
        self._latest = batch, stats
        return stats

    def optim_step(self, lr: float, trust_region: TrustRegion | None = None) -> OptimStats:
        """Clip the gradient, apply it unless it is not finite, and clear it.

        With a `trust_region`, `lr` is only the most that it uses. The step's KL is then measured
        on the batch of the latest `forward_backward`.
        """
        latest, self._latest = self._latest, None
        if trust_region and latest and not latest[1].scored_tokens:
            self._note_logp(latest[0])  # with no gradient, AdamW's momentum still moves the weights
        self.placement.weights_change()
        lr *= trust_region.scale if trust_region else 1
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        if is_finite := math.isfinite(grad_norm := self.clip_gradient()):
            self.optimizer.step()
        self.optimizer.zero_grad()
        if not (trust_region and latest and is_finite and lr):
            return OptimStats(grad_norm, lr)
        kept, kl = trust_region.enforce(partial(self._update_kl, latest[0]), self._take_back)
        return OptimStats(grad_norm, lr * kept, kl)

    @torch.no_grad()
    def start_afresh(self) -> None:
        """Make the policy as it is the reference, and forget the optimiser's moments."""
        self.optimizer.state.clear()
        if self.reference:
            for name, weight in self.policy.trainable().items():
                self.reference.model.get_parameter(name).copy_(weight)

    @torch.no_grad()
    def _note_logp(self, batch: Batch) -> None:
        rows = _rows_in_loss(batch.weights)[: len(batch.groups[0].episodes)]
        batch.latest_logp[rows] = self._score_rows(self.policy, batch.groups, rows).logp[rows]

    @torch.no_grad()
    def _update_kl(self, batch: Batch) -> float:
        """From the policy before the latest update to the present one, on a few of its groups."""
        before = torch.stack(self.world.gather(batch.latest_logp)).nanmean(dim=0)
        scored = (~before[:, 0].isnan()).nonzero()[:, 0].tolist()
        group_of = group_of_each_row(batch.groups)
        # Groups with a signal come first, since they move the most.
        groups = sorted({group_of[row] for row in scored}, key=lambda g: (batch.groups[g].tied, g))
        kl = torch.zeros(0)
        for part in (groups[:1], groups[1:MEASURED_GROUPS]):
            if not part or (len(kl) and kl.mean() < MAX_KL / 10):
                break
            rows = [row for row in scored if group_of[row] in part]
            now = self._score_rows(self.policy, batch.groups, rows).logp
            kl = torch.cat([kl, k3((now - before)[rows][batch.mask[rows]])])
        return float(kl.mean()) if len(kl) else 0.0

    def _take_back(self, share: float) -> None:
        self.placement.weights_change()
        take_back(self.optimizer, share)

    def _backward(
        self, batch: Batch, advantages: Tensor, micro_batch: MicroBatch, stats: UpdateStats
    ) -> None:
        """The forward and backward pass of one micro-batch. `advantages` is [B]."""
        objective, index = batch.objective, micro_batch.index
        logp, entropy = self._score(self.policy, micro_batch, bool(objective.entropy_coef))
        if micro_batch is FILLER:
            (0 * logp.sum()).backward()
            return
        batch.latest_logp[index] = logp.detach()
        old_logp, recorded = batch.old_logp[index], batch.sampler_logp[index]
        old_logp = batch.old_logp[index] = logp.detach().where(old_logp.isnan(), old_logp)
        ref_logp = None if batch.ref_logp is None else batch.ref_logp[index]
        mask, weights = batch.mask[index], batch.weights[index]

        inputs = logp, old_logp, ref_logp, advantages[micro_batch.rows], mask
        loss = objective.loss(*inputs, weights=weights, entropy=entropy, sampler_logp=recorded)
        loss.backward()

        gap = (old_logp - recorded).abs().sum().item()
        stats.add(loss.item(), objective.diagnostics(*inputs), int(mask.sum()), gap)

    def _accumulate_whole(
        self, whole_loss: WholeLoss, batch: Batch, advantages: Tensor, rows: list[int]
    ) -> UpdateStats:
        """A user's loss may join any rows, so it gets them all, from a pass without a gradient.

        Its gradient in those log-probabilities then goes back through one micro-batch at a time.
        """
        with_entropy, mask = bool(batch.objective.entropy_coef), batch.mask
        with torch.no_grad():
            logp, entropy = self._score_rows(self.policy, batch.groups, rows, with_entropy)
        batch.latest_logp[rows] = logp[rows]
        batch.old_logp.copy_(logp.where(batch.old_logp.isnan(), batch.old_logp))
        inputs = logp, batch.old_logp, batch.ref_logp, advantages, mask
        truncated = torch.tensor([episode.truncated for episode in episodes_of(batch.groups)])
        extras = {"weights": batch.weights, "entropy": entropy, "sampler_logp": batch.sampler_logp}
        extras |= {"truncated": truncated}
        loss, grads = self.world.on_rank_zero(lambda: whole_loss(*inputs, **extras))

        for micro_batch in self._split(batch.groups, [r for r in rows if grads[:, r].any()]):
            scores = self._score(self.policy, micro_batch, with_entropy)
            table = torch.stack([part for part in scores if part is not None])
            factors = 0 if micro_batch is FILLER else grads[:, *micro_batch.index]
            (factors * table).sum().backward()
        stats = UpdateStats(trained_tokens=int(mask.sum()))
        gap = (batch.old_logp - batch.sampler_logp)[mask].abs().sum().item()
        stats.add(loss, batch.objective.diagnostics(*inputs), stats.trained_tokens, gap)
        return stats

    def clip_gradient(self) -> float:
        """Sum the gradient over the processes, and clip it. The result is its norm before."""
        gradients = []
        for parameter in self.parameters:
            # AdamW treats no gradient unlike a zero one, and a skipped row stands for zero.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        self.placement.all_reduce(gradients)
        norm, most = torch.nn.utils.get_total_norm(gradients), self._max_grad_norm
        if most and norm > most:
            torch.nn.utils.clip_grads_with_norm_(self.parameters, most, norm)
        return norm.item()

    def _split(self, groups: Sequence[Group], rows: Sequence[int]) -> list[MicroBatch]:
        """This process's share of `rows`, as micro-batches. A group stays on one process.

        Equal arguments give an equal share, so a process finds the old_logp that it filled in.
        """
        episodes, group_of_row = episodes_of(groups), group_of_each_row(groups)
        by_group = [list(members) for _, members in groupby(rows, group_of_row.__getitem__)]
        costs = [
            count_nodes([turn.input_ids for row in members for turn in episodes[row].turns])
            for members in by_group
        ]
        own = [row for place in self.world.balanced_share(costs) for row in by_group[place]]
        parts = [[own[i] for i in part] for part in self.scorer.split([episodes[r] for r in own])]
        fillers = [FILLER] * self.placement.filler_passes(len(parts))
        return [MicroBatch(part, [episodes[row] for row in part]) for part in parts] + fillers

    def _score_rows(
        self, policy: Policy, groups: Sequence[Group], rows: Sequence[int], entropy: bool = False
    ) -> TokenScores:
        """[B, T] tables, with 0 in the other rows. The processes share the work and the result."""
        lengths = [episode.length for episode in episodes_of(groups)]
        tables = torch.zeros(2, len(lengths), max(lengths), dtype=torch.float64)
        for micro_batch in self._split(groups, rows):
            for table, values in zip(
                tables, self._score(policy, micro_batch, entropy), strict=True
            ):
                if micro_batch is not FILLER and values is not None:
                    table[micro_batch.index] = values
        tables = torch.stack(self.world.gather(tables)).sum(dim=0)
        return TokenScores(tables[0], tables[1] if entropy else None)

    def _score(self, policy: Policy, micro_batch: MicroBatch, with_entropy: bool) -> TokenScores:
        logp, entropy = self.placement.forward(
            policy, lambda: self.scorer.score(policy, micro_batch.episodes, with_entropy)
        )
        return TokenScores(logp.cpu().double(), None if entropy is None else entropy.cpu().double())


def _stale_tokens(episodes: Sequence[Episode], policy_version: int) -> Tensor:
    """[B, T]: the tokens that earlier weights sampled."""
    versions = [t.policy_version for e in episodes for t in e.turns for _ in t.sampled_ids]
    return by_episode(torch.tensor(versions) < policy_version, episodes)


def _rows_in_loss(weights: Tensor) -> list[int]:
    """The rows that have a token in the loss. An objective may mask cut-off episodes."""
    return (weights[..., KL] > 0).any(dim=1).nonzero()[:, 0].tolist()


def _has_gradient_without_advantage(objective: Objective) -> bool:
    """Whether an episode with an advantage of 0 can still have a gradient.

    It tries the objective on one token, so that it stays right for a surrogate added later.
    """
    if objective.beta or objective.entropy_coef:
        return True
    logp, old_logp = np.array([[-1.0]]), np.array([[-1.1]])
    extras = {"weights": np.ones((1, 1, 3)), "truncated": [False], "sampler_logp": old_logp}
    return bool(objective.loss_and_grad(logp, old_logp, None, [0.0], [[1]], **extras)[1].any())
