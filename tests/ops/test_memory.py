from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from grpo.errors import UserError
from grpo.inference.sampling import Generation
from grpo.models import memory
from grpo.run.self_test import FAST_PATH, PLAIN_PATH
from held import Held
from tiny import (
    BOS,
    at_temperature,
    episode,
    load_tiny,
    ragged_episodes,
    requests,
    tiny_adapter,
    tiny_model,
)

CPU = torch.device("cpu")


def gradient_and_saved_bytes(path, policy):
    episodes = [episode([BOS, *range(3, 20)], [5, token, 7, 8]) for token in range(3, 7)]
    with Held(policy) as held:
        logp, entropy = path.logprobs(policy)(at_temperature(0.7, episodes), with_entropy=True)
    activations = held.total()
    gradients = torch.autograd.grad((logp + entropy).sum(), list(policy.trainable().values()))
    return torch.cat([gradient.flatten() for gradient in gradients]), activations


@pytest.mark.parametrize(
    ("path", "family", "adapted", "dtype"),
    [
        *((path, "llama", a, torch.float32) for path in (FAST_PATH, PLAIN_PATH) for a in (0, 1)),
        (FAST_PATH, "gpt2", False, torch.float32),
        (FAST_PATH, "qwen3", True, torch.bfloat16),
        (PLAIN_PATH, "gemma2", False, torch.bfloat16),
        (PLAIN_PATH, "mamba", False, torch.float32),
    ],
)
def test_checkpointing_keeps_the_gradient_and_saves_far_less(path, family, adapted, dtype):
    model = tiny_model(family, num_hidden_layers=3)
    model = tiny_adapter(model) if adapted else model
    policy = load_tiny(model, dtype=dtype, gradient_checkpointing=True)
    attention = policy.model.config._attn_implementation
    gradient, saved = gradient_and_saved_bytes(path, policy)
    expected, all_saved = gradient_and_saved_bytes(
        path, replace(policy, gradient_checkpointing=False)
    )
    assert_close(gradient, expected)
    assert saved < all_saved / 3
    assert policy.model.config._attn_implementation == attention
    assert not any("forward" in vars(module) for module in policy.model.modules())


@pytest.mark.parametrize("path", [FAST_PATH, PLAIN_PATH])
def test_checkpointing_lets_a_pass_hold_more_tokens(path):
    policy = load_tiny(tiny_model(num_hidden_layers=12))
    checkpointing = replace(policy, gradient_checkpointing=True)
    assert path.logprobs(checkpointing).token_budget > 3 * path.logprobs(policy).token_budget


@pytest.mark.parametrize("path", [FAST_PATH, PLAIN_PATH])
def test_a_small_budget_cuts_micro_batches_and_sampling(path):
    def micro_batches_and_batches(budget):
        policy = load_tiny(tiny_model(), memory_budget=budget)
        decoding, ended = path.runner(policy).begin(), []
        for request in requests([(BOS, 4), (BOS, 5), (BOS, 6)], 2, 4, stop_token_ids=()):
            decoding.add(Generation(request))
        while sum(ended) < 6:  # answers are equally long, so those of one batch end together
            ended.append(len(decoding.step()))
        return len(path.logprobs(policy).split(ragged_episodes())), sum(map(bool, ended))

    assert micro_batches_and_batches(None) == (1, 1)
    micro_batches, batches = micro_batches_and_batches(1)
    assert micro_batches > 1
    assert batches >= 3


@pytest.mark.parametrize("path", [FAST_PATH, PLAIN_PATH])
@pytest.mark.parametrize(
    ("family", "adapter"),
    [("llama", None), ("qwen3", {}), ("gpt2", None), ("llama", {"use_dora": True})],
)
def test_a_full_pass_holds_much_of_its_budget_and_no_more(path, family, adapter):
    model = tiny_model(family, num_hidden_layers=4)
    model = model if adapter is None else tiny_adapter(model, **adapter)
    policy = load_tiny(model, memory_budget=2**22)
    episodes = [episode([BOS, first], [second] * 9) for first in range(9) for second in range(9)]
    split = path.logprobs(policy).split
    assert len(split(episodes)) > 1
    while len(split(episodes)) > 1:  # several passes are made even, and none need be full
        episodes.pop()
    with Held(policy) as held:
        logp = path.logprobs(policy)(at_temperature(0.7, episodes)).logp
    assert logp.requires_grad
    assert 0.4 < held.total() / policy.budget_bytes < 1


def test_a_pass_does_not_hold_a_long_prompts_keys_once_for_each_block():
    policy = load_tiny(tiny_model(num_hidden_layers=4, num_key_value_heads=4))
    prompt = [BOS, *[4] * 383]
    episodes = [episode(prompt, [first] * 64) for first in range(3, 19)]
    with Held(policy) as held:
        logp = FAST_PATH.logprobs(policy)(at_temperature(0.7, episodes)).logp
    assert logp.requires_grad
    assert held.total() < (384 + 16 * 63) * policy.activation_bytes(recompute=True)


def test_checkpointing_is_refused_where_it_would_do_nothing():
    model = tiny_model()
    model.model.layers = torch.nn.ModuleList()
    with pytest.raises(UserError, match="no layers that can be checkpointed"):
        load_tiny(model, gradient_checkpointing=True)


def test_no_tensor_of_logits_is_larger_than_a_chunk():
    vocabulary, rows = 1009, []
    logprobs = FAST_PATH.logprobs(load_tiny(tiny_model(vocab_size=vocabulary)))
    logprobs.chunk_rows = 5

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            shape = getattr(result, "shape", ())
            if shape[-1:] == (vocabulary,) and shape != (32, vocabulary):  # not the weights
                rows.append(result.numel() // vocabulary)
            return result

    with Watch():
        sum(logprobs(at_temperature(0.7, ragged_episodes()), with_entropy=True)).sum().backward()
    assert max(rows) == 5


def test_the_plain_path_counts_logits_when_it_cuts_passes():
    policy = load_tiny(tiny_model(vocab_size=152_000, hidden_size=8))
    episodes = [episode([BOS], [token] * 1024) for token in range(16)]
    assert [len(part) for part in PLAIN_PATH.logprobs(policy).split(episodes)] == [1] * 16


@pytest.mark.skipif(memory.device_bytes(CPU) is None, reason="this system does not say")
@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {"memory.max": "5000"}),
        ("0::/job/step", {"job/memory.max": "5000", "job/step/memory.max": "max"}),
        ("3:cpu:/\n2:memory:/docker/1", {"memory/memory.limit_in_bytes": "5000"}),
    ],
)
def test_a_containers_limit_is_the_memory_there_is(own, files, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    assert memory.device_bytes(CPU) > 2**28
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory.device_bytes(CPU) == 5000
