"""AmxBackend's Python on any CPU, with torch in place of its C. test_amx.py tests the C."""

from dataclasses import replace

import pytest
import torch

from grpo.inference.runner import PagedRunner
from grpo.ops.cpu import amx
from grpo.ops.cpu.backend import KernelBackend
from grpo.trainer.logprobs import TreeLogprobs, sampler_gap
from tiny import (
    BOS,
    at_temperature,
    load_tiny,
    nudge,
    padded_logp,
    ragged_episodes,
    sample,
    tiny_model,
)

CPU, BF16, FP32 = torch.device("cpu"), torch.bfloat16, torch.float32
pytestmark = [
    pytest.mark.skipif(not KernelBackend.is_available(CPU, BF16), reason="they need a compiler"),
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
]


class TwinBackend(amx.AmxBackend):
    tree_attention = KernelBackend.tree_attention
    fused_blocks = KernelBackend.fused_blocks


BACKEND = TwinBackend(CPU, BF16)


@pytest.fixture(autouse=True)
def products(monkeypatch):
    """The shape of each second factor. As the kernel, the twin has no gradient and no autocast."""
    shapes = []

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def product(a, b, dtype, onto=None):
        assert a.ndim == b.ndim == 2
        assert {a.dtype, b.dtype, dtype} <= {BF16, FP32}
        shapes.append(tuple(b.shape))
        result = a.bfloat16().float() @ b.bfloat16().float()
        if onto is None:
            return result.to(dtype)
        assert (onto.dtype, onto.shape, onto.is_contiguous()) == (FP32, result.shape, True)
        return onto.add_(result)

    monkeypatch.setattr(amx, "product", product)
    return shapes


# name -> (family, the weights' type, options)
KINDS = {
    **{name: (name, FP32, {}) for name in ("llama", "qwen2", "qwen3", "gpt2", "gemma2")},
    "checkpointing": ("qwen2", FP32, {"gradient_checkpointing": True}),
    "adapter": ("qwen2", FP32, {"lora_rank": 2}),
    "adapter on bf16": ("qwen2", BF16, {"lora_rank": 2}),
    "adapter on fp16": ("llama", torch.float16, {"lora_rank": 2}),
}


def policy_of(kind):
    family, stored, options = KINDS[kind]
    model = tiny_model(family, initializer_range=0.1).to(stored)
    policy = load_tiny(model, device=CPU, dtype=BF16, **options)
    nudge(policy.model, 0.02)
    return policy


@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_of_each_weight_is_the_plain_paths(kind, products):
    policy, episodes = policy_of(kind), at_temperature(0.7, ragged_episodes())
    weights, logprobs = policy.trainable(), TreeLogprobs(policy, BACKEND)
    logprobs.chunk_rows = 16  # so that the output layer's gradient is a sum
    logp, exact = logprobs(episodes).logp, padded_logp(replace(policy, dtype=FP32), episodes)
    assert (logp - exact).abs().mean() < 0.02
    fast, plain = (torch.autograd.grad(x.sum(), list(weights.values())) for x in (logp, exact))
    for name, ours, theirs in zip(weights, fast, plain, strict=True):
        assert (ours - theirs).norm() < 0.1 * theirs.norm(), name
    assert products or kind == "adapter on fp16"  # whose weights the kernel cannot read


@pytest.mark.parametrize("kind", KINDS)
def test_decoding_records_the_plain_paths_logp(kind, products):
    policy, prompts = policy_of(kind), [(BOS, 4), (BOS, *range(3, 20))]
    episodes = sample(PagedRunner(policy, BACKEND), prompts, 3, 12, temperature=0.7)
    assert sampler_gap(padded_logp(replace(policy, dtype=FP32), episodes), episodes).mean() < 0.02
    assert len(set(products)) > 2 or kind == "adapter on fp16"


@pytest.mark.parametrize("stored", [FP32, BF16, torch.float16])
def test_a_vision_towers_linear_layer_gives_its_own_result(stored):
    block, inputs = torch.nn.Sequential(torch.nn.Linear(8, 5)), torch.randn(2, 3, 8)
    expected = block(inputs)
    found = BACKEND.vision_forwards(block.to(stored))[block[0]](inputs)
    assert found.dtype == BF16
    assert (found - expected).norm() < 0.02 * expected.norm()
