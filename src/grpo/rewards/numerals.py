"""How numbers are written: what the readers of gold answers and of replies have in common."""

import math
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

MAX_LENGTH = 1000  # characters of one number or formula
CURRENCY = "$€£¥₹"
WORDS = (  # words in LaTeX
    r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|it|rm)|mbox|ce|si) *\{((?:[^{}]|\{[^{}]*\})*)\}"
)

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


Spellings = list[tuple[str, str | Callable[[re.Match[str]], str]]]
# Other ways to type the same thing. They are safe in a formula too.
TYPOGRAPHY: Spellings = [
    (r"[\u200b\u200e\u200f\u2060\ufeff]", ""),  # invisible, and copied along from web pages
    (r"(?![0-9])\d", lambda digit: str(int(digit[0]))),
    (r"[\u2010-\u2015\u2212\ufe63\uff0d]", "-"),
    (r"(?<=\d)[\u066b\uff0e](?=\d)", "."),
    (r"(?<=\d)(?:\{,\}|,\\! ?|\\,|[\u066c\uff0c\u2009\u202f])(?=\d{3}(?!\d))|\{,\}", ","),
    (r"(?<!\\)\\[ ,;:]|\\quad\b|[\xa0\u2009\u202f]", " "),
    (r"[¼-¾⅐-⅞]", lambda sign: r"\frac{{{}}}{{{}}}".format(*_digits_of(sign[0]))),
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
        r"(?:\^(?:[{(]([-+]?\d+)[})]|([-+]?\d+)(?!\.?\d))|(⁻?[⁰¹²³⁴-⁹]+))",
        lambda power: "e" + _levelled("".join(power.groups(""))),
    ),
]

_UNSIGNED = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
NUMBER = re.compile(
    rf"(?P<minus>(?<![\w)%])-[{CURRENCY}]?)?"  # the hyphen of "3-5" is no sign
    r"(?:(?P<whole>\d{1,9}) +(?=\d+/\d))?"
    rf"(?P<top>{_UNSIGNED})(?:[eE](?P<exponent>[-+]?\d{{1,3}})(?!\d))?(?:/(?P<bottom>{_UNSIGNED}))?"
)
_SCALE_WORDS = re.compile(rf"(?:[ $*~-]{{0,4}}{SCALE}){{0,4}}")


def respell(text: str, spellings: Spellings) -> str:
    for pattern, plain in spellings:
        text = re.sub(pattern, plain, text)
    return text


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


def _levelled(power: str) -> str:
    return unicodedata.normalize("NFKC", power).replace("\N{MINUS SIGN}", "-")


def _digits_of(fraction: str) -> list[str]:
    return unicodedata.normalize("NFKC", fraction).split("\N{FRACTION SLASH}")
