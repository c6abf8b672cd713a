"""Keeps the globals that the initializer assigned, although each call brings a fresh copy of its module's."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from .._pickling import copies, functions

_Scope = dict[str, Any]

_initializers_functions: list[FunctionType] = []
_assigned: dict[str, tuple[_Scope, set[str]]] = {}  # By module: the initializer's scope, and the names it assigned.
lent: list[tuple[_Scope, _Scope, str, Any]] = []  # The current job's scope, the initializer's, a name and its value.


class _Builtins(dict[str, Any]):
    """The builtins of one of the initializer's scopes, to which we can add."""

    def __missing__(self, name: str) -> Any:
        return vars(builtins)[name]


def watch() -> None:
    """Call before the initializer is unpacked."""
    functions.on_copy, functions.new_builtins = _initializers_functions.append, lambda: _Builtins(vars(builtins))


def initialize(initializer: Callable[[], object]) -> dict[str, set[str]]:
    """Run the initializer, and return the globals that it assigned, by module."""
    functions.new_builtins = lambda: builtins
    codes = [(fn.__globals__, functions.examine(fn.__code__)) for fn in _initializers_functions]
    # `count = 0` leaves no trace where it was 0 already. So such names wait among the builtins, where reading
    # still finds them, and one that is back among the globals has been assigned.
    waiting = [(scope, name) for scope, code in codes for name in code.writes & scope.keys()]
    for scope, name in waiting:
        if name in scope and not any(code.dynamic or name in code.deletes for at, code in codes if at is scope):
            scope["__builtins__"][name] = scope.pop(name)
    before = [(scope, dict(scope)) for scope, _ in codes]
    initializer()
    for scope, old in before:
        if assigned := {name for name, value in scope.items() if name not in old or old[name] is not value}:
            _assigned.setdefault(scope["__name__"], (scope, set()))[1].update(assigned)
    functions.on_copy = _adopt if _assigned else None
    return {module: names for module, (_, names) in _assigned.items()}


def _adopt(fn: FunctionType) -> None:
    """Give a function that has just arrived the initializer's values of those globals."""
    _lend(fn.__globals__)
    copies.repeat_for_snapshot(functools.partial(_lend, fn.__globals__))


def _lend(scope: _Scope) -> None:
    source, names = _assigned.get(scope["__name__"], ({}, set()))
    for name in names & source.keys():
        scope[name] = source[name]
        lent.append((scope, source, name, source[name]))


def take_back() -> None:
    """Keep what the last job assigned to those globals."""
    while lent:
        scope, source, name, value = lent.pop()
        if scope.get(name, value) is not value:
            source[name] = scope[name]
