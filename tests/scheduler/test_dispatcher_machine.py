"""Drives the real dispatcher step by step, on a fake backend and a fake clock, against `dispatcher_model`."""

import functools
import itertools
import math
import sys
from collections import Counter
from contextvars import Context

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from aiopool._core.dispatcher import Dispatcher
from aiopool._core.jobs import CANCELLED, Spec, WorkerSet, name_of
from aiopool._core.queues import members, span_mask
from aiopool._errors import JobTimeout, Overloaded, PoolClosed

from .dispatcher_model import (
    BATCH_TIME,
    DEFAULTS,
    ENDED,
    HELD,
    JOB_TIME,
    POOL_GRACE,
    QUEUED,
    RETRY_AFTER,
    Cancelled,
    GroupRecord,
    Model,
    NumberedGroup,
    NumberedPart,
    Record,
    Single,
    clock,
    kind,
    many,
    parse,
    pick,
    resize,
)
from .fake_backend import FakeBackend, FakeLoop, FakeSupervisor, Life

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def _fake_clock(monkeypatch):
    for module in "dispatcher", "jobs", "slots":
        monkeypatch.setattr(f"aiopool._core.{module}.perf_counter", clock)


def usually(usual, *others):
    return st.sampled_from([usual] * (len(others) + 1) + list(others))


def any_of(*choices):
    """Return a strategy for no options, or one or two of these. It takes one draw, as draws are what is slow."""
    pairs = [one | other for one, other in itertools.combinations(choices, 2)]
    return st.sampled_from([{}] * len(pairs) + list(choices) * (len(choices) // 2) + pairs)


COMMON = [{"priority": 1}, {"priority": -1}, {"hint": 0}, {"hint": 1}, {"affinity": 5}, {"queue_timeout": 0.05}]
COMMON += [{"timeout": 0.1}, {"timeout": 0.1, "kill_grace": 0}, {"kill_grace": math.inf}]
CALLS = [*COMMON, {"excluded": True}, {"writes": True}, {"finishes_if_cancelled": True, "timeout": 1}]
GROUPS = [*COMMON, {"hint": 2, "pinned": True}, {"timeout": 0.1, "timeout_each": True}]
BATCH_EVENTS = ["cancel", "withdraw", "urgent call", "overdue", "stall", "cut short", "crash", "cancel, crash"]
BACKLOG_EVENTS = ["wait", "tick", "close the loop", "stop the loop", "bind", "no worker starts", "close the pool"]
call_options, group_options = any_of(*CALLS), any_of(*GROUPS)
picks = st.integers(0, 11)
pauses = st.sampled_from([0.001, 0.003, 0.01, 0.06, 0.13, 0.3, 1.1])


class Machine(Model, RuleBasedStateMachine):
    closes_from = 500  # Calls of the dispatcher.

    @initialize(size=st.sampled_from([2, 1, 3]), batch_limit=usually(4, 1, 8), warm=usually(True, False))
    def start(self, size, batch_limit, warm):
        clock.now = 100.0
        self.numbers = itertools.count()
        self.everyone = set(range(size))
        self.records = {}  # By job.
        self.live = []  # Those of which something is still to come.
        self.groups = []  # Open ones.
        self.loops = [FakeLoop(), FakeLoop()]  # Open ones.
        self.unnoticed = []  # Loops that have closed.
        self.let_go = set()  # Loops that the dispatcher once found stopped and without work.
        self.bindings = {}  # By loop: the workers that it may use.
        self.excluded = WorkerSet()
        self.excluded.mask = 1
        self.yielded = set()  # Runners, since the last tick. Others need not make way for them until the next.
        self.counts = Counter()
        self.failed_at = -math.inf  # When a worker last failed to start.
        self.room = batch_limit  # How many jobs of a batch get written. At 0, packing waits for a rule.
        self.steps = 0
        self.cancelling = self.closed = False
        self.supervisor = FakeSupervisor()
        backend = functools.partial(FakeBackend, self, clock, batch_limit)
        self.dispatcher = Dispatcher("fake", size, POOL_GRACE, self.supervisor, backend)
        self.backend = self.dispatcher.backend
        self.workers = self.backend.workers
        self.threadlike = batch_limit == 1  # Threads have no system jobs, and none of them is ever excluded.
        if warm:
            started = self.dispatcher.start()
            for worker in self.workers:
                assert not started.done()
                self.backend.come_up(worker)
            assert started.result(0) is None
            self.clear_the_stage()

    # Callers

    def mailbox(self, loop):
        if loop is not None:
            loop.running = True
        return self.do(self.dispatcher.mailbox, loop)

    def spec(self, waiting, options, group=None):
        hint = 1 << options["hint"] % len(self.workers) if "hint" in options else 0
        spec = Spec(waiting, options | {"hint": hint}, group)
        spec.pinned = options.get("pinned", False)
        if spec.pinned:  # Only a handle's set-up is, and it names its worker.
            spec.affinity = None
        spec.finishes_if_cancelled = options.get("finishes_if_cancelled", False)
        if options.get("excluded"):
            spec.excluded = self.excluded
        return spec

    def enqueue(self, job, record, mailbox):
        self.adopt(job, record)
        self.note_exclusions()
        batches = [(worker, worker.jobs) for worker in self.workers if worker.spare]
        self.do(self.dispatcher.enqueue, job, mailbox)
        if record.place is QUEUED and record.options["priority"] > 0:
            for worker, jobs in batches:
                other = self.records[jobs[-1]]
                if other.loop is record.loop and other.options["priority"] < record.options["priority"]:
                    assert worker.jobs is not jobs, "an urgent job waits behind a batch"

    @rule(loop=picks, options=call_options, count=st.sampled_from([1, 2, 4, 12]))
    def submit(self, loop, options, count):
        loop, options = pick([*self.loops, None], loop), DEFAULTS | options
        if self.threadlike:
            options.pop("excluded", None)
        mailbox, spec = self.mailbox(loop), self.spec(self.dispatcher.waiting, options)
        for _ in range(count):
            job = Single(next(self.numbers), self.on_delivered)
            job.prepare(fn := resize if job.number % 3 else parse, (), spec, Context())
            self.enqueue(job, Record(loop, options, name_of(fn)), mailbox)

    @precondition(lambda self: not self.closed)
    @rule(loop=picks, options=call_options, number=picks)
    def flood_until_a_worker_has_a_batch(self, loop, options, number):
        self.submit(loop, options, count=3 * len(self.workers) + 2)
        self.backend_does(self.backend.come_up, number)
        self.work(number, jobs=max(len(pick(self.workers, number).jobs), 1), then="deliver", fails=False)

    @precondition(lambda self: not self.closed)
    @rule(loop=picks, options=group_options, runner=st.booleans(), count=st.sampled_from([1, 3, 10]))
    def open_a_group(self, loop, options, runner, count):
        loop, options = pick(self.loops, loop), DEFAULTS | options
        each = options["timeout"] if options.get("timeout_each") else None
        real = NumberedGroup(name_of(many), None if each else options["timeout"], options["queue_timeout"])
        real.number = next(self.numbers)
        spec = self.spec(set(), options | {"timeout": each, "queue_timeout": None}, real)
        spec.runner = runner
        mailbox = self.mailbox(loop)
        self.groups.append(GroupRecord(real, spec, loop, options))
        self.do(self.dispatcher.open_group, real, mailbox)
        self.add_parts(-1, min(count, len(self.workers)) if runner else count)

    @precondition(lambda self: self.groups)
    @rule(number=picks, count=st.sampled_from([1, 4]))
    def add_parts(self, number, count):
        if (group := pick(self.groups, number)).loop.closed:
            return
        options = group.options | {"timeout": group.spec.timeout, "queue_timeout": None}
        for _ in range(count):
            part, record = NumberedPart(self.on_delivered), Record(group.loop, options, group=group)
            part.number = next(self.numbers)
            part.prepare(many, (), group.spec, Context())
            group.parts.append(record)
            group.expires = min(group.expires, clock.now + (group.options["queue_timeout"] or math.inf))
            if group.reason is not None:
                record.reason, record.barred = group.reason, True
            self.enqueue(part, record, group.real.mailbox)

    @precondition(lambda self: self.groups)
    @rule(number=picks, only_queued=usually(False, True))
    def leave_a_group(self, number, only_queued):
        group = pick(self.groups, number)
        if group.loop.closed:
            return
        if not group.undelivered():
            failure = group.real.stop or next(filter(None, (part.deliveries[0][0] for part in group.parts)), None)
            self.end_group(group, kind(failure))
            self.do(self.dispatcher.close_group, group.real, failure)
        elif only_queued:
            self.stop_all([part for part in group.parts if part.place is QUEUED], Cancelled)
            self.do(self.dispatcher.drop_queued, group.real, CANCELLED)
        else:
            group.reason = group.reason or Cancelled
            self.stop_all(group.parts, Cancelled)
            self.do(self.dispatcher.stop_group, group.real, CANCELLED)

    @precondition(lambda self: not self.threadlike and not self.closed)
    @rule(number=picks)
    def add_a_system_job(self, number):
        worker = pick(self.workers, number)
        if worker.life not in (Life.STARTING, Life.ALIVE):
            return
        record, idle = Record(None, DEFAULTS, system=True, worker=worker.index), worker.index in self.idle()

        def add():
            with self.dispatcher.lock:
                assert self.dispatcher.add_system_job(worker.slot, parse, (record,), self.on_delivered) == idle
                if not idle:
                    self.adopt(worker.slot.system_jobs[-1], record)

        self.do(add)

    def choose(self, records, where, number):
        """Return one of these jobs, in a place of that kind if there is any."""
        records = [record for record in records if not record.deliveries and record.place is not ENDED] or records
        fits = {
            "queued": lambda record: record.place is QUEUED,
            "batched": lambda record: record.place is HELD and record.job is not self.workers[record.worker].jobs[0],
            "running": lambda record: record.place is HELD and record.job is self.workers[record.worker].current,
            "anywhere": lambda record: True,
        }[where]
        return pick(list(filter(fits, records)) or records, number)

    def undelivered(self):
        return [record for record in self.live if not record.deliveries and not record.system]

    @precondition(lambda self: self.undelivered())
    @rule(where=st.sampled_from(["running", "batched", "queued", "anywhere"]), number=picks)
    def cancel(self, where, number):
        self.cancel_job(self.choose(self.undelivered(), where, number))

    def cancel_job(self, record):
        held_back = self.can_be_held_back(record)
        worker = self.workers[record.worker] if record.place is HELD and not held_back else None
        reached = worker and worker.written_at is not None and record.job is (worker.current or worker.jobs[-1])
        self.stop(record, Cancelled)
        lingers = self.do(self.dispatcher.stop, record.job, CANCELLED)
        assert lingers == bool(reached and record.options.get("writes"))
        assert record.place is ENDED or not held_back

    @precondition(lambda self: any(record.group is None for record in self.live))
    @rule(where=st.sampled_from(["batched", "queued", "running"]), number=picks)
    def withdraw(self, where, number):
        record = self.choose([record for record in self.live if record.group is None], where, number)
        if held_back := self.can_be_held_back(record):
            self.stop(record, Cancelled)
            record.owed -= 1  # Whoever withdraws a job tells its caller.
        assert self.do(self.dispatcher.withdraw, record.job) == held_back

    # Loops

    @rule()
    def run_the_loops(self):
        for loop in self.loops:
            loop.running = True
        self.deliver()

    @precondition(lambda self: not self.closed)
    @rule(number=picks, start=picks, width=usually(1, 2), strict=usually(True, False))
    def bind(self, number, start, width, strict):
        loop, start = pick(self.loops, number), start % len(self.workers)
        mailbox, limit = self.mailbox(loop), min(start + width, len(self.workers))
        self.bindings[loop] = set(range(start, limit)) if strict else self.everyone
        self.note_exclusions()
        self.do(self.dispatcher.rearrange, lambda scheduler: scheduler.bind(mailbox, start, limit, strict))

    @precondition(lambda self: not self.closed)
    @rule(number=picks, close=st.booleans(), at_once=st.booleans())
    def leave_a_loop_for_a_new_one(self, number, close, at_once):
        loop = pick(self.loops, number)
        if loop in self.let_go:  # Nobody would abandon the outcomes in its old mailbox.
            loop.running = True
            self.do(loop.run)
        loop.running = False
        if close:
            loop.closed = True
            self.loops.remove(loop)
            self.unnoticed.append(loop)
        if len(self.loops) < 3:
            self.loops.append(FakeLoop())
            if at_once:
                self.mailbox(self.loops[-1])

    # Workers

    def backend_does(self, step, number, *args):
        self.do(step, pick(self.workers, number), *args)

    @precondition(lambda self: self.living(Life.STARTING))
    @rule(number=picks, how=st.sampled_from(["all come up", "one comes up", "one fails", "all fail"]))
    def end_a_start(self, number, how):
        starting = sorted(self.living(Life.STARTING))
        for worker in starting if how.startswith("all") else [pick(starting, number)]:
            self.backend_does(self.backend.fail_to_start if "fail" in how else self.backend.come_up, worker)

    @precondition(lambda self: self.at(HELD))
    @rule(
        number=picks,
        jobs=st.sampled_from([1, 0, 2, 8]),
        then=st.sampled_from(["deliver", "read", "begin the next"]),
        fails=usually(False, True),
    )
    def work(self, number, jobs, then, fails):
        worker = pick(self.workers, number)
        if worker.written_at is None:
            self.do(self.backend.write, worker, self.backend.batch_limit)
        for _ in range(jobs):
            self.backend.begin(worker)
            clock.now += JOB_TIME
            self.backend.end(worker, ValueError() if fails else None)
        if then == "begin the next" or not jobs:
            self.do(self.backend.begin, worker)
            return
        self.read(worker)
        if then == "deliver":
            self.deliver()

    def deliver(self):
        if self.backend.unpacking:
            self.do(self.backend.unpack)
        for loop in self.loops:
            if loop.callbacks:
                self.do(loop.run)

    def read(self, worker):
        was_busy = bool(worker.jobs)
        self.do(self.backend.read, worker)
        if was_busy and worker.index in self.idle():
            for other in self.workers:
                if other.spare and other.written_at is not None and clock.now - other.written_at > 1.25 * BATCH_TIME:
                    first = self.records[other.jobs[1]]
                    assert worker.index not in self.must_run(first), "a free worker left an overdue batch alone"

    @precondition(lambda self: not self.closed)
    @rule(room=st.sampled_from([8, 0, 1, 2]))
    def change_how_much_of_a_batch_is_written(self, room):
        self.room = room
        self.do(lambda: None)

    @precondition(lambda self: any(worker.jobs and worker.written_at is None for worker in self.workers))
    @rule(number=picks)
    def fail_to_pack(self, number):
        self.backend_does(self.backend.fail_to_pack, number)

    @precondition(lambda self: self.living(Life.ALIVE) or self.living(Life.KILLED))
    @rule(number=picks, begun=st.booleans(), replace=usually(True, False))
    def crash(self, number, begun, replace):
        number = pick(sorted(self.living(Life.KILLED) or self.living(Life.ALIVE)), number)
        if begun:
            self.backend_does(self.backend.begin, number)
        self.backend_does(self.backend.exit, number, replace)

    @precondition(lambda self: self.living(Life.ALIVE))
    @rule(number=picks)
    def recycle(self, number):
        self.backend_does(self.backend.recycle, number)

    @precondition(lambda self: any(record.options.get("excluded") for record in self.live))
    @rule(mask=st.integers(0, 7))
    def exclude(self, mask):
        self.excluded.mask |= mask & span_mask(0, len(self.workers))
        self.note_exclusions()

    @precondition(lambda self: self.excluded.mask and not self.closed)
    @rule(number=picks)
    def include(self, number):
        slot = self.workers[pick(members(self.excluded.mask), number)].slot
        for record in self.at(QUEUED):
            record.passed_over.clear()

        def include():
            with self.dispatcher.lock:
                self.dispatcher.include(self.excluded, slot)
                self.note_exclusions()

        self.do(include)

    # Time

    @precondition(lambda self: self.live)
    @rule(seconds=pauses)
    def wait_without_a_tick(self, seconds):
        clock.now += seconds

    @precondition(lambda self: self.at(HELD))
    @rule(seconds=pauses, ticks=st.sampled_from([1, 3, 6]))
    def stall(self, seconds, ticks):
        """Every worker begins its job, and goes on with it whatever it is told."""
        for worker in self.workers:
            self.do(self.backend.begin, worker)
        for _ in range(ticks):
            self.tick(seconds)

    @precondition(lambda self: not self.closed)
    @rule(seconds=pauses)
    def tick(self, seconds):
        clock.now += seconds
        for loop in self.unnoticed.copy():
            self.notice(loop)
        for record in self.at(QUEUED):
            if record.waited_out():
                self.stop(record, Overloaded)
        written = [worker for worker in self.workers if worker.jobs and worker.written_at is not None]
        due = [blow for worker in written if (blow := self.blow_due(worker)) is not None]
        for group in self.groups:
            if group.expired() and group.undelivered():
                group.reason = group.reason or Overloaded
                self.stop_all([part for part in group.parts if part.place is QUEUED], group.reason)
            elif group.reason is None and clock.now - group.timed_from > (group.real.timeout or math.inf):
                group.reason = JobTimeout
                self.stop_all(group.parts, JobTimeout)
        self.backend.blows.clear()
        self.yielded.clear()
        self.do(self.round)
        assert self.backend.blows == due
        for worker in self.workers:
            if worker.written_at is not None and worker.written_at < clock.now - 2 * BATCH_TIME:
                assert not worker.spare, "jobs wait behind a slow one"
        if self.waiting() and clock.now >= self.failed_at + RETRY_AFTER and not self.living(Life.STARTING):
            assert not self.living(Life.ABSENT), "a worker that failed to start was not tried again"

    def round(self):
        self.supervisor.asleep = True
        if self.dispatcher.tick(clock.now):
            self.supervisor.asleep = False

    def blow_due(self, worker):
        """Note what this tick does to a worker's job, and return the interrupt or kill, if any."""
        record = self.records[worker.current or worker.jobs[-1]]
        options = record.options
        record.seen_running(worker.began_at)
        overdue = clock.now - worker.began_at > (options["timeout"] or math.inf)
        if record.reason is None:
            if overdue or self.cancelling:
                record.stop(JobTimeout if overdue else PoolClosed)
            return None
        grace = math.inf if options.get("finishes_if_cancelled") and not overdue else options["kill_grace"]
        if self.cancelling:
            grace = min(grace, POOL_GRACE)
        if not worker.in_job:
            return None
        if record.interrupted_at is not None:
            return ("kill", record.job) if clock.now - record.interrupted_at >= grace else None
        if clock.now - record.stopped_at < grace:
            return None
        record.interrupted_at = clock.now
        return "interrupt", record.job

    # Scenes that single steps would seldom reach

    def clear_the_stage(self):
        """Finish all work, and have every worker up and expecting short jobs."""
        self.room = self.backend.batch_limit
        self.do(self.dispatcher.start)
        self.drain()
        for worker, fn in itertools.product(self.workers, (parse, resize, many)):
            worker.slot.stats.functions[name_of(fn)].cost = JOB_TIME  # Only short jobs are batched.

    def run_dry(self, workers):
        for worker in workers:
            while worker.jobs and worker.life is Life.ALIVE:
                self.work(worker.index, jobs=len(worker.jobs), then="read", fails=False)

    @precondition(lambda self: not self.closed)
    @rule(loop=picks, options=call_options, returned=st.sampled_from([0, 1]), event=st.sampled_from(BATCH_EVENTS))
    def disturb_a_batch(self, loop, options, returned, event):
        self.clear_the_stage()
        self.submit(loop, {}, count=len(self.workers) + 1)
        self.submit(loop, options, count=3 * len(self.workers))
        worker = next((worker for worker in self.workers if worker.jobs), self.workers[0])
        others = [other for other in self.workers if other is not worker]
        self.room = 0 if event == "cut short" else self.room
        self.work(worker.index, jobs=1, then="deliver", fails=False)
        if event == "cut short":
            self.run_dry(others)
            self.do(self.backend.write, worker, 1 + returned)
            self.room = self.backend.batch_limit
        elif event == "cancel, crash" and worker.jobs:
            self.cancel_job(self.records[worker.jobs[0]])
            self.crash(worker.index, begun=False, replace=True)
        self.work(worker.index, jobs=returned, then="begin the next", fails=False)
        if event == "cancel" and self.undelivered():
            self.cancel("batched", returned)
        elif event == "withdraw" and self.live:
            self.withdraw("batched", returned)
        elif event == "urgent call":
            self.submit(loop, {"priority": 2}, count=1)
        elif event == "overdue":
            clock.now += 1.5 * BATCH_TIME
            self.run_dry(others)
        elif event == "stall":
            self.stall(seconds=0.01, ticks=1)
        elif event == "crash":
            self.crash(worker.index, begun=True, replace=True)

    @precondition(lambda self: not self.closed)
    @rule(loop=picks, options=group_options, event=st.sampled_from(BACKLOG_EVENTS))
    def disturb_a_backlog(self, loop, options, event):
        self.clear_the_stage()
        loop %= len(self.loops)
        self.submit(loop, {}, count=len(self.workers))
        self.submit(loop, {key: options[key] for key in options.keys() & DEFAULTS}, count=2)
        if event != "stop the loop":
            self.open_a_group(loop, options, runner=False, count=2)
        if event == "wait":
            self.wait_without_a_tick(0.06)
        elif event == "tick":
            self.tick(0.06)
        elif event == "bind":
            self.bind(loop, start=1, width=1, strict=True)
            self.run_dry(self.workers[:1])
            self.bind(loop, start=0, width=1, strict=True)
        elif event == "no worker starts":
            for _ in self.workers:
                self.crash(0, begun=False, replace=True)
            self.end_a_start(0, "all fail")
        elif event == "close the pool":
            if self.may_close():
                self.close()
        else:
            self.leave_a_loop_for_a_new_one(loop, close=event == "close the loop", at_once=event == "stop the loop")
        self.run_dry(self.workers)

    @precondition(lambda self: not self.closed)
    @rule(loop=picks, options=call_options, spare=st.sampled_from([0, 1]), stop=st.booleans())
    def call_while_runners_have_every_worker(self, loop, options, spare, stop):
        self.clear_the_stage()
        self.open_a_group(loop, {}, runner=True, count=len(self.workers))
        self.add_parts(-1, spare)
        self.stall(seconds=0, ticks=0)
        self.submit(loop, options, count=1)
        if stop:
            self.leave_a_group(-1, only_queued=False)
            self.add_parts(-1, 1)
        self.work(0, jobs=1, then="deliver", fails=False)

    @precondition(lambda self: not self.closed)
    @rule(loop=picks, options=call_options, writes=st.booleans(), cancel=st.booleans(), seconds=pauses)
    def run_a_job_that_will_not_stop(self, loop, options, writes, cancel, seconds):
        self.clear_the_stage()
        self.submit(loop, {"timeout": 0.1, "writes": writes} | options, count=1)
        self.stall(seconds=0, ticks=0)
        if cancel and self.undelivered():
            self.cancel("running", 0)
        self.stall(seconds, ticks=6)

    # Closing. It comes late, as little can happen after it.

    @precondition(lambda self: self.steps >= self.closes_from / 2 and not self.closed)
    @rule(options=call_options, seconds=pauses)
    def cancel_all(self, options, seconds):
        self.submit(0, options, count=1)
        self.stall(seconds=0, ticks=0)
        self.cancelling = True
        for group in self.groups:
            group.reason = group.reason or PoolClosed
        self.stop_all(self.live, PoolClosed)
        self.do(self.dispatcher.cancel_all)
        self.submit(0, {}, count=2)  # These were admitted just before.
        self.stall(seconds, ticks=3)

    def may_close(self):
        return self.steps >= self.closes_from and not self.closed

    @precondition(may_close)
    @rule()
    def close(self):
        self.tick(0)
        self.closed = True
        self.do(self.dispatcher.close)
        assert list(self.dispatcher.mailboxes) == [None]

    def drain(self):
        for _ in range(200):
            if self.unnoticed:
                self.tick(0)
            for number in sorted(self.living(Life.KILLED)):
                self.backend_does(self.backend.exit, number, True)
            for number in sorted(self.living(Life.STARTING)):
                self.backend_does(self.backend.come_up, number)
            for worker in self.workers:
                if worker.jobs:
                    self.work(worker.index, jobs=len(worker.jobs), then="read", fails=False)
            self.run_the_loops()
            if not self.live and not self.living(Life.STARTING):
                break
        assert not self.live, "some jobs never end"
        for _ in self.groups.copy():
            self.leave_a_group(0, only_queued=False)

    def teardown(self):
        if sys.exception() is not None or not hasattr(self, "dispatcher"):
            return
        self.drain()
        assert not self.dispatcher.waiting
        assert self.dispatcher.quiet()
        if not self.closed:
            self.close()


TestDispatcher = Machine.TestCase
TestDispatcher.settings = settings(max_examples=200, stateful_step_count=40)


def warm_machine(size, batch_limit=4):
    machine = Machine()
    machine.closes_from = 0
    machine.start(size, batch_limit, warm=True)
    return machine


SCENES = {
    "disturb_a_batch": {"loop": [0], "options": [{}, *CALLS], "returned": [0, 1], "event": BATCH_EVENTS},
    "disturb_a_backlog": {"loop": [0], "options": [{}, *GROUPS], "event": BACKLOG_EVENTS},
    "call_while_runners_have_every_worker": {"loop": [0], "options": [{}, *CALLS], "spare": [0, 1], "stop": [0, 1]},
    "run_a_job_that_will_not_stop": {
        "loop": [0],
        "options": CALLS,
        "writes": [0, 1],
        "cancel": [0, 1],
        "seconds": [0.13, 0.3],
    },
    "cancel_all": {"options": [{}, *CALLS], "seconds": [0.01, 0.3]},
}


@pytest.mark.parametrize("scene", SCENES)
def test_every_variant_of_a_scene(scene):
    """What Hypothesis draws changes with each edit of this file. These are played whatever it draws."""
    for size, batch_limit in (2, 4), (3, 4), (2, 1):
        for values in itertools.product(*SCENES[scene].values()):
            machine, arguments = warm_machine(size, batch_limit), dict(zip(SCENES[scene], values, strict=True))
            print(size, batch_limit, arguments)  # The last line is the one that failed.
            getattr(machine, scene)(**arguments)
            machine.teardown()


def test_queue_timeout_holds_for_a_job_whose_worker_died_before_beginning_it():
    machine = warm_machine(size=1)
    machine.submit(loop=0, options={"queue_timeout": 0.05}, count=1)
    machine.crash(number=0, begun=False, replace=True)
    machine.tick(seconds=0.06)
    machine.teardown()


def test_strict_binding_holds_for_a_job_that_an_excluded_worker_passed_on():
    machine = warm_machine(size=2)
    machine.submit(loop=0, options={"excluded": True}, count=2)  # Worker 1 gets one, and worker 0 passes on the other.
    machine.bind(number=0, start=0, width=1, strict=True)
    machine.teardown()


def test_runner_that_yields_to_a_system_job_moves_to_an_idle_worker():
    machine = warm_machine(size=2)
    machine.open_a_group(loop=0, options={}, runner=True, count=1)
    machine.submit(loop=0, options={}, count=2)  # The second has the runner asked to yield.
    machine.run_dry(machine.workers[1:])
    machine.add_a_system_job(number=0)
    machine.work(number=0, jobs=1, then="read", fails=False)
    machine.teardown()
