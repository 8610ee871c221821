import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo import data
from grpo.data import batch_indices, hold_out, prompt_key, read_rows
from grpo.errors import UserError
from grpo.records import Row
from grpo.sums import sum_rows

CLEAN = '{"prompt": "é\u2028?", "answer": "007"}\n{"prompt": [{"role": "user", "content": "b"}]}\n'


def read(tmp_path, content):
    (tmp_path / "rows.jsonl").write_bytes(content)
    return read_rows(tmp_path / "rows.jsonl", "prompt")


@pytest.mark.parametrize(
    "text",
    [CLEAN, "\ufeff" + CLEAN, CLEAN[:-1], *(CLEAN.replace("\n", e) for e in ["\r\n", "\n \n"])],
)
def test_files_as_people_save_them(tmp_path, text):
    assert [(row.prompt, row.columns) for row in read(tmp_path, text.encode())] == [
        ("é\u2028?", {"answer": "007"}),
        ([{"role": "user", "content": "b"}], {}),
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "has no rows"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b'{"prompt": "a"}\n\n{"prompt": }', "line 3, column 12"),
        (b'[{"prompt": "a"}]', "line 1 is not an object"),
        (b'{"Prompt": "a"}', "no column 'prompt', only ['Prompt']"),
        (b'{"prompt": " "}', "must be text"),
        (b'{"prompt": null}', "must be text"),
        (b'{"prompt": [{"role": "user"}]}', "must be text"),
        (b'{"prompt": "a", "prompt": "b"}', "appears twice"),
        (b'{"prompt": "\\ud83d"}', "surrogates"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, words):
    with pytest.raises(UserError, match=rf"rows\.jsonl.*{re.escape(words)}"):
        read(tmp_path, content)


def test_a_file_past_the_size_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "MAX_FILE_BYTES", 10)
    with pytest.raises(UserError, match="over the limit"):
        read(tmp_path, CLEAN.encode())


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


@given(st.integers(1, 9), st.integers(1, 12), st.integers(0, 99))
def test_each_epoch_visits_every_row_once(rows, size, seed):
    seen = [i for step in range(1, rows + 1) for i in batch_indices(rows, size, seed, step)]
    for epoch in range(size):
        assert sorted(seen[epoch * rows : (epoch + 1) * rows]) == list(range(rows))


def test_held_out_sums_are_never_trained_on_in_either_order():
    def pairs(rows):
        return [tuple(sorted(map(int, re.findall(r"\d+", row.prompt)))) for row in rows]

    train, held = sum_rows()
    assert len(set(pairs(held))) == 160
    assert not set(pairs(train)) & set(pairs(held))
    assert [int(row.columns["answer"]) for row in train] == list(map(sum, pairs(train)))
