"""The process backend's traffic: sending batches, taking them back, and reading results."""

from __future__ import annotations

import functools
import marshal
import math
import threading
from contextvars import Context
from time import perf_counter

from ... import _platform
from ..._core.engine import Engine, Host
from ..._core.jobs import CachedCallable, Job, label
from ..._core.mailbox import LoopMailbox, port_of, post
from ..._core.queues import members
from ..._env import code_versions
from ..._errors import PoolError
from ..._pickling import codec
from ..._pickling.pack_state import LOOP_BUDGET, Payload, TooHeavy
from ..._worker import protocol
from ..._worker.protocol import CANCELLED, RUNNING, STARTED, WANTED
from ..originals import Assigned
from .copy_threads import CopyThreads
from .relay import relay
from .requests import BatchBuilder, read_reply
from .worker_process import ProcessSeat, WorkerProcess

_BATCH_TIME = 0.002  # Seconds of expected work in a batch: what another loop's job may have to wait for.
_BATCH_SIZE = 256  # Jobs.
_WORTH_STEALING = 0.0005  # Seconds. For less, packing the jobs again takes longer than waiting for them.
_NOT_YET_READ = PoolError()  # Marks a job as failed until its real error has been unpacked.

_Reply = tuple[Job, Payload, object]  # The last item keeps the payload's shared memory in place.


class BatchEngine(Engine):
    """What remains for a subclass is the life and death of the workers."""

    kind = "process"
    copies = True
    seats: list[ProcessSeat]

    def __init__(self, host: Host, size: int) -> None:
        self.seats = [ProcessSeat(index) for index in range(size)]
        self._copy_threads = CopyThreads(host.config.name, size)
        self._by_fd: dict[int, WorkerProcess] = {}  # By result pipe.
        self._modules: set[str] = set()  # Those that any of its workers has imported.
        self._assigned = Assigned()
        self._latest: WorkerProcess | None = None  # Who was last sent a batch.
        self._batched = 0  # Workers that may have tickets left.
        self._batch_size = _BATCH_SIZE  # Smaller while jobs are too large for a full batch.
        super().__init__(host)

    def _release(self, child: WorkerProcess, now: float) -> None:
        """Find something to do for a child whose batch has ended."""
        raise NotImplementedError

    def _has_callers_code(self, child: WorkerProcess, job: Job, version: int) -> bool:
        """Return whether a child may be sent its batch. If not, that has been queued again."""
        raise NotImplementedError

    # Who reads which result pipe

    def _open_port(self, port: LoopMailbox) -> None:
        if port.loop is not None:
            try:
                port.watchlist = _platform.Watchlist()
            except OSError:  # Out of descriptors. The supervisor reads for this loop.
                return
            Context().run(port.loop.add_reader, port.watchlist.fileno(), self._on_readable, port, port.watchlist)

    def _close_port(self, port: LoopMailbox) -> None:
        loop, watchlist = port.loop, port.watchlist
        if loop is None or watchlist is None:
            return
        self._read_for(port)
        port.watchlist = None

        def close() -> None:
            loop.remove_reader(watchlist.fileno())
            watchlist.close()

        try:
            loop.call_soon_threadsafe(close)
        except RuntimeError:
            watchlist.close()

    def _read_for(self, port: LoopMailbox) -> None:
        for child in self._by_fd.values():
            if child.watchlist is port.watchlist:
                self._route(child, self.supervisor.watchlist)

    def _route(self, child: WorkerProcess, watchlist: _platform.Watchlist | None) -> None:
        if child.watchlist is not None:
            child.watchlist.unregister(child.results_fd)
        child.watchlist = watchlist
        if watchlist is not None:
            watchlist.register(child.results_fd, _platform.READABLE)

    def _on_readable(self, port: LoopMailbox, watchlist: _platform.Watchlist) -> None:
        port.heartbeat = True
        # With one worker busy there is no need to ask which has answered.
        only = self._latest
        if (
            only is not None
            and self.scheduler.idle | only.seat.bit == self.scheduler.everyone
            and self._collect(only, port)
        ):
            return
        for fd, _ in watchlist.poll(0, 16):
            if (child := self._by_fd.get(fd)) is not None:
                self._collect(child, port)

    # Sending

    def _hand_over(self, seat: ProcessSeat, job: Job, now: float) -> None:
        child = seat.child
        assert child is not None
        jobs = [job]
        child.expected = 0.0
        if job.spec.runner:
            child.page[WANTED] = 0
            self._start_runner(seat)
        elif job.queue.listed:
            jobs += self._fill_batch(child, job, now)
        child.batch.extend(jobs)
        child.serial, child.sent_at = child.next_serial, 0.0
        child.next_serial += len(jobs)
        self.lock.afterwards.append((self._ship, (child, jobs, LOOP_BUDGET)))

    def _fill_batch(self, child: WorkerProcess, first: Job, now: float) -> list[Job]:
        seat = child.seat
        tally = seat.tally(first)
        fn, group, cost = first.fn, first.spec.group, tally.cost
        total = cost
        if cost > _BATCH_TIME / 2 or tally.result_sizes or (group is not None and group.name is None):
            return []

        def fits(job: Job) -> bool:
            nonlocal fn, cost, total
            spec = job.spec
            if not spec.plain and (spec.group is not group or spec.queue_timeout is not None):
                return False
            if job.fn is not fn:
                tally = seat.tally(job)
                fn, cost = job.fn, math.inf if tally.result_sizes else tally.cost
            if total + cost > _BATCH_TIME or job not in spec.waiting:
                return False
            total += cost
            job.seat = seat
            return True

        most = min(self._batch_size, (self.config.max_jobs_per_worker or math.inf) - child.jobs_done) - 1
        more = self.scheduler.take_more(first.queue, first, int(most), fits, now)
        if more:
            self._batched |= seat.bit
            child.expected = total
        return more

    def _ship(self, task: tuple[WorkerProcess, list[Job], float]) -> None:
        """Pack a batch and send it. What is too heavy for a loop, or fails, starts again on a courier."""
        child, jobs, budget = task
        first = jobs[0]
        try:
            shipment = BatchBuilder(child, budget, self.config, self._assigned)
            if (group := first.spec.group) is not None and not group.code_version:
                group.code_version = shipment.code_version
            if code_versions.reloads and not self._has_callers_code(child, first, shipment.code_version):
                return
            tally = child.seat.tally(first)
            if tally.heavy and budget != math.inf:
                raise TooHeavy  # It probably is, and finding out would waste the whole budget.
            shipment.add(first, tally.result_sizes)
            if budget == math.inf:
                tally.heavy = first in shipment.cargo and shipment.cargo[first].size > LOOP_BUDGET
        except BaseException as problem:
            if budget == math.inf:
                self._fail_unsent(child, first, problem)
                return
            with self.lock:
                self._take_back(child)
                self._dispatch()
            # Going through a courier also keeps a long run of unpicklable jobs from recursing.
            self._copy_threads.run(functools.partial(self._ship, (child, [first], math.inf)))
            _pass_on_ctrl_c(problem)
            return
        interruption = None
        try:
            for job in jobs[1:]:
                if shipment.budget < 0:
                    break
                shipment.add(job, None)
        except BaseException as problem:  # It goes back to its queue, and gets its error when it comes first.
            interruption = problem if type(problem) is KeyboardInterrupt else None
        with self.lock:
            if not child.buried:
                self._send(child, shipment, first)
        if interruption is not None:
            _pass_on_ctrl_c(interruption)

    def _send(self, child: WorkerProcess, shipment: BatchBuilder, first: Job) -> None:
        batch = child.batch
        if (unpacked := len(batch) - len(shipment.orders)) > 0:
            self._batch_size = len(shipment.orders)
            self._give_back(child, unpacked)
            self._dispatch()
        elif self._batch_size < _BATCH_SIZE:
            self._batch_size = min(_BATCH_SIZE, self._batch_size * 5 // 4 + 1)
        port = port_of(first)
        watchlist = self.supervisor.watchlist if port.stalled or port.watchlist is None else port.watchlist
        try:
            message = shipment.message(first, len(batch))
            if shipment.cargo:
                child.cargo = {job: shipment.cargo[job] for job in batch if job in shipment.cargo}
                for cargo in child.cargo.values():
                    child.introduce(cargo.leases)
            if child.watchlist is not watchlist:
                self._route(child, watchlist)
            if len(batch) > 1:
                child.tickets_in.write(bytes(len(batch) - 1))
            child.sent_at, child.env = perf_counter(), shipment.env
            child.code_version = shipment.code_version
            child.jobs.write(message)
            self._latest = child
        except ConnectionError:  # It has died. Its burial will find that none of these began.
            pass
        except (OSError, MemoryError) as problem:
            self._fail_unsent(child, first, problem)

    def _fail_unsent(self, child: WorkerProcess, job: Job, problem: BaseException) -> None:
        with self.lock:
            if child.batch and child.batch[0] is job:
                self._take_back(child)
                job.error = codec.failure(f"send the call of {label(job)} to a worker process", problem)
                job.failed_at(-1)
                self._end_first(child, perf_counter())
                self._release(child, perf_counter())
                self._dispatch()

    def _end_first(self, child: WorkerProcess, now: float) -> None:
        """Deliver the first job of a batch, which will get no reply."""
        job = child.batch.popleft()
        child.cargo.pop(job, None)
        job.spec.waiting.discard(job)
        child.seat.account(job, child.sent_at or now, now)
        self.lock.afterwards.append((post, job))

    # Taking back

    def _take_back(self, child: WorkerProcess) -> None:
        """Queue again the jobs of a batch whose tickets the worker has not read."""
        if len(child.batch) > 1:
            unread = len(child.tickets_out.read(_BATCH_SIZE) or b"") if child.sent_at else len(child.batch) - 1
            self._give_back(child, unread)
        if child.seat.child is child:
            self._batched &= ~child.seat.bit

    def _give_back(self, child: WorkerProcess, count: int) -> None:
        jobs = [child.batch.pop() for _ in range(count)][::-1]
        for job in jobs:
            job.seat = None
            child.cargo.pop(job, None)
        if jobs:
            self.scheduler.give_back(jobs[0].queue, jobs)

    def _batches(self) -> list[WorkerProcess]:
        return [child for worker in members(self._batched) if (child := self.seats[worker].child) is not None]

    def _steal(self, seat: ProcessSeat, now: float) -> None:
        """For a worker that has gone idle, take back the batches that are far from done, or overdue."""
        for child in self._batches():
            due = (child.sent_at or now) + child.expected
            if child.batch and child.batch[0].queue.allowed & seat.bit and abs(due - now) > _WORTH_STEALING:
                self._take_back(child)
        self._dispatch()

    def _make_way(self, job: Job) -> None:
        for child in self._batches():
            last = child.batch[-1] if child.batch else job
            if last.queue.owner is job.queue.owner and last.spec.priority < job.spec.priority:
                self._take_back(child)

    def _recall(self, job: Job) -> None:
        child = _child_with(job)
        if child is not None:
            self._take_back(child)

    def _ask_to_yield(self, seat: ProcessSeat) -> None:
        assert seat.child is not None
        seat.child.page[WANTED] = 1

    def _stop_running(self, seat: ProcessSeat, job: Job) -> bool:
        child = _child_with(job)
        # Its batch has been recalled, so only the last job that is left can be running or about to.
        if child is None or child.batch[-1] is not job:
            return False
        if seat.stopped is not job:
            child.page[CANCELLED] = child.serial + len(child.batch) - 1
            seat.stopped, seat.stopped_at, seat.interrupted_at = job, perf_counter(), 0.0
        return job in child.cargo and child.cargo[job].writable

    def _watch(self, seat: ProcessSeat, job: Job, now: float) -> None:
        child = seat.child
        if child is None or not child.sent_at or not child.batch:
            return
        position, started = int(child.page[RUNNING]) - child.serial, child.page[STARTED]
        if position < 0:  # It has not even begun, perhaps because it was stopped by a signal.
            position, started = 0, child.sent_at + protocol.IMPORT_ALLOWANCE
        if self._batched & seat.bit and now - child.sent_at > 2 * _BATCH_TIME:
            self._take_back(child)
        job = child.batch[position]
        self._time_out(job, started, now)
        if job is seat.stopped and started != math.inf and child.pid:
            grace = self._grace(job, now - started)
            if seat.interrupted_at and now - seat.interrupted_at >= grace:
                child.kill()
            elif not seat.interrupted_at and now - seat.stopped_at >= grace:
                seat.interrupted_at = now
                child.interrupt()

    def tick(self, now: float) -> bool:
        with self.lock:
            for port in self.ports.values():
                if port.watchlist is not None and not port.heartbeat and port.watchlist.poll(0, 1):
                    port.stalled = True
                    self._read_for(port)
                port.heartbeat = False
            return super().tick(now)

    # Receiving

    def _collect(self, child: WorkerProcess, here: LoopMailbox | None = None) -> bool:
        """Read what a child has sent. ``here`` is the port whose loop we are on. Returns whether there was anything."""
        with self.lock:
            data = None if child.buried else child.results.read(65536)
            if not data:
                if data is not None:  # It has died, which we will hear from its template.
                    self._route(child, None)
                return False
            seat, batch = child.seat, child.batch
            replies: list[_Reply] = []
            end = 0.0
            for kind, body, start, finish in child.frames(data):
                if kind > protocol.OUTCOME:
                    self._take_note(child, kind, body)
                    continue
                job, end, leases, sizes = batch.popleft(), finish, None, None
                spec = job.spec
                spec.waiting.discard(job)
                child.serial += 1
                if kind == protocol.OUTCOME:
                    body, leases, sizes = self._open_outcome(child, job, body)
                if child.cargo or sizes:
                    cargo = child.cargo.pop(job, None)
                    if spec.group is not None:
                        spec.group.weight = sum(sizes or ()) + (cargo.size if cargo else 0)
                tally, took = seat.account(job, start, end), end - start
                # It forgets a slow job quickly, as that was more likely a busy machine than a change of habit.
                tally.cost, tally.result_sizes = 4 * took if tally.cost > 7 * took else (took + tally.cost) / 2, sizes
                if (spec.group is not None or type(job.fn) is CachedCallable) and self._end_special(child, job, body):
                    continue
                child.jobs_done += 1
                replies.append((job, body, leases))
            if end and batch:
                seat.started, seat.job = end, batch[0]
                batch[0].spec.waiting.discard(batch[0])
            elif end:
                self._release(child, perf_counter())
            self.lock.afterwards.append((self._land, (replies, here)))
        return True

    def _take_note(self, child: WorkerProcess, kind: int, body: bytes) -> None:
        if kind == protocol.HOLDINGS:
            child.update_holdings(marshal.loads(body))
        elif kind == protocol.IMPORTED:
            child.modules.update(names := marshal.loads(body))
            self._modules.update(names)
        else:
            self.lock.afterwards.append((relay, (kind, body, child.batch[0].context if child.batch else None)))

    def _open_outcome(self, child: WorkerProcess, job: Job, body: bytes) -> tuple[Payload, object, list[int]]:
        succeeded, payload, changes, sizes, retire, item = marshal.loads(body)
        leases = codec.hold(payload)  # Before the worker's own hold on them ends.
        child.update_holdings(changes)
        if not succeeded:
            job.error = _NOT_YET_READ
            job.failed_at(int(item))
        if retire:
            child.worn_out = True
            child.tickets_out.read(_BATCH_SIZE)
            self._give_back(child, len(child.batch))  # It has taken no further ticket.
        return payload, leases, sizes

    def _end_special(self, child: WorkerProcess, job: Job, payload: Payload) -> bool:
        """Note what a job says about its cached. Returns whether it is a runner that has been queued again."""
        if type(job.fn) is CachedCallable and job.fn.keep:
            child.offered.add(job.fn.token)
            if job.error is None and job.stop is None:
                child.loaded.add(job.fn.token)
        if job.spec.group is not None and job.spec.group.name is None:
            child.jobs_done -= 1  # The pool's own jobs do not count toward `max_jobs_per_worker`.
        if job.spec.runner and job.error is None and job.stop is None:
            job.value = codec.unpack(payload)
            return self._run_again(job)
        return False

    def _land(self, task: tuple[list[_Reply], LoopMailbox | None]) -> None:
        replies, here = task
        for job, payload, leases in replies:
            if not payload or job.stop is not None:
                job.value = None
            elif leases and codec.pickle_length(payload) > LOOP_BUDGET:
                self._copy_threads.run(functools.partial(self._land_heavy, job, payload, leases))
                continue
            elif not read_reply(job, payload):
                self._recount_as_failed(job)
            if job.queue.owner is here:
                job.deliver()
            else:
                post(job)

    def _land_heavy(self, job: Job, payload: Payload, leases: object) -> None:
        if not read_reply(job, payload):
            self._recount_as_failed(job)
        post(job)

    def _recount_as_failed(self, job: Job) -> None:
        if job.spec.group is None and job.seat is not None:
            with self.lock:
                tally = job.seat.tally(job)
                tally.completed -= 1
                tally.failed += 1


def _pass_on_ctrl_c(problem: BaseException) -> None:
    if type(problem) is KeyboardInterrupt and threading.current_thread() is threading.main_thread():
        raise problem


def _child_with(job: Job) -> WorkerProcess | None:
    child = job.seat.child if isinstance(job.seat, ProcessSeat) else None
    return child if child is not None and job in child.batch else None
