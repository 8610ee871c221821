import asyncio
import os
import signal
import sys
import threading

import pytest

from grpo.errors import UserError
from grpo.records import Row, TrainerState
from grpo.rewards.calling import Rewards
from grpo.rewards.loading import load_rewards
from tiny import episode

ROWS = [Row("p", {}, "line 1"), Row("p", {}, "line 2")]


def scorer(*functions):
    rewards, episodes = Rewards(load_rewards(functions), ROWS), [episode([0], [1], t) for t in "1x"]
    return lambda: rewards.score(ROWS, episodes, TrainerState(0, 1, 0)).rewards[0]


def in_a_script(call):
    return call()


def in_a_notebook(call):
    async def cell():
        return call()

    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(cell())
    finally:
        loop.close()


def under_asyncio_run(call):
    async def main():
        return call()

    return asyncio.run(main())


everywhere = pytest.mark.parametrize("run", [in_a_script, in_a_notebook, under_asyncio_run])


@everywhere
def test_async_functions_run_together_on_one_lasting_loop(run):
    meeting = asyncio.Barrier(2)  # it binds to its first loop, as an HTTP client does

    async def first():
        await asyncio.wait_for(meeting.wait(), 10)
        return [1, 1]

    class Second:
        async def __call__(self):
            return [2 * value for value in await first()]

    score = scorer(first, lambda: [3, 3], Second())
    for _ in range(2):
        assert list(run(score).items()) == [("first", 1), ("<lambda>", 3), ("Second", 2)]


@everywhere
@pytest.mark.parametrize("fail", [int, sys.exit])
def test_an_async_function_that_raises_is_named_with_its_sample(run, fail):
    async def read(completions):
        return [1 if text == "1" else fail(text) for text in completions]

    with pytest.raises(UserError, match=r"read raised .*test_async.py.*answer to line 2: 'x'"):
        run(scorer(read))


def test_an_exit_in_a_task_of_its_own_is_the_functions_error():
    async def exits():
        sys.exit("bye")

    async def gathers():
        await asyncio.gather(exits())

    with pytest.raises(UserError, match="gathers raised SystemExit: bye"):
        scorer(gathers)()


def test_a_failure_leaves_no_coroutine_waiting():
    async def never(): ...

    coroutine = never()
    with pytest.raises(UserError, match="ZeroDivisionError"):
        scorer(lambda: coroutine, lambda: 1 / 0)()
    assert coroutine.cr_frame is None


@everywhere
def test_ctrl_c_stops_a_waiting_function(run):
    cancelled = threading.Event()

    async def waits():
        try:
            asyncio.get_running_loop().call_later(0.05, os.kill, os.getpid(), signal.SIGINT)
            await asyncio.sleep(30)
        except asyncio.CancelledError:
            cancelled.set()
            raise

    with pytest.raises(KeyboardInterrupt):
        run(scorer(waits))
    assert cancelled.wait(10)
