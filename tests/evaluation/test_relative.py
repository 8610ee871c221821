"""Rewards that compare the answers of a group can train a model, and cannot judge it."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest

import grpo
from commands import USUAL, invoke, metrics, outcome
from grpo.rewards.relative import is_relative

pytestmark = pytest.mark.usefixtures("workplace")
ROW_COUNT = 40


def digits(completions):
    return [sum(map(str.isdigit, text)) / 4 for text in completions]


def rank(prompts, completions):
    scored = list(zip(prompts, digits(completions), strict=True))
    return [sum(p == prompt and s < score for p, s in scored) for prompt, score in scored]


def by_group(function):
    return lambda values: function(values[:4]) + function(values[4:])


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        (by_group(lambda values: [sum(o < v for o in values) for v in values]), True),
        (by_group(lambda values: [v - sum(values) / 4 for v in values]), True),
        (by_group(lambda values: [float(v == max(values)) for v in values]), True),
        (by_group(lambda values: [v / max(values) for v in values]), True),
        (by_group(lambda values: [1 / values.count(v) for v in values]), True),
        (lambda values: [v / sum(values) for v in values], True),
        (lambda values: values, False),
        (lambda values: [v + random.SystemRandom().gauss(0, 0.05) for v in values], False),
        (lambda values: [v + 1e-4 * max(values) for v in values], False),
        (lambda values: [0.5] * 8, None),
    ],
)
def test_a_reward_is_relative_if_an_answer_s_score_depends_on_the_others(reward, expected):
    values, ids = [1, 2, 2, 9, 3, 3, 3, 7], [0] * 4 + [1] * 4
    assert is_relative(reward(values), ids, lambda at: reward([values[i] for i in at])) is expected


def test_it_gives_no_verdict_and_an_eval_reward_then_gives_one():
    found = grpo.train(**USUAL | {"reward": rank})
    assert (found.verdict, found.before, len(metrics())) == ("no verdict", None, 3)
    assert "--eval-reward" in str(found)
    assert "No verdict" in Path("run/report.html").read_text()
    assert not invoke("export", "run", to="exported").exit_code

    judged = grpo.train(**USUAL | {"reward": rank}, eval_reward=digits, resume=True)
    expected = grpo.train(**USUAL | {"reward": rank, "out": "other"}, eval_reward=digits)
    assert (judged.before, judged.after) == (expected.before, expected.after)
    assert judged.before == grpo.evaluate(config="run/config.toml", **given()).reward > 0


def given():
    return {"reward": rank, "eval_reward": digits}


def test_the_other_rewards_judge_without_it():
    def share(prompts, completions):
        return [1 / (1 + place) for place in rank(prompts, completions)]

    settings = USUAL | {"reward": [share, digits], "keep_best": True, "eval_every": 2}
    found = grpo.train(**settings)
    assert found.before == grpo.train(**USUAL | {"reward": digits, "out": "plain"}).before
    assert list(json.loads(Path("run/eval.json").read_text())["rewards"]) == ["digits"]
    grpo.train(**settings | {"out": "parts", "steps": 2})
    grpo.train(**settings | {"out": "parts"}, resume=True)
    assert outcome("parts") == outcome("run")


@pytest.mark.parametrize("option", [{"keep_best": True}, {"patience": 1}])
def test_nothing_is_chosen_by_it(option):
    with pytest.raises(grpo.UserError, match=r"nothing to choose by.*eval_reward"):
        grpo.train(**USUAL | {"reward": rank}, **option)
    grpo.train(**USUAL | given(), **option, resume=True)
    assert len(metrics()) == 3


def test_an_eval_reward_is_tested_for_itself_whatever_its_name():
    def named(function):
        return lambda prompts, completions: function(prompts, completions)

    plain = named(lambda _, completions: digits(completions))
    assert grpo.train(**USUAL | {"reward": named(rank)}, eval_reward=plain).before > 0
    settings = USUAL | {"reward": plain, "eval_reward": named(rank), "out": "other"}
    with pytest.raises(grpo.UserError, match="nothing to choose by"):
        grpo.train(**settings, keep_best=True)
    assert grpo.train(**settings).verdict == "no verdict"


@pytest.mark.parametrize("seed", range(3))
def test_a_reward_that_draws_at_random_for_some_answers_still_judges(seed):
    def tests_passed(completions):
        return [random.random() if share else 0 for share in digits(completions)]

    found = grpo.train(**USUAL | {"reward": tests_passed, "steps": 1, "seed": seed})
    assert found.verdict != "no verdict"


def test_eval_and_doctor_say_what_to_give_instead():
    with pytest.raises(grpo.UserError, match=r"rank compares.*eval_reward"):
        grpo.evaluate(**USUAL | {"reward": rank})
    found = grpo.doctor(**USUAL | {"reward": rank})
    assert found.can_learn
    assert any("--eval-reward" in problem for problem in found.problems)


def test_group_ids_differ_between_groups_of_one_prompt():
    def rank_by_id(completions, group_ids):
        assert set(Counter(group_ids).values()) in ({1}, {8})
        return rank(group_ids, completions)

    rows = [{"prompt": "1?"}] * 8
    settings = USUAL | {"reward": rank_by_id, "data": rows, "eval_data": "rows.jsonl", "steps": 1}
    assert grpo.train(**settings).verdict == "no verdict"
