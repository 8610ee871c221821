"""Hash a user's function with all that it uses, and with nothing else of its file.

So a mended helper or another constant makes it another reward, and a new function beside it does
not. What it reads while it runs, such as a file or a server, is not seen.
"""

import ast
import hashlib
import inspect
import math
import os
import re
import sys
import sysconfig
import textwrap
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from grpo.data.identity import spelling

MAX_ARRAY = 2**20  # values. A larger one, which would be slow, is known by its shape.
_MUTATORS = {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}
_NOT_USERS = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[1]) + os.sep)


def code_hashes(value: object) -> dict[str, str]:
    """By the name of each function, class and variable that `value` reaches. "" is its own name.

    Call it straight after loading, since source is read from the files as they are now.
    """
    return {name: short_hash(texts) for name, texts in _walked(value).texts.items()}


def used_hashes(values: Iterable[object]) -> tuple[str, str]:
    """(of all that they reach, of the code and the whole files that this is written in)

    If only the first changes, nothing was edited: a variable holds the time or a port, say.
    """
    walks = list(map(_walked, values))
    texts = [sorted(walk.texts.items()) for walk in walks]
    files = {file for walk in walks for file in walk.files if isinstance(file, str)}
    written = sorted(Path(file).read_bytes() for file in files if os.path.isfile(file))
    return short_hash(texts), short_hash([written, [walk.code for walk in walks]])


def _walked(value: object) -> "_Walk":
    try:
        found = _Walk(value, set())
        return _Walk(value, found.state) if found.state else found
    except Exception:  # users' objects can raise anything, and that must not stop a run
        return _Walk(None, {""})  # which notes nothing


def short_hash(value: object) -> str:
    return hashlib.sha256(spelling(value).encode()).hexdigest()[:16]


class _Walk:
    def __init__(self, root: object, skipped: set[str]) -> None:
        self.texts: dict[str, list[str]] = defaultdict(list)
        # Variables that the code itself changes, such as a cache. Their values say nothing of it.
        self.state: set[str] = set()
        self.files, self.code = set[object](), list[str]()  # of the user's own functions
        self._root, self._skipped, self._seen = root, skipped, dict[int, object]()
        self._note("", root)

    def _note(self, name: str, value: object) -> None:
        if name not in self._skipped and (text := self._text(value)) not in self.texts[name]:
            self.texts[name].append(text)

    def _text(self, value: Any) -> str:
        kind = type(value)
        if isinstance(value, os.PathLike | str) and _is_absolute_path(value):
            return "a path"  # files may move, and a temporary one is new each time
        is_array = not isinstance(value, type) and hasattr(kind, "tolist")
        if is_array and math.prod(getattr(value, "shape", ())) > MAX_ARRAY:
            return spelling(value.shape)
        if is_array or isinstance(value, str | bytes | Number | range | None):
            return spelling(value)
        if isinstance(value, Namespace | SimpleNamespace):
            return self._text(vars(value))
        if isinstance(value, re.Pattern):
            return spelling([value.pattern, value.flags])
        if isinstance(value, os.PathLike):
            return ascii(os.fspath(value))
        if isinstance(value, list | tuple):
            return short_hash(list(map(self._text, value)))
        if isinstance(value, set | frozenset):
            return short_hash(sorted(map(self._text, value)))
        if isinstance(value, dict):
            return self._text(list(value.items()))
        if isinstance(value, partial):
            return self._text([value.func, value.args, sorted(value.keywords.items())])
        if isinstance(value, MethodType):
            return self._text([value.__func__, value.__self__])
        if isinstance(value, property):
            return self._text(value.fget)
        if isinstance(value, ModuleType):
            return value.__name__
        named = value if isinstance(value, type) or inspect.isroutine(value) else kind
        text = str(getattr(named, "__name__", kind.__name__))
        if id(value) in self._seen:
            return text
        self._seen[id(value)] = value  # which keeps its id from being used again
        if inner := inspect.getattr_static(value, "__wrapped__", None):  # of a decorator
            text += self._text(value.__wrapped__ if isinstance(inner, property) else inner)
        if isinstance(value, staticmethod | classmethod):
            return text + self._text(value.__func__)
        is_own = _is_users(_file(named)) or value is self._root
        if isinstance(value, FunctionType) and is_own:
            return text + self._function(value)
        if isinstance(value, type) and is_own:
            self._attributes(vars(value))
            return text + self._text(value.__bases__) + _code_text(value)
        if is_own:
            slots = {n: getattr(value, n, None) for n in getattr(kind, "__slots__", ())}
            self._attributes(slots | getattr(value, "__dict__", {}))
            return text + self._text(kind)
        return text

    def _attributes(self, members: Mapping[str, object]) -> None:
        for name, value in list(members.items()):
            if not name.startswith("__") or isinstance(value, FunctionType):
                self._note(name, value)

    def _function(self, function: FunctionType) -> str:
        code, tree = function.__code__, _tree(function.__code__)
        names = list(dict.fromkeys(_names(code)))
        variables = {n: function.__globals__[n] for n in _globals(code, tree, function.__globals__)}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not set yet
                variables[name] = cell.cell_contents
        local = {*code.co_varnames, *code.co_cellvars}
        if tree:
            self.state |= set(_changed(tree, local))
            for name in _imported(tree):
                self._note(name, _source_of_module(name))
        modules = set[int]()
        pending = list(variables.items())
        for name, value in pending:
            self._note(name, value)
            if isinstance(value, ModuleType) and id(value) not in modules:
                modules.add(id(value))
                if _is_users(_file(value)):
                    self.files.add(_file(value))
                    pending += [(n, vars(value)[n]) for n in names if n in vars(value)]
        caches = set(_changed(tree, set())) if tree else set()  # a default may be one too
        defaults = [
            each.default
            for name, each in inspect.signature(function, follow_wrapped=False).parameters.items()
            if not (name in caches and isinstance(each.default, list | dict | set))
        ]
        self.files.add(_file(function))
        self.code.append(text := _code_text(code))
        return text + self._text(defaults)


def _file(value: object) -> object:
    """In which a function, a class or a module was defined."""
    if isinstance(value, FunctionType):
        return value.__globals__.get("__file__")
    if not isinstance(value, ModuleType):
        value = sys.modules.get(getattr(value, "__module__", None) or "builtins")
    about = getattr(value, "__dict__", {})
    is_built_in = about.get("__name__") in sys.builtin_module_names
    return _NOT_USERS[0] if is_built_in else about.get("__file__")


def _is_users(file: object) -> bool:
    """A notebook has no file."""
    if not isinstance(file, str):
        return True
    return not (file.startswith(_NOT_USERS) or re.search(r"(site|dist)-packages", file))


def _is_absolute_path(value: "str | os.PathLike[str]") -> bool:
    """A text counts only if it exists, since a pattern may begin with a slash too."""
    is_text = isinstance(value, str)
    return os.path.isabs(value) and (not is_text or (len(str(value)) > 2 and os.path.exists(value)))


def _tree(code: CodeType | type) -> ast.AST | None:
    if getattr(code, "co_name", "") != "<lambda>":  # whose source is the whole line that it is on
        with suppress(OSError, TypeError, SyntaxError):
            return ast.parse(textwrap.dedent(inspect.getsource(code)))
    return None


def _code_text(code: CodeType | type) -> str:
    """Without comments and layout."""
    if tree := _tree(code):
        return ast.unparse(tree)
    if isinstance(code, type):
        return ""
    constants = [_code_text(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return spelling([code.co_code, code.co_names, constants])


def _names(code: CodeType) -> Iterator[str]:
    """Of globals and of attributes."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _globals(code: CodeType, tree: ast.AST | None, namespace: Mapping[str, Any]) -> list[str]:
    names = set(_names(code))
    if "globals" in names:  # it may look up any
        names = set(namespace)
    elif tree:
        names &= {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return sorted(name for name in names if name in namespace and not name.startswith("__"))


def _changed(tree: ast.AST, local: set[str]) -> Iterator[str]:
    """The variables and attributes that the code counts up, sets again or fills."""
    for node in ast.walk(tree):
        match node:
            case ast.Global(names) | ast.Nonlocal(names):
                yield from names
                continue
            case ast.AugAssign(target) | ast.Subscript(target, ctx=ast.Store()):
                pass
            case ast.Call(ast.Attribute(target, method)) if method in _MUTATORS:
                pass
            case _:
                continue
        if isinstance(target, ast.Attribute):
            yield target.attr
        elif isinstance(target, ast.Name) and target.id not in local:
            yield target.id


def _imported(tree: ast.AST) -> Iterator[str]:
    """Inside a function, which has not run yet."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _source_of_module(name: str) -> list[bytes]:
    """All of it, if it is the user's."""
    with suppress(ValueError, ImportError, OSError):
        if (spec := find_spec(name)) and spec.has_location and _is_users(spec.origin):
            file = Path(str(spec.origin))
            files = file.parent.rglob("*.py") if spec.submodule_search_locations else [file]
            return [each.read_bytes() for each in sorted(files)]
    return []
