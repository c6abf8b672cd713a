"""The backend on a borrowed executor. Each of its workers is a thread that keeps one job in that executor."""

from __future__ import annotations

import concurrent.futures
import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from time import perf_counter
from typing import Any

from .. import _locks, _platform
from .._core.deadlines import waited_out
from .._core.dispatcher import Dispatcher
from .._core.jobs import Job
from .._core.slots import WorkerSlot
from .._options import Config
from .._pickling import codec, modules
from .._pickling.exceptions import Raised
from .._worker.executor_worker import Header, run_request
from .._worker.nested import run_as_job
from .cached import CachedCallable
from .originals import Originals
from .requests import BatchBuilder, read_reply, unsendable
from .threads import ThreadBackend, ValueAndError
from .worker_thread import WorkerThread

_LEAST_WAIT = 0.1  # Seconds. Even an idle executor takes a moment to begin, which is not queueing.
_STANDARD = concurrent.futures.ThreadPoolExecutor, concurrent.futures.ProcessPoolExecutor


class _Sender:
    """This process, as the workers of executors know it. All its pools share the list of what those may keep, so that
    any later job frees what a closed pool left behind."""

    def __init__(self) -> None:
        self._identity = os.urandom(8)
        self._lock = _locks.new()
        self._serial = itertools.count()  # Under the lock. It also keeps Dask from merging equal calls into one.
        self._alive: weakref.WeakValueDictionary[int, CachedCallable] = weakref.WeakValueDictionary()  # Under the lock.

    def header(self, worker: int, fn: object) -> Header:
        with self._lock:
            if type(fn) is CachedCallable and fn.keep:
                self._alive[fn.token] = fn
            return Header(worker, self._identity, next(self._serial), list(self._alive))

    def drop(self, token: int) -> None:
        with self._lock:
            self._alive.pop(token, None)


_sender = _Sender()
if _platform.POSIX:
    os.register_at_fork(after_in_child=lambda: _Sender.__init__(_sender))


class ExecutorBackend(ThreadBackend):
    kind = "executor"

    def __init__(self, config: Config, originals: Originals, owner: object, dispatcher: Dispatcher) -> None:
        super().__init__(config, originals, owner, dispatcher)
        assert config["executor"] is not None
        executor = self._executor = config["executor"]
        isolated = isinstance(executor, getattr(concurrent.futures, "InterpreterPoolExecutor", ()))
        self.copies = isolated or not isinstance(executor, concurrent.futures.ThreadPoolExecutor)
        self.claims_ranges = False
        self._run = self._run_remotely if self.copies else self._run_locally
        if self.copies:
            self.chunk_time = 0.05  # A cluster takes a millisecond or two to run an empty task.
        # Dask reports a future as cancelled while its task runs on, which would end a many-item call too early.
        self._cancels_parts = not type(executor).__module__.startswith("distributed.")
        # Time in the executor's own queue is not part of a timeout, where its futures tell when they leave that queue.
        # Others, such as Dask's, never say that they run, and a timeout that waited for that would never end.
        observed = getattr(executor, "submit_observed", None)
        self._submit_timed = observed or executor.submit
        self._tells_start = bool(observed) or isinstance(executor, _STANDARD)
        self._in_flight: dict[int, Future[Any]] = {}  # By worker, written by its thread.
        self._running_since: dict[int, float] = {}  # Under the dispatcher's lock. By worker, for jobs with a timeout.

    def _initialize(self, worker: WorkerThread) -> None:
        """The executor's workers are not ours to pin or initialise."""

    def _run_locally(self, worker: WorkerThread, job: Job) -> ValueAndError:
        outcome = self._await(worker.slot, job, job.context.copy().run, run_as_job, worker, job.fn, *job.args)
        return (None, outcome.error) if type(outcome) is Raised else (outcome, None)

    def _run_remotely(self, worker: WorkerThread, job: Job) -> ValueAndError:
        modules.follow_registry()
        # Try without a cached callable first. A worker that lacks it runs nothing.
        for loaded in [job.fn.token] if type(job.fn) is CachedCallable else [], []:
            builder = BatchBuilder(loaded, (), remote=True)
            try:
                builder.add(job)
            except BaseException as problem:
                return None, unsendable(job, problem)
            reply = self._await(worker.slot, job, run_request, _sender.header(worker.index, job.fn), *builder.requests)
            if reply is not None or job.stop is not None:
                break
        if job.spec.group is not None and reply:
            arguments = builder.requests[0][1]
            job.spec.group.weight = len(arguments) + codec.pickle_length(reply)
        return read_reply(job, reply)

    def _await(self, slot: WorkerSlot, job: Job, fn: Callable[..., Any], *args: Any) -> Any:
        timed = _has_timeout(job)
        future = self._in_flight[slot.index] = (self._submit_timed if timed else self._executor.submit)(fn, *args)
        try:
            # Look again. Otherwise: 1. we submit; 2. the job is stopped, and has no future yet; 3. it starts later.
            if self._dispatcher.closed:
                future.cancel()
            if job.stop is not None:
                with self._dispatcher.lock:
                    self.signal_stop(slot, job)
            if (limit := job.spec.queue_timeout) is not None and isinstance(self._executor, _STANDARD):
                _wait_for_start(future, job, limit)
            return future.result()
        finally:
            del self._in_flight[slot.index]
            if timed:
                with self._dispatcher.lock:
                    self._running_since.pop(slot.index, None)

    def running(self, slot: WorkerSlot, now: float) -> tuple[Job, float] | None:
        if (running := super().running(slot, now)) is None or not self._tells_start:
            return running
        job, future = running[0], self._in_flight.get(slot.index)
        if future is not None and future.running() and slot.job is job and _has_timeout(job):
            self._running_since.setdefault(slot.index, now)
        return job, self._running_since.get(slot.index, math.inf)

    def signal_stop(self, slot: WorkerSlot, job: Job) -> bool:
        # One that is still queued in the executor must not start, whatever its grace.
        future = self._in_flight.get(slot.index)
        if future is not None and not future.running():
            self.interrupt(slot, job)
        return False

    def interrupt(self, slot: WorkerSlot, job: Job) -> bool:
        future = self._in_flight.get(slot.index)
        if future is None or slot.job is not job:
            return False
        if self._cancels_parts or job.spec.group is None:
            self._dispatcher.lock.deferred.append((type(future).cancel, future))
        return True

    def forget(self, token: int, collect: bool) -> list[Future[None]]:
        """Its workers drop a cached callable when a later job no longer lists it."""
        _sender.drop(token)
        return []

    def close(self) -> None:
        """At the interpreter's exit, no tick is left to stop the jobs that the executor still has."""
        for future in self._in_flight.copy().values():
            future.cancel()
        super().close()


def _wait_for_start(future: Future[Any], job: Job, limit: float) -> None:
    """Apply a ``queue_timeout`` to the executor's own queue, where a ``cancel`` that succeeds means it never ran."""
    try:
        future.exception(min(max(job.queued_at + limit - perf_counter(), _LEAST_WAIT), threading.TIMEOUT_MAX))
    except TimeoutError:
        if future.cancel():
            raise waited_out(job, limit) from None


def _has_timeout(job: Job) -> bool:
    group = job.spec.group
    return job.spec.timeout is not None or (group is not None and group.timeout is not None)
