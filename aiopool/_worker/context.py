"""What a job can learn about the worker that it runs on."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

from .._imports import late

if TYPE_CHECKING:
    import asyncio

    import numpy as np

EVERY_POOL = object()  # The owner of a worker in another process, where calls on any pool run inline.


class Interrupted(KeyboardInterrupt):
    """Raised inside a cancelled job that outstayed its grace. Unlike other exceptions, asyncio lets it through."""


class Worker:
    """A worker as its own jobs see it."""

    page: Any = None  # The cells that a worker process shares with its pool.
    # The rest are for `execute`, on workers that get copies.
    callables: dict[int, Callable[..., Any]]  # The cached ones, by token.
    own_settings: Any = ()  # What the initializer made of decimal's and numpy's. Each job starts from that.
    spares: Any = ()  # The key and size of each slot that has been lent for the current job's result.
    interruptible = False

    def __init__(self, index: int, owner: object) -> None:
        self.index = index
        self.owner = owner
        self.task: asyncio.Task[Any] | None = None  # The `async def` job that is running.
        # Emptied as each job, item or block begins. `rng` fills it, from the seed and position if those are here.
        self.rng: np.random.Generator | tuple[int, int] | None = None
        self.attend_at = math.inf  # When a chunk of items next has more to do than go on with the next.
        self._runner: asyncio.Runner | None = None

    def cancelled(self) -> bool:
        return False

    def attend(self) -> None:
        """Have a chunk look up after the item in hand. It keeps every other item from paying for a check."""
        self.attend_at = -math.inf

    def wanted(self) -> bool:
        """Return whether other work is waiting for this worker."""
        return False

    def finish(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Run a job's coroutine to its end on this worker's own loop."""
        if self._runner is None:
            with late:
                import asyncio

                from .job_loop import JobLoop

            # With a factory, the runner leaves the thread's current loop alone, for jobs that call asyncio.run.
            self._runner = asyncio.Runner(loop_factory=JobLoop)
        loop: Any = self._runner.get_loop()
        task = self.task = loop.begin(coroutine)
        escaped: BaseException | None = None
        try:
            try:
                loop.run_until_done(task)
            except BaseException as error:  # An interrupt, or the exit of one of its tasks.
                escaped = error
            # Outside the handler, or that error would become the context of each task's cancellation, in a cycle.
            stopped = self.cancelled()
            if stopped or escaped is not None or task.cancelled() or task.exception() is not None:
                loop.wind_up(threads=stopped)
            if escaped is not None:
                raise escaped
            return task.result()
        finally:
            self.task = None
            del task, escaped

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
            self._runner = None  # A thread whose initializer has failed is started again.


class _Here(threading.local):
    # Not a context variable, which would leak back to the caller's loop through call_soon_threadsafe.
    worker: Worker | None = None


here = _Here()


def occupy_process(worker: Worker) -> None:
    """Make every thread of this process part of one worker."""
    _Here.worker = worker


def worker() -> Worker:
    """Return the worker that runs the calling job."""
    assert here.worker is not None
    return here.worker


def current_worker_id() -> int | None:
    """Return the number of the worker that runs this job, from 0 to ``num_workers() - 1``; ``None`` outside one."""
    return None if here.worker is None else here.worker.index


def cancelled() -> bool:
    """Return whether the job that calls this has been cancelled or has timed out. ``False`` outside a job."""
    return here.worker is not None and here.worker.cancelled()
