"""A batch of episodes as tables, and its parts: one for each optimiser step, and for each pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from grpo.core.objective import KL, Objective
from grpo.records import Episode, Group, Turn, episodes_of
from grpo.trainer.method import WholeLoss


@dataclass(frozen=True)
class Batch:
    """Groups of any size, with all that their updates share. Row b of a table is episode b.

    The tensors are float64 on the CPU: they are small, and not every device has float64.
    """

    groups: Sequence[Group]
    objective: Objective
    loss_fn: WholeLoss | None  # a user's own, which takes the place of the objective's
    kl: NDArray[np.float64] | None  # [B], if the objective takes the KL from the reward
    weights: Tensor  # [B, T, 3]: each token's share of its mini-batch's loss, and 0 on padding
    ref_logp: Tensor | None  # [B, T]
    sampler_logp: Tensor  # [B, T]
    old_logp: Tensor  # [B, T]; the first update overwrites each NaN with its own logp
    latest_logp: Tensor  # [B, T]: just before the latest update, and NaN in rows that it skipped
    parts: int = 1  # mini-batches

    @property
    def mask(self) -> Tensor:
        """[B, T]: the tokens that count in the loss."""
        return self.weights[..., KL] > 0

    def mini_batches(self) -> list[tuple["Batch", slice]]:
        """Each with its rows here. Their tables are views, so they fill in this `old_logp`."""
        return [(self._part(*where), where[1]) for where in split_groups(self.groups, self.parts)]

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
            latest_logp=self.latest_logp[own],
            parts=1,
        )


@dataclass(frozen=True)
class MicroBatch:
    """Whole episodes that go through the model together."""

    rows: list[int]  # their places in the batch
    episodes: list[Episode]

    @property
    def index(self) -> tuple[list[int], slice]:
        """An index that cuts their rows, without the further padding, from a [B, T] table."""
        return self.rows, slice(max(episode.length for episode in self.episodes))


# With sharded weights every process must run each forward pass, even if it has no rows left.
FILLER = MicroBatch([], [Episode((Turn((0,), (0,), (0.0,), "length"),))])


def split_groups(groups: Sequence[Group], parts: int) -> list[tuple[slice, slice]]:
    """(its groups, its rows) for each of up to that many runs of whole groups."""
    parts = min(parts, len(groups))
    first_row = [0, *accumulate(len(group.episodes) for group in groups)]
    ends = pairwise(len(groups) * n // parts for n in range(parts + 1))
    return [(slice(a, b), slice(first_row[a], first_row[b])) for a, b in ends]


def group_of_each_row(groups: Sequence[Group]) -> list[int]:
    return [index for index, group in enumerate(groups) for _ in group.episodes]
