"""`vllm serve` as a process of ours: its settings, its devices, and starting and stopping it."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import torch

from grpo.errors import UserError

HOST = "127.0.0.1"
STOP_SECONDS = 10.0
MAX_RESTARTS = 3  # in a row, without its coming up
LOG_LINES = 12
FREE_SHARE = 0.95  # of a GPU's memory, for it to count as free
SHARED_GPU = 0.35  # vLLM's part of the only GPU
CPU_CACHE_BYTES = 2**30
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM allows
_PARALLEL = (
    *("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size"),
    *("-tp", "-pp", "-dp"),
)
# torchrun's would make the server's own torch.distributed join the trainer's.
_LAUNCHERS = ("RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")


def find_vllm() -> str:
    if not (program := shutil.which("vllm")):
        raise UserError(
            "--engine vllm needs the `vllm` command on the PATH. Install vLLM 0.36 or later in an "
            "environment of its own and add its bin folder, or pass a server's --engine-url."
        )
    return program


def new_api_key() -> str:
    return secrets.token_hex(16)


def free_gpus(taken: int) -> list[str]:
    """The UUIDs of the visible GPUs that nothing uses, past the first `taken`, which train."""
    visible = range(taken, torch.cuda.device_count())
    ours = [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in visible]
    # torch would make a context on each card to ask, and take memory there.
    query = [
        "nvidia-smi",
        "--query-gpu=uuid,memory.free,memory.total",
        "--format=csv,noheader,nounits",
    ]
    table = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    rows = [line.split(", ") for line in table.splitlines()]
    busy = {
        uuid for uuid, free, total in rows if free.isdigit() and int(free) < FREE_SHARE * int(total)
    }
    return [uuid for uuid in ours if uuid not in busy]


def gpu_groups(free: Sequence[str], arguments: Sequence[str]) -> list[list[str]]:
    """The GPUs of each server: one, or as many as its own parallelism takes."""
    words, size = [part for word in arguments for part in word.split("=", 1)], 1
    for name, value in pairwise(words):
        size *= int(value) if name.replace("_", "-") in _PARALLEL and value.isdigit() else 1
    if not (
        groups := [list(free[i : i + size]) for i in range(0, len(free) - size + 1, size or 1)]
    ):
        raise UserError(
            f"vLLM needs {size} free GPUs beside the trainer's, and there are {len(free)}. Lower "
            "torchrun's --nproc-per-node, or use --engine-url or --engine local."
        )
    return groups


def cpu_settings(threads: int) -> tuple[list[str], dict[str, str]]:
    """(arguments, environment). Left to itself, vLLM would take nearly all the memory."""
    memory = ["--kv-cache-memory-bytes", str(CPU_CACHE_BYTES), "--gpu-memory-utilization", "0.1"]
    environment = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return ["--enforce-eager", *memory], environment | {"OMP_NUM_THREADS": str(threads)}


def lora_arguments(rank: int, versions: int) -> list[str]:
    most = min(allowed for allowed in LORA_RANKS if allowed >= rank)
    return ["--enable-lora", "--max-lora-rank", str(most), "--max-loras", str(versions)]


class VllmProcess:
    def __init__(
        self, arguments: Sequence[str], environment: Mapping[str, str], api_key: str, log: Path
    ) -> None:
        """`arguments` begin with the model. Of two that clash, vLLM takes the later."""
        with socket.socket() as probe:
            probe.bind((HOST, 0))
            port = probe.getsockname()[1]
        model, *others = arguments
        self.url, self._log = f"http://{HOST}:{port}", log
        self._command = [find_vllm(), "serve", model, "--disable-uvicorn-access-log"]
        self._command += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
        self._command += [*others, "--host", HOST, "--port", str(port)]
        inherited = {k: value for k, value in os.environ.items() if not k.startswith(_LAUNCHERS)}
        self._environment = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": HOST} | inherited
        self._environment |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        self._environment |= {"VLLM_API_KEY": api_key, **environment}
        self._lock, self._is_closed, self._restarts = threading.Lock(), False, 0
        self._start()

    def require_starting(self, timeout: float) -> None:
        if (code := self._process.poll()) is not None:
            raise self._error(f"stopped with the code {code} as it started")
        if time.monotonic() - self._last_seen > timeout:
            raise self._error(f"did not start within --engine-timeout {timeout:g} seconds")

    def keep_running(self, is_up: bool, timeout: float) -> None:
        """Start it again if it has died, or has been silent for half the time that a run waits."""
        with self._lock:
            if is_up:
                self._last_seen, self._restarts = time.monotonic(), 0
            hangs = not self._restarts and time.monotonic() - self._last_seen > timeout / 2
            if not self._is_closed and (self._process.poll() is not None or hangs):
                if self._restarts == MAX_RESTARTS:
                    raise self._error("keeps stopping")
                self._restarts += 1
                self._kill()
                self._start()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            try:
                self._process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(STOP_SECONDS)
            finally:
                self._kill()

    def _start(self) -> None:
        """In a session of its own, so that Ctrl-C reaches only the trainer."""
        with self._log.open("ab") as log:
            log.write(f"{json.dumps(self._command)}\n".encode())
            log.flush()
            self._process = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        # Its input ends when we do, even by SIGKILL.
        watch = ["sh", "-c", f"read line; kill -s KILL -- -{self._process.pid} 2>/dev/null"]
        self._watchdog = subprocess.Popen(watch, stdin=subprocess.PIPE, start_new_session=True)
        self._last_seen = time.monotonic()

    def _kill(self) -> None:
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._watchdog.kill()
        self._watchdog.communicate()
        self._process.wait()

    def _error(self, what: str) -> UserError:
        lines = self._log.read_text(errors="replace").splitlines()
        # Its last words are often only that a worker failed, and the cause comes earlier.
        causes = [line for line in lines[1:] if "Error: " in line or "error: " in line]
        shown = "\n".join(f"  {line:.300}" for line in (causes or lines)[-LOG_LINES:])
        return UserError(
            f"vLLM {what}. Change its options with --engine-arg, or use --engine local. "
            f"From its log:\n{shown}"
        )
