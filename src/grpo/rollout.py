"""Prompts in, scored groups out."""

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from grpo.chat import Codec
from grpo.records import (
    Answer,
    Batch,
    Group,
    Prompt,
    Request,
    Rollout,
    Sampler,
    Sampling,
    TrainerState,
)
from grpo.rewards.calling import Rewards
from grpo.system.processes import World

Rollouts = Sequence[Sequence[Rollout]]  # by group
Scored = tuple[list[list[Answer]], dict[str, list[float]]]  # by group, and the logged metrics


@dataclass(frozen=True)
class Collector:
    sample: Sampler
    codec: Codec
    rewards: Rewards
    weights: Sequence[float]
    seed: int
    world: World

    def collect(
        self, prompts: Sequence[Prompt], sampling: Sampling, state: TrainerState, first: int = 0
    ) -> Batch:
        """Sample a group for each prompt, and score it. Places in the step start at `first`."""
        requests = [
            Request(prompt.ids, (self.seed, state.global_step, place))
            for place, prompt in enumerate(prompts, first)
        ]
        return self._gather(prompts, lambda own: self.sample(requests[own], sampling), state, first)

    def score(self, prompts: Sequence[Prompt], sampled: Rollouts, state: TrainerState) -> Batch:
        return self._gather(prompts, lambda own: sampled[own], state, 0)

    def _gather(
        self,
        prompts: Sequence[Prompt],
        rollouts_of: Callable[[slice], Rollouts],
        state: TrainerState,
        first: int,
    ) -> Batch:
        """Each process works on its share of the prompts, and all get the whole batch."""
        own = self.world.share(len(prompts))

        def work() -> Scored:
            if not prompts[own]:
                return [], {}
            return self._score(prompts[own], rollouts_of(own), state, first + own.start)

        batch = Batch([])
        for answers, logged in self.world.each(work):
            rows = [prompt.row for prompt in prompts[len(batch.groups) :]]
            batch += Batch(list(map(Group, rows, answers)), logged)
        return batch

    def _score(
        self, prompts: Sequence[Prompt], sampled: Rollouts, state: TrainerState, first: int
    ) -> Scored:
        size = len(sampled[0])
        rollouts = [rollout for group in sampled for rollout in group]
        texts = [self.codec.decode(rollout) for rollout in rollouts]
        rows = [prompt.row for prompt in prompts for _ in range(size)]
        with _own_randomness([self.seed, state.global_step, first, size]):
            scores = self.rewards.score(rows, rollouts, texts, state)
        answers = []
        for i, rewards in enumerate(scores.rewards):
            logged = {name: values[i] for name, values in scores.extras.items() if i < len(values)}
            answers.append(Answer(rollouts[i], texts[i], rewards, self.weights, logged))
        return [answers[i : i + size] for i in range(0, len(answers), size)], dict(scores.metrics)


@contextmanager
def _own_randomness(seeds: list[int]) -> Iterator[None]:
    """Seed the global generators, so that what a reward draws depends on no earlier call."""
    seed = int(np.random.SeedSequence(seeds).generate_state(1)[0])
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            restore.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(seed)
        yield
