"""A sampler that keeps its cache between turns, held to one that starts afresh."""

from dataclasses import replace

import numpy as np
import pytest

from grpo.inference import fast, prefixes
from grpo.inference.sampler import sample_all
from grpo.models.memory import cache_bytes
from grpo.ops.scorer import sampler_gap
from grpo.records import Episode, Request
from tiny import BOS, padded_logp, requests, tiny_policy

OPENING = (BOS, *range(3, 23)) * 4  # over one block of attention


def three_rounds(sampler):
    """Some contexts go on, one is rewritten in its middle, and one is asked again."""
    turns = latest = sample_all(sampler, requests([OPENING, (*OPENING[:70], 5)], 3, 9))
    for number in (1, 2):
        contexts = [
            (*t.context_ids, *t.sampled_ids, *[4 + number] * n) for n, t in enumerate(latest)
        ]
        contexts[1], contexts[2] = (*contexts[1][:40], 9, *contexts[1][40:]), latest[2].context_ids
        seeds = np.random.SeedSequence(number).spawn(len(contexts))
        latest = sample_all(
            sampler, [Request(c, 9, s) for c, s in zip(contexts, seeds, strict=True)]
        )
        turns = turns + latest
    return turns


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("room", [0, 50, 95, 10_000])
def test_kept_keys_and_values_change_no_turn(family, static, room, monkeypatch):
    policy = replace(tiny_policy(family), memory_budget=2**30)
    share = (room + 0.5) * cache_bytes(policy.text_config) / 2**30
    monkeypatch.setattr(prefixes, "BUDGET_SHARE", share)
    monkeypatch.setattr(fast, "STATIC_DEVICES", (policy.device.type,) if static else ())
    sampler = fast.FastSampler(policy)
    expected = three_rounds(sampler)
    with sampler.keeping():
        turns = three_rounds(sampler)
    assert [turn.sampled_ids for turn in turns] == [turn.sampled_ids for turn in expected]
    episodes = [Episode((turn,)) for turn in turns]
    assert sampler_gap(padded_logp(policy, episodes), episodes).max() < 2e-4


def test_a_later_turn_computes_only_its_new_tokens_and_only_until_the_weights_change():
    policy, read = tiny_policy(), []
    embedding = policy.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    sampler = fast.FastSampler(policy)

    def prefilled(context):
        read.clear()
        (turn,) = sample_all(sampler, requests([context], 1, 6))
        return turn, read[0]

    with sampler.keeping():
        first, count = prefilled(OPENING)
        assert count == len(OPENING)
        assert prefilled(later := (*OPENING, *first.sampled_ids, 7, 8))[1] == 3
        sampler.sync(1)
        assert prefilled(later)[1] == len(later)
    assert prefilled(later)[1] == len(later)
