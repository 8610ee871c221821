"""From the settings to what plays the episodes."""

import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from grpo.config.settings import Config
from grpo.errors import UserError
from grpo.records import Row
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
        tools = [load_object(tool, "--tool") for tool in tools]
        return ToolLoop(tools, load_object(environment, "--environment"), rows, start)
    from grpo.rollout.agent import Agent

    return Agent(load_object(agent, "--agent"), rows, start)
