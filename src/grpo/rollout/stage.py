"""Where episodes run. Each is a coroutine on a second thread, while the main thread samples.

The calls of the model that are waiting are sampled together, as a round. A round waits a little for
episodes whose tools are still running: a round of few rows costs almost as much as a full one, and
equal rounds give equal rounding. Then it goes ahead, so that a slow tool holds up no other.
"""

import asyncio
import inspect
import signal
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from grpo.errors import UserError
from grpo.records import Chat, Reply, Request, Turn
from grpo.rewards.waiting import in_background, start
from grpo.rollout.session import Refused, Session
from grpo.rollout.workers import Outcome, Worker, captures_output, settle
from grpo.utils.display import Display

FIRST_PATIENCE, LEAST_PATIENCE = 3.0, 0.5  # seconds; in between, as long as the last round took
STUCK_SECONDS = 5.0


@dataclass
class _Ask:
    session: Session
    chat: Chat
    reply: Future[Reply] = field(default_factory=Future)


class Stage:
    def __init__(self, sample: Callable[[list[Request]], list[Turn]], on_main: set[str]) -> None:
        """`on_main` names the functions that have turned out to need the main thread."""
        self._sample, self._on_main = sample, on_main
        self._output = asyncio.Lock()  # there is only one sys.stdout
        # A call of the model, an episode that has ended, work for the main thread, or the end.
        self._events: SimpleQueue[_Ask | Session | Callable[[], None] | None] = SimpleQueue()

    async def ask(self, session: Session, chat: Chat) -> Reply:
        """Call the model. It may raise Refused."""
        self._events.put(ask := _Ask(session, chat))
        return await asyncio.wrap_future(ask.reply)

    def end(self, session: Session) -> None:
        session.over = True
        self._events.put(session)

    async def call(
        self,
        name: str,
        work: Callable[[], Any],
        worker: Worker,
        timeout: float | None,
        movable: bool = True,
    ) -> Outcome:
        """Run users' code, plain or async. After `timeout`, its error is a TimeoutError.

        If it is `movable`, and turns out to need the main thread, it runs again there.
        """
        if not (on_main := name in self._on_main):
            async with self._output if movable and captures_output(work) else nullcontext():
                outcome = await _within(timeout, worker.submit(work), worker.abandon)
            # After a time-out the worker has a new thread, which is no fault of the function.
            on_main = movable and outcome.needs_main_thread and not worker.spoiled
            if on_main and name not in self._on_main:
                self._on_main.add(name)
                Display().note(f"{name} needs the main thread, so its calls take turns there.")
        if on_main:
            self._events.put(partial(settle, future := Future[Outcome](), _timed(work, timeout)))
            outcome = await asyncio.wrap_future(future)
        if not inspect.isawaitable(outcome.value):
            return outcome
        outcome = await _within(timeout, start(_awaited(outcome.value)), lambda: None)
        if isinstance(outcome.error, TimeoutError):
            probe = start(_awaited(asyncio.sleep(0)))
            if (await _within(max(timeout or 0, STUCK_SECONDS), probe, lambda: None)).error:
                raise UserError(
                    f"{name} timed out, and an async function is blocking the event loop, so no "
                    "other can run. Make the one that blocks a plain function, or have it await."
                )
        return outcome

    def run(
        self, play: Callable[[], Coroutine[Any, Any, None]], sessions: Sequence[Session], lag: float
    ) -> None:
        """Answer the sessions until `play` is over. Parallel calls may come `lag` seconds apart."""
        output = sys.stdout
        with in_background(), self._playing(play):
            self._serve(sessions, lag)
        if sys.stdout is not output:
            sys.stdout = output
            raise UserError(
                "A tool or the agent replaced sys.stdout while other episodes ran, so their "
                "outputs may have mixed. Hold a threading.Lock around that code."
            )

    @contextmanager
    def _playing(self, play: Callable[[], Coroutine[Any, Any, None]]) -> Iterator[None]:
        loop = asyncio.new_event_loop()
        task = loop.create_task(play())

        def run() -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:  # it cancels what is left
                runner.run(asyncio.wait([task]))
            self._events.put(None)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            yield
        finally:
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(task.cancel)
            thread.join(2)
        task.result()

    def _serve(self, sessions: Sequence[Session], lag: float) -> None:
        asks: list[_Ask] = []
        awaited, patience = set(sessions), FIRST_PATIENCE
        while True:
            try:
                event = self._events.get(timeout=(patience if awaited else lag) if asks else 0.2)
            except Empty:
                if asks:
                    began, awaited = (
                        time.monotonic(),
                        {a.session for a in asks if not a.session.over},
                    )
                    self._round([ask for ask in asks if not (ask.session.over or ask.reply.done())])
                    asks, patience = [], max(LEAST_PATIENCE, time.monotonic() - began)
                continue
            if event is None:
                return
            if isinstance(event, _Ask):
                asks.append(event)
                awaited.discard(event.session)
            elif isinstance(event, Session):
                awaited.discard(event)
            else:
                event()

    def _round(self, asks: list[_Ask]) -> None:
        """In an order that does not depend on which came first."""
        accepted: list[tuple[_Ask, Request]] = []
        for ask in sorted(asks, key=lambda ask: (ask.session.seed, repr(ask.chat))):
            try:
                accepted.append((ask, ask.session.request(ask.chat)))
            except Refused as refusal:
                with suppress(InvalidStateError):  # the caller has gone
                    ask.reply.set_exception(refusal)
        turns = self._sample([request for _, request in accepted])
        replies = []
        for (ask, request), turn in zip(accepted, turns, strict=True):
            if ask.session.over or ask.reply.cancelled():  # nobody will read it
                ask.session.withdraw(request)
            else:
                replies.append((ask, ask.session.reply(ask.chat, turn)))
        for ask, reply in replies:
            with suppress(InvalidStateError):
                ask.reply.set_result(reply)


async def _within(
    timeout: float | None, future: Future[Outcome], give_up: Callable[[], None]
) -> Outcome:
    try:
        return await asyncio.wait_for(asyncio.wrap_future(future), timeout)
    except TimeoutError:
        give_up()
        return Outcome(error=_overdue(timeout))
    except asyncio.CancelledError:
        give_up()
        raise


async def _awaited(awaitable: Any) -> Outcome:
    try:
        return Outcome(await awaitable)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        return Outcome(error=error)


def _timed(work: Callable[[], Any], timeout: float | None) -> Callable[[], Any]:
    """On the main thread only a signal can end a call, and Windows has none for that."""
    if not (timeout and hasattr(signal, "setitimer")):
        return work

    def ring(*_: object) -> None:
        raise _overdue(timeout)

    def timed() -> Any:
        if threading.current_thread() is not threading.main_thread():
            return work()
        handler = signal.signal(signal.SIGALRM, ring)
        timer = signal.setitimer(signal.ITIMER_REAL, timeout)
        try:
            return work()
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)

    return timed


def _overdue(timeout: float | None) -> TimeoutError:
    return TimeoutError(f"It gave no result within {timeout:g} seconds.")
