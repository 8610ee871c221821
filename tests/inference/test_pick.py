"""Drawing digit by digit is exact, and rounding hardly ever changes its result."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from grpo.inference.sampling import pick

LAST_BELOW_1 = 1 - 2**-24


def uniforms(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("digits", [1, 2, 3])
def test_each_index_comes_as_often_as_its_weight_says(digits):
    draws, weights = 20_000, torch.zeros(1100)
    weights[[0, 31, 32, 500, 1023, 1024, 1099]] = torch.tensor([1.0, 2, 3, 4, 5, 6, 7]) / 28
    counts = pick(weights.expand(draws, -1), uniforms(draws, digits)).bincount(minlength=1100)
    assert ((counts - draws * weights).abs() <= 4 * (draws * weights).sqrt()).all()


@given(
    st.dictionaries(st.integers(0, 1099), st.floats(1e-40, 1), min_size=1, max_size=9),
    st.lists(st.sampled_from([0, 0.3, LAST_BELOW_1]), min_size=1, max_size=4),
)
@example({1099: 1e-44}, [LAST_BELOW_1] * 3)
def test_an_index_with_no_weight_is_never_drawn(support, extremes):
    weights = torch.zeros(1, 1100)
    weights[0, list(support)] = torch.tensor(list(support.values()))
    assert pick(weights, torch.tensor([extremes], dtype=torch.float32)).item() in support


def test_noise_in_the_logits_changes_far_fewer_draws_than_with_one_uniform():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(2000, 8000, generator=generator)
    noisy = logits + 3e-3 * torch.randn(logits.shape, generator=generator)
    one, three = (
        (pick(logits.softmax(-1), drawn) != pick(noisy.softmax(-1), drawn)).sum()
        for drawn in (uniforms(2000, 1), uniforms(2000, 3))
    )
    assert 5 * three < one
