"""The runner of `parallel_for`, which claims blocks from a table that it shares with its fellows."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, MutableSequence
from time import perf_counter
from types import CoroutineType
from typing import Any, cast

from .. import _mutex
from .._scheduler import ranges
from .._transport import codec, functions, heap, segments
from .._transport.parcel import Parcel
from .._transport.segments import Lease
from . import context

_LEAST_TURN = 0.001  # Seconds that a runner keeps its worker, so that yielding never costs more than the work.

# Freeing one large block, which is never touched, teaches glibc to keep that much heap. Without it, each block's
# numpy temporaries go back to the kernel and are faulted in again, which can double the time of a call.
bytes(16 << 20)

# The range's length, the fixed block size or 0, the table's rows, and the number of worker ids or 0.
Plan = tuple[int, int, int, int]


class Sweep:
    """One call's body, arguments and table, for threads."""

    cells: MutableSequence[int]
    _lock: Callable[[], object]
    _unlock: Callable[[], object]
    # numpy lets go of the GIL for each operation, and a thread that then finds it taken has to sleep.
    _crowding = 4 if getattr(sys, "_is_gil_enabled", lambda: True)() else 1

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], plan: Plan, cells: list[int]) -> None:
        self._fn, self._args, self._plan = fn, args, plan
        lock = threading.Lock()
        self.cells, self._lock, self._unlock = cells, lock.acquire, lock.release

    def __call__(self, pace: Any) -> tuple[bool, Any]:
        """Run blocks until none is left or other work waits. Returns whether to run again, and the pace so far."""
        total, block_size, rows, ids = self._plan
        worker = context.worker()
        row = worker.index % rows
        fn, args = self._fn, (worker.index % ids, *self._args) if ids else self._args
        sizer = ranges.Sizer(pace, total // rows, self._crowding)
        cells, lock, unlock, claim = self.cells, self._lock, self._unlock, ranges.claim
        done = 0
        began = now = perf_counter()
        while True:
            leaving = worker.cancelled() or (now - began > _LEAST_TURN and worker.wanted())
            try:
                lock()  # Inside the `try`, as an interrupt may come the moment that it returns.
                start, stop = claim(cells, row, done, None if block_size else sizer, leaving)
            finally:
                unlock()
            if start == stop:
                return leaving, sizer.pace()
            if block_size:
                start, stop = start * block_size, min(stop * block_size, total)
            before = perf_counter()
            try:
                if type(value := fn(start, stop, *args)) is CoroutineType:
                    worker.finish(value)
            except BaseException:
                cells[ranges.STOP] = 1
                raise
            value, now, done = None, perf_counter(), stop - start
            if block_size:
                sizer.spent += now - before
            else:
                sizer.observe(done, now - before)


class SharedSweep(Sweep):
    """The same for processes. Its slot holds a mutex and then the cells."""

    _crowding = 1

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], plan: Plan, lease: Lease) -> None:
        self._fn, self._args, self._plan, self._lease = fn, args, plan, lease
        cells = memoryview(lease).cast("B")[_mutex.MUTEX_BYTES :].cast("q")[: ranges.table_length(plan[2])]
        self.cells = cast(MutableSequence[int], cells)
        self._lock, self._unlock = _mutex.mutex(lease.address, lease.arena.fd, lease.arena.offset(lease.key))

    @classmethod
    def create(cls, fn: Callable[..., Any], args: tuple[Any, ...], plan: Plan, cells: list[int]) -> SharedSweep:
        lease = heap.allocate(_mutex.MUTEX_BYTES + 8 * len(cells))[0]
        _mutex.make_mutex(lease.address)
        sweep = cls(fn, args, plan, lease)
        for position, value in enumerate(cells):
            sweep.cells[position] = value
        return sweep

    def _reduce(self, parcel: Parcel) -> Any:
        # Each function or class in a pickle costs as much as a whole block, so this names only one.
        fn = codec.address_for_job(self._fn) or self._fn
        return _join, (fn, self._args, self._plan, parcel.refer(self._lease))


def _join(fn: Any, args: tuple[Any, ...], plan: Plan, key: int) -> SharedSweep:
    return SharedSweep(functions.at_address(fn) if type(fn) is str else fn, args, plan, segments.held(key))


codec.teach(SharedSweep, SharedSweep._reduce)
