import contextlib
import json
import multiprocessing
import os
import random
import sqlite3
import threading
import time
from itertools import accumulate, groupby
from pathlib import Path

import numpy as np
import pytest
import torch

import grpo
from commands import metrics, outcome
from scripted import (
    call,
    digit,
    in_turn,
    is_first,
    last_digit,
    note,
    notes,
    results,
    train,
    warnings,
)


class Counter:
    built = 0

    def __init__(self):
        Counter.built += 1
        self._database = sqlite3.connect(":memory:")  # it works only on the thread that opened it

    def reset(self, **row):
        self.row, self.total, self.target = row, 0, random.randrange(1000)
        return f" Reach {self.target}."

    def add(self, amount: int):
        """Add to the total.

        Args:
            amount: How much.
        """
        (self.total,) = self._database.execute("select ? + ?", (self.total, amount)).fetchone()
        return self.total

    def get_reward(self):
        return self.total / 10


def add(context, rng):
    return call("add", amount=int(rng.integers(1, 9)))


@pytest.fixture(autouse=True)
def _adding_twice(speak):
    speak(in_turn(add, add, digit))


def test_each_episode_has_its_own_state_and_a_group_starts_alike():
    built, seen = Counter.built, []

    def from_state(prompts, environments, answer, **others):
        seen.extend(zip(prompts, [(e.row, e.target) for e in environments], answer, strict=True))
        return [environment.total for environment in environments]

    found = train(environment=Counter, reward=from_state, reward_weight=2, steps=2)
    for sample in found:
        total = int(results(sample)[-1])
        assert (sample["reward/from_state"], sample["reward/environment"]) == (total, total / 10)
        assert sample["reward"] == pytest.approx(2.1 * total)
    for prompt, (row, target), answer in seen:
        assert prompt == [{"role": "user", "content": f"{row['prompt']} Reach {target}."}]
        assert row == {"prompt": f"{answer - 1}?", "answer": answer}
    groups = [list(g) for _, g in groupby(found, lambda sample: (sample["step"], sample["group"]))]
    targets = [{sample["opening"][0]["content"].split()[-1] for sample in g} for g in groups]
    assert list(map(len, targets)) == [1] * 4
    assert len(set.union(*targets)) == 4
    assert Counter.built - built == 6


@pytest.mark.parametrize(
    "data",
    [None, [{"prompt": "Play."}] * 50, [{"n": n} for n in range(50)], [{"n": 1}, {"n": 2}] * 25],
)
def test_rows_with_one_prompt_or_none_are_tasks_of_their_own(data):
    found = train(environment=Counter, data=data, max_turns=2, prompts_per_step=20, group_size=2)
    verdict = json.loads(Path("run/eval.json").read_text())
    assert verdict["rows"] == (5 if data else 100)
    assert all(sample["reward"] > int(results(sample)[0]) / 10 for sample in found)  # the last move
    assert [key for key in found[0] if key.startswith("reward/")] == ["reward/environment"]


def test_a_column_chooses_among_several_and_async_methods_work():
    class Echo:
        async def reset(self, prompt):
            self.heard = 0

        async def add(self, amount: int):
            """Hear a number.

            Args:
                amount: The number.
            """
            self.heard += 1
            return "heard"

    data = [{"prompt": f"{n}?", "environment": "ab"[n % 2]} for n in range(10)]
    settings = {"environment": {"a": Counter, "b": Echo}, "reward": last_digit}
    for sample in train(**settings, data=data, prompts_per_step=4):
        echoed = int(sample["prompt"][0]) % 2
        assert (results(sample)[0] == "heard") == (sample["reward/environment"] is None) == echoed
    with pytest.raises(grpo.UserError, match=r"must name one of \['a', 'b'\]"):
        train(**settings, out="other")


def test_without_get_reward_the_usual_reward_applies():
    class Silent:
        reset, add, __init__ = Counter.reset, Counter.add, Counter.__init__

    assert "reward/number" in train(environment=Silent)[0]


@pytest.mark.parametrize("method", ["reset", "get_reward"])
@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: time.sleep(30)])
def test_a_failure_is_unscored_in_reset_and_ranks_last_after_a_reply(method, fault):
    class Flaky(Counter):
        def reset(self, **row):
            return fault() if method == "reset" and row["answer"] == 1 else super().reset(**row)

        def get_reward(self):
            return fault() if self.row["answer"] == 1 else super().get_reward()

    data = [{"prompt": f"{n}?", "answer": n} for n in range(3)]
    settings = {"data": data[:2], "eval_data": data[2:], "tool_timeout": 1, "group_size": 2}
    method_needs_all_rows = {"objective": {"entropy_quantile": 0.5}}
    found = train(environment=Flaky, reward=last_digit, **settings, **method_needs_all_rows)
    for sample in found:
        failed = sample["prompt"] == "1?"
        assert (sample["ending"] == "failed") == failed
        assert (sample["reward"] is None) == (failed and method == "reset")
    if method == "get_reward":
        rewards = [[s["reward"] for s in found if s["prompt"] == row] for row in ("1?", "0?")]
        assert max(rewards[0]) < min(rewards[1])
    assert "2 of 4 episodes failed" in warnings()
    assert f"row 2: Flaky.{method} raised" in warnings()
    assert metrics()[0]["grad_norm"] > 0


@pytest.mark.parametrize("isolation", ["process", "thread"])
def test_every_instance_is_closed_and_a_time_out_spoils_no_other(isolation):
    class Slow(Counter):
        def __init__(self):
            self._database = sqlite3.connect(":memory:", check_same_thread=isolation == "process")
            note("built")

        def add(self, amount: int):
            if os.path.exists("run/checkpoint") and is_first("hung"):
                time.sleep(30)
            return super().add(amount)

        add.__doc__ = Counter.add.__doc__

        def get_reward(self):
            return self._database.execute("select ?", (self.total,)).fetchone()[0]

        def close(self):
            note("closed")

    found = train(environment=Slow, tool_timeout=1, steps=2, tool_isolation=isolation)
    assert sorted(sample["tool_errors"] for sample in found) == [0] * 11 + [1]
    assert {sample["ending"] for sample in found} == {"finished"}
    assert notes().count("built") == notes().count("closed") == 7
    assert max(accumulate(1 if line == "built" else -1 for line in notes())) == 6


def test_resets_that_draw_random_numbers_run_side_by_side():
    barrier = multiprocessing.get_context("fork").Barrier(6)

    class Meeting(Counter):
        def reset(self, **row):
            if row["answer"] > 0:
                barrier.wait(20)
            return super().reset(**row) + f" {np.random.random()} {torch.rand(1).item()}"

    found = train(environment=Meeting, eval_data=[{"prompt": "held out", "answer": 0}])
    assert len({sample["opening"][0]["content"] for sample in found}) == 2


def test_a_reward_reaches_what_cannot_be_copied_out_of_an_environment():
    class Busy(Counter):
        async def doubled(self):
            return 2 * self.total

        _doubled, doubled = doubled, None

        def _refuse(self):
            raise Illegal("e4", "taken")

    async def reads(environments):
        assert all(isinstance(each, Busy) and not hasattr(each, "x") for each in environments)
        assert all("total" in vars(each) for each in environments)
        sevens = [[*each._database.execute("select 7")] for each in environments]
        assert sevens == [[(7,)]] * len(environments)
        with environments[0]._database, pytest.raises(Illegal, match="e4: taken") as raised:
            environments[0]._refuse()
        assert raised.value.move == "e4"
        return [await each._doubled() for each in environments]

    for sample in train(environment=Busy, reward=reads):
        assert sample["reward/reads"] == 2 * int(results(sample)[-1])


def test_instances_that_wait_for_a_place_in_a_pool_get_their_turn():
    pool = threading.Semaphore(2)

    class Pooled(Counter):
        def reset(self, **row):
            pool.acquire()
            return super().reset(**row)

        def get_reward(self):
            pool.release()
            return super().get_reward()

    settings = {"prompts_per_step": 1, "eval_data": [{"prompt": "a"}], "tool_timeout": 6}
    assert [sample["ending"] for sample in train(environment=Pooled, **settings)] == [
        "finished"
    ] * 3


class Illegal(Exception):
    def __init__(self, move, reason):
        super().__init__(f"{move}: {reason}")
        self.move = move


def test_an_environment_that_must_be_killed_fails_its_episode_alone():
    class Stubborn(Counter):
        def add(self, amount: int):
            if os.path.exists("run/checkpoint") and is_first("hung"):
                while True:
                    with contextlib.suppress(BaseException):
                        time.sleep(30)
            return super().add(amount)

        add.__doc__ = Counter.add.__doc__

    found = train(environment=Stubborn, tool_timeout=1)
    (failed,) = [sample for sample in found if sample["ending"] == "failed"]
    assert "no result within 1 seconds" in failed["failure"]
    assert failed["reward"] == min(sample["reward"] for sample in found)


def test_a_refill_whose_episodes_all_fail_does_not_stop_the_run():
    class Uneven(Counter):
        def get_reward(self):
            return 1 / (self.row["answer"] % 2) * self.total

    found = train(environment=Uneven, method="dapo", prompts_per_step=4)
    assert {sample["ending"] for sample in found} == {"finished", "failed"}


def test_a_reset_that_ignores_the_seed_is_warned_of():
    class Unseeded(Counter):
        def reset(self, **row):
            return super().reset(**row) + str(random.SystemRandom().random())

    train(environment=Unseeded)
    assert "began with different tasks" in warnings()


def test_resuming_is_exact():
    settings = {"environment": Counter, "reward": last_digit}
    train(**settings, steps=2, out="whole")
    train(**settings, steps=1, out="parts")
    train(**settings, steps=2, out="parts", resume=True)
    whole, parts = outcome("whole"), outcome("parts")
    assert [name for name in whole if whole[name] != parts[name]] == []


class NeedsSeed(Counter):
    def reset(self, seed):
        pass


class Unreadable(Counter):
    def reset(self):
        return 5


@pytest.mark.parametrize(
    ("environment", "words"),
    [
        (object, "needs a method reset"),
        (Counter(), "not an object of it"),
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (NeedsSeed, "missing a required argument: 'seed'"),
        (Unreadable, "must return text, an image or None"),
    ],
)
def test_an_environment_that_cannot_work_is_refused(environment, words):
    with pytest.raises(grpo.UserError, match=words):
        train(environment=environment)
