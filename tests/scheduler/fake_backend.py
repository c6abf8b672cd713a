"""Stand-ins for all that surrounds a dispatcher. Nothing here moves until a test moves it."""

import enum
import math
from collections import Counter, deque

from aiopool._core.backend import Backend
from aiopool._core.mailbox import post
from aiopool._errors import PoolError, SerializationError, WorkerDied


class Clock:
    def __init__(self):
        self.now = 100.0

    def __call__(self):
        return self.now


class FakeLoop:
    def __init__(self):
        self.running, self.closed = True, False
        self.callbacks = deque()

    def is_running(self):
        return self.running

    def is_closed(self):
        return self.closed

    def call_soon_threadsafe(self, callback, context):
        if self.closed:
            raise RuntimeError("Event loop is closed")
        self.callbacks.append(callback)

    def run(self):
        while self.running and self.callbacks:
            self.callbacks.popleft()()


class FakeSupervisor:
    asleep = True

    def wake(self):
        self.asleep = False


class StartFailed(PoolError):
    pass


class Life(enum.Enum):
    ABSENT = enum.auto()
    STARTING = enum.auto()
    ALIVE = enum.auto()
    KILLED = enum.auto()  # Its exit has yet to be reported.


class FakeWorker:
    """What a worker knows. It is kept apart from the dispatcher's slot, so that the two can be compared."""

    def __init__(self, slot):
        self.slot, self.index = slot, slot.index
        self.life = Life.ABSENT
        self.obsolete = False  # It is replaced once it has answered for its jobs.
        self.replies = []  # For the first of its jobs. They have not been read.
        self.hold([])

    def hold(self, jobs):
        self.jobs = jobs  # Those whose replies have not been read.
        self.written_at = None  # Until then they are being packed.
        self.began_at = math.inf  # Of the current job.
        self.signalled = None  # The job that would see `cancelled()`.
        self.asked_to_yield = False

    @property
    def current(self):
        """The job that it runs, or will run next whatever happens."""
        return self.jobs[len(self.replies)] if len(self.jobs) > len(self.replies) else None

    @property
    def spare(self):
        """The jobs that can still be taken back."""
        return self.jobs[len(self.replies) + 1 :]

    @property
    def in_job(self):
        return self.began_at != math.inf


class FakeBackend(Backend):
    """Reports to the dispatcher as the process backend does, and tells ``model`` what really happens to each job.

    With a ``batch_limit`` of 1, its workers also help themselves to their next job, as threads do.
    """

    kind = "fake"

    def __init__(self, model, clock, batch_limit, dispatcher):
        self._model, self._clock, self._dispatcher, self._lock = model, clock, dispatcher, dispatcher.lock
        self.batch_limit = batch_limit
        self.workers = [FakeWorker(slot) for slot in dispatcher.slots]
        self.unpacking = []  # Replies that have been read, and whose jobs have yet to be finished.
        self.blows = []  # Each interrupt and kill that has reached a job.
        self.restarts = 0
        self._turns = Counter()  # By job.
        self._closed = False

    # What the dispatcher calls

    def _worker(self, slot):
        assert self._lock._is_owned()
        return self.workers[slot.index]

    def start(self, slot):
        worker = self._worker(slot)
        assert worker.life is Life.ABSENT and not self._closed
        worker.life = Life.STARTING

    def send(self, slot, job):
        assert job is slot.job
        self._give(self._worker(slot), [job, *slot.batch])

    def _give(self, worker, jobs):
        assert worker.life is Life.ALIVE and not worker.jobs
        assert len(jobs) <= self.batch_limit
        worker.hold(jobs)
        self._model.on_sent(worker.index, jobs)

    def take_back(self, slot):
        worker = self._worker(slot)
        return self._let_go(worker, len(worker.replies) + 1)

    def _let_go(self, worker, keep):
        worker.jobs, rest = worker.jobs[:keep], worker.jobs[keep:]
        for job in rest:
            self._model.on_handed_back(job)
        return len(rest)

    def running(self, slot, now):
        worker = self._worker(slot)
        if not worker.jobs or worker.written_at is None:
            return None
        return worker.current or worker.jobs[-1], worker.began_at

    def ask_to_yield(self, slot):
        worker = self._worker(slot)
        assert worker.jobs[0].spec.runner
        worker.asked_to_yield = True

    def signal_stop(self, slot, job):
        worker = self._worker(slot)
        if not worker.jobs:  # From within `take_next`.
            self._help_itself(worker, job)
        assert job is worker.jobs[-1]
        worker.signalled = job
        return worker.written_at is not None and self._model.on_signalled(job)

    def interrupt(self, slot, job):
        if (worker := self._worker(slot)).in_job:
            assert job is worker.current
            self.blows.append(("interrupt", job))
        return worker.in_job

    def kill(self, slot):
        if (worker := self._worker(slot)).in_job:
            self.blows.append(("kill", worker.current))
            worker.life = Life.KILLED
            self._dispatcher.worker_dying(slot)

    def remove_loop(self, mailbox):
        if not self._closed:
            self._model.on_loop_removed(mailbox.loop())

    def close(self):
        self._closed = True
        for worker in self.workers:
            if worker.life is Life.STARTING:
                worker.life = Life.ABSENT
                with self._lock:
                    self._dispatcher.worker_gone(worker.slot, replace=False)
            self.exit(worker, replace=True)
        self.unpack()

    # What a test calls. Each does nothing to a worker that is in no state for it.

    def come_up(self, worker):
        if worker.life is Life.STARTING:
            worker.life = Life.ALIVE
            with self._lock:
                self._dispatcher.worker_ready(worker.slot)
                self._dispatcher.serve(worker.slot, self._clock())

    def fail_to_start(self, worker):
        if worker.life is Life.STARTING:
            with self._lock:
                self._gone(worker, replace=False, error=StartFailed())

    def write(self, worker, most):
        """End the packing of a batch, of which only so many jobs fit."""
        if worker.jobs and worker.written_at is None:
            self._let_go(worker, most)
            worker.written_at = self._clock()
            with self._lock:
                self._dispatcher.sent(worker.slot, most)

    def fail_to_pack(self, worker):
        if worker.jobs and worker.written_at is None:
            with self._lock:
                self._fail(worker, SerializationError("It will not pickle."))
                self._free(worker)

    def begin(self, worker):
        if worker.life is Life.ALIVE and worker.current and worker.written_at is not None and not worker.in_job:
            if worker.signalled is worker.current:
                worker.replies.append((None, None, self._clock(), self._clock()))
            else:
                worker.began_at = self._clock()
                self._model.on_begun(worker.current)

    def end(self, worker, error=None):
        """Return from the current job. A runner that has been asked to yield does so, until its work runs out."""
        if worker.life is Life.ALIVE and worker.in_job:
            self._turns[job := worker.current] += 1
            value = (worker.asked_to_yield and self._turns[job] < 3, None, []) if job.spec.runner else object()
            worker.replies.append((None if error else value, error, worker.began_at, self._clock()))
            worker.began_at = math.inf

    def read(self, worker):
        if worker.replies:
            with self._lock:
                last = self._read(worker)
                if not worker.jobs and worker.life is Life.ALIVE:
                    self._free(worker, last)

    def _read(self, worker):
        job = None
        while worker.replies:
            job, (value, error, start, end) = worker.jobs.pop(0), worker.replies.pop(0)
            worker.slot.stats.of(job).observe(end - start)
            self._dispatcher.advance(worker.slot)
            self._model.on_answered(job)
            if not job.spec.runner or error is not None:
                self.unpacking.append((worker.slot, job, value, error, start, end))
                continue
            self._model.on_runner_returned(job, value)
            self._model.on_ended(job, end)
            if self._dispatcher.finish(worker.slot, job, value, error, start, end):
                self._lock.deferred.append((post, job))
        return job

    def unpack(self):
        while self.unpacking:
            slot, job, value, error, start, end = self.unpacking.pop(0)
            self._model.on_finished(job, value, error)
            with self._lock:
                self._model.on_ended(job, end)
                assert self._dispatcher.finish(slot, job, value, error, start, end)
            post(job)

    def recycle(self, worker):
        """Replace a worker between jobs. It gives up a batch that has not been written, and the rest of any other."""
        if worker.life is Life.ALIVE:
            with self._lock:
                if worker.jobs and (worker.written_at is not None or self._dispatcher.is_system_job(worker.jobs[0])):
                    worker.obsolete = True
                    self._dispatcher.take_back(worker.slot)
                else:
                    self._gone(worker, replace=True)

    def exit(self, worker, replace):
        """Report a worker's death, which a kill may have caused."""
        if worker.life in (Life.ALIVE, Life.KILLED):
            worker.life = Life.KILLED
            with self._lock:
                self._read(worker)
                job = worker.current
                if job and (worker.in_job or self._dispatcher.is_system_job(job) or self._closed):
                    self._dispatcher.worker_dying(worker.slot)
                    self._fail(worker, WorkerDied("It crashed.", 1, -11))
                self._gone(worker, replace)

    def _fail(self, worker, error):
        self._model.on_finished(worker.current, None, error)
        self._dispatcher.fail(worker.slot, error, -1)
        assert len(worker.jobs) == 1, "the rest of the batch was not taken back"
        worker.hold([])

    def _free(self, worker, last=None):
        if worker.obsolete:
            self._gone(worker, replace=True)
            return
        threadlike = self.batch_limit == 1 and last is not None and last.spec.plain
        if threadlike and (job := self._dispatcher.take_next(worker.slot, last.queue)) is not None:
            self._help_itself(worker, job)
        else:
            self._dispatcher.serve(worker.slot, self._clock())

    def _help_itself(self, worker, job):
        if worker.jobs != [job]:
            self._give(worker, [job])
            self._model.on_helped_itself(job)

    def _gone(self, worker, replace, error=None):
        self._let_go(worker, 0)
        worker.hold([])
        worker.life, worker.obsolete = Life.ABSENT, False
        self.restarts += replace and not self._closed
        self._model.on_worker_gone(worker.index, error)
        self._dispatcher.worker_gone(worker.slot, replace=replace, error=error)
