"""The decoder for CUDA, on any device."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from grpo.inference import fast as fast_sampling
from grpo.inference.fast import FastSampler
from grpo.inference.plain import PlainSampler
from grpo.models import amx, kernels
from grpo.models.stops import StopStrings
from grpo.ops.scorer import sampler_gap
from tiny import (
    BOS,
    FAST,
    load_tiny,
    padded_logp,
    sample,
    tiny_adapter,
    tiny_model,
    tiny_policy,
    tiny_tokenizer,
)

PROMPTS = [(BOS, 4, 5), (BOS, 4, *range(3, 20)), (BOS,), (BOS, 4, 5)]  # groups of unequal size
WAITS = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal", "lift_fresh"}


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.calls.append((function, args, kwargs or {}, result))
        return result

    def waits(self):
        """Calls that read a value on the host, or copy one from there."""
        names = [function.overloadpacket.__name__ for function, *_ in self.calls]
        return [name for name in names if name in WAITS]


def imitation_graph(step, device):
    """Like a CUDA graph, it repeats the operators of one run and none of its Python."""
    with Recording() as recording:
        output = step()
    assert not recording.waits()

    @torch.autocast(device.type, enabled=False)  # the casts were recorded
    def replay():
        fresh = {}

        def latest(old):
            return fresh.get(id(old), old)

        for function, args, kwargs, result in recording.calls:
            args, kwargs = tree_map(latest, (args, kwargs))
            pairs = zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True)
            fresh |= {id(old): new for old, new in pairs if torch.is_tensor(old)}
        return fresh[id(output)]

    return replay


@pytest.fixture(autouse=True)
def static(monkeypatch):
    monkeypatch.setattr(fast_sampling, "STATIC_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(kernels, "work", lambda *_: False)
    monkeypatch.setattr(amx, "works", lambda *_: False)


def assert_samples_as_the_plain_path(policy, length=20):
    fast, plain = (sample(kind(policy), PROMPTS, 3, length) for kind in (FastSampler, PlainSampler))
    assert [replace(e.turns[0], sampler_logp=()) for e in fast] == [
        replace(e.turns[0], sampler_logp=()) for e in plain
    ]
    assert sampler_gap(padded_logp(policy, fast), fast).max() < 2e-4


@pytest.mark.parametrize("family", FAST)
def test_it_draws_the_plain_paths_answers(family):
    assert_samples_as_the_plain_path(tiny_policy(family, temperature=0.8))


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gpt2", "mistral", "gemma2"])
def test_one_recorded_step_serves_every_token(family, monkeypatch):
    monkeypatch.setattr(fast_sampling, "as_cuda_graph", imitation_graph)
    assert_samples_as_the_plain_path(tiny_policy(family), length=6)


def test_an_adapter_in_bfloat16_can_be_recorded(monkeypatch):
    monkeypatch.setattr(fast_sampling, "as_cuda_graph", imitation_graph)
    policy = load_tiny(tiny_adapter(tiny_model()), dtype=torch.bfloat16)
    episodes = sample(FastSampler(policy), PROMPTS, 3, 6)
    assert sampler_gap(padded_logp(policy, episodes), episodes).mean() < 0.03


def test_stop_strings_end_answers():
    assert_samples_as_the_plain_path(
        replace(tiny_policy(), stops=StopStrings(["a", "12"], tiny_tokenizer()))
    )


def test_the_host_waits_once_in_16_tokens_and_then_sees_that_all_have_ended():
    def waits(end_ids, length):
        policy = replace(tiny_policy(), end_ids=end_ids)
        with Recording() as recording:
            sample(FastSampler(policy), PROMPTS, 3, length)
        return len(recording.waits())

    assert waits((), 33) - waits((), 2) == 2
    assert waits(tuple(range(20)), 100) - waits((), 2) == 1
