"""Chooses how each class's instances are pickled. The pickler asks about every object, at any depth."""

from __future__ import annotations

import copyreg
import enum
import functools
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from .._imports import late
from .._shm import heap, segments
from .._shm.segments import Lease
from . import (
    caches,
    enums,
    exceptions,
    functions,
    hints,
    identities,
    instances,
    markers,
    modules,
    shared_globals,
    stateful,
)
from .pack_state import PackState

Reducer = Callable[[Any, PackState], Any]
chosen: dict[int, Reducer | None] = {}  # By a class's id, so as not to keep it alive.


def _reduce_function(fn: FunctionType, packing: PackState) -> Any:
    if heap.local.shared and not packing.reply:
        shared_globals.check(fn)
    return functions.reduce_function(fn, packing)


def _reduce_class(cls: type, packing: PackState) -> Any:
    reduced = identities.reduce_class(cls, packing)
    if heap.local.shared and reduced is NotImplemented and not packing.reply:
        shared_globals.check(cls)
    return reduced


def _reduce_cached(wrapper: Any, packing: PackState) -> Any:
    if wrapper is functions.at_address:  # Every function in a pickle brings it.
        return NotImplemented
    if heap.local.shared and not packing.reply:
        shared_globals.check_cache(wrapper)
    return caches.reduce_cached(wrapper, packing)


_BY_BASE_CLASS: list[tuple[type, Reducer]] = [
    (FunctionType, _reduce_function),
    (type, _reduce_class),
    (BaseException, exceptions.reduce_exception),
    (ModuleType, modules.reduce_module),
    (ContextVar, identities.reduce_variable),
    (Lease, lambda lease, packing: (segments.held, (packing.refer(lease),))),
    (enum.Enum, enums.reduce_member),
    *((kind, hints.reduce_hint) for kind in (*hints.KINDS, *hints.PARTS)),
    # Before Python 3.12 it holds a lock, which cannot be pickled.
    (functools.cached_property, lambda value, packing: (type(value), (value.func,), {"attrname": value.attrname})),
    (functions.CACHE_WRAPPER, _reduce_cached),
]


def teach(cls: type, reducer: Reducer) -> None:
    """Give one of our own classes a reducer that is given the `PackState` too."""
    _BY_BASE_CLASS.append((cls, reducer))


def address_for_job(fn: Any) -> str | None:
    """Return the name under which a job's function can go without being pickled, if there is one."""
    if type(fn) is FunctionType:
        address = functions.address_for_job(fn)
        if address is not None and heap.local.shared:
            shared_globals.check(fn)
        return address
    if type(fn) is BuiltinFunctionType and type(fn.__self__) is ModuleType:
        return _builtin_address(fn)
    return None


@functools.lru_cache(1024)
def _builtin_address(fn: BuiltinFunctionType) -> str | None:
    found = modules.importable(fn.__module__) and getattr(sys.modules[fn.__module__], fn.__name__, None) is fn
    return f"{fn.__module__}:{fn.__name__}" if found else None


def _first_of(first: Reducer, second: Reducer, obj: object, packing: PackState) -> Any:
    reduced = first(obj, packing)
    return second(obj, packing) if reduced is NotImplemented else reduced


def _registered(obj: object, packing: PackState) -> Any:
    """Use what ``copyreg.pickle`` was told, which can be at any time."""
    reducer = copyreg.dispatch_table.get(type(obj))
    return NotImplemented if reducer is None else reducer(obj)


def choose(cls: type) -> Reducer | None:
    hashable = type(cls).__hash__ is not None  # A metaclass can see to it that a class is not.
    options = [markers.reducer_for(cls), stateful.reducer_for(cls)]
    options.append(next((reducer for base, reducer in _BY_BASE_CLASS if issubclass(cls, base)), None))
    if not any(options[2:]) and cls is not BuiltinFunctionType and modules.is_standard(cls.__module__):
        with late:
            import cloudpickle  # It knows some of Python's own types. For why it is late, see `protocol.INHERITED`.

        if hashable and cls in cloudpickle.Pickler.dispatch_table:
            theirs = cloudpickle.Pickler.dispatch_table[cls]
            options.append(lambda obj, packing: theirs(obj))
    if not any(options):
        options.append(instances.reducer_for(cls))
    if any(options) and hashable and cls not in (FunctionType, type) and stateful.name_of(cls) not in stateful.FOREIGN:
        options.insert(0, _registered)
    reducer = None
    for option in filter(None, reversed(options)):
        reducer = option if reducer is None else functools.partial(_first_of, option, reducer)
    chosen[id(cls)] = reducer
    weakref.finalize(cls, chosen.pop, id(cls), None).atexit = False
    return reducer
