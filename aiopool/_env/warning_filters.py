"""Warning filters in a form that a worker can take without importing the library behind each."""

from __future__ import annotations

import builtins
import copyreg
import functools
import threading
import typing
import warnings
from collections.abc import Callable, Iterator
from typing import Any

Filter = tuple[str, Any, Any, Any, int]  # As in `warnings.filters`: action, message, category, module and line.
Portable = tuple[str, Any, tuple[tuple[str, str], ...], Any, int]  # With the module and name of each category.

# From Python 3.14, a context can have a list of its own.
in_effect: Callable[[], Any] = getattr(warnings, "_get_filters", lambda: warnings.filters)

own: list[Filter] = []  # In a worker: what its initializer added, and the imports that the caller has not made.
_adopted: set[Filter] = set()


def portable(filters: Any = None) -> list[Portable]:
    return [
        (action, message, tuple(_names(kind)), module, line)
        for action, message, kind, module, line in (in_effect() if filters is None else filters)
    ]


def _names(category: Any) -> Iterator[tuple[str, str]]:
    """A filter may have whatever ``issubclass`` takes."""
    if isinstance(category, type):
        yield _name(category)
    else:
        for part in category if type(category) is tuple else typing.get_args(category):
            yield from _names(part)


def _name(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__qualname__


class _ByName(type):
    """The metaclass of a category that stands for the classes with certain names."""

    names: frozenset[tuple[str, str]]

    def __subclasscheck__(cls, subclass: type) -> bool:
        return not cls.names.isdisjoint(map(_name, subclass.__mro__))


@functools.cache
def _category(names: tuple[tuple[str, str], ...]) -> type:
    if len(names) == 1 and names[0][0] == "builtins":
        return getattr(builtins, names[0][1])  # type: ignore[no-any-return]
    return _ByName("Category", (Warning,), {"names": frozenset(names)})


def _reduce(cls: _ByName) -> Any:
    return _category, (tuple(cls.names),)


copyreg.pickle(_ByName, _reduce)  # scikit-learn sends filters to its workers.


class _Quiet(threading.local):
    on = False


class _OnQuietThread(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return quiet.on


class _AnyWarning(Warning, metaclass=_OnQuietThread):
    pass


quiet = _Quiet()
QUIET: Filter = "ignore", None, _AnyWarning, None, 0  # It ignores every warning, but only of a thread that is `quiet`.


def adopt(theirs: list[Portable]) -> None:
    """Put the caller's filters in effect, behind our own."""
    filters = [(action, message, _category(names), module, line) for action, message, names, module, line in theirs]
    _adopted.update(filters)
    replace(own + filters)


def replace(filters: list[Filter]) -> None:
    """Put exactly these in effect. It also makes Python forget which warnings it has shown."""
    warnings.resetwarnings()
    in_effect()[:] = filters


def changed_by_job() -> bool:
    return any(entry not in _adopted and entry not in own and entry is not QUIET for entry in in_effect())
