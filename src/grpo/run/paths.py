"""Choose a sampler and a scorer for the model: the fast ones if they fit it, or the plain ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch

from grpo.errors import UserError
from grpo.inference.fast import FastSampler
from grpo.inference.plain import PlainSampler
from grpo.inference.sampler import Sampler
from grpo.models import families, lora
from grpo.models.policy import Policy
from grpo.ops.fast import FastScorer
from grpo.ops.plain import PlainScorer
from grpo.ops.scorer import Scorer
from grpo.records import TokenIds
from grpo.run.self_test import trial_fault

# From the quickest to the safest. Some models are disturbed by left padding, or by their cache.
PLAIN_SAMPLERS: list[dict[str, Any]] = [
    {"shares_prefill": True},
    {"shares_prefill": True, "max_groups": 1},
    {},
    {"max_groups": 1},
    {"max_groups": 1, "use_cache": False},
]


@dataclass(frozen=True)
class ComputePath:
    name: Literal["fast", "plain"]
    sampler: Sampler
    scorer: Scorer


def fast_path(policy: Policy) -> ComputePath:
    return ComputePath("fast", FastSampler(policy), FastScorer.within_budget(policy))


def plain_path(policy: Policy, **sampler_options: Any) -> ComputePath:
    sampler = PlainSampler(policy, **sampler_options)
    return ComputePath("plain", sampler, PlainScorer.within_budget(policy))


def choose_path(
    policy: Policy, longest: int, with_images: Sequence[TokenIds] = ()
) -> tuple[ComputePath, str | None]:
    """The path for sequences of up to `longest` tokens and, if it is the plain one, the reason.

    `with_images` has some of the run's prompts that have any.
    """

    def fault_of(make_path: Callable[[Policy], ComputePath]) -> str | None:
        def parts(policy: Policy) -> tuple[Sampler, Scorer]:
            path = make_path(policy)
            return path.sampler, path.scorer

        return trial_fault(policy, parts, longest, with_images)

    obstacle = _fast_path_obstacle(policy) or fault_of(fast_path)
    if obstacle is None:
        return fast_path(policy), None
    # Without a cache, a sampled placeholder would be counted among the pictures'.
    for options in PLAIN_SAMPLERS[:-1] if with_images else PLAIN_SAMPLERS:
        if (fault := fault_of(partial(plain_path, **options))) is None:
            return plain_path(policy, **options), obstacle
    fix = "--base-precision float32 or another --model" if policy.dequantizer else "another --model"
    fix += ", or check any processor_kwargs" if with_images else ""
    raise UserError(f"This model cannot be trained, since {str(fault).rstrip('.')}. Use {fix}.")


def _fast_path_obstacle(policy: Policy) -> str | None:
    if obstacle := families.fast_path_obstacle(policy.model.config):
        return obstacle
    if policy.tower and (kind := policy.model.config.model_type) not in families.IMAGE_FAMILIES:
        return f"the fast path does not know how {kind} reads images"
    head = policy.model.get_output_embeddings()
    if type(head) is not torch.nn.Linear or head.bias is not None:
        return "its output layer is adapted, or otherwise more than a matrix"
    if policy.is_adapter and (layer := lora.unfamiliar_layer(families.text_model(policy.model))):
        return f"its adapter changes {layer} in a way that the fast path does not know"
    return None
