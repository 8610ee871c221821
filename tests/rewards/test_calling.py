import numpy as np
import pytest
import torch

from grpo.errors import UserError
from grpo.records import Row, TrainerState
from grpo.rewards.calling import Rewards
from grpo.rewards.loading import load_rewards
from tiny import rollout

ROWS = [
    Row("text", {"gold": [1]}, "line 1"),
    Row([{"role": "user", "content": "chat"}], {"note": "n"}, "line 2"),
]


def score(function):
    rollouts, state = [rollout([0], [5, 1]), rollout([0], [6])], TrainerState(3, 10, 0.5)
    scores = Rewards({"mine": function}, ROWS).score(ROWS, rollouts, ["x", "y"], state)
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
    [[True, None], (1, float("nan")), np.array([1, np.nan]), [torch.tensor(1.0), None]],
)
def test_results_in_any_usual_form(result):
    async def later():
        return result

    assert score(lambda: result) == score(later) == [1.0, None]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda: [1.0], "a list of 1 for 2 completions"),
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


@pytest.mark.parametrize(
    ("source", "specs", "words"),
    [
        ("def a(): ...", ["r.py:b"], r"no function 'b'. It has: \['a'\]"),
        ("def a(:", ["r.py:a"], "raised SyntaxError"),
        ("def number(): ...", ["number", "r.py:number"], "Two rewards are named"),
        ("", ["absent.py:a"], "does not exist"),
        ("", ["r.py"], "FILE.py:NAME"),
    ],
)
def test_a_reward_that_cannot_be_loaded(tmp_path, monkeypatch, source, specs, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.py").write_text(source)
    with pytest.raises(UserError, match=words):
        load_rewards(specs)
