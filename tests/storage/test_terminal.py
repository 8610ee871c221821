"""Nothing that the terminal does costs a finished step."""

import errno
import io
import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

import grpo
from commands import REWARDS, USUAL, flags, metrics

pytestmark = pytest.mark.usefixtures("workplace")
ROW_COUNT = 40
PIPED = """
def piped(completions, trainer_state):
    print("a reward's own output", file=sys.stderr, flush=True)
    return digits(completions)

from grpo.trainer.learner import Learner
clip, calls = Learner.clip_gradient, []

def interrupted_in_the_third_update(learner):
    calls.append(1)
    if len(calls) == 3:
        print("now", flush=True)
        sys.stdin.read()  # until the reader has gone
        os.kill(os.getpid(), signal.SIGINT)
    return clip(learner)

Learner.clip_gradient = interrupted_in_the_third_update
"""


def assert_saved_at(step):
    assert os.listdir("run/checkpoint") == [f"step-{step}"]
    assert Path("run/model/model.safetensors").exists()
    assert Path("run/report.html").exists()
    assert len(metrics()) == step


def test_ctrl_c_in_an_update_saves_everything_though_it_also_ends_the_reader_of_the_output():
    Path("rewards.py").write_text(f"import sys\n{REWARDS}{PIPED}")
    settings = flags(USUAL | {"reward": "rewards.py:piped", "steps": 9})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, "-m", "grpo", "train", *settings], **pipes) as process:
        assert b"now\n" in process.stdout
        process.stdout.close()
        process.stdin.close()
    assert process.returncode == 130
    assert_saved_at(3)


@pytest.mark.parametrize("error", [errno.EPIPE, errno.EIO, errno.ENOSPC, errno.EAGAIN, "closed"])
@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_run_goes_on_when_its_output_fails(error, is_terminal, monkeypatch):
    class Failing(io.StringIO):
        def isatty(self):
            return is_terminal and super().isatty() is False  # which raises once it is closed

        def write(self, text):
            if "step 2/3" in self.getvalue():
                if error != "closed":
                    raise OSError(error, os.strerror(error))
                self.close()
            return super().write(text)

    monkeypatch.setattr(sys, "stderr", Failing())
    assert grpo.train(**USUAL).verdict
    assert_saved_at(3)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such signals")
@pytest.mark.parametrize("name", ["SIGHUP", "SIGQUIT"])
@pytest.mark.parametrize("ignored", [False, True], ids=["default", "as under nohup"])
def test_a_closed_terminal_stops_the_run_as_ctrl_c_does(name, ignored):
    def reward(completions, trainer_state):
        if trainer_state.global_step == 2:
            assert signal.getsignal(number) != signal.SIG_DFL  # which would end the tests
            signal.raise_signal(number)
        return list(map(len, completions))

    number = getattr(signal, name)
    before = signal.signal(number, signal.SIG_IGN if ignored else signal.SIG_DFL)
    try:
        with nullcontext() if ignored else pytest.raises(KeyboardInterrupt):
            grpo.train(**USUAL | {"reward": reward})
    finally:
        signal.signal(number, before)
    assert_saved_at(3 if ignored else 2)
