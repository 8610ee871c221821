"""Prompts in, scored groups out."""

from collections.abc import Sequence
from dataclasses import dataclass

from grpo.chat import Codec
from grpo.records import Answer, Batch, Group, Prompt, Request, Sampler, Sampling, TrainerState
from grpo.rewards.calling import Rewards


@dataclass(frozen=True)
class Collector:
    sample: Sampler
    codec: Codec
    rewards: Rewards

    def collect(
        self, prompts: Sequence[Prompt], sampling: Sampling, seed: int, state: TrainerState
    ) -> Batch:
        """Sample a group of answers for each prompt, and score them all."""
        requests = [
            Request(prompt.ids, (seed, state.global_step, place))
            for place, prompt in enumerate(prompts)
        ]
        size = sampling.group_size
        rollouts = [rollout for group in self.sample(requests, sampling) for rollout in group]
        texts = [self.codec.decode(rollout) for rollout in rollouts]
        rows = [prompt.row for prompt in prompts for _ in range(size)]
        scores = self.rewards.score(rows, rollouts, texts, state)
        answers = list(map(Answer, rollouts, texts, scores.rewards))
        groups = [Group(p.row, answers[i * size : (i + 1) * size]) for i, p in enumerate(prompts)]
        return Batch(groups, scores.metrics, scores.extras)
