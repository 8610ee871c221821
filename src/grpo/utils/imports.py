"""Import what FILE.py:NAME or package.module:NAME names, as a plain `import` would."""

import hashlib
import importlib
import os
import re
import sys
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import cache_from_source, find_spec
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from grpo.errors import UserError, describe
from grpo.utils.process import never_stranded

TARGET_FORMS = "FILE.py:NAME or package.module:NAME"

_IMPORT = re.compile(r"(?m)(?:^|[:;])[ \t]*(?:from +(\w+)[\w.]* +import\b|import +([\w., ]+))")
_ALIAS = """import sys, importlib.util as util
spec = util.spec_from_file_location(__name__, {!a})
sys.modules[__name__] = module = util.module_from_spec(spec)
spec.loader.exec_module(module)"""
_alias_folder = cache(TemporaryDirectory)  # made at first use, and removed at exit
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
    path = Path.cwd().joinpath(*where.split("."))
    for file in (path / "__init__.py", path.with_suffix(".py")):
        if os.path.isfile(file) and _top_level(file).parent == Path.cwd():
            return f"{file}:{name}"
    return target


def load_object(spec: object, option: str) -> Any:
    if not isinstance(spec, str):
        return spec
    if not is_target(spec):
        raise UserError(f"{option} is {spec!r:.80}. Write it as {TARGET_FORMS}.")
    return load_target(spec)


def load_target(target: str) -> Any:
    where, _, name = absolute_target(target).rpartition(":")
    module_name = _prepare(Path(where)) if where.endswith(".py") else where
    _search(Path.cwd())  # as under `python -m`
    try:
        with never_stranded():
            module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{where}.".startswith(f"{error.name}."):
            raise UserError(
                f"There is no module {where}. Check the name, and install its package, start in "
                "the folder that holds it, or write FILE.py:NAME."
            ) from None
        raise UserError(f"Importing {where} raised {describe(error)}") from error
    try:
        return attrgetter(name)(module)
    except AttributeError:
        own = [k for k, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__]
        defined = ", ".join(own) or "nothing"
        raise UserError(f"{where} has no {name}. It defines: {defined}.") from None


def _prepare(file: Path) -> str:
    """Make the file importable, and return its module name. An edited file will run again."""
    if not (file.is_file() and os.access(file, os.R_OK)):
        raise UserError(f"The file {file} does not exist, or cannot be read. Check the path.")
    file = file.parent.resolve() / file.name
    top = _top_level(file)
    _search(top.parent, file.parent)  # the second for a script's `import neighbour` in a package
    _require_own_neighbours(file, top)
    name = _module_name(file, top)
    source = file.read_bytes()
    if _sources.get(file, source) != source:
        sys.modules.pop(name, None)
        with suppress(OSError):
            os.remove(cache_from_source(str(file)))  # it is dated only to the second
    _sources[file] = source
    return name


def _top_level(file: Path) -> Path:
    """The file's outermost package, or the file. A relative import makes a folder a package too."""
    source = file.read_bytes() if os.access(file, os.R_OK) else b""
    level = max(map(len, re.findall(rb"(?m)^[ \t]*from +(\.+)[\w. ]*import\b", source)), default=0)
    paths = [file, *file.parents[:-1]]
    return next((p for p in paths[level:] if not (p.parent / "__init__.py").is_file()), paths[-1])


def _module_name(file: Path, top: Path) -> str:
    """The name that it was imported under, else its own, else an alias if its own is taken."""
    parts = file.relative_to(top.parent).with_suffix("").parts
    name, *inner = [part for part in parts if part != "__init__"]
    for known, module in list(sys.modules.items()):
        is_alike = known.rpartition(".")[2] == (inner[-1] if inner else name)
        if is_alike and Path(getattr(module, "__file__", None) or "").resolve() == file.resolve():
            return known
    if "." in name or _location(name) != top.resolve():
        # The alias is a file on sys.path, so that a spawned process can unpickle by that name.
        name = f"{name.replace('.', '_')}_{hashlib.sha256(bytes(top)).hexdigest()[:8]}"
        code = top / "__init__.py" if top.is_dir() else top
        alias = _ALIAS.format(str(code)) if code.is_file() else f"__path__ = [{str(top)!a}]"
        _search(folder := Path(_alias_folder().name))
        (folder / f"{name}.py").write_text(alias)
    return ".".join([name, *inner])


def _require_own_neighbours(file: Path, top: Path) -> None:
    """Python has one module for each name, so `import utils` may give another folder's utils.py."""
    files = [file, *top.glob("**/*.py" if (top / "__init__.py").is_file() else "*.py")]
    for importer in filter(os.path.isfile, files):  # the list grows by the neighbours it imports
        imported = ",".join(map("".join, _IMPORT.findall(importer.read_text("utf-8", "replace"))))
        for name in set(re.findall(r"(?:^|,) *(\w+)", imported)) - sys.stdlib_module_names:
            spec = PathFinder.find_spec(name, [str(top.parent), str(file.parent)])
            if not (spec and spec.origin) or spec.origin == str(importer) == str(top):
                continue  # no neighbour, or a numpy.py that imports the library
            own = Path(spec.origin.removesuffix("__init__.py")).resolve()
            if _location(name) != own:
                raise UserError(
                    f"{importer} imports {name}, which would give {_location(name)} and not {own}. "
                    f"Rename yours, or import it relatively, as in `from . import {name}`."
                )
            files += sorted(set(own.rglob("*.py") if own.is_dir() else [own]) - set(files))


def _location(name: str) -> Path | None:
    """The file or the package folder that `import name` gives."""
    with suppress(ValueError):  # a module that has no spec, such as __main__
        if spec := find_spec(name):
            return Path(next(iter(spec.submodule_search_locations or [str(spec.origin)]))).resolve()
    return None


def _search(*folders: Path) -> None:
    """They come last on sys.path, so that a user's datasets.py cannot replace a library."""
    sys.path += [folder for folder in dict.fromkeys(map(str, folders)) if folder not in sys.path]
    importlib.invalidate_caches()
