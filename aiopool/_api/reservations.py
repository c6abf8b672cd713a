"""Shared memory that is kept warm for a handle's declared arrays."""

from __future__ import annotations

import contextlib
import weakref

from .._shm import heap
from .runtime import Runtime

_by_runtime: weakref.WeakKeyDictionary[Runtime, set[Reservation]] = weakref.WeakKeyDictionary()


class Reservation:
    """It lasts until `end`, or until its pool closes."""

    def __init__(self) -> None:
        self._slots: list[tuple[heap.Heap, int, int]] = []  # Where, how many bytes, and how many of them.
        self._active: set[Reservation] = set()  # All of its pool's, once it is made.

    def make(self, runtime: Runtime, sizes: list[int], count: int) -> None:
        """Fault in ``count`` slots of each size. That takes a while, so call it off the loop."""
        active = _by_runtime.setdefault(runtime, self._active)
        if active is self._active:  # It is the first.
            runtime.closed.add_done_callback(lambda _: _end_all(active))
        self._active = active
        active.add(self)
        for size in sizes:
            self._slots.append((heap.local, size, count))
            heap.local.reserve(size, count)
        if runtime.closed.done():
            self.end()

    def end(self) -> None:
        self._active.discard(self)
        with contextlib.suppress(IndexError):
            while True:  # A handle and its closing pool may both be here, so each slot is popped by one of them.
                owner, size, count = self._slots.pop()
                if owner is heap.local:  # A forked child has a heap of its own, in which nothing was reserved.
                    owner.reserve(size, -count)


def _end_all(reservations: set[Reservation]) -> None:
    for reservation in reservations.copy():
        reservation.end()
