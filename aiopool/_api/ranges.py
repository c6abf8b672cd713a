"""`parallel_for` and `parallel_reduce`: the calls over a range of indices."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from .._backends.jobs import Part
from .._scheduler import ranges
from .._transport import heap
from .._transport.parcel import Mode
from .._worker import bodies
from . import checks
from .gang import WITHDRAWN, Call, Gang
from .stream import Stream

NOTHING: Any = object()
_REDUCE_BLOCKS = 128  # Enough to balance a large machine, and few enough that `combine` costs little.
_REDUCE_BLOCK_SIZE = 1 << 17  # Larger blocks leave the cache, so a long range gets more blocks,
_MOST_REDUCE_BLOCKS = 4096  # up to this many.
_BLOCKS_PER_BORROWED_WORKER = 8


def check_range(total: Any, block_size: Any) -> tuple[int, int | None]:
    """Return both as integers, with a ``block_size`` of 0 spelled out as one block."""
    total = checks.integer("total", total, 0, sys.maxsize)
    size = checks.optional_integer("block_size", block_size, 0)
    return total, None if size is None else min(size or total, total) or 1


def count_blocks(total: int, size: int) -> int:
    return -(-total // size)


async def parallel_for(
    call: Call, total: Any, fn: Callable[..., Any], args: tuple[Any, ...], cost: Any, block_size: Any, with_id: bool
) -> None:
    total, size = check_range(total, block_size)
    cost = checks.optional_amount("cost_per_unit", cost)
    ids = call.engine.size if with_id else 0
    try:
        if call.engine.claims_ranges or call.inline:
            await _run_on_table(call, total, fn, args, cost, size or 0, ids)
        else:
            size = size or count_blocks(total, _BLOCKS_PER_BORROWED_WORKER * call.engine.size) or 1
            await _run_in_turn(call, total, functools.partial(bodies.discard, fn), args, size, ids, None)
    except (ValueError, TypeError) as error:
        _explain_read_only(call, error)
        raise


def _explain_read_only(call: Call, error: Exception) -> None:
    if call.copies and len(error.args) == 1 and isinstance(text := error.args[0], str) and "read-only" in text:
        advice = "To write to one, make it with aiopool.share or aiopool.empty, or return the result with map_blocks."
        error.args = (f"{text}. Ordinary arrays reach other processes as read-only copies. {advice}",)


def _new_table(call: Call, cells: list[int]) -> bodies.Table:
    if not call.copies:
        return bodies.Table(cells)
    table = bodies.SharedTable(heap.allocate(8 * len(cells))[0], len(cells))
    for position, value in enumerate(cells):
        table.cells[position] = value
    return table


async def _run_on_table(
    call: Call, total: int, fn: Callable[..., Any], args: tuple[Any, ...], cost: float | None, size: int, ids: int
) -> None:
    """Put a runner on each worker. They claim blocks from one table, without the loop."""
    async with Gang(call, runner=True) as gang:
        units = count_blocks(total, size) if size else total
        running = runners = min(gang.width, units)
        table = _new_table(call, ranges.new_table(units, runners))
        gang.track(total, lambda: ranges.units_done(table.cells))
        paces, key = call.runtime.paces, (call.engine.kind, call.name, id(getattr(fn, "__code__", None)), total)
        learned: list[ranges.Pace] = []

        def on_end(part: Part) -> None:
            nonlocal running
            running -= 1
            if (failure := part.failure) is None:
                if part.value[1]:
                    learned.append(ranges.Pace(*part.value[1]))
                if part.spec.waiting:  # Nothing is left to claim, so those still queued need not wait for a worker.
                    gang.withdraw_queued()
            elif failure is not WITHDRAWN:
                table.cells[ranges.STOP] = 1
                gang.fail(failure)
            if not running:
                gang.wake()

        body = gang.share(
            functools.partial(bodies.run_blocks, table, fn, args, (total, size, runners, ids)), Mode.FROZEN
        )
        pace = None if size else tuple(ranges.first_pace(paces.get(key), cost))
        for _ in range(runners):
            gang.add(body, (pace,), on_end)
        while running and gang.failure is None:
            await gang.changed()
        if gang.failure is not None:
            raise gang.failure
        if learned:
            if len(paces) >= 1024:
                paces.clear()
            paces[key] = max(learned, key=lambda pace: pace.spent)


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
    body = functools.partial(bodies.run_block, fn, args, total, size, ids)
    blocks = iter(range(count_blocks(total, size)))
    async with Stream(call, body, blocks, mode=Mode.FROZEN, ordered=consume is not None) as stream:
        stream.gang.track(total, lambda: min(stream.done * size, total))
        while (run := await stream.take()) is not None:
            if consume is not None:
                consume(run[1])


async def parallel_reduce(
    call: Call, total: Any, fn: Callable[..., Any], combine: Any, args: tuple[Any, ...], initial: Any, block_size: Any
) -> Any:
    total, size = check_range(total, block_size)
    checks.function("combine", combine)
    if not total and initial is NOTHING:
        raise ValueError("parallel_reduce over an empty range (total=0) needs an initial value")
    if size is None:
        size = min(count_blocks(total, _REDUCE_BLOCKS), _REDUCE_BLOCK_SIZE)
        size = max(size, count_blocks(total, _MOST_REDUCE_BLOCKS), 1)
    folded = initial

    def fold(results: list[Any]) -> None:
        nonlocal folded
        for result in results:
            folded = result if folded is NOTHING else combine(folded, result)

    try:
        await _run_in_turn(call, total, fn, args, size, 0, fold)
    except (ValueError, TypeError) as error:
        _explain_read_only(call, error)
        raise
    return folded
