"""Second names for users' modules whose own names are taken, as by two files called rewards.py.

This module poses as a package: `grpo.utils.aliases.FOLDER.MODULE` is MODULE from the quoted
FOLDER. The name says where the file lies, so a new process can unpickle what the module defines.
"""

import builtins
import functools
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote

from grpo.utils.modules import imports_of, is_same_file, source_of

__path__: list[str] = []


def name_for(folder: Path, parts: Sequence[str]) -> str:
    """The name that imports this module of the folder: its own, if that means the same."""
    if not any("." in part for part in parts) and not _clashes(folder, parts[0], set()):
        return ".".join(parts)
    quoted = [quote(part, errors="surrogateescape") for part in (str(folder), *parts)]
    return ".".join([__name__, *(part.replace(".", "%2E") for part in quoted)])


def _clashes(folder: Path, name: str, seen: set[str]) -> bool:
    """Whether the name means another module, or that of a neighbour which it imports does."""
    file = source_of(folder / name)
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    else:
        origin = getattr(find_spec(name), "origin", None)
    if not file:  # a folder with no __init__.py, which any module of its name hides
        return bool(origin) or name in sys.stdlib_module_names
    if not is_same_file(origin, file):
        return True
    if name in sys.modules:
        return False
    seen.add(name)
    neighbours = [other for other in imports_of(file).names if _is_neighbour(folder, other)]
    return any(other not in seen and _clashes(folder, other, seen) for other in neighbours)


def _is_neighbour(folder: Path, name: str) -> bool:
    return name not in sys.stdlib_module_names and source_of(folder / name) is not None


def _places(alias: str) -> list[str]:
    """[the folder, the package or module in it, ...]"""
    parts = alias.removeprefix(f"{__name__}.").split(".")
    return [unquote(part, errors="surrogateescape") for part in parts]


class _AliasFinder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if not name.startswith(f"{__name__}."):
            return None
        place = Path(*(places := _places(name)))
        if len(places) > 1 and (file := source_of(place)):
            return spec_from_file_location(name, file, loader=_AliasLoader(name, str(file)))
        if not place.is_dir():
            return None
        spec = ModuleSpec(name, None)
        spec.submodule_search_locations = [str(place)]
        return spec


class _AliasLoader(SourceFileLoader):
    """In its modules, `import utils` gives the folder's own utils.py, whoever has that name."""

    def exec_module(self, module: ModuleType) -> None:
        folder = Path(_places(self.name)[0])

        @functools.cache
        def package_of(top: str) -> str:
            is_other = _is_neighbour(folder, top) and folder / f"{top}.py" != Path(self.path)
            return name_for(folder, [top]).rpartition(".")[0] if is_other else ""

        def import_(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> ModuleType:
            if not level and (package := package_of(name.partition(".")[0])):
                globals, level = {"__package__": package}, 1
            return builtins.__import__(name, globals, locals, fromlist, level)

        vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_}
        super().exec_module(module)


sys.meta_path.insert(0, _AliasFinder())  # on import, since that is all that unpickling does
