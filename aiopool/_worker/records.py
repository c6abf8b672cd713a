"""Keeps a chunk's results as they were when each item ended, since the next item may fill the same buffer again.

A record is a value that cannot change any more, or a tuple of ``...`` and a packed value, which can fail by itself.
That is a pickle of a `series`, or else a tuple of one payload, followed by its leases.
"""

from __future__ import annotations

import functools
import itertools
import marshal
import math
import numbers
import sys
from collections.abc import Callable, Iterator
from types import NoneType
from typing import Any, Self

from .._imports import late
from .._pickling import codec, series
from .._pickling.exceptions import Raised
from .._pickling.pack_state import SLOT_THRESHOLD, PackState
from .._shm import heap
from .._shm.segments import Lease
from .context import Interrupted

LARGEST_CHUNK = 4096  # Items.
CHUNK_BYTES = 2 << 20  # What a chunk should carry, there and back.
ATOMS = frozenset({NoneType, bool, int, float, str, bytes})
only_atoms = ATOMS.issuperset
UNFIT = object()
_IMMUTABLE_NUMBERS = "builtins", "decimal", "fractions", "numpy"  # Their modules.
_MARKS_BYTES = 4 * LARGEST_CHUNK
_JOURNAL_BYTES = 128 << 10  # The caller's loop reads it whole, so it is less than a loop may copy.


def recorders(journaled: bool, remote: bool) -> Iterator[Callable[[Any], Any]]:
    """Yield ways to record a result that is neither an atom nor a tuple of them, cheapest first.

    One that cannot do it returns None. The next then takes over for the rest of the chunk, as results tend to be alike.
    """
    yield _copy_flat if journaled else _copy
    yield series.Writer(remote).dumps
    yield functools.partial(_pack, journaled, remote)


def _copy_flat(value: Any) -> Any:
    kind = type(value)
    flat = (kind is list or (kind is dict and only_atoms(map(type, value.values())))) and only_atoms(map(type, value))
    return value.copy() if flat else None


def _copy(value: Any) -> Any:
    """A journal cannot hold these."""
    if (kind := type(value)) is dict or kind is list:
        return _copy_flat(value)
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        small = value.base is None and value.nbytes < SLOT_THRESHOLD and not value.dtype.hasobject
        return value.copy("K") if small else None
    if issubclass(kind, tuple):  # A named tuple.
        return value if not kind.__dictoffset__ and only_atoms(map(type, value)) else None
    return value if issubclass(kind, numbers.Number) and kind.__module__ in _IMMUTABLE_NUMBERS else None


def _pack(journaled: bool, remote: bool, value: Any) -> Any:
    packing = PackState(reply=True, remote=remote, budget=SLOT_THRESHOLD - 1 if journaled else math.inf)
    try:
        codec.pack(value, packing, sys.maxsize)  # The reply's length has to show how much there is to unpickle.
    except Interrupted:
        raise
    except BaseException:  # It goes in the reply as it is, which reports the problem if it was anything but its size.
        return UNFIT
    return UNFIT if journaled and packing.leases else (..., (packing.payload,), *packing.leases.values())


def open_records(records: list[Any], name: str) -> list[Any]:
    """Replace records by the results that they stand for."""
    loads = series.Reader().loads
    with late:  # Pickle imports what it names.
        for index, entry in enumerate(records):
            if type(entry) is tuple and entry and entry[0] is ...:
                try:
                    records[index] = loads(entry) if type(entry[1]) is bytes else codec.unpack(entry[1][0])
                except BaseException as problem:
                    records[index] = Raised(codec.failure(f"unpickle the result of {name}", problem))
    return records


class Journal:
    """Shared memory that holds a chunk's records so far, and outlives its worker. Writing takes no system call.

    An item begins only when the record of the one before it is in the journal. So whatever fault ends the chunk
    belongs to the last item that began, and those after it have not run. It is read only if there is no reply.
    """

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        memory = memoryview(lease).cast("B")
        # Mark 0 counts the items that have begun. Mark n is where the n-th record ends.
        self._marks, self._records = memory[:_MARKS_BYTES].cast("I"), memory[_MARKS_BYTES:_JOURNAL_BYTES]
        self.full = False  # In the worker: a record did not fit.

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

    def admit(self, items: list[Any], records: list[Any]) -> Iterator[Any]:
        """Yield each item once the last of ``records`` has been written. It ends early if one does not fit."""
        marks, memory, dumps = self._marks, self._records, marshal.dumps
        start, room = 0, len(memory)
        for begun, item in enumerate(items):
            if begun:
                if (end := start + len(data := dumps(records[-1]))) > room:
                    self.full = True
                    return
                memory[start:end] = data
                marks[begun] = start = end
            marks[0] = begun + 1
            yield item

    def read(self) -> list[Any]:
        """Return the records of all items but the last that began."""
        edges = itertools.pairwise([0, *self._marks[1 : self.begun]])
        return [marshal.loads(self._records[start:end]) for start, end in edges]
