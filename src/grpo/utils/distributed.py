"""The processes of a run. This module alone knows about ranks, and one process is a world of 1.

All processes make the same calls in the same order, and between calls they hold the same data.
Work that is divided, or that may fail on only some of them, goes through `all_gather` or the
methods that are built on it.
"""

import atexit
import os
import pickle
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from grpo.errors import UserError, WriteError, describe

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


class World:
    def __init__(self, rank: int = 0, size: int = 1, control: Any = None) -> None:
        self.rank, self.size = rank, size
        self.control = control  # a gloo group, which notices at once that a process has gone
        self.seconds = 0.0  # spent exchanging, or waiting for the others
        self.may_raise = size == 1  # whether an exception here and now would reach all alike
        self._shared_error: BaseException | None = None

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def rotated(self, items: Sequence[T]) -> list[T]:
        """Each process begins at another."""
        first = self.rank % len(items)
        return [*items[first:], *items[:first]]

    def machine(self) -> tuple[int, int]:
        """(the first rank on this process's machine, how many run there)"""
        nodes = self.gather(node := (socket.gethostname(), os.environ.get("GROUP_RANK")))
        return nodes.index(node), nodes.count(node)

    def share(self, count: int) -> slice:
        """This process's part of `count` things. It may be empty."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def balanced_share(self, costs: Sequence[int]) -> list[int]:
        """This process's indices into `costs`, chosen so that all get about the same total."""
        loads, own = [0] * self.size, []
        for index in sorted(range(len(costs)), key=lambda i: -costs[i]):
            rank = loads.index(min(loads))
            loads[rank] += costs[index]
            own += [index] if rank == self.rank else []
        return sorted(own)

    def all_gather(self, work: Callable[[], T]) -> list[T]:
        """Every process's result of `work`. If it raises on any of them, it raises on all."""
        if self.size == 1:
            return [work()]
        from torch import distributed

        error: BaseException | None = None
        try:
            self.may_raise = True
            message = pickle.dumps(work())
            self.may_raise = False
        except (Exception, KeyboardInterrupt) as raised:
            self.may_raise = False
            if raised is self._shared_error:  # from an exchange within `work`, so all have it
                raise
            error, message = raised, pickle.dumps(_Failure(raised, self.rank))
        messages = [b""] * self.size
        with self.timed():
            distributed.all_gather_object(messages, message, group=self.control)
        results = list(map(pickle.loads, messages))
        if failures := [result for result in results if isinstance(result, _Failure)]:
            self._shared_error = error or failures[0].elsewhere
            raise self._shared_error
        return results

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, in the order of their ranks."""
        return self.all_gather(lambda: value)

    def everywhere(self, work: Callable[[], T]) -> T:
        """Run `work` on every process. Each keeps its own result, and an error reaches all."""
        own: list[T] = []
        self.all_gather(lambda: own.append(work()))
        return own[0]

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Only the first process does it. All get its result or its error."""
        result: Any = self.all_gather(lambda: work() if self.is_rank_zero else None)[0]
        return result  # type: ignore[no-any-return]

    def consume(self, items: Iterator[T], work: Callable[[Iterator[T]], object] | None) -> None:
        """For items that all processes must make together, and only some have `work` for."""
        error: Exception | None = None
        try:
            if work:
                work(items)
        except Exception as raised:
            error = raised
        if self.size > 1:
            deque(items, maxlen=0)

        def outcome() -> None:
            if error:
                raise error

        self.all_gather(outcome)

    @contextmanager
    def enter_on_rank_zero(self, manager: Callable[[], AbstractContextManager[T]]) -> Iterator[T]:
        """A context that only the first process enters. All run the body, with its value."""
        with ExitStack() as stack:
            yield self.on_rank_zero(lambda: stack.enter_context(manager()))
            self.on_rank_zero(stack.close)

    def all_raised(self, error: BaseException) -> bool:
        """Whether every process raised `error` at the same point, so that they can still save."""
        return self.size == 1 or error is self._shared_error

    def all_reduce(self, tensors: Sequence["Tensor"]) -> None:
        """In place, each becomes its sum over the processes."""
        if self.size > 1:
            from torch import distributed

            self.gather(None)  # NCCL would wait in vain for a process that has gone
            with self.timed():
                for pending in [distributed.all_reduce(t, async_op=True) for t in tensors]:
                    pending.wait()

    def broadcast(self, tensors: Sequence["Tensor"]) -> None:
        """In place, each tensor takes the value that it has on the first process."""
        if self.size > 1:
            from torch import distributed

            for tensor in tensors:
                distributed.broadcast(tensor, src=0)

    @contextmanager
    def timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start


class _Failure:
    """An exception as the other processes raise it. The original may not survive pickling."""

    def __init__(self, error: BaseException, rank: int) -> None:
        cause = str(error) if isinstance(error, UserError) else describe(error)
        kind = WriteError if isinstance(error, WriteError) else UserError
        interrupted = isinstance(error, KeyboardInterrupt)
        self.elsewhere = KeyboardInterrupt() if interrupted else kind(f"Process {rank}: {cause}")


def is_launched() -> bool:
    """Whether torchrun, or a launcher like it, has started several processes."""
    return os.environ.get("WORLD_SIZE", "1") != "1"


def is_main_process() -> bool:
    return not is_launched() or os.environ.get("RANK", "0") == "0"


@contextmanager
def joined(device: str) -> Iterator[World]:
    if not is_launched():
        yield World()
        return
    from torch import distributed

    try:
        yield _connect(device)
    except RuntimeError as error:
        if not isinstance(error, distributed.DistError) and "gloo" not in str(error).lower():
            raise
        raise UserError(
            "Another process has stopped or cannot be reached; its own output gives the cause. "
            f"Start them all again with --resume. ({describe(error).splitlines()[0]:.300})"
        ) from None


@cache
def _connect(device: str) -> World:
    """Once for each process: a second rendezvous would meet what the first left behind."""
    import torch
    from torch import distributed

    if missing := [k for k in ("RANK", "MASTER_ADDR", "MASTER_PORT") if k not in os.environ]:
        raise UserError(
            f"WORLD_SIZE is set, but not {', '.join(missing)}. For several processes, start with "
            "torchrun --nproc-per-node N -m grpo train; for one, unset WORLD_SIZE."
        )
    cuda = device in ("auto", "cuda") and torch.cuda.is_available()
    if device == "mps":
        raise UserError("Several processes cannot share MPS. Use one, or --device cpu.")
    if cuda:
        cards, own = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", "0"))
        if own >= cards:
            raise UserError(f"This machine has {cards} CUDA cards. Use --nproc-per-node {cards}.")
        torch.cuda.set_device(own)
    if not distributed.is_initialized():
        distributed.init_process_group("nccl" if cuda else "gloo")
        atexit.register(
            lambda: distributed.is_initialized() and distributed.destroy_process_group()
        )
    control = distributed.new_group(backend="gloo")
    return World(distributed.get_rank(), distributed.get_world_size(), control)
