"""Both ends of a run meet the same code, whatever changes in between."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import grpo
from commands import USUAL, outcome
from scripted import SETTINGS, TOKENIZER, save_chat_model
from tiny import read_jsonl

pytestmark = pytest.mark.usefixtures("workplace")
ROW_COUNT = 40
ROWS = [{"prompt": f"{n}+", "shown": "777"} for n in range(16)]
PLAYED = SETTINGS | {"data": ROWS[:4], "eval_data": ROWS[4:], "max_new_tokens": 4}


def bonus():
    """As a constant in a module that users' code imports: no fingerprint covers it."""
    return float(Path("bonus").read_text())


class Game:
    def reset(self, **row):
        return None

    def get_reward(self):
        return bonus()


def digits(completions):
    return [sum(map(str.isdigit, messages[-1]["content"])) / 4 for messages in completions]


@pytest.fixture(autouse=True)
def _a_chat_model_and_no_bonus(workplace):
    save_chat_model()
    Path("bonus").write_text("0")


def result(run="run"):
    return json.loads(Path(run, "eval.json").read_text())


def starting_texts():
    samples = read_jsonl(Path("run/eval_samples.jsonl"))
    return [sample["completion"] for sample in samples if sample["when"] == "before"]


def test_a_change_behind_an_environment_is_no_gain():
    grpo.train(**PLAYED | {"lr": 0}, environment=Game)
    Path("bonus").write_text("1")
    found = grpo.train(**PLAYED | {"lr": 0, "steps": 2}, environment=Game, resume=True)
    assert (found.before, found.after, found.verdict) == (1, 1, "no clear change")
    curve = [(line["step"], line["reward"]) for line in read_jsonl(Path("run/eval_steps.jsonl"))]
    assert curve == [(0, 0), (0, 1), (2, 1)]


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize(
    "settings",
    [
        USUAL | {"reward": lambda completions: [bonus()] * len(completions)},
        PLAYED | {"environment": Game},
    ],
)
def test_a_change_during_a_run_is_no_gain(settings, step):
    def raise_bonus(metrics):
        Path("bonus").write_text(str(int(metrics["step"] >= step)))

    own = {"lr": 0, "steps": 2, "keep_best": True, "eval_every": 1, "callbacks": raise_bonus}
    found = grpo.train(**settings | own)
    assert (found.before, found.after, found.verdict) == (1, 1, "no clear change")
    assert result()["best"]["judged"]["verdict"] == "no clear change"


def test_the_result_keeps_its_trained_weights_after_the_start_is_played_again():
    found = grpo.train(**PLAYED | {"lr": 0.03}, environment=Game, reward=digits)
    saved, start = (AutoModelForCausalLM.from_pretrained(name) for name in ("run/model", "chat"))
    torch.testing.assert_close(found.model.state_dict(), saved.state_dict(), atol=0, rtol=0)
    assert not torch.equal(saved.lm_head.weight, start.lm_head.weight)


def test_a_run_that_kept_no_starting_weights_takes_them_from_its_model():
    settings = PLAYED | {"environment": Game, "reward": digits, "lr": 0.03}
    grpo.train(**settings | {"steps": 2, "out": "whole"})
    grpo.train(**settings)
    shutil.rmtree("run/checkpoint/reference")  # as in format 3
    grpo.train(**settings | {"steps": 2}, resume=True)
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize("as_object", [False, True])
@pytest.mark.parametrize("more", [{"beta": 0}, {"lora_rank": 2}, {"warm_start_column": "shown"}])
def test_the_start_is_played_again_with_the_weights_that_it_had(as_object, more):
    settings = PLAYED | more | {"environment": Game, "reward": digits, "lr": 0.03}
    if as_object:
        settings |= {"model": AutoModelForCausalLM.from_pretrained("chat"), "tokenizer": TOKENIZER}
    first = grpo.train(**settings)
    texts, then = starting_texts(), result()
    Path("bonus").write_text("1")
    again = {"model": first.model, "lora_rank": None} if as_object else {}
    grpo.train(**settings | again, resume=True)
    assert starting_texts() == texts
    assert then["before"] != then["after"]
    for end in ("before", "after"):
        assert result()[end] == pytest.approx(then[end] + 1)
    if then["warm_start"]:
        assert result()["warm_start"]["after"] == pytest.approx(then["warm_start"]["after"] + 1)


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_the_best_model_is_judged_anew_when_the_code_has_changed(lora_rank):
    settings = PLAYED | {"environment": Game, "reward": digits, "lr": 0.03, "group_size": 8}
    settings |= {"keep_best": True, "eval_every": 1, "lora_rank": lora_rank}
    grpo.train(**settings | {"steps": 4}, callbacks=lambda metrics: metrics["step"] == 3)
    best, kept = result()["best"], outcome("run")
    assert best["step"] > 0
    Path("bonus").write_text("5")
    grpo.train(**settings | {"steps": 3}, resume=True)
    assert result()["best"]["step"] == best["step"]
    assert result()["best"]["choosing_reward"] == pytest.approx(best["choosing_reward"] + 5)
    now = outcome("run")
    assert all(now[name] == kept[name] for name in kept if name.startswith(("best/", "model/")))


def test_a_run_s_settings_do_not_change_the_form_of_another_model(capsys):
    settings = USUAL | {"lora_rank": 2, "base_precision": "bfloat16", "steps": 1}
    grpo.train(**settings)
    AutoModelForCausalLM.from_pretrained("tiny", dtype=torch.float32).save_pretrained("other")
    grpo.evaluate(config="run/config.toml", group_size=1)
    assert "frozen weights in bfloat16" in capsys.readouterr().err.split("Loading")[-1]
    grpo.evaluate(config="run/config.toml", model="other", tokenizer="tiny", group_size=1)
    assert "frozen weights" not in capsys.readouterr().err
