"""Drives the scheduler step by step, as a dispatcher would, against a model made of plain sets and lists."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from aiopool._core.queues import PATIENCE, members, span_mask
from aiopool._core.scheduler import Scheduler

from .jobs import Job, add_loop

picks = st.integers(0, 63)
spans = st.tuples(picks, picks)


def pick(items, number):
    items = list(items)
    return items[number % len(items)]


class Machine(RuleBasedStateMachine):
    @initialize(size=st.sampled_from([1, 2, 3, 4, 5, 8]), loops=st.integers(1, 3))
    def start(self, size, loops):
        self.scheduler = Scheduler(size)
        self.workers = set(range(size))
        self.now = 1.0
        self.loops = [add_loop(self.scheduler, splits=False), *(add_loop(self.scheduler) for _ in range(loops))]
        self.bindings = {}  # By owner: its workers, and whether they are a wall.
        self.partitions = None
        self.wishes = {}  # By queue: the hinted workers, and whether they are a wall.
        self.queued = []
        self.held = {worker: [] for worker in self.workers}  # The running job, and the batch behind it.
        self.down = set(self.workers)  # Those that have yet to ask for work.

    # The model

    def span(self, numbers):
        start = pick(range(len(self.workers)), numbers[0])
        return start, pick(range(start + 1, len(self.workers) + 1), numbers[1])

    def home(self, owner):
        return set(members(owner.home))  # `homes_are_split_evenly` vouches for it.

    def allowed(self, queue):
        hint, pinned = self.wishes[queue]
        bound, strict = self.bindings.get(queue.owner, (None, False))
        return hint if pinned else bound if strict else self.workers

    def partition(self, worker):
        if self.partitions is not None:
            return set(range(*self.partitions[worker]))
        return set().union(*(home for home in map(self.home, self.loops[1:]) if worker in home))

    def distance(self, worker, queue):
        """0 for a worker's own work, 1 for its partition's, 2 for any other."""
        meant_for = self.wishes[queue][0] & self.allowed(queue) or self.home(queue.owner)
        return 0 if worker in meant_for else 1 if self.partition(worker) & meant_for else 2

    def idle(self):
        return {worker for worker, jobs in self.held.items() if not jobs} - self.down

    def open_to(self, worker):
        return [job for job in self.queued if worker in self.allowed(job.queue)]

    def leave_queue(self, job):
        """Check that nothing of its own kind in its own queue was there first."""
        peers = [other for other in self.queued if (other.queue, other.priority) == (job.queue, job.priority)]
        assert job is next(other for other in peers if other.bulk == job.bulk or job.priority)
        self.queued.remove(job)

    # What a dispatcher does

    def serve(self, worker):
        choices = self.open_to(worker)
        job = self.scheduler.take(worker, self.now)
        self.held[worker] = [] if job is None else [job]
        if job is None:
            assert not choices
            return
        assert job in choices
        owner = job.queue.owner
        nearest = min(self.distance(worker, other.queue) for other in choices)
        in_order = self.distance(worker, job.queue) == nearest
        if any(other.priority for other in self.queued if other.queue.owner is owner):
            # A priority may pick any of one loop's queues, once that loop's turn has come.
            ours = [other for other in choices if other.queue.owner is owner]
            assert job.priority == max(other.priority for other in ours) or self.overdue(job)
            in_order = any(self.distance(worker, queue) <= nearest for queue in owner.queues.values())
        assert in_order or self.overdue(job)
        self.leave_queue(job)

    def overdue(self, job):
        """Whether its queue has a job that may go ahead of a many-item call of the worker's own."""
        waited = any(self.now - other.queued_at >= PATIENCE for other in self.queued if other.queue is job.queue)
        return waited and any(other.bulk for other in self.queued if other.queue is not job.queue)

    def dispatch(self):
        while (worker := self.scheduler.match()) is not None:
            assert worker in self.idle()
            self.serve(worker)

    def new_job(self, owner, hint=None, pinned=False, **rank):
        span = (0, 0) if hint is None else self.span(hint)
        queue = self.scheduler.queue(pick(self.loops, owner), span_mask(*span), pinned and hint is not None)
        self.wishes[queue] = set(range(*span)), pinned and hint is not None
        self.now += 1e-6
        return Job(queue, self.now, **rank)

    @rule(
        owner=picks,
        hint=st.none() | spans,
        pinned=st.sampled_from([False, False, False, True]),
        priority=st.sampled_from([0, 0, 0, 0, 0, 1, 2, -1]),
        bulk=st.sampled_from([False, False, True]),
        count=st.sampled_from([1, 2, 9, 20]),
    )
    def submit(self, owner, hint, pinned, priority, bulk, count):
        for _ in range(count):
            job = self.new_job(owner, hint, pinned, priority=priority, bulk=bulk)
            queue, free = job.queue, self.idle() & self.allowed(job.queue)
            if not queue.listed and (worker := self.scheduler.place(queue)) is not None:
                assert worker in free
                assert self.distance(worker, queue) == min(self.distance(other, queue) for other in free)
                self.held[worker] = [job]
            else:
                queue.push(job)
                self.queued.append(job)
                self.scheduler.review(queue)
                self.dispatch()

    @rule(owner=picks, number=picks)
    def queue_for_every_worker_and_let_one_drain(self, owner, number):
        for worker in self.workers:
            self.submit(owner, (worker, 0), pinned=False, priority=0, bulk=False, count=2)
        self.finish([number] * 2 * len(self.workers))

    @rule(owner=picks, number=picks)
    def overflow_one_worker_of_an_idle_pool(self, owner, number):
        self.cancel(every=1)
        for worker in self.workers:
            self.finish([worker] * max(len(self.held[worker]), 1))
        self.submit(owner, (number, 0), pinned=False, priority=0, bulk=False, count=len(self.workers))

    @rule(owner=picks, most=st.integers(2, 6))
    def flood_and_recall_a_batch(self, owner, most):
        self.submit(owner, None, pinned=False, priority=0, bulk=False, count=4 * len(self.workers))
        for worker in self.workers:
            self.finish([worker])
            self.fill_a_batch(worker, most, fitting=most)
            self.take_a_batch_back(worker)

    @precondition(lambda self: not self.scheduler.idle)
    @rule(owner=picks)
    def submit_without_the_lock(self, owner):
        job = self.new_job(owner)
        job.queue.jobs.append(job)
        self.queued.append(job)
        if not job.queue.listed:
            self.scheduler.review(job.queue)
            self.dispatch()

    @rule(numbers=st.lists(picks, min_size=1, max_size=8))
    def finish(self, numbers):
        for number in numbers:
            worker = pick(self.workers, number)
            if len(self.held[worker]) > 1:
                del self.held[worker][0]
            elif worker not in self.idle():
                self.down.discard(worker)
                self.serve(worker)

    @precondition(lambda self: self.scheduler.solo is not None)
    @rule(number=picks)
    def finish_without_the_lock(self, number):
        worker, queue = pick(self.workers, number), self.scheduler.solo
        if len(self.held[worker]) == 1 and worker in self.allowed(queue) and queue.jobs:
            self.held[worker] = [queue.jobs.popleft()]
            self.leave_queue(self.held[worker][0])

    @rule(number=picks, most=st.integers(1, 6), fitting=st.integers(0, 6))
    def fill_a_batch(self, number, most, fitting):
        held = self.held[pick(self.workers, number)]
        if len(held) != 1 or not held[0].queue.listed:
            return
        first, verdicts = held[0], iter([True] * fitting + [False])
        share = sum(job.queue is first.queue for job in self.queued) // len(self.allowed(first.queue))
        batch = self.scheduler.take_more(first.queue, first, most, lambda job: next(verdicts), self.now)
        assert len(batch) <= min(most, fitting, share)
        for job in batch:
            assert (job.queue, job.priority, job.bulk) == (first.queue, first.priority, first.bulk)
            self.leave_queue(job)
        held += batch

    def give_back(self, jobs):
        if jobs:
            self.scheduler.give_back(jobs[0].queue, jobs)
        if jobs and jobs[0].queue.owner in self.loops:
            self.queued[:0] = jobs
            self.queued.sort(key=lambda job: job.queued_at if job.priority else 0)  # A heap goes by age.

    @rule(number=picks)
    def take_a_batch_back(self, number):
        held = self.held[pick(self.workers, number)]
        self.give_back(held[1:])
        del held[1:]
        self.dispatch()

    @rule(number=picks)
    def lose_a_worker(self, number):
        worker = pick(self.workers, number)
        self.give_back(self.held[worker][1:])
        self.held[worker] = []
        self.down.add(worker)
        self.scheduler.withdraw(worker)
        self.dispatch()

    @rule(every=st.integers(1, 4))
    def cancel(self, every):
        cancelled = set(self.queued[::every])
        self.scheduler.keep(lambda job: job not in cancelled)
        self.queued = [job for job in self.queued if job not in cancelled]

    @rule(seconds=st.sampled_from([PATIENCE / 3, PATIENCE * 2]))
    def wait(self, seconds):
        self.now += seconds

    @rule()
    def open_a_loop(self):
        self.loops.append(add_loop(self.scheduler))

    @precondition(lambda self: len(self.loops) > 1)
    @rule(number=picks)
    def close_a_loop(self, number):
        owner = pick(self.loops[1:], number)
        self.scheduler.remove_loop(owner)
        self.loops.remove(owner)
        self.bindings.pop(owner, None)
        self.queued = [job for job in self.queued if job.queue.owner is not owner]

    @precondition(lambda self: len(self.loops) > 1)
    @rule(number=picks, span=spans, strict=st.booleans())
    def bind(self, number, span, strict):
        owner, span = pick(self.loops[1:], number), self.span(span)
        self.scheduler.bind(owner, *span, strict)
        self.bindings[owner] = set(range(*span)), strict
        self.dispatch()

    @rule(pairs=st.lists(spans, min_size=1, max_size=4))
    def set_partitions(self, pairs):
        self.partitions = [self.span(pick(pairs, worker)) for worker in self.workers]
        self.scheduler.set_partitions(self.partitions)

    # What holds after every step

    def queues(self):
        return [queue for owner in self.loops for queue in owner.queues.values()]

    @invariant()
    def no_job_is_lost_or_doubled(self):
        lines = [[*queue.jobs, *queue.bulk, *(entry[-1] for entry in queue.ranked)] for queue in self.queues()]
        assert Counter(job for line in lines for job in line) == Counter(self.queued)

    @invariant()
    def no_worker_idles_beside_a_job_that_it_may_run(self):
        assert set(members(self.scheduler.idle)) == self.idle()
        assert not any(self.open_to(worker) for worker in self.idle())

    @invariant()
    def every_queue_with_a_job_is_listed(self):
        listed = self.scheduler.listed()
        assert {job.queue for job in self.queued} <= set(listed) <= set(self.queues())
        assert self.scheduler.ready == sum(queue.bit for queue in listed)
        for worker in self.workers:
            assert self.scheduler.wanted(worker) == sum(queue.bit for queue in listed if worker in self.allowed(queue))

    @invariant()
    def skipping_the_lock_skips_no_decision(self):
        if (solo := self.scheduler.solo) is not None:
            assert all(job.queue is solo and not job.priority and not job.bulk for job in self.queued)

    @invariant()
    def priorities_are_counted(self):
        for owner in self.loops:
            assert owner.ranked == sum(job.priority != 0 for job in self.queued if job.queue.owner is owner)

    @invariant()
    def homes_are_split_evenly(self):
        assert self.home(self.loops[0]) == self.workers
        for owner, (bound, _) in self.bindings.items():
            assert self.home(owner) == bound
        homes = [self.home(owner) for owner in self.loops[1:] if owner not in self.bindings]
        if homes:
            left = self.workers.difference(*(bound for bound, _ in self.bindings.values())) or self.workers
            sizes, tenants = [len(home) for home in homes], Counter(worker for home in homes for worker in home)
            assert set(tenants) == left
            assert min(sizes) >= max(max(sizes) - 1, 1)
            assert max(tenants.values()) == -(-len(homes) // len(left))


TestScheduler = Machine.TestCase
TestScheduler.settings = settings(max_examples=80, stateful_step_count=40)
