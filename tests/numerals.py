"""Hypothesis strategies for numbers as people write them, each with its true value."""

from decimal import Decimal
from fractions import Fraction

from hypothesis import strategies as st

FRAMES = st.sampled_from(["@", "The answer is @.", "So\n#### @", r"\boxed{@}", "It comes to @"])
_SIGNS = ["-", "\N{MINUS SIGN}", "\N{EN DASH}"]
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9}


@st.composite
def written_numbers(draw, near=None):
    """(a value, a spelling of it). With `near`, the value is one that a misreading would give."""
    if near is None:
        value = Fraction(draw(st.integers(-9999, 9999)), draw(st.sampled_from([1, 2, 3, 8, 1000])))
        value *= Fraction(10) ** draw(st.sampled_from([0, 0, 3, 6, -9]))
    else:
        scaled = [near * Fraction(10) ** power for power in (-9, -6, -3, -2, 2, 3, 6, 9)]
        parts = [near.numerator, near.denominator, int(near), round(near, 6)]
        others = [-near, near + Fraction(1, 10**12), *scaled, *parts]
        value = Fraction(draw(st.sampled_from(others)))
    sign = draw(st.sampled_from(_SIGNS)) if value < 0 else ""
    return value, sign + draw(st.sampled_from(_spellings(abs(value))))


def _spellings(size):
    top, bottom = size.numerator, size.denominator
    found = [f"{top}/{bottom}", rf"\frac{{{top}}}{{{bottom}}}"]
    if top > bottom > 1 and top < 10**9:
        found.append(f"{top // bottom} {top % bottom}/{bottom}")
    if bottom == 2:
        found.append(f"{top // 2}½")
    if (decimal := Decimal(top) / bottom) == size:
        found += [f"{decimal:f}", f"{decimal:,f}", f"${decimal:,f}", f"{decimal:e}"]
        for word, scale in _SCALES.items():
            found += [f"{decimal / scale:f} {word}", rf"{decimal / scale:f} \text{{ {word}}}"]
    return found
