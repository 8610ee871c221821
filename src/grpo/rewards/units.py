"""Units and chemical formulas. They follow a number, and their own digits are no part of it."""

import re

from grpo.rewards.numerals import Spellings, respell

POWER = "⁻?[⁰¹²³⁴-⁹]+"
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "+")
_LOWERED = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
_LEVELLED = {small: plain for plain, small in (_RAISED | _LOWERED).items() if small}

_NAMES = {
    **{"mm": "millimet(?:er|re)", "cm": "centimet(?:er|re)", "m": "met(?:er|re)"},
    **{"km": "kilomet(?:er|re)", "in": "inch(?:es)?", "ft": "foot|feet", "yd": "yard"},
    **{"mi": "mile", "mg": "milligram", "g": "gram", "kg": "kilogram", "lb": "pound|lb"},
    **{"oz": "ounce", "ml": "millilit(?:er|re)|mL", "l": "lit(?:er|re)|L", "s": "sec(?:ond)?"},
    **{"min": "min(?:ute)?", "h": "hour|hr", "day": "day", "week": "week", "month": "month"},
    **{"year": "year", "°": "deg(?:ree)?", "rad": "radian", "$": "dollar|USD", "€": "euro"},
    **{"cent": "cent", "mi/h": "mph", "km/h": "kph", "mol": "mole", "J": "joule", "N": "newton"},
    **{"W": "watt", "V": "volt", "A": "amp(?:ere)?", "Ω": "ohm", "Pa": "pascal", "Hz": "hertz"},
    **{"K": "kelvin", "°C": "°? ?celsius", "°F": "°? ?fahrenheit"},
}
_SYMBOL = (
    r"(?:[GMkcdmµμn]?(?:mol|Pa|Hz|eV|Wh|cal|[mgsLlJNWVAΩ])|in|ft|yd|mi|min|atm|rad|° ?[CF]?|[hK]"
    rf"|(?:{'|'.join(_NAMES.values())}|unit)s?)(?![a-zA-Z])"
)
_FACTOR = rf"(?:(?:square|sq\.?|cubic) )?{_SYMBOL}(?:{POWER})?"
UNIT = rf"(?!in \w){_FACTOR}(?:(?: ?/ ?| per |[ ·])[₀-₉]* ?\(?(?!in \w){_FACTOR}\)?)*"
SUBSTANCE = r"(?:[A-Z][a-z]?|[()₀-₉]){1,30}(?![a-zA-Z])"

_EXPONENT = r"(?:\$?(?:\{\})?\^|\*\*|<sup>)(?:[{(](-?\d)[})]|(-?\d)(?!\.?\d))(?:</sup>)?"
_INDEX = r"(?:\$?(?:\{\})?_|<sub>)(?:\{(\d+)\}|(\d+))(?:</sub>)?"
_ALONE = r"(?<![\\a-zA-Z])"  # no end of a word or of a LaTeX command
_NO_NAME = r"(?:Rs|RM|Rp|USD|EUR|GBP|INR|log|ln|sqrt|sin|cos|tan|is|[xX])\d|(?<=\d)[eE]-?\d"


def _small(table: dict[int, int | None], match: re.Match[str]) -> str:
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
    (rf"{_ALONE}([ckdm]?m|ft|in|yd|mi|(?<=/)s)([23])(?!\w|\.\d)", _raised),  # m2
    (rf"(?<=[a-zA-Z][ ·])({_SYMBOL})(-[1-4])(?!\w|\.\d)", _raised),  # m s-2
    (r"(?<=\d )([ckm]?m|s|h|min)(-[1-4])(?!\w|\.\d)", _raised),
    (rf"{_ALONE}(?!log)([a-zA-Z]+\)?|(?<=[\d₀-₉])\)){_INDEX}", _lowered),
    (
        rf"{_ALONE}(?!{_NO_NAME})(?:[a-zA-Z]+(?:(?<=[A-Z])\)|(?<=[A-Z]{{2}})-)?\d+(?:\.\d+)?\)?\d*)+",
        _name,
    ),
    (r"([A-Z][a-z]?[₀-₉]*)(?:\$?\^|<sup>)\{?(\d?)[-+](?!\d)\}?(?:</sup>)?", _raised),  # an ion
    (rf"((?<=[a-zA-Z])/|(?<=[a-zA-Z] )per )(100+)(?= ?{_SYMBOL})", _lowered),  # L/100 km
]
_SPELLINGS: Spellings = [
    (r"\b(?:of )?(?=\S*[₀-₉])" + SUBSTANCE + r"|\bof\b.*", ""),  # what was measured
    (r"[ ·]*([a-zA-Z]+)⁻", r"/\1"),
    (r"¹(?![⁰¹²³⁴-⁹])", ""),
    (r"[⁰¹²³⁴-⁹]", lambda digit: digit[0].translate(_LEVELLED)),
    *((rf"\b(?i:{names})s?(?![a-zA-Z])", short) for short, names in _NAMES.items()),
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
