"""Sampling and scoring stay within the memory budget, or grow linearly in one sequence's length."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from grpo.inference.padded import PaddedRunner
from grpo.inference.runner import PagedRunner
from grpo.inference.sampling import Generation
from grpo.inference.scheduler import Scheduler
from grpo.models.memory import LEAST_GROWTH, BatchSize
from grpo.ops import attention, padded
from grpo.ops.attention import Rule, TreeAttention, build_tree
from grpo.run.self_test import FAST_PATH, PLAIN_PATH
from grpo.trainer.logprobs import sampler_gap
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
    """The bytes of sampling, and of the larger of the first and the last micro-batch."""
    with Held(policy) as sampling:
        sample(path.runner(policy), prompts(lengths), group_size, new_tokens)
    asked = requests(prompts(lengths), group_size, new_tokens)
    answers = prompts([new_tokens] * len(asked))
    episodes = [episode(r.context_ids, ids) for r, ids in zip(asked, answers, strict=True)]
    parts = path.logprobs(policy).split(episodes)
    with Held(policy) as scoring:
        for part in parts[:1] + parts[1:][-1:]:
            sum(path.logprobs(policy)([episodes[i] for i in part], True)).sum().backward()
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
        *((path, "llama", name, {}) for path in (FAST_PATH, PLAIN_PATH) for name in BATCHES),
        (PLAIN_PATH, "mistral", "long prompts", {}),
        (PLAIN_PATH, "gemma2", "long prompts", {}),
        (PLAIN_PATH, "llama", "evaluation", EAGER),
    ],
)
def test_sampling_and_a_pass_stay_within_the_budget_and_their_estimates(path, family, batch, more):
    lengths, group_size, new_tokens, settings = BATCHES[batch]
    policy = budgeted(family, **settings | more)
    sampling, one_pass = peaks(path, policy, lengths, group_size, new_tokens)
    size = BatchSize(len(lengths), group_size, max(lengths), new_tokens)
    assert sampling < path.runner(policy).peak_bytes(size) <= BUDGET
    assert one_pass < path.logprobs(policy).pass_bytes(size) <= BUDGET


@pytest.mark.parametrize(
    ("path", "family", "checkpointing"),
    [
        (FAST_PATH, "llama", False),
        (FAST_PATH, "llama", True),
        (PLAIN_PATH, "llama", False),
        (PLAIN_PATH, "mistral", False),
        (PLAIN_PATH, "gemma2", True),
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
    assert long[0] < path.runner(policy).peak_bytes(size)
    assert long[1] < path.logprobs(policy).pass_bytes(size)


def logp_and_gradient(logp_of, policy):
    logp = logp_of(policy, ragged_episodes()[6:])
    gradients = torch.autograd.grad(logp.sum(), list(policy.model.parameters()))
    return logp, torch.cat([gradient.flatten() for gradient in gradients])


def assert_same(found, expected):
    assert_close(found[0], expected[0], atol=1e-4, rtol=0)
    assert (found[1] - expected[1]).norm() < 5e-5 * expected[1].norm()


@pytest.mark.parametrize("checkpointing", [False, True])
def test_low_memory_attention_gives_the_plain_paths_gradient_and_answers(
    checkpointing, monkeypatch
):
    monkeypatch.setattr(attention, "LOW_MEMORY_BLOCK_NODES", 64)
    policy = replace(budgeted("qwen2", 10**6), gradient_checkpointing=checkpointing)
    assert TreeAttention(policy, build_tree(prompts([150])), None, None, 64).low_memory
    assert_same(logp_and_gradient(tree_logp, policy), logp_and_gradient(padded_logp, policy))
    episodes = sample(PagedRunner(policy), prompts([150, 140]), 2, 3)
    assert sampler_gap(padded_logp(policy, episodes), episodes).max() < 2e-4


def test_many_short_chunks_after_long_contexts_get_masks_within_the_budget():
    policy, masks = budgeted("llama", 10**6), []
    tree = build_tree([(n, *range(100)) for n in range(40)])
    new = np.concatenate([path[-3:] for path in tree.paths])
    query, key, value = torch.randn(len(new), 1, 2, 8), *torch.randn(2, len(tree.tokens), 1, 8)

    def sdpa(query, key, value, mask, scale, low_memory):
        masks.append(mask.nbytes)
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask)

    def attend(policy):
        return TreeAttention(policy, tree, new, sdpa, 1024)(Rule(0, 1.0), query, key, value)

    whole = attend(budgeted("llama", 10**10))
    assert masks.pop() > policy.budget_bytes
    assert_close(attend(policy), whole)
    assert max(masks) < 1.1 * attention.MASK_SHARE * policy.budget_bytes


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
        episodes = sample(PaddedRunner(policy), prompts([150, 3, 90]), 2, 4)
        assert sampler_gap(padded_logp(policy, episodes), episodes).max() < 2e-4
        return [episode.sampled_ids for episode in episodes]

    policy = budgeted(family, None, **settings)
    own = policy.model.config._attn_implementation
    expected, expected_answers = logp_and_gradient(padded_logp, policy), answers()
    monkeypatch.setattr(padded, "BLOCK_QUERIES", 64)
    for checkpointing in (False, True):
        changed = replace(policy, gradient_checkpointing=checkpointing)
        assert_same(logp_and_gradient(padded_logp, changed), expected)
    assert answers() == expected_answers
    assert policy.model.config._attn_implementation == own


def test_a_model_whose_attention_cannot_be_replaced_has_its_tables_counted(monkeypatch):
    monkeypatch.setattr(padded, "attention_is_replaceable", lambda model: False)
    assert max(peaks(PLAIN_PATH, budgeted(**EAGER), range(300, 292, -1), 4, 2)) < BUDGET


def test_a_state_space_models_states_are_counted():
    policy = budgeted("mamba", state_size=32, num_attention_heads=0)
    assert max(peaks(PLAIN_PATH, policy, [20] * 8, 16, 2)) < BUDGET


def generations(lengths, sizes):
    return [
        Generation(request)
        for first, (length, size) in enumerate(zip(lengths, sizes, strict=True))
        for request in requests([(first,) * length], size, 8, stop_token_ids=())
    ]


def passes(runner, asked):
    """Each of the scheduler's, without a model. No two answers share a token."""
    scheduler = Scheduler(runner.limits)
    left = {generation: token for token, generation in enumerate(asked)}
    for generation in asked:
        scheduler.add(generation)
    while left:
        chunks, is_prefill = scheduler.schedule()
        yield chunks, is_prefill
        for generation, slots, _, end in chunks:
            if end == len(slots.full):
                generation.append(left[generation], 0.0)
            if generation.finish_reason:
                scheduler.finish(generation)
                del left[generation]


def test_one_long_prompt_does_not_shrink_the_batches_of_the_others():
    found = passes(PagedRunner(budgeted()), generations([*[10] * 100, 8000], [1] * 101))
    assert sum(not is_prefill for _, is_prefill in found) <= 3 * 7


POLICY = budgeted(budget=2 * 10**6)
GROUPS = st.lists(st.tuples(st.integers(1, 900), st.integers(1, 40)), min_size=1, max_size=6)


@given(GROUPS)
def test_every_request_is_answered_and_the_cache_exceeds_only_for_a_long_sequence(groups):
    runner, asked = PagedRunner(POLICY), generations(*zip(*groups, strict=True))
    allowed = max(runner.limits.capacity, LEAST_GROWTH * (max(groups)[0] + 8))
    for chunks, is_prefill in passes(runner, asked):
        assert max(max(chunk.slots.full) for chunk in chunks) <= allowed
        assert len(chunks) <= runner.limits.max_rows
        assert not is_prefill or sum(c.end - c.start for c in chunks) <= runner.limits.token_budget
    assert all(len(generation.logp) == 8 for generation in asked)


@given(GROUPS)
def test_every_request_is_in_one_padded_batch_and_only_a_single_prompts_batch_exceeds(groups):
    runner = PaddedRunner(POLICY, waiting=generations(*zip(*groups, strict=True)))
    taken = 0
    while runner.waiting:
        contexts = [generation.request.context_ids for generation in runner.take_batch()]
        size = runner.batch_bytes(BatchSize(1, len(contexts), max(map(len, contexts)), 8))
        alone = runner.batch_bytes(BatchSize(1, 1, len(contexts[0]), 8))
        allowed = LEAST_GROWTH * alone if len(set(contexts)) == 1 else 0
        assert size <= max(POLICY.budget_bytes, allowed)
        taken += len(contexts)
    assert taken == sum(size for _, size in groups)
