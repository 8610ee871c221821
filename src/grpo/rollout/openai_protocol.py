"""OpenAI's chat completions, as JSON: a request to a Chat, and a Reply to a response."""

import json
import zlib
from array import array
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from grpo.errors import BadRequest, UserError
from grpo.records import Chat, Reply

MODEL_NAME = "policy"
# These change nothing in a reply, or are the run's to decide.
_ACCEPTED = {"model", "user", "metadata", "store", "service_tier", "safety_identifier"}
_ACCEPTED |= {"prompt_cache_key", "temperature", "seed"}
# These are honoured only at the values that change nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "n": [1],
    "top_p": [1],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "top_logprobs": [0],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "parallel_tool_calls": [True],
}


class _Part(BaseModel):
    type: Literal["text"]
    text: str


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = ""


class _ToolCall(BaseModel):
    id: str | None = None
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: dict[str, Any]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    stop: str | list[str] = []
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stream: bool = False
    stream_options: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] = {}


def read_body(raw: bytes) -> Body:
    try:
        body = Body(**{k: v for k, v in json.loads(raw).items() if v is not None})
    except ValidationError as error:
        invalid = error.errors()[-1]
        field = ".".join(map(str, invalid["loc"]))
        raise BadRequest(f"{field} cannot be honoured: {invalid['msg']}.") from None
    except (ValueError, AttributeError, RecursionError):
        raise BadRequest("The body is not a JSON object.") from None
    for key, value in (body.model_extra or {}).items():
        if key not in _ACCEPTED and value not in _NEUTRAL.get(key, ()):
            raise BadRequest(
                f"{key}={value!r:.80} cannot be honoured: in training, each reply is one plain "
                "sample of the model. Leave it out."
            )
    if body.messages[-1].role == "assistant":
        text = "The last message is the assistant's. End with a user's or a tool's."
        raise BadRequest(text, of_messages=True)
    return body


def chat_of(body: Body, options: Mapping[str, Any]) -> Chat:
    from grpo.chat.options import checked_options

    try:
        own = checked_options(body.chat_template_kwargs, "chat_template_kwargs")
    except UserError as error:
        raise BadRequest(str(error)) from None
    names = {call.id: call.function.name for m in body.messages for call in m.tool_calls or ()}
    tools = [tool.model_dump() for tool in body.tools if body.tool_choice == "auto"]
    stop = (body.stop,) if isinstance(body.stop, str) else tuple(body.stop)
    messages = [_for_template(message, names) for message in body.messages]
    return Chat(
        messages, tools, {**options, **own}, stop, body.max_completion_tokens or body.max_tokens
    )


def _for_template(given: _Message, names: Mapping[str | None, str]) -> dict[str, Any]:
    """Without the ids, which a client may draw at random."""
    role, content = "system" if given.role == "developer" else given.role, given.content or ""
    text = content if isinstance(content, str) else "".join(part.text for part in content)
    others = {
        "name": given.name or (names.get(given.tool_call_id) if role == "tool" else None),
        "reasoning_content": given.reasoning_content,
        "tool_calls": [_call_for_template(call.function) for call in given.tool_calls or ()],
    }
    return {"role": role, "content": text} | {k: value for k, value in others.items() if value}


def _call_for_template(function: _Function) -> dict[str, Any]:
    from grpo.chat.tool_formats import tool_call

    try:
        return tool_call(function.name, function.arguments or None)
    except (ValueError, RecursionError):
        text = f"The arguments of a call of {function.name} are no JSON object."
        raise BadRequest(text, of_messages=True) from None


def completion(reply: Reply) -> dict[str, Any]:
    """Its ids and its time are the same in every run."""
    from grpo.chat.reasoning_parser import thought_of

    turn, message = reply.turn, reply.message
    number = zlib.crc32(array("q", turn.context_ids + turn.sampled_ids))
    calls = [
        {
            "id": f"call_{number:08x}{index}",
            "type": "function",
            "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])},
        }
        for index, call in enumerate(message.get("tool_calls", ()))
    ]
    said = {"role": "assistant", "content": message["content"] or (None if calls else "")}
    said |= {"tool_calls": calls} if calls else {}
    if thought := thought_of(message):
        said["reasoning_content"] = thought
    reason = "length" if turn.truncated else "tool_calls" if calls else "stop"
    read, written = len(turn.context_ids), len(turn.sampled_ids)
    return {
        "id": f"chatcmpl-{number:08x}",
        "object": "chat.completion",
        "created": 1,
        "model": MODEL_NAME,
        "choices": [{"index": 0, "message": said, "finish_reason": reason, "logprobs": None}],
        "usage": {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        },
    }


def events(whole: dict[str, Any], with_usage: bool) -> Iterator[str]:
    """A finished completion as a stream."""
    (choice,), head = whole["choices"], whole | {"object": "chat.completion.chunk", "usage": None}
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": n} for n, call in enumerate(delta["tool_calls"])]
    parts = [(delta, None), ({}, choice["finish_reason"])]
    chunks = [head | {"choices": [{"index": 0, "delta": d, "finish_reason": r}]} for d, r in parts]
    chunks += [head | {"choices": [], "usage": whole["usage"]}] if with_usage else []
    for data in (*map(json.dumps, chunks), "[DONE]"):
        yield f"data: {data}\n\n"


def error(message: str, code: str | None = None) -> dict[str, Any]:
    kind = "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
