"""Shares the CPUs between a call's worker threads and the threads that BLAS would start for each of them."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

from .. import _locks, _platform
from .._imports import late

_lock = _locks.new()
# Under the lock. A limit holds for the whole process, but only the thread that set it may lift it. Others go without.
_callers: list[int] = []  # That thread's id, once for each of its calls.
_limits = contextlib.ExitStack()


@contextlib.contextmanager
def shared_by(workers: int) -> Iterator[None]:
    """Limit BLAS for that many worker threads, until the last of this loop's calls that did so has ended."""
    me = threading.get_ident()
    with _lock:
        if limiting := workers > 1 and "numpy" in sys.modules and _callers[:1] in ([], [me]):
            _callers.append(me)
    try:
        libraries, cpus = _find(len(sys.modules)) if limiting else ([], 0)
        for library, threads in libraries:
            if (threads() or 0) > (share := max(cpus // workers, 1)):
                _limits.enter_context(library.limit(limits=share))
        yield
    finally:
        if limiting:
            with _lock:
                _callers.pop()
                if not _callers:
                    _limits.close()


@functools.lru_cache(1)
def _find(modules: int) -> tuple[list[tuple[Any, Any]], int]:
    """Return each BLAS with a way to read its limit, and the number of CPUs. An import may bring another BLAS."""
    with late:
        from threadpoolctl import ThreadpoolController

    found = ThreadpoolController().select(user_api="blas")
    libraries = [(found.select(filepath=one.filepath), one.get_num_threads) for one in found.lib_controllers]
    return libraries, _platform.usable_cpus()[0]
