"""Under a grammar, the sampler and the learner have the same distribution."""

import math
import re
from dataclasses import replace

import pytest
import torch

from grpo.inference.engine import LocalEngine
from grpo.inference.padded import PaddedRunner
from grpo.inference.runner import PagedRunner
from grpo.records import Episode, Request, SamplingParams
from grpo.trainer.logprobs import TreeLogprobs, sampler_gap
from grpo.trainer.padded import PaddedLogprobs
from tiny import EOS, generate_all, tiny_policy, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
CONTEXT = tuple(TOKENIZER.encode("12 + 3?"))
ANSWER = 'start: "a: " /[1-3]{1,3}/'


def sample(policy, grammar=ANSWER, runner=PagedRunner, count=6, **params):
    engine = LocalEngine(policy, runner(policy), TOKENIZER)
    params = SamplingParams(9, stop_token_ids=(EOS,), grammar=grammar, **params)
    return generate_all(engine, [Request(CONTEXT, replace(params, seed=n)) for n in range(count)])


def gradient(policy, loss):
    found = torch.autograd.grad(loss, list(policy.trainable().values()))
    return torch.cat([each.flatten() for each in found])


@pytest.mark.parametrize("params", [{}, {"temperature": 0.3}, {"top_k": 20}, {"greedy": True}])
def test_both_runners_draw_only_what_it_allows_and_the_learner_agrees(params):
    policy = tiny_policy(vocab_size=40)  # wider than the tokenizer
    turns = sample(policy, **params)
    assert all(re.fullmatch("a: [1-3]{1,3}</s>", TOKENIZER.decode(t.sampled_ids)) for t in turns)
    plain = sample(policy, runner=PaddedRunner, **params)
    assert [t.sampled_ids for t in plain] == [t.sampled_ids for t in turns]
    episodes = [Episode((turn,)) for turn in turns]
    assert sampler_gap(TreeLogprobs(policy)(episodes).logp, episodes).max() < 1e-5


def test_a_model_with_equal_logits_gives_one_over_the_number_of_choices():
    policy = tiny_policy("qwen2")
    policy.model.get_output_embeddings().weight.data.zero_()
    (turn,) = sample(policy, 'start: "a" /[1-3]/ /[4-5]/', count=1, top_logprobs=5)
    wanted = [0, -math.log(3), -math.log(2), 0]
    assert turn.sampler_logp == pytest.approx(wanted)
    assert [len(each) for each in turn.top_logprobs] == [1, 3, 2, 1]
    assert list(turn.top_logprobs[1].values()) == pytest.approx(wanted[1:2] * 3)
    scores = TreeLogprobs(policy)([Episode((turn,))], with_entropy=True)
    assert scores.logp[0].tolist() == pytest.approx(wanted)
    assert (-scores.entropy[0]).tolist() == pytest.approx(wanted)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("chunk_rows", [2, 1000])
def test_the_tree_has_the_plain_gradient_where_one_context_has_several_grammars(family, chunk_rows):
    policy = tiny_policy(family)
    grammars = ANSWER, "", 'start: /[ab]/ ": " /[2-9]+/'
    episodes = [Episode((t,)) for each in grammars for t in sample(policy, each, temperature=0.7)]
    tree, found = TreeLogprobs(policy), []
    tree.chunk_rows = chunk_rows
    for logprobs in (tree, PaddedLogprobs(policy)):
        logp, entropy = logprobs(episodes, with_entropy=True)
        assert sampler_gap(logp, episodes).max() < 1e-5
        weights = torch.linspace(-1, 2, len(episodes), device=logp.device)[:, None]
        found.append((entropy, gradient(policy, (weights * logp + entropy).sum())))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", [TreeLogprobs, PaddedLogprobs])
def test_forced_tokens_get_no_gradient(kind):
    policy = tiny_policy()
    logp, entropy = kind(policy)([Episode((*sample(policy, 'start: "a: 1"', count=1),))], True)
    assert logp.tolist() == [[0] * 5]
    assert not gradient(policy, (logp + entropy).sum()).any()
