"""The forms in which models write tool calls, for tokenizers that have no `response_template`."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

Call = tuple[Any, Any]  # (name, arguments)
Schemas = Sequence[dict[str, Any]]

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_KINDS: dict[type, set[str]] = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
    str: set(),
}
_TYPES: dict[type, str] = {kind: min(names, default="string") for kind, names in _KINDS.items()}


@dataclass(frozen=True)
class CallFormat:
    opening: str  # a regular expression
    closing: str  # or "", if a call runs to the next opening or to the end
    read: Callable[[str], Iterator[Call]]  # from the text between the two
    quotes: bool = True  # whether it writes 5 and "5" differently

    def split(self, text: str, tools: Schemas) -> tuple[str, list[dict[str, Any]]]:
        """(what is said beside the calls, the calls). A malformed call raises."""
        content, *blocks = re.split(self.opening, text)
        calls: list[dict[str, Any]] = []
        for block in blocks:
            body, closed, rest = block.rpartition(self.closing) if self.closing else (block, 1, "")
            if not closed:
                raise ValueError(f"it does not end with {self.closing}")
            found = [tool_call(*call) for call in self.read(body.strip())]
            for call in found:
                _cast(call["function"], tools, self.quotes)
            if not found:
                raise ValueError("it names no tool")
            calls, content = calls + found, content + rest
        return content.strip() if calls else content, calls


def tool_call(name: Any, arguments: Any) -> dict[str, Any]:
    """As transformers and TRL write one."""
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict | None)):
        raise ValueError('it needs a "name", and "arguments" that are an object')
    json.dumps([name, arguments], ensure_ascii=False).encode()  # templates write them as JSON
    return {"type": "function", "function": {"name": name, "arguments": arguments or {}}}


def tool_calls_of(message: dict[str, Any]) -> list[dict[str, Any]]:
    """Its calls in that form. OpenAI's form has the arguments as a JSON string."""
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    return [tool_call(each.get("name"), each.get("arguments")) for each in functions]


def _json(body: str) -> Iterator[Call]:
    value = json.loads(body, strict=False)  # models put raw line breaks in strings
    for call in value if isinstance(value, list) else [value]:
        table = call if isinstance(call, dict) else {}
        yield table.get("name"), table.get("arguments", table.get("parameters"))


def _name_then_json(body: str) -> Iterator[Call]:
    name, arguments = body.split("[ARGS]", 1)
    yield name.partition("[CALL_ID]")[0].strip(), arguments


def _xml(body: str) -> Iterator[Call]:
    for name, rest in re.findall(r"<function=([^>\n]+)>(.*?)</function>", body, re.DOTALL):
        pairs = re.findall(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", rest, re.DOTALL)
        yield name, dict(pairs)


def _keys_and_values(body: str) -> Iterator[Call]:
    if re.fullmatch(r"[\w.-]+", name := body.partition("<arg_key>")[0].strip()):
        pair = r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"
        yield name, dict(re.findall(pair, body, re.DOTALL))


def _python(body: str) -> Iterator[Call]:
    """The text is parsed, and never run."""
    for line in ast.parse(body).body:
        value = getattr(line, "value", None)
        for call in value.elts if isinstance(value, ast.List) else [value]:
            if not isinstance(call, ast.Call) or call.args:
                raise ValueError("it must look like name(argument=value)")
            yield ast.unparse(call.func), {k.arg: _literal(k.value) for k in call.keywords}


def _literal(node: ast.expr) -> Any:
    """OLMo writes the values as JSON, with `true` and `null`."""
    if isinstance(node, ast.Name) and node.id in _WORDS:
        return _WORDS[node.id]
    if isinstance(node, ast.List | ast.Tuple):
        return list(map(_literal, node.elts))
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {key and _literal(key): _literal(value) for key, value in pairs}
    with suppress(ValueError):  # its message has the node's address
        return ast.literal_eval(node)
    raise ValueError(f"{ast.unparse(node)} is no literal value")


def _cast(function: dict[str, Any], tools: Schemas, quotes: bool) -> None:
    """As transformers does, give a text the type that the schema declares, if it spells one."""
    schemas = {tool.get("function", tool).get("name"): tool for tool in tools}
    (called,) = with_types([schemas.get(function["name"], {})])
    declared, arguments = called["function"]["parameters"]["properties"], function["arguments"]
    for key in [key for key in arguments if key in declared and isinstance(arguments[key], str)]:
        kinds = json_types(declared[key])
        if quotes and (not kinds or "string" in kinds):
            continue
        text = arguments[key].strip()
        with suppress(ValueError):
            value = _WORDS[text.lower()] if text.lower() in _WORDS else _parsed(text)
            if isinstance(value, float) and value.is_integer() and "integer" in kinds:
                value = int(value)
            elif value in (0, 1) and "boolean" in kinds and not kinds & {"integer", "number"}:
                value = bool(value)
            if not kinds or kinds & _KINDS[type(value)]:
                arguments[key] = value


def _parsed(text: str) -> Any:
    return int(text) if text.isdecimal() else json.loads(text)


def json_types(schema: Any, root: Any = None) -> set[str]:
    """The types that it allows, or none if it does not say."""
    kinds: set[str] = set()
    for choice in alternatives(schema, root):
        own = choice.get("type") or [_TYPES.get(type(x), "") for x in listed_in(choice)]
        if not own:
            return set()
        kinds |= {own} if isinstance(own, str) else {*own}
        kinds |= {"null"} if choice.get("nullable") else set()
    return kinds


def listed_in(schema: dict[str, Any]) -> list[Any]:
    """The only values that it allows, if it lists them."""
    return [schema["const"]] if "const" in schema else schema.get("enum", [])


def alternatives(schema: Any, root: Any, seen: tuple[str, ...] = ()) -> Iterator[dict[str, Any]]:
    """Schemas of which it allows any one, with no union or reference to `root` at their top."""
    rest = dict(schema) if isinstance(schema, dict) else {}
    if reference := rest.pop("$ref", None):
        target = root
        for key in str(reference).split("/")[1:]:
            key = unquote(key).replace("~1", "/").replace("~0", "~")
            table = (
                {str(n): x for n, x in enumerate(target)} if isinstance(target, list) else target
            )
            target = table.get(key) if isinstance(table, dict) else None
        if target is None:  # so a grammar refuses it by name
            yield schema
            return
        inner, seen = [] if reference in seen else [target], (*seen, reference)
    elif len(rest.get("allOf", ())) == 1:  # how older pydantic wraps a reference
        inner = rest.pop("allOf")
    elif not (inner := rest.pop("anyOf", None) or rest.pop("oneOf", None)):
        yield rest
        return
    for each in inner:
        for choice in alternatives(each, root, seen):
            for outer in alternatives(rest, root, seen):
                merged = outer | choice
                if "properties" in merged:
                    merged["properties"] = outer.get("properties", {}) | merged["properties"]
                    merged["required"] = [*outer.get("required", ()), *choice.get("required", ())]
                yield merged


def with_types(tools: Schemas) -> list[dict[str, Any]]:
    """For the parsers, which cast an argument by its `type`, and follow no reference."""
    typed = []
    for function in (tool.get("function", tool) for tool in tools):
        root, properties = function.get("parameters"), {}
        with suppress(AttributeError, TypeError):  # it is no schema, so nothing is cast
            for choice in alternatives(root, root):
                for key, own in choice.get("properties", {}).items():
                    kinds = sorted(json_types(own, root), reverse=True)  # 1 is first a number
                    properties[key] = own | {"type": kinds} if kinds else own
        parameters = {"type": "object", "properties": properties}
        typed.append({"type": "function", "function": function | {"parameters": parameters}})
    return typed


FORMATS = [
    CallFormat("<tool_call>", "</tool_call>", _json),  # Qwen2.5 and 3, Granite 4, SmolLM3
    CallFormat("<tool_call>", "</tool_call>", _xml, False),  # Qwen3.5, Qwen3-Coder, Nemotron
    CallFormat("<tool_call>", "</tool_call>", _keys_and_values, False),  # GLM
    CallFormat(r"\[TOOL_CALLS\]", "", _json),  # Mistral
    CallFormat(r"\[TOOL_CALLS\]", "", _name_then_json),
    CallFormat(r"<\|tool_call_start\|>", "<|tool_call_end|>", _python),  # LFM2
    CallFormat("<function_calls>", "</function_calls>", _python),  # OLMo 3
    CallFormat(r'\A\s*(?:<\|python_tag\|>\s*|(?=\{\s*"(?:name|type)"))', "", _json),  # Llama 3
]
