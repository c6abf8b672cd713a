"""The queues that jobs wait in. Sets of workers and sets of queues are bit masks."""

from __future__ import annotations

import heapq
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Generic, Protocol, TypeVar

# Seconds that waiting work may be passed over before it gets a turn regardless. A few blocks' worth.
PATIENCE = 0.02

_tiebreak = itertools.count()


class Rank(Protocol):
    """What the scheduler needs to know about a call."""

    priority: int
    bulk: bool  # Part of a many-item call, so single jobs go first.


class Work(Protocol):
    """What the scheduler needs to know about a job."""

    queued_at: float

    @property
    def spec(self) -> Rank: ...


J = TypeVar("J", bound=Work)


def span_mask(start: int, limit: int) -> int:
    return (1 << limit) - (1 << start)


def members(mask: int) -> list[int]:
    return [index for index in range(mask.bit_length()) if mask >> index & 1]


class LoopQueues(Generic[J]):
    """One event loop's share of a scheduler."""

    def __init__(self, splits: bool) -> None:
        self.splits = splits  # It gets a share of the workers. Callers without a loop are at home everywhere.
        self.home = 0  # The workers that serve it first.
        self.bound = 0  # The home that the user chose, if any.
        self.strict = False
        self.ranked = 0  # How many of its queued jobs have a priority.
        self.queues: dict[tuple[int, bool], Queue[J]] = {}  # By hint, and whether they are pinned to it.


class BulkQueue(Generic[J]):
    """The parts of many-item calls. The calls take turns, so that a short one is not stuck behind a long one."""

    def __init__(self) -> None:
        self.calls: OrderedDict[int, deque[J]] = OrderedDict()  # By the id of their spec. None is empty.
        self.count = 0

    def __iter__(self) -> Iterator[J]:
        return itertools.chain.from_iterable(self.calls.values())

    def push(self, job: J, front: bool) -> None:
        if (parts := self.calls.get(key := id(job.spec))) is None:
            parts = self.calls[key] = deque()
            self.calls.move_to_end(key, last=not front)
        (parts.appendleft if front else parts.append)(job)
        self.count += 1

    def pop(self, beside: J | None) -> J:
        """Return the next part. One to batch ``beside`` another is from that call if possible, and takes no turn."""
        key = id(beside.spec) if beside is not None and id(beside.spec) in self.calls else next(iter(self.calls))
        parts = self.calls[key]
        job = parts.popleft()
        self.count -= 1
        if not parts:
            del self.calls[key]
        elif beside is None:
            self.calls.move_to_end(key)
        return job


class Queue(Generic[J]):
    """The waiting jobs of one owner that prefer the same workers.

    ``jobs`` may be appended to and popped from the left without the scheduler's lock. All else needs it.
    """

    __slots__ = (
        "allowed",
        "bit",
        "bulk",
        "hint",
        "jobs",
        "listed",
        "near",
        "own",
        "owner",
        "passed_over",
        "pinned",
        "ranked",
    )

    def __init__(self, owner: LoopQueues[J], bit: int, hint: int, pinned: bool) -> None:
        self.owner = owner
        self.bit = bit
        self.hint = hint  # No hint means the owner's home.
        self.pinned = pinned  # Only the workers in the hint may run these jobs.
        self.own = 0  # Workers that these jobs are meant for.
        self.near = 0  # Workers whose steal partition holds one of those.
        self.allowed = 0  # Workers that may run them at all.
        self.listed = False  # Whether the scheduler's `ready` has this queue.
        self.jobs: deque[J] = deque()  # Single jobs of priority 0.
        self.bulk: BulkQueue[J] = BulkQueue()  # Of priority 0.
        self.ranked: list[tuple[int, float, int, J]] = []  # A heap of the jobs whose priority is not 0.
        self.passed_over = 0.0  # When a single job first went ahead of the waiting bulk.

    def __len__(self) -> int:
        return len(self.jobs) + self.bulk.count + len(self.ranked)

    def push(self, job: J, front: bool = False) -> None:
        spec = job.spec
        if spec.priority:
            heapq.heappush(self.ranked, (-spec.priority, job.queued_at, next(_tiebreak), job))
            self.owner.ranked += 1
        elif spec.bulk:
            self.bulk.push(job, front)
        elif front:
            self.jobs.appendleft(job)
        else:
            self.jobs.append(job)

    def urgency(self) -> int:
        """Return the priority of the job that `pop` would give."""
        top = -self.ranked[0][0] if self.ranked else 0
        return max(top, 0) if self.jobs or self.bulk.count else top

    def pop(self, now: float, beside: J | None = None) -> J | None:
        """Return the most urgent job. Single jobs go ahead of bulk, which still gets one turn in each `PATIENCE`."""
        if self.ranked and self.urgency():
            self.owner.ranked -= 1
            return heapq.heappop(self.ranked)[-1]
        if self.bulk.count:
            self.passed_over = self.passed_over or now
            if not self.jobs or now - self.passed_over > PATIENCE:
                self.passed_over = 0.0
                return self.bulk.pop(beside)
        try:
            return self.jobs.popleft()
        except IndexError:
            return None

    def keep(self, wanted: Callable[[J], bool]) -> None:
        """Drop the jobs that are not wanted, and keep the order of the rest."""
        taken = []
        try:
            for _ in range(len(self.jobs)):
                taken.append(self.jobs.popleft())
        except IndexError:  # A worker took some meanwhile.
            pass
        self.jobs.extendleft(filter(wanted, reversed(taken)))
        parts, self.bulk = self.bulk, BulkQueue()
        for part in filter(wanted, parts):
            self.bulk.push(part, front=False)
        if not self.bulk.count:
            self.passed_over = 0.0
        kept = [entry for entry in self.ranked if wanted(entry[-1])]
        self.owner.ranked -= len(self.ranked) - len(kept)
        heapq.heapify(kept)
        self.ranked = kept
