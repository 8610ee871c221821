"""An agent that returns a dict of rewards."""

import json
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

import grpo
from commands import metrics
from scripted import SETTINGS, digit, last_digit, train


def number(base_url):
    body = json.dumps({"messages": [{"role": "user", "content": "?"}]}).encode()
    with build_opener(ProxyHandler({})).open(f"{base_url}/chat/completions", body) as reply:
        return int(json.load(reply)["choices"][0]["message"]["content"])


def graded(base_url):
    found = number(base_url)
    return {"size": found, "style": 0.5, "skipped": None} | ({"odd": 10} if found % 2 else {})


def test_each_is_logged_and_their_sum_is_trained_on(speak):
    speak(digit)
    found = train(agent=graded, reward=last_digit, reward_weight=2, group_size=6)
    for sample in found:
        said = int(sample["completion"])
        assert sample["reward/agent"] == said + 0.5 + 10 * (said % 2)
        assert sample["reward"] == sample["reward/agent"] + 2 * (said < 5)
        assert (sample["reward/size"], sample.get("reward/odd")) == (said, 10 if said % 2 else None)
    (line,) = metrics("run")
    assert line["reward/size"] == pytest.approx(sum(s["reward/size"] for s in found) / 12)
    assert (line["reward/odd"], line["reward/skipped"], line["spread/style"]) == (10, None, 0)
    assert line["spread/odd"] > 0  # always 10, but only some earn it
    assert {"size", "style"} <= json.loads(Path("run/eval.json").read_text())["rewards"].keys()
    settings = SETTINGS | {"agent": graded, "out": None}
    assert "Reward size: mean" in str(grpo.doctor(**settings))
    assert "  style: 0.500" in str(grpo.evaluate(**settings))


@pytest.mark.parametrize(
    ("rewards", "settings", "words"),
    [
        ({"a": "1"}, {}, "The reward 'a' of agent returned '1'"),
        ({1: 1}, {}, "names, as text"),
        ({"agent": 1}, {}, "named 'agent'"),
        ({"last_digit": 1}, {"reward": last_digit}, "named 'last_digit'"),
        ({"a": 1}, {"method": "gdpo"}, "GDPO normalises"),
    ],
)
def test_what_cannot_be_honoured_is_refused(rewards, settings, words, speak):
    speak(digit)

    def agent(base_url):
        number(base_url)
        return rewards

    with pytest.raises(grpo.UserError, match=words):
        train(agent=agent, **settings)
