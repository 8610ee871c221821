"""OpenAI's Responses API, as a translation to chat completions and back."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from grpo.errors import BadRequest
from grpo.records import Messages
from grpo.rollout.openai_protocol import as_list, parts, validated

Json = dict[str, Any]
_PLAIN = {"type": "text"}
# In each, the first is honoured. The others are hints for OpenAI's service.
_KEYS = {
    "text": ("format", "verbosity"),
    "reasoning": ("effort", "summary", "generate_summary", "context", "mode"),
}


@dataclass
class Stored:
    """What one episode's later requests may name by its id."""

    chats: dict[str, Messages] = field(default_factory=dict)  # with the reply; no instructions
    items: dict[str, Json] = field(default_factory=dict)


class _ResponsesBody(BaseModel):
    """The fields that chat completions lack, or spell otherwise."""

    model_config = ConfigDict(extra="allow")

    input: Annotated[list[Json], as_list(lambda x: {"role": "user", "content": x})] = []
    instructions: str = ""
    previous_response_id: str | None = None
    tools: list[Json] = []
    tool_choice: Any = "auto"
    text: Json = {}
    max_output_tokens: int | None = Field(None, ge=1)
    reasoning: Json = {}
    include: list[str] = []


def translated(fields: Json, stored: Stored) -> Json:
    """The same request for chat completions."""
    body = validated(_ResponsesBody, fields)
    previous, choice = body.previous_response_id, body.tool_choice
    for name, known in _KEYS.items():
        for key, value in getattr(body, name).items():
            if value is not None and key not in known:
                raise BadRequest(
                    f"{name}.{key:.80}={value!r:.80} cannot be honoured. Leave it out."
                )
    if isinstance(form := body.text.get("format") or _PLAIN, dict):
        form = {"type": form.get("type"), "json_schema": form}
    if previous and previous not in stored.chats:
        raise BadRequest(
            f"previous_response_id={previous!r:.80} is no response of this episode. Send the "
            "earlier messages as input."
        )
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    messages = [*stored.chats.get(previous or "", ()), *_messages(body.input, stored)]
    if not system + messages:
        raise BadRequest("input is empty. Send a text or a list of messages.")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        choice = {"allowed_tools": choice}
    own = {
        "messages": system + messages,
        "tools": [_tool(index, tool) for index, tool in enumerate(body.tools)],
        "tool_choice": choice,
        "response_format": form,
        "max_completion_tokens": body.max_output_tokens,
        "reasoning_effort": body.reasoning.get("effort"),
        "logprobs": "message.output_text.logprobs" in body.include,
    }
    others = body.model_extra or {}
    if misplaced := own.keys() & others.keys():
        raise BadRequest(f"{min(misplaced)} is a field of chat/completions. Send it there.")
    return others | own


def _tool(index: int, tool: Json) -> Json:
    if tool.get("type") != "function":
        raise BadRequest(
            f"tools.{index}.type={tool.get('type')!r:.80} cannot be honoured: the endpoint runs no "
            "tools. Offer it as a function that the agent runs."
        )
    function = {key: value for key, value in tool.items() if key != "type" and value is not None}
    return {"type": "function", "function": function}


def _messages(items: list[Json], stored: Stored) -> Messages:
    """A reply's reasoning, text and calls are separate items, which become one message again."""
    messages: Messages = []

    def reply(*without: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or last.keys() & without:
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        where = f"input.{index}"
        # A client may send back only an item's id.
        if not any(map(item.get, ("role", "content", "summary", "call_id"))):
            item = stored.items.get(str(item.get("id")), item)
        match {"type": "message"} | item:
            case {"type": "message", "role": "assistant", "content": content}:
                reply("content")["content"] = parts(content, where)
            case {"type": "message", "role": "user" | "system" | "developer", "content": content}:
                messages.append(item | {"content": parts(content, where)})
            case {"type": "function_call", "call_id": str(id_), "name": str()}:
                reply().setdefault("tool_calls", []).append({"id": id_, "function": item})
            case {"type": "function_call_output", "call_id": str(id_), "output": output}:
                content = parts(output, where)
                messages.append({"role": "tool", "tool_call_id": id_, "content": content})
            case {"type": "reasoning"} if told := item.get("content") or item.get("summary"):
                thought = "".join(part.get("text", "") for part in parts(told, where))
                reply("reasoning", "content", "tool_calls")["reasoning"] = thought
            case _:
                raise BadRequest(
                    f"{where}={item!r:.200} cannot be honoured. Send a whole message, "
                    "function_call, function_call_output or reasoning, or the id of an item of "
                    "this episode."
                )
    return messages


def response(completion: Json, fields: Json, asked: Json, stored: Stored) -> Json:
    """`fields` is the request as it came, and `asked` its translation. The response is stored."""
    (choice,), number = completion["choices"], completion["id"].removeprefix("chatcmpl-")
    said, usage = choice["message"], completion["usage"]
    status = "incomplete" if choice["finish_reason"] == "length" else "completed"
    output: list[Json] = []
    if thought := said.get("reasoning_content"):
        told = [{"type": "reasoning_text", "text": thought}]
        output.append({"type": "reasoning", "id": f"rs_{number}", "summary": [], "content": told})
    if said["content"] is not None:
        part = {"type": "output_text", "text": said["content"], "annotations": []}
        part["logprobs"] = choice["logprobs"]["content"] if choice["logprobs"] else []
        message = {"type": "message", "id": f"msg_{number}", "role": "assistant"}
        output.append(message | {"status": status, "content": [part]})
    for call in said.get("tool_calls", ()):
        ids = {"id": call["id"].replace("call", "fc"), "call_id": call["id"]}
        output.append({"type": "function_call", **ids, "status": "completed", **call["function"]})
    stored.items |= {item["id"]: item for item in output}
    stored.chats[f"resp_{number}"] = [*asked["messages"][bool(fields.get("instructions")) :], said]
    echoed = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}}
    echoed |= {"text": {"format": _PLAIN}, "instructions": None, "previous_response_id": None}
    return {key: fields.get(key, default) for key, default in echoed.items()} | {
        "id": f"resp_{number}",
        "object": "response",
        "created_at": completion["created"],
        "model": completion["model"],
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "output": output,
        "usage": {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage["total_tokens"],
        },
    }


def events(whole: Json) -> Iterator[str]:
    """A finished response as a stream."""
    begun: Json = whole | {"status": "in_progress", "output": [], "usage": None}
    begun["incomplete_details"] = None
    steps: list[tuple[str, Json]]
    steps = [(kind, {"response": begun}) for kind in ("created", "in_progress")]
    for index, item in enumerate(whole["output"]):
        steps += [(kind, {"output_index": index} | data) for kind, data in _item_events(item)]
    for number, (kind, data) in enumerate([*steps, (whole["status"], {"response": whole})]):
        event = {"type": f"response.{kind}", "sequence_number": number} | data
        yield f"event: response.{kind}\ndata: {json.dumps(event)}\n\n"


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    at, begun = {"item_id": item["id"]}, item | {"status": "in_progress"}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": begun | {"arguments": ""}}
        yield "function_call_arguments.delta", at | {"delta": item["arguments"]}
        yield "function_call_arguments.done", at | {key: item[key] for key in ("name", "arguments")}
    else:
        (part,), at = item["content"], at | {"content_index": 0}
        logprobs = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
        empty = part | {"text": ""} | {key: [] for key in logprobs}
        yield "output_item.added", {"item": begun | {"content": []}}
        yield "content_part.added", at | {"part": empty}
        yield f"{part['type']}.delta", at | logprobs | {"delta": part["text"]}
        yield f"{part['type']}.done", at | logprobs | {"text": part["text"]}
        yield "content_part.done", at | {"part": part}
    yield "output_item.done", {"item": item}
