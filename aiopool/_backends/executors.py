"""The backend on a borrowed executor. Each of its workers is a thread that keeps one job in that executor."""

from __future__ import annotations

import concurrent.futures
import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any

from .. import _platform
from .._core.dispatcher import waited_out
from .._core.engine import Host
from .._core.jobs import CachedCallable, Job, label
from .._env import call_settings
from .._pickling import codec, functions
from .._pickling.exceptions import unwrap
from .._pickling.pack_state import PackState, Payload
from .._worker import nested
from .threads import ThreadEngine, ThreadSeat

_LEAST_WAIT = 0.1  # Seconds. Even an idle executor takes a moment to begin, which is not queueing.
_STANDARD = concurrent.futures.ThreadPoolExecutor, concurrent.futures.ProcessPoolExecutor


class _Lent:
    """The callables that executors' workers may keep for this process. One list serves all its pools, so that any
    later job frees what a pool that has closed left behind."""

    def __init__(self) -> None:
        self._identity = os.urandom(8)
        self._lock = threading.Lock()
        self._serial = itertools.count()  # Under the lock. It also keeps Dask from merging equal calls into one.
        self._callables: weakref.WeakValueDictionary[int, CachedCallable] = (
            weakref.WeakValueDictionary()
        )  # Under the lock.

    def note(self, cached: CachedCallable | None) -> tuple[bytes, int, list[int]]:
        """Return who sends a job, its serial number, and the tokens that are alive with it."""
        with self._lock:
            if cached is not None and cached.keep:
                self._callables[cached.token] = cached
            return self._identity, next(self._serial), list(self._callables)

    def drop(self, token: int) -> None:
        with self._lock:
            self._callables.pop(token, None)


_lent = _Lent()
if _platform.POSIX:
    os.register_at_fork(after_in_child=lambda: _Lent.__init__(_lent))


class ExecutorEngine(ThreadEngine):
    kind = "executor"

    def __init__(self, host: Host, size: int) -> None:
        super().__init__(host, size)
        assert self.config.executor is not None
        self._executor = self.config.executor
        isolated = isinstance(self._executor, getattr(concurrent.futures, "InterpreterPoolExecutor", ()))
        self.copies = isolated or not isinstance(self._executor, concurrent.futures.ThreadPoolExecutor)
        self.claims_ranges = False
        self._invoke = self._invoke_remote if self.copies else self._invoke_local
        if self.copies:
            self.chunk_time = 0.05  # A cluster takes a millisecond or two to run an empty task.
        # Dask reports a future as cancelled while its task runs on, which would end a many-item call too early.
        self._cancels_parts = not type(self._executor).__module__.startswith("distributed.")
        # Time in the executor's own queue is not part of a timeout, where its futures tell when they leave that queue.
        # Others, such as Dask's, never say that they run, and a timeout that waited for that would never end.
        observed = getattr(self._executor, "submit_observed", None)
        self._submit_timed = observed or self._executor.submit
        self.starts_at_once = not (observed or isinstance(self._executor, _STANDARD))
        self._in_flight: dict[int, concurrent.futures.Future[Any]] = {}  # By seat, written by its thread.
        self._running_since: dict[int, float] = {}  # Under the lock. By seat, for jobs with a timeout.

    def _prepare(self, seat: ThreadSeat) -> None:
        """The executor's workers are not ours to pin or initialise."""

    def _await(self, seat: ThreadSeat, job: Job, fn: Callable[..., Any], *args: Any) -> Any:
        timed = _has_timeout(job)
        future = self._in_flight[seat.index] = (self._submit_timed if timed else self._executor.submit)(fn, *args)
        try:
            # Look again. Otherwise: 1. we submit; 2. the job is stopped, and has no future yet; 3. it starts later.
            if self.ended:
                future.cancel()
            if job.stop is not None:
                with self.lock:
                    self._stop_running(seat, job)
            if (limit := job.spec.queue_timeout) is not None and isinstance(self._executor, _STANDARD):
                _wait_for_start(future, job, limit)
            return future.result()
        finally:
            del self._in_flight[seat.index]
            if timed:
                with self.lock:
                    self._note_start(seat, job, perf_counter())  # It may have come and gone between two ticks.
                    del self._running_since[seat.index]

    def _note_start(self, seat: ThreadSeat, job: Job, now: float) -> None:
        self._running_since.setdefault(seat.index, now)
        if (group := job.spec.group) is not None:
            group.timed_from = min(group.timed_from, now)

    def _started(self, seat: ThreadSeat, job: Job, now: float) -> float:
        if self.starts_at_once:
            return seat.started
        future = self._in_flight.get(seat.index)
        if future is not None and future.running() and seat.job is job and _has_timeout(job):
            self._note_start(seat, job, now)
        return self._running_since.get(seat.index, math.inf)

    def _interrupt(self, seat: ThreadSeat, job: Job) -> bool:
        future = self._in_flight.get(seat.index)
        if future is None or seat.job is not job:
            return False
        if self._cancels_parts or job.spec.group is None:
            self.lock.afterwards.append((type(future).cancel, future))
        return True

    def _stop_running(self, seat: ThreadSeat, job: Job) -> bool:
        # One that is still queued in the executor must not start, whatever its grace.
        future = self._in_flight.get(seat.index)
        if future is not None and not future.running():
            self._interrupt(seat, job)
        return False

    def _invoke_local(self, seat: ThreadSeat, job: Job) -> Any:
        worker = nested.NestedWorker(seat)
        return unwrap(self._await(seat, job, job.context.run, nested.run_as_job, worker, job.fn, *job.args))

    def _invoke_remote(self, seat: ThreadSeat, job: Job) -> Any:
        functions.follow_registry()
        cached = job.fn if type(job.fn) is CachedCallable else None
        try:
            call = job.args if cached else (job.fn, job.args)
            packing = codec.pack((call_settings.read(job.context), call), PackState(remote=True))
            body = cached and cached.pack(remote=True).payload
        except BaseException as problem:
            raise codec.failure(f"pickle the call of {label(job)}", problem) from problem
        heading = seat.index, *_lent.note(cached), cached and cached.token
        reply: Payload | None = None
        if cached is not None and cached.keep:  # Try without it. A worker that lacks it runs nothing.
            reply = self._await(seat, job, nested.run_packed, *heading, None, packing.payload)
        if reply is None:
            if job.stop is not None:
                return None
            reply = self._await(seat, job, nested.run_packed, *heading, body, packing.payload)
        assert reply is not None
        if job.spec.group is not None:
            job.spec.group.weight = codec.pickle_length(packing.payload) + codec.pickle_length(reply)
        try:
            value = codec.unpack(reply)
        except BaseException as problem:
            raise codec.failure(f"unpickle the result of {label(job)}", problem) from problem
        return unwrap(value)

    def forget(self, token: int, collect: bool) -> list[Any]:
        """Its workers drop a cached when a later job no longer lists it."""
        _lent.drop(token)
        return []

    def end(self) -> None:
        """At the interpreter's exit, no tick is left to stop the jobs that the executor still has."""
        with self.lock:
            self.refuse_jobs()
        for future in self._in_flight.copy().values():
            future.cancel()
        super().end()


def _wait_for_start(future: concurrent.futures.Future[Any], job: Job, limit: float) -> None:
    """Apply a ``queue_timeout`` to the executor's own queue, where a ``cancel`` that succeeds means it never ran."""
    try:
        future.exception(min(max(job.queued_at + limit - perf_counter(), _LEAST_WAIT), threading.TIMEOUT_MAX))
    except TimeoutError:
        if future.cancel():
            raise waited_out(job, limit) from None


def _has_timeout(job: Job) -> bool:
    group = job.spec.group
    return job.spec.timeout is not None or (group is not None and group.timeout is not None)
