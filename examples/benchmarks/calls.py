"""Single calls and fan-out."""

import asyncio
from unittest import mock

from aiopool._core.counters import WorkerStats

from . import jobs
from .harness import BACKENDS, Row, benchmark
from .peers import apart, contestants, each, fan_out, our_pool, stdlib_executor

VALUES = {
    "a number": 7,
    "a string": "/items/1234?page=2",
    "a tuple": (3, "left", 0.25),
    "a small dict": {"user": "ada", "limit": 20, "tags": ["new", "sale"]},
}


@benchmark(backend=BACKENDS)
async def round_trip(bench, backend):
    async with contestants(backend) as (pool, peers):
        for kind, value in list(VALUES.items())[-1 if backend == "thread" else 0 :]:  # Threads copy nothing.

            def turn(call, value=value):
                return bench.timed(lambda: call(jobs.echo, value), expect=value)

            figures = await bench.race(turn(pool.schedule), each(peers, turn), rounds=11)
            target = {"thread": 2, "process": 2.5}[backend]
            yield Row(f"{backend} round trip with {kind}", *figures, target=target, headline=type(value) is dict)


@benchmark(backend=BACKENDS)
async def fan_out_no_ops(bench, backend):
    count = bench.size(10_000 if backend == "thread" else 5_000, 100)

    def turn(call):
        return bench.rate(lambda: fan_out(call, jobs.echo, count), count, expect=list(range(count)))

    async with contestants(backend) as (pool, peers):
        # ``plain`` lets both of our calls share one race.
        schedule, others, submit = await bench.race(
            turn(pool.schedule), each(peers, turn), plain=turn(pool.submit), rounds=5, unit="/s", warm_up=False
        )
    targets = {"thread": (3, 7), "process": (5, 8)}[backend]
    others, glued = apart(others)
    name = f"{backend} fan-out of {count:,} no-ops"
    yield Row(f"{name}, schedule", schedule, others, unit="/s", target=targets[0])
    yield Row(f"{name}, submit", submit, others, unit="/s", target=targets[1], headline=True)
    yield Row(f"{name}, submit, against callbacks", submit, glued, unit="/s", target=1)


@benchmark
async def accounting(bench):
    """What `stats` costs where jobs are cheapest, against the same pool with its counting taken out."""
    count = bench.size(10_000, 100)

    async def uncounted():
        with mock.patch.object(WorkerStats, "count", lambda stats, job, error, start, end: None):
            return await counted()

    async with our_pool("thread") as pool:
        counted = bench.timed(lambda: fan_out(pool.submit, jobs.echo, count), expect=list(range(count)))
        figures = await bench.race(counted, {"no counters": uncounted}, rounds=31)
    yield Row(f"thread fan-out of {count:,} no-ops with statistics", *figures, at_most=1.1)


@benchmark(backend=BACKENDS)
async def as_executor(bench, backend):
    count = bench.size(10_000 if backend == "thread" else 3_000, 100)

    def turn(executor):
        def submit_all():
            return [future.result() for future in [executor.submit(jobs.echo, index) for index in range(count)]]

        # On a thread of its own, as in a program with no loop.
        return bench.rate(lambda: asyncio.to_thread(submit_all), count, expect=list(range(count)))

    with stdlib_executor(backend) as stdlib:
        stdlib.submit(jobs.echo, 0).result()
        async with our_pool(backend) as pool:
            figures = await bench.race(turn(pool.as_executor()), {"stdlib": turn(stdlib)}, rounds=5, unit="/s")
    yield Row(f"as_executor() fan-out, {backend}", *figures, unit="/s", target={"thread": 1.5, "process": 4}[backend])
