import pytest

from grpo.chat import Codec
from grpo.errors import UserError
from grpo.records import Rollout, Row
from tiny import TEMPLATE, tiny_tokenizer

ASKED = [{"role": "human", "content": "1?"}]


def encoded(prompt, chat=True, template=TEMPLATE):
    tokenizer = tiny_tokenizer(template)
    return tokenizer.decode(Codec(tokenizer, chat).encode(Row(prompt, {}, "line 7")).ids)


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
    codec = Codec(tiny_tokenizer(), chat=True)
    assert codec.decode(Rollout((0,), (4, 5), (0, 0), truncated=False)) == "1"
    assert codec.decode(Rollout((0,), (4, 5), (0, 0), truncated=True)) == "12"
