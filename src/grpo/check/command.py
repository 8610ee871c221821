"""`grpo check FILE.py:NAME`. It needs numpy and the audited function's own library, no more."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from grpo.check.audit import LossFault, check_loss
from grpo.check.subject import LIBRARIES, SIGNATURE, require_library
from grpo.errors import UserError
from grpo.utils.imports import TARGET_FORMS, is_target, load_target
from grpo.utils.terminal import printable


class _SafeParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # it may quote an argument as it is


def main(argv: Sequence[str]) -> int:
    """`argv` is what follows `grpo check`. The result is the exit status."""
    parser = _SafeParser(
        prog="grpo check",
        description=f"Audit a loss function {SIGNATURE}: name its method, or show its fault.",
        epilog="Exit status: 0 for a known loss, warnings or not; 1 for a fault; 2 for bad usage.",
    )
    parser.add_argument("function", metavar="FILE.py:NAME", help="or package.module:NAME")
    parser.add_argument("--library", choices=LIBRARIES, help="of its arrays (default: torch)")
    try:
        options = parser.parse_args(argv)
    except SystemExit as stop:  # argparse has printed the help or the error
        return 2 if stop.code else 0
    try:
        if options.library:
            require_library(options.library)
        print(printable(str(check_loss(_load(options.function), options.library or "torch"))))
    except LossFault as fault:
        print(printable(str(fault)))
        return 1
    except UserError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        return 2
    return 0


def _load(target: str) -> Any:
    if not is_target(target):
        raise UserError(f"{target!r} does not name a function. Write {TARGET_FORMS}.")
    with contextlib.redirect_stdout(sys.stderr):  # standard output is for the result
        return load_target(target)
