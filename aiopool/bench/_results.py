"""The parts of a comparison."""

from dataclasses import dataclass
from typing import Literal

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
