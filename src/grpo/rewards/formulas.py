"""From a reply or a gold answer to the LaTeX that `math` compares, and its unit."""

import math
import re
from typing import NamedTuple

from grpo.rewards import answers, number
from grpo.rewards.answers import MAX_LENGTH, WORDS, Spellings, respell
from grpo.rewards.number import MODIFIER, POWER, SCALE, TYPOGRAPHY, plain_number


class Formula(NamedTuple):
    latex: str = ""  # empty if there is no clear formula
    unit: str = ""
    as_algebra: str = ""  # the LaTeX if its unit may be variables, as in "2 m"


_NAMES = {
    **{"mm": "millimet(?:er|re)", "cm": "centimet(?:er|re)", "m": "met(?:er|re)"},
    **{"km": "kilomet(?:er|re)", "in": "inch(?:es)?", "ft": "foot|feet", "yd": "yard"},
    **{"mi": "mile", "mg": "milligram", "g": "gram", "kg": "kilogram", "lb": "pound|lb"},
    **{"oz": "ounce", "ml": "millilit(?:er|re)|mL", "l": "lit(?:er|re)|L", "s": "sec(?:ond)?"},
    **{"min": "min(?:ute)?", "h": "hour|hr", "day": "day", "week": "week", "month": "month"},
    **{"year": "year", "°": "deg(?:ree)?", "rad": "radian", "$": "dollar|USD", "€": "euro"},
    **{"cent": "cent", "mi/h": "mph", "km/h": "kph", "mol": "mole", "J": "joule", "N": "newton"},
    **{"W": "watt", "V": "volt", "A": "amp(?:ere)?", "Ω": "ohm", "Pa": "pascal", "Hz": "hertz"},
    **{"K": "kelvin", "°C": "(?:° ?)?[Cc]elsius", "°F": "(?:° ?)?[Ff]ahrenheit"},
}
_SYMBOL = (
    r"(?:[GMkcdmµμn]?(?:mol|Pa|Hz|eV|Wh|cal|[mgsLlJNWVAΩ])"
    r"|K[mg]|in|ft|yd|mi|min|atm|rad|° ?[CF]?|[hK]"
    rf"|(?:{'|'.join(_NAMES.values())}|unit)s?)(?![a-zA-Z])"
)
_FACTOR = rf"(?:(?:square|sq\.?|cubic) )?{_SYMBOL}(?:{POWER})?"
_UNIT = rf"(?!in \w){_FACTOR}(?:(?: ?/ ?| per |[ ·])[₀-₉]* ?\(?(?!in \w){_FACTOR}\)?)*"
_SUBSTANCE = r"(?:[A-Z][a-z]?|[()₀-₉]){1,30}(?![a-zA-Z])"
_UNIT_SPELLINGS: Spellings = [  # one for each unit: "square metres" and "m²" both give "m2"
    (rf"\b(?=\S*[₀-₉]){_SUBSTANCE}|\bof\b.*", ""),  # what was measured
    (r"[ ·]*([a-zA-Z]+)⁻", r"/\1"),
    (r"¹(?![⁰¹²³⁴-⁹])", ""),
    (r"[⁰¹²³⁴-⁹]", lambda digit: number.ascii_digits(digit[0])),
    *((rf"(?<![a-zA-Z])(?i:{names})s?(?![a-zA-Z])", short) for short, names in _NAMES.items()),
    (r"\bper\b", "/"),
    (r"\b(?:(square|sq)|cubic)\.? +(\w+)", lambda size: size[2] + ("2" if size[1] else "3")),
    (r"(?<=[a-z]{3})s(?![a-z])|[\s^{}.·()]", ""),
]

# A dollar before a digit opens a price, and closes no formula.
_DELIMITED = (
    r"(?<!\\)(?:\$\$([^$]+)\$\$|\$((?:\\.|[^$\\\n])+)\$(?!\d)|\\\((.+?)\\\)|\\\[(?s:(.+?))\\\])"
)
_OPENED = r"(?<!\\)\$|\\[(\[]"
_LISTED = re.compile(rf"{_DELIMITED}(?:(?:,? and |,? or |, ?){_DELIMITED})*")
_COMMAND = re.compile(
    r"\\(?:begin\{array\}|text\w*|math\w+|mbox|operatorname|begin|end) *\{[^{}]*\}|\\[a-zA-Z]+"
    r"|sqrt(?=\()"
)
# LaTeX would misread these: a word as a product of letters, and "1 234" as 1 + 234.
_PROSE = re.compile(
    r"[a-zA-Z]{4}|[A-Z][a-z]+\s|[a-zA-Z]{2}\s+-?\w|[a-zA-Z](?::|\. )|(?<![a-z])pi\b|\*\*"
    r"|(?<![\d_^#])\d+\s+(?:\d|[a-z]{2})|[^\x00-\u25ff]"  # the last: CJK and emoji
)

# Of the prose after an answer, only this belongs to it.
_MEANT = re.compile(
    rf"(?:[ *]{{0,3}}(?:%|per ?cent\b|{SCALE}|{MODIFIER}|{_UNIT}(?:(?:/| per )[a-z]+)?))*"
)
_MEASURED = re.compile(rf"{_UNIT}(?: (?:of [\w ()]+|{_SUBSTANCE}))?")
_NO_FORMULA = re.compile(
    rf"(?!.*\d)(?:(?:{_UNIT})? ?(?:of )?(?:(?=.*[₀-₉]){_SUBSTANCE})?|[²³₀-₉]+)"
)
_CLOSING_WORDS = re.compile(
    rf"(?<=[\d}})])(?:[ ~]*(?:°|{WORDS}(?:[\^_]\d|[\^_]\{{-?\d\}})?"
    r"(?:(?:/| *\\cdot *)(?=\\(?:text|math)))?)"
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
    text = respell(number.gold_text(cell), TYPOGRAPHY)
    if len(text) > MAX_LENGTH:
        return Formula()
    if listed := _LISTED.search(text):
        if re.search(r"[\d$\\]", text.replace(listed[0], "", 1)):
            return Formula()
        content, words = _joined(listed[0]), _meant(text[listed.end() :])
    elif _is_formula(text) or (isinstance(cell, str) and answers.boxes(cell)):
        content, words = text, ""
    else:
        return Formula() if (value := number.gold_number(cell)) is None else Formula(str(value))
    formula = Formula() if number.is_doubtful(content) else _formula(content, words)
    is_algebra = formula.as_algebra and not formula.unit.startswith("m/s")
    return Formula(formula.as_algebra) if is_algebra else formula


def final_formula(reply: str) -> Formula:
    """The formula that a reply boxes, else declares, else ends with."""
    found = answers.candidates(reply)
    formula = next(filter(None, map(_formula_at, found)), Formula())
    if formula.latex:
        return formula
    word = answers.unwrapped(found[0].text)
    return Formula(rf"\text{{{word}}}") if word.isalpha() and len(word) < MAX_LENGTH else formula


def _formula_at(candidate: answers.Candidate) -> Formula | None:
    """None if a declaration leaves the answer to a later candidate."""
    text = respell(candidate.text, TYPOGRAPHY)
    if candidate.kind == "box":
        return _formula(text, _meant(respell(candidate.after[:200], TYPOGRAPHY)))
    if _is_formula(text):
        return _formula(text)
    if candidate.kind == "declared":
        sentence = re.split(r"\. |,? (?:\(?[a-z]{4}|in )", text)[0]
        is_whole = sentence.count("{") == sentence.count("}") and not re.search(_OPENED, sentence)
        if is_whole and _is_formula(sentence) and re.search(r"[\\^]|\d[a-z]", sentence):
            return _formula(sentence, _meant(text[len(sentence) :]))
    tail = text[-MAX_LENGTH:]
    if tail != text:  # half a line may begin with half a formula
        tail = tail.partition("\n")[2] or tail.partition(" ")[2]
    listed = [each for each in _LISTED.finditer(tail) if not _is_unit(each)]
    if listed:
        # A declaration starts with its formula, unless it is a sentence: that must end with it.
        is_sentence = candidate.kind == "declared" and answers.WORD.match(text)
        is_last = is_sentence or candidate.kind == "prose"
        chosen = listed[-1 if is_last else 0]
        before, after = tail[: chosen.start()], tail[chosen.end() :]
        if is_sentence and not _MEANT.fullmatch(after.rstrip(".")):
            return None
        if not re.search(r"\d", _plain_words(after if is_last else before)):
            return _formula(_joined(chosen[0]), _meant(after))
    if not (reading := number.number_at(candidate)):
        return None
    value, words = reading
    if value is not None:
        return _formula(str(value), _meant(words))
    ending = re.split(r"(?<![\\{\w])[a-zA-Z]{2,}:? |\n", tail)[-1]
    is_bare_latex = (
        candidate.kind == "prose" and re.search(r"[\\^]", ending) and _is_formula(ending)
    )
    return _formula(ending) if is_bare_latex and not re.search(r" or ", tail) else Formula()


def _is_unit(listed: re.Match[str]) -> bool:
    """Whether it is only a piece of the words after a number, as in 44 g of CO$_2$."""
    content, before = _joined(listed[0]), listed.string[: listed.start()]
    follows_number = re.search(r"\d[$ ]*(?:[a-zA-Z]+ (?:of )?)?\Z", before[-30:])
    is_unit = follows_number and _NO_FORMULA.fullmatch(_plain_words(content))
    return bool(is_unit or re.match(r"(?:\{\})?[\^_]", content))


def _plain_words(latex: str) -> str:
    """Words without their LaTeX, read as if they followed a number."""
    words = re.sub(WORDS, r"\1", latex.replace("~", " ")).lstrip()
    words = respell(f"1 {words}", number.SMALL_DIGITS)[2:]
    return re.sub(" +", " ", words.replace("$", "")).strip()


def _is_formula(text: str) -> bool:
    if len(text) > MAX_LENGTH or re.search(_DELIMITED, text) or text.startswith("# "):
        return False
    return plain_number(text) is not None or not _PROSE.search(_COMMAND.sub("#", text))


def _joined(listed: str) -> str:
    return ", ".join("".join(groups) for groups in re.findall(_DELIMITED, listed))


def _meant(after: str) -> str:
    match = _MEANT.match(" " + _plain_words(re.sub(r"^ *\\[)\]]", "", after[:100])))
    return match[0].replace("*", "") if match else ""


def _formula(latex: str, words: str = "") -> Formula:
    """`words` followed the formula. They and its own closing words give a scale and a unit."""
    latex = _ANGLE.sub(
        r"\1(\2\3\\pi/180)", re.sub(r"^(?:\\approx|≈)|\.\Z", "", latex.strip()).strip()
    )
    as_algebra = ""
    if unit_start := _unit_start(latex):
        if re.search(r"(?<![\\a-zA-Z])[a-zA-Z]", re.sub(WORDS, "", latex[unit_start:])):
            as_algebra = respell(latex, _SAFER)
        latex, words = latex[:unit_start], f" {_plain_words(latex[unit_start:])}{words}"
    elif closing := _CLOSING_WORDS.search(latex):
        spaced = re.sub(WORDS, r" \1", closing[0])
        latex, words = latex[: closing.start()], f" {_plain_words(spaced)}{words}"
    if price := re.fullmatch(r"(-?)\\?([$€£]) ?([^$]+)", latex):
        latex = price[1] + price[3]
    scale, words = number.split_scale(words.replace("~", " "))
    if (value := plain_number(latex)) is not None:  # LaTeX has no 1e-05 and no 1 1/2
        latex, scale = str(value * scale), 1
    if not latex:
        return Formula()
    latex = respell(latex, _SAFER) + (rf"\cdot {scale}" if scale > 1 else "")
    words, percents = re.subn(r"%|\b(?i:per ?cent|pct)\b", "", words)
    latex += r"\cdot \frac{1}{100}" * percents
    if re.search(rf"\b(?:{MODIFIER})|(?<![\^{{a-z])\d|^ *[eixyzkKMB]\b", words):  # no unit
        return Formula(latex + r"\cdot \text{" + re.sub(r"[\s{}^]", "", words) + "}")
    unit = respell(words, _UNIT_SPELLINGS)
    return Formula(latex, unit or (price[2] if price else ""), as_algebra)


def _unit_start(latex: str) -> int:
    """Where the unit begins in "9.8 m/s^2", or 0. The 2m of algebra has no space."""
    for end in list(re.finditer(r"[\d}]|\\pi\b", latex))[-12:]:
        head, rest = latex[: end.end()], latex[end.end() :]
        is_number = head.count("{") == head.count("}") and not re.search(
            r"[a-df-zA-Z]", re.sub(r"\\[a-z]+", "", head)
        )
        is_algebra = re.fullmatch(r"[a-zA-Z]{1,2}|[a-ln-zA-Z]\^.*", rest) and rest[1:] != "m"
        if is_number and not is_algebra and _MEASURED.fullmatch(_plain_words(rest)):
            return end.end()
    return 0
