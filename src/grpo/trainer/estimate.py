"""A rough peak of a training run's memory."""

from collections.abc import Sequence
from math import ceil

from grpo.model.memory import BatchSize
from grpo.model.policy import Policy
from grpo.records import Prompt
from grpo.sampling.sampler import WaveSampler
from grpo.scoring.tree import common_length
from grpo.trainer.paths import ComputePath
from grpo.trainer.setup import Setup

RUNTIME_BYTES = 2**29  # torch and transformers themselves
STEP_TOKEN_BYTES = 256  # a sampled token in its turn, and in the tables of the objective


def fixed_bytes(policy: Policy, with_reference: bool) -> int:
    """The weights, their gradients, AdamW's moments and the reference: the least a run needs."""
    weights = sum(parameter.numel() for parameter in policy.model.parameters())
    trained = sum(parameter.numel() for parameter in policy.trainable().values())
    return 4 * (weights + (4 if with_reference else 3) * trained)


def estimate_run_bytes(setup: Setup) -> int:
    """The peak of one process that trains as `setup` says, and evaluates."""
    config, processes = setup.config, setup.world.size

    def size(prompts: Sequence[Prompt], count: int, group_size: int) -> BatchSize:
        ids = [prompt.ids for prompt in prompts] or [()]
        shared = common_length(min(ids), max(ids))  # all the others sort between these two
        own = max(1, ceil(count / processes))
        return BatchSize(own, group_size, max(map(len, ids)), config.max_new_tokens, shared)

    step = size(setup.prompts, config.prompts_per_step, config.group_size)
    held_out = size(setup.held_out, len(setup.held_out), 1)
    with_reference = config.make_objective().beta > 0
    return estimate_bytes(setup.policy, setup.path, with_reference, step=step, held_out=held_out)


def estimate_bytes(
    policy: Policy,
    path: ComputePath,
    with_reference: bool,
    longest: int = 0,
    *,
    step: BatchSize | None = None,
    held_out: BatchSize | None = None,
) -> int:
    """The peak of a process whose steps and evaluations are of these sizes.

    Without `step`, the budget counts as full, or as exceeded by a sequence of `longest` tokens.
    """
    budget, sampler = policy.budget_bytes, path.sampler
    wave, one_pass, records = budget, budget, 0
    if step is None:
        one_pass = max(budget, path.scorer.pass_bytes(policy, BatchSize(1, 1, longest, 1)))
    else:
        one_pass = path.scorer.pass_bytes(policy, step)
        records = step.rows * step.new_tokens * STEP_TOKEN_BYTES
        if isinstance(sampler, WaveSampler):
            wave = max(sampler.peak_bytes(size) for size in (step, held_out) if size)

    weights = [parameter.numel() for parameter in policy.model.parameters()]
    gradients = 4 * sum(parameter.numel() for parameter in policy.trainable().values())
    working_copy = policy.dtype.itemsize * sum(weights)
    cast = working_copy if policy.dtype.itemsize < 4 else 0
    sampling = (working_copy if path.name == "fast" else cast) + wave  # the gradients are freed
    training = gradients + cast + one_pass
    # The largest weight exists twice more while it is cast, or while its gradient is added up.
    spare = 2 * 4 * max(weights)
    always = RUNTIME_BYTES + fixed_bytes(policy, with_reference) - gradients + records
    return always + spare + max(sampling, training)
