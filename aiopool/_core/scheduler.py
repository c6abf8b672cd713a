"""Matches waiting jobs with free workers, for every backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic

from .queues import PATIENCE, J, LoopQueues, Queue, members, span_mask

# After running another loop's overdue job ahead of its own bulk work, a worker keeps to its own for this many
# times as long. So a flood takes at most a fifth of another loop's home.
_OVERDUE_BACKOFF = 4


class Scheduler(Generic[J]):
    """The state behind one backend's decisions. Its owner calls it under one lock.

    A decision takes a fixed number of mask operations, however many workers and loops there are. Only priorities add
    a look at each of one loop's queues, and only strict homes make `match` look past the first listed queue.

    Invariant, once `match` has returned ``None``: no idle worker is allowed on a listed queue, and a queue that
    holds a job is listed or its appender is about to call `review`.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.everyone = span_mask(0, size)
        self.idle = 0  # Workers for which `take` found nothing.
        self.ready = 0  # Listed queues.
        # The only listed queue, if it is plain first-in first-out. Any worker that is allowed on it may then
        # pop from its `jobs` without the lock, as there is nothing to decide.
        self.solo: Queue[J] | None = None
        self.loops: list[LoopQueues[J]] = []
        self._queues: dict[int, Queue[J]] = {}  # By bit.
        self._chosen_partitions: list[int] | None = None
        self._partitions = [self.everyone] * size
        # For each worker, masks of queues.
        self._own = [0] * size
        self._near = [0] * size
        self._allowed = [0] * size
        self._later = [0] * size  # Those after the one that it served last.
        self._unchecked = [0] * size  # Those after the one that it last checked for an overdue job.
        # For each worker, times.
        self._overdue_began = [0.0] * size  # When it took the overdue job that it is running, if it is.
        self._overdue_allowed_at = [0.0] * size  # When it may take another.

    # Homes and partitions

    def add_loop(self, owner: LoopQueues[J]) -> None:
        self.loops.append(owner)
        self._rehome()

    def remove_loop(self, owner: LoopQueues[J]) -> None:
        """Forget a loop and whatever it still has queued."""
        self.loops.remove(owner)
        for queue in owner.queues.values():
            queue.keep(lambda job: False)
            self.review(queue)
            del self._queues[queue.bit]
        self._rehome()

    def bind(self, owner: LoopQueues[J], start: int, limit: int, strict: bool) -> None:
        owner.bound, owner.strict = span_mask(start, limit), strict
        self._rehome()

    def set_partitions(self, pairs: Sequence[tuple[int, int]]) -> None:
        self._chosen_partitions = [span_mask(*pair) for pair in pairs]
        self._rehome()

    def queue(self, owner: LoopQueues[J], hint: int = 0, pinned: bool = False) -> Queue[J]:
        """Return the owner's queue for jobs that prefer the workers in ``hint``."""
        queue = owner.queues.get((hint, pinned))
        if queue is None:
            used = sum(self._queues)
            queue = owner.queues[hint, pinned] = Queue(owner, ~used & (used + 1), hint, pinned)
            self._queues[queue.bit] = queue
            self._index(queue)
        return queue

    def _rehome(self) -> None:
        """Split the workers that no loop is bound to among the other loops; all workers, if there are none such."""
        unbound = self.everyone
        for owner in self.loops:
            owner.home = owner.bound or self.everyone
            unbound &= ~owner.bound
        shared = members(unbound or self.everyone)
        splitting = [owner for owner in self.loops if owner.splits and not owner.bound]
        for turn, owner in enumerate(splitting):
            start, limit = (len(shared) * edge // len(splitting) for edge in (turn, turn + 1))
            owner.home = sum(1 << worker for worker in shared[start : max(limit, start + 1)])

        homes = [0] * self.size
        for owner in self.loops:
            for worker in members(owner.home if owner.splits else 0):
                homes[worker] |= owner.home
        self._partitions = self._chosen_partitions or homes
        self._own, self._near, self._allowed = [0] * self.size, [0] * self.size, [0] * self.size
        for queue in self._queues.values():
            self._index(queue)

    def _index(self, queue: Queue[J]) -> None:
        owner = queue.owner
        queue.allowed = queue.hint if queue.pinned else owner.home if owner.strict else self.everyone
        queue.own = queue.hint & queue.allowed or owner.home
        queue.near = sum(1 << worker for worker in members(queue.allowed) if self._partitions[worker] & queue.own)
        for table, workers in (self._own, queue.own), (self._near, queue.near), (self._allowed, queue.allowed):
            for worker in members(workers):
                table[worker] |= queue.bit

    # Decisions

    def review(self, queue: Queue[J]) -> None:
        """List a queue or unlist it, after any change to its jobs."""
        # Unlist before looking. Otherwise: 1. we see no job; 2. a caller appends without the lock, sees the queue
        # listed and tells nobody; 3. we unlist it, and that job is stranded.
        queue.listed = False
        if queue.jobs or queue.bulk.count or queue.ranked:
            queue.listed = True
            self.ready |= queue.bit
        else:
            self.ready &= ~queue.bit
        only = self._queues.get(self.ready)
        self.solo = None if only is None or only.bulk.count or only.ranked else only

    def place(self, queue: Queue[J]) -> int | None:
        """Return the best idle worker for a job of this queue, now counted as busy."""
        idle = self.idle
        choice = idle & queue.own or idle & queue.near or idle & queue.allowed
        if not choice:
            return None
        bit = choice & -choice
        self.idle ^= bit
        return bit.bit_length() - 1

    def match(self) -> int | None:
        """Return an idle worker that has something to `take`, now counted as busy."""
        ready = self.ready if self.idle else 0
        while ready:
            bit = ready & -ready
            ready ^= bit
            if (worker := self.place(self._queues[bit])) is not None:
                return worker
        return None

    def take(self, worker: int, now: float) -> J | None:
        """Return a free worker's next job: its own work, else its partition's, else any. If none, it is idle."""
        if began := self._overdue_began[worker]:
            self._overdue_began[worker] = 0.0
            self._overdue_allowed_at[worker] = now + _OVERDUE_BACKOFF * (now - began)
        while ready := self.ready & self._allowed[worker]:
            queue = self._in_turn(ready & self._own[worker] or ready & self._near[worker] or ready, self._later[worker])
            if queue.owner.ranked and ready != queue.bit:
                rivals = (other for other in queue.owner.queues.values() if other.bit & ready)
                queue = max(queue, *rivals, key=Queue.urgency)
            elif not queue.jobs and ready != queue.bit and now >= self._overdue_allowed_at[worker]:
                queue = self._overdue(worker, ready ^ queue.bit, now) or queue
            self._later[worker] = -(queue.bit << 1)
            job = queue.pop(now)
            self.review(queue)
            if job is not None:
                return job
        self.idle |= 1 << worker
        return None

    def _in_turn(self, queues: int, later: int) -> Queue[J]:
        choice = queues & later or queues
        return self._queues[choice & -choice]

    def _overdue(self, worker: int, others: int, now: float) -> Queue[J] | None:
        """Return a queue whose own workers are stuck, so that its short call need not wait for our many-item call."""
        queue = self._in_turn(others, self._unchecked[worker])
        self._unchecked[worker] = -(queue.bit << 1)
        try:
            oldest: J | None = queue.ranked[0][-1] if queue.ranked else queue.jobs[0]
        except IndexError:
            oldest = next(iter(queue.bulk), None)
        if oldest is None or now - oldest.queued_at < PATIENCE:
            return None
        self._overdue_began[worker] = now
        return queue

    def take_more(self, queue: Queue[J], first: J, most: int, fits: Callable[[J], bool], now: float) -> list[J]:
        """Return up to ``most`` jobs that may follow ``first`` in a batch, leaving other workers their share."""
        batch: list[J] = []
        priority, bulk = first.spec.priority, first.spec.bulk
        for _ in range(min(most, len(queue) // queue.allowed.bit_count())):
            job = queue.pop(now, first)
            if job is None:
                break
            if job.spec.priority != priority or job.spec.bulk is not bulk or not fits(job):
                queue.push(job, front=True)
                break
            batch.append(job)
        self.review(queue)
        return batch

    def give_back(self, queue: Queue[J], jobs: Sequence[J]) -> None:
        """Put jobs that were taken but never started at the front of their queue."""
        if self._queues.get(queue.bit) is queue:
            for job in reversed(jobs):
                queue.push(job, front=True)
            self.review(queue)

    def listed(self) -> list[Queue[J]]:
        """Return the queues that may hold jobs."""
        return [queue for queue in self._queues.values() if queue.listed]

    def wanted(self, worker: int) -> int:
        """Return the listed queues that this worker could serve."""
        return self.ready & self._allowed[worker]

    def withdraw(self, worker: int) -> None:
        """Stop offering jobs to a worker, until it next calls `take`."""
        self.idle &= ~(1 << worker)

    def keep(self, wanted: Callable[[J], bool]) -> None:
        """Drop unwanted jobs from every queue."""
        for queue in self._queues.values():
            self.solo = None  # No worker may pop from the middle of a queue whose front we are holding.
            queue.keep(wanted)
            self.review(queue)
