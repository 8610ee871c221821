"""A branch goes on from a checkpoint, stands alone, and is judged fairly."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import grpo
import scripted
from commands import USUAL, invoke, metrics, outcome, train
from grpo.evaluation.best import set_best
from grpo.report.sinks.tensorboard import TensorBoardSink
from grpo.run.run import Run
from grpo.storage import parent as parent_module
from tiny import read_jsonl, save_tiny, tiny_model, tiny_tokenizer, write_jsonl

pytestmark = pytest.mark.usefixtures("workplace")
ROW_COUNT = 40
RUN = {"steps": 4, "lr": 1e-2, "save_every": 2, "eval_every": 2, "keep_checkpoints": 3}
RUN |= {"prompts_per_step": 2, "group_size": 4}
OBJECTS = {k: v for k, v in scripted.SETTINGS.items() if k in ("data", "eval_data")}
STORED = Path(__file__).parents[1] / "stored"


def parent(**settings):
    result = train(**RUN | settings)
    assert result.exit_code == 0, result.stderr


def attempt(at="run@2", out="new", **settings):
    return invoke("train", from_=at, out=out, **settings)


def branch(*where, **settings):
    result = attempt(*where, **settings)
    assert result.exit_code == 0, result.stderr
    return result


def contents(run):
    return {path: path.read_bytes() for path in Path(run).rglob("*") if path.is_file()}


def results(run):
    """All but the header, and the checkpoints from before the last."""
    last = f"checkpoint/step-{len(metrics(run))}/"
    files = outcome(run).items()
    return {k: v for k, v in files if k != "run.json" and ("/step-" not in k or last in k)}


def forks(run="new"):
    return json.loads(Path(run, "run.json").read_text())["forks"]


def column(name, run="new"):
    return [line.get(name) for line in metrics(run)]


def held_out(run, when="before"):
    return [line for line in read_jsonl(Path(run, "eval_samples.jsonl")) if line["when"] == when]


def rows(name, numbers):
    write_jsonl(Path(name), [{"prompt": f"{n}?", "answer": n} for n in numbers])
    return name


@pytest.mark.parametrize(
    "settings",
    [
        {"keep_best": True, "eval_every": 1, "lr_schedule": "cosine", "warmup_steps": 1},
        {"lora_rank": 2, "lr": None, "reward": "rewards.py:noisy"},
        {"warm_start_column": "answer", "warm_start_steps": 1, "method": "dapo"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_branch_that_changes_nothing_is_the_run_itself(settings):
    parent(**settings)
    written = contents("run")
    for step in (0, 2, 4):
        branch(f"run@{step}", f"at-{step}")
        assert results(f"at-{step}") == results("run")
        assert [(f["step"], f["changed"]) for f in forks(f"at-{step}")] == [(step, {})]
    assert contents("run") == written


def test_a_branch_needs_no_parent_and_branches_again():
    parent()
    changes = {"lr": 0.02, "reward": "rewards.py:even_rows", "data": rows("more.jsonl", range(90))}
    branch("run@2", "whole", steps=6, **changes)
    branch(steps=3, **changes)
    shutil.rmtree("run")
    assert "Resuming after step 3" in branch(resume=True, steps=6, **changes).stderr
    assert results("new") == results("whole")
    assert invoke("export", "new", to="exported").exit_code == 0
    assert "no branch of" in attempt("whole", resume=True).stderr
    branch("new@4", "third", seed=1)
    assert [(f["step"], list(f["changed"])) for f in forks("third")][1:] == [(4, ["seed"])]
    assert forks("third")[0]["changed"]["reward"] == ["rewards.py:digits", "rewards.py:even_rows"]
    assert column("reward", "third")[:4] == column("reward")[:4]
    again = invoke("train", config="new/config.toml", out="again", steps=1)
    assert "starts from --model at step 0" in again.stderr


def test_what_a_resume_changed_in_the_parent_is_no_change_of_the_branch():
    parent(steps=2, reward=["rewards.py:digits", "rewards.py:constant"], reward_weight=[2, 1])
    invoke("train", resume=True, out="run", steps=3, save_every=1)
    branch()
    assert forks()[0]["changed"] == {}
    assert column("reward") == column("reward", "run")
    branch(out="other", reward="rewards.py:digits")
    assert forks("other")[0]["changed"]["reward_weight"] == [[2, 1], [1]]


@pytest.mark.parametrize("restart", [True, None])
def test_a_branch_follows_the_schedules_that_later_resumes_gave_its_parent(restart):
    def stop_at(step):
        return {"callbacks": lambda line: line["step"] == step}

    settings = {"lr_schedule": "linear", "steps": 6, "save_every": 1, "keep_checkpoints": 9}
    grpo.train(**USUAL | RUN | settings, **stop_at(2))
    grpo.train(
        resume=True, out="run", steps=6 if restart else 7, restart_schedule=restart, **stop_at(4)
    )
    grpo.train(resume=True, out="run", steps=8)
    for step in (0, 2, 3):
        grpo.train(from_=f"run@{step}", out=(out := f"at-{step}"), **stop_at(step + 1))
        grpo.train(resume=True, out=out)
        assert forks(out)[0]["changed"] == {}
        assert column("lr", out) == column("lr", "run")
        assert results(out)["model/model.safetensors"] == results("run")["model/model.safetensors"]
    grpo.train(from_="run@1", out="new", **stop_at(2))
    grpo.train(resume=True, out="new", steps=4)  # from the rate that it has, and not a later one
    assert column("lr") == pytest.approx([0.01 * n / 6 for n in (6, 5, 5 * 2 / 3, 5 / 3)])


@pytest.mark.parametrize("key", ["reward", "eval_reward"])
@pytest.mark.parametrize("how", [{"from_": "run", "out": "new"}, {"resume": True, "out": "run"}])
def test_a_mended_helper_is_seen_though_the_start_keeps_its_scores(key, how):
    code = """
import time

LOADED, PAID = time.time(), {paid}

def helper(text):
    return LOADED and PAID * len(set(text)) * (text not in {start})

def score(completions):
    return list(map(helper, completions))
"""
    parent(steps=1, lr=0, out="start")
    start = [line["completion"] for line in held_out("start")]
    Path("own.py").write_text(code.format(paid=1.0, start=start))
    parent(keep_best=True, lr=0.1, **{key: "own.py:score"})
    assert json.loads(Path("run/eval.json").read_text())["best"]["choosing_reward"] > 0
    assert "has changed" not in invoke("train", resume=True, out="run").stderr
    Path("own.py").write_text(code.format(paid="-10.0", start=start))
    said = invoke("train", **how, steps=5).stderr
    assert "or of what it uses, has changed" in said or "(other code)" in said
    assert json.loads(Path(how["out"], "eval.json").read_text())["best"]["choosing_reward"] <= 0
    steps = [line["step"] for line in read_jsonl(Path(how["out"], "eval_steps.jsonl"))]
    assert steps.count(0) == 1 + ("from_" in how or key == "eval_reward")


def test_each_setting_of_the_optimiser_takes_effect():
    parent(steps=3)
    changes = {"lr": 0.02, "weight_decay": 0.5, "adam_epsilon": 0.1, "adam_betas": "0.5,0.5"}
    for key, value in (changes | {"max_grad_norm": 1e-4, "group_size": 2}).items():
        branch(out=key, **{key: value})
        assert results(key)["model/model.safetensors"] != results("run")["model/model.safetensors"]
    name = "checkpoint/step-2/tensors.safetensors"
    old, new = load_file(f"run/{name}"), load_file(f"adam_betas/{name}")
    for key in (key for key in old if key.startswith("exp_avg_sq/")):
        assert (new[key] / (1 - 0.5**2)).allclose(old[key] / (1 - 0.999**2))


@pytest.mark.parametrize(
    ("first", "change", "shares"),
    [
        ({}, {"lr_schedule": "linear", "steps": 5}, [0.75, 0.5, 0.25]),
        ({}, {"warmup_steps": 2, "steps": 5}, [0, 0.5, 1]),
        ({"lr_schedule": "linear"}, {"lr_schedule": "constant"}, [1, 1]),
        ({"lr_schedule": "linear"}, {"restart_schedule": True}, [1, 0.5]),
        ({"lr_schedule": "linear"}, {"updates_per_batch": 2, "steps": 3}, [0.5]),
    ],
    ids=str,
)
def test_a_schedule_changes_from_the_fork(first, change, shares):
    parent(**first)
    branch(**change)
    assert column("lr")[2:] == pytest.approx([0.01 * share for share in shares])


@pytest.mark.parametrize("settings", [{}, {"warm_start_column": "answer"}], ids=str)
def test_a_reference_that_the_parent_never_had_is_its_start(settings):
    parent(beta=0, **settings)
    parent(beta=1e-30, out="with", **settings)  # too small to change a weight
    branch(beta=1e-30)
    assert column("kl")[2] == pytest.approx(column("kl", "with")[2], rel=1e-3)
    assert column("kl")[2] > 1e-4
    if settings:
        shutil.rmtree("run/checkpoint/reference")
        assert "end of its warm start" in attempt(out="other", beta=0.1).stderr


@pytest.mark.parametrize("first", [{}, {"warm_start_column": "answer", "keep_best": True}], ids=str)
def test_before_is_the_start_as_the_branch_judges_it(first):
    parent(**first)
    changes = {
        "eval_data": {"eval_data": rows("eval.jsonl", range(100, 107))},
        "limit": {"max_new_tokens": 7},
        "reward": {"reward": "rewards.py:even_rows"},
    }
    for name, change in changes.items():
        branch(out=name, **change)
        train(**RUN | change | {"steps": 1, "out": f"fresh-{name}"})
        assert held_out(name) == held_out(f"fresh-{name}") != held_out("run")
        assert [line["step"] for line in read_jsonl(Path(name, "eval_steps.jsonl"))] == [0, 0, 2, 4]


def test_rows_that_the_parent_trained_on_are_not_held_out():
    parent(prompts_per_step=9, group_size=2, seed=1)
    seen = {s["prompt"] for s in read_jsonl(Path("run/samples.jsonl")) if s["step"] <= 2}
    fewer = [n for n in range(40) if f"{n}?" not in {line["prompt"] for line in held_out("run")}]
    data = rows("fewer.jsonl", fewer)
    train(data=data, out="fresh", steps=1)
    usual = {line["prompt"] for line in held_out("fresh")}
    assert set() < usual & seen < usual
    assert "so the branch trains on those" in branch(data=data, epochs=0.5).stderr
    assert {line["prompt"] for line in held_out("new")} == usual - seen
    assert len(metrics("new")) == 2 + 2
    assert branch(resume=True, data=data, epochs=0.5).exit_code == 0
    assert grpo.evaluate(config="new/config.toml", out="saved").rows == len(usual - seen)
    assert grpo.evaluate(config="saved/config.toml").rows == len(usual - seen)
    assert (
        "may be only memory"
        in branch(out="given", eval_data=data, data=rows("a.jsonl", [99])).stderr
    )
    only_seen = rows("seen.jsonl", [int(prompt[:-1]) for prompt in seen])
    assert "none is left" in attempt(out="none", data=only_seen).stderr


def test_rows_of_the_warm_start_are_not_held_out():
    parent(steps=1, warm_start_column="answer")
    branch("run", "middle")
    shutil.rmtree("run")
    unseen = {line["prompt"] for line in held_out("middle")}
    data = rows("other.jsonl", [n for n in range(70) if f"{n}?" not in unseen])
    train(data=data, out="fresh", steps=1)
    usual = {line["prompt"] for line in held_out("fresh")}
    assert "may have learned" not in branch("middle", data=data, steps=2).stderr
    never = {prompt for prompt in usual if int(prompt[:-1]) >= 40}
    assert {line["prompt"] for line in held_out("new")} == never != usual
    os.remove("middle/warm_start_prompts.json")  # as an earlier release left it
    assert "may have learned" in branch("middle", "old", data=data, steps=2).stderr


def test_a_tracker_gets_only_the_held_out_scores_that_count(monkeypatch):
    logged = []
    monkeypatch.setattr(TensorBoardSink, "log", lambda _, *row: logged.append(row))
    parent()
    assert "trackers keep" not in branch(reward="rewards.py:constant", log_to="tensorboard").stderr
    curve = [(step, values["eval/reward"]) for step, values in logged if "eval/reward" in values]
    assert curve == [(step, pytest.approx(0.35)) for step in (0, 2, 4)]
    assert [step for step, values in logged if "reward" in values] == [1, 2, 3, 4]


def test_a_run_and_its_branch_are_judged_by_the_branchs_reward():
    parent()
    branch(reward="rewards.py:even_rows")
    for sides in (("run", "new"), ("new", "run")):
        assert "--config new/config.toml" in invoke("compare", *sides).stderr


def test_a_kill_in_a_rotation_leaves_only_whole_checkpoints(monkeypatch):
    def half(path, **options):
        if Path(path, "progress.json").exists():
            os.remove(Path(path, "progress.json"))

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", half)
        parent(keep_checkpoints=2)
    assert "It has kept step 2, 4." in attempt("run@0").stderr
    invoke("train", resume=True, out="run")
    assert sorted(os.listdir("run/checkpoint")) == ["step-2", "step-4"]


def test_new_rows_begin_at_their_first():
    parent()
    data, other = rows("new.jsonl", range(100, 120)), rows("eval.jsonl", [7000])
    invoke("train", "--no-shuffle", from_="run@2", out="new", data=data, eval_data=other)
    prompts = [line["prompt"] for line in read_jsonl(Path("new/samples.jsonl"))]
    assert prompts[16::4] == ["100?", "101?", "102?", "103?"]


def test_a_refused_branch_names_the_cause_and_leaves_nothing():
    parent(lora_rank=2)
    save_tiny("other", initializer_range=0.1)
    shutil.copytree("run", "broken")
    Path("broken/checkpoint/step-4/tensors.safetensors").write_bytes(b"cut")
    Path("link").symlink_to("run")
    written, names = contents("run"), sorted(os.listdir())
    for settings, words in [
        ({"at": "run@3"}, "It has kept step 0, 2, 4"),
        ({"at": "run@best"}, "It has kept step 0, 2, 4"),
        ({"at": "gone@2"}, "gone is not a run directory"),
        ({"at": "broken"}, "--from " + os.path.abspath("broken@2")),
        ({"at": "run", "lr": 0.1}, "use --steps 5 or more"),
        ({"steps": 1}, "use --steps 3 or more"),
        ({"out": "run"}, "never writes to its parent"),
        ({"out": "link/inner"}, "never writes to its parent"),
        ({"lora_rank": 4}, "--lora-rank was 2, and is now 4"),
        ({"warm_start_column": "answer"}, "--warm-start-column was not set"),
        ({"model": "other"}, "does not have the weights"),
        ({"reward": "rewards.py:fails_at_step_3", "out": "deep/new"}, "ZeroDivisionError"),
        ({"resume": True}, "Leave out --resume"),
    ]:
        result = attempt(**settings)
        assert result.exit_code == 1
        assert words in result.stderr
        assert "To continue, start" not in result.stderr
        assert sorted(n for n in os.listdir() if n != "__pycache__") == [
            n for n in names if n != "__pycache__"
        ]
    assert contents("run") == written
    Path("broken/config.toml").write_text("")
    assert "settings for --from are unknown" in attempt("broken@2", data="rows.jsonl").stderr


def test_a_refused_resume_gives_a_command_that_branches():
    parent(lr_schedule="linear")
    changes = {"lr": 0.02, "system_prompt": "it's 1"}
    command = invoke("train", resume=True, out="run", **changes).stderr.splitlines()[-1]
    assert invoke(*shlex.split(command)[1:]).exit_code == 0
    assert column("lr", "run-branch")[4] == 0.02
    with pytest.raises(grpo.UserError) as refusal:
        grpo.train(resume=True, out="run", **changes)
    assert eval(str(refusal.value).splitlines()[-1]).folder == Path("run-branch-2")
    assert results("run-branch-2") == results("run-branch")
    assert "--from" not in invoke("train", resume=True, out="run", lora_rank=2).stderr


def test_the_call_that_branches_has_all_that_was_given():
    parent(steps=1, stop="x")
    given = {"stop": [], "system_prompt": "12", "chat_template": "--x", "eval_by": ["answer"]}
    objects = {"callbacks": lambda line: None, "tokenizer": tiny_tokenizer()}
    objects["reward"] = lambda completions: [0] * len(completions)
    with pytest.raises(grpo.UserError) as refusal:
        grpo.train(resume=True, out="run", **given, **objects)
    call = eval(str(refusal.value).splitlines()[-1].replace("grpo.train", "dict"))
    where = {"from_": "run@1", "out": "run-branch", "steps": 2}
    assert call == where | given | dict.fromkeys(objects, ...)


def test_from_has_every_spelling():
    parent(out="a@b/run@2", steps=2)
    Path("from.toml").write_text('from = "a@b/run@2@2"')
    grpo.train(**{"from": Path("a@b/run@2")}, out="one")
    grpo.train(from_="a@b/run@2/checkpoint/step-2", out="two")
    grpo.train(config="from.toml", out="three")
    assert forks("one") == forks("two") == forks("three") != []
    with pytest.raises(grpo.UserError, match="from_= is not for grpo eval"):
        grpo.evaluate(from_="one")


def test_a_lower_count_spares_the_checkpoints_that_were_kept(monkeypatch):
    def note(progress, before, now):
        if progress.step in (2, 8):
            set_best(progress, progress.step, before, now)

    monkeypatch.setattr("grpo.run.run.note_evaluation", note)
    parent(keep_checkpoints=2, keep_best=True)
    assert sorted(os.listdir("run/checkpoint")) == ["step-2", "step-4"]
    assert "stay in" in invoke("train", resume=True, out="run", steps=8, keep_checkpoints=1).stderr
    invoke("train", resume=True, out="run", steps=10)
    assert sorted(os.listdir("run/checkpoint")) == ["step-10", "step-2", "step-4"]
    branch("run@4", steps=4)
    weights = Path("new/best/model.safetensors").read_bytes()
    branch("run@2", "at-2", steps=2)
    assert weights == Path("at-2/model/model.safetensors").read_bytes()


def test_a_parent_that_moves_on_during_the_copy_is_copied_again(monkeypatch):
    parent(steps=2, keep_checkpoints=1)
    copy = parent_module._copy

    def moving_on(*arguments):
        monkeypatch.setattr(parent_module, "_copy", copy)
        invoke("train", resume=True, out="run", steps=3)
        copy(*arguments)

    monkeypatch.setattr(parent_module, "_copy", moving_on)
    branch("run", steps=3)
    assert forks()[0]["step"] == 3
    assert results("new") == results("run")


def test_a_branch_that_is_killed_as_it_begins_never_resumes_as_something_else(monkeypatch):
    parent()
    save = Run.save_checkpoint
    with monkeypatch.context() as patch:

        def killed(run):
            if not os.path.exists("killed"):
                shutil.copytree("new", "killed")
            save(run)

        patch.setattr(Run, "save_checkpoint", killed)
        branch(lr=0.02)
    assert "stopped before it began" in invoke("train", resume=True, out="killed").stderr
    assert "stopped before it began" in attempt("killed", "other").stderr
    for words in (["report"], ["compare", "run"], ["export", "--to=exported"]):
        assert "stopped before it began" in invoke(*words, "killed").stderr
    branch(out="killed", lr=0.02)
    assert outcome("killed") == outcome("new")


def test_a_change_gets_its_own_patience_and_its_own_best():
    parent(lr=0, patience=1, steps=8)
    assert len(metrics()) == 2
    branch("run", lr=0.01, keep_best=True)
    assert len(metrics("new")) >= 4
    assert json.loads(Path("new/eval.json").read_text())["best"]["step"] >= 2
    assert Path("new/best/model.safetensors").exists()


def test_an_object_that_was_trained_in_place_branches_from_its_true_start():
    model = {"model": tiny_model(), "tokenizer": tiny_tokenizer()}
    grpo.train(**USUAL | RUN | model | {"beta": 0})
    grpo.train(from_="run@2", out="new", max_new_tokens=6, **model)
    fresh = {"model": tiny_model(), "out": "fresh", "max_new_tokens": 6, "steps": 1}
    grpo.train(**USUAL | model | fresh)
    assert held_out("new") == held_out("fresh")


def test_episodes_are_played_again_with_the_start(monkeypatch):
    scripted.save_chat_model()
    scripted.speak(monkeypatch, scripted.digit)

    def look(key: str):
        """Look.

        Args:
            key: It.
        """

    settings = {"reward": "length:2", "keep_checkpoints": 2, "save_every": 1}
    scripted.train(**settings, steps=2)
    grpo.train(from_="run@1", out="new", reward="length:2", tools=look, **OBJECTS)
    assert list(forks()[0]["changed"]) == ["tools"]
    scripted.train(**settings, steps=1, tools=look, out="fresh")
    assert held_out("new") == held_out("fresh")
    weights = "checkpoint/reference/tensors.safetensors"
    assert outcome("new")[weights] == outcome("fresh")[weights]
    grpo.train(from_="new@1", out="same", reward="length:2", tools=look, **OBJECTS)
    assert results("same") == results("new")


@pytest.mark.parametrize("key", ["tools", "environment", "agent"])
def test_a_branch_with_episodes_compares_until_what_they_use_is_edited(monkeypatch, key):
    code = '''
import openai

SAID = {!r}

def tools():
    """Look."""
    return SAID

class environment:
    def reset(self, **row):
        return "go"

    def look(self):
        """Look."""
        return SAID

def agent(prompt, base_url, model):
    with openai.OpenAI(base_url=base_url, api_key="none") as api:
        api.chat.completions.create(model=model, messages=[{{"role": "user", "content": prompt}}])
    return len(SAID)
'''
    scripted.save_chat_model()
    scripted.speak(monkeypatch, scripted.digit)
    Path("own.py").write_text(code.format("a"))
    scripted.train(reward="length:2", data=rows("few.jsonl", range(20)), **{key: f"own.py:{key}"})
    branch("run", steps=2)
    assert list(forks()[0]["changed"]) == ["steps"]
    assert grpo.compare("run", "new").rows == len(held_out("run"))
    Path("own.py").write_text(code.format("bb"))
    branch("run", "edited", steps=2)
    assert list(forks("edited")[0]["changed"]) == [key, "steps"]
    refusal = invoke("compare", "run", "edited").stderr
    assert "in what it uses: SAID" in refusal
    for line in refusal.splitlines()[-3:]:
        assert invoke(*shlex.split(line)[1:]).exit_code == 0


def test_another_function_for_the_held_out_rows_starts_their_curve_again():
    def one(completions):
        return [0.0] * len(completions)

    def other(completions):
        return [0] * len(completions)

    grpo.train(**USUAL | RUN | {"steps": 2}, eval_reward=one)
    grpo.train(from_="run", out="same", eval_reward=one, reward="rewards.py:noisy", steps=3)
    grpo.train(from_="run", out="new", eval_reward=other)
    for run, steps in (("same", [0, 2, 3]), ("new", [0, 0, 2])):
        assert [line["step"] for line in read_jsonl(Path(run, "eval_steps.jsonl"))] == steps


def test_a_harder_reward_is_not_taken_for_a_collapse(monkeypatch):
    histories = []
    monkeypatch.setattr("grpo.run.logger.collapse", lambda lines, _: histories.append(len(lines)))
    parent(steps=2)
    branch(steps=4, reward="rewards.py:constant")
    assert histories == [1, 1]


def test_doctor_tries_the_checkpoints_weights_and_leaves_an_object_alone():
    def sampled(**settings):
        seen = []

        def spy(completion_ids):
            seen.append(completion_ids)
            return list(map(sum, completion_ids))

        grpo.doctor(**settings, reward=spy)
        return seen

    model = tiny_model()
    given = {"model": model, "tokenizer": tiny_tokenizer()}
    grpo.train(**USUAL | RUN | given)
    grpo.train(from_="run@2", out="new", steps=2, model=tiny_model(), tokenizer=tiny_tokenizer())
    written, weights = contents("run"), [weight.clone() for weight in model.parameters()]
    at_2 = sampled(from_="run@2", **given)
    assert at_2 == sampled(config="run/config.toml", model="new/model")
    assert at_2 != sampled(config="run/config.toml", **given)
    assert all(old.equal(new) for old, new in zip(weights, model.parameters(), strict=True))
    assert contents("run") == written


@pytest.mark.parametrize("run", sorted(path.name for path in STORED.glob("format*")))
def test_a_stored_run_branches_as_it_resumes(run):
    shutil.copytree(STORED / run, "run")
    inputs = {"model": "tiny", "data": "rows.jsonl", "reward": "rewards.py:digits"}
    inputs = {key: STORED / "inputs" / name for key, name in inputs.items()} | {"steps": 4}
    if "format1" in run:
        assert "--model run/model" in attempt("run", **inputs).stderr
        return
    branch("run", **inputs)
    assert forks()[0]["changed"] == {"steps": [3, 4]}
    invoke("train", resume=True, out="run", **inputs)
    for name in ("samples.jsonl", "model/model.safetensors", "eval.json"):
        assert outcome("new")[name] == outcome("run")[name]
