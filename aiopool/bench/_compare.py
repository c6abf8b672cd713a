"""Time one function on every backend."""

import inspect
import math
import numbers
import os
import textwrap
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from .. import _checks
from .._platform import usable_cpus
from . import _candidates
from ._advice import recommend
from ._candidates import Candidate, Work
from ._results import Measurement, Recommendation, TargetError
from .timing import LoopLag, interleave, median, percentile
from .units import quantity

DEFAULT_SECONDS = 10.0
_ROUNDS = 5
_MAX_SAMPLES = 20_000  # For each turn. A tiny function makes millions, which change no percentile.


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


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # Or it starts a thread that outlives the comparison, even when it is disabled.


class _Turn(NamedTuple):
    calls: int
    seconds: float
    times: list[float]
    lags: list[float]


async def compare(
    fn: Callable[..., Any],
    /,
    *args: Any,
    total: int | None = None,
    concurrency: int | None = None,
    workers: Iterable[int] | None = None,
    seconds: float = DEFAULT_SECONDS,
    progress: bool = False,
) -> Comparison:
    """Time ``fn(*args)`` serially, on aiopool's threads and processes, and on the stdlib executors.

    ``fn`` is called many times, and several times at once, with the same arguments. The serial turns block the
    running loop. A backend on which ``fn`` fails, as when it will not pickle, gets a measurement with an ``error``.
    If cancelled, it stops its workers first.

    Args:
        total: Measure ``parallel_for(total, fn, *args)`` instead, and sweep its block size too.
        concurrency: Calls in flight. By default twice the most workers, or 1 with ``total``.
        workers: The worker counts to try. By default up to four, from 1 to the usable CPUs.
        seconds: About how long to take in all. A slow function takes longer, as each row needs a few calls.
        progress: Show a progress bar.

    Raises:
        TargetError: ``fn`` does not take these arguments, or it raised in a serial call.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    if not isinstance(seconds, numbers.Real) or not 0 < seconds < math.inf:
        raise ValueError(f"seconds must be a positive number, not {seconds!r}")
    counts = _worker_counts(workers)
    total = _checks.optional_integer("total", total, 1)
    if concurrency is None:
        concurrency = 2 * counts[-1] if total is None else 1
    work = Work(fn, args, total, _checks.integer("concurrency", concurrency, 1))
    name = getattr(fn, "__name__", "")
    name = name if name.isidentifier() else "fn"
    _check_signature(name, work)

    deadline = perf_counter() + seconds
    async with AsyncExitStack() as stack:
        serial = await _candidates.serial(work)
        _raise_if_failed(name, serial)
        bar = stack.enter_context(
            _Bar(desc="warming up", disable=not progress, leave=False, bar_format="{l_bar}{bar}| {elapsed}")
        )
        # The stdlib may fork, so it goes before the others start their threads.
        theirs = [await _candidates.stdlib(work, backend, counts[-1], stack) for backend in ("process", "thread")]
        candidates = [serial]
        for backend in ("thread", "process"):
            async for candidate in _candidates.ours(work, backend, counts, stack):
                candidates.append(candidate)
                bar.refresh()
            candidates.append(theirs.pop())
        measurements = await _measure(candidates, max(deadline - perf_counter(), seconds / 2), bar)
    _raise_if_failed(name, serial)
    advice = recommend(name, total, bool(args), work.is_async, measurements)
    return Comparison(name, total, work.concurrency, measurements, advice)


def _worker_counts(workers: Iterable[int] | None) -> list[int]:
    if workers is None:
        cpus = max(usable_cpus()[0], 2)
        return sorted({1, max(cpus // 4, 1), cpus // 2, cpus})
    if not isinstance(workers, Iterable):
        raise TypeError(f"workers must be a list of counts, such as [1, 2, 4], not {type(workers).__name__}")
    if counts := sorted({_checks.integer("each of workers", count, 1) for count in workers}):
        return counts
    raise ValueError("workers must not be empty")


def _check_signature(name: str, work: Work) -> None:
    try:
        signature = inspect.signature(work.fn, follow_wrapped=False)
    except ValueError:  # Some builtins have none; the first call will tell.
        return
    given = ["start", "stop"] * (work.total is not None) + [f"args[{index}]" for index in range(len(work.args))]
    try:
        signature.bind(*given)
    except TypeError as error:
        raise TargetError(
            f"cannot call {name}({', '.join(given)}): {error}. "
            "Arguments follow fn in compare(), and come from --setup on the command line."
        ) from None


def _raise_if_failed(name: str, serial: Candidate) -> None:
    if serial.exception is not None:
        raise TargetError(f"{name} raised {serial.measurement.error}") from serial.exception


async def _measure(candidates: list[Candidate], seconds: float, bar: _Bar) -> list[Measurement]:
    working = [candidate for candidate in candidates if candidate.exception is None]
    # A turn cannot end before its calls do, so a slow function gets fewer rounds.
    rounds = min(max(int(seconds / (2 * sum(candidate.cost for candidate in working) + 1e-9)), 1), _ROUNDS)
    bar.reset(rounds * len(working))

    async def turn(candidate: Candidate) -> _Turn:
        bar.set_description(f"{candidate.measurement.label:15}")
        with LoopLag() as lag:
            start = perf_counter()
            times = await candidate.time(seconds / (rounds * len(working)))
            elapsed = perf_counter() - start
        bar.update()
        return _Turn(len(times), elapsed, times[:_MAX_SAMPLES], lag.samples)

    turns = await interleave({candidate: partial(turn, candidate) for candidate in working}, rounds)
    return [c.measurement if c.exception is not None else _summarise(c.measurement, turns[c]) for c in candidates]


def _summarise(blank: Measurement, turns: list[_Turn]) -> Measurement:
    times = [time for turn in turns for time in turn.times]
    lags = [lag for turn in turns for lag in turn.lags]
    return replace(
        blank,
        calls=sum(turn.calls for turn in turns),
        throughput=median(turn.calls / turn.seconds for turn in turns),
        p50=percentile(times, 50),
        p99=percentile(times, 99),
        loop_lag_p50=percentile(lags, 50),
        loop_lag_p99=percentile(lags, 99),
    )
