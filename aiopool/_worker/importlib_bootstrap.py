"""Imports in a worker process: they load the code that the caller has, and leave the caller's settings alone.

`warnings` skips the frames of a file with "importlib" and "_bootstrap" in its name, so this one must keep its name.
"""

from __future__ import annotations

import contextlib
import contextvars
import importlib.util
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType
from typing import Any

from .._env import call_settings, warning_filters
from .._env.code_versions import Record
from .._errors import SerializationError
from .._pickling import generators
from .._shm import heap
from . import import_arrays, signals

_records: dict[str, Record] = {}  # The caller's modules.
_unreported: list[str] = []  # Those imported here that the caller has not heard of.
report: Callable[[list[str]], None] | None = None  # Set once there is a channel to the caller.
_after: dict[str, Callable[[Any], None]] = {}  # What to do with a module once it has been imported.


def learn(records: Iterable[tuple[Any, ...]]) -> None:
    _records.update((record[0], Record(*record)) for record in records)


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    _after[name] = action
    if name in sys.modules:
        action(sys.modules[name])


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        record = _records[fullname]
        # Cached bytecode is told by the size and the second of an edit, which a quick second edit can repeat.
        if not (record.reloaded or record.bytecode):
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                # Compare after loading. Otherwise: 1. the file matches; 2. it is edited; 3. we load the edit.
                code = super().get_code(fullname)
                if self.get_data(self.path) == record.source:
                    return code
        return record.code()


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        record = _records.get(name)
        if record is None or record.file is None or target is not None:  # A job that reloads wants the file.
            return None
        if record.source is not None:
            return importlib.util.spec_from_file_location(name, record.file, loader=_Loader(name, record.file))
        with contextlib.suppress(OSError):
            if os.stat(record.file).st_size != record.size:
                raise SerializationError(
                    f"{record.file} has changed since the caller imported {name}, so a worker would run other code. "
                    "Reload the module with importlib.reload, or restart the program."
                )
        return None


class _Importing(threading.local):
    def __init__(self) -> None:
        self.names: list[str] = []  # Outermost first.


_importing = _Importing()
_lock = threading.RLock()
_importers = 0  # Under the lock. Threads that are importing.
_IMPORTLIB, _REPLACED = sys.modules["_frozen_importlib"], "_find_and_load"
_real_import: Callable[..., Any] = getattr(_IMPORTLIB, _REPLACED)


def _import(name: str, *args: Any) -> Any:
    """Stands in for the function that both ``import`` and ``import_module`` call. Nothing public tells of their end."""
    if name in sys.modules:
        return _real_import(name, *args)
    names = _importing.names
    with contextlib.nullcontext() if names else _outermost():
        names.append(name)
        try:
            load = _import_quietly if len(names) == 1 and name in _records else _real_import
            module = load(name, *args)
        finally:
            names.pop()
        _unreported.append(name)
        if name in _after:
            _after[name](module)
    return module


@contextlib.contextmanager
def _outermost() -> Iterator[None]:
    filters = list(warning_filters.in_effect())
    _count_importers(1)
    try:
        yield
    finally:
        _count_importers(-1)
        added = [entry for entry in warning_filters.in_effect() if entry not in filters]
        warning_filters.own[:0] = [entry for entry in added if entry is not warning_filters.QUIET]
        flush()


def _count_importers(change: int) -> None:
    """While any thread imports, the process has its imports' arrays and random numbers in place of its jobs'."""
    global _importers
    with _lock:
        _importers += change
        if _importers == (change > 0):
            if report is not None:  # The fork server's generators are reseeded in each worker anyway.
                generators.swap_globals()
            signals.recording = not _importers
            (import_arrays.reveal if _importers else import_arrays.hide)()


def _import_quietly(name: str, *args: Any) -> Any:
    """Import what the caller has imported. Its warnings were issued there, and its settings come from there."""
    filters, show = list(warning_filters.in_effect()), warnings.showwarning
    context = call_settings.without_settings(contextvars.copy_context())
    warning_filters.replace([warning_filters.QUIET, *filters])
    warning_filters.quiet.on = True
    try:
        return context.run(_real_import, name, *args)
    finally:
        warning_filters.quiet.on = False
        warning_filters.replace(filters)
        warnings.showwarning = show
        for variable, value in call_settings.without_settings(context).items():
            if variable.get(context) is not value:
                variable.set(value)


def flush() -> None:
    """Tell the caller which modules we have, so that it knows which reloads concern us."""
    if report is not None and _unreported:
        names = _unreported.copy()
        del _unreported[: len(names)]
        report(names)


def _allocate(nbytes: int) -> Any:
    return import_arrays.allocate(nbytes, _importing.names[-1]) if _importing.names else None


def install() -> None:
    sys.meta_path.insert(0, _Finder)
    setattr(_IMPORTLIB, _REPLACED, _import)
    heap.for_imports = _allocate
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
