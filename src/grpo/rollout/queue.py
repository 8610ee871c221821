"""Sampling ahead of training: a bounded queue of groups that are being played.

Groups leave it in the order of their prompts, however long each takes, so long episodes are neither
dropped nor put off. A checkpoint counts only those that have left, so a resumed run plays the rest
again.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace

from grpo.records import Episode, Prompt, Rollouts
from grpo.rollout.collector import Collector, RolloutOptions
from grpo.utils import aio


class RolloutQueue:
    """A group is known by its cursor, which counts the prompts that were taken before it."""

    def __init__(
        self,
        collector: Collector,
        take: Callable[[int, int], list[Prompt]],
        prompts_per_step: int,
        group_size: int,
        max_staleness: int,
    ) -> None:
        """`take(cursor, count)` gives the training prompts."""
        self._collector, self._take, self._max_staleness = collector, take, max_staleness
        self._size, self._group_size = prompts_per_step, group_size
        self._own = range(prompts_per_step)[collector.world.share(prompts_per_step)]
        self._playing: dict[int, Future[list[Episode]]] = {}

    def collect(self, cursor: int, count: int, options: RolloutOptions) -> Rollouts:
        """The next `count` groups, with their rewards. Those of the next steps begin to play.

        A step takes at least `prompts_per_step` groups, which bounds how long any can wait.
        """
        state = options.state
        ahead = self._size * min(self._max_staleness, state.max_steps - state.global_step - 1)
        prompts = self._take(cursor, count + ahead)
        own = [i for i in range(count + ahead) if (cursor + i) % self._size in self._own]
        for index in own:
            if cursor + index not in self._playing:
                self._start(cursor + index, prompts[index], options)

        def work(indices: Sequence[int]) -> Rollouts:
            episodes = aio.run(_episodes([self._playing[cursor + index] for index in indices]))
            rollouts = self._collector.rewarded(prompts, options, indices, episodes)
            self._remove([cursor + index for index in indices], only_timed_out=True)
            return rollouts

        due = [index for index in own if index < count]
        return self._collector.on_all_ranks(prompts[:count], options, due, work)

    def close(self) -> None:
        """Give up the groups that are still being played."""
        for playing in self._playing.values():
            playing.cancel()
        self._remove(list(self._playing), only_timed_out=False)

    def _start(self, cursor: int, prompt: Prompt, options: RolloutOptions) -> None:
        """Without resampling, its seed is the one that it would have in its own step."""
        step, first = divmod(cursor, self._size)
        own = replace(options, state=replace(options.state, global_step=step), first=first)
        playing = self._collector.play([prompt], own, [0], self._workers(cursor).start)
        self._playing[cursor] = aio.start(playing)

    def _remove(self, cursors: list[int], only_timed_out: bool) -> None:
        for cursor in cursors:
            del self._playing[cursor]
        if multi_turn := self._collector.multi_turn:
            workers = [index for cursor in cursors for index in self._workers(cursor)]
            multi_turn.harness.workers.retire(workers, only_timed_out)

    def _workers(self, cursor: int) -> range:
        """An environment stays until its rewards are known. The first are for evaluations."""
        slot = self._size + cursor % (self._size * (1 + self._max_staleness))
        return range(slot * self._group_size, (slot + 1) * self._group_size)


async def _episodes(groups: Sequence[Future[list[Episode]]]) -> list[Episode]:
    played = await asyncio.gather(*map(asyncio.wrap_future, groups))
    return [episode for group in played for episode in group]
