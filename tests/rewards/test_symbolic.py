from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo.errors import UserError
from grpo.records import Row
from grpo.rewards.loading import load_rewards
from numerals import FRAMES, written_numbers

TOWER = "7^{9^{9^{9}}}"


@pytest.fixture(scope="module")
def math():
    return load_rewards(["math"])["math"]


def judge(math, texts, gold):
    """(the rewards, the share that ran out of time)."""
    math.require([Row("p", {"answer": gold}, "line 1")])
    logged = {}
    rewards = math(completions=texts, answer=[gold] * len(texts), log_metric=logged.__setitem__)
    return rewards, logged["math_timeouts"]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (
            "12",
            [rf"{TOWER}, then \boxed{{12}}", r"\boxed{1} No: \boxed{12.}", "It is 12", "5+7=12"],
            ["", r"\boxed{12} \boxed{1}", r"\boxed{12, 13}", r"\boxed{12", r"12\sqrt{3}", "5 7"],
        ),
        ("1/2", [r"\boxed{0.5}", r"The answer is $\frac{2}{4}$."], [r"\boxed{1/2}</think>3"]),
        (r"\frac{\sqrt{2}}{2}", [r"\boxed{\frac{1}{\sqrt2}}"], [r"\boxed{\sqrt2}", "2"]),
        ("(x+1)^2", [r"\boxed{x^2 + 2x + 1}", "x^2+2x+1"], [r"\boxed{y^2+2y+1}", "1"]),
        (r"So $2+2$ gives \boxed{\{1, 4\}}.", [r"\boxed{\{4, 1\}}"], ["4"]),
        (r"$2\pi$", [r"\boxed{\pi + \pi}"], ["2"]),
        (r"2\pi r", [r"\boxed{2 r\pi}"], ["2"]),
        (
            r"\text{even}",
            [r"\boxed{\text{even}}", "<answer>even</answer>"],
            [r"\boxed{\text{odd}}"],
        ),
        ("2 * 617 = 1234\n#### 1,234", ["So we have\n" * 500 + "1234 in all"], ["617"]),
        (1e-05, [r"\boxed{10^{-5}}", "1e-05"], [r"\boxed{e-5}"]),
        ("2t", [r"\boxed{t + t}"], [r"\boxed{2}"]),
        ("ab + c", [r"\boxed{c + ba}"], [r"\boxed{ab}"]),
        (r"\log_2 8", ["3"], ["8"]),
        (
            r"5 \text{ cm}",
            [r"\boxed{5\,\text{centimetres}}", "5 cm", "5"],
            [r"\boxed{5\,\text{cm}^2}", r"\boxed{5 \text{ m}}", r"\boxed{5 \text{ or 6}}"],
        ),
        (r"5 \text{ million}", ["5,000,000", r"\boxed{5} million"], ["5", "5 billion"]),
        (r"\frac{1}{5^{40}}", [r"\boxed{5^{-40}}"], [r"\boxed{\frac{1}{5^{39}}}", "0"]),
        (r"12\%", ["0.12", "It is 12 percent"], ["12"]),
        (r"\sin 30^\circ", ["1/2"], [r"\boxed{\sin 30}"]),
        ("\N{EN DASH}2½", ["-2.5"], ["2.5", "-1", "2"]),
        ("1 1/2", ["1.5"], ["1"]),
        (r"2\sqrt{3}", [r"<answer>2\sqrt{3}</answer>", r"So it is 2\sqrt{3}."], [r"\sqrt{3}"]),
        ("1, 2", [r"$\boxed{2}$ and $\boxed{1}$"], [r"\boxed{2}"]),
        ("2 m", ["2m"], ["2"]),
        ("4", [r"\boxed{4 h}"], [r"\boxed{4h}"]),
        ("[1,2)", ["The answer is the interval $[1,2)$.\nThat took 3 steps."], ["3"]),
        ("9.8 m/s^2", ["9.8", r"\boxed{9.8 \text{ m/s}^2}"], ["9.8 m/s"]),
        (r"\text{odd number}", [r"<answer>\text{odd number}</answer>"], ["<answer>odd</answer>"]),
        (
            "42",
            ["Answer: Let $x$ be the count.\nThen it is 42."],
            ["Answer: Let $42$ be it. No: 7"],
        ),
    ],
)
def test_equal_formulas_score(math, gold, right, wrong):
    assert judge(math, right + wrong, gold) == ([1] * len(right) + [0] * len(wrong), 0)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        *((r"\pi", "3.141593"), (r"\frac13", "0.333333"), ("1.0000001", "1"), ("2(3)", "5")),
        *(("e^{-100}", "e^{-101}"), (r"\sqrt{10^{40}+1}", "10^{20}"), ("x+10^{-30}", "x")),
        *(("(1,10^{-30})", "(1,0)"), ("(1,2)", "(2,1)"), ("[1,2)", "[1,2]"), ("R - r", "0")),
        *(("101_2", "101"), (r"5\text{k}", "5"), (r"5\text{ halves}", "5"), ("2:30", "1:15")),
        (r"4:30\text{ p.m.}", r"4:30\text{ a.m.}"),
    ],
)
def test_values_that_only_look_alike_do_not_match(math, one, other):
    assert judge(math, [rf"\boxed{{{one}}}", rf"\boxed{{{other}}}"], one) == ([1, 0], 0)
    assert judge(math, [rf"\boxed{{{one}}}", rf"\boxed{{{other}}}"], other) == ([0, 1], 0)


@given(written_numbers(), FRAMES, st.data())
def test_unequal_numbers_never_match(math, gold, frame, data):
    value, cell = gold
    other, text = data.draw(written_numbers(near=value))
    rewards = math(completions=[frame.replace("@", text)], answer=[cell], log_metric={}.setdefault)
    assert rewards == [0] or other == value


# Each is strictly monotonic in N, so only the same N gives the same value.
FORMULAS = [
    *(r"\frac{1}{5^{N}}", "1 + 10^{-N}", "10^{30} + N", r"\sqrt{10^{40} + N}", "e^{-N}"),
    *(r"\frac{\pi}{3^{N}}", r"\frac{x}{10^{N}}", "(1, 2^{-N})", r"3 \times 10^{-N}"),
]


@given(st.sampled_from(FORMULAS), st.integers(3, 60), st.sampled_from([-2, -1, 1, 2]))
def test_close_formulas_never_match(math, formula, n, gap):
    gold, close = (formula.replace("N", str(each)) for each in (n, n + gap))
    assert judge(math, [rf"\boxed{{{gold}}}", rf"\boxed{{{close}}}"], gold) == ([1, 0], 0)


def test_a_comma_makes_a_list_only_among_formulas(math):
    rows = [Row("p", {"answer": answer}, "line 1") for answer in ("1,5", "7", r"\sqrt{2}")]
    math.require(rows)
    with pytest.raises(UserError, match=r"line 1: 'answer' is '1,5'.*Write 1\.5"):
        math.require(rows[:2])


@pytest.mark.parametrize(
    "gold",
    [
        *(None, "", "?", True, [1], float("nan"), "Paris", "2*pi", "1 234", "5 cm", "2 +"),
        *(r"\frac{1}{", "0,125", "12,5%", "($1,200.00)", "#DIV/0!", "4-Mar", "2024-03-04"),
        *("1'234", "1,23,456", "=2+3", "~5", "5-", "5K", r"-\boxed{5}"),
    ],
)
def test_an_unreadable_gold_answer_is_refused_by_row(math, gold):
    with pytest.raises(UserError, match="line 2: 'answer'"):
        math.require([Row("p", {"answer": "x"}, "line 1"), Row("p", {"answer": gold}, "line 2")])


def test_a_tower_as_the_final_answer_is_given_up_even_off_the_main_thread(math, monkeypatch):
    monkeypatch.setattr("grpo.rewards.symbolic.SECONDS", 1.0)
    texts = [rf"\boxed{{{TOWER}}}"] * 2 + [r"\boxed{12}"]
    with ThreadPoolExecutor() as pool:
        assert pool.submit(judge, math, texts, "12").result() == ([0, 0, 1], 2 / 3)


def test_the_install_command_is_named(monkeypatch):
    monkeypatch.setattr("grpo.rewards.symbolic.find_spec", lambda name: None)
    with pytest.raises(UserError, match=r'pip install ".\[math\]"'):
        load_rewards(["math"])


def test_a_broken_checker_is_an_error_and_not_a_score_of_0(tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise SystemExit(3)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(UserError, match="status 3"):
        judge(load_rewards(["math"])["math"], ["1"], "1")
