"""A user's own advantage, loss or subclass of Objective."""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import grpo
from commands import USUAL, invoke, metrics, train
from tiny import read_jsonl

pytestmark = pytest.mark.usefixtures("workplace")
ROW_COUNT = 40
SHORT = USUAL | {"steps": 2, "lr": 1e-3, "updates_per_batch": 2, "max_grad_norm": 0}
CODE = """
import torch

def usual(logp, old_logp, ref_logp, advantages, mask):
    ratio, a, gap = (logp - old_logp).exp(), advantages[:, None], ref_logp - logp
    each = 0.04 * (gap.exp() - gap - 1) - torch.minimum(ratio * a, ratio.clamp(0.8, 1.2) * a)
    return ((each * mask).sum(1) / mask.sum(1).clamp(min=1)).mean()

def unmasked(logp, old_logp, ref_logp, advantages, mask):
    return -((logp - old_logp).exp() * advantages[:, None]).mean()

def ranks(rewards):
    return rewards.argsort(1).argsort(1) - 3.5
"""


def norms(out, **settings):
    grpo.train(**SHORT | settings | {"out": out})
    return [line["grad_norm"] for line in metrics(out)]


@dataclass(frozen=True, kw_only=True)
class Scaled(grpo.Objective):
    scale: float = 3.0

    def loss(self, *arrays, **extras):
        return self.scale * super().loss(*arrays, **extras)


def test_the_usual_loss_as_a_function_trains_as_the_built_in_one_and_is_recorded():
    Path("mine.py").write_text(CODE)
    assert norms("own", loss_fn="mine.py:usual") == pytest.approx(norms("built-in"), rel=1e-4)
    header = json.loads(Path("own/run.json").read_text())
    assert (header["path"], list(header["method_code"])) == ("fast", ["loss_fn usual"])
    assert (
        "usual, and is now loss_fn unmasked"
        in invoke("train", out="own", resume=True, loss_fn="mine.py:unmasked").stderr
    )


def test_a_loss_that_joins_rows_sees_them_all_whatever_the_budget():
    shapes = set()

    def joined(logp, old_logp, ref_logp, advantages, mask):
        shapes.add(len(logp))
        return -((logp * mask).sum(1).softmax(0) * advantages).sum()

    assert norms("a", loss_fn=joined) == pytest.approx(
        norms("b", loss_fn=joined, memory_budget=1e-5), rel=1e-3
    )
    assert shapes == {32}


def test_a_subclass_s_loss_is_used_with_its_own_fields_and_with_the_entropy():
    one = {"steps": 1, "updates_per_batch": 1}
    (usual,) = norms("usual", objective={"entropy_coef": 0.5}, **one)
    scaled = Scaled(scale=2.0, entropy_coef=0.5)
    assert norms("run", objective=scaled, **one) == pytest.approx([2 * usual], rel=1e-4)
    assert "Scaled(scale=2.0)" in Path("run/report.html").read_text()
    with pytest.raises(grpo.UserError, match="Pass it again, as objective="):
        grpo.train(out="run", resume=True)
    with pytest.raises(grpo.UserError, match=r"scale=2.0\), and is now objective Scaled\(scale=3"):
        grpo.train(out="run", resume=True, objective=Scaled(entropy_coef=0.5))


def test_own_advantages_are_those_that_are_logged_and_a_missing_reward_gets_none():
    def first_missing(completions):
        return [len(text) if n % 8 else None for n, text in enumerate(completions)]

    class Shifted(grpo.Objective):
        def advantages(self, rewards):
            return np.nan_to_num(rewards + 1, nan=9)

    for out, own in {"a": {"advantage_fn": lambda r: r + 1}, "b": {"objective": Shifted()}}.items():
        grpo.train(**USUAL | own | {"out": out, "steps": 1, "reward": first_missing})
        for sample in read_jsonl(Path(out, "samples.jsonl")):
            assert sample["advantage"] == (0 if sample["reward"] is None else sample["reward"] + 1)


def test_at_beta_0_a_loss_gets_the_real_reference_if_it_needs_one():
    Path("mine.py").write_text(CODE)
    assert norms("a", loss_fn="mine.py:usual", beta=0) == pytest.approx(norms("b"), rel=1e-4)
    norms("c", loss_fn="mine.py:unmasked", beta=0)
    assert "kl" not in metrics("c")[0]


class OnlyAnalytic(grpo.Objective):
    def loss_and_grad(self, *arrays, **extras):
        return 0, 0


class FlatWeights(grpo.Objective):
    def weights(self, mask, **known):
        return mask


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"advantage_fn": lambda r: r.ravel()}, r"\(4, 8\), but it gives the shape \(32,\)"),
        ({"advantage_fn": lambda r: None}, "gives None"),
        ({"advantage_fn": lambda r: r / r.std(1, keepdims=True)}, "not finite"),
        ({"advantage_fn": lambda: 0}, "raised TypeError"),
        ({"advantage_fn": 3}, "Name a function"),
        ({"loss_fn": lambda logp, *_: logp}, r"gives the shape \(32, 5\)"),
        ({"loss_fn": lambda logp, *_: logp.sum().item()}, "gives float"),
        ({"loss_fn": lambda logp, *_: logp.detach().sum()}, "no gradient"),
        ({"loss_fn": lambda logp, *_: torch.ones(1, requires_grad=True)}, "no gradient"),
        ({"loss_fn": lambda logp, old, ref, *_: (logp - ref).square().sum()}, "no gradient"),
        ({"callbacks": [asyncio.sleep]}, "plain function"),
        ({"loss_fn": lambda logp, *_: logp.log().sqrt().sum()}, "no finite gradient"),
        ({"loss_fn": lambda logp, old, ref, a, mask: (logp * a).sum()}, "raised RuntimeError"),
        ({"loss_fn": lambda logp: logp.sum()}, "cannot be called"),
        ({"loss_fn": lambda *_: 0, "objective": Scaled()}, "both given"),
        ({"objective": OnlyAnalytic()}, "differentiates loss"),
        ({"objective": FlatWeights()}, r"\(N, L, 3\)"),
        ({"callbacks": [lambda: 0]}, r"f\(metrics\)"),
        ({"callbacks": ["print"]}, r"f\(metrics\)"),
    ],
)
def test_a_wrong_function_is_refused_before_the_model_loads(settings, words):
    with pytest.raises(grpo.UserError, match=words):
        grpo.train(**USUAL | settings | {"model": "./nowhere"})


def test_a_loss_with_the_wrong_sign_and_settings_that_it_replaces_are_warned_of():
    def gain(logp, old_logp, ref_logp, advantages, mask):
        return (logp * advantages[:, None] * mask).mean()

    grpo.train(**USUAL | {"steps": 1}, loss_fn=gain, beta=0.2, objective={"clip_high": 0.3})
    warned = Path("run/warnings.jsonl").read_text()
    assert "return its negative" in warned
    assert "no effect: clip_high, beta" in warned


def test_doctor_gives_an_advantage_function_whole_batches():
    assert grpo.doctor(**USUAL, advantage_fn=lambda r: r - r.mean(0)).can_learn
    assert "all 0" in grpo.doctor(**USUAL, advantage_fn=lambda r: 0 * r).problems[0]


def test_doctor_audits_the_loss():
    Path("mine.py").write_text(CODE)
    good = invoke("doctor", **USUAL, loss_fn="mine.py:usual", advantage_fn="mine.py:ranks")
    assert "Audit of --loss-fn: This is" in good.stdout
    *_, problem = grpo.doctor(**USUAL, loss_fn="mine.py:unmasked").problems
    assert "padding" in problem or "mask" in problem
    assert not train(loss_fn="mine.py:unmasked", advantage_fn="mine.py:ranks", steps=1).exit_code
