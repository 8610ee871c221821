"""What a numpy masked array hides never counts."""

import numpy as np
import pytest

from grpo import Objective, group_advantages, grpo_objective, kl_k3

HIDDEN = np.ma.array([[1, 0, 100, 0]], mask=[[0, 0, 1, 0]])


@pytest.mark.parametrize("rewards", [HIDDEN, list(HIDDEN)], ids=["array", "list of rows"])
def test_a_masked_reward_is_a_missing_one(rewards):
    expected = Objective().advantages([[1, 0, None, 0]])
    np.testing.assert_array_equal(Objective().advantages(rewards), expected)
    with pytest.raises(ValueError, match=r"rewards\[0, 2\] is (masked|nan)"):
        group_advantages(rewards)


def test_a_masked_log_probability_is_refused_unless_it_is_padding():
    logp = -HIDDEN / 7
    with pytest.raises(ValueError, match="logp"):
        kl_k3(logp, logp.data)
    with pytest.raises(ValueError, match="logp"):
        grpo_objective(logp, logp.data, logp.data, [2], [[1, 1, 1, 1]])
    assert grpo_objective(logp, logp, logp, [2], ~logp.mask) == pytest.approx(2)


def test_an_array_that_hides_nothing_is_a_plain_one():
    np.testing.assert_array_equal(
        group_advantages(np.ma.array([[1, 0]])), group_advantages([[1, 0]])
    )
