"""Feeds a lazy supply of items to the workers in chunks, and hands their results on."""

from __future__ import annotations

import asyncio
import functools
import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from heapq import heappop, heappush
from itertools import islice, repeat
from time import perf_counter
from typing import Any, NamedTuple, Self

from .. import _platform
from .._core.futures import wait_out
from .._core.jobs import Part, counts_as_cancelled
from .._errors import add_note
from .._pickling.exceptions import Raised
from .._pickling.pack_state import Mode
from .._worker.items import Reply, Terms, run_items
from .._worker.records import CHUNK_BYTES, LARGEST_CHUNK, Journal, open_records
from .group import Call, CallGroup
from .weighing import weigh

_WIDEST_SPREAD = 64  # Items that are queued one by one in place of a chunk.
_SINGLES_FIRST = 32  # Items of an iterated map that go one by one, as its consumer may want only a few.
_LEAD = 32  # Finished chunks for each worker that may wait behind a slow one.
_BYTES_PER_WORKER = 16 << 20  # Of items and results that wait, if memory allows: a few chunks each way.
_READ_STEP = 16  # Items of a quick input between looks at the clock. A look costs as much as reading ten.
_STEP_TIME = 10e-6  # Seconds of reading between looks, for a slower input.
_WEIGH_EVERY = 0.00025  # Seconds of reading, in which only a megabyte or two can be filled.
_LONGEST_READ = 0.002  # Seconds, for one chunk. It bounds the large items that weighing misses.
_RANGE: type = type(iter(range(0)))
# Iterators that make nothing large when they are read.
IN_MEMORY: set[type] = {_RANGE, type(iter([])), type(iter(())), itertools.count, repeat}


def _number_errors(results: list[Any], start: int, suspects: int) -> None:
    """Note its item's index on each error. If that is not known, it is one of ``suspects`` items from there on."""
    for index, result in enumerate(results, start):
        if type(result) is Raised:
            which = f"item {index}" if suspects == 1 else f"one of the items {index} to {index + suspects - 1}"
            add_note(result.error, f"Raised by {which} of aiopool's map.")


class _Chunk(NamedTuple):
    """The tag of a part."""

    start: int  # The index of its first item.
    items: list[Any]
    journal: Journal | None
    nbytes: int  # Of its items.


class ChunkFeeder:
    """Everything here runs on the caller's loop. Use it with ``async with``, and call `take` until it gives nothing.

    A chunk stops early when its time is up, and the rest of it is queued again. So a run of slow items among quick
    ones holds a worker for one item only. If the consumer gets the results beside a crash, a `Journal` saves them.

    Items in flight and results that wait share a budget of bytes. Past it, chunks go only to keep workers busy.
    """

    def __init__(
        self,
        call: Call,
        fn: Callable[..., Any],
        source: Iterator[Any] | AsyncIterator[Any],
        *,
        mode: Mode = Mode.COPIED,
        star: bool = False,  # Items are tuples of arguments.
        ordered: bool = True,
        lazy: bool = False,  # The consumer sets the pace, and sees every result that comes before an error.
        gathered: bool = False,  # All results are kept anyway, so there is no point in holding back.
        prefetch: int | None = None,
        go_on: bool = False,  # An item's error is its result.
        timeout_each: bool = False,
        numbered: bool = False,  # An error gets a note with its item's index.
        in_memory: bool = False,  # The source only hands on objects that exist already.
    ) -> None:
        self.group = group = CallGroup(call, timeout_each=timeout_each)
        group.holds_pool = not lazy
        self._chunk_time = call.backend.chunk_time
        remote = call.copies and call.backend.kind == "executor"  # Its workers cannot map a journal.
        terms: Any = tuple(Terms(star, go_on, 2 * self._chunk_time, call.copies, remote, call.name))
        self._body = group.share(functools.partial(run_items, fn, terms), mode)
        self._source, self._ordered, self._lazy, self._gathered = source, ordered, lazy, gathered
        self._prefetch, self._go_on = prefetch, go_on
        self._name = call.name
        self._singly = group.spec.timeout is not None or (go_on and remote)  # Each item is a job of its own.
        self._journaled = call.copies and not remote and (lazy or go_on)
        self._journals: list[Journal] = []  # Those that no chunk is using.
        self._fitting: float = LARGEST_CHUNK  # Results that a journal is expected to hold.
        self._numbered = numbered
        self._capped = call.limit is not None or call.inline
        self._size = 1
        self._item_time = self._pull_time = 0.0  # Seconds.
        self._look_at = 0.0  # When the input that is being read is next weighed.
        self._flying: set[Part] = set()
        self._backlog: list[tuple[int, list[Any]]] = []  # A heap of items that are read but not sent, by first index.
        self._ready: dict[int, tuple[list[Any], int]] = {}  # Results and their bytes, by first index.
        self._held = 0  # Bytes of the items in `_flying` and the results in `_ready`.
        self._last_item = self._last_result = None  # For `weigh`.
        self._in_memory = in_memory or type(source) is _RANGE
        self._weighs_items = type(source) is not _RANGE and (call.copies or not in_memory)
        self._pulled = self._handed = self._consumed = self.done = 0  # Counts of items.
        self._exhausted = self._closed = self._awaited = False
        self._error: tuple[int, BaseException] | None = None  # For a lazy consumer, once it reaches that index.
        self._feeder: asyncio.Task[None] | None = None  # Reads an async source into `_fed`.
        self._fed: list[Any] = []
        self._hungry = asyncio.Event()

    async def __aenter__(self) -> Self:
        await self.group.__aenter__()
        if isinstance(self._source, AsyncIterator):
            self._feeder = asyncio.create_task(self._feed(self._source))
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._closed = True
        feeder = self._feeder
        if feeder is not None and not feeder.get_loop().is_closed():
            feeder.cancel()
        try:
            await self.group.__aexit__(kind, error, traceback)
        finally:
            self._error = self._last_item = self._last_result = None
            self._journals.clear()
            if feeder is not None and not feeder.done() and not feeder.get_loop().is_closed():
                await wait_out(feeder)

    async def take(self) -> tuple[int, list[Any]] | None:
        """Return the next run of results and the index of its first, or ``None`` at the end."""
        group, ready = self.group, self._ready
        self._consumed = self._handed
        self._hungry.set()
        while True:
            if group.failure is not None:
                raise group.failure
            start = self._handed if self._ordered else next(iter(ready), -1)
            if start in ready:
                results, nbytes = ready.pop(start)
                self._held -= nbytes
                self._handed += len(results)
                self._pump()
                return start, results
            if self._error is not None and self._handed >= self._error[0]:
                raise self._error[1]
            if self._exhausted and not self._fed and self._handed == self._pulled:
                return None
            self._awaited = group.holds_pool = True
            changed = group.changed()
            self._pump()
            try:
                await changed
            finally:
                self._awaited, group.holds_pool = False, not self._lazy

    def _pump(self) -> None:
        """Send chunks until the workers have enough, or too much is waiting."""
        width, spread = self.group.width, min(self._size, _WIDEST_SPREAD) if self._singly else 1
        most = width if self._capped else (2 * width + 1) * spread
        lead = (_LEAD if self._awaited else 2) * width * spread
        while len(self._flying) < most and not self._closed and self.group.failure is None:
            size = 1 if self._singly else self._size
            if not self._has_room(start := self._backlog[0][0] if self._backlog else self._pulled):
                return
            if self._backlog:
                items = heappop(self._backlog)[1]
                if self._error is not None and start >= self._error[0]:
                    continue
            else:
                wanted = size if self._gathered or len(self._ready) < lead else 0
                if self._prefetch is not None:
                    room = self._prefetch - (self._pulled - self._consumed)
                    wanted = min(size, room, self._prefetch // (2 * width) or 1)
                if not wanted or not (items := self._pull(wanted)):
                    return
            self._send(start, items, min(size, len(items)))

    @functools.cached_property
    def _budget(self) -> float:
        share = _platform.available_memory() / 16
        return share if self._prefetch else min(share, _BYTES_PER_WORKER * self.group.width)

    def _has_room(self, start: int) -> bool:
        """Return whether the chunk that begins at this index may go now."""
        if self._held < CHUNK_BYTES or self._held < self._budget:
            return True
        # Results that come after this chunk do not count. They cannot leave before it, so we would wait for ever.
        waiting = 0 if self._gathered else sum(not self._ordered or index < start for index in self._ready)
        return len(self._flying) <= self.group.width and len(self._flying) + waiting < 2 * self.group.width

    def _send(self, start: int, items: list[Any], count: int) -> None:
        """Send up to ``count`` of the items as a chunk, and put the others in the backlog."""
        nbytes, journal = 0, None
        if self._weighs_items:
            while (nbytes := weigh(items[:count], self._last_item)) > 2 * CHUNK_BYTES and count > 1:
                count //= 2
            if nbytes > CHUNK_BYTES:
                self._size = min(self._size, count)
            self._last_item = items[count - 1]
        if self._journaled and count > 1:
            try:
                journal = self._journals.pop() if self._journals else Journal.allocate()
            except MemoryError:  # An item that goes alone needs none.
                count = self._fitting = self._size = 1
            else:
                journal.clear()
        if count < len(items):
            heappush(self._backlog, (start + count, items[count:]))
            items = items[:count]
        self._held += nbytes
        chunk = _Chunk(start, items, journal, nbytes)
        self._flying.add(self.group.add(self._body, (items, journal), self._on_end, chunk))

    def _pull(self, count: int) -> list[Any]:
        items: list[Any] = []
        if self._error is not None and self._error[0] <= self._pulled:
            return items
        if isinstance(self._source, AsyncIterator):
            items, self._fed[:count] = self._fed[:count], []
            self._hungry.set()
        elif not self._exhausted:
            began = perf_counter()
            try:
                self.group.context.run(self._read, self._source, items, count)
            except BaseException as error:
                self._end_input(self._pulled + len(items), error)
            self._pull_time = (perf_counter() - began) / (len(items) or 1)
        self._pulled += len(items)
        return items

    def _read(self, source: Iterator[Any], items: list[Any], count: int) -> None:
        """Read ``count`` items, or fewer if they turn out to be large."""
        step = count if self._in_memory else min(count, _READ_STEP, int(_STEP_TIME / (self._pull_time or 1)) + 1)
        self._look_at, stop_at = perf_counter() + _WEIGH_EVERY, perf_counter() + _LONGEST_READ
        for length in range(step, count + 1, step):
            items += islice(source, step)
            if len(items) < length:
                self._end_input(0, None)
                return
            if perf_counter() > self._look_at and length < count and self._read_enough(items, stop_at):
                return

    def _read_enough(self, items: list[Any], stop_at: float) -> bool:
        heavy = weigh(items[-1:], self._last_item) * min(len(items), _READ_STEP) > CHUNK_BYTES // 2
        self._look_at = perf_counter() + _WEIGH_EVERY
        return heavy or perf_counter() > stop_at

    async def _feed(self, source: AsyncIterator[Any]) -> None:
        loop, fed, stop_at = asyncio.get_running_loop(), self._fed, 0.0
        try:
            async for item in source:
                fed.append(item)
                most = self._size
                if (count := len(fed)) == 1:  # Should the source now make us wait, this item must not wait with it.
                    loop.call_soon(self._pump)
                    stop_at = perf_counter() + _LONGEST_READ
                elif not count % _READ_STEP and perf_counter() > self._look_at and self._read_enough(fed, stop_at):
                    most = 1  # Wait until all are taken.
                while len(fed) >= most or (self._prefetch is not None and not self._may_read_ahead(self._prefetch)):
                    self._hungry.clear()
                    await self._hungry.wait()
                    most = min(most, self._size)
        except BaseException as error:
            if self._closed:
                raise
            self._end_input(self._pulled + len(self._fed), error)
        else:
            self._end_input(0, None)

    def _may_read_ahead(self, prefetch: int) -> bool:
        return self._pulled + len(self._fed) - self._consumed < prefetch

    def _end_input(self, index: int, error: BaseException | None) -> None:
        self._exhausted = True
        if error is not None:
            self._fail_at(index, error)
        self.group.wake()

    def _fail_at(self, index: int, error: BaseException) -> None:
        if not self._lazy:
            self.group.fail(error)
        elif self._error is None or index < self._error[0]:
            self._error = index, error
            for part in [part for part in self._flying if part.tag.start >= index]:
                self.group.cancel(part)

    def _on_end(self, part: Part) -> None:
        self._flying.discard(part)
        group, failure, fields = self.group, part.failure, part.value
        start, items, journal, item_bytes = part.tag
        self._held -= item_bytes
        part.tag = part.value = None
        if self._closed or (self._error is not None and start >= self._error[0]):
            group.wake()
            return
        if failure is not None and (group.stop is not None or counts_as_cancelled(failure)):
            group.fail(failure)
            return
        unstarted = not journal.begun if journal else self._numbered and part.item == -1 and len(items) > 1
        if failure is not None and unstarted:
            # None has run, so one of the items cannot travel. Halving finds it.
            half = len(items) // 2
            heappush(self._backlog, (start, items[:half]))
            heappush(self._backlog, (start + half, items[half:]))
        else:
            reply = Reply._make(fields) if failure is None else Reply([Raised(failure)], failed=True)
            results, suspects = reply.results, 1
            if failure is not None and journal is not None:
                results[:0] = open_records(journal.read(), self._name)
            elif failure is not None:  # It ends the call, unless the item was alone.
                start, suspects = (start, len(items)) if part.item is None else (start + max(part.item, 0), 1)
            if reply.failed and self._numbered:
                _number_errors(results, start, suspects)
            if len(results) < len(items):
                heappush(self._backlog, (start + len(results), items[len(results) :]))
            nbytes = 0
            if not self._gathered:
                nbytes, self._last_result = weigh(results, self._last_result), results[-1]
            if failure is None:
                self._resize(len(results), reply.seconds, reply.full, item_bytes / len(items) + nbytes / len(results))
            self._accept(start, results, reply.failed, nbytes)
        if journal is not None:
            self._journals.append(journal)
        self._pump()
        if self._error or not self._ordered or self._handed in self._ready:
            group.wake()

    def _accept(self, start: int, results: list[Any], failed: bool, nbytes: int) -> None:
        error = None
        if failed and self._go_on:
            results = [result.error if type(result) is Raised else result for result in results]
        elif failed:
            position = [*map(type, results)].index(Raised)
            results, error = results[:position], results[position].error
        if results:
            self._ready[start] = results, nbytes
            self._held += nbytes
            self.done += len(results)
        if error is not None:
            self._fail_at(start + len(results) if self._ordered else self.done, error)

    def _resize(self, count: int, seconds: float, full: bool, item_bytes: float) -> None:
        """Choose the size of the next chunks from the time and bytes that ``count`` items have just taken."""
        group = self.group
        self._item_time = (self._item_time + seconds / count) / 2 if self._item_time else seconds / count
        self._fitting = count if full else min(self._fitting * 1.05, LARGEST_CHUNK)
        size = min(self._chunk_time / max(self._item_time, self._pull_time, 1e-9), self._fitting)
        size = min(size, CHUNK_BYTES / (item_bytes or 1))
        if group.weight:  # What the chunk came to when it was pickled.
            size = min(size, CHUNK_BYTES * count / group.weight)
            group.weight = group.weight * 7 // 8  # Light chunks do not report theirs, so a heavy one has to fade.
        # Growing with the count keeps the read-ahead in proportion to what the consumer has wanted so far.
        warmed = self._handed - _SINGLES_FIRST if self._lazy else 4 * self.done
        self._size = max(1, int(min(size, warmed // 4 + 1)))
