"""The event loop on which a worker runs its ``async def`` jobs, one at a time."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import selectors
import weakref
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any, TypeVarTuple

from .. import _platform
from .._loops import set_running_loop
from . import forks

Ts = TypeVarTuple("Ts")
_Work = asyncio.Future[Any] | concurrent.futures.Future[Any]
_job_of: ContextVar[object] = ContextVar("aiopool job")  # The job that started a task or callback.


async def _parent_only(coroutine: Any) -> Any:
    """End a child that the job forks before it is back in the loop, where it would run the other tasks again."""
    with forks.ParentOnly():
        return await coroutine


class _DefaultExecutor(concurrent.futures.ThreadPoolExecutor):
    """The threads behind ``asyncio.to_thread``."""

    def __init__(self, note: Callable[[_Work], None]) -> None:
        super().__init__(thread_name_prefix="asyncio")
        self._note = note

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        future = super().submit(fn, *args, **kwargs)
        self._note(future)
        return future


class JobLoop(asyncio.SelectorEventLoop):
    """It knows what the current job has started, so that a job which fails leaves nothing running for the next."""

    def __init__(self) -> None:
        # A forked child shares an epoll object, so each connection that it dropped would stop waking this loop.
        super().__init__(selectors.PollSelector() if _platform.LINUX else None)
        self._work: weakref.WeakSet[_Work] = weakref.WeakSet()  # The job's task, and all that descends from it.
        self._job = object()

    def _note(self, work: _Work) -> None:
        """What an earlier job chose to leave running, such as a client's keep-alive, is not this one's."""
        if _job_of.get(None) is self._job:
            self._work.add(work)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = super().create_task(coro, **options)
        self._note(task)
        return task

    def run_in_executor(self, executor: Any, func: Callable[[*Ts], Any], *args: *Ts) -> asyncio.Future[Any]:
        if executor is None and self._default_executor is None:  # type: ignore[attr-defined]
            self.set_default_executor(_DefaultExecutor(self._note))
        return super().run_in_executor(executor, func, *args)

    def begin(self, coroutine: Any) -> asyncio.Task[Any]:
        self._job, context = object(), copy_context()
        context.run(_job_of.set, self._job)
        job = super().create_task(_parent_only(coroutine), context=context)
        self._work.clear()
        self._work.add(job)
        return job

    def cancel(self, job: asyncio.Task[Any]) -> None:
        """Cancel a job or, if `wind_up` has begun, what is left of it."""
        if not job.cancel() and job in self._work:
            for work in list(self._work):
                work.cancel()

    def run_until_done(self, work: _Work) -> None:
        """Unlike ``run_until_complete``, it is not misled by a ``stop`` that an interrupted run has left behind."""
        if isinstance(work, asyncio.Future):
            work.add_done_callback(lambda _: self.stop())
        else:
            work.add_done_callback(lambda _: self.call_soon_threadsafe(self.stop))
        try:
            while not work.done():
                self.run_forever()
        except BaseException:
            # An interrupt may have cut short asyncio's own set-up or clean-up, and the loop would never run again.
            self._thread_id = None
            with contextlib.suppress(RuntimeError):  # No loop counts as running.
                if asyncio.get_running_loop() is self:
                    set_running_loop(None)
            raise
        finally:
            del work  # The traceback of a task's exit holds this frame, and the task holds that.

    def wind_up(self, threads: bool) -> None:
        """Cancel a job's tasks and wait for them; with ``threads``, also its calls of ``asyncio.to_thread``."""
        told: set[_Work] = set()
        while True:
            # A task's exit passes through the loop. If it is an interrupt, a kill follows unless we end.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                for work in {work for work in self._work if threads or isinstance(work, asyncio.Task)} - told:
                    work.cancel()
                    told.add(work)
                if not (left := [work for work in told if not work.done()]):
                    break
                for work in left:
                    self.run_until_done(work)
        for work in told:
            if not work.cancelled():
                work.exception()  # The job has its outcome, so asyncio need not log this one.
