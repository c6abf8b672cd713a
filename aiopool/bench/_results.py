"""What a comparison found."""

import os
import textwrap
from dataclasses import asdict, dataclass
from typing import Any, Literal

from .units import quantity

Backend = Literal["inline", "thread", "process"]


class TargetError(Exception):
    """The function to measure cannot be found or called, or it raised. What it raised is the cause."""


@dataclass(frozen=True)
class Measurement:
    """One way to run the function. Times are in seconds. With an ``error``, the figures are zero."""

    runner: Literal["serial", "aiopool", "stdlib"]
    backend: Backend
    workers: int
    block_size: int | None = None
    """For a range: ``None`` where aiopool chose it."""
    shared_arrays: bool = False
    """Whether the array arguments had to go through `aiopool.share`."""
    calls: int = 0
    throughput: float = 0.0
    """Calls a second: the median of the rounds."""
    p50: float = 0.0
    p99: float = 0.0
    loop_lag_p50: float = 0.0
    loop_lag_p99: float = 0.0
    error: str | None = None

    @property
    def label(self) -> str:
        """The runner and its backend, in words."""
        return "serial" if self.runner == "serial" else f"{self.runner} {self.backend}"


@dataclass(frozen=True)
class Recommendation:
    """How to run the function. The backend "inline" means a plain call, with no pool."""

    backend: Backend
    workers: int
    block_size: int | None
    reason: str
    code: str


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Print it for the table. The first measurement is the serial one."""

    target: str
    total: int | None
    concurrency: int
    measurements: list[Measurement]
    recommended: Recommendation

    def to_dict(self) -> dict[str, Any]:
        """Return every field, as data that ``json.dump`` takes."""
        return asdict(self)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw scaling and latency into an image file, whose suffix gives the format.

        Raises:
            ImportError: matplotlib, the ``plot`` extra, is not installed.
        """
        from ._plot import draw

        draw(self.title, self.measurements, path)

    @property
    def title(self) -> str:
        """What was measured, in a line."""
        over = "" if self.total is None else f" over range({self.total:,})"
        return f"{self.target}{over}, {self.concurrency} {'call' if self.concurrency == 1 else 'calls'} in flight"

    def __str__(self) -> str:
        notes = dict.fromkeys(f"{m.label} failed: {m.error}" for m in self.measurements if m.error)
        if self.total is not None and any(m.backend == "process" and not m.error for m in self.measurements):
            notes["Processes work on copies: what the function writes to anything but a shared array is lost."] = None
        advice = self.recommended
        paragraphs = [
            self.title,
            self._table(),
            *notes,
            f"Recommended: {advice.backend}.\n{advice.reason}",
            textwrap.indent(advice.code, "    "),
        ]
        return "\n\n".join(paragraphs)

    def _table(self) -> str:
        rows = [["", "workers", "block size", "calls/s", "speed-up", "p50", "p99", "loop lag p99"]]
        for m in self.measurements:
            if not m.error:
                block = "auto" if m.block_size is None else f"{m.block_size:,}"
                rates = quantity(m.throughput, ""), f"{m.throughput / self.measurements[0].throughput:.2f}x"
                times = (quantity(time, "s") for time in (m.p50, m.p99, m.loop_lag_p99))
                rows.append([m.label, str(m.workers), block, *rates, *times])
        if self.total is None:
            rows = [row[:2] + row[3:] for row in rows]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)
