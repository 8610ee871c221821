import json
from itertools import combinations
from pathlib import Path

import pytest

import grpo
from commands import invoke, train
from grpo.evaluation.scores import pass_at_k

pytestmark = pytest.mark.usefixtures("workplace")


def test_pass_at_k_is_the_share_of_all_draws_that_hold_a_pass():
    for passed in range(7):
        for k in range(1, 7):
            draws = [min(draw) < passed for draw in combinations(range(6), k)]
            assert pass_at_k(6, passed, k) == pytest.approx(sum(draws) / len(draws))


def test_a_worked_evaluation():
    def scripted(prompts):  # greedy: 1 and 0. Sampled: one of three passes, and none.
        return [1, 0] if len(prompts) == 2 else [0.5, 1, None, 0, 0, 0]

    settings = {"model": "tiny", "data": [{"prompt": "1"}, {"prompt": "2"}], "reward": scripted}
    result = grpo.evaluate(**settings, group_size=3, max_new_tokens=2)
    assert (result.reward, result.sampled_reward, result.rows) == (0.5, 0.375, 2)
    assert result.pass_at_k == pytest.approx({1: 1 / 6, 2: 1 / 3, 3: 1 / 2})
    lenient = grpo.evaluate(**settings, group_size=3, max_new_tokens=2, pass_reward=0.5)
    assert lenient.pass_at_k[1] == pytest.approx(1 / 3)


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_it_repeats_both_ends_of_a_run_from_its_config(lora_rank):
    train(lr=0.03, lora_rank=lora_rank)
    stored = json.loads(Path("run/eval.json").read_text())
    assert stored["before"] != stored["after"]
    assert grpo.evaluate(config="run/config.toml").reward == pytest.approx(stored["before"])
    result = invoke("eval", config="run/config.toml", model="run/model", group_size=1)
    assert f"on 30 rows:\n  greedy   {stored['after']:.3f}" in result.stdout
    assert "pass@1" in result.stdout
    assert "on 300 rows" in invoke("eval", config="run/config.toml", data="rows.jsonl").stdout


@pytest.mark.parametrize(("weights", "passed"), [(None, 1), ([2, 0.5, 1], 1), ([1, 1, -1], 0)])
def test_a_reward_that_does_not_apply_to_a_row_does_not_count_against_a_pass(weights, passed):
    def odd(prompts):
        return [1 if prompt == "1" else None for prompt in prompts]

    def even(prompts):
        return [1 if prompt == "2" else None for prompt in prompts]

    rewards = [odd, even, lambda prompts: [1] * len(prompts)]
    settings = {"model": "tiny", "data": [{"prompt": "1"}, {"prompt": "2"}], "max_new_tokens": 1}
    result = grpo.evaluate(**settings, reward=rewards, reward_weight=weights, group_size=2)
    assert result.pass_at_k == {1: passed, 2: passed}


def test_an_answer_that_an_applying_reward_could_not_score_does_not_pass():
    rewards = [lambda prompts: [1, None][: len(prompts)], lambda prompts: [1] * len(prompts)]
    settings = {"model": "tiny", "data": [{"prompt": "1"}], "max_new_tokens": 1}
    assert grpo.evaluate(**settings, reward=rewards, group_size=2).pass_at_k == {1: 0.5, 2: 1}
