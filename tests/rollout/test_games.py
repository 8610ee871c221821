"""Classes with `reset` and `step`. tests/environments has the real libraries."""

import json
import random
from itertools import groupby
from pathlib import Path

import pytest

import grpo
from scripted import (
    TEMPLATE,
    call,
    digit,
    in_turn,
    last_digit,
    note,
    notes,
    results,
    train,
    warnings,
)


class Sum:
    """Say two digits. Each is its own reward."""

    def reset(self, *, seed=None):
        note(f"seed {seed}")
        self.said = []
        return f"Task {seed}.", {}

    def step(self, action):
        self.said.append(int(action))
        return f"Heard {action}.", int(action), len(self.said) == 2, False, {}

    def render(self):
        """No tool."""

    def close(self):
        note("closed")


class Arena:
    """TextArena's interface. Its observations repeat all that came before, also after a reset."""

    shown, rewards = "", None

    def reset(self, num_players, seed=None):
        assert num_players == 1
        self.shown += f"\nTask {random.Random(seed).random()}."
        self.said = []

    def get_observation(self):
        return 0, self.shown

    def step(self, action):
        self.said.append(int(action))
        self.shown += f"\n[Player] [{action}]\nHeard {action}."
        self.rewards = {0: -sum(self.said)} if len(self.said) == 2 else None
        return bool(self.rewards), {}

    def close(self):
        return self.rewards, {}


def said(sample):
    return [int(m["content"]) for m in sample["messages"] if m["role"] == "assistant"]


def openings(found):
    groups = groupby(found, lambda sample: (sample["step"], sample["group"]))
    return [{sample["opening"][0]["content"] for sample in group} for _, group in groups]


@pytest.fixture(autouse=True)
def _saying_digits(speak):
    speak(digit)


@pytest.mark.parametrize("isolation", ["process", "thread"])
def test_a_reply_is_an_action_and_the_rewards_add_up(isolation):
    found = train(environment=Sum, steps=2, max_turns=2, tool_isolation=isolation)
    for sample in found:
        first, second = said(sample)
        assert sample["messages"][1] == {"role": "user", "content": f"Heard {first}."}
        assert (sample["reward"], sample["ending"]) == (first + second, "finished")
        assert sample["opening"][0]["content"].startswith(f"{sample['prompt']}\n\nTask ")
    assert list(map(len, openings(found))) == [1] * 4
    trained = {text.split()[-1][:-1] for text in set.union(*openings(found))}
    held_out = {line.split()[1] for line in notes() if line != "closed"} - trained
    assert len(trained) == 4
    assert len(held_out) == json.loads(Path("run/eval.json").read_text())["rows"]
    assert {int(seed) % 2 for seed in trained} == {0} != {int(seed) % 2 for seed in held_out}
    assert notes().count("closed") == 6


@pytest.mark.parametrize(
    ("result", "turns", "ending"),
    [
        (("o", 0.5, False), 3, "max_turns"),
        (({"x": 1}, 0.5, False, {}), 3, "max_turns"),
        (("o", 0.5, True, {}), 1, "finished"),
        (("o", 0.5, False, True, {}), 1, "finished"),
        (("o", 0.5, False, True), 1, "finished"),
    ],
)
def test_each_form_of_result(result, turns, ending):
    class Fixed:
        async def reset(self, answer, seed):
            return f"{answer} {seed!r}"

        async def step(self, action):
            return result

    data = [{"answer": n, "seed": str(n + 1)} for n in range(10)]
    for sample in train(environment=Fixed, max_turns=3, data=data):
        assert (sample["turns"], sample["reward"], sample["ending"]) == (turns, turns / 2, ending)
        answer, seed = map(int, sample["opening"][0]["content"].split())
        assert seed == answer + 1
        assert turns == 1 or sample["messages"][1]["content"] == str(result[0])


def test_a_thought_is_no_part_of_the_action_and_a_cut_reply_is_played(speak):
    speak(in_turn("<think>1 or 2</think> 3", "0" * 29 + "45"))
    for sample in train(environment=Sum, max_new_tokens=30):
        assert sample["messages"][1]["content"] == "Heard 3."
        assert (sample["ending"], sample["reward"]) == ("length", 7)


def test_a_thought_in_the_models_own_marks_is_no_part_of_the_action(speak):
    speak(in_turn("<|START_THINKING|>1 or 2<|END_THINKING|>3"))
    found = train(environment=Sum, chat_template=TEMPLATE + "{# <|END_THINKING|> #}")
    assert {sample["reward"] for sample in found} == {6}


@pytest.mark.parametrize("stall", [call("hint"), "<tool_call>{</tool_call>"])
def test_it_does_not_pay_never_to_move(speak, stall):
    class Costly(Sum):
        def step(self, action):
            return "", -1, True, {}

    def hint():
        """Get a hint."""

    speak(lambda context, rng: stall if rng.random() < 0.5 else "1")
    found = train(environment=Costly, tool=[hint], max_turns=1, prompts_per_step=1, group_size=8)
    assert {(s["ending"], s["reward"]) for s in found} == {("finished", -1), ("max_turns", -2)}


def test_an_action_that_raises_ranks_last_and_a_service_that_is_down_does_not():
    class Fragile(Sum):
        def step(self, action):
            if action in "01":
                raise ValueError("No such move.")
            if action in "23":
                raise ConnectionError("It is down.")
            return "", -int(action), True, {}

    found = train(environment=Fragile, prompts_per_step=1, group_size=16)
    rewards = {kind: [s["reward"] for s in found if said(s)[0] // 2 == kind] for kind in range(5)}
    assert max(rewards[0]) < min(rewards[2] + rewards[3] + rewards[4])
    assert set(rewards[1]) == {None}


def test_a_game_may_have_tools_beside_it_and_a_reward_may_read_it(speak):
    def hint():
        """Get a hint."""
        return "nine"

    def last(environments, **others):
        return [environment.said[-1] for environment in environments]

    contexts = speak(in_turn(call("hint"), "1", "2"))
    for sample in train(environment=Sum, tool=[hint], reward=last):
        assert results(sample) == ["nine"]
        assert (sample["reward/environment"], sample["reward/last"]) == (3, 2)
    assert contexts


def test_textarena_is_built_for_each_episode_and_shows_only_what_is_new():
    found = train(environment=lambda: Arena(), data=None, eval_data=[{"n": 1}], steps=2)
    for sample in found:
        assert sample["opening"][0]["content"].count("Task") == 1
        assert sample["messages"][1]["content"] == f"Heard {said(sample)[0]}."
        assert sample["reward"] == -sum(said(sample))
    assert list(map(len, openings(found))) == [1] * 4
    assert len(set.union(*openings(found))) == 4


def test_a_textarena_game_that_is_not_over_does_not_beat_a_lost_one():
    class Long(Arena):
        def step(self, action):
            self.rewards = {0: -1} if action < "5" else None
            return bool(self.rewards), {}

    found = train(environment=Long, max_turns=1, prompts_per_step=1, group_size=8)
    assert {(s["ending"], s["reward"] < -1) for s in found} == {
        ("finished", False),
        ("max_turns", True),
    }
    assert "Raise --max-turns" in warnings()


class Documented:
    def reset(self):
        pass

    def step(self, move: str):
        """Make a move.

        Args:
            move: Which.
        """
        return "moved" if move == "a" else ("moved", 7, True, {})


class Rewarded(Documented):
    def get_reward(self):
        return 1


class Annotated(Documented):
    def step(self, move: str) -> tuple[str, float, bool, dict]:
        """Make a move.

        Args:
            move: Which.
        """
        return "moved", 7, True, {}


@pytest.mark.parametrize(("environment", "reward"), [(Rewarded, None), (Documented, last_digit)])
def test_a_documented_step_stays_a_tool(speak, environment, reward):
    speak(in_turn(call("step", move="a"), "1"))
    for sample in train(environment=environment, reward=reward):
        assert (results(sample), sample["reward"]) == (["moved"], 1)


@pytest.mark.parametrize(("environment", "reward"), [(Annotated, last_digit), (Documented, None)])
def test_a_documented_step_is_a_game_if_it_says_so_or_nothing_else_rewards(environment, reward):
    found = train(environment=environment, reward=reward, data=[{"n": n} for n in range(10)])
    assert {sample["reward/environment"] for sample in found} == {7}


class TwoPlayers(Arena):
    def reset(self, num_players, seed=None):
        assert num_players == 2


class NoResult(Sum):
    def step(self, action):
        return "moved"


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (TwoPlayers, "Choose a game for one player"),
        (NoResult, "NoResult.step returned 'moved'. A game's step returns"),
        (Documented, "annotate it with `-> tuple`"),
    ],
)
def test_refusals(speak, environment, message):
    speak(in_turn(call("step", move="b")))
    with pytest.raises(grpo.UserError, match=message):
        train(environment=environment, reward=last_digit)


def test_a_resumed_game_repeats_an_unbroken_one():
    whole = train(environment=Sum, steps=2, out="whole")
    train(environment=Sum, steps=1)
    assert train(environment=Sum, steps=2, resume=True) == whole
