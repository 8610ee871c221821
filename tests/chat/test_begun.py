"""Whatever reads or writes a reply knows the start that the prompt wrote, and loses none of it."""

from types import SimpleNamespace

import pytest
from trl.chat_template_utils import qwen3_template

from grpo.chat.demonstrations import demonstrated
from grpo.chat.history import History
from grpo.chat.renderer import Renderer
from grpo.chat.tool_parser import ToolParser
from grpo.config.trl_options import OPEN_R1_REWARDS
from grpo.errors import UserError
from grpo.records import Chat, Row, TrainerState, Turn
from grpo.rewards.calling import Rewards
from grpo.rewards.classifier import _joined
from grpo.rewards.loading import load_rewards
from grpo.rollout import openai_protocol
from scripted import TEMPLATE, call
from tiny import RESPONSE_TEMPLATE, chat_tokenizer, tiny_model

USER = {"role": "user", "content": "?"}
TOOLS = [{"type": "function", "function": {"name": "look"}}]
QWEN3_PARSER = qwen3_template | {"start_anchor": "<|assistant|>"}


def renderer_of(start="", special=(), parser=None, chat=True):
    template = TEMPLATE.replace("<|assistant|>{% endif", f"<|assistant|>{start}{{% endif")
    tokenizer = chat_tokenizer(template, response_template=parser)
    tokenizer.add_special_tokens({"extra_special_tokens": list(special)})
    return Renderer(tokenizer, chat)


def turn_of(renderer, context_ids, text):
    ids = tuple(renderer.tokenizer.encode(text, add_special_tokens=False))
    return Turn(context_ids, ids, (), "end_token" if text.endswith("</s>") else "length")


def scores(renderer, text, *specs, prompt=(USER,), answer=7):
    row = Row(prompt if isinstance(prompt, str) else list(prompt), {"answer": answer}, "row 1")
    asked = renderer.encode(row)
    episode = renderer.episode(asked, turn_of(renderer, asked.ids, text))
    results = Rewards(load_rewards(specs), [row]).score([row], [episode], TrainerState(0, 1, 0))
    return list(results.rewards[0].values())


def begun(text):
    return [USER, {"role": "assistant", "content": text}]


@pytest.mark.parametrize(
    ("start", "prompt", "chat", "expected"),
    [
        ("", "Use <think>", True, ""),
        ("<think>\n", "?", True, "<think>\n"),
        ("<think>\n\n</think>\n\n", [USER], True, "<think>\n\n</think>\n\n"),
        ("[THINK]Okay, ", [USER], True, "[THINK]Okay, "),
        ("Sure: ", [USER], True, "Sure: "),
        ("<think>\n", begun("It is"), True, "It is"),
        ("", begun("<think>Let me"), True, "<think>Let me"),
        ("", "User: ?\nAssistant: Let me see.\n<think>", False, "<think>"),
        ("", "<|user|>?<|end|><|assistant|><think>\nSo", False, "<think>\nSo"),
        ("", "3 + 4? Think between <think> and </think>", False, ""),
        ("", "3 + 4? Think inside <think></think>\n", False, ""),
        ("", "You are an assistant. <think> tags hold your reasoning. 3 + 4?", False, ""),
        ("", "Think in <think> tags. What is 3 + 4?", False, ""),
        ("", "Assistant: <think>a</think>1\nUser: ?\nAssistant:", False, ""),
    ],
)
def test_a_prompt_knows_what_it_has_written_of_the_reply(start, prompt, chat, expected):
    prompts = renderer_of(start, chat=chat).encode_all([Row(prompt, {}, "")] * 3)
    assert [each.begun for each in prompts] == [expected] * 3


@pytest.mark.parametrize("start", ["", "<think>"])
@pytest.mark.parametrize("when", ["true", "loop.last"])
def test_a_templates_instruction_after_the_question_is_no_start(when, start):
    told = f"{{{{ m.content }}}}{{{{ ' Use <think> tags.' if m.role == 'user' and {when} }}}}"
    template = renderer_of(start).tokenizer.chat_template.replace("{{ m.content }}", told)
    assert Renderer(chat_tokenizer(template), True).encode(Row("?", {}, "")).begun == start


@pytest.mark.parametrize(
    ("renderer", "prompt", "closing"),
    [
        (renderer_of("Step by step.\n<think>"), "?", "</think>"),
        (renderer_of("<think>\n"), "?", "</think>"),
        (renderer_of("<think>", ["<think>", "</think>"]), [USER], "</think>"),
        (renderer_of("<think>\n", parser=QWEN3_PARSER), [USER], "</think>"),
        (renderer_of("<|think|>", parser=RESPONSE_TEMPLATE), "?", "<|done|>"),
        (renderer_of("[THINK]", ["[THINK]", "[/THINK]"]), "?", "[/THINK]"),
        (renderer_of(), begun("<think>Well,"), "</think>"),
        (renderer_of(chat=False), "3 + 4? <think>", "</think>"),
    ],
)
def test_a_thought_that_the_prompt_opened_is_no_answer_until_it_is_closed(
    renderer, prompt, closing
):
    assert scores(renderer, "maybe 7, or else no", "number", "think", prompt=prompt) == [0, 0]
    assert scores(renderer, f"not 3{closing}7</s>", "exact", "think", prompt=prompt) == [1, 1]


@pytest.mark.parametrize("special", [(), ("<think>", "</think>", "<answer>", "</answer>")])
@pytest.mark.parametrize("parser", [None, QWEN3_PARSER])
@pytest.mark.parametrize("start", ["", "<think>\n"])
def test_the_built_in_rewards_see_every_tag_and_newline(start, parser, special):
    perfect = "<think>\nnot 3\n</think>\n<answer>\n7\n</answer></s>".removeprefix(start)
    specs = "number", "think", "tag_count", OPEN_R1_REWARDS["format"]
    assert scores(renderer_of(start, special, parser), perfect, *specs) == [1, 1, 1, 1]


def test_the_built_in_rewards_read_within_the_marks_of_any_response_template():
    fields = {
        "thought": {"open": "<|think|>", "close": "<|done|>"},
        "content": {"open": "<|say|>", "close_pattern": r"<\|said\|>\s*"},
    }
    renderer = renderer_of("", ["<|say|>", "<|said|>"], RESPONSE_TEMPLATE | {"fields": fields})
    assert scores(renderer, "<|think|>3<|done|><|say|>7<|said|></s>", "exact", "think") == [1, 1]


def test_a_users_function_keeps_special_tags_and_gets_the_start_if_it_asks():
    seen = []

    def asks(completions, begun, completion_texts):
        return [seen.append((completions, begun, completion_texts))]

    def as_in_trl(**keywords):
        return [seen.append(keywords.keys() & {"begun", "completion_texts"})]

    def as_in_verl(solution_str, begun):
        seen.append((solution_str, begun))
        return 0

    renderer, text = renderer_of("<think>", ["<think>", "</think>"]), "not 3</think>7"
    scores(renderer, f"<s>{text}<|user|></s>", asks, as_in_trl, as_in_verl, prompt="?")
    assert seen == [([text], ["<think>"], [text]), set(), (text, "<think>")]


def test_a_column_named_begun_still_reaches_a_users_function():
    renderer, row = renderer_of("<think>"), Row("?", {"answer": 7, "begun": 1999}, "")
    asked = renderer.encode(row)
    episode = renderer.episode(asked, turn_of(renderer, asked.ids, "7"))
    rewards = Rewards(load_rewards(["number", lambda begun: begun]), [row])
    (found,) = rewards.score([row], [episode], TrainerState(0, 1, 0)).rewards
    assert list(found.values()) == [0, 1999]


def test_a_reward_model_reads_one_whole_reply():
    said = [{"role": "assistant", "content": " 7"}]
    assert _joined(begun("It is"), said, "It is") == begun("It is 7")
    assert _joined([USER], said, "<think>") == begun("<think> 7")
    assert _joined([USER], said, "<think>\n\n</think>\n\n") == begun(" 7")
    assert _joined("?", " 7", "<think>") == _joined("?<think>", " 7", "<think>") == "?<think> 7"


def reply_to(renderer, text, tools=()):
    tool_parser = ToolParser(
        renderer, renderer.tokenizer.convert_tokens_to_ids(["</s>", "<|end|>"])
    )
    chat, history = Chat([USER], list(tools)), History(tool_parser)
    reply = tool_parser.read(chat, turn_of(renderer, history.context_ids(chat), text))
    history.add(chat, reply)
    return reply, history


@pytest.mark.parametrize("start", ["", "<think>", "Well. <think>"])
@pytest.mark.parametrize("parser", [None, QWEN3_PARSER])
def test_a_call_inside_a_thought_is_not_made(start, parser):
    renderer, thought = renderer_of(start, parser=parser), f"<think>{call('look', key='a')}"
    reply, _ = reply_to(renderer, f"{thought.removeprefix(start)}</s>", TOOLS)
    assert (reply.message["content"], reply.message.get("tool_calls")) == ("", None)
    reply, _ = reply_to(
        renderer, f"{thought.removeprefix(start)}</think>{call('look', k=1)}", TOOLS
    )
    assert [each["function"]["arguments"] for each in reply.message["tool_calls"]] == [{"k": 1}]


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")])
@pytest.mark.parametrize("text", ["maybe 7", "not 3</think>7</s>"])
def test_an_agent_gets_the_same_message_whoever_opened_the_thought(text, special):
    replies = [
        reply_to(renderer_of("<think>", special), text)[0],
        reply_to(renderer_of("", special), f"<think>{text}")[0],
    ]
    first, second = (
        openai_protocol.completion(reply, "")["choices"][0]["message"] for reply in replies
    )
    assert first == second
    assert first["content"] == ("" if text == "maybe 7" else "<think>not 3</think>7")


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")])
@pytest.mark.parametrize("parser", [None, QWEN3_PARSER])
def test_a_later_turn_reads_the_thought_with_its_start(parser, special):
    renderer = renderer_of("<think>", special, parser)
    reply, history = reply_to(renderer, "not 3</think>7</s>")
    said = openai_protocol.completion(reply, "")["choices"][0]["message"]
    chat = openai_protocol.chat_of(openai_protocol.read_body({"messages": [USER, said, USER]}), {})
    earlier = reply.turn.context_ids + reply.turn.text_ids
    assert history.context_ids(chat)[: len(earlier)] == earlier


def demonstration(renderer, cell, prompt):
    end = renderer.tokenizer.convert_tokens_to_ids("<|end|>")
    policy = SimpleNamespace(end_ids=(end,), text_config=tiny_model().config)
    (group,) = demonstrated(
        [renderer.encode(Row(prompt, {}, "row 1"))], {0: cell}, renderer, policy
    )
    return group.episodes[0].turns


def learned(renderer, cell, prompt="?"):
    return renderer.tokenizer.decode(demonstration(renderer, cell, prompt)[0].text_ids)


@pytest.mark.parametrize("said", ["It is 7", " 7"])
def test_a_demonstrations_later_turn_reads_a_begun_reply_as_one_message(said):
    renderer, cell = renderer_of(), [begun(said)[1], USER, begun("Yes")[1]]
    _, second = demonstration(renderer, cell, begun("It is"))
    expected = "<|user|>?<|end|>\n<|assistant|>It is 7<|end|>\n<|user|>?<|end|>\n<|assistant|>"
    assert renderer.tokenizer.decode(second.context_ids) == expected


THOUGHTFUL = [{"role": "assistant", "reasoning_content": "not 3", "content": "7"}]


@pytest.mark.parametrize(
    ("start", "prompt", "cell", "expected"),
    [
        ("<think>\n", "?", "<think>\nnot 3\n</think>7", "not 3\n</think>7"),
        ("<think>\n", "?", "<think>not 3</think>7", "not 3</think>7"),
        ("<think>\n", "?", "not 3</think>7", "not 3</think>7"),
        ("<think>\n", "?", "7", "\n</think>\n\n7"),
        ("<think>", "?", THOUGHTFUL, "not 3</think>7"),
        ("<think></think>", "?", "<think>\n</think>\n7", "7"),
        ("<think></think>", "?", "7", "7"),
        ("", begun("It is"), "It is 7", " 7"),
        ("", begun("It is"), " 7", " 7"),
        ("", begun("<think>Well"), "<think>Well, no</think>7", ", no</think>7"),
        ("", "?", "<think>not 3</think>7", "<think>not 3</think>7"),
    ],
)
def test_a_warm_start_learns_what_the_prompt_left_to_write(start, prompt, cell, expected):
    assert learned(renderer_of(start), cell, prompt) == expected


@pytest.mark.parametrize("cell", ["<think>not 3</think>7", THOUGHTFUL])
def test_a_demonstrated_thought_after_a_closed_one_is_refused(cell):
    with pytest.raises(UserError, match=r"row 1.*already closed"):
        learned(renderer_of("<think></think>"), cell)
