"""The user's own agent: a function that plays one episode through the endpoint."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from grpo.data.images import with_data_urls
from grpo.errors import ImageError, UserError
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

MAX_NAMED_REWARDS = 100
Named = dict[str, float | None]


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
            if any(text.rstrip(".") in error.for_user for text in self._endpoint.limits):
                self._require_called(connection, error.for_user)
            unseen = isinstance(getattr(connection.refusal, "__cause__", None), ImageError)
            innocent = connection.let_down or error.is_outage or unseen
            session.fail(error.for_user, at_fault=not innocent)
            return
        if self._endpoint.has_replied and not workers.isolated:
            self._require_called(connection, f"{self._name} returned.")
        if row.images and session.turns and not session.images.saw_the_rows:
            text = f"Warning: the agent did not show the model the image of {row.source}."
            workers.say_once(f"{text} Send it as a data: URL in an image part.", "unseen")
        if not session.turns:
            refusal = f" Its last call was refused: {connection.refusal}" * bool(connection.refusal)
            session.fail(f"{self._name} got no reply from the model at its base_url.{refusal}")
        elif isinstance(reward, UserError):
            raise reward
        elif isinstance(reward, dict):
            scores = [score for score in reward.values() if score is not None]
            session.reward, session.parts = sum(scores) if scores else None, reward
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
) -> float | Named | UserError | None:
    """In the episode's worker."""
    if seed:
        seed_generators(seed)
    offered = _offered(row, *address) | {"prompt": with_data_urls(row.prompt, row.images)}
    value = host.invoke(name, partial(call_with, function, offered))
    try:
        if not isinstance(value, Mapping):
            return as_reward(name_of(function), value, row)
        if len(value) > MAX_NAMED_REWARDS or not all(isinstance(k, str) and k for k in value):
            raise UserError(
                f"{name} returned {value!r:.80} at {row.source}. A dict of rewards takes up to "
                f"{MAX_NAMED_REWARDS} names, as text."
            )
        return {k: as_reward(f"{k!r:.80} of {name_of(function)}", x, row) for k, x in value.items()}
    except UserError as error:
        return error


def _offered(row: Row, base_url: str = "", model: str = "") -> dict[str, Any]:
    return {"prompt": row.prompt, **row.columns, "base_url": base_url, "model": model}
