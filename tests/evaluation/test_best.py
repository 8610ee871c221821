"""The best model, early ends, and the verdict in parts."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

import grpo
from commands import USUAL, invoke, metrics, outcome
from grpo.evaluation.best import halves, note_evaluation
from grpo.storage.schema import Progress
from tiny import group, read_jsonl

pytestmark = pytest.mark.usefixtures("workplace", "scores_stand")
HELD_OUT = [{"prompt": f"{n}+", "kind": "ab"[n % 2]} for n in range(20)]
SETTINGS = USUAL | {"eval_data": HELD_OUT, "eval_every": 1, "lr": 1e-2, "group_size": 2}


def run(levels, **settings):
    """With held-out rewards that follow `levels`, by the steps that have been taken."""
    clock = [0]

    def scripted(prompts, completions):
        if prompts[0].endswith("+"):
            return [levels[clock[-1] if len(clock) > 1 else 0]] * len(prompts)
        return [float(n % 2) for n in range(len(completions))]

    ticks = [lambda line: clock.append(line["step"])]
    result = grpo.train(**SETTINGS | {"reward": scripted, "callbacks": ticks} | settings)
    return result, json.loads((result.folder / "eval.json").read_text())


def test_the_best_model_is_that_step_s_and_patience_ends_the_run():
    result, found = run([0, 0.5, 1, 0, 1, 1], steps=9, keep_best=True, patience=2)
    assert (len(metrics()), found["stopped_by"], found["best"]["step"]) == (4, "patience", 2)
    assert (found["best"]["choosing_rows"], found["best"]["judged"]["rows"]) == (10, 10)
    assert "On the other 10, it went from 0.000 to 1.000" in str(result)
    run([0, 0, 0], steps=2, out="two")
    best, two = load_file("run/best/model.safetensors"), load_file("two/model/model.safetensors")
    assert all(best[name].equal(two[name]) for name in two)
    assert not invoke("export", "run", to="plain", best=True).exit_code
    assert all(load_file("plain/model.safetensors")[name].equal(two[name]) for name in two)
    assert "model of step 2" in Path("plain/README.md").read_text()
    assert [line["step"] for line in read_jsonl(Path("run/eval_steps.jsonl"))] == [0, 1, 2, 3, 4]


def test_luck_on_the_choosing_rows_does_not_reach_the_verdict():
    before = [group([0.0], prompt=str(n)) for n in range(40)]
    lucky = {g.row.prompt for g in halves(before)[0]}
    now = [group([float(str(n) in lucky)], prompt=str(n)) for n in range(40)]
    progress = Progress.model_construct()
    for progress.step, answers in enumerate([before, now]):
        note_evaluation(progress, before, answers)
    best = progress.best
    assert (best.step, best.choosing_reward, best.judged.after) == (1, 1, 0)
    assert best.judged.verdict == "no clear change"


def test_a_best_model_from_an_end_that_is_then_passed_is_forgotten():
    levels, settings = [0, 0, 0.5, 1, 0.2], {"keep_best": True, "eval_every": 2}
    run(levels, steps=4, out="whole", **settings)
    assert run(levels, steps=3, **settings)[1]["best"]["step"] == 3
    assert run(levels, steps=4, resume=True, **settings)[1]["best"]["step"] == 2
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize(("last", "said"), [(0, True), (1, False)])
def test_the_summary_says_when_an_earlier_evaluation_was_clearly_better(last, said):
    result, _ = run([0, 1, last], steps=2)
    assert ("clearly better than the last: 1.000 at step 1" in str(result)) == said
    assert ("clearly better" in Path("run/report.html").read_text()) == said
    assert not Path("run/best").exists()


def test_callbacks_get_each_line_and_one_that_raises_loses_no_step():
    lines = []
    with pytest.raises(grpo.UserError, match="callback raised ZeroDivisionError"):
        grpo.train(**USUAL, callbacks=[lines.append, lambda line: 0 / (line["step"] - 2)])
    assert lines == metrics()
    assert Path("run/checkpoint/step-2").is_dir()


def test_results_for_each_reward_and_each_value_of_a_column():
    steps = []

    def correct(prompts, kind):
        return [float(bool(steps) and each == "a") for each in kind]

    def style(prompts):
        return [0.2] * len(prompts)

    own = {"data": HELD_OUT, "reward": [correct, style], "eval_by": "kind", "steps": 1}
    result = grpo.train(**SETTINGS | own, callbacks=[steps.append])
    found, page = json.loads(Path("run/eval.json").read_text()), Path("run/report.html").read_text()
    assert found["rewards"]["correct"]["after"] == 0.5
    assert [part["after"] for part in found["by"]["kind"].values()] == pytest.approx([1.2, 0.2])
    for words in ("correct: 0% to 50%", "style: 0.200 to 0.200", "a: 0.200 to 1.200 (better"):
        assert words in str(result)
    assert "0% to 50%" in page
    assert "0.200 to 1.200" in page
    assert "kind = a (10 rows): 1.200" in str(grpo.evaluate(**SETTINGS | own | {"out": None}))
