"""Waves that join running ones, and a cache that follows the tokens in use."""

from dataclasses import replace

import pytest

from grpo.inference import cache, fast
from grpo.inference.fast import FastSampler
from grpo.inference.plain import PlainSampler
from grpo.models import kernels
from grpo.models.memory import BatchSize
from grpo.ops.scorer import sampler_gap
from held import Held
from tiny import BOS, padded_logp, sample, tiny_policy

PROMPTS = [(BOS, *range(3, 4 + n)) for n in range(12)]


@pytest.mark.parametrize(("family", "compiler"), [("llama", True), ("gemma2", False)])
def test_waiting_groups_take_the_places_of_ended_answers(family, compiler, monkeypatch):
    policy, together, own = tiny_policy(family, device="cpu"), [], fast.step_together
    monkeypatch.setattr(cache, "GROWTH", 4)
    monkeypatch.setattr(cache.BranchCache, "_room", 4)
    monkeypatch.setattr(fast, "step_together", lambda p, w: together.append(len(w)) or own(p, w))
    if not compiler:
        monkeypatch.setattr(kernels, "work", lambda *_: False)
    expected = sample(PlainSampler(policy), PROMPTS, 4, 60)
    budget = FastSampler(policy).wave_bytes(BatchSize(4, 4, 13, 60))
    with Held(policy) as held:
        episodes = sample(FastSampler(replace(policy, memory_budget=budget)), PROMPTS, 4, 60)
    assert [e.sampled_ids for e in episodes] == [e.sampled_ids for e in expected]
    assert sampler_gap(padded_logp(policy, episodes), episodes).max() < 2e-4
    assert held.peak < budget
    longest = [max(e.length for e in expected[start : start + 16]) for start in (0, 16, 32)]
    assert max(together) > 1
    assert len(together) < sum(longest) - 3  # which is what one wave after the other would take


def test_a_high_limit_on_tokens_takes_no_cache_that_is_not_used():
    def peak(limit):
        policy = tiny_policy(device="cpu", hidden_size=128, num_key_value_heads=4)
        with Held(policy) as held:
            sample(FastSampler(replace(policy, end_ids=tuple(range(12)))), PROMPTS, 4, limit)
        return held.peak

    assert peak(400) < 1.1 * peak(40)
