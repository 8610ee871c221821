from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from grpo.errors import UserError
from grpo.inference import sampling
from grpo.inference.padded import PaddedRunner
from grpo.inference.runner import PagedRunner
from grpo.ops.cpu import backend
from grpo.ops.linear import Linears
from grpo.run.self_test import choose_path
from grpo.trainer.logprobs import sampler_gap
from tiny import (
    BOS,
    EOS,
    FAMILIES,
    FAST,
    HYBRID,
    nudge,
    padded_logp,
    requests,
    sample,
    tiny_policy,
    tree_logp,
)

PROMPTS = [(BOS, 4, 5), (BOS, 4, EOS, *range(3, 20), *range(3, 23)), (BOS,), (BOS, 4, 5)]
ASKED = PROMPTS, 5, 14  # five answers to each, of up to 14 tokens


def answers(runner, asked=ASKED, **params):
    return [episode.sampled_ids for episode in sample(runner, *asked, **params)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("temperature", [0.3, 2.5])
def test_engine_and_learner_agree(family, temperature):
    policy = tiny_policy(family)
    path, _ = choose_path(policy, longest=60)
    episodes = sample(path.runner(policy), *ASKED, temperature=temperature)
    assert sampler_gap(path.logprobs(policy)(episodes).logp, episodes).max() < 2e-4
    assert sampler_gap(padded_logp(policy, episodes), episodes).max() < 2e-4


@pytest.mark.parametrize("family", FAST | HYBRID)
@pytest.mark.parametrize("asked", [ASKED, (PROMPTS, 1, 9, True), (PROMPTS, 2, 1)])
@pytest.mark.parametrize("temperature", [0.2, 1.0])  # answers part late, or at once
def test_fast_and_plain_draw_the_same_answers(family, asked, temperature):
    runners = PagedRunner(policy := tiny_policy(family)), PaddedRunner(policy)
    fast, plain = (answers(runner, asked, temperature=temperature) for runner in runners)
    assert fast == plain


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "gemma2", "mamba", *HYBRID])
def test_engine_and_learner_agree_in_bfloat16(family):
    policy = tiny_policy(family, dtype=torch.bfloat16)
    path, _ = choose_path(policy, longest=60)
    episodes = sample(path.runner(policy), *ASKED, temperature=0.6)
    assert sampler_gap(path.logprobs(policy)(episodes).logp, episodes).mean() < 0.02


def test_an_offset_shared_by_all_logits_costs_bfloat16_no_digits():
    policy = tiny_policy("qwen2", dtype=torch.bfloat16)
    policy.model.lm_head.weight.data += 20
    episodes = sample(PagedRunner(policy), *ASKED, temperature=0.6)
    exact = padded_logp(replace(policy, dtype=torch.float32), episodes)
    assert sampler_gap(exact, episodes).mean() < 0.02
    assert (tree_logp(policy, episodes) - exact).abs().mean() < 0.02


def test_sampling_is_the_same_if_torch_drops_its_private_operators(monkeypatch):
    policy = tiny_policy("qwen2")
    expected = answers(PagedRunner(policy))
    monkeypatch.setattr(backend.KernelBackend, "has_panels", False)
    assert answers(PagedRunner(policy)) == expected
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.setattr(backend, "packing_works", backend.packing_works.__wrapped__)
    assert not backend.packing_works(torch.float32)
    assert answers(PagedRunner(policy)) == expected


def test_answers_end_at_the_first_end_token_and_each_opening_is_computed_once():
    policy, read = replace(tiny_policy(device="cpu"), end_ids=(EOS, 9)), []
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: read.append(inputs[0].numel())
    )
    episodes = sample(PagedRunner(policy), *ASKED)
    assert {episode.truncated for episode in episodes} == {True, False}
    for episode in episodes:
        *body, last = episode.sampled_ids
        assert not {EOS, 9} & set(body)
        assert len(body) == 13 if episode.truncated else last in (EOS, 9)
    assert read[0] == len(PROMPTS[1]) + 1  # the prompts' distinct prefixes
    openings = [
        (episode.turns[0].context_ids, episode.sampled_ids[:length])
        for episode in episodes
        for length in range(1, len(episode.sampled_ids))
    ]
    assert sum(read[1:]) == len(set(openings)) < len(openings)


def test_answers_depend_on_the_seed_and_not_on_the_batch():
    policy = tiny_policy()
    together = answers(PagedRunner(policy))
    assert answers(PaddedRunner(policy, max_prompts=1)) == together
    assert answers(PagedRunner(replace(policy, memory_budget=1))) == together  # groups are cut
    assert together[:5] != together[15:]  # the same prompt, with other seeds
    assert len(set(together[:5])) > 1


def test_the_weights_are_prepared_once_for_all_requests_and_anew_for_each_step(monkeypatch):
    policy, fused, own = tiny_policy(), [], Linears.for_decoding
    monkeypatch.setattr(Linears, "for_decoding", lambda *layers: fused.append(1) or own(*layers))
    runner = PagedRunner(policy)
    runner.limits = replace(runner.limits, max_rows=5)
    sample(runner, *ASKED)
    assert len(fused) == 8  # four in each layer
    nudge(policy.model)
    episodes = sample(runner, *ASKED)
    assert sampler_gap(padded_logp(policy, episodes), episodes).max() < 2e-4


def test_a_models_own_generation_defaults_are_ignored():
    policy = tiny_policy()
    expected = answers(PaddedRunner(policy))
    policy.model.generation_config.update(
        do_sample=True, top_k=2, repetition_penalty=3.0, min_new_tokens=9, suppress_tokens=[5]
    )
    assert answers(PaddedRunner(policy)) == expected
    assert policy.model.generation_config.top_k == 2


def test_draws_follow_the_tempered_distribution():
    logits = torch.tensor([-torch.inf, 1.0, -torch.inf, 0.0, 2.0, -torch.inf])
    drawing = list(map(sampling.Generation, requests(PROMPTS, 4000, 1, temperature=2.0)))
    sampling.sample(logits[None], [0] * len(drawing), drawing)
    tokens = torch.tensor([each.tokens[-1] for each in drawing])
    assert set(tokens.tolist()) == {1, 3, 4}
    assert_close(tokens.bincount(minlength=6) / 16_000, (logits / 2).softmax(0), atol=0.012, rtol=0)


@pytest.mark.parametrize("runner", [PagedRunner, PaddedRunner])
def test_broken_weights_are_reported_and_not_sampled_from(runner):
    policy = tiny_policy()
    policy.model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        answers(runner(policy))
