"""Keep users' variables the same in the trainer and in the workers, which are forks of it.

A worker gets the trainer's changes before each call, and the trainer gets the worker's afterwards.
So a reward reads what a tool wrote, and a tool what a callback wrote, as in one process.

Every object that can change has a key, the same in all processes, and is changed in place. So what
has two names keeps them.
"""

import argparse
import asyncio
import copy
import io
import os
import pickle
import sqlite3
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count
from operator import is_
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from grpo.rollout.variables import Search, Variables, is_code

# Of a variable as the run starts. A larger one is too slow to compare at every call.
MAX_ITEMS, MAX_BYTES = 50_000, 2**20
_SCALARS = {str, bytes, int, float, complex, bool, type(None), range}
_CONTAINERS = (dict, list, set, deque)
_ABSENT, _LOCAL = object(), ...  # the second stands for a value that cannot be pickled

Key = tuple[int, int]  # (the process that first saw the object, a number)


class Node(NamedTuple):
    """One object, as it was at a snapshot."""

    object: Any
    name: str  # of a variable that reaches it
    content: Any  # a shallow copy: a dict or a list. For a library's object, its pickle.
    children: list[tuple[str, Any]]


Snapshot = dict[Key, Node]


class Changes(NamedTuple):
    """The names of variables."""

    made: list[str]
    lost: list[str]  # their change could not be copied, or met another


class SharedState:
    def __init__(self, code: list[Any], constants: Iterable[Any]) -> None:
        """Call it before the fork, which keeps every id. `constants` are then never copied."""
        self.search, self._constants = Search(code), {id(each): each for each in constants}
        self.unshared: dict[
            int, tuple[str, Any]
        ] = {}  # with their names. Each process has its own.
        self.exported: dict[int, tuple[Any, ...]] = {}  # in a worker: a token, by the object's id
        self.find_exported: Callable[..., Any] = lambda *token: None
        self._originals: dict[int, int] = {}  # the ids of constants that were replaced
        self._objects: dict[Key, Any] = {}
        self._keys: dict[int, Key] = {}  # by id
        self._numbers, self._latest = count(), Snapshot()
        self._roots = [each for each in code if not is_code(each)]
        pending = [(getattr(each, "__name__", "it"), each) for each in code]
        while pending:
            pending += self._look_through(*pending.pop())
        self._roots += self.search.found.values()

    def snapshot(self) -> Snapshot:
        """All that the variables reach now. A node that has not changed is the same object."""
        found, pending = Snapshot(), [("", root) for root in self._roots]
        while pending:
            name, value = pending.pop()
            if (key := self._key_of(value)) not in found:
                node, content = self._latest.get(key), self._content(value)
                if node is None or node.object is not value or not _is_same(node.content, content):
                    node = Node(value, name, content, list(self._children(value, name, content)))
                found[key] = node
                pending += node.children
        # The other side may still name what has just gone.
        self._objects = {key: node.object for key, node in (self._latest | found).items()}
        self._keys = {id(each): key for key, each in self._objects.items()}
        self._latest = found
        return found

    def changes(self, before: Snapshot, after: Snapshot, with_base: bool) -> list[Any]:
        """For another process's `merge`. With the base, they can meet that one's own."""
        found = []
        for key, node in after.items():
            if (old := before.get(key)) is not node:
                base = old.content if old and with_base else None
                contents = self._dump_content(base), self._dump_content(node.content)
                found.append(
                    (key, self._name(old, node), old is None, self._shell(node), *contents)
                )
        return found

    def merge(self, changes: list[Any]) -> Changes:
        """Change our objects as another process changed its own."""
        result = Changes([], [])
        for key, _, _, shell, _, _ in changes:
            if key not in self._objects:
                with suppress(Exception):  # what names it is then lost
                    self._adopt(key, self._from_shell(shell))
        for key, name, is_new, _, base, data in changes:
            try:
                live, new = self._objects[key], self.loads(data)
                old = self._content(live) if base is None else self.loads(base)
                is_whole = self._merge(key, live, old, new)
            except Exception:  # users' classes have a say in pickling
                is_whole = False
            result.made.extend([name] * (is_whole and not is_new))
            result.lost.extend([name] * (not is_whole))
        return result

    def _substitute(self, old: Any, new: Any) -> None:
        """In every variable and container that holds it."""
        for node in self._latest.values():
            if isinstance(node.content, dict | list) and not isinstance(node.object, set):
                items = (
                    node.content
                    if isinstance(node.content, dict)
                    else dict(enumerate(node.content))
                )
                for key in [key for key, value in items.items() if value is old]:
                    _writable(node.object)[key] = new

    def replace_constant(self, old: Any, new: Any) -> None:
        """In a worker. To the other processes, `new` is `old`."""
        self._substitute(old, new)
        self._constants[id(old)] = self._constants[id(new)] = new
        self._originals[id(new)] = id(old)

    def dumps(self, value: Any, by_key: bool = False, file: io.BytesIO | None = None) -> bytes:
        """`by_key`: objects that can change are named, and not copied."""

        def token(each: Any) -> Any:
            if id(each) in self._constants and type(each) not in _SCALARS:
                return self._originals.get(id(each), id(each))
            if by_key and each is not value and id(each) in self._keys:
                return ["key", self._keys[id(each)]]
            return self.exported.get(id(each)) or getattr(type(each), "token_of", _none)(each)

        file = file or io.BytesIO()
        pickler = type("Pickler", (pickle.Pickler,), {"persistent_id": staticmethod(token)})
        pickler(file).dump(value)
        return file.getvalue()

    def try_dumps(self, value: Any, by_key: bool = False, file: io.BytesIO | None = None) -> bytes:
        """Empty if it cannot be pickled."""
        with suppress(Exception):
            return self.dumps(value, by_key, file)
        return b""

    def loads(self, data: bytes) -> Any:
        def find(token: Any) -> Any:
            if isinstance(token, int):
                return self._constants[token]
            return (
                self._objects[token[1]] if isinstance(token, list) else self.find_exported(*token)
            )

        unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(find)})
        return unpickler(io.BytesIO(data)).load()

    def _look_through(self, name: str, value: Any) -> list[tuple[str, Any]]:
        """Note what in a variable cannot be shared. The result is the variables of code in it."""
        pending, seen, items, code = [(name, value)], set[int](), 0, list[tuple[str, Any]]()
        while pending and items <= MAX_ITEMS:
            label, each = pending.pop()
            if type(each) in _SCALARS or id(each) in seen or id(each) in self._constants:
                continue
            seen.add(id(each))
            if is_code(each):
                self._constants[id(each)] = each
                code += self.search.visit(each)
            elif isinstance(each, tuple | frozenset) or self._is_open(each):
                content = list(each) if isinstance(each, tuple | frozenset) else self._content(each)
                pending += [*_named(each, label, content), (label, type(each))]
                items += len(content)
            elif _is_lock(each) or not self._pickle(each, _SmallFile()):
                self._constants[id(each)], self.unshared[id(each)] = each, (label, each)
            else:
                pending.append((label, type(each)))
        if items > MAX_ITEMS:
            self._constants[id(value)], self.unshared[id(value)] = value, (name, value)
        return code

    def _is_open(self, value: Any) -> bool:
        """Whether we compare what it holds item by item."""
        kind = type(value)
        if issubclass(kind, (*_CONTAINERS, Variables, SimpleNamespace, argparse.Namespace)):
            return True
        is_plain = kind.__reduce_ex__ is object.__reduce_ex__ and "__dict__" in dir(kind)
        return is_plain and not _is_value(kind) and self.search.is_users_class(kind)

    def _content(self, value: Any) -> Any:
        if isinstance(value, Variables):
            return value.read()
        if isinstance(value, _CONTAINERS):
            return dict(value) if isinstance(value, dict) else list(value)
        return dict(vars(value)) if self._is_open(value) else self._pickle(value)

    def _pickle(self, value: Any, file: io.BytesIO | None = None) -> bytes:
        if not isinstance(value, sqlite3.Connection):
            return self.try_dumps(value, file=file)
        with suppress(sqlite3.Error):  # it is closed or empty, or belongs to another thread
            if sqlite3.Cursor(value).execute("pragma journal_mode").fetchone()[0] == "memory":
                value.commit()  # or the content may lack what an open transaction wrote
                return self.try_dumps(value.serialize(), file=file)
        return b""

    def _children(self, owner: Any, name: str, content: Any) -> Iterator[tuple[str, Any]]:
        """Those that can change."""
        for label, each in () if isinstance(content, bytes) else _named(owner, name, content):
            kind = type(each)
            if kind in _SCALARS or id(each) in self._constants or id(each) in self.exported:
                continue
            if issubclass(kind, tuple | frozenset):
                yield from self._children(each, label, list(each))
            elif not (hasattr(kind, "token_of") or is_code(each) or _is_value(kind)):
                yield label, each

    def _key_of(self, value: Any) -> Key:
        if id(value) not in self._keys:
            self._adopt((os.getpid(), next(self._numbers)), value)
        return self._keys[id(value)]

    def _adopt(self, key: Key, value: Any) -> None:
        self._objects[key], self._keys[id(value)] = value, key

    def _dump_content(self, content: Any) -> bytes | None:
        """An entry that cannot be pickled does not keep the others from arriving."""
        if isinstance(content, dict):
            content = {k: x if self._travels(x) else _LOCAL for k, x in content.items()}
        return None if content is None else self.try_dumps(content, by_key=True)

    def _travels(self, value: Any) -> bool:
        node = self._latest.get(self._keys.get(id(value), (0, 0)))
        if node or type(value) in _SCALARS:
            return not node or node.content != b""
        return bool(self.try_dumps([value], by_key=True))

    def _name(self, old: Node | None, node: Node) -> str:
        if not (old and isinstance(node.object, Variables)):
            return node.name
        names = [
            k for k in node.content | old.content if node.content.get(k) is not old.content.get(k)
        ]
        return node.object.prefix + min(names, default="")

    def _shell(self, node: Node) -> bytes:
        """From which a process that lacks the object can make it, if only empty."""
        if isinstance(node.content, bytes):
            return self.try_dumps(("pickle", node.content))
        if not isinstance(node.object, _CONTAINERS):
            return self.try_dumps(("class", type(node.object)))
        (empty := copy.copy(node.object)).clear()
        return self.try_dumps(("empty", empty))

    def _from_shell(self, shell: bytes) -> Any:
        kind, value = self.loads(shell)
        return (
            self.loads(value)
            if kind == "pickle"
            else value.__new__(value)
            if kind == "class"
            else value
        )

    def _merge(self, key: Key, live: Any, old: Any, new: Any) -> bool:
        """Change `live` as `old` became `new`. False if some of that, or of its own, is lost."""
        now, target = self._content(live), _writable(live)
        if isinstance(new, bytes):
            if new != now:
                self._overwrite(key, live, self.loads(new))
            return now == old
        if isinstance(new, dict):
            changed = [k for k in old | new if not _equal(old.get(k, _ABSENT), new.get(k, _ABSENT))]
            for name in changed:
                if name in new and new[name] is not _LOCAL:
                    target[name] = new[name]
                elif name in now and name not in new:
                    del target[name]
            return not any(
                new.get(name) is _LOCAL
                or not _equal(now.get(name, _ABSENT), old.get(name, _ABSENT))
                for name in changed
            )
        if isinstance(live, set):
            live -= set(old) - set(new)
            live |= set(new) - set(old)
        elif _equal(tuple(new[: len(old)]), tuple(old)):
            live.extend(new[len(old) :])
        else:
            live.clear()
            live.extend(new)
            return _equal(tuple(now), tuple(old))
        return True

    def _overwrite(self, key: Key, live: Any, new: Any) -> None:
        """A library's object."""
        if isinstance(live, sqlite3.Connection):
            live.deserialize(new)
        elif isinstance(live, np.ndarray) and live.shape == new.shape:
            live[...] = new
        elif hasattr(live, "__setstate__") and len(parts := new.__reduce_ex__(4)) > 2 and parts[2]:
            live.__setstate__(parts[2])
        else:
            self._substitute(live, new)
            self._adopt(key, new)


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_BYTES:
            raise OverflowError
        return super().write(data)


def _named(owner: Any, name: str, content: Any) -> list[tuple[str, Any]]:
    if isinstance(owner, Variables):
        return [(owner.prefix + key, value) for key, value in content.items()]
    return [(name, value) for value in (content.values() if isinstance(content, dict) else content)]


def _writable(value: Any) -> Any:
    return (
        value if isinstance(value, (*_CONTAINERS, Variables)) else getattr(value, "__dict__", None)
    )


def _is_lock(value: Any) -> bool:
    """Those of asyncio can be pickled, but a copy would exclude nobody."""
    return isinstance(value, asyncio.Lock | asyncio.Semaphore)


def _is_value(kind: Any) -> bool:
    """Whether it has a hash of its content, and so does not change, as a path or a date."""
    return bool(kind.__hash__) and kind.__eq__ is not object.__eq__


def _is_same(old: Any, new: Any) -> bool:
    """Whether two shallow copies hold the very same objects."""
    if isinstance(old, bytes) or len(old) != len(new):
        return isinstance(old, bytes) and old == new
    are_dicts = isinstance(old, dict)
    return all(map(is_, old, new)) and (not are_dicts or all(map(is_, old.values(), new.values())))


def _equal(one: Any, other: Any) -> bool:
    """Objects that can change are equal only if they are one."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_equal, one, other))
    return _is_value(type(one)) and bool(one == other or (one != one and other != other))


def _none(_: Any) -> None:
    return None
