"""From the value of --reward to a function."""

import hashlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from grpo.errors import UserError, describe
from grpo.rewards.number import number, number_then_stop

RewardFunction = Callable[..., Any]

BUILT_IN: dict[str, RewardFunction] = {"number": number, "number_then_stop": number_then_stop}


def load_rewards(specs: Sequence[str]) -> dict[str, RewardFunction]:
    """The functions, under the names that the logs use."""
    functions: dict[str, RewardFunction] = {}
    modules: dict[Path, ModuleType] = {}  # a file runs once, however many functions it gives
    for spec in specs:
        file, name = _split(spec)
        if name in functions:
            raise UserError(f"Two rewards are named {name!r}. Remove or rename one.")
        if file is None:
            functions[name] = BUILT_IN[name]
            continue
        if file not in modules:
            modules[file] = _import_file(file)
        callables = {key: value for key, value in vars(modules[file]).items() if callable(value)}
        if name not in callables:
            raise UserError(f"{file} has no function {name!r}. It has: {list(callables)}.")
        functions[name] = callables[name]
    return functions


def absolute_spec(spec: str) -> str:
    """The same reward, named so that it is found from any folder."""
    file, name = _split(spec)
    return f"{file}:{name}" if file else name


def _split(spec: str) -> tuple[Path | None, str]:
    if spec in BUILT_IN:
        return None, spec
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py"):
        raise UserError(f"Unknown reward {spec!r}. Use {', '.join(BUILT_IN)} or FILE.py:NAME.")
    return Path(file).expanduser().absolute(), name


def _import_file(file: Path) -> ModuleType:
    if not file.is_file():
        raise UserError(f"The reward file {file} does not exist. Check the path.")
    name = "grpo_reward_" + hashlib.sha256(bytes(file)).hexdigest()[:8]
    spec: Any = importlib.util.spec_from_file_location(name, file)  # never None for a .py path
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent))  # so that it can import its neighbours
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(f"Importing {file} raised {describe(error)}") from None
    return module
