"""The user's own agent: a function that plays one episode through the endpoint."""

import asyncio
import copy
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from grpo.data.images import for_users
from grpo.errors import UserError
from grpo.records import Row
from grpo.rewards.errors import describe_error
from grpo.rewards.failures import is_outage
from grpo.rewards.results import as_reward
from grpo.rollout.endpoint import Endpoint, Line
from grpo.rollout.harness import keywords_for, name_of, require_keywords
from grpo.rollout.session import Session
from grpo.rollout.stage import Stage
from grpo.rollout.wire import MODEL_NAME
from grpo.rollout.workers import Outcome, Worker
from grpo.utils.display import Display


class Program:
    reward_name: str | None = "agent"
    call_lag = 0.1

    def __init__(self, function: Any) -> None:
        if not callable(function):
            raise UserError(f"--agent is {function!r:.80}. Name a function.")
        self._function, self._name = function, f"The agent {name_of(function)}"
        self.code, self._noted = {name_of(function): function}, set[str]()

    def require(self, rows: Sequence[Row]) -> None:
        for row in {tuple(row.columns): row for row in rows[::-1]}.values():
            if clash := row.columns.keys() & {"prompt", "base_url", "model"}:
                raise UserError(
                    f"Rename the data column {min(clash)!r}: agents get an argument of that name."
                )
            require_keywords(self._function, self._name, row, _offered(row, ""))

    def tools_for(self, row: Row) -> list[dict[str, Any]]:
        return []

    @asynccontextmanager
    async def opened(
        self, stage: Stage, groups: Sequence[Sequence[Session]]
    ) -> AsyncIterator[None]:
        self._endpoint = Endpoint(stage, self._say_once)
        async with self._endpoint.listening():
            yield

    async def play(self, stage: Stage, session: Session) -> None:
        with self._endpoint.line(session) as line:
            value, error = await self._run(stage, line)
        refusal = f" Its last call was refused: {line.refusal}" if line.refusal else ""
        if error:
            session.fail(describe_error(self._name, error), not (line.let_down or is_outage(error)))
        elif not session.turns:
            session.fail(f"{self._name} got no reply from the model at its base_url.{refusal}")
        else:
            session.reward = as_reward(name_of(self._function), value, session.prompt.row)

    async def _run(self, stage: Stage, line: Line) -> Outcome:
        """Its clock stands still while it waits for the model."""
        offered, timeout = (
            _offered(line.session.prompt.row, line.base_url),
            line.session.limits.timeout,
        )
        work = partial(self._function, **copy.deepcopy(keywords_for(self._function, offered)))
        task = asyncio.create_task(stage.call(self._name, work, Worker(), None, movable=False))
        try:
            while not task.done() and line.idle_seconds < timeout:
                await asyncio.wait([task], timeout=timeout - line.idle_seconds)
            if task.done():
                return task.result()
        finally:
            task.cancel()
        text = f"it neither ended nor called the model within --tool-timeout {timeout:g}"
        return Outcome(error=TimeoutError(text))

    def _say_once(self, kind: str, text: str) -> None:
        if kind not in self._noted:
            self._noted.add(kind)
            Display().note(text)


def _offered(row: Row, base_url: str) -> dict[str, Any]:
    columns = {name: for_users(cell) for name, cell in row.columns.items()}
    return {"prompt": row.prompt, **columns, "base_url": base_url, "model": MODEL_NAME}
