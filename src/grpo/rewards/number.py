"""The built-in rewards that compare an answer's final number with the `answer` column."""

import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

from grpo.errors import UserError
from grpo.records import Messages, Row

MAX_DIGITS = 1000

_UNSIGNED = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)%])-[$€£]?)?"  # the hyphen of "3-5" is no sign
    rf"(?P<top>{_UNSIGNED})(?:[eE](?P<exponent>[-+]?\d{{1,3}})(?!\d))?(?:/(?P<bottom>{_UNSIGNED}))?"
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d.]+)\}\{([\d.]+)\}")
_SUM = r"((?:[-+*/=$€£()\d \u00d7\u00f7]|[.,](?=\d)|(?<=\d)e(?=-?\d))+)"  # "8", or "5 + 3 = 8"
_NO_LIST_ITEM = r"(?!\d+[.)] +\S)"  # "1. Add them" opens a step, and is no result
# Where a text declares its result, from the most explicit form to the least.
_DECLARATIONS = [
    re.compile(r"\\boxed\{([^{}]*(?:\{[^{}]*\}[^{}]*)*)\}"),
    re.compile(rf"####[ *]*+{_NO_LIST_ITEM}{_SUM}"),
    re.compile(rf"\banswer(?: is|\**:)[ :*]*(?:\n+{_NO_LIST_ITEM})?{_SUM}", re.IGNORECASE),
]


def number(completions: Sequence[str | Messages], answer: Sequence[object]) -> list[float]:
    """1 where the completion's final number equals that of `answer`, else 0."""
    texts = [c if isinstance(c, str) else c[-1]["content"] for c in completions]
    found = [final_number(text) for text in texts]
    return [
        float(value is not None and value == final_number(str(gold)))
        for value, gold in zip(found, answer, strict=True)
    ]


def number_then_stop(
    completions: Sequence[str | Messages], answer: Sequence[object], truncated: Sequence[bool]
) -> list[float]:
    """As `number`, but an answer that was cut off gets 0."""
    scores = number(completions, answer)
    return [0.0 if cut else score for score, cut in zip(scores, truncated, strict=True)]


def require_numbers(rows: Sequence[Row]) -> None:
    """A row with no number to match would score 0 for ever, and look like a hard problem."""
    for row in rows:
        gold = row.columns.get("answer")
        if not isinstance(gold, str | int | float) or final_number(str(gold)) is None:
            raise UserError(
                f"{row.source}: 'answer' is {gold!r:.80}, but the reward needs a number there. "
                "Mend the row, or use another --reward."
            )
        if re.fullmatch(r"\s*-?[\d.]*\d(,\d+| \d{3})+\s*", str(gold)) and not _NUMBER.fullmatch(
            str(gold).strip()
        ):
            raise UserError(
                f"{row.source}: 'answer' is {gold!r}, which could be one number or several. "
                "Write it like 1234.5 or 1,234.5."
            )


def final_number(text: str) -> Fraction | None:
    """The number that a text declares as its result, or else its last number."""
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace("\\$", "$")
    text = _LATEX_FRACTION.sub(r"\1/\2", text)
    for declaration in _DECLARATIONS:
        for declared in reversed(declaration.findall(text)):
            if match := _NUMBER.search(declared.rpartition("=")[2]):
                return _value(match)
    matches = list(_NUMBER.finditer(text))
    return _value(matches[-1]) if matches else None


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > MAX_DIGITS:
        return None
    top = Fraction(Decimal(f"{match['top']}e{match['exponent'] or 0}".replace(",", "")))
    bottom = Fraction(Decimal((match["bottom"] or "1").replace(",", "")))
    return (-top if match["minus"] else top) / bottom if bottom else None
