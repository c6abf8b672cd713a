"""A worker's place in a pool, and the counters that it keeps."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

from .._errors import Overloaded
from .jobs import Job, counts_as_cancelled, label, name_of

_MOST_NAMES = 1000  # Functions that are counted apart. Generated names must not grow a table without end.
OTHER = "(other)"


class FunctionStats:
    """The counters of one function on one worker. Each has a single writer."""

    __slots__ = (
        "cancelled",
        "completed",
        "cost",
        "failed",
        "heavy",
        "name",
        "rejected",
        "result_sizes",
        "run_time",
        "wait_time",
    )

    def __init__(self, name: str) -> None:
        self.name = name
        self.completed = self.failed = self.cancelled = self.rejected = 0
        self.run_time = self.wait_time = 0.0
        # What a worker process's next job of this function will probably take, and return through shared memory.
        self.cost = math.inf
        self.result_sizes: list[int] | None = None
        self.heavy = False  # The last one's arguments were more than a loop may copy.

    def count(self, failure: BaseException | None) -> None:
        if failure is None:
            self.completed += 1
        elif counts_as_cancelled(failure):
            self.cancelled += 1
        else:
            self.failed += 1

    def count_unstarted(self, failure: BaseException | None) -> None:
        if isinstance(failure, Overloaded):
            self.rejected += 1
        else:
            self.count(failure)


class StatsByName(dict[str, FunctionStats]):
    def __missing__(self, name: str) -> FunctionStats:
        if len(self) >= _MOST_NAMES:
            name = OTHER
        return self.setdefault(name, FunctionStats(name))


class Span(NamedTuple):
    """One job on a timeline."""

    seat: WorkerSlot
    name: str
    start: float
    end: float
    stolen: bool


class State(enum.Enum):
    DOWN = enum.auto()
    STARTING = enum.auto()
    UP = enum.auto()


class WorkerSlot:
    """What stays the same when a worker is replaced."""

    def __init__(self, kind: str, index: int) -> None:
        self.index = index
        self.name = f"{kind}-{index}"
        self.bit = 1 << index
        self.state = State.DOWN  # Under the engine's lock.
        self.job: Job | None = None  # The one that is running.
        self.started = 0.0  # Written before `job`, so that a reader never pairs a new job with an old time.
        self.stopped: Job | None = None  # Under the engine's lock. The last job that was told to stop while running.
        self.stopped_at = 0.0
        self.interrupted_at = 0.0
        self.restarts = 0
        self.steals = 0
        self.tallies = StatsByName()  # Written by whoever ends this worker's jobs.
        self.calls = StatsByName()  # Under the engine's lock. Many-item calls, counted where they began.
        self.timelines: tuple[list[Span], ...] = ()
        self.last_fn: object = None  # Saves looking up its tally again. An idle worker keeps none that holds data.
        self.last_tally = FunctionStats(OTHER)

    def tally(self, job: Job) -> FunctionStats:
        return self.last_tally if job.fn is self.last_fn else self.tallies[label(job)]

    def note_steals(self, times: list[float]) -> None:
        """Count the ranges that a runner took from its fellows. On a timeline, they are spans with no name."""
        self.steals += len(times)
        for timeline in self.timelines:
            timeline.extend(Span(self, "", at, at, True) for at in times)

    def account(self, job: Job, start: float, end: float) -> FunctionStats:
        group = job.spec.group
        if group is None:
            if job.fn is not self.last_fn:
                self.last_fn, self.last_tally = job.fn, self.tallies[name_of(job.fn)]
            tally = self.last_tally
            if job.stop is None and job.error is None:
                tally.completed += 1
            else:
                tally.count(job.error if job.stop is None else job.stop)
            if start > job.queued_at:
                tally.wait_time += start - job.queued_at
        elif group.name is None:
            return FunctionStats(OTHER)
        else:
            tally = self.tallies[group.name]
        tally.run_time += end - start
        if stolen := not job.queue.own & self.bit:
            self.steals += 1
        for timeline in self.timelines:
            timeline.append(Span(self, tally.name, start, end, stolen))
        return tally
