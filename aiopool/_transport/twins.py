"""Refuses a function that would see a worker's own twin of a shared array, made when it imported the module."""

from __future__ import annotations

import builtins
import functools
import importlib.util
import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from .._imports import late
from . import functions, modules

_LOOKED_AT = 64  # How many items of a container are checked on every call.
_DEPTH = 2  # Of containers and objects inside each other.
_ATOMS = frozenset(map(id, (type(None), bool, int, float, complex, str, bytes, FunctionType, type, ModuleType)))
_CACHE_SIZE = 4096


class _Bound(NamedTuple):
    """Stands in for a namespace whose one value is a function's defaults and closure."""

    fn: Any

    def get(self, name: str) -> list[Any]:
        return functions.bound_values(self.fn)


_Place = tuple[Mapping[str, Any] | _Bound, str, str]  # A namespace, a name in it, and how to call that in an error.
_plans: dict[object, tuple[object, list[_Place]]] = {}


def check(subject: FunctionType | type) -> None:
    """Raise if a function or class can reach a shared array through the globals of a module that a worker imports."""
    entry = _plans.get(id(subject)) or _plan(subject)
    for namespace, name, label in entry[1]:
        value = namespace.get(name)
        if id(type(value)) not in _ATOMS and _holds_shared(value, _DEPTH):
            raise TypeError(
                f"{subject.__qualname__} names the shared array {label}, but a worker imports that module "
                "and would have an array of its own there. Pass the array as an argument"
            )


def _holds_shared(value: Any, depth: int) -> bool:
    items: Iterable[Any]
    kind = type(value)  # Unlike isinstance, this wakes no lazy proxy.
    if issubclass(kind, sys.modules["numpy"].ndarray):
        return value.base is not None and _is_shared(value)
    if not depth:
        return False
    if issubclass(kind, dict):
        items = dict.values(value)
    elif issubclass(kind, (list, tuple, deque)):
        items = value
    elif kind is functools.partial:
        items = *value.args, *value.keywords.values()
    elif kind is MethodType:
        items = (value.__self__,)
    elif kind is SimpleNamespace or not modules.is_library(kind.__module__) or _may_share(kind.__module__):
        items = _attributes(value)
    else:
        return False
    for item in list(itertools.islice(items, _LOOKED_AT)):
        if id(type(item)) not in _ATOMS and _holds_shared(item, depth - 1):
            return True
    return False


def _is_shared(array: Any) -> bool:
    with late:
        from .arrays import shared_lease

    return shared_lease(array) is not None


def _attributes(value: object) -> Iterable[Any]:
    slots = [slot for slot in vars(type(value)).values() if type(slot) is MemberDescriptorType]
    return *getattr(value, "__dict__", {}).values(), *(getattr(value, slot.__name__, None) for slot in slots)


@functools.cache
def _may_share(module: str) -> bool:
    """Return whether an installed module is an application that imports aiopool."""
    values = list(getattr(sys.modules.get(module), "__dict__", {}).values())
    homes = [value.__name__ for value in values if type(value) is ModuleType]
    homes += [str(value.__module__) for value in values if type(value) is FunctionType]
    return not module.startswith("aiopool.") and any(home.partition(".")[0] == "aiopool" for home in homes)


def _plan(subject: FunctionType | type) -> tuple[object, list[_Place]]:
    """Find the data that the subject and the user's code behind it name. Closures of one code share a plan."""
    owner: object = subject
    key: object = id(subject)
    named = isinstance(subject, type) or functions.address_of(subject) is not None
    if not named and isinstance(subject, FunctionType):
        cells = functions.cell_values(subject).values() if subject.__closure__ else ()
        owner = subject.__code__
        key = id(owner), id(subject.__globals__), *[cell for cell in cells if type(cell) is ModuleType]
    entry = _plans.get(key)
    if entry is None:
        if len(_plans) >= _CACHE_SIZE:
            _plans.clear()
        module = str(subject.__module__)
        top = module.partition(".")[0]
        own = (isinstance(subject, FunctionType) or _may_share(module)) and not modules.is_builtin(top)
        survey = _Survey(top if own else "")
        places = survey.walk(subject) if named or not isinstance(subject, FunctionType) else survey.walk_copied(subject)
        entry = _plans[key] = owner, list(places)
    return entry


class _Survey:
    """A walk over the user's code, which leaves out every library but ``package``."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._seen: set[object] = set()

    def _is_users(self, module: object) -> bool:
        return str(module).partition(".")[0] == self._package or not modules.is_library(str(module))

    def walk_copied(self, fn: FunctionType) -> Iterator[_Place]:
        """Walk a function that travels with copies of its closure, and perhaps of its globals."""
        code, own = functions.examine(fn.__code__), functions.uses_own_module(fn)
        if own:
            yield from self._globals(fn)
        copied = [*functions.cell_values(fn).values(), *(() if own else map(fn.__globals__.get, code.reads))]
        for module in [*copied, *_imported(fn)]:
            if type(module) is ModuleType:
                yield from self._module(module, code.attributes)

    def walk(self, value: Any) -> Iterator[_Place]:
        """Walk something that the worker gets from its own import."""
        kind = type(value)
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        inner: Iterable[Any]
        if issubclass(kind, type):
            if not self._is_users(value.__module__):
                return
            yield from self._scan(vars(value), list(vars(value)), value.__qualname__, frozenset())
            inner = value.__bases__
        elif kind is FunctionType:
            cells = functions.cell_values(value).values()
            inner = [*(cell for cell in cells if type(cell) is FunctionType), vars(value).get("__wrapped__")]
            if self._is_users(value.__globals__.get("__name__")):
                yield from self.walk_copied(value)
                if any(id(type(item)) not in _ATOMS for item in _Bound(value).get("")):
                    yield _Bound(value), "", f"in the defaults or closure of {value.__qualname__}"
        else:
            parts = next((parts for wrapper, parts in _WRAPPERS if issubclass(kind, wrapper)), ())
            inner = [getattr(value, part) for part in parts] or [kind]
        for part in inner:
            yield from self.walk(part)

    def _globals(self, fn: FunctionType) -> Iterator[_Place]:
        code, scope = functions.examine(fn.__code__), fn.__globals__
        if self._is_users(scope["__name__"]):
            names = [name for name in code.reads if name in scope or name not in vars(builtins)]
            yield from self._scan(scope, names, scope["__name__"], code.attributes)

    def _module(self, module: ModuleType, attributes: frozenset[str]) -> Iterator[_Place]:
        name = module.__name__
        if (name, attributes) not in self._seen and self._is_users(name) and modules.importable(name):
            self._seen.add((name, attributes))
            yield from self._scan(vars(module), sorted(attributes & vars(module).keys()), name, attributes)

    def _scan(
        self, namespace: Mapping[str, Any], names: list[str], owner: str, attributes: frozenset[str]
    ) -> Iterator[_Place]:
        for name in names:
            value: Any = namespace.get(name)
            if issubclass(type(value), ModuleType):
                yield from self._module(value, attributes)
                continue
            yield from self.walk(value)
            if not name.startswith("__") and not issubclass(type(value), (FunctionType, type)):
                yield namespace, name, f"{owner}.{name}"


_WRAPPERS: list[tuple[type, tuple[str, ...]]] = [
    (staticmethod, ("__func__",)),
    (classmethod, ("__func__",)),
    (MethodType, ("__func__", "__self__")),
    (property, ("fget", "fset")),
    (functools.partial, ("func",)),
    (functools.cached_property, ("func",)),
    (type(functools.cache(len)), ("__wrapped__",)),
]


def _imported(fn: FunctionType) -> Iterator[ModuleType | None]:
    """Yield the modules that a function imports as it runs, where this process has them too."""
    for name in functions.examine(fn.__code__).imports:
        try:
            yield sys.modules.get(importlib.util.resolve_name(name, fn.__globals__.get("__package__")))
        except ImportError:  # The job will say so itself.
            pass
