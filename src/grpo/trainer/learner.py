"""From groups to optimiser steps. The loss is the core's own code, run on torch tensors."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, groupby, pairwise
from statistics import fmean
from typing import Self, SupportsFloat

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from grpo.core.loss import k3, read_tokens, sampler_correction
from grpo.core.objective import KL, Objective
from grpo.models.policy import PolicyModel
from grpo.ops.attention import count_nodes
from grpo.records import Episode, Group, Metrics, Turn, episodes_of, finite
from grpo.trainer.logprobs import Logprobs, TokenScores, by_episode, sampler_logp
from grpo.trainer.method import WholeLoss
from grpo.trainer.optimizer import OptimizerSettings, make_optimizer, take_back
from grpo.utils.distributed import World

MAX_KL = 0.1  # of one update: the mean k3 over its sampled tokens
MAX_GROWTH = 1.25  # of the rate, from one update to the next
MAX_CUT, ATTEMPTS = 10, 6
MEASURED_GROUPS = 4  # on which an update's KL is measured, unless it is tiny on the first
TOKEN_MEANS = ("kl", "clip_fraction", "clip_fraction_low", "clip_fraction_high")


@dataclass(frozen=True)
class OptimStats:
    grad_norm: float = 0.0  # before clipping
    lr: float = 0.0
    update_kl: float | None = None  # if a trust region measured it


@dataclass
class UpdateStats:
    """What one update measured. It holds sums, which are divided only at the end."""

    trained_tokens: int  # that count in the loss
    scored_tokens: int = 0  # those of them that went through the model
    loss: float = 0.0
    token_sums: dict[str, float] = field(default_factory=lambda: dict.fromkeys(TOKEN_MEANS, 0.0))
    sampler_gap: float = 0.0
    compared_tokens: int = 0  # in that
    ratio_min: float = math.inf
    ratio_max: float = -math.inf
    optim: OptimStats = field(default_factory=OptimStats)
    stale_gap: float = 0.0  # as `sampler_gap`, over the tokens that earlier weights drew
    stale_tokens: int = 0

    def add_gaps(self, gaps: Tensor, comparable: Tensor, stale: Tensor) -> None:
        """All are [B, T], as in `Batch`."""
        self.sampler_gap += gaps[comparable & ~stale].abs().sum().item()
        self.compared_tokens += int((comparable & ~stale).sum())
        self.stale_gap += gaps[comparable & stale].abs().sum().item()
        self.stale_tokens += int((comparable & stale).sum())

    def add(self, loss: float, diagnostics: Mapping[str, SupportsFloat], tokens: int) -> None:
        """Count one micro-batch, with the result of `Objective.diagnostics` on it."""
        self.scored_tokens += tokens
        self.loss += loss
        for name in diagnostics.keys() & TOKEN_MEANS:
            self.token_sums[name] += float(diagnostics[name]) * tokens
        self.ratio_min = min(self.ratio_min, float(diagnostics["ratio_min"]))
        self.ratio_max = max(self.ratio_max, float(diagnostics["ratio_max"]))

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        """Over the processes, or over the updates, of one batch."""
        return cls(
            trained_tokens=parts[0].trained_tokens,
            scored_tokens=sum(part.scored_tokens for part in parts),
            loss=sum(part.loss for part in parts),
            token_sums={k: sum(part.token_sums[k] for part in parts) for k in parts[0].token_sums},
            sampler_gap=sum(part.sampler_gap for part in parts),
            compared_tokens=sum(part.compared_tokens for part in parts),
            stale_gap=sum(part.stale_gap for part in parts),
            stale_tokens=sum(part.stale_tokens for part in parts),
            ratio_min=min(part.ratio_min for part in parts),
            ratio_max=max(part.ratio_max for part in parts),
        )


def update_metrics(updates: Sequence[UpdateStats], with_kl: bool, passes: int = 1) -> Metrics:
    """Of the updates that make `passes` passes over one batch."""
    total, norms = UpdateStats.total(updates), [update.optim.grad_norm for update in updates]
    tokens, scored = sum(update.trained_tokens for update in updates), total.scored_tokens
    compared = total.compared_tokens
    moves = [kl for update in updates if (kl := update.optim.update_kl) is not None]
    means = {name: value / max(tokens, 1) for name, value in total.token_sums.items()}
    return finite(
        {
            **{name: value for name, value in means.items() if name != "kl" or with_kl},
            "ratio_min": total.ratio_min if scored else 1.0,
            "ratio_max": total.ratio_max if scored else 1.0,
            "trained_tokens": tokens // passes,
            "lr": updates[0].optim.lr,
            **({"update_kl": max(moves)} if moves else {}),
            "loss": total.loss / len(updates),
            "grad_norm": fmean(norms),
            "skipped_updates": sum(not math.isfinite(norm) for norm in norms),
            "sampler_gap": total.sampler_gap / compared if compared else None,
            **({"stale_gap": total.stale_gap / total.stale_tokens} if total.stale_tokens else {}),
        }
    )


@dataclass(frozen=True)
class Batch:
    """Groups of any size, with all that their updates share. Row b of a table is episode b.

    Three policies meet in it. The behaviour policy drew the tokens, and may be some steps old. The
    proximal one has the weights from before the batch's first update, and clipping keeps the
    current one near it. The objective's correction weighs the proximal against the behaviour.

    The tensors are float64 on the CPU: they are small, and not every device has float64.
    """

    groups: Sequence[Group]
    objective: Objective
    loss_fn: WholeLoss | None  # a user's own, which takes the place of the objective's
    kl: NDArray[np.float64] | None  # [B], if the objective takes the KL from the reward
    weights: Tensor  # [B, T, 3]: each token's share of its mini-batch's loss, and 0 on padding
    ref_logp: Tensor | None  # [B, T]
    sampler_logp: Tensor  # [B, T], of the behaviour policy
    old_logp: Tensor  # [B, T], of the proximal; the first update overwrites each NaN with its logp
    comparable: Tensor  # [B, T]: where both are over the whole vocabulary
    stale: Tensor  # [B, T]: where they have other weights
    latest_logp: Tensor  # [B, T]: just before the latest update, and NaN in rows that it skipped
    staleness: float | None = None  # the mean age of the tokens in the loss, in steps
    parts: int = 1  # mini-batches

    @property
    def mask(self) -> Tensor:
        """[B, T]: the tokens that count in the loss."""
        return self.weights[..., KL] > 0

    def mini_batches(self) -> list[tuple["Batch", slice]]:
        """Each with its rows here. Their tables are views, so they fill in this `old_logp`."""
        return [(self._part(*where), where[1]) for where in _split_groups(self.groups, self.parts)]

    def _part(self, groups: slice, rows: slice) -> "Batch":
        own = rows, slice(max(episode.length for episode in episodes_of(self.groups[groups])))
        return replace(
            self,
            groups=self.groups[groups],
            kl=None if self.kl is None else self.kl[rows],
            weights=self.weights[own],
            ref_logp=None if self.ref_logp is None else self.ref_logp[own],
            sampler_logp=self.sampler_logp[own],
            old_logp=self.old_logp[own],
            comparable=self.comparable[own],
            stale=self.stale[own],
            latest_logp=self.latest_logp[own],
            parts=1,
        )


@dataclass(frozen=True)
class MicroBatch:
    """Whole episodes that go through the model together."""

    rows: list[int]  # their indices in the batch
    episodes: list[Episode]

    @property
    def index(self) -> tuple[list[int], slice]:
        """An index that cuts their rows, without the further padding, from a [B, T] table."""
        return self.rows, slice(max(episode.length for episode in self.episodes))


# With sharded weights every process must run each forward pass, even if it has no rows left.
FILLER = MicroBatch([], [Episode((Turn((0,), (0,), (0.0,), "length"),))])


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


class Learner:
    """Trains the policy: it holds the weights, the frozen reference and the optimiser.

    With several processes, each has all the weights, as in DDP. fsdp.py shards them.
    """

    sharded = False
    streams = False  # the model is never whole here, and `full_weights` gives its shards
    changes = 0  # of the weights, so far

    def __init__(
        self,
        policy: PolicyModel,
        reference: PolicyModel | None,
        logprobs: Callable[[PolicyModel], Logprobs],
        settings: OptimizerSettings,
        world: World,
    ) -> None:
        self.policy, self.reference, self.world = policy, reference, world
        self.parameters = list(policy.trainable().values())
        self.optimizer = make_optimizer(policy, settings)
        self._logprobs, self._ref_logprobs = logprobs(policy), reference and logprobs(reference)
        self._max_grad_norm = settings.max_grad_norm
        self._latest: tuple[Batch, UpdateStats] | None = None  # of `forward_backward`
        self.weights_change()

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
        episodes, parts = episodes_of(groups), _split_groups(groups, mini_batches)
        lengths = torch.tensor([episode.length for episode in episodes])
        mask = (torch.arange(int(lengths.max())) < lengths[:, None]).double()
        rows = [row for row, episode in enumerate(episodes) if episode.turns]

        logp = entropy = None
        needs_entropy = objective.entropy_quantile < 1
        if needs_entropy or objective.kl_in_reward or len(parts) > 1:
            logp, entropy = self._score_rows(self._logprobs, groups, rows, needs_entropy)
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

        # old_logp comes from the first update, at no cost, unless that is on another mini-batch.
        old_logp = torch.full_like(mask, torch.nan)
        if logp is not None:
            old_logp[parts[0][1].stop :] = logp[parts[0][1].stop :]
        ages, in_loss = _ages(episodes, policy_version), weights[..., KL] > 0
        is_whole = [not t.renormalised for e in episodes for t in e.turns for _ in t.sampled_ids]

        ref_logp = kl = None
        if self._ref_logprobs and (objective.beta or loss_fn):
            rows = rows if objective.kl_in_reward else _rows_in_loss(weights)
            ref_logp = self._score_rows(self._ref_logprobs, groups, rows).logp
            if objective.kl_in_reward and logp is not None:
                kl = (logp - ref_logp).sum(dim=1).numpy()
        return Batch(
            groups,
            objective,
            loss_fn,
            kl,
            weights,
            ref_logp,
            sampler_logp=sampler_logp(episodes),
            old_logp=old_logp,
            comparable=in_loss & by_episode(torch.tensor(is_whole), episodes),
            stale=ages > 0,
            latest_logp=torch.full_like(old_logp, torch.nan),
            staleness=ages[in_loss].double().mean().item() if in_loss.any() else None,
            parts=len(parts),
        )

    @torch.enable_grad()
    def forward_backward(
        self, batch: Batch, advantages: NDArray[np.float64], skip_zeros: bool = True
    ) -> UpdateStats:
        """Add the gradient of the loss to the parameters' `grad`, one micro-batch at a time.

        Each token's weight comes from the whole batch, so the sum does not depend on the cut.
        `advantages` is [B] or [B, T]. With `skip_zeros`, a row with no gradient is not computed.
        """
        by_row, rows = torch.from_numpy(advantages), _rows_in_loss(batch.weights)
        if batch.loss_fn:
            stats = self._accumulate_whole(batch.loss_fn, batch, by_row, rows)
        else:
            if skip_zeros and not _has_gradient_without_advantage(batch.objective):
                rows = [row for row in rows if by_row[row].any()]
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
        self.weights_change()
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

    def weights_change(self) -> None:
        """Call it when the policy's weights are about to."""
        self.changes += 1
        self.policy.weight_cache.clear()

    @torch.no_grad()
    def logprobs(self, groups: Sequence[Group], reference: bool = False) -> Tensor:
        """[B, T]: of the sampled tokens, under the policy as it is, or under the reference."""
        logprobs = self._ref_logprobs if reference else self._logprobs
        assert logprobs
        return self._score_rows(logprobs, groups, range(len(episodes_of(groups)))).logp

    @contextmanager
    def full_weights(self) -> Iterator[Mapping[str, Tensor]]:
        """The trained weights. Within this, the model that was loaded is whole, to sample with."""
        yield self.policy.trainable()

    def keep_full_weights(self) -> None:
        """As `full_weights`, but for good: training is over."""

    def _all_reduce(self, gradients: Sequence[Tensor]) -> None:
        self.world.all_reduce(gradients)

    def _filler_passes(self, own: int) -> int:
        """How many passes beyond its `own` this process must run, because others run more."""
        return 0

    @torch.no_grad()
    def _note_logp(self, batch: Batch) -> None:
        rows = _rows_in_loss(batch.weights)[: len(batch.groups[0].episodes)]
        batch.latest_logp[rows] = self._score_rows(self._logprobs, batch.groups, rows).logp[rows]

    @torch.no_grad()
    def _update_kl(self, batch: Batch) -> float:
        """From the policy before the latest update to the present one, on a few of its groups."""
        before = torch.stack(self.world.gather(batch.latest_logp)).nanmean(dim=0)
        scored = (~before[:, 0].isnan()).nonzero()[:, 0].tolist()
        group_of = _group_of_each_row(batch.groups)
        # Groups with a signal come first, since they move the most.
        groups = sorted(
            {group_of[row] for row in scored}, key=lambda g: (batch.groups[g].is_zero_variance, g)
        )
        kl = torch.zeros(0)
        for part in (groups[:1], groups[1:MEASURED_GROUPS]):
            if not part or (len(kl) and kl.mean() < MAX_KL / 10):
                break
            rows = [row for row in scored if group_of[row] in part]
            now = self._score_rows(self._logprobs, batch.groups, rows).logp
            kl = torch.cat([kl, k3((now - before)[rows][batch.mask[rows]])])
        return float(kl.mean()) if len(kl) else 0.0

    def _take_back(self, share: float) -> None:
        self.weights_change()
        take_back(self.optimizer, share)

    def _backward(
        self, batch: Batch, advantages: Tensor, micro_batch: MicroBatch, stats: UpdateStats
    ) -> None:
        """The forward and backward pass of one micro-batch."""
        objective, index = batch.objective, micro_batch.index
        logp, entropy = self._score(self._logprobs, micro_batch, bool(objective.entropy_coef))
        if micro_batch is FILLER:
            (0 * logp.sum()).backward()
            return
        batch.latest_logp[index] = logp.detach()
        old_logp, recorded = batch.old_logp[index], batch.sampler_logp[index]
        old_logp = batch.old_logp[index] = logp.detach().where(old_logp.isnan(), old_logp)
        ref_logp = None if batch.ref_logp is None else batch.ref_logp[index]
        mask, weights = batch.mask[index], batch.weights[index]

        inputs = logp, old_logp, ref_logp, advantages[index[: advantages.ndim]], mask
        loss = objective.loss(*inputs, weights=weights, entropy=entropy, sampler_logp=recorded)
        loss.backward()

        stats.add(loss.item(), objective.diagnostics(*inputs), int(mask.sum()))
        stats.add_gaps(old_logp - recorded, batch.comparable[index], batch.stale[index])

    def _accumulate_whole(
        self, whole_loss: WholeLoss, batch: Batch, advantages: Tensor, rows: list[int]
    ) -> UpdateStats:
        """A user's loss may join any rows, so it gets them all, from a pass without a gradient.

        Its gradient in those log-probabilities then goes back through one micro-batch at a time.
        """
        with_entropy, mask = bool(batch.objective.entropy_coef), batch.mask
        with torch.no_grad():
            logp, entropy = self._score_rows(self._logprobs, batch.groups, rows, with_entropy)
        batch.latest_logp[rows] = logp[rows]
        batch.old_logp.copy_(logp.where(batch.old_logp.isnan(), batch.old_logp))
        inputs = logp, batch.old_logp, batch.ref_logp, advantages, mask
        truncated = torch.tensor([episode.truncated for episode in episodes_of(batch.groups)])
        extras = {"weights": batch.weights, "entropy": entropy, "sampler_logp": batch.sampler_logp}
        extras |= {"truncated": truncated}
        loss, grads = self.world.on_rank_zero(lambda: whole_loss(*inputs, **extras))
        if not whole_loss.reads_sampler_logp:
            tokens = read_tokens(logp, batch.old_logp, logp, batch.sampler_logp, advantages, mask)
            grads = grads * sampler_correction(tokens, batch.objective)

        for micro_batch in self._split(batch.groups, [r for r in rows if grads[:, r].any()]):
            scores = self._score(self._logprobs, micro_batch, with_entropy)
            table = torch.stack([part for part in scores if part is not None])
            factors = 0 if micro_batch is FILLER else grads[:, *micro_batch.index]
            (factors * table).sum().backward()
        stats = UpdateStats(trained_tokens=int(mask.sum()))
        stats.add(loss, batch.objective.diagnostics(*inputs), stats.trained_tokens)
        stats.add_gaps(batch.old_logp - batch.sampler_logp, batch.comparable, batch.stale)
        return stats

    def clip_gradient(self) -> float:
        """Sum the gradient over the processes, and clip it. The result is its norm before."""
        gradients = []
        for parameter in self.parameters:
            # AdamW treats no gradient unlike a zero one, and a skipped row stands for zero.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        self._all_reduce(gradients)
        norm, most = torch.nn.utils.get_total_norm(gradients), self._max_grad_norm
        if most and norm > most:
            torch.nn.utils.clip_grads_with_norm_(self.parameters, most, norm)
        return norm.item()

    def _split(self, groups: Sequence[Group], rows: Sequence[int]) -> list[MicroBatch]:
        """This process's share of `rows`, as micro-batches. A group stays on one process.

        Equal arguments give an equal share, so a process finds the old_logp that it filled in.
        """
        episodes, group_of_row = episodes_of(groups), _group_of_each_row(groups)
        by_group = [list(members) for _, members in groupby(rows, group_of_row.__getitem__)]
        costs = [
            count_nodes([turn.input_ids for row in members for turn in episodes[row].turns])
            for members in by_group
        ]
        own = [row for index in self.world.balanced_share(costs) for row in by_group[index]]
        parts = [
            [own[i] for i in part] for part in self._logprobs.split([episodes[r] for r in own])
        ]
        fillers = [FILLER] * self._filler_passes(len(parts))
        return [MicroBatch(part, [episodes[row] for row in part]) for part in parts] + fillers

    def _score_rows(
        self,
        logprobs: Logprobs,
        groups: Sequence[Group],
        rows: Sequence[int],
        entropy: bool = False,
    ) -> TokenScores:
        """[B, T] tables, with 0 in the other rows. The processes share the work and the result."""
        lengths = [episode.length for episode in episodes_of(groups)]
        tables = torch.zeros(2, len(lengths), max(lengths), dtype=torch.float64)
        for micro_batch in self._split(groups, rows):
            for table, values in zip(
                tables, self._score(logprobs, micro_batch, entropy), strict=True
            ):
                if micro_batch is not FILLER and values is not None:
                    table[micro_batch.index] = values
        tables = torch.stack(self.world.gather(tables)).sum(dim=0)
        return TokenScores(tables[0], tables[1] if entropy else None)

    def _score(
        self, logprobs: Logprobs, micro_batch: MicroBatch, with_entropy: bool
    ) -> TokenScores:
        logp, entropy = logprobs(micro_batch.episodes, with_entropy)
        return TokenScores(logp.cpu().double(), None if entropy is None else entropy.cpu().double())


def _split_groups(groups: Sequence[Group], parts: int) -> list[tuple[slice, slice]]:
    """(its groups, its rows) for each of up to that many runs of whole groups."""
    parts = min(parts, len(groups))
    first_row = [0, *accumulate(len(group.episodes) for group in groups)]
    ends = pairwise(len(groups) * n // parts for n in range(parts + 1))
    return [(slice(a, b), slice(first_row[a], first_row[b])) for a, b in ends]


def _group_of_each_row(groups: Sequence[Group]) -> list[int]:
    return [index for index, group in enumerate(groups) for _ in group.episodes]


def _ages(episodes: Sequence[Episode], policy_version: int) -> Tensor:
    """[B, T]: the steps since each token was drawn. A demonstration has no versions, and gets 0."""
    versions = [v for e in episodes for v in e.versions or [policy_version] * e.length]
    return by_episode(policy_version - torch.tensor(versions), episodes)


def _rows_in_loss(weights: Tensor) -> list[int]:
    """The rows that have a token in the loss. An objective may mask truncated episodes."""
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
