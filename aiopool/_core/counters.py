"""The statistics that each worker keeps. A call is counted once, when it ends."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import NamedTuple

from .._errors import Overloaded
from .jobs import Job, counts_as_cancelled, name_of

_MOST_NAMES = 1000  # Functions that are counted apart. Generated names must not grow a table without end.
_OTHER = "(other)"


class FunctionStats:
    __slots__ = ("cancelled", "completed", "cost", "failed", "name", "rejected", "run_time", "wait_time")

    def __init__(self, name: str) -> None:
        self.name = name
        self.completed = self.failed = self.cancelled = self.rejected = 0
        self.run_time = self.wait_time = 0.0
        self.cost = math.inf  # Seconds that the next job will probably take. Batches are sized by it.

    def observe(self, seconds: float) -> None:
        # It forgets a slow job quickly, as that was more likely a busy machine than a change of habit.
        self.cost = 4 * seconds if self.cost > 7 * seconds else (seconds + self.cost) / 2

    def count(self, failure: BaseException | None, started: bool = True) -> None:
        if failure is None:
            self.completed += 1
        elif counts_as_cancelled(failure):
            self.cancelled += 1
        elif not started and isinstance(failure, Overloaded):
            self.rejected += 1
        else:
            self.failed += 1


class StatsByName(dict[str, FunctionStats]):
    def __missing__(self, name: str) -> FunctionStats:
        if len(self) >= _MOST_NAMES:
            name = _OTHER
        return self.setdefault(name, FunctionStats(name))


class Span(NamedTuple):
    """One job on a timeline or, without a name, a range that a runner stole."""

    worker: str
    name: str
    start: float
    end: float
    stolen: bool


class WorkerStats:
    """A worker thread writes its own without a lock. A worker process's are under the dispatcher's lock."""

    def __init__(self, name: str, bit: int) -> None:
        self._name, self._bit = name, bit
        self.functions = StatsByName()
        self.groups = StatsByName()  # Always under the lock. Many-item calls, counted where they began.
        self.restarts = self.steals = 0
        self.timelines: tuple[list[Span], ...] = ()
        # Saves working out a name for every job. It is weak, as a function may hold the caller's data.
        self._last_fn: Callable[[], object] = object
        self._last = FunctionStats(_OTHER)

    def of(self, job: Job) -> FunctionStats:
        if (group := job.spec.group) is not None:
            return FunctionStats(_OTHER) if group.name is None else self.functions[group.name]
        if (fn := job.fn) is not self._last_fn():
            self._last = self.functions[name_of(fn)]
            self._last_fn = weakref.ref(fn) if type(fn).__weakrefoffset__ else object
        return self._last

    def count(self, job: Job, error: BaseException | None, start: float, end: float) -> None:
        """Count a job that is ending, or the time of a part."""
        if (group := job.spec.group) is None:
            stats = self._last if job.fn is self._last_fn() else self.of(job)
            if job.stop is None and error is None:
                stats.completed += 1
            else:
                stats.count(error if job.stop is None else job.stop)
            if start > job.queued_at:
                stats.wait_time += start - job.queued_at
        elif group.name is None:
            return
        else:
            stats = self.functions[group.name]
        stats.run_time += end - start
        if stolen := not job.queue.own & self._bit:
            self.steals += 1
        if self.timelines:  # Quicker than looping over none.
            for timeline in self.timelines:
                timeline.append(Span(self._name, stats.name, start, end, stolen))

    def count_steals(self, times: list[float]) -> None:
        """Count the ranges that a runner took from other runners."""
        self.steals += len(times)
        for timeline in self.timelines:
            timeline.extend(Span(self._name, "", at, at, True) for at in times)
