"""A sampled turn as the message that rewards receive, by the tokenizer's `response_template`."""

from typing import Any

from grpo.model.stops import special_tokens
from grpo.records import Turn


def parse_reply(tokenizer: Any, turn: Turn, tools: list[Any] | None) -> dict[str, Any]:
    """It always has a `content`. A turn that does not parse is all content."""
    ids = list(turn.sampled_ids)
    try:
        # The prompt may have opened a field, as `<think>` does.
        reply = tokenizer.parse_response(
            ids, prefix=[t for t in turn.context_ids if t >= 0], tools=tools
        )
        content = reply.get("content") or ""
        is_text = isinstance(content, str)  # a template may ask for JSON
        reply["content"] = content.removesuffix(tokenizer.eos_token or "") if is_text else content
        _complete_calls(reply.get("tool_calls"))
    except Exception:  # a model can write anything, and that must not end the run
        return {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}
    return dict(reply)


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
