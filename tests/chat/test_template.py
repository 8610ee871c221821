"""What reaches the chat template: options, tools, content parts and the time."""

import json
from datetime import datetime

import pyarrow as pa
import pytest

from grpo.chat.renderer import Renderer
from grpo.data.prompts import read_prompt
from grpo.errors import UserError
from grpo.records import Row
from tiny import TEMPLATE, chat_tokenizer

OPTIONS = "{{ enable_thinking is defined and (enable_thinking or 'off') }} {{ tools | tojson }}"
TOOLS = [
    [{"name": "add", "parameters": {"a": {"type": "integer"}}}],
    [{"name": "say", "parameters": {"text": {"type": "string"}}}],
]
PARTS = [{"type": "text", "text": "1+"}, {"type": "text", "text": "2"}]
LOOP = "{%% for m in messages %%}%s;{%% endfor %%}"


def user(content):
    return {"role": "user", "content": content}


def rendered(template, *rows, **settings):
    """Each row is its columns, with or without a prompt."""
    rows = [Row(row.get("prompt", "?"), row, "line 7") for row in rows]
    renderer = Renderer(chat_tokenizer(template), **{"chat": True} | settings)
    prompts = renderer.encode_all(rows)
    assert prompts == [*map(renderer.encode, rows)]
    return [renderer.tokenizer.decode(prompt.ids) for prompt in prompts]


def options_seen(*rows, **settings):
    return rendered(OPTIONS + "{{ messages[0].content }}", *rows, **settings)


def test_a_rows_options_win_over_the_runs_and_reach_no_other_row():
    cells = [None, {"enable_thinking": True}, "", {"enable_thinking": None}, float("nan")]
    rows = [{"chat_template_kwargs": cell} for cell in cells]
    seen = options_seen(*rows, options={"enable_thinking": False})
    assert seen == ["off null?", "True null?", "off null?", "off null?", "off null?"]


@pytest.mark.parametrize(
    "store",
    [
        lambda cells: cells,
        lambda cells: pa.array(cells).to_pylist(),
        lambda cells: pa.array(cells).to_pandas().tolist(),
        lambda cells: [json.dumps(cell) for cell in cells],
        lambda cells: [repr(cell) for cell in cells],
    ],
    ids=["plain", "arrow", "pandas", "json", "python"],
)
def test_options_and_tools_are_the_same_however_the_column_is_stored(store):
    tables, tools = store([{"enable_thinking": False}, {"other": 1}, {}]), store([*TOOLS, []])
    rows = [{"chat_template_kwargs": a, "tools": b} for a, b in zip(tables, tools, strict=True)]
    add, say = map(json.dumps, TOOLS)
    assert options_seen(*rows) == [f"off {add}?", f"False {say}?", "False null?"]


def test_each_tool_may_be_json_text_which_keeps_its_nulls():
    assert options_seen({"tools": ['{"default": null}']}) == ['False [{"default": null}]?']


@pytest.mark.parametrize(
    ("row", "settings", "words"),
    [
        ({"tools": "hammer, saw"}, {}, "line 7: 'tools'.*list of JSON schemas"),
        ({"tools": ["hammer"]}, {}, "line 7: 'tools'.*list of JSON schemas"),
        ({"chat_template_kwargs": '{"a": '}, {}, "line 7: 'chat_template_kwargs'.*an object"),
        ({"chat_template_kwargs": {"tokenize": True}}, {}, "line 7.*'tokenize'"),
        ({}, {"options": {"max_length": 5}}, "chat_template_kwargs sets 'max_length'"),
        ({}, {"options": {"a": 1}, "chat": False}, "'a' cannot apply to line 7.*--no-chat"),
        ({"tools": TOOLS[0]}, {"chat": False}, "'tools' cannot apply to line 7"),
    ],
)
def test_what_cannot_reach_the_template_is_refused(row, settings, words):
    with pytest.raises(UserError, match=words):
        options_seen(row, **settings)


def test_a_part_that_the_model_cannot_see_is_refused_when_the_row_is_read():
    with pytest.raises(UserError, match=r"line 7.*'video'"):
        read_prompt([user([{"type": "video"}])], "line 7")


def test_options_are_refused_for_a_model_without_a_template():
    with pytest.raises(UserError, match=r"'a' cannot apply to line 7.*has no chat template"):
        rendered(None, {}, options={"a": 1})


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}",
        "{{ '' + m.content }}",
        "{{ m.content if m.content is string else '' }}",
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
    ],
    ids=["prints", "adds", "skips parts", "skips text"],
)
def test_text_and_parts_both_reach_a_template_that_reads_only_one(body):
    chat = [{"role": "system", "content": PARTS}, {"role": "assistant", "content": PARTS}]
    rows = {"prompt": [*chat, user(PARTS)]}, {"prompt": "3"}
    assert rendered(LOOP % body, *rows, system_prompt="s") == ["s\n\n1+2;1+2;1+2;", "s;3;"]


def test_a_template_that_reads_parts_gets_them_apart_and_without_arrows_nulls():
    body = "{% for p in m.content %}{{ 'image' if 'image' in p else p.text }}|{% endfor %}"
    parts = [part | {"image": None} for part in PARTS]
    assert rendered(LOOP % body, {"prompt": [user(parts)]}) == ["1+|2|;"]


@pytest.mark.parametrize("content", ["{{ m.content }}", "{{ '' + m.content }}"])
def test_tool_calls_without_content_reach_the_template(content):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "id": None}]}
    body = content + "{% for call in m.tool_calls %}{{ call | tojson }}{% endfor %}"
    chats = [user("1"), call, {"role": "tool", "content": "2"}], [user("1"), call]
    seen = rendered(LOOP % body, *({"prompt": chat} for chat in chats))
    assert seen == ['1;{"name": "f"};2;', '1;{"name": "f"};']


@pytest.mark.parametrize("form", ["%d %b %Y", "%A, %B %-d", "at %H:%M:%S", "100%% %%d", ""])
def test_the_template_is_told_the_runs_time(form):
    time = datetime(2031, 3, 4, 5, 6, 7)
    template = "  {% if strftime_now is defined %}\n{{ strftime_now(form) }}{% endif %}" + TEMPLATE
    for own in (template, {"default": template}):
        seen = rendered(own, {}, time=time, options={"form": form})
        assert seen == [f"{time.strftime(form)}<s>u:?</s>a:"]
