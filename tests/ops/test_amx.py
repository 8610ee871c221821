"""The products, the attention and the block on AMX, each held to torch's."""

import shutil
import sys

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.testing import assert_close

from grpo.inference.runner import PagedRunner
from grpo.ops import backend_for
from grpo.ops.attention import Rule, build_tree
from grpo.ops.cpu import amx
from grpo.ops.cpu.amx import AmxBackend
from tiny import BOS, sample, tiny_policy

CPU, BF16, FP32 = torch.device("cpu"), torch.bfloat16, torch.float32
DTYPES = st.sampled_from([BF16, FP32])
SIZES = st.integers(1, 70) | st.sampled_from([32, 64, 96, 257, 384, 416, 801])
HAS_AMX = torch.cpu.get_capabilities().get("amx_bf16")
pytestmark = pytest.mark.skipif(
    not (HAS_AMX and sys.platform == "linux" and shutil.which("gcc")), reason="they need AMX"
)


def test_it_builds_and_serves_bfloat16_alone():
    assert type(backend_for(CPU, BF16)) is AmxBackend
    assert not AmxBackend.is_available(CPU, FP32)


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def matrix(rows, columns, dtype, layout):
    """Small whole numbers, whose sums are exact, in the middle of a table of NaN."""
    table = torch.full((rows + 2, 2 * columns + 2), torch.nan, dtype=dtype)
    if layout == "columns":
        table = table.T.contiguous().T
    inside = table[1:-1, 1:-1:2] if layout == "scattered" else table[1:-1, 1 : 1 + columns]
    return inside.copy_(torch.randint(-3, 4, (rows, columns), generator=torch.manual_seed(rows)))


LAYOUTS = st.sampled_from(["rows", "columns", "scattered"])


@pytest.mark.usefixtures("three_threads")
@given(st.tuples(SIZES, SIZES, SIZES), *[st.tuples(DTYPES, LAYOUTS)] * 2, DTYPES, st.booleans())
@example((16, 576, 960), (BF16, "rows"), (BF16, "columns"), BF16, False)  # as in decoding
@example((3, 8000, 64), (BF16, "rows"), (BF16, "columns"), FP32, True)
@example((800, 1408, 400), (FP32, "columns"), (BF16, "rows"), FP32, True)  # a weight's gradient
def test_a_product_is_exact_in_any_shape_and_layout(sizes, first, second, dtype, adds):
    a, b = matrix(*sizes[:2], *first), matrix(*sizes[1:], *second)
    expected = a.float() @ b.float()
    if adds:
        assert torch.equal(amx.product(a, b, FP32, torch.ones_like(expected)), expected + 1)
    else:
        assert torch.equal(amx.product(a, b, dtype), expected.to(dtype))


def test_a_nan_reaches_its_row_alone():
    a = torch.ones(3, 40)
    a[1, 39] = torch.nan
    assert amx.product(a, torch.ones(40, 2), FP32).isnan().tolist() == [[x] * 2 for x in (0, 1, 0)]


@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=90), min_size=1, max_size=6),
    st.sampled_from([(1, 8), (3, 64), (7, 40)]),
    st.sampled_from([None, 1, 5, 40]),
    st.booleans(),
)
def test_attention_and_its_gradients_are_torch_s(sequences, head, window, some_queries):
    tree, (fold, size) = build_tree([(2, *each) for each in sequences]), head
    nodes = np.arange(len(tree.tokens))
    queries = nodes[nodes % 3 != 1] if some_queries else nodes
    shapes = [(len(queries), 2, fold, size), *[(len(nodes), 2, size)] * 2]
    torch.manual_seed(0)
    *inputs, grad = (torch.randn(shape).bfloat16() for shape in [*shapes, shapes[0]])

    def results(dtype):
        leaves = [each.to(dtype).requires_grad_() for each in inputs]
        attention = backend_for(CPU, dtype).tree_attention(POLICIES[dtype], tree, queries)
        output = attention(Rule(0, size**-0.5, window), *leaves)
        return output, *torch.autograd.grad(output, leaves, grad.to(dtype))

    for ours, theirs in zip(results(BF16), results(FP32), strict=True):
        assert_close(ours.float(), theirs, rtol=0, atol=0.015 * max(1, theirs.abs().max().item()))


POLICIES = {dtype: tiny_policy("llama", dtype=dtype, device="cpu") for dtype in (BF16, FP32)}


@pytest.mark.parametrize("family", ["llama", "mistral", "granite4", "qwen2", "qwen3"])
def test_the_block_in_c_draws_what_the_one_in_python_does(family, monkeypatch):
    policy, own, calls = tiny_policy(family, dtype=BF16, device="cpu"), amx._run_blocks, []
    monkeypatch.setattr(amx, "_run_blocks", lambda *given: calls.append(1) or own(*given))
    prompts = [(BOS, 4), (BOS, *range(3, 20))]
    in_c = sample(PagedRunner(policy), prompts, 3, 12)
    assert bool(calls) == (not family.startswith("qwen"))  # they have biases, or more norms
    monkeypatch.setattr(amx, "_has_kernel", lambda _: False)
    assert sample(PagedRunner(policy), prompts, 3, 12) == in_c
