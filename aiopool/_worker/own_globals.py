"""Keeps the globals that the initializer assigned, although each call brings a fresh copy of its module's."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

from .._transport import functions

_Scope = dict[str, Any]

_initializers_functions: list[FunctionType] = []
_homes: dict[str, tuple[_Scope, set[str]]] = {}  # By module: the initializer's scope, and the names it assigned.
lent: list[tuple[_Scope, _Scope, str, Any]] = []  # To the current job: its scope, the home, a name and its value.


def watch() -> None:
    """Call before the initializer is unpacked."""
    functions.on_copy = _initializers_functions.append


def initialize(initializer: Callable[[], object]) -> None:
    before = [(fn, dict(fn.__globals__)) for fn in _initializers_functions]
    initializer()
    for fn, old in before:
        scope = fn.__globals__
        changed = {name for name, value in scope.items() if name not in old or old[name] is not value}
        if assigned := changed | (functions.examine(fn.__code__).writes & scope.keys()):
            _homes.setdefault(scope["__name__"], (scope, set()))[1].update(assigned)
    functions.on_copy = _lend if _homes else None


def _lend(fn: FunctionType) -> None:
    scope = fn.__globals__
    home, names = _homes.get(scope["__name__"], ({}, set()))
    for name in names & home.keys():
        scope[name] = home[name]
        lent.append((scope, home, name, home[name]))


def take_back() -> None:
    """Keep what the last job assigned to those globals."""
    while lent:
        scope, home, name, value = lent.pop()
        if scope.get(name, value) is not value:
            home[name] = scope[name]
