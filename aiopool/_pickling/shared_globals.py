"""Refuses a function that names a shared array which the caller has put among an importable module's globals.

A worker notices for itself when a job touches an array that an import made. But one that is assigned afterwards
exists only here, and Python announces no assignment, so the names that the application's code reads are looked up.
"""

from __future__ import annotations

import functools
import gc
import importlib.util
import itertools
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from .._imports import late
from . import functions, modules

_MOST_INSPECTED = 256  # Values within one global, on every call.
_HOLDERS = SimpleNamespace, functools.partial, MethodType, functions.CACHE_WRAPPER
_CODE = FunctionType, type, ModuleType
_Place = tuple[Mapping[str, Any], str, str]  # A namespace, a name in it, and what to call the namespace.
_places: dict[object, tuple[object, list[_Place]]] = {}  # By ids, with what keeps those from being used again.
_sharers: set[str] = set()  # Packages that have made a shared array. They count as the application's code.
modules.on_forget.append(_places.clear)


def note_sharer(module: object) -> None:
    if (package := str(module).partition(".")[0]) not in _sharers and not modules.is_builtin(package):
        _sharers.add(package)
        _places.clear()


def _in_application(module: object) -> bool:
    return str(module).partition(".")[0] in _sharers or not modules.is_library(str(module))


def check(subject: FunctionType | type) -> None:
    """Raise if a function or class names a shared array in a module that a worker imports for itself."""
    entry = _places.get(id(subject)) or _find_places(subject)
    for namespace, name, label in entry[1]:
        if id(type(value := namespace.get(name))) not in functions.LEAVES and _holds_shared(value):
            raise TypeError(
                f"{subject.__qualname__} names the shared array {label}.{name}, but a worker imports that module "
                "and would not have the same array there. Pass the array as an argument"
            )


def check_cache(wrapper: Any) -> None:
    """Raise if a cached function has returned a shared array, as each worker would call it again and make its own."""
    if wrapper.cache_info().currsize and _holds_shared(wrapper):
        raise TypeError(
            f"the cache of {wrapper.__wrapped__!r} holds a shared array, but each worker has a cache of its own and "
            "would not have the same array there. Pass the array as an argument"
        )


def _find_places(subject: FunctionType | type) -> tuple[object, list[_Place]]:
    owner: Any = subject
    key: object = id(subject)
    if type(subject) is FunctionType and functions.address_of(subject) is None:  # There may be many alike.
        cells = [cell for cell in functions.cell_values(subject).values() if type(cell) in (FunctionType, ModuleType)]
        owner = [part.__code__ if type(part) is FunctionType else part for part in (subject, *cells)]
        key = id(subject.__globals__), *map(id, owner)
    return _places.get(key) or modules.remember(_places, key, (owner, list(_reached(subject, frozenset(), set()))))


def _reached(value: Any, attributes: frozenset[str], seen: set[object]) -> Iterator[_Place]:
    """Yield the places that a value's code reads. ``attributes`` are the names in the code that led to it."""
    kind = type(value)
    if (mark := (id(value), attributes if kind is ModuleType else None)) in seen:
        return
    seen.add(mark)
    places: list[_Place] = []
    further: list[Any] = []
    if kind is FunctionType:
        further = [cell for cell in functions.cell_values(value).values() if type(cell) in (FunctionType, ModuleType)]
        if _in_application(home := value.__globals__.get("__name__")):
            code, scope = functions.examine(value.__code__), value.__globals__
            attributes = code.attributes
            for name in code.imports:
                if not name.startswith(".") or scope.get("__package__"):
                    further.append(sys.modules.get(importlib.util.resolve_name(name, scope.get("__package__"))))
            if functions.uses_own_module(value):
                places = [(scope, name, str(home)) for name in code.reads]
            else:  # The pickler will come to its other globals.
                further += [module for module in map(scope.get, code.reads) if type(module) is ModuleType]
    elif kind is ModuleType:
        if _in_application(value.__name__) and modules.importable(value.__name__):
            places = [(vars(value), name, value.__name__) for name in sorted(attributes)]
    elif issubclass(kind, type):
        if _in_application(value.__module__) and modules.has_name(value):
            places, further = [(vars(value), name, value.__qualname__) for name in vars(value)], [*value.__bases__]
    elif _in_application(kind.__module__):
        further = [kind]
    elif callable(value) or hasattr(kind, "__get__"):  # A method, property, partial or cache.
        further = [part for part in gc.get_referents(value) if type(part) is FunctionType]
    for place in places:
        further.append(found := place[0].get(place[1]))
        if not issubclass(type(found), _CODE) and not place[1].startswith("__"):
            yield place
    for part in further:
        yield from _reached(part, attributes, seen)


def _holds_shared(value: object) -> bool:
    ndarray = sys.modules["numpy"].ndarray
    values: list[Any] = [value]
    for item in values:  # It grows as we go.
        kind, inner = type(item), None  # Unlike isinstance, `type` wakes no lazy proxy.
        if id(kind) in functions.LEAVES or issubclass(kind, _CODE):
            continue
        if issubclass(kind, ndarray):
            if item.base is not None and _is_shared(item):
                return True
        elif issubclass(kind, (dict, list, tuple, deque)):
            inner = dict.values(item) if issubclass(kind, dict) else item
        elif issubclass(kind, _HOLDERS) or _in_application(kind.__module__):
            inner = gc.get_referents(item)
        if inner is not None:
            values += itertools.islice(inner, _MOST_INSPECTED - len(values))
    return False


def _is_shared(array: Any) -> bool:
    with late:
        from .arrays import shared_lease

    return shared_lease(array) is not None
