"""Why users' code raised: where, whether a service was down, and for a reward, on which sample."""

import errno
import socket
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from grpo.errors import UserError, describe
from grpo.records import Row

FAILED = "failed/"  # starts the logged metric of the share of answers that a reward raised on
SEARCH_SECONDS = 30  # no further call starts after this
EXCERPT = 200  # characters

# Calls the function again on some of the samples, and gives its result or its exception.
Retry = Callable[[range], object]


# httpx, requests, aiohttp, openai and redis have their own, which are no ConnectionError.
_NO_CONNECTION = {
    *("ConnectionError", "ConnectError", "ConnectTimeout", "APIConnectionError"),
    *("ClientConnectorError", "ServerDisconnectedError", "RemoteProtocolError", "PoolTimeout"),
}
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOSPC)
# Not 403, 404 or 500, which a model's odd request can cause.
_UNAVAILABLE = (401, 402, 408, 429, 502, 503, 504, 529)


class Fatal(UserError):
    """From a built-in reward that has done its own retries. It ends the run as it is."""


def is_outage(error: BaseException) -> bool:
    """Whether it, or an error behind it, says that a service could not be reached or used."""
    return any(map(_says_outage, _causes(error, set())))


def raised(name: str, error: BaseException) -> str:
    return describe_error(f"The reward {name}", error)


def describe_error(subject: str, error: BaseException) -> str:
    return f"{subject} raised {describe(error).rstrip('.'):.1000}{_location(error)}."


def explain(
    name: str,
    error: BaseException,
    retry: Retry,
    rows: Sequence[Row],
    texts: Sequence[str],
    as_text: bool,
) -> str:
    """`as_text` says that the function gets text even for a chat prompt."""
    part, others_pass = _bisect(error, retry, len(rows))
    row, text = rows[part[0]], texts[part[0]]
    if len(text) > EXCERPT:
        text = f"{text[: EXCERPT // 2]} ... {text[-EXCERPT // 2 :]}"
    sample = f"{row.source}: {text!r}"
    if len(part) > 1:
        found = (
            "No single answer was found that makes it raise again, so the cause may be a service, "
            f"the function's state or the batch as a whole. It raised on {len(part)} answers "
            f"together, the first of them to {sample}."
        )
    elif others_pass or len(rows) == 1:
        found = (
            f"It raises on this answer to {sample}. "
            "Have it return a low score for an answer that it cannot read."
        )
    else:
        found = (
            f"It raised on every part of the batch that was tried, such as this answer to {sample}."
        )
    if isinstance(error, KeyError | TypeError | AttributeError):
        is_text = as_text or isinstance(row.prompt, str)
        form = "text" if is_text else '[{"role": ..., "content": ...}]'
        found += f" The completion is passed as {form}, and the columns are {list(row.columns)}."
    if isinstance(error, OSError) or len(part) > 1 or not others_pass:
        found += " To get past a service that fails at times, pass --reward-retries 3."
    return f"{raised(name, error)} {found}"


def _bisect(error: BaseException, retry: Retry, count: int) -> tuple[range, bool]:
    """(the smallest part found to raise in the same way, whether any other part ran cleanly)."""
    deadline, others_pass = time.monotonic() + SEARCH_SECONDS, False

    def raises(part: range) -> bool:
        nonlocal others_pass
        if time.monotonic() > deadline:
            return False
        outcome = retry(part)
        others_pass |= not isinstance(outcome, BaseException)
        return type(outcome) is type(error) and _location(outcome) == _location(error)

    part = range(count)
    while len(part) > 1:
        halves = part[: len(part) // 2], part[len(part) // 2 :]
        if (half := next(filter(raises, halves), None)) is None:
            return part, others_pass
        part = half
    for other in sorted({count // 2, count - 1} - {part[0]}):
        if not others_pass:
            raises(range(other, other + 1))
    return part, others_pass


def _location(error: BaseException) -> str:
    """The last line that ran in the function's own file, rather than in a library that it calls."""
    ours = Path(__file__).parents[1]
    frames = traceback.extract_tb(error.__traceback__)
    frames[:] = [frame for frame in frames if not Path(frame.filename).is_relative_to(ours)]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    return f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""


def _causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for cause in (error.__cause__ or error.__context__, *members):
            yield from _causes(cause, seen)


def _says_outage(error: BaseException) -> bool:
    if isinstance(error, BrokenPipeError):  # a process that ran the model's code has ended
        return False
    holders = error, getattr(error, "response", None)
    statuses = [getattr(each, key, None) for each in holders for key in ("status_code", "status")]
    return (
        any(kind.__name__ in _NO_CONNECTION for kind in type(error).__mro__)
        or isinstance(error, socket.gaierror)
        or (isinstance(error, OSError) and error.errno in _NO_ROUTE + _EXHAUSTED)
        or any(isinstance(status, int) and status in _UNAVAILABLE for status in statuses)
    )
