import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

import scripted
from launching import PATIENCE, free_port

QUIET = {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}


@pytest.fixture(autouse=True)
def _with_a_chat_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scripted.save_chat_model()


@pytest.fixture
def speak(monkeypatch):
    return partial(scripted.speak, monkeypatch)


@pytest.fixture
def serve():
    """Starts a script of this folder, which listens on the port that is its first argument."""
    processes = []

    def start(script, *arguments, port=None):
        port = port or free_port()
        command = [sys.executable, Path(__file__).with_name(script), str(port), *arguments]
        processes.append(process := subprocess.Popen(command, env=os.environ | QUIET))
        process.port, process.url = port, f"http://127.0.0.1:{port}"
        for _ in range(10 * PATIENCE):
            assert process.poll() is None
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return process
            time.sleep(0.1)
        raise TimeoutError(script)

    yield start
    for process in processes:
        process.kill()
        process.wait()
