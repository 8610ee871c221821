import os
import re
from pathlib import Path

import pytest

import grpo
from commands import USUAL, invoke
from tiny import save_tiny, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("workplace")


def doctor(**settings):
    return invoke("doctor", **USUAL | settings)


def test_a_sound_run_gets_its_figures_and_nothing_is_written():
    files = set(os.listdir())
    result = doctor(reward=["rewards.py:even_rows", "rewards.py:constant"])
    assert result.exit_code == 0
    assert 3 < int(re.search(r"Groups with a signal: (\d+) of 16", result.stdout)[1]) < 13
    assert "Reward constant: mean 0.35, spread within groups 0\n" in result.stdout
    assert "Problem: The reward constant never varies" in result.stdout
    assert float(re.search(r"Engine and learner: (\S+) apart", result.stdout)[1]) < 1e-5
    assert re.search(r"Estimated time: \d.*\nEstimated memory: about \d", result.stdout)
    assert set(os.listdir()) - {"__pycache__"} == files


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"reward": "rewards.py:constant"}, "No group carries a signal"),
        ({"reward": "rewards.py:constant", "method": "dapo"}, "No group carries a signal"),
        ({"reward": "rewards.py:unscored"}, "100% of answers have no reward"),
        ({"reward_weight": 0}, "No group carries a signal"),
        ({"lr": 0}, "--lr is 0"),
        ({"model": "endless", "method": "dapo", "reward": "ids.py:ids"}, "--max-new-tokens"),
    ],
)
def test_a_run_that_cannot_learn_exits_with_the_cause(settings, words):
    save_tiny("endless", vocab_size=20_000, initializer_range=0.02)
    Path("ids.py").write_text("def ids(completion_ids): return list(map(sum, completion_ids))")
    result = doctor(max_new_tokens=1, group_size=2, **settings)
    assert result.exit_code == 1
    assert words in result.stdout
    assert result.stdout.endswith("This run cannot learn as it is.\n")


@pytest.mark.parametrize(
    ("part", "status"), [("run.setup.free_bytes", 0), ("models.options.device_bytes", 1)]
)
def test_too_little_memory_is_a_problem_and_fatal_below_the_weights(monkeypatch, part, status):
    monkeypatch.setattr(f"grpo.{part}", lambda device: 10**8)
    result = doctor()
    assert result.exit_code == status
    assert "smaller --model" in result.output


def test_it_changes_no_weight():
    model = tiny_model()
    assert grpo.doctor(**USUAL | {"model": model, "tokenizer": tiny_tokenizer(), "lr": 1}).can_learn
    for parameter, start in zip(model.parameters(), tiny_model().parameters(), strict=True):
        assert parameter.equal(start)
        assert parameter.grad is None


@pytest.mark.parametrize(
    ("weights", "conclusion"),
    [
        ([1, 1], "Rewards that can: digits. Rewards that cannot, as they are: constant.\n"),
        ([0, 1], "This run can learn.\n"),  # a reward of weight 0 is only watched
    ],
)
def test_it_says_which_rewards_can_be_learned(weights, conclusion):
    result = doctor(reward=["rewards.py:constant", "rewards.py:digits"], reward_weight=weights)
    assert result.stdout.endswith(conclusion)
    assert ("This run can learn" in result.stdout) == (weights[0] == 0)
