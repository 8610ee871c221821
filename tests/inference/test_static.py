"""Decoding in static shapes, as CUDA's graphs need, on any device."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from grpo.inference.engine import LocalEngine
from grpo.inference.padded import PaddedRunner
from grpo.inference.runner import PagedRunner
from grpo.ops.backend import Backend
from grpo.ops.cuda.graphs import CudaGraphs
from grpo.run.self_test import describe_fallbacks
from grpo.trainer.logprobs import sampler_gap
from tiny import (
    BOS,
    FAST,
    HYBRID,
    load_tiny,
    padded_logp,
    sample,
    tiny_adapter,
    tiny_model,
    tiny_policy,
    tiny_tokenizer,
)

PROMPTS = [(BOS, 4, 5), (BOS, 4, *range(3, 20)), (BOS,), (BOS, 4, 5)]  # groups of unequal size
# These read a value on the host, or copy one from there.
WAITS = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal", "lift_fresh"}


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in WAITS:
            raise RuntimeError(f"{function} is not permitted when capturing")
        result = function(*args, **kwargs or {})
        self.calls.append((function, args, kwargs or {}, result))
        return result


class ImitationGraph:
    """Like a CUDA graph, it repeats one run's operators, on the same tensors, and no Python."""

    def capture_begin(self, pool, capture_error_mode):
        self.recording = Recording().__enter__()

    def capture_end(self):
        self.recording.__exit__(None, None, None)

    def pool(self):
        return 0

    def replay(self):
        with torch.autocast("cpu", enabled=False):  # the casts were recorded
            for function, args, kwargs, result in self.recording.calls:
                pairs = zip(
                    tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True
                )
                for old, new in pairs:
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


class ImitationGraphs(CudaGraphs):
    new_graph, side_stream = ImitationGraph, nullcontext

    def __init__(self):
        super().__init__(None)
        self._is_checked, self.sizes = True, []

    def capture(self, step):
        self.sizes.append(step.args[-1].shape[1])
        return super().capture(step)


def static_runner(policy, graphs=None):
    runner = PagedRunner(policy, Backend(policy.device, policy.dtype))
    runner.graphs = graphs
    return runner


def assert_samples_as_the_plain_path(policy, length=20, graphs=None, **params):
    runners = static_runner(policy, graphs), PaddedRunner(policy)
    fast, plain = (sample(runner, PROMPTS, 3, length, **params) for runner in runners)
    assert [replace(e.turns[0], sampler_logp=()) for e in fast] == [
        replace(e.turns[0], sampler_logp=()) for e in plain
    ]
    assert sampler_gap(padded_logp(policy, fast), fast).max() < 2e-4


@pytest.mark.parametrize("family", FAST | HYBRID)
def test_it_draws_the_plain_paths_answers(family):
    assert_samples_as_the_plain_path(tiny_policy(family), temperature=0.8)


@pytest.mark.parametrize(
    "family", ["llama", "qwen2", "qwen3", "gpt2", "mistral", "gemma2", *HYBRID]
)
def test_one_capture_serves_a_batch_size_at_every_length(family):
    policy, graphs = replace(tiny_policy(family), end_ids=()), ImitationGraphs()
    assert_samples_as_the_plain_path(policy, 70 if family == "llama" else 8, graphs)
    assert not graphs.failure
    assert sorted(graphs.sizes) in ([16], [8, 16])


def test_a_model_that_reads_a_value_on_the_host_decodes_without_graphs_and_the_run_says_so():
    policy, graphs = tiny_policy("dynamic-rope"), ImitationGraphs()
    (note,) = describe_fallbacks(LocalEngine(policy, static_runner(policy, graphs)))
    assert note.startswith("Decoding runs without CUDA graphs")
    assert_samples_as_the_plain_path(policy, 6, graphs)


def test_an_adapter_in_bfloat16_can_be_recorded():
    policy = load_tiny(tiny_adapter(tiny_model()), dtype=torch.bfloat16)
    episodes = sample(static_runner(policy, ImitationGraphs()), PROMPTS, 3, 6)
    assert sampler_gap(padded_logp(policy, episodes), episodes).mean() < 0.03


class AddressesOnly(ImitationGraph):
    """A real graph keeps no tensor alive that it reads."""

    def capture_end(self):
        super().capture_end()
        self.read = []
        for _, args, kwargs, result in self.recording.calls:
            self.read += [StorageWeakRef(each) for each in storages((args, kwargs))]
            own = {each.data_ptr() for each in storages((args, kwargs))}
            self.pooled += [each for each in storages(result) if each.data_ptr() not in own]
        self.recording.calls.clear()

    def replay(self):
        assert not any(each.expired() for each in self.read)
        self.pooled[-1].fill_(0)  # the logits, which nothing has computed


def storages(tree):
    return [x.untyped_storage() for x in tree_leaves(tree) if torch.is_tensor(x) and x.ndim]


@pytest.mark.parametrize("family", ["qwen3", "gpt2", *HYBRID])
@pytest.mark.parametrize("options", [{}, {"lora_rank": 4}, {"trains": False}], ids=str)
def test_all_that_a_graph_reads_outlives_it(family, options, tmp_path, monkeypatch):
    monkeypatch.setattr(AddressesOnly, "pooled", [], raising=False)
    monkeypatch.setattr(ImitationGraphs, "new_graph", AddressesOnly)
    tiny_model(family).bfloat16().save_pretrained(tmp_path)
    policy, graphs = load_tiny(str(tmp_path), dtype=torch.bfloat16, **options), ImitationGraphs()
    sample(static_runner(replace(policy, end_ids=()), graphs), PROMPTS, 2, 4)
    assert graphs.sizes
    assert not graphs.failure


def test_stop_strings_end_answers():
    assert_samples_as_the_plain_path(tiny_policy(), stop=("a", "12"), tokenizer=tiny_tokenizer())


def test_the_rounded_weights_of_a_layer_that_is_called_outlive_a_graph(monkeypatch):
    monkeypatch.setattr(AddressesOnly, "pooled", [], raising=False)
    monkeypatch.setattr(ImitationGraphs, "new_graph", AddressesOnly)
    adapter = tiny_adapter(tiny_model(), target_modules=["q_proj"], modules_to_save=["down_proj"])
    policy, graphs = load_tiny(adapter, dtype=torch.bfloat16), ImitationGraphs()
    sample(static_runner(replace(policy, end_ids=()), graphs), PROMPTS, 2, 4)
    assert graphs.sizes
    assert not graphs.failure
