import csv
import datetime
import io
import re
import sys
import zipfile
from pathlib import Path

import openpyxl
import pytest
from openpyxl.drawing.image import Image as Pasted
from PIL import Image

from grpo.data import fingerprint, read_rows, rows
from grpo.errors import UserError

TABLE = [["prompt", "answer"], ["a", 1], ["b", 2]]
VALUES = [{"prompt": "a", "answer": "1"}, {"prompt": "b", "answer": "2"}]
DAY = datetime.datetime(2024, 3, 4)


def workbook(table=TABLE, **others):
    book = openpyxl.Workbook()
    for row in table:
        book.active.append(row)
    for title, other in others.items():
        sheet = book.create_sheet(title)
        for row in other:
            sheet.append(row)
    return book


def one_cell(value, shown):
    book = workbook([TABLE[0], ["a", value]])
    book.active["B2"].number_format = shown
    return book


@pytest.fixture
def file(tmp_path):
    return tmp_path / "a.xlsx"


@pytest.fixture
def read(file):
    def read(book, *edits):
        """`edits` are (pattern, replacement) in the XML, for what other programs write."""
        book.save(saved := io.BytesIO())
        with zipfile.ZipFile(saved) as old, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as new:
            parts = {name: old.read(name).decode() for name in old.namelist()}
            for pattern, replacement in edits:
                [name] = [name for name in parts if re.search(pattern, parts[name])]
                parts[name] = re.sub(pattern, replacement, parts[name])
            for name, xml in parts.items():
                new.writestr(name, xml)
        return [{"prompt": row.prompt, **row.columns} for row in read_rows(file, "prompt")]

    return read


def test_an_example_saved_as_a_workbook_gives_the_same_rows(file):
    example = Path(__file__).parents[2] / "examples" / "route" / "eval.csv"
    workbook(csv.reader(example.read_text(encoding="utf-8").splitlines())).save(file)
    assert fingerprint(read_rows(file, "prompt")) == fingerprint(read_rows(example, "prompt"))


@pytest.mark.parametrize(
    "table",
    [
        [["Sums"], [], *TABLE],
        [["Exported", datetime.time(9)], ["By", "#REF!"], [], *TABLE],
        [[], *([None, None, *row] for row in TABLE)],
        [*TABLE[:2], [], [" ", ""], *TABLE[::2]],
        [[None, *TABLE[0]], [0, "a", 1], [1, "b", 2]],
    ],
)
def test_a_table_is_found_wherever_it_stands(read, table):
    assert read(workbook(table)) == VALUES


def test_a_wrong_count_of_rows_in_the_file_loses_none(read):
    assert read(workbook(), ('ref="A1:B3"', 'ref="A1:A2"')) == VALUES


@pytest.mark.parametrize(
    ("value", "shown", "text"),
    [
        ("007", "@", "007"),
        ("NA", "General", "NA"),
        ("a_x000D_\nb", "General", "a\nb"),
        (None, "General", ""),
        (True, "General", "TRUE"),
        (0, "General", "0"),
        (1200.0, '"$"#,##0.00', "1200"),
        (0.1 + 0.7, "General", "0.8"),
        (-1e-7, "0.00E+00", "-0.0000001"),
        (3.14159, "0.00", "3.14159"),
        (999_999_999_999_999, "General", "999999999999999"),
        (7, "000", "007"),
        (0.07, "0%", "7%"),
        (1, "0.00%", "100%"),
        (0.125, "0%", "12.5%"),
        (25, '0"%"', "25"),
        (4 / 3, "# ?/?", "4/3"),
        (DAY, "mm-dd-yy", "2024-03-04"),
        (DAY.replace(hour=9), "yyyy-mm-dd h:mm", "2024-03-04 09:00:00"),
    ],
)
def test_a_cell_becomes_the_text_of_its_value(read, value, shown, text):
    assert read(one_cell(value, shown)) == [{"prompt": "a", "answer": text}]


@pytest.mark.parametrize(
    ("value", "shown", "words"),
    [
        ("#DIV/0!", "General", "holds the error '#DIV/0!'"),
        ("=1+1", "General", "holds a formula that was never calculated"),
        (DAY, "d-mmm", "is stored as the date or time"),
        (DAY, "mmm-yy", "is stored as the date or time"),
        (datetime.time(2, 1), "h:mm", "is stored as the date or time"),
        (2**60, "0", "holds .* only 15 digits"),
    ],
)
def test_a_cell_that_may_not_be_what_was_typed_is_named(read, value, shown, words):
    with pytest.raises(UserError, match=f"a.xlsx, sheet 'Sheet', cell B2 {words}"):
        read(one_cell(value, shown))


@pytest.mark.parametrize(("kind", "result"), [("n", "0"), ("str", "x"), ("str", "")])
def test_a_formula_gives_its_stored_result_unless_that_is_a_placeholder(read, kind, result):
    book = one_cell("=C1", "General")
    stored = '<c r="B2".*?</c>', f'<c r="B2" t="{kind}"><f>C1</f><v>{result}</v></c>'
    assert read(book, stored, ('fullCalcOnLoad="1"', ""))[0]["answer"] == result
    if result != "x":
        with pytest.raises(UserError, match="never calculated"):
            read(book, stored)


def test_the_one_visible_sheet_with_prompts_is_read(read):
    book = workbook([["Notes"], ["#N/A"]], Old=TABLE[:2], Rows=TABLE, Empty=[])
    with pytest.raises(UserError, match=r"on the sheets \['Old', 'Rows'\]. Hide all but one"):
        read(book)
    book["Old"].sheet_state = "hidden"
    assert read(book) == VALUES


def test_cells_merged_down_a_column_hold_for_each_row(read):
    book = workbook([["Title"], *TABLE, ["c"]])
    book.active.merge_cells("A1:B1")
    book.active.merge_cells("B3:B4")
    assert [row["answer"] for row in read(book)] == ["1", "1", ""]


@pytest.mark.parametrize("area", ["A2:B2", "A1:A2", "A1:B1"])
def test_other_merged_cells_are_refused(read, area):
    book = workbook()
    book.active.merge_cells(area)
    with pytest.raises(UserError, match=f"{area} are merged"):
        read(book)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ([], "has no rows"),
        ([["Sums"], ["question", "answer"]], "row 2 has no column 'prompt', only ['question',"),
        ([*TABLE, [], [None, 3]], "sheet 'Sheet', row 5: 'prompt' is ''"),
        ([*TABLE, ["c", 3, "check"]], "row 4 has 'check' in column 3, which has no name"),
    ],
)
def test_a_bad_sheet_is_named_with_its_cause(read, table, words):
    with pytest.raises(UserError, match=re.escape(words)):
        read(workbook(table))


def test_a_workbook_that_is_cut_short_is_named(file):
    workbook().save(file)
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(UserError, match="Save or copy the workbook again"):
        read_rows(file, "prompt")


def test_the_size_limit_counts_the_unpacked_workbook(read, monkeypatch):
    monkeypatch.setattr(rows, "MAX_BYTES", 30_000)
    with pytest.raises(UserError, match="unpacked, is over the limit"):
        read(one_cell("a" * 30_000, "@"))


def test_a_missing_openpyxl_is_named_with_its_install_command(file, monkeypatch):
    workbook().save(file)
    monkeypatch.setitem(sys.modules, "openpyxl.reader.excel", None)
    with pytest.raises(UserError, match=re.escape('pip install ".[excel]"')):
        read_rows(file, "prompt")


@pytest.mark.parametrize(
    ("cells", "row"), [(["B3"], 3), (["C2", "C3"], 2), (["A1"], None), (["E2"], None)]
)
def test_images_pasted_into_rows_are_refused_and_a_logo_is_not(cells, row, file):
    book = workbook()
    Image.new("RGB", (4, 4)).save(image := file.with_suffix(".png"))
    for cell in cells:
        book.active.add_image(Pasted(image), cell)
    book.save(file)
    if row is None:
        assert len(read_rows(file, "prompt")) == 2
    else:
        with pytest.raises(UserError, match=f"row {row} has a pasted image"):
            read_rows(file, "prompt")
