"""`grpo train` from end to end, on tiny models."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from commands import SMALL, USUAL, flags, invoke, train
from grpo.commands.cli import cli
from grpo.config.settings import Config, flag
from grpo.run import loop, setup
from tiny import FAST, read_jsonl, save_tiny, tiny_model, write_jsonl

pytestmark = pytest.mark.usefixtures("workplace")


@pytest.mark.parametrize("family", ["gpt2", "qwen3-moe", "lfm2"])
def test_a_tiny_model_learns_and_reloads_with_the_same_logits(family, monkeypatch):
    runs, load = [], setup.load
    monkeypatch.setattr(setup, "load", lambda *args: runs.append(load(*args)) or runs[0])
    save_tiny(family, family, initializer_range=0.02)
    # A digit and then a letter, which no single favourite token can give.
    Path("pattern.py").write_text(
        "def pattern(completions):\n"
        "    return [(t[:1].isdigit() + t[1:2].isalpha()) / 2 for t in completions]"
    )
    write_jsonl(Path("rows.jsonl"), [{"prompt": f"{n} + {n} + {n}?"} for n in range(300)])
    result = train(model=family, reward="pattern.py:pattern", steps=60, lr=3e-3, max_new_tokens=2)

    evaluation = json.loads(Path("run/eval.json").read_text())
    assert evaluation["after"] > 0.9
    assert evaluation["interval"][0] > 0.2
    assert ": better" in result.stdout
    assert f"{'fast' if family in FAST else 'hybrid'} path." in result.stderr
    ids = torch.tensor([[0, 5, 6, 7]])
    reloaded = AutoModelForCausalLM.from_pretrained("run/model")
    assert torch.equal(reloaded(ids).logits, runs[0].policy.model(ids).logits)


def test_the_run_directory():
    result = train("--reward=rewards.py:own_column", prompts_per_step=3, group_size=5)
    assert result.exit_code == 0
    assert "step 3/3  reward" in result.stderr
    assert "step" not in result.stdout.split("Run directory")[0]
    assert json.loads(Path("run/run.json").read_text())["format_version"] == 4
    assert set(tomllib.loads(Path("run/config.toml").read_text())) == set(Config.model_fields) - {
        *("eval_data", "system_prompt", "lora_rank", "resume", "memory_budget", "reward_retries"),
        *("environment", "agent", "epochs", "chat_template", "lora_alpha", "patience", "loss_fn"),
        *("advantage_fn", "objective_class", "image_column", "lr", "failure_reward"),
        *("warm_start_column", "warm_start_steps", "warm_start_lr", "restart_schedule"),
        *("gradient_checkpointing", "engine_dir", "mcp", "from_", "subset_size"),
        *("judge_url", "judge_model", "judge_rubric", "judge_rate"),
    }
    assert AutoTokenizer.from_pretrained("run/model").encode("1") == [0, 4]

    metrics, samples = read_jsonl(Path("run/metrics.jsonl")), read_jsonl(Path("run/samples.jsonl"))
    assert [line["step"] for line in metrics] == [1, 2, 3]
    assert metrics[0]["kl"] < 1e-10 < metrics[2]["kl"]
    for line in metrics:
        rewards = [sample["reward"] for sample in samples if sample["step"] == line["step"]]
        assert len(rewards) == 15
        assert line["reward"] == pytest.approx(sum(rewards) / 15)
        assert line["reward"] == pytest.approx(line["reward/digits"] + 1)
        assert line["reward/own_column"] == 1
        assert line["seconds"] > 0
        assert line["sampler_gap"] < 1e-5
    assert all(sample["prompt"] == f"{sample['logged/gold']}?" for sample in samples)

    held_out = {sample["prompt"] for sample in read_jsonl(Path("run/eval_samples.jsonl"))}
    assert len(held_out) == json.loads(Path("run/eval.json").read_text())["rows"] == 30
    assert not held_out & {sample["prompt"] for sample in samples}


def test_a_stored_config_repeats_the_run_from_any_folder(tmp_path, monkeypatch):
    train(lr=1e-3, updates_per_batch=2, temperature=0.7, seed=3)
    train(out="other-seed", lr=1e-3, updates_per_batch=2, temperature=0.7, seed=4)
    monkeypatch.chdir("tiny")
    CliRunner().invoke(cli, ["train", "--config=../run/config.toml", "--out=../again"])
    for name in ("samples.jsonl", "model/model.safetensors"):
        first, again, other = (tmp_path / out / name for out in ("run", "again", "other-seed"))
        assert first.read_bytes() == again.read_bytes() != other.read_bytes()


def test_the_built_in_task_needs_no_files():
    for _ in range(2):
        result = train(data=None, reward=None, out=None, steps=1)
    assert "160 held-out rows" in result.stdout
    assert len(list(Path("runs").glob("*/eval.json"))) == 2


def test_a_run_that_cannot_learn_says_so():
    result = train(reward="rewards.py:constant", eval_data="rows.jsonl", beta=0)
    assert "No group carries a signal" in result.stderr
    assert "300 of 300 evaluation prompts are also trained on" in result.stderr
    assert "no clear change" in result.stdout


@pytest.mark.parametrize(
    ("reward", "status", "words"),
    [
        ("fails_at_step_3", 1, "fails_at_step_3 raised ZeroDivisionError"),
        ("interrupted_at_step_3", 130, "Interrupted"),
    ],
)
def test_a_stopped_run_keeps_its_finished_steps(reward, status, words):
    result = train(reward=f"rewards.py:{reward}", lr=1e-3)
    assert result.exit_code == status
    assert words in result.stderr
    assert len(read_jsonl(Path("run/metrics.jsonl"))) == 2
    saved = AutoModelForCausalLM.from_pretrained("run/model")
    assert not torch.equal(saved.lm_head.weight, tiny_model().lm_head.weight)


def test_sigterm_saves_the_model_too():
    flags = [f"{flag(key)}={value}" for key, value in SMALL.items()]
    command = [sys.executable, "-m", "grpo", "train", "--reward=rewards.py:terminated_at_step_3"]
    result = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert "Saved the model after step 2" in result.stderr
    assert result.returncode == 130


def test_running_out_of_memory_names_the_settings_to_lower(monkeypatch):
    monkeypatch.setattr(
        loop.Trainer, "sample_groups", lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    assert "Out of memory. Use a smaller --model" in train().stderr


def test_half_a_distributed_launch_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "WORLD_SIZE is set, but not RANK" in train().stderr
    assert "runs as one process" in invoke("doctor").stderr


def test_generation_settings_that_transformers_refuses_to_save_are_kept():
    Path("tiny/generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": [1, 9]}')
    assert train().exit_code == 0
    assert GenerationConfig.from_pretrained("run/model").eos_token_id == [1, 9]
    assert not any("6" in sample["completion"] for sample in read_jsonl(Path("run/samples.jsonl")))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"group_size": 1}, "compared against"),
        ({"temperature": 0}, "--temperature is 0.0"),
        ({"lr": "nan"}, "--lr is nan"),
        ({"data": "absent.jsonl"}, "absent.jsonl does not exist"),
        ({"prompt_column": "question"}, "line 1 has no column 'question'"),
        ({"reward": "numbr"}, "Unknown reward"),
        ({"reward": "rewards.py:unscored"}, "No held-out row could be judged"),
        ({"model": "./absent"}, "does not exist"),
        ({"model": "."}, "Cannot load ."),
        ({"max_new_tokens": 512}, "exceed the model's context of 512"),
        ({"method": "ppo"}, "use one of grpo, dr_grpo"),
        ({"reward_weight": [1, 2]}, "one weight for each reward"),
        ({"log_to": "paper"}, "is no tracker"),
        ({"resume": True}, "no checkpoint to resume"),
        ({"out": "tiny"}, "tiny is not empty"),
        ({"out": "rows.jsonl/run"}, "not a folder"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_nothing(settings, words):
    files = set(Path().rglob("*.json*"))
    result = train(**settings)
    assert result.exit_code == 1
    assert words in result.stderr
    assert set(Path().rglob("*.json*")) == files
    assert not Path("run").exists()


def test_a_checkpoint_with_missing_weights_is_refused():
    tiny_model("qwen2").model.save_pretrained("tiny")  # no output layer
    assert "lacks weights such as lm_head.weight" in train().stderr


def imported_by(*arguments):
    """(the exit code, the packages that the command imports in a fresh process)"""
    command = [sys.executable, "-X", "importtime", "-m", "grpo", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    return result.returncode, set(re.findall(r"import time:.*\| +(\w+)", result.stderr))


@pytest.mark.parametrize(
    ("arguments", "code"), [(["--help"], 0), (flags(USUAL | {"data": "absent.jsonl"}), 1)]
)
def test_help_and_bad_input_need_no_torch(arguments, code):
    found, packages = imported_by("train", *arguments)
    assert (found, packages & {"click", "torch", "transformers"}) == (code, {"click"})


def test_a_plain_run_imports_no_library_that_it_does_not_use():
    code, packages = imported_by("train", *flags(USUAL | {"steps": 1}))
    assert (code, packages & {"torch", "peft", "datasets", "aiohttp"}) == (0, {"torch"})


def test_without_the_extra_the_command_says_how_to_install_it():
    hide = "import runpy, sys; sys.modules.update(torch=None, click=None)"
    command = [sys.executable, "-c", f"{hide}; runpy.run_module('grpo', run_name='__main__')"]
    result = subprocess.run([*command, "train"], capture_output=True, text=True)
    assert result.returncode == 1
    assert 'pip install ".[train]"' in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "key", ["data", "eval_data", "agent", "mcp", "environment", "judge_rubric"]
)
def test_a_second_value_does_not_replace_the_first(key):
    assert f"{flag(key)} is given twice" in train(**{key: ["one", "two"]}).stderr
