"""A rough peak of a training run's memory."""

from collections.abc import Sequence
from math import ceil

import torch

from grpo.models.memory import RUNTIME_BYTES, BatchSize
from grpo.models.policy import Policy
from grpo.ops.attention import common_length
from grpo.records import Prompt
from grpo.run.self_test import Implementation
from grpo.run.setup import Setup

STEP_TOKEN_BYTES = 256  # a sampled token in its turn, and in the tables of the objective


def estimate_run_bytes(setup: Setup) -> int:
    """The peak of one process that trains as `setup` says, and evaluates."""
    config, processes = setup.config, setup.world.size

    def size(prompts: Sequence[Prompt], count: int, group_size: int) -> BatchSize:
        ids = [prompt.ids for prompt in prompts] or [()]
        shared = common_length(min(ids), max(ids))  # all the others sort between these two
        own = max(1, ceil(count / processes))
        return BatchSize(own, group_size, max(map(len, ids)), config.max_sampled_tokens, shared)

    step = size(setup.prompts, config.prompts_per_step, config.group_size)
    held_out = size(setup.held_out, len(setup.held_out), 1)
    with_reference = setup.method.needs_reference
    return estimate_bytes(setup.policy, setup.path, with_reference, step, held_out)


def estimate_bytes(
    policy: Policy, path: Implementation, with_reference: bool, step: BatchSize, held_out: BatchSize
) -> int:
    """The peak of a process whose steps and evaluations are of these sizes."""
    engine = max(map(path.runner(policy).peak_bytes, (step, held_out)))

    weights = [*policy.model.parameters(), *policy.model.buffers()]
    gradients = sum(weight.nbytes for weight in policy.trainable().values())
    float32 = [weight.numel() for weight in weights if weight.dtype == torch.float32]
    copy = policy.dtype.itemsize * sum(float32)
    cast = copy if policy.dtype.itemsize < 4 else 0
    sampling = copy * (path.name != "plain") + cast + engine  # the gradients are freed
    training = gradients + cast + path.logprobs(policy).pass_bytes(step)
    # The largest weight exists twice more while it is cast, or while its gradient is added up.
    spare = 2 * 4 * max(float32, default=0)
    lasting = sum(weight.nbytes for weight in weights) + (2 + with_reference) * gradients
    records = step.rows * step.new_tokens * STEP_TOKEN_BYTES
    return RUNTIME_BYTES + lasting + records + spare + max(sampling, training)
