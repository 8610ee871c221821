"""Where a turn ends and what a reward receives, each beside TRL's own result."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo.chat.renderer import Renderer
from grpo.records import Row, Turn
from tiny import RESPONSE_TEMPLATE, TURNS, chat_tokenizer

ASKED = [{"role": "user", "content": "?"}]
THOUGHT = "<|think|>not 3<|done|>7<|end|>"
OPENS_THOUGHT = TURNS.replace("<|assistant|>{% endif", "<|assistant|><|think|>{% endif")


@pytest.fixture(scope="module")
def trl():
    return pytest.importorskip("trl.chat_template_utils")


def answered(text, prompt=ASKED, template=TURNS, parser=RESPONSE_TEMPLATE, **settings):
    tokenizer = chat_tokenizer(template, response_template=parser)
    renderer = Renderer(tokenizer, **{"chat": True} | settings)
    asked = renderer.encode(Row(prompt, {}, ""))
    ids = tuple(tokenizer.encode(text, add_special_tokens=False))
    ending = "end_token" if text.endswith(("<|end|>", "</s>")) else "length"
    return renderer.episode(asked, Turn(asked.ids, ids, (), ending))


CLOSINGS = {
    "<|end|>": "<|end|>",
    "<|end|>\n": "<|end|>",
    "<|done|> <|end|>": "<|end|>",
    "{{ '<|end|>' if loop.last else '<|done|>' }}": "<|end|>",
    "<call>": "<call>",  # added, and not special
    "<|end|>.": None,
    "\n\n": None,
}


@pytest.mark.parametrize(("closing", "token"), CLOSINGS.items())
def test_the_end_of_a_turn_is_the_added_token_that_closes_a_last_reply(closing, token):
    tokenizer = chat_tokenizer(TURNS.replace("<|end|>", closing))
    expected = token and tokenizer.convert_tokens_to_ids(token)
    assert Renderer(tokenizer, True).template.end_of_turn({}) == expected


@pytest.mark.parametrize("closing", CLOSINGS)
def test_the_end_of_a_turn_is_the_one_that_trl_finds(trl, closing):
    tokenizer = chat_tokenizer(TURNS.replace("<|end|>", closing))
    expected = trl.get_chat_template_end_of_turn_token_id(tokenizer)
    assert Renderer(tokenizer, True).template.end_of_turn({}) == expected


@pytest.mark.parametrize(
    ("prompt", "ends"), [(ASKED, True), ("?", False), ("<|user|>?<|end|><|assistant|>", True)]
)
def test_the_end_of_a_turn_counts_only_for_prompts_in_the_template(prompt, ends):
    renderer = Renderer(chat_tokenizer(), chat=False)
    assert bool(renderer.end_of_turn_ids([renderer.encode(Row(prompt, {}, ""))])) == ends


def test_a_thought_is_kept_apart_from_the_content():
    expected = [{"role": "assistant", "reasoning_content": "not 3", "content": "7"}]
    assert answered(THOUGHT).messages == expected
    assert answered("not 3<|done|>7<|end|>", template=OPENS_THOUGHT).messages == expected
    assert answered("not 3", template=OPENS_THOUGHT).messages == [expected[0] | {"content": ""}]


def test_a_text_prompt_gets_the_content_where_decoding_would_run_the_thought_into_it():
    assert answered(THOUGHT, "?").completion == "7"
    visible = {"reasoning_content": {"open": "<think>", "close": "</think>"}, "content": {}}
    parser = RESPONSE_TEMPLATE | {"fields": visible}
    assert answered("<think>3</think>7</s>", "?", parser=parser).completion == "<think>3</think>7"


@pytest.mark.parametrize("case", [{"parser": None}, {"prompt": "?", "chat": False}])
def test_nothing_is_parsed_without_a_response_template_or_outside_the_chat_template(case):
    episode = answered(THOUGHT, **case)
    assert (episode.completion, episode.messages) == ("<|think|>not 3<|done|>7", [])


CALLS = ['{"name": "f", "arguments": {"a": 1}}', '{"name": "f"}', '{"name": 1}', "[]", '{"a']
PIECES = ["<|think|>", "<|done|>", "7", " a\n", "<call>", *(f"<call>{c}</call>" for c in CALLS)]


@given(
    st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join),
    st.sampled_from(["<|end|>", "</s>", ""]),
    st.sampled_from([TURNS, OPENS_THOUGHT]),
)
def test_any_reply_is_parsed_as_trl_parses_it(trl, text, ending, template):
    episode = answered(text + ending, template=template)
    tokenizer, (turn,) = chat_tokenizer(response_template=RESPONSE_TEMPLATE), episode.turns
    expected = trl.parse_response(tokenizer, list(turn.sampled_ids), list(turn.context_ids))
    if episode.messages != [expected]:  # it does not parse, and TRL then deletes special tokens
        assert episode.messages == [{"role": "assistant", "content": text}]
        assert expected["content"] == re.sub(r"<\|\w+\|>", "", text)
