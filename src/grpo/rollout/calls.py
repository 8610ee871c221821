"""The forms in which models write tool calls, for tokenizers that have no `response_template`."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

Call = tuple[Any, Any]  # (name, arguments)
Schemas = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class CallFormat:
    opening: str  # a regular expression
    closing: str  # or "", if a call runs to the next opening or to the end
    read: Callable[[str, Schemas], Iterator[Call]]  # from the text between the two

    def split(self, text: str, tools: Schemas) -> tuple[str, list[dict[str, Any]]]:
        """(what is said beside the calls, the calls). A malformed call raises."""
        content, *blocks = re.split(self.opening, text)
        calls: list[dict[str, Any]] = []
        for block in blocks:
            body, closed, rest = block.rpartition(self.closing) if self.closing else (block, 1, "")
            if not closed:
                raise ValueError(f"it does not end with {self.closing}")
            found = [tool_call(*call) for call in self.read(body.strip(), tools)]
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


def _json(body: str, _: Schemas) -> Iterator[Call]:
    value = json.loads(body, strict=False)  # models put raw line breaks in strings
    for call in value if isinstance(value, list) else [value]:
        table = call if isinstance(call, dict) else {}
        yield table.get("name"), table.get("arguments", table.get("parameters"))


def _name_then_json(body: str, _: Schemas) -> Iterator[Call]:
    name, arguments = body.split("[ARGS]", 1)
    yield name.partition("[CALL_ID]")[0].strip(), arguments


def _xml(body: str, tools: Schemas) -> Iterator[Call]:
    for name, rest in re.findall(r"<function=([^>\n]+)>(.*?)</function>", body, re.DOTALL):
        pairs = re.findall(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", rest, re.DOTALL)
        yield name, _typed(name, pairs, tools)


def _keys_and_values(body: str, tools: Schemas) -> Iterator[Call]:
    if re.fullmatch(r"[\w.-]+", name := body.partition("<arg_key>")[0].strip()):
        pair = r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"
        yield name, _typed(name, re.findall(pair, body, re.DOTALL), tools)


def _python(body: str, _: Schemas) -> Iterator[Call]:
    """The text is parsed, and never run."""
    for line in ast.parse(body).body:
        value = getattr(line, "value", None)
        for call in value.elts if isinstance(value, ast.List) else [value]:
            if not isinstance(call, ast.Call) or call.args:
                raise ValueError("it must look like name(argument=value)")
            yield ast.unparse(call.func), {k.arg: ast.literal_eval(k.value) for k in call.keywords}


def _typed(name: str, pairs: list[tuple[str, str]], tools: Schemas) -> dict[str, Any]:
    """These forms write 5 and "5" alike, so the schema decides."""
    functions = {(f := tool.get("function", tool)).get("name"): f for tool in tools}
    declared = functions.get(name, {}).get("parameters", {}).get("properties", {})
    arguments: dict[str, Any] = dict(pairs)
    for key, text in pairs:
        if declared.get(key, {}).get("type", "string" if key not in declared else "") != "string":
            with suppress(ValueError):
                arguments[key] = json.loads(text.lower() if text in ("True", "False") else text)
    return arguments


FORMATS = [
    CallFormat("<tool_call>", "</tool_call>", _json),  # Qwen2.5 and 3, Granite 4, SmolLM3
    CallFormat("<tool_call>", "</tool_call>", _xml),  # Qwen3.5, Qwen3-Coder, Nemotron
    CallFormat("<tool_call>", "</tool_call>", _keys_and_values),  # GLM
    CallFormat(r"\[TOOL_CALLS\]", "", _json),  # Mistral
    CallFormat(r"\[TOOL_CALLS\]", "", _name_then_json),
    CallFormat(r"<\|tool_call_start\|>", "<|tool_call_end|>", _python),  # LFM2
    CallFormat("<function_calls>", "</function_calls>", _python),  # OLMo 3
    CallFormat(r'\A\s*(?:<\|python_tag\|>\s*|(?=\{\s*"(?:name|type)"))', "", _json),  # Llama 3
]
