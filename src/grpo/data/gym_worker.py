"""A script that runs reasoning-gym for `gym.py`: a JSON line in, a JSON line out.

Some tasks draw from sets, whose order depends on the process's hash seed. Some checkers pass the
model's answer to eval(), which may never return.
"""

import ast
import base64
import json
import os
import pickle
import random
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

ROW_SECONDS = 120.0  # of processor time
MAX_BYTES = 4 * 2**30  # while answers are checked
# Where a task with many solutions keeps one.
EXAMPLES = ("possible_answer", "example_answer", "example_correct_answer")
FORBIDDEN = ("os.", "subprocess.", "socket.", "shutil.")  # audit events, but for the next
FOR_IMPORTS = ("os.listdir", "os.scandir")
checking: list[bool] = []  # not empty while a checker runs


def main() -> None:
    os.chdir(sys.argv[1])  # codeio runs programs, which would overwrite files in the user's folder
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    with open(os.devnull, "r+") as nothing:  # for what the tasks print, and an answer's input()
        os.dup2(nothing.fileno(), 0)
        os.dup2(nothing.fileno(), 1)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it ends when the trainer closes its input
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    routes: dict[str, Callable[..., Any]] = {"tasks": tasks, "rows": rows, "score": score}
    for line in requests:
        route, *arguments = json.loads(line)
        try:
            reply = {"result": routes[route](*arguments)}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), file=replies, flush=True)


def tasks() -> dict[str, list[str]]:
    """Each with the names of its options."""
    known = import_module("reasoning_gym.factory").DATASETS
    return {name: list(config.__dataclass_fields__) for name, (_, config) in known.items()}


def rows(name: str, options: str) -> list[tuple[str, str | None, str]]:
    """(the question, a right answer if one is known, the whole entry for `score`)

    A row is left out if its own answer is blank or fails, since no reply could pass it.
    """
    found, made = [], dataset(name, options)
    for index in range(len(made)):
        signal.setitimer(signal.ITIMER_PROF, ROW_SECONDS)
        random.seed(f"{made.seed} {index}")  # some tasks draw from the global generator too
        entry = made[index]
        known = [entry["answer"], *map(entry["metadata"].get, EXAMPLES)]
        answer = next((each for each in known if each is not None), None)
        text = answer if isinstance(answer, str | None) else json.dumps(answer)
        whole = base64.b64encode(pickle.dumps(entry)).decode()
        passes = bool(text and text.strip() and checked(made, text.strip(), entry) > 1 - 1e-9)
        if passes or entry["answer"] is None:
            found.append((entry["question"], text if passes else None, whole))
    return found


def score(name: str, options: str, entry: str, answer: str, seconds: float) -> float:
    made, whole = dataset(name, options), pickle.loads(base64.b64decode(entry))
    confine()
    signal.setitimer(signal.ITIMER_PROF, seconds)  # the kernel then ends this process
    return checked(made, answer, whole)


def checked(made: Any, answer: str, entry: dict[str, Any]) -> float:
    checking.append(True)
    try:
        return float(made.score_answer(answer, entry))
    except BaseException:  # it could not read the answer, or the answer was exit()
        return 0.0
    finally:
        checking.clear()


@cache
def dataset(name: str, options: str) -> Any:
    library = import_module("reasoning_gym")
    signal.setitimer(signal.ITIMER_PROF, ROW_SECONDS)
    given = ast.literal_eval(options)
    _, config = import_module("reasoning_gym.factory").DATASETS[name]
    for key, value in given.items():  # any text, such as "no", would count as true
        if isinstance(config.__dataclass_fields__[key].default, bool) and value not in (0, 1):
            raise TypeError(f"{key} must be True or False")
    return library.create_dataset(name, **given)


@cache
def confine() -> None:
    """Against an answer that happens to be harmful code. It is no sandbox."""
    import resource

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        if checking:
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if writes or (event.startswith(FORBIDDEN) and event not in FOR_IMPORTS):
                raise PermissionError(event)

    sys.addaudithook(refuse)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))


if __name__ == "__main__":
    main()
