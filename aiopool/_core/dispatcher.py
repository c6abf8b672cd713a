"""Gets one backend's jobs to its workers, and ends each job exactly once."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import weakref
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextvars import Context
from time import perf_counter
from typing import Any

from .._errors import JobTimeout, PoolClosed
from .._locks import DeferringLock
from .backend import Backend
from .counters import StatsByName
from .deadlines import QueueDeadlines, waited_out
from .jobs import BATCHED, CANCELLED, ENDED, QUEUED, Group, Job, Part, Spec, WorkerSet, label, name_of
from .mailbox import LoopMailbox, mailbox_of, post
from .queues import Queue, members
from .scheduler import Scheduler
from .slots import STARTING, STOPPING, UP, Slots, WorkerSlot
from .supervisor import Supervisor

_BATCH_TIME = 0.002  # Seconds of expected work in a batch: what another loop's job may have to wait for.
_WORTH_STEALING = 0.0005  # Seconds. For less, packing the jobs again takes longer than waiting for them.
_CLOSING_GRACE = 0.25  # Seconds. It takes the place of an endless grace when the pool cancels all that is left.
_NO_OPTIONS = {"timeout": None, "queue_timeout": None, "priority": 0, "affinity": None, "hint": 0}
_log = logging.getLogger("aiopool")


class Dispatcher:
    """Its fields are under ``lock``. So are its private methods, and those that a backend calls unless they say so."""

    def __init__(
        self, kind: str, size: int, kill_grace: float, supervisor: Supervisor, backend: Callable[[Dispatcher], Backend]
    ) -> None:
        self.size, self.supervisor = size, supervisor
        self.lock = DeferringLock()
        self.scheduler: Scheduler[Job] = Scheduler(size)
        self.slots = Slots(kind, size, self.lock)
        self.mailboxes: dict[weakref.ref[asyncio.AbstractEventLoop] | None, LoopMailbox] = {}  # Read without the lock.
        self.waiting: set[Job | Group] = set()  # Calls that have not started. See `Spec.waiting`.
        self.unstarted = StatsByName()  # For calls that never reached a worker.
        self.closed = False
        self._groups: set[Group] = set()
        self._deadlines = QueueDeadlines()
        self._runners = 0  # Workers that run blocks and have not been asked to yield.
        self._batched = 0  # Workers with a batch of which some may still be taken back.
        self._dropped = 0  # Dropped jobs that may still stand in a queue.
        self._cancelling = False  # The pool is closing, and cancels what is left.
        self._closing_grace = _CLOSING_GRACE if kill_grace == math.inf else kill_grace
        self._system_spec = Spec(set(), _NO_OPTIONS | {"kill_grace": kill_grace}, Group(None))
        self._pid = os.getpid()
        self.backend = backend(self)
        self.mailbox(None)

    def inherited(self) -> bool:
        """Return whether this is a forked child's copy of its parent's dispatcher, which it must leave alone."""
        return self._pid != os.getpid()

    def jobs(self) -> Iterator[Job]:
        """Yield every job that has not ended, the waiting ones first. Some that have, and repeats, may come too."""
        yield from (job for job in self.waiting.copy() if isinstance(job, Job))
        for group in self._groups.copy():
            yield from group.parts.copy()
        yield from [job for slot in self.slots if (job := slot.job) is not None]

    # Loops

    def mailbox(self, loop: asyncio.AbstractEventLoop | None) -> LoopMailbox:
        """Return the mailbox of the running loop, or that of callers without one."""
        key = None if loop is None else weakref.ref(loop)
        if (mailbox := self.mailboxes.get(key)) is not None:
            return mailbox
        with self.lock:
            if key not in self.mailboxes:  # `_drop_unused_loops` may have had it out for a moment.
                self._drop_closed_loops()
                self._drop_unused_loops()
                mailbox = LoopMailbox(loop)
                self.scheduler.add_loop(mailbox)
                mailbox.main = self.scheduler.queue(mailbox)
                self.mailboxes[key] = mailbox
                self.backend.add_loop(mailbox)
            return self.mailboxes[key]

    def _drop_unused_loops(self) -> None:
        """Let go of loops that have stopped and have no work here, as their owners may never close them."""
        for key, mailbox in list(self.mailboxes.items()):
            if key is None or (loop := key()) is None or mailbox.bound or loop.is_running():
                continue
            # Take it out before looking. Otherwise: 1. we find it unused; 2. its loop runs again and queues a job,
            # without the lock; 3. we drop that queue.
            del self.mailboxes[key]
            used = loop.is_running() or any(group.mailbox is mailbox for group in self._groups)
            if used or any(mailbox_of(job) is mailbox for job in self.jobs()):
                self.mailboxes[key] = mailbox
            else:
                self.scheduler.remove_loop(mailbox)
                self.backend.remove_loop(mailbox)

    def _drop_closed_loops(self) -> None:
        for key in [key for key, mailbox in self.mailboxes.items() if mailbox.closed()]:
            mailbox = self.mailboxes.pop(key)
            for job in self.jobs():
                if mailbox_of(job) is mailbox:
                    self.stop(job, CANCELLED)
            for group in [group for group in self._groups if group.mailbox is mailbox]:
                self.close_group(group, CANCELLED)
            self.scheduler.remove_loop(mailbox)
            self.backend.remove_loop(mailbox)
            mailbox.abandon()

    def rearrange(self, change: Callable[[Scheduler[Job]], None]) -> None:
        """Change homes or partitions."""
        with self.lock:
            change(self.scheduler)
            self._dispatch()

    # Queueing

    def enqueue(self, job: Job, mailbox: LoopMailbox) -> None:
        """Take a new job. It goes straight to an idle worker, if there is one."""
        spec, scheduler = job.spec, self.scheduler
        if spec.plain and not (scheduler.idle or self._runners):  # There is nothing to decide, so no need for the lock.
            queue = job.queue = mailbox.main
            spec.waiting.add(job)
            queue.jobs.append(job)
            if not queue.listed:
                with self.lock:
                    scheduler.review(queue)
                    self._dispatch()
            return
        with self.lock:
            if len(scheduler.loops) > 2 and scheduler.idle:  # Homes decide which worker, so they must be up to date.
                self._drop_closed_loops()
            queue = job.queue = (
                mailbox.main if spec.plain and not spec.excluded.mask else self._queue_for(spec, mailbox)
            )
            if (group := spec.group) is not None:
                group.parts.add(job)
                group.expires = min(group.expires, job.queued_at + group.queue_timeout)
            if group is not None and group.stop is not None:
                spec.waiting.add(job)
                self._drop(job, group.stop)
            elif not queue.listed and (worker := scheduler.place(queue)) is not None:
                job.start(worker)
                self._send(self.slots[worker], job, job.queued_at)
            else:
                spec.waiting.add(job)
                self._push(job)
                if spec.queue_timeout is not None:
                    self._deadlines.add(job, spec.queue_timeout)
                if spec.priority > 0 or mailbox.ranked:
                    self._make_way(job)
                self._dispatch()

    def _queue_for(self, spec: Spec, mailbox: LoopMailbox) -> Queue[Job]:
        hint, allowed = spec.hint, mailbox.main.allowed
        if allowed & spec.excluded.mask and allowed & ~spec.excluded.mask:
            return self.scheduler.queue(mailbox, allowed & ~spec.excluded.mask, pinned=True)
        if spec.affinity is not None:
            choices = members(hint & allowed or allowed)
            hint = 1 << choices[spec.affinity % len(choices)]
        return self.scheduler.queue(mailbox, hint, spec.pinned)

    def _push(self, job: Job) -> None:
        job.queue.push(job)
        self.scheduler.review(job.queue)

    def include(self, excluded: WorkerSet, slot: WorkerSlot) -> None:
        """Take a worker out of such a set, and offer it the jobs that were waiting for the others."""
        excluded.mask &= ~slot.bit
        moved = {job for job in self.jobs() if job.spec.excluded is excluded and job.state is QUEUED}
        self.scheduler.keep(lambda job: job not in moved)
        for job in sorted(moved, key=lambda job: job.queued_at):
            job.queue = self._queue_for(job.spec, mailbox_of(job))
            self._push(job)
        self._dispatch()

    def add_system_job(
        self, slot: WorkerSlot, fn: object, args: tuple[Any, ...], on_end: Callable[[Part], None]
    ) -> bool:
        """Have a worker run a job of the pool's own before any other. Returns whether it begins at once."""
        job = Part(on_end)
        job.prepare(fn, args, self._system_spec, Context())
        job.queue = self.mailboxes[None].main
        job.spec.waiting.add(job)
        slot.system_jobs.append(job)
        if idle := bool(self.scheduler.idle & slot.bit):
            self.scheduler.withdraw(slot.index)
            self.serve(slot, perf_counter())
        elif self._runners & slot.bit:
            self.backend.ask_to_yield(slot)
        return idle

    def is_system_job(self, job: Job) -> bool:
        return job.spec is self._system_spec

    # Starting

    def _dispatch(self) -> None:
        """Restore the scheduler's invariant after jobs were queued."""
        scheduler = self.scheduler
        if not scheduler.ready:
            return
        if self.slots.down:
            self._revive()
        while (worker := scheduler.match()) is not None:
            self._take(self.slots[worker], perf_counter())
        if self._runners:
            for worker in members(self._runners):
                self._check_runner(self.slots[worker])
        if self.supervisor.asleep:
            self.supervisor.wake()

    def _revive(self) -> None:
        """Start the workers that are down or, if they have just failed, fail the calls that need them."""
        for slot in self.slots.start_due():
            self.backend.start(slot)
        stranded = [queue for queue in self.scheduler.listed() if not queue.allowed & ~self.slots.down]
        if stranded and (refusal := self.slots.refusal()) is not None:
            for job in self.jobs():
                if job.queue in stranded:
                    self._drop(job, refusal)
            self._purge_queues()

    def serve(self, slot: WorkerSlot, now: float) -> None:
        """A worker has answered for all its jobs. Send it more, or leave it idle."""
        self._runners &= ~slot.bit
        self._batched &= ~slot.bit
        slot.job = slot.stopping = None
        while slot.system_jobs and slot.state in (STARTING, UP):
            if (job := slot.system_jobs.popleft()).claim(slot.index):
                self._send(slot, job, now)
                self._dispatch()  # A runner that has just yielded waits for another worker.
                return
        if slot.state is UP:
            self._take(slot, now)
            if self._batched and slot.job is None:
                self._steal(slot, now)
            if self.scheduler.idle and self.scheduler.ready:
                self._dispatch()

    def _take(self, slot: WorkerSlot, now: float) -> None:
        while (job := self.scheduler.take(slot.index, now)) is not None:
            spec, mailbox = job.spec, mailbox_of(job)
            if spec.queue_timeout is not None and now > job.queued_at + spec.queue_timeout:
                self._drop(job, waited_out(job, spec.queue_timeout))
            elif spec.group is not None and spec.group.first_worker is None and now > spec.group.expires:
                self._expire_group(spec.group)
            elif mailbox.closed():
                self._drop(job, CANCELLED)
            elif (spec.excluded.mask or job.queue.pinned) and not self._may_run(spec, mailbox, slot):
                job.queue = self._queue_for(spec, mailbox)
                self._push(job)
            elif job.claim(slot.index):
                self._send(slot, job, now)
                return

    def _may_run(self, spec: Spec, mailbox: LoopMailbox, slot: WorkerSlot) -> bool:
        """Exclusions and bindings may have changed since a job's queue was chosen."""
        allowed = mailbox.main.allowed
        return spec.pinned or bool((allowed & ~spec.excluded.mask or allowed) & slot.bit)

    def take_next(self, slot: WorkerSlot, queue: Queue[Job]) -> Job | None:
        """Give a thread that has ended a plain job the next one, if there is nothing to decide. It needs no lock."""
        if queue is not self.scheduler.solo or not queue.allowed & slot.bit:
            return None
        try:
            job = queue.jobs.popleft()
        except IndexError:
            return None
        if not job.spec.plain or queue.owner.closed():  # type: ignore[attr-defined]
            with self.lock:
                self.scheduler.give_back(queue, [job])
        elif job.claim(slot.index):
            slot.job = job
            if self._cancelling:  # `cancel_all` may have looked after the claim, and before the slot had the job.
                self.stop(job, _closed_early())
            return job
        return None

    def _send(self, slot: WorkerSlot, job: Job, now: float) -> None:
        slot.job, slot.sent_at = job, 0.0
        spec, backend = job.spec, self.backend
        if (group := spec.group) is not None and group.first_worker is None:
            group.first_worker = slot.index
            self.waiting.discard(group)
            if group.name is not None:
                slot.stats.groups[group.name].wait_time += max(now - job.queued_at, 0)
        if job.queue.listed and backend.batch_limit > 1 and not spec.runner:
            self._fill_batch(slot, job, now)
        backend.send(slot, job)
        if spec.runner:
            self._runners |= slot.bit
            self._check_runner(slot)
        if self.supervisor.asleep:
            self.supervisor.wake()

    def _check_runner(self, slot: WorkerSlot) -> None:
        """Ask a runner to yield if more waits for its worker than the other runners of its call."""
        job, wanted = slot.job, self.scheduler.wanted(slot.index)
        if job is not None and wanted and (wanted != job.queue.bit or len(job.queue) > len(job.spec.waiting)):
            self._runners &= ~slot.bit
            self.backend.ask_to_yield(slot)

    # Batches

    def _fill_batch(self, slot: WorkerSlot, first: Job, now: float) -> None:
        fn, group = first.fn, first.spec.group
        total = cost = slot.stats.of(first).cost
        if cost > _BATCH_TIME / 2:
            return

        def admit(job: Job) -> bool:
            nonlocal fn, cost, total
            spec = job.spec
            if not spec.plain and (spec.group is not group or spec.queue_timeout is not None):
                return False
            if job.fn is not fn and job.state is QUEUED:
                fn, cost = job.fn, slot.stats.of(job).cost
            if total + cost > _BATCH_TIME or job.state is not QUEUED or spec.excluded.mask & slot.bit:
                return False
            total += cost
            job.reserve(slot.index)
            return True

        slot.batch += self.scheduler.take_more(first.queue, first, self.backend.batch_limit - 1, admit, now)
        if slot.batch:
            self._batched |= slot.bit
            slot.expected = total

    def sent(self, slot: WorkerSlot, count: int) -> None:
        """The first ``count`` of a worker's jobs are about to leave. The rest are queued again."""
        if (unsent := len(slot.batch) + 1 - count) > 0:
            self._requeue(slot, unsent)
            self._dispatch()
        slot.sent_at = perf_counter()

    def take_back(self, slot: WorkerSlot) -> None:
        """Queue again the jobs of a batch that have not started, and offer them to other workers."""
        self._recall(slot)
        self._dispatch()

    def _recall(self, slot: WorkerSlot) -> None:
        self._batched &= ~slot.bit
        if slot.batch:
            self._requeue(slot, self.backend.take_back(slot))

    def _requeue(self, slot: WorkerSlot, count: int) -> None:
        for job in [slot.batch.pop() for _ in range(count)]:
            job.requeue()
            self.scheduler.give_back(job.queue, [job])
            if job.stop is not None:
                self._drop(job, job.stop)
            elif job.spec.queue_timeout is not None:
                self._deadlines.add(job, job.spec.queue_timeout)

    def _steal(self, idle: WorkerSlot, now: float) -> None:
        """For a worker that has gone idle, take back the batches that are far from done, or overdue."""
        for slot in map(self.slots.__getitem__, members(self._batched)):
            due = (slot.sent_at or now) + slot.expected
            if slot.batch and slot.batch[0].queue.allowed & idle.bit and abs(due - now) > _WORTH_STEALING:
                self._recall(slot)

    def _make_way(self, job: Job) -> None:
        """Take back what waits in batches and is less urgent than this job."""
        for slot in map(self.slots.__getitem__, members(self._batched)):
            last = slot.batch[-1] if slot.batch else job
            if last.queue.owner is job.queue.owner and last.spec.priority < job.spec.priority:
                self._recall(slot)

    # Ending

    def advance(self, slot: WorkerSlot) -> None:
        """A worker has answered for the slot's job, and begun the next of its batch. `finish` is still to come."""
        job = slot.job = slot.batch.popleft() if slot.batch else None
        if job is not None:
            job.start(slot.index)

    def finish(
        self, slot: WorkerSlot, job: Job, value: Any, error: BaseException | None, start: float, end: float
    ) -> bool:
        """End and count a job that ran, for the backend to post. A worker thread needs no lock for its own.

        Returns false for a runner that has yielded. It has been queued again, and `serve` must follow.
        """
        if (group := job.spec.group) is not None:
            group.start_clock(end)  # In case no tick saw it run.
            if job.spec.runner and error is None and self._run_again(slot, job, value, start, end):
                return False
        slot.stats.count(job, error, start, end)  # First, as a loop may clear a job as soon as it has ended.
        job.finish(value, error)
        return True

    def _run_again(self, slot: WorkerSlot, job: Job, value: Any, start: float, end: float) -> bool:
        with self.lock:
            if job.stop is not None:
                return False
            again, cost_model, steals = value
            slot.stats.count_steals(steals)
            if again:
                slot.stats.count(job, None, start, end)
                job.args, job.queued_at, slot.job = (cost_model,), perf_counter(), None
                job.requeue()
                self._push(job)
            return bool(again)

    def fail(self, slot: WorkerSlot, error: BaseException, item: int) -> None:
        """End the slot's job, for which its worker will never answer."""
        self.take_back(slot)
        job, now = slot.job, perf_counter()
        assert job is not None
        self.advance(slot)
        job.failed_at(item)
        self.finish(slot, job, None, error, slot.sent_at or now, now)
        self.lock.deferred.append((post, job))

    def _drop(self, job: Job, reason: BaseException, deliver: bool = True) -> bool:
        """End and count a job if it is still queued, and return whether it was."""
        if not job.drop(reason):
            return False
        if job.spec.group is None:
            self.unstarted[name_of(job.fn)].count(job.stop, started=False)
        if deliver:
            self.lock.deferred.append((post, job))
        self._dropped += 1
        if self._dropped > len(self.waiting) + 512 * len(self._groups):
            self._purge_queues()
        return True

    def _purge_queues(self) -> None:
        self._dropped = 0
        self.scheduler.keep(Job.is_waiting)

    # Stopping

    def withdraw(self, job: Job) -> bool:
        """End a job that has not started, without delivering it. Returns whether it had not."""
        if self.inherited():
            return False
        with self.lock:
            if job.state is BATCHED:
                self._recall(self.slots[job.worker or 0])
            withdrawn = self._drop(job, CANCELLED, deliver=False)
            self._dispatch()
            return withdrawn

    def stop(self, job: Job, reason: BaseException) -> bool:
        """Keep a job from starting, or tell it to stop. Returns whether its caller has to wait for it to end."""
        if self.inherited():
            return False
        with self.lock:
            first = job.request_stop(reason)
            # A thread that claims the job sets `worker` and then reads `stop`. We do the reverse.
            if self._drop(job, reason) or job.worker is None or job.state is ENDED:
                return False
            slot = self.slots[job.worker]
            self.take_back(slot)
            # Any other job of the batch has returned, as the worker has gone on to the last.
            lingers = job is (slot.batch[-1] if slot.batch else slot.job) and self._signal_stop(slot, job)
            if first and not lingers and job.state is not ENDED and job.spec.group is None and reason is not CANCELLED:
                self.lock.deferred.append((post, job))  # Its caller gets the reason now.
            return lingers

    def _signal_stop(self, slot: WorkerSlot, job: Job) -> bool:
        if slot.stopping is not job:
            slot.stopping, slot.stopped_at, slot.interrupted_at = job, perf_counter(), 0.0
        return self.backend.signal_stop(slot, job)

    def is_running(self, jobs: Collection[Job] | None = None) -> bool:
        """Return whether a worker has one of these jobs, or any. The backend says, so no lost job can mislead it."""
        if self.inherited():
            return False
        with self.lock:
            now = perf_counter()
            slots = [slot for slot in self.slots if slot.state in (UP, STOPPING) and self.backend.running(slot, now)]
            return any(jobs is None or job in jobs for slot in slots for job in (slot.job, *slot.batch))

    def _watch(self, slot: WorkerSlot, job: Job, started: float, now: float) -> None:
        """Enforce a running job's timeout, and then its graces."""
        spec = job.spec
        if spec.group is not None:
            # A start in the future means that the worker is importing. A tick may have seen the job just before that.
            if now < started < math.inf and spec.group.timed_from >= slot.sent_at:
                spec.group.timed_from = math.inf
            spec.group.start_clock(started)
        overdue = spec.timeout is not None and now - started > spec.timeout
        if job.stop is None:
            if overdue:
                self.stop(job, _timed_out(label(job), spec.timeout))
            elif self._cancelling or mailbox_of(job).closed():  # It was on its way when the others were stopped.
                self.stop(job, _closed_early() if self._cancelling else CANCELLED)
            return
        if slot.stopping is not job:
            self.stop(job, job.stop)
            return
        grace = math.inf if spec.finishes_if_cancelled and not overdue else spec.kill_grace
        if self._cancelling:
            grace = min(grace, self._closing_grace)
        if slot.interrupted_at:
            if now - slot.interrupted_at >= grace:
                self.backend.kill(slot)
        elif now - slot.stopped_at >= grace and self.backend.interrupt(slot, job):
            slot.interrupted_at = now
            if spec.finishes_if_cancelled and overdue:
                self.lock.deferred.append((_log.warning, f"{label(job)} outran its timeout on {slot.name}."))

    def tick(self, now: float) -> bool:
        """Enforce deadlines. Returns whether to tick again."""
        with self.lock:
            self._drop_closed_loops()
            for job, error in self._deadlines.overdue(now, self.waiting):
                self._drop(job, error)
            busy = bool(self.scheduler.ready)
            for slot in [slot for slot in self.slots if slot.job is not None]:
                busy = True
                if self._batched & slot.bit and 0 < slot.sent_at < now - 2 * _BATCH_TIME:
                    self.take_back(slot)
                if (running := self.backend.running(slot, now)) is not None and running[0].state is not ENDED:
                    self._watch(slot, *running, now)
            for group in self._groups.copy():
                if group.first_worker is None and now > group.expires and group.parts:
                    self._expire_group(group)
                elif group.stop is None and group.timeout is not None and now - group.timed_from > group.timeout:
                    self.stop_group(group, _timed_out(group.name, group.timeout))
            self._dispatch()
        return self.backend.tick(now, busy)

    # Many-item calls

    def open_group(self, group: Group, mailbox: LoopMailbox) -> None:
        with self.lock:
            group.mailbox = mailbox
            self._groups.add(group)
            if group.name is not None:
                self.waiting.add(group)

    def drop_queued(self, group: Group, reason: BaseException) -> None:
        with self.lock:
            for part in group.parts.copy():
                self._drop(part, reason)

    def _expire_group(self, group: Group) -> None:
        group.stop = group.stop or waited_out(group, group.queue_timeout)
        self.drop_queued(group, group.stop)

    def stop_group(self, group: Group, reason: BaseException) -> None:
        with self.lock:
            if group.stop is None:
                group.stop = reason
            for part in sorted(group.parts.copy(), key=Job.is_waiting, reverse=True):
                self.stop(part, reason)

    def close_group(self, group: Group, failure: BaseException | None) -> None:
        with self.lock:
            if group in self._groups and group.name is not None:
                worker = group.first_worker
                table = self.unstarted if worker is None else self.slots[worker].stats.groups
                table[group.name].count(failure, started=worker is not None)
            self._groups.discard(group)
            self.waiting.discard(group)

    # Workers

    def start(self) -> Future[None]:
        """Start the workers that are down. The future ends when all are up, or with the error of one that failed."""
        with self.lock:
            started = self.slots.watch()
            self._revive()
            self.slots.report()
        return started

    def worker_ready(self, slot: WorkerSlot) -> None:
        """A worker has run its initializer. `serve` must follow."""
        if not self.closed:
            self.slots.mark_up(slot)

    def worker_dying(self, slot: WorkerSlot) -> None:
        self.scheduler.withdraw(slot.index)
        self.slots.mark_stopping(slot)

    def worker_gone(self, slot: WorkerSlot, *, replace: bool, error: BaseException | None = None) -> None:
        """A slot has lost its worker, which began none of the jobs left there. ``error`` is why it could not start."""
        self.worker_dying(slot)
        while slot.system_jobs:
            self._drop(slot.system_jobs.pop(), CANCELLED)
        if slot.job is not None:
            slot.batch.appendleft(slot.job)
        self._requeue(slot, len(slot.batch))
        self.serve(slot, 0.0)
        if replace and not self.closed:
            self.slots.restart(slot)
            self.backend.start(slot)
        else:
            self.slots.mark_down(slot, error)
        self._dispatch()

    # Closing

    def cancel_all(self) -> None:
        with self.lock:
            self._cancelling = True
            for group in self._groups:
                group.stop = group.stop or _closed_early()
            for job in self.jobs():
                self.stop(job, _closed_early())

    def quiet(self) -> bool:
        """Return whether closing has nothing left to wait for."""
        with self.lock:
            if self._cancelling:  # Not by our own records, which a KeyboardInterrupt may have left half written.
                return not self.is_running()
            calls = any(group.holds_pool or group.parts for group in self._groups)
            working = any(slot.job is not None and slot.state is not STARTING for slot in self.slots)
            return not (calls or working or any(isinstance(job, Job) for job in self.waiting.copy()))

    def close(self) -> None:
        """Fail what is queued now or later, end the workers, and let go of the loops."""
        try:
            with self.lock:
                self.closed = True
                for slot in self.slots:
                    self.scheduler.withdraw(slot.index)
                self.slots.close()
                self._dispatch()
        finally:
            self.backend.close()
        with self.lock:
            for key in [key for key in self.mailboxes if key is not None]:
                self.backend.remove_loop(self.mailboxes.pop(key))


def _timed_out(name: str | None, limit: float | None) -> JobTimeout:
    return JobTimeout(f"{name} ran for more than {limit:g} s (timeout) and was cancelled.")


def _closed_early() -> PoolClosed:
    return PoolClosed("The pool was closed before this call had finished.")
