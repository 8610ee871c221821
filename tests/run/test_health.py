from pathlib import Path

import pytest

from commands import train
from grpo.run.health import constant_answer, problems_after
from tiny import episode, group, read_jsonl

HEALTHY = {
    **{"step": 9, "tied_fraction": 0.5, "truncated_fraction": 0.2, "unscored_fraction": 0},
    **{"reward/r": 0.5, "spread/r": 0.3, "entropy": 1.5, "answer_tokens": 40, "kl": 0.02},
    **{"trained_tokens": 99, "skipped_updates": 0, "sampler_gap": 1e-5},
}


@pytest.mark.parametrize(
    ("change", "lasting", "words"),
    [
        ({"tied_fraction": 1}, 5, "No group carries a signal"),
        ({"tied_fraction": 0.95}, 5, "Only 5% of groups"),
        ({"truncated_fraction": 0.8}, 5, "80% of answers are truncated"),
        ({"unscored_fraction": 0.6}, 5, "60% of answers have no reward"),
        ({"entropy": 0.01}, 3, "Entropy has collapsed from 1.50 to 0.01"),
        ({"answer_tokens": 90}, 3, "grown from 40 to 90 tokens"),
        ({"kl": 3.0}, 1, "KL spiked from 0.020 to 3.00 at step 9"),
        ({"skipped_updates": 1}, 1, "Step 9 had a gradient that is not finite"),
        ({"sampler_gap": 0.5}, 1, "differ by 0.50"),
        ({"stale_gap": 0.5}, 1, "a lower --max-staleness"),
    ],
)
def test_each_problem_has_its_warning_once_it_has_lasted(change, lasting, words):
    history = [HEALTHY] * 6 + [HEALTHY | change] * lasting
    (message,) = problems_after(history).values()
    assert words in message
    assert message not in problems_after(history[:-1]).values()
    assert not problems_after(history[:6])


@pytest.mark.parametrize(
    "outage",
    [
        {"logged/failed/judge": 1, "unscored_fraction": 1},
        {"logged/failed/judge": 1},  # beside another reward
        {"logged/failed/r": 1, "unscored_fraction": 1},
        {"failed_fraction": 0.9, "unscored_fraction": 0.9},
    ],
)
def test_an_outage_gets_no_advice_on_how_to_score(outage):
    lost = HEALTHY | {"tied_fraction": 1, "reward/r": None, "spread/r": None} | outage
    problems = problems_after([lost] * 5)
    assert [kind for kind in problems if not kind.startswith("logged/")] == ["lost"]
    assert "low score" not in str(problems)


def test_a_slow_rise_in_kl_and_a_mastered_reward_are_no_faults():
    history = [HEALTHY | {"kl": step / 10, "spread/r": float(step < 3)} for step in range(30)]
    assert not any(problems_after(history[:n]) for n in range(1, 31))


@pytest.mark.usefixtures("workplace")
def test_a_reward_that_never_varies_is_named_once():
    result = train(reward=["rewards.py:digits", "rewards.py:constant"], steps=8)
    assert result.stderr.count("The reward constant never varies") == 1
    assert "digits never varies" not in result.stderr
    (logged,) = [w for w in read_jsonl(Path("run/warnings.jsonl")) if "never" in w["message"]]
    assert logged["step"] == 5
    assert "The reward constant never varies" in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("answers", "warns"),
    [
        ({("Yes", 1): 7, (" Yes\n", 0): 21, ("No", 1): 2}, True),
        ({("Yes", 1): 22, ("Yes", 0): 8}, True),
        ({("Yes", 1): 27, ("Yes", 0): 1, ("No", 1): 2}, False),  # the label is just common
        ({("Yes", 1): 10, ("Yes", 0): 10, ("No", 1): 10}, False),
        ({("Yes", 1): 2, ("Yes", 0): 2, ("Yes", None): 20}, False),
    ],
)
def test_one_answer_to_every_prompt_is_told_from_a_common_label(answers, warns):
    held_out = [
        group([reward], [episode([1], [2], text)])
        for (text, reward), count in answers.items()
        for _ in range(count)
    ]
    assert ("of the 30 held-out answers are 'Yes'" in (constant_answer(held_out) or "")) == warns
