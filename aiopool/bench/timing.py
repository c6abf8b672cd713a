"""Timing tools, shared by `compare` and the project's own benchmarks. Every time is in seconds."""

import asyncio
import gc
import math
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from statistics import median
from time import perf_counter
from typing import Any, Self, TypeVar

__all__ = ["LoopLag", "interleave", "median", "percentile", "time_calls"]

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


def percentile(samples: Iterable[float], percent: float) -> float:
    """Return the least sample that ``percent`` percent of the samples do not exceed.

    Raises:
        ValueError: there are no samples, or ``percent`` is outside 0 to 100.
    """
    if not 0 <= percent <= 100:
        raise ValueError(f"percent must be from 0 to 100, not {percent!r}")
    ordered = sorted(samples)
    if not ordered:
        raise ValueError("samples is empty")
    return ordered[max(math.ceil(len(ordered) * percent / 100) - 1, 0)]


async def interleave(contenders: Mapping[K, Callable[[], Awaitable[T]]], rounds: int) -> dict[K, list[T]]:
    """Await each contender once a round, one at a time, and return what each one returned.

    Taking turns spreads the machine's slow spells over all of them. Each round starts with the next contender, and
    each turn starts with no garbage left from the one before. The first error ends the run.
    """
    names = list(contenders)
    results: dict[K, list[T]] = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            gc.collect()
            results[name].append(await contenders[name]())
        names = names[1:] + names[:1]
    return results


async def time_calls(
    call: Callable[[], Awaitable[T]],
    seconds: float,
    *,
    concurrency: int = 1,
    check: Callable[[T], object] | None = None,
) -> list[float]:
    """Keep ``concurrency`` calls in flight for ``seconds``, and return how long each one took.

    Every caller makes at least one call. ``check`` sees each result, off the clock. The first error cancels the
    other callers and is raised as itself.
    """
    times: list[float] = []
    deadline = perf_counter() + seconds

    async def caller() -> None:
        while True:
            start = perf_counter()
            result = await call()
            end = perf_counter()
            times.append(end - start)
            if check is not None:
                check(result)
            del result  # Or it would hold its memory through the next call, and be freed on that call's clock.
            if end >= deadline:
                return

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(concurrency):
                group.create_task(caller())
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return times
    raise first


class LoopLag:
    """Inside ``with``, record in ``samples`` how late the running loop fires a timer that is set every ``interval``.

    Event loops round timers to a millisecond, so an idle loop shows up to that much. There is always one sample.
    """

    def __init__(self, interval: float = 0.002) -> None:
        self.samples: list[float] = []
        self._interval = interval

    def __enter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        self._arm()
        return self

    def __exit__(self, *exc_info: Any) -> None:
        self._timer.cancel()
        # A loop that was blocked up to the end has not fired its timer, and that is the sample that matters most.
        if perf_counter() > self._due or not self.samples:
            self._record()

    def _arm(self) -> None:
        self._due = perf_counter() + self._interval
        self._timer = self._loop.call_later(self._interval, self._tick)

    def _record(self) -> None:
        self.samples.append(max(perf_counter() - self._due, 0.0))

    def _tick(self) -> None:
        self._record()
        self._arm()
