import copy
import datetime
import json
import re

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grpo.data import read_rows, rows
from grpo.errors import UserError

RECORDS = [
    {"prompt": [{"role": "user", "content": "a"}], "answer": "007", "n": 2**60 + 1, "tags": [1, 2]},
    {"prompt": [{"role": "user", "content": "b"}], "answer": None, "n": 3, "tags": []},
]


def values(source):
    found = [{"prompt": row.prompt, **row.columns} for row in read_rows(source, "prompt")]
    return json.loads(json.dumps(found, allow_nan=False))  # which numpy's types do not survive


def parquet(folder, table=None):
    pq.write_table(table or pa.Table.from_pylist(RECORDS), folder / "a.parquet")
    return folder / "a.parquet"


def dataset():
    return datasets.Dataset.from_list(RECORDS)


def saved(folder, data):
    data.save_to_disk(folder)
    return folder


@pytest.mark.parametrize(
    "make",
    [
        lambda _: copy.deepcopy(RECORDS),
        parquet,
        lambda _: dataset(),
        lambda _: dataset().with_format("numpy"),
        lambda _: datasets.Dataset.from_list(RECORDS[::-1] * 2).select([3, 0]),
        lambda folder: saved(folder, dataset()),
        lambda folder: saved(folder, datasets.DatasetDict(test=dataset())) / "test",
        lambda _: pd.DataFrame(RECORDS),
        lambda folder: pd.read_parquet(parquet(folder)),
    ],
)
def test_every_kind_of_table_gives_the_same_plain_values(tmp_path, make):
    source = make(tmp_path)
    assert values(source) == values(source) == RECORDS  # twice: reading leaves it as it was


def test_a_datasets_transform_is_applied():
    plain = datasets.Dataset.from_dict({"question": ["a", "b"]})
    asked = plain.with_transform(lambda batch: {"prompt": [q + "?" for q in batch["question"]]})
    assert values(asked) == [{"prompt": "a?"}, {"prompt": "b?"}]


def test_values_that_datasets_stores_as_json_are_decoded(tmp_path):
    features = datasets.Features(prompt=datasets.List(datasets.Json()), answer=datasets.Json())
    records = [{"prompt": RECORDS[0]["prompt"], "answer": a} for a in [{"a": "007"}, {"b": [1]}]]
    datasets.Dataset.from_list(records, features).to_parquet(tmp_path / "a.parquet")
    assert values(tmp_path / "a.parquet") == records


def test_a_parquet_map_is_a_dict(tmp_path):
    answer = pa.array([{"a": 1}], pa.map_(pa.string(), pa.int8()))
    file = parquet(tmp_path, pa.table({"prompt": ["a"], "answer": answer}))
    assert values(file) == [{"prompt": "a", "answer": {"a": 1}}]


def test_a_repository_folder_is_read_by_split(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (folder := tmp_path / "set").mkdir()
    pq.write_table(pa.Table.from_pylist(RECORDS), folder / "train.parquet")
    pq.write_table(pa.Table.from_pylist(RECORDS[::-1]), folder / "test.parquet")
    assert values(f"hf:{folder}") == RECORDS
    assert values(f"hf:{folder}::test[:1]") == RECORDS[1:]
    with pytest.raises(UserError, match=r"Unknown split.*train"):
        values(f"hf:{folder}::dev")


def test_a_repository_of_csv_files_loses_no_leading_zero_and_no_word(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "set").mkdir()
    (folder / "train.csv").write_text("prompt,code,word,count\na,007,None,1\nb,12,x,2\nc,,,NA\n")
    assert values(f"hf:{folder}") == [
        {"prompt": "a", "code": "007", "word": "None", "count": 1},
        {"prompt": "b", "code": "12", "word": "x", "count": 2},
        {"prompt": "c", "code": None, "word": None, "count": None},
    ]


@pytest.mark.parametrize(
    ("name", "asked"),
    [
        ("hf:owner/name", ("owner/name", None, "train")),
        ("hf:owner/name:main", ("owner/name", "main", "train")),
        ("hf:owner/name:main:test[:10%]", ("owner/name", "main", "test[:10%]")),
    ],
)
def test_a_hub_name_gives_its_config_and_split(monkeypatch, name, asked):
    def load_dataset(path, config, split):
        return {asked: dataset()}[path, config, split]

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert values(name) == RECORDS


TWICE = [["a"], ["b"]], ["prompt", "prompt"]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda _: [], "has no rows"),
        (lambda _: dataset().select([]), "has no rows"),
        (lambda _: ["a"], "the list, row 1 is not an object"),
        (lambda _: [{"prompt": "a", 1: "b"}], "row 1 is not an object with named columns"),
        (lambda _: [{"prompt": "\ud83d"}], "surrogates"),
        (lambda _: [{"prompt": [{"role": "", "content": "", "at": datetime.date.min}]}], "JSON"),
        (lambda _: {"prompt": ["a"]}, "Dataset.from_dict"),
        (lambda _: iter(RECORDS), "stream"),
        (lambda _: dataset().to_iterable_dataset(), "stream"),
        (lambda _: datasets.DatasetDict(a=dataset()), "splits ['a']"),
        (lambda _: pd.DataFrame({"prompt": ["a", None]}), "the DataFrame, row 2: 'prompt' is None"),
        (lambda _: pd.DataFrame([["a", "b"]], columns=TWICE[1]), "appears twice"),
        (lambda folder: parquet(folder, pa.table(*TWICE)), "appears twice"),
        (lambda folder: parquet(folder, pa.table({"prompt": ["a", ""]})), "a.parquet, row 2"),
        (lambda folder: saved(folder, datasets.DatasetDict(a=dataset())), "Name one"),
        (lambda folder: folder, "Name a file in it"),
        (lambda _: "hf:json", "hf:OWNER/NAME"),
        (lambda _: "hf:./missing", "neither a data set nor a folder"),
    ],
)
def test_a_bad_table_is_named_with_its_cause(tmp_path, make, words):
    with pytest.raises(UserError, match=re.escape(words)):
        read_rows(make(tmp_path), "prompt")


def test_the_size_limit_counts_the_rows_that_are_used(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_BYTES", 5000)
    table = pa.table({"prompt": [f"{i:1000}" for i in range(10)]})
    assert parquet(tmp_path, table).stat().st_size < 5000  # it is compressed
    for source in (tmp_path / "a.parquet", datasets.Dataset(table)):
        with pytest.raises(UserError, match="over the limit"):
            values(source)
    assert len(values(datasets.Dataset(table).select([7, 2]))) == 2
