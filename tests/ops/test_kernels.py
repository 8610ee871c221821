"""The C kernels, each held to its twin in torch."""

import platform
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import gelu
from torch.testing import assert_close

from grpo.inference.runner import PagedRunner
from grpo.ops import backend_for
from grpo.ops.cpu import amx, build
from grpo.ops.cpu.backend import SOURCES, CpuBackend, KernelBackend, in_panels
from grpo.ops.forward import Block
from grpo.trainer.logprobs import TreeLogprobs, sampler_gap
from tiny import BOS, nudge, padded_logp, ragged_episodes, sample, tiny_policy

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(
    not (sys.platform == "linux" and shutil.which("gcc")), reason="they need a compiler"
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_they_build(dtype):
    assert KernelBackend.is_available(CPU, dtype)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "cc --no-such-flag"])
def test_a_build_that_fails_gives_none_and_says_why(compiler, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(build, "failures", [])
    assert build.build.__wrapped__(SOURCES, torch.float32) is None
    assert "no-such-" in build.failures[0]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="some of it is for AMX")
def test_all_the_c_compiles_whatever_this_cpu_can_run(tmp_path):
    listed = {*SOURCES, *amx.SOURCES}
    assert listed == {file.name for file in build.FOLDER.glob("*.c")}
    flags = [*build.FLAGS, "-march=sapphirerapids", "-DBFLOAT16", "-shared", "-fPIC"]
    files = [build.FOLDER / name for name in amx.SOURCES]  # another test builds the others
    command = ["cc", *flags, *files, "-o", tmp_path / "amx.so", "-lm", "-Wl,--no-undefined"]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr


@given(
    st.sampled_from(["add", "norm", "rotate", "gated", "gelu", "softmax"]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.integers(1, 150),
    st.integers(1, 40),
    st.sampled_from([0.01, 1, 50]),
)
def test_values_and_gradients_are_torch_s(name, dtype, rows, half, size):
    def results(backend):
        dtype, generator = backend.dtype, torch.Generator().manual_seed(rows)

        def random(*shape):
            return torch.randn(shape, generator=generator).bfloat16().float()

        x, weight = (size * random(rows, 2 * half)).bfloat16().float(), random(2 * half)
        leaves = [x.requires_grad_(), weight.requires_grad_()]
        if name == "softmax":
            mask = torch.where(random(rows, 2 * half) > 0, -torch.inf, 0).to(dtype)
            mask[:, 0], both = 0, [x.detach().repeat(2, 1), random(2 * rows, 2 * half)]
            backend.softmax_back(*both, mask, 0.5)
            return both
        if name == "gelu":
            return [backend.tanh_gelu(x) if backend.has_kernels else gelu(x, approximate="tanh")]
        if name == "norm":
            output = backend.rms_norm(x, weight, 1e-4)
        elif name == "add":
            output = backend.add(x, (x.flip(0) * weight).to(dtype), 0.3)
        elif name == "gated":
            output = backend.silu_gated(x.to(dtype))
        else:
            angles = random(rows, half).repeat(1, 2)
            heads = torch.stack([x, x.flip(0), x.flip(1)], dim=1).to(dtype)
            output = backend.rotate(heads, 2, angles.cos(), angles.sin())
        grad = random(*output.shape).to(dtype)
        return [output, *torch.autograd.grad(output, leaves, grad, materialize_grads=True)]

    found, expected = results(KernelBackend(CPU, dtype)), results(CpuBackend(CPU, torch.float32))
    rounding = 2e-5 if dtype == torch.float32 else 1e-2
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(
            ours.float(), theirs, rtol=0, atol=rounding * max(1, theirs.abs().max().item())
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_is_passed_on(dtype):
    x, backend = torch.tensor([[torch.nan, 1.0]]), KernelBackend(CPU, dtype)
    assert backend.rms_norm(x, torch.ones(2), 1e-6).isnan().all()
    assert backend.silu_gated(x.to(dtype)).isnan().all()


@pytest.mark.parametrize(("size", "fold"), [(40, 1), (64, 3), (128, 6)])  # heads go in fours
@pytest.mark.parametrize(("dtype", "gap"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
def test_decoding_with_heads_of_real_sizes(size, fold, dtype, gap):
    heads = {"head_dim": size, "num_attention_heads": 2 * fold, "num_key_value_heads": 2}
    sizes = heads | {"hidden_size": 36, "initializer_range": 0.1}
    policy = tiny_policy("mistral", dtype=dtype, device="cpu", **sizes)
    episodes = sample(PagedRunner(policy), [(BOS, 4), (BOS, *range(3, 20))], 3, 40)
    assert sampler_gap(padded_logp(policy, episodes), episodes).mean() < gap


@given(st.integers(0, 200), st.integers(1, 70), st.integers(1, 140), st.booleans())
def test_a_product_in_panels_is_torch_s(rows, outputs, inputs, has_bias):
    generator = torch.Generator().manual_seed(rows)
    x, weight = (torch.randn(inputs, n, generator=generator).T for n in (rows, outputs))
    bias = torch.arange(float(outputs)) if has_bias else None
    expected = torch.nn.functional.linear(x[None], weight, bias)
    assert_close(in_panels(weight, bias)(x[None]), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("lanes", "dtype", "gap"), [(4, torch.bfloat16, 0.03), (16, torch.float32, 1e-4)]
)
def test_decoding_with_the_vectors_of_other_cpus(lanes, dtype, gap, monkeypatch):
    assert KernelBackend.is_available(CPU, dtype)
    monkeypatch.setenv("CC", f"cc -DLANES={lanes}")
    library = build.build.__wrapped__(SOURCES, dtype)
    assert library.panel_width(1) == 2 * lanes
    monkeypatch.setattr("grpo.ops.cpu.backend.build", lambda *_: library)
    test_decoding_with_heads_of_real_sizes(40, 3, dtype, gap)


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        *((f, backend_for) for f in ("llama", "qwen2", "qwen3", "granite4")),
        ("llama", KernelBackend),
    ],
)
def test_the_block_s_gradient_in_bfloat16_is_the_plain_path_s(family, backend, monkeypatch):
    policy, own, calls = tiny_policy(family, dtype=torch.bfloat16, device="cpu"), Block.__call__, []
    monkeypatch.setattr(Block, "__call__", lambda *given: calls.append(1) or own(*given))
    nudge(policy.model)
    weights, episodes = list(policy.model.parameters()), ragged_episodes()
    logp = TreeLogprobs(policy, backend(CPU, policy.dtype))(episodes).logp
    assert len(calls) == 2
    fast, plain = (
        torch.autograd.grad(each.sum(), weights) for each in (logp, padded_logp(policy, episodes))
    )
    for ours, theirs in zip(fast, plain, strict=True):
        assert (ours - theirs).norm() < 0.1 * theirs.norm()
