"""Shares the CPUs between a call's worker threads and the threads that BLAS would start for each of them."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

from .. import _platform
from .._imports import late


class _Limits(threading.local):
    """A limit holds for the whole process, but only the thread that set it may lift it."""

    def __init__(self) -> None:
        self.calls = 0
        self.stack = contextlib.ExitStack()


_limits = _Limits()


@contextlib.contextmanager
def shared_by(workers: int) -> Iterator[None]:
    """Limit BLAS for that many worker threads, until the last of this loop's calls that did so has ended."""
    if workers < 2 or "numpy" not in sys.modules:
        yield
        return
    limits = vars(_limits)  # This thread's, even if an abandoned call is ended by the collector on another.
    limits["calls"] += 1
    try:
        libraries, cpus = _find(len(sys.modules))
        share = max(cpus // workers, 1)
        for library, threads in libraries:
            if (threads() or 0) > share:
                limits["stack"].enter_context(library.limit(limits=share))
        yield
    finally:
        limits["calls"] -= 1
        if not limits["calls"]:
            limits["stack"].close()


@functools.lru_cache(1)
def _find(modules: int) -> tuple[list[tuple[Any, Any]], int]:
    """Return each BLAS with a way to read its limit, and the number of CPUs. An import may bring another BLAS."""
    with late:
        from threadpoolctl import ThreadpoolController

    found = ThreadpoolController().select(user_api="blas")
    libraries = [(found.select(filepath=one.filepath), one.get_num_threads) for one in found.lib_controllers]
    return libraries, _platform.usable_cpus()[0]
