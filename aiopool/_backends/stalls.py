"""Notices a thread job that keeps the GIL from its event loop, and says so once."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .jobs import label
from .ports import port_of

if TYPE_CHECKING:
    from .threads import ThreadSeat

_ENOUGH = 0.1  # Seconds that a function must have kept others waiting for the GIL before it is reported.
_FORGIVEN = 0.005  # Seconds taken off that count by each punctual tick.
_log = logging.getLogger("aiopool")


class StallWatch:
    """The supervisor waits for the GIL just as a loop does, so its own lateness is the measure.

    The loop's own work can make it late too. The CPU clocks tell the two apart: a function is to blame if its
    workers had the CPU meanwhile and their loop did not.
    """

    def __init__(self) -> None:
        self._has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
        self._readings: dict[int, float] = {}  # Of CPU clocks, at the last look.
        self._blame: dict[str, float] = {}
        self._reported: set[str] = set()

    def look(self, seats: Sequence[ThreadSeat], late: float) -> None:
        """Call when the supervisor wakes, ``late`` seconds after it should have."""
        if not self._has_gil:
            return
        before, self._readings = self._readings, {}
        used: dict[str, float] = {}
        for seat in seats:
            job = seat.job
            if job is not None and seat.cpu_clock is not None and (loop_clock := port_of(job).cpu_clock) is not None:
                lead = self._spent(seat.cpu_clock, before) - 2 * self._spent(loop_clock, before)
                used[label(job)] = used.get(label(job), 0.0) + lead
        if late < 0.8 * sys.getswitchinterval():
            self._blame = {name: blame - _FORGIVEN for name, blame in self._blame.items() if blame > _FORGIVEN}
            return
        for name, lead in used.items():
            if lead > 0.5 * late:
                self._accuse(name, late)

    def _spent(self, clock: int, before: dict[int, float]) -> float:
        try:
            reading = self._readings[clock] = time.clock_gettime(clock)
        except OSError:  # The thread has ended.
            return 0.0
        return reading - before.get(clock, reading)

    def _accuse(self, name: str, late: float) -> None:
        self._blame[name] = self._blame.get(name, 0.0) + late
        if self._blame[name] > _ENOUGH and name not in self._reported:
            self._reported.add(name)
            _log.warning(
                '%s holds the GIL on a worker thread, which stalls the event loop. Run it with backend="process".', name
            )
