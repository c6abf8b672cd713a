"""What a stream puts on a worker: a chunk of items, and the journal that keeps their fates apart."""

from __future__ import annotations

import itertools
import marshal
import pickle
from collections.abc import Callable, Iterator
from time import perf_counter
from types import CoroutineType, NoneType
from typing import Any, Self

from .._errors import contain
from .._transport import codec, heap
from .._transport.exceptions import Raised
from .._transport.parcel import SLOT_THRESHOLD, Parcel
from .._transport.segments import Lease
from . import context
from .bodies import settle

LARGEST_CHUNK = 4096  # Items.
_MARKS_BYTES = 4 * LARGEST_CHUNK
_JOURNAL_BYTES = 128 << 10  # The caller's loop reads it whole, so it is less than a loop may copy.
_ATOMS = frozenset({NoneType, bool, int, float, str, bytes})


class Journal:
    """Shared memory that holds a chunk's results so far, and outlives its worker. Writing takes no system call.

    An item begins only when the result of the one before it is in the journal. So whatever fault ends the chunk
    belongs to the last item that began, and those after it have not run. That item's result is only in the reply.

    The other results become records: a number or a string as it is, and anything else as a tuple of its pickle, which
    can then fail by itself. The reply has them too, so the journal is read only when there is none.
    """

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        memory = memoryview(lease).cast("B")
        # Mark 0 counts the items that have begun. Mark n is where the n-th record ends.
        self._marks, self._records = memory[:_MARKS_BYTES].cast("I"), memory[_MARKS_BYTES:_JOURNAL_BYTES]
        self.full = False  # In the worker: a result did not fit.

    def __reduce__(self) -> Any:
        return Journal, (self._lease,)

    @classmethod
    def allocate(cls) -> Self:
        return cls(heap.allocate(_JOURNAL_BYTES)[0])

    @property
    def begun(self) -> int:
        return self._marks[0]

    def clear(self) -> None:
        self._marks[0] = 0

    def admit(self, items: list[Any], results: list[Any]) -> Iterator[Any]:
        """Yield each item once the last of ``results`` has been recorded. It ends early if one does not fit."""
        marks, records, dumps = self._marks, self._records, marshal.dumps
        start, room = 0, len(records)
        for begun, item in enumerate(items):
            if begun:
                record = results[-1]
                if type(record) not in _ATOMS and (record := (_pack_small(record),))[0] is None:
                    break
                if (end := start + len(data := dumps(record))) > room:
                    break
                records[start:end] = data
                marks[begun] = start = end
                results[-1] = record
            marks[0] = begun + 1
            yield item
        else:
            return
        self.full = True

    def read(self) -> list[Any]:
        """Return the records of all items but the last that began."""
        edges = itertools.pairwise([0, *self._marks[1 : self.begun]])
        return [marshal.loads(self._records[start:end]) for start, end in edges]


def open_records(records: list[Any], name: str) -> list[Any]:
    """Return the results that records stand for."""

    def load(data: bytes) -> Any:
        try:
            return pickle.loads(data)
        except BaseException as problem:
            return Raised(codec.failure(f"unpickle the result of {name}", problem))

    return [load(*record) if type(record) is tuple else record for record in records]


def _pack_small(value: object) -> bytes | None:
    """Return the pickle of a value that needs no shared memory of its own."""
    try:
        wire = codec.pack(value, Parcel(reply=True, budget=SLOT_THRESHOLD - 1)).wire
    except context.Interrupted:
        raise
    except BaseException:  # It goes in the reply, which reports the problem if it was anything but its size.
        return None
    return wire if type(wire) is bytes else None


def run_items(
    fn: Callable[..., Any], star: bool, go_on: bool, seconds: float, items: list[Any], journal: Journal | None
) -> tuple[list[Any], bool, bool, float]:
    """Call ``fn`` on items until they, the time or the journal run out.

    Returns the results (with a journal, all but the last as records), whether any is a `Raised`, whether the journal
    ran out, and the time taken.
    """
    results: list[Any] = []
    failed = False
    began = perf_counter()
    deadline = began + seconds
    try:
        for item in items if journal is None else journal.admit(items, results):
            try:
                value = fn(*item) if star else fn(item)
                results.append(settle(value) if type(value) is CoroutineType else value)
            except BaseException as error:
                if context.cancelled():
                    raise
                failed = True
                results.append(Raised(contain(error)))
                if not go_on:
                    break
            if perf_counter() > deadline:
                break
        return results, failed, journal is not None and journal.full, perf_counter() - began
    finally:
        del results, items, journal  # An error's traceback holds this frame, and would keep them alive in a cycle.
