"""A step's line of metrics.jsonl."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Self, SupportsFloat

import numpy as np

from grpo.records import Episode, Group, Metrics, Rollouts, episodes_of, mean, varies
from grpo.trainer.method import Method, Table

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
    ratio_min: float = math.inf
    ratio_max: float = -math.inf
    optim: OptimStats = field(default_factory=OptimStats)

    def add(
        self, loss: float, diagnostics: Mapping[str, SupportsFloat], tokens: int, sampler_gap: float
    ) -> None:
        """Count one micro-batch, with the result of `Objective.diagnostics` on it."""
        self.scored_tokens += tokens
        self.loss += loss
        self.sampler_gap += sampler_gap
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
            ratio_min=min(part.ratio_min for part in parts),
            ratio_max=max(part.ratio_max for part in parts),
        )


@dataclass(frozen=True)
class StepResult:
    rollouts: Rollouts
    advantages: Table  # [P, G], of the groups that were kept
    updates: Sequence[UpdateStats]


def step_metrics(step: int, result: StepResult, method: Method, passes: int) -> Metrics:
    rollouts = result.rollouts
    metrics = {"step": step} | sample_metrics(rollouts)
    metrics |= update_metrics(result.updates, method.needs_reference, passes)
    if method.objective.resample_rounds:
        metrics["resampled_groups"] = sum(group.replaced for group in rollouts.groups)
        metrics["unfilled_groups"] = sum(group.tied for group in rollouts.kept)
    return metrics


def sample_metrics(rollouts: Rollouts) -> Metrics:
    groups, episodes = rollouts.groups, episodes_of(rollouts.groups)
    names = episodes[0].rewards
    logp = [logp for episode in episodes for logp in episode.sampler_logp]
    return _finite(
        {
            "reward": mean(episode.reward for episode in episodes),
            **{f"reward/{n}": mean(episode.rewards[n] for episode in episodes) for n in names},
            **{f"spread/{n}": mean(_spread(group, n) for group in groups) for n in names},
            "truncated_fraction": fmean(episode.truncated for episode in episodes),
            "tied_fraction": fmean(group.tied for group in groups),
            "unscored_fraction": fmean(episode.reward is None for episode in episodes),
            "answer_tokens": len(logp) / len(episodes),
            "entropy": -fmean(logp),  # the tokens were drawn from the policy, so this estimates it
            **_conversation_metrics(episodes),
            **{f"logged/{name}": mean(values) for name, values in rollouts.logged_metrics.items()},
        }
    )


def _conversation_metrics(episodes: Sequence[Episode]) -> Metrics:
    conversations = [episode.conversation for episode in episodes if episode.conversation]
    if not conversations:
        return {}
    return {
        "turns": fmean(len(episode.turns) for episode in episodes),
        "tool_calls": fmean(each.tool_calls for each in conversations),
        "tool_errors": fmean(each.tool_errors for each in conversations),
        "malformed_calls": fmean(each.malformed_calls for each in conversations),
        "failed_fraction": fmean(bool(episode.failure) for episode in episodes),
    }


def update_metrics(updates: Sequence[UpdateStats], with_kl: bool, passes: int = 1) -> Metrics:
    """Of the updates that make `passes` passes over one batch."""
    total, norms = UpdateStats.total(updates), [update.optim.grad_norm for update in updates]
    tokens, scored = sum(update.trained_tokens for update in updates), total.scored_tokens
    moves = [kl for update in updates if (kl := update.optim.update_kl) is not None]
    means = {name: value / max(tokens, 1) for name, value in total.token_sums.items()}
    return _finite(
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
            "sampler_gap": total.sampler_gap / scored if scored else None,
        }
    )


def _spread(group: Group, name: str) -> float | None:
    """One reward's standard deviation within the group."""
    rewards = [reward for e in group.episodes if (reward := e.rewards[name]) is not None]
    if not rewards:
        return None
    return float(np.std(rewards)) if varies(rewards) else 0.0


def _finite(metrics: Metrics) -> Metrics:
    """JSON has no NaN or infinity."""
    return {k: v if v is not None and math.isfinite(v) else None for k, v in metrics.items()}
