"""Keeps track of ``queue_timeout``."""

from __future__ import annotations

import heapq
import itertools
import weakref
from collections.abc import Collection, Iterator

from .._errors import Overloaded
from .jobs import Group, Job, label


class QueueDeadlines:
    """Use it under the dispatcher's lock. A job that starts leaves its entry behind, for `overdue` to clear away."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, weakref.ref[Job]]] = []
        self._order = itertools.count()

    def add(self, job: Job, seconds: float) -> None:
        heapq.heappush(self._heap, (job.queued_at + seconds, next(self._order), weakref.ref(job)))

    def overdue(self, now: float, waiting: Collection[object]) -> Iterator[tuple[Job, Overloaded]]:
        """Yield the waiting jobs whose time is up, each with its error."""
        while self._heap and (self._heap[0][0] <= now or not waiting):
            if (job := heapq.heappop(self._heap)[2]()) is not None and job in waiting:
                yield job, waited_out(job, job.spec.queue_timeout or 0)
        if len(self._heap) > 2 * len(waiting) + 1024:
            self._heap = sorted(entry for entry in self._heap if entry[2]() in waiting)


def waited_out(call: Job | Group, seconds: float) -> Overloaded:
    name = label(call) if isinstance(call, Job) else call.name
    return Overloaded(f"{name} did not start within {seconds:g} s (queue_timeout). It never ran.")
