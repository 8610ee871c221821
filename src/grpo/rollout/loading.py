"""From the settings to what plays the episodes."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from grpo.config.settings import Config
from grpo.errors import UserError
from grpo.records import Row
from grpo.rollout.environments import LocalEnvironments, factories_of
from grpo.rollout.harness import Harness
from grpo.rollout.tools import ToolLoop
from grpo.rollout.workers import Workers
from grpo.utils.imports import load_object


def load_harness(
    config: Config, rows: list[Row], tools: Sequence[Any], environment: Any, agent: Any
) -> Harness:
    """The last three are those settings, or the Python objects that they stand for."""
    if not config.chat and any(isinstance(row.prompt, str) for row in rows):
        raise UserError("Tools, environments and agents need the chat template. Drop --no-chat.")
    isolation, timeout = config.tool_isolation, config.tool_timeout
    if isolation == "process" and not hasattr(os, "fork"):
        raise UserError("This system cannot fork a process. Pass --tool-isolation thread.")
    isolated = isolation == "process" or (isolation == "auto" and sys.platform == "linux")
    start = partial(Workers, constants=rows, timeout=timeout, isolated=isolated)
    if agent is None:
        return _tool_loop(config, rows, _functions(tools), environment, start)
    from grpo.rollout.agent import Agent

    return Agent(load_object(agent, "--agent"), rows, start)


def _tool_loop(
    config: Config,
    rows: list[Row],
    tools: list[Any],
    environment: Any,
    start: Callable[..., Workers],
) -> ToolLoop:
    factories = factories_of(load_object(environment, "--environment"))
    workers = start([*tools, *factories.values()])
    try:
        # Without a --reward, the default one reads the answer column.
        is_scored = bool(config.reward) or any(config.answer_column in row.columns for row in rows)
        return ToolLoop(
            tools, rows, workers, LocalEnvironments(factories, rows, workers, is_scored)
        )
    except BaseException:
        workers.close()
        raise


def _functions(specs: Sequence[Any]) -> list[Any]:
    """Each names a function, or a list of them."""
    functions: list[Any] = []
    for spec in specs:
        named = load_object(spec, "--tool")
        if not (listed := named if isinstance(named, list | tuple) else [named]):
            raise UserError(f"--tool {spec} is an empty list. Put the functions in it.")
        functions += listed
    return functions
