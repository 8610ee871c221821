"""Choose a sampler and a scorer for the model: the fast ones if they fit it, or the plain ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch

from grpo.errors import UserError, describe
from grpo.model import families, lora
from grpo.model.memory import is_out_of_memory
from grpo.model.policy import Policy
from grpo.records import Episode, Request
from grpo.sampling.fast import FastSampler
from grpo.sampling.plain import PlainSampler
from grpo.sampling.sampler import Sampler, sample_all
from grpo.scoring.fast import FastScorer
from grpo.scoring.plain import PlainScorer
from grpo.scoring.scorer import Scorer, sampler_gap

TRIAL_TOLERANCE = 5e-3  # in log-probability; float32 rounding is about 1e-4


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


def choose_path(policy: Policy, longest: int) -> tuple[ComputePath, str | None]:
    """The path for sequences of up to `longest` tokens and, if it is the plain one, the reason."""
    obstacle = _fast_path_obstacle(policy, longest) or _trial_fault(policy, fast_path)
    if obstacle is None:
        return fast_path(policy), None
    unpadded = partial(plain_path, max_groups=1)  # some models are disturbed by left padding
    uncached = partial(unpadded, use_cache=False)
    for make_path in (plain_path, unpadded, uncached):
        if (fault := _trial_fault(policy, make_path)) is None:
            return make_path(policy), obstacle
    raise UserError(f"This model cannot be trained, since {fault}. Use another --model.")


def _fast_path_obstacle(policy: Policy, longest: int) -> str | None:
    if obstacle := families.fast_path_obstacle(policy.model.config, longest):
        return obstacle
    if type(policy.model.get_output_embeddings()) is not torch.nn.Linear:
        return "its output layer is adapted, or otherwise not a plain linear layer"
    if policy.is_adapter and (layer := lora.unfamiliar_layer(policy.model)):
        return f"its adapter changes {layer} in a way that the fast path does not know"
    return None


@torch.no_grad()
def _trial_fault(policy: Policy, make_path: Callable[[Policy], ComputePath]) -> str | None:
    """Sample and score a few tokens, and say how that differs from the model's own forward pass."""
    policy = replace(policy, dtype=torch.float32, temperature=1.0, end_ids=(), stops=None)
    path, vocabulary = make_path(policy), policy.text_config.vocab_size
    contexts = [tuple(7 * i % vocabulary for i in range(1, n)) for n in (3, 7)]
    requests = [
        Request(ids, 3, np.random.SeedSequence(seed)) for ids in contexts for seed in (0, 1)
    ]
    try:
        episodes = [Episode((turn,)) for turn in sample_all(path.sampler, requests)]
        logps = [score(policy, episodes).logp for score in {PlainScorer.score, path.scorer.score}]
        gap = torch.cat([sampler_gap(logp, episodes) for logp in logps]).max()
    except Exception as error:  # a release of transformers may have changed what we rely on
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        return f"a trial run raised {describe(error)}"
    if gap <= TRIAL_TOLERANCE:
        return None
    return f"sampling and scoring differ by {gap:.2g} in log-probability on a trial run"
