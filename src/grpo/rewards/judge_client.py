"""Requests to the judge's server, within its limits, and again when they fail."""

import asyncio
import json
import os
import re
import time
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, Literal
from urllib.parse import urlsplit

import aiohttp

from grpo.config.settings import JUDGE_KEY, Config
from grpo.errors import UserError, describe
from grpo.rewards.judge_prompt import Question

RETRIES = 5
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0  # seconds; each pause doubles the last
LONGEST_WAIT = 300.0  # that a server may ask for
MAX_REPLY_BYTES = 2**22
EXCERPT = 300  # characters of a server's text
GIVE_UP_AFTER = 4  # requests in a row that found the server down, before a batch's rest is dropped
# What a request has beyond its messages. Reasoning models refuse the first, and old servers both.
EXTRAS = (("temperature", "response_format"), ("response_format",), ("temperature",), ())

Cause = Literal["unreachable", "slow", "busy", "broken", "key", "address", "refused", "unreadable"]
FIXES: dict[Cause, str] = {
    "unreachable": "Start the server, or correct --judge-url.",
    "slow": "Raise --judge-timeout, or lower --judge-concurrency.",
    "busy": "Check the account's quota, or set a lower --judge-rate.",
    "broken": "See the server's log, and check --judge-model.",
    "key": f"Set {JUDGE_KEY} to a key for that server.",
    "address": "Check --judge-model and --judge-url, which usually ends in /v1.",
    "refused": "Check --judge-model. If its context is too short, lower --group-size or "
    "--max-new-tokens.",
    "unreadable": "Use a stronger --judge-model, or a server that follows a JSON schema.",
}
PASSING: tuple[Cause, ...] = ("unreachable", "slow", "busy", "broken")


class Unanswered(Exception):
    def __init__(self, cause: Cause, detail: str, wait: float = 0.0) -> None:
        """`wait` is what the server asked for, in seconds."""
        super().__init__(f"{detail.rstrip('.')}. {FIXES[cause]}")
        self.cause, self.wait = cause, wait


class JudgeClient:
    def __init__(self, config: Config, processes: int = 1) -> None:
        """The processes of a run share the limits."""
        self.url, self._model = str(config.judge_url), config.judge_model
        self._key, self._timeout = _key_for(self.url), config.judge_timeout
        self._retries = RETRIES if config.reward_retries is None else config.reward_retries
        if config.judge_concurrency < processes:
            raise UserError(
                f"--judge-concurrency {config.judge_concurrency} is shared by {processes} "
                f"processes, and each needs one request at a time. Raise it to {processes}."
            )
        self._at_once = config.judge_concurrency // processes
        self._interval = 60 * processes / config.judge_rate if config.judge_rate else 0.0
        self._next_start = 0.0  # by time.monotonic
        self._extras: Sequence[str] = EXTRAS[0]

    async def try_out(self, question: Question) -> None:
        """Find the form of request that the server takes, or raise Unanswered."""
        errors = []
        async with self._session() as session:
            for self._extras in EXTRAS:
                try:
                    await self._ask(session, question, is_first=True)
                    return
                except Unanswered as error:
                    errors.append(error)
                    if error.cause not in ("refused", "broken"):
                        break
        raise errors[-1]

    async def ask_all(self, questions: Sequence[Question]) -> list[list[float] | Unanswered]:
        places, outages = asyncio.Semaphore(self._at_once), list[Unanswered]()

        async def ask(question: Question) -> list[float] | Unanswered:
            async with places:  # held through its pauses, which so lighten the server's load
                if len(outages) >= GIVE_UP_AFTER:
                    return outages[-1]
                try:
                    scores = await self._ask(session, question)
                except Unanswered as error:
                    outages.extend([error] if error.cause in PASSING else [])
                    return error
                outages.clear()
                return scores

        async with self._session() as session:
            return await asyncio.gather(*map(ask, questions))

    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=self._timeout),
        )

    async def _ask(
        self, session: aiohttp.ClientSession, question: Question, is_first: bool = False
    ) -> list[float]:
        """`is_first`: the server has never answered, so its faults are hardly passing ones."""
        tries = unread = 0
        while True:
            try:
                reply = await self._post(session, self._body(question, unread))
                if (scores := question.scores(reply, unread)) is not None:
                    return scores
                raise Unanswered("unreadable", f"Its reply lacks the scores: {self._safe(reply)!r}")
            except Unanswered as error:
                hasty = is_first and error.cause in ("unreachable", "slow", "broken")
                is_last = tries >= (min(self._retries, 2) if hasty else self._retries)
                if error.wait <= LONGEST_WAIT:  # it holds for the other requests too
                    self._next_start = max(self._next_start, time.monotonic() + error.wait)
                if is_last or error.wait > LONGEST_WAIT:
                    raise
                if error.cause == "unreadable":
                    unread += 1
                elif error.cause in PASSING:
                    await asyncio.sleep(min(FIRST_PAUSE * 2**tries, LONGEST_PAUSE))
                else:
                    raise
            tries += 1

    def _body(self, question: Question, attempt: int) -> dict[str, Any]:
        schema = {"name": "scores", "strict": True, "schema": question.schema(attempt)}
        extras = {
            "temperature": 0,
            "response_format": {"type": "json_schema", "json_schema": schema},
        }
        body = {"model": self._model, "messages": question.messages(attempt)}
        return body | {name: extras[name] for name in self._extras}

    async def _post(self, session: aiohttp.ClientSession, body: dict[str, Any]) -> str:
        """The text of the judge's reply."""
        while (wait := self._next_start - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        self._next_start = time.monotonic() + self._interval
        try:
            async with session.post(
                f"{self.url}/chat/completions",
                json=body,
                headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
                allow_redirects=False,  # the key and the data go nowhere else
                proxy=_tunnel_to(self.url),
            ) as response:
                content = b""
                while len(content) < MAX_REPLY_BYTES and not response.content.at_eof():
                    content += await response.content.readany()
        except TimeoutError:
            raise Unanswered("slow", f"It did not reply in {self._timeout:g} seconds") from None
        except (aiohttp.ClientError, OSError) as error:
            raise Unanswered("unreachable", self._safe(describe(error))) from None
        text = content.decode(errors="replace")
        if response.status != 200:
            detail = f"It gave status {response.status}: {self._safe(text)}"
            raise Unanswered(_cause(response.status), detail, _seconds(response.headers))
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            choice = json.loads(text)["choices"][0]
            if choice.get("finish_reason") == "length":  # a 10 may have lost its 0
                raise Unanswered("unreadable", "Its reply was truncated")
            reply = choice["message"]["content"] or ""
            return reply if isinstance(reply, str) else "".join(p.get("text", "") for p in reply)
        raise Unanswered("broken", f"Its reply is no chat completion: {self._safe(text)!r}")

    def _safe(self, text: str) -> str:
        """A server may repeat the key or its ends, and a proxy's address may hold a password."""
        text = text[: 100 * EXCERPT]
        for start in range(len(self._key) - 3):
            text = text.replace(self._key[start : start + 4], "\0" * 4)
        text = re.sub(r"[\w-]*\0[\w\0-]*", "...", text)
        return " ".join(re.sub(r"(?<=://)[^/\s]*@", "", text).split())[:EXCERPT]


def _key_for(url: str) -> str:
    """OPENAI_API_KEY is often set for other programs, so it goes only where they would send it."""
    its_own = (os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1").rstrip("/")
    name = "OPENAI_API_KEY" if url == its_own and JUDGE_KEY not in os.environ else JUDGE_KEY
    key = os.environ.get(name, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{name} holds a line break or a character that no key has. Set it again.")
    return key


def _tunnel_to(url: str) -> str | None:
    """HTTPS_PROXY. Over plain HTTP a proxy would read the key, so none is used."""
    parts = urlsplit(url)
    if parts.scheme != "https" or urllib.request.proxy_bypass(parts.netloc):
        return None
    proxy = urllib.request.getproxies().get("https")
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")


def _cause(status: int) -> Cause:
    if status in (408, 409, 429):
        return "busy"
    if status in (401, 402, 403):
        return "key"
    if status < 400 or status in (404, 405):
        return "address"
    return "refused" if status < 500 else "broken"


def _seconds(headers: Any) -> float:
    """Retry-After is a number or a date."""
    value = headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0.0
