"""The options that a row gives the chat template: the run's, and those in its own columns."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from grpo.data.prompts import parse_literal, plain, without_nulls
from grpo.errors import UserError
from grpo.records import Row

Options = dict[str, Any]

_ARGUMENTS = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
# These would steer transformers, and never reach the template.
_RESERVED = {*_ARGUMENTS, "messages", "conversations"} - {"tools", "documents", "kwargs"}


def checked_options(options: Mapping[str, Any], where: str) -> Options:
    """Without those that are null, or an empty list of tools, which some templates announce."""
    given = {name: value for name, value in options.items() if value is not None}
    if reserved := _RESERVED & given.keys():
        raise UserError(
            f"{where} sets {min(reserved)!r}, which is an argument of apply_chat_template and no "
            "option of a template. Remove it."
        )
    tools = _tools(given.pop("tools", None), f"{where}: 'tools'")
    return given | ({"tools": tools} if tools else {})


def row_options(row: Row) -> Options:
    """What the columns `chat_template_kwargs` and `tools` hold."""
    where = f"{row.source}: 'chat_template_kwargs'"
    table = _cell(row.columns.get("chat_template_kwargs"))
    if not isinstance(table, dict | None):
        raise UserError(
            f'{where} is {table!r:.80}. It must be an object such as {{"enable_thinking": false}}.'
        )
    options = checked_options(table or {}, where)
    tools = _tools(row.columns.get("tools"), f"{row.source}: 'tools'")
    return options | ({"tools": tools} if tools else {})


def _tools(value: Any, where: str) -> list[Any]:
    if (cell := _cell(value)) is None:
        return []
    listed = cell if isinstance(cell, list | tuple) else [None]
    tools = [parse_literal(tool) if isinstance(tool, str) else tool for tool in listed]
    if not all(isinstance(tool, dict) or inspect.isroutine(tool) for tool in tools):
        raise UserError(
            f"{where} is {value!r:.80}. It goes to the chat template, and must be a list of JSON "
            "schemas. If it means something else, give it another name."
        )
    return tools


def _cell(value: Any) -> Any:
    """None if it is empty. A CSV file has only text, which may spell an object or a list."""
    value = plain(value)
    if isinstance(value, str):
        spelled = parse_literal(value)
        return value if spelled is None and value.strip() not in ("", "null") else spelled
    return None if isinstance(value, float) and math.isnan(value) else without_nulls(value)
