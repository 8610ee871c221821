import bz2
import csv
import gzip
import io
import json
import lzma
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import tracemalloc
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from grpo.data import absolute_source, read_rows, rows
from grpo.errors import UserError

CHAT = [{"role": "user", "content": "b"}]
RECORDS = [{"prompt": "é\u2028?", "City": "007"}, {"prompt": CHAT}]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CSV = 'prompt,answer\n"Two\nlines, ""quoted""",007\né?,1/2\n'


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_rows(folder / name, "prompt")


def values(found):
    return [{"prompt": row.prompt, **row.columns} for row in found]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt", "a.csv", "a.parquet", "a"])
@pytest.mark.parametrize(
    "text",
    [
        JSONL,
        JSONL[:-1],
        *("\ufeff" + JSONL.replace("\n", end) for end in ["\r\n", "\r", "\n \n"]),
        JSONL.replace("\n{", "\n\ufeff{"),
        JSONL.replace("prompt", "Prompt "),
        JSONL.replace("}\n", ",},\n"),
        "// exported today\n# by hand\n" + JSONL,
        f"```jsonl\n{JSONL}```\n",
        json.dumps(RECORDS),
        json.dumps(RECORDS)[:-1] + ",\n// no more\n]",
        "\n" + json.dumps(RECORDS, indent=2),
    ],
)
def test_json_as_people_save_it_under_any_name(tmp_path, name, text):
    assert values(read(tmp_path, name, text)) == RECORDS


@pytest.mark.parametrize("name", ["a.csv", "a.TSV", "a.txt"])
@pytest.mark.parametrize(
    "text",
    [
        CSV,
        CSV[:-1],
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        *(re.sub(",(?! )", delimiter, CSV) for delimiter in [";", "\t", "|", ", "]),
        "sep=:\n" + re.sub(",(?! )", ":", CSV),
        "\n,,,\n" + CSV.replace("007\n", "007\n\n , \n") + ",,,\n",
        *(title + CSV for title in ["Sums\n", "Sums,\n,\n", "[Draft] Sums, May, v2\n"]),
        "Exported,2024-05-07\nBy,Ann\n\n" + CSV,
        "# Rows: 2, all checked\n" + re.sub(",(?! )", "\t", CSV),
        f"```csv\n{CSV}```",
        CSV.replace("prompt,answer", " Prompt ,answer "),
        CSV.replace("prompt,answer", '"prompt","answer"'),
        CSV.replace("007\n", "007\n\ufeffprompt,answer\n"),
        ',prompt,answer,\n0,"Two\nlines, ""quoted""",007,\n1,é?,1/2,\n',
    ],
)
def test_csv_as_people_save_it(tmp_path, name, text):
    assert values(read(tmp_path, name, text)) == [
        {"prompt": 'Two\nlines, "quoted"', "answer": "007"},
        {"prompt": "é?", "answer": "1/2"},
    ]


def test_csv_cells_stay_as_written(tmp_path):
    answers = ["007", "1.10", "1e3", "NA", "null", "true", "9" * 30, "", " 5 ", "[1]", "x" * 2**18]
    limit = csv.field_size_limit()
    found = read(tmp_path, "a.csv", "prompt,answer\n" + "".join(f"12,{a}\n" for a in answers))
    assert values(found) == [{"prompt": "12", "answer": answer} for answer in answers]
    assert csv.field_size_limit() == limit


def test_the_header_alone_decides_the_delimiter(tmp_path):
    found = read(tmp_path, "a.csv", "prompt;cost, net, EUR\na, b, c;1,50\n")
    assert values(found) == [{"prompt": "a, b, c", "cost, net, EUR": "1,50"}]
    found = read(tmp_path, "a.tsv", "prompt\tanswer\nSort 3,1,2\t1,2,3\n")
    assert values(found) == [{"prompt": "Sort 3,1,2", "answer": "1,2,3"}]
    found = read(tmp_path, "a.csv", "prompt\nFactor x; then expand\n")
    assert values(found) == [{"prompt": "Factor x; then expand"}]


@given(
    st.lists(st.tuples(*[st.text('a ,;|\t"\né\u2028')] * 2), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_is_read_back(pairs, delimiter, quoting):
    records = [{"answer": answer, "prompt": prompt + "?"} for answer, prompt in pairs]
    writer = csv.DictWriter(text := io.StringIO(), records[0], delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows(records)
    with tempfile.TemporaryDirectory() as folder:
        try:
            found = values(read(Path(folder), "a.csv", text.getvalue()))
        except UserError as error:
            if quoting == csv.QUOTE_MINIMAL and "looks like a row" in str(error):
                reject()  # ambiguous, and QUOTE_ALL is what the message asks for
            raise
    assert found == records


@given(st.sampled_from(",;\t|"), st.integers(2, 4), st.data())
def test_a_stray_quote_never_joins_rows(delimiter, width, data):
    cells = [[f"row {row} cell {column}" for column in range(width)] for row in range(5)]
    opens = data.draw(st.integers(0, 3))
    closes, column = data.draw(st.integers(opens + 1, 4)), st.integers(0, width - 1)
    cells[opens][data.draw(column)] = '"Hello'
    cells[closes][data.draw(column)] = 'a nail of 5"'
    text = "\n".join(map(delimiter.join, [["prompt", "a", "b", "c"][:width], *cells]))
    words = f"line {opens + 2}: a quote opens a cell that runs to line {closes + 2}"
    with tempfile.TemporaryDirectory() as folder, pytest.raises(UserError, match=words):
        read(Path(folder), "a.csv", text)


@pytest.mark.parametrize(
    ("delimiter", "prompts"),
    [
        (",", ["Hi, Bob\nWhat is 2 + 2?"]),
        (",", ["Take (1,2)\nWhat is x?", "Take 3\nDouble it", "Take 4\nHalve it"]),
        ("\t", ["def f():\n\treturn 1", "a\tb\n1\t2"]),
    ],
)
def test_cells_of_several_lines_are_not_taken_for_stray_quotes(tmp_path, delimiter, prompts):
    text = f"prompt{delimiter}answer\n" + "".join(f'"{p}"{delimiter}1\n' for p in prompts)
    assert [row.prompt for row in read(tmp_path, "a.csv", text)] == prompts


def test_a_total_below_the_table_is_no_prompt(tmp_path):
    with pytest.raises(UserError, match="line 4 looks like a total"):
        read(tmp_path, "a.csv", "prompt,answer\n1+1?,2\n2+2?,4\nTotal,6\n")
    assert len(read(tmp_path, "a.csv", "prompt,answer\ncat,chat\nsum,somme\n")) == 2


def test_commas_and_slashes_inside_json_strings_stay(tmp_path):
    record = {"prompt": '// [1,] \\" ,}\n# a', "answer": "\\", "more": ",]"}
    assert values(read(tmp_path, "a.jsonl", json.dumps(record)[:-1] + ",}")) == [record]


PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize("text", [JSONL, json.dumps(RECORDS), CSV])
def test_a_compressed_file_gives_the_same_rows(tmp_path, suffix, text):
    pack, content = PACKERS[suffix], text.encode()
    for packed in (pack(content), pack(content[:20]) + pack(content[20:])):
        assert values(read(tmp_path, f"a.{suffix}", packed)) == values(read(tmp_path, "a", text))


@pytest.mark.parametrize("pack", PACKERS.values())
def test_a_damaged_compressed_file_never_gives_some_of_its_rows(tmp_path, pack):
    whole = pack(JSONL.encode())
    for content in (whole[:-4], whole + whole[:-4], whole + whole[:14] + bytes(8) + whole[22:]):
        with pytest.raises(UserError, match="damaged or truncated"):
            read(tmp_path, "a", content)


def test_zeros_between_compressed_streams_never_hide_the_later_rows(tmp_path):
    def padded(pack):
        return (pack(JSONL.encode()) + bytes(8)) * 2

    assert values(read(tmp_path, "a", padded(gzip.compress))) == RECORDS * 2
    for pack in (bz2.compress, lzma.compress):
        with pytest.raises(UserError, match="damaged or truncated"):
            read(tmp_path, "a", padded(pack))


@pytest.mark.parametrize("pack", PACKERS.values())
def test_unpacking_stops_at_the_size_limit(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(rows, "MAX_BYTES", 2**17)
    content = pack(b"prompt\n" + b"a" * 2**20) * 64
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="unpacked, is over the limit"):
            read(tmp_path, "a", content)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def zipped(name, content=""):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (zipped("a.csv", CSV), "a zip archive"),
        (zipped("a.xlsx", zipped("xl/workbook.xml")), "a zip archive"),
        (zipped("mimetype", "application/vnd.oasis.opendocument.spreadsheet"), ".ods"),
        (zipped("xl/workbook.bin"), ".xlsb"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", ".xls, or one with a password"),
        (b"\x28\xb5\x2f\xfd\x04", "Zstandard"),
        (gzip.compress(tarfile.TarInfo("a.csv").tobuf()), "a tar archive"),
        (gzip.compress(bz2.compress(b"a")), "compressed twice"),
        (b"<!DOCTYPE html>\n<title>Sign in</title>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_named_as_what_it_is(tmp_path, content, words):
    with pytest.raises(UserError, match=re.escape(words)):
        read(tmp_path, "a.csv", content)


def test_the_exact_prompt_column_wins_over_one_in_another_case(tmp_path):
    for name, text in [("a.csv", "Prompt,prompt\na,b"), ("a.jsonl", '{"Prompt":"a","prompt":"b"}')]:
        assert values(read(tmp_path, name, text)) == [{"prompt": "b", "Prompt": "a"}]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", "", "has no rows"),
        ("a.json", "[]", "has no rows"),
        ("a.csv", "prompt,answer\n", "has no rows"),
        ("a.csv", ",,\n", "has no rows"),
        ("a.jsonl", JSONL.encode("utf-16"), "not UTF-8"),
        ("a.csv", b"p\0r\0o\0", "UTF-16"),
        ("a.csv", b"\xef\xbb\xbf" + CSV.encode("latin-1"), "line 4 is not UTF-8"),
        ("a.csv", CSV + "a\0,b", "line 5 has a zero byte"),
        ("a.jsonl.gz", gzip.compress(b"prompt\na", mtime=0), "line 1, column 1"),
        ("a.parquet", b"PAR1 and no more", "Save or copy the file again"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": }', "line 3, column 12"),
        ("a.jsonl", '# a\nnote\n{"prompt": "a"}', "line 2, column 1: Expecting value at 'note'"),
        ("a.jsonl", '{"prompt": "a"}\n[1]', "line 2 is not an object"),
        ("a.jsonl", '{"question": "a"}', "no column 'prompt', only ['question']"),
        ("a.jsonl", '{"Prompt": "a", "PROMPT": "b"}', "no column 'prompt'"),
        ("a.jsonl", '{"prompt": " "}', "must be text"),
        ("a.jsonl", '{"prompt": null}', "must be text"),
        ("a.jsonl", '{"prompt": [{"role": "user"}]}', "must be text"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "appears twice"),
        ("a.jsonl", '{"prompt": "a", "b": "\\uD83D"}', "surrogates"),
        ("a.json", '[\n{"prompt":\n"a"},\n\n{"prompt": 5}]', "line 5, row 2: 'prompt' is 5"),
        ("a.json", '[{"prompt": "a"},\n{"b": 1, "b": 2}]', "line 2, row 2: a key appears twice"),
        ("a.json", '[{"prompt": "a"}\n{"prompt": "b"}]', "line 2, column 1"),
        ("a.json", '{"data": [{"prompt": "a"}]}', "only ['data']"),
        pytest.param("a.json", "[" * 10**5, "recursion", id="deep"),
        ("a.csv", "question;answer\na;b", "only ['question', 'answer']"),
        ("a.csv", "My rows\nquestion;answer\na;b", "line 2 has no column 'prompt', only ['q"),
        ("a.csv", "text,kind\na,prompt\nb,reply", "line 1 may be the header too"),
        ("a.csv", "text,kind\n\na,prompt\n\nb,reply", "line 1 may be the header too"),
        ("a.csv", "text, kind\na, prompt\nb, reply", "line 1 may be the header too"),
        ("a.csv", "Title\n\n" + CSV + "a", "line 7 has 1 cell"),
        ("a.csv", "prompt,answer,answer \na,b,c", "'answer' appears twice"),
        ("a.csv", CSV + "What is 1,000?,1000", "line 5 has 3 cells, but the header has 2"),
        ("a.csv", "sep=,\n" + CSV + "a", "line 6 has 1 cell"),
        ("a.csv", "prompt,answer,\nWhat is 1,000?,1000", "column 3, which has no name"),
        ("a.csv", CSV + '"a,1\nb,2\n', "line 5: a quote is not closed"),
        ("a.csv", CSV + '"a,1\n"b",2\n', "line 5: a quote is not closed"),
        ("a.csv", CSV + ",3", "line 5: 'prompt' is ''"),
        ("a.csv", "prompt\n[{'role': 'user'} {'role': 'user'}]", "line 2: 'prompt' starts like"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, words):
    with pytest.raises(UserError, match=rf"{re.escape(name)}.*{re.escape(words)}"):
        read(tmp_path, name, content)


@pytest.fixture
def pipe():
    if not Path("/dev/fd").is_dir():
        pytest.skip("no named descriptors")
    reader, writer = os.pipe()
    os.write(writer, JSONL.encode())
    os.close(writer)
    yield f"/dev/fd/{reader}"
    os.close(reader)


def test_rows_come_through_a_pipe(pipe):
    assert values(read_rows(pipe, "prompt")) == RECORDS


def test_a_file_or_pipe_past_the_size_limit_is_refused(tmp_path, monkeypatch, pipe):
    monkeypatch.setattr(rows, "MAX_BYTES", 10)
    with pytest.raises(UserError, match="over the limit"):
        read(tmp_path, "a.jsonl", JSONL)
    with pytest.raises(UserError, match="over the limit"):
        read_rows(pipe, "prompt")


@pytest.mark.parametrize("name", ["a.jsonl", "folder/a.csv", "owner/name", "owner/name:main"])
def test_a_missing_file_is_not_sought_on_the_hub(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match=f"{name} does not exist") as error:
        read_rows(name, "prompt")
    assert (f"hf:{name}" in str(error.value)) == name.startswith("owner")


def test_a_source_is_named_so_that_any_folder_finds_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "set").mkdir()
    assert absolute_source("a.csv") == str(tmp_path / "a.csv")
    assert absolute_source("hf:set::test[:5]") == f"hf:{tmp_path / 'set'}::test[:5]"
    assert absolute_source("hf:owner/name:main") == "hf:owner/name:main"


def test_text_files_are_read_without_the_slow_imports(tmp_path):
    for name, text in [("a.csv", CSV), ("a.jsonl", JSONL)]:
        (tmp_path / name).write_bytes(text.encode())
    code = (
        "import sys; from grpo.data import read_rows;"
        "[read_rows(source, 'prompt') for source in ('a.csv', 'a.jsonl', [{'prompt': 'a'}])];"
        "slow = {'torch', 'transformers', 'pyarrow', 'datasets', 'pandas', 'openpyxl'};"
        "assert not slow & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
