"""Refuses a function that would see a worker's own twin of a shared array, made when it imported the module."""

from __future__ import annotations

import builtins
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from . import functions

_Place = tuple[Mapping[str, Any], str, str]  # A namespace, a name in it, and how to call that in an error.
_LOOKED_INTO = 64  # The largest container whose items are checked on every call.
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})


def check(subject: FunctionType | type) -> None:
    """Raise if a function or class that a worker imports can reach a shared array through module globals."""
    for namespace, name, label in _places(subject.__code__ if isinstance(subject, FunctionType) else None, subject):
        value = namespace.get(name)
        if type(value) not in _ATOMS and any(map(_is_shared, _with_items(value))):
            raise TypeError(
                f"{subject.__qualname__} names the shared array {label}, but a worker imports that module "
                "and would have an array of its own there. Pass the array as an argument"
            )


def _with_items(value: Any) -> Iterable[Any]:
    items = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
    if len(items) > _LOOKED_INTO:
        return (value,)
    return value, *(items.values() if isinstance(items, Mapping) else items)


def _is_shared(value: object) -> bool:
    if not isinstance(value, sys.modules["numpy"].ndarray):
        return False
    from .arrays import shared_lease

    return shared_lease(value) is not None


_plans: dict[int, tuple[object, list[_Place]]] = {}


def _places(code: object, subject: FunctionType | type) -> list[_Place]:
    """Return the data that the subject and the user's code behind it name. Closures of one code share a plan."""
    key = code or subject
    entry = _plans.get(id(key))
    if entry is None:
        if len(_plans) >= 4096:
            _plans.clear()
        package = str(subject.__module__).partition(".")[0]
        own = isinstance(subject, FunctionType) or _is_users(subject.__module__, "")
        entry = _plans[id(key)] = key, list(_walk(subject, package, set())) if own else []
    return entry[1]


@functools.cache
def _is_users(module: str, package: str) -> bool:
    top = str(module).partition(".")[0]
    if top in sys.stdlib_module_names or top == "aiopool":
        return False
    return top == package or "-packages" not in str(getattr(sys.modules.get(module), "__file__", None) or "-packages")


def _walk(subject: Any, package: str, seen: set[int]) -> Iterator[_Place]:
    if id(subject) in seen or not _is_users(subject.__module__, package):
        return
    seen.add(id(subject))
    if isinstance(subject, type):
        yield from _scan(vars(subject), list(vars(subject)), subject.__qualname__, frozenset(), package, seen)
        return
    code, scope = functions.examine(subject.__code__), subject.__globals__
    names = [name for name in code.reads if name in scope or name not in vars(builtins)]
    yield from _scan(scope, names, subject.__module__, code.attributes, package, seen)
    if functions.address_of(subject) and (subject.__defaults__ or subject.__kwdefaults__):
        defaults = {"": [*(subject.__defaults__ or ()), *(subject.__kwdefaults__ or {}).values()]}
        yield defaults, "", f"in the defaults of {subject.__qualname__}"


def _scan(
    namespace: Mapping[str, Any], names: list[str], owner: str, attributes: frozenset[str], package: str, seen: set[int]
) -> Iterator[_Place]:
    for name in names:
        value = namespace.get(name)
        if isinstance(value, staticmethod | classmethod):
            value = value.__func__
        if isinstance(value, FunctionType | type):
            yield from _walk(value, package, seen)
            if isinstance(wrapped := vars(value).get("__wrapped__"), FunctionType):
                yield from _walk(wrapped, package, seen)
        elif isinstance(value, ModuleType):
            if _is_users(value.__name__, package):
                mentioned = [attribute for attribute in attributes if attribute in vars(value)]
                yield from _scan(vars(value), mentioned, value.__name__, attributes - {name}, package, seen)
        elif not name.startswith("__"):
            yield namespace, name, f"{owner}.{name}"
