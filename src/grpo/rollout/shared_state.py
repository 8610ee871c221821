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
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cache
from itertools import count
from numbers import Number
from operator import is_
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from grpo.rollout.variables import Attributes, Search, Variables, is_code

# Of one variable's value. A larger one is too slow to compare at every call.
MAX_OBJECTS, MAX_ITEMS, MAX_BYTES = 5_000, 100_000, 2**20
_SCALARS = {str, bytes, int, float, complex, bool, type(None), range}
_CONTAINERS = (dict, list, set, deque)
_ABSENT, _LOCAL = object(), ...  # the second stands for a value that stays in its process

Key = tuple[int, int]  # (the process that first saw the object, a number)


class Node(NamedTuple):
    """One object, as it was at a snapshot."""

    object: Any
    name: str  # of a variable that reaches it
    content: Any  # a shallow copy, as a dict or a list; a library's object's pickle; b"" if local
    children: list[tuple[str, Any]]


Snapshot = dict[Key, Node]


class Edit(NamedTuple):
    key: Key
    name: str
    is_new: bool
    shell: bytes  # from which a process that lacks the object can make an empty one
    base: bytes | None  # its content before
    content: bytes


class Changes(NamedTuple):
    """The names of variables."""

    made: list[str]
    lost: list[str]  # their change could not be copied, or met another


class SharedState:
    def __init__(self, code: list[Any], constants: Iterable[Any]) -> None:
        """Call it before the fork, which keeps every id. `constants` are then never copied."""
        self.search, self._constants = Search(code), {id(each): each for each in constants}
        self.unshared: list[tuple[str, Any]] = []  # with their names. Each process has its own.
        self.exported: dict[int, tuple[Any, ...]] = {}  # in a worker: a token, by the object's id
        self.find_exported: Callable[..., Any] = lambda *token: None
        self._originals: dict[int, int] = {}  # the ids of constants that were replaced
        self._objects: dict[Key, Any] = {}
        self._keys: dict[int, Key] = {}  # by id
        self._local: set[Key] = set()  # made since the fork, and not copied
        self._numbers, self._latest = count(), Snapshot()
        self._is_open_class = cache(self._has_plain_attributes)
        pending = [(getattr(each, "__name__", "it"), each) for each in code]
        while pending:
            pending += self._look_through(*pending.pop())
        roots = [each for each in code if id(each) not in self._constants]
        self._roots = [*roots, *self.search.found.values()]

    def snapshot(self) -> Snapshot:
        """All that the variables reach now. A node that has not changed is the same object."""
        found, pending = Snapshot(), [("", root) for root in self._roots]
        while pending:
            name, value = pending.pop()
            if (key := self._key_of(value)) not in found:
                node = self._latest.get(key)
                content = b"" if key in self._local else self._content(value)
                if node is None or node.object is not value or not _is_same(node.content, content):
                    node = Node(value, name, content, list(self._children(value, name, content)))
                found[key] = node
                pending += node.children
        # The other side may still name what has just gone.
        self._objects = {key: node.object for key, node in (self._latest | found).items()}
        self._keys = {id(each): key for key, each in self._objects.items()}
        earlier, self._latest = self._latest, found
        self._local &= self._objects.keys()
        if earlier and self._mark_local(earlier):
            self._latest = earlier | {key: found[key] for key in self._local & found.keys()}
            return self.snapshot()
        return found

    def changes(self, before: Snapshot, after: Snapshot, with_base: bool) -> list[Edit]:
        """For another process's `merge`. With their base, they can meet that one's own."""
        found = []
        for key, node in after.items():
            if (old := before.get(key)) is not node and key not in self._local:
                base = self._dump_content(old.content) if old and with_base else None
                content, shell = self._dump_content(node.content), self._shell(node)
                found.append(Edit(key, _name_of(old, node), not old, shell, base, content))
        return found

    def merge(self, changes: list[Edit]) -> Changes:
        """Change our objects as another process changed its own."""
        result = Changes([], [])
        for change in changes:
            if change.key not in self._objects:
                with suppress(Exception):  # what names it is then lost
                    self._adopt(change.key, self._from_shell(change.shell))

        def order(change: Edit) -> tuple[bool, bool]:
            """An object must have its attributes before it is hashed."""
            return not change.is_new, isinstance(self._objects.get(change.key), _CONTAINERS)

        backwards = changes[::-1]  # the sort is stable
        for change in sorted(backwards, key=order):
            try:
                live, new = self._objects[change.key], self.loads(change.content)
                old = self._content(live) if change.base is None else self.loads(change.base)
                is_whole = self._merge(change.key, live, old, new)
            except Exception:  # users' classes have a say in pickling
                is_whole = False
            result.made.extend([change.name] * (is_whole and not change.is_new))
            result.lost.extend([change.name] * (not is_whole))
        return result

    def can_replace(self, value: Any) -> bool:
        """Not in a tuple, as default arguments are."""
        return not any(_is_in_a_tuple(value, node.content) for node in self._latest.values())

    def replace_constant(self, old: Any, new: Any) -> None:
        """In a worker. To the other processes, `new` is `old`."""
        self._substitute(old, new)
        self._constants[id(old)] = self._constants[id(new)] = new
        self._originals[id(new)] = id(old)

    def dumps(self, value: Any, by_key: bool = False, file: io.BytesIO | None = None) -> bytes:
        """`by_key`: objects that can change are named, and not copied."""

        def token(each: Any) -> Any:
            if type(each) in _SCALARS:
                return None
            if id(each) in self._constants:
                return self._originals.get(id(each), id(each))
            if by_key and each is not value and id(each) in self._keys:
                return ["key", self._keys[id(each)]]
            token_of = getattr(type(each), "token_of", None)
            return token_of(each) if token_of else self.exported.get(id(each))

        _Pickler(file := file or io.BytesIO(), token).dump(value)
        return file.getvalue()

    def try_dumps(self, value: Any, by_key: bool = False, file: io.BytesIO | None = None) -> bytes:
        """Empty if it cannot be pickled."""
        with suppress(Exception):
            return self.dumps(value, by_key, file)
        return b""

    def loads(self, data: bytes) -> Any:
        return _Unpickler(io.BytesIO(data), self._find).load()

    def _find(self, token: Any) -> Any:
        if isinstance(token, int):
            return self._constants[token]
        return self._objects[token[1]] if isinstance(token, list) else self.find_exported(*token)

    def _look_through(self, name: str, value: Any) -> list[tuple[str, Any]]:
        """Note what in a variable cannot be shared. The result is the variables of code in it."""
        pending, seen, code = [value], dict[int, Any](), list[tuple[str, Any]]()
        objects = items = 0
        while pending and objects <= MAX_OBJECTS and items <= MAX_ITEMS:
            each = pending.pop()
            if type(each) in _SCALARS or id(each) in seen or id(each) in self._constants:
                continue
            seen[id(each)] = each
            if is_code(each):
                self._constants[id(each)] = each
                code += self.search.visit(each)
            elif isinstance(each, tuple | frozenset):
                pending += [*each, type(each)]
                items += len(each)
            elif self._is_open(each):
                content = _held_by(each, self._content(each))
                pending += [*content, type(each)]
                pending += [each.default_factory] if isinstance(each, defaultdict) else []
                objects, items = objects + 1, items + len(content)
            elif _is_lock(each) or not self._pickle(each, _SmallFile()):
                self._keep_apart(name, each)
            else:
                pending.append(type(each))
        if objects > MAX_OBJECTS or items > MAX_ITEMS:
            self._keep_apart(name, value)
        return code

    def _keep_apart(self, name: str, value: Any) -> None:
        self._constants[id(value)] = value
        self.unshared.append((name, value))

    def _mark_local(self, earlier: Snapshot) -> bool:
        """A new object that cannot be copied whole, such as a client, stays in its process."""
        nodes, before = self._latest, len(self._local)
        changed = [node for key, node in nodes.items() if earlier.get(key, node) is not node]
        for _, child in (pair for node in changed for pair in node.children):
            keys = [key] if (key := self._keys[id(child)]) not in earlier else []
            reached = set(keys)
            for own in keys:
                if own[0] != os.getpid() or own in self._local:
                    continue
                node = nodes[own]
                is_whole = node.content != b"" and not isinstance(node.object, sqlite3.Connection)
                is_whole = is_whole and self._shell(node) and self._holds_no_local(node)
                if not is_whole or len(keys) > MAX_OBJECTS:
                    self._local.add(key)
                    break
                inner = {self._keys[id(each)] for _, each in node.children}
                keys += (new := [each for each in inner - reached if each not in earlier])
                reached.update(new)
        return len(self._local) > before

    def _holds_no_local(self, node: Node) -> bool:
        return isinstance(node.content, bytes) or bool(self.try_dumps(node.content, by_key=True))

    def _is_open(self, value: Any) -> bool:
        """Whether we compare what it holds item by item."""
        kind: Any = type(value)
        return self._is_open_class(kind)

    def _has_plain_attributes(self, kind: Any) -> bool:
        if issubclass(kind, (*_CONTAINERS, Variables, SimpleNamespace, argparse.Namespace)):
            return True
        is_plain = (
            kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
        )
        is_plain &= not issubclass(kind, (*_SCALARS, tuple, frozenset, io.IOBase))
        return is_plain and self.search.is_users_class(kind)

    def _content(self, value: Any) -> Any:
        if isinstance(value, dict):
            content = dict(value.items())
            content.pop("__builtins__", None)  # which `eval` adds to its namespace
            return content
        if isinstance(value, _CONTAINERS):
            return list(value)
        return _writable(value).read() if self._is_open(value) else self._pickle(value)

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
        if isinstance(owner, Variables):
            held = [(owner.prefix + key, value) for key, value in content.items()]
        else:
            held = [(name, each) for each in _held_by(owner, content)]
        for label, each in held:
            kind = type(each)
            if kind in _SCALARS or id(each) in self._constants or id(each) in self.exported:
                continue
            if issubclass(kind, tuple | frozenset):
                yield from self._children(None, label, list(each))
            elif not (hasattr(kind, "token_of") or is_code(each) or self._is_value(each)):
                yield label, each

    def _is_value(self, value: Any) -> bool:
        """A library's object with a hash of its content does not change, as a path or a date."""
        kind: Any = type(value)
        has_own_hash = bool(kind.__hash__) and kind.__eq__ is not object.__eq__
        return issubclass(kind, Enum) or (has_own_hash and not self._is_open(value))

    def _key_of(self, value: Any) -> Key:
        if id(value) not in self._keys:
            self._adopt((os.getpid(), next(self._numbers)), value)
        return self._keys[id(value)]

    def _adopt(self, key: Key, value: Any) -> None:
        self._objects[key], self._keys[id(value)] = value, key

    def _dump_content(self, content: Any) -> bytes:
        """An entry that stays here does not keep the others from arriving."""
        if isinstance(content, dict):
            content = {k: _LOCAL if self._is_local(x) else x for k, x in content.items()}
        return self.try_dumps(content, by_key=True)

    def _is_local(self, value: Any) -> bool:
        if type(value) in _SCALARS or value is _ABSENT:
            return False
        if key := self._keys.get(id(value)):
            return key in self._local
        return not self.try_dumps([value], by_key=True)

    def _shell(self, node: Node) -> bytes:
        if isinstance(node.content, bytes):
            return self.try_dumps(("pickle", node.content))
        if not isinstance(node.object, _CONTAINERS):
            return self.try_dumps(("class", type(node.object)))
        (empty := copy.copy(node.object)).clear()
        return self.try_dumps(("empty", empty))

    def _from_shell(self, shell: bytes) -> Any:
        kind, value = self.loads(shell)
        if kind == "class":
            return value.__new__(value)
        return self.loads(value) if kind == "pickle" else value

    def _merge(self, key: Key, live: Any, old: Any, new: Any) -> bool:
        """Change `live` as `old` became `new`. False if some of that, or of its own, is lost."""
        now = self._content(live)
        if isinstance(new, bytes):
            return (new == now or self._overwrite(key, live, self.loads(new))) and now == old
        if isinstance(new, dict):
            return self._merge_entries(_writable(live), now, old, new)
        if isinstance(live, set):
            removed = set(old) - set(new)
            is_whole = removed <= live
            live -= removed
            live |= set(new) - set(old)
            return is_whole
        if self._equal(tuple(new[: len(old)]), tuple(old)):
            live.extend(new[len(old) :])
            return True
        live.clear()
        live.extend(new)
        return self._equal(tuple(now), tuple(old))

    def _merge_entries(self, target: Any, now: Any, old: Any, new: Any) -> bool:
        is_whole = True
        for name in old | new:
            ours, before, theirs = (each.get(name, _ABSENT) for each in (now, old, new))
            if self._equal(before, theirs) or self._is_local(ours):
                continue
            if theirs is _LOCAL:
                is_whole = False
            elif before is _ABSENT and type(ours) is type(theirs) is list:  # as by setdefault
                ours.extend(theirs)
            else:
                # Equal numbers may be two counts, of which one is lost.
                agree = self._equal(ours, theirs) and not isinstance(theirs, Number)
                is_whole &= agree or self._equal(ours, before)
                if theirs is not _ABSENT:
                    target[name] = theirs
                elif ours is not _ABSENT:
                    del target[name]
        if isinstance(target, dict) and list(now) == list(old) and list(target) != list(new):
            for name in [name for name in new if name in target]:
                target[name] = target.pop(name)
        return is_whole

    def _overwrite(self, key: Key, live: Any, new: Any) -> bool:
        """A library's object. False if some name for it cannot be reached."""
        if isinstance(live, sqlite3.Connection):
            live.deserialize(new)
        elif isinstance(live, np.ndarray) and live.shape == new.shape:
            live[...] = new
        elif isinstance(live, np.random.Generator):
            live.bit_generator.state = new.bit_generator.state
        elif state := self._only_state_differs(live, new):
            live.__setstate__(state)
        else:
            self._substitute(live, new)
            self._adopt(key, new)
            return self.can_replace(live)
        return True

    def _only_state_differs(self, live: Any, new: Any) -> Any:
        """If so, the new one's, as pickle would set it."""
        ours, theirs = (each.__reduce_ex__(4) for each in (live, new))
        is_alike = hasattr(live, "__setstate__") and self.dumps(ours[:2]) == self.dumps(theirs[:2])
        return theirs[2] if is_alike and theirs[2:] else None

    def _substitute(self, old: Any, new: Any) -> None:
        """In every variable and container that holds it."""
        for node in self._latest.values():
            if not (isinstance(node.content, bytes) or isinstance(node.object, set)):
                is_dict = isinstance(node.content, dict)
                for key, value in node.content.items() if is_dict else enumerate(node.content):
                    if value is old:
                        _writable(node.object)[key] = new

    def _equal(self, one: Any, other: Any) -> bool:
        """Objects that can change are equal only if they are one."""
        if one is other or type(one) is not type(other):
            return one is other
        if isinstance(one, tuple):
            return len(one) == len(other) and all(map(self._equal, one, other))
        return self._is_value(one) and bool(one == other or (one != one and other != other))


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, token: Callable[[Any], Any]) -> None:
        self._token = token
        super().__init__(file)

    def persistent_id(self, value: Any) -> Any:
        return self._token(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, find: Callable[[Any], Any]) -> None:
        self._find = find
        super().__init__(file)

    def persistent_load(self, token: Any) -> Any:
        return self._find(token)


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > MAX_BYTES:
            raise OverflowError
        return super().write(data)


def _held_by(owner: Any, content: Any) -> list[Any]:
    if isinstance(content, bytes):
        return []
    # A subclass of a container may have attributes too.
    attributes = getattr(owner, "__dict__", None) if isinstance(owner, _CONTAINERS) else None
    own = [attributes] if attributes else []
    return [*content, *(content.values() if isinstance(content, dict) else ()), *own]


def _name_of(old: Node | None, node: Node) -> str:
    if not (old and isinstance(node.object, Variables)):
        return node.name
    now, before = node.content, old.content
    return node.object.prefix + min(
        (k for k in now | before if now.get(k) is not before.get(k)), default=""
    )


def _writable(value: Any) -> Any:
    return value if isinstance(value, (*_CONTAINERS, Variables)) else Attributes(value)


def _is_in_a_tuple(value: Any, content: Any) -> bool:
    tuples = [each for each in _held_by(None, content) if type(each) is tuple]
    return any(any(x is value for x in each) or _is_in_a_tuple(value, each) for each in tuples)


def _is_lock(value: Any) -> bool:
    """Those of asyncio can be pickled, but a copy would exclude nobody."""
    return isinstance(value, asyncio.Lock | asyncio.Semaphore)


def _is_same(old: Any, new: Any) -> bool:
    """Whether two shallow copies hold the very same objects."""
    if isinstance(old, bytes) or isinstance(new, bytes) or len(old) != len(new):
        return isinstance(old, bytes) and old == new
    are_dicts = isinstance(old, dict)
    return all(map(is_, old, new)) and (not are_dicts or all(map(is_, old.values(), new.values())))
