"""`--engine vllm`, with the fake as the `vllm` command."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import fake_vllm
import grpo
from commands import USUAL, metrics
from grpo.inference.vllm import launch

ROW_COUNT = 40
pytestmark = pytest.mark.usefixtures("workplace")


def command(monkeypatch, name, script):
    Path("bin").mkdir(exist_ok=True)
    Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
    Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")


def pids():
    return list(map(int, Path("vllm.pids").read_text().split()))


def all_end(pids):
    processes = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(pid))
    for _ in range(600):
        with suppress(psutil.NoSuchProcess):
            processes = [p for p in processes if p.is_running() and p.status() != "zombie"]
        if not processes:
            return True
        time.sleep(0.1)
    return False


def test_the_server_is_started_started_again_when_it_dies_and_stopped(monkeypatch):
    monkeypatch.setattr("grpo.inference.vllm.client.HEARTBEAT_SECONDS", 0.2)
    command(monkeypatch, "vllm", f'exec "{sys.executable}" "{fake_vllm.__file__}" "$@"')

    def kill(line):
        if line["step"] == 2:
            os.kill(pids()[0], signal.SIGKILL)

    settings = {"engine": "vllm", "lora_rank": 12, "temperature": 0.7, "callbacks": [kill]}
    grpo.train(**USUAL, **settings, engine_arg=["--max-model-len", "99"])
    assert [line["sampler_gap"] < 1e-4 for line in metrics()] == [True] * 3
    assert len(pids()) == 2
    assert all_end(pids())
    words = " ".join(json.loads(Path("run/vllm/0-0.log").read_text().splitlines()[0]))
    assert "--max-lora-rank 16" in words
    assert "--max-model-len 99 --host 127.0.0.1" in words


def test_a_server_that_cannot_start_shows_its_error(monkeypatch):
    command(monkeypatch, "vllm", 'echo "ValueError: no room"; seq 100; exit 3')
    with pytest.raises(grpo.UserError, match=r"(?s)stopped with the code 3.*ValueError: no room"):
        grpo.train(**USUAL, engine="vllm")


def test_a_server_that_never_answers_is_stopped_with_its_children(monkeypatch):
    command(monkeypatch, "vllm", "sleep 600 & echo $$ $! > vllm.pids; wait")
    with pytest.raises(grpo.UserError, match="did not start within"):
        grpo.train(**USUAL, engine="vllm", engine_timeout=2)
    assert all_end(pids())


def test_the_server_ends_with_a_trainer_that_is_killed(monkeypatch):
    command(monkeypatch, "vllm", "env > env.txt; sleep 600 & echo $$ $! > vllm.pids; echo; wait")
    monkeypatch.setenv("MASTER_PORT", "1")
    script = """
import os, pathlib, time
from grpo.inference.vllm.launch import VllmProcess
server = VllmProcess(["tiny"], {}, "key", log := pathlib.Path("log"))
while not log.read_text().endswith("\\n\\n"):
    time.sleep(0.01)
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert len(pids()) == 2
    assert all_end(pids())
    assert "MASTER_PORT" not in Path("env.txt").read_text()


def test_servers_take_the_gpus_that_neither_train_nor_are_in_use(monkeypatch):
    rows = [f"GPU-{n}, {10 if n == 3 else 80000}, 81000" for n in range(7)]
    command(monkeypatch, "nvidia-smi", "".join(f"echo '{row}'\n" for row in rows))
    monkeypatch.setattr("torch.cuda.device_count", lambda: 6)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda n: SimpleNamespace(uuid=n))
    free = launch.free_gpus(taken=2)
    assert launch.gpu_groups(free, []) == [["GPU-2"], ["GPU-4"], ["GPU-5"]]
    for words in (["--tensor-parallel-size=2"], ["-tp", "2"]):
        assert launch.gpu_groups(free, words) == [["GPU-2", "GPU-4"]]
    with pytest.raises(grpo.UserError, match="needs 4 free GPUs"):
        launch.gpu_groups(free, ["-tp", "2", "-dp=2"])
