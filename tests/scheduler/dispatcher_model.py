"""What a dispatcher should do, worked out on plain records.

The model learns where a job is from the backend, and works out for itself why a job should stop. Where the dispatcher
has a choice, such as noticing a deadline between ticks, the model lists the reasons that would be right.
"""

import enum
import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

from aiopool._core.jobs import CANCELLED, Group, Job, Part, Spec, State, name_of
from aiopool._core.queues import members
from aiopool._core.slots import SlotState
from aiopool._errors import Overloaded, PoolClosed

from .fake_backend import Clock, FakeLoop, Life, StartFailed

Cancelled = type(CANCELLED)
POOL_GRACE = 0.25
RETRY_AFTER = 1.0  # Seconds after a failed start.
BATCH_TIME = 0.002  # Seconds that a batch is meant to take at most.
JOB_TIME = 0.00002
HEADINGS = "completed", "failed", "cancelled", "rejected"
DEFAULTS = {"timeout": None, "queue_timeout": None, "kill_grace": POOL_GRACE, "priority": 0, "affinity": None}

clock = Clock()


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
    timed_from: float = math.inf  # When a part was first known to be running.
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

    def seen_running(self, since):
        if self.group is not None:
            self.group.timed_from = min(self.group.timed_from, since)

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


class Model:
    """The test that drives it sets its fields."""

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
                group.worker = worker
            assert record.group is self.records[jobs[0]].group
            assert len(jobs) == 1 or not job.spec.runner
            record.place, record.worker = HELD, worker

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

    def on_ended(self, job, end):
        self.records[job].seen_running(end)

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
        record.seen_running(clock.now)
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

    def adopt(self, job, record):
        record.job, self.records[job] = job, record
        self.live.append(record)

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
