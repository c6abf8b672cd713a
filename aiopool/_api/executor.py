"""The pool as a ``concurrent.futures.Executor``."""

from __future__ import annotations

import _thread
import concurrent.futures
import functools
import threading
from collections.abc import Callable
from contextvars import copy_context
from typing import Any, ParamSpec, TypeVar

from .._core.futures import CallSpec
from .._core.jobs import ENDED, RUNNING, Job, counts_as_cancelled, name_of
from .._options import BackendName
from .._worker.context import here
from .._worker.nested import run_inline
from .lifecycle import Lifecycle

P = ParamSpec("P")
R = TypeVar("R")


class _Condition(_thread.RLock):  # type: ignore[misc]
    """What a future needs of a ``threading.Condition``. A real one costs half a job, and few are ever waited on."""

    _real: threading.Condition | None = None  # Under this lock.

    def wait(self, timeout: float | None) -> None:
        self._real = self._real or threading.Condition(self)
        self._real.wait(timeout)

    def notify_all(self) -> None:
        if self._real is not None:
            self._real.notify_all()
            self._real = None


class _FutureJob(concurrent.futures.Future[Any], Job):
    """It stays pending until it ends. Whether it can still be cancelled is for the dispatcher to say."""

    spec: CallSpec

    def __init__(self, executor: PoolExecutor) -> None:
        # The base class's fields, which `wait` and `as_completed` read too.
        self._condition = _Condition()  # type: ignore[assignment]
        self._state = "PENDING"
        self._result = self._exception = None
        self._waiters = []
        self._done_callbacks: list[object] = []
        self.executor = executor

    def running(self) -> bool:
        return not self.done() and self.state in (RUNNING, ENDED)

    def cancel(self) -> bool:
        if not self.done() and self.spec.dispatcher.withdraw(self):
            self._end_cancelled()
            self.executor._forget(self)
        return self.cancelled()

    def _end_cancelled(self) -> None:
        super().cancel()
        self.set_running_or_notify_cancel()  # This is what `wait` and `as_completed` listen for.
        self.fn = self.args = self.context = None  # It may stand in its queue for a while yet.

    def result(self, timeout: float | None = None) -> Any:
        if self._state == "FINISHED" and self._exception is None:
            return self._result  # The state is written last, so this needs no lock.
        try:
            if (error := self.exception(timeout)) is None:
                return self._result
            raise error  # The base class would mistake an exception that is falsy for none.
        finally:
            self = error = None  # type: ignore[assignment]  # The traceback holds this frame: no cycle.

    def deliver(self) -> None:
        # Callbacks are no part of a job. If they were, one that submits the next job would run it inline, and recurse.
        worker, here.worker = here.worker, None
        try:
            self.settle()
        finally:
            here.worker = worker
            self.executor._forget(self)

    def settle(self) -> None:
        failure = self.failure
        try:
            if failure is None:
                self.set_result(self.value)
            elif self.done():  # It was stopped, and has now really ended.
                pass
            elif self.worker is None and counts_as_cancelled(failure):
                self._end_cancelled()
            else:
                self.set_exception(failure)
        except concurrent.futures.InvalidStateError:  # Another thread delivered that at the same moment.
            pass
        if self.stop is None:
            self.fn = self.args = self.context = self.value = self.error = None


class PoolExecutor(concurrent.futures.Executor):
    """Shutting it down concerns its own futures alone, and leaves the pool open."""

    def __init__(self, pool: Lifecycle, backend: BackendName | None) -> None:
        self._pool, self._options = pool, {"backend": backend}
        self._route = pool._runtime, pool._runtime.spec(self._options)
        self._max_workers = self._route[1].dispatcher.size  # Where libraries look for an executor's size.
        self._unfinished: set[_FutureJob] = set()  # `submit` adds; whoever has run a job's callbacks removes.
        self._open = True
        self._drained = threading.Event()  # Set once it is shut down and has nothing unfinished.

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> concurrent.futures.Future[R]:
        runtime, spec = self._route
        if runtime is not self._pool._current:  # The pool has been reopened, or this process forked.
            runtime = self._pool._runtime
            self._route = runtime, (spec := runtime.spec(self._options))
        dispatcher = spec.dispatcher
        job = _FutureJob(self)
        job.prepare(functools.partial(fn, **kwargs) if kwargs else fn, args, spec, copy_context())
        # Add before looking. Otherwise: 1. we see it open; 2. `shutdown` finds nothing to wait for; 3. we queue a job.
        self._unfinished.add(job)
        try:
            if not self._open:
                raise RuntimeError("cannot schedule new futures after shutdown")
            nested = here.worker is not None and runtime.nested()
            if not nested and (len(dispatcher.waiting) >= runtime.room):
                runtime.admit(dispatcher, name_of(fn))
        except BaseException:
            self._forget(job)
            raise
        if nested:
            self._run_here(job)
        else:
            dispatcher.enqueue(job, dispatcher.mailboxes[None])
        return job

    def _run_here(self, job: _FutureJob) -> None:
        self._forget(job)
        job.start(0)
        job.finish(*run_inline(job.fn, job.args))
        job.settle()

    def _forget(self, job: _FutureJob) -> None:
        self._unfinished.discard(job)
        if not self._open and not self._unfinished:
            self._drained.set()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse new jobs. With ``wait``, return when the others have ended and their callbacks have run.

        Raises:
            RuntimeError: a job or a callback asked to wait, and so might wait for itself.
        """
        self._open = False
        self._unfinished.difference_update([job for job in self._unfinished.copy() if job.spec.dispatcher.inherited()])
        if cancel_futures:
            for job in self._unfinished.copy():
                job.cancel()
        if wait and self._unfinished:
            if self._on_pool_thread():
                raise RuntimeError("A job or a callback cannot wait for its pool's executor. Use shutdown(wait=False).")
            self._drained.wait()

    def _on_pool_thread(self) -> bool:
        dispatcher = self._route[1].dispatcher
        threads = [worker.thread for worker in getattr(dispatcher.backend, "workers", ())]
        return threading.current_thread() in (dispatcher.supervisor.thread, *threads)
