from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo.rewards.number import final_number, gold_number, number, number_then_stop
from numerals import FRAMES, written_numbers


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("23 + 5 = 28.", 28),
        ("2 * 617 = <<2*617=1234>>1234\n#### 1,234", 1234),
        ("#### 73\nThat took 4 steps.", 73),
        ("#### 73\n" + "That took 4 steps, or 5. " * 20, 73),
        ("Final answer: **73**", 73),
        ("#### Step 1\nIt is 9", 9),
        ("#### 1. Add them\nIt is 9", 9),
        ("Final answer: **73**, in 2 steps", 73),
        ("**Answer:** 73 apples in 2 bags", 73),
        ("The answer is 5 + 3 = 8. Check: 8 - 3 = 5", 8),
        ("The answer is found by adding 5 and 3, giving 8.", 8),
        ("The answer is 3, since 8 = 5 + 3 and 2 = 2", 3),
        ("Answer:\n1. Add them\n2. That gives 9", 9),
        ("Answer:\n\n9 apples in 2 bags", 9),
        ("The answer is 4. No, the answer is 5.", 5),
        (r"7^{9^{9^{9}}} so \boxed{12} in 3 ways", 12),
        (r"\boxed{-\frac{1}{2}}", Fraction(-1, 2)),
        (r"\boxed{\$1{,}200}", 1200),
        ("It costs $5.00", 5),
        ("She lost -$5", -5),
        ("\N{MINUS SIGN}7", -7),
        ("The answer is \N{EN DASH}5", -5),
        ("The result\N{EM DASH}42", 42),
        ("It is 2½", Fraction(5, 2)),
        ("About 1.5 million people", 1_500_000),
        (r"\boxed{5} \text{ thousand}", 5000),
        (r"\boxed{25\%}", 25),
        ("about .5", Fraction(1, 2)),
        ("3/4", Fraction(3, 4)),
        ("1e-05", Fraction(1, 100_000)),
        ("The answer is 12 x 3 = 36", 36),
        (r"The answer is 12 \times 3 = 36, in 2 steps", 36),
        (r"\boxed{10,\!000}", 10_000),
        (r"\boxed{10\,000}", 10_000),
        (r"\boxed{1\frac{1}{2}}", Fraction(3, 2)),
        ("-1 1/2", Fraction(-3, 2)),
        ("#### 73. That took 4 steps", 73),
        (r"\boxed{45^\circ}", 45),
        ("The area is 25 cm^2", 25),
        ("It makes 44 g of CO2", 44),
        ("9.8 m/s^2", Fraction("9.8")),
        ("24 m2", 24),
        ("5 g of carbon-14", 5),
        ("He has 6 3D shapes", 6),
        ("42 apples on the 3rd day", 42),
        ("Of 10 runners, he was the 3rd one", 3),
        ("It is 42, not 41", 42),
        ("It costs Rs500", 500),
        ("It costs AUD18", 18),
        ("Total42", 42),
        (r"3 \times 10^8 m/s", 300_000_000),
        ("<answer>42</answer> (checked 2 ways)", 42),
        ("<answer>42 apples in 3 bags</answer>", 42),
        ("<answer>3 bags of 14 make 42</answer>", 42),
        ("<answer>\n42\n(checked 2 ways)\n</answer>", 42),
        (r"\boxed{41} <answer>40</answer> <answer>42", 42),
        ("#### 1: Add\nso 42", 42),
        ("#### 1 Add\nso 42", 42),
        ("#### 42 apples\nThat took 4 steps", 42),
        ("#### 5 Apples\nBye", 5),
        ("### Final Answer\n42\n\nChecked 2 ways", 42),
        ("Answer:\n- 42 apples", 42),
        ("Answer:\n3 + 3 = 6\n6 * 7 = 42", 42),
        ("The **3** bags hold 42", 42),
        ("I first thought **41**, but it is 42", 42),
        ("The mistake is in\nStep 2", 2),
    ],
)
def test_final_number(text, expected):
    assert final_number(text)[0] == expected


@pytest.mark.parametrize(
    "text",
    [
        *(r"\boxed{2\sqrt{3}}", r"\boxed{2^{10}}", r"\boxed{5!}", r"\boxed{5, 6}", "2²", "5k"),
        *("The answer is 2^10", "The answer is 5 or 6", "The answer is - 5", "pages 3-5", "1,2,3"),
        *("0,125", "1 234", "3:45", "x - 5", "5 squared", "3 halves", "1/0", "no digits"),
        *("42 <answer></answer>", "#### 1: Add\nno idea", r"\boxed{5} then \boxed{6", "5ft10"),
        r"The answer is $\pi$ after 5 steps",
        pytest.param("9" * 5000, id="5000 digits"),
    ],
)
def test_a_part_of_something_else_is_no_final_number(text):
    assert final_number(text)[0] is None


@given(st.integers(-(10**12), 10**12), st.sampled_from(["{}", "{:,}", "{}.0", "#### {:,}"]))
def test_only_the_right_number_scores(value, form):
    text = form.format(value)
    chat = [{"role": "assistant", "content": text}]
    assert number([text, chat, text], [value, str(value), value + 1]) == [1, 1, 0]


@given(
    st.text(r"0123456789.,-/e$#{}=* ", max_size=20), st.sampled_from(["", "\\boxed{", "answer:"])
)
def test_any_text_can_be_read(text, opening):
    assert isinstance(final_number(opening + text)[0], Fraction | None)


@settings(max_examples=300)
@given(written_numbers(), st.data())
def test_unequal_values_never_match(gold, data):
    value, cell = gold
    other, text = data.draw(written_numbers(near=value))
    assert number([data.draw(FRAMES).replace("@", text)], [cell]) == [0] or other == value


@given(written_numbers(), FRAMES)
def test_a_gold_answer_is_matched_by_its_own_spelling(gold, frame):
    value, cell = gold
    assert gold_number(cell) in (value, None)
    assert number([frame.replace("@", cell)], [cell]) == [gold_number(cell) is not None]


def test_a_truncated_completion_has_not_stopped():
    assert number_then_stop(["4", "4", "5"], [4] * 3, [False, True, False]) == [1, 0, 0]
