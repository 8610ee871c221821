"""The built-in `number`: how numbers are written, a gold answer's value, and a reply's last number.

A gold answer is data, so its cell is read whole, and is refused if it has two readings.
"""

import math
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from numbers import Rational

import numpy as np

from grpo.errors import UserError
from grpo.records import AmbiguousNumber, Row
from grpo.rewards import answers
from grpo.rewards.answers import HEDGE, MAX_LENGTH, WORDS, Begun, Completions, Spellings, respell

Reading = tuple[Fraction | None, str]  # a number, and the words after it
_NO_NUMBER: Reading = None, ""

# How numbers are written.

CURRENCY = "$€£¥₹"
POWER = "⁻?[⁰¹²³⁴-⁹]+"
_SCALES = {
    **{"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6},
    **{"crore": 10**7, "billion": 10**9, "trillion": 10**12, "quadrillion": 10**15},
}
SCALE = rf"(?ai:{'|'.join(_SCALES)})[sS]?\b"
# After a number, these are no unit: they make it another value, or none.
MODIFIER = (
    r"(?i:squared|cubed|factorial|pi|and an? (?:half|third|quarter)|or (?:more|less|fewer)"
    r"|halves|(?:third|fourth|fifth|sixth|seventh|eighth|ninth|tenth)s|(?:hundred|thousand)ths?"
    r"|[a-z]{1,9}illion(?:th)?s?|per ?mille|bn|mn|mln|mio)\b|[‰百千万萬亿億]"
)


def _repeating(match: re.Match[str]) -> str:
    whole, once, period = match.groups()
    top = int(whole + once + period) - int(whole + once or 0)
    return rf"\frac{{{top}}}{{{10 ** len(once) * (10 ** len(period) - 1)}}}"


# Other ways to type the same thing. They are safe in a formula too.
TYPOGRAPHY: Spellings = [
    (r"[\u200b\u200e\u200f\u2060\ufeff]", ""),  # invisible, and copied along from web pages
    (r"(?![0-9])\d", lambda digit: str(int(digit[0]))),
    (r"[\u2010-\u2015\u2212\ufe63\uff0d]", "-"),
    (r"(?<=\d)[\u066b\uff0e](?=\d)", "."),
    (r"(?<=\d)(?:\{,\}|,\\! ?|\\,|[\u066c\uff0c\u2009\u202f])(?=\d{3}(?!\d))|\{,\}", ","),
    (r"(?<!\\)\\[ ,;:]|\\quad\b|[\xa0\u2009\u202f]", " "),
    (r"[¼-¾⅐-⅞]", lambda sign: r"\frac{" + ascii_digits(sign[0]).replace("/", "}{") + "}"),
    (r"(?<![\d.,])(\d{0,9})\.(\d{0,20})\\(?:overline|bar)\{(\d{1,20})\}", _repeating),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\frac ?(\d) ?(\d)(?!\d)", r"\\frac{\1}{\2}"),
    (r"\^\{\\circ\}|\^\\circ", "°"),
    (r"\\(?=%)|\\displaystyle|\\!", ""),
]
_WITHOUT_LATEX: Spellings = [
    (r"\\(?=\$)", ""),
    (r"(?<=\d)(?=\\frac)", " "),
    (r"\\frac\{(-?[\d.,]+)\}\{([\d.,]+)\}", r"\1/\2"),
    (r"\u2044", "/"),
    (  # 3 x 10^8 is one number
        r"(?<=\d) *(?:\\times|\\cdot|[x*\u00d7\u00b7]) *10"
        rf"(?:\^(?:[{{(]([-+]?\d+)[}})]|([-+]?\d+)(?!\.?\d))|({POWER}))",
        lambda power: "e" + ascii_digits("".join(power.groups(""))),
    ),
]

_UNSIGNED = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)%])-[{CURRENCY}]?)?"  # the hyphen of "3-5" is no sign
    r"(?:(?P<whole>\d{1,9}) +(?=\d+/\d))?"
    rf"(?P<top>{_UNSIGNED})(?:[eE](?P<exponent>[-+]?\d{{1,3}})(?!\d))?(?:/(?P<bottom>{_UNSIGNED}))?"
)
_SCALE_WORDS = re.compile(rf"(?:[ $*~-]{{0,4}}{SCALE}){{0,4}}")


def plainly(text: str) -> str:
    """The text with its numbers spelled as `NUMBER` expects them."""
    return respell(text, TYPOGRAPHY + _WITHOUT_LATEX)


def value_of(match: re.Match[str]) -> Fraction | None:
    """The exact value of a match of `NUMBER`. 1/0 and "2 5/3" have none."""
    if len(match[0]) > MAX_LENGTH:
        return None
    top = Fraction(Decimal(f"{match['top']}e{match['exponent'] or 0}".replace(",", "")))
    bottom = Fraction(Decimal((match["bottom"] or "1").replace(",", "")))
    if not bottom or (match["whole"] and top >= bottom):
        return None
    size = int(match["whole"] or 0) + top / bottom
    return -size if match["minus"] else size


def plain_number(text: str) -> Fraction | None:
    """The value of a text that is one number and nothing else."""
    match = NUMBER.fullmatch(plainly(text))
    return value_of(match) if match else None


def split_scale(text: str) -> tuple[int, str]:
    """What the words after a number multiply it by, and the rest: (1000, " cats") for
    " thousand cats"."""
    words = match[0] if (match := _SCALE_WORDS.match(text)) else ""
    factors = [_SCALES[word.casefold().removesuffix("s")] for word in re.findall(SCALE, words)]
    return math.prod(factors), text[len(words) :]


def ascii_digits(text: str) -> str:
    """-2 for ⁻², and 1/2 for ½."""
    return unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("\u2044", "/")


# Digits in units and chemical formulas. They follow a number, and are no part of it.

_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "+")
_LOWERED = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
_SYMBOL = r"(?:[a-zµμ]?(?:[mgslLJKNWVAΩh]|mol|Pa|Hz|eV|Wh|cal)|K[mg]|ft|yd|m?in|mi|sec)(?![a-zA-Z])"
_EXPONENT = r"(?: \^ |\$?(?:\{\})?\^|\*\*|<sup>)(?:[{(](-?\d)[})]|(-?\d)(?!\.?\d))(?:</sup>)?"
_INDEX = r"(?:\$?(?:\{\})?_|<sub>)(?:\{(\d+)\}|(\d+))(?:</sub>)?"
_ALONE = r"(?<![\\a-zA-Z])"  # no end of a word or of a LaTeX command
_NO_NAME = (  # a currency, a function, a word without its space, 6x7 and 1e5
    r"(?:Rs|RM|Rp|R\d|USD|AUD|CAD|NZD|SGD|HKD|EUR|GBP|CHF|INR|JPY|CNY)\d"
    r"|(?:ln|is|[A-Z]?[a-z]{3,})\d|(?<=\d)[xXeE]-?\d|(?<=\d )[xX]\d"
)


def _raised(match: re.Match[str]) -> str:
    base, *digits = filter(None, match.groups())
    return base + "".join(digits).translate(_RAISED)


def _lowered(match: re.Match[str]) -> str:
    base, *digits = filter(None, match.groups())
    return base + "".join(digits).translate(_LOWERED)


def _name(match: re.Match[str]) -> str:
    """In 5ft10 and 1h30 the last digits go on with the number. In 2H2O they do not."""
    goes_on = match.string[: match.start()][-1:].isdigit() and match[0].islower()
    return match[0] if goes_on else match[0].translate(_LOWERED)


_POWERED = rf"[a-z]{{2,}}|[ms]|(?<=/){_SYMBOL}|{_SYMBOL}(?=\W{{1,4}}(?<=-))"  # 3h^2 is algebra
_LENGTH = r"[cdkKmnµμ]?m|ft|in|yd|mi|(?<=/)s(?:ec)?|inch|met(?:er|re)s?"
_NAME = r"(?:[a-zA-Z]+(?:(?<=[A-Z])\)|(?<=[A-Z]{2})-)?\d+(?:\.\d+)?\)?\d*)+"
SMALL_DIGITS: Spellings = [  # raised or lowered, as in m/s² and CO₂, where `NUMBER` skips them
    (r"\\mu *", "µ"),
    (r"\\Omega", "Ω"),
    (rf"(?<=[a-zA-Z²³¹\d}}]) *(?:\\cdot|[·⋅]) *(?={_SYMBOL}|[a-z]{{3}})", "·"),
    (rf"{_ALONE}({_POWERED}){_EXPONENT}", _raised),  # m^2
    (rf"{_ALONE}({_LENGTH})([23])(?!\w|\.\d)", _raised),  # m2
    (rf"(?<=[a-zA-Z\d][ ·])({_SYMBOL})(-[1-4])(?!\w|\.\d)", _raised),  # m s-2
    (rf"{_ALONE}(?!log)([a-zA-Z]+\)?|(?<=[\d₀-₉])\)){_INDEX}", _lowered),  # CO_2
    (rf"{_ALONE}(?!{_NO_NAME}){_NAME}", _name),  # H2SO4 and COVID-19
    (r"([A-Z][a-z]?[₀-₉]*)(?:\$?\^|<sup>)\{?(\d?)[-+](?!\d)\}?(?:</sup>)?", _raised),  # an ion
    (r"((?<=[a-zA-Z])/|\bper )(100+)(?= ?[a-zA-Z])", _lowered),  # L/100 km
    (r"(\bof (?:[A-Z][a-z]*|[a-z]{4,})-)(\d+)", _lowered),  # of carbon-14
    (r"\b([23])(?=D [a-z])", lambda digit: digit[0].translate(_LOWERED)),  # 3D shapes
]

# The gold answer.

_RESULT_MARK = re.compile(r"####|\b(?i:answer(?: is\b:?|:))|^A:", re.MULTILINE)
# Beside these, a box holds only a part of the result.
_CHANGED_BEFORE_BOX = re.compile(r"(?:[\d^]|(?<![\w-])-)\\boxed")
_CHANGED_AFTER_BOX = re.compile(
    rf"\^(?!\{{?\\circ)|(?:[ $*]|\\[ ,)]|\\text\{{)*(?:\\?%|percent|or \$?-?\d|{SCALE}|{MODIFIER})"
)
_DECORATION = re.compile(rf"^\+(?=[\d.])|^[{CURRENCY}] ?(?=-?[\d.])|°$")
# Each of these has the form of a number, or of a formula, but may well mean something else.
_DOUBTFUL = re.compile(
    r"0\d/\d+|\d+/0\d+|\d+([/.])\d+\1\d+|\d+(?:-\d+)+"  # a date or a range
    r"|(?i:(?:\d+[-/ ])?(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[-/ ]\d+"
    r"|\d+[-/ ](?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))"
    rf"|\((?:[{CURRENCY}][\d,.]+|\d+(?:,\d{{3}})*(?:\.\d+)?)\)"  # a loss, to an accountant
    rf"|-?(?:0,\d{{2,}}|\d+(?:\.\d{{3}})+,\d+|[{CURRENCY}]\d+,\d\d?)"  # a decimal comma
    r"|-?€ ?\d{1,3}\.\d{3}"  # a point between thousands
    r"|-?(?:\d+(?:['\u2019_]\d{3})+|\d\d?(?:,\d\d)+,\d{3})(?:\.\d+)?"  # other ways to group digits
    r"|[=~'\"].*"  # a spreadsheet's formula or quoting, or an estimate
    r"|-?\d\.\d+E\+(?:1[1-9]|[2-9]\d)"  # a long number, as a spreadsheet rounds it
    rf"|-?(?:[{CURRENCY}][\d,.]+ ?(?i:[kmb]|bn)|[\d,.]+ ?(?:[KMB]|bn))"  # a scale as a letter
    r"|#.*|(?i:n/a|nan|-?inf)|NA"  # an error, or no value
)


def gold_number(cell: object) -> Fraction | None:
    """The one number that a cell holds, or None if there is any doubt."""
    text = gold_text(cell)
    if len(text) > MAX_LENGTH:
        return None
    if text.isdecimal():  # most rows of a large file
        return Fraction(int(text))
    text = answers.unwrapped(re.sub(r"^[a-z] ?= ?", "", answers.unwrapped(text)))
    return None if is_doubtful(text) else plain_number(_DECORATION.sub("", plainly(text)))


def gold_text(cell: object) -> str:
    """A cell's answer as text, which for a worked solution is its result. "" if it has none."""
    if isinstance(cell, float | np.floating):
        return _float_text(float(cell))
    if isinstance(cell, Decimal):
        return str(cell).lower() if cell.is_finite() else ""
    if isinstance(cell, Rational) and not isinstance(cell, bool):
        is_short = max(abs(int(cell.numerator)), int(cell.denominator)) < 10**MAX_LENGTH
        return str(cell) if is_short else ""
    if not isinstance(cell, str) or isinstance(cell, AmbiguousNumber):
        return ""
    reply = answers.after_thoughts(cell)
    cell = answers.tagged(reply) or reply
    *before, result = _RESULT_MARK.split(cell)
    found = answers.boxes(cell)
    # A marked result outranks an earlier box, but "the answer is as above" marks none.
    if not found or (before and not answers.boxes(result) and re.search(r"\d", result)):
        return result.strip()
    content, _, end = found[-1]
    is_clear = all(other == content for other, *_ in found) and not _CHANGED_BEFORE_BOX.search(cell)
    return content if is_clear and not _CHANGED_AFTER_BOX.match(cell, end) else ""


def is_doubtful(text: str) -> bool:
    """Whether a text looks like a date, a range, a spreadsheet's error or a local convention."""
    return bool(_DOUBTFUL.fullmatch(plainly(text)))


def refusal(row: Row, need: str) -> UserError:
    """The error for a row whose answer the reward cannot use."""
    cell = row.columns.get("answer")
    is_huge = isinstance(cell, int) and abs(cell) >= 10**MAX_LENGTH  # repr() might raise
    shown = f"a number of over {MAX_LENGTH:,} digits" if is_huge else f"{cell!r}"
    if len(shown) > 80:  # a solution has its result at the end
        shown = f"{shown[:25]} ... {shown[-50:]}"
    if isinstance(cell, float | np.floating) and math.isfinite(cell):
        need = "that float has been rounded. Round it to the digits meant, or store it as text"
    if isinstance(cell, AmbiguousNumber):
        need = (
            "in a file with semicolons that mark may stand for thousands or for decimals. Write "
            "1250 or 1.25, or save the file with commas between cells and decimal points"
        )
    return UserError(
        f"{row.source}: 'answer' is {shown}, but {need}. Fix the row, or use another --reward."
    )


def _float_text(value: float) -> str:
    """The decimal that was stored as this float, or "" if the float cannot tell."""
    if not math.isfinite(value):
        return ""
    if value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    text = repr(value)
    if abs(value) >= 2**53:  # 6.022e23 was typed, but a long integer has lost its last digits
        return text if _digits(text) <= 9 else ""
    if _digits(text) > 12 and float(np.float32(value)) == value:
        text = str(np.float32(value))  # a float32 column gives 0.1 as 0.10000000149011612
        return text if _digits(text) <= 6 else ""
    return text if _digits(text) <= 15 else ""  # more come from arithmetic, as in 0.1 + 0.2


def _digits(text: str) -> int:
    return len(Decimal(text).normalize().as_tuple().digits)


# A reply's final number.

_PROSE: Spellings = [
    (r"\\left|\\right|\\[()\[\]]", ""),
    (r"(?<=[a-zA-Z²³¹])\u00b7(?=[a-zA-Z])|~(?=[a-zA-Z ])", " "),
    (r"\\times|\\cdot|\\div|[\u00d7\u00f7\u00b7]|(?<=\d )x(?= \d)", "*"),
    (r"\\approx|≈", "="),
    (r"\b(?i:negative|minus) (?=\$?\d)|(?<=[{=])- (?=\d)|(?<== )- (?=\d)", "-"),
]
_ASIDES: Spellings = [
    (r"\bnot (?=-?\$?\d)[-$\d.,/]+(?<![.,])", "not"),
    (r"(\d[a-zA-Z% ]{0,40} the )\d+(?:st|nd|rd|th)(?= [a-z])", r"\1"),  # 42 on the 3rd day
    (r"\[\^\d+\]", ""),  # a footnote
]

_SUM = (  # "5 + 3 = 8"
    rf"[-+*/={CURRENCY}() ]*+\.?\d(?:[-+*/={CURRENCY}()\d ]|[.,](?=\d)|(?<=\d)[eE](?=[-+]?\d))*"
)
_DECLARED = re.compile(rf"(?:[$ ]*[a-z] ?=|{HEDGE})?({_SUM})")
_SEVERAL = re.compile(r"-?[\d.]+(?:(?:[,;] |,? and )-?[\d.]+)+")

# Beside these, digits are only a part of something else.
_OPERATOR = r"(?: ?(?:[-+*/±]|\\pm) ?|\*\*| or | to )"
_PART_BEFORE = re.compile(
    r"(?:(?:\^|[^\W_]_|sqrt|√|\\frac|\b(?:log|ln|sin|cos|tan) ?)[{(]?|\}\{"  # 2^10, \sqrt{3}
    r"|\d[.,:'\u2019]|[a-zA-Zπ}]/|(?<!-)-\("  # 1,5 and 3:45 and \pi/2
    rf"|(?:[\d)%₀-₉]|\b[xyz](?:{POWER})?){_OPERATOR}\(?[{CURRENCY}]?"  # 3-5, x + 1
    rf"|{SCALE} "  # 1 million 200
    r"|\d[a-z]{1,3}"  # 5ft10
    r"|(?:[±≤≥≠]|\\(?:pm|[lgn]eq?)| [<>]) ?)\Z"
)
_PART_AFTER = re.compile(
    r"[\^⁰¹²³⁴-⁹⁻]|\}\{| ?(?:\\sqrt|\\pi|[√π]|[xyz](?![a-zA-Z]))|\.?\\(?:overline|bar|dot)"
    r"|[a-z]{1,3}\d| ?[a-zA-Z]\^|[a-z][₀-₉]"  # 1h30 and 3h^2
    r"|[.,:'\u2019_]\d|_\{|[eE][-+]?\d|(?:[abiknBKM]|/[xyzn])\b|/[(\\]"  # 1,5 and 5k and 1/x
    rf"|%?{_OPERATOR}\(?[{CURRENCY}]?(?:\.?\d|[xyz]\b|\\[a-z])|[ $*-]{{0,4}}(?:{MODIFIER})"
)
_SPACED_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?: \d{3})+(?![\d/])")  # or two numbers?
_MORE_THAN_WORDS = re.compile(r"[\d\\^_!|<>+*±√π∞]|(?<![a-z])-")
_SEVERAL_RESULTS = re.compile(r"=[^=]*(?:, |,[a-z]|;|\bor\b|\band\b)[^=]*=")


def number(completions: Completions, answer: Sequence[object], begun: Begun = None) -> list[float]:
    """1 where the reply's final number equals `answer`, else 0."""
    replies = answers.replies_of(completions, begun)
    found = {reply: final_number(reply)[0] for reply in set(replies)}
    return [
        float(found[reply] is not None and found[reply] == gold_number(gold))
        for reply, gold in zip(replies, answer, strict=True)
    ]


def number_then_stop(
    completions: Completions,
    answer: Sequence[object],
    truncated: Sequence[bool],
    begun: Begun = None,
) -> list[float]:
    """As `number`, but a truncated completion gets 0."""
    scores = number(completions, answer, begun)
    return [0.0 if cut else score for score, cut in zip(scores, truncated, strict=True)]


def require_numbers(rows: Sequence[Row]) -> None:
    """A row with no clear number would reward the wrong answers, or look like a hard problem."""
    for row in rows:
        if gold_number(row.columns.get("answer")) is None:
            raise refusal(
                row,
                "the reward needs one plain number there, such as 1234.5 or -3/4, with no decimal "
                "comma, unit, percent sign or brackets. A worked solution must end in #### and "
                r"the number, or have it in one \boxed{}",
            )


def final_number(reply: str) -> Reading:
    """The number that a reply declares as its result, or else its last, and the words after it."""
    return next(filter(None, map(number_at, answers.candidates(reply))), _NO_NUMBER)


def number_at(candidate: answers.Candidate) -> Reading | None:
    """None if a declaration leaves the answer to a later candidate."""
    text = _spelled_out(candidate.text)
    if candidate.kind == "box":
        return _boxed_number(text, _spelled_out(candidate.after[:200]))
    if candidate.kind == "prose":
        matches = list(NUMBER.finditer(respell(text, _ASIDES)))
        return _read(matches[-1]) if matches else _NO_NUMBER
    if text.startswith("- ") or _SEVERAL.fullmatch(text):
        return _NO_NUMBER if re.match(r"(?:- )?-?[\d.]", text) else None
    if not (declared := _DECLARED.match(text)):
        return _NO_NUMBER if re.match(r"[$ ]*(?:\\[a-z]|[π√∞])", text) else None
    start, end = declared.span(1)
    match = NUMBER.search(text, max(start, text.rfind("=", start, end)), end)
    # "The answer is 5 + 3, which makes 8" has its result further on.
    if not match or re.match(r" ?[+*/] ?\d| - \d", text[match.end() : end]):
        return None
    return _read(match)


def _spelled_out(text: str) -> str:
    text = re.sub(WORDS, r"\1", re.sub(WORDS, r"\1", plainly(text)))  # one may be inside another
    return respell(text, SMALL_DIGITS + _PROSE).strip()


def _boxed_number(content: str, after: str) -> Reading:
    """A box may hold words beside its number, but no other mathematics."""
    result = content.rpartition("=")[2].replace("**", "")
    match = NUMBER.search(result)
    if not match or _SEVERAL_RESULTS.search(content):
        return _NO_NUMBER
    if _MORE_THAN_WORDS.search(result.replace(match[0], "", 1)):
        return _NO_NUMBER
    return _read(match, after)


def _read(match: re.Match[str], after_box: str = "") -> Reading:
    text, (start, end) = match.string, match.span()
    scale, words = split_scale(text[end : end + 100] + after_box[:100])
    spaced = _SPACED_THOUSANDS.finditer(text, max(0, start - 30), end + 30)
    is_part = (
        _PART_BEFORE.search(text, max(0, start - 20), start)
        or (match["minus"] and re.search(r"(?:\d |-)\Z", text[:start][-2:]))  # 8 -5, --5
        or _PART_AFTER.match(words)
        or (scale > 1 and re.match(r" \d", words))
        or any(group.start() < end and start < group.end() for group in spaced)
    )
    value = None if is_part else value_of(match)
    return _NO_NUMBER if value is None else (value * scale, words)
