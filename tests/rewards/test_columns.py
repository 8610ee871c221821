"""verl's layout, and --answer-column."""

import asyncio
from functools import partial

import numpy as np
import pytest

from grpo.errors import UserError
from grpo.records import Row, TrainerState
from grpo.rewards.calling import Rewards, require_answer_read
from grpo.rewards.loading import load_rewards
from tiny import episode

GOLD = "reward_model.ground_truth"
VERL = {"data_source": "sums", "reward_model": {"ground_truth": "7"}, "extra_info": {"index": 3}}


def score(specs, columns, **options):
    rows = [Row([{"role": "user", "content": "3+4?"}], columns, "line 1")] * 2
    rewards = Rewards(load_rewards(specs), rows, **options)
    require_answer_read(options.get("answer_column", "answer"), rewards)
    return rewards.score(rows, [episode([0], [1], text) for text in "78"], TrainerState(0, 1, 0))


def values(spec, columns, **options):
    return [value for each in score([spec], columns, **options).rewards for value in each.values()]


def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    assert (data_source, extra_info.pop("index")) == ("sums", 3)  # it may edit its arguments
    return (solution_str == ground_truth) + bonus


async def awaited_score(solution_str, **kwargs):
    await asyncio.sleep(0)
    return {"score": compute_score(solution_str=solution_str, **kwargs)}


def two_of_them(solution_str, ground_truth, method="strict"):
    return np.float32(solution_str == ground_truth)


@pytest.mark.parametrize("function", [compute_score, awaited_score, two_of_them])
@pytest.mark.parametrize("column", ["answer", GOLD])
def test_a_verl_function_works_unchanged(function, column):
    assert values(function, VERL | {"ability": "math"}, answer_column=column) == [1, 0]


def test_a_verl_function_may_be_a_partial():
    assert values(partial(compute_score, bonus=2), VERL) == [3, 2]


def test_the_other_keys_of_its_result_are_logged():
    results = score(
        [lambda solution_str: {"score": 1, "acc": solution_str == "7", "pred": "x"}], {}
    )
    assert results.logged == [{"acc": True, "pred": "x"}, {"acc": False, "pred": "x"}]
    assert results.metrics == {"acc": [1, 0]}


@pytest.mark.parametrize("column", ["answer", "ground_truth", "gold"])
def test_a_verl_function_reads_flat_data_too(column):
    def function(solution_str, ground_truth, extra_info):
        return extra_info.get("weight", 1) * (solution_str == ground_truth)

    assert values(function, {column: "7"}, answer_column=column) == [1, 0]


def test_a_column_called_solution_str_does_not_make_a_verl_function():
    assert values(lambda completions, solution_str: solution_str, {"solution_str": 4}) == [4, 4]


@pytest.mark.parametrize("spec", ["number", "exact"])
@pytest.mark.parametrize(
    ("path", "columns"),
    [
        (GOLD, VERL),
        (GOLD, {GOLD: "7"}),
        ("solution", {" Solution": "7"}),
        ("a.b.1", {"A": {"b": np.array(["8", "7"])}}),
    ],
)
def test_a_built_in_reads_the_answer_column_and_no_other(spec, path, columns):
    assert values(spec, columns | {"answer": "8"}, answer_column=path) == [1, 0]


def test_a_users_answer_argument_gets_its_own_column_first():
    assert values(lambda answer: answer, {"gold": 7}, answer_column="gold") == [7, 7]
    both = score(["number", lambda answer: answer], {"gold": 7, "answer": 5}, answer_column="gold")
    assert both.rewards[0] == {"number": 1, "<lambda>": 5}


@pytest.mark.parametrize(
    ("spec", "columns", "column", "words"),
    [
        ("number", VERL, "answer", f"needs the column 'answer'.*--answer-column {GOLD}"),
        ("number", VERL | {"answer": 1}, "reward_model.gold", f"'reward_model.gold'.*'{GOLD}'"),
        ("number", {"a": {"b": "soon"}}, "a.b", "line 1: 'a.b' is 'soon'"),
        ("json", VERL, GOLD, "No reward reads --answer-column"),
        (lambda **kwargs: [], VERL, "data_source", "No reward reads"),
        (lambda answer: [], {"answer": 1, "gold": 2}, "gold", "No reward reads"),
        (compute_score, VERL, "extra_info.index", "No reward reads"),
        (compute_score, {"answer": "7"}, "answer", "'data_source'"),
        (two_of_them, {"gold": "7"}, "answer", f"needs the column '{GOLD}'.*--answer-column"),
        (lambda solution_str: {"acc": 1}, {}, "answer", "under the key 'score'"),
        (lambda solution_str: 1 / (8 - int(solution_str)), {}, "answer", "answer to line 1: '8'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(spec, columns, column, words):
    with pytest.raises(UserError, match=words):
        score([spec], columns, answer_column=column)
