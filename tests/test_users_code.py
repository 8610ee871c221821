"""Whole runs around users' Python, whatever it does."""

import asyncio
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import grpo
from commands import REWARDS, USUAL, metrics, outcome
from grpo.rewards import calling
from grpo.run.job import make_job
from tiny import read_jsonl, tiny_adapter, tiny_model, tiny_tokenizer, write_jsonl

pytestmark = pytest.mark.usefixtures("workplace")
SHORT = USUAL | {"steps": 2, "save_every": 1}


def lengths(completions):
    return list(map(len, completions))


def warnings():
    return " ".join(line["message"] for line in read_jsonl(Path("run/warnings.jsonl")))


@pytest.mark.parametrize("command", [grpo.train, grpo.doctor, grpo.evaluate])
def test_a_chdir_at_import_leaves_relative_paths_their_meaning(command, tmp_path):
    tiny_adapter(AutoModelForCausalLM.from_pretrained("tiny")).save_pretrained("adapter")
    write_jsonl(Path("eval.jsonl"), [{"prompt": "a?"}])
    Path("moves.py").write_text(f"{REWARDS}\nos.mkdir('away')\nos.chdir('away')")
    paths = {"model": "adapter", "tokenizer": Path("tiny"), "eval_data": "eval.jsonl"}
    command(**SHORT | paths | {"reward": ["moves.py:digits", "rewards.py:constant"]})
    assert (Path.cwd(), os.listdir()) == (tmp_path / "away", [])
    if command is grpo.train:
        assert "away" not in (tmp_path / "run/config.toml").read_text()


@pytest.mark.parametrize("deleted", [False, True])
def test_a_chdir_in_a_later_step_changes_nothing(deleted, tmp_path):
    def wanders(completions, trainer_state):
        if trainer_state.global_step == 1 and not (tmp_path / "whole").exists():
            os.chdir(folder := tempfile.mkdtemp(dir=tmp_path))
            if deleted:
                os.rmdir(folder)
        return lengths(completions)

    result = grpo.train(**SHORT | {"reward": wanders})
    assert result.folder.resolve() == tmp_path / "run"
    os.chdir(tmp_path)
    grpo.train(**SHORT | {"reward": wanders, "out": "whole"})
    assert outcome("run") == outcome("whole")


def test_one_event_loop_serves_doctor_and_then_train_from_a_running_loop():
    limit = asyncio.Semaphore(1)

    async def ask(text):
        async with limit:
            return await asyncio.sleep(0, len(text))

    async def judge(completions):
        return await asyncio.gather(*map(ask, completions))

    async def cell():
        grpo.train(**SHORT | {"reward": judge})

    grpo.doctor(**SHORT | {"reward": judge})
    asyncio.run(cell())
    assert len(metrics()) == 2


def test_a_run_that_a_reward_stopped_resumes_with_retries(monkeypatch, capsys):
    def judge(completions, trainer_state):
        if trainer_state.global_step == 1:
            raise ConnectionError("HTTP 429")
        return lengths(completions)

    monkeypatch.setattr(calling, "FIRST_PAUSE", 0)
    with pytest.raises(grpo.UserError, match="reward_retries=3"):
        grpo.train(**USUAL | {"reward": judge})
    grpo.train(out="run", resume=True, reward=judge, reward_retries=1)
    counts = [(line.get("logged/failed/judge"), line["unscored_fraction"]) for line in metrics()]
    assert counts == [(None, 0), (1, 1), (0, 0)]
    assert "judge failed on 100% of the answers of step 2" in warnings()
    assert "HTTP 429" in capsys.readouterr().err


def test_verls_parquet_and_function_train_beside_a_built_in():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        assert (data_source, extra_info["index"]) == ("sums", int(ground_truth))
        return {"score": len(solution_str), "acc": solution_str == ground_truth}

    rows = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": f"{n}?"}],
            "reward_model": {"style": "rule", "ground_truth": str(n)},
            "extra_info": {"index": n},
        }
        for n in range(40)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "verl.parquet")
    settings = {"data": "verl.parquet", "reward": [compute_score, "number"]}
    grpo.train(**SHORT | settings, answer_column="reward_model.ground_truth")
    for sample in read_jsonl(Path("run/samples.jsonl")):
        assert sample["reward/compute_score"] == len(sample["completion"])
    assert {"logged/acc", "reward/number"} <= metrics()[0].keys()


def test_a_reward_model_is_known_by_its_content_and_not_its_folder():
    for folder in ("judge", "other/judge"):
        config = tiny_model(num_labels=1).config
        model = AutoModelForSequenceClassification.from_config(config)
        model.score.weight.data += len(folder)
        model.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
    grpo.train(**SHORT | {"reward": "model:judge", "out": "whole"})
    grpo.train(**SHORT | {"reward": "model:judge", "steps": 1})
    shutil.move("judge", "renamed")
    with pytest.raises(grpo.UserError, match="reward model judge has other weights"):
        grpo.train(out="run", resume=True, steps=2, reward="model:other/judge")
    grpo.train(out="run", resume=True, steps=2, reward="model:renamed")
    assert outcome("run") == outcome("whole")


def test_a_subclass_that_only_changes_settings_is_honoured():
    @dataclass(frozen=True, kw_only=True)
    class Wide(grpo.Objective):
        clip_high: float = 0.3

    assert make_job({"objective": Wide()}).config.objective == {"clip_high": 0.3}
