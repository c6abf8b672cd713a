"""Notes what the caller's globals were before an initializer ran on one of its threads. See `Originals`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

from .._transport import functions, modules
from .._transport.parcel import UNSET, Originals

_Global = tuple[dict[str, Any], str]  # A module's globals, and a name.


def assigned_by(initializer: object) -> Iterator[_Global]:
    """Yield the globals that an initializer may assign, in modules whose globals travel."""
    seen: dict[int, object] = {}
    left: list[Any] = [initializer]
    while left:
        if id(value := left.pop()) in seen:
            continue
        seen[id(value)], kind = value, type(value)
        if kind is functools.partial:
            left.append(value.func)
        elif kind is MethodType or kind is staticmethod or kind is classmethod:
            left.append(value.__func__)
        elif issubclass(kind, type) and not modules.has_name(value):
            left += vars(value).values()
        elif kind is FunctionType and functions.address_of(value) is None:
            scope, code = value.__globals__, functions.examine(value.__code__)
            left += [*map(scope.get, code.reads), *functions.cell_values(value).values()]
            yield from ((scope, name) for name in code.writes)


def note(originals: Originals, names: list[_Global]) -> None:
    """Call before the initializer runs, since a worker process may be sent a job meanwhile."""
    for scope, name in names:
        originals[id(scope)] = {name: scope.get(name, UNSET)} | originals.get(id(scope), {})


def forget_unchanged(originals: Originals, names: list[_Global]) -> None:
    for scope, _ in names:
        noted = originals[id(scope)].items()
        originals[id(scope)] = {name: value for name, value in noted if scope.get(name, UNSET) is not value}
