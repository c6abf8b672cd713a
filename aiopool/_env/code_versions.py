"""Keeps track of the modules that this process has loaded, so that its workers can load the same code.

Each look that finds a change makes a new version. A worker is sent the records that are newer than its own.
"""

from __future__ import annotations

import contextlib
import importlib.util
import marshal
import os
import struct
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from .. import _locks, _platform
from .._pickling import functions, modules

_EDITED = -1  # The size of a file that had already changed when we first looked.
_WRAPPERS = FunctionType, functions.CACHE_WRAPPER
_PYC_HEADER = struct.Struct("<4s3I")  # The magic number, flags, and the time and size of the source.


class Record(NamedTuple):
    name: str
    file: str | None = None  # None for Python's own modules, and for those without one.
    size: int = 0  # An installed package's file is told by this alone.
    source: bytes | None = None  # Of the user's own modules.
    bytecode: bytes | None = None  # Marshalled, if that source is not what was imported.
    reloaded: bool = False

    def code(self) -> CodeType:
        if self.bytecode is not None:
            return marshal.loads(self.bytecode)  # type: ignore[no-any-return]
        return compile(self.source or b"", self.file or self.name, "exec", dont_inherit=True)


_lock = _locks.new()
_records: dict[str, tuple[int, Any, Record]] = {}  # Under the lock. By name: the version, the spec and the record.
reloads: dict[str, int] = {}  # Changed under the lock. By name: the version that last replaced a module.
version = 0  # Changed under the lock.
_UNKNOWN: tuple[int, Any, dict[str, Any], Any] = 0, None, {}, None
_latest = _UNKNOWN  # How sys.modules ended at the last look.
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
        scope = object.__getattribute__(module, "__dict__")  # This wakes no lazy module.
    except Exception:
        return {}
    return scope if type(scope) is dict else {}


def _scan() -> None:
    global _latest
    loaded = sys.modules.copy()
    last = next(reversed(loaded.values()))
    latest = len(loaded), last, _scope(last), _scope(last).get("__spec__")
    for name, module in loaded.items():
        scope = _scope(module)
        spec, known = scope.get("__spec__"), _records.get(name)
        if name == "__main__" or getattr(spec, "name", None) != name or (known is not None and known[1] is spec):
            continue
        # Ask after reading the spec. Otherwise: 1. no reload is running; 2. one begins, and sets the spec; 3. we
        # record the old functions under that, and take the reload's end for no change.
        if name in vars(importlib)["_RELOADING"]:
            latest = _UNKNOWN
        else:
            _note(spec, _read(spec, scope, known and known[2]), known is not None)
    for name in _records.keys() - loaded.keys():
        if _records[name][2].source is not None:  # Its next import reads the file again.
            _note(None, Record(name, reloaded=True), True)
    _follow_autoreload()
    _latest = latest


def _note(spec: object, record: Record, replaces: bool) -> None:
    global version
    version += 1
    _records[record.name] = version, spec, record
    if replaces:
        reloads[record.name] = version
        modules.forget()
        functions.at_address.cache_clear()


def _read(spec: Any, scope: dict[str, Any], before: Record | None) -> Record:
    name, file, again = spec.name, spec.origin, before is not None
    if getattr(spec, "has_location", False) and ("-packages" in str(file) or not modules.is_standard(name)):
        with contextlib.suppress(OSError):
            status = os.stat(file)
            if type(spec.loader) is not SourceFileLoader or "-packages" in file or name.startswith("aiopool."):
                return Record(name, file, status.st_size, reloaded=again)
            current = Record(name, file, source=spec.loader.get_data(file), reloaded=again)
            if status.st_mtime < _platform.started_at():
                return current
            # It may have been edited since it was imported, or its reload may have failed.
            candidates = current._replace(bytecode=_outdated_bytecode(spec, status)), current, before
            matching = (record for record in candidates if record is not None and _defines(record, scope))
            return next(matching, Record(name, file, _EDITED, reloaded=again))
    return Record(name, reloaded=again)


def _outdated_bytecode(spec: Any, source: os.stat_result) -> bytes | None:
    """Return the code that a module's import has cached, if that is not of the file as it is now."""
    if sys.dont_write_bytecode or not os.access(os.path.dirname(spec.cached or ""), os.W_OK):
        return None  # The import could not bring it up to date.
    with contextlib.suppress(OSError, struct.error):
        data: bytes = spec.loader.get_data(spec.cached)
        magic, flags, *stamp = _PYC_HEADER.unpack_from(data)
        if (magic, flags) == (importlib.util.MAGIC_NUMBER, 0) and stamp != [int(source.st_mtime), source.st_size]:
            return data[_PYC_HEADER.size :]
    return None


def _defines(record: Record, scope: dict[str, Any]) -> bool:
    """Return whether a module's functions and methods, as they are now, could have come from a record's code."""
    if record.source is None:
        return False
    try:
        whole = record.code()
    except (SyntaxError, ValueError, EOFError):
        return False
    written: dict[str, set[object]] = {}
    for code in functions.nested(whole):
        written.setdefault(code.co_qualname, set()).add(_meaning(code))
    values = list(scope.values())
    values += [member for cls in values if issubclass(type(cls), type) for member in list(vars(cls).values())]
    values += [_scope(value).get("__wrapped__") for value in values if type(value) in _WRAPPERS]
    live = [value.__code__ for value in values if type(value) is FunctionType and value.__globals__ is scope]
    live = [code for code in live if code.co_filename == record.file and "<" not in code.co_qualname]
    # A reload leaves behind the functions that are no longer in the file.
    found = [code for code in live if code.co_qualname in written]
    return all(_meaning(code) in written[code.co_qualname] for code in found) and bool(record.source or not live)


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
                edited = Record(name, record.file, source=spec.loader.get_data(record.file), reloaded=True)
                scope = _scope(sys.modules[name])
                if edited.source != record.source and (_defines(edited, scope) or not _defines(record, scope)):
                    _note(spec, edited, True)
