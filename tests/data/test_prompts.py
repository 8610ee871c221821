import csv
import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grpo.data import fingerprint, hold_out, prompt_key, read_rows
from grpo.data.prompts import without_nulls
from grpo.errors import UserError
from grpo.records import Row

CHAT = [{"role": "system", "content": 'It\'s "é"\n'}, {"role": "user", "content": "b"}]


def called(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        {"role": "user", "content": [{"type": "text", "text": "Look it up"}]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "name": "f", "content": [{"type": "text", "text": "7"}]},
    ]


def jsonl(folder, records):
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder / "a.jsonl"


def csv_file(folder, records):
    with (folder / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([records[0], *(record.values() for record in records)])
    return folder / "a.csv"


def parquet(folder, records):
    pq.write_table(pa.Table.from_pylist(records), folder / "a.parquet")
    return folder / "a.parquet"


SOURCES = [
    jsonl,
    csv_file,
    parquet,
    lambda _, records: records,
    lambda _, records: datasets.Dataset.from_list(records),
    lambda folder, records: pd.read_parquet(parquet(folder, records)),
    lambda folder, records: pd.read_parquet(parquet(folder, records)).to_dict("records"),
]


def read(prompts, source=lambda _, records: records, folder=None):
    return read_rows(source(folder, [{"prompt": prompt} for prompt in prompts]), "prompt")


@pytest.mark.parametrize("source", SOURCES[:-1])
def test_parts_and_tool_calls_come_from_any_source_as_they_were_written(tmp_path, source):
    chats = [called(city="Rome"), called(days=[1, 2])]
    found = read(chats, source, tmp_path)
    assert [without_nulls(row.prompt) for row in found] == chats


@pytest.mark.parametrize("source", SOURCES)
def test_the_source_does_not_change_which_chats_are_held_out(tmp_path, source):
    chats = [called(**{"ab"[n % 2]: str(n)}) for n in range(20)]
    found = read(chats, source, tmp_path)
    assert len(set(map(prompt_key, found))) == 20
    held = [list(map(prompt_key, hold_out(rows)[1])) for rows in (found, read(chats))]
    assert held[0] == held[1]


def test_a_usual_role_is_read_however_it_was_typed():
    chat = [{"role": role, "content": "a"} for role in ("System", " user ", "ASSISTANT:", "Judge")]
    roles = [message["role"] for message in read([chat])[0].prompt]
    assert roles == ["system", "user", "assistant", "Judge"]


def test_a_null_argument_in_json_stays(tmp_path):
    assert read([called(city=None)], jsonl, tmp_path)[0].prompt == called(city=None)


def test_text_in_parts_asks_the_same_as_plain_text():
    parts = [{"type": "text", "text": text} for text in ("What is", "2 + 2?")]
    rows = read(["what is 2 + 2?", [{"role": "user", "content": parts}]])
    assert prompt_key(rows[0]) == prompt_key(rows[1])


def test_rows_that_earlier_releases_read_keep_their_fingerprint_and_key(tmp_path):
    chat = [{"role": "user", "content": "a", "name": "Ann"}, {"role": "user", "content": "b"}]
    [row] = read_rows(parquet(tmp_path, [{"prompt": chat, "tools": ["f"]}]), "prompt")
    padded = Row([chat[0], chat[1] | {"name": None}], {"tools": ["f"]}, "")
    assert (fingerprint([row]), prompt_key(row)) == (fingerprint([padded]), "a b")


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "content": None},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "assistant", "tool_calls": "f()"},
        {"role": "user", "content": []},
        {"role": "user", "content": ["a"]},
        {"role": "user", "content": [{"text": "a"}]},
        {"role": "user", "content": [{"type": "text", "text": None}]},
        {"role": "user", "content": 5},
        {"content": "a"},
    ],
)
def test_a_bad_message_is_named(message):
    with pytest.raises(UserError, match=r"row 1: 'prompt' has .* as message 3"):
        read([[*CHAT, message]])


@pytest.mark.parametrize("source", SOURCES)
def test_a_chat_spelled_as_text_is_a_chat_in_any_source(tmp_path, source):
    spellings = [json.dumps(CHAT), f" {json.dumps(CHAT, indent=2)}\n", json.dumps(json.dumps(CHAT))]
    spellings += [repr(CHAT), repr(tuple(CHAT))]
    assert [row.prompt for row in read(spellings, source, tmp_path)] == [CHAT] * 5


def test_a_spelled_chat_may_start_with_any_key():
    chat = [{"name": "Ann", "role": "user", "content": "a"}]
    assert read([json.dumps(chat)])[0].prompt == chat


@pytest.mark.parametrize(
    "text",
    [
        "[1, 2] is a list of what?",
        '[{"role": "admin", "name": "Ann"}]',
        '{"task": "rate this", "chat": [{"role": "user", "content": "a"}]}',
        json.dumps(CHAT) + "\nSum up this chat.",
        "Sum up this chat: " + json.dumps(CHAT),
    ],
)
def test_text_that_only_holds_json_stays_text(text):
    assert read([text])[0].prompt == text


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(CHAT)[:-5],
        json.dumps([{"name": "Ann", **CHAT[1]}])[:-2],
        repr(CHAT).replace("}, {", "}\n {"),  # as pandas writes a numpy array
        json.dumps(CHAT[0]),
        json.dumps({"messages": CHAT}),
        json.dumps([{"from": "human", "value": "a"}]),
    ],
)
def test_a_chat_that_cannot_be_read_is_not_trained_on_as_text(text):
    with pytest.raises(UserError, match=r"row 1: 'prompt'.*message"):
        read([text])
