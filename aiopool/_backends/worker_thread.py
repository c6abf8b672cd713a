"""One thread of the thread backend or of the executor backend."""

from __future__ import annotations

import math
import threading

from .._core.slots import WorkerSlot
from .._worker import context


class WorkerThread(context.Worker):
    def __init__(self, slot: WorkerSlot, owner: object) -> None:
        super().__init__(slot.index, owner)
        self.slot = slot
        self.thread: threading.Thread | None = None
        self.cpu_clock: int | None = None  # Written by the thread, like the next four.
        self.awake = False
        self.started = 0.0  # When its job began, or else when the last one ended.
        self.waited = math.inf  # Seconds that it last waited for a job.
        self.spins_on: int | None = None  # Its CPU, while it spins after a brief job.
        self.asked_to_yield = False
        self.caller_cpu = -1  # Where the thread that last sent it a job was running.
        # Held: there is nothing for the thread, which sleeps by waiting for this lock.
        # Free: the slot has a new job, or the pool has closed. The thread takes it as it wakes, so it is held again.
        # It is released only under the dispatcher's lock, and so never twice.
        self.wakeup = threading.Lock()
        self.wakeup.acquire()

    def cancelled(self) -> bool:
        job = self.slot.job
        return job is not None and job.stop is not None

    def wanted(self) -> bool:
        return self.asked_to_yield

    def close(self) -> None:
        self.cpu_clock, self.awake = None, False
        super().close()
