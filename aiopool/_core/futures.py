"""What a caller on an event loop holds of a job, and how it waits for one that it has cancelled."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from .. import _locks
from .._errors import PoolClosed
from .._imports import late
from .dispatcher import Dispatcher
from .jobs import CANCELLED, ENDED, Job, Spec, counts_as_cancelled

R = TypeVar("R")
_RECHECK = 0.1  # Seconds. It bounds the wait for a job whose end a KeyboardInterrupt has swallowed.


class CallSpec(Spec):
    """A `Spec`, and where its jobs go."""

    def __init__(self, dispatcher: Dispatcher, options: dict[str, Any]) -> None:
        super().__init__(dispatcher.waiting, options)
        self.dispatcher, self.options = dispatcher, options


class JobFuture(asyncio.Future[Any], Job):
    """A job that is its own future, so that cancelling the one stops the other at once."""

    __slots__ = (*Job.FIELDS, "lingering")

    spec: CallSpec
    # Set by `cancel`. If the job can still write to the caller's arrays, a future for when it no longer can.
    lingering: asyncio.Future[None] | None

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            return False
        self.lingering = self.get_loop().create_future() if self.spec.dispatcher.stop(self, CANCELLED) else None
        return super().cancel(msg)

    def deliver(self) -> None:
        if self.stop is not None:
            self._deliver_stop(self.stop)
            if self.state is not ENDED:
                return
        elif self.error is None:
            self.set_result(self.value)
        else:
            self.set_exception(self.error)
        self.fn = self.args = self.context = self.value = self.error = None

    def _deliver_stop(self, reason: BaseException) -> None:
        if not self.done():
            self.lingering = None
            if counts_as_cancelled(reason):
                super().cancel()
            else:
                self.set_exception(reason)
        elif self.cancelled() and self.lingering is not None and not self.lingering.done():
            self.lingering.set_result(None)

    def abandon(self) -> None:
        self.lingering = None
        try:
            super().cancel()
        except RuntimeError:  # It is cancelled, but its callbacks have no loop to run on.
            pass


async def end_cancelled(job: asyncio.Future[Any], cancellation: asyncio.CancelledError) -> NoReturn:
    """End the ``await`` of a job that raised `CancelledError`, once the job can write to nothing."""
    if isinstance(job, JobFuture) and job.cancelled():
        if job.lingering is not None:
            await wait_out(job.lingering, functools.partial(job.spec.dispatcher.is_running, {job}))
        task = asyncio.current_task()
        if isinstance(job.stop, PoolClosed) and task is not None and not task.cancelling():
            raise job.stop from None  # Nobody cancelled the caller, so it must not look as if somebody had.
    del job  # The traceback holds this frame, and the caller's task holds that.
    raise cancellation


async def wait_out(future: asyncio.Future[Any], is_running: Callable[[], bool] | None = None) -> None:
    """Wait until a future is done, or the work behind it no longer runs. A cancellation is raised only then."""
    try:
        await _wait(future, is_running)
    except asyncio.CancelledError:
        with late:
            import anyio

        # A cancelled anyio scope cancels its task again on every turn of the loop, unless it is shielded in this way.
        with anyio.CancelScope(shield=True):
            while True:
                try:
                    await _wait(future, is_running)
                    break
                except asyncio.CancelledError:
                    pass
        raise


async def _wait(future: asyncio.Future[Any], is_running: Callable[[], bool] | None) -> None:
    while not future.done():
        await asyncio.wait([future], timeout=_RECHECK if is_running else None)
        if is_running and not future.done():
            _locks.release_abandoned()
            if not is_running():
                return


async def off_loop(fn: Callable[..., R], *args: Any) -> R:
    """Run a copy on a thread. If cancelled, wait for it all the same, as it writes to the caller's arrays."""
    copying = asyncio.get_running_loop().run_in_executor(None, fn, *args)
    await wait_out(copying)
    return copying.result()
