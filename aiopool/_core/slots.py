"""Worker slots and their states. Only the methods of `Slots` change a slot's state.

DOWN ──start_due──▶ STARTING ──mark_up──▶ UP ──mark_stopping──▶ STOPPING

From any state, `restart` leads to STARTING and `mark_down` to DOWN.
"""

from __future__ import annotations

import enum
import math
from collections import deque
from concurrent.futures import Future
from time import perf_counter
from types import TracebackType

from .._errors import PoolClosed
from .._locks import DeferringLock
from .counters import WorkerStats
from .jobs import Job
from .queues import members, span_mask

_RETRY_AFTER = 1.0  # Seconds for which a failed start answers new calls, so that there is no storm of restarts.


class SlotState(enum.Enum):
    DOWN = enum.auto()
    STARTING = enum.auto()  # Its worker runs only system jobs.
    UP = enum.auto()
    STOPPING = enum.auto()  # Its worker is dying, and gets no more jobs.


DOWN, STARTING, UP, STOPPING = SlotState


class WorkerSlot:
    """A worker's place in a pool, which stays when the worker is replaced. Only the dispatcher writes it."""

    def __init__(self, kind: str, index: int) -> None:
        self.index, self.name, self.bit = index, f"{kind}-{index}", 1 << index
        self.state = DOWN
        self.job: Job | None = None  # The first job for which the worker has yet to answer.
        self.batch: deque[Job] = deque()  # The jobs behind it.
        self.sent_at = 0.0  # When a backend that packs its batches sent this one. 0 until then.
        self.expected = 0.0  # Seconds that the batch should take.
        self.system_jobs: deque[Job] = deque()  # The pool's own, which go before all others.
        self.stopping: Job | None = None  # The last job that was told to stop while it ran.
        self.stopped_at = self.interrupted_at = 0.0  # When it was told, and when it was interrupted or else 0.
        self.stats = WorkerStats(self.name, self.bit)


def promise() -> Future[None]:
    """Return a future that those who wait for it cannot cancel."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future


class Slots(list[WorkerSlot]):
    """One backend's slots, and when to try again for those without a worker. Use it under the dispatcher's lock."""

    def __init__(self, kind: str, size: int, lock: DeferringLock) -> None:
        super().__init__(WorkerSlot(kind, index) for index in range(size))
        self.down = span_mask(0, size)
        self._lock = lock
        self._failure: BaseException | None = None  # Why a worker last failed to start, or that the pool has ended.
        self._frames: TracebackType | None = None
        self._retry_at = 0.0
        self._watchers: list[Future[None]] = []

    def start_due(self) -> list[WorkerSlot]:
        """Return the slots whose workers should be started now."""
        # After a failure, let the others of that round end too. Otherwise workers that fail by turns are never all
        # down at once, and the waiting calls never get the error.
        if perf_counter() < self._retry_at or (self._failure is not None and self._any_starting()):
            return []
        due = [self[worker] for worker in members(self.down)]
        self.down, self._failure = 0, None
        for slot in due:
            slot.state = STARTING
        return due

    def mark_up(self, slot: WorkerSlot) -> None:
        assert slot.state is STARTING
        slot.state = UP
        self.report()

    def mark_stopping(self, slot: WorkerSlot) -> None:
        if slot.state is UP:
            slot.state = STOPPING

    def restart(self, slot: WorkerSlot) -> None:
        slot.state = STARTING
        slot.stats.restarts += 1

    def mark_down(self, slot: WorkerSlot, error: BaseException | None) -> None:
        """Leave a slot empty until there is work for it. With an error, also until it is time to try again."""
        slot.state = DOWN
        self.down |= slot.bit
        if error is not None and self._retry_at != math.inf:
            self._failure, self._frames, self._retry_at = error, error.__traceback__, perf_counter() + _RETRY_AFTER
        self.report()

    def close(self) -> None:
        self._failure, self._frames, self._retry_at = PoolClosed("The pool is closed."), None, math.inf
        for slot in self:
            self.mark_down(slot, None)

    def refusal(self) -> BaseException | None:
        """Return the error for calls whose workers are all down, if they are not to wait for a restart."""
        # Many calls raise this one object, and each would add its own frames for the next to see.
        return None if self._failure is None else BaseException.with_traceback(self._failure, self._frames)

    def watch(self) -> Future[None]:
        """Forget any failure, and return a future that `report` ends once no worker is starting."""
        if self._retry_at != math.inf:
            self._failure, self._retry_at = None, 0.0
        self._watchers.append(promise())
        return self._watchers[-1]

    def report(self) -> None:
        while self._watchers and not self._any_starting():
            watcher = self._watchers.pop()
            step = watcher.set_result if self._failure is None else watcher.set_exception
            self._lock.deferred.append((step, self._failure))

    def _any_starting(self) -> bool:
        return any(slot.state is STARTING for slot in self)
