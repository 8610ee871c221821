import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from core.loops import plain_advantages
from grpo import Objective
from grpo.core.advantages import ADVANTAGES
from libraries import LIBRARIES, array, call

REWARDS, LENGTHS = [[4, 1, 1], [0, 0, 0]], [[1, 1, 2], [1, 1, 2]]
CENTRED, BEST = np.array([[2, -1, -1], [0, 0, 0]]), np.array([[1, 0, 0], [0, 0, 0]])
WHITENED = (CENTRED + 1 / 8) / math.sqrt((7 - 1 / 8) / 7)  # 8 tokens: 2, -1, -1, -1 and four 0
BY_HAND = {
    "group_std": CENTRED / math.sqrt(2),
    "batch_std": CENTRED / math.sqrt(18 / 6 - 1),
    "unscaled": CENTRED,
    "leave_one_out": [[3, -1.5, -1.5], [0, 0, 0]],
    "gpg": CENTRED * 6 / 3,
    "pass_at_k": BEST * 3 / math.sqrt(2),
    "pass_at_k_unscaled": BEST * 3,
    "length_baseline": [[4 - 7 / 4, 1 - 7 / 4, 1 - 7 / 4], [0, 0, 0]],
    "token_whitened": WHITENED,
    "gdpo": CENTRED / math.sqrt(2) / (math.sqrt(1 / 2) + 1e-4),
    "gdpo_token_whitened": WHITENED,
}


def random_rewards(seed, shape, missing):
    rng = np.random.default_rng(seed)
    rewards = rng.choice([0, 0, 1, 1, -0.5, 2.25], shape)  # sums are exact, and ties common
    return np.where(rng.random(shape) < missing, np.nan, rewards), rng.integers(1, 6, shape[:2])


@pytest.mark.parametrize("name", ADVANTAGES)
def test_by_hand(name):
    found = Objective(advantage=name).advantages(REWARDS, lengths=LENGTHS)
    assert_allclose(found, BY_HAND[name], rtol=1e-7)


@pytest.mark.parametrize("name", ADVANTAGES)
@settings(max_examples=40)
@given(
    seed=st.integers(0, 9999),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 3)),
    missing=st.sampled_from([0, 0.3, 0.7, 1]),
    ddof=st.sampled_from([0, 1]),
)
def test_several_and_missing_rewards_follow_the_plain_formula(name, seed, shape, missing, ddof):
    rewards, lengths = random_rewards(seed, shape, missing)
    weights = (2, -0.5, 1)[: shape[2]]
    chosen = {"advantage": name, "std_ddof": ddof, "std_eps": 1e-3, "reward_weights": weights}
    objective = Objective._from_settings(chosen, {})
    expected = plain_advantages(objective, rewards, lengths)
    assert_allclose(objective.advantages(rewards, lengths=lengths), expected, atol=1e-9)


@pytest.mark.parametrize("library", LIBRARIES)
def test_each_library_gives_the_plain_formula(library):
    rewards, lengths = random_rewards(0, (3, 4, 2), missing=0.4)
    objectives = [Objective(advantage=name) for name in ADVANTAGES]

    def each(rewards, lengths):
        return [objective.advantages(rewards, lengths=lengths) for objective in objectives]

    found = call(library, each, array(library, rewards), array(library, lengths))
    for objective, values in zip(objectives, found, strict=True):
        assert_allclose(values, plain_advantages(objective, rewards, lengths), atol=1e-9)


def test_none_is_left_out_of_the_baseline():
    found = Objective.preset("dr_grpo").advantages([[-1, None, -1, -2]])
    assert_allclose(found, [[1 / 3, 0, 1 / 3, -2 / 3]])


def test_a_missing_term_adds_nothing_to_a_weighted_sum():
    objective = Objective(advantage="unscaled", reward_weights=[2, 3])
    found = objective.advantages([[[1, 1], [None, 1], [None, None], [0.5, None]]])
    assert_allclose(found, [[2, 0, 0, -2]])


def test_gdpo_gives_a_small_reward_the_say_of_a_large_one():
    rewards = [[[100, 0], [0, 0], [100, 0.01], [0, 0.01]]]
    expected = np.array([[0, -2, 2, 0]]) / (math.sqrt(2) + 1e-4)
    assert_allclose(Objective.preset("gdpo").advantages(rewards), expected, atol=1e-5)


def test_the_soft_length_penalty_rises_over_the_last_share_of_the_limit():
    objective = Objective.preset("dapo", advantage="unscaled")
    rewards, lengths = [[1, 1, 1, 1, None]], [[10, 80, 90, 100, 100]]
    found = objective.advantages(rewards, lengths=lengths, max_length=100)
    assert_allclose(found, [[0.375, 0.375, -0.125, -0.625, 0]])
    assert_array_equal(objective.advantages(rewards), 0)


def test_a_kl_in_the_reward_is_paid_there_and_not_in_the_loss():
    objective = Objective.preset("rloo", beta=0.5)
    assert_allclose(objective.advantages([[1, 1, None]], kl=[[4, 0, 9]]), [[-2, 2, 0]])
    assert objective.loss([[-3]], [[-3]], None, [2], [[1]]) == 6


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_extreme_float32_rewards_keep_their_spread(scale):
    rewards = np.array([[scale, -scale]], np.float32)
    assert_allclose(Objective(std_eps=0).advantages(rewards), [[1, -1]])


@pytest.mark.parametrize(
    ("chosen", "rewards", "extras", "words"),
    [
        ({}, [1, 0], {}, r"^rewards has shape \(2,\)"),
        ({}, [[]], {}, "^rewards has shape"),
        ({}, [[1, 2], [3]], {}, "^rewards must be a rectangular"),
        ({}, [["1", "0"]], {}, "^rewards must hold real"),
        ({}, [[1, math.inf]], {}, "^rewards holds an infinity"),
        ({"reward_weights": [1, 2]}, [[1, 0]], {}, "^reward_weights has 2"),
        ({"advantage": "length_baseline"}, [[1, 0]], {}, "^lengths is missing"),
        ({"advantage": "token_whitened"}, [[1, 0]], {"lengths": [1, 1]}, "^lengths has shape"),
        ({"soft_length_share": 0.2}, [[1, 0]], {"max_length": 9}, "^lengths is missing"),
        ({"soft_length_share": 0.2}, [[1]], {"lengths": [[1]], "max_length": 0}, "^max_length"),
        ({"kl": "reward"}, [[1, 0]], {}, "^kl is missing"),
    ],
)
def test_a_bad_argument_is_named(chosen, rewards, extras, words):
    with pytest.raises(ValueError, match=words):
        Objective(**chosen).advantages(rewards, **extras)
