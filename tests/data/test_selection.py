import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo.data import hold_out, prompt_key
from grpo.data.sums import sum_rows
from grpo.errors import UserError
from grpo.records import Row


def test_the_held_out_prompts_stay_the_same_from_release_to_release():
    held = hold_out([Row(f"Question {i}", {}, "") for i in range(30)])[1]
    assert [row.prompt for row in held] == ["Question 1", "Question 11", "Question 22"]


@given(st.lists(st.text("aA b", min_size=1, max_size=4), min_size=1, max_size=40))
def test_no_prompt_is_on_both_sides_whatever_the_order(prompts):
    rows = [Row(prompt, {}, "") for prompt in prompts]
    if len({tuple(prompt.lower().split()) for prompt in prompts}) == 1:
        with pytest.raises(UserError, match="--eval-data"):
            hold_out(rows)
        return
    train, held = hold_out(rows)
    assert 0 < len(held) == len(rows) - len(train) < len(rows)
    assert not set(map(prompt_key, train)) & set(map(prompt_key, held))
    assert hold_out(rows[::-1])[1] == held[::-1]


def test_held_out_sums_are_never_trained_on_in_either_order():
    def pairs(rows):
        return [tuple(sorted(map(int, re.findall(r"\d+", row.prompt)))) for row in rows]

    train, held = sum_rows()
    assert len(set(pairs(held))) == 160
    assert not set(pairs(train)) & set(pairs(held))
    assert [int(row.columns["answer"]) for row in train] == list(map(sum, pairs(train)))
