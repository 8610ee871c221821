import inspect
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo.errors import UserError
from grpo.records import Row, TrainerState
from grpo.rewards.calling import Rewards
from grpo.rewards.loading import load_rewards
from tiny import EOS, episode


def scores(spec, text, answer="007", ids=(EOS,)):
    """For a text prompt and for a chat prompt."""
    prompts = ["p", [{"role": "user", "content": "p"}]]
    rows = [Row(prompt, {"answer": answer}, "line 1") for prompt in prompts]
    rewards = Rewards(load_rewards([spec]), rows)
    return rewards.score(rows, [episode([0], ids, text)] * 2, TrainerState(0, 1, 0))


def score(*args, **kwargs):
    plain, chat = scores(*args, **kwargs).rewards
    assert plain == chat
    return sum(plain.values())


CASES = {
    "exact": (["007", " 007\n", "hm</think>007"], ["7", "007.", "007 or 008", "007</think>"]),
    "think": (
        ["hm</think>4", "\n<think>\nhm\n</think>\n4"],
        [
            *("4", "<think>hm", "</think>4", "<think> </think>4", "hm</think> "),
            *("a</think>b</think>c", "4<think>hm</think>4", "hm</think>4<think>"),
        ],
    ),
    "json": (
        ['{"a": null}', " [1]\n", 'hm</think>{"a": 1}', f"[{'9' * 5000}]"],
        [
            *("5", '"a"', "null", "NaN", "[NaN]", "[-Infinity]", "{}", "[]", "[1] and so on"),
            *("```json\n[1]\n```", '{"a": 1, "a": 2}', "{'a': 1}", "[1,]", "[" * 100_000),
        ],
    ),
    "json:a, b": (['{"b": 1, "a": 2, "c": 3}'], ['{"a": 1}', '["a", "b"]', '{"a": {"b": 1}}']),
    r"pattern:\d*|A: .+": (["12", " 12\n", "A: x\ny"], ["12 or 13", "so A: x"]),
    "length:5": (["a"], ["hm</think>"]),
}


@pytest.mark.parametrize("spec", CASES)
def test_what_scores_and_what_does_not(spec):
    good, bad = CASES[spec]
    assert [text for text in good if score(spec, text) != 1] == []
    assert [text for text in [*bad, "", " \n"] if score(spec, text) != 0] == []


WORDS = st.text('a"\\{}é\n')


@given(st.dictionaries(WORDS, st.integers() | WORDS | st.none(), min_size=1), st.data())
def test_an_object_is_json_only_when_it_is_whole(value, data):
    text = json.dumps(value)
    assert score("json", text) == 1
    assert score("json", text[: data.draw(st.integers(0, len(text) - 1))]) == 0


def test_a_tag_inside_json_does_not_end_any_thinking():
    assert score("json", '{"tag": "</think>"}') == 1


def test_length_falls_beyond_the_limit_and_is_0_when_cut_off():
    lengths = [score("length:4", "a", ids=[5] * (count - 1) + [EOS]) for count in (1, 4, 5, 8)]
    assert lengths == [1, 1, 0.8, 0.5]
    assert score("length:4", "a", ids=[5, 5]) == 0


def test_a_pattern_that_backtracks_is_given_up_and_counted(monkeypatch):
    monkeypatch.setattr("grpo.rewards.text.PATTERN_SECONDS", 0.01)
    result = scores("pattern:(a|aa)+(b|c)", "a" * 200)
    assert result.rewards == [{"pattern": 0}] * 2
    assert result.metrics == {"pattern_timeouts": [1]}


@pytest.mark.parametrize("answer", [None, "", " ", 0.1, True, ["a"], "hm</think>4"])
def test_exact_refuses_an_answer_that_is_no_text(answer):
    with pytest.raises(UserError, match="line 1: 'answer'"):
        score("exact", "a", answer)


@pytest.mark.parametrize("spec", ["number", "number_then_stop", "exact", "math"])
def test_a_missing_answer_column_is_refused_with_those_present(spec):
    with pytest.raises(UserError, match=r"'answer'.*\['solution'\]"):
        Rewards(load_rewards([spec]), [Row("p", {"solution": "1"}, "line 1")])


def direct(spec, message, begun=None):
    function = load_rewards([spec])[spec.partition(":")[0]]
    given = {"answer": ["7"], "truncated": [False], "completion_ids": [[EOS]]}
    given |= {"log_metric": {}.setdefault, "begun": begun and [begun]}
    wanted = {key: given[key] for key in inspect.signature(function).parameters if key in given}
    return function(completions=[[{"role": "assistant", **message}]], **wanted)[0]


@pytest.mark.parametrize(
    "spec", ["number", "number_then_stop", "math", "exact", "pattern:7", "length:5"]
)
def test_the_answer_is_read_from_the_content_and_not_from_a_parsed_thought(spec):
    assert direct(spec, {"reasoning_content": r"not \boxed{3}", "content": "7"}) == 1
    for silent in ({}, {"content": ""}, {"content": None}):
        assert direct(spec, {"reasoning_content": "7", **silent}) == 0


@pytest.mark.parametrize("spec", ["think", "pattern:<think>.+</think>.+"])
def test_a_thought_that_was_parsed_out_has_the_right_form(spec):
    assert direct(spec, {"reasoning_content": "hm", "content": "7"}) == 1
    assert direct(spec, {"reasoning_content": "", "content": "7"}) == 0
    assert direct(spec, {"reasoning_content": "hm", "content": ""}) == 0


@pytest.mark.parametrize(
    "spec", ["number", "number_then_stop", "math", "exact", "pattern:7", "length:5"]
)
def test_a_thought_that_the_prompt_opened_is_no_answer_until_it_is_closed(spec):
    assert direct(spec, {"content": "7"}, "<think>\n") == 0
    assert direct(spec, {"content": "not 3</think>7"}, "<think>\n") == 1
    assert direct(spec, {"reasoning_content": "not 3", "content": "7"}, "<think>\n") == 1
    assert direct(spec, {"content": "7"}, "<think>\n\n</think>\n\n") == 1


@pytest.mark.parametrize("spec", ["think", "tag_count", r"pattern:<think>\n.+\n</think>\n.+"])
@pytest.mark.parametrize("begun", ["", "<think>", "<think>\n", "<think>\nLet me see."])
def test_the_form_is_the_same_whoever_opened_the_thought(spec, begun):
    whole = "<think>\nLet me see. Yes.\n</think>\n<answer>\n7\n</answer>"
    assert direct(spec, {"content": whole.removeprefix(begun)}, begun) == 1


def test_a_thought_that_is_opened_twice_has_the_wrong_form():
    assert direct("think", {"content": "<think>hm</think>7"}, "<think>\n") == 0


@pytest.mark.parametrize(
    ("spec", "begun", "text", "score"),
    [
        ("json", '{"a":', " 1}", 1),
        ("json", "As JSON:", ' {"a": 1}', 1),
        ("json", "<think>", '{"a": 1}', 0),
        ("math", r"It is \boxed{", "7} in 2 steps", 1),
        ("number", "The answer is", " 7, in 2 steps", 1),
        ("number", "There are 7 cats, so", " who knows", 0),
        ("exact", "It comes to", " 7", 1),
        ("pattern:7", "Answer:", " 7", 1),
        ("length:5", "Answer:", "", 0),
    ],
)
def test_a_reply_that_the_prompt_began_is_read_on_from_there(spec, begun, text, score):
    assert direct(spec, {"content": text}, begun) == score


@pytest.mark.parametrize("answer", ["Answer: B", "**B**", "<answer>B</answer>", "a*b*c", "1. Go"])
def test_exact_keeps_the_marks_that_are_a_part_of_the_answer(answer):
    assert score("exact", answer, answer) == 1
    assert [score("exact", text, answer) for text in ("B", "abc", "Go")] == [0, 0, 0]


def test_exact_finds_the_answer_where_the_other_rewards_do():
    right = ["<answer>Paris</answer>", r"\boxed{Paris}", "#### Paris", "The answer is Paris."]
    wrong = ["The answer is Paris, Texas", "Answer: Paris\nAnswer: Rome", "It is not **Paris**"]
    assert [score("exact", text, "Paris") for text in right + wrong] == [1] * 4 + [0] * 3
