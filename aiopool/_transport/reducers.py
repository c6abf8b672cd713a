"""Chooses how each class's instances are pickled. The pickler asks about every object, at any depth."""

from __future__ import annotations

import enum
import functools
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from .._imports import late
from . import enums, exceptions, functions, heap, hints, identities, modules, segments, singletons, twins
from .parcel import Parcel
from .segments import Lease

Reducer = Callable[[Any, Parcel], Any]
chosen: dict[int, Reducer | None] = {}  # By a class's id, so as not to keep it alive.


def _reduce_function(fn: FunctionType, parcel: Parcel) -> Any:
    if heap.local.shared and not parcel.reply:
        twins.check(fn)
    return functions.reduce_function(fn, parcel)


def _reduce_class(cls: type, parcel: Parcel) -> Any:
    reduced = identities.reduce_class(cls, parcel)
    if heap.local.shared and reduced is NotImplemented and not parcel.reply:
        twins.check(cls)
    return reduced


def _reduce_lease(lease: Lease, parcel: Parcel) -> Any:
    return segments.held, (parcel.refer(lease),)


_FAMILIES: list[tuple[type, Reducer]] = [
    (FunctionType, _reduce_function),
    (type, _reduce_class),
    (BaseException, exceptions.reduce_exception),
    (ModuleType, modules.reduce_module),
    (ContextVar, identities.reduce_variable),
    (Lease, _reduce_lease),
    (enum.Enum, enums.reduce_member),
    *((kind, hints.reduce_hint) for kind in (*hints.KINDS, *hints.PARTS)),
    (functools.cached_property, functions.reduce_cached_property),
    (type(functools.cache(len)), functions.reduce_cached),
]


def teach(cls: type, reducer: Reducer) -> None:
    """Give one of our own classes a reducer that sees the parcel."""
    _FAMILIES.append((cls, reducer))


def address_for_job(fn: Any) -> str | None:
    """Return the name under which a job's function can go without being pickled, if there is one."""
    if type(fn) is FunctionType:
        address = functions.address_for_job(fn)
        if address is not None and heap.local.shared:
            twins.check(fn)
        return address
    if type(fn) is BuiltinFunctionType and type(fn.__self__) is ModuleType:
        return _builtin_address(fn)
    return None


@functools.lru_cache(1024)
def _builtin_address(fn: BuiltinFunctionType) -> str | None:
    found = modules.importable(fn.__module__) and getattr(sys.modules[fn.__module__], fn.__name__, None) is fn
    return f"{fn.__module__}:{fn.__name__}" if found else None


def _borrow(reducer: Callable[[Any], Any], obj: object, parcel: Parcel) -> Any:
    return reducer(obj)


def choose(cls: type) -> Reducer | None:
    reducer = next((reducer for family, reducer in _FAMILIES if issubclass(cls, family)), None)
    if "numpy" in sys.modules and issubclass(cls, getattr(sys.modules["numpy"], "ndarray", ())):
        with late:
            from .arrays import reduce_array

        reducer = reduce_array
    elif "numpy" in sys.modules and issubclass(cls, getattr(sys.modules["numpy"], "void", ())):
        with late:
            from .arrays import reduce_row

        reducer = reduce_row
    if reducer is None and cls is not BuiltinFunctionType and modules.is_standard(cls.__module__):
        with late:
            import cloudpickle  # It knows some of Python's own types. For why it is late, see `protocol.INHERITED`.

        # A metaclass can make a class unhashable.
        if type(cls).__hash__ is not None and cls in cloudpickle.Pickler.dispatch_table:
            reducer = functools.partial(_borrow, cloudpickle.Pickler.dispatch_table[cls])
    reducer = reducer or singletons.reducer_for(cls)
    chosen[id(cls)] = reducer
    weakref.finalize(cls, chosen.pop, id(cls), None).atexit = False
    return reducer
