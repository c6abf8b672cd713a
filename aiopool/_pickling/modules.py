"""Tells which modules a worker can import by name, and imports them there."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType, ModuleType
from typing import Any, TypeVar

from .._imports import late

K = TypeVar("K")
V = TypeVar("V")
Token = tuple[bytes, int]  # The process that made it, and a serial number.

CACHE_SIZE = 4096  # Entries. A guess at more functions than a program sends.
_verdicts: dict[str, tuple[ModuleType, bool]] = {}  # By name: the module, and whether it is importable.

# A worker process replaces this, to keep imports off the clock of a job's timeout.
importing: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext

on_forget: list[Callable[[], object]] = []  # Each drops something that was worked out from what `importable` said.
_registry_seen: set[str] = set()  # cloudpickle's registry of modules to pickle by value, as we last saw it.
_registered_by_us: set[str] = set()

_serials = itertools.count()
process = os.urandom(8)  # Tells this process from every other, on any machine.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: globals().update(process=os.urandom(8)))


def new_token() -> Token:
    """Return a name for an object that no other object gets, in this process or any other."""
    return process, next(_serials)


def remember(cache: dict[K, V], key: K, value: V) -> V:
    """Store a value and return it. A full cache starts again."""
    if len(cache) >= CACHE_SIZE:
        cache.clear()
    cache[key] = value
    return value


def in_worker() -> bool:
    """Return whether this is one of a pool's own worker processes."""
    return importing is not contextlib.nullcontext


def calling_frame() -> FrameType | None:
    """Return the frame that has called our caller. ``inspect`` could tell, but importing it slows a worker's start."""
    return sys._getframe(1).f_back


def importable(name: Any) -> bool:
    """Return whether importing ``name`` in a worker gives the module that it names here."""
    module = sys.modules.get(name) if isinstance(name, str) else None
    if module is None:
        return isinstance(name, str) and _load_alias(name) and importable(name)
    known, verdict = _verdicts.get(name, (None, False))
    if known is not module:
        by_value = name in _registry_seen and name not in _registered_by_us
        verdict = name not in ("__main__", "__mp_main__") and not by_value and _findable(name, module)
        _verdicts[name] = module, verdict
        if not verdict and name != "__main__" and getattr(module, "__name__", None) == name:
            with late:
                import cloudpickle

            registry = cloudpickle.list_registry_pickle_by_value()
            if not any(f"{name}.".startswith(f"{entry}.") for entry in registry):
                _registered_by_us.add(name)
                _registry_seen.add(name)
                cloudpickle.register_pickle_by_value(module)  # For its classes.
    return verdict


def follow_registry() -> None:
    """Notice calls of ``cloudpickle.register_pickle_by_value`` and of its opposite."""
    if (module := sys.modules.get("cloudpickle.cloudpickle")) is not None:
        # Its public accessor makes a copy. The set is missing while another thread imports the module.
        registry = getattr(module, "_PICKLE_BY_VALUE_MODULES", _registry_seen)
        if registry != _registry_seen:
            registry = registry.copy()
            _registered_by_us.intersection_update(registry)
            _registry_seen.intersection_update(registry)
            _registry_seen.update(registry)
            forget()


def _load_alias(name: str) -> bool:
    """Import a submodule that a library names as a value's home but loads lazily, such as ``numpy.rec``."""
    package = name.rpartition(".")[0]
    if package in sys.modules and is_library(package):
        with late, contextlib.suppress(ImportError):
            importlib.import_module(name)
    return sys.modules.get(name) is not None


def _findable(name: str, module: ModuleType) -> bool:
    if name.partition(".")[0] == "aiopool":
        return True  # Without looking: a worker that has no descriptor left must still be able to say so.
    package, _, _ = name.rpartition(".")
    if package and not importable(package):
        return False
    if package and (is_standard(package) or getattr(getattr(module, "__spec__", None), "name", name) != name):
        return True  # It may be an alias that no finder knows, as collections.abc is.
    file = getattr(module, "__dict__", {}).get("__file__")
    if package and not (isinstance(file, str) and file.endswith(".py")):
        return True  # An extension or an alias, which its package sets up.
    path = getattr(sys.modules[package], "__path__", None) if package else None
    if package and path is None:
        return True
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path)) is not None:
            return not spec.has_location or file is None or spec.origin == file or bool(package)
    return False


def forget() -> None:
    """Judge every module afresh, after a reload or a change to the search path or to cloudpickle's registry."""
    _verdicts.clear()
    is_library.cache_clear()
    for clear in on_forget:
        clear()


def load(name: str) -> ModuleType:
    if (module := sys.modules.get(name)) is not None:
        return module
    with importing():
        return importlib.import_module(name)


def is_standard(name: object) -> bool:
    """Return whether a module is part of Python."""
    return str(name).partition(".")[0] in sys.stdlib_module_names


def is_builtin(package: str) -> bool:
    """Return whether a top-level package is part of Python or is aiopool."""
    return is_standard(package) or package == "aiopool"


@functools.cache
def is_library(name: str) -> bool:
    """Return whether a module is part of Python, of aiopool or of an installed package."""
    if is_builtin(str(name).partition(".")[0]):
        return True
    return "-packages" in str(getattr(sys.modules.get(name), "__file__", "")) and importable(name)


def namespace(name: str) -> dict[str, Any]:
    """Return the globals of a loaded module, without waking a lazy one."""
    module = sys.modules.get(name)
    return _globals_of(module) if issubclass(type(module), ModuleType) else {}


_globals_of: Callable[[Any], dict[str, Any]] = vars(ModuleType)["__dict__"].__get__


def attribute(module: Any, qualname: str) -> Any:
    for part in qualname.split("."):
        module = getattr(module, part, None)
    return module


def has_name(value: Any) -> bool:
    """Return whether a worker can import a class or function under its own name."""
    return importable(value.__module__) and attribute(sys.modules[value.__module__], value.__qualname__) is value


def reduce_module(module: ModuleType, packing: object) -> Any:
    if sys.modules.get(module.__name__) is module and importable(module.__name__):
        return load, (module.__name__,)
    if module.__name__ in ("__main__", "__mp_main__"):
        raise TypeError("the __main__ module itself cannot be sent to a worker; name its functions directly")
    cls = type(module)
    if cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__:
        return NotImplemented
    contents = {name: value for name, value in vars(module).items() if name not in _NOT_COPIED}
    return _blank_module, (cls, module.__name__), contents, None, None, _fill_module


def _blank_module(cls: type[ModuleType], name: str) -> ModuleType:
    module = ModuleType.__new__(cls)
    ModuleType.__init__(module, name)
    return module


def _fill_module(module: ModuleType, contents: dict[str, Any]) -> None:
    _globals_of(module).update(contents)


_NOT_COPIED = frozenset({"__builtins__", "__loader__", "__spec__"})
