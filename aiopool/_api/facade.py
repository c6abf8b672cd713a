"""The pool as a ``concurrent.futures.Executor``."""

from __future__ import annotations

import concurrent.futures
import functools
import threading
from collections.abc import Callable
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from .._backends.config import Backend
from .._backends.jobs import Job, counts_as_cancelled, name_of
from .._transport.exceptions import Raised
from .inline import run_inline

if TYPE_CHECKING:
    from .pool import Pool

P = ParamSpec("P")
R = TypeVar("R")


class _FutureJob(concurrent.futures.Future[Any], Job):
    """It stays pending until it ends. Whether it can still be cancelled is for the engine to say."""

    unfinished: set[_FutureJob]

    def running(self) -> bool:
        return not self.done() and self.seat is not None and self not in self.spec.waiting

    def cancel(self) -> bool:
        if not self.done() and self.spec.engine.withdraw(self):
            self._end_cancelled()
        return self.cancelled()

    def _end_cancelled(self) -> None:
        super().cancel()
        self.set_running_or_notify_cancel()  # This is what `wait` and `as_completed` listen for.
        self.unfinished.discard(self)
        self.fn = self.args = None

    def result(self, timeout: float | None = None) -> Any:
        # The base class mistakes an exception that is falsy for none.
        if (value := super().result(timeout)) is None and (error := self.exception()) is not None:
            raise error
        return value

    def deliver(self) -> None:
        failure = self.error if self.stop is None else self.stop
        try:
            if failure is None:
                self.set_result(self.value)
            elif self.seat is None and counts_as_cancelled(failure):
                self._end_cancelled()
            else:
                self.set_exception(failure)
        except concurrent.futures.InvalidStateError:  # It was stopped, and has now really ended.
            pass
        self.unfinished.discard(self)
        if self.stop is None:
            self.fn = self.args = self.context = self.value = self.error = None


class PoolExecutor(concurrent.futures.Executor):
    """Shutting it down concerns its own futures alone, and leaves the pool open."""

    def __init__(self, pool: Pool, backend: Backend | None) -> None:
        self._pool, self._options = pool, {"backend": backend}
        self._max_workers = pool._runtime.engine(backend).size
        self._unfinished: set[_FutureJob] = set()
        self._lock = threading.Lock()
        self._open = True  # Under self._lock.

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> concurrent.futures.Future[R]:
        runtime = self._pool._runtime
        spec = runtime.spec(self._options)
        job = _FutureJob()
        job.prepare(functools.partial(fn, **kwargs) if kwargs else fn, args, spec, copy_context())
        job.unfinished = self._unfinished
        nested = runtime.nested()
        with self._lock:
            if not self._open:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if not nested:
                runtime.admit(spec.engine, name_of(fn))
                self._unfinished.add(job)
        if nested:
            job.value = run_inline(job.fn, args)
            job.error = job.value.error if type(job.value) is Raised else None
            job.deliver()
        else:
            spec.engine.enqueue(job, spec.engine.port(None))
        return job

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._open = False
        unfinished = self._unfinished.copy()
        if cancel_futures:
            for job in unfinished:
                job.cancel()
        if wait:
            concurrent.futures.wait(unfinished)
