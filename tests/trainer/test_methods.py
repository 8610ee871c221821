"""Every method through `grpo train`, with its parts outside the loss."""

import json
import tomllib
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from commands import metrics, train
from grpo.core.settings import PRESETS
from tiny import read_jsonl, save_tiny

pytestmark = pytest.mark.usefixtures("workplace")


def samples():
    return read_jsonl(Path("run/samples.jsonl"))


def with_objective(**axes):
    lines = [f"{key} = {json.dumps(value)}" for key, value in axes.items()]
    Path("run.toml").write_text("\n".join(["[objective]", *lines]))
    return "--config=run.toml"


def moved():
    start, end = load_file("tiny/model.safetensors"), load_file("run/model/model.safetensors")
    return any(not start[name].equal(end[name]) for name in start)


def lasting_gain(method):
    """The mean reward of the last five steps, less that of the first. Chance is about 0.04."""
    save_tiny("tiny", initializer_range=0.02)
    Path("first.py").write_text(
        "def first(completions): return [t[:1] == 'c' for t in completions]"
    )
    # Most answers end at a stop string, so that a method which masks the others has some left.
    settings = {"steps": 32, "lr": 2e-3, "updates_per_batch": 2, "stop": list("abcd12")}
    train(method=method, reward="first.py:first", max_new_tokens=6, group_size=16, **settings)
    rewards = [line["reward"] for line in metrics()]
    return np.mean(rewards[-5:]) - rewards[0]


@pytest.mark.parametrize("method", PRESETS)
def test_every_preset_trains_a_tiny_model_to_a_reward_that_lasts(method):
    assert lasting_gain(method) > 0.5
    assert json.loads(Path("run/eval.json").read_text())["verdict"] == "better"
    assert ("kl" in metrics()[0]) == (PRESETS[method].get("beta", 0.04) > 0)


def test_a_broken_preset_would_fail_that_test(monkeypatch):
    monkeypatch.setitem(PRESETS, "grpo", {"beta": 4.0})  # a hundred times too much
    assert lasting_gain("grpo") < 0.5


def test_a_loss_of_0_still_moves_the_weights():
    Path("fixed.py").write_text("def fixed(prompts): return ([1, 0, 0, 1] * 99)[: len(prompts)]")
    result = train(reward="fixed.py:fixed", beta=0, steps=1, group_size=4, max_new_tokens=1)
    assert metrics()[0]["loss"] == pytest.approx(0, abs=1e-9)
    assert metrics()[0]["grad_norm"] > 0.01
    assert moved()
    assert "step 1/1  reward 0.500" in result.stderr


def test_with_every_answer_masked_nothing_moves_and_the_limit_is_named():
    save_tiny("tiny", eos_token_id=None, vocab_size=2000, initializer_range=0.02)
    Path("ids.py").write_text("def ids(completion_ids): return list(map(sum, completion_ids))")
    result = train(
        with_objective(mask_truncated=True), reward="ids.py:ids", max_new_tokens=1, steps=1
    )
    (line,) = metrics()
    assert (line["truncated_fraction"], line["grad_norm"], line["kl"], line["loss"]) == (1, 0, 0, 0)
    assert "Raise --max-new-tokens" in result.stderr
    assert not moved()


def test_an_unscored_answer_stays_out_of_the_baseline():
    Path("gap.py").write_text("def gap(prompts): return ([-1, None, -1, -2] * 99)[: len(prompts)]")
    train(reward="gap.py:gap", method="dr_grpo", group_size=4, steps=1)
    assert [s["advantage"] for s in samples()[:4]] == pytest.approx([1 / 3, 0, 1 / 3, -2 / 3])
    assert metrics()[0]["unscored_fraction"] == 0.25


def test_weights_scale_the_rewards_and_their_advantages():
    rewards = ["rewards.py:digits", "length:2"]
    train(reward=rewards, reward_weight=[2, -0.5], method="dr_grpo", steps=1, max_new_tokens=9)
    totals = np.array([2 * s["reward/digits"] - 0.5 * s["reward/length"] for s in samples()])
    assert [s["reward"] for s in samples()] == pytest.approx(totals)
    centred = totals.reshape(4, 8) - totals.reshape(4, 8).mean(axis=1, keepdims=True)
    assert [s["advantage"] for s in samples()] == pytest.approx(centred.ravel())


def test_dapo_replaces_tied_groups_with_the_next_prompts():
    result = train(method="dapo", reward="rewards.py:even_rows", max_new_tokens=24)
    assert "Resampling reached" not in result.stderr
    prompts = []
    for line in metrics():
        own = [sample for sample in samples() if sample["step"] == line["step"]]
        groups = [list(members) for _, members in groupby(own, lambda s: s["group"])]
        trained = [group for group in groups if group[0]["advantage"] is not None]
        assert [int(group[0]["prompt"][:-1]) % 2 for group in trained] == [0] * 4
        assert line["resampled_groups"] == len(groups) - 4
        assert line["reward"] == pytest.approx(np.mean([sample["reward"] for sample in own]))
        prompts += [group[0]["prompt"] for group in groups]
    assert len(set(prompts)) == len(prompts) > 12


def test_resampling_is_bounded_and_says_so():
    result = train(with_objective(resample_rounds=2), reward="rewards.py:constant", steps=1)
    assert "Resampling reached its bound with 4" in result.stderr
    assert len(samples()) == 3 * 4 * 8


def test_the_soft_length_penalty_changes_the_advantages_and_not_the_reward():
    Path("size.py").write_text(
        "def size(completion_ids, log_extra):\n"
        "    log_extra('n', list(map(len, completion_ids)))\n"
        "    return [1] * len(completion_ids)"
    )
    config = with_objective(soft_length_share=0.5, advantage="unscaled")
    train(config, reward="size.py:size", max_new_tokens=20, steps=1)
    shaped = -np.clip((np.reshape([s["logged/n"] for s in samples()], (4, 8)) - 10) / 10, 0, 1)
    centred = shaped - shaped.mean(axis=1, keepdims=True)
    assert centred.any()
    assert [s["advantage"] for s in samples()] == pytest.approx(centred.ravel())
    assert metrics()[0]["reward"] == 1


def test_the_file_adjusts_an_axis_and_the_stored_config_keeps_it():
    train(with_objective(clip_high=0.3, beta=0.5), method="dr_grpo", beta=0.25)
    text = Path("run/config.toml").read_text()
    stored = tomllib.loads(text)
    assert (stored["objective"], stored["beta"]) == ({"clip_high": 0.3}, 0.25)
    assert "length_constant=4.0" in text


@pytest.mark.parametrize(
    ("axes", "words"),
    [
        ({"clip_hi": 0.3}, "clip_hi is no setting"),
        ({"tau_pos": 2}, "tau_pos has no effect"),
        ({"advantage": "external"}, "Training needs an advantage"),
    ],
)
def test_a_bad_axis_is_named(axes, words):
    assert words in train(with_objective(**axes)).stderr
    assert not Path("run").exists()
