"""Whole runs with the reward `judge`."""

import json
import os
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import grpo
import scripted
from commands import USUAL, invoke, metrics, outcome, train
from fake_judge import by_digits, by_place, data_of, is_trial, serving
from fake_vllm import FakeVllm
from tiny import read_jsonl

pytestmark = pytest.mark.usefixtures("workplace")
ROW_COUNT = 200
LEARNING = {"steps": 8, "lr": 1e-2, "beta": 0.0}
DOWN = 503, "down", {}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("grpo.rewards.judge_client.FIRST_PAUSE", 0)
    with serving() as judge:
        judge.job = USUAL | judge.settings | {"reward": "judge"}
        yield judge


def result(run="run"):
    return json.loads(Path(run, "eval.json").read_text())


def test_it_trains_a_model_and_says_what_was_compared(server, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", key := "sk-Zq81LmXv07TtYp5w")
    printed = train(**server.job | LEARNING, keep_best=True, eval_every=4, log_to="tensorboard")
    found, counts = result(), result()["judge"]
    assert (found["verdict"], found["before"]) == ("better", 0.5)
    assert found["after"] == pytest.approx(0.5 + (counts["won"] - counts["lost"]) / 40)
    assert sum(counts.values()) == 20
    assert found["best"]["step"] > 0
    assert found["best"]["judged"]["before"] == 0.5
    for text in (printed.output, Path("run/report.html").read_text()):
        assert f"in both orders: {counts['won']} won, {counts['lost']} lost" in text

    rows = read_jsonl(Path("run/eval_samples.jsonl"))
    digits = [sum(map(str.isdigit, row["completion"])) for row in rows]
    won = [row["logged/judge_outcome"] == "won" for row in rows[20:]]
    assert won == [new > old for old, new in zip(digits[:20], digits[20:], strict=True)]

    assert not invoke("export", "run", to="exported").exit_code
    assert "against the starting model's" in Path("exported/README.md").read_text()
    assert {each["Authorization"] for each in server.headers} == {f"Bearer {key}"}
    assert key not in printed.output
    assert not any(key.encode() in p.read_bytes() for p in Path().rglob("*") if p.is_file())


def test_neither_a_liking_for_a_place_nor_an_unchanged_model_is_a_change(server):
    server.answer = by_place
    settings = server.job | {"reward": USUAL["reward"], "eval_reward": "judge"}
    found = grpo.train(**settings | LEARNING | {"steps": 4})
    assert (found.verdict, found.after) == ("no clear change", 0.5)
    assert result()["judge"]["tied"] > 10

    server.requests.clear()
    found = grpo.train(**settings | {"out": "still", "lr": 0.0, "steps": 1})
    assert (found.verdict, result("still")["judge"]["same"]) == ("no clear change", 20)
    assert not server.asked


def test_a_resumed_run_is_the_unbroken_one(server):
    settings = server.job | LEARNING | {"steps": 4, "eval_every": 2, "keep_best": True}
    settings |= {"reward": ["judge", "rewards.py:digits"], "warm_start_column": "answer"}
    settings |= {"warm_start_steps": 1}
    grpo.train(**settings)
    grpo.train(**settings | {"out": "parts", "steps": 2})
    grpo.train(out="parts", steps=4, resume=True)
    assert outcome("parts") == outcome("run")
    assert result()["rewards"]["judge"]["before"] == 0.5
    assert result()["warm_start"]["after"] == result()["grpo"]["before"]

    server.answer = lambda body: [10 - score for score in by_digits(body)]
    liked = result()["judge"]
    printed = invoke("train", out="run", resume=True, judge_rubric="No digits.", judge_rate=1e6)
    assert "the reward judge has changed" in printed.output
    assert (result()["judge"]["lost"], result()["judge"]["won"]) == (liked["won"], liked["lost"])


def test_it_scores_what_a_server_has_sampled_ahead(server):
    with closing(FakeVllm("tiny")) as engine:
        settings = server.job | LEARNING | {"steps": 2, "group_size": 4, "max_staleness": 1}
        assert grpo.train(**settings, engine_url=engine.url).before == 0.5
    for sample in read_jsonl(Path("run/samples.jsonl")):
        assert sample["reward"] == min(5, sum(map(str.isdigit, sample["completion"]))) / 5


def test_a_finished_run_can_get_a_judge_and_lose_it_again(server):
    plain = grpo.train(**USUAL | LEARNING | {"steps": 2})
    assert grpo.train(out="run", resume=True, eval_reward="judge", **server.settings).before == 0.5
    again = grpo.train(out="run", resume=True, eval_reward=USUAL["reward"])
    assert (again.after, result()["judge"]) == (plain.after, None)


def test_an_eval_reward_takes_its_place(server):
    found = grpo.train(**server.job | {"steps": 1}, eval_reward=USUAL["reward"])
    assert len(server.asked) == 4
    assert found.before == grpo.evaluate(config="run/config.toml", group_size=1).reward


def test_an_outage_punishes_nothing(server):
    def is_lost(body):
        return not is_trial(body) and data_of(body)["reference_answer"] % 2

    server.answer = lambda body: DOWN if is_lost(body) else by_place(body)
    grpo.train(**server.job | LEARNING | {"steps": 3, "reward": ["judge", "rewards.py:constant"]})
    lost = [s for s in read_jsonl(Path("run/samples.jsonl")) if int(s["prompt"][:-1]) % 2]
    assert {(s["reward/judge"], s["advantage"]) for s in lost} == {(None, 0)}
    assert sum(line["logged/failed/judge"] for line in metrics()) * 32 == len(lost)
    found = result()
    assert (found["verdict"], found["after"]) == ("no clear change", found["before"])
    assert found["judge"]["unjudged"] == found["rows_scored_once"] > 0
    assert "--resume asks it again" in scripted.warnings()
    assert "low score" not in scripted.warnings()


def test_a_judge_that_goes_down_keeps_the_steps_and_the_verdict_for_later(server):
    def go_down(metrics):
        server.answer = lambda body: DOWN

    settings = server.job | LEARNING | {"steps": 2, "eval_every": 1, "patience": 1}
    with pytest.raises(grpo.UserError, match=r"no verdict.*resume"):
        grpo.train(**settings, callbacks=[go_down])
    assert len(metrics()) == 2  # an evaluation that was lost uses up no patience
    server.answer = by_digits
    assert grpo.train(out="run", resume=True).before == 0.5
    with pytest.raises(grpo.UserError, match="none of the last 12 groups"):
        grpo.train(out="run", resume=True, steps=9, eval_every=9, patience=2, callbacks=[go_down])
    assert len(metrics()) == 5


def test_a_judge_that_never_works_stops_the_run_before_the_model_loads(server):
    server.answer = lambda body: (401, "", {})
    assert "Set JUDGE_API_KEY" in train(**server.job | {"model": "missing"}).stderr
    assert not Path("run").exists()


def test_doctor_asks_it_and_eval_has_nothing_to_compare(server):
    found = grpo.doctor(**server.job)
    assert (found.can_learn, "Reward judge: mean" in str(found)) == (True, True)
    server.requests.clear()
    assert "only one model" in invoke("eval", reward="judge", model="missing").stderr
    settings = {key: value for key, value in server.job.items() if key not in ("out", "steps")}
    both = invoke("eval", **settings | {"reward": ["judge", "rewards.py:constant"]}, group_size=1)
    assert "greedy   0.350" in both.output
    assert "so it is left out" in both.output
    assert not server.requests


def test_the_report_does_not_rank_runs_that_had_other_judges(server):
    for out in ("one", "two"):
        grpo.train(**server.job | {"out": out, "steps": 1}, judge_rubric=f"Say {out}.")
    invoke("report", "one", "two")
    assert "in the judge or in its rubric (one against two)" in Path("report.html").read_text()


@pytest.mark.parametrize(("fails", "change"), [("before", 0.5), ("after", -0.5)])
def test_a_failed_episode_weighs_the_same_at_either_end(server, monkeypatch, fails, change):
    scripted.save_chat_model()
    when = {"now": "before"}
    replies = scripted.in_turn(scripted.call("add", number=1), lambda *_: when["now"])
    scripted.speak(monkeypatch, replies)
    monkeypatch.setattr("grpo.run.evaluator.Evaluator.runs_users_code", False)

    class Game:
        def reset(self, **row):
            return ""

        def add(self, number: int) -> int:
            """Add one.

            Args:
                number: To what.
            """
            return number + 1

        def get_reward(self):
            return 0 / (when["now"] != fails)

    def move_on(metrics):
        when["now"] = "after"

    settings = scripted.SETTINGS | server.settings | {"reward": "judge", "steps": 2}
    found = grpo.train(**settings, environment=Game, tool_isolation="thread", callbacks=[move_on])
    assert (found.after - found.before, result()["judge"]["failed"]) == (change, 2)
    call, tool, _ = data_of(server.asked[0])["attempts"][0]["messages"]
    assert (call["tool_calls"][0]["name"], tool["content"]) == ("add", "2")


def test_a_tool_does_not_inherit_the_key_and_an_array_is_a_reference(server, monkeypatch):
    def shell():
        """Show the variables."""
        return subprocess.check_output(["sh", "-c", 'echo "<$JUDGE_API_KEY>"'], text=True)

    monkeypatch.setenv("JUDGE_API_KEY", "sk-Zq81LmXv07TtYp5w")
    scripted.save_chat_model()
    scripted.speak(monkeypatch, scripted.in_turn(scripted.call("shell"), scripted.digit))
    data = [{"prompt": f"{n}?", "answer": np.array([1, 2])} for n in range(10)]
    found = scripted.train(**server.settings, reward="judge", tools=[shell], data=data)
    assert scripted.results(found[0]) == ["<>\n"]
    assert data_of(server.asked[0])["reference_answer"] == [1, 2]
    assert "JUDGE_API_KEY" in os.environ


def test_eval_does_not_drop_a_reward_for_the_runs_eval_reward():
    settings = {"reward": lambda completions: [0] * len(completions), "steps": 1}
    grpo.train(**USUAL | settings, eval_reward="rewards.py:constant")
    assert grpo.evaluate(config="run/config.toml", group_size=1).reward == pytest.approx(0.35)
    printed = invoke("eval", config="run/config.toml", reward="exact").stderr
    assert "--reward would have no effect" in printed
