"""What a scorer does. `fast.py` and `plain.py` each have one."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo.models.memory import BatchSize
from grpo.models.policy import Policy
from grpo.records import Episode


class TokenScores(NamedTuple):
    """Each is [B, T], padded with 0. A row holds the sampled tokens of all an episode's turns."""

    logp: Tensor
    entropy: Tensor | None  # of the distribution that each token was drawn from, if asked for


class Scorer(Protocol):
    @property
    def token_budget(self) -> int:
        """How many tokens a micro-batch may hold, with its gradient."""

    def pass_bytes(self, policy: Policy, size: BatchSize) -> int:
        """About the most that one micro-batch of such a batch holds, with its gradient."""

    def split(self, episodes: Sequence[Episode]) -> list[list[int]]:
        """Indices of `episodes`, cut into micro-batches that each fit one call of `score`."""

    def score(
        self, policy: Policy, episodes: Sequence[Episode], with_entropy: bool = False
    ) -> TokenScores:
        """One forward pass, which can be differentiated."""


def by_episode(values: Tensor, episodes: Sequence[Episode]) -> Tensor:
    """One value for each sampled token, in order -> [B, T], padded with 0."""
    rows = values.split([episode.length for episode in episodes])
    return pad_sequence(list(rows), batch_first=True)


def sampler_logp(episodes: Sequence[Episode]) -> Tensor:
    """[B, T]: the log-probabilities that the sampler recorded, in float64 on the CPU."""
    recorded = [logp for episode in episodes for logp in episode.sampler_logp]
    return by_episode(torch.tensor(recorded, dtype=torch.float64), episodes)


def sampler_gap(logp: Tensor, episodes: Sequence[Episode]) -> Tensor:
    """[B, T]: how far a scorer's `logp` is from what the sampler recorded."""
    return (logp.detach().cpu() - sampler_logp(episodes)).abs()
