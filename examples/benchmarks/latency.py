"""Latency while the pool is busy."""

import asyncio
import ctypes
import os
import random
import struct
import time
from contextlib import contextmanager
from time import perf_counter

from aiopool.bench.timing import median, percentile

from . import jobs
from .harness import BACKENDS, WORKERS, Row, benchmark, equal_to
from .peers import contestants, fan_out, in_chunks, our_pool, stdlib_executor


async def arrivals(call, count, seconds, rng):
    """Make ``count`` short calls at random times within ``seconds``, and return how long each took.

    None waits for the one before it, so that a stall shows in every call that it would have met.
    """

    async def one(delay):
        await asyncio.sleep(delay)
        start = perf_counter()
        equal_to(7)(await call(jobs.echo, 7))
        return perf_counter() - start

    return await asyncio.gather(*(one(rng.uniform(0, seconds)) for _ in range(count)))


def on_another_loop(bench, work):
    return asyncio.to_thread(lambda: bench.run(work()))


@benchmark(backend=BACKENDS)
async def short_job(bench, backend):
    seconds, units, rng = bench.size(1.0, 0.05), 10_000, random.Random(0)
    body = jobs.occupy_block, backend, seconds * WORKERS / units

    def turn(call, long_loop):
        async def median_wait():
            _, waits = await asyncio.gather(long_loop(), arrivals(call, 40, 0.95 * seconds, rng))
            return median(waits)

        return median_wait

    async with contestants(backend, ["stdlib"]) as (pool, peers):
        stdlib = peers["stdlib"]
        figures = await bench.race(
            turn(pool.schedule, lambda: pool.parallel_for(units, *body)),
            {"stdlib": turn(stdlib, lambda: in_chunks(stdlib, units, 8 * WORKERS, *body))},
            rounds=2,
            warm_up=False,
        )
    name = f"wait of a short job during a 1 s parallel_for, {backend}"
    yield Row(name, *figures, target=30)


@contextmanager
def wake_ups():
    """Collect how long the loop takes to answer a kernel timer. Its own timers are rounded to a millisecond."""
    loop, rng, delays = asyncio.get_running_loop(), random.Random(0), []
    libc = ctypes.CDLL(None)  # The os module has these from Python 3.13.
    timer = libc.timerfd_create(time.CLOCK_MONOTONIC, 0)
    due = None

    def answer():
        nonlocal due
        if due is not None:
            delays.append(perf_counter() - due)
        nanoseconds = rng.randrange(500_000, 3_000_000)
        due = perf_counter() + nanoseconds / 1e9
        libc.timerfd_settime(timer, 0, struct.pack("4l", 0, 0, 0, nanoseconds), None)

    answer()
    loop.add_reader(timer, answer)
    try:
        yield delays
    finally:
        loop.remove_reader(timer)
        os.close(timer)


@benchmark
async def loop_wake_up(bench):
    seconds, count = 0.01, bench.size(160, 4)

    def turn(call):
        async def p99():
            with wake_ups() as delays:
                equal_to([seconds] * count)(await fan_out(lambda fn, _: call(fn, seconds), jobs.burn, count))
            return percentile(delays, 99)

        return p99

    async with contestants("process", ["stdlib"]) as (pool, peers):
        figures = await bench.race(turn(pool.schedule), {"stdlib": turn(peers["stdlib"])}, rounds=5, warm_up=False)
    yield Row("loop wake-up p99 while 2 processes are busy", *figures, target=4)


@benchmark(backend=BACKENDS)
async def flooded(bench, backend):
    seconds, each_job, rng = bench.size(0.8, 0.02), 0.001, random.Random(0)
    count = round(seconds * WORKERS / each_job)

    def turn(call):
        async def p99():
            loop, queued = asyncio.get_running_loop(), asyncio.Event()

            async def flood():
                try:
                    results = asyncio.gather(*[call(jobs.occupy, backend, each_job) for _ in range(count)])
                finally:
                    loop.call_soon_threadsafe(queued.set)
                equal_to([each_job] * count)(await results)

            async def short_jobs():
                await queued.wait()
                return await arrivals(call, 200, 0.8 * seconds, rng)

            _, waits = await asyncio.gather(on_another_loop(bench, flood), short_jobs())
            return percentile(waits, 99)

        return p99

    with stdlib_executor(backend) as executor:

        def stdlib(fn, *args):
            return asyncio.wrap_future(executor.submit(fn, *args))

        await stdlib(jobs.echo, 0)
        async with our_pool(backend) as pool:
            figures = await bench.race(turn(pool.submit), {"stdlib": turn(stdlib)}, rounds=3, warm_up=False)
    name = f"p99 of one loop's jobs while another floods, {backend}"
    yield Row(name, *figures, target=50)
