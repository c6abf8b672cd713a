"""Feeds a lazy supply of items to the workers in chunks, and hands their results on."""

from __future__ import annotations

import asyncio
import functools
import itertools
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from time import perf_counter
from typing import Any, NamedTuple, Self

from .._core.futures import wait_out
from .._core.jobs import Part, counts_as_cancelled
from .._errors import add_note
from .._pickling.exceptions import Raised
from .._pickling.pack_state import Mode
from .._worker.items import Reply, Terms, run_items
from .._worker.records import LARGEST_CHUNK, Journal, open_records
from .group import Call, CallGroup

_CHUNK_BYTES = 2 << 20  # What a chunk may carry there and back.
_WIDEST_SPREAD = 64  # Items that are queued one by one in place of a chunk.
_SINGLES_FIRST = 32  # Items of an iterated map that go one by one, as its consumer may want only a few.
_LEAD = 32  # Finished chunks for each worker that may wait behind a slow one.


def _bulk(value: object) -> int:
    """Return the bytes that a string, buffer or array owns. Other types may take long to say, or raise."""
    return sys.getsizeof(value) if type(value).__module__ in ("builtins", "numpy") else 0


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


class ChunkFeeder:
    """Everything here runs on the caller's loop. Use it with ``async with``, and call `take` until it gives nothing.

    A chunk stops early when its time is up, and the rest of it is queued again. So a run of slow items among quick
    ones holds a worker for one item only. If the consumer gets the results beside a crash, a `Journal` saves them.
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
    ) -> None:
        self.group = group = CallGroup(call, timeout_each=timeout_each)
        group.holds_pool = not lazy
        self._chunk_time = call.engine.chunk_time
        remote = call.copies and call.engine.kind == "executor"  # Its workers cannot map a journal.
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
        self._flying: set[Part] = set()
        self._backlog: deque[tuple[int, list[Any]]] = deque()  # What chunks left undone, by first index.
        self._ready: dict[int, list[Any]] = {}  # Results, by first index.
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
            self._error = None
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
                results = ready.pop(start)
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
        width, spread = self.group.width, min(self._size, _WIDEST_SPREAD) if self._singly else 1
        size = 1 if self._singly else self._size
        most = width if self._capped else (2 * width + 1) * spread
        lead = (_LEAD if self._awaited else 2) * width * spread
        while len(self._flying) < most and not self._closed and self.group.failure is None:
            if self._backlog:
                start, items = self._backlog.popleft()
                if self._error is not None and start >= self._error[0]:
                    continue
                if len(items) > size:
                    self._backlog.appendleft((start + size, items[size:]))
                    items = items[:size]
            else:
                wanted = size if self._gathered or len(self._ready) < lead else 0
                if self._prefetch is not None:
                    room = self._prefetch - (self._pulled - self._consumed)
                    wanted = min(size, room, self._prefetch // (2 * width) or 1)
                start = self._pulled
                if not wanted or not (items := self._pull(wanted)):
                    return
            self._send(start, items)

    def _send(self, start: int, items: list[Any]) -> None:
        journal = None
        if self._journaled and len(items) > 1:
            try:
                journal = self._journals.pop() if self._journals else Journal.allocate()
            except MemoryError:  # An item that goes alone needs none.
                self._backlog.appendleft((start + 1, items[1:]))
                items, self._fitting, self._size = items[:1], 1, 1
            else:
                journal.clear()
        self._flying.add(self.group.add(self._body, (items, journal), self._on_end, _Chunk(start, items, journal)))

    def _pull(self, count: int) -> list[Any]:
        items: list[Any] = []
        if self._error is not None and self._error[0] <= self._pulled:
            return items
        if isinstance(self._source, AsyncIterator):
            items, self._fed = self._fed[:count], self._fed[count:]
            self._hungry.set()
        elif not self._exhausted:
            began = perf_counter()
            try:
                self.group.context.run(items.extend, itertools.islice(self._source, count))
            except BaseException as error:
                self._end_input(self._pulled + len(items), error)
            else:
                if len(items) < count:
                    self._end_input(0, None)
            self._pull_time = (perf_counter() - began) / count
        self._pulled += len(items)
        return items

    async def _feed(self, source: AsyncIterator[Any]) -> None:
        loop = asyncio.get_running_loop()
        try:
            async for item in source:
                self._fed.append(item)
                if len(self._fed) == 1:  # Should the source now make us wait, this item must not wait with it.
                    loop.call_soon(self._pump)
                while len(self._fed) >= self._size or not self._may_read_ahead():
                    self._hungry.clear()
                    await self._hungry.wait()
        except BaseException as error:
            if self._closed:
                raise
            self._end_input(self._pulled + len(self._fed), error)
        else:
            self._end_input(0, None)

    def _may_read_ahead(self) -> bool:
        return self._prefetch is None or self._pulled + len(self._fed) - self._consumed < self._prefetch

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
        start, items, journal = part.tag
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
            self._backlog.extendleft([(start + half, items[half:]), (start, items[:half])])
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
                self._backlog.append((start + len(results), items[len(results) :]))
            if failure is None:
                self._resize(len(results), reply.seconds, reply.full, _bulk(items[0]) + _bulk(results[0]))
            self._accept(start, results, reply.failed)
        if journal is not None:
            self._journals.append(journal)
        self._pump()
        if self._error or not self._ordered or self._handed in self._ready:
            group.wake()

    def _accept(self, start: int, results: list[Any], failed: bool) -> None:
        error = None
        if failed and self._go_on:
            results = [result.error if type(result) is Raised else result for result in results]
        elif failed:
            position = [*map(type, results)].index(Raised)
            results, error = results[:position], results[position].error
        if results:
            self._ready[start] = results
            self.done += len(results)
        if error is not None:
            self._fail_at(start + len(results) if self._ordered else self.done, error)

    def _resize(self, count: int, seconds: float, full: bool, item_bytes: int) -> None:
        group = self.group
        self._item_time = (self._item_time + seconds / count) / 2 if self._item_time else seconds / count
        self._fitting = count if full else min(self._fitting * 1.05, LARGEST_CHUNK)
        size = min(self._chunk_time / max(self._item_time, self._pull_time, 1e-9), self._fitting)
        size = min(size, _CHUNK_BYTES / (item_bytes or 1))  # Threads report no weight.
        if group.weight:
            size = min(size, _CHUNK_BYTES * count / group.weight)
            group.weight = group.weight * 7 // 8  # Light chunks do not report theirs, so a heavy one has to fade.
        # Growing with the count keeps the read-ahead in proportion to what the consumer has wanted so far.
        warmed = self._handed - _SINGLES_FIRST if self._lazy else 4 * self.done
        self._size = max(1, int(min(size, warmed // 4 + 1)))
