"""Gets queued jobs to free workers. It is the half of an engine that drives the scheduler."""

from __future__ import annotations

import heapq
import itertools
import weakref
from collections.abc import Iterator, Sequence
from time import perf_counter
from types import FunctionType
from typing import Any

from .._errors import Overloaded
from .jobs import CANCELLED, Group, Job, Spec, label, name_of
from .lock import DeferringLock
from .mailbox import LoopMailbox, port_of, post
from .queues import Queue, members
from .roster import Roster
from .scheduler import Scheduler
from .slots import StatsByName, WorkerSlot
from .supervisor import Supervisor

_serial = itertools.count()


class Dispatcher:
    """Its fields are under ``lock``, and so are calls of its private methods."""

    seats: Sequence[WorkerSlot]
    starts_at_once = True  # A job that a worker has been given is running, as far as anybody can tell.

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.size = supervisor, len(self.seats)
        self.lock = DeferringLock()
        self.scheduler: Scheduler[Job] = Scheduler(self.size)
        self.roster = Roster(self.seats, self.lock)
        self.waiting: set[Job | Group] = set()  # Calls that have not started. See `Spec.waiting`.
        self.groups: set[Group] = set()
        self.tallies = StatsByName()  # For calls that never reached a worker.
        self._runners = 0  # Workers that run blocks and have not been asked to yield.
        self._deadlines: list[tuple[float, int, weakref.ref[Job]]] = []  # A heap, for `queue_timeout`.
        self._tombstones = 0  # Stopped jobs that may still stand in a queue.

    # What a backend does

    def _start_worker(self, seat: Any) -> None:
        """Begin to start a worker. It ends in `Roster.arrived` or `_worker_lost`."""
        raise NotImplementedError

    def _hand_over(self, seat: Any, job: Job, now: float) -> None:
        """Get a job that `_begin` has given to an idle worker going."""
        raise NotImplementedError

    def _ask_to_yield(self, seat: Any) -> None:
        raise NotImplementedError

    def _make_way(self, job: Job) -> None:
        """Take back what waits in batches and is less urgent than this job."""

    def _drop_closed_ports(self) -> None:
        raise NotImplementedError

    # Queueing

    def enqueue(self, job: Job, port: LoopMailbox) -> None:
        if self.scheduler.idle or self._runners or not job.spec.plain:
            self._place(job, port)
            return
        # Every worker is busy, so there is nothing to decide and no need for the lock.
        queue = job.queue = port.main
        self.waiting.add(job)
        queue.jobs.append(job)
        if not queue.listed:
            with self.lock:
                self.scheduler.review(queue)
                self._dispatch()

    def _place(self, job: Job, port: LoopMailbox) -> None:
        spec, scheduler = job.spec, self.scheduler
        with self.lock:
            if (
                len(scheduler.loops) > 2 and scheduler.idle
            ):  # Homes decide which idle worker, so they must be up to date.
                self._drop_closed_ports()
            queue = job.queue = port.main if spec.plain else self._queue_for(spec, port)
            if spec.group is not None:
                spec.group.parts.add(job)
                spec.group.expires = min(spec.group.expires, job.queued_at + spec.group.queue_timeout)
            if spec.group is not None and spec.group.stop is not None:
                job.stop = spec.group.stop
                self.lock.afterwards.append((post, job))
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

    def _queue_for(self, spec: Spec, port: LoopMailbox) -> Queue[Job]:
        hint = spec.hint
        if spec.affinity is not None:
            choices = members(hint & port.main.allowed or port.main.allowed)
            hint = 1 << choices[spec.affinity % len(choices)]
        return self.scheduler.queue(port, hint, spec.pinned)

    def jobs(self) -> Iterator[Job]:
        """Yield every unfinished job, the waiting ones first. A job may appear twice."""
        yield from (job for job in self.waiting.copy() if isinstance(job, Job))
        for group in self.groups.copy():
            yield from group.parts.copy()
        yield from [job for seat in self.seats if (job := seat.job) is not None]

    # Starting

    def _dispatch(self) -> None:
        """Restore the scheduler's invariant after jobs were queued."""
        scheduler = self.scheduler
        if not scheduler.ready:
            return
        if self.roster.down:
            self._revive()
        while (worker := scheduler.match()) is not None:
            self._serve(self.seats[worker], perf_counter())
        if self._runners:
            for worker in members(self._runners):
                self._check_runner(self.seats[worker])
        if self.supervisor.dozing:
            self.supervisor.rouse()

    def _revive(self) -> None:
        """Start the workers that are down or, if they have just failed, fail the calls that need them."""
        roster = self.roster
        for seat in roster.due():
            self._start_worker(seat)
        stranded = [queue for queue in self.scheduler.listed() if not queue.allowed & ~roster.down]
        if stranded and (refusal := roster.refusal()) is not None:
            for job in self.jobs():
                if job.queue in stranded:
                    self._turn_away(job, refusal)
            self._sweep()

    def _worker_lost(self, seat: WorkerSlot, error: BaseException | None) -> None:
        self.roster.lost(seat, error)
        self._dispatch()

    def _serve(self, seat: WorkerSlot, now: float) -> None:
        if (job := self._take(seat, now)) is not None:
            self._hand_over(seat, job, now)

    def _take(self, seat: WorkerSlot, now: float) -> Job | None:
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
            elif job.claim():
                self._begin(seat, job, now)
                return job
        if type(fn := seat.last_fn) is not FunctionType or fn.__closure__ or fn.__defaults__ or fn.__kwdefaults__:
            seat.last_fn = None
        return None

    def _begin(self, seat: WorkerSlot, job: Job, now: float) -> None:
        seat.started = now
        seat.job = job
        job.seat = seat
        if (group := job.spec.group) is not None and not group.began:
            group.began, group.seat = now, seat
            if self.starts_at_once:
                group.timed_from = now
            self.waiting.discard(group)
            if group.name is not None:
                seat.calls[group.name].wait_time += max(now - job.queued_at, 0)

    # Runners

    def _start_runner(self, seat: WorkerSlot) -> None:
        self._runners |= seat.bit
        self._check_runner(seat)

    def _check_runner(self, seat: WorkerSlot) -> None:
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
        again, cost_model, steals = job.value
        if steals and job.seat is not None:
            job.seat.note_steals(steals)
        if not again:
            return False
        job.args, job.seat, job.queued_at = (cost_model,), None, perf_counter()
        job.spec.waiting.add(job)
        job.queue.push(job)
        self.scheduler.review(job.queue)
        return True

    # Jobs that never start

    def _turn_away(self, job: Job, reason: BaseException) -> None:
        """Fail a job if it is still queued, and leave it alone if it is not."""
        if job.seat is None and job.claim():
            job.stop = reason
            self._count_unstarted(job)
            self.lock.afterwards.append((post, job))

    def _count_unstarted(self, job: Job) -> None:
        if job.spec.group is None:
            self.tallies[name_of(job.fn)].count_unstarted(CANCELLED if job.stop is None else job.stop)
        self._tombstones += 1
        if self._tombstones > len(self.waiting) + 512 * len(self.groups):
            self._sweep()

    def _sweep(self) -> None:
        self._tombstones = 0
        self.scheduler.keep(Job.is_waiting)

    def withdraw_queued(self, group: Group, reason: BaseException) -> None:
        with self.lock:
            for part in group.parts.copy():
                self._turn_away(part, reason)

    def _expire(self, job: Job, seconds: float) -> None:
        self._turn_away(job, waited_out(job, seconds))

    def _expire_group(self, group: Group) -> None:
        group.stop = group.stop or Overloaded(f"{group.name} waited out its queue_timeout. It never ran.")
        self.withdraw_queued(group, group.stop)

    def _expire_overdue(self, now: float) -> None:
        deadlines = self._deadlines
        while deadlines and (deadlines[0][0] <= now or not self.waiting):
            if (job := heapq.heappop(deadlines)[2]()) is not None:
                self._expire(job, job.spec.queue_timeout or 0)
        if len(deadlines) > 2 * len(self.waiting) + 1024:
            self._deadlines = sorted(entry for entry in deadlines if entry[2]() in self.waiting)
        for group in [group for group in self.groups if not group.began and now > group.expires and group.parts]:
            self._expire_group(group)


def waited_out(job: Job, seconds: float) -> Overloaded:
    return Overloaded(f"{label(job)} did not start within {seconds:g} s (queue_timeout). It never ran.")
