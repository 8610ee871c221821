import weakref

import pytest
import torch
from torch.nn.functional import gelu, silu
from torch.testing import assert_close

from grpo.ops.attention import GatherRows, Rule, TreeAttention, build_tree
from grpo.ops.backend import Backend
from grpo.ops.forward import recomputing
from tiny import nudge, padded_logp, ragged_episodes, tiny_policy, tree_logp


@pytest.mark.parametrize(("family", "activation"), [("llama", "gelu"), ("qwen3", "silu")])
def test_the_gradient_of_each_weight_is_the_plain_paths(family, activation):
    policy = tiny_policy(family, hidden_act=activation, rms_norm_eps=0.01)
    nudge(policy.model)  # the norms' weights start at 1, which would hide a forgotten one
    fast, plain = (
        torch.autograd.grad(logp(policy, ragged_episodes()).sum(), list(policy.model.parameters()))
        for logp in (tree_logp, padded_logp)
    )
    for got, expected in zip(fast, plain, strict=True):
        assert (got - expected).norm() < 2e-5 * expected.norm()


CHEAP = {
    "product": lambda x, y: x * y,
    "broadcast": lambda x, y: y[0] * x,
    "silu": lambda x, y: silu(x),
    "gelu": lambda x, y: gelu(x, approximate="tanh"),
    "gated": lambda x, y: silu(x) * y,
    "gathered": lambda x, y: GatherRows.apply(x, [torch.tensor([0]), torch.tensor([2, 0, 2])])[1],
}
KEPT = {
    "constant factor": lambda x, y: x * y.detach(),  # x is not saved
    "changed in place": lambda x, y: (x * y).add_(1),
    "changed behind autograd": lambda x, y: [product := x * y, product.detach().add_(1)][0],
    "not contiguous": lambda x, y: x.T * y.T,
}


@pytest.mark.parametrize("name", CHEAP | KEPT)
def test_a_cheap_tensor_is_freed_and_any_other_kept_with_the_same_gradient(name):
    def gradient_and_freed():
        made = (CHEAP | KEPT)[name](x, y)
        storage, loss = weakref.ref(made.untyped_storage()), made.T[1:].sin().sum()  # of a view
        del made
        freed = storage() is None
        return torch.autograd.grad(loss, x), freed

    x, y = (torch.randn(3, 4, requires_grad=True) for _ in range(2))
    expected, freed = gradient_and_freed()
    assert not freed
    with recomputing():
        gradient, freed = gradient_and_freed()
    assert_close(gradient, expected)
    assert freed == (name in CHEAP)


@pytest.mark.parametrize(("prompt", "answer", "count"), [(2000, 30, 8), (70, 600, 8), (70, 60, 80)])
@pytest.mark.parametrize("window", [None, 600])
def test_attention_computes_few_pairs_beyond_the_visible_ones(prompt, answer, count, window):
    tree = build_tree([(0,) * prompt + (row,) * answer for row in range(1, count + 1)])
    computed, parts = [], torch.zeros(3, len(tree.tokens), 1, 1)

    def sdpa(query, key, value, mask, *_):
        computed.append(mask)
        return query

    attend = TreeAttention(tiny_policy(device="cpu"), tree, None, sdpa, Backend.least_block)
    attend(Rule(0, 1.0, window), parts[0][..., None], *parts[1:])
    visible = (tree.depths + 1).clip(max=window).sum()
    assert sum((mask == 0).sum() for mask in computed) == visible
    assert sum(mask.numel() for mask in computed) < 1.8 * visible
