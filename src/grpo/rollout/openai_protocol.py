"""OpenAI's chat completions, as JSON: a request to a Chat, and a Reply to a response."""

import base64
import json
import math
import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from grpo.errors import BadRequest, UserError
from grpo.records import Chat, Reply, Turn

MAX_TOP_LOGPROBS = 20  # as at OpenAI
# These do not change the distribution of a reply, or are the run's to decide.
_ACCEPTED = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "storage_routing"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction"),
    *("verbosity", "truncation", "max_tool_calls", "temperature", "seed"),
}
# These are honoured only at the values that change nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "n": [1],
    "top_p": [1],
    "top_k": [0, -1],
    "min_p": [0],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "background": [False],
}
_MEDIA_KEYS = "audio", "image", "images", "image_url", "video", "videos", "files", "attachments"
_FIXES = {
    "n": "Make a call for each reply.",
    "top_p": "Leave it out, and give the run --top-p.",
    "top_k": "Leave it out, and give the run --top-k.",
    "functions": "Use tools.",
    "function_call": "Use tool_choice.",
    "conversation": "Use previous_response_id.",
}


def as_list(wrap: Callable[[str], Any]) -> BeforeValidator:
    """For a field that takes a string in place of a list of one item."""
    return BeforeValidator(lambda value: [wrap(value)] if isinstance(value, str) else value)


class _Function(BaseModel):
    name: str
    arguments: Any = ""


class _ToolCall(BaseModel):
    id: str | None = None
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    refusal: str | None = None
    function_call: None = None  # it would not reach the model

    @model_validator(mode="before")
    @classmethod
    def _loses_nothing(cls, given: Any) -> Any:
        """Clients add keys of their own to a message, so only these are refused."""
        if isinstance(given, dict):
            if key := next(filter(given.get, _MEDIA_KEYS), None):
                raise ValueError(f"{key} would not reach the model. Put images in the content")
            if "content" not in given and given.get("role") != "assistant":
                raise ValueError("it has no content")
        return given


class _Tool(BaseModel):
    type: Literal["function"]
    function: dict[str, Any]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] = {"type": "text"}
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], as_list(str)] = []
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    reasoning_effort: str | None = None
    stream: bool = False
    stream_options: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] = {}


Model = TypeVar("Model", bound=BaseModel)


def validated(kind: type[Model], fields: Mapping[str, Any]) -> Model:
    try:
        return kind.model_validate({k: value for k, value in fields.items() if value is not None})
    except ValidationError as error:
        invalid = error.errors()[0]
        field = ".".join(map(str, invalid["loc"]))
        given = "" if invalid["type"] == "missing" else f"={invalid['input']!r:.80}"
        cause = invalid["msg"].removeprefix("Value error, ")
        raise BadRequest(f"{field}{given} cannot be honoured: {cause}.") from None


def read_body(fields: Mapping[str, Any]) -> Body:
    body = validated(Body, fields)
    for key, value in (body.model_extra or {}).items():
        if key not in _ACCEPTED and value not in _NEUTRAL.get(key, ()):
            raise BadRequest(
                f"{key}={value!r:.80} cannot be honoured: in training, each reply is one sample "
                f"of the model under the run's settings. {_FIXES.get(key, 'Leave it out.')}"
            )
    if body.messages[-1].role == "assistant":
        text = "The last message is the assistant's. End with a user's or a tool's."
        raise BadRequest(text, of_messages=True)
    return body


def chat_of(body: Body, options: Mapping[str, Any]) -> Chat:
    from grpo.chat.options import checked_options

    effort = {"reasoning_effort": body.reasoning_effort}  # some templates read it
    try:
        own = checked_options(effort | body.chat_template_kwargs, "chat_template_kwargs")
    except UserError as error:
        raise BadRequest(str(error)) from None
    names = {c.id: c.function.name for m in body.messages for c in m.tool_calls or () if c.id}
    tools, forced = _chosen(body)
    return Chat(
        [_for_template(each, names, f"messages.{n}") for n, each in enumerate(body.messages)],
        tools,
        {**options, **own},
        tuple(body.stop),
        body.max_completion_tokens or body.max_tokens,
        forced=forced,
        parallel_tool_calls=body.parallel_tool_calls,
        schema=_schema(body.response_format),
        top_logprobs=body.top_logprobs,
    )


def _chosen(body: Body) -> tuple[list[dict[str, Any]], tuple[str, ...]]:
    """(the tools that the model is shown, those of which it must call one)"""
    tools, names = [tool.model_dump() for tool in body.tools], list[Any]()
    if None in (offered := [_name(tool) for tool in tools]):
        raise BadRequest(f"tools.{offered.index(None)} has no name. Give each function one.")
    match body.tool_choice:
        case "auto":
            return tools, ()
        case "none":
            return [], ()
        case "required":
            names = offered
        case {"type": "function"}:
            names = [_name(body.tool_choice)]
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
            names = list(map(_name, allowed))
            if mode == "auto" and {*names} <= {*offered}:
                return [tool for tool in tools if _name(tool) in names], ()
    if not (names and {*names} <= {*offered}):
        raise BadRequest(
            f"tool_choice={body.tool_choice!r:.200} cannot be honoured with the tools "
            f"{offered!r:.200}. Use auto or none, or with tools, required or some of their names."
        )
    return tools, tuple(names)


def _name(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return None


def _schema(response_format: dict[str, Any]) -> dict[str, Any] | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise BadRequest(
        f"response_format or text.format {response_format!r:.200} cannot be honoured. Use the type "
        "text, json_object, or json_schema with a schema."
    )


def parts(content: Any, where: str) -> list[dict[str, Any]]:
    """A message's content in either API, as text parts and image parts that hold a file's bytes."""
    given = [] if content is None else content if isinstance(content, list) else [content]
    return [_part(part, where) for part in given]


def _part(part: Any, where: str) -> dict[str, Any]:
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"image": bytes(image)}:  # it has been read before
            return {"type": "image", "image": image}
        case {"image_url": str(url) | {"url": str(url)}}:
            return {"type": "image", "image": _decoded(url, where)}
    raise BadRequest(
        f"{where} holds {part!r:.120}, which cannot be honoured. Send text, or an image as a data: "
        "URL. The endpoint keeps no files."
    )


def _decoded(url: str, where: str) -> bytes:
    head, _, data = url.partition(",")
    if head.lower().startswith("data:") and head.lower().endswith(";base64"):
        with suppress(ValueError):
            return base64.b64decode("".join(data.split()), validate=True)
    raise BadRequest(
        f"{where} holds the image_url {url!r:.80}, which cannot be honoured. The endpoint fetches "
        "nothing: send the file in valid base64, as data:image/png;base64,..."
    )


def _for_template(given: _Message, names: Mapping[str, str], where: str) -> dict[str, Any]:
    """Without the ids, which a client may draw at random."""
    role = "system" if given.role == "developer" else given.role
    content: Any = parts(given.content, where)
    if all(part["type"] == "text" for part in content):
        content = "".join(part["text"] for part in content) or given.refusal or ""
    others = {
        "name": given.name or (names.get(given.tool_call_id or "") if role == "tool" else None),
        "reasoning_content": given.reasoning_content or given.reasoning or given.thinking,
        "tool_calls": [_call_for_template(call.function) for call in given.tool_calls or ()],
    }
    return {"role": role, "content": content} | {k: value for k, value in others.items() if value}


def _call_for_template(function: _Function) -> dict[str, Any]:
    from grpo.chat.tool_formats import tool_call

    try:
        return tool_call(function.name, function.arguments or None)
    except (ValueError, RecursionError):
        text = f"The arguments of a call of {function.name} are no JSON object."
        raise BadRequest(text, of_messages=True) from None


def completion(reply: Reply, model: str, logprobs: Any = None) -> dict[str, Any]:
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
        "model": model,
        "choices": [{"index": 0, "message": said, "finish_reason": reason, "logprobs": logprobs}],
        "usage": {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        },
    }


def logprobs(turn: Turn, decode: Callable[[Sequence[int]], str]) -> dict[str, Any]:
    """Of every sampled token, with the end token, as in vLLM."""
    anchor = turn.context_ids[-1]  # some tokenizers drop the space before a text's first token
    skip = len(decode([anchor]))

    def entry(token: int, logp: float) -> dict[str, Any]:
        text = decode([anchor, token])[skip:]
        spelled = [] if "\ufffd" in text else list(text.encode())  # a part of a character
        return {"token": text, "bytes": spelled, "logprob": logp}

    content = []
    for index, pair in enumerate(zip(turn.sampled_ids, turn.sampler_logp, strict=True)):
        top = turn.top_logprobs[index] if turn.top_logprobs else {}
        ranked = sorted(top.items(), key=lambda each: -each[1])
        others = [entry(token, logp) for token, logp in ranked if math.isfinite(logp)]
        content.append(entry(*pair) | {"top_logprobs": others})
    return {"content": content, "refusal": None}


def events(whole: dict[str, Any], with_usage: bool) -> Iterator[str]:
    """A finished completion as a stream."""
    (choice,), head = whole["choices"], whole | {"object": "chat.completion.chunk", "usage": None}
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": n} for n, call in enumerate(delta["tool_calls"])]
    pieces = [
        {"delta": {"role": delta.pop("role")}},  # clients count a first chunk's logprobs twice
        {"delta": delta, "logprobs": choice["logprobs"]},
        {"delta": {}, "finish_reason": choice["finish_reason"]},
    ]
    chunks = [head | {"choices": [{"index": 0, "finish_reason": None} | each]} for each in pieces]
    chunks += [head | {"choices": [], "usage": whole["usage"]}] if with_usage else []
    for data in (*map(json.dumps, chunks), "[DONE]"):
        yield f"data: {data}\n\n"


def error(message: str, code: str | None = None) -> dict[str, Any]:
    kind = "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
