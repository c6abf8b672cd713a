"""What every backend shares: taking calls from loops, stopping them, and ending."""

from __future__ import annotations

import asyncio
import concurrent.futures
import math
import os
from asyncio import get_running_loop
from collections.abc import Callable
from contextvars import Context, copy_context
from time import perf_counter
from typing import Any, ClassVar, Protocol

from .._backends.config import Backend, Config
from .._errors import JobTimeout, PoolClosed
from .dispatcher import Dispatcher
from .jobs import CANCELLED, CachedCallable, Group, Job, LoopJob, Spec, label, name_of
from .mailbox import LoopMailbox, port_of, post
from .scheduler import Scheduler
from .slots import State
from .supervisor import Supervisor

_NO_CONTEXT = Context()


class Host(Protocol):
    """The pool, as its engines see it."""

    config: Config
    supervisor: Supervisor

    def admit(self, engine: Engine, name: str) -> None:
        """Raise unless the pool takes another call."""

    def inline(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> asyncio.Future[Any] | None:
        """Inside one of the pool's own jobs, run a call on the spot."""


class Engine(Dispatcher):
    """One backend of one pool. Subclasses start workers, send them jobs, and stop those jobs."""

    kind: ClassVar[Backend]
    copies = False  # Workers get copies of a job's arguments.
    claims_ranges = True  # Workers can share a table of ranges.
    chunk_time = 0.002  # Seconds of work in a chunk of `map`: fifty times what it costs to send one.

    def __init__(self, host: Host) -> None:
        super().__init__(host.supervisor)
        self.host, self.config = host, host.config
        self.room = 0  # Set by the host. With fewer calls waiting, it would admit one, and need not be asked.
        self.ports: dict[asyncio.AbstractEventLoop | None, LoopMailbox] = {}  # Changed under `lock`, like all below.
        self.ended = False
        self._pid = os.getpid()
        self._cancelling = False  # The pool is closing, and cancels what is left.
        self._longest_grace = math.inf  # Once it does, no call's own grace may outlast the pool's.
        self.port(None)

    def inherited(self) -> bool:
        """Return whether this is a forked child's copy of its parent's engine, which it must leave alone."""
        return self._pid != os.getpid()

    # What a backend does. The private ones are called under the lock.

    def _recall(self, job: Job) -> None:
        """Take a job back if it waits in a batch."""

    def _stop_running(self, seat: Any, job: Job) -> bool:
        """Tell a running job to stop. Returns whether its caller has to wait for that."""
        raise NotImplementedError

    def _watch(self, seat: Any, job: Job, now: float) -> None:
        """Look at a busy worker, once a tick."""
        raise NotImplementedError

    def _open_port(self, port: LoopMailbox) -> None:
        pass

    def _close_port(self, port: LoopMailbox) -> None:
        pass

    def remember(self, cached: CachedCallable) -> None:
        """Have workers that start from now on load a cached before they take a call."""

    def forget(self, token: int, collect: bool) -> list[concurrent.futures.Future[None]]:
        """Have the workers drop a cached. Returns futures for those that can do so at once."""
        return []

    # Loops

    def port(self, loop: asyncio.AbstractEventLoop | None) -> LoopMailbox:
        """Return the port of the running loop, or that of callers without one."""
        port = self.ports.get(loop)
        if port is None:
            with self.lock:
                if loop in self.ports:  # `_drop_unused_ports` had taken it out for a moment.
                    return self.ports[loop]
                self._drop_closed_ports()
                self._drop_unused_ports()
                port = LoopMailbox(loop)
                self.scheduler.add_loop(port)
                port.main = self.scheduler.queue(port)
                self.ports[loop] = port
                self._open_port(port)
        return port

    def _drop_unused_ports(self) -> None:
        """Let go of loops that have stopped and have no work here, as their owners may never close them."""
        for loop, port in list(self.ports.items()):
            if loop is None or port.bound or loop.is_running():
                continue
            # Take it out before looking. Otherwise: 1. we find it unused; 2. its loop runs again and queues a job,
            # without the lock; 3. we drop that queue.
            del self.ports[loop]
            used = loop.is_running() or any(group.owner is port for group in self.groups)
            if used or any(port_of(job) is port for job in self.jobs()):
                self.ports[loop] = port
            else:
                self.scheduler.remove_loop(port)
                self._close_port(port)

    def _drop_closed_ports(self) -> None:
        for port in [port for port in self.ports.values() if port.closed()]:
            del self.ports[port.loop]
            for job in self.jobs():
                if port_of(job) is port:
                    self.stop(job, CANCELLED)
            for group in [group for group in self.groups if group.owner is port]:
                self.close_group(group, CANCELLED)
            self.scheduler.remove_loop(port)
            self._close_port(port)
            port.abandon()

    def rearrange(self, change: Callable[[Scheduler[Job]], None]) -> None:
        """Change homes or partitions."""
        with self.lock:
            change(self.scheduler)
            self._dispatch()

    def launch(self, fn: Callable[..., Any], args: tuple[Any, ...], spec: Spec) -> asyncio.Future[Any]:
        """Queue a call from the running loop. This is the hot path: each line is about a percent of a job."""
        loop = get_running_loop()
        port = self.ports.get(loop)
        if port is None or len(self.waiting) >= self.room:
            if (done := self.host.inline(fn, args)) is not None:
                return done
            self.host.admit(self, name_of(fn))
            port = self.port(loop)
        job = LoopJob(loop=loop)
        job.fn = fn
        job.args = args
        job.spec = spec
        job.context = copy_context() or _NO_CONTEXT  # One object fewer for the collector to visit.
        job.queued_at = perf_counter()
        job.seat = job.stop = job.error = None
        self.enqueue(job, port)
        return job

    # Stopping

    def stop(self, job: Job, reason: BaseException) -> bool:
        """Keep a job from starting, or tell it to stop. Returns whether its caller has to wait for it to end."""
        with self.lock:
            first = job.stop is None
            if first:
                job.stop = reason
            if first and self.withdraw(job):
                self.lock.afterwards.append((post, job))
                return False
            # A thread that has just claimed the job sets `seat` and then reads `stop`; we do the reverse.
            seat = job.seat
            if seat is None:
                return False
            lingers = self._stop_running(seat, job) or job.spec.group is not None
            if first and not lingers and reason is not CANCELLED:
                self.lock.afterwards.append((post, job))
            return lingers

    def withdraw(self, job: Job) -> bool:
        """Take a job out of its queue. Returns whether it had not started, and so now never will."""
        with self.lock:
            if job.seat is not None:
                self._recall(job)
            if withdrawn := job.seat is None and job.claim():
                self._count_unstarted(job)
            self._dispatch()
            return withdrawn

    def _time_out(self, job: Job, started: float, now: float) -> None:
        if job.stop is None and (limit := job.spec.timeout) is not None and now - started > limit:
            self.stop(job, _timed_out(label(job), limit))

    def _grace(self, job: Job, ran_for: float) -> float:
        spec = job.spec
        patient = spec.finishes_if_cancelled and (spec.timeout is None or ran_for <= spec.timeout)
        return min(math.inf if patient else spec.kill_grace, self._longest_grace)

    def cancel_all(self) -> None:
        with self.lock:
            self._cancelling, self._longest_grace = True, self.config.kill_grace
            for group in self.groups:
                group.stop = group.stop or closed_early()
            for job in self.jobs():
                self.stop(job, closed_early())

    # Many-item calls

    def open_group(self, group: Group, port: LoopMailbox) -> None:
        with self.lock:
            group.owner = port
            self.groups.add(group)
            if group.name is not None:
                self.waiting.add(group)

    def stop_group(self, group: Group, reason: BaseException) -> None:
        with self.lock:
            if group.stop is None:
                group.stop = reason
            for part in sorted(group.parts.copy(), key=Job.is_waiting, reverse=True):
                self.stop(part, reason)

    def close_group(self, group: Group, failure: BaseException | None) -> None:
        with self.lock:
            if group in self.groups and group.name is not None:
                if group.seat is None:
                    self.tallies[group.name].count_unstarted(failure)
                else:
                    group.seat.calls[group.name].count(failure)
            self.groups.discard(group)
            self.waiting.discard(group)

    # The engine's own life

    def start(self) -> concurrent.futures.Future[None]:
        """Start the workers that are down. The future ends when all are up, or with the error of one that failed."""
        with self.lock:
            started = self.roster.watch()
            self._revive()
            self.roster.report()
        return started

    def tick(self, now: float) -> bool:
        """Enforce deadlines. Returns whether any job is waiting or running."""
        with self.lock:
            self._drop_closed_ports()
            self._expire_overdue(now)
            for group in [group for group in self.groups if group.stop is None]:
                if group.timeout is not None and now - group.timed_from > group.timeout:
                    self.stop_group(group, _timed_out(group.name, group.timeout))
            busy = bool(self.scheduler.ready)
            for seat in self.seats:
                if (job := seat.job) is not None:
                    busy = True
                    # It was between its queue and its worker when its loop's jobs, or all, were cancelled.
                    if job.stop is None and (self._cancelling or port_of(job).closed()):
                        self.stop(job, closed_early() if self._cancelling else CANCELLED)
                    self._watch(seat, job, now)
            self._dispatch()
            return busy

    def quiet(self) -> bool:
        """Return whether every call has ended."""
        with self.lock:
            calls = any(group.holds_pool or group.parts for group in self.groups)
            working = any(seat.state is State.UP and not self.scheduler.idle & seat.bit for seat in self.seats)
            return not (calls or working or any(isinstance(job, Job) for job in self.waiting.copy()))

    def refuse_jobs(self) -> None:
        """Fail what is queued, and whatever is queued from now on."""
        self.ended = True
        for seat in self.seats:
            self.scheduler.withdraw(seat.index)
        self.roster.close()
        self._dispatch()

    def end(self) -> None:
        """Let go of the loops. Subclasses first `refuse_jobs`, end their workers and wait for that."""
        with self.lock:
            for port in self.ports.values():
                self._close_port(port)
            self.ports.clear()


def _timed_out(name: str | None, limit: float) -> JobTimeout:
    return JobTimeout(f"{name} ran for more than {limit:g} s (timeout) and was cancelled.")


def closed_early() -> PoolClosed:
    return PoolClosed("The pool was closed before this call had finished.")
