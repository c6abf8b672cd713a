"""Arrays into processes and back."""

import asyncio
from contextlib import ExitStack

import numpy as np

import aiopool

from . import jobs
from .harness import WORKERS, Row, Skip, benchmark, require
from .memory import family_bytes
from .peers import contestants, each, installed, joblib_starmap, our_pool

MB = 1_000_000


def floats(size):
    """``size`` bytes of ordinary float64 data."""
    return np.random.default_rng(0).random(size // 8)


def same_array(expected):
    return lambda result: require(np.array_equal(result, expected), "the array is not the expected one")


@benchmark(megabytes=(1, 64))
async def round_trip(bench, megabytes):
    async with contestants("process") as (pool, peers):
        with ExitStack() as stack:
            warm_up = [(floats(8), 0.05)] * WORKERS  # Each worker imports numpy, off the clock.
            for call in peers.values():
                await asyncio.gather(*(call(jobs.read_all, *args) for args in warm_up))
            if installed("joblib"):
                starmap = joblib_starmap("process", stack)
                await starmap(jobs.read_all, warm_up)

                async def on_joblib(fn, *args):
                    return (await starmap(fn, [args]))[0]

                peers["joblib"] = on_joblib
            source = floats(bench.size(megabytes * MB, MB // 2))
            check = same_array(source * 2)

            # Peers' turns with a large array can outlast our recycled memory, so a turn needs several calls.
            def turn(call, seconds=0.1 if megabytes == 1 else 0.5):
                # joblib remembers the file that it made for an array object, and would not copy it again.
                return bench.timed(lambda: call(jobs.double, source.view()), check=check, seconds=seconds)

            figures = await bench.race(turn(pool.schedule), each(peers, turn), rounds=3, warm_up=False)
            name = f"{megabytes} MB array into a process and back"
            yield Row(name, *figures, target={1: 4, 64: 10}[megabytes], headline=True)

            async def after_a_pause():
                await asyncio.sleep(bench.size(5, 0))
                return await turn(pool.schedule, 0)()

            if megabytes == 64:
                cold, _, _ = await bench.race(after_a_pause, {}, rounds=3, warm_up=False)
                yield Row(f"{name}, after 5 idle seconds", cold, figures[1], target=4)


async def _against_no_op(bench, pool, name, call, at_most):
    no_op = bench.timed(lambda: pool.schedule(jobs.echo, 7), expect=7)
    figures = await bench.race(bench.timed(call, expect=7.0), {"our no-op": no_op}, rounds=11)
    return Row(name, *figures, at_most=at_most)


@benchmark
async def shared_argument(bench):
    async with our_pool("process") as pool:
        for label, size in (("8 kB", 8000), ("1 GB", bench.size(1000 * MB, MB))):
            array = aiopool.zeros(size // 8)
            array[-1] = 7

            def call(array=array):
                return pool.schedule(jobs.pick, array, -1)

            yield await _against_no_op(bench, pool, f"{label} shared array as an argument", call, 2)


@benchmark
async def bound_argument(bench):
    async with our_pool("process") as pool:
        handle = await pool.register(jobs.pick, np.full(bench.size(100 * MB, MB) // 8, 7.0))
        yield await _against_no_op(bench, pool, "handle with a 100 MB bound argument", lambda: handle(-1), 1.5)


@benchmark
async def resident_once(bench):
    if not installed("psutil"):
        raise Skip("needs psutil")
    async with our_pool("process") as pool:

        async def read_everywhere(array):
            readers = set()
            while len(readers) < WORKERS:
                reads = await asyncio.gather(*(pool.schedule(jobs.read_all, array, 0.05) for _ in range(WORKERS)))
                require(all(total == len(array) for total, _ in reads), "a worker read other numbers")
                readers |= {pid for _, pid in reads}

        await read_everywhere(np.ones(8))
        before = family_bytes()
        array = aiopool.empty(bench.size(1000 * MB, 64 * MB) // 8)
        array[:] = 1
        await read_everywhere(array)
        grown = family_bytes() - before
    yield Row(
        "memory of a 1 GB shared array that every worker reads",
        grown,
        {"its size": array.nbytes},
        unit="B",
        at_most=1.05,
    )
