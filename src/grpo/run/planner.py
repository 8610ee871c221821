"""Fit a run into memory: choose gradient checkpointing, and the budgets of a pass and the engine.

A step samples and then trains. The KV cache is freed before the first gradient exists, so each
phase may use all the memory that the weights and the optimiser leave.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil

from grpo.config.settings import Config
from grpo.inference.limits import MAX_ROWS
from grpo.inference.sampling import TOKEN_BYTES
from grpo.models.families import context_limit
from grpo.models.layers import blocks
from grpo.models.memory import HOST_BUDGET_BYTES, LEAST_GROWTH, BatchSize, Footprint, gigabytes
from grpo.models.policy import PolicyModel
from grpo.ops.attention import common_length, count_nodes
from grpo.records import Group, Prompt
from grpo.run.self_test import Implementation
from grpo.storage.schema import MemoryPlan

USABLE_SHARE = 0.9  # of the free memory; the rest is for fragmentation
RESUMED_SHARE = 0.95  # a stored plan may take more, so that a small change does not replace it
IMAGE_SHARE = 0.1  # for a vision tower's passes, and the images that it caches
PASS_SHARE = 0.8  # of the room for a pass. Its size for each token is only an estimate.
LEAST_BUDGET_BYTES = 2**28
KEPT_HEAP_BYTES = 2**29  # at most: what the heap keeps of the weights that sampling copied
STEP_TOKEN_BYTES = 256  # a sampled token in its turn, and in the tables of the objective


@dataclass(frozen=True)
class Planner:
    """It reads only shapes, so the policy's model may be on the meta device."""

    config: Config
    device: str  # its type
    policy: PolicyModel
    path: Implementation
    footprint: Footprint
    step: BatchSize | None  # None if nothing is trained
    held_out: BatchSize
    longest: int  # tokens in a sequence, with whatever tools may add
    has_images: bool = False

    def choose(self, memory: int, stored: MemoryPlan | None = None) -> MemoryPlan:
        """For `memory` free bytes. A resumed run keeps its `stored` plan if it can."""
        fresh = self._fresh(memory)
        if stored is None or not self._follows_settings(stored):
            return fresh
        fits = self.peak_bytes(stored) <= max(RESUMED_SHARE * memory, self.peak_bytes(fresh))
        return stored if fits else fresh

    def usable_bytes(self, memory: int) -> int:
        return int(memory * (USABLE_SHARE - IMAGE_SHARE * self.has_images))

    def apply(self, plan: MemoryPlan) -> PolicyModel:
        return replace(
            self.policy,
            gradient_checkpointing=plan.gradient_checkpointing,
            checkpoint_above=plan.checkpoint_above,
            memory_budget=plan.pass_budget,
            engine_budget=plan.engine_budget,
        )

    def pass_bytes(self, plan: MemoryPlan) -> int:
        return self.path.logprobs(self.apply(plan)).pass_bytes(self.step) if self.step else 0

    def engine_bytes(self, plan: MemoryPlan) -> int:
        if self.config.engine != "local":
            return 0
        runner = self.path.runner(self.apply(plan))
        return max(runner.peak_bytes(size) for size in (self.step, self.held_out) if size)

    def peak_bytes(self, plan: MemoryPlan) -> int:
        """Of one process."""
        parts, one_pass = self.footprint, self.pass_bytes(plan)
        if self._is_one_pass(plan):
            # In a step's only pass, the gradients take the place of the activations.
            left_over = 0 if self.device == "cuda" else min(parts.sampling, KEPT_HEAP_BYTES)
            one_pass = max(one_pass - parts.gradients, left_over)
        return self._record_bytes + parts.peak(self.engine_bytes(plan), one_pass)

    def like(self, groups: Sequence[Group]) -> "Planner":
        """For steps like the longest of these groups, in place of answers of full length."""
        assert self.step
        longest = sorted(map(_own_tokens, groups))[-self.step.prompts :]
        mean = max(1, ceil(sum(longest) / len(longest) / self.step.group_size))
        step, held_out = (replace(size, new_tokens=mean) for size in (self.step, self.held_out))
        return replace(self, step=step, held_out=held_out)

    @property
    def _record_bytes(self) -> int:
        return self.step.rows * self.step.new_tokens * STEP_TOKEN_BYTES if self.step else 0

    @property
    def _given_budget(self) -> int | None:
        return int(self.config.memory_budget * 1e9) if self.config.memory_budget else None

    def _is_one_pass(self, plan: MemoryPlan) -> bool:
        if not (step := self.step):
            return False
        tokens = step.tokens if self.path.name == "fast" else step.rows * step.width
        return tokens <= self.path.logprobs(self.apply(plan)).token_budget

    def _follows_settings(self, plan: MemoryPlan) -> bool:
        return (
            plan.device == self.device
            and self.config.gradient_checkpointing in (None, plan.gradient_checkpointing)
            and not (self.config.gradient_checkpointing is False and plan.checkpoint_above)
            and all(self._given_budget in (None, x) for x in (plan.pass_budget, plan.engine_budget))
        )

    def _fresh(self, memory: int) -> MemoryPlan:
        plan = MemoryPlan(
            device=self.device,
            gradient_checkpointing=bool(self.config.gradient_checkpointing),
            pass_budget=self._given_budget or HOST_BUDGET_BYTES,
            engine_budget=self._given_budget or HOST_BUDGET_BYTES,
        )
        # Budgets change rounding, so the same machine must nearly always give the same plan.
        usable, parts = self.usable_bytes(_round_down(memory, bits=4)), self.footprint
        left = usable - parts.lasting - self._record_bytes
        drawn = MAX_ROWS * self.held_out.new_tokens * TOKEN_BYTES  # beside the engine's budget
        pass_room, engine_room = left - parts.training, left - parts.sampling - drawn
        # Elsewhere than on CUDA, more than the usual budgets is no faster.
        if not self._given_budget and (self.device == "cuda" or self.peak_bytes(plan) > usable):
            plan.pass_budget = self._budget(int(PASS_SHARE * pass_room))
            plan.engine_budget = self._budget(engine_room)
        if self.step and self.config.gradient_checkpointing is None and blocks(self.policy.model):
            room = max(pass_room, plan.pass_budget or 0)
            plan.gradient_checkpointing = self.pass_bytes(plan) > room
            if not plan.gradient_checkpointing:
                plan.checkpoint_above = self._most_tokens(room)
        return plan

    def _budget(self, room: int) -> int:
        room = max(room, LEAST_BUDGET_BYTES)
        return room if self.device == "cuda" else min(_round_down(room, bits=2), HOST_BUDGET_BYTES)

    def _most_tokens(self, room: int) -> int | None:
        """That fit one pass without checkpointing, or None if no episode can have more.

        Nothing bounds what tools return, and a turn that rewrites history repeats its context.
        """
        tokens = self.path.logprobs(replace(self.policy, memory_budget=room)).token_budget
        turns = self.config.max_turns if self.config.has_episodes else 1
        return max(1, tokens) if tokens < LEAST_GROWTH * turns * self.longest else None


def batch_sizes(
    config: Config,
    policy: PolicyModel,
    prompts: list[Prompt],
    held_out: list[Prompt],
    processes: int,
) -> tuple[BatchSize | None, BatchSize]:
    """(one process's share of a step, and of an evaluation), with answers of full length"""

    def size(prompts: list[Prompt], count: int, group_size: int) -> BatchSize:
        ids = [prompt.ids for prompt in prompts] or [()]
        shared = common_length(min(ids), max(ids))  # all the others sort between these two
        longest, new = max(map(len, ids)), config.max_sampled_tokens
        if context := context_limit(policy.text_config):
            new = max(1, min(new, context - longest))
        return BatchSize(max(1, ceil(count / processes)), group_size, longest, new, shared)

    if not prompts:  # `grpo eval` samples groups
        return None, size(held_out, len(held_out), config.group_size)
    step = size(prompts, config.prompts_per_step, config.group_size)
    return step, size(held_out, len(held_out), 1)


def describe_plan(policy: PolicyModel) -> str:
    checkpointing = f"gradient checkpointing {'on' if policy.gradient_checkpointing else 'off'}"
    if policy.checkpoint_above:
        checkpointing += f", but for a pass of over {policy.checkpoint_above:,} tokens"
    return (
        f"{gigabytes(policy.engine_bytes)} for sampling, {gigabytes(policy.budget_bytes)} for a "
        f"training pass, {checkpointing}"
    )


def is_usual(plan: MemoryPlan, config: Config) -> bool:
    """Whether it holds only what the user asked for, or what a CPU with enough memory gets."""
    budgets = {plan.pass_budget, plan.engine_budget} <= {None, HOST_BUDGET_BYTES}
    same_checkpointing = plan.gradient_checkpointing == bool(config.gradient_checkpointing)
    return same_checkpointing and (budgets or bool(config.memory_budget))


def _own_tokens(group: Group) -> int:
    """The tokens of its prefix tree, without the prompt."""
    turns = [turn for episode in group.episodes for turn in episode.turns]
    prompt = min((len(turn.context_ids) for turn in turns), default=0)
    return count_nodes([turn.input_ids for turn in turns]) - prompt


def _round_down(size: int, bits: int) -> int:
    """It keeps that many leading binary digits."""
    step = 1 << max(0, size.bit_length() - bits)
    return size // step * step
