"""Constrained replies on real chat templates: the parser reads all that they allow."""

import json
import zlib
from functools import cache

import numpy as np
import pytest

import chat_models
import scripted
from grpo.chat.grammar import ReplyGrammars
from grpo.chat.history import History
from grpo.chat.renderer import Renderer
from grpo.chat.tool_formats import tool_call
from grpo.chat.tool_parser import ToolParser
from grpo.errors import BadRequest
from grpo.inference.grammar import Matcher
from grpo.records import Chat, Turn

# One for each form of call, and of thought.
NAMES = [
    *("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_coder", "nemotron_3_nano"),
    *("glm4moe", "glm4_7", "laguna", "gemma4", "gptoss", "lfm2_2_5_v2", "olmo3_instruct"),
    *("llama3_1", "mistral_medium_3_5"),
]
SIZE = {"type": "string", "enum": ["S", "XL"]}
PROPERTIES = {
    "rush": {"type": "boolean"},
    "code": {"type": "string"},
    "count": {"type": "integer", "minimum": 1, "maximum": 99},
    "size": SIZE,
    "widths": {"type": "array", "items": {"type": "integer", "maximum": 9, "minimum": 0}},
}
ANSWER = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/size"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"size": SIZE},
}
USER = {"role": "user", "content": "Hi"}


def tool(name, properties, required=()):
    described = {key: each | {"description": "?"} for key, each in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(required)}
    function = {"name": name, "description": "?", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [tool("order", PROPERTIES, ["code", "count"]), tool("order_nothing", {})]


class Model:
    def __init__(self, name):
        self.model = chat_models.ChatModel(name, True)
        self.tokenizer = self.model.with_parser or self.model.tokenizer
        self.parser = ToolParser(Renderer(self.tokenizer, True), self.model.ends)
        self.grammars = ReplyGrammars(self.parser, self.tokenizer)
        tags = "</parameter>", "</arg_value>", '<|"|>', self.parser.reasoning.closing
        known = [tag for tag in tags if tag in self.parser.template.source]
        self.closers = list(map(self.model.ids, ['"', "'", *known]))

    def start(self, tools=TOOLS, **constraint):
        chat = Chat([USER], tools, self.model.options, **constraint)
        ids = History(self.parser).context_ids(chat)
        grammar = self.grammars.of(chat, self.parser.begun(chat, ids), self.model.ends)
        return chat, ids, Matcher(grammar, self.tokenizer)

    def random_reply(self, seed, **constraint):
        (chat, context, matcher), ids = self.start(**constraint), []
        rng = np.random.default_rng(seed)
        while not ids or ids[-1] not in self.model.ends:
            choices = allowed(matcher)
            tokens = [int(rng.choice(choices))]
            if len(choices) > 50 and rng.random() < 0.3:  # a free text ends soon
                fitting = [own for own in self.closers if accepts(matcher, own)]
                tokens = fitting[rng.integers(len(fitting))] if fitting else tokens
            assert all(map(matcher.advance, tokens))
            ids += tokens
        # Any end token is allowed, and a model knows which one its parser wants.
        own = (
            self.parser._probe[2]
            if "order" in self.model.text(ids)
            else self.parser.reasoning.after
        )
        ids[-1:] = self.model.ids(own) or ids[-1:]
        turn = Turn(context, tuple(ids), (), "end_token", masks=tuple(matcher.masks))
        return self.parser.read(chat, turn)


model_of = cache(Model)


def accepts(matcher, ids):
    return matcher._matcher.validate_tokens(ids) == len(ids)


def allowed(matcher):
    bits = np.frombuffer(zlib.decompress(matcher.masks[-1]), np.uint8)
    return np.flatnonzero(np.unpackbits(bits, bitorder="little"))


@pytest.mark.parametrize("name", NAMES)
def test_any_reply_under_a_forced_choice_is_a_call_that_fits(name):
    for seed in range(4):
        reply = model_of(name).random_reply(seed, forced=("order",))
        assert not reply.parse_error, reply.text
        ((called, arguments),) = [c["function"].values() for c in reply.message["tool_calls"]]
        assert called == "order"
        assert {"code", "count"} <= arguments.keys() <= PROPERTIES.keys(), reply.text
        assert isinstance(arguments["code"], str), reply.text
        assert arguments["count"] in range(1, 100), reply.text
        assert arguments.get("size", "S") in SIZE["enum"], reply.text
        assert arguments.get("rush", True) in (True, False), reply.text
        assert set(arguments.get("widths", [])) <= set(range(10)), reply.text


@pytest.mark.parametrize("name", NAMES)
def test_with_tools_and_a_schema_a_reply_is_a_call_or_the_json(name):
    kinds = set()
    for seed in range(10):
        reply = model_of(name).random_reply(seed, tools=TOOLS[1:], schema=ANSWER)
        if calls := reply.message.get("tool_calls"):
            assert calls == [tool_call("order_nothing", {})]
        else:
            assert json.loads(reply.message["content"])["city"] in SIZE["enum"], reply.text
        kinds.add(bool(calls))
    assert kinds == {True, False}


@pytest.mark.parametrize("name", NAMES)
def test_a_call_as_the_model_was_taught_to_write_it_is_allowed(name):
    model = model_of(name)
    arguments = {"code": "if a <b: </c>", "count": 12, "size": "XL", "widths": [1, 2]}
    message = {"role": "assistant", "content": "", "tool_calls": [tool_call("order", arguments)]}
    ids = model.model.would_sample([USER], message, TOOLS)
    *_, matcher = model.start(forced=("order", "order_nothing"))
    for place, token in enumerate(ids):
        assert token in allowed(matcher), model.model.text(ids[: place + 1])
        matcher.advance(token)


def closed(**properties):
    form = {"type": "object", "additionalProperties": False}
    return form | {"properties": properties, "required": list(properties)}


def taking(parameters):
    function = {"name": "order", "description": "?", "parameters": parameters}
    return {"tools": [{"type": "function", "function": function}], "forced": ("order",)}


NULL, BOX = {"type": "null"}, {"$ref": "#/$defs/box"}
DEFINED = {"$defs": {"size": SIZE, "box": closed(n={"const": 1}), "code": {"enum": ["1"]}}}


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "glm4_7", "gemma4", "olmo3_instruct"])
@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        (closed(x={"anyOf": [{"$ref": "#/$defs/size"}, NULL]}), ["S", "XL", None]),
        (closed(x={"anyOf": [SIZE, NULL]}), ["S", "XL", None]),
        (closed(x={"oneOf": [{"const": 1}, {"const": 2}]}), [1, 2]),
        (closed(x={"$ref": "#/$defs/code"}), ["1"]),
        (closed(x=BOX), [{"n": 1}]),
        (closed(x={"allOf": [BOX]}), [{"n": 1}]),
        (closed(y=BOX, x=closed(z={"$ref": "#/properties/y"})), [{"z": {"n": 1}}]),
        (BOX, [1]),
    ],
)
def test_an_argument_may_be_all_that_its_unions_and_references_allow(name, parameters, expected):
    found = set()
    for seed in range(24):
        reply = model_of(name).random_reply(seed, **taking(parameters | DEFINED))
        *_, last = reply.message["tool_calls"][0]["function"]["arguments"].values()
        found.add(json.dumps(last))
    assert found == set(map(json.dumps, expected))


def test_a_pattern_that_no_grammar_can_enforce_is_left_to_the_tool():
    text = {"type": "string", "pattern": "^(?!a)"}
    assert model_of("qwen2_5").random_reply(0, **taking(closed(x=text))).message["tool_calls"]


def test_arguments_that_are_not_listed_are_refused_where_the_form_names_each():
    with pytest.raises(BadRequest, match='"order" under `properties`'):
        model_of("qwen3_coder").start(**taking({"additionalProperties": SIZE}))


@pytest.mark.parametrize("key", ["name", "type"])
def test_json_that_starts_like_a_call_is_an_answer(key):
    constraint = {"tools": TOOLS[1:], "schema": closed(**{key: {"const": "Ann"}})}
    replies = [model_of("llama3_1").random_reply(seed, **constraint) for seed in range(8)]
    assert not any(reply.parse_error for reply in replies)
    answers = [json.loads(r.message["content"]) for r in replies if "tool_calls" not in r.message]
    assert 0 < answers.count({key: "Ann"}) == len(answers) < 8


def test_a_grammar_that_fails_on_a_token_that_it_allowed_ends_the_reply():
    matcher = Matcher('start: "\u2603 a"', scripted.TOKENIZER)  # which cannot spell that
    assert not matcher.advance(int(allowed(matcher)[0]))


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "cannot be enforced.*uniqueItems"),
        ({"schema": {"type": "nonsense"}}, "cannot be enforced.*nonsense"),
        ({"schema": {"not": NULL}}, 'cannot be enforced.*"not"'),
        ({"schema": {"oneOf": [{"enum": [1, 2]}, {"const": 2}]}}, "enforced: oneOf.*supported. S"),
        ({"schema": {"type": "string", "pattern": "^(?!a)"}}, r"pattern .*\(\?!a\).*look-around"),
        ({"forced": ("absent",)}, "absent, which is not among the tools"),
    ],
)
def test_what_cannot_be_enforced_is_refused(constraint, message):
    with pytest.raises(BadRequest, match=message):
        model_of("qwen3").start(**constraint)
