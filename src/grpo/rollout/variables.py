"""Find the variables that users' code can reach: its globals, closures, defaults and attributes.

As for cloudpickle, a function's globals are those that it names. Nothing is inferred about what it
does with them: shared_state.py observes that.
"""

import dis
import inspect
import random
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property, partial
from itertools import repeat
from pathlib import Path
from types import CellType, CodeType
from typing import Any

import numpy as np

_LIBRARIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")]
_LIBRARIES.append(Path(__file__).parents[1])
# Those of `pip install --user`, of the system and of .pth files.
_LIBRARIES += [path for path in map(Path, sys.path) if path.name.endswith("-packages")]
# Each episode has its own, seeded. `from random import randint` is a method of the first.
_GENERATORS = [vars(module)["random"].__self__ for module in (random, np.random)]

_NOT_SLOTS = "__dict__", "__weakref__"


class Variables:
    """Some of those of a module, a class, a function or a closure's cell."""

    def __init__(self, owner: Any, prefix: str, names: set[str] | None = None) -> None:
        """`prefix` is for messages. Without `names`, it is all of them."""
        self._owner, self.prefix, self.names = owner, prefix, names

    def read(self) -> dict[str, Any]:
        if isinstance(self._owner, CellType):
            with suppress(ValueError):  # it is empty
                return {"": self._owner.cell_contents}
            return {}
        found = dict(self._owner if isinstance(self._owner, dict) else vars(self._owner))
        wanted = [name for name in found if self.names is None or name in self.names]
        return {name: found[name] for name in wanted if not name.startswith(("__", "_abc_"))}

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(self._owner, dict):
            self._owner[name] = value
        else:
            setattr(self._owner, name or "cell_contents", value)

    def __delitem__(self, name: str) -> None:
        if isinstance(self._owner, dict):
            del self._owner[name]
        else:
            delattr(self._owner, name or "cell_contents")


class Attributes:
    """Those of an object, in its dict or its slots."""

    def __init__(self, owner: Any) -> None:
        kind: Any = type(owner)
        self._owner, self._slots = owner, _slots(kind)

    def read(self) -> dict[str, Any]:
        found = dict(getattr(self._owner, "__dict__", ()))
        for name in self._slots:
            with suppress(AttributeError):
                found[name] = object.__getattribute__(self._owner, name)
        return found

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._slots:
            object.__setattr__(self._owner, name, value)
        else:
            vars(self._owner)[name] = value

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._owner, name)


class Search:
    def __init__(self, code: Iterable[Any]) -> None:
        """`code` is what the user named. Its packages count as theirs, wherever they lie."""
        modules = (getattr(getattr(each, "func", each), "__module__", "") for each in code)
        self._packages = {str(module).partition(".")[0] for module in modules}
        self.found: dict[int, Variables] = {}  # by the id of their owner

    def visit(self, code: Any) -> Iterator[tuple[str, Any]]:
        """The values that a function or a class holds, each with its name. They may be code too."""
        name = getattr(code, "__name__", type(code).__name__)
        if isinstance(code, partial):
            yield name, code.func
            yield from self._add({"arguments": (code.args, code.keywords)}, "a partial's ")
        elif isinstance(code, property):
            yield from ((name, each) for each in (code.fget, code.fset, code.fdel))
        elif isinstance(code, cached_property):
            yield name, code.func
        elif inspect.isfunction(code) and self.is_users(code.__globals__):
            yield from self._visit_function(code)
        elif inspect.isclass(code):
            for each in filter(self.is_users_class, code.__mro__):
                yield from () if issubclass(each, Enum) else self._add(each, f"{each.__name__}.")
                yield from zip(repeat(name), type.__subclasses__(each) if each is code else ())
                yield from ((name, x) for x in vars(each).values() if inspect.isroutine(x))
        elif inspect.isroutine(code) and hasattr(code, "__self__"):  # a bound method
            yield name, getattr(code, "__func__", None)
            if not any(code.__self__ is generator for generator in _GENERATORS):
                yield from self._add({"self": (code.__self__,)}, f"{name}'s ")
        if is_code(wrapped := getattr(code, "__wrapped__", None)):
            yield name, wrapped
            registry = getattr(code, "registry", {})  # of singledispatch
            yield from ((name, each) for each in registry.values())

    def is_users_class(self, kind: type) -> bool:
        module = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        return kind.__module__ not in sys.builtin_module_names and self.is_users(module)

    def is_users(self, module: dict[str, Any]) -> bool:
        package, file = module.get("__name__", "").partition(".")[0], module.get("__file__")
        if package in sys.stdlib_module_names:
            return False
        if package in self._packages:
            return True
        paths = [file] if file else list(module.get("__path__", ()))
        return not any(Path(x).is_relative_to(library) for x in paths for library in _LIBRARIES)

    def _visit_function(self, function: Any) -> Iterator[tuple[str, Any]]:
        used, name = list(_instructions(function.__code__)), function.__name__
        names = {each.argval for each in used if each.opcode in dis.hasname}  # attributes too
        own = {each.argval for each in used if each.opname.endswith(("_GLOBAL", "_NAME"))}
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        closure = [Variables(cell, "") for cell in function.__closure__ or ()]
        yield from self._add(function.__globals__, "", own)
        yield from (pair for variable, cell in cells for pair in self._add(cell, variable))
        yield from self._add(function, f"{name}.")
        defaults = function.__defaults__, function.__kwdefaults__
        yield from self._add({"defaults": defaults}, f"{name}'s ") if any(defaults) else ()
        imported = (sys.modules.get(part) for name in names for part in (name, name.split(".")[0]))
        modules = [*map(function.__globals__.get, own), *imported]
        modules += [value for cell in closure for value in cell.read().values()]
        for module in modules:  # it grows by their submodules
            if inspect.ismodule(module) and self.is_users(vars(module)):
                yield from self._add(vars(module), f"{module.__name__}.", names)
                inner = filter(inspect.ismodule, map(vars(module).get, names))
                modules += [each for each in inner if not any(each is x for x in modules)]

    def _add(self, owner: Any, prefix: str, names: Any = None) -> Iterator[tuple[str, Any]]:
        earlier = self.found[id(owner)].read() if id(owner) in self.found else {}
        variables = self.found.setdefault(
            id(owner), Variables(owner, prefix, None if names is None else set())
        )
        if names is not None:
            variables.names = (variables.names or set()) | names
        for name, value in variables.read().items():
            if name not in earlier:
                yield variables.prefix + name, value


def is_code(value: Any) -> bool:
    is_plain = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    return is_plain or isinstance(value, partial | property | cached_property)


@cache
def _slots(kind: Any) -> list[str]:
    members = [pair for each in kind.__mro__ for pair in vars(each).items()]
    return [k for k, x in members if inspect.ismemberdescriptor(x) and k not in _NOT_SLOTS]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _instructions(inner)
