"""The user's own agent: a function that plays one episode through the endpoint."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from grpo.errors import UserError
from grpo.records import Row
from grpo.rewards.calling import as_reward, seed_generators
from grpo.rewards.loading import fingerprint
from grpo.rollout.endpoint import AgentConnection, Endpoint
from grpo.rollout.harness import Harness, call_with, name_of, require_keywords
from grpo.rollout.host import CallError, Host
from grpo.rollout.workers import Workers
from grpo.utils import aio

if TYPE_CHECKING:
    from grpo.rollout.session import Session


class Agent(Harness):
    reward_name = "agent"

    def __init__(self, function: Any, rows: Sequence[Row], start: Callable[..., Workers]) -> None:
        """`start` makes the workers, from the code that they will run."""
        if not callable(function):
            raise UserError(f"--agent is {function!r:.80}. Name a function.")
        self._function, self._name = function, f"The agent {name_of(function)}"
        for row in {tuple(row.columns): row for row in rows[::-1]}.values():
            if clash := row.columns.keys() & {"prompt", "base_url", "model"}:
                raise UserError(
                    f"Rename the data column {min(clash)!r}: agents get an argument of that name."
                )
            require_keywords(inspect.signature(function), self._name, row, _offered(row))
        self.code = {name_of(function): ""} | fingerprint({name_of(function): function})
        # A lock that is held around calls of the model would make episodes time out behind it.
        self.workers = start([function], shares_locks=False)
        self._endpoint = Endpoint(self.workers.say_once)

    async def play(self, session: "Session") -> None:
        workers, worker, row = self.workers, self.workers[session.index], session.prompt.row
        late = f"it neither ended nor called the model within --tool-timeout {workers.timeout:g}"
        async with self._endpoint.connection(session) as connection:
            seed = session.seed if workers.isolated else None
            address = connection.base_url, connection.model
            await worker.begin(_run, self._name, self._function, row, address, seed)
            # Its clock stands still while it waits for the model.
            while (
                in_time := await workers.wait(worker, session, connection.called)
            ) and not worker.is_done:
                await connection.answer()
        session.leave()
        try:
            reward = await workers.finish(worker, self._name, in_time, late)
        except CallError as error:
            if any(text in error.for_user for text in self._endpoint.limits):
                self._require_called(connection, error.for_user)
            session.fail(error.for_user, at_fault=not (connection.let_down or error.is_outage))
            return
        if self._endpoint.has_replied and not workers.isolated:
            self._require_called(connection, f"{self._name} returned.")
        if not session.turns:
            refusal = f" Its last call was refused: {connection.refusal}" * bool(connection.refusal)
            session.fail(f"{self._name} got no reply from the model at its base_url.{refusal}")
        elif isinstance(reward, UserError):
            raise reward
        else:
            session.reward = reward

    def _require_called(self, connection: AgentConnection, ended: str) -> None:
        """Or else another episode may have been given this one's turns."""
        if not (connection.session.turns or connection.refusal):
            raise UserError(
                f"At {connection.session.prompt.row.source}, no call of the agent reached its own "
                "episode. That happens if episodes share a client, or OPENAI_BASE_URL on threads. "
                "Give every call the episode's `model`, or build the client in each episode from "
                f"its `base_url`. {ended}"
            )

    def close(self) -> None:
        try:
            super().close()
        finally:
            aio.run(self._endpoint.close())


def _run(
    host: Host, name: str, function: Any, row: Row, address: tuple[str, str], seed: list[int] | None
) -> float | UserError | None:
    """In the episode's worker."""
    if seed:
        seed_generators(seed)
    value = host.invoke(name, partial(call_with, function, _offered(row, *address)))
    try:
        return as_reward(name_of(function), value, row)
    except UserError as error:
        return error


def _offered(row: Row, base_url: str = "", model: str = "") -> dict[str, Any]:
    return {"prompt": row.prompt, **row.columns, "base_url": base_url, "model": model}
