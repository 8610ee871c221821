import datetime
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from grpo.data import read_rows
from grpo.errors import UserError
from grpo.records import Row
from grpo.rewards.number import gold_number, require_numbers

CLEAR = {
    "5": [5, 5.0, np.int64(5), " 5\n", "+5", "005", "5.", "$5.00", "€ 5", "\ufeff5", "x = 5"],
    "-5": ["\N{EN DASH}5", "\N{MINUS SIGN}5", "-$5", "$-5", "\u200e-5"],
    "5/2": ["2½", "2 1/2", "5/2", r"$\frac{5}{2}$", Decimal("2.50"), Fraction(5, 2)],
    "1/10": [0.1, np.float32(0.1), float(np.float32(0.1)), ".1", "1E-01"],
    "1234": ["1,234", "1\N{NARROW NO-BREAK SPACE}234", "١٢٣٤", r"1{,}234"],
    "18": [
        "9 * 2 = 18\n#### 18",
        "3 eggs\nA: 18",
        r"So 9 gives $\boxed{18}$.",
        "The answer is 18.",
        r"<think>Not \boxed{9}</think> <answer>18</answer>",
    ],
}
UNCLEAR = [
    *(None, "", "Paris", True, [1, 2], datetime.date(2024, 3, 4), float("nan"), "1/0"),
    *("0,125", "1,5", "1.234,5", "€1.234", "1 234", "1'234", "1,23,456", "So\n#### 1,5"),
    *("($1,200.00)", "(5)", "5-", "(2, 3)", "#DIV/0!", "#N/A", "=2+3", "1.23457E+11"),
    *("4-Mar", "Mar-04", "03/04", "3/4/2024", "2024-03-04", "3:45", "3-5"),
    *("1.5 million", "5k", "$5M", "50%", "5 kg", "<5", "~5", "5+", "5 or 6", "0.333..."),
    *("2^10", "2²", r"\frac{\sqrt{3}}{2}", r"3\pi", "2x + 1", "She has 3 cats and 2 dogs"),
    *(r"\boxed{5} million", r"\boxed{5} or 6", r"\boxed{5}, \boxed{6}", r"-\boxed{5}"),
    *(r"\boxed{5}^2", 0.1 + 0.2, float(2**60)),
]


@pytest.mark.parametrize("value", CLEAR)
def test_a_cell_with_one_reading_gives_its_exact_value(value):
    assert [cell for cell in CLEAR[value] if gold_number(cell) != Fraction(value)] == []


@pytest.mark.parametrize("cell", UNCLEAR)
def test_any_other_cell_is_refused_by_row(cell):
    rows = [Row("a", {"answer": "1,234"}, "line 1"), Row("b", {"answer": cell}, "line 2")]
    with pytest.raises(UserError, match="line 2: 'answer'"):
        require_numbers(rows)


def test_a_decimal_comma_in_a_file_is_refused_with_its_line(tmp_path):
    (tmp_path / "a.csv").write_text("prompt;answer\n1+1?;2\n1/8?;0,125\n")
    with pytest.raises(UserError, match=r"a\.csv, line 3: 'answer' is '0,125'.*decimal comma"):
        require_numbers(read_rows(tmp_path / "a.csv", "prompt"))


@pytest.mark.parametrize(("cell", "value"), [("3,142", "3142"), ("-1.200", "-1.2")])
def test_between_semicolons_a_mark_before_three_digits_needs_a_witness(tmp_path, cell, value):
    def rows(other):
        (tmp_path / "a.csv").write_text(f"prompt;answer\na;{other}\nb;{cell}\n")
        return read_rows(tmp_path / "a.csv", "prompt")

    assert gold_number(rows("2.5")[1].columns["answer"]) == Fraction(value)
    assert rows("2")[1].columns == {"answer": cell}
    with pytest.raises(UserError, match=r"line 3: .*thousands or for decimals"):
        require_numbers(rows("2"))
