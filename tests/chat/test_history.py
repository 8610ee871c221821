"""A turn of a long episode does about constant work, and gives the ids of a full render."""

import random
import re
from collections import Counter
from copy import deepcopy

import pytest

from chat_models import NAMES, ChatModel, source
from grpo.chat.history import History
from grpo.chat.renderer import Renderer
from grpo.chat.template import ChatTemplate
from grpo.chat.tool_formats import tool_call
from grpo.chat.tool_parser import ToolParser
from grpo.chat.window import allows_windows
from grpo.records import Chat, Reply, Turn
from scripted import TEMPLATE
from tiny import chat_tokenizer

PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}}
TOOL = {"name": "look", "description": "?", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": TOOL}]
USER = {"role": "user", "content": "Hi"}
WINDOWED = [name for name in NAMES if allows_windows(source(name))]


def parser_of(name, system=None):
    model = ChatModel(name, None)
    return ToolParser(Renderer(model.tokenizer, True, system), model.ends)


def scripted_parser(template=TEMPLATE):
    tokenizer = chat_tokenizer(template)
    return ToolParser(Renderer(tokenizer, True), [tokenizer.convert_tokens_to_ids("<|end|>")])


def exchange(rng, turn, with_tools):
    """A reply, and what answers it."""
    reply = {"role": "assistant", "content": f"said {turn}"}
    reply |= rng.choice([{}, {"reasoning_content": f"thought {turn}"}])
    if with_tools and rng.random() < 0.7:
        results = [{"role": "tool", "name": "look", "content": f"seen {turn}"}] * rng.choice([1, 2])
        return [reply | {"tool_calls": [tool_call("look", {"key": str(turn)})]}, *results]
    return [reply, USER | {"content": rng.choice(["Go on", "<tool_response>1</tool_response>"])}]


@pytest.mark.parametrize("name", WINDOWED)
def test_a_window_gives_the_full_render(name):
    rng, with_tools = random.Random(name), "tool_calls" in source(name)
    template, options = parser_of(name).template, {"tools": TOOLS} if with_tools else {}
    with_system = name.startswith(("qwen", "llama", "gemma3")) and rng.random() < 0.5
    chat = [{"role": "system", "content": "Be brief"}, USER] if with_system else [USER]
    (text,) = template.render([chat], options)
    for turn in range(20):
        chat += (new := exchange(rng, turn, with_tools))
        text = template.render_next(chat, options, len(new), text)
        assert text == template.render([chat], options)[0]


def test_the_common_templates_take_windows():
    assert {"qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gemma3", "smollm2"} <= {*WINDOWED}


@pytest.mark.parametrize(
    "addition",
    [
        "{{ loop.index }}",
        "{{ 'late' if loop.index0 > 20 }}",
        "{{ 'old' if loop.revindex > 20 }}",
        "{{ 'long' if messages | length > 30 }}",
        "{{ messages[9].content if messages[9] }}",
        "{{ 'done' if messages[-1].content == '17' }}",
        "{{ loop.cycle('a', 'b', 'c') }}",
        "{% for other in messages %}.{% endfor %}",
        "{% set seen.count = seen.count + 1 %}{{ seen.count }}",
    ],
)
def test_a_template_that_looks_further_is_rendered_in_full(addition):
    template = TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + addition)
    if "seen" in addition:
        template = "{% set seen = namespace(count=0) %}" + template
    assert allows_windows(TEMPLATE)
    assert not allows_windows(template)
    parser, messages = scripted_parser(template), [USER]
    history = History(parser)
    for turn in range(18):
        messages += [{"role": "assistant", "content": "a"}, USER | {"content": str(turn)}]
        chat = Chat(messages, [])
        assert history.context_ids(chat) == parser.encode(parser.render(chat), True)


def play(parser, turns, answered_by):
    """Each reply has a thought, which Qwen3 drops when a user answers."""
    history, messages = History(parser), [USER]
    call = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>' * (answered_by == "tool")
    for turn in range(turns):
        chat, text = Chat(messages, TOOLS), f"<think>\nso {turn:03}\n</think>\n\n{turn:03}{call}"
        ids = parser.encode(text + "<|im_end|>", False)
        reply = parser.read(chat, Turn(history.context_ids(chat), ids, (), "end_token"))
        history.add(chat, reply)
        messages = [*messages, reply.message, {"role": answered_by, "content": f"{turn:03}"}]
        yield chat, reply


@pytest.mark.parametrize("answered_by", ["tool", "user"])
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
def test_a_late_turn_does_the_work_of_an_early_one(name, answered_by, monkeypatch):
    model, work = ChatModel(name, None), Counter()
    parser = ToolParser(Renderer(model.with_parser, True), model.ends)

    def count(owner, method, size):
        plain = getattr(owner, method)

        def counted(given, *rest, **keywords):
            work[method] += size(given)
            return plain(given, *rest, **keywords)

        monkeypatch.setattr(owner, method, counted)

    count(model.with_parser, "apply_chat_template", lambda chats: sum(map(len, chats)))
    count(model.with_parser, "encode", len)
    count(parser, "escaped", lambda message: 1)
    parse = model.with_parser.parse_response
    monkeypatch.setattr(
        model.with_parser,
        "parse_response",
        lambda reply, prefix, tools: (
            work.update(prefix=len(prefix)) or parse(reply, prefix=prefix, tools=tools)
        ),
    )
    totals = [work.copy() for _ in play(parser, 60, answered_by)]
    assert totals[59] - totals[49] == totals[29] - totals[19]
    assert len(totals[59] - totals[49]) == 4


@pytest.mark.parametrize("answered_by", ["tool", "user"])
def test_a_long_episode_has_the_text_of_the_full_render(answered_by):
    parser = parser_of("qwen3", "Be brief")
    for chat, reply in play(parser, 16, answered_by):
        full = parser.render(chat)
        if answered_by == "user":  # the template has rewritten every reply
            assert reply.turn.context_ids == parser.encode(full, True)
        # The template puts a line break before a call, and the model did not.
        assert parser.decode(reply.turn.context_ids) == re.sub(r"(?<=\d)\n(?=<tool_c)", "", full)


@pytest.mark.parametrize("seed", range(6))
def test_what_a_history_caches_never_changes_its_ids(seed, monkeypatch):
    """The chat is also edited in place, cut back and copied. Equal replies have unequal ids."""
    rng, parser, added = random.Random(seed), scripted_parser(), []
    history, messages = History(parser), [dict(USER), {"role": "assistant", "content": "a"}, USER]
    for _ in range(24):
        chat = Chat(messages, [])
        with monkeypatch.context() as plain:
            plain.setattr(ChatTemplate, "render_next", lambda t, c, o, *_: t.render([c], o)[0])
            fresh = History(parser)
            for earlier, reply in added:
                fresh.add(earlier, reply)
            expected = fresh.context_ids(deepcopy(chat))
        assert history.context_ids(chat) == expected
        text = rng.choice("ab") + " " * rng.randrange(3)
        turn = Turn(expected, parser.encode(text, False), (), "length")
        reply = Reply({"role": "assistant", "content": text.strip()}, turn, text)
        history.add(chat, reply)
        added.append((deepcopy(chat), reply))
        messages = [*messages, dict(reply.message), dict(USER)]
        match rng.randrange(10):
            case 0:
                messages[0]["content"] += "!"
            case 1:
                messages = messages[:-2]
            case 2:
                messages = deepcopy(messages)


def test_a_reply_that_no_end_token_closes_does_not_replace_the_messages_after_it():
    parser = parser_of("gptoss")
    first, history = Chat([USER], TOOLS), History(parser)
    text = "<|channel|>final<|message|>7"
    turn = Turn(history.context_ids(first), parser.encode(text, False), (), "length")
    history.add(first, reply := Reply({"role": "assistant", "content": "7"}, turn, text))
    called = {"role": "assistant", "content": "", "tool_calls": [tool_call("look", {})]}
    result = {"role": "tool", "name": "look", "content": "seen"}
    chat = Chat([USER, reply.message, USER | {"content": "Check it"}, called, result], TOOLS)
    assert parser.decode(history.context_ids(chat)) == parser.render(chat)
