"""From a reply or a gold answer to the LaTeX that `math` compares, and its unit."""

import math
import re
from typing import NamedTuple

from grpo.rewards.gold import gold_number, gold_text, is_doubtful
from grpo.rewards.number import final_number
from grpo.rewards.numerals import (
    MAX_LENGTH,
    MODIFIER,
    SCALE,
    TYPOGRAPHY,
    WORDS,
    Spellings,
    boxes,
    plain_number,
    respell,
    split_scale,
)


class Formula(NamedTuple):
    latex: str = ""  # empty if there is no clear formula
    unit: str = ""


# A dollar before a digit opens a price, and closes no formula.
_DELIMITED = (
    r"(?<!\\)(?:\$\$([^$]+)\$\$|\$((?:\\.|[^$\\\n])+)\$(?!\d)|\\\((.+?)\\\)|\\\[(?s:(.+?))\\\])"
)
_LISTED = re.compile(rf"{_DELIMITED}(?:(?:,? and |,? or |, ?){_DELIMITED})*")
_DECLARED = re.compile(r"####|\banswer(?: is\b|\**:)[\s:*]*", re.IGNORECASE)
_COMMAND = re.compile(
    r"\\(?:begin\{array\}|text\w*|math\w+|mbox|operatorname|begin|end) *\{[^{}]*\}|\\[a-zA-Z]+"
    r"|sqrt(?=\()"
)
# LaTeX would misread these: a word as a product of letters, and "1 234" as 1 + 234.
_PROSE = re.compile(
    r"[a-zA-Z]{4}|[A-Z][a-z]+\s|[a-zA-Z]{2}\s+-?\w|[a-zA-Z]:|(?<![a-z])pi\b|\*\*"
    r"|(?<![\d_^#])\d+\s+(?:\d|[a-z]{2})"
)

_UNIT_NAMES = {
    **{"mm": "millimet(er|re)", "cm": "centimet(er|re)", "m": "met(er|re)"},
    **{"km": "kilomet(er|re)", "in": "inch(es)?", "ft": "foot|feet", "yd": "yard", "mi": "mile"},
    **{"mg": "milligram", "g": "gram", "kg": "kilogram", "lb": "pound|lb", "oz": "ounce"},
    **{"ml": "millilit(er|re)|mL", "l": "lit(er|re)|L", "s": "sec(ond)?", "min": "min(ute)?"},
    **{"h": "hour|hr", "day": "day", "week": "week", "month": "month", "year": "year"},
    **{"°": "deg(ree)?", "rad": "radian", "$": "dollar|USD", "€": "euro", "cent": "cent"},
    **{"mi/h": "mph", "km/h": "kph", "/": "per", "2": "square|sq", "3": "cubic"},
}
_UNIT_SPELLINGS: Spellings = [
    *((rf"\b(?i:{names})s?\b", short) for short, names in _UNIT_NAMES.items()),
    (r"\b([23]) +(\w+)", r"\2\1"),  # square cm is cm^2
    (r"(?<=[a-z]{3})s(?![a-z])|[\s^{}.]", ""),
    ("²", "2"),
    ("³", "3"),
]
_KNOWN_UNIT = "|".join(rf"{re.escape(short)}|(?:{names})s?" for short, names in _UNIT_NAMES.items())
# Of the prose after an answer, only this belongs to it.
_MEANT = re.compile(
    rf"(?:[ *]{{0,3}}(?:%|°|(?:per ?cent\b|{SCALE}|{MODIFIER})"
    rf"|(?!in \w|per |\d|\$)(?:{_KNOWN_UNIT})(?:(?:/| per )\w+|\^?[23²³])?(?![\w^])))*"
)
_CLOSING_WORDS = re.compile(
    rf"(?<=[\d}})])(?:[ ~]*(?:°|{WORDS}(?:\^\d|\^\{{\d\}})?(?:/(?=\\))?)"
    rf"| +(?:{SCALE}|[a-z]{{4,}}+|[ckm]m|kg))++\Z"
)
_ANGLE = re.compile(r"(\\(?:sin|cos|tan|cot|sec|csc)) *(?:([\d.]+)°|[({]([\d.]+)°[)}])")


def _clock(match: re.Match[str]) -> str:
    """4:30 is a time, which 2:15 does not equal. In lowest terms, as 9:16, it is a ratio."""
    is_ratio = math.gcd(int(match[1]), int(match[2])) == 1 and match[2][0] != "0"
    return match[0] if is_ratio else rf"\text{{{int(match[1])}h{match[2]}}}"


# Each of these keeps math-verify from dropping or misreading a part of the formula.
_SAFER: Spellings = [
    (r"(?<![\w.}])(\d+)_(?:\{(\d+)\}|(\d+))", r"\\text{\1base\2\3}"),  # it reads 101_2 as 101
    (r"^([012]?\d):([0-5]\d)(?![\d:])", _clock),
    (r"\\[lc]?dots|\.\.\.", r"\\text{etc}"),
    (r"'", r"\\text{prime}"),
    # It adds a whole number to any number beside it, as in a mixed fraction: 2(3) would be 5.
    (r"((?<![\w^{.])[\d.]+|\)|\\frac\{\d+\}\{\d+\}) *(?=(?:\\left)?\(|\{\d)", r"\1\\cdot "),
    (r"(\)|\\frac\{\d+\}\{\d+\}) *(?=\d|\\frac)", r"\1\\cdot "),
    (r"(?<![\w^.])(\d+) +(?=\d)", r"\1\\text{then}+"),
    # As products, 2 hours 30 minutes would be 3 hours 20 minutes.
    (r"(?<=\d)( *\\text\{(?! *(?:or|and) *\})[^{}]*\}) *(?=\d)", r"\1+"),
    ("%", r"\\%"),
    ("°", r"^\\circ"),
]


def gold_formula(cell: object) -> Formula:
    """The formula that a cell holds. Nothing is picked out of prose that has other numbers."""
    text = respell(gold_text(cell), TYPOGRAPHY)
    if len(text) > MAX_LENGTH:
        return Formula()
    if listed := _LISTED.search(text):
        if re.search(r"[\d$\\]", text.replace(listed[0], "", 1)):
            return Formula()
        content, words = _joined(listed[0]), _meant(text[listed.end() :])
    elif _is_formula(text) or (isinstance(cell, str) and boxes(cell)):
        content, words = text, ""
    else:
        return Formula() if (value := gold_number(cell)) is None else Formula(str(value))
    return Formula() if is_doubtful(content) else _formula(content, words)


def final_formula(reply: str) -> Formula:
    """The formula that a reply boxes, else declares, else ends with."""
    text = respell(reply, TYPOGRAPHY)
    if r"\boxed" in text:
        content, end = [("", 0), *boxes(text)][-1]
        unclosed = re.search(r"\\boxed *\{(?!\s*\})", text[end:])
        return Formula() if unclosed else _formula(content, _meant(text[end:]))
    if _is_formula(text):
        return _formula(text)
    tail = text[-MAX_LENGTH:]
    if tail != text:  # half a line may begin with half a formula
        tail = tail.partition("\n")[2] or tail.partition(" ")[2]
    *before, declared = _DECLARED.split(tail)
    if before and _is_formula(line := declared.strip().partition("\n")[0]) and line:
        return _formula(line)
    listed = list(_LISTED.finditer(declared))
    if listed and before and not re.search(r"\d", declared[: listed[0].start()]):
        return _formula(_joined(listed[0][0]), _meant(declared[listed[0].end() :]))
    if listed and not before and not re.search(r"\d", after := declared[listed[-1].end() :]):
        return _formula(_joined(listed[-1][0]), _meant(after))
    value, words = final_number(tail)
    return Formula() if value is None else _formula(str(value), _meant(words))


def _is_formula(text: str) -> bool:
    if len(text) > MAX_LENGTH or re.search(_DELIMITED, text):
        return False
    return plain_number(text) is not None or not _PROSE.search(_COMMAND.sub("#", text))


def _joined(listed: str) -> str:
    return ", ".join("".join(groups) for groups in re.findall(_DELIMITED, listed))


def _meant(after: str) -> str:
    match = _MEANT.match(re.sub(WORDS, r" \1", re.sub(r"^ *(?:\$+|\\[)\]])", "", after[:100])))
    return match[0].replace("*", "") if match else ""


def _formula(latex: str, words: str = "") -> Formula:
    """`words` followed the formula. They and its own closing words give a scale and a unit."""
    latex = _ANGLE.sub(r"\1(\2\3\\pi/180)", latex.strip().removesuffix("."))
    if closing := _CLOSING_WORDS.search(latex):
        latex, words = latex[: closing.start()], re.sub(WORDS, r" \1", closing[0]) + words
    if price := re.fullmatch(r"(-?)\\?([$€£]) ?([^$]+)", latex):
        latex = price[1] + price[3]
    scale, words = split_scale(words.replace("~", " "))
    if (value := plain_number(latex)) is not None:  # LaTeX has no 1e-05 and no 1 1/2
        latex, scale = str(value * scale), 1
    if not latex:
        return Formula()
    latex = respell(latex, _SAFER) + (rf"\cdot {scale}" if scale > 1 else "")
    words, percents = re.subn(r"%|\b(?i:per ?cent|pct)\b", "", words)
    latex += r"\cdot \frac{1}{100}" * percents
    if re.search(rf"\b(?:{MODIFIER})|(?<![\^{{a-z])\d|^ *[eixyzkKMB]\b", words):  # no unit
        return Formula(latex + r"\cdot \text{" + re.sub(r"[\s{}^]", "", words) + "}")
    return Formula(latex, respell(words, _UNIT_SPELLINGS) or (price[2] if price else ""))
