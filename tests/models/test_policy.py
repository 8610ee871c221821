import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from grpo.errors import UserError
from grpo.models.saving import save_policy
from grpo.run.self_test import choose_path
from grpo.trainer.logprobs import sampler_gap
from tiny import (
    BOS,
    EOS,
    at_temperature,
    episode,
    load_tiny,
    nudge,
    ragged_episodes,
    sample,
    tiny_model,
    tiny_tokenizer,
    tree_logp,
)


def test_small_updates_add_up_in_a_model_that_came_in_bfloat16():
    model = tiny_model()
    weight = model.model.layers[0].mlp.up_proj.weight
    torch.nn.init.constant_(weight, 0.02)
    policy = load_tiny(model.bfloat16(), dtype=torch.bfloat16)
    start, optimizer = weight.detach().clone(), torch.optim.Adam(policy.model.parameters(), 1e-6)
    tree_logp(policy, ragged_episodes()[12:]).sum().backward()
    for _ in range(100):
        optimizer.step()
    assert policy.model is model
    assert (weight - start).abs().median().item() == pytest.approx(1e-4, rel=0.01)


@pytest.mark.parametrize("family", ["llama", "llama3-rope", "gpt2"])
def test_a_model_that_came_in_bfloat16_reloads_as_it_was_trained(family, tmp_path):
    policy, ids = load_tiny(tiny_model(family).bfloat16()), ragged_episodes()[0].turns[0].input_ids
    nudge(policy.model, 1e-3)
    save_policy(policy, tiny_tokenizer(), tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(loaded(torch.tensor([ids])).logits, policy.model(torch.tensor([ids])).logits)


def test_a_model_from_the_midst_of_training_brings_no_dropout_and_no_gradient():
    model, episodes = tiny_model("gpt2").train(), ragged_episodes()[12:]
    model(torch.tensor([[BOS, 4]])).logits.sum().backward()
    policy = load_tiny(model)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(tree_logp(policy, episodes), tree_logp(policy, episodes))


def test_frozen_weights_stay_frozen():
    model = tiny_model().requires_grad_(False)
    with pytest.raises(UserError, match="frozen"):
        load_tiny(model)
    model.model.norm.requires_grad_(True)
    assert list(load_tiny(model).trainable()) == ["model.norm.weight"]


def test_objects_that_cannot_be_trained_are_refused():
    for model in (tiny_model().model, torch.nn.Linear(1, 1), None):
        with pytest.raises(UserError, match="not a causal language model"):
            load_tiny(model)
    with pytest.raises(UserError, match="device_map"):
        load_tiny(tiny_model().to("meta"))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_reference_scores_at_the_turns_temperature(family):
    policy = load_tiny(tiny_model(family))
    path, _ = choose_path(policy, longest=20)
    episodes = sample(path.runner(policy), [(BOS, 4)], 4, 6, temperature=0.6)
    assert sampler_gap(path.logprobs(policy.frozen_copy())(episodes).logp, episodes).max() < 2e-4


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_an_end_token_that_is_also_the_padding_is_scored_and_attended_to(family):
    policy = load_tiny(tiny_model(family, pad_token_id=EOS))
    path, _ = choose_path(policy, longest=50)
    rows = [episode([BOS, EOS, 4], [5, 9, EOS]), episode([BOS, *[7] * 39], [5] * 6)]
    logp = path.logprobs(policy)(at_temperature(0.7, rows)).logp[0]
    assert (logp != 0).tolist() == [True] * 3 + [False] * 3
    alone = (
        policy.model(torch.tensor([rows[0].turns[0].input_ids])).logits[0, 2:] / 0.7
    ).log_softmax(-1)
    assert_close(logp[:3], alone[range(3), [5, 9, EOS]], atol=1e-4, rtol=0)
    contexts = [row.turns[0].context_ids for row in rows]
    episodes = sample(path.runner(policy), contexts, 2, 4, temperature=0.7)[:2]
    assert sampler_gap(path.logprobs(policy)(episodes).logp, episodes).max() < 2e-4
