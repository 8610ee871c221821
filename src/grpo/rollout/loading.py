"""From --tool, --environment and --agent to what plays the episodes."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec

from grpo.data import fingerprint, prompt_key
from grpo.errors import UserError
from grpo.records import Row
from grpo.rollout.environments import Environments
from grpo.rollout.harness import Harness, load_object
from grpo.rollout.tools import ToolLoop

MANY_REPEATS = 10


def load_harness(
    tools: Sequence[object], environment: object, agent: object, timeout: float
) -> Harness:
    """Each is a Python object or its name."""
    if agent is None:
        environments = None
        if environment is not None:
            environments = Environments(load_object(environment, "--environment"), timeout)
        return ToolLoop([load_object(tool, "--tool") for tool in tools], environments)
    if find_spec("aiohttp") is None:
        raise UserError(
            '--agent needs aiohttp. In your clone of grpo, run: pip install ".[agents]"'
        )
    from grpo.rollout.program import Program

    return Program(load_object(agent, "--agent"))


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
