"""MCP's tools and results, as the model reads them. OpenEnv's servers send them too."""

import base64
import json
from collections.abc import Callable
from typing import Any

from grpo.errors import UserError
from grpo.records import Content
from grpo.rollout.host import CallError
from grpo.rollout.tool_results import NotText, result_content


def function_schema(name: str, description: str | None, schema: dict[str, Any]) -> dict[str, Any]:
    """Chat templates expect a description and properties."""
    parameters = schema | {"type": "object", "properties": schema.get("properties") or {}}
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def read_result(name: str, result: dict[str, Any], hide: Callable[[str], str] = str) -> Content:
    """A tool's own error is a CallError. `hide` takes secrets out of a text."""
    blocks = result.get("content") or []
    if not blocks and (structured := result.get("structured_content")) is not None:
        blocks = [{"type": "text", "text": json.dumps(structured, ensure_ascii=False)}]
    try:
        items = [_item(block, hide) for block in blocks]
        text = "\n".join(item for item in items if isinstance(item, str))
        if result.get("is_error"):
            raise CallError(f"The tool {name} failed: {text}", text)
        return result_content(text if all(isinstance(item, str) for item in items) else items)
    except NotText as error:
        raise UserError(
            f"The tool {name} returned {error}. Only text and images can be shown to the model. "
            'Leave that tool out, with "disabledTools" in an --mcp file.'
        ) from None
    except ValueError as error:
        raise CallError.of(name, error) from None


def _item(block: dict[str, Any], hide: Callable[[str], str]) -> str | dict[str, Any]:
    """Text, or an image part."""
    if block["type"] == "resource_link":
        fields = {key: block[key] for key in ("name", "uri", "description") if block.get(key)}
        return hide(json.dumps(fields, ensure_ascii=False, default=str))
    inner = block.get("resource", block)
    if inner.get("text") is not None:
        return hide(inner["text"])
    media = inner.get("mime_type") or inner.get("mimeType") or block["type"]
    data = base64.b64decode(inner.get("data") or inner.get("blob") or "")
    if media.startswith("image"):
        return {"type": "image", "image": data}
    if media.startswith("text/") or media.endswith("json"):
        return hide(data.decode(errors="replace"))
    raise NotText(f"content of the type {media}")
