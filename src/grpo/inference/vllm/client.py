"""HTTP calls to one vLLM server, which may go away and come back."""

import asyncio
import json
from contextlib import suppress
from typing import Any

import aiohttp

from grpo.errors import UserError, describe

HEARTBEAT_SECONDS = 2.0
HEALTH_SECONDS = 10.0  # for a busy server to answer /health
MAX_CONNECTIONS = 512
IDLE_SECONDS = 2.0  # vLLM closes a connection after 5, and a request could cross that
MAX_MESSAGE = 400  # characters of a server's error


class Unavailable(Exception):
    """The server is down, or does not hold the run's weights. Asking again may succeed."""


class Rejected(UserError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """It belongs to one event loop."""

    def __init__(self, url: str, timeout: float, api_key: str | None) -> None:
        """A call may take any time, but fails once the server has been silent for `timeout`."""
        self.url, self.timeout, self.is_up = url, timeout, False
        self.interval = min(HEARTBEAT_SECONDS, timeout / 4)
        self._limits: set[asyncio.Timeout] = set()  # of the calls in flight
        # Two pools, so that an update never waits behind the requests that it has paused.
        self._sampling, self._control = (
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(
                    limit=MAX_CONNECTIONS, keepalive_timeout=IDLE_SECONDS
                ),
                headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
                timeout=aiohttp.ClientTimeout(sock_connect=HEALTH_SECONDS),
            )
            for _ in range(2)
        )

    async def get(self, route: str) -> Any:
        return await self._call(self._control, "GET", route, None)

    async def post(self, route: str, **body: Any) -> Any:
        return await self._call(self._control, "POST", route, body)

    async def generate(self, **body: Any) -> Any:
        return await self._call(self._sampling, "POST", "/inference/v1/generate", body)

    async def check_health(self) -> bool:
        """While it succeeds, the calls in flight go on waiting."""
        is_up = False
        with suppress(aiohttp.ClientError, OSError):
            async with (
                asyncio.timeout(min(HEALTH_SECONDS, self.timeout)),
                self._control.get(f"{self.url}/health", allow_redirects=False) as response,
            ):
                is_up = response.status < 500
        for limit in self._limits if is_up else ():
            if not limit.expired():
                limit.reschedule(asyncio.get_running_loop().time() + self.timeout)
        self.is_up = is_up
        return is_up

    async def close(self) -> None:
        await self._sampling.close()
        await self._control.close()

    async def _call(self, pool: aiohttp.ClientSession, method: str, route: str, body: Any) -> Any:
        """The reply's JSON, or None if it has none."""
        limit = asyncio.timeout(self.timeout)
        try:
            async with limit:
                self._limits.add(limit)
                url = self.url + route
                async with pool.request(method, url, json=body, allow_redirects=False) as response:
                    status, text = response.status, await response.text(errors="replace")
        except (aiohttp.ClientError, OSError) as error:
            raise Unavailable(describe(error)) from None
        finally:
            self._limits.discard(limit)
        content = None
        with suppress(ValueError):
            content = json.loads(text)
        if status == 200:
            return content
        with suppress(LookupError, TypeError):
            text = content["error"]["message"]  # type: ignore[index]
        # A server whose engine has died answers with 500, until it exits.
        if status in (429, 502, 503, 504) or (status >= 500 and not await self.check_health()):
            raise Unavailable(f"status {status}: {text:.{MAX_MESSAGE}}")
        if status == 401:
            raise Rejected(f"{self.url} wants its API key. Set VLLM_API_KEY to it.", status)
        raise Rejected(f"{self.url}{route} gave status {status}: {text:.{MAX_MESSAGE}}", status)
