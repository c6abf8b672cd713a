"""Drives the real dispatcher step by step, on a fake backend and a fake clock, against a model made of plain records.

The model learns where a job is from the backend, and works out for itself why a job should stop. Where the dispatcher
has a choice, such as noticing a deadline between ticks, the model lists the reasons that would be right.
"""

import enum
import functools
import itertools
import math
import sys
from collections import Counter
from contextvars import Context
from dataclasses import dataclass, field

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from aiopool._core.dispatcher import Dispatcher
from aiopool._core.jobs import CANCELLED, Group, Job, Part, Spec, State, WorkerSet, name_of
from aiopool._core.queues import members, span_mask
from aiopool._core.slots import SlotState
from aiopool._errors import JobTimeout, Overloaded, PoolClosed

from .fake_backend import Clock, FakeBackend, FakeLoop, FakeSupervisor, Life, StartFailed

Cancelled = type(CANCELLED)
POOL_GRACE = 0.25
RETRY_AFTER = 1.0  # Seconds after a failed start.
BATCH_TIME = 0.002  # Seconds that a batch is meant to take at most.
JOB_TIME = 0.00002
HEADINGS = "completed", "failed", "cancelled", "rejected"
DEFAULTS = {"timeout": None, "queue_timeout": None, "kill_grace": POOL_GRACE, "priority": 0, "affinity": None}

clock = Clock()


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


def pick(items, number):
    return items[number % len(items)]


def parse():
    pass


def resize():
    pass


def many():
    pass


class Numbered:
    """The dispatcher iterates over sets of jobs and groups. Their order must not depend on addresses."""

    def __hash__(self):
        return self.number


class Single(Numbered, Job):
    def __init__(self, number, on_end):
        self.number, self.on_end = number, on_end

    def deliver(self):
        self.on_end(self)

    abandon = deliver


class NumberedPart(Numbered, Part):
    def abandon(self):
        self.on_end(self)


class NumberedGroup(Numbered, Group):
    pass


class Place(enum.Enum):
    QUEUED = enum.auto()
    HELD = enum.auto()  # A worker has it.
    ANSWERED = enum.auto()  # Its reply is being unpacked.
    ENDED = enum.auto()


QUEUED, HELD, ANSWERED, ENDED = Place


@dataclass(eq=False)
class GroupRecord:
    real: Group
    spec: Spec
    loop: FakeLoop
    options: dict
    parts: list = field(default_factory=list)
    expires: float = math.inf
    sent_at: float = math.inf
    worker: int | None = None  # The first to get a part.
    reason: type | None = None

    def undelivered(self):
        return [part for part in self.parts if not part.deliveries]

    def expired(self):
        return self.worker is None and clock.now > self.expires


@dataclass(eq=False)
class Record:
    """What should be true of a job."""

    loop: FakeLoop | None
    options: dict
    name: str | None = None  # Under which it is counted, if it is a call of its own.
    group: GroupRecord | None = None
    system: bool = False
    job: Job | None = None
    queued_at: float = field(default_factory=clock)
    place: Place = QUEUED
    worker: int | None = None
    was_sent: bool = False
    begun: bool = False
    barred: bool = False  # It was stopped while it could still be kept from starting.
    # If it shuns some workers: all that have been closed to it at any time. It may wait for the others alone.
    passed_over: set = field(default_factory=set)
    reason: type | None = None  # Of the first request to stop.
    stopped_at: float = math.inf
    just_stopped: bool = False  # In the step that is under way.
    lingers: bool = False
    interrupted_at: float | None = None
    value: object = None
    error: BaseException | None = None
    owed: int = 0  # Deliveries.
    deliveries: list = field(default_factory=list)

    def waited_out(self):
        limit = self.options["queue_timeout"]
        return limit is not None and clock.now >= self.queued_at + limit

    def stop(self, reason):
        if self.reason is None:
            self.reason, self.stopped_at, self.just_stopped = reason, clock.now, True


def heading(failure, started):
    if failure is None:
        return "completed"
    if failure in (Cancelled, PoolClosed):
        return "cancelled"
    return "rejected" if failure is Overloaded and not started else "failed"


def kind(error):
    return None if error is None else type(error)


class Machine(RuleBasedStateMachine):
    spares_known_faults = True  # The three that the tests at the end of this file show.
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

    # The model

    def at(self, *places):
        return [record for record in self.live if record.place in places]

    def living(self, life):
        return {worker.index for worker in self.workers if worker.life is life}

    def allowed(self, record):
        if record.options.get("pinned"):
            return {record.options["hint"] % len(self.workers)}
        return self.bindings.get(record.loop, self.everyone)

    def may_run(self, record):
        """Return the workers that may be given this job now."""
        shunned = set(members(self.excluded.mask)) if record.options.get("excluded") else set()
        return self.allowed(record) - shunned or self.allowed(record)

    def must_run(self, record):
        """Return the workers that must not leave this job waiting."""
        return {record.worker} if record.system else self.may_run(record) - record.passed_over

    def note_exclusions(self):
        for record in self.at(QUEUED, HELD):
            if record.options.get("excluded"):
                record.passed_over |= self.everyone - self.may_run(record)

    def waiting(self):
        return [record for record in self.at(QUEUED) if not record.system]

    def can_be_held_back(self, record):
        return record.place is QUEUED or (record.place is HELD and record.job in self.workers[record.worker].spare)

    def stop(self, record, reason):
        record.barred |= self.can_be_held_back(record)
        record.stop(reason)

    def stop_all(self, records, reason):
        """A single call whose reply has been read is left to end as it would have."""
        for record in records:
            if record.group is not None:
                if not record.deliveries:
                    self.stop(record, reason)
            elif record.place is HELD or (record.place is QUEUED and not record.system):
                self.stop(record, reason)

    def end(self, record, worker):
        record.place = ENDED
        record.owed += 1
        if record.name is not None:
            self.counts[worker, record.name, heading(record.reason or kind(record.error), worker is not None)] += 1

    def end_group(self, group, failure):
        self.groups.remove(group)
        self.counts[group.worker, name_of(many), heading(failure, group.worker is not None)] += 1

    def reasons_to_drop(self, record):
        if record.reason is not None and not record.just_stopped:
            return {record.reason}
        reasons = {record.reason}
        if record.waited_out() or (record.group is not None and record.group.expired()):
            reasons.add(Overloaded)
        if record.loop is not None and record.loop.closed:
            reasons.add(Cancelled)
        if self.closed:
            reasons.add(PoolClosed)
        elif self.failed_at > -math.inf and self.must_run(record) <= self.living(Life.ABSENT):
            reasons.add(StartFailed)
        return reasons

    def observe(self):
        """Follow a call of the dispatcher: every job that it dropped must have had a reason, and the reverse."""
        for record in self.live:
            if record.place is QUEUED and (record.reason or record.job.state is State.ENDED):
                assert record.job.state is State.ENDED, "a job that was stopped still waits"
                assert kind(record.job.failure) in self.reasons_to_drop(record) - {None}
                record.reason = kind(record.job.failure)
                self.end(record, None)
            elif record.just_stopped and record.place in (HELD, ANSWERED) and record.name is not None:
                record.owed += record.reason is not Cancelled and not record.lingers  # Its caller is told at once.
            record.just_stopped = False
        for group in self.groups:
            if group.reason is None and group.real.stop is not None:
                assert group.expired()
                group.reason = Overloaded
            assert kind(group.real.stop) is group.reason

    def do(self, step, *args):
        """Take a step, write the batches that came of it, and check everything."""
        self.steps += 1
        result = step(*args)
        self.observe()
        while self.room and (packing := [w for w in self.workers if w.jobs and w.written_at is None]):
            self.backend.write(packing[0], self.room)
            self.observe()
        self.check()
        return result

    # What the backend tells the model

    def on_sent(self, worker, jobs):
        for job in jobs:
            if job not in self.records:  # A system job, of which `add_system_job` has not returned yet.
                self.adopt(job, *job.args)
            record = self.records[job]
            assert record.place is QUEUED and not record.begun
            # While many jobs are being stopped, one may be sent before its turn. It must still never begin.
            assert record.reason is None or record.just_stopped
            assert record.loop is None or not record.loop.closed
            if record.system:
                assert worker == record.worker and len(jobs) == 1
            else:
                assert worker in self.may_run(record), "a job went to a worker that is closed to it"
                assert not any(other.system and other.worker == worker for other in self.at(QUEUED))
            if (limit := record.options["queue_timeout"]) is not None:
                assert clock.now <= record.queued_at + limit
                assert job is jobs[0], "in a batch, it could start late"
            if (group := record.group) is not None and group.worker is None:
                assert clock.now <= record.queued_at + (group.options["queue_timeout"] or math.inf)
                group.worker, group.sent_at = worker, clock.now
            assert record.group is self.records[jobs[0]].group
            assert len(jobs) == 1 or not job.spec.runner
            record.place, record.worker, record.was_sent = HELD, worker, True

    def on_helped_itself(self, job):
        if self.cancelling:
            self.records[job].stop(PoolClosed)

    def on_handed_back(self, job):
        record = self.records[job]
        assert record.place is HELD and not record.begun
        record.place = QUEUED

    def on_begun(self, job):
        record = self.records[job]
        assert not record.begun, "a job ran twice"
        assert not record.barred, "a job began after it was cancelled"
        record.begun = True

    def on_signalled(self, job):
        record = self.records[job]
        record.lingers = record.options.get("writes", False)
        return record.lingers

    def on_answered(self, job):
        self.records[job].place = ANSWERED

    def on_runner_returned(self, job, value):
        record = self.records[job]
        if record.reason is None and value[0]:
            record.place, record.begun, record.queued_at = QUEUED, False, clock.now
            self.yielded.add(job)
        else:
            self.on_finished(job, value, None)

    def on_finished(self, job, value, error):
        record = self.records[job]
        assert record.place in (HELD, ANSWERED)
        record.value, record.error = value, error
        self.end(record, record.worker)

    def on_worker_gone(self, worker, error):
        if error is not None:
            self.failed_at = clock.now
        for record in self.at(QUEUED):
            if record.system and record.worker == worker:
                self.stop(record, Cancelled)

    def on_loop_removed(self, loop):
        if loop in self.unnoticed:
            self.notice(loop)
        elif loop is not None and not loop.closed:  # A tick has noticed it, and it may have been collected since.
            assert not loop.running and loop not in self.bindings
            assert not any(other.loop is loop for other in [*self.at(QUEUED, HELD), *self.groups])
            self.let_go.add(loop)

    def notice(self, loop):
        self.unnoticed.remove(loop)
        self.stop_all([record for record in self.live if record.loop is loop], Cancelled)
        for group in [group for group in self.groups if group.loop is loop]:
            self.end_group(group, Cancelled)

    def on_delivered(self, job):
        record = self.records[job]
        assert not self.dispatcher.lock._is_owned() or record.loop.closed, "a user's callback ran under the lock"
        assert len(record.deliveries) < 2
        if job.state is not State.ENDED:
            assert record.name is not None and job.stop is not None
        record.deliveries.append((job.failure, None if job.failure else job.value))

    # Callers

    def adopt(self, job, record):
        record.job, self.records[job] = job, record
        self.live.append(record)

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
        shunning = [record for record in self.at(QUEUED, HELD) if record.options.get("excluded")]
        if self.spares_known_faults and any(record.loop is loop for record in shunning):
            return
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
        self.excluded.mask = mask & span_mask(0, len(self.workers))
        self.note_exclusions()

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
            if record.waited_out() and not (record.was_sent and self.spares_known_faults):
                self.stop(record, Overloaded)
        for group in self.groups:
            if group.expired() and group.undelivered():
                group.reason = group.reason or Overloaded
                self.stop_all([part for part in group.parts if part.place is QUEUED], group.reason)
            elif group.reason is None and clock.now - group.sent_at > (group.real.timeout or math.inf):
                group.reason = JobTimeout
                self.stop_all(group.parts, JobTimeout)
        written = [worker for worker in self.workers if worker.jobs and worker.written_at is not None]
        due = [blow for worker in written if (blow := self.blow_due(worker)) is not None]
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

    # What holds after every call of the dispatcher

    def check(self):
        assert not self.dispatcher.lock._is_owned() and not self.dispatcher.lock.deferred
        self.states_agree_with_places()
        self.no_job_waits_needlessly()
        self.each_caller_gets_the_right_outcome_once()
        self.each_call_is_counted_once()
        self.closing_would_wait_for_all_work()

    def idle(self):
        return {worker.index for worker in self.workers if worker.life is Life.ALIVE and not worker.jobs}

    def states_agree_with_places(self):
        queues = [queue for owner in self.dispatcher.scheduler.loops for queue in owner.queues.values()]
        lines = [[*queue.jobs, *queue.bulk, *(entry[-1] for entry in queue.ranked)] for queue in queues if len(queue)]
        lines += [worker.slot.system_jobs for worker in self.workers]
        queued = Counter(job for line in lines for job in line if job.state is not State.ENDED)
        assert queued == Counter(record.job for record in self.at(QUEUED))
        batched = set()
        for worker in self.workers:
            slot = worker.slot
            assert [slot.job, *slot.batch] == (worker.jobs or [None])
            assert slot.state is SLOT_STATES[worker.life]
            batched.update(worker.jobs[1:])
            if worker.current is not None:
                assert (worker.signalled is worker.current) == (self.records[worker.current].reason is not None)
        for record in self.live:
            job = record.job
            assert job.state is (State.BATCHED if job in batched else STATES[record.place])
            assert job.is_waiting() == (record.place is QUEUED or job in batched)
            if record.place is not ENDED:
                assert job.worker == (None if record.place is QUEUED else record.worker)
                assert kind(job.stop) is record.reason
        calls = {record.job for record in self.live if record.name and record.job.is_waiting()}
        assert self.dispatcher.waiting == calls | {group.real for group in self.groups if group.worker is None}

    def no_job_waits_needlessly(self):
        idle, absent = self.idle(), self.living(Life.ABSENT)
        assert set(members(self.dispatcher.scheduler.idle)) == idle
        runners = [
            w for w in self.workers if w.jobs and w.jobs[0].spec.runner and not (w.asked_to_yield or w.signalled)
        ]
        for record in self.at(QUEUED):
            if self.spares_known_faults and record.job in self.yielded and any(job.system for job in self.at(HELD)):
                continue
            workers = self.must_run(record)
            assert not workers & idle, "a worker idles beside a job that it may run"
            if record.system:
                continue
            assert not (self.allowed(record) | record.passed_over) <= absent, "a job waits for nobody"
            if record.job in self.yielded:
                continue
            for worker in runners:
                own = record.group is self.records[worker.jobs[0]].group
                assert own or worker.index not in workers, "a runner keeps another call waiting"
        if self.waiting() or self.at(HELD):
            assert not self.supervisor.asleep

    def each_caller_gets_the_right_outcome_once(self):
        for record in self.live:
            loop = record.loop
            on_its_way = loop is not None and (loop in self.unnoticed if loop.closed else loop.callbacks)
            missing = record.owed - len(record.deliveries)
            assert missing == 0 or (missing > 0 and on_its_way), record
            for failure, value in record.deliveries:
                if record.reason is not None:
                    assert kind(failure) is record.reason
                else:
                    assert failure is record.error and value is record.value
        self.live = [
            record for record in self.live if record.place is not ENDED or len(record.deliveries) < record.owed
        ]

    def each_call_is_counted_once(self):
        tables = [(None, self.dispatcher.unstarted)]
        for slot in self.dispatcher.slots:
            tables += [(slot.index, slot.stats.functions), (slot.index, slot.stats.groups)]
        counts = {}
        for (worker, table), title in itertools.product(tables, HEADINGS):
            for name, stats in table.items():
                if count := getattr(stats, title):
                    counts[worker, name, title] = counts.get((worker, name, title), 0) + count
        assert counts == dict(self.counts)
        assert sum(slot.stats.restarts for slot in self.dispatcher.slots) == self.backend.restarts

    def closing_would_wait_for_all_work(self):
        running = any(worker.jobs and worker.written_at is not None for worker in self.workers)
        assert self.dispatcher.is_running() == running
        busy = running if self.cancelling else self.groups or self.waiting() or self.at(HELD)
        assert self.dispatcher.quiet() == (not busy)


STATES = {QUEUED: State.QUEUED, HELD: State.RUNNING, ANSWERED: State.RUNNING, ENDED: State.ENDED}
SLOT_STATES = dict(zip(Life, SlotState, strict=True))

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


@pytest.mark.xfail(raises=AssertionError, strict=True, reason="Its deadline is noticed only when a worker is free.")
def test_queue_timeout_holds_for_a_job_whose_worker_died_before_beginning_it():
    machine = warm_machine(size=1)
    machine.spares_known_faults = False
    machine.submit(loop=0, options={"queue_timeout": 0.05}, count=1)
    machine.crash(number=0, begun=False, replace=True)
    machine.tick(seconds=0.06)
    machine.teardown()


@pytest.mark.xfail(raises=AssertionError, strict=True, reason="It stays pinned to workers of the old binding.")
def test_strict_binding_holds_for_a_job_that_an_excluded_worker_passed_on():
    machine = warm_machine(size=2)
    machine.spares_known_faults = False
    machine.submit(loop=0, options={"excluded": True}, count=2)  # Worker 1 gets one, and worker 0 passes on the other.
    machine.bind(number=0, start=0, width=1, strict=True)
    machine.teardown()


@pytest.mark.xfail(raises=AssertionError, strict=True, reason="Nobody offers it to the idle worker before a tick.")
def test_runner_that_yields_to_a_system_job_moves_to_an_idle_worker():
    machine = warm_machine(size=2)
    machine.spares_known_faults = False
    machine.open_a_group(loop=0, options={}, runner=True, count=1)
    machine.submit(loop=0, options={}, count=2)  # The second has the runner asked to yield.
    machine.run_dry(machine.workers[1:])
    machine.add_a_system_job(number=0)
    machine.work(number=0, jobs=1, then="read", fails=False)
    machine.teardown()
