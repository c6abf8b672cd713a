"""Shares the CPUs between a call's worker threads and the threads that BLAS would start for each of them."""

from __future__ import annotations

import sys
from typing import Any

from .. import _locks, _platform
from .._imports import late

_lock = _locks.new()  # For all that follows. The limit is a setting of the whole process.
_libraries: list[Any] = []
_modules = 0  # How many had been imported when `_libraries` was found.
_cpus = 1
_users = 0
_before: list[tuple[Any, int]] = []  # The libraries that are limited now, and the number of threads that each had.


def limit(workers: int) -> None:
    """Limit BLAS for one of that many workers, which must then call `restore`."""
    global _users
    with _lock:
        _users += 1
        if _users > 1 or "numpy" not in sys.modules:
            return
        if _modules != len(sys.modules):
            _find()
        share = max(_cpus // workers, 1)
        for library in _libraries:
            if (threads := library.num_threads or 0) > share:
                _before.append((library, threads))
                library.set_num_threads(share)


def restore() -> None:
    global _users
    with _lock:
        _users -= 1
        while _before and not _users:
            library, threads = _before.pop()
            library.set_num_threads(threads)


def _find() -> None:
    global _libraries, _modules, _cpus
    with late:
        from threadpoolctl import ThreadpoolController

    _modules, _cpus = len(sys.modules), _platform.usable_cpus()[0]
    _libraries = ThreadpoolController().select(user_api="blas").lib_controllers
