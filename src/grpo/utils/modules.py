"""What can be told about a module from its files, without running it."""

import ast
import os
from pathlib import Path
from typing import NamedTuple


class Imports(NamedTuple):
    names: set[str]  # the first part of each absolute import
    level: int  # the most dots that a relative one starts with


def imports_of(file: Path) -> Imports:
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (OSError, SyntaxError, ValueError):  # importing it will say so
        nodes = []
    froms = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in froms if node.module and not node.level]
    level = max((node.level for node in froms), default=0)
    return Imports({name.partition(".")[0] for name in names}, level)


def source_of(place: Path) -> Path | None:
    """The file of the package or module at this path, which has no suffix."""
    return next(filter(os.path.isfile, (place / "__init__.py", Path(f"{place}.py"))), None)


def locate(file: Path) -> tuple[Path, tuple[str, ...]]:
    """(the folder that a plain import finds the file from, the parts of its dotted name)

    A folder is a package if it has an __init__.py, or if the file's relative imports reach it.
    """
    level = imports_of(file).level
    folder = next(
        (f for f in file.parents[level:] if not (f / "__init__.py").is_file()), file.parents[-1]
    )
    parts = file.relative_to(folder).with_suffix("").parts
    return folder, parts[:-1] if parts[-1] == "__init__" else parts


def is_same_file(path: object, file: Path) -> bool:
    return isinstance(path, str) and os.path.realpath(path) == os.path.realpath(file)
