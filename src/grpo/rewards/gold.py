"""Gold answers. They are data, so a cell is read whole, and is refused if it has two readings."""

import math
import re
from decimal import Decimal
from fractions import Fraction
from numbers import Rational

import numpy as np

from grpo.errors import UserError
from grpo.records import AmbiguousNumber, Row
from grpo.rewards.answers import after_thoughts, boxes, tagged, unwrapped
from grpo.rewards.numerals import (
    CURRENCY,
    MAX_LENGTH,
    MODIFIER,
    SCALE,
    plain_number,
    plainly,
)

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
    text = unwrapped(re.sub(r"^[a-z] ?= ?", "", unwrapped(text)))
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
    reply = after_thoughts(cell)
    cell = tagged(reply) or reply
    *before, result = _RESULT_MARK.split(cell)
    found = boxes(cell)
    # A marked result outranks an earlier box, but "the answer is as above" marks none.
    if not found or (before and not boxes(result) and re.search(r"\d", result)):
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
        f"{row.source}: 'answer' is {shown}, but {need}. Mend the row, or use another --reward."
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
