"""An engine that keeps its cache between turns, held to one that starts afresh."""

from dataclasses import replace

import pytest

from grpo.inference.engine import LocalEngine
from grpo.inference.runner import PagedRunner
from grpo.ops.backend import Backend
from grpo.records import Episode
from grpo.trainer.logprobs import sampler_gap
from grpo.utils import aio
from tiny import BOS, HYBRID, generate_all, padded_logp, requests, tiny_policy

OPENING = (BOS, *range(3, 23)) * 4  # over one block of attention


def three_turns(engine):
    """Some contexts go on, one is rewritten in its middle, and one is asked again."""

    def generate(asked):
        return generate_all(engine, [replace(request, session=0) for request in asked])

    turns = latest = generate(requests([OPENING, (*OPENING[:70], 5)], 3, 9))
    for number in (1, 2):
        contexts = [
            (*t.context_ids, *t.sampled_ids, *[4 + number] * n) for n, t in enumerate(latest)
        ]
        contexts[1], contexts[2] = (*contexts[1][:40], 9, *contexts[1][40:]), latest[2].context_ids
        latest = generate(requests(contexts, 1, 9))
        turns = turns + latest
    return turns


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "mistral", *HYBRID])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(("capacity", "token_budget"), [(0, 64), (200, 25), (10_000, 10_000)])
def test_a_kept_cache_changes_no_turn(family, static, capacity, token_budget):
    policy = tiny_policy(family)
    expected = three_turns(LocalEngine(policy, PagedRunner(policy)))
    runner = PagedRunner(policy, Backend(policy.device, policy.dtype) if static else None)
    sizes = {"capacity": capacity, "recent_capacity": capacity // 3, "token_budget": token_budget}
    runner.limits = replace(runner.limits, **sizes)
    with (engine := LocalEngine(policy, runner)).session(0):
        turns = three_turns(engine)
    assert [turn.sampled_ids for turn in turns] == [turn.sampled_ids for turn in expected]
    episodes = [Episode((turn,)) for turn in turns]
    assert sampler_gap(padded_logp(policy, episodes), episodes).max() < 2e-4


@pytest.mark.parametrize("family", ["llama", "gemma3", *HYBRID])
def test_a_later_turn_computes_only_its_new_tokens_and_only_until_the_weights_change(family):
    policy, read = tiny_policy(family), []
    embedding = policy.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    engine = LocalEngine(policy, PagedRunner(policy))

    def prefilled(context):
        read.clear()
        (turn,) = generate_all(engine, [replace(*requests([context], 1, 6), session=0)])
        return turn, sum(read) - len(turn.sampled_ids) + 1

    with engine.session(0):
        first, count = prefilled(OPENING)
        assert count == len(OPENING)
        assert prefilled(later := (*OPENING, *first.sampled_ids, 7, 8))[1] == 3
        aio.run(engine.update_weights([], 1))
        assert prefilled(later)[1] == len(later)
    assert prefilled(later)[1] == len(later)


@pytest.mark.parametrize("family", ["llama", "mistral", *HYBRID])
@pytest.mark.parametrize("max_rows", [3, 256])
def test_a_groups_prompt_is_computed_once(family, max_rows):
    policy, read = tiny_policy(family), []
    embedding = policy.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    runner = PagedRunner(policy)
    runner.limits = replace(runner.limits, max_rows=max_rows)
    turns = generate_all(LocalEngine(policy, runner), requests([OPENING], 8, 4))
    assert sum(read) < len(OPENING) + sum(len(turn.sampled_ids) for turn in turns)
