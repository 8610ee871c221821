"""Right and wrong answers, crossed with the ways that models write them.

Each completion is built around a known answer, so its label needs no reader. It must score 1
against that answer, and 0 against every other number or word that it holds.
"""

import inspect
from itertools import product

import pytest

from grpo.records import Row
from grpo.rewards.loading import load_rewards

# (the gold answer, its spellings, what a misreading would give)
NUMBERS = [
    ("42", ["42", "42.0", r"\$42", "42 apples"], ["4", "-42"]),
    ("-7", ["-7", "\N{MINUS SIGN}7"], ["7"]),
    ("1234.5", ["1,234.5", "$1,234.50"], ["234.5"]),
    ("3/4", ["3/4", "0.75", "¾"], ["4"]),
    ("1500000", ["1.5 million", "1.5 \N{MULTIPLICATION SIGN} 10^6", "1.5e6"], ["1.5", "6"]),
]
LATEX_NUMBERS = [
    ("42", ["42", "x = 42", r"\mathbf{42}", r"42 \text{ apples}", r"42^\circ"], ["4"]),
    ("1234.5", ["1{,}234.5", r"\$1,\!234.50"], ["234.5"]),
    ("-3/4", [r"-\frac{3}{4}", r"-\dfrac34"], ["3/4", "4"]),
    ("7/6", [r"1.1\overline{6}"], ["1.1", "1.16"]),
    ("0.0003", [r"3 \times 10^{-4}"], ["-4", "10"]),
]
UNITS = [
    *("m", "m2", "m^2", "m²", "cm3", "cm^3", "km**2", "m<sup>2</sup>", "square feet", "ft^2"),
    *("m/s^2", "m/s2", "m/s²", "m s^-2", "m s-2", "m·s⁻²", "s^-1", "kg/m3", "kg·m^2/s^2"),
    *("J mol^-1 K^-1", "W/m^2", "L/100 km", "°C", "m/s$^2$", "g of CO2", "g CO2", "g of CO₂"),
    *("mol of H2SO4", "g of C6H12O6", "g of Ca(OH)2", "g of Al2(SO4)3", "g of CO_2"),
    *("g of CO$_2$", "g of $CO_2$", r"g of $\text{CO}_2$", "g of CO<sub>2</sub>"),
    *("mg of vitamin B12", "mol of Fe^3+", "cases of COVID-19", "sheets of A4"),
]
LATEX_UNITS = [
    *(r"\text{ m}^2", r"\,\text{cm}^{3}", r"\text{ m/s}^2", r"\,\mathrm{m/s^2}", " m/s^2"),
    *(r"\,\mathrm{m\,s^{-2}}", r"\text{ m}/\text{s}^2", r"~\text{kg}\cdot\text{m}^2"),
    *(r"\text{ s}^{-1}", r"\text{ g of CO}_2", r"\text{ g CO2}", r"\text{ mol H}_2\text{O}"),
    *(r"\,\Omega", r"\,\mu\text{m}^2", r"^\circ\text{C}", r"\text{ units}^2"),
]
FORMULAS = [
    (r"2\sqrt{3}", [r"2\sqrt{3}", r"\sqrt{12}", r"2\sqrt{3} \text{ cm}^2"], []),
    (r"\frac{\pi}{2}", [r"\frac{\pi}{2}", r"\pi/2"], [r"\pi"]),
    ("(x+1)^2", ["x^2 + 2x + 1"], ["x^2"]),
    ("3h^2", ["3h^2"], []),
    ("2m", ["2m", "2 m"], ["2s"]),
    ("[1, 2)", ["[1, 2)"], ["[1, 2]"]),
]
WORDS = [
    ("Paris", ["Paris"], ["paris", "London"]),
    ("B", ["B"], ["A"]),
    ("St. Louis", ["St. Louis"], ["Louis"]),
    ("007", ["007"], ["7"]),
    ("São Paulo", ["São Paulo", "Sa\N{COMBINING TILDE}o Paulo"], ["Paulo"]),
]
DECOYS = ["1", "2", "3"]  # the numbers in units, in the working and in the thoughts

PLAIN = ["@", "**@**", "*@*", "`@`"]
LATEX = ["$@$", r"\(@\)", "\\[\n@\n\\]", "$$@$$", "**$@$**"]
BOXED = [r"\boxed{@}", r"$\boxed{@}$", "\\[\n\\boxed{@}\n\\]", r"**\boxed{@}**"]

# These mark the answer, so anything may come before and after.
MARKS = [
    *("<answer>@</answer>", "<answer>\n@\n</answer>", "<answer>The answer is @.</answer>"),
    *("#### @", "The answer is @.", "**Final Answer:** @", "Answer:\n\n@", "#### Answer: @"),
]
UNMARKED = ["So it makes @.", "It is @ in all"]
BEFORE = [
    "",
    "First, 1 + 2 = 3.\n",
    "#### 1: Add\nThat gives 3.\n\n#### 2. Check it\n",
    "#### Step 1\n1. Take 2\n2. Add **3**\n\n",
    "### 1) Think\nI will use <answer> </answer> tags.\n",
]
AFTER = ["", "\n\n(checked 2 ways)", "\nThat took 3 steps."]
# (what the prompt began, the completion). GUESS is a wrong answer, marked as an answer is.
THOUGHTS = [
    ("", "@"),
    ("", "<think>\nGUESS\n</think>\n@"),
    ("<think>\n", "GUESS</think>@"),
    ("<think>\n\n</think>\n\n", "@"),
    ("", "<reasoning>GUESS</reasoning>\n@"),
    ("", "[THINK]GUESS[/THINK]@"),
]
UNFINISHED = [("", "<think>@"), ("<think>\n", "@"), ("<think>", "@</think>"), ("", "So <think>@")]
GUESS = r"<answer>\boxed{3}</answer> The answer is 2." + "\n#### 1"


def nested(*layers):
    """Every way to put one text of each layer at the @ of one of the next."""
    texts = ["@"]
    for layer in layers:
        texts = [outer.replace("@", text) for text, outer in product(texts, layer)]
    return texts


def written(answers, *layers):
    """(the text, its answer, wrong answers)"""
    return [
        (text, gold, wrong)
        for gold, spellings, wrong in answers
        for text in nested(spellings, *layers)
    ]


SURROUNDED = [f"{before}@{after}" for before, after in product(BEFORE, AFTER)]
PRECEDED = [f"{before}@" for before in BEFORE]
MEASURES = [("9.8", [f"9.8 {unit}" for unit in UNITS], ["100"])]
LATEX_MEASURES = [("9.8", [f"9.8{unit}" for unit in LATEX_UNITS], ["-2"])]
ANYWHERE = ["@", *MARKS, *UNMARKED]
NUMERIC = {
    "numbers": written(NUMBERS, PLAIN, ANYWHERE),
    "latex": written(LATEX_NUMBERS, LATEX + BOXED, ANYWHERE),
    "units": written(MEASURES, ANYWHERE) + written(MEASURES, ["**@**"], ANYWHERE[::3]),
    "latex units": written(LATEX_MEASURES, ["$@$", *BOXED[:2]], ANYWHERE),
    "working": [
        *written(NUMBERS[:1], ["@", "**@**"], MARKS, SURROUNDED),
        *written(NUMBERS[:2], PLAIN, UNMARKED, PRECEDED),
        *written(LATEX_NUMBERS[2:3], BOXED, ANYWHERE, SURROUNDED[::2]),
        *written(NUMBERS[:2], ["So she has **@** after 2 days."], PRECEDED),
    ],
}
CASES = {
    **{(spec, kind): NUMERIC[kind] for spec in ("number", "math") for kind in NUMERIC},
    ("number_then_stop", "numbers"): NUMERIC["numbers"],
    ("math", "formulas"): [
        *written(FORMULAS, LATEX + BOXED, ANYWHERE),
        *written(FORMULAS, ["@", "**@**"], ["@", *MARKS]),
        *written(FORMULAS[:1], ["@", "$@$"], MARKS, SURROUNDED),
    ],
    ("exact", "words"): [
        *written(WORDS, [*PLAIN, *BOXED, r"\boxed{\text{@}}"], ["@", *MARKS]),
        *written(WORDS[:2], ["@", "**@**"], MARKS, SURROUNDED),
        *written(WORDS, ['The answer is "@".', "The city is **@**."], PRECEDED),
    ],
}
ANSWER_REWARDS = ["number", "number_then_stop", "math", "exact"]


@pytest.fixture(scope="module")
def rewards():
    return load_rewards(ANSWER_REWARDS)


def misjudged(function, cases):
    """Of (begun, completion, gold, score), those that get another score, as text or as a chat."""
    begun, texts, golds, wanted = map(list, zip(*cases, strict=True))
    function.require([Row("p", {"answer": gold}, "a row") for gold in set(golds)])
    chats = [[{"role": "assistant", "content": text}] for text in texts]
    given = {
        "completions": [(texts, chats)[place % 2][place] for place in range(len(texts))],
        "answer": golds,
        "begun": begun,
        "truncated": [False] * len(texts),
        "completion_ids": [[0]] * len(texts),
        "log_metric": {}.setdefault,
    }
    names = inspect.signature(function).parameters
    scores = function(**{name: given[name] for name in names})
    return [case for case, got, right in zip(cases, scores, wanted, strict=True) if got != right]


@pytest.mark.parametrize(("spec", "kind"), CASES)
def test_only_the_answer_scores_however_it_is_written(rewards, spec, kind):
    cases = [
        ("", text, each, each == gold)
        for text, gold, wrong in CASES[spec, kind]
        for each in (gold, *wrong, *DECOYS)
        if (gold, each) != ("2m", "2")  # "2 m" is also a length
    ]
    assert misjudged(rewards[spec], cases) == []


@pytest.mark.parametrize("spec", ANSWER_REWARDS)
def test_an_answer_counts_after_a_thought_and_never_inside_one(rewards, spec):
    replies = nested(["42"], [*PLAIN[:2], LATEX[0], BOXED[0]], ["@", *MARKS])
    cases = [
        (begun, thought.replace("GUESS", GUESS).replace("@", reply), gold, gold == "42")
        for (begun, thought), reply, gold in product(THOUGHTS, replies, ["42", *DECOYS])
    ]
    cases += [
        (begun, thought.replace("@", reply), "42", 0)
        for (begun, thought), reply in product(UNFINISHED, replies)
    ]
    assert misjudged(rewards[spec], cases) == []


@pytest.mark.parametrize("spec", ANSWER_REWARDS)
def test_a_guess_at_several_answers_scores_for_none(rewards, spec):
    texts = nested(["41 or 42", "41-42"], [*PLAIN[:2], BOXED[0]], ["@", *MARKS])
    texts += nested(["41, 42"], ["@", BOXED[0]], MARKS)
    texts += nested([r"\boxed{41} or \boxed{42}", r"$\boxed{41}$, $\boxed{42}$"], ANYWHERE)
    cases = [("", text, gold, 0) for text, gold in product(texts, ["41", "42"])]
    assert misjudged(rewards[spec], cases) == []


SENTENCES = [  # the answer is the last value, and no box or "answer is" marks it
    *("3 workers need @ days.", "3 apples cost a total of $@", "3 boxes contain @ eggs."),
    *(r"The remainder when divided by \( 3 \) is \( @ \).", "The area of $ABC$ is $@$."),
    *(r"The sum \( m + n \) comes to \( @ \).", "In 3 weeks, John runs @ metres."),
]


@pytest.mark.parametrize("spec", ["number", "math"])
def test_a_sentence_scores_alike_with_and_without_tags(rewards, spec):
    frames = ["@", *MARKS[:2], "### Final Answer\n@"]
    texts = nested(["42"], SENTENCES, frames) + nested(["42"], SENTENCES[3:], ["**Answer:** @"])
    texts += nested(["42 apples in 3 bags", "about 42 (checked 3 ways)"], frames[1:])
    texts += ["The answer is 3. No wait, it is 42.", "It goes in <answer> and </answer>. So 42."]
    texts += [
        "To find the answer: 3 boxes of 14.\nThat is 42.",
        "<answer>3% of them, i.e. 42</answer>",
        "<answer>3%, i.e. 42</answer>",
        *("<answer>42 (see step 3)</answer>", "#### 3. No wait, 42", "It is 42 per 100 miles"),
        *("<answer>3\nThe total is 42</answer>", "She has **42** apples weighing 3 kg."),
        "The answer is therefore 42.\nThat took 3 steps.",
    ]
    cases = [("", text, gold, gold == "42") for text, gold in product(texts, ["42", "3"])]
    assert misjudged(rewards[spec], cases) == []


def test_a_word_that_is_listed_denied_or_taken_back_is_no_answer(rewards):
    forms = [
        *("<answer>\n@\nRome\n</answer>", "It isn't **@**. It is Rome.", "Unlike **@**. Rome."),
        *("It is neither **@** nor Rome.", "The answer is @. No wait, it is Rome."),
        "**@**. No wait, Rome",
    ]
    cases = [("", form.replace("@", gold), gold, 0) for form, gold in product(forms, ["A", "Oslo"])]
    assert misjudged(rewards["exact"], cases) == []


SAME_UNITS = [
    [r"\text{ m}^2", " m2", " m^2", " m²", " square metres", r"\,\mathrm{m^{2}}"],
    [r"\text{ m}^3", " m3", " cubic meters"],
    [r"\text{ m/s}^2", " m/s2", " m s^-2", r"\,\mathrm{m\,s^{-2}}", " m/s²"],
    [r"\text{ m/s}", " m/s", " m s-1", " metres per second"],
    [r"\text{ s}^{-1}", " s-1", " s⁻¹"],
    [r"\text{ g}", " g of CO2", r"\text{ g CO}_2", " grams"],
    [r"^\circ\text{C}", " °C", " degrees Celsius"],
]


def test_math_takes_any_spelling_of_the_gold_unit_and_no_other_unit(rewards):
    cases = [
        ("", text, f"24{gold[0]}", units is gold)
        for gold, units in product(SAME_UNITS, repeat=2)
        for text in nested([f"24{unit}" for unit in units], ["@", BOXED[0]], ["@", *MARKS[::2]])
    ]
    assert misjudged(rewards["math"], cases) == []


@pytest.mark.parametrize("spec", ["number", "math"])
def test_digits_that_belong_to_something_else_are_no_answer(rewards, spec):
    parts = ["CO2", "H2O", "m/s^2", "x^2", "x_2", "2x²", "2^3", "3^2", r"\sqrt{2}", "1h2", "2h^3"]
    cases = [("", text, "2", 0) for text in nested(parts, ["@", "$@$", BOXED[0]], ANYWHERE)]
    assert misjudged(rewards[spec], cases) == []


@pytest.mark.parametrize(
    ("spec", "right", "wrong"),
    [
        ("json", ['{"a": 1}', '<answer>\n{"a": "**b**"}\n</answer>'], ["<answer>1</answer>"]),
        ("json:a", ['{"a": 1}', '<answer>{"a": 1}</answer>'], ['<answer>{"b": 1}</answer>']),
        ("pattern:[A-D]", ["B", "\nB\n"], ["A or B", "E"]),
        ("length:5", ["B"], [" "]),
    ],
)
def test_the_form_of_a_reply_is_judged_after_its_thought(spec, right, wrong):
    cases = [
        (begun, thought.replace("GUESS", right[0]).replace("@", reply), "", reply in right)
        for (begun, thought), reply in product(THOUGHTS, right + wrong)
    ]
    cases += [
        (begun, thought.replace("@", reply), "", 0)
        for (begun, thought), reply in product(UNFINISHED, right)
    ]
    assert misjudged(*load_rewards([spec]).values(), cases) == []


R1_FORMAT = r"pattern:<think>\n.*?\n</think>\n<answer>\n.*?\n</answer>"
FORMS = {  # what think, tag_count and that pattern give
    "<think>\nhm\n</think>\n<answer>\n7\n</answer>": (1, 1, 1),
    "<think>\nhm\n</think>\n7": (1, 0.5, 0),
    "<think>\nhm</think><answer>7</answer>": (1, 0.25, 0),
    "<think>\nhm\n<answer>\n7\n</answer>": (0, 0.75, 0),
    "<think>\nhm\n</think>\n": (0, 0.5, 0),
    "<think>\n<think>\nhm\n</think>\n7": (0, 0.25, 0),
    "<think>\n\n</think>\n<answer>\n7\n</answer>": (0, 1, 1),
}


@pytest.mark.parametrize(("column", "spec"), list(enumerate(["think", "tag_count", R1_FORMAT])))
def test_the_form_of_a_thought_does_not_depend_on_who_opened_it(column, spec):
    cases = [
        (begun, text.removeprefix(begun), "", scores[column])
        for (text, scores), begun in product(FORMS.items(), ["", "<think>", "<think>\n"])
    ]
    assert misjudged(*load_rewards([spec]).values(), cases) == []
