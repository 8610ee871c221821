"""Units and chemical formulas. They follow a number, and their own digits are no part of it."""

import re
from collections.abc import Mapping
from unicodedata import normalize

from grpo.rewards.numerals import Spellings, respell

POWER = "⁻?[⁰¹²³⁴-⁹]+"
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "+")
_LOWERED = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")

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
UNIT = rf"(?!in \w){_FACTOR}(?:(?: ?/ ?| per |[ ·])[₀-₉]* ?\(?(?!in \w){_FACTOR}\)?)*"
SUBSTANCE = r"(?:[A-Z][a-z]?|[()₀-₉]){1,30}(?![a-zA-Z])"

_EXPONENT = r"(?: \^ |\$?(?:\{\})?\^|\*\*|<sup>)(?:[{(](-?\d)[})]|(-?\d)(?!\.?\d))(?:</sup>)?"
_INDEX = r"(?:\$?(?:\{\})?_|<sub>)(?:\{(\d+)\}|(\d+))(?:</sub>)?"
_ALONE = r"(?<![\\a-zA-Z])"  # no end of a word or of a LaTeX command
_NO_NAME = (  # a currency, a function, a word without its space, 6x7 and 1e5
    r"(?:Rs|RM|Rp|R\d|USD|EUR|GBP|INR|ln|is|[A-Z]?[a-z]{3,})\d|(?<=\d)[xXeE]-?\d|(?<=\d )[xX]\d"
)


def _small(table: Mapping[int, int | None], match: re.Match[str]) -> str:
    base, *digits = filter(None, match.groups())
    return base + "".join(digits).translate(table)


def _raised(match: re.Match[str]) -> str:
    return _small(_RAISED, match)


def _lowered(match: re.Match[str]) -> str:
    return _small(_LOWERED, match)


def _name(match: re.Match[str]) -> str:
    """In 5ft10 and 1h30 the last digits go on with the number. In 2H2O they do not."""
    goes_on = match.string[: match.start()][-1:].isdigit() and match[0].islower()
    return match[0] if goes_on else match[0].translate(_LOWERED)


_SMALL_DIGITS: Spellings = [
    (r"\\mu *", "µ"),
    (r"\\Omega", "Ω"),
    (rf"(?<=[a-zA-Z²³¹\d}}]) *(?:\\cdot|[·⋅]) *(?={_SYMBOL})", "·"),
    # A single letter with a power, as in 3h^2, is algebra, unless it is clearly a unit.
    (
        rf"{_ALONE}([a-z]{{2,}}|[ms]|(?<=/){_SYMBOL}|{_SYMBOL}(?=\W{{1,4}}(?<=-))){_EXPONENT}",
        _raised,
    ),
    (
        rf"{_ALONE}([cdkKmnµμ]?m|ft|in|yd|mi|(?<=/)s(?:ec)?|inch|met(?:er|re)s?)([23])(?!\w|\.\d)",
        _raised,
    ),  # m2
    (rf"(?<=[a-zA-Z][ ·])({_SYMBOL})(-[1-4])(?!\w|\.\d)", _raised),  # m s-2
    (r"(?<=\d )([ckm]?m|s|h|min)(-[1-4])(?!\w|\.\d)", _raised),
    (rf"{_ALONE}(?!log)([a-zA-Z]+\)?|(?<=[\d₀-₉])\)){_INDEX}", _lowered),
    (
        rf"{_ALONE}(?!{_NO_NAME})(?:[a-zA-Z]+(?:(?<=[A-Z])\)|(?<=[A-Z]{{2}})-)?\d+(?:\.\d+)?\)?\d*)+",
        _name,
    ),
    (r"([A-Z][a-z]?[₀-₉]*)(?:\$?\^|<sup>)\{?(\d?)[-+](?!\d)\}?(?:</sup>)?", _raised),  # an ion
    (rf"((?<=[a-zA-Z])/|\bper )(100+)(?= ?{_SYMBOL})", _lowered),  # L/100 km
    (r"(\bof (?:[A-Z][a-z]*|[a-z]{4,})-)(\d+)", _lowered),  # of carbon-14
    (r"\b([23])(?=D [a-z])", lambda digit: digit[0].translate(_LOWERED)),  # 3D shapes
]
_SPELLINGS: Spellings = [
    (rf"\b(?=\S*[₀-₉]){SUBSTANCE}|\bof\b.*", ""),  # what was measured
    (r"[ ·]*([a-zA-Z]+)⁻", r"/\1"),
    (r"¹(?![⁰¹²³⁴-⁹])", ""),
    (r"[⁰¹²³⁴-⁹]", lambda digit: normalize("NFKC", digit[0])),
    *((rf"(?<![a-zA-Z])(?i:{names})s?(?![a-zA-Z])", short) for short, names in _NAMES.items()),
    (r"\bper\b", "/"),
    (r"\b(?:(square|sq)|cubic)\.? +(\w+)", lambda size: size[2] + ("2" if size[1] else "3")),
    (r"(?<=[a-z]{3})s(?![a-z])|[\s^{}.·()]", ""),
]


def with_small_digits(text: str) -> str:
    """The digits of units and of names raised or lowered, as in m/s² and CO₂."""
    return respell(text, _SMALL_DIGITS)


def unit_named(words: str) -> str:
    """One spelling for each unit: "square metres" and "m²" both give "m2"."""
    return respell(words, _SPELLINGS)
