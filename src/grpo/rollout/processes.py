"""Worker processes, each a fork of the trainer as it was before the model loaded.

A server that never runs users' code forks them, and ends them if the trainer dies. Forks of the
trainer itself would hold on to old weights, and could not use the threads or the GPU that it has.
"""

import atexit
import ctypes
import gc
import io
import os
import signal
import socket
import stat
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import psutil

_SET_CHILD_SUBREAPER = 36  # of prctl
CLOSING_SECONDS = 5.0  # for the workers of a trainer that has died


class ForkServer:
    def __init__(self, serve: Callable[[Connection], None]) -> None:
        """Each worker runs `serve` on its connection to the trainer."""
        self._socket, theirs = socket.socketpair()
        flush()
        with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if not (pid := os.fork()):
                _run_and_exit(lambda: _fork_workers(theirs, serve))
        self._process = psutil.Process(pid)

    def start_worker(self) -> tuple[psutil.Process, Connection]:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._socket, [b"!"], [theirs.fileno()])
        connection = Connection(ours.detach())
        return psutil.Process(connection.recv()), connection

    def close(self) -> None:
        self._socket.close()
        with suppress(psutil.Error):
            self._process.wait(2 * CLOSING_SECONDS)


def kill(worker: psutil.Process) -> None:
    """With all that it has started, also in other sessions, and whatever their parents left."""
    with suppress(psutil.Error):
        for process in worker.children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
    with suppress(psutil.Error):
        worker.kill()
    with suppress(OSError):
        os.killpg(worker.pid, signal.SIGKILL)


def queued_seconds(worker: psutil.Process, with_children: bool) -> dict[Path, float]:
    """By thread: how long it has waited for a core. Only Linux says."""
    seconds = {}
    with suppress(psutil.Error):
        for process in [worker, *(worker.children(recursive=True) if with_children else ())]:
            with suppress(OSError):
                for file in Path(f"/proc/{process.pid}/task").glob("*/schedstat"):
                    seconds[file] = int(file.read_text().split()[1]) / 1e9
    return seconds


def open_files() -> list[Any]:
    """Those that buffer what is written. A fork would lose that, or write it again."""
    kinds = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom
    return [each for each in gc.get_objects() if type(each) in kinds]


def flush(files: Iterable[Any] = ()) -> None:
    for file in (sys.stdout, sys.stderr, *files):
        with suppress(AttributeError, OSError, ValueError):
            file.flush()


def _fork_workers(trainer: socket.socket, serve: Callable[[Connection], None]) -> None:
    os.setsid()  # Ctrl-C is for the trainer
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that nobody need wait for a worker
    _disconnect(but=trainer.fileno())
    gc.freeze()  # the trainer's objects and exit handlers are not ours to run
    atexit._clear()
    if sys.platform == "linux":  # what a tool leaves behind becomes our child, and ends with us
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # a fork has none of OpenMP's threads

    def work(descriptor: int) -> None:
        trainer.close()
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGINT, lambda *_: None)  # until it has a call to interrupt
        os.set_inheritable(descriptor, False)
        _reopen_for_reading()
        (connection := Connection(descriptor)).send(os.getpid())
        serve(connection)

    pids = set()
    while descriptors := socket.recv_fds(trainer, 1, 1)[1]:
        if not (pid := os.fork()):
            _run_and_exit(lambda: work(descriptors[0]))
        pids.add(pid)
        os.close(descriptors[0])
    workers = [child for child in psutil.Process().children() if child.pid in pids]
    for worker in workers:
        with suppress(psutil.Error):
            worker.send_signal(signal.SIGINT)
    psutil.wait_procs(workers, CLOSING_SECONDS)
    for child in psutil.Process().children():
        kill(child)


def _disconnect(but: int) -> None:
    """Workers that shared a connection would read each other's replies. Clients open a new one."""
    dead, other_end = socket.socketpair()
    other_end.close()
    with dead, open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
        for descriptor in set(map(int, os.listdir("/dev/fd"))) - {1, 2, but, dead.fileno()}:
            with suppress(OSError):
                if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    os.dup2(dead.fileno(), descriptor, inheritable=False)


def _reopen_for_reading() -> None:
    """Forks share their position in a file, so each would move that of the others."""
    for file in psutil.Process().open_files():
        if getattr(file, "mode", "") == "r":  # only Linux says
            with suppress(OSError), open(f"/proc/self/fd/{file.fd}", "rb", 0) as own:
                own.seek(file.position)
                os.dup2(own.fileno(), file.fd, inheritable=False)


def _run_and_exit(work: Callable[[], None]) -> NoReturn:
    """A fork must never return into the trainer's code."""
    try:
        work()
    except (EOFError, ConnectionError):  # the trainer has gone
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        flush()
        os._exit(0)
