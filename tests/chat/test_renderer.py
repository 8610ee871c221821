import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, pre_tokenizers

from grpo.chat import renderer as chat_module
from grpo.chat.renderer import Renderer, require_room
from grpo.errors import UserError
from grpo.records import Row, Turn
from tiny import TEMPLATE, tiny_tokenizer

ASKED = [{"role": "human", "content": "1?"}]


def encoded(prompt, chat=True, template=TEMPLATE, system=None):
    tokenizer = tiny_tokenizer(template)
    rows = [Row(prompt, {}, "line 7")] * 2
    first, second = Renderer(tokenizer, chat, system).encode_all(rows)
    assert first == second
    return tokenizer.decode(first.ids)


def test_each_form_of_prompt_has_exactly_one_bos():
    assert encoded(ASKED) == "<s>h:1?</s>a:"
    assert encoded([*ASKED, {"role": "assistant", "content": "2+"}]) == "<s>h:1?</s>a:2+"
    assert encoded("1?") == "<s><unk>:1?</s>a:"
    assert encoded("1?", chat=False) == encoded("1?", template=None) == "<s>1?"
    assert encoded("<s>1?", chat=False) == "<s>1?"


@pytest.mark.parametrize(
    ("prompt", "template", "words"),
    [
        ("<s>h:1?", TEMPLATE, "--no-chat"),
        (ASKED, None, "no chat template"),
        (ASKED, "{{ raise_exception('roles must alternate') }}", "roles must alternate"),
    ],
)
def test_a_prompt_that_does_not_fit_is_named(prompt, template, words):
    with pytest.raises(UserError, match=f"line 7.*{words}"):
        encoded(prompt, template=template)


def test_the_end_token_is_not_text_even_if_it_is_not_special():
    renderer = Renderer(tiny_tokenizer(), chat=True)
    assert renderer.decode(Turn((0,), (4, 5), (0, 0), "end_token")) == "1"
    assert renderer.decode(Turn((0,), (4, 5), (0, 0), "length")) == "12"


def test_the_system_prompt_goes_before_every_form_of_prompt():
    own = [{"role": "system", "content": "c"}, *ASKED]
    gap = "<unk><unk>"  # a blank line; "system" and "user" begin with unknown letters too
    assert encoded(ASKED, system="b") == "<s><unk>:b</s>h:1?</s>a:"
    assert encoded(ASKED, system="b", chat=False) == "<s><unk>:b</s>h:1?</s>a:"
    assert encoded("1?", system="b") == "<s><unk>:b</s><unk>:1?</s>a:"
    assert encoded(own, system="b") == f"<s><unk>:b{gap}c</s>h:1?</s>a:"
    assert own[0] == {"role": "system", "content": "c"}
    assert encoded("1?", system="b", template=None) == f"<s>b{gap}1?"
    assert encoded("<s>1?", system="b", chat=False) == f"<s>b{gap}1?"
    assert encoded(ASKED, system="") == encoded(ASKED)


@pytest.mark.parametrize(
    ("prompt", "template", "words"),
    [
        ("1?", TEMPLATE.replace("in messages", "in messages if m.role != 'system'"), "leaves out"),
        ("1?", "{{ raise_exception('no system role') }}", "no system role.*in the prompts"),
        ("</s>h:1?", None, "--system-prompt"),
    ],
)
def test_a_system_prompt_that_cannot_be_placed_is_refused(prompt, template, words):
    with pytest.raises(UserError, match=f"line 7.*{words}"):
        encoded(prompt, template=template, system="b")


def test_a_template_that_drops_the_system_prompt_for_some_rows_is_refused():
    template = TEMPLATE.replace("in messages", "in messages[-2:]")
    rows = [Row(ASKED, {}, "line 1"), Row(ASKED * 2, {}, "line 2")]
    with pytest.raises(UserError, match=r"line 2.*leaves out"):
        Renderer(tiny_tokenizer(template), True, "b").encode_all(rows)


def test_the_row_that_the_template_refuses_is_named_among_many():
    template = (
        "{% if messages[0].content == '5' %}{{ raise_exception('no') }}{% endif %}" + TEMPLATE
    )
    rows = [Row(str(i), {}, f"line {i}") for i in range(9)]
    with pytest.raises(UserError, match="line 5"):
        Renderer(tiny_tokenizer(template), True).encode_all(rows)


def quirky_tokenizer(quirk):
    tokenizer = tiny_tokenizer(TEMPLATE.replace("</s>", " </s>"))
    if quirk == "marks the first word":
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("+", "first")
    elif quirk == "strips":
        tokenizer.add_tokens(AddedToken("</s>", lstrip=True, rstrip=True, special=True))
    elif quirk == "truncates":
        tokenizer.backend_tokenizer.enable_truncation(3)
    elif quirk == "splits":
        tokenizer.split_special_tokens = True
    return tokenizer


TEXTS = st.lists(st.sampled_from(["a", " ", "1", "</s>", "<s>"]), max_size=4).map("".join)
MESSAGE = st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": TEXTS})


@given(
    st.lists(TEXTS.map("a".__add__) | st.lists(MESSAGE, min_size=1, max_size=2), max_size=8),
    st.sampled_from([None, "marks the first word", "strips", "truncates", "splits"]),
    st.booleans(),
    st.sampled_from([None, "b "]),
)
def test_encoding_all_at_once_equals_encoding_each(prompts, quirk, chat, system):
    rows = [Row(prompt, {}, "") for prompt in prompts]
    renderer = Renderer(quirky_tokenizer(quirk), chat, system)
    assert renderer.encode_all(rows) == [renderer.encode(row) for row in rows]


def test_only_the_first_row_of_a_chunk_takes_the_plain_path(monkeypatch):
    monkeypatch.setattr(chat_module, "_CHUNK_ROWS", 4)
    renderer, rows = Renderer(tiny_tokenizer(), True, "b"), [Row(str(i), {}, "") for i in range(10)]
    expected, plain, seen = [*map(renderer.encode, rows)], renderer.encode, []
    monkeypatch.setattr(renderer, "encode", lambda row: seen.append(row) or plain(row))
    assert renderer.encode_all(rows) == expected
    assert seen == rows[::4]


def test_a_long_prompt_is_refused_with_its_row_and_never_cut():
    tokenizer = quirky_tokenizer("truncates")
    tokenizer.model_max_length = 64
    rows = [Row("1", {}, "line 1"), Row("1" * 290, {}, "line 2")]
    prompts = Renderer(tokenizer, True, "b").encode_all(rows)
    assert tokenizer.decode(prompts[1].ids) == f"<s><unk>:b </s><unk>:{'1' * 290} </s>a:"
    require_room(prompts, 8, 310)
    with pytest.raises(UserError, match="line 2: 302 prompt tokens and 9 new tokens"):
        require_room(prompts, 9, 310)


@pytest.mark.parametrize("role", ["User", "human", "system"])
def test_a_message_that_the_template_passes_over_is_refused(role):
    template = TEMPLATE.replace("in messages", "in messages if m.role in ('user', 'assistant')")
    chats = [
        [{"role": r, "content": "1"}, {"role": "user", "content": "2"}] for r in ("user", role)
    ]
    rows = [Row(chat, {}, f"line {n}") for n, chat in enumerate(chats, 1)]
    with pytest.raises(UserError, match=f"line 2.*leaves out a message with the role '{role}'"):
        Renderer(tiny_tokenizer(template), True).encode_all(rows)
