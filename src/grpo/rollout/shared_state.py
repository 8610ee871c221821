"""Keep users' variables the same in the trainer and in the workers, which are forks of it.

These are the globals, closure variables and attributes that tools, environments and agents name.
A worker gets the trainer's values before each call, and the trainer gets its changes afterwards.
So a reward reads what a tool wrote, and a tool what a callback wrote, as in one process.
"""

import inspect
import io
import pickle
import sqlite3
import sys
import sysconfig
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import Path
from types import CellType, CodeType
from typing import Any

MAX_BYTES = 2**20  # of a variable as the run starts. A larger one is too slow to compare each time.
NOT_COPIED = b""
_LIBRARIES: tuple[str | Path, ...] = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
    Path(__file__).parents[1],
)
_ABSENT: Any = object()

Key = tuple[int, str]  # (the id of its owner, its name)
Snapshot = dict[Key, bytes]


def reference(*token: Any) -> Any:
    """Stands in a pickle for an object that is not copied. `SharedState.loads` looks it up."""
    raise NotImplementedError


@dataclass
class Changes:
    overwritten: list[str]  # variables that were changed other than by adding to a list or a set
    lost: list[str]  # those whose change could not be copied, or met another


class SharedState:
    def __init__(self, code: Iterable[Any], constants: Iterable[Any]) -> None:
        """Call it before the fork, which keeps every id. `constants` are then never copied."""
        self._known = {id(each): each for each in constants}
        self._owners: dict[int, tuple[Any, set[str] | None]] = {}  # None: all its attributes
        self._labels: dict[int, str] = {}
        self._packages = {_package(each) for each in code} - sys.stdlib_module_names
        self._files: list[io.IOBase] = []
        self._databases: dict[int, sqlite3.Connection] = {}  # those in memory, by id
        self.unshared: dict[Key, str] = {}  # each process has its own; with a name to warn of
        self.exported: dict[int, tuple[Any, ...]] = {}  # in a worker: tokens, by the object's id
        self.find_exported: Callable[..., Any] = reference
        self._is_searching = True
        for each in code:
            self._search(each)
        self._is_searching = False

    def replacements(self, replace: Callable[[Any], Any]) -> Callable[[], None]:
        """Variables for which `replace` gives a value are not copied. The result assigns those."""
        values = dict(self._variables())
        new = {id(value): replace(value) for value in values.values()}
        replaced = {key: each for key, value in values.items() if (each := new[id(value)])}
        self.unshared |= dict.fromkeys(replaced, "")

        def assign() -> None:
            for (owner, name), value in replaced.items():
                _assign(self._owners[owner][0], name, value)

        return assign

    def snapshot(self) -> Snapshot:
        for file in self._files:  # or a fork would lose what is buffered, or write it again
            with suppress(OSError, ValueError):
                file.flush()
        variables = ((key, value) for key, value in self._variables() if key not in self.unshared)
        return {key: self._dump_variable(value) for key, value in variables}

    def merge(self, before: Snapshot, after: Snapshot) -> Changes:
        """Change our variables as another process changed its own, in place where possible."""
        changes, done = Changes([], []), set[int]()
        for key, data in after.items():
            owner, merger = self._owners[key[0]][0], _Merger(self._dump_variable, done)
            try:
                live = _namespace(owner).get(key[1], _ABSENT)
                base = self.loads(before[key]) if before.get(key) else _ABSENT
                if (new := merger.merged(live, base, self.loads(data))) is not live:
                    _assign(owner, key[1], new)
            except Exception:  # users' classes have a say in pickling
                changes.lost.append(self._label(key))
            else:
                changes.overwritten += [self._label(key)] * merger.overwrote
                changes.lost += [self._label(key)] * merger.conflicted
        return changes

    def dumps(self, value: Any, file: io.BytesIO | None = None) -> bytes:
        file = file or io.BytesIO()
        _Pickler(file, self._reduce).dump(value)
        return file.getvalue()

    def try_dumps(self, value: Any, file: io.BytesIO | None = None) -> bytes:
        try:
            return self.dumps(value, file)
        except Exception:
            return NOT_COPIED

    def loads(self, data: bytes) -> Any:
        return _Unpickler(io.BytesIO(data), self._find).load()

    def _dump_variable(self, value: Any, file: io.BytesIO | None = None) -> bytes:
        with suppress(sqlite3.Error):
            if id(value) in self._databases:
                value.commit()  # or the content may lack what an open transaction wrote
                value = _Database(value.serialize())
        return self.try_dumps(value, file)

    def _find(self, *token: Any) -> Any:
        return self.find_exported(*token) if token[1:] else self._known[token[0]]

    def _reduce(self, value: Any) -> Any:
        if value is reference:
            return NotImplemented
        if self._is_searching and (inspect.isfunction(value) or self._is_users_class(value)):
            self._search(value)
        if token := self.exported.get(id(value)) or (id(value) in self._known and (id(value),)):
            return reference, token
        return NotImplemented

    def _search(self, code: Any) -> None:
        """Find the variables that a function, a class or an object can reach."""
        if id(code) in self._known:
            return
        self._known[id(code)] = code
        name = getattr(code, "__name__", type(code).__name__)
        if isinstance(code, partial):
            self._search(code.func)
            self._own({"arguments": (code.args, code.keywords)}, "a partial's ")
        elif inspect.ismethod(code):
            self._search(code.__func__)
            self._own({"self": code.__self__}, f"{name}'s ")
        elif inspect.isfunction(code) and self._is_users(code.__globals__):
            names = set(_names(code.__code__))
            self._own(code.__globals__, "", names)
            modules = [*map(code.__globals__.get, names), *map(sys.modules.get, names)]
            for variable, cell in zip(
                code.__code__.co_freevars, code.__closure__ or (), strict=True
            ):
                self._own(cell, variable)
                modules += _namespace(cell).values()
            for module in filter(inspect.ismodule, modules):
                if self._is_users(vars(module)):
                    self._own(vars(module), f"{module.__name__}.", names)
            self._own({"defaults": (code.__defaults__, code.__kwdefaults__)}, f"{name}'s ")
            self._own(code, f"{name}.")
        elif self._is_users_class(kind := code if inspect.isclass(code) else type(code)):
            for each in filter(self._is_users_class, kind.__mro__):
                self._search(each)
            self._own(code, f"{name}.")
        if wrapped := inspect.getattr_static(code, "__wrapped__", None):
            self._search(code.__wrapped__ if inspect.ismemberdescriptor(wrapped) else wrapped)

    def _own(self, owner: Any, label: str, names: set[str] | None = None) -> None:
        earlier = self._owners.get(id(owner), (owner, set[str]()))[1]
        if earlier is None:
            return
        self._owners[id(owner)] = owner, None if names is None else earlier | names
        self._labels.setdefault(id(owner), label)
        for name, value in list(_namespace(owner).items()):
            if name not in earlier and (names is None or name in names):
                self._consider((id(owner), name), value)

    def _consider(self, key: Key, value: Any) -> None:
        is_container = isinstance(value, dict | list | set | tuple | deque | Enum)
        is_object = self._is_users_class(type(value)) and hasattr(value, "__dict__")
        if isinstance(value, sqlite3.Connection) and _is_in_memory(value):
            self._databases[id(value)] = value
        if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
            self._files.append(value)
            self._known[id(value)] = value
        elif isinstance(value, property):
            self._known[id(value)] = value
            self._search(value.fget)
        elif inspect.ismodule(value) or _is_code(value) or (is_object and not is_container):
            self._search(value)
        elif not (key[1].startswith("__") or self._dump_variable(value, _SmallFile())):
            self.unshared[key] = self._label(key)

    def _variables(self) -> Iterator[tuple[Key, Any]]:
        for index, (owner, names) in self._owners.items():
            for name, value in list(_namespace(owner).items()):
                if (names is None or name in names) and not name.startswith(("__", "_abc_")):
                    yield (index, name), value

    def _label(self, key: Key) -> str:
        return self._labels[key[0]] + key[1]

    def _is_users_class(self, value: Any) -> bool:
        if not inspect.isclass(value) or value.__module__ in sys.builtin_module_names:
            return False
        return self._is_users(getattr(sys.modules.get(value.__module__), "__dict__", {}))

    def _is_users(self, module: dict[str, Any]) -> bool:
        package, file = module.get("__name__", "").partition(".")[0], module.get("__file__")
        if package in self._packages or not file:
            return package not in sys.stdlib_module_names
        return not any(map(Path(file).is_relative_to, _LIBRARIES))


class _Merger:
    """A three-way merge of one variable."""

    def __init__(self, dumps: Callable[[Any], bytes], done: set[int]) -> None:
        """`done` has the objects that are merged already, through another variable."""
        self._dumps, self._done = dumps, done
        self.overwrote = self.conflicted = False

    def merged(self, live: Any, base: Any, new: Any) -> Any:
        """`live`, with what changed from `base` to `new`."""
        if id(live) in self._done or self._same(base, new):
            return live
        kind = type(new)
        if type(live) is kind is type(base):
            if issubclass(kind, dict | list | deque | set):
                self._done.add(id(live))
                self._in_place(live, base, new)
                return live
            if kind is tuple and len(live) == len(base) == len(new):
                return tuple(map(self.merged, live, base, new))
        if kind is _Database:
            live.commit()
            self._overwrite(_Database(live.serialize()), base)
            live.deserialize(new)
            return live
        self._overwrite(live, base)
        return new

    def _in_place(self, live: Any, base: Any, new: Any) -> None:
        if isinstance(live, dict):
            for key in base.keys() - new.keys():
                self._overwrite(live.pop(key, _ABSENT), base[key])
            for key, value in new.items():
                live[key] = self.merged(live.get(key, _ABSENT), base.get(key, _ABSENT), value)
        elif isinstance(live, set):
            self.overwrote |= bool(base - new)
            live -= base - new
            live |= new - base
        elif self._same(list(new)[: len(base)], list(base)):
            live.extend(list(new)[len(base) :])
        else:
            self._overwrite(live, base)
            kept = defaultdict(list)  # an item that is unchanged may have other names too
            for item in live:
                kept[self._dumps(item)].append(item)
            items = [(kept[self._dumps(item)] or [item]).pop(0) for item in new]
            live.clear()
            live.extend(items)

    def _overwrite(self, live: Any, base: Any) -> None:
        self.overwrote = True
        self.conflicted |= not self._same(live, base)

    def _same(self, one: Any, other: Any) -> bool:
        """Equal containers may pickle differently, and arrays have no plain `==`."""
        if one is _ABSENT or other is _ABSENT or type(one) is not type(other):
            return one is other
        if type(one) in (list, tuple, deque):
            return len(one) == len(other) and all(map(self._same, one, other))
        if issubclass(type(one), dict):
            return one.keys() == other.keys() and all(self._same(one[k], other[k]) for k in one)
        return (
            bool(one == other)
            if type(one) in (str, set)
            else self._dumps(one) == self._dumps(other)
        )


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, reduce: Callable[[Any], Any]) -> None:
        super().__init__(file)
        self.reducer_override = reduce  # type: ignore[method-assign]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, find: Callable[..., Any]) -> None:
        super().__init__(file)
        self._find = find

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._find if found is reference else found


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_BYTES:
            raise OverflowError
        return super().write(data)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


def _is_code(value: Any) -> bool:
    return inspect.isroutine(value) or inspect.isclass(value) or isinstance(value, partial)


def _package(code: Any) -> str:
    return str(getattr(getattr(code, "func", code), "__module__", "")).partition(".")[0]


def _namespace(owner: Any) -> Any:
    if not isinstance(owner, CellType):
        return owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
    with suppress(ValueError):  # it is empty
        return {"": owner.cell_contents}
    return {}


def _assign(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, CellType | type):
        setattr(owner, name or "cell_contents", value)
    else:
        _namespace(owner)[name] = value


def _is_in_memory(database: sqlite3.Connection) -> bool:
    with suppress(sqlite3.Error):  # it is closed, or belongs to another thread
        return bool(
            sqlite3.Cursor(database).execute("pragma journal_mode").fetchone()[0] == "memory"
        )
    return False


class _Database(bytes):
    """The content of an SQLite database in memory."""
