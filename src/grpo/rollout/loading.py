"""From the settings to what plays the episodes."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from grpo.config.settings import JUDGE_KEY, Config
from grpo.errors import UserError
from grpo.records import Row
from grpo.rollout.environments import Environments, LocalEnvironments, factories_of
from grpo.rollout.harness import Harness
from grpo.rollout.mcp_config import McpServer, read_servers
from grpo.rollout.tools import ToolLoop, require_playable
from grpo.rollout.workers import Workers
from grpo.utils.imports import load_object

if TYPE_CHECKING:
    from grpo.rollout.mcp_client import McpTools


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

    def start(code: Any, **how: Any) -> Workers:
        """Without the judge's key, which the model's commands could print into the logs."""
        key = os.environ.pop(JUDGE_KEY, None) if config.has_judge else None
        try:
            return Workers(code, constants=rows, timeout=timeout, isolated=isolated, **how)
        finally:
            os.environ.update({} if key is None else {JUDGE_KEY: key})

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
    require_playable(rows)
    servers = read_servers(config.mcp) if config.mcp else []
    address = openenv_address(environment)
    factories = factories_of(load_object(environment, "--environment")) if address is None else {}
    with ExitStack() as on_error:
        # The fork comes first, or it would hold the servers' pipes open.
        on_error.callback((workers := start([*tools, *factories.values()])).close)
        environments: Environments
        if address is None:
            # Without a --reward, the default one reads the answer column.
            is_scored = bool(config.reward) or any(config.answer_column in r.columns for r in rows)
            environments = LocalEnvironments(factories, rows, workers, is_scored)
        else:
            from grpo.rollout.openenv_client import OpenEnv

            environments = OpenEnv(address, workers)
        if mcp := _mcp_tools(servers, config.tool_timeout) if servers else None:
            on_error.callback(mcp.close)
            workers.warnings += mcp.warnings
        loop = ToolLoop(tools, workers, environments, mcp)
        on_error.pop_all()
    return loop


def openenv_address(environment: Any) -> str | None:
    is_served = isinstance(environment, str) and environment.startswith("openenv:")
    return environment.removeprefix("openenv:") if is_served else None


def _mcp_tools(servers: list[McpServer], timeout: float) -> "McpTools":
    try:
        from grpo.rollout.mcp_client import McpTools
    except ImportError as error:  # also with mcp 1, which openenv installs
        raise UserError(
            f"--mcp needs mcp 2.3 or later ({error.msg:.100}). "
            'In your clone of grpo, run: pip install ".[mcp]"'
        ) from None
    return McpTools(servers, timeout)


def _functions(specs: Sequence[Any]) -> list[Any]:
    """Each names a function, or a list of them."""
    functions: list[Any] = []
    for spec in specs:
        named = load_object(spec, "--tool")
        if not (listed := named if isinstance(named, list | tuple) else [named]):
            raise UserError(f"--tool {spec} is an empty list. Put the functions in it.")
        functions += listed
    return functions
