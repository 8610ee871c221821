"""Runs that earlier releases wrote. Never regenerate one: add a folder for each new format.

A folder formatN is from early in that format's life, and formatN-COMMIT was written by that commit.
"""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
from safetensors.torch import load_file

from commands import invoke, metrics
from grpo.storage.checkpoints import read_progress
from grpo.storage.schema import FORMAT_VERSION

STORED = Path(__file__).parents[1] / "stored"
RUNS = sorted(path.name for path in STORED.glob("format*"))
INPUTS = {"model": "inputs/tiny", "data": "inputs/rows.jsonl", "reward": "inputs/rewards.py:digits"}


@pytest.fixture(autouse=True)
def copies(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def test_every_format_has_a_stored_run():
    found = {json.loads(Path(run, "run.json").read_text())["format_version"] for run in RUNS}
    assert found == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("run", RUNS)
def test_a_stored_run_gives_its_report_its_settings_and_its_model(run):
    assert invoke("report", run).exit_code == 0
    verdict = json.loads(Path(run, "eval.json").read_text())["verdict"]
    assert f"<h2>{verdict.capitalize()}</h2>" in Path(run, "report.html").read_text()
    inputs = INPUTS | {"model": f"{run}/model", "eval_data": INPUTS["data"]}
    result = invoke("train", config=f"{run}/config.toml", out="new", **inputs)
    assert result.exit_code == 0, result.stderr
    assert len(metrics("new")) == len(metrics(run))


@pytest.mark.parametrize("run", [run for run in RUNS if "format1" in run])
def test_format_1_says_why_it_cannot_be_resumed(run):
    assert f"--model {run}/model" in invoke("train", resume=True, out=run).stderr


def test_a_damaged_log_of_format_2_is_repaired_though_it_has_no_checksum():
    log = Path("format2/metrics.jsonl")
    log.write_bytes(log.read_bytes().replace(b'{"step": 2', b"#" * 10))
    result = invoke("train", resume=True, out="format2", steps=4, **INPUTS)
    assert result.stderr.count("was damaged") == 1
    assert [line["step"] for line in metrics("format2")] == [1, 3, 4]


def test_the_best_evaluation_of_format_3_keeps_its_score():
    progress = read_progress(Path("format3-a573b24"))
    assert progress.best_scores.rewards == [progress.best.choosing_reward] * 4


@pytest.mark.parametrize("stored", [run for run in RUNS if "format1" not in run])
def test_a_stored_checkpoint_continues_as_an_unbroken_run_would(stored):
    logged = Path(stored, "samples.jsonl").read_bytes()
    lr = tomllib.loads(Path(stored, "config.toml").read_text()).get("lr", 5e-6)  # its own default
    invoke("train", config=f"{stored}/config.toml", out="whole", steps=5, lr=lr, **INPUTS)
    result = invoke("train", resume=True, out=stored, steps=5, **INPUTS)
    assert "Resuming after step 3" in result.stderr
    assert [line["lr"] for line in metrics(stored)[3:]] == [m["lr"] for m in metrics("whole")[3:]]
    assert "reward digits has changed" not in result.stderr
    assert "damaged" not in result.stderr
    assert Path(stored, "samples.jsonl").read_bytes().startswith(logged)
    assert json.loads(Path(stored, "run.json").read_text())["format_version"] == FORMAT_VERSION
    for key in ("step", "reward", "kl"):  # another CPU rounds otherwise
        expected = [line[key] for line in metrics("whole")]
        assert [line[key] for line in metrics(stored)] == pytest.approx(expected, 1e-2, 1e-7)
    whole, resumed = (load_file(f"{run}/model/model.safetensors") for run in ("whole", stored))
    assert max((whole[name] - resumed[name]).abs().mean() for name in whole) < 1e-5
