"""The optimiser's and the engine's controls."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import TopKLogitsWarper, TopPLogitsWarper, get_scheduler

import grpo
from commands import USUAL, metrics, outcome, train
from grpo.config.settings import Config
from grpo.inference.sampling import most_likely
from grpo.run.schedule import rate_schedule
from grpo.trainer.learner import Learner
from grpo.trainer.optimizer import OptimizerSettings
from grpo.trainer.padded import PaddedLogprobs
from grpo.utils.distributed import World
from tiny import group, padded_logp, ragged_episodes, read_jsonl, tiny_policy

pytestmark = pytest.mark.usefixtures("workplace")
ROW_COUNT = 40
THEIRS = {"constant": "constant_with_warmup", "linear": "linear", "cosine": "cosine"}


@pytest.mark.parametrize("schedule", THEIRS)
@pytest.mark.parametrize(
    ("warmup", "each", "rising"), [(0, 1, 0), (2, 3, 6), (0.3, 1, 3), (9, 1, 9)]
)
def test_the_rates_are_those_of_transformers(schedule, warmup, each, rising):
    config = Config(lr=0.1, steps=7, lr_schedule=schedule, warmup_steps=warmup, mini_batches=each)
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=0.1)
    scheduler = get_scheduler(THEIRS[schedule], optimizer, rising, 7 * each)
    for lr in [0.1 * rate_schedule(config).share(done) for done in range(7 * each)]:
        assert lr == pytest.approx(scheduler.get_last_lr()[0], abs=1e-15)
        optimizer.step()
        scheduler.step()


@given(st.integers(0, 99), st.integers(0, 40), st.floats(0.05, 1))
def test_top_k_and_top_p_keep_the_tokens_that_transformers_keeps(seed, top_k, top_p):
    logits = 3 * torch.randn(4, 30, generator=torch.Generator().manual_seed(seed)).double()
    theirs = TopKLogitsWarper(top_k)(None, logits) if top_k else logits
    theirs = TopPLogitsWarper(top_p)(None, theirs)
    assert torch.equal(most_likely(logits.softmax(-1), top_k, top_p) > 0, theirs.isfinite())


@pytest.mark.parametrize("limit", [{"top_k": 1}, {"top_p": 1e-6}])
def test_a_limit_narrows_the_draws_and_leaves_the_ratio_at_one(limit):
    grpo.train(**USUAL | limit | {"steps": 1})
    (line,), samples = metrics(), read_jsonl(Path("run/samples.jsonl"))
    assert len({(s["group"], s["completion"]) for s in samples}) == 4
    assert line["ratio_min"] == line["ratio_max"] == 1
    assert line["sampler_gap"] < 1e-4


def test_mini_batches_are_optimiser_steps_on_whole_groups_against_the_sampling_policy():
    rewards, episodes = [[1, 0, 3, 0.5], [0, 2, 2, 2], [0, 0, 1, 0]], ragged_episodes()
    groups = [group(r, episodes[4 * i : 4 * i + 4]) for i, r in enumerate(rewards)]
    objective, oracle = grpo.Objective(beta=0, aggregation="token_mean"), tiny_policy()
    learner = Learner(tiny_policy(), None, PaddedLogprobs, OptimizerSettings(), World())
    advantages, stats = objective.advantages(rewards), []
    for part, rows in learner.prepare(groups, objective, mini_batches=2).mini_batches():
        stats.append(learner.forward_backward(part, advantages.ravel()[rows]))
        stats[-1].optim = learner.optim_step(1e-3)

    optimizer = torch.optim.AdamW(oracle.model.parameters(), lr=1e-3, weight_decay=0)
    parts = [episodes[:4], episodes[4:12]]
    olds = [padded_logp(oracle, part).detach() for part in parts]
    for part, old, own, found in zip(parts, olds, np.split(advantages, [1]), stats, strict=True):
        mask = torch.arange(old.shape[1]) < torch.tensor([[e.length] for e in part])
        objective.loss(padded_logp(oracle, part), old, None, own.ravel(), mask).backward()
        norm = torch.nn.utils.clip_grad_norm_(oracle.model.parameters(), 1.0)
        assert found.optim.grad_norm == pytest.approx(norm.item(), rel=1e-3)
        optimizer.step()
        optimizer.zero_grad()
    assert stats[0].ratio_max == 1 != stats[1].ratio_max


def test_epochs_take_each_row_that_often_and_in_order_if_asked():
    rows = [{"prompt": f"{n}?"} for n in range(6)]
    settings = USUAL | {"data": rows, "eval_data": [{"prompt": "a"}], "steps": None}
    grpo.train(**settings, epochs=2, shuffle=False, group_size=2)
    taken = [sample["prompt"] for sample in read_jsonl(Path("run/samples.jsonl"))[::2]]
    assert taken == 2 * [row["prompt"] for row in rows]
    grpo.train(**settings, epochs=2.5, resume=True)
    assert len(metrics()) == 4


@pytest.mark.parametrize("words", [["0.8", "0.9"], ["0.8,0.9"], ["0.8", "--adam-betas", "0.9"]])
def test_two_betas_can_be_written_in_any_usual_way(words):
    assert "--steps is 0" in train("--adam-betas", *words, steps=0).stderr
    assert "--adam-betas" not in train("--adam-betas", *words, steps=0).stderr


def test_an_adapter_has_the_alpha_and_the_layers_that_were_named():
    assert not train("--lora-targets", "q_proj", "up_proj", lora_rank=2, lora_alpha=4).exit_code
    assert json.loads(Path("run/model/adapter_config.json").read_text())["lora_alpha"] == 4
    names = load_file("run/model/adapter_model.safetensors")
    assert {name.split(".")[-3] for name in names} == {"q_proj", "up_proj"}
    for other in ({"lora_alpha": 8}, {"lora_targets": "q_proj"}):
        result = train(model="run/model", out="other", lora_rank=2, **other)
        assert "This adapter" in result.stderr


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"epochs": 1}, "only one of the two"),
        ({"mini_batches": 5}, "whole group"),
        ({"adam_betas": [0.9, 1.0]}, "two numbers"),
        ({"adam_betas": "fast"}, "--adam-betas"),
        ({"top_p": 0}, "--top-p"),
        ({"lora_alpha": 8}, "needs --lora-rank"),
        ({"min_lr_share": 0.1}, "needs --lr-schedule"),
        ({"patience": 2, "eval_every": 0}, "needs --eval-every"),
        ({"warm_start_steps": 2}, "needs --warm-start-column"),
        ({"lora_rank": 2, "lora_targets": "q_proj,v_prj"}, "'v_prj', which is no layer"),
        ({"eval_by": "level"}, "only ['answer']"),
    ],
)
def test_a_wrong_value_is_refused_before_the_first_step(settings, words):
    assert words in train(**settings).stderr
    assert not Path("run").exists()


EVERYTHING = USUAL | {
    "lr": 1e-2,
    "steps": 4,
    "eval_every": 2,
    "lr_schedule": "cosine",
    "warmup_steps": 1,
    "weight_decay": 0.1,
    "adam_betas": (0.8, 0.9),
    "mini_batches": 2,
    "updates_per_batch": 2,
    "top_p": 0.9,
    "keep_best": True,
    "warm_start_column": "answer",
    "warm_start_steps": 2,
    "loss_fn": lambda logp, old, ref, a, mask: (
        ((logp - ref) ** 2 - a[:, None] * logp) * mask
    ).mean(),
    "advantage_fn": lambda r: r - r.mean() + 0.01 * np.random.rand(*r.shape),
}


def test_resuming_is_exact_with_every_option_and_a_schedule_can_be_extended():
    grpo.train(**EVERYTHING | {"out": "whole"})
    grpo.train(**EVERYTHING, callbacks=[lambda line: line["step"] == 1])
    grpo.train(**EVERYTHING, resume=True, callbacks=[lambda line: line["step"] == 3])
    assert len(metrics()) == 3
    grpo.train(**EVERYTHING, resume=True)
    assert outcome("run") == outcome("whole")
    assert [line["lr"] for line in metrics()] == pytest.approx([0, 1e-2, 7.5e-3, 2.5e-3])
    grpo.train(**EVERYTHING | {"steps": 6}, resume=True, restart_schedule=True)
    assert [line["lr"] for line in metrics()[4:]] == pytest.approx([0, 1e-2])
