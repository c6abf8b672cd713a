"""What every backend shares: the lock around its scheduler, and a job's way from queue to outcome."""

from __future__ import annotations

import asyncio
import concurrent.futures
import heapq
import itertools
import math
import weakref
from asyncio import get_running_loop
from collections.abc import Callable, Iterator, Sequence
from contextvars import Context, copy_context
from time import perf_counter
from types import TracebackType
from typing import Any, ClassVar, Protocol

from .._errors import JobTimeout, Overloaded, PoolClosed
from .._scheduler.queues import Queue, members
from .._scheduler.scheduler import Scheduler
from .config import Backend, Config
from .decisions import Decisions
from .jobs import CANCELLED, Group, Job, LoopJob, Resident, Spec, label, name_of
from .ports import Port, port_of, post
from .seats import Seat, State, Tallies
from .supervisor import Supervisor

_RETRY_AFTER = 1.0  # Seconds for which a failed start answers new calls, so that there is no storm of respawns.
_serial = itertools.count()
_NO_CONTEXT = Context()


class Host(Protocol):
    """The pool, as its engines see it."""

    config: Config
    supervisor: Supervisor

    def admit(self, engine: Engine, name: str) -> None:
        """Raise unless the pool takes another call."""

    def inline(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> asyncio.Future[Any] | None:
        """Inside one of the pool's own jobs, run a call on the spot."""


class Engine:
    """One backend of one pool. Subclasses start workers, send them jobs, and stop those jobs."""

    kind: ClassVar[Backend]
    seats: Sequence[Seat]
    copies = False  # Workers get copies of a job's arguments.
    claims_ranges = True  # Workers can share a table of ranges.
    chunk_time = 0.002  # Seconds of work in a chunk of `map`: fifty times what it costs to send one.

    def __init__(self, host: Host, size: int) -> None:
        self.host, self.config, self.supervisor, self.size = host, host.config, host.supervisor, size
        self.deciding = Decisions()
        self.scheduler: Scheduler[Job] = Scheduler(size)  # Under `deciding`, like all below unless it says otherwise.
        self.waiting: set[Job | Group] = set()  # Calls that have not started. See `Spec.waiting`.
        self.groups: set[Group] = set()
        self.tallies = Tallies()  # For calls that never reached a worker.
        self.room = 0  # Set by the host. With fewer calls waiting, it would admit one, and need not be asked.
        self.ports: dict[asyncio.AbstractEventLoop | None, Port] = {}
        self._runners = 0  # Workers that run blocks and have not been asked to yield.
        self._down = self.scheduler.everyone
        self._failure: BaseException | None = None  # Why a worker last failed to start, or that the pool has ended.
        self._failure_frames: TracebackType | None = None
        self._retry_at = 0.0
        self.ended = False
        self._cancelling = False  # The pool is closing, and cancels what is left.
        self._longest_grace = math.inf  # Once the pool cancels what is left, no call's own grace may outlast it.
        self._starts: list[concurrent.futures.Future[None]] = []
        self._deadlines: list[tuple[float, int, weakref.ref[Job]]] = []  # A heap, for `queue_timeout`.
        self._tombstones = 0  # Stopped jobs that may still stand in a queue.
        self.port(None)

    # What a backend does. All are called under the lock.

    def _start_worker(self, seat: Any) -> None:
        """Begin to start a worker. It ends in `_worker_ready` or `_worker_failed`."""
        raise NotImplementedError

    def _hand_over(self, seat: Any, job: Job, now: float) -> None:
        """Get a job that `_begin` has given to an idle worker going."""
        raise NotImplementedError

    def _ask_to_yield(self, seat: Any) -> None:
        raise NotImplementedError

    def _recall(self, job: Job) -> None:
        """Take a job back if it waits in a batch."""

    def _stop_running(self, seat: Any, job: Job) -> bool:
        """Tell a running job to stop. Returns whether its caller has to wait for that."""
        raise NotImplementedError

    def _watch(self, seat: Any, job: Job, now: float) -> None:
        """Look at a busy worker, once a tick."""
        raise NotImplementedError

    def remember(self, resident: Resident) -> None:
        """Have workers that start from now on load a resident before they take a call."""

    def forget(self, token: int, collect: bool) -> list[concurrent.futures.Future[None]]:
        """Have the workers drop a resident. Returns futures for those that can do so at once."""
        return []

    # Loops

    def port(self, loop: asyncio.AbstractEventLoop | None) -> Port:
        """Return the port of the running loop, or that of callers without one."""
        port = self.ports.get(loop)
        if port is None:
            with self.deciding:
                self._drop_closed_ports()
                port = Port(loop)
                self.scheduler.add_lane(port)
                port.main = self.scheduler.queue(port)
                self.ports[loop] = port
                self._open_port(port)
        return port

    def _open_port(self, port: Port) -> None:
        pass

    def _close_port(self, port: Port) -> None:
        pass

    def _drop_closed_ports(self) -> None:
        for port in [port for port in self.ports.values() if port.closed()]:
            del self.ports[port.loop]
            for job in self.jobs():
                if port_of(job) is port:
                    self.stop(job, CANCELLED)
            for group in [group for group in self.groups if group.lane is port]:
                self.close_group(group, CANCELLED)
            self.scheduler.remove_lane(port)
            self._close_port(port)
            port.abandon()

    def rearrange(self, change: Callable[[Scheduler[Job]], None]) -> None:
        """Change homes or partitions."""
        with self.deciding:
            change(self.scheduler)
            self._dispatch()

    # Queueing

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

    def enqueue(self, job: Job, port: Port) -> None:
        if self.scheduler.idle or self._runners or not job.spec.plain:
            self._place(job, port)
            return
        # Every worker is busy, so there is nothing to decide and no need for the lock.
        queue = job.queue = port.main
        self.waiting.add(job)
        queue.jobs.append(job)
        if not queue.listed:
            with self.deciding:
                self.scheduler.review(queue)
                self._dispatch()

    def _place(self, job: Job, port: Port) -> None:
        spec, scheduler = job.spec, self.scheduler
        with self.deciding:
            if len(self.ports) > 2 and scheduler.idle:  # Homes decide which idle worker, so they must be up to date.
                self._drop_closed_ports()
            queue = job.queue = port.main if spec.plain else self._queue_for(spec, port)
            if spec.group is not None:
                spec.group.parts.add(job)
            if spec.group is not None and spec.group.stop is not None:
                job.stop = spec.group.stop
                self.deciding.afterwards.append((post, job))
            elif not queue.listed and (worker := scheduler.place(queue)) is not None:
                seat = self.seats[worker]
                self._begin(seat, job, job.queued_at)
                self._hand_over(seat, job, job.queued_at)
                if self.supervisor.dozing:
                    self.supervisor.rouse()
            else:
                spec.waiting.add(job)
                queue.push(job)
                scheduler.review(queue)
                if spec.queue_timeout is not None:
                    heapq.heappush(
                        self._deadlines, (job.queued_at + spec.queue_timeout, next(_serial), weakref.ref(job))
                    )
                if spec.priority > 0 or port.ranked:
                    self._make_way(job)
                self._dispatch()

    def _queue_for(self, spec: Spec, port: Port) -> Queue[Job]:
        hint = spec.hint
        if spec.affinity is not None:
            choices = members(hint & port.main.allowed or port.main.allowed)
            hint = 1 << choices[spec.affinity % len(choices)]
        return self.scheduler.queue(port, hint, spec.pinned)

    def _make_way(self, job: Job) -> None:
        """Take back what waits in batches and is less urgent than this job."""

    def _dispatch(self) -> None:
        """Restore the scheduler's invariant after jobs were queued."""
        scheduler = self.scheduler
        if not scheduler.ready:
            return
        if self._down:
            self._revive()
        while (worker := scheduler.match()) is not None:
            self._serve(self.seats[worker], perf_counter())
        if self._runners:
            for worker in members(self._runners):
                self._check_runner(self.seats[worker])
        if self.supervisor.dozing:
            self.supervisor.rouse()

    def _serve(self, seat: Seat, now: float) -> None:
        if (job := self._take(seat, now)) is not None:
            self._hand_over(seat, job, now)

    def _take(self, seat: Seat, now: float) -> Job | None:
        """Give a free worker its next job, or leave it idle."""
        self._runners &= ~seat.bit
        seat.job = None
        while (job := self.scheduler.take(seat.index, now)) is not None:
            spec = job.spec
            if spec.queue_timeout is not None and now > job.queued_at + spec.queue_timeout:
                self._expire(job, spec.queue_timeout)
            elif spec.group is not None and not spec.group.began and now > spec.group.expires:
                self._expire_group(spec.group)
            elif port_of(job).closed():
                self._turn_away(job, CANCELLED)
            elif _claim(job):
                self._begin(seat, job, now)
                return job
        seat.last_fn = None
        return None

    def _begin(self, seat: Seat, job: Job, now: float) -> None:
        seat.started = now
        seat.job = job
        job.seat = seat
        if (group := job.spec.group) is not None and not group.began:
            group.began, group.seat = now, seat
            self.waiting.discard(group)
            if group.name is not None:
                seat.calls[group.name].wait_time += max(now - job.queued_at, 0)

    def _start_runner(self, seat: Seat) -> None:
        self._runners |= seat.bit
        self._check_runner(seat)

    def _check_runner(self, seat: Seat) -> None:
        job, wanted = seat.job, self.scheduler.wanted(seat.index)
        if job is None or not wanted:
            return
        if wanted != job.queue.bit or len(job.queue) > len(job.spec.waiting):  # More than its own fellow runners.
            self._runners &= ~seat.bit
            self._ask_to_yield(seat)

    def _run_again(self, job: Job) -> bool:
        """Queue a runner that has yielded, before its worker chooses again. Returns whether it had."""
        if job.stop is not None or job.error is not None:
            return False
        again, pace, steals = job.value
        if steals and job.seat is not None:
            job.seat.note_steals(steals)
        if not again:
            return False
        job.args, job.seat, job.queued_at = (pace,), None, perf_counter()
        job.spec.waiting.add(job)
        job.queue.push(job)
        self.scheduler.review(job.queue)
        return True

    # Stopping

    def stop(self, job: Job, reason: BaseException) -> bool:
        """Keep a job from starting, or tell it to stop. Returns whether its caller has to wait for it to end."""
        with self.deciding:
            first = job.stop is None
            if first:
                job.stop = reason
            if first and self.withdraw(job):
                self.deciding.afterwards.append((post, job))
                return False
            # A thread that has just claimed the job sets `seat` and then reads `stop`; we do the reverse.
            seat = job.seat
            if seat is None:
                return False
            lingers = self._stop_running(seat, job) or job.spec.group is not None
            if first and not lingers and reason is not CANCELLED:
                self.deciding.afterwards.append((post, job))
            return lingers

    def withdraw(self, job: Job) -> bool:
        """Take a job out of its queue. Returns whether it had not started, and so now never will."""
        with self.deciding:
            if job.seat is not None:
                self._recall(job)
            if withdrawn := job.seat is None and _claim(job):
                self._count_unstarted(job)
            self._dispatch()
            return withdrawn

    def _turn_away(self, job: Job, reason: BaseException) -> None:
        """Fail a job if it is still queued, and leave it alone if it is not."""
        if job.seat is None and _claim(job):
            job.stop = reason
            self._count_unstarted(job)
            self.deciding.afterwards.append((post, job))

    def _count_unstarted(self, job: Job) -> None:
        if job.spec.group is None:
            self.tallies[name_of(job.fn)].count_unstarted(CANCELLED if job.stop is None else job.stop)
        self._tombstones += 1
        if self._tombstones > len(self.waiting) + 512 * len(self.groups):
            self._sweep()

    def _sweep(self) -> None:
        self._tombstones = 0
        self.scheduler.keep(_unclaimed)

    def _expire(self, job: Job, seconds: float) -> None:
        self._turn_away(
            job, Overloaded(f"{label(job)} did not start within {seconds:g} s (queue_timeout). It never ran.")
        )

    def _expire_group(self, group: Group) -> None:
        self.stop_group(group, Overloaded(f"{group.name} waited out its queue_timeout. It never ran."))

    def _time_out(self, job: Job, started: float, now: float) -> None:
        if job.stop is None and (limit := job.spec.timeout) is not None and now - started > limit:
            self.stop(job, JobTimeout(f"{label(job)} ran for more than {limit:g} s (timeout) and was cancelled."))

    def _grace(self, job: Job) -> float:
        return min(job.spec.kill_grace, self._longest_grace)

    def jobs(self) -> Iterator[Job]:
        """Yield every unfinished job, the waiting ones first. A job may appear twice."""
        yield from (job for job in self.waiting.copy() if isinstance(job, Job))
        for group in self.groups.copy():
            yield from group.parts.copy()
        yield from [job for seat in self.seats if (job := seat.job) is not None]

    def cancel_all(self) -> None:
        with self.deciding:
            self._cancelling, self._longest_grace = True, self.config.kill_grace
            for group in self.groups:
                group.stop = group.stop or closed_early()
            for job in self.jobs():
                self.stop(job, closed_early())

    # Many-item calls

    def open_group(self, group: Group, port: Port) -> None:
        with self.deciding:
            group.lane = port
            self.groups.add(group)
            if group.name is not None:
                self.waiting.add(group)

    def stop_group(self, group: Group, reason: BaseException) -> None:
        with self.deciding:
            if group.stop is None:
                group.stop = reason
            for part in sorted(group.parts.copy(), key=_unclaimed, reverse=True):
                self.stop(part, reason)

    def withdraw_queued(self, group: Group, reason: BaseException) -> None:
        with self.deciding:
            for part in group.parts.copy():
                self._turn_away(part, reason)

    def close_group(self, group: Group, failure: BaseException | None) -> None:
        with self.deciding:
            if group in self.groups and group.name is not None:
                if group.seat is None:
                    self.tallies[group.name].count_unstarted(failure)
                else:
                    group.seat.calls[group.name].count(failure)
            self.groups.discard(group)
            self.waiting.discard(group)

    # Workers

    def start(self) -> concurrent.futures.Future[None]:
        """Start the workers that are down. The future ends when all are up, or with the error of one that failed."""
        started: concurrent.futures.Future[None] = concurrent.futures.Future()
        started.set_running_or_notify_cancel()
        with self.deciding:
            self._starts.append(started)
            if not self.ended:
                self._failure, self._retry_at = None, 0.0
            self._revive()
            self._report_start()
        return started

    def _revive(self) -> None:
        # After a failure, let the others of that round end too. Otherwise workers that fail by turns are never all
        # down at once, and the waiting calls never get the error.
        unsettled = self._failure is not None and any(seat.state is State.STARTING for seat in self.seats)
        if perf_counter() >= self._retry_at and not unsettled:
            down, self._down, self._failure = self._down, 0, None
            for worker in members(down):
                self.seats[worker].state = State.STARTING
                self._start_worker(self.seats[worker])
        elif self._failure is not None and any(not queue.allowed & ~self._down for queue in self.scheduler.listed()):
            # Many calls raise this one object, and each would add its own frames for the next to see.
            BaseException.with_traceback(self._failure, self._failure_frames)
            for job in self.jobs():
                if not job.queue.allowed & ~self._down:
                    self._turn_away(job, self._failure)
            self._sweep()

    def _worker_ready(self, seat: Seat) -> None:
        seat.state = State.UP
        self._report_start()

    def _worker_failed(self, seat: Seat, error: BaseException) -> None:
        if not self.ended:
            self._failure, self._retry_at = error, perf_counter() + _RETRY_AFTER
            self._failure_frames = error.__traceback__
        self._rest(seat)
        self._report_start()

    def _rest(self, seat: Seat) -> None:
        """Leave a seat empty until there is work for it."""
        seat.state = State.DOWN
        self._down |= seat.bit
        self._dispatch()

    def _report_start(self) -> None:
        if self._starts and all(seat.state is not State.STARTING for seat in self.seats):
            for started in self._starts:
                step = (
                    (started.set_exception, self._failure) if self._failure is not None else (started.set_result, None)
                )
                self.deciding.afterwards.append(step)
            self._starts = []

    def refuse_jobs(self) -> None:
        """Fail what is queued, and whatever is queued from now on."""
        self.ended = True
        self._failure, self._retry_at = PoolClosed("The pool is closed."), float("inf")
        for seat in self.seats:
            self.scheduler.withdraw(seat.index)
            self._worker_failed(seat, self._failure)

    def end(self) -> None:
        """Let go of the loops. Subclasses first `refuse_jobs`, end their workers and wait for that."""
        with self.deciding:
            for port in self.ports.values():
                self._close_port(port)
            self.ports.clear()

    # The supervisor's round

    def tick(self, now: float) -> bool:
        """Enforce deadlines. Returns whether any job is waiting or running."""
        with self.deciding:
            self._drop_closed_ports()
            deadlines = self._deadlines
            while deadlines and (deadlines[0][0] <= now or not self.waiting):
                if (job := heapq.heappop(deadlines)[2]()) is not None:
                    self._expire(job, job.spec.queue_timeout or 0)
            if len(deadlines) > 2 * len(self.waiting) + 1024:
                self._deadlines = sorted(entry for entry in deadlines if entry[2]() in self.waiting)
            for group in [group for group in self.groups if group.stop is None]:
                if not group.began and now > group.expires and group.parts:
                    self._expire_group(group)
                elif group.began and group.timeout is not None and now - group.began > group.timeout:
                    text = f"{group.name} ran for more than {group.timeout:g} s (timeout) and was cancelled."
                    self.stop_group(group, JobTimeout(text))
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
        with self.deciding:
            calls = any(group.holds_pool or group.parts for group in self.groups)
            working = any(seat.state is State.UP and not self.scheduler.idle & seat.bit for seat in self.seats)
            return not (calls or working or any(isinstance(job, Job) for job in self.waiting.copy()))


def closed_early() -> PoolClosed:
    return PoolClosed("The pool was closed before this call had finished.")


def _claim(job: Job) -> bool:
    try:
        job.spec.waiting.remove(job)
    except KeyError:
        return False
    return True


def _unclaimed(job: Job) -> bool:
    return job in job.spec.waiting
