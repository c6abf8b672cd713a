"""Shared memory that is kept warm for a handle's declared arrays."""

from __future__ import annotations

import weakref

from .. import _locks
from .._shm import heap
from .runtime import Runtime

_lock = _locks.new()
_standing: weakref.WeakKeyDictionary[Runtime, set[Reservation]] = weakref.WeakKeyDictionary()  # Under the lock.


class Reservation:
    """It lasts until `end`, or until its pool closes."""

    def __init__(self) -> None:
        self._slots: list[tuple[heap.Heap, int, int]] = []  # Where, how many bytes, and how many of them.
        self._fellows: set[Reservation] = set()

    def make(self, runtime: Runtime, sizes: list[int], count: int) -> None:
        """Fault in ``count`` slots of each size. That takes a while, so call it off the loop."""
        with _lock:
            first = runtime not in _standing
            fellows = self._fellows = _standing.setdefault(runtime, set())
        fellows.add(self)
        if first:
            runtime.closed.add_done_callback(lambda _: _end_all(fellows))
        for size in sizes:
            self._slots.append((heap.local, size, count))
            heap.local.reserve(size, count)
        if runtime.closed.done():
            self.end()

    def end(self) -> None:
        self._fellows.discard(self)
        try:
            while True:  # A handle and its closing pool may both be here, so each slot is popped by one of them.
                owner, size, count = self._slots.pop()
                if owner is heap.local:  # A forked child has a heap of its own, in which nothing was reserved.
                    owner.reserve(size, -count)
        except IndexError:
            pass


def _end_all(reservations: set[Reservation]) -> None:
    for reservation in reservations.copy():
        reservation.end()
