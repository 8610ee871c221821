"""Damage to a run directory is repaired or refused, before any training."""

import json
import os
import shutil
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest

import grpo
from commands import USUAL, invoke, metrics, outcome, train
from grpo.run import setup
from grpo.storage.parsing import intact_lines
from tiny import read_jsonl, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("workplace")
ROW_COUNT = 40
RUN = {"steps": 6, "lr": 1e-2, "save_every": 0, "eval_every": 2}
CHECKPOINT = Path("run/checkpoint/step-3")


def zeros(path):
    content = path.read_bytes()
    middle = len(content) // 2
    path.write_bytes(content[:middle] + bytes(8) + content[middle + 8 :])


def halved(path):
    os.truncate(path, path.stat().st_size // 2)


def windows_lines(path):
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))


def other_digit(path):
    path.write_text(path.read_text().replace('"cursor": 12', '"cursor": 13'))


def resume(**settings):
    return invoke("train", **{"out": "run", "resume": True, "steps": 6} | settings)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *(("tensors.safetensors", damage) for damage in (zeros, halved, Path.unlink)),
        *(("progress.json", damage) for damage in (zeros, other_digit, Path.unlink)),
        *(("checksums.json", damage) for damage in (halved, Path.unlink)),
    ],
)
def test_a_damaged_checkpoint_is_refused_before_the_model_loads(name, damage, monkeypatch):
    train(**RUN | {"steps": 3})
    damage(CHECKPOINT / name)
    monkeypatch.delattr(setup, "load")
    result = resume()
    assert result.exit_code == 1
    assert f"{CHECKPOINT / name} is damaged" in result.stderr
    assert len(metrics()) == 3


def test_a_damaged_reference_is_refused():
    settings = USUAL | {"model": tiny_model(), "tokenizer": tiny_tokenizer()}
    grpo.train(**settings)
    zeros(Path("run/checkpoint/reference/tensors.safetensors"))
    with pytest.raises(grpo.UserError, match="checksum has changed"):
        grpo.train(**settings | {"resume": True, "steps": 4})


@pytest.mark.parametrize("damage", [zeros, halved, windows_lines, Path.unlink])
def test_damaged_logs_are_repaired_with_a_warning_and_the_training_is_the_same(damage):
    train(**RUN, out="whole")
    train(**RUN | {"steps": 3})
    names = "metrics.jsonl", "samples.jsonl", "eval_steps.jsonl"
    for name in names:
        damage(Path("run", name))
    result = resume()
    assert result.exit_code == 0
    assert all(f"{name} was damaged" in result.stderr.split("step 4/6")[0] for name in names)
    found, whole = outcome("run"), outcome("whole")
    assert found["model/model.safetensors"] == whole["model/model.safetensors"]
    assert found["metrics.jsonl"][-3:] == whole["metrics.jsonl"][-3:]
    for name in names[1:]:
        expected = read_jsonl(Path("whole", name))
        assert all(line in expected for line in read_jsonl(Path("run", name)))
    assert "was damaged" not in resume(steps=7).stderr


def test_a_repaired_log_holds_no_step_twice_after_a_second_stop():
    train(**RUN | {"steps": 3})
    shutil.copytree(CHECKPOINT, "kept")
    halved(Path("run/metrics.jsonl"))
    resume()
    shutil.rmtree("run/checkpoint")  # as if it had been killed before its next checkpoint
    shutil.copytree("kept", CHECKPOINT)
    assert resume().exit_code == 0
    assert [line["step"] for line in metrics()] == [1, 4, 5, 6]


@pytest.mark.parametrize("damage", [Path.unlink, zeros, lambda path: path.write_text("")])
@pytest.mark.parametrize("begun", [True, False])
def test_lost_settings_never_start_the_built_in_task(damage, begun):
    train(**RUN | {"steps": 3})
    if not begun:
        header = json.loads(Path("run/run.json").read_text())
        shutil.rmtree("run")
        os.mkdir("run")
        Path("run/run.json").write_text(json.dumps(header))
        Path("run/config.toml").touch()
    damage(Path("run/config.toml"))
    assert "config.toml is missing or damaged" in resume().stderr
    assert train(**RUN, resume=True).exit_code == 0
    assert len(metrics()) == 6


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
@pytest.mark.parametrize(("umask", "lora_rank"), [(0o022, None), (0o007, 2)])
def test_every_file_follows_the_umask(umask, lora_rank):
    before = os.umask(umask)
    try:
        train(lora_rank=lora_rank)
    finally:
        os.umask(before)
    files = [path for path in Path("run").rglob("[!.]*") if path.is_file()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o666 & ~umask}


def test_repairing_the_evaluations_keeps_a_curve_that_started_again(tmp_path):
    lines = [
        json.dumps({"step": step, "reward": 0.5, "interval": None, "verdict": None}) + "\n"
        for step in (0, 5, 0, 10)
    ]
    (log := tmp_path / "eval_steps.jsonl").write_text("".join([*lines[:2], "torn\n", *lines[2:]]))
    progress = SimpleNamespace(log_bytes={log.name: log.stat().st_size}, evaluated=10)
    assert [line.decode() for line in intact_lines(log, progress)] == lines
