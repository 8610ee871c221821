"""Whatever stops a run, --resume ends where an unbroken run ends."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

import grpo
from commands import REWARDS, USUAL, flags, invoke, lay_out, metrics, outcome, train
from grpo.run import checkpoint, health
from grpo.run.evaluator import Evaluator
from grpo.storage import files
from grpo.storage.log import LogWriter
from grpo.trainer.learner import Learner
from tiny import (
    TEMPLATE,
    read_jsonl,
    save_tiny,
    tiny_adapter,
    tiny_model,
    tiny_tokenizer,
    write_jsonl,
)

pytestmark = pytest.mark.usefixtures("workplace")
ROW_COUNT = 40
RUN = {"steps": 6, "lr": 1e-2, "save_every": 2, "eval_every": 3, "reward": "rewards.py:noisy"}
RUN |= {"prompts_per_step": 2, "group_size": 4}


def resume(**settings):
    return invoke("train", **{"out": "run", "resume": True} | settings)


@cache
def unbroken():
    train(**RUN, out="whole")
    return outcome("whole")


def on_call(monkeypatch, owner, name, count, action):
    """Do `action` just after the given call."""
    calls, original = [], getattr(owner, name)

    def counted(*args, **kwargs):
        result = original(*args, **kwargs)
        calls.append(1)
        if len(calls) == count:
            action()
        return result

    monkeypatch.setattr(owner, name, counted)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lora_rank": 2},
        {"model": "adapter"},
        {"method": "dapo", "reward": "rewards.py:even_rows", "stop": list("abcdefgh")},
    ],
    ids=str,
)
def test_three_steps_and_three_more_are_six(settings):
    from transformers import AutoModelForCausalLM

    tiny_adapter(AutoModelForCausalLM.from_pretrained(os.path.abspath("tiny"))).save_pretrained(
        "adapter"
    )
    train(**RUN | settings | {"out": "whole", "beta": 0.04})
    train(**RUN | settings | {"steps": 3, "beta": 0.04})
    assert "Resuming after step 3" in resume(steps=6).stderr
    assert outcome("run") == outcome("whole")
    assert metrics()[0]["kl"] < 1e-10 < metrics()[3]["kl"]  # the reference is the start
    assert os.listdir("run/checkpoint") == ["step-6"]


@pytest.mark.parametrize(
    ("stop", "how", "lora_rank"),
    [(3, "ended", None), (6, "ended", 2), (6, "interrupted", None), (7, "killed", 2)],
)
def test_a_resumed_run_writes_every_byte_of_the_unbroken_one(monkeypatch, stop, how, lora_rank):
    """With warnings that rest on the steps before the stop: of a trend, and of a constant."""

    def written():
        return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    def interrupt():
        raise KeyboardInterrupt

    lay_out()  # the trend needs all the rows
    monkeypatch.setattr(time, "perf_counter", lambda: 0.0)
    monkeypatch.setattr(health, "ENTROPY_LEFT", 0.55)
    settings = {"steps": 16, "lr": 0.004, "save_every": 4, "eval_every": 3, "lora_rank": lora_rank}
    settings["reward"] = ["rewards.py:digits", "rewards.py:constant"]
    train(**settings)
    expected = written()
    (trend,) = [w for w in read_jsonl(Path("run/warnings.jsonl")) if "Entropy" in w["message"]]
    assert trend["step"] > stop
    shutil.rmtree("run")

    with monkeypatch.context() as patch:
        if how == "killed":
            on_call(patch, Learner, "prepare", stop + 1, lambda: shutil.copytree("run", "left"))
        elif how == "interrupted":
            on_call(patch, Learner, "prepare", stop + 1, interrupt)
        train(**settings | ({"steps": stop} if how == "ended" else {}))
    if how == "killed":
        shutil.rmtree("run")
        os.rename("left", "run")
    assert "Resuming after" in resume(steps=16).stderr
    assert written() == expected


def test_a_kill_at_any_write_loses_nothing(monkeypatch):
    """A copy of the folder before each rename or removal is what a kill there would leave."""
    moments = []

    def snapshotting(original):
        def wrapped(*args, **kwargs):
            moments.append(shutil.copytree("run", f"killed-{len(moments)}"))
            return original(*args, **kwargs)

        return wrapped

    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(Path, name, snapshotting(getattr(Path, name)))
        patch.setattr(shutil, "rmtree", snapshotting(shutil.rmtree))
        train(**RUN | {"steps": 3, "eval_every": 2})
    expected = outcome("run")
    assert len(moments) > 15
    for folder in moments:
        marked = Path(folder, "run.json").exists() or None  # before that, there is no run yet
        if Path(folder, "samples.jsonl").exists():
            with Path(folder, "samples.jsonl").open("a") as log:
                log.write('{"step": 3, "gro')
        result = train(**RUN | {"steps": 3, "eval_every": 2, "out": folder, "resume": marked})
        assert result.exit_code == 0, result.stderr
        assert outcome(folder) == expected, folder
        assert not [*Path(folder).rglob("*.partial"), *Path(folder).rglob("*.old")]


def test_a_real_kill_is_resumed():
    kill = "\ndef killing(completions, trainer_state):\n"
    kill += "    if trainer_state.global_step == 5 and 'KILL' in os.environ:\n"
    kill += "        os.kill(os.getpid(), signal.SIGKILL)\n    return noisy(completions)\n"
    Path("rewards.py").write_text(REWARDS + kill)
    settings = RUN | {"reward": "rewards.py:killing"}
    command = [sys.executable, "-m", "grpo", "train", *flags(USUAL | settings)]
    threads = {"KILL": "1", "OMP_NUM_THREADS": str(torch.get_num_threads())}
    assert subprocess.run(command, env=os.environ | threads).returncode == -signal.SIGKILL
    assert len(metrics()) == 5
    assert "Resuming after step 4" in resume().stderr
    train(**settings, out="whole")
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize(
    ("number", "owner", "name", "count", "saved"),
    [
        (signal.SIGTERM, Learner, "_backward", 5, 2),  # before the first update of step 3
        (signal.SIGINT, Learner, "optim_step", 5, 3),  # between its two updates
        (signal.SIGTERM, LogWriter, "write_step", 3, 3),
        (signal.SIGINT, LogWriter, "write_eval_step", 2, 3),
        (signal.SIGTERM, checkpoint, "save_tensors", 2, 4),
    ],
)
def test_a_signal_saves_and_stops_at_a_whole_step(monkeypatch, number, owner, name, count, saved):
    settings = RUN | {"updates_per_batch": 2}
    train(**settings, out="whole")
    inherited = signal.signal(number, signal.default_int_handler)
    try:
        on_call(monkeypatch, owner, name, count, lambda: signal.raise_signal(number))
        result = train(**settings)
    finally:
        signal.signal(number, inherited)
    assert result.exit_code == 130
    assert f"Saved the model after step {saved} " in result.stderr
    assert "Not finished" in Path("run/report.html").read_text()
    resume()
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize(
    ("number", "saved"), [(signal.SIGTERM, "step-2"), (signal.SIGINT, "step-0")]
)
def test_only_a_second_ctrl_c_cuts_the_saving_short(monkeypatch, number, saved):
    inherited = signal.signal(number, signal.default_int_handler)
    try:
        on_call(monkeypatch, Learner, "prepare", 3, lambda: signal.raise_signal(number))
        on_call(monkeypatch, checkpoint, "save_tensors", 1, lambda: signal.raise_signal(number))
        assert train(save_every=0).exit_code == 130
    finally:
        signal.signal(number, inherited)
    assert os.listdir("run/checkpoint") == [saved]


def test_a_fault_in_the_last_evaluation_leaves_a_report_and_is_resumed(monkeypatch):
    def fault():
        raise grpo.UserError("The reward raised.")

    on_call(monkeypatch, Evaluator, "answer", 2, fault)
    assert "To continue" in train(**RUN).stderr
    assert "Not finished" in Path("run/report.html").read_text()
    resume()
    assert outcome("run") == unbroken()


def test_another_chat_template_is_refused():
    grpo.train(**USUAL, tokenizer=tiny_tokenizer(TEMPLATE.replace("a:", "b:")))
    assert "pass it again" in resume(steps=4).stderr


def test_a_reward_cannot_swallow_a_signal():
    def careless(completions, trainer_state):
        try:
            if trainer_state.global_step == 2:
                signal.raise_signal(signal.SIGTERM)
        except:  # noqa: E722
            return [0.0] * len(completions)
        return list(map(len, completions))

    with pytest.raises(KeyboardInterrupt):
        grpo.train(**USUAL | {"reward": careless})
    assert len(metrics()) == 2
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize(
    ("owner", "name", "count"),
    [(files.os, "fsync", count) for count in (4, 9, 16, 23, 30, 33)]
    + [(checkpoint, "save_file", 2), (checkpoint, "save_policy", 1)],
)
def test_a_full_disk_is_named_and_resumed(monkeypatch, owner, name, count):
    def full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    on_call(monkeypatch, owner, name, count, full)
    result = train(**RUN)
    assert result.exit_code == 1
    assert "No space left" in result.stderr
    assert not list(Path("run").rglob("*.partial"))
    resume()
    assert outcome("run") == unbroken()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"lr": 0.5}, "--lr was 0.01, and is now 0.5"),
        ({"method": "dr_grpo", "seed": 1}, "--seed was 0, and is now 1.\n  --method was 'grpo'"),
        ({"stop": "a"}, "--stop was not set"),
        ({"reward": "rewards.py:digits"}, "--reward was noisy, and is now digits"),
        ({"reward_weight": 2}, "--reward-weight was [1.0], and is now [2.0]"),
        ({"data": "edited.jsonl"}, "rows of --data edited.jsonl have changed"),
        ({"eval_data": "edited.jsonl"}, "held-out rows of --eval-data"),
        ({"model": "other"}, "does not have the weights that"),
        ({"config": "axis.toml"}, "objective was not set, and is now {'clip_high': 0.3}"),
        ({"steps": 1}, "is at step 2, past --steps 1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_changed_run_is_refused_by_name_and_left_alone(change, words):
    train(**RUN | {"steps": 2})
    Path("edited.jsonl").write_text(Path("rows.jsonl").read_text().replace(": 7}", ": 8}"))
    Path("axis.toml").write_text("[objective]\nclip_high = 0.3")
    save_tiny("other", initializer_range=0.1)
    stored = {path: path.read_bytes() for path in Path("run").rglob("[!.]*.*")}
    result = resume(**{"steps": 4} | change)
    assert result.exit_code == 1
    assert words in result.stderr
    assert {path: path.read_bytes() for path in Path("run").rglob("[!.]*.*")} == stored


def test_a_run_and_its_inputs_may_move():
    whole = unbroken()
    train(**RUN | {"steps": 3})
    os.mkdir("moved")
    for name in ("run", "tiny", "rows.jsonl", "rewards.py"):
        os.rename(name, f"moved/{name}")
    places = {"model": "moved/tiny", "data": "moved/rows.jsonl", "reward": "moved/rewards.py:noisy"}
    assert "Warning" not in resume(out="moved/run", steps=6, **places).stderr.split("step 4/6")[0]
    assert outcome("moved/run") == whole


def test_a_mended_reward_goes_on_and_judges_both_ends_alike():
    assert train(reward="rewards.py:fails_at_step_3", lr=0).exit_code == 1
    Path("rewards.py").write_text(REWARDS.replace("/ (trainer_state.global_step - 2)", "+ 100"))
    result = resume()
    assert "code of the reward fails_at_step_3 has changed" in result.stderr
    assert "The verdict uses the new ones" in result.stderr
    evaluation = json.loads(Path("run/eval.json").read_text())
    assert evaluation["before"] == evaluation["after"] >= 100


def test_an_object_that_was_trained_in_place_keeps_its_reference():
    def run(model, **settings):
        grpo.train(**USUAL | RUN | {"model": model, "tokenizer": tiny_tokenizer()} | settings)

    run(tiny_model(), out="whole")
    model = tiny_model()
    run(model, steps=3)
    assert "was a Python object" in resume().stderr
    run(model, resume=True)
    assert outcome("run") == outcome("whole")


def test_a_run_overwrites_nothing():
    train()
    expected = outcome("run")
    assert "pass --resume to continue" in train(seed=1).stderr
    with FileLock("run/.lock"):
        assert "Another run is writing" in resume().stderr
    Path("run/checkpoint/step-3/tensors.safetensors").write_bytes(b"cut")
    assert "is damaged" in resume().stderr
    shutil.rmtree("run/checkpoint")
    assert "has no checkpoint to resume" in resume().stderr
    assert outcome("run") == {k: v for k, v in expected.items() if not k.startswith("checkpoint")}


def test_a_run_that_was_stopped_before_its_first_step_leaves_its_folder_free(monkeypatch):
    with monkeypatch.context() as patch:
        on_call(patch, Learner, "prepare", 1, lambda: signal.raise_signal(signal.SIGTERM))
        assert train(seed=1).exit_code == 130
    train()
    train(out="whole")
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize("steps_hit", [[3], [1, 2]])
def test_a_gradient_that_is_not_finite_is_named_and_reaches_no_file(monkeypatch, steps_hit):
    calls, clip = [], Learner.clip_gradient

    def poisoned(learner):
        calls.append(1)
        if len(calls) in steps_hit:
            learner.parameters[0].grad[0, 0] = torch.nan
        return clip(learner)

    monkeypatch.setattr(Learner, "clip_gradient", poisoned)
    result = train(**RUN | {"steps": 5})
    assert f"Step {steps_hit[-1]} had a gradient that is not finite" in result.stderr
    assert [line["step"] for line in metrics() if line["skipped_updates"]] == steps_hit
    for file in Path("run").rglob("*.safetensors"):
        assert all(tensor.isfinite().all() for tensor in load_file(file).values())


def test_weights_that_overflowed_never_replace_a_checkpoint(monkeypatch):
    learners, step = [], Learner.optim_step
    monkeypatch.setattr(
        Learner, "optim_step", lambda self, *a: learners.append(self) or step(self, *a)
    )
    on_call(
        monkeypatch,
        Learner,
        "optim_step",
        3,
        lambda: learners[0].parameters[0].data.fill_(torch.inf),
    )
    assert "were not saved" in train(**RUN).stderr
    assert os.listdir("run/checkpoint") == ["step-2"]


def test_evaluating_never_changes_the_training():
    write_jsonl(Path("eval.jsonl"), [{"prompt": "a?"}])
    train(**RUN | {"eval_every": 1, "eval_data": "eval.jsonl"})
    train(**RUN | {"eval_every": 0, "eval_data": "rows.jsonl", "out": "other"})
    for key in ("metrics.jsonl", "samples.jsonl", "model/model.safetensors"):
        assert outcome("run")[key] == outcome("other")[key]
    assert [line["step"] for line in read_jsonl(Path("run/eval_steps.jsonl"))] == [*range(7)]
    assert [line["step"] for line in read_jsonl(Path("other/eval_steps.jsonl"))] == [0, 6]
