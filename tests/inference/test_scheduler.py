"""Continuous batching, prefix caching and preemption."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo.inference.padded import PaddedRunner
from grpo.inference.runner import PagedRunner
from grpo.inference.sampling import Generation
from grpo.inference.scheduler import PADDING, Scheduler
from grpo.ops.cpu.backend import CpuBackend
from grpo.records import Request, SamplingParams
from grpo.trainer.logprobs import sampler_gap
from held import Held
from tiny import BOS, padded_logp, sample, tiny_policy

PROMPTS = [(BOS, *range(3, 4 + n)) for n in range(12)]
TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=12)


@settings(max_examples=300)
@given(
    st.lists(st.tuples(TOKENS, TOKENS, st.booleans(), st.integers(0, 9)), min_size=1, max_size=12),
    st.integers(1, 60),
    st.integers(1, 8),
    st.integers(1, 20),
)
def test_no_slot_is_lost_or_shared_wrongly_and_every_request_ends(asked, capacity, rows, budget):
    """The stand-in for a slot's keys and values is the prefix that they were computed from."""
    scheduler, cache, answers, ended = Scheduler(capacity, rows, budget), {}, {}, []
    pool = scheduler.pool
    for step in range(2000):
        for context, answer, has_session, arrives_at in asked:
            if arrives_at == step:
                request = Request((*context,), SamplingParams(len(answer)), has_session or None)
                scheduler.add(generation := Generation(request))
                answers[generation] = answer
        if len(ended) == len(asked):
            break
        chunks, is_prefill = scheduler.schedule()
        assert len(chunks) <= rows
        assert sum(c.end - c.start for c in chunks) <= (budget if is_prefill else len(chunks))
        for generation, slots, start, end in chunks:
            cache |= {slots[i]: generation.tokens[: i + 1] for i in range(start, end)}
        for generation, slots, _, end in chunks:
            assert [cache[s] for s in slots[:end]] == [
                generation.tokens[: n + 1] for n in range(end)
            ]
            if end == len(generation.tokens):
                generation.append(answers[generation][len(generation.logp)], 0.0)
            if generation.finish_reason:
                scheduler.finish(generation)
                ended.append(generation)
        users = Counter(slot for own in scheduler._running.values() for slot in own)
        assert users == {index: slot.users for index, slot in enumerate(pool.slots) if slot.users}
        assert pool.available == pool.capacity - len(users)
        assert PADDING not in users
    assert Counter(ended) == Counter(list(answers))
    assert len(ended) == len(asked)


@pytest.mark.parametrize(("family", "compiler"), [("llama", True), ("gemma2", False)])
def test_with_few_slots_requests_wait_or_restart_and_get_the_same_answers(
    family, compiler, monkeypatch
):
    policy, passes, own = tiny_policy(family, device="cpu"), [], Scheduler.schedule
    monkeypatch.setattr(Scheduler, "schedule", lambda self: passes.append(own(self)) or passes[-1])
    runner = PagedRunner(policy, None if compiler else CpuBackend(policy.device, torch.float32))
    runner.capacity, runner.token_budget = 250, 10
    expected = sample(PaddedRunner(policy), PROMPTS, 4, 60)
    episodes = sample(runner, PROMPTS, 4, 60)
    assert [e.sampled_ids for e in episodes] == [e.sampled_ids for e in expected]
    assert sampler_gap(padded_logp(policy, episodes), episodes).max() < 2e-4
    prefills = [chunk for chunks, is_prefill in passes if is_prefill for chunk in chunks]
    assert any(chunk.end < len(chunk.slots) for chunk in prefills)  # in chunks
    assert any(chunk.end > len(chunk.generation.request.context_ids) for chunk in prefills)
    ages = [{c.start - len(c.generation.request.context_ids) for c in each} for each, _ in passes]
    assert max(map(len, ages)) > 1  # some joined while others ran


def test_a_high_limit_on_tokens_takes_no_cache_that_is_not_used():
    def peak(limit):
        policy = tiny_policy(device="cpu", hidden_size=128, num_key_value_heads=4)
        with Held(policy) as held:
            sample(PagedRunner(replace(policy, end_ids=tuple(range(12)))), PROMPTS, 4, limit)
        return held.peak

    assert peak(400) < 1.1 * peak(40)
