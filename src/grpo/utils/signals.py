"""Signals stop a run at once, unless that would leave a step half recorded."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from grpo.utils.distributed import World

# Ctrl-C, a scheduler's request, a terminal that closes, and Ctrl-\. Windows lacks the last two.
STOPS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")]

_replaced: list[tuple[signal.Signals, Any]] = []  # with the handlers that they had


class Interrupts:
    """Turns the STOPS into KeyboardInterrupt, and puts it off from `hold` until `release`."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.holding = False  # while it is, the weights, the logs and the progress may disagree
        self._requested = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """A handler of the caller's own, or an order to ignore a signal, stays in force."""
        with ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in STOPS:
                    if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                        restore.enter_context(handled(number, self._handle))
            yield

    def hold(self) -> None:
        self.holding = True

    def release(self) -> None:
        self.holding = False
        self.check()

    def check(self) -> None:
        """Raise an interrupt that was held, or that a reward's bare `except` swallowed."""
        self._world.all_gather(self._raise_if_requested)

    def _raise_if_requested(self) -> None:
        if self._requested:
            raise KeyboardInterrupt

    def _handle(self, number: int, _: object) -> None:
        again, self._requested = self._requested, True
        # Only a person insists. A scheduler and torchrun may each deliver the same signal.
        insisted = again and number == signal.SIGINT and self._world.size == 1
        if insisted or (not again and self._world.may_raise and not self.holding):
            raise KeyboardInterrupt


@contextmanager
def handled(number: signal.Signals, handler: Callable[..., None]) -> Iterator[None]:
    """Install a handler in this process, and not in the children that it forks.

    A reward may fork workers and end them with SIGTERM. With our handlers they would live on.
    """
    _replaced.append((number, signal.signal(number, handler)))
    try:
        yield
    finally:
        signal.signal(*_replaced.pop())


def _block() -> None:
    """During a fork: a signal that reached the child before its old handlers would be lost."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [number for number, _ in _replaced])


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number for number, _ in _replaced])


def _restore() -> None:
    for number, handler in reversed(_replaced):
        signal.signal(number, handler)
    _unblock()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_restore)
