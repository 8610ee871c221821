import functools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grpo.errors import UserError
from grpo.records import Row, TrainerState
from grpo.rewards.calling import Rewards
from grpo.rewards.loading import load_rewards
from tiny import episode

ROWS = [
    Row("text", {"gold": [1]}, "line 1"),
    Row([{"role": "user", "content": "chat"}], {"note": "n"}, "line 2"),
]


def score(function):
    episodes, state = [episode([0], [5, 1], "x"), episode([0], [6], "y")], TrainerState(3, 10, 0.5)
    scores = Rewards({"mine": function}, ROWS).score(ROWS, episodes, state)
    return [rewards["mine"] for rewards in scores.rewards]


def test_a_function_gets_trls_keywords():
    seen = {}
    score(lambda **kwargs: seen.update(kwargs) or [0, 0])
    assert seen.pop("trainer_state").global_step == 3
    assert callable(seen.pop("log_metric"))
    assert callable(seen.pop("log_extra"))
    assert seen == {
        "prompts": ["text", [{"role": "user", "content": "chat"}]],
        "completions": ["x", [{"role": "assistant", "content": "y"}]],
        "completion_ids": [[5, 1], [6]],
        "truncated": [False, True],
        "group_ids": [0, 1],
        "gold": [[1], None],
        "note": [None, "n"],
    }


def test_a_column_must_be_in_the_evaluation_data_too():
    with pytest.raises(UserError, match=r"'gold'.*\['note'\] at line 2"):
        Rewards({"mine": lambda gold, **kwargs: []}, ROWS[:1], ROWS[1:])


def test_a_function_cannot_edit_the_data():
    score(lambda gold, prompts: gold[0].clear() or prompts[1].clear() or [0, 0])
    assert ROWS[0].columns == {"gold": [1]}
    assert len(ROWS[1].prompt) == 1


@pytest.mark.parametrize(
    "result",
    [
        *([True, None], (1, float("nan")), {"a": 1, "b": None}.values()),
        *(np.array([1, np.nan]), np.array([1, None]), [np.True_, np.float32("nan")]),
        *([torch.tensor(1.0), None], [torch.ones(1), None], torch.tensor([[1], [torch.nan]])),
        *(np.ma.array([1, 9], mask=[0, 1]), np.ma.array([[1], [9]], mask=[0, 1])),
        *([1, np.ma.masked], list(np.ma.array([[1], [9]], mask=[0, 1]))),
        torch.tensor([1, torch.nan], dtype=torch.bfloat16, requires_grad=True),
    ],
)
def test_results_in_any_usual_form(result):
    async def later():
        return result

    assert score(lambda: result) == score(later) == [1.0, None]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda: [1.0], "a list of 1 for 2 completions"),
        (lambda: [1.0] * 3, "a list of 3 for 2 completions"),
        (lambda: {0: 1.0, 1: 1.0}, "for 2 completions"),
        (lambda: {0.0, 1.0}, "for 2 completions"),
        (lambda: torch.ones(2, 2), r"\[1.0, 1.0\] for an answer"),
        (lambda: (1 / x for x in (1, 0)), "raised ZeroDivisionError"),
        (lambda **kwargs: kwargs["answer"], r"KeyError: 'answer'.*columns are \['gold'\]"),
        (lambda: 1.0, "1.0 for 2 completions"),
        (lambda: [0, "1"], "'1' for an answer to line 2"),
        (lambda: [float("inf"), 0], "inf for an answer to line 1"),
        (lambda: [[1], [0]], r"\[1\] for an answer"),
        (lambda: {}["key"], "raised KeyError.*test_calling.py, line"),
        (lambda answer, **kwargs: [], r"'answer'.*\['gold', 'note'\]"),
    ],
)
def test_a_faulty_function_is_named_with_its_fault(function, words):
    with pytest.raises(UserError, match=f"reward mine .*{words}"):
        score(function)


def score_texts(function, texts, rows=None, datasets=()):
    rows = rows or [Row("p", {}, f"line {i + 1}") for i in range(len(texts))]
    rewards = Rewards(load_rewards([function]), *datasets or [rows])
    scores = rewards.score(rows, [episode([0], [1], text) for text in texts], TrainerState(0, 1, 0))
    return [value for each in scores.rewards for value in each.values()]


def test_a_generator_is_a_result():
    assert score_texts(lambda completions: map(len, completions), ["a", "bc"]) == [1, 2]


@given(st.lists(st.integers(0, 9), min_size=1))
def test_each_value_of_a_column_stays_with_its_completion(order):
    data = [Row("p", {"answer": str(i)}, "line") for i in range(10)]
    rows, texts = [data[i] for i in order], list(map(str, order))
    assert score_texts("exact", texts, rows, [data]) == [1] * len(order)


def test_a_column_may_differ_in_case_and_spaces_in_each_file():
    rows = [Row("p", {column: i}, "line") for i, column in enumerate(["answer", " Answer "])]
    for function in ("number", lambda answer, **kwargs: [1 + i - a for i, a in enumerate(answer)]):
        assert score_texts(function, ["0", "1"], rows, [rows[:1], rows[1:]]) == [1, 1]


def test_the_exact_column_wins_and_two_near_ones_are_refused():
    assert score_texts(lambda a: a, [""], [Row("p", {"A": 1, "a": 2}, "line")]) == [2]
    with pytest.raises(UserError, match=r"'a'.*\['A', 'a '\]"):
        score_texts(lambda a: a, [""], [Row("p", {"A": 1, "a ": 2}, "line")])


def test_a_near_column_does_not_replace_what_a_partial_has_set():
    function = functools.partial(lambda scale: [scale], scale=3)
    assert score_texts(function, [""], [Row("p", {"Scale": 1}, "line")]) == [3]


def test_decorated_functions():
    def length(completions):
        return list(map(len, completions))

    @functools.wraps(length)
    def passing_on(*args, **kwargs):
        return length(*args, **kwargs)

    @functools.wraps(length)
    def with_more_arguments(prompts, completions, **kwargs):
        return length(completions)

    @functools.wraps(lambda completion: 0)
    def one_at_a_time(completions, **kwargs):
        return length(completions)

    for function in (passing_on, with_more_arguments, one_at_a_time):
        assert score_texts(function, ["a", "bc"]) == [1, 2]


@given(st.integers(2, 64).flatmap(lambda n: st.tuples(st.just(n), st.integers(0, n - 1))))
def test_the_sample_that_raises_is_found_in_few_calls(case):
    (count, bad), calls = case, []

    def read(completions):
        calls.append(completions)
        return [json.loads(text) for text in completions]

    texts = ["oops\x1b" + "x" * 5000 if i == bad else "1" for i in range(count)]
    with pytest.raises(UserError, match=rf"read .*test_calling.*to line {bad + 1}: 'oops") as info:
        score_texts(read, texts)
    assert isinstance(info.value.__cause__, json.JSONDecodeError)
    assert "It raises on this answer" in str(info.value)
    assert str(info.value).isprintable()
    assert len(str(info.value)) < 1000
    assert len(calls) <= 3 + 2 * count.bit_length()


def test_no_sample_is_blamed_for_a_fault_of_the_batch():
    def fails_on_many(completions):
        if len(completions) > 2:
            raise MemoryError
        return completions[2]  # another fault, which only the search brings out

    with pytest.raises(UserError, match=r"MemoryError.*No single answer.*on 4 answers"):
        score_texts(fails_on_many, ["a"] * 8)


def test_no_sample_is_blamed_when_all_raise():
    with pytest.raises(UserError, match="every part of the batch"):
        score_texts(lambda: 1 / 0, ["a"] * 8)


def test_group_ids_tell_groups_apart_unless_a_column_has_that_name():
    def ids(columns, function):
        rows = [Row("the same", columns, "line 1")] * 4
        episodes = [episode([0], [1], "x")] * 4
        found = Rewards({"f": function}, rows).score(
            rows, episodes, TrainerState(0, 1, 0), [5, 5, 6, 6]
        )
        return [each["f"] for each in found.rewards]

    for function in (
        lambda completions, group_ids: group_ids,
        lambda **keywords: keywords["group_ids"],
        lambda solution_str, group_ids: group_ids,
    ):
        assert ids({}, function) == [5, 5, 6, 6]
        assert ids({"group_ids": 1}, function) == [1] * 4
