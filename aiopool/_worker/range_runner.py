"""The runner of `parallel_for`, which claims blocks from a table that all of a call's runners share."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, MutableSequence
from time import perf_counter
from typing import Any, cast

from .. import _platform
from .._core import range_table
from .._pickling import functions, reducers
from .._pickling.pack_state import PackState
from .._shm import heap, segments
from .._shm.segments import Lease
from . import bodies, context, forks

_LEAST_TURN = 0.001  # Seconds that a runner keeps its worker, so that yielding never costs more than the work.
_WORTH_MOVING = 0.001  # Seconds for a whole call: twenty times what it costs to move a thread.
_MOST_MOVES = 4  # In one turn. If it keeps being put back, the other CPUs are busy.

# Freeing one large block, which is never touched, teaches glibc to keep that much heap. Without it, each block's
# numpy temporaries go back to the kernel and are faulted in again, which can double the time of a call.
bytes(16 << 20)

# The range's length, the fixed block size or 0, the table's rows, and the number of worker ids or 0.
Plan = tuple[int, int, int, int]


class Table:
    """The cells of a `range_table`, and their lock, for threads."""

    # numpy lets go of the GIL for each operation, and a thread that then finds it taken has to sleep.
    crowding = 4 if _platform.has_gil() else 1
    lock: Callable[[], object]
    unlock: Callable[[], object]

    def __init__(self, rows: int) -> None:
        lock = threading.Lock()
        self.cells: MutableSequence[int] = [0] * range_table.table_length(rows)
        self.lock, self.unlock = lock.acquire, lock.release
        self.cpus = [-1] * rows if _platform.can_move_threads() else None  # Where each runner was last seen.


class SharedTable(Table):
    """The same for processes. Its slot holds a mutex and then the cells."""

    crowding, cpus = 1, None

    def __init__(self, rows: int, lease: Lease | None = None) -> None:
        length = range_table.table_length(rows)
        if lease is None:
            lease = heap.allocate_uncounted(_platform.MUTEX_BYTES + 8 * length)
            _platform.make_mutex(lease.address)
        self.lease = lease
        self.cells = cast(MutableSequence[int], memoryview(lease).cast("B")[_platform.MUTEX_BYTES :].cast("q")[:length])
        self.lock, self.unlock = _platform.mutex(lease.address, lease.arena.fd, lease.arena.offset(lease.key))


def _keep_apart(cpus: list[int], row: int) -> bool:
    """Leave a CPU on which another runner was last seen, and return whether that was needed.

    Threads that hand the GIL to and fro look like partners, so Linux often stacks them on one CPU and leaves another
    idle for ten milliseconds or more.
    """
    cpus[row] = -1
    if stacked := _platform.current_cpu() in cpus:
        with _platform.pinned(lambda allowed: allowed.difference(cpus)):
            pass
    cpus[row] = _platform.current_cpu()
    return stacked


class RangeRunner:
    """One call's body, arguments and table."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], plan: Plan, table: Table) -> None:
        self._fn, self._args, self._plan, self._table = fn, args, plan, table

    def __call__(self, *turn: Any) -> Any:
        """Take a turn: given a cost model, as a runner, and otherwise at one share of an even split."""
        ids = self._plan[3]
        args = (context.worker().index % ids, *self._args) if ids else self._args
        return self._claim(args, *turn) if len(turn) == 1 else self._run_share(args, *turn)

    def _run_share(self, args: tuple[Any, ...], start: int, stop: int, patience: float) -> tuple[float, int]:
        """Run a small block and, unless that outlasts ``patience``, the rest. Returns the time, and where it ended."""
        worker, depth, (total, _, rows, _) = context.worker(), forks.depth, self._plan
        if self._table.cpus and stop - start < total:
            _keep_apart(self._table.cpus, worker.index % rows)
        began = perf_counter()
        for end in start + (math.isqrt((stop - start) // 4) or 1), stop:
            if start < end:
                worker.rng = None
                if (value := self._fn(start, end, *args)) is not None:
                    bodies.complete(value)
            start, seconds = end, perf_counter() - began
            if seconds > patience or forks.depth != depth or worker.cancelled():
                break
        return seconds, start

    def _claim(self, args: tuple[Any, ...], cost_model: Any) -> tuple[bool, Any, list[float]]:
        """Run blocks until none is left or other work waits. Returns whether to go on, its model and its steals."""
        total, block_size, rows, _ = self._plan
        fn, table, worker, depth = self._fn, self._table, context.worker(), forks.depth
        row = worker.index % rows
        sizer = range_table.Sizer(cost_model, total // rows, table.crowding)
        cells, lock, unlock, claim = table.cells, table.lock, table.unlock, range_table.claim
        steals: list[float] = []
        done, cpus, moves = 0, table.cpus, _MOST_MOVES
        began = now = perf_counter()
        while True:
            leaving = worker.cancelled() or (now - began > _LEAST_TURN and worker.wanted())
            try:
                lock()  # Inside the `try`, as an interrupt may come the moment that it returns.
                start, stop, stolen = claim(cells, row, done, None if block_size else sizer, leaving)
            finally:
                unlock()
            if start == stop:
                if cpus:
                    cpus[row] = -1
                return leaving, sizer.cost_model(), steals
            if stolen:
                steals.append(now)
            if block_size:
                start, stop = start * block_size, min(stop * block_size, total)
            if cpus and moves and max(sizer.expected, sizer.spent) > _WORTH_MOVING:
                moves -= _keep_apart(cpus, row)
            worker.rng, before = None, perf_counter()
            try:
                if (value := fn(start, stop, *args)) is not None:
                    bodies.complete(value)
            except BaseException:
                if forks.depth == depth:  # A forked child of the block's shares the table.
                    cells[range_table.STOP] = 1
                raise
            if forks.depth != depth:
                forks.end_child(None)
            value, now, done = None, perf_counter(), stop - start
            if block_size:
                sizer.spent += now - before
            else:
                sizer.observe(done, now - before)


@functools.lru_cache(8)  # The pool reuses its tables, and mapping one costs as much as a round trip.
def _shared_table(rows: int, key: int) -> SharedTable:
    return SharedTable(rows, segments.held(key))


def _join(fn: Any, args: tuple[Any, ...], plan: Plan, key: int) -> RangeRunner:
    return RangeRunner(functions.at_address(fn) if type(fn) is str else fn, args, plan, _shared_table(plan[2], key))


def _reduce(runner: Any, packing: PackState) -> Any:
    # Each function or class in a pickle costs as much as a whole block, so this names only one.
    fn = reducers.address_for_job(runner._fn) or runner._fn
    return _join, (fn, runner._args, runner._plan, packing.refer(runner._table.lease))


reducers.teach(RangeRunner, _reduce)
