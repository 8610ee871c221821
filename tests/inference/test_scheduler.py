"""Continuous batching, prefix caching and preemption."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo.inference.limits import EngineLimits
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


@settings(max_examples=500)
@given(
    st.lists(st.tuples(TOKENS, TOKENS, st.booleans(), st.integers(0, 9)), min_size=1, max_size=12),
    st.builds(EngineLimits, *(st.integers(1, most) for most in (60, 8, 20, 40))),
    st.sampled_from([{}, {"is_recurrent": True}, *({"window": size} for size in (1, 2, 5))]),
)
def test_no_slot_is_lost_or_shared_wrongly_and_every_request_ends(asked, limits, kind):
    """A slot's content here is the prefix that it was computed from."""
    limits, answers, ended = replace(limits, **kind), {}, []
    scheduler, full, recent = Scheduler(limits), {}, {}
    for step in range(2000):
        for context, answer, has_session, arrives_at in asked:
            if arrives_at == step:
                request = Request((*context,), SamplingParams(len(answer)), has_session or None)
                scheduler.add(generation := Generation(request))
                answers[generation] = answer
        if len(ended) == len(asked):
            break
        chunks, is_prefill = scheduler.schedule()
        assert len(chunks) <= limits.max_rows
        most = limits.token_budget if is_prefill else len(chunks)
        assert sum(chunk.end - chunk.start for chunk in chunks) <= most
        for generation, own, start, end in chunks:
            tokens = generation.tokens
            full |= {own.full[i]: tokens[: i + 1] for i in range(start, end)}
            if limits.window:
                recent |= {own.recent[i]: tokens[: i + 1] for i in range(start, end)}
            elif limits.is_recurrent:
                assert not start or recent[own.recent[start - 1]] == tokens[:start]
                recent[own.recent[end - 1]] = tokens[:end]
        for generation, own, start, end in chunks:
            tokens = generation.tokens
            assert all(full[own.full[i]] == tokens[: i + 1] for i in range(end))
            seen = range(max(0, start - limits.window + 1), end) if limits.window else ()
            assert all(recent[own.recent[i]] == tokens[: i + 1] for i in seen)
            assert sum(map(bool, own.recent)) <= limits.held + end - start  # the rest are freed
            if end == len(tokens):
                generation.append(answers[generation][len(generation.logp)], 0.0)
            if generation.finish_reason:
                scheduler.finish(generation)
                ended.append(generation)
        assert PADDING not in full | recent
        for pool, name in [(scheduler.pool, "full"), (scheduler.recent, "recent")]:
            held = [getattr(own, name) for own in scheduler._running.values()]
            users = Counter(slot for own in held for slot in own if slot)
            assert users == {i: slot.users for i, slot in enumerate(pool.slots) if slot.users}
            assert pool.available == pool.capacity - len(users)
    assert Counter(ended) == Counter(list(answers))
    assert len(ended) == len(asked)


@pytest.mark.parametrize(("family", "compiler"), [("llama", True), ("gemma2", False)])
def test_with_few_slots_requests_wait_or_restart_and_get_the_same_answers(
    family, compiler, monkeypatch
):
    policy, passes, own = tiny_policy(family, device="cpu"), [], Scheduler.schedule
    policy = replace(policy, end_ids=())
    monkeypatch.setattr(Scheduler, "schedule", lambda self: passes.append(own(self)) or passes[-1])
    runner = PagedRunner(policy, None if compiler else CpuBackend(policy.device, torch.float32))
    runner.limits = replace(runner.limits, capacity=150, token_budget=10)
    expected = sample(PaddedRunner(policy), PROMPTS[::-1], 3, 24)
    episodes = sample(runner, PROMPTS[::-1], 3, 24)
    assert [e.sampled_ids for e in episodes] == [e.sampled_ids for e in expected]
    assert sampler_gap(padded_logp(policy, episodes), episodes).max() < 2e-4
    prefills = [chunk for chunks, is_prefill in passes if is_prefill for chunk in chunks]
    assert any(
        chunk.end < len(chunk.generation.request.context_ids) for chunk in prefills
    )  # in chunks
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


def test_slots_behind_a_sliding_window_are_freed():
    def peak(length):
        policy = tiny_policy("mistral", device="cpu", hidden_size=128, num_key_value_heads=4)
        with Held(policy) as held:
            sample(PagedRunner(replace(policy, end_ids=())), PROMPTS[:2], 8, length)
        return held.peak

    assert peak(150) < 1.1 * peak(30)
