"""What plays episodes of several turns: the built-in loop over tools, or the user's agent."""

import copy
import hashlib
import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from grpo.data import fingerprint, prompt_key
from grpo.data.images import for_users
from grpo.errors import UserError
from grpo.records import Row
from grpo.rollout.workers import Workers

if TYPE_CHECKING:  # it imports torch, and a job is checked before that
    from grpo.rollout.session import Session

MANY_REPEATS = 10


class Harness(ABC):
    workers: Workers
    reward_name: str | None  # under which the logs show its own reward, if it gives one
    code: dict[str, str]  # by name: a hash of the source of users' functions and classes, or ""

    @abstractmethod
    async def play(self, session: "Session") -> None:
        """One episode. Many are played at once."""

    def tools_for(self, row: Row) -> list[dict[str, Any]]:
        """The schemas for the chat template, as far as they are known before the episode."""
        return []

    def close(self) -> None:
        self.workers.close()


def name_of(function: Any) -> str:
    inner = getattr(function, "func", function)  # of a partial
    return str(getattr(function, "__name__", getattr(inner, "__name__", type(inner).__name__)))


def digest(schemas: Any) -> str:
    """For `Harness.code`, where a server has the source."""
    return hashlib.sha256(json.dumps(schemas, sort_keys=True).encode()).hexdigest()[:16]


def taken_by(function: Any, offered: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that a function or a signature names, or all if it takes any."""
    signature = function if isinstance(function, inspect.Signature) else inspect.signature(function)
    takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    return {k: value for k, value in offered.items() if takes_all or k in signature.parameters}


def call_with(function: Callable[..., Any], cells: Mapping[str, Any]) -> Any:
    """With copies of those that it takes."""
    return function(
        **copy.deepcopy({k: for_users(x) for k, x in taken_by(function, cells).items()})
    )


def require_keywords(
    signature: inspect.Signature, name: str, row: Row, offered: Mapping[str, Any]
) -> None:
    try:
        signature.bind(**taken_by(signature, offered))
    except TypeError as error:
        raise UserError(
            f"{name} cannot be called for {row.source}: {error}. It can take {list(offered)}. "
            "Rename the column or the argument."
        ) from None


def as_tasks(*tables: list[Row]) -> list[list[Row]]:
    """An environment or an agent reads the columns, so they too tell tasks apart.

    If a few rows are repeated many times, it makes up its own tasks, and each row is one draw.
    """
    tables = tuple(
        [replace(row, identity=fingerprint([replace(row, prompt="")])) for row in rows]
        for rows in tables
    )
    keys = [prompt_key(row) for rows in tables for row in rows]
    if len(set(keys)) > max(1, len(keys) // MANY_REPEATS):
        return list(tables)
    return [
        [replace(row, identity=f"{table} {place}") for place, row in enumerate(rows)]
        for table, rows in enumerate(tables)
    ]
