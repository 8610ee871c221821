"""In bfloat16, a model that came in bfloat16 must feel an update far below that spacing."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM

import grpo
from grpo.models.policy import PolicyModel
from grpo.models.rounding import PERIOD, dithered
from grpo.models.streaming import checkpoint_shards
from grpo.run.self_test import FAST_PATH, PLAIN_PATH
from tiny import EOS, episode, sample, tiny_adapter, tiny_model, tiny_tokenizer

ROW_COUNT = 1


@given(st.lists(st.floats(width=32, min_value=-(2.0**120), max_value=2.0**120), min_size=1))
def test_a_value_goes_to_a_neighbour_and_stays_if_it_is_one(values):
    weight = torch.tensor(values)
    rounded = dithered(weight).float()
    assert ((rounded - weight).abs() <= weight.abs() / 128 + 2.0**-133).all()
    assert torch.equal(dithered(rounded).float(), rounded)


@pytest.mark.parametrize("start", [0.125, -0.109375, 3.0])
@pytest.mark.parametrize("change", [2e-5, -2e-5])
def test_the_mean_follows_a_change_that_the_nearest_value_would_lose(start, change):
    weight = torch.full((3, PERIOD), start + change)
    assert (weight.bfloat16() == start).all()
    assert dithered(weight).double().mean() - start == pytest.approx(change, rel=0.15)


def moved(family):
    """(the model on bfloat16's values, an episode, a function that takes a tiny step)"""
    model = tiny_model(family, hidden_size=128).bfloat16().float().eval()
    shown = episode((5, 6, 7, 8), tuple(range(3, 23)))
    exact = PLAIN_PATH.logprobs(PolicyModel(model, (EOS,)))
    exact([shown]).logp.sum().backward()

    @torch.no_grad()
    def step():
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and any(part in name for part in (".layers.", ".h.")):
                weight += weight.grad.sign() * weight.abs() / 2**10  # a quarter of the spacing

    return model, shown, step


@pytest.mark.parametrize("path", [FAST_PATH, PLAIN_PATH], ids=lambda path: path.name)
@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral", "gpt2"])
@torch.no_grad()
def test_a_small_update_changes_the_log_probabilities_as_in_float32(family, path):
    with torch.enable_grad():
        model, shown, step = moved(family)

    def totals():
        policies = [PolicyModel(model, (EOS,), dtype) for dtype in (torch.float32, torch.bfloat16)]
        return np.array([float(path.logprobs(policy)([shown]).logp.sum()) for policy in policies])

    before = totals()
    step()
    exact, rounded = totals() - before
    # A mixture's router is no linear layer, and is rounded to the nearest.
    assert rounded == pytest.approx(exact, rel=0.25 if family == "mixtral" else 0.1)


@pytest.mark.parametrize("path", [FAST_PATH, PLAIN_PATH], ids=lambda path: path.name)
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_both_engines_sample_with_the_weights_that_the_learner_rounds(family, path):
    model, _, step = moved(family)
    step()
    policy = PolicyModel(model, (EOS,), torch.bfloat16)
    found = sample(path.runner(policy), [(5, 6, 7)], 2, 6)
    served = {k: x for s in checkpoint_shards(policy, [], torch.bfloat16) for k, x in s.items()}
    with torch.no_grad():
        for name, layer in model.named_modules():
            if layer in policy.dithered_layers and name != "lm_head":
                layer.weight.copy_(dithered(layer.weight))
                assert torch.equal(served[f"{name}.weight"].float(), layer.weight)
    assert (
        sample(path.runner(PolicyModel(model, (EOS,), torch.bfloat16)), [(5, 6, 7)], 2, 6) == found
    )


class Transposing(nn.Linear):
    def forward(self, inputs):  # as Falcon's
        return inputs @ self.weight.T


@pytest.mark.parametrize("kind", ["subclass", "patched", "patched later"])
def test_a_layer_with_a_forward_of_its_own_runs_it_on_the_rounded_weight(kind):
    policy = PolicyModel(tiny_model(), (EOS,), torch.bfloat16)
    layer = policy.model.model.layers[0].mlp.up_proj
    if kind == "patched later":
        assert layer in policy.dithered_layers
    if kind == "subclass":
        layer.__class__ = Transposing
    else:
        layer.forward = lambda inputs, own=layer.forward: 2 * own(inputs)
    with policy.computing(), policy.computing():
        found = layer(torch.eye(layer.in_features)) / (1 if kind == "subclass" else 2)
    assert torch.equal(found.T, dithered(layer.weight))
    found.sum().backward()
    assert (layer.weight.grad == 1).all()


@torch.no_grad()
def test_a_pass_without_a_gradient_holds_one_rounded_weight_at_a_time(monkeypatch):
    made, alive = [], []

    def noting(weight):
        alive.append(sum(not each.expired() for each in made))
        made.append(StorageWeakRef((rounded := dithered(weight)).untyped_storage()))
        return rounded

    monkeypatch.setattr("grpo.models.rounding.dithered", noting)
    policy = PolicyModel(tiny_model().eval(), (EOS,), torch.bfloat16).frozen_copy()
    PLAIN_PATH.logprobs(policy)([episode((5, 6), (7, 8))])
    assert alive == [0] * len(policy.dithered_layers)
    sample(PLAIN_PATH.runner(policy), [(5, 6, 7)], 2, 6)  # but decoding rounds each only once
    assert len(made) == 2 * len(policy.dithered_layers)


@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize("kind", ["llama", "stablelm", "adapter"])
def test_a_saved_model_computes_as_it_did_in_training(kind):
    model = tiny_model("llama" if kind == "adapter" else kind).bfloat16()
    model.save_pretrained("start")
    tiny_tokenizer().save_pretrained("start")
    usual = {"device": "cpu", "precision": "bfloat16", "max_new_tokens": 4}
    if kind == "adapter":
        base = AutoModelForCausalLM.from_pretrained("start")
        adapter = tiny_adapter(base, target_modules=["q_proj"], modules_to_save=["down_proj"])
        policy = grpo.Policy(adapter, **usual)
    else:
        policy = grpo.Policy("start", **usual)
    groups = policy.sample(["1?"], 2)
    policy.forward_backward(groups, [[1, -1]])
    policy.optim_step(2e-5)
    loaded = grpo.Policy(str(policy.save("out")), frozen=True, **usual)  # as `grpo eval` loads it
    found, expected = (np.concatenate(each.logprobs(groups)[0]) for each in (loaded, policy))
    assert (found == expected).all()
    assert (found != np.concatenate(policy.logprobs(groups, reference=True)[0])).any()
