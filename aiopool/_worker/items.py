"""What a stream puts on a worker: a chunk of items, and the journal that keeps their fates apart."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable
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
_ATOMS = frozenset({NoneType, bool, int, float, str, bytes})  # Plain pickle does these in a fifth of the codec's time.


class Journal:
    """Shared memory that holds a chunk's results so far, and outlives its worker. Writing takes no system call.

    An item begins only when the result of the one before it is in the journal. So whatever fault ends the chunk
    belongs to the last item that began, and those after it have not run. That item's result is the chunk's reply.
    """

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        memory = memoryview(lease).cast("B")
        # Mark 0 counts the items that have begun. Mark n is where the n-th pickle ends.
        self._marks, self._pickles = memory[:_MARKS_BYTES].cast("I"), memory[_MARKS_BYTES:_JOURNAL_BYTES]
        self._used = 0
        # In the worker, the same results while they are all atoms. One pickle of them is far quicker to read.
        self.atoms: list[Any] | None = []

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

    def advance(self, results: list[Any]) -> bool:
        """Move the last item's result here and begin the next item. Returns false if that result does not fit."""
        marks = self._marks
        begun = marks[0]
        if results:
            value = results[0]
            atom = type(value) in _ATOMS
            data = pickle.dumps(value, 5) if atom else _pack_small(value)
            start = self._used
            if data is None or (end := start + len(data)) > _JOURNAL_BYTES - _MARKS_BYTES:
                return False
            self._pickles[start:end] = data
            self._used = marks[begun] = end
            del results[0]
            if not atom:
                self.atoms = None
            elif self.atoms is not None:
                self.atoms.append(value)
        marks[0] = begun + 1
        return True

    def read(self, name: str) -> list[Any]:
        """Return the results of all items but the last that began."""
        results = []
        for start, end in itertools.pairwise([0, *self._marks[1 : self.begun]]):
            try:
                results.append(pickle.loads(self._pickles[start:end]))
            except BaseException as problem:
                results.append(Raised(codec.failure(f"unpickle the result of {name}", problem)))
        return results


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

    Returns the results (at least those that are not in the journal), whether any is a `Raised`, whether the journal
    ran out, and the time taken.
    """
    results: list[Any] = []
    failed = full = False
    began = perf_counter()
    deadline = began + seconds
    try:
        for item in items:
            if journal is not None and (full := not journal.advance(results)):
                break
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
        if journal is not None and journal.atoms:
            results = journal.atoms + results
        return results, failed, full, perf_counter() - began
    finally:
        del results, items, journal  # An error's traceback holds this frame, and would keep them alive in a cycle.
