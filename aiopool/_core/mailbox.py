"""How outcomes get back to the loop that is waiting for them."""

from __future__ import annotations

import asyncio
import logging
import weakref
from collections import deque
from collections.abc import Callable
from contextvars import Context
from time import perf_counter

from .. import _platform
from .._errors import pass_on_ctrl_c
from .._loops import running_loop
from .jobs import Job
from .queues import LoopQueues, Queue


class LoopMailbox(LoopQueues[Job]):
    """A loop's queues, and its jobs that have ended. Make it on that loop. One more serves callers without a loop."""

    main: Queue[Job]  # For jobs with no preference.

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        super().__init__(splits=loop is not None)
        self.loop = None if loop is None else weakref.ref(loop)  # Weak, as an idle pool does not see a loop close.
        self.cpu_clock = None if loop is None else _platform.cpu_clock()
        self.drains = 0  # Written by the loop. It rises only while the loop is not blocked.
        self._ended: deque[Job] = deque()  # Any thread appends; the loop pops.
        self._woken = False  # The loop will drain the mailbox without being told.
        self._context = Context()
        self._awake_until = 0.0  # Only the loop uses it. 0 unless `_poll` is scheduled.

    def closed(self) -> bool:
        return self.loop is not None and ((loop := self.loop()) is None or loop.is_closed())

    def post(self, job: Job) -> None:
        """Have a job delivered. Call it without the dispatcher's lock: with no loop, that runs users' callbacks."""
        if self.loop is None:
            try:
                job.deliver()
            except BaseException as error:  # From a future's callback. Other jobs depend on this thread.
                pass_on_ctrl_c(error)
                logging.getLogger("aiopool").exception("Error in a future's callback")
            return
        self._ended.append(job)
        if not self._woken:
            self.wake()

    def wake(self) -> None:
        """Wake the loop. That takes a while, so whoever is about to `post` may do it ahead."""
        if self.loop is not None and not self._woken:
            self._woken = True
            try:
                self.loop().call_soon_threadsafe(self._drain, context=self._context)  # type: ignore[union-attr]
            except (RuntimeError, AttributeError):  # The loop has closed, or is gone.
                self.abandon()

    def _drain(self) -> None:
        # Clear the flag before draining. Otherwise: 1. we drain; 2. a worker appends, sees the flag and skips
        # the wake-up; 3. we clear it, and that result is stranded.
        self._woken = False
        self.drains += 1
        ended = self._ended
        for _ in range(len(ended)):
            ended.popleft().deliver()

    def stay_awake(self, seconds: float, collect: Callable[[LoopMailbox], bool] | None = None) -> None:
        """If this is the running loop, keep it turning until a job is posted, ``collect`` finds one, or time is up.

        Its other tasks go on as usual. Sleeping and being woken would take longer than a brief job.
        """
        if self.loop is not None and (loop := self.loop()) is running_loop() and loop is not None:
            if not self._awake_until:
                loop.call_soon(self._poll, loop, collect, context=self._context)
            self._awake_until, self._woken = perf_counter() + seconds, True

    def _poll(self, loop: asyncio.AbstractEventLoop, collect: Callable[[LoopMailbox], bool] | None) -> None:
        try:
            until, self._awake_until = self._awake_until, 0.0
            _platform.pause()  # The worker may be waiting for this CPU, or for the GIL.
            if self._ended or (collect is not None and collect(self)) or perf_counter() > until:
                return
            loop.call_soon(self._poll, loop, collect, context=self._context)
            self._awake_until = until
        finally:
            if not self._awake_until:
                self._drain()

    def abandon(self) -> None:
        """Drop what is in the mailbox of a loop that has closed."""
        self._woken = False
        try:
            while True:
                self._ended.popleft().abandon()
        except IndexError:
            pass


def mailbox_of(job: Job) -> LoopMailbox:
    return job.queue.owner  # type: ignore[return-value]


def post(job: Job) -> None:
    mailbox_of(job).post(job)
