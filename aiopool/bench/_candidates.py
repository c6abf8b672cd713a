"""The ways to run a function that a comparison tries."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from types import CoroutineType
from typing import Any, Literal

import aiopool

from ._results import Measurement
from .timing import time_calls

PoolBackend = Literal["thread", "process"]

_BLOCKS_A_WORKER = (1, 4, 16, 64, 256, 1024)
_HOPELESS = 3  # Once blocks are this many times slower than the best size, smaller ones are not tried.
_WARM_UP = 0.02  # Seconds.


@dataclass
class Work:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    total: int | None
    concurrency: int
    is_async: bool = False  # Learned from the first serial call, as a decorator or an object can hide it.


@dataclass(eq=False)
class Candidate:
    measurement: Measurement
    call: Callable[[], Awaitable[object]]
    concurrency: int
    cost: float = 0.0  # Seconds in its shortest possible turn, as seen while warming up.
    exception: BaseException | None = None

    async def time(self, seconds: float) -> list[float]:
        """Return the times of its calls over ``seconds``. After a failure, which it records, there are none."""
        if self.exception is None:
            try:
                return await time_calls(self.call, seconds, concurrency=self.concurrency)
            except Exception as error:
                self.exception = error
                self.measurement = replace(self.measurement, error=describe(error))
        return []

    async def warm_up(self) -> "Candidate":
        times = await self.time(_WARM_UP)
        self.cost = max(times[-self.concurrency :], default=0.0)
        return self


def describe(error: BaseException) -> str:
    """The error in a line."""
    return f"{type(error).__name__}: {error}".partition("\n")[0].removesuffix(": ")


async def serial(work: Work) -> Candidate:
    args = work.args if work.total is None else (0, work.total, *work.args)
    next_pause = 0.0

    async def call() -> None:
        nonlocal next_pause
        try:
            result = work.fn(*args)
            if isinstance(result, CoroutineType):
                work.is_async = True
                await result
        except SystemExit as error:  # Out of a task, it would stop the caller's loop.
            raise RuntimeError(f"it called sys.exit({error.code!r})") from error
        # Let the loop run between calls, as a server would, but too seldom to weigh on a tiny function.
        if perf_counter() > next_pause:
            await asyncio.sleep(0)
            next_pause = perf_counter() + 0.001

    return await Candidate(Measurement("serial", "inline", 1, work.total), call, 1).warm_up()


def _run_to_end(fn: Callable[..., Any], *args: Any) -> Any:
    return asyncio.run(fn(*args))


async def stdlib(work: Work, backend: PoolBackend, workers: int, stack: AsyncExitStack) -> Candidate:
    executor = ThreadPoolExecutor(workers) if backend == "thread" else ProcessPoolExecutor(workers)
    stack.push_async_callback(asyncio.to_thread, executor.shutdown)
    fn = partial(_run_to_end, work.fn) if work.is_async else work.fn
    submit = partial(asyncio.get_running_loop().run_in_executor, executor, fn)
    call: Callable[[], Awaitable[object]] = partial(submit, *work.args)
    size = None
    if (total := work.total) is not None:
        size = -(-total // workers)
        blocks = [(start, min(start + size, total)) for start in range(0, total, size)]

        def call() -> Awaitable[object]:
            return asyncio.gather(*(submit(*block, *work.args) for block in blocks))

    return await Candidate(Measurement("stdlib", backend, workers, size), call, work.concurrency).warm_up()


async def ours(
    work: Work, backend: PoolBackend, counts: Sequence[int], stack: AsyncExitStack
) -> AsyncIterator[Candidate]:
    """Yield aiopool at each worker count in rising order; then, for a range, at each block size on the last."""
    args = work.args

    async def attempt(block_size: int | None) -> Candidate:
        call: Callable[[], Awaitable[object]]
        if work.total is None:
            call = partial(pool.schedule, work.fn, *args)
        else:
            call = partial(pool.parallel_for, work.total, work.fn, *args, block_size=block_size)
        measurement = Measurement("aiopool", backend, workers, block_size, shared_arrays=args is not work.args)
        return await Candidate(measurement, call, work.concurrency).warm_up()

    for workers in counts:
        sizes = (workers, 0) if backend == "thread" else (0, workers)
        pool = aiopool.Pool(*sizes, backend=backend)
        stack.push_async_callback(pool.aclose, cancel=True)
        candidate = await attempt(None)
        if candidate.measurement.error and backend == "process" and work.total is not None and args is work.args:
            # A body that writes to ordinary arrays works in processes once they are shared.
            args = await _with_shared_arrays(args)
            candidate = await attempt(None)
        yield candidate
        if candidate.measurement.error:
            return

    if work.total is not None:
        best = float("inf")
        for block_size in dict.fromkeys(-(-work.total // (workers * count)) for count in _BLOCKS_A_WORKER):
            candidate = await attempt(block_size)
            yield candidate
            best = min(best, candidate.cost)
            if candidate.measurement.error or candidate.cost > _HOPELESS * best:
                return


async def _with_shared_arrays(args: tuple[Any, ...]) -> tuple[Any, ...]:
    import numpy as np

    def needs_sharing(arg: object) -> bool:
        return isinstance(arg, np.ndarray) and not arg.dtype.hasobject and not aiopool.is_shared(arg)

    if not any(map(needs_sharing, args)):
        return args
    return tuple([await aiopool.share(arg) if needs_sharing(arg) else arg for arg in args])
