"""Decoding in static shapes, as CUDA's graphs need, on any device."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from grpo.inference.padded import PaddedRunner
from grpo.inference.runner import PagedRunner
from grpo.ops.backend import Backend
from grpo.trainer.logprobs import sampler_gap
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


def static_runner(policy, graphs=None):
    """With a list, it records each shape's step, and notes that there."""
    backend = Backend(policy.device, policy.dtype)
    if graphs is not None:
        backend.graphed = lambda step: graphs.append(1) or imitation_graph(step, policy.device)
    runner = PagedRunner(policy, backend)
    runner.capacity = 1000
    return runner


def assert_samples_as_the_plain_path(policy, length=20, graphs=None, **params):
    runners = static_runner(policy, graphs), PaddedRunner(policy)
    fast, plain = (sample(runner, PROMPTS, 3, length, **params) for runner in runners)
    assert [replace(e.turns[0], sampler_logp=()) for e in fast] == [
        replace(e.turns[0], sampler_logp=()) for e in plain
    ]
    assert sampler_gap(padded_logp(policy, fast), fast).max() < 2e-4


@pytest.mark.parametrize("family", FAST)
def test_it_draws_the_plain_paths_answers(family):
    assert_samples_as_the_plain_path(tiny_policy(family), temperature=0.8)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gpt2", "mistral", "gemma2"])
def test_one_recorded_step_serves_every_token_of_a_batch_size(family):
    assert_samples_as_the_plain_path(replace(tiny_policy(family), end_ids=()), 12, graphs := [])
    assert 1 <= len(graphs) <= 3


def test_an_adapter_in_bfloat16_can_be_recorded():
    policy = load_tiny(tiny_adapter(tiny_model()), dtype=torch.bfloat16)
    episodes = sample(static_runner(policy, []), PROMPTS, 3, 6)
    assert sampler_gap(padded_logp(policy, episodes), episodes).mean() < 0.03


def test_stop_strings_end_answers():
    assert_samples_as_the_plain_path(tiny_policy(), stop=("a", "12"), tokenizer=tiny_tokenizer())
