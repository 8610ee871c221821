"""The built-in rewards that compare a reply's final number with the `answer` column."""

import re
from collections.abc import Sequence
from fractions import Fraction

from grpo.records import Row
from grpo.rewards.answers import Begun, Completions, Place, places, replies_of
from grpo.rewards.gold import gold_number, refusal
from grpo.rewards.numerals import (
    CURRENCY,
    MODIFIER,
    NUMBER,
    SCALE,
    WORDS,
    Spellings,
    plainly,
    respell,
    split_scale,
    value_of,
)
from grpo.rewards.units import POWER, with_small_digits

Reading = tuple[Fraction | None, str]  # a number, and the words after it
_NO_NUMBER: Reading = None, ""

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
_DECLARED = re.compile(rf"(?:[$ ]*[a-z] ?=|about|approximately|exactly)?({_SUM})")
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
    replies = replies_of(completions, begun)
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
    """As `number`, but an answer that was cut off gets 0."""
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
    return next(filter(None, map(number_at, places(reply))), _NO_NUMBER)


def number_at(place: Place) -> Reading | None:
    """None if a declaration leaves the answer to a later place."""
    text = _spelled_out(place.text)
    if place.kind == "box":
        return _boxed_number(text, _spelled_out(place.after[:200]))
    if place.kind == "prose":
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
    return respell(with_small_digits(text), _PROSE).strip()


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
