"""Rows that reasoning-gym generates, from `reasoning-gym:TASK(OPTION=VALUE),TASK`."""

import ast
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import weakref
from contextlib import closing, suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from grpo.config.settings import GYM
from grpo.data.rows import Record
from grpo.errors import UserError
from grpo.utils.display import Display

ENTRY = "reward_entry"  # the column for the checker
INSTRUCTION = "Put your final answer, and nothing else, between <answer> and </answer>."
# Row n is drawn with seed + n, so seeds that are close give the same rows.
FOR_TRAINING, FOR_EVALUATION = {"size": 1000, "seed": 1}, {"size": 100, "seed": 10**9}
MAX_SIZE = 1_000_000
FORM = f"'{GYM}:chain_sum(max_terms=3, size=500),leg_counting'"
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")


@dataclass(frozen=True)
class Entry:
    """What a row's checker needs. Its repr is part of the rows' fingerprint."""

    task: str
    options: str = field(repr=False)
    answer: str | None
    is_numeric: bool = field(repr=False)  # every answer of its task is a plain number
    whole: str = field(repr=False)  # which may hold today's date


class OutOfTime(UserError):
    pass


class GymProcess:
    """See `gym_worker.py`. It starts at the first request, and again after a timeout."""

    def __init__(self) -> None:
        if not hasattr(signal, "setitimer"):
            raise UserError(f"{GYM} does not run on Windows. Use WSL.")
        self._process: subprocess.Popen[str] | None = None

    def ask(self, *request: object) -> Any:
        # It is put back only after a reply, so an interrupted request can never answer the next.
        process, self._process = self._process or self._start(), None
        assert process.stdin
        assert process.stdout
        try:
            with suppress(BrokenPipeError):
                print(json.dumps(request), file=process.stdin, flush=True)
            line = process.stdout.readline()
        except BaseException:
            _stop(process)
            raise
        if not line:
            _stop(process)
            if process.returncode == -signal.SIGPROF:
                raise OutOfTime("It ran out of time")
            raise UserError(
                f"The process that runs {GYM} ended with status {process.returncode}. Check the "
                'free memory, and that python -c "import reasoning_gym" works'
            )
        self._process, reply = process, json.loads(line)
        if "error" in reply:
            raise UserError(reply["error"])
        return reply["result"]

    def close(self) -> None:
        if self._process:
            _stop(self._process)
        self._process = None

    def _start(self) -> "subprocess.Popen[str]":
        script = Path(__file__).with_name("gym_worker.py")
        folder = tempfile.mkdtemp(prefix="grpo-gym-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        process = subprocess.Popen(
            [sys.executable, "-B", "-P", "-W", "ignore", str(script), folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the trainer, which may want to finish its step
        )
        weakref.finalize(self, _stop, process)
        return process


def gym_records(source: str, evaluates: bool) -> list[Record]:
    """Those for an evaluation are others than those for training. Tasks take turns."""
    tasks, tables = _parse(source), []
    names = [name for name, _ in tasks.values()]
    with closing(GymProcess()) as process:
        _require_known(process, list(tasks.values()))
        for written, (name, given) in tasks.items():
            options = (FOR_EVALUATION if evaluates else FOR_TRAINING) | given
            label = name if names.count(name) == 1 else written
            Display().note(f"Generating {options['size']} rows of {label}")
            try:
                rows = process.ask("rows", name, repr(options))
            except UserError as error:
                raise UserError(
                    f"{GYM} cannot generate {written}. {str(error).rstrip('. ')}. "
                    "Check its options, or use another task."
                ) from None
            if not rows:
                raise UserError(f"The checker of {label} fails its own answers. Use another task.")
            if lost := options["size"] - len(rows):
                Display().note(f"Left out {lost} of them, whose own answers are blank or fail.")
            tables.append(_records(name, label, repr(options), rows))
    return [table[n] for n in range(max(map(len, tables))) for table in tables if n < len(table)]


def _records(name: str, label: str, options: str, rows: list[Any]) -> list[Record]:
    is_numeric = all(_NUMBER.fullmatch(answer or "") for _, answer, _ in rows)
    return [
        (
            f"{GYM}:{label}, row {number}",
            {"prompt": f"{question.rstrip()}\n\n{INSTRUCTION}", "answer": answer, "task": label}
            | {ENTRY: Entry(name, options, answer, is_numeric, whole)},
        )
        for number, (question, answer, whole) in enumerate(rows, start=1)
    ]


def _parse(source: str) -> dict[str, tuple[str, dict[str, Any]]]:
    """(name, options) of each task, by how it is written."""
    tasks = {}
    try:
        listed: Any = ast.parse(f"[{source.replace(f'{GYM}:', '')}]", mode="eval").body
        for node in listed.elts:
            call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
            options = {str(each.arg): _value(each.value) for each in call.keywords}
            if (
                call.args
                or not isinstance(call.func, ast.Name)
                or len(options) < len(call.keywords)
            ):
                raise ValueError
            if (written := ast.unparse(node)) in tasks:
                raise UserError(f"{source} has {written} twice. For more of it, raise its size.")
            tasks[written] = call.func.id, options
    except (SyntaxError, ValueError, TypeError, AttributeError):
        tasks = {}
    if not tasks:
        raise UserError(f"Cannot read the tasks of {source!r}. Write them as in {FORM}")
    for name, options in tasks.values():
        for key, most in (("size", MAX_SIZE), ("seed", 2**31)):
            if (
                type(value := options.get(key, 1)) is not int
                or not (key == "size") <= value <= most
            ):
                raise UserError(f"{name} has {key}={value!r}. Give a whole number up to {most:,}.")
    return tasks


def _value(node: ast.expr) -> Any:
    """As text, "false" would be true."""
    if isinstance(node, ast.Name):
        return {"true": True, "false": False}.get(node.id, node.id)
    return ast.literal_eval(node)


def _require_known(process: GymProcess, tasks: list[tuple[str, dict[str, Any]]]) -> None:
    try:
        known: dict[str, list[str]] = process.ask("tasks")
    except UserError as error:
        raise UserError(
            f'Cannot load {GYM}. {error}. In your clone of grpo, run: pip install ".[{GYM}]"'
        ) from None
    for name, options in tasks:
        if name == "composite":
            raise UserError(f"In place of composite, mix the tasks with commas, as in {FORM}")
        if name not in known:
            choices = get_close_matches(name, known) or sorted(known.keys() - {"composite"})
            raise UserError(f"{GYM} has no task {name}. Use one of {', '.join(choices)}.")
        if unknown := [key for key in options if key not in known[name]]:
            raise UserError(f"{name} has no option {unknown[0]}. It has {', '.join(known[name])}.")


def _stop(process: "subprocess.Popen[str]") -> None:
    with suppress(BrokenPipeError), process:  # closes the pipes and waits
        process.kill()
