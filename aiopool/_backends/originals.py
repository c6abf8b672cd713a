"""Keeps what an initializer assigns on the caller's threads, such as a connection, from being sent to processes.

Each of those runs the initializer itself, so it is sent that with the globals as they were before.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

from .. import _locks
from .._pickling import functions, modules
from .._pickling.pack_state import Owner

_UNSET = object()


class Originals:
    def __init__(self) -> None:
        self._lock = _locks.new()
        self._changed: dict[Owner, dict[str, Any]] = {}  # Under the lock. The first value of each, or `_UNSET`.
        self._running = 0  # Under the lock. Threads that are in the initializer.
        self._watched: dict[Owner, tuple[Mapping[str, Any], dict[str, Any]]] = {}  # Meanwhile: live, and before.

    @contextlib.contextmanager
    def noting(self, initializer: object) -> Iterator[None]:
        namespaces = dict(_copied_namespaces(initializer))
        with self._lock:
            self._watched = self._watched or {owner: (live, dict(live)) for owner, live in namespaces.items()}
            self._running += 1
        try:
            yield
        finally:
            with self._lock:
                self._running -= 1
                while self._watched and not self._running:
                    owner, (live, before) = self._watched.popitem()
                    for name, value in dict(live).items():
                        if (original := before.get(name, _UNSET)) is not value:
                            self._changed.setdefault(owner, {}).setdefault(name, original)

    def restore(self, owner: Owner, values: dict[str, Any]) -> None:
        """Amend globals or class attributes that have just been read for pickling."""
        with self._lock:
            originals = self._changed.get(owner, {})
            if owner in self._watched:
                originals = dict.fromkeys(values, _UNSET) | self._watched[owner][1] | originals
        for name in values.keys() & originals.keys():
            if originals[name] is _UNSET:
                del values[name]
            else:
                values[name] = originals[name]


def _copied_namespaces(initializer: Any) -> Iterator[tuple[Owner, Mapping[str, Any]]]:
    """Yield the globals that travel as copies, and the classes among them."""
    while isinstance(initializer, functools.partial):
        initializer = initializer.func
    values = [getattr(initializer, "__func__", initializer), type(getattr(initializer, "__self__", initializer))]
    values += functions.bound_values(values[0]) if type(values[0]) is FunctionType else ()
    scopes = [vars(sys.modules["__main__"])]
    values += scopes[0].copy().values()
    for value in values:  # It grows as we go.
        if type(value) is FunctionType and all(value.__globals__ is not scope for scope in scopes):
            if not functions.uses_own_module(value):
                scopes.append(value.__globals__)
                values += value.__globals__.copy().values()
        elif issubclass(type(value), type) and not modules.has_name(value):
            yield id(value), vars(value)
    yield from ((str(scope.get("__name__")), scope) for scope in scopes)


class Assigned:
    """The names that every worker process has said are its own. A call need not bring those."""

    def __init__(self) -> None:
        self.names: dict[Owner, set[str]] | None = None  # Replaced whole.
        self._classes: list[type] = []  # Keeps their ids from being used again.

    def report(self, by_module: dict[str, set[str]], by_class: list[tuple[type, set[str]]]) -> None:
        found: dict[Owner, set[str]] = {id(cls): names for cls, names in by_class}
        found.update(by_module.items())
        if self.names is None:
            self._classes, self.names = [cls for cls, _ in by_class], found
        else:
            self.names = {owner: names & found[owner] for owner, names in self.names.items() if owner in found}

    def leave_out(self, owner: Owner, values: dict[str, Any]) -> None:
        for name in (self.names or {}).get(owner, ()):
            values.pop(name, None)
