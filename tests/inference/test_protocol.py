"""What any Sampler must do."""

from dataclasses import replace

import pytest
import torch

from grpo.inference.fast import FastSampler
from grpo.inference.plain import PlainSampler
from grpo.inference.sampler import MAX_WAVE_ROWS, sample_all
from grpo.ops.scorer import sampler_gap
from grpo.records import Episode
from tiny import BOS, nudge, padded_logp, requests, tiny_policy

pytestmark = pytest.mark.parametrize("kind", [FastSampler, PlainSampler])
PROMPTS = [(BOS, 4), (BOS, 5, 6, 7), (BOS, 8)]


def test_requests_of_any_kind_may_come_at_any_time_and_get_the_turns_they_would_alone(kind):
    policy = tiny_policy()
    asked = requests(PROMPTS, 2, 6) + requests(PROMPTS, 1, 3) + requests(PROMPTS, 1, 6, greedy=True)
    sampler, ids, turns = kind(policy, max_groups=2), [], {}
    for count, request in enumerate(reversed(asked), 1):
        ids.insert(0, sampler.submit(request))
        turns |= sampler.advance() if count % 5 == 0 else {}
    for ended in iter(sampler.advance, {}):
        turns |= ended
    assert sorted(turns) == sorted(ids)
    for id_, request in zip(ids, asked, strict=True):
        (alone,) = sample_all(kind(policy), [request])
        assert replace(turns[id_], sampler_logp=()) == replace(alone, sampler_logp=())


def test_after_sync_queued_requests_get_the_new_weights_and_their_version(kind):
    policy = tiny_policy()
    sampler = kind(policy, max_groups=1)
    for request in requests(PROMPTS, 2, 6):
        sampler.submit(request)
    before = sampler.advance()
    nudge(policy.model)
    sampler.sync(7)
    after = sampler.advance()
    for turns, version in [(before, 0), (after, 7)]:
        episodes = [Episode((turn,)) for turn in turns.values()]
        assert [turn.policy_version for turn in turns.values()] == [version] * 2
        assert (sampler_gap(padded_logp(policy, episodes), episodes).max() < 2e-4) == (version == 7)


def test_a_sync_restarts_answers_that_had_begun(kind):
    policy = replace(tiny_policy(), end_ids=())
    sampler, asked = kind(policy), requests(PROMPTS[:1], 2, 9) + requests(PROMPTS, 1, 2)
    for request in asked:
        sampler.submit(request)
    first = sampler.advance()
    nudge(policy.model)
    sampler.sync(1)
    later = [Episode((turn,)) for ended in iter(sampler.advance, {}) for turn in ended.values()]
    assert len(first) + len(later) == len(asked)
    assert sampler_gap(padded_logp(policy, later), later).max() < 2e-4


def test_it_leaves_the_global_generator_to_the_rewards(kind):
    sampler, state = kind(tiny_policy()), torch.get_rng_state()
    sample_all(sampler, requests(PROMPTS, 2, 6))
    assert torch.equal(torch.get_rng_state(), state)


def test_waves_are_of_even_size_and_cut_only_a_group_that_is_too_large(kind):
    def waves(prompts, group_size):
        sampler = kind(tiny_policy())
        for request in requests([(BOS, n) for n in range(prompts)], group_size, 1):
            sampler.submit(request)
        return [len(turns) for turns in iter(sampler.advance, {})]

    assert waves(5, MAX_WAVE_ROWS // 4) == [192, 128]
    assert waves(1, MAX_WAVE_ROWS + 2) == [129, 129]
