"""The event loop on which a worker runs its ``async def`` jobs, one at a time."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import weakref
from collections.abc import Callable
from typing import Any, TypeVarTuple

Ts = TypeVarTuple("Ts")
_Work = asyncio.Future[Any] | concurrent.futures.Future[Any]


class _Helpers(concurrent.futures.ThreadPoolExecutor):
    """The threads behind ``asyncio.to_thread``."""

    def __init__(self) -> None:
        super().__init__(thread_name_prefix="asyncio")
        self.calls: weakref.WeakSet[concurrent.futures.Future[Any]] = weakref.WeakSet()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        future = super().submit(fn, *args, **kwargs)
        self.calls.add(future)
        return future


class JobLoop(asyncio.SelectorEventLoop):
    """It knows what the current job has started, so that a job which fails leaves nothing for the next to trip on."""

    def __init__(self) -> None:
        super().__init__()
        self._tasks: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
        self._helpers: _Helpers | None = None

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = super().create_task(coro, **options)
        self._tasks.add(task)
        return task

    def run_in_executor(self, executor: Any, func: Callable[[*Ts], Any], *args: *Ts) -> asyncio.Future[Any]:
        if executor is None and self._default_executor is None:  # type: ignore[attr-defined]
            self._helpers = _Helpers()
            self.set_default_executor(self._helpers)
        return super().run_in_executor(executor, func, *args)

    def begin(self, coroutine: Any) -> asyncio.Task[Any]:
        """Start a job. What earlier jobs chose to leave running, such as a client's keep-alive, is not its own."""
        self._tasks.clear()
        if self._helpers is not None:
            self._helpers.calls.clear()
        return super().create_task(coroutine)

    def run_until_done(self, work: _Work) -> None:
        """Unlike ``run_until_complete``, it is not misled by a ``stop`` that an interrupted run has left behind."""
        if isinstance(work, asyncio.Future):
            work.add_done_callback(lambda _: self.stop())
        else:
            work.add_done_callback(lambda _: self.call_soon_threadsafe(self.stop))
        while not work.done():
            self.run_forever()

    def wind_up(self, job: asyncio.Task[Any], threads: bool) -> None:
        """Cancel a job's tasks and see them out; with ``threads``, also its calls of ``asyncio.to_thread``."""
        told: set[_Work] = set()
        while True:
            # A task's exit passes through the loop. If it is an interrupt, a kill follows unless we end.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                calls = self._helpers.calls if threads and self._helpers is not None else ()
                for work in {job, *self._tasks, *calls} - told:
                    work.cancel()
                    told.add(work)
                if not (left := [work for work in told if not work.done()]):
                    break
                for work in left:
                    self.run_until_done(work)
        for work in told:
            if not work.cancelled():
                work.exception()  # The job has its outcome, so asyncio need not log this one.
