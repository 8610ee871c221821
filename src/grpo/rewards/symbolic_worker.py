"""A script that runs math-verify for `symbolic.py`: a JSON line in, a JSON line out.

A request is [seconds, gold] (can it be read?) or [seconds, gold, answer] (are they equal?).
"""

# mypy: disable-error-code="import-untyped"

import json
import logging
import signal
import sys
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # nothing that a library prints is a reply
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it ends when the trainer closes its input
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    logging.disable()
    make_exact()
    for line in sys.stdin:
        seconds, *formulas = json.loads(line)
        # The kernel ends this process, even inside one huge multiplication. The timer counts
        # processor time, so a busy machine does not turn a right answer into a wrong one.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        result = equal(*formulas) if len(formulas) == 2 else read(*formulas)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(bool(result)), file=replies, flush=True)


def make_exact() -> None:
    """Replace the parts of math-verify that take near for equal. It has no settings for them.

    `patch` raises if a later version has renamed one, so that none is silently left in place.
    """
    import math_verify.grader
    import sympy
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy

    same_solutions = math_verify.grader.sympy_solve_and_compare
    replacements = {
        # It rounds decimals to 6 places, takes a tiny difference for 0, and 12% for 12.
        "math_verify.grader.sympy_numeric_eq": same_value,
        "latex2sympy2_extended.latex2sympy2.Number": sympy.Rational,
        # Two equations without a solution would be the same.
        "math_verify.grader.sympy_solve_and_compare": lambda gold, *others: (
            bool(sympy.solve(gold, gold.free_symbols)) and same_solutions(gold, *others)
        ),
        # R - r would be 0.
        "math_verify.parser.latex2sympy": partial(
            latex2sympy, conversion_config=ConversionConfig(lowercase_symbols=False)
        ),
    }
    for name, replacement in replacements.items():
        patch(name, replacement).start()


def same_value(a: Any, b: Any, *tolerances: int) -> bool:
    """Whether SymPy can prove that two expressions or matrices are equal."""
    a, b = a.doit(), b.doit()
    if a.is_Matrix and b.is_Matrix:
        return a.shape == b.shape and all(map(same_value, a, b))
    return bool(a == b or ((a - b).is_number and (a - b).equals(0)))


def read(formula: str) -> Any:
    """A list that holds the formula as a SymPy object, or is empty."""
    import math_verify

    # Its list of units holds letters such as t and c, so that it would read 2t as 2.
    latex = math_verify.LatexExtractionConfig()
    latex = replace(latex, normalization_config=replace(latex.normalization_config, units=False))
    return math_verify.parse(
        rf"\boxed{{{formula}}}",
        [latex],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=0,
    )


def equal(gold: str, answer: str) -> bool:
    import math_verify
    import sympy

    parsed = read(gold) + read(answer)
    if len(parsed) < 2:
        return False
    # A bare "1, 2" may be either, but a set in braces is no pair and no interval.
    is_ordered = [isinstance(each, sympy.Tuple | sympy.Interval) for each in parsed]
    if any(is_ordered) and not all(is_ordered) and r"\{" in (answer if is_ordered[0] else gold):
        return False
    return bool(math_verify.verify(*parsed, timeout_seconds=0))


if __name__ == "__main__":
    main()
