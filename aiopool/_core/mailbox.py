"""How outcomes get back to the loop that is waiting for them."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextvars import Context

from .. import _platform
from .jobs import Job
from .queues import LoopQueues, Queue


class LoopMailbox(LoopQueues[Job]):
    """A loop's owner, and its mailbox. Made on that loop."""

    main: Queue[Job]  # For jobs with no preference.

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        super().__init__(splits=loop is not None)
        self.loop = loop
        self.closed: Callable[[], bool] = bool if loop is None else loop.is_closed
        self.cpu_clock = None if loop is None else _platform.cpu_clock()
        self.watchlist: _platform.Watchlist | None = None  # The worker processes whose results this loop reads itself.
        self.heartbeat = True  # Set by the loop when it reads them, and cleared by the supervisor.
        self.stalled = False  # The loop has left results unread, so the supervisor reads for it.
        self._finished: deque[Job] = deque()  # Any thread appends; the loop pops.
        self._poked = False
        self._context = Context()

    def post(self, job: Job) -> None:
        """Have a job delivered. Call it without the engine's lock, as delivery without a loop runs users' code."""
        if self.loop is None:
            try:
                job.deliver()
            except (SystemExit, asyncio.CancelledError):  # From a future's callback. We are on a thread of the pool's.
                logging.getLogger("aiopool").exception("Error in a future's callback")
            return
        self._finished.append(job)
        if not self._poked:
            self.poke()

    def poke(self) -> None:
        """Wake the loop. That takes a while, so whoever is about to `post` may do it ahead."""
        if self.loop is not None and not self._poked:
            self._poked = True
            try:
                self.loop.call_soon_threadsafe(self._drain, context=self._context)
            except RuntimeError:
                self.abandon()

    def _drain(self) -> None:
        # Clear the flag before draining. Otherwise: 1. we drain; 2. a worker appends, sees the flag and skips
        # the wake-up; 3. we clear it, and that result is stranded.
        self._poked = self.stalled = False
        finished = self._finished
        for _ in range(len(finished)):
            finished.popleft().deliver()

    def abandon(self) -> None:
        """Drop what is in the mailbox of a loop that has closed."""
        self._poked = False
        try:
            while True:
                self._finished.popleft().abandon()
        except IndexError:
            pass


def port_of(job: Job) -> LoopMailbox:
    return job.queue.owner  # type: ignore[return-value]


def post(job: Job) -> None:
    port_of(job).post(job)
