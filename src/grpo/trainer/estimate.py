"""A rough peak of a training run's memory."""

from grpo.model.policy import Policy
from grpo.trainer.paths import ComputePath

RUNTIME_BYTES = 2**29  # torch and transformers themselves


def fixed_bytes(policy: Policy, with_reference: bool) -> int:
    """The weights, their gradients, AdamW's moments and the reference: the least a run needs."""
    weights = sum(parameter.numel() for parameter in policy.model.parameters())
    trained = sum(parameter.numel() for parameter in policy.trainable().values())
    return 4 * (weights + (4 if with_reference else 3) * trained)


def estimate_bytes(
    policy: Policy, path: ComputePath, with_reference: bool, longest: int = 0
) -> int:
    """With full micro-batches. One holds the `longest` sequence, whatever that costs."""
    weights = sum(parameter.numel() for parameter in policy.model.parameters())
    trained = sum(parameter.numel() for parameter in policy.trainable().values())
    fast, budget = path.name == "fast", policy.budget_bytes
    always = fixed_bytes(policy, with_reference) - 4 * trained
    working_copy = policy.dtype.itemsize * weights
    cast = working_copy if policy.dtype.itemsize < 4 else 0
    sampling = (working_copy if fast else cast) + budget
    activations = int(budget * max(1, longest / max(1, path.scorer.token_budget)))
    training = 4 * trained + cast + activations
    # The largest weight exists twice more while it is cast, or while its gradient is added up.
    spare = 2 * 4 * max(parameter.numel() for parameter in policy.model.parameters())
    peak = always + spare + max(sampling, training)  # gradients are freed before sampling
    return RUNTIME_BYTES + peak
