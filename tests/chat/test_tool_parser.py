"""Tool calls and histories, on the chat templates of real models, which TRL ships."""

import re
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo.chat.history import History
from grpo.chat.renderer import Renderer
from grpo.chat.tool_formats import tool_call
from grpo.chat.tool_parser import BREAK, ToolParser
from grpo.records import Chat, Turn
from scripted import TEMPLATE
from tiny import RESPONSE_TEMPLATE, chat_tokenizer

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
# The template, and the tokens with which its model ends a turn.
MODELS = {
    **dict.fromkeys(("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder"), ("<|im_end|>",)),
    **dict.fromkeys(("nemotron_3_nano", "olmo3_instruct", "lfm2_2_5_v2"), ("<|im_end|>",)),
    "llama3_1": ("<|eot_id|>", "<|eom_id|>"),
    "mistral_medium_3_5": ("</s>",),
    "glm4moe": ("<|user|>", "<|observation|>"),
}
TYPES = {"code": {"type": "string"}, "count": {"type": "integer"}, "sizes": {"type": "array"}}
PROPERTIES = {name: kind | {"description": "?"} for name, kind in TYPES.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "order", "description": "?", "parameters": PARAMETERS},
    }
]
CALLS = [tool_call("order", {"code": "12", "count": 12, "sizes": [1, 2]})]
USER = {"role": "user", "content": "Hi"}


def parser_of(template, ends=("<|end|>",), **settings):
    tokenizer = chat_tokenizer(template, **settings)
    tokenizer.add_special_tokens({"extra_special_tokens": re.findall(r"<\|\w+\|>", template)})
    tokenizer.add_tokens([*ends, "ab"])
    return ToolParser(
        Renderer(tokenizer, True), tokenizer.convert_tokens_to_ids(list(ends))
    ), tokenizer


def real(name):
    return parser_of((TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8"), MODELS[name])


def answer(parser, history, chat, ids):
    turn = Turn(history.context_ids(chat), (*ids, 0), (), "end_token")
    history.add(chat, reply := parser.read(chat, turn))
    return reply


@pytest.mark.parametrize("name", MODELS)
def test_a_call_as_the_template_writes_it_is_read_and_the_next_turn_is_the_templates(name):
    (parser, _), chat = real(name), Chat([USER], TOOLS)
    parser.require_tools()
    called = {"role": "assistant", "content": "", "tool_calls": CALLS}
    result = {"role": "tool", "name": "order", "content": "done"}
    prompt, whole = parser.render(chat), parser.render(Chat([USER, called, result], TOOLS))
    written = parser.turn_end.split(whole.removeprefix(prompt))[0]
    if not whole.startswith(prompt):  # the prompt opens a thought, which the history leaves out
        written = (
            "</think>" + re.search(r"<tool_call>\s*<function=order.*</tool_call>", whole, re.S)[0]
        )
    history = History(parser)
    reply = answer(parser, history, chat, parser.encode(written, False))
    assert (reply.message["tool_calls"], reply.parse_error) == (CALLS, "")
    later = history.context_ids(Chat([USER, reply.message, result], TOOLS))
    assert later == parser.encode(whole, True)


def test_a_thought_keeps_its_ids_until_the_template_drops_it():
    (parser, tokenizer), chat = real("qwen3"), Chat([USER], TOOLS)
    history, text = History(parser), '<think>ab</think><tool_call>{"name":"order"}</tool_call>'
    letters = tokenizer.convert_tokens_to_ids(list(text))  # encoding the text would join "ab"
    reply = answer(parser, history, chat, letters)
    assert reply.message["reasoning_content"] == "ab"
    messages = [USER, reply.message, {"role": "tool", "content": "done"}]
    start = (*reply.turn.context_ids, *letters)
    assert history.context_ids(Chat(messages, TOOLS))[: len(start)] == start
    asked_again = Chat([*messages, USER], TOOLS)
    assert "<think>" not in parser.render(asked_again)
    assert history.context_ids(asked_again) == parser.encode(parser.render(asked_again), True)


def test_a_reply_keeps_its_ids_in_a_rewritten_history_and_an_edited_one_does_not():
    parser, tokenizer = parser_of(TEMPLATE)
    history, letters = History(parser), tuple(tokenizer.convert_tokens_to_ids(["a", "b"]))
    reply = answer(parser, history, Chat([USER], []), letters).message
    summary, joined = {"role": "system", "content": "So far"}, tokenizer.convert_tokens_to_ids("ab")
    assert joined not in history.context_ids(Chat([summary, USER, USER, reply, USER], []))
    assert joined in history.context_ids(Chat([USER, reply | {"content": "abc"}, USER], []))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
def test_each_turn_renders_its_prompt_once_and_no_earlier_one(name, monkeypatch):
    (parser, tokenizer), messages, renders = real(name), [USER], []
    template, history, contexts = parser.template, History(parser), []
    render = template.render
    monkeypatch.setattr(template, "render", lambda *given: renders.append(1) or render(*given))
    for turn in range(12):
        letters = tokenizer.convert_tokens_to_ids(list(f"ab{turn % 5}"))
        reply = answer(parser, history, Chat(list(messages), []), letters)
        messages += [reply.message, {"role": "user", "content": str(turn)}]
        contexts.append((reply.turn.context_ids, tuple(letters)))
    assert len(renders) == 12
    for (earlier, said), (later, _) in pairwise(contexts):
        assert later[: len(earlier + said)] == earlier + said


def test_a_tokenizers_own_response_template_is_used():
    template = TEMPLATE.replace("tool_call>", "call>")
    parser, _ = parser_of(template, response_template=RESPONSE_TEMPLATE)
    parser.require_tools()
    chat, texts = Chat([USER], TOOLS), ['<call>{"name": "order"}</call>', "<call>{order</call>"]
    good, bad = (answer(parser, History(parser), chat, parser.encode(t, False)) for t in texts)
    assert good.message["tool_calls"] == [tool_call("order", {})]
    assert bad.parse_error
    assert "tool_calls" not in bad.message


QWEN, QWEN_TOKENIZER = real("qwen2_5")
QWEN_TOKENIZER.add_tokens(["<tool_response>", "</tool_response>"])
QWEN = ToolParser(
    Renderer(QWEN_TOKENIZER, True), [QWEN_TOKENIZER.convert_tokens_to_ids("<|im_end|>")]
)
PIECES = ["<|im_end|>", "<|im_start|>", "</tool_response>", "<|im_", "end|>", "<", "\n", BREAK]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join))
def test_no_text_in_a_message_becomes_a_control_token(text):
    def controls(content):
        called = {
            "role": "assistant",
            "tool_calls": [tool_call("order", {"code": content})],
        }
        messages = [USER | {"content": content}, called, {"role": "tool", "content": content}]
        ids = History(QWEN).context_ids(Chat(messages, TOOLS))
        assert content.replace(BREAK, "") in QWEN.decode(ids)
        return [id_ for id_ in ids if QWEN.decode([id_]) in PIECES[:3]]

    assert controls(text) == controls("plain")
