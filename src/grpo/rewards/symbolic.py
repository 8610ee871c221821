"""The built-in reward `math`: equality of formulas, judged by math-verify.

math-verify's own time limit works only on the main thread, so it runs in a process of its own.
"""

import json
import re
import signal
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from grpo.errors import UserError
from grpo.records import Row
from grpo.rewards.answers import Begun, Completions, replies_of
from grpo.rewards.formulas import Formula, final_formula, gold_formula
from grpo.rewards.number import plain_number, refusal
from grpo.rewards.text import LogMetric

SECONDS = 3.0  # of processor time, for one answer


class MathReward:
    def __init__(self) -> None:
        if find_spec("math_verify") is None:
            raise UserError(
                "The reward math needs math-verify. "
                'In your clone of grpo, run: pip install ".[math]"'
            )
        if not hasattr(signal, "setitimer"):
            raise UserError("The reward math does not run on Windows. Use WSL, or number.")
        self._worker: subprocess.Popen[str] | None = None

    def __call__(
        self,
        completions: Completions,
        answer: Sequence[object],
        log_metric: LogMetric,
        begun: Begun = None,
    ) -> list[float]:
        """1 where the completion's final formula equals `answer`, else 0."""
        # A group shares its gold answer, and often its replies.
        read_gold, read_reply = cache(gold_formula), cache(final_formula)
        pairs = [
            (read_gold(gold), read_reply(reply))
            for reply, gold in zip(replies_of(completions, begun), answer, strict=True)
        ]
        equal = {pair: self._equal(*pair) for pair in dict.fromkeys(pairs)}
        log_metric("math_timeouts", sum(equal[pair] is None for pair in pairs) / len(pairs))
        return [float(bool(equal[pair])) for pair in pairs]

    def require_formulas(self, rows: Sequence[Row]) -> None:
        """A row that no answer can match would look like a hard problem."""
        readable: set[str] = set()
        cells = [row.columns.get("answer") for row in rows]
        has_latex = any(isinstance(cell, str) and "\\" in cell for cell in cells)
        for row, cell in zip(rows, cells, strict=True):
            if type(cell) is str and cell in readable:
                continue
            latex = gold_formula(cell).latex
            # Among formulas 1,5 is a list. Among plain numbers its comma may be a decimal mark.
            if not has_latex and re.fullmatch(r"-?\d+,\d+(?: ?\\%)?", latex):
                raise refusal(row, "its comma has two readings. Write 1.5, or a list as 1, 5")
            if not latex or (plain_number(latex) is None and not self._ask(latex)):
                raise refusal(
                    row,
                    r"the reward math needs a formula in LaTeX there, such as \frac{\pi}{2}, -0.5 "
                    r"or \text{even}, or a solution with one \boxed{} result",
                )
            readable.add(str(cell))

    def _equal(self, gold: Formula, answer: Formula) -> bool | None:
        """A unit may be left out, since the question names it, but it may not be another."""
        if gold.latex and answer.as_algebra and self._ask(gold.latex, answer.as_algebra):
            return True
        units = {gold.unit, answer.unit} - {""}
        if units in ({"°", "°C"}, {"°", "°F"}):
            units = {"°"}
        if not (gold.latex and answer.latex) or len(units) > 1:
            return False
        return self._ask(gold.latex, answer.latex)

    def _ask(self, *formulas: str) -> bool | None:
        """See `symbolic_worker.py`. None if the time ran out."""
        # It is put back only after a reply, so an interrupted request can never answer the next.
        worker, self._worker = self._worker or self._start(), None
        assert worker.stdin
        assert worker.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([SECONDS, *formulas]), file=worker.stdin, flush=True)
        if reply := worker.stdout.readline():
            self._worker = worker
            return bool(json.loads(reply))
        _stop(worker)
        if worker.returncode != -signal.SIGPROF:
            raise UserError(
                f"The process that runs math-verify ended with status {worker.returncode}. "
                'Check the free memory, and that python -c "import math_verify" works.'
            )
        return None

    def _start(self) -> "subprocess.Popen[str]":
        script = Path(__file__).with_name("symbolic_worker.py")
        worker = subprocess.Popen(
            [sys.executable, "-P", "-W", "ignore", str(script)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C is for the trainer, which may want to finish its step
        )
        weakref.finalize(self, _stop, worker)
        return worker


def _stop(worker: "subprocess.Popen[str]") -> None:
    with suppress(BrokenPipeError), worker:  # closes the pipes and waits
        worker.kill()
