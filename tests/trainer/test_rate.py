"""The default learning rate, a schedule that is extended, and a run that has collapsed."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import grpo
from commands import USUAL, metrics, outcome
from grpo.run import setup
from grpo.run.health import collapse
from grpo.trainer.learner import MAX_KL, TrustRegion
from grpo.trainer.optimizer import take_back

pytestmark = pytest.mark.usefixtures("workplace")
ROW_COUNT = 40


@pytest.fixture
def _too_high_a_default(monkeypatch):
    monkeypatch.setattr(setup, "FULL_LR", 0.3)
    monkeypatch.setattr(setup, "LORA_LR", 0.3)


def rates(run="run"):
    return [line["lr"] for line in metrics(run)]


@pytest.mark.usefixtures("_too_high_a_default")
@pytest.mark.parametrize("more", [{}, {"lora_rank": 2}, {"beta": 0, "mini_batches": 2}])
def test_the_default_rate_keeps_each_update_small_and_resumes_exactly(more):
    grpo.train(**USUAL | more)
    assert all(0 < line["update_kl"] <= MAX_KL for line in metrics())
    assert max(rates()) < 0.1
    grpo.train(**USUAL | more | {"out": "parts", "steps": 2})
    grpo.train(out="parts", steps=3, resume=True)
    assert outcome("parts") == outcome("run")


@pytest.mark.usefixtures("_too_high_a_default")
def test_a_shortened_update_is_that_of_the_logged_rate_and_a_given_rate_is_honoured():
    grpo.train(**USUAL | {"steps": 1})
    grpo.train(**USUAL | {"steps": 1, "out": "plain"}, lr=rates()[0])
    ours, plain = (load_file(f"{run}/model/model.safetensors") for run in ("run", "plain"))
    torch.testing.assert_close(ours, plain, atol=1e-6, rtol=0)
    grpo.train(**USUAL | {"out": "given"}, lr=0.3)
    assert rates("given") == [0.3] * 3
    assert metrics("given")[1]["kl"] > 3 * MAX_KL


@pytest.mark.parametrize("decay", [0, 0.1])
def test_taking_back_part_of_a_step_equals_a_step_at_a_lower_rate(decay):
    def weight_after(last_rate, share):
        generator = torch.Generator().manual_seed(0)
        weight = torch.nn.Parameter(torch.randn(50, generator=generator).double())
        optimizer = torch.optim.AdamW([weight], weight_decay=decay)
        for optimizer.param_groups[0]["lr"] in (1e-3, 1e-3, last_rate):
            weight.grad = torch.randn(50, generator=generator).double()
            optimizer.step()
        take_back(optimizer, share)
        return weight

    torch.testing.assert_close(weight_after(1e-3, 0.75), weight_after(2.5e-4, 0), atol=1e-6, rtol=0)


@given(st.floats(1e-6, 100), st.floats(1, 2))
def test_any_update_ends_within_the_limit_and_a_small_one_is_left_alone(whole_kl, power):
    region, taken = TrustRegion(), []
    kept, kl = region.enforce(lambda: whole_kl * (1 - sum(taken)) ** power, taken.append)
    assert kl <= MAX_KL
    assert kept == pytest.approx(1 - sum(taken))
    assert (kept == region.scale == 1) == (whole_kl <= MAX_KL)


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
@pytest.mark.parametrize("warmup", [0, 0.3])
def test_extending_a_run_never_raises_its_rate(schedule, warmup):
    settings = USUAL | {"lr": 1e-3, "lr_schedule": schedule, "warmup_steps": warmup, "steps": 4}
    grpo.train(**settings, prompts_per_step=1)
    grpo.train(out="run", steps=9, resume=True, callbacks=lambda line: line["step"] == 6)
    grpo.train(out="run", resume=True)
    assert "add --restart-schedule" in Path("run/warnings.jsonl").read_text()
    later = rates()[3:]
    assert len(later) == 6
    assert all(0 < after < before for before, after in pairwise(later))


def test_a_spent_schedule_is_extended_only_by_a_restart():
    grpo.train(**USUAL | {"steps": 16}, lr=1e-3, lr_schedule="cosine", prompts_per_step=1)
    with pytest.raises(grpo.UserError, match=r"would learn nothing.*restart_schedule"):
        grpo.train(out="run", steps=18, resume=True)
    grpo.train(out="run", steps=18, resume=True, restart_schedule=True)
    assert rates()[16:] == pytest.approx([1e-3, 5e-4])


def history(*steps):
    return [{"reward": reward, "tied_fraction": tied} for reward, tied in steps]


def stops_at(lines):
    return [step for step in range(1, len(lines) + 1) if collapse(lines[:step], 4)]


def test_only_a_reward_that_has_fallen_and_stays_tied_is_a_collapse():
    assert stops_at(history((0.34, 0), (0.12, 0.5), *[(0, 1)] * 23)) == [7]
    assert not stops_at(history((0.34, 0), (0.8, 0.5), *[(1, 1)] * 23))
    assert not stops_at(history(*[(0, 1)] * 25))


@pytest.mark.parametrize("chance", [0.01, 0.05, 0.3])
def test_a_rare_reward_is_no_collapse(chance):
    hits = np.random.default_rng(0).binomial(4, chance, 400)
    assert not stops_at(history(*((count / 32, 1 - count / 4) for count in hits)))


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_collapsed_run_stops_and_says_why_unless_its_rows_may_be_in_order(shuffle):
    def falls(completions, trainer_state):
        return [n % 2 * (trainer_state.global_step < 2) for n in range(len(completions))]

    found = grpo.train(**USUAL | {"reward": falls, "steps": 9}, group_size=2, shuffle=shuffle)
    assert len(metrics()) == (7 if shuffle else 9)
    assert ("no reward was left" in str(found)) == shuffle
    assert ("has fallen to 0" in Path("run/warnings.jsonl").read_text()) == shuffle
    stopped_by = json.loads(Path("run/eval.json").read_text())["stopped_by"]
    assert stopped_by == ("collapse" if shuffle else None)


@pytest.mark.parametrize(
    ("more", "expected"),
    [({}, [1.5e-5, 1.5e-5 / 2, 1.5e-5 / 7**0.5, 5e-6, 5e-6]), ({"lora_rank": 2}, [5e-5] * 5)],
)
def test_the_default_rate_is_at_its_lasting_value_by_the_ninth_update(more, expected):
    grpo.train(**USUAL | more | {"steps": 2}, updates_per_batch=3, prompts_per_step=1)
    grpo.train(out="run", steps=5, resume=True)
    assert rates() == pytest.approx(expected)
