"""FlexAttention on the prefix tree, held to SDPA. A CPU runs it uncompiled."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import flex_attention as torch_flex
from torch.testing import assert_close

from grpo.ops.attention import Rule, build_tree
from grpo.ops.backend import Backend
from grpo.ops.cuda import flex
from grpo.ops.cuda.backend import CudaBackend, _with_gradients
from grpo.trainer.logprobs import TreeLogprobs
from tiny import padded_logp, ragged_episodes, tiny_policy

CPU, POLICY = torch.device("cpu"), tiny_policy(device="cpu")
RUNS = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 200)), min_size=1, max_size=3)
TREES = st.lists(RUNS, min_size=1, max_size=4).map(
    lambda paths: build_tree([(2, *(t for t, n in runs for _ in range(n))) for runs in paths])
)
WINDOWS = st.sampled_from([None, 1, 30, 200])
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(autouse=True, scope="module")
def _uncompiled():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flex, "compiled", lambda: torch_flex.flex_attention)
        patch.setattr(torch_flex, "_validate_device", lambda *_: None)  # it refuses the gradient
        yield


@given(TREES, WINDOWS)
def test_no_block_is_skipped_in_which_a_query_sees_a_key(tree, window):
    """The uncompiled form reads every block, so it could not show this."""
    mask = flex.FlexTreeAttention(tree, CPU, torch.float32)._block_mask(window or 10**6)
    nodes = torch.arange(mask.shape[-1])
    seen = mask.mask_mod(0, 0, nodes[:, None], nodes[None])
    blocks = seen.unflatten(0, (-1, flex.BLOCK)).unflatten(2, (-1, flex.BLOCK)).any(3).any(1)
    assert (mask.to_dense()[0, 0] >= blocks).all()
    assert seen.diagonal().all()


@settings(max_examples=6)
@given(TREES, WINDOWS, st.sampled_from([None, 1.5]))
def test_its_output_and_gradients_are_sdpa_s(tree, window, cap):
    size, generator = len(tree.tokens), torch.Generator().manual_seed(0)
    shapes = (size, 2, 3, 16), (size, 2, 16), (size, 2, 16), (size, 2, 3, 16)
    inputs = [torch.randn(shape, generator=generator) for shape in shapes]
    ours = flex.FlexTreeAttention(tree, CPU, torch.float32)
    theirs = Backend(CPU, torch.float32).tree_attention(POLICY, tree)
    found = (_with_gradients(each, Rule(0, 0.25, window, cap), *inputs) for each in (ours, theirs))
    assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kernel", ["sound", "wrong", "missing"])
def test_the_backend_trains_with_it_unless_it_fails_its_check(kernel, checkpointing, monkeypatch):
    def attention(*inputs, **options):
        if kernel == "missing":
            raise ImportError("no Triton")
        return torch_flex.flex_attention(*inputs, **options) * (1 if kernel == "sound" else 2)

    monkeypatch.setattr(flex, "compiled", lambda: attention)
    policy = tiny_policy("qwen2-window", dtype=torch.bfloat16, device="cpu")
    vars(policy)["gradient_checkpointing"] = checkpointing
    backend, episodes = CudaBackend(CPU, torch.bfloat16), ragged_episodes()
    fast, plain = (
        torch.autograd.grad(logp.sum(), policy.model.model.layers[0].self_attn.k_proj.weight)[0]
        for logp in (TreeLogprobs(policy, backend)(episodes).logp, padded_logp(policy, episodes))
    )
    assert (fast - plain).norm() < 0.1 * plain.norm()
    assert len(backend.notes) == (kernel != "sound")


def test_a_tree_that_needs_no_padding_gives_the_kernel_the_same_strides(monkeypatch):
    strides = []
    monkeypatch.setattr(
        flex, "compiled", lambda: lambda query, key, *_, **__: strides.append(key.stride()) or query
    )
    for size in (255, 256):
        attend = flex.FlexTreeAttention(build_tree([(0,) * size]), CPU, torch.float32)
        key = torch.zeros(2, size, 16).transpose(0, 1)  # as a model's own layer may lay it out
        attend(Rule(0, 1.0), torch.zeros(size, 2, 3, 16), key, key)
    assert strides[0] == strides[1]
