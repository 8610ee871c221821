"""The grammar of a reply that must call a tool or fit a JSON schema, in llguidance's Lark.

The form of a call is read off the chat template, by having it write some.
"""

import json
import re
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

from grpo.chat.tool_formats import alternatives, json_types, listed_in, tool_call
from grpo.chat.tool_parser import ToolParser, any_of
from grpo.errors import BadRequest
from grpo.records import Chat

_NAME, _KEYS = "probe_weather", ("probe_a", "probe_b")
_NUMBERS, _TEXTS = (86751, 86752), ("Oslo", "Bern")
# With free white space, a small model can go on writing it until it is truncated.
_JSON = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_TEXT, _SPACE = "/(?s:.*)/", r"/\n{1,2}/"
_IRREGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # look-around, back-references, word boundaries
_UNLISTED = "additionalProperties", "patternProperties", "allOf", "$ref"
_PYTHON_STRING = r"/'([^'\\\x00-\x1f]|\\['\\nt])*'/"


class ReplyGrammars:
    def __init__(self, parser: ToolParser, tokenizer: Any) -> None:
        self._parser, self._reasoning = parser, parser.reasoning
        self._eos_id = tokenizer.eos_token_id
        self._added = {t: id_ for t, id_ in tokenizer.get_added_vocab().items() if t.strip()}
        self._any_added = re.compile(f"({any_of(self._added).pattern})")

    def of(self, chat: Chat, begun: str, end_ids: Collection[int]) -> str:
        """`begun` is the reply's start, which the prompt wrote. A reply makes one call at most."""
        rules: list[str] = []
        functions = [tool.get("function", tool) for tool in chat.tools]
        choices = [
            self._call(function, rules)
            for function in functions
            if not chat.forced or function["name"] in chat.forced
        ]
        if not chat.forced:
            choices.append(f"{self._literal(self._reasoning.before)} {_json(chat.schema, rules)}")
        if not choices:
            raise BadRequest(f"tool_choice names {chat.forced[0]}, which is not among the tools.")
        # llguidance allows the tokenizer's end token where a grammar may end. Others are spelled.
        others = ",".join(str(id_) for id_ in sorted(end_ids) if id_ != self._eos_id)
        end = f"<[{others}]>{'?' * (self._eos_id in end_ids)}" if others else ""
        start = f"start: {self._thought(begun, rules)} ({' | '.join(choices)}) {end}"
        return "\n".join([start, *rules])

    def _thought(self, begun: str, rules: list[str]) -> str:
        """A model that thinks does so freely, and is held to the rest afterwards."""
        reasoning = self._reasoning
        is_open = reasoning.leaves_open(begun)
        if not is_open and (reasoning.closing in begun or not reasoning.has_marks):
            return f"{_SPACE}?" * bool(begun)
        # Where a reply has a header, as gpt-oss's, that comes again after the thought.
        gap = reasoning.end_of_thought("").partition(reasoning.closing)[2]
        header = self._literal(gap.removesuffix(reasoning.before)) if reasoning.before else ""
        thought = f"{self._text_until(reasoning.closing, rules)} {header or f'{_SPACE}?'}"
        return thought if is_open else f"({_SPACE}? {self._literal(reasoning.opening)} {thought})?"

    def _call(self, function: dict[str, Any], rules: list[str]) -> str:
        given = function.get("parameters") or {"properties": {}}
        schema = {"type": "object", "additionalProperties": "properties" not in given} | given
        name, numbers = json.dumps(function["name"]), self._probes[0]
        if found := re.fullmatch(rf'(.*){_NAME}(.*?)\{{"{_KEYS[0]}".*?\}}(.*)', numbers, re.DOTALL):
            head, middle, tail = map(self._literal, found.groups())
            return f"{head} {name} {middle} {_json(schema, rules, lenient=True)} {tail}"
        return self._keyword_call(name, given, rules)

    def _keyword_call(self, name: str, root: dict[str, Any], rules: list[str]) -> str:
        """For a form that writes each argument's name and value apart."""
        with_numbers, with_texts, bare = self._probes
        numbers, texts = _between(with_numbers, _NUMBERS), _between(with_texts, _TEXTS)
        head, first, equals, comma, _, tail = numbers
        quotes = texts[2].removeprefix(equals), texts[5].removesuffix(tail)
        # Without quotes, a tag closes each value.
        tag = "" if quotes[1] else "".join(re.findall(r"\A\s*<[^>]*>", tail))
        if not (quotes[1] or (tag and comma.startswith(tag))):
            raise _unknown_form(with_texts)
        comma, tail = comma.removeprefix(tag), tail.removeprefix(tag)
        choices = []
        for schema in alternatives(root, root):
            required, arguments = schema.get("required", ()), []
            properties = dict(schema.get("properties", {}))
            properties |= {key: {} for key in required if key not in properties}
            if not properties and any(map(schema.get, _UNLISTED)):
                raise BadRequest(
                    f"This model's calls have a grammar only for arguments that are listed. Put "
                    f"those of {name} under `properties`, or leave tool_choice at auto."
                )
            for key, own in properties.items():
                values = " | ".join(
                    value
                    for choice in alternatives(own, root)
                    for value in self._values(_rooted(choice, root), quotes, tag, rules)
                )
                argument = f"{json.dumps(key)} {self._literal(equals)} ({values})"
                arguments.append((_rule(argument, rules), key in required))
            # In the schema's order. Any one may be the first, if none before it is required.
            later = [f"({self._literal(comma)} {x}){'?' * (not must)}" for x, must in arguments]
            for index, (rule, must) in enumerate(arguments):
                rest = " ".join(later[index + 1 :])
                choices.append(f"{self._literal(first)} {rule} {rest} {self._literal(tail)}")
                if must:
                    break
            else:
                choices.append(self._literal(bare.partition(_NAME)[2]))
        return f"{self._literal(head)} {name} ({' | '.join(choices)})"

    def _values(
        self, schema: dict[str, Any], quotes: tuple[str, str], tag: str, rules: list[str]
    ) -> Iterator[str]:
        """The ways to write an argument's value, each with the `tag` that closes it."""
        listed = listed_in(schema)
        types = json_types(schema) or ({"object"} if "$ref" in schema else {"string"})
        if quotes[0] in ("'", '"'):  # Python's form, whose parser reads JSON's values too
            yield _json(schema, rules, lenient=True)
            if quotes[0] == "'" and listed:
                yield from (json.dumps(repr(value)) for value in listed)
            elif quotes[0] == "'" and "string" in types:
                yield _PYTHON_STRING
        elif listed:
            for value in listed:
                text = value.join(quotes) if isinstance(value, str) else json.dumps(value)
                yield self._literal(text + tag)
        else:
            if "string" in types:
                text = self._text_until(quotes[1] or tag.strip(), rules)
                yield f"{self._literal(quotes[0])} {text}"
            if others := sorted(types - {"string"}):
                value = _json(schema | {"type": others}, rules, lenient=True)
                yield f"{value} {self._literal(tag)}"

    def _text_until(self, end: str, rules: list[str]) -> str:
        """Any text, and then `end`."""
        if end in self._added:
            return f"{_ANY_TEXT} {self._literal(end)}"
        rules.append(f"text{len(rules)}[lazy]: {_ANY_TEXT} {json.dumps(end)}")
        return f"text{len(rules) - 1}"

    def _literal(self, text: str) -> str:
        """A brace and a key stand alone, so that a call and a JSON answer can start alike."""
        pieces = self._any_added.split(text)
        words = [
            f"<[{self._added[piece]}]>" if index % 2 else json.dumps(part)
            for index, piece in enumerate(pieces)
            for part in ([piece] if index % 2 else re.split(r'\A(\{)("\w+")?', piece))
            if part
        ]
        return " ".join(words) or '""'

    @cached_property
    def _probes(self) -> list[str]:
        """A call with two numbers, with two texts and with no arguments, without any thought."""
        tables = [dict(zip(_KEYS, values, strict=False)) for values in (_NUMBERS, _TEXTS, ())]
        written = [self._parser.as_written(tool_call(_NAME, table))[1] for table in tables]
        return [text.rpartition(self._reasoning.closing)[2].lstrip("\n") for text in written]


def _between(call: str, values: tuple[object, object]) -> list[str]:
    """The six texts around a probe's name, keys and values."""
    marks = _NAME, _KEYS[0], values[0], _KEYS[1], values[1]
    if found := re.fullmatch("(.*)".join(["", *map(str, marks), ""]), call, re.DOTALL):
        return list(found.groups())
    raise _unknown_form(call)


def _unknown_form(call: str) -> BadRequest:
    return BadRequest(
        f"No grammar is known for tool calls such as {call!r:.200}. Leave tool_choice at auto, "
        "and ask for no JSON schema beside tools."
    )


def _rooted(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """A part of `root` that stands alone, with its references intact."""
    if "$ref" not in json.dumps(schema):
        return schema
    whole = json.dumps(schema | {"$defs": {"root": root}})
    return dict(json.loads(re.sub(r'"\$ref": "#(?=["/])', '"$ref": "#/$defs/root', whole)))


def _json(schema: Any, rules: list[str], lenient: bool = False) -> str:
    """`lenient` skips the keywords that a grammar cannot enforce, as OpenAI does for a tool."""
    options = _JSON | {"lenient": lenient, "coerce_one_of": lenient}
    if lenient:
        schema = json.loads(json.dumps(schema), object_hook=_without_irregular_pattern)
    return _rule(f"%json {json.dumps(schema | {'x-guidance': options})}", rules)


def _without_irregular_pattern(table: dict[str, Any]) -> dict[str, Any]:
    if isinstance(pattern := table.get("pattern"), str) and _IRREGULAR.search(pattern):
        del table["pattern"]
    return table


def _rule(body: str, rules: list[str]) -> str:
    rules.append(f"rule{len(rules)}: {body}")
    return f"rule{len(rules) - 1}"
