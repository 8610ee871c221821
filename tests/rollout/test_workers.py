"""Users' code cannot freeze or corrupt a run, and what it changes is not lost."""

import argparse
import asyncio
import atexit
import collections
import contextlib
import csv
import ctypes
import dataclasses
import importlib
import itertools
import os
import pickle
import random
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grpo
from grpo.rollout.host import CallError
from grpo.rollout.workers import Workers
from grpo.utils import aio
from scripted import call, digit, in_turn, last_digit, note, notes, results, samples, train
from scripted import warnings as warned


def invoke(host, function):
    return host.invoke("it", function)


@pytest.fixture
def run():
    """Calls a function once in each of `count` workers. A CallError is given as its text."""
    with contextlib.ExitStack() as stack:

        def run(function, count=1, timeout=20, rounds=1):
            workers = run.workers = Workers([function], [], timeout, isolated=True)
            stack.callback(workers.close)

            async def once(index):
                try:
                    return await workers.call(workers[index], "it", invoke, function)
                except CallError as error:
                    return error.for_model

            return [x for _ in range(rounds) for x in aio.run(aio.gather(map(once, range(count))))]

        yield run


def have_ended(pids):
    def is_running(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 20
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(is_running, pids))


def swallows_everything():
    while True:
        with contextlib.suppress(BaseException):
            time.sleep(30)


def leaves_children():
    note(subprocess.Popen(["sleep", "300"], start_new_session=True).pid)
    subprocess.run("sleep 300 & echo $! >> notes.txt; wait", shell=True)


async def blocks_its_loop():
    time.sleep(300)


@pytest.mark.parametrize(
    "hang",
    [
        lambda: eval("9**9**9"),
        lambda: re.match(r"(a+)+$", "a" * 60 + "b"),
        lambda: sum(range(10**13)),  # it never looks at a signal
        swallows_everything,
        leaves_children,
        blocks_its_loop,
    ],
)
def test_any_call_is_stopped_and_leaves_nothing_running(hang, run):
    found = run(lambda: note(os.getpid()) or hang(), count=2, timeout=0.5)
    assert found == ["It gave no result within 0.5 seconds."] * 2
    assert have_ended(notes())


@pytest.mark.parametrize("crash", [partial(os._exit, 3), partial(ctypes.string_at, 0)])
def test_a_crash_is_that_calls_error_and_the_next_gets_a_new_process(crash, run):
    def crashes_once():
        import faulthandler

        faulthandler.disable()
        return "again" if os.path.exists("notes.txt") else note("") or crash()

    assert run(crashes_once, rounds=2) == ["Its process crashed, or was killed.", "again"]


def spin(seconds):
    start = time.process_time()
    while time.process_time() - start < seconds:
        pass


@pytest.mark.parametrize("block", [time.sleep, spin])
def test_waiting_for_other_episodes_or_for_a_core_is_not_counted(block, run):
    async def blocks():
        block(0.15)

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert run(blocks, count=16, timeout=1) == [None] * 16
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize(
    "ending",
    [
        lambda: signal.signal(signal.SIGALRM, signal.SIG_IGN) and "done",
        lambda: "error: signal only works in main thread",
    ],
)
def test_a_call_runs_exactly_once(ending, speak):
    def move(to: str):
        """Move.

        Args:
            to: Where.
        """
        note(to)
        return ending()

    speak(in_turn(call("move", to="a"), digit))
    found = train(tools=move, reward=last_digit, eval_data=[{"prompt": "a"}])
    assert not any(sample["tool_errors"] for sample in found)
    assert len(notes()) == len(found) + 3  # the held-out row: before, after, and before again


CALLS, TOTAL, BY_KEY = [], 0, {"seen": set()}


class Tally:
    count = 0

    def __init__(self):
        self.lock, self.latest = threading.Lock(), None

    def add(self, key):
        with self.lock:
            type(self).count += 1
            self.latest = key


TALLY = Tally()


def remember(key, earlier=[]):  # noqa: B006
    global TOTAL
    TOTAL += 1
    earlier.append(key)
    CALLS.extend(each for each in [key])
    BY_KEY["seen"].add(key)
    BY_KEY.setdefault("lists", {}).setdefault(key, []).append(TOTAL)
    TALLY.add(key)


def test_rewards_and_the_caller_see_what_tools_wrote_and_tools_what_callbacks_wrote(speak):
    level, database = "easy", sqlite3.connect(":memory:")
    database.execute("create table calls (key)")

    def look(key: str):
        """Look.

        Args:
            key: A key.
        """
        remember(key)
        database.execute("insert into calls values (?)", [key])
        return level

    def recorded(completions):
        keys = [m[0]["tool_calls"][0]["function"]["arguments"]["key"] for m in completions]
        stored = {key for (key,) in database.execute("select key from calls")}
        return [key in CALLS and key in BY_KEY["seen"] and key in stored for key in keys]

    def harder(metrics):
        nonlocal level
        level = "hard"

    speak(in_turn(lambda _, rng: call("look", key=str(rng.integers(4))), digit))
    found = train(tools=look, reward=[recorded, last_digit], callbacks=harder, steps=2)
    assert [results(sample)[0] for sample in found] == ["easy"] * 6 + ["hard"] * 6
    assert {sample["reward/recorded"] for sample in found} == {1}
    assert TOTAL == len(CALLS) == Tally.count == len(remember.__defaults__[0]) == 12 + 3 * 2
    assert database.execute("select count(*) from calls").fetchone() == (TOTAL,)
    assert sorted(n for each in BY_KEY["lists"].values() for n in each) == [*range(1, TOTAL + 1)]
    assert TALLY.latest == CALLS[-1]
    assert "own copy" not in warned()


def test_each_call_sees_what_the_one_before_it_left(run):
    tickets, numbers, table = [], itertools.count(), np.zeros(2)
    names = {"tickets": tickets}

    def takes():
        tickets.append("one more")
        table[0] += 1
        return len(names["tickets"]), next(numbers) + 1, table[0]

    assert sorted(run(takes, count=4, rounds=2)) == [(n, n, n) for n in range(1, 9)]
    assert (len(tickets), table[0], next(numbers)) == (8, 8, 8)


@dataclasses.dataclass
class Settings:
    level: int = 1
    calls: int = 0


class Holder:
    def __init__(self, settings):
        self.settings = settings

    def __call__(self):
        self.settings.calls += 1
        return self.settings.level


@pytest.mark.parametrize("kind", [Settings, argparse.Namespace, types.SimpleNamespace])
@pytest.mark.parametrize("wrap", [Holder, lambda x: partial(lambda y: Holder(y)(), x)])
def test_an_object_is_changed_in_place_under_whatever_name(kind, wrap, run):
    settings = kind(level=1, calls=0)
    assert run(function := wrap(settings), count=2) == [1, 1]
    settings.level = 5
    assert aio.run(run.workers.call(run.workers[1], "it", invoke, function)) == 5
    assert settings.calls == 3


@dataclasses.dataclass(frozen=True)
class Frozen:
    name: str
    seen: list = dataclasses.field(default_factory=list, compare=False)


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0

    def bump(self):
        self.count += 1
        return self.count


class Order(pydantic.BaseModel):
    number: int
    _reads: int = 0


class Client:
    def __init__(self):
        self.lock, self.pid = threading.Lock(), os.getpid()


def uses_frozen():
    first, by_key = Frozen("a"), {}
    return lambda: (
        first.seen.append(by_key.setdefault(Frozen(str(len(first.seen) % 2)), 0))
        or (len(first.seen), len(by_key))
    )


def uses_pydantic():
    orders = []

    def tool():
        orders.append(Order(number=len(orders)))
        orders[0].number += 1
        orders[0]._reads += 1
        return orders[0].model_copy().number, orders[0]._reads

    return tool


def uses_order():
    servers = collections.OrderedDict.fromkeys("abc")
    return lambda: servers.move_to_end(first := next(iter(servers))) or first


@pytest.mark.parametrize(
    "make",
    [
        *(uses_frozen, uses_pydantic, uses_order, lambda: Slotted().bump),
        lambda: partial(lambda rng: int(rng.integers(99)), np.random.default_rng(0)),
        lambda: (lambda letters: lambda: next(letters))(itertools.cycle("abcd")),
        lambda: (lambda rng: lambda: rng.randrange(99))(random.Random(0)),
    ],
)
def test_objects_of_many_kinds_behave_as_in_one_process(make, run, capsys):
    alone = make()
    assert sorted(run(make(), count=3, rounds=2)) == sorted(alone() for _ in range(6))
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("make", [Client, partial(sqlite3.connect, ":memory:")])
def test_what_is_made_at_first_use_and_cannot_be_copied_stays_in_its_process(make, run):
    held, calls = None, 0

    def tool():
        nonlocal held, calls
        held, calls = held or note("made") or make(), calls + 1
        return bool(
            held.lock if make is Client else held.execute("create table if not exists t (a)")
        )

    assert run(tool, count=2, rounds=3) == [True] * 6
    assert (notes(), held, calls) == (["made"] * 2, None, 6)


def test_giving_a_name_another_object_leaves_the_first_as_it_was(run):
    tasks = [{"n": n} for n in range(3)]
    state = {"current": tasks[0]}

    def moves_on():
        state["current"] = tasks[state["current"]["n"] + 1]

    run(moves_on, count=2)
    assert tasks == [{"n": n} for n in range(3)]
    assert state["current"] is tasks[2]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 7), st.integers(0, 99)), max_size=25))
@settings(max_examples=12)
def test_any_changes_from_any_process_give_what_one_process_gets(moves):
    def apply(root, kind, choice):
        reached = [root]
        for each in reached:
            items = each.values() if isinstance(each, dict) else each
            reached += [
                x for x in items if type(x) in (list, dict) and id(x) not in map(id, reached)
            ]
        target, other = reached[choice % len(reached)], reached[choice // 10 % len(reached)]
        value = [choice, [], {}, other, (other, choice), {choice}][kind % 6]
        if kind > 5 and target:
            target.pop(next(iter(target)) if isinstance(target, dict) else 0)
        else:
            target.update({choice % 3: value}) if isinstance(target, dict) else target.append(value)

    shared, alone = {"start": []}, {"start": []}
    function = partial(apply, shared)
    with contextlib.closing(Workers([function], [], 20, isolated=True)) as workers:
        for index, *move in moves:
            apply(alone, *move)
            if index:
                aio.run(workers.call(workers[index], "it", invoke, partial(function, *move)))
            else:
                function(*move)
    assert pickle.dumps(shared) == pickle.dumps(alone)  # with what has two names


def test_a_submodule_is_shared_and_one_that_is_imported_late_is_named(run, monkeypatch, capsys):
    Path("mine").mkdir()
    for name in ("mine/state.py", "late.py"):
        Path(name).write_text("CALLS = []")
    Path("own_tool.py").write_text(
        "import mine.state\ndef tool():\n    import late\n    mine.state.CALLS.append(1)"
    )
    monkeypatch.syspath_prepend(os.getcwd())
    run(importlib.import_module("own_tool").tool, count=2)
    assert sys.modules["mine.state"].CALLS == [1, 1]
    assert "imports late as it runs" in capsys.readouterr().err


def test_the_global_generators_are_each_workers_own_and_repeat_after_a_seed(run):
    from random import random as draw

    found = []
    for _ in range(2):
        random.seed(0)
        found.append(run(lambda: (draw(), np.random.random()), count=3))
    assert found[0] == found[1]
    assert len({number for pair in found[0] for number in pair}) == 6
    assert run.workers._takes_turns == {"it": False}


def test_a_pool_of_threads_works_and_a_running_thread_is_refused(run):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert run(lambda: pool.submit(abs, -5).result(), timeout=10) == [5]
        thread = pool.submit(threading.current_thread).result()
        with pytest.raises(grpo.UserError, match="thread runs on a thread"):
            run(lambda: thread.name)


def test_exit_handlers_run_and_what_was_detached_ends_with_the_workers(run):
    def starts():
        atexit.register(note, 0)
        subprocess.run("sleep 300 & echo $! > pid", shell=True, start_new_session=True)

    run(starts)
    run.workers.close()
    assert notes() == ["0"]
    assert have_ended([Path("pid").read_text()])


def test_each_worker_has_its_own_position_in_a_file(run):
    Path("lines").write_text("".join(f"{n:9999}\n" for n in range(9)))
    with open("lines") as file:
        found = run(lambda: int(file.readline()), count=3, rounds=3)
    assert found == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_a_change_that_cannot_be_copied_or_meets_another_is_named(run, capsys):
    client, best = None, 0

    def changes():
        nonlocal client, best
        client = threading.Event()
        if os.path.exists("notes.txt"):  # so its first call does not show it
            note("")
            while len(notes()) < 3:
                time.sleep(0.01)
            best = os.getpid()
        note("")

    run(changes, count=3)
    said = capsys.readouterr().err
    assert "a change to client," in said
    assert "a change to best," in said


def test_what_each_process_has_for_itself_is_named_and_shares_no_connection(run):
    ours, theirs = socket.socketpair()
    table = list(range(10**6))
    with ours, theirs:
        (said,) = run(lambda: ours.send(bytes(table[:1])))
    assert "Broken pipe" in said
    assert "own copy of ours, table." in run.workers.warnings[0]


def test_a_file_that_is_held_open_gets_each_line_once(run):
    with open("notes.txt", "a") as file:
        print("before", file=file)
        writer = csv.writer(file)
        run(lambda: writer.writerow(["line"]), count=3)
    assert notes() == ["before", "line", "line", "line"]


@pytest.mark.parametrize(
    ("kind", "most"),
    [(threading.Lock, 1), (threading.RLock, 1), (partial(asyncio.Semaphore, 2), 2)],
)
def test_a_lock_holds_across_the_processes(kind, most, run):
    lock = kind()

    async def guarded():
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(lock) if most > 1 else stack.enter_context(lock)
            note(1)
            time.sleep(0.05)
            note(-1)

    assert run(guarded, count=6) == [None] * 6
    assert max(sum(map(int, notes()[:end])) for end in range(13)) <= most
    assert not run.workers.warnings


def test_a_worker_that_is_killed_gives_its_lock_back(run):
    lock = threading.Lock()

    def hangs_once():
        with lock:
            return "free" if os.path.exists("notes.txt") else note("") or swallows_everything()

    assert run(hangs_once, timeout=0.5, rounds=2)[1] == "free"


def test_ctrl_c_saves_while_a_tool_holds_its_interpreter(speak):
    trainer = os.getpid()

    def look(key: str):
        """Look.

        Args:
            key: A key.
        """
        if os.path.exists("run/metrics.jsonl"):
            note(os.getpid())
            if len(notes()) == 2:
                os.kill(trainer, signal.SIGINT)
            return sum(range(10**13))

    speak(in_turn(call("look", key="a"), digit))
    with pytest.raises(KeyboardInterrupt):
        train(tools=look, reward=last_digit, steps=3, group_size=2, prompts_per_step=1)
    assert os.path.isdir("run/checkpoint/step-1")
    assert len(samples()) == 2
    assert have_ended(notes())


KILLED = """
import os, signal
from grpo.rollout.workers import Workers
from grpo.utils import aio

class Box:
    def close(self):
        open("closed", "w")

def hang(host):
    host.environment = Box()
    open("notes.txt", "w").write(str(os.getpid()))
    os.kill(TRAINER, signal.SIGKILL)
    host.invoke("it", lambda: eval("9**9**9"))

TRAINER = os.getpid()
workers = Workers([hang], [], 60, isolated=True)
aio.run(workers.call(workers[0], "it", hang))
"""


def test_when_the_trainer_is_killed_environments_are_closed_and_workers_end():
    Path("killed.py").write_text(KILLED)
    assert subprocess.run([sys.executable, "killed.py"]).returncode == -signal.SIGKILL
    assert have_ended(notes())
    assert os.path.exists("closed")


def test_a_job_that_is_refused_leaves_no_process():
    before = psutil.Process().children(recursive=True)
    with pytest.raises(grpo.UserError, match="Unknown reward"):
        train(agent=lambda base_url: 0, reward="none such")
    assert psutil.Process().children(recursive=True) == before
