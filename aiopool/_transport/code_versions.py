"""Keeps track of the modules that this process has loaded, so that its workers can load the same code.

Each look that finds a change makes a new version. A worker is sent the records that are newer than its own.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from .. import _os
from . import functions, modules

EDITED = -1  # The size of a file that had already changed when we first looked.


class Record(NamedTuple):
    name: str
    file: str | None  # None for Python's own modules, and for those without one.
    size: int
    source: bytes | None  # Of the user's own modules. An installed package is told by its size alone.
    reloaded: bool


_lock = threading.RLock()
_records: dict[str, tuple[int, Any, Record]] = {}  # Under the lock. By name: the version, the spec and the record.
reloads: dict[str, int] = {}  # Changed under the lock. By name: the version that last replaced a module.
version = 0  # Changed under the lock.
_latest: tuple[int, object, dict[str, Any], object] = (0, None, {}, None)  # See `refresh`.
_shell: Any = None  # IPython's, once we follow its autoreload.


def refresh() -> int:
    """Notice imports and reloads, and return the version."""
    count, module, scope, spec = _latest
    # A reload gives a module a new spec and moves it to the end, like an import.
    try:
        last = next(reversed(sys.modules.values()))
        if last is module and len(sys.modules) == count and scope.get("__spec__") is spec:
            return version
    except RuntimeError:  # Another thread is importing.
        pass
    with _lock:
        _scan()
    return version


def since(known: int) -> tuple[int, list[tuple[Any, ...]]]:
    """Return the version, and the records that are newer than ``known``."""
    with _lock:
        return version, [tuple(record) for at, _, record in _records.values() if at > known] if version > known else []


def reloaded(known: int, names: set[str]) -> list[str]:
    """Return those of these modules that have been reloaded since a version."""
    return [name for name, at in reloads.copy().items() if at > known and name in names]


def _scope(module: object) -> dict[str, Any]:
    try:
        return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]  # It wakes no lazy module.
    except AttributeError:
        return {}


def _scan() -> None:
    global _latest
    loaded = sys.modules.copy()
    last = next(reversed(loaded.values()))
    latest = len(loaded), last, _scope(last), _scope(last).get("__spec__")
    for name, module in loaded.items():
        scope = _scope(module)
        spec, known = scope.get("__spec__"), _records.get(name)
        if name == "__main__" or getattr(spec, "name", None) != name:
            continue
        # A module that looks edited may only have been in the middle of its reload.
        if known is None or known[1] is not spec or known[2].size == EDITED:
            _note(spec, _read(spec, scope, known and known[2]), known is not None and known[1] is not spec)
    for name in _records.keys() - loaded.keys():
        if _records[name][1] is not None:  # Its next import may find another file.
            _note(None, Record(name, None, 0, None, True), True)
    _follow_autoreload()
    _latest = latest


def _note(spec: object, record: Record, replaces: bool) -> None:
    global version
    version += 1
    _records[record.name] = version, spec, record
    if replaces:
        reloads[record.name] = version
        functions.forget_addresses()
        functions.at_address.cache_clear()


def _read(spec: Any, scope: dict[str, Any], before: Record | None) -> Record:
    name, file, again = spec.name, spec.origin, before is not None
    if getattr(spec, "has_location", False) and ("-packages" in str(file) or not modules.is_standard(name)):
        with contextlib.suppress(OSError):
            status = os.stat(file)
            if type(spec.loader) is not SourceFileLoader or "-packages" in file or name.startswith("aiopool."):
                return Record(name, file, status.st_size, None, again)
            source = spec.loader.get_data(file)
            if status.st_mtime < _os.started_at() or _defines(source, file, scope):
                return Record(name, file, len(source), source, again)
            if before is not None and before.source is not None and _defines(before.source, file, scope):
                return before  # Its reload has failed.
            return Record(name, file, EDITED, None, again)
    return Record(name, None, 0, None, again)


def _defines(source: bytes, file: str, scope: dict[str, Any]) -> bool:
    """Return whether a module's functions and methods, as they are now, could have come from this source."""
    try:
        whole = compile(source, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return False
    written: dict[str, set[object]] = {}
    for code in _nested(whole):
        written.setdefault(code.co_qualname, set()).add(_meaning(code))
    values = list(scope.values())
    values += [member for cls in values if issubclass(type(cls), type) for member in list(vars(cls).values())]
    live = [value.__code__ for value in values if type(value) is FunctionType and value.__globals__ is scope]
    live = [code for code in live if code.co_filename == file and "<" not in code.co_qualname]
    # A reload leaves behind the functions that are no longer in the file.
    return all(_meaning(code) in written[code.co_qualname] for code in live if code.co_qualname in written)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _nested(constant)


def _meaning(code: CodeType) -> object:
    """Return what a function does, apart from where it stands in its file."""
    constants = tuple(_meaning(value) if type(value) is CodeType else value for value in code.co_consts)
    return code.co_code, code.co_names, constants


def _follow_autoreload() -> None:
    """IPython's ``%autoreload`` may patch functions in place, which shows nowhere. It does so before a cell runs."""
    global _shell
    if _shell is None and "IPython.extensions.autoreload" in sys.modules:
        _shell = sys.modules["IPython"].get_ipython()
        if _shell is not None:
            _shell.events.register("pre_run_cell", _before_cell)


def _before_cell(info: object = None) -> None:
    with _lock:
        _scan()
        for name, (_, spec, record) in _records.copy().items():
            if record.source is None or record.file is None or name not in sys.modules:
                continue
            with contextlib.suppress(OSError):
                source, scope = spec.loader.get_data(record.file), _scope(sys.modules[name])
                if source != record.source and (
                    _defines(source, record.file, scope) or not _defines(record.source, record.file, scope)
                ):
                    _note(spec, Record(name, record.file, len(source), source, True), True)


def _replace_lock() -> None:
    global _lock
    _lock = threading.RLock()


if _os.POSIX:
    os.register_at_fork(after_in_child=_replace_lock)
