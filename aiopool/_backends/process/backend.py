"""The process backend's traffic: sending batches, taking them back, and reading results."""

from __future__ import annotations

import functools
import marshal
import math
from concurrent.futures import Future
from typing import Any

from ... import _platform
from ..._core.backend import Backend
from ..._core.counters import FunctionStats
from ..._core.dispatcher import Dispatcher
from ..._core.jobs import Job
from ..._core.mailbox import LoopMailbox, mailbox_of, post
from ..._core.slots import WorkerSlot
from ..._core.supervisor import TICK
from ..._env import caller_env, code_versions
from ..._errors import SerializationError, pass_on_ctrl_c
from ..._options import Config
from ..._pickling import codec
from ..._pickling.pack_state import LOOP_BUDGET, PackState, Payload, TooHeavy
from ..._worker import protocol
from ..._worker.protocol import LENGTH, SERIAL, STARTED, STOP, WANTED, Outcome
from ..cached import CachedCallable
from ..originals import Originals
from ..requests import BatchBuilder, read_reply, unsendable
from .copy_threads import CopyThreads
from .relay import relay
from .result_pipes import ResultPipes
from .worker_process import EXITED, WorkerProcess
from .workers import OLD_CODE, Workers

_LARGEST_BATCH = 256  # Jobs.
_BRIEF = 200e-6  # Seconds. For a job that is expected to take less, its loop stays awake if a CPU is spare.
_TRANSIT = 100e-6  # Seconds that the loop allows on top, for the worker to wake and answer.
_STUCK_TICKS = 50  # For which a worker may stay outside a job that it has been sent. Then it counts as running it.


class _Reply:
    """A job's answer, from when it is read until it is unpacked."""

    __slots__ = ("end", "finished", "job", "leases", "payload", "start")

    def __init__(self, job: Job, payload: Payload, start: float, end: float) -> None:
        self.job, self.payload, self.start, self.end = job, payload, start, end
        self.leases: object = None  # Keeps the payload's shared memory in place.
        self.finished = False  # A runner's is unpacked as soon as it is read.


class ProcessBackend(Backend):
    """Its fields are under the dispatcher's lock. Packing and unpacking run users' code, so they are deferred."""

    kind = "process"
    copies = True

    def __init__(self, config: Config, originals: Originals, owner: object, dispatcher: Dispatcher) -> None:
        self._config, self._originals, self._dispatcher, self._lock = config, originals, dispatcher, dispatcher.lock
        self._copy_threads = CopyThreads(config["name"], dispatcher.size)
        self._pipes = ResultPipes(dispatcher.supervisor, dispatcher.scheduler, self._read)
        self._workers = Workers(dispatcher, config, self._pipes, self._copy_threads.run)
        self._current: list[Any] = self._workers.current  # A slot that has a job has a process.
        self._most_jobs = config["max_jobs_per_worker"]
        self.batch_limit = _LARGEST_BATCH  # Smaller while jobs are too large for a full batch.
        # Of each function's last job on a worker: the slots that its result took, and that it was too heavy for a loop.
        self._result_sizes: dict[FunctionStats, list[int]] = {}
        self._heavy: set[FunctionStats] = set()
        self._brief = 0.0 if config["low_latency"] is False else _BRIEF
        self._idle_for_spare_cpu = dispatcher.size + 1 - _platform.usable_cpus()[0]

    # Sending

    def send(self, slot: WorkerSlot, job: Job) -> None:
        process, jobs = self._current[slot.index], [job, *slot.batch]
        process.serial, process.stuck_ticks = process.next_serial, 0
        process.next_serial += len(jobs)
        if job.spec.runner:
            process.page[WANTED] = 0
        if self._most_jobs:
            del jobs[max(self._most_jobs - process.jobs_done, 1) :]
        self._lock.deferred.append((self._pack, (process, jobs, slot.stats.of(job))))

    def _pack(self, batch: tuple[WorkerProcess, list[Job], FunctionStats], budget: float = LOOP_BUDGET) -> None:
        """Pack a batch and write it. A first job that is too heavy for a loop, or fails, starts again on a thread."""
        process, jobs, stats = batch
        first, assigned = jobs[0], self._workers.assigned
        amend = (assigned.leave_out if assigned.names else None) if process.booted else self._originals.restore
        builder = BatchBuilder(process.loaded, self._config["context_vars"], budget, amend)
        try:
            env, version, news = caller_env.current(), process.code_version, None
            if env is not process.env:
                version, modules = code_versions.since(version)
                news = codec.pack(tuple(env), PackState(remote=True)).payload, modules
            if (news or first.spec.bulk) and not self._check_code(process, first, version):
                return
            if stats in self._heavy and budget != math.inf:
                raise TooHeavy  # It probably is, and finding out would waste the whole budget.
            builder.add(first, self._result_sizes.get(stats))
        except BaseException as problem:
            with self._lock:
                if budget == math.inf:
                    self._fail_unsent(process, first, problem)
                    return
                if self._current[process.slot.index] is process:
                    self._dispatcher.take_back(process.slot)
            # Going through a thread also keeps a long run of unpicklable jobs from recursing.
            self._copy_threads.run(functools.partial(self._pack, (process, [first], stats), math.inf))
            pass_on_ctrl_c(problem)
            return
        interruption = None
        try:
            for job in jobs[1:]:
                if builder.budget < 0:
                    break
                builder.add(job)
        except BaseException as problem:  # It goes back to its queue, and gets its error when it comes first.
            interruption = problem if type(problem) is KeyboardInterrupt else None
        with self._lock:
            if len(builder.requests) < len(jobs):
                self.batch_limit = len(builder.requests)
            elif self.batch_limit < _LARGEST_BATCH:
                self.batch_limit = min(_LARGEST_BATCH, self.batch_limit * 5 // 4 + 1)
            if self._current[process.slot.index] is process:
                if budget == math.inf and not self._dispatcher.is_system_job(first):
                    heavy = first in builder.pinned and builder.pinned[first].size > LOOP_BUDGET
                    (self._heavy.add if heavy else self._heavy.discard)(process.slot.stats.of(first))
                if self._write(process, builder, news, first) and news:
                    process.env, process.code_version = env, version
        if stats.cost < self._brief and self._dispatcher.scheduler.idle.bit_count() >= self._idle_for_spare_cpu:
            mailbox_of(first).stay_awake(stats.cost + _TRANSIT, self._pipes.collect)
        if interruption is not None:
            pass_on_ctrl_c(interruption)

    def _check_code(self, process: WorkerProcess, job: Job, version: int) -> bool:
        """Replace a worker that has imported a module which the caller has since reloaded, and return false."""
        if (group := job.spec.group) is not None and group.name is not None and group.code_version != version:
            group.code_version = group.code_version or version
            if names := code_versions.reloaded(group.code_version, self._workers.modules):
                raise SerializationError(
                    f"{names[0]} was reloaded during the call of {group.name}, which would have run two versions of it."
                )
        if version == process.code_version or not code_versions.reloaded(process.code_version, process.modules):
            return True
        with self._lock:
            process.obsolete = OLD_CODE
            if self._dispatcher.is_system_job(job):
                return True
            if self._current[process.slot.index] is process:
                self._workers.replace(process)
        return False

    def _write(self, process: WorkerProcess, builder: BatchBuilder, news: Any, first: Job) -> bool:
        slot = process.slot
        self._dispatcher.sent(slot, len(builder.requests))
        tickets = len(slot.batch)
        try:
            data = marshal.dumps((process.serial, news, builder.requests[: tickets + 1]))
            if LENGTH.size + len(data) > process.capacity:  # Writing it to the pipe could block.
                lease = (packing := PackState()).slot(len(data))
                builder.pin(first, packing)
                data = marshal.dumps((lease.key, codec.write(lease, 0, data)))
            if builder.pinned:
                process.pinned = {job: builder.pinned[job] for job in (first, *slot.batch) if job in builder.pinned}
                for pinned in process.pinned.values():
                    process.introduce(pinned.leases)
            self._pipes.route(process, mailbox_of(first))
            if tickets:
                process.tickets_in.write(bytes(tickets))
            process.jobs.write(LENGTH.pack(len(data)) + data)
            return True
        except ConnectionError:  # The worker has died. Its exit handler queues these jobs again.
            pass
        except Exception as problem:
            self._dispatcher.sent(slot, 1)
            self._fail_unsent(process, first, problem)
        return False

    def _fail_unsent(self, process: WorkerProcess, job: Job, problem: BaseException) -> None:
        if self._current[process.slot.index] is process and process.slot.job is job:
            process.pinned.clear()
            self._dispatcher.fail(process.slot, unsendable(job, problem), -1)
            self._workers.free(process)

    # Stopping

    def take_back(self, slot: WorkerSlot) -> int:
        """The worker reads a ticket before each job after the first. Those that we read instead never start."""
        if not slot.sent_at:
            return len(slot.batch)
        process = self._current[slot.index]
        count = 0 if process is None else len(process.tickets_out.read(_LARGEST_BATCH) or b"")
        for job in list(slot.batch)[len(slot.batch) - count :] if count and process.pinned else ():
            process.pinned.pop(job, None)
        return count

    def running(self, slot: WorkerSlot, now: float) -> tuple[Job, float] | None:
        if slot.job is None or not slot.sent_at or (process := self._current[slot.index]).reaped:
            return None
        position, started = int(process.page[SERIAL]) - process.serial, process.page[STARTED]
        if process.stuck_ticks > _STUCK_TICKS:  # Perhaps a signal has stopped it.
            started = now - (process.stuck_ticks - _STUCK_TICKS) * TICK
        return slot.batch[position - 1] if position > 0 else slot.job, started

    def ask_to_yield(self, slot: WorkerSlot) -> None:
        self._current[slot.index].page[WANTED] = 1

    def signal_stop(self, slot: WorkerSlot, job: Job) -> bool:
        process = self._current[slot.index]
        process.page[STOP] = process.serial + len(slot.batch)
        return job in process.pinned and bool(process.pinned[job].writable)

    def _in_job(self, process: WorkerProcess) -> bool:
        return bool(process.pid) and (process.page[STARTED] != math.inf or process.stuck_ticks > _STUCK_TICKS)

    def interrupt(self, slot: WorkerSlot, job: Job) -> bool:
        if in_job := self._in_job(process := self._current[slot.index]):
            process.interrupt()
        return in_job

    def kill(self, slot: WorkerSlot) -> None:
        if self._in_job(process := self._current[slot.index]):
            self._workers.kill(process)

    # Receiving

    def _read(self, process: WorkerProcess, here: LoopMailbox | None) -> bool:
        """Read what a worker has sent, on the loop of ``here`` if any. Returns whether there was anything."""
        with self._lock:
            data = None if process.state is EXITED else process.results.read(65536)
            if not data:
                if data is not None:  # It has died, which we will hear from its fork server.
                    self._pipes.watch(process, None)
                return False
            slot, replies, answered = process.slot, [], False
            for kind, body, start, end in process.frames(data):
                if kind > protocol.OUTCOME:
                    self._on_notice(process, kind, body)
                elif (reply := self._on_reply(process, kind, body, start, end)) is not None:
                    replies.append(reply)
                answered |= kind <= protocol.OUTCOME
            if answered and slot.job is None:
                self._workers.free(process)  # Before unpacking, so that the worker is busy again meanwhile.
            if replies:
                self._lock.deferred.append((self._deliver, (slot, replies, here)))
        return True

    def _on_notice(self, process: WorkerProcess, kind: int, body: bytes) -> None:
        if kind == protocol.HOLDINGS:
            process.update_holdings(marshal.loads(body))
        elif kind == protocol.IMPORTED:
            process.modules.update(names := marshal.loads(body))
            self._workers.modules.update(names)
        else:
            job = process.slot.job if self._current[process.slot.index] is process else None
            self._lock.deferred.append((relay, (kind, body, None if job is None else job.context)))

    def _on_reply(self, process: WorkerProcess, kind: int, body: bytes, start: float, end: float) -> _Reply | None:
        """Note a worker's answer for its slot's job. Returns it, unless it is a runner's and has been dealt with."""
        slot, dispatcher = process.slot, self._dispatcher
        job: Any = slot.job
        reply, group, stats = _Reply(job, body, start, end), job.spec.group, slot.stats.of(job)
        own = group is not None and group.name is None  # The pool's own jobs do not wear a worker out.
        succeeded, sizes = True, None
        if kind == protocol.OUTCOME:
            outcome = Outcome._make(marshal.loads(body))
            reply.payload, reply.leases = outcome.payload, codec.hold(outcome.payload)  # Before the worker's hold ends.
            process.update_holdings(outcome.holdings)
            succeeded, sizes = outcome.succeeded, outcome.sizes
            if not succeeded:
                job.failed_at(int(outcome.item))
            if outcome.replace and (process.jobs_done or not own):
                process.obsolete = outcome.replace
                dispatcher.take_back(slot)
        if process.pinned or sizes:
            pinned = process.pinned.pop(job, None)
            if group is not None:
                group.weight = sum(sizes or ()) + (pinned.size if pinned else 0)
        if sizes and not own:  # Only the first job of a batch is lent slots for its result.
            self._result_sizes[stats], stats.cost = sizes, math.inf
        else:
            if self._result_sizes:
                self._result_sizes.pop(stats, None)
            stats.observe(end - start)
        if type(job.fn) is CachedCallable and job.fn.keep:
            self._workers.loader.note_reply(process, job.fn, succeeded and job.stop is None)
        process.serial += 1
        process.stuck_ticks = 0
        dispatcher.advance(slot)
        if job.spec.runner and succeeded:  # If it has yielded, it must be queued before its worker chooses again.
            if not dispatcher.finish(slot, job, *read_reply(job, reply.payload), start, end):
                return None
            reply.finished = True
        process.jobs_done += not own
        if process.jobs_done == self._most_jobs:
            process.obsolete = "it has reached max_jobs_per_worker"
        return reply

    def _deliver(self, batch: tuple[WorkerSlot, list[_Reply], LoopMailbox | None], budget: float = LOOP_BUDGET) -> None:
        slot, replies, here = batch
        unpacked = []
        for reply in replies:
            if reply.leases and codec.pickle_length(reply.payload) > budget:
                self._copy_threads.run(functools.partial(self._deliver, (slot, [reply], None), math.inf))
            else:
                unpacked.append((reply, None if reply.finished else read_reply(reply.job, reply.payload)))
        with self._lock:
            for reply, outcome in unpacked:
                if outcome is not None:
                    self._dispatcher.finish(slot, reply.job, outcome[0], outcome[1], reply.start, reply.end)
        for reply, _ in unpacked:
            if reply.job.queue.owner is here:
                reply.job.deliver()
            else:
                post(reply.job)

    # The workers' lives

    def start(self, slot: WorkerSlot) -> None:
        self._workers.start(slot)

    def add_loop(self, mailbox: LoopMailbox) -> None:
        self._pipes.add_loop(mailbox)

    def remove_loop(self, mailbox: LoopMailbox) -> None:
        self._pipes.remove_loop(mailbox)

    def remember(self, cached: CachedCallable, everywhere: bool) -> None:
        self._workers.loader.remember(cached, everywhere)

    def forget(self, token: int, collect: bool) -> list[Future[None]]:
        return self._workers.loader.forget(token, collect)

    def tick(self, now: float, busy: bool) -> bool:
        with self._lock:
            self._pipes.tick()
            # Ticks are counted, and not seconds, as we may have been kept waiting ourselves with its answer unread.
            for process in filter(None, self._current):
                outside = process.slot.job is not None and process.slot.sent_at and process.page[STARTED] == math.inf
                process.stuck_ticks = process.stuck_ticks + 1 if outside else 0
        return self._workers.tick(now) or busy

    def close(self) -> None:
        try:
            self._workers.close()
        finally:
            self._copy_threads.close()
