"""Sampling and scoring stay within the memory budget, or grow linearly in one sequence's length."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from grpo.inference.fast import FastSampler
from grpo.inference.plain import PlainSampler
from grpo.models.memory import LEAST_GROWTH, BatchSize
from grpo.ops import attention, blockwise
from grpo.ops.attention import TreeAttention
from grpo.ops.scorer import sampler_gap
from grpo.ops.tree import build_tree
from grpo.run.paths import fast_path, plain_path
from held import Held
from tiny import (
    episode,
    padded_logp,
    ragged_episodes,
    requests,
    sample,
    tiny_policy,
    tree_logp,
)

BUDGET = 20_000_000
EAGER = {"attn_implementation": "eager"}


def budgeted(family="llama", budget=BUDGET, **settings):
    policy = tiny_policy(family, device="cpu", max_position_embeddings=8192, **settings)
    return replace(policy, end_ids=(), memory_budget=budget)


def prompts(lengths):
    rng = np.random.default_rng(0)
    return [tuple(rng.integers(20, size=length).tolist()) for length in lengths]


def peaks(path, policy, lengths, group_size, new_tokens):
    """The bytes of the first wave, and of the larger of the first and the last micro-batch."""
    path, asked = path(policy), requests(prompts(lengths), group_size, new_tokens)
    for request in asked:
        path.sampler.submit(request)
    with Held(policy) as sampling:
        path.sampler.advance()
    answers = prompts([new_tokens] * len(asked))
    episodes = [episode(r.context_ids, ids) for r, ids in zip(asked, answers, strict=True)]
    parts = path.scorer.split(episodes)
    with Held(policy) as scoring:
        for part in parts[:1] + parts[1:][-1:]:
            sum(path.scorer.score(policy, [episodes[i] for i in part], True)).sum().backward()
    gradients = sum(weight.nbytes for weight in policy.model.parameters())
    return sampling.peak, scoring.peak - gradients


# name -> (prompts' lengths, group size, new tokens, the model's settings)
BATCHES = {
    "long prompts": (range(400, 368, -4), 4, 2, {}),
    "large vocabulary": ([5], 512, 2, {"vocab_size": 15_000, "hidden_size": 8}),
    "large group on a long prompt": ([700], 256, 3, {"num_attention_heads": 8}),
    "long answers": ([5], 256, 40, {"num_key_value_heads": 4, "hidden_size": 128}),
    "evaluation": ([500, *range(2, 200)], 1, 2, {}),
}


@pytest.mark.parametrize(
    ("path", "family", "batch", "more"),
    [
        *((path, "llama", name, {}) for path in (fast_path, plain_path) for name in BATCHES),
        (plain_path, "mistral", "long prompts", {}),
        (plain_path, "gemma2", "long prompts", {}),
        (plain_path, "llama", "evaluation", EAGER),
    ],
)
def test_a_wave_and_a_pass_stay_within_the_budget_and_their_estimates(path, family, batch, more):
    lengths, group_size, new_tokens, settings = BATCHES[batch]
    policy = budgeted(family, **settings | more)
    wave, one_pass = peaks(path, policy, lengths, group_size, new_tokens)
    size = BatchSize(len(lengths), group_size, max(lengths), new_tokens)
    assert wave < path(policy).sampler.peak_bytes(size) <= BUDGET
    assert one_pass < path(policy).scorer.pass_bytes(policy, size) <= BUDGET


@pytest.mark.parametrize(
    ("path", "family", "checkpointing"),
    [
        (fast_path, "llama", False),
        (fast_path, "llama", True),
        (plain_path, "llama", False),
        (plain_path, "mistral", False),
        (plain_path, "gemma2", True),
    ],
)
def test_a_sequence_beyond_the_budget_takes_memory_linear_in_its_length(
    path, family, checkpointing
):
    policy = replace(budgeted(family, 10**6), gradient_checkpointing=checkpointing)
    short, long = (peaks(path, policy, [length], 1, 2) for length in (512, 1536))
    assert long[0] < 3.2 * short[0]
    assert long[1] < 3.2 * short[1]
    size = BatchSize(1, 1, 1536, 2)
    assert long[0] < path(policy).sampler.peak_bytes(size)
    assert long[1] < path(policy).scorer.pass_bytes(policy, size)


def logp_and_gradient(scorer, policy):
    logp = scorer(policy, ragged_episodes()[6:])
    gradients = torch.autograd.grad(logp.sum(), list(policy.model.parameters()))
    return logp, torch.cat([gradient.flatten() for gradient in gradients])


def assert_same(found, expected):
    assert_close(found[0], expected[0], atol=1e-4, rtol=0)
    assert (found[1] - expected[1]).norm() < 5e-5 * expected[1].norm()


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lean_tree_attention_gives_the_plain_paths_gradient_and_answers(checkpointing, monkeypatch):
    monkeypatch.setattr(attention, "LEAN_BLOCK_NODES", 64)
    policy = replace(budgeted("qwen2", 10**6), gradient_checkpointing=checkpointing)
    assert TreeAttention(policy, build_tree(prompts([150])))._lean
    assert_same(logp_and_gradient(tree_logp, policy), logp_and_gradient(padded_logp, policy))
    episodes = sample(FastSampler(policy), prompts([150, 140]), 2, 3)
    assert sampler_gap(padded_logp(policy, episodes), episodes).max() < 2e-4


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in ("llama", "mistral", "qwen2-window", "gemma2")),
        ("gpt2", EAGER),
    ],
)
def test_attention_in_blocks_gives_the_models_own_gradient_and_answers(
    family, settings, monkeypatch
):
    def answers():
        episodes = sample(PlainSampler(policy), prompts([150, 3, 90]), 2, 4)
        assert sampler_gap(padded_logp(policy, episodes), episodes).max() < 2e-4
        return [episode.sampled_ids for episode in episodes]

    policy = budgeted(family, None, **settings)
    own = policy.model.config._attn_implementation
    expected, expected_answers = logp_and_gradient(padded_logp, policy), answers()
    monkeypatch.setattr(blockwise, "BLOCK_QUERIES", 64)
    for checkpointing in (False, True):
        changed = replace(policy, gradient_checkpointing=checkpointing)
        assert_same(logp_and_gradient(padded_logp, changed), expected)
    assert answers() == expected_answers
    assert policy.model.config._attn_implementation == own


def test_a_model_whose_attention_cannot_be_replaced_has_its_tables_counted(monkeypatch):
    monkeypatch.setattr(blockwise, "attention_is_replaceable", lambda model: False)
    assert max(peaks(plain_path, budgeted(**EAGER), range(300, 292, -1), 4, 2)) < BUDGET


def test_a_state_space_models_states_are_counted():
    policy = budgeted("mamba", state_size=32, num_attention_heads=0)
    assert max(peaks(plain_path, policy, [20] * 8, 16, 2)) < BUDGET


def waves(sampler, lengths, sizes):
    """The requests of each wave, without decoding them."""
    for first, (length, size) in enumerate(zip(lengths, sizes, strict=True)):
        for request in requests([(first,) * length], size, 8):
            sampler.submit(request)
    while sampler._queue:
        yield list(sampler.take_wave().values())


def test_one_long_prompt_does_not_shrink_the_waves_of_the_others():
    found = waves(FastSampler(budgeted()), [*[10] * 100, 8000], [1] * 101)
    assert len(list(found)) <= 3


POLICY = budgeted(budget=2 * 10**6)


@given(
    st.sampled_from([FastSampler, PlainSampler]),
    st.lists(st.tuples(st.integers(1, 900), st.integers(1, 40)), min_size=1, max_size=6),
)
def test_every_request_is_in_one_wave_and_only_a_single_prompts_wave_exceeds(kind, groups):
    sampler, taken = kind(POLICY), 0
    for wave in waves(sampler, *zip(*groups, strict=True)):
        contexts = [request.context_ids for request in wave]
        widest, longest = max(map(contexts.count, contexts)), max(map(len, contexts))
        size = sampler.wave_bytes(BatchSize(len(set(contexts)), widest, longest, 8))
        alone = sampler.wave_bytes(BatchSize(1, 1, longest, 8))
        allowed = LEAST_GROWTH * alone if len(set(contexts)) == 1 else 0
        assert size <= max(POLICY.budget_bytes, allowed)
        taken += len(wave)
    assert taken == sum(size for _, size in groups)
