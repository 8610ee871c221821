"""A sampled turn as a message, by the tokenizer's `response_template`."""

from collections.abc import Sequence
from typing import Any

from grpo.models.stops import special_tokens
from grpo.records import Turn


def parse_reply(tokenizer: Any, turn: Turn, tools: list[Any] | None) -> dict[str, Any]:
    """It always has a `content`. A turn that does not parse raises."""
    context = [token for token in turn.context_ids if token >= 0]
    return parse(tokenizer, list(turn.sampled_ids), context, tools)


def parse(
    tokenizer: Any, reply: str | Sequence[int], prompt: str | Sequence[int], tools: list[Any] | None
) -> dict[str, Any]:
    """The prompt may have opened a field, as `<think>` does."""
    message = dict(tokenizer.parse_response(reply, prefix=prompt, tools=tools or None))
    content = message.get("content") or ""
    is_text = isinstance(content, str)  # a template may ask for JSON
    message["content"] = content.removesuffix(tokenizer.eos_token or "") if is_text else content
    _complete_calls(message.get("tool_calls"))
    return message


def marks_fields_invisibly(tokenizer: Any) -> bool:
    """Whether special tokens set a thought apart, so that decoding would run it into the reply."""
    fields = tokenizer.response_template.get("fields", {})
    others = [field for name, field in fields.items() if name != "content"]
    delimiters = str(others).replace("\\", "")  # some are regular expressions
    return any(token in delimiters for token in special_tokens(tokenizer))


def _complete_calls(calls: Any) -> None:
    """Give a call without arguments an empty table of them. A malformed call raises."""
    if not isinstance(calls, list | None):
        raise ValueError("tool calls that are no list")
    for call in calls or []:
        function = call.get("function", call)
        if not isinstance(function["name"], str):
            raise ValueError("a tool call without a name")
        if function.get("arguments") is None:
            function["arguments"] = {}
