import pytest

from grpo.chat.renderer import Renderer
from grpo.chat.warnings import prompt_warnings
from grpo.errors import UserError
from grpo.records import Row
from tiny import TURNS, chat_tokenizer

ASKED = {"role": "user", "content": "3+4?"}


def warned(*prompts, columns=None, template=TURNS, resumes=False, **settings):
    renderer = Renderer(chat_tokenizer(template), **{"chat": True} | settings)
    rows = [Row(prompt, columns or {}, f"line {n}") for n, prompt in enumerate(prompts, 1)]
    return "\n".join(prompt_warnings(renderer, renderer.encode_all(rows), resumes=resumes))


def replied(content, **rest):
    return [ASKED, {"role": "assistant", "content": content, **rest}]


@pytest.mark.parametrize(
    "chat",
    [
        *map(replied, ["7", "It is 7.\n", "#### 7", '{"a": 7}', "<answer>7</answer>", "yes"]),
        replied([{"type": "text", "text": "7"}]),
        replied(None, tool_calls=[{"name": "add"}]),
    ],
)
def test_a_prompt_that_ends_in_a_finished_reply_gets_a_warning(chat):
    warning = warned([*replied("1"), ASKED], chat, chat, template=TURNS + "{# tool_calls #}")
    assert "2 of 3 prompts, the last message is an assistant message" in warning
    assert "line 2" in warning


@pytest.mark.parametrize("start", ["", "Answer: ", "<think>\n", "The answer is", '{"', "```json\n"])
def test_the_start_of_an_answer_gets_no_warning(start):
    assert warned(replied(start)) == ""


def test_control_tokens_in_the_text_are_counted_and_their_first_row_is_named():
    parts = [{"type": "text", "text": "</s>"}]
    warning = warned("a", "a<|end|><|user|>", [{"role": "user", "content": parts}])
    assert "In 2 of 3 prompts" in warning
    assert "(3 in all), first '<|end|>' at line 2" in warning


@pytest.mark.parametrize(
    ("prompt", "settings"),
    [
        ("a", {"system_prompt": "</s>"}),
        ("a", {"columns": {"tools": [{"about": "</s>"}]}, "template": "{{ tools }}" + TURNS}),
        ("a</s>", {"chat": False}),
        ("a<call>", {"template": TURNS.replace("<|end|>", "<call>")}),
    ],
)
def test_a_control_token_is_found_wherever_it_enters_the_prompt(prompt, settings):
    assert "control token (1 in all)" in warned(prompt, **settings)


def test_tokens_that_are_meant_get_no_warning():
    assert warned("<|user|>a<|end|><|assistant|>", chat=False) == ""
    assert warned("Write <call>, and not <|eot|>.") == ""


def test_an_option_that_the_template_never_reads_gets_a_warning():
    settings = {"template": TURNS + "{{ enable_thinking }}", "columns": {"tools": [{"name": "f"}]}}
    chat = [*replied(None, tool_calls=[{"name": "f"}]), ASKED]
    warning = warned(
        chat, options={"enable_thinking": False, "enable": 1}, resumes=True, **settings
    )
    names = [line.split("'")[2] for line in warning.splitlines()]
    assert names == ["enable", "tools", "tool_calls"]


@pytest.mark.parametrize(
    ("name", "chat", "settings"),
    [
        ("tools", [ASKED], {"columns": {"tools": [{"function": {"name": "add"}}]}}),
        ("documents", [ASKED], {"options": {"documents": [{"title": "3", "text": "add"}]}}),
        ("tool_calls", [*replied(None, tool_calls=[{"name": "add"}]), ASKED], {}),
    ],
)
def test_a_part_of_the_task_that_the_template_leaves_out_is_refused(name, chat, settings):
    with pytest.raises(UserError, match=f"line 1 has '{name}', which .* never reads"):
        warned(chat, **settings)
    spelled_out = [{"role": "system", "content": "add"}, *chat]
    assert f"never reads '{name}'" in warned(spelled_out, **settings)
