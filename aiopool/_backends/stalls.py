"""Notices a thread job that keeps the GIL from its event loop, and says so once."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterable, Sequence
from time import perf_counter

from .. import _platform
from .._core.jobs import Job, label
from .._core.mailbox import mailbox_of
from .._core.supervisor import TICK
from .worker_thread import WorkerThread

LONG_JOB = 0.005  # Seconds. A shorter job can hold the GIL no longer than CPython lets any thread.
_REPORT_AFTER = 0.1  # Seconds that a function must have kept others waiting for the GIL before it is reported.
_DECAY = 0.005  # Seconds taken off that count by each punctual tick.
# On a busy machine, a thread that waits for a CPU looks like one that waits for the GIL. So a function that was seen
# running without the GIL gets these seconds of credit, and one of several suspects gets this share of the blame.
_CREDIT, _SHARE_IF_UNSURE = 1.0, 0.1
_PROBE = 200e-6  # Seconds. Far more than a thread needs to fall asleep once it has given up the GIL.
_log = logging.getLogger("aiopool")

_Suspect = tuple[str, int | None]  # A job's name, and the CPU clock of its loop.


class StallWatch:
    """The supervisor waits for the GIL just as a loop does, so its own lateness is the measure.

    The loop's own work or a busy machine can make it late too. The CPU clocks tell: a function is to blame if its
    workers had the CPU meanwhile, their loop did not, and they stand still while the supervisor has the GIL.
    """

    def __init__(self) -> None:
        self.resting = True  # The last look saw no job. Whoever hands a job to a worker then calls `wake`.
        self._has_gil = _platform.has_gil
        self._looked_at = perf_counter()
        self._workers: dict[int, float] = {}  # Readings of CPU clocks. An idle worker's stays true.
        self._loops: dict[int, float] = {}  # The same, as of `_looked_at`.
        self._ended: dict[WorkerThread, _Suspect] = {}  # Workers add; the supervisor removes.
        self._blame: dict[str, float] = {}
        self._reported: set[str] = set()

    def wake(self, job: Job) -> None:
        """Start the clocks, since the job may take the GIL before the supervisor has had a first look."""
        self.resting = False
        self._looked_at, self._loops = perf_counter(), _read([mailbox_of(job).cpu_clock])

    def ended_long(self, thread: WorkerThread, job: Job) -> None:
        """Keep a job for the next look, since one that never let go of the GIL is over by then."""
        self._ended[thread] = _suspect(job)

    def look(self, threads: Sequence[WorkerThread], busy: bool) -> None:
        """Call on each tick. ``busy`` says that another will follow."""
        if not self._has_gil():
            return
        now, since, loops, workers = perf_counter(), self._looked_at, self._loops, self._workers
        active = [
            thread
            for thread in threads
            if thread.slot.job is not None or thread.started >= since or thread in self._ended
        ]
        running = {thread: _suspect(job) for thread in active if (job := thread.slot.job) is not None}
        suspects = running | {thread: self._ended.pop(thread) for thread in active if thread in self._ended}
        self._workers = workers | _read(thread.cpu_clock for thread in active)
        self._loops = readings = _read(clock for _, clock in (*running.values(), *suspects.values()))
        self._looked_at, self.resting = now, not (busy and running)

        late = now - since - TICK
        if late < 0.8 * sys.getswitchinterval():
            blames = self._blame.items()
            self._blame = {name: max(blame - _DECAY, min(blame, 0)) for name, blame in blames if blame}
            return
        leads: dict[str, float] = {}  # By how much each function's CPU time exceeds twice its loop's.
        for thread, (name, loop) in suspects.items():
            if loop in loops and loop in readings and (clock := thread.cpu_clock) in self._workers:
                leads.setdefault(name, -2 * (readings[loop] - loops[loop]))
                leads[name] += self._workers[clock] - workers.get(clock, 0.0)
        if any(lead > _cpu_threshold(late) and name not in self._reported for name, lead in leads.items()):
            self._share_blame(leads, {thread.cpu_clock: name for thread, (name, _) in running.items()}, late)

    def _share_blame(self, leads: dict[str, float], running: dict[int | None, str], late: float) -> None:
        for clock in _advancing(running):
            leads.pop(running[clock], None)
            self._blame[running[clock]] = -_CREDIT
        names = [name for name, lead in leads.items() if lead > _cpu_threshold(late) / 4]
        names = [name for name in names if self._blame.get(name, 0.0) >= 0] or names
        for name in names:
            if leads[name] > _cpu_threshold(late):
                self._add_blame(name, min(late, leads[name]) * (1 if len(names) == 1 else _SHARE_IF_UNSURE))

    def _add_blame(self, name: str, seconds: float) -> None:
        self._blame[name] = self._blame.get(name, 0.0) + seconds
        if self._blame[name] > _REPORT_AFTER and name not in self._reported:
            self._reported.add(name)
            _log.warning(
                '%s holds the GIL on a worker thread, which stalls the event loop. Run it with backend="process".', name
            )


def _cpu_threshold(late: float) -> float:
    """Return the CPU time that points to a job. On a busy machine, it is a small part of a long stall."""
    return min(0.4 * late, _REPORT_AFTER / 2)


def _suspect(job: Job) -> _Suspect:
    return label(job), mailbox_of(job).cpu_clock


def _read(clocks: Iterable[int | None]) -> dict[int, float]:
    readings = {}
    for clock in clocks:
        try:
            if clock is not None:
                readings[clock] = time.clock_gettime(clock)
        except OSError:  # The thread has ended.
            pass
    return readings


def _advancing(clocks: Iterable[int | None]) -> list[int]:
    """Hold the GIL for a moment, and return the CPU clocks that go on regardless."""
    start = perf_counter()
    before = _read(clocks)
    end = perf_counter() + _PROBE
    while perf_counter() < end:
        pass
    after = _read(before)
    if perf_counter() - start > sys.getswitchinterval() / 2:  # The GIL may have been taken from us meanwhile.
        return []
    return [clock for clock, reading in after.items() if reading - before[clock] > 0.8 * _PROBE]
