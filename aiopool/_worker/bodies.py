"""The callables that many-item calls and handles put on a worker, wrapped around the user's function."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, MutableSequence
from time import perf_counter
from types import CoroutineType
from typing import Any, cast

from .. import _os
from .._scheduler import ranges
from .._transport.segments import Lease
from . import context

_LEAST_TURN = 0.001  # Seconds that a runner keeps its worker, so that yielding never costs more than the work.


def settle(value: Any) -> Any:
    """Return what a user's function gave, running it first if that is a coroutine."""
    return context.worker().finish(value) if type(value) is CoroutineType else value


def discard(fn: Callable[..., Any], *args: Any) -> None:
    """Call a function whose result nobody wants, and which may not pickle."""
    settle(fn(*args))


class Table:
    """The cells of `ranges`, and their lock, for threads."""

    cells: MutableSequence[int]
    lock: Callable[[], object]
    unlock: Callable[[], object]

    def __init__(self, cells: list[int]) -> None:
        lock = threading.Lock()
        self.cells, self.lock, self.unlock = cells, lock.acquire, lock.release


class SharedTable(Table):
    """The same for processes."""

    def __init__(self, lease: Lease, length: int) -> None:
        self._lease = lease
        self.cells = cast(MutableSequence[int], memoryview(lease).cast("B").cast("q")[:length])
        place = lease.arena.fd, lease.arena.offset(lease.key)
        self.lock, self.unlock = functools.partial(_os.lock_byte, *place), functools.partial(_os.unlock_byte, *place)

    def __reduce__(self) -> Any:
        return SharedTable, (self._lease, len(self.cells))


def run_blocks(
    table: Table, fn: Callable[..., Any], args: tuple[Any, ...], plan: tuple[int, int, int, int], pace: Any
) -> tuple[bool, Any]:
    """Claim and run blocks until none is left or other work waits. Returns whether to run again, and the pace."""
    total, block_size, runners, ids = plan
    worker = context.worker()
    row = worker.index % runners
    if ids:
        args = (worker.index % ids, *args)
    sizer = None if block_size else ranges.Sizer(pace, total // runners)
    cells, lock, unlock = table.cells, table.lock, table.unlock
    done = 0
    began = now = perf_counter()
    while True:
        leaving = worker.cancelled() or (now - began > _LEAST_TURN and worker.wanted())
        lock()
        try:
            start, stop = ranges.claim(cells, row, done, sizer, leaving)
        finally:
            unlock()
        if start == stop:
            return leaving, sizer and tuple(sizer.pace())
        if block_size:
            start, stop = start * block_size, min(stop * block_size, total)
        before = perf_counter()
        try:
            settle(fn(start, stop, *args))
        except BaseException:
            cells[ranges.STOP] = 1
            raise
        now = perf_counter()
        done = stop - start
        if sizer is not None:
            sizer.observe(done, now - before)


def run_block(fn: Callable[..., Any], args: tuple[Any, ...], total: int, size: int, ids: int, block: int) -> Any:
    """Run one of a range's equal blocks."""
    start = block * size
    return fn(start, min(start + size, total), *((context.worker().index % ids,) if ids else ()), *args)


class Bound:
    """A registered function with its bound arguments, and the state that its ``setup`` made."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], setup: Callable[[], Any] | None) -> None:
        self._fn, self._args, self._setup = fn, args, setup
        self._lock = threading.RLock()

    def __reduce__(self) -> Any:
        return Bound, (self._fn, self._args, self._setup)

    def __call__(self, args: tuple[Any, ...] | None, kwargs: dict[str, Any] | None = None) -> Any:
        """Call the function. Without ``args``, only see to it that ``setup`` has run."""
        if self._setup is not None:
            with self._lock:
                if self._setup is not None:
                    self._args = (settle(self._setup()), *self._args)
                    self._setup = None
        return None if args is None else self._fn(*self._args, *args, **kwargs or {})
