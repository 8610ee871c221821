"""Both APIs as JSON. OpenAI's own types are the oracle for what they send back."""

import base64
import json
from dataclasses import replace

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from grpo.errors import BadRequest
from grpo.records import Chat, Reply, Turn
from grpo.rollout import openai_protocol as protocol
from grpo.rollout import openai_responses as responses

USER = {"role": "user", "content": "?"}
FUNCTIONS = [{"name": name, "parameters": {"type": "object"}} for name in "ab"]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
FLAT = [{"type": "function", "description": None, **function} for function in FUNCTIONS]
PLAIN, SCHEMA = Chat([USER], TOOLS), {"type": "array"}
CALL = {"type": "function", "function": {"name": "a", "arguments": {"x": 1}}}
SAID = {"role": "assistant", "content": "So", "reasoning_content": "Hm", "tool_calls": [CALL]}
TOP = ({1: -2.0, 2: -0.5}, {3: 0.0, 1: -float("inf")})
TURN = Turn((0,), (2, 3), (-0.5, 0.0), "end_token", top_logprobs=TOP)


def by_chat(**fields):
    return protocol.chat_of(protocol.read_body({"messages": [USER], "tools": TOOLS} | fields), {})


def by_responses(stored=None, **fields):
    fields = {"input": "?", "tools": FLAT} | fields
    asked = responses.translated(fields, stored or responses.Stored())
    return protocol.chat_of(protocol.read_body(asked), {})


def completed(turn=TURN):
    words = ["x", " no", " é", "."]
    logprobs = protocol.logprobs(turn, lambda ids: "".join(words[i] for i in ids).strip())
    return protocol.completion(Reply(SAID, turn, ""), "m", logprobs)


def responded(stored, turn=TURN, **fields):
    fields = {"input": "?"} | fields
    return responses.response(completed(turn), fields, responses.translated(fields, stored), stored)


def allowed(mode, tools):
    return {"type": "allowed_tools", "mode": mode, "tools": tools}


@pytest.mark.parametrize(
    ("chat", "response", "changes"),
    [
        ({"prompt_cache_retention": "24h", "verbosity": "low", "store": False}, None, {}),
        ({"messages": [USER | {"images": [], "id": "m"}]}, {"text": {"format": None}}, {}),
        ({"tool_choice": "none"}, None, {"tools": []}),
        ({"tool_choice": "required"}, None, {"forced": ("a", "b")}),
        ({"tool_choice": TOOLS[1]}, {"tool_choice": FLAT[1]}, {"forced": ("b",)}),
        (
            {"tool_choice": {"allowed_tools": allowed("required", TOOLS[:1])}},
            {"tool_choice": allowed("required", FLAT[:1])},
            {"forced": ("a",)},
        ),
        (
            {"tool_choice": {"allowed_tools": allowed("auto", TOOLS[:1])}},
            {"tool_choice": allowed("auto", FLAT[:1])},
            {"tools": TOOLS[:1]},
        ),
        ({"parallel_tool_calls": False}, None, {"parallel_tool_calls": False}),
        ({"top_logprobs": 3}, None, {"top_logprobs": 3}),
        ({"max_tokens": 5}, {"max_output_tokens": 5}, {"max_tokens": 5}),
        (
            {"reasoning_effort": "low"},
            {"reasoning": {"effort": "low", "summary": "auto"}},
            {"options": {"reasoning_effort": "low"}},
        ),
        (
            {"response_format": {"type": "json_object"}},
            {"text": {"format": {"type": "json_object"}}},
            {"schema": {"type": "object"}},
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            {"text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}}},
            {"schema": SCHEMA},
        ),
    ],
)
def test_both_apis_make_the_same_chat(chat, response, changes):
    assert by_chat(**chat) == by_responses(**response or chat) == replace(PLAIN, **changes)


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content", "thinking"])
def test_a_thought_on_a_message_is_kept(key):
    messages = [USER, {"role": "assistant", "content": "So", key: "Hm"}, USER]
    assert by_chat(messages=messages).messages[1]["reasoning_content"] == "Hm"


@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes])
def test_an_image_in_a_message_or_a_result_becomes_its_bytes(encode):
    image = bytes(range(256))
    url, text = f"data:image/png;base64,{encode(image).decode()}", {"type": "text", "text": "?"}
    content = [text, {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}]
    output = [text | {"type": "input_text"}, {"type": "input_image", "image_url": url}]
    result = {"type": "function_call_output", "call_id": "1", "output": output}
    stored = responses.Stored()
    first = responded(stored, input=[USER | {"content": output}])
    shown = {"content": [text, {"type": "image", "image": image}]}
    expected = [USER | shown, SAID, {"role": "tool"} | shown]
    messages = [USER | {"content": content}, SAID, {"role": "tool", "content": content}]
    assert by_chat(messages=messages).messages == expected
    again = by_responses(stored, input=[result], previous_response_id=first["id"])
    assert again.messages == expected


def holding(**part):
    return [USER | {"content": [part]}]


def test_a_response_comes_back_as_the_message_that_it_was():
    stored = responses.Stored()
    first = responded(stored, instructions="Only for this one.")
    result = {"type": "function_call_output", "call_id": first["output"][2]["call_id"]}
    result["output"] = [{"type": "input_text", "text": "1"}]
    ids = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    for fields in (
        {"input": [USER, *first["output"], result]},
        {"input": [USER, *ids, result]},
        {"input": [result], "previous_response_id": first["id"]},
    ):
        tool = {"role": "tool", "content": "1", "name": "a"}
        assert by_responses(stored, **fields).messages == [USER, SAID, tool]


@pytest.mark.parametrize(
    ("read", "fields", "words"),
    [
        (by_chat, {"n": 2}, "n=2 .* a call for each"),
        (by_chat, {"functions": FUNCTIONS}, "functions=.* Use tools"),
        (by_chat, {"tools": [{"type": "function", "function": {}}]}, "tools.0 has no name"),
        (by_chat, {"tool_choice": {"type": "function", "name": "c"}}, "tool_choice=.*'a', 'b'"),
        (by_chat, {"tool_choice": "required", "tools": []}, "tool_choice='required'"),
        (by_chat, {"messages": [USER | {"function_call": {}}]}, "messages.0.function_call"),
        (by_chat, {"response_format": {"type": "json_schema"}}, "with a schema"),
        (by_chat, {"messages": holding(image_url={"url": "file:a.png"})}, "0 .*file:.* fetches no"),
        (by_chat, {"messages": holding(image_url="data:;base64,a?b=")}, "valid base64"),
        (by_chat, {"messages": holding(type="input_audio")}, "messages.0 holds .*input_audio"),
        (by_responses, {"input": holding(image_url="http://a.invalid")}, "input.0 .* fetches no"),
        (by_responses, {"input": holding(file_id="f", image_url=None)}, "file_id.* as a data: URL"),
        (by_chat, {"messages": [USER | {"images": ["AAAA"]}]}, "0=.*images would not reach"),
        (by_responses, {"input": [USER | {"images": ["AAAA"]}]}, "images would not reach"),
        (by_chat, {"messages": [{"role": "user", "text": "?"}]}, "messages.0=.*has no content"),
        (by_chat, {"stop": ""}, "stop.0=''"),
        (by_responses, {"text": {"type": "json_object"}}, "text.type='json_object'"),
        (by_responses, {"text": {"format": "json"}}, "format='json'"),
        (by_responses, {"reasoning": {"max_tokens": 5}}, "reasoning.max_tokens=5"),
        (by_responses, {"input": []}, "input is empty"),
        (by_responses, {"input": 5}, "input=5"),
        (by_responses, {"input": [{"type": "reasoning", "id": "rs_1"}]}, "input.0=.*this episode"),
        (by_responses, {"input": holding(type="input_file")}, "input.0 holds"),
        (by_responses, {"previous_response_id": "resp_1"}, "no response of this episode"),
        (by_responses, {"conversation": "c"}, "Use previous_response_id"),
        (by_responses, {"background": True}, "background=True"),
        (by_responses, {"tools": [{"type": "web_search"}]}, "tools.0.type='web_search'"),
        (by_responses, {"response_format": {}}, "response_format is a field of chat"),
    ],
)
def test_a_refusal_names_the_field(read, fields, words):
    with pytest.raises(BadRequest, match=words):
        read(**fields)


def data_of(stream):
    lines = "".join(stream).splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def test_logprobs_are_those_of_the_sampled_tokens_and_their_ranked_rivals():
    first, last = ChatCompletion(**completed()).choices[0].logprobs.content
    assert (first.token, first.bytes, first.logprob) == (" é", [32, 195, 169], -0.5)
    assert [(each.token, each.logprob) for each in first.top_logprobs] == [
        (" é", -0.5),
        (" no", -2),
    ]
    assert [each.token for each in last.top_logprobs] == ["."]
    chunks = [ChatCompletionChunk(**data) for data in data_of(protocol.events(completed(), False))]
    streamed = [chunk.choices[0].logprobs.content for chunk in chunks if chunk.choices[0].logprobs]
    assert streamed == [[first, last]]


@pytest.mark.parametrize(
    ("reason", "status"), [("end_token", "completed"), ("length", "incomplete")]
)
def test_a_response_and_its_events_fit_openais_types(reason, status):
    whole = responded(responses.Stored(), replace(TURN, finish_reason=reason))
    assert Response(**whole).status == status
    assert [each.logprob for each in Response(**whole).output[1].content[0].logprobs] == [-0.5, 0]
    stream = TypeAdapter(list[ResponseStreamEvent]).validate_python(
        data_of(responses.events(whole))
    )
    assert [each.delta for each in stream if hasattr(each, "delta")] == ["Hm", "So", '{"x": 1}']
    assert stream[-1].type == f"response.{status}"
