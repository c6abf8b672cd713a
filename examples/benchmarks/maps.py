"""Many items."""

import asyncio
import random
from contextlib import ExitStack
from functools import partial

from . import jobs
from .harness import WORKERS, Row, Skip, benchmark, require
from .memory import family_bytes
from .peers import installed, joblib_starmap, multiprocessing_pool, our_pool


def imap(pool, fn, items, chunk_size):
    return asyncio.to_thread(lambda: list(pool.imap(fn, items, chunk_size)))


@benchmark
async def tiny_items(bench):
    items = range(bench.size(100_000, 500))
    rate = partial(bench.rate, count=len(items), expect=list(items))
    name = f"process map of {len(items):,} tiny items"
    with multiprocessing_pool("process") as rival, ExitStack() as stack:
        async with our_pool("process") as pool:
            ours = rate(lambda: pool.map(jobs.echo, items))
            chunked = {
                f"Pool.imap, chunks of {size:,}": rate(partial(imap, rival, jobs.echo, items, size))
                for size in (100, 1000, 5000, 25_000)
            }
            figures = await bench.race(ours, chunked, unit="/s")
            yield Row(f"{name}, against hand tuning", *figures, unit="/s", target=0.7)
            if installed("joblib"):
                starmap = joblib_starmap("process", stack)
                await starmap(jobs.nap, [(0.01,)] * WORKERS)
                peers = {"joblib": rate(lambda: starmap(jobs.echo, zip(items)))}
                figures = await bench.race(ours, peers, rounds=3, unit="/s", warm_up=False)
                yield Row(name, *figures, unit="/s", target=3, headline=True)


@benchmark
async def uneven_items(bench):
    # Each item is busy for a time by the clock, so the ideal is known: their sum over the workers.
    rng = random.Random(0)
    costs = [10e-6 * 1000 ** rng.random() for _ in range(bench.size(700, 20))]
    async with our_pool("process") as pool:
        turn = bench.timed(lambda: pool.map(jobs.burn, costs), expect=costs)
        ours, _, _ = await bench.race(turn, {}, rounds=5, warm_up=False)
    yield Row("process map, item costs from 10 µs to 10 ms", ours, {"ideal": sum(costs) / WORKERS}, target=0.9)


@benchmark
async def flat_memory(bench):
    if not installed("psutil"):
        raise Skip("needs psutil")

    async def peak(count):
        most = total = 0
        step = count // 10
        async for item in pool.map(jobs.echo, range(count)):
            total += item
            if item % step == step - 1:
                most = max(most, family_bytes())
        require(total == jobs.spun(count), "items were lost or repeated")
        return most

    count = bench.size(1_000_000, 1000)
    async with our_pool("process") as pool:
        small, large = await peak(count), await peak(10 * count)
    yield Row("memory of map at 10M items, all processes", large, {"at 1M items": small}, unit="B", at_most=1.1)
