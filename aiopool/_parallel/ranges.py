"""`parallel_for` and `parallel_reduce`: the calls over a range of indices."""

from __future__ import annotations

import asyncio
import functools
import inspect
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any

from .. import _checks
from .._core import range_table
from .._core.futures import off_loop
from .._core.jobs import Part
from .._imports import late
from .._pickling.pack_state import LOOP_BUDGET, Mode
from .._pickling.read_only import explain_read_only
from .._worker import bodies
from .._worker.range_runner import RangeRunner, SharedTable, Table
from . import blas
from .chunks import ChunkFeeder
from .group import WITHDRAWN, Call, CallGroup
from .history import History

NOTHING: Any = object()
_FIXED_BLOCKS = 128  # Enough to balance a large machine, and few enough that `combine` costs little.
_LONG_RANGE = 1 << 19  # From here on the body is probably numpy, for which small blocks are slow on threads.
_LONG_RANGE_BLOCKS = 32
_FIXED_BLOCK_SIZE = 1 << 17  # Larger blocks leave the cache, so a very long range gets more blocks,
_MOST_FIXED_BLOCKS = 4096  # up to this many.
_BLOCKS_PER_BORROWED_WORKER = 8
_BRIEF = 60e-6  # Seconds: about what it costs to wake a worker and hear back from it.
_ALONE_FOR = 0.001  # Seconds: the resolution of uvloop's timers.


def check_range(total: Any, block_size: Any) -> tuple[int, int | None]:
    """Return both as integers, with a ``block_size`` of 0 spelled out as one block."""
    total = _checks.integer("total", total, 0, sys.maxsize)
    size = _checks.optional_integer("block_size", block_size, 0)
    return total, None if size is None else min(size or total, total) or 1


def count_blocks(total: int, size: int) -> int:
    return -(-total // size)


def _fixed_block_size(total: int) -> int:
    """Return a size that depends on nothing else, for calls whose result must be the same on any pool."""
    size = min(count_blocks(total, _FIXED_BLOCKS if total < _LONG_RANGE else _LONG_RANGE_BLOCKS), _FIXED_BLOCK_SIZE)
    return max(size, count_blocks(total, _MOST_FIXED_BLOCKS), 1)


async def parallel_for(
    call: Call, total: Any, fn: Callable[..., Any], args: tuple[Any, ...], cost: Any, block_size: Any, with_id: bool
) -> None:
    total, size = check_range(total, block_size)
    cost = _checks.optional_amount("cost_per_unit", cost)
    if call.seed is not None:
        size = size or _fixed_block_size(total)
    ids = call.dispatcher.size if with_id else 0
    if call.backend.claims_ranges or call.inline:
        running = _run_on_table(call, total, fn, args, cost, size or 0, ids)
    else:
        size = size or count_blocks(total, _BLOCKS_PER_BORROWED_WORKER * call.dispatcher.size) or 1
        running = _run_in_turn(call, total, functools.partial(bodies.discard, fn), args, size, ids, None)
    await (_lose_no_write(call, running) if call.copies else running)


async def _lose_no_write(call: Call, running: Awaitable[None]) -> None:
    """Run a call whose workers get read-only copies of its ordinary arrays."""
    try:
        await running
        if (packing := call.frozen and call.frozen.packing) and packing.frozen:
            with late:
                from .._pickling.arrays import check_unwritten

            if packing.size > LOOP_BUDGET:
                await off_loop(check_unwritten, packing.frozen)
            else:
                check_unwritten(packing.frozen)
    except Exception as error:
        if (packing := call.frozen and call.frozen.packing) and packing.froze_writable:
            explain_read_only(error)
        raise
    finally:
        call.frozen = packing = None  # A traceback holds this frame, and would keep the copies.


class _Runners:
    """One runner on each worker. They claim blocks from one table, without the loop."""

    def __init__(self, group: CallGroup, body: Any, table: Table, cost_model: range_table.CostModel) -> None:
        self._group, self._table, group.spec.runner = group, table, True
        self._body, self._args = body, (tuple(cost_model),)
        self._running = 0
        self._learned: Any = None  # The cost model of the runner that did most.

    async def run(self, count: int, brief: bool) -> range_table.CostModel | None:
        group = self._group
        self._add(1 if brief else count)
        reinforcement = asyncio.get_running_loop().call_later(_ALONE_FOR, self._add, count - 1) if brief else None
        try:
            while self._running and group.failure is None:
                await group.changed()
        finally:
            if reinforcement is not None:
                reinforcement.cancel()
        if group.failure is not None:
            raise group.failure
        return self._learned and range_table.CostModel._make(self._learned)

    def _add(self, count: int) -> None:
        self._running += count
        for _ in range(count):
            self._group.add(self._body, self._args, self._on_end)

    def _on_end(self, part: Part) -> None:
        self._running -= 1
        if (failure := part.failure) is None:
            cost_model = part.value[1]
            if self._learned is None or cost_model[-1] > self._learned[-1]:
                self._learned = cost_model
            if part.spec.waiting:  # Nothing is left to claim, so those still queued need not wait for a worker.
                self._group.withdraw_queued()
        elif failure is not WITHDRAWN:
            self._table.cells[range_table.STOP] = 1
            self._group.fail(failure)
        if not self._running:
            self._group.wake()


async def _run_on_table(
    call: Call, total: int, fn: Callable[..., Any], args: tuple[Any, ...], cost: float | None, size: int, ids: int
) -> None:
    histories, key = call.host.histories, (call.backend.kind, call.name, id(getattr(fn, "__code__", None)), total, size)
    if (history := histories.get(key)) is None:
        if len(histories) >= 1024:
            histories.clear()
        history = histories[key] = History()
    async with CallGroup(call) as group:
        units = count_blocks(total, size) if size else total
        rows, kind = min(group.width, units), SharedTable if call.copies else Table
        table = call.host.tables.pop((kind, rows), None) or kind(rows)
        body = group.share(RangeRunner(call.seeded(fn), args, (total, size, rows, ids), table), Mode.FROZEN)
        shares = 0 if size or call.progress or call.inline else history.split(rows)
        left = range_table.equal_ranges(units, shares or rows)
        if not shares or (left := await _run_split(group, body, left, history)):
            range_table.fill_table(table.cells, left)
            if call.progress:
                group.track(total, lambda: range_table.units_done(table.cells))
            memory = None if shares else history.cost_model  # A split that left something was wrong about the cost.
            runners = _Runners(group, body, table, range_table.first_cost_model(memory, cost))
            # Waking a worker costs more than a very brief call takes. One that was so last time gets help if it lasts.
            brief = rows > 1 and memory is not None and memory.spent < _BRIEF
            with _share_cpus(call, 1 if brief else rows):
                if learned := await runners.run(rows, brief):
                    history.note_adaptive(learned, rows)
    call.host.tables[kind, rows] = table


def _share_cpus(call: Call, workers: int) -> AbstractContextManager[None]:
    """Worker processes have a limit of their own."""
    return blas.shared_by(workers if call.backend.kind == "thread" else 1)


async def _run_split(
    group: CallGroup, body: Callable[..., Any], shares: list[tuple[int, int]], history: History
) -> list[tuple[int, int]]:
    """Run each share as a job of its own. Returns the ranges that are left, if the call is far slower than the last."""
    times, left = [], []

    def on_end(part: Part) -> None:
        if (failure := part.failure) is not None:
            group.fail(failure)
            return
        seconds, reached = part.value
        times.append(seconds)
        if reached < part.tag:
            left.append((reached, part.tag))
        if len(times) == len(shares):
            group.wake()

    for start, stop in shares:
        group.add(body, (start, stop, history.work / len(shares) + _BRIEF), on_end, stop)
    await group.changed()
    if group.failure is not None:
        raise group.failure
    history.note_split(times)
    return sorted(left)


async def _run_in_turn(
    call: Call,
    total: int,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    size: int,
    ids: int,
    consume: Callable[[list[Any]], None] | None,
) -> None:
    """Hand out equal blocks from the loop, and pass their results to ``consume`` in order."""
    body = functools.partial(bodies.run_block, call.seeded(fn), args, total, size, ids)
    blocks = iter(range(count_blocks(total, size)))
    async with ChunkFeeder(call, body, blocks, mode=Mode.FROZEN, ordered=consume is not None) as feeder:
        feeder.group.track(total, lambda: min(feeder.done * size, total))
        with _share_cpus(call, min(feeder.group.width, count_blocks(total, size))):
            while (run := await feeder.take()) is not None:
                if consume is not None:
                    consume(run[1])


async def parallel_reduce(
    call: Call, total: Any, fn: Callable[..., Any], combine: Any, args: tuple[Any, ...], initial: Any, block_size: Any
) -> Any:
    total, size = check_range(total, block_size)
    _checks.function("combine", combine)
    if inspect.iscoroutinefunction(combine):
        raise TypeError("combine must be a plain function, not an `async def`")
    if not total and initial is NOTHING:
        raise ValueError("parallel_reduce over an empty range (total=0) needs an initial value")
    folded = initial

    def fold(results: list[Any]) -> None:
        nonlocal folded
        for result in results:
            folded = result if folded is NOTHING else combine(folded, result)

    running = _run_in_turn(call, total, fn, args, size or _fixed_block_size(total), 0, fold)
    await (_lose_no_write(call, running) if call.copies else running)
    return folded
