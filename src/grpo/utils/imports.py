"""Import what FILE.py:NAME or package.module:NAME names, as a plain `import` would."""

import importlib
import os
import sys
from contextlib import suppress
from importlib.util import cache_from_source
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from grpo.errors import UserError, describe
from grpo.utils.modules import is_same_file, locate, source_of
from grpo.utils.workdir import never_stranded

TARGET_FORMS = "FILE.py:NAME or package.module:NAME"

_sources: dict[Path, bytes] = {}  # what each file held when it was imported


def is_target(text: str) -> bool:
    where, _, name = text.rpartition(":")
    words = [*where.split("."), *name.split(".")]
    return bool(name) if where.endswith(".py") else all(map(str.isidentifier, words))


def absolute_target(target: str) -> str:
    """The same object, named so that it is found from any folder."""
    where, _, name = target.rpartition(":")
    if where.endswith(".py"):
        return f"{Path(where).expanduser().absolute()}:{name}"
    here, parts = Path.cwd(), tuple(where.split("."))
    file = source_of(here.joinpath(*parts))
    return f"{file}:{name}" if file and locate(file) == (here, parts) else target


def load_target(target: str) -> Any:
    where, _, name = absolute_target(target).rpartition(":")
    with never_stranded():
        if where.endswith(".py"):
            module = _import_file(Path(where))
        else:
            _search()
            module = _import(where, where)
    try:
        return attrgetter(name)(module)
    except AttributeError:
        own = [k for k, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__]
        defined = ", ".join(own) or "nothing"
        raise UserError(f"{where} has no {name}. It defines: {defined}.") from None


def _import_file(file: Path) -> ModuleType:
    """It runs once in a process, and again only if it has been edited, as between two runs."""
    from grpo.utils.aliases import name_for  # it adds a finder, which `import grpo` must not

    if not file.is_file():
        raise UserError(f"The file {file} does not exist. Check the path.")
    file = file.parent.resolve() / file.name
    folder, parts = locate(file)
    _search(folder, file.parent)  # the second for a script's `import neighbour` inside a package
    name = _imported_as(file, parts[-1]) or name_for(folder, parts)
    with suppress(OSError):  # importing it will say so
        source = file.read_bytes()
        before, _sources[file] = _sources.get(file, source), source
        if source != before:
            sys.modules.pop(name, None)
            os.remove(cache_from_source(str(file)))  # it is dated only to the second
    return _import(name, file)


def _imported_as(file: Path, last_part: str) -> str | None:
    for name, module in list(sys.modules.items()):
        is_alike = name.rpartition(".")[2] == last_part
        if is_alike and is_same_file(getattr(module, "__file__", None), file):
            return name
    return None


def _search(*folders: Path) -> None:
    """Have imports look in these and, as under `python -m`, in the working directory.

    They come last, so that a user's datasets.py cannot replace a library that the trainer imports.
    """
    for folder in map(str, (*folders, Path.cwd())):
        if folder not in sys.path:
            sys.path.append(folder)
    importlib.invalidate_caches()


def _import(name: str, shown: object) -> ModuleType:
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UserError(
                f"There is no module {shown}. Check the name, and install its package, start in "
                "the folder that holds it, or write FILE.py:NAME."
            ) from None
        raise UserError(f"Importing {shown} raised {describe(error)}") from error
