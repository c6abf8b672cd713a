"""Which of an engine's seats have a worker, and when to try again for those that do not."""

from __future__ import annotations

import math
from collections.abc import Sequence
from concurrent.futures import Future
from time import perf_counter
from types import TracebackType

from .._errors import PoolClosed
from .lock import DeferringLock
from .queues import members, span_mask
from .slots import State, WorkerSlot

_RETRY_AFTER = 1.0  # Seconds for which a failed start answers new calls, so that there is no storm of respawns.


def promise() -> Future[None]:
    """Return a future that those who wait for it cannot cancel."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future


class Roster:
    """All of it is under the engine's lock."""

    def __init__(self, seats: Sequence[WorkerSlot], lock: DeferringLock) -> None:
        self._seats, self._deciding = seats, lock
        self.down = span_mask(0, len(seats))
        self._failure: BaseException | None = None  # Why a worker last failed to start, or that the pool has ended.
        self._frames: TracebackType | None = None
        self._retry_at = 0.0
        self._watchers: list[Future[None]] = []

    def due(self) -> list[WorkerSlot]:
        """Return the seats whose workers should be started now, and count them as starting."""
        # After a failure, let the others of that round end too. Otherwise workers that fail by turns are never all
        # down at once, and the waiting calls never get the error.
        if perf_counter() < self._retry_at or (self._failure is not None and self.starting()):
            return []
        seats = [self._seats[worker] for worker in members(self.down)]
        self.down, self._failure = 0, None
        for seat in seats:
            seat.state = State.STARTING
        return seats

    def starting(self) -> bool:
        return any(seat.state is State.STARTING for seat in self._seats)

    def refusal(self) -> BaseException | None:
        """Return the error for calls whose workers are all down, if they are not to wait for a restart."""
        # Many calls raise this one object, and each would add its own frames for the next to see.
        return None if self._failure is None else BaseException.with_traceback(self._failure, self._frames)

    def arrived(self, seat: WorkerSlot) -> None:
        seat.state = State.UP
        self.report()

    def lost(self, seat: WorkerSlot, error: BaseException | None) -> None:
        """Leave a seat empty until there is work for it. With an error, also until it is time to try again."""
        seat.state = State.DOWN
        self.down |= seat.bit
        if error is not None and self._retry_at != math.inf:
            self._failure, self._frames, self._retry_at = error, error.__traceback__, perf_counter() + _RETRY_AFTER
        self.report()

    def close(self) -> None:
        self._failure, self._frames, self._retry_at = PoolClosed("The pool is closed."), None, math.inf
        for seat in self._seats:
            self.lost(seat, None)

    def watch(self) -> Future[None]:
        """Forget any failure, and return a future that `report` ends once no worker is starting."""
        if self._retry_at != math.inf:
            self._failure, self._retry_at = None, 0.0
        self._watchers.append(promise())
        return self._watchers[-1]

    def report(self) -> None:
        while self._watchers and not self.starting():
            watcher = self._watchers.pop()
            step = watcher.set_result if self._failure is None else watcher.set_exception
            self._deciding.afterwards.append((step, self._failure))
