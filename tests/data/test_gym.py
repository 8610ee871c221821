"""reasoning-gym, against a stand-in. tests/reasoning_gym_tasks has the real library."""

import json
import os
from contextlib import closing
from pathlib import Path

import pytest

import grpo
from commands import USUAL, outcome
from grpo.config.settings import resolve
from grpo.data import fingerprint, read_rows
from grpo.errors import UserError
from grpo.records import TrainerState
from grpo.rewards.calling import Rewards
from grpo.rewards.loading import load_rewards
from grpo.run.job import evaluation_task, make_job, training_task
from tiny import episode

ROW_COUNT = 20


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("stand_in")), prepend=os.pathsep)


def rows_of(tasks):
    return read_rows(f"reasoning-gym:{tasks}", "prompt")


def score(task, replies):
    """Of these replies to one row, each with its answer for GOLD."""
    rows = rows_of(f"{task}(size=1)") * len(replies)
    texts = [reply.replace("GOLD", rows[0].columns["answer"]) for reply in replies]
    rewards = Rewards(load_rewards(["reasoning-gym"]), rows)
    found = rewards.score(rows, [episode([0], [1], text) for text in texts], TrainerState(0, 1, 0))
    scores = [each["reasoning-gym"] for each in found.rewards]
    return dict(zip(replies, scores, strict=True)), found.metrics["checker_timeouts"]


def test_tasks_mix_each_with_its_own_options():
    rows = rows_of("number(size=3, most=5), letters(size=2),reasoning-gym:number(size=1)")
    labels = ["number(size=3, most=5)", "letters", "number(size=1)"]
    assert [row.columns["task"] for row in rows] == [*labels, *labels[:2], labels[0]]
    assert int(rows[0].columns["answer"]) < 5 < int(rows[2].columns["answer"])
    assert rows[0].prompt.endswith("between <answer> and </answer>.")


def test_the_rows_are_the_same_in_every_process(monkeypatch):
    def under(seed):
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        return fingerprint(rows_of("letters(size=5)"))

    assert under("1") == under("2")


def test_a_task_that_writes_files_leaves_ours_alone_and_none_behind(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_text("mine")
    (row,) = rows_of("writing(size=1)")
    assert Path("rows.csv").read_text() == "mine"
    assert not Path(row.columns["answer"]).exists()


def test_held_out_rows_are_never_trained_on():
    data = "reasoning-gym:number(most=300)"
    with_agent = {"data": data.replace("300", "20"), "agent": lambda base_url: None}
    for settings in (with_agent, {}, {"eval_data": data}):
        with closing(training_task(make_job({"data": data} | settings))) as task:
            assert not {row.prompt for row in task.rows} & {row.prompt for row in task.held_out}
    assert len(task.held_out) == 100
    alone = evaluation_task(make_job({"data": data}), whole_data=True)
    assert fingerprint(alone.held_out) == fingerprint(task.held_out)
    with pytest.raises(UserError, match="none is left"):
        training_task(make_job(dict.fromkeys(["data", "eval_data"], data.replace("300", "3"))))


def test_rows_that_no_reply_could_pass_are_left_out(capsys):
    rows = rows_of("gappy(size=30)")
    assert {row.columns["answer"] for row in rows} == {"good"}
    assert f"Left out {30 - len(rows)} of them" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (
            "number",
            dict.fromkeys(["GOLD", "So <answer> GOLD </answer>", "1 + 2 = GOLD"], 1)
            | dict.fromkeys(
                [r"\boxed{GOLD}", "<answer>GOLD legs", "<answer>1</answer><answer>GOLD"], 1
            )
            | dict.fromkeys(["", "<answer></answer>", "<think>GOLD", "<answer>1GOLD</answer>"], 0)
            | dict.fromkeys(["<answer>3 or GOLD</answer>", "GOLD <answer>3</answer>"], 0),
        ),
        (
            "letters",
            dict.fromkeys(
                ["GOLD", "<answer>\nGOLD\n</answer>", "<answer>```\nGOLD\n```</answer>"], 1
            )
            | dict.fromkeys(["<answer>GOLD\nd</answer>", "<answer>x, GOLD</answer>"], 0),
        ),
        (
            "formula",
            dict.fromkeys(["<answer>GOLD+2**2-2**2</answer>", "<answer>$GOLD$</answer>"], 1)
            | dict.fromkeys(["The answer is GOLD.", "<answer>Answer: GOLD</answer>"], 1)
            | dict.fromkeys(["GOLD or 5", "((", "exit()", "input()", " "], 0)
            | {"5": 0.25},
        ),
    ],
)
def test_the_answer_is_found_and_a_hedge_earns_nothing(task, expected):
    assert score(task, list(expected))[0] == expected


def test_an_answer_that_a_checker_runs_can_neither_hang_it_nor_write(monkeypatch, tmp_path):
    monkeypatch.setattr("grpo.rewards.gym.SECONDS", 0.3)
    monkeypatch.chdir(tmp_path)
    replies = ["9**9**9", "open('made', 'w').write('')", "__import__('os').mkdir('made')", "GOLD"]
    scores, timeouts = score("formula", replies)
    assert (list(scores.values()), timeouts) == ([0, 0, 0, 1], [0.25])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("tasks", "words"),
    [
        ("", "Write them as in"),
        ("number(3)", "Write them as in"),
        ("number:most=3", "Write them as in"),
        ("number(most=open('x'))", "Write them as in"),
        ("number,number", "twice"),
        ("number(size=0)", "size=0"),
        ("number(seed=None)", "seed=None"),
        ("numbr", "no task numbr. Use one of number."),
        ("number(least=1)", "no option least. It has size, seed, most"),
        ("number(most=0)", "most must be positive"),
        ("strict(size=9)", "strict fails its own answers"),
        ("number(size=9),lax(size=9)", "lax passes 'I do not know' for every"),
        ("forgetful(size=20)", r"forgetful passes '\d+ - 1 \+ 1' for every"),
    ],
)
def test_a_bad_task_is_named(tasks, words):
    with pytest.raises(UserError, match=words):
        training_task(make_job({"data": f"reasoning-gym:{tasks}"}))


def test_a_missing_library_gets_its_extra(monkeypatch, tmp_path):
    (tmp_path / "reasoning_gym.py").write_text("import not_installed")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(UserError, match=r'pip install "\.\[reasoning-gym]"'):
        rows_of("number")


def test_its_checker_is_the_default_for_its_rows_alone():
    data = "reasoning-gym:number(size=9)"
    config = resolve({"data": "rows.jsonl", "eval_data": data})
    assert (config.reward, config.eval_reward) == (["number"], ["reasoning-gym"])
    assert resolve({"eval_data": data, "reward": "exact"}).eval_reward == []
    with pytest.raises(UserError, match=r"row 1 is none.*--eval-reward"):
        training_task(make_job({"data": data, "eval_data": [{"prompt": "1?"}]}))


@pytest.mark.usefixtures("workplace")
def test_a_run_resumes_and_gives_results_by_task():
    data = "reasoning-gym:number(size=40, most=10),formula(size=40)"
    settings = USUAL | {"reward": None, "data": data, "eval_by": "task", "steps": 2}
    settings["eval_data"] = data.replace("40", "4")
    grpo.train(**settings)
    grpo.train(**settings | {"out": "parts", "steps": 1})
    grpo.train(out="parts", steps=2, resume=True)
    assert outcome("parts") == outcome("run")
    result = json.loads(Path("run/eval.json").read_text())
    assert [*result["rewards"], *result["by"]["task"]] == ["reasoning-gym", "formula", "number"]


def test_a_word_is_not_taken_for_true():
    assert rows_of("number(size=1, signed=false)")
    with pytest.raises(UserError, match="signed must be True or False"):
        rows_of("number(size=1, signed=no)")
