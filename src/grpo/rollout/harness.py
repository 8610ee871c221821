"""What plays episodes: the built-in loop over tools, or the user's agent."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from grpo.errors import UserError
from grpo.records import Row
from grpo.rollout.session import Session
from grpo.rollout.stage import Stage
from grpo.utils.imports import TARGET_FORMS, is_target, load_target


class Harness(Protocol):
    reward_name: str | None  # under which the logs show its own reward, if it gives one
    code: dict[str, Any]  # users' functions and classes, by name
    call_lag: float  # seconds between the calls of the model that one episode makes together

    def require(self, rows: Sequence[Row]) -> None:
        """Refuse rows that it cannot play."""

    def tools_for(self, row: Row) -> list[dict[str, Any]]:
        """The schemas for the chat template, as far as they are known before the episode."""

    def opened(
        self, stage: Stage, groups: Sequence[Sequence[Session]]
    ) -> AbstractAsyncContextManager[None]:
        """Within this, these sessions can be played."""

    async def play(self, stage: Stage, session: Session) -> None: ...


def load_object(spec: object, option: str) -> Any:
    if not isinstance(spec, str):
        return spec
    if not is_target(spec):
        raise UserError(f"{option} is {spec!r:.80}. Write it as {TARGET_FORMS}.")
    return load_target(spec)


def name_of(function: Any) -> str:
    inner = getattr(function, "func", function)  # of a partial
    return str(getattr(function, "__name__", getattr(inner, "__name__", type(inner).__name__)))


def taken_by(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that it names, or all if it takes any."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}


def keywords_for(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """As `taken_by`, with a TypeError if it needs another."""
    chosen = taken_by(function, offered)
    inspect.signature(function).bind(**chosen)
    return chosen


def require_keywords(
    function: Callable[..., Any], name: str, row: Row, offered: Mapping[str, Any]
) -> None:
    try:
        keywords_for(function, offered)
    except TypeError as error:
        raise UserError(
            f"{name} cannot be called for {row.source}: {error}. It can take {list(offered)}. "
            "Rename the column or the argument."
        ) from None
